# %% [markdown]
# # 1. What backward needs
#
# Two errors cost PyTorch users days: **Trying to backward through the graph a second time** and
# **modified by an inplace operation**. Both follow from the way PyTorch computes a gradient. So we
# first compute one by hand, and watch PyTorch do the same. Then we cause both errors, in a few
# lines each.
#
# Allow 46 minutes. Where you see **Predict**, click an answer before
# you run the next cell.

# %%
import torch
from torchviz import make_dot

# %%
from autograd_clinic import draw
from autograd_clinic.teaching import check, flip_through, set_up, show, side_by_side
from autograd_clinic.teaching.anomaly import without_jupyter_calls
from autograd_clinic.teaching.plots.gradient_flow import forward_and_backward

set_up()

# %% [markdown]
# ## A gradient by hand
#
# To improve a weight, we need to know how fast the loss changes when that weight changes. This
# number is the weight's **gradient**. **Autograd** is the part of PyTorch that computes it, when you
# call `loss.backward()`.
#
# Take a model with one weight, `w = 2`. Its input is `x = 3`, and its output should be 1. The
# **forward pass** computes the loss in three operations. Each has a simple **local derivative**: how
# fast its output changes with its input.
#
# | Operation | Value | Local derivative | In words |
# |:--|:--|:--|:--|
# | `y = w * x` | 6 | `x`, which is **3** | `y` changes 3 times as fast as `w` |
# | `error = y - 1` | 5 | always **1** | `error` changes just as fast as `y` |
# | `loss = error**2` | 25 | `2 * error`, which is **10** | `loss` changes 10 times as fast as `error` |
#
# The **chain rule** says that these rates multiply. Going back from the loss, the gradient of `w` is
# 10 × 1 × 3 = **30**. So if `w` grows by 0.001, the loss should grow by about 0.03. Let's ask
# PyTorch.

# %%
w = torch.tensor(2.0, requires_grad=True)
x = torch.tensor(3.0)

loss = (w * x - 1) ** 2
loss.backward()

print("gradient of w:    ", w.grad.item())
print(f"loss at w = 2.001: {(2.001 * x - 1) ** 2:.2f}")

# %% [markdown]
# ## How autograd does it
#
# Autograd works as we did. During the forward pass it records a **node** for each operation. In the
# **backward pass** it visits the nodes in reverse order, and each one multiplies the gradient by its
# local derivative. This is also called backpropagation.
#
# Run the cell, and move the slider one step at a time. Every number is read from PyTorch as it runs.

# %%
w = torch.tensor(2.0, requires_grad=True)
x = torch.tensor(3.0)
y = w * x
error = y - 1
loss = error**2

chain = {"w": w, "y = w * x": y, "error = y - 1": error, "loss = error**2": loss}
flip_through(forward_and_backward(chain, x=x), label="step")

# %% [markdown]
# Go through it once more, and watch only the middle row. To multiply by `2 * error`, the last node
# has to remember `error`. So the forward pass **saved** that tensor in the node, and the backward
# pass **freed** it after use. Both errors of this course are about saved tensors.
#
# ## The computation graph
#
# Together, the nodes are the **computation graph**, or graph for short. A tensor's `grad_fn` is the
# node that made it, and each node points to the nodes before it. Every forward pass records a new
# graph. The library torchviz draws it, with `make_dot`.

# %%
w = torch.tensor(2.0, requires_grad=True)
loss = (w * x - 1) ** 2

show(
    make_dot(loss, params={"w": w, "loss": loss}),
    alt="A chain from w through Mul, Sub and Pow to the loss.",
)

# %% [markdown]
# - **Blue** is a **leaf**: a tensor that you made with `requires_grad=True`, such as a weight. The
#   brackets give its shape, which is empty for a single number. `x` needs no gradient, so it isn't drawn.
# - **Grey** is a node. Three are our operations. `AccumulateGrad` *adds* the gradient to the leaf's
#   `.grad`, which is why a training loop calls `zero_grad()` in every step.
# - **Green** is the tensor that you asked about. `backward()` starts there, and goes against the
#   arrows.
#
# When you need no gradient, as in evaluation, `torch.no_grad()` switches the recording off. You get
# the same number, with no `grad_fn`.

# %%
w = torch.tensor(2.0, requires_grad=True)
print("recorded:     ", (w * x - 1) ** 2)
with torch.no_grad():
    print("under no_grad:", (w * x - 1) ** 2)

# %% [markdown]
# ## Saved tensors
#
# A node saves what its local derivative needs. The derivative of `sin(w)` is `cos(w)`, so that node
# saves its input. From here on, our `w` holds two weights.

# %% [markdown] tags=["predict"]
# **Predict.** The derivative of `exp(w)` is `exp(w)` again. What does its node save?
#
# - [ ] Its input, `w`. :: That would work, but backward would have to compute `exp` a second time.
# - [x] Its output. :: The output already is the derivative. Sigmoid and ReLU also save their
#   outputs: ReLU's derivative is 1 wherever its output is positive, and 0 elsewhere.
# - [ ] Nothing. :: That is so for `w + 1`, whose derivative is 1 whatever the numbers. This one
#   depends on `w`.

# %%
w = torch.tensor([1.0, 2.0], requires_grad=True)
results = {
    "w + 1": w + 1,
    "w.sum()": w.sum(),
    "w * 3": w * 3,
    "w * w": w * w,
    "w.sin()": w.sin(),
    "w.exp()": w.exp(),
    "w.sigmoid()": w.sigmoid(),
    "w.relu()": w.relu(),
}
for text, result in results.items():
    kept = {
        n: getattr(result.grad_fn, f"_saved_{n}", None)
        for n in ("self", "other", "result")
    }
    print(f"{text:12} saves {[name for name in kept if torch.is_tensor(kept[name])]}")

# %% [markdown]
# These are PyTorch's own names: `self` is the first input, `other` the second, and `result` the
# output. A sum saves no tensor. A product saves a factor if the *other* factor needs a gradient. So
# `w * 3` saves the 3, although its derivative is a constant, and doesn't save `w`.
#
# ## The first error: a saved tensor is freed
#
# In a real network, saved tensors take much of the memory. That is why `backward()` frees each one
# as soon as its node has run. torchviz draws the same picture before and after. The course's own
# `draw` shows the difference. It leaves out `AccumulateGrad`.

# %%
w = torch.tensor([1.0, 2.0], requires_grad=True)
loss = w.exp().sin().sum()

before = draw({"loss": loss}, params={"w": w})
loss.backward()
after = draw({"loss": loss}, params={"w": w})
side_by_side({"Before backward": before, "After backward": after})

# %% [markdown]
# The nodes are all still there, but two of them can no longer compute their derivative. So a second
# `backward()` fails. This cell is meant to raise an error, and so are several more below.

# %% tags=["raises-exception"]
loss = w.exp().sin().sum()
loss.backward()
loss.backward()

# %% [markdown]
# The message means: **backward reached a node whose saved tensors have been freed.**
#
# ### Exercise 1: predict (2 minutes)
#
# What happens in this function? Replace `...` with `"runs"`, or with `"freed"` if you expect the
# error. Then run the cell, and the check below it.


# %% tags=["exercise"]
def add_and_backward_twice():
    w = torch.tensor([1.0, 2.0], requires_grad=True)
    loss = (w + 1).sum()
    loss.backward()
    loss.backward()


second_backward = ...

# %%
check("01.1")

# %% [markdown] tags=["hint"]
# The error is not about the number of calls. It comes from a node whose saved tensor is gone.

# %% [markdown] tags=["hint"]
# Look up `w + 1` and `w.sum()` in the list under [Saved tensors](#Saved-tensors).

# %% [markdown] tags=["solution"]
# ```diff
# -second_backward = ...
# +second_backward = "runs"
# ```
# Neither node saved a tensor, so there was nothing to free. The second call adds the same gradient
# to `w.grad` again, with no warning.

# %% [markdown] tags=["tempting"]
# ```diff
# -second_backward = ...
# +second_backward = "freed"
# ```
# Backward can free only what a node has saved. What do these two nodes save?

# %% [markdown]
# ### The holder
#
# Hardly anyone writes `backward()` twice in a row. The error usually looks like this loop, which
# has one `backward()` for each step. `state` is carried along, like the hidden state of an RNN.

# %% tags=["raises-exception"]
w = torch.tensor([1.0, 2.0], requires_grad=True)
state = torch.ones(2)

for step in (1, 2):
    state = state * w
    loss = state.sum()
    loss.backward()
    print(f"step {step} done")

# %% [markdown]
# Step 2 makes a new loss, so why "a second time"? We take the two steps again, and draw three
# moments.

# %%
w = torch.tensor([1.0, 2.0], requires_grad=True)
moments = {}

state = torch.ones(2) * w
loss = state.sum()
moments["Forward 1"] = draw({"loss 1": loss, "state": state}, params={"w": w})
loss.backward()
moments["Backward 1"] = draw({"loss 1": loss, "state": state}, params={"w": w})
loss = (state * w).sum()
moments["Forward 2"] = draw({"loss 2": loss, "state": state}, params={"w": w})

flip_through(moments)

# %% [markdown]
# Move the slider to the last moment. The dashed frame marks the old graph. Step 2 built on `state`,
# and `state` still has its `grad_fn` from step 1. So the new graph is joined to the old one, and
# backward walks on into a freed node.
#
# We call `state` the **holder**: whatever keeps a tensor, and with it a graph, beyond its step. It
# can be a variable, a list or an attribute of a module. The word is ours, so you won't find it in
# PyTorch's docs. To cure this error, find the holder.
#
# If step 2 should start from the numbers alone, `detach()` gives a tensor without the graph.

# %%
w = torch.tensor([1.0, 2.0], requires_grad=True)
state = torch.ones(2)

for step in (1, 2):
    state = state.detach() * w
    state.sum().backward()
    print(f"step {step} done")

# %% [markdown]
# ## The second error: a saved tensor is overwritten
#
# A node does not copy what it saves. It points to the same memory. An **in-place** operation writes
# into that memory: `y += 1`, `y[0] = 0`, or a method that ends in `_`, such as `y.mul_(2)`.
#
# Go back to our first example, and suppose that `error += 1` runs just before `backward()`. The node
# that saved `error` would now read 6 in place of 5. The gradient would come out as 12 × 1 × 3 = 36,
# not 30. PyTorch refuses to compute that.

# %% tags=["raises-exception"]
error = torch.tensor(2.0, requires_grad=True) * 3 - 1
loss = error**2
error += 1
loss.backward()

# %% [markdown]
# The message means: **a saved tensor was overwritten before backward read it.** PyTorch can tell
# because it counts the in-place writes to each tensor, in a **version counter**.
#
# | PyTorch says | It means |
# |:--|:--|
# | "[torch.FloatTensor []]" | The type and shape of the saved tensor. This one is a single number. |
# | "output 0 of Add" | "Add" is our `+=`, so the message names the write. It does that when the tensor was saved as an *input*. Older versions say `AddBackward0`. |
# | "is at version 1; expected version 0" | The counter stood at 0 when the tensor was saved. There has been one write since. |
#
# When a node has saved its own *output*, as `exp` does, "output 0 of" names that node instead. The
# write is somewhere after it.

# %% tags=["raises-exception"]
y = w.exp()
y += 1
y.sum().backward()

# %% [markdown]
# The cure is to compute a new tensor with `y = y + 1`, and leave the saved one alone. Both graphs
# have the same nodes. Compare what `exp` saved.

# %%
in_place = w.exp()
in_place += 1
new_tensor = w.exp() + 1

side_by_side(
    {
        "`y += 1`": draw({"y": in_place}, params={"w": w}),
        "`y = y + 1`": draw({"y": new_tensor}, params={"w": w}),
    }
)

# %% [markdown]
# ### Writes that are hard to see
#
# A **view** is a second tensor that shares the memory of the first, and its version counter. Slices,
# `view` and `permute` give views, and `reshape` does when it can. You can read the counter as
# `y._version`.

# %% [markdown] tags=["predict"]
# **Predict.** A write into a slice of `y` changes `y`. Which of these changes `y` too: a write into
# `y.detach()`, or into `y.clone()`?
#
# - [ ] Neither does. :: `detach()` drops the graph, but it doesn't copy the numbers.
# - [x] Only the write into `y.detach()` does. :: `detach()` shares the memory and the version counter,
#   as a view does. `clone()` copies.
# - [ ] Only the write into `y.clone()` does. :: `clone()` stays in the graph, but its memory is new.

# %%
y = w.exp()
y[:1].add_(1)
print("version after a write to a slice:   ", y._version)
y.detach().add_(1)
print("version after a write to y.detach():", y._version)
y.clone().add_(1)
print("version after a write to y.clone(): ", y._version)

# %% [markdown]
# The most common hidden write is the update of the weights. In essence, `optimizer.step()` runs
# `w -= lr * w.grad` under `no_grad`. This write records no node, so "output 0 of" can't name it.
# But the version counter still rises.

# %%
w = torch.tensor([1.0, 2.0], requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0.1)
(w * w).sum().backward()

print(f"before the step: {w.detach()}, version {w._version}, gradient {w.grad}")
optimizer.step()
print(f"after the step:  {w.detach()}, version {w._version}")

# %% [markdown]
# That is harmless in a normal loop, where backward has finished with the weights by then.
#
# ### Anomaly mode
#
# The error message suggests anomaly detection, or **anomaly mode**. It makes each node remember
# which lines of code were running when it was recorded. That is slow, so use it only to debug.


# %% tags=["raises-exception"]
def forward(w):
    y = w.exp()
    y += 1
    return y.sum()


with without_jupyter_calls(), torch.autograd.set_detect_anomaly(True):
    forward(w).backward()

# %% [markdown]
# You get two tracebacks: a warning about the forward pass, and then the usual error from
# `backward()`. In a notebook of your own, the warning also lists some twenty calls inside Jupyter,
# which we left out. Read it in three steps:
#
# 1. "Error detected in ..." names the node that failed.
# 2. Go to the **end of the warning**, and find the last line that is your own code: `y = w.exp()`.
#    That line recorded the node, and *saved* the tensor. It is not the write.
# 3. Look for the write between that line and `backward()`. PyTorch's hint says so too: "in there or
#    anywhere later".
#
# ## When `retain_graph=True` is right
#
# The first error suggests `retain_graph=True`, which tells backward not to free anything. That is
# right when you mean to go through the **same graph** twice, with **no update in between**. Here
# two losses share `y`. Their gradients add up in `w.grad`, so one backward on the sum of the losses
# gives the same result, more simply.

# %%
w = torch.tensor([1.0, 2.0], requires_grad=True)
y = w.exp()
y.sum().backward(retain_graph=True)
(y * y).sum().backward()
print("two backward calls:", w.grad)

w.grad = None
y = w.exp()
(y.sum() + (y * y).sum()).backward()
print("one, on the sum:   ", w.grad)

# %% [markdown] tags=["predict"]
# **Predict.** We try `retain_graph=True` on a loop with a holder, and with an optimizer as in real
# training. The node of `sin` saves `w`. What happens at step 2?
#
# - [ ] It runs. :: Nothing is freed. But step 2 still goes back into step 1's graph. Is the `w` that
#   was saved there unchanged?
# - [ ] The first error: a saved tensor is freed. :: `retain_graph=True` does prevent that.
# - [x] The second error: a saved tensor is overwritten. :: The update has overwritten the `w` that
#   step 1 saved. One error has turned into the other, and the cause is still the holder.

# %% tags=["raises-exception"]
w = torch.tensor([1.0, 2.0], requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0.1)
state = torch.ones(2)

for step in (1, 2):
    state = state * w.sin()
    state.sum().backward(retain_graph=True)
    optimizer.step()
    print(f"step {step} done")

# %% [markdown]
# You will meet this chain of events in most of the lessons. Before you follow the advice in the
# first error's message, look for a holder.
#
# ## Practice
#
# Each exercise's cell only defines a function. The check calls it, and tests its gradients. In every
# repair, keep the program's layers, data and loss. The optimizer and its rate are yours to change.
#
# ### Exercise 2: repair (5 minutes)
#
# This function turns three scores into shares that add up to 1 (a softmax), and trains the scores.
# It raises the in-place error. Repair it, so that it still computes the same thing.


# %% tags=["exercise"]
def train_shares():
    scores = torch.tensor([0.5, 1.0, 1.5], requires_grad=True)
    optimizer = torch.optim.SGD([scores], lr=0.5)
    for step in range(4):
        shares = scores.exp()
        shares /= shares.sum()
        loss = -shares[0].log()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %%
check("01.2")

# %% [markdown] tags=["hint"]
# Which operation here saves its own output?

# %% [markdown] tags=["hint"]
# `a /= b` and `a = a / b` give the same numbers. Only one of them makes a new tensor.

# %% [markdown] tags=["solution"]
# ```diff
# -        shares /= shares.sum()
# +        shares = shares / shares.sum()
# ```
# `exp` saved its output, and `/=` overwrote it. A plain division makes a new tensor.

# %% [markdown] tags=["also-right"]
# ```diff
# -        shares = scores.exp()
# -        shares /= shares.sum()
# +        shares = scores.softmax(dim=0)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        loss.backward()
# +        loss.backward(retain_graph=True)
# ```
# Nothing is freed too early here. Look for a write into a tensor that a node has saved.

# %% [markdown] tags=["tempting"]
# ```diff
# -        shares /= shares.sum()
# +        shares = shares / shares.sum().detach()
# ```
# The sum depends on the scores too, so its gradient must flow back as well.

# %% [markdown]
# ### Exercise 3: find the fault (6 minutes)
#
# This function fits a line. Its author keeps the slope positive by training its logarithm. It fails
# at step 2. Make it train both numbers.


# %% tags=["exercise"]
def fit_line():
    x = torch.linspace(-1, 1, 8)
    target = 3 * x + 1
    log_slope = torch.tensor(0.0, requires_grad=True)
    offset = torch.tensor(0.5, requires_grad=True)
    slope = log_slope.exp()
    optimizer = torch.optim.SGD([log_slope, offset], lr=0.1)
    for step in range(4):
        error = slope * x + offset
        error -= target
        loss = error.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %%
check("01.3")

# %% [markdown] tags=["hint"]
# Call `fit_line()` in a new cell. Which of the two errors is it? The `-=` is harmless: no node
# has saved `error` by then.

# %% [markdown] tags=["hint"]
# Which tensor has a `grad_fn`, and is used in more than one step?

# %% [markdown] tags=["solution"]
# ```diff
# -    slope = log_slope.exp()
# @@
#      for step in range(4):
# +        slope = log_slope.exp()
# ```
# The holder is `slope`. It is computed once, so all steps share its node, and step 1 frees what
# that node saved. It would not follow the updates of `log_slope` either. Compute it in every step.

# %% [markdown] tags=["also-right"]
# ```diff
#          optimizer.step()
# +        slope = torch.exp(log_slope)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -    slope = log_slope.exp()
# +    slope = log_slope.exp().detach()
# ```
# `detach()` cuts the gradient path to `log_slope`, so the slope never learns.

# %% [markdown] tags=["tempting"]
# ```diff
# -        loss.backward()
# +        loss.backward(retain_graph=True)
# ```
# `slope` keeps its first value, however much the optimizer changes `log_slope`.

# %% [markdown]
# ### Quiz
#
# Click the answer that you think is right.

# %% [markdown] tags=["quiz"]
# **1. After `y = x.sigmoid()`, which in-place write breaks the sigmoid's backward?**
#
# - [ ] A write to `x`. :: Nodes don't always save their input. The sigmoid's derivative is
#   `y * (1 - y)`, which needs no `x`.
# - [x] A write to `y`. :: The sigmoid saves its output, as `exp` and ReLU do.
# - [ ] Neither, because the node saved a copy. :: It saved the tensor itself. That is why
#   PyTorch counts writes.

# %% [markdown] tags=["quiz"]
# **2. A node has saved `y`. Which line is safe?**
#
# - [ ] `y.detach().zero_()` :: `detach()` drops the graph but shares the memory, and the version
#   counter.
# - [ ] `y[0] = 0` :: An assignment to a part of a tensor is an in-place write.
# - [x] `y = y * 0` :: This makes a new tensor, and moves the name `y` to it. The saved one is
#   untouched.

# %% [markdown] tags=["quiz"]
# **3. You get the in-place error, and your code has no `+=` and no method that ends in `_`. Which
# call overwrites the weights?**
#
# - [x] `optimizer.step()` :: Look for a `backward()` that runs after the step, through a graph that
#   was recorded before it.
# - [ ] `loss.backward()` :: It does write in place, but into each weight's `.grad`, and not into the
#   weight. That raises the error only if a graph has saved the `.grad` itself, which is rare.
# - [ ] `loss.item()` :: It only reads a number.

# %% [markdown] tags=["quiz"]
# **4. Anomaly mode points at a line. What happened there?**
#
# - [ ] The tensor was overwritten. :: Anomaly mode knows where nodes were recorded, not where tensors
#   were changed.
# - [x] The failing node was recorded, and saved the tensor. :: So the write is somewhere between that
#   line and `backward()`.
# - [ ] The graph was freed. :: That happens in `backward()`.

# %% [markdown]
# ### Remember
#
# - Autograd applies the **chain rule** along the **computation graph** that the forward pass
#   recorded. Nodes keep **saved** tensors for that, until they are **freed** by `backward()`.
# - "A second time" means that backward reached a freed node. Look for the **holder**.
# - "Inplace operation" means that a saved tensor was **overwritten**, perhaps through a view or by
#   the optimizer.
#
# Next: [2. The hourglass that remembered](02_hourglass.ipynb).
#
# Do you learn best by building? In [10. Build an autograd](10_build_an_autograd.ipynb) you write an
# engine of about 100 lines that raises both errors itself. It needs only this lesson, so you can take
# it now or later.
#
# To read on: PyTorch's own [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html).

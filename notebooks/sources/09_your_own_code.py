# %% [markdown]
# # 9. Your own code
#
# In your own code, nobody tells you which fault is coming. This lesson gives you a debugging method,
# eight broken programs to try it on, and a tool to take home.
#
# You need [lesson 1](01_what_backward_needs.ipynb) and [lesson 2](02_hourglass.ipynb).
# Allow 85 minutes. After lesson 2, you are ready for the method and the first four cases.

# %%
import copy

import torch
import torch.nn.functional as F
from torch import nn

from autograd_clinic import check_gradients, diagnose
from autograd_clinic.teaching import Progress, check, set_up

set_up()

# %% [markdown]
# ## Exercise 1: predict (1 minute)
#
# Here are two losses, with one `backward()` each. What happens at `second.backward()`?
# Replace `...` with `"runs"`, or with the error that you expect: `"freed"` or `"overwritten"`. Then
# run both cells.


# %% tags=["exercise"]
def two_losses():
    w = torch.tensor([1.0, 2.0], requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=0.1)
    first, second = w.sin().sum(), w.cos().sum()
    first.backward()
    optimizer.step()
    second.backward()


last_line = ...

# %%
check("09.1")

# %% [markdown] tags=["hint"]
# Do the two losses share a node of the computation graph that saved a tensor?

# %% [markdown] tags=["hint"]
# The derivative of `cos(w)` is `-sin(w)`, so it needs `w`. What happens to `w` before
# `second.backward()`?

# %% [markdown] tags=["solution"]
# ```diff
# -last_line = ...
# +last_line = "overwritten"
# ```
# The node of `cos` saved `w`, and `optimizer.step()` overwrote it before that node had run. Below,
# this cause is called **early-step**.

# %% [markdown] tags=["tempting"]
# ```diff
# -last_line = ...
# +last_line = "freed"
# ```
# `backward()` frees only the nodes that it visits, and `first.backward()` never visits `cos`.

# %% [markdown] tags=["tempting"]
# ```diff
# -last_line = ...
# +last_line = "runs"
# ```
# The node of `cos` saved `w` itself, not a copy. Does any line write into `w`?

# %% [markdown]
# ## The method
#
# **1. Get the original error back.** Take out any `retain_graph=True` that was added to silence an
# error. Run again with a new model, and `print` the step. Does step 1 fail, or step 2?
#
# **2. Ask the question that goes with the message.** A *holder* is our word for a variable or
# attribute that keeps a tensor, and with it a computation graph, from one step to the next. If you
# can't see one, use [lesson 2's search](02_hourglass.ipynb#Look).
#
# | PyTorch says | Ask | Causes |
# |:--|:--|:--|
# | "a second time", at step 1 or with no training | Which nodes do two `backward()` calls share? | shared-graph |
# | "a second time", at step 2 | Which holder keeps a tensor from before this step? | carried-state, computed-once, accumulated-loss, custom-function |
# | "modified by an inplace operation" | Which tensor has the shape in the message, and which line modifies it? | inplace-op, early-step |
# | "a leaf Variable", or "is a view and is being modified" | The line that raised is the write. Which tensor does it modify? | inplace-op |
# | "its base or another view of its base has been modified" | The line that raised only uses the view. Which earlier line modified its base? | inplace-op |
# | "does not require grad" | At which line does `grad_fn` become `None`? | cut-graph |
# | "Legacy autograd function" | Where is an instance of a `Function` called? | custom-function |
# | Nothing, but memory grows | Which tensors with a `grad_fn` do I keep? | accumulated-loss, carried-state |
# | Nothing, but it learns badly | Whose `.grad` is `None` after `backward()`? Do I write through `.data`, or have a custom `backward`? | cut-graph, inplace-op, custom-function |
#
# **3. Name the cause, and fix that.**
#
# | Cause | What happened | Fix | Lesson |
# |:--|:--|:--|:--|
# | **carried-state** | A tensor from one step, such as a hidden state, is used in the next. | Reset it. If its value should carry over, detach it. | [2](02_hourglass.ipynb), [3](03_munkres_gru.ipynb) |
# | **computed-once** | A tensor with a graph is computed before the loop, and every step uses it. | Compute it inside the loop. If it is a constant, compute it under `torch.no_grad()`. | [6](06_region_proposals.ipynb) |
# | **accumulated-loss** | A running total or a list keeps old losses, and so their graphs. | Keep `loss.item()`. If you call `backward()` on the total, reset it afterwards. | [8](08_silent_faults.ipynb) |
# | **shared-graph** | Two `backward()` calls in one step go through the same nodes. | Sum the losses, or detach the shared tensor for one of them. With no update between the calls, `retain_graph=True` is right too. | [7](07_two_losses.ipynb) |
# | **inplace-op** | An in-place operation overwrites a saved tensor, perhaps through a view or inside a layer. | Use the out-of-place form, which makes a new tensor. | [1](01_what_backward_needs.ipynb), [5](05_yolov3_amp.ipynb) |
# | **early-step** | Weights change between a forward pass and its backward pass. | Call `backward()` first, or keep those weights out of the graph. | [7](07_two_losses.ipynb) |
# | **custom-function** | A `torch.autograd.Function`, an operation with a custom `backward`, is misused. | Use static methods, save tensors on `ctx`, and call `.apply` on the class. | [4](04_yolo_tiny.ipynb) |
# | **cut-graph** | `detach()`, `.item()`, NumPy or `torch.tensor()` cuts the gradient path from the loss to a weight. | Compute the loss from the tensor that still has its graph. | [8](08_silent_faults.ipynb) |
#
# **4. Check the fix.** A program can run and still be wrong. Does every weight that should learn get
# the right gradient? Does memory stay flat? Does `backward()` visit only what it should?
#
# ## The clinic
#
# Each case has one fault, and no cause repeats. For each case:
#
# 1. Run its cell, which only defines a function. Then call that, as in `case_a()`, in a new cell.
# 2. Name the cause and the faulty line before you edit.
# 3. Edit the cell, run it, and run the check. Any right fix passes, if it keeps the program's data,
#    classes, layers and loss.
#
# ### Case A (3 minutes)
#
# A network answers questions about images. Its author has tried to save memory, and now it raises
# an error. (With `inplace=True`, a layer writes its output into its input. `nn.Dropout` sets a
# random share of its input to 0. Keep the dropout.)


# %% tags=["exercise"]
def case_a():
    images, questions = torch.randn(4, 8, 12), torch.randn(4, 8, 16)
    answers = torch.randint(5, (4, 8))
    vision = nn.Sequential(nn.Linear(12, 16), nn.ReLU(inplace=True))
    head = nn.Sequential(
        nn.Linear(16, 32),
        nn.ReLU(inplace=True),
        nn.Dropout(0.3, inplace=True),
        nn.Linear(32, 5),
    )
    optimizer = torch.optim.SGD([*vision.parameters(), *head.parameters()], lr=0.1)
    for step in range(4):
        scores = head(vision(images[step]) * questions[step])
        loss = F.cross_entropy(scores, answers[step])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %%
check("09.2")

# %% [markdown] tags=["hint"]
# The message names a tensor of shape `[8, 32]`. Which layers write into a tensor of that shape?

# %% [markdown] tags=["hint"]
# A write does harm only if a node has already saved the tensor. `Linear` saves its input. What does
# ReLU save?

# %% [markdown] tags=["solution"]
# ```diff
# -        nn.Dropout(0.3, inplace=True),
# +        nn.Dropout(0.3),
# ```
# The cause is **inplace-op**. The ReLU saved its output, and the dropout overwrote it. The two
# in-place ReLUs are harmless: each writes into the output of a `Linear`, which nothing has saved.

# %% [markdown] tags=["also-right"]
# ```diff
# -        nn.ReLU(inplace=True),
#          nn.Dropout(0.3, inplace=True),
# +        nn.ReLU(inplace=True),
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        nn.ReLU(inplace=True),
# +        nn.ReLU(),
# ```
# A ReLU saves its output, whether it works in place or not. What happens to that output next?

# %% [markdown] tags=["tempting"]
# ```diff
# -        nn.Dropout(0.3, inplace=True),
# ```
# The network should keep its dropout. Stop the dropout from modifying its input.

# %% [markdown]
# ### Case B (3 minutes)
#
# This program approximates a matrix by the product of two thin ones, and returns its error at each
# step. It runs, and its results are right. But in a long run, its memory grows and grows.


# %% tags=["exercise"]
def case_b():
    grid = torch.linspace(0, 3, 20)
    matrix = torch.outer(grid.sin(), grid.cos())
    left = torch.randn(20, 3, requires_grad=True)
    right = torch.randn(3, 20, requires_grad=True)
    optimizer = torch.optim.SGD([left, right], lr=0.5)
    size = matrix.norm()
    errors = []
    for step in range(12):
        error = (left @ right - matrix).norm() / size
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
        errors.append(error)
    return [f"{value:.3f}" for value in errors]


# %%
check("09.3")

# %% [markdown] tags=["hint"]
# Two things are made before the loop and used in it: `size` and `errors`. Print both at the end.
# Where do you see a `grad_fn`?

# %% [markdown] tags=["hint"]
# `backward()` frees the saved tensors, but the nodes stay in memory while a holder refers to them.
# Does the last line need each error's graph, or only its value?

# %% [markdown] tags=["solution"]
# ```diff
# -        errors.append(error)
# +        errors.append(error.item())
# ```
# The cause is **accumulated-loss**, and the holder is `errors`. Each entry kept its step's graph.
# `size` is computed before the loop too, but it depends on no weight, so it has no graph.

# %% [markdown] tags=["also-right"]
# ```diff
# -        errors.append(error)
# +        errors.append(error.detach().cpu().numpy())
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        errors.append(error)
# +        errors.append(error.clone())
# ```
# `clone()` copies the values, but the copy is still connected to the graph.

# %% [markdown] tags=["tempting"]
# ```diff
# -        errors.append(error)
# +        with torch.no_grad():
# +            errors.append(error)
# ```
# The list still gets tensors that have a `grad_fn`. Store only their values.

# %% [markdown] tags=["tempting"]
# ```diff
# -        errors.append(error)
# +        errors = [error]
# ```
# The function should still return the error of every step.

# %% [markdown]
# ### Case C (4 minutes)
#
# Nothing is trained here. The program asks how much each input adds to a network's score, and takes
# gradient times input as the answer. It raises an error. (`torch.autograd.grad(score, x)` runs a
# backward pass. It returns the gradient of `x` in a tuple, and leaves `.grad` alone.)


# %% tags=["exercise"]
def case_c():
    image_layer, table_layer = nn.Linear(9, 6), nn.Linear(4, 6)
    head = nn.Sequential(nn.Tanh(), nn.Linear(12, 1))
    image = torch.rand(5, 9, requires_grad=True)
    table = torch.rand(5, 4, requires_grad=True)
    both = torch.cat([image_layer(image), table_layer(table)], dim=1)
    score = head(both).sum()
    shares = []
    for x in (image, table):
        (gradient,) = torch.autograd.grad(score, x)
        shares.append((gradient * x).sum().item())
    return shares


# %%
check("09.4")

# %% [markdown] tags=["hint"]
# How many forward passes are there, and how many backward passes? Which layers are on the
# gradient paths to both inputs?

# %% [markdown] tags=["hint"]
# `torch.autograd.grad` takes a tuple of inputs too. Or ask whether any weight changes between the
# two calls.

# %% [markdown] tags=["solution"]
# ```diff
# -    for x in (image, table):
# -        (gradient,) = torch.autograd.grad(score, x)
# +    gradients = torch.autograd.grad(score, (image, table))
# +    for x, gradient in zip((image, table), gradients):
# ```
# The cause is **shared-graph**. Both calls go through `head`, and the first frees what it saved.
# One call gives both gradients. For once, `retain_graph=True` is right as well: it is the same
# graph, with no update in between.

# %% [markdown] tags=["also-right"]
# ```diff
# +    score.backward()
#      for x in (image, table):
# -        (gradient,) = torch.autograd.grad(score, x)
# +        gradient = x.grad
# ```

# %% [markdown] tags=["also-right"]
# ```diff
# -        (gradient,) = torch.autograd.grad(score, x)
# +        (gradient,) = torch.autograd.grad(score, x, retain_graph=True)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        (gradient,) = torch.autograd.grad(score, x)
# +        (gradient,) = torch.autograd.grad(score.clone(), x)
# ```
# The second call still goes through nodes of `head` that the first call has freed.

# %% [markdown] tags=["tempting"]
# ```diff
# -        (gradient,) = torch.autograd.grad(score, x)
# +        (gradient,) = torch.autograd.grad(score.detach(), x)
# ```
# `score.detach()` has no graph, so there is nothing to compute the gradients from.

# %% [markdown] tags=["tempting"]
# ```diff
# -        (gradient,) = torch.autograd.grad(score, x)
# +        score.backward(retain_graph=True)
# +        gradient = x.grad
# ```
# Each `backward()` adds to the `.grad` of both inputs. After two calls, `table.grad` is twice the
# gradient.

# %% [markdown]
# ### Case D (5 minutes)
#
# A classifier should say yes to about a fifth of its inputs. One batch is too small to tell, so a
# second loss looks at a moving average over the batches. The program raises an error. Both losses
# should train the model. (A *buffer* is a tensor that a module keeps, but doesn't train.)


# %% tags=["exercise"]
class RateLoss(nn.Module):
    def __init__(self, wanted):
        super().__init__()
        self.wanted = wanted
        self.register_buffer("average", torch.tensor(0.5))

    def forward(self, chances):
        self.average = 0.7 * self.average + 0.3 * chances.mean()
        return 10 * (self.average - self.wanted).square()


def case_d():
    inputs = torch.randn(4, 16, 6)
    labels = (inputs[..., :1] > 0.8).float()
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid())
    rate_loss = RateLoss(wanted=0.2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        chances = model(inputs[step])
        loss = F.binary_cross_entropy(chances, labels[step]) + rate_loss(chances)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %%
check("09.5")

# %% [markdown] tags=["hint"]
# It fails at step 2. The holder doesn't have to be in the model. Which other object keeps a tensor
# between steps?

# %% [markdown] tags=["hint"]
# The new average has two parts. One comes from earlier steps, and one from this batch. Which of
# them needs its graph?

# %% [markdown] tags=["solution"]
# ```diff
# -        self.average = 0.7 * self.average + 0.3 * chances.mean()
# +        self.average = 0.7 * self.average.detach() + 0.3 * chances.mean()
# ```
# The cause is **carried-state**, and the holder is `self.average`. Its value should carry over, so
# we detach it. We detach only the old average: the gradient reaches the model through `chances`.

# %% [markdown] tags=["also-right"]
# ```diff
# -        self.average = 0.7 * self.average + 0.3 * chances.mean()
# -        return 10 * (self.average - self.wanted).square()
# +        average = 0.7 * self.average + 0.3 * chances.mean()
# +        self.average = average.detach()
# +        return 10 * (average - self.wanted).square()
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        self.average = 0.7 * self.average + 0.3 * chances.mean()
# +        self.average = 0.7 * self.average + 0.3 * chances.mean().detach()
# ```
# The second loss has no graph now, so it trains nothing. This batch's part must keep its graph.

# %% [markdown] tags=["tempting"]
# ```diff
# -        self.average = 0.7 * self.average + 0.3 * chances.mean()
# +        self.average = 0.7 * 0.5 + 0.3 * chances.mean()
# ```
# The average starts afresh at every step. Its value should carry over, without its graph.

# %% [markdown] tags=["tempting"]
# ```diff
# -        loss.backward()
# +        loss.backward(retain_graph=True)
# ```
# `backward()` still reaches step 1's graph, and the optimizer has overwritten the weights it saved.

# %% [markdown]
# ### Case E (6 minutes)
#
# This program was written for an old PyTorch. It mixes signals, and treats a negative weight as 0.
# `Floor` is `clamp(min=0)` with a custom `backward`, which lets a negative weight rise again.
# Make the program run, with that same gradient. (If you skipped
# [lesson 4](04_yolo_tiny.ipynb#A-node-of-our-own), hint 2 shows what you need of it.)


# %% tags=["exercise"]
class Floor(torch.autograd.Function):
    def forward(self, values):
        self.save_for_backward(values < 0)
        return values.clamp(min=0)

    def backward(self, grad):
        (under,) = self.saved_tensors
        return grad.masked_fill(under & (grad > 0), 0)


def case_e():
    signals = torch.randn(4, 16, 6)
    targets = signals @ torch.tensor([1.0, -1.0, 1.0, -1.0, 1.0, 1.0])
    weights = torch.linspace(-1, 1, 6).requires_grad_()
    optimizer = torch.optim.SGD([weights], lr=0.1)
    floor = Floor()
    for step in range(4):
        mixed = signals[step] @ floor(weights)
        loss = F.mse_loss(mixed, targets[step])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %%
check("09.6")

# %% [markdown] tags=["hint"]
# Each call needs a node of its own to save its tensors on. How many objects does `floor = Floor()`
# make for four calls?

# %% [markdown] tags=["hint"]
# Today a `Function` has this form. PyTorch makes a new `ctx` for each call of `Square.apply(x)`.
#
# ```python
# class Square(torch.autograd.Function):
#     @staticmethod
#     def forward(ctx, x):
#         ctx.save_for_backward(x)
#         return x * x
#
#     @staticmethod
#     def backward(ctx, grad):
#         (x,) = ctx.saved_tensors
#         return grad * 2 * x
# ```

# %% [markdown] tags=["solution"]
# ```diff
# -    def forward(self, values):
# -        self.save_for_backward(values < 0)
# +    @staticmethod
# +    def forward(ctx, values):
# +        ctx.save_for_backward(values < 0)
# @@
# -    def backward(self, grad):
# -        (under,) = self.saved_tensors
# +    @staticmethod
# +    def backward(ctx, grad):
# +        (under,) = ctx.saved_tensors
# @@
# -    floor = Floor()
# +    floor = Floor.apply
# ```
# The cause is **custom-function**. One instance would be one node for all steps, and PyTorch no
# longer allows that. `.apply` makes a new node, `ctx`, for every call.

# %% [markdown] tags=["also-right"]
# ```diff
# -    floor = Floor()
# @@
# -        mixed = signals[step] @ floor(weights)
# +        mixed = signals[step] @ Floor.apply(weights)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        mixed = signals[step] @ floor(weights)
# +        mixed = signals[step] @ floor.forward(weights)
# ```
# This is the gradient of a plain `clamp`, so a negative weight stays negative. `Floor.backward`
# runs only if the call goes through `.apply`.

# %% [markdown] tags=["tempting"]
# ```diff
# -        mixed = signals[step] @ floor(weights)
# +        mixed = signals[step] @ (weights + (weights.clamp(min=0) - weights).detach())
# ```
# This lets every gradient through. `Floor` blocks those that would lower a negative weight further.

# %% [markdown] tags=["tempting"]
# ```diff
# -    floor = Floor()
# @@
# -        mixed = signals[step] @ floor(weights)
# +        mixed = signals[step] @ Floor()(weights)
# ```
# The program still calls an instance of `Floor`. Call a method of the class instead.

# %% [markdown]
# ### Case F (7 minutes)
#
# To train more smoothly, this program keeps a model's outputs near those of its previous version.
# When the loss is computed, `previous` should be exactly one update behind `model`. Only `model`
# learns. The program raises an error. (`load_state_dict` gives one model the weights of another.)


# %% tags=["exercise"]
def case_f():
    inputs, targets = torch.randn(4, 16, 4), torch.randn(4, 16, 1)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    previous = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        x = inputs[step].clone()
        x -= x.mean()
        now, before = model(x), previous(x)
        loss = F.mse_loss(now, targets[step])
        loss += F.mse_loss(now, before)
        previous.load_state_dict(model.state_dict())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %%
check("09.7")

# %% [markdown] tags=["hint"]
# The message names a tensor of shape `[8, 1]`. Neither `x` nor `loss` has that shape. A `Linear`
# saves its weight, transposed.

# %% [markdown] tags=["hint"]
# Which line between the forward pass and `backward()` changes a weight? Does `backward()` need to
# go through that network at all?

# %% [markdown] tags=["solution"]
# ```diff
# -        now, before = model(x), previous(x)
# +        now = model(x)
# +        with torch.no_grad():
# +            before = previous(x)
# ```
# The cause is **early-step**. `load_state_dict` writes in place, as an optimizer does, and it
# overwrote a weight that the graph of `before` had saved. `previous` doesn't learn, so it needs no
# graph. The `-=` and the `+=` write into tensors that nothing has saved yet.

# %% [markdown] tags=["solution"]
# ```diff
# -        previous.load_state_dict(model.state_dict())
# @@
#          loss.backward()
# +        previous.load_state_dict(model.state_dict())
# ```
# Now the weights are copied after `backward()`. That gives `model` the same gradient, but
# `backward()` still computes gradients for `previous`, which nothing uses.

# %% [markdown] tags=["hidden-solution"]
# ```diff
# -        previous.load_state_dict(model.state_dict())
# +        previous = copy.deepcopy(model)
# ```
# A new copy leaves the saved weights alone. This too computes unused gradients for `previous`.

# %% [markdown] tags=["also-right"]
# ```diff
# -    previous = copy.deepcopy(model)
# +    previous = copy.deepcopy(model).requires_grad_(False)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        previous.load_state_dict(model.state_dict())
# @@
#          optimizer.step()
# +        previous.load_state_dict(model.state_dict())
# ```
# `previous` now equals `model` when the loss is computed, so the second loss is always 0. It should
# be one update behind.

# %% [markdown] tags=["tempting"]
# ```diff
# -        previous.load_state_dict(model.state_dict())
# ```
# `previous` keeps the first weights for ever. It should follow `model`, one update behind.

# %% [markdown] tags=["tempting"]
# ```diff
# -        x -= x.mean()
# +        x = x - x.mean()
# @@
# -        loss += F.mse_loss(now, before)
# +        loss = loss + F.mse_loss(now, before)
# ```
# Those two writes were harmless, and a method call can write in place too. Which tensor has the
# shape in PyTorch's message?

# %% [markdown]
# ### Case G (8 minutes)
#
# Twelve cities are joined by roads. An encoder describes each city, and an attention layer lets it
# look at its neighbours. Both should learn. The author has silenced one error already, and now has
# another.


# %% tags=["exercise"]
class Neighbours(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.match = nn.Linear(width, width)
        self.out = nn.Linear(width, 1)

    def forward(self, cities, roads):
        scores = self.match(cities) @ cities.T
        scores[~roads] = -1e4
        return self.out(scores.softmax(dim=1) @ cities)


def case_g():
    facts, traffic = torch.randn(12, 5), torch.randn(12, 1)
    roads = (torch.rand(12, 12) < 0.3) | torch.eye(12, dtype=torch.bool)
    encoder = nn.Sequential(nn.Linear(5, 16), nn.ReLU(inplace=True), nn.Linear(16, 8))
    cities = encoder(facts)
    model = Neighbours(width=8)
    optimizer = torch.optim.SGD([*encoder.parameters(), *model.parameters()], lr=0.1)
    for step in range(4):
        loss = F.mse_loss(model(cities, roads), traffic)
        optimizer.zero_grad()
        loss.backward(retain_graph=True)
        optimizer.step()


# %%
check("09.8")

# %% [markdown] tags=["hint"]
# Start with point 1 of the method. What was the original error, and at which step does it come?

# %% [markdown] tags=["hint"]
# The loop uses `cities`, `roads` and `traffic` in every step. Which of them has a `grad_fn`?

# %% [markdown] tags=["solution"]
# ```diff
# -    cities = encoder(facts)
# @@
#      for step in range(4):
# +        cities = encoder(facts)
# @@
# -        loss.backward(retain_graph=True)
# +        loss.backward()
# ```
# The cause is **computed-once**, and the holder is `cities`. With `retain_graph=True`, step 2 went
# back through the encoder's old graph, whose weights the optimizer had overwritten. The two writes
# in the forward pass are harmless, or step 1 would have failed already.

# %% [markdown] tags=["also-right"]
# ```diff
#          optimizer.step()
# +        cities = encoder(facts)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        scores[~roads] = -1e4
# +        scores = scores.masked_fill(~roads, -1e4)
# ```
# Step 1 ran, so the writes in the forward pass do no harm. What does step 2 have from step 1?

# %% [markdown] tags=["tempting"]
# ```diff
# -        loss.backward(retain_graph=True)
# +        loss.backward()
# ```
# That is the original error, and a good start. Now find the holder.

# %% [markdown] tags=["tempting"]
# ```diff
# -    cities = encoder(facts)
# +    cities = encoder(facts).detach()
# ```
# `detach()` cuts the gradient path to the encoder, and the encoder should learn too.

# %% [markdown]
# ### Case H (9 minutes)
#
# This program learns to match images with their captions. It borrows a classifier, and takes the
# features from before its softmax. It also returns every step's features, for a plot. There is no
# error. All of `model` should learn, and not all of it does. (`nn.EmbeddingBag` turns the words of
# a caption into one vector.)


# %% tags=["exercise"]
def case_h():
    images, captions = torch.randn(4, 8, 12), torch.randint(30, (4, 8, 5))
    classifier = nn.Sequential(
        nn.Linear(12, 16), nn.GELU(), nn.Linear(16, 10), nn.Softmax(dim=1)
    )
    project, text = nn.Linear(10, 8), nn.EmbeddingBag(30, 8)
    model = nn.ModuleList([classifier, project, text])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    features = []

    def keep(layer, inputs, output):
        features.append(output.detach())

    classifier[2].register_forward_hook(keep)
    for step in range(4):
        classifier(images[step])
        scores = project(features[-1]) @ text(captions[step]).T
        loss = F.cross_entropy(scores, torch.arange(8))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return torch.stack(features)


# %%
check("09.9")

# %% [markdown] tags=["hint"]
# After the backward, print `[n for n, p in model.named_parameters() if p.grad is None]`.

# %% [markdown] tags=["hint"]
# Both the loss and the plot use `features`. Which of them needs the graph? What happens to memory
# if the list keeps every step's graph?

# %% [markdown] tags=["hint"]
# `classifier[:3]` is the classifier without its softmax. Or detach each entry of the list after
# its `backward()`.

# %% [markdown] tags=["solution"]
# ```diff
# -        classifier(images[step])
# -        scores = project(features[-1]) @ text(captions[step]).T
# +        without_softmax = classifier[:3]
# +        seen = without_softmax(images[step])
# +        scores = project(seen) @ text(captions[step]).T
# ```
# The cause is **cut-graph**. The loss read a detached tensor, so the classifier got no gradient.
# The `detach()` is right for the plot: without it, the list would hold every step's graph. So the
# loss and the plot each get their own tensor.

# %% [markdown] tags=["also-right"]
# ```diff
# -        features.append(output.detach())
# +        features.append(output)
# @@
#          optimizer.step()
# +        features[-1] = features[-1].detach()
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        features.append(output.detach())
# +        features.append(output)
# ```
# The gradients are right now, and that was the hard part. But now the list keeps every step's
# graph. Only this step's loss needs one.

# %% [markdown] tags=["tempting"]
# ```diff
# -        features.append(output.detach())
# +        features.append(output.detach().requires_grad_())
# ```
# The gradient path to the classifier is still cut. `requires_grad_()` makes a new leaf, and doesn't
# reconnect the tensor to its graph.

# %% [markdown] tags=["tempting"]
# ```diff
# -        scores = project(features[-1]) @ text(captions[step]).T
# +        scores = project(classifier[:3](images[step])) @ text(captions[step]).T
# ```
# The classifier runs twice in each step, so the hook adds every entry twice.

# %% [markdown]
# ## The diagnosis, on your code
#
# The course's diagnosis follows this method for you. To install it in a project of your own,
# activate that project's environment and run `pip install --no-deps FOLDER`, where `FOLDER` holds
# the course's `run.py`. It needs only PyTorch.
#
# ### Around a block
#
# You know `diagnose()` from lesson 2. It also finds faults that raise no error, once it has seen a
# few steps. Here a loop adds up its losses for a report.

# %%
with diagnose() as run:
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    total = 0
    for x in torch.randn(8, 16, 3):
        loss = model(x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss

assert run.findings[0].cause == "accumulated-loss", (
    "The diagnosis should name the running total."
)
run

# %% [markdown]
# Each `+=` has attached one more step's graph to `total`. The **culprit** is the line to look at
# first. If the block raises, you get the error as usual, and can read `run` in the next cell.
#
# The table under the report is `run.gradients`. It shows which loss reaches each layer, and whether
# the step changes it. Read it even when there is no finding.
#
# ### From a terminal
#
# Your program needs no change. Type `autograd-clinic diagnose` in place of `python`.
#
# | To diagnose | Type |
# |:--|:--|
# | a script | `autograd-clinic diagnose train.py --your --arguments` |
# | a module, as with `python -m` | `autograd-clinic diagnose -m my_package.train` |
# | the first 50 steps of a long job | `autograd-clinic diagnose --steps 50 train.py` |
# | all processes of a `torchrun` job | `autograd-clinic diagnose -m torch.distributed.run --nproc-per-node 2 train.py` |
# | a notebook, from top to bottom | `autograd-clinic diagnose mine.ipynb` |
# | your tests, so that a silent fault fails them | `pytest --diagnose` |
#
# We try the first row from here, on a script whose loss is a new tensor made from a list.

# %%
SCRIPT = """\
import torch

model = torch.nn.Linear(3, 1)
errors = [model(x).square().sum() for x in torch.randn(4, 3)]
loss = torch.tensor(errors).mean()
loss.backward()
"""

# %% [markdown]
# The next cell runs it in a temporary folder, and prints the report that follows PyTorch's
# traceback. `python -m autograd_clinic` is the same as `autograd-clinic`.

# %%
import subprocess
import sys
import tempfile
from pathlib import Path

command = [sys.executable, "-m", "autograd_clinic", "diagnose", "train.py"]
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "train.py").write_text(SCRIPT)
    for _ in Progress(1, "Running the script"):
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)

print(result.stderr[result.stderr.index("Diagnosis") :])

# %% [markdown]
# PyTorch raised at line 6, but the culprit is line 5, where `torch.tensor` cut the gradient path.
#
# ### In a notebook
#
# Load the extension in your first cell. From then on it watches every cell.

# %%
# %load_ext autograd_clinic

# %% [markdown]
# In a notebook, the fault and the error are often in different cells. This one looks harmless.

# %%
log_scale = torch.zeros(3, requires_grad=True)
scale = log_scale.exp()

# %% [markdown] tags=["predict"]
# **Predict.** The next cell is meant to fail. Which cause will the diagnosis name?
#
# - [ ] carried-state :: No step hands a tensor to the next. Where does `scale` come from?
# - [x] computed-once :: `scale` and its graph are made before the loop. Step 1 frees what `exp`
#   saved, and step 2 needs it again.
# - [ ] shared-graph :: That takes two `backward()` calls in one step.

# %% tags=["raises-exception"]
optimizer = torch.optim.SGD([log_scale], lr=0.1)
for x in torch.randn(4, 3):
    optimizer.zero_grad()
    (x * scale).square().sum().backward()
    optimizer.step()

# %% [markdown]
# To see the report again, start from `%load_ext`: the diagnosis must watch both cells.
#
# Watching slows each step a little, so switch it off when you are done.

# %%
# %unload_ext autograd_clinic

# %% [markdown]
# The diagnosis sees only the code that ran, and it can't know what you meant. So "no finding" is no
# proof, and where it offers two fixes the choice is yours.
#
# ### Without a reference
#
# The lessons compare a fix with a correct network, and at work you have none. `check_gradients`
# moves each weight a little, and compares the change in the loss with what autograd says. Here a
# `detach()` hides one of the first layer's two paths to the loss.

# %%
torch.manual_seed(0)
model, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.randn(8, 3)


def loss_fn():
    hidden = model[0](x)
    return (hidden + model[1](hidden.detach())).square().mean()


result = check_gradients(loss_fn, model)
assert result.wrong == ["0.weight", "0.bias"], (
    "The detach should make only the first layer's gradients wrong."
)
result

# %% [markdown]
# The first layer has a gradient, and it is not the derivative of the loss. In a test, write
# `assert check_gradients(loss_fn, model)`.
#
# ## Quiz
#
# Click the answer that you think is right.

# %% [markdown] tags=["quiz"]
# **1. A loop has `retain_graph=True`. Step 1 runs, and step 2 raises the in-place error. What do
# you do first?**
#
# - [ ] Replace every `+=` in the model. :: Those writes ran in step 1 too, and did no harm there.
# - [ ] Change the line that anomaly mode shows. :: That line saved the tensor. The write and the
#   holder are elsewhere.
# - [x] Take out `retain_graph=True`, and look for a holder. :: `backward()` has reached step 1's
#   graph, and the optimizer has overwritten the weights that it saved.

# %% [markdown] tags=["quiz"]
# **2. You have found the holder. When is `detach()` the right fix?**
#
# - [ ] Always, because the error goes away. :: It also goes away when you cut off weights that
#   should learn, as in Case G.
# - [x] When later steps need its value, and no weight should learn through it. :: Then you want
#   the value without its graph, as with the old average in Case D.
# - [ ] When you need a copy that is safe to write into. :: `detach()` shares the memory. `clone()`
#   copies.

# %% [markdown] tags=["quiz"]
# **3. The error has gone, and the loss goes down. What do you know?**
#
# - [x] That `backward()` ran, and that some weights learn. :: That is all. Check which weights got
#   a gradient, and which tensors you keep from step to step.
# - [ ] That the gradients are right. :: A loss can fall while a part of the network gets no
#   gradient, or a wrong one.
# - [ ] That no old graph is alive, since `zero_grad()` clears it. :: `zero_grad()` clears `.grad`.
#   Case B calls it in every step, and keeps every graph.

# %% [markdown]
# ## Remember
#
# - Go from the message and the step to the cause. The traceback shows where `backward()`
#   failed, and the faulty line is usually elsewhere.
# - If a saved tensor was **freed**, look for a **holder** or a second `backward()`. If it was
#   **overwritten**, look for an in-place write between the forward pass and `backward()`.
# - Decide which weights should learn before you choose a fix. Then check gradients and memory.
#
# Now take the [exit test](exit_test.ipynb). For other trouble, there are lessons on
# [NaN gradients](11_nan_gradients.ipynb), [weights that never move](12_weights_that_never_move.ipynb)
# and [bigger models](13_bigger_models.ipynb). Your copy also has:
#
# - `field-guide.md`, in which you can look up an error message.
# - `cases/`, with more programs to practise on, and their fixes.

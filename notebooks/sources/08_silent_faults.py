# %% [markdown]
# # 8. Silent faults
#
# An error is the good case: PyTorch noticed. This lesson has five faults that it does not notice.
# The loop runs, and the gradient is wrong, or missing, or memory fills up. Four of the five come
# from silencing an error without fixing its cause.
#
# We measure the harm of each, and write three checks in plain PyTorch that you can take home. You
# need lessons [1](01_what_backward_needs.ipynb) and [2](02_hourglass.ipynb), and it helps to know
# [4](04_yolo_tiny.ipynb) and [7](07_two_losses.ipynb). Allow 83 minutes.
# In a hurry? Choose *Run > Run All Cells* and skip to [All five](#All-five).

# %%
import gc
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torchviz import make_dot

# %%
from autograd_clinic import diagnose, draw
from autograd_clinic.teaching import Progress, check, compare, flip_through
from autograd_clinic.teaching import set_up, show, side_by_side, table
from autograd_clinic.teaching.plots.spirals import plot_spirals

set_up()

# %% [markdown]
# ## A network to trust
#
# The task is to tell two spirals apart. We train on 256 points, and hold out 1,000 others.


# %%
def spirals(count, seed):
    torch.manual_seed(seed)
    labels, along = torch.tensor([1.0, -1.0]).repeat(count // 2), torch.rand(count)
    angles, radii = 2.5 * torch.pi * along, labels * (0.3 + 2.7 * along)
    points = radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1)
    return points + 0.1 * torch.randn(count, 2), labels


TRAIN, TEST = spirals(256, seed=1), spirals(1000, seed=2)
show(plot_spirals(*TRAIN, {}), alt="Two spirals of points wind around each other.")

# %% [markdown]
# The network has three layers. The middle one is a residual block: a skip connection adds its
# input to its output. The loss is the mean squared error from the ground-truth labels, 1 and -1.
# `loss_of` converts the data to the model's dtype, because one of our checks needs float64.


# %%
class SpiralNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 16), nn.Linear(16, 16)
        self.head = nn.Linear(16, 1)

    def block(self, hidden):
        return torch.tanh(self.second(hidden)) + hidden

    def forward(self, points):
        return self.head(self.block(torch.tanh(self.first(points)))).squeeze(1)


def loss_of(model, data=TRAIN):
    points, labels = (part.to(model.head.weight.dtype) for part in data)
    return F.mse_loss(model(points), labels)


# %% [markdown]
# Here is a correct loop. Each fault will change the block or the loop. `trained` starts every
# network from the same weights.


# %%
def train(model, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        loss = loss_of(model)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def trained(model_class, loop=train, steps=400):
    torch.manual_seed(0)
    model = model_class()
    loop(model, steps)
    return model


# %% [markdown]
# `report` scores networks on the held-out points. An answer counts as right when it has the sign of
# the label.


# %%
@torch.no_grad()
def report(models):
    rows = []
    for name, model in models.items():
        accuracy = (model(TEST[0]).sign() == TEST[1]).float().mean()
        rows.append([name, loss_of(model, TEST).item(), accuracy.item()])
    table(["", "held-out loss", "accuracy"], rows)


correct = trained(SpiralNet)
report({"untrained": trained(SpiralNet, steps=0), "correct": correct})
assert loss_of(correct, TEST) < 0.1, (
    "The correct network should reach a held-out loss under 0.1."
)

# %% [markdown]
# ## Wrong gradients
#
# ### Fault 1: a write through `.data`
#
# Someone writes the block with `+=`. This is meant to fail, because `tanh` saves its output.


# %% tags=["raises-exception"]
class InPlaceNet(SpiralNet):
    def block(self, hidden):
        out = torch.tanh(self.second(hidden))
        out += hidden
        return out


train(InPlaceNet(), steps=4)

# %% [markdown]
# They search for the message, and read that `.data` makes it go away. It does. The forward pass
# even gives the same numbers as the correct network.


# %%
class DataNet(SpiralNet):
    def block(self, hidden):
        out = torch.tanh(self.second(hidden))
        out.data += hidden
        return out


train(DataNet(), steps=4)
torch.equal(loss_of(trained(DataNet, steps=0)), loss_of(trained(SpiralNet, steps=0)))

# %% [markdown]
# ### Exercise 1: predict (2 minutes)
#
# Here is the same trick on one number. The node of `exp` saves its output, and uses it as the
# derivative. What number does this function return?


# %% tags=["exercise"]
def gradient_after_the_write():
    w = torch.tensor(0.0, requires_grad=True)
    y = w.exp()
    y.data += 2
    y.backward()
    return w.grad.item()


gradient_of_w = ...

# %%
check("08.1")

# %% [markdown] tags=["hint"]
# `y.data` is not a copy. Which number is in the memory of `y` when backward runs?

# %% [markdown] tags=["hint"]
# The node saved `y` itself, and backward uses whatever number is in it by then.

# %% [markdown] tags=["solution"]
# ```diff
# -gradient_of_w = ...
# +gradient_of_w = 3
# ```
# The node saved $e^0 = 1$. The write changed that to 3, and backward used the 3. The true derivative of
# $e^w + 2$ is 1.

# %% [markdown] tags=["tempting"]
# ```diff
# -gradient_of_w = ...
# +gradient_of_w = 1
# ```
# That is the true derivative. But is the 1 that the node saved still there?

# %% [markdown] tags=["tempting"]
# ```diff
# -gradient_of_w = ...
# +gradient_of_w = "overwritten"
# ```
# The tensor is overwritten, but PyTorch doesn't notice. The function returns a number.

# %% [markdown]
# ### What `.data` hides
#
# We draw the block's computation graph in both versions, with only its bias trainable.


# %%
def block_graph(model_class):
    model = model_class().requires_grad_(False)
    model.second.bias.requires_grad_()
    return draw({"out": model.block(torch.ones(1, 16))}, params=model)


side_by_side(
    {"`out +=`": block_graph(InPlaceNet), "`out.data +=`": block_graph(DataNet)}
)

# %% [markdown]
# The graph on the right looks healthy, but hides two faults. `out.data` shares the memory of `out`, but
# has no graph and a version counter of its own. So the addition has no node, and no gradient flows
# through the skip connection. And the saved output is still overwritten, but the version of `out`
# doesn't change, so PyTorch can't tell.
#
# ### Check 1: gradients against a reference
#
# A gradient is a slope, and we can measure a slope without backward. Nudge one entry of a weight up
# and down, and see how much the loss changes. This is called **finite differences**, and
# `torch.autograd.gradcheck` works the same way. Here are the slopes of four biases, and what backward
# says they are.


# %%
@torch.no_grad()
def measured_slopes(model, parameter, nudge=1e-6):
    slopes = []
    for entry in parameter.detach().view(-1)[:8]:
        entry += nudge
        above = loss_of(model)
        entry -= 2 * nudge
        slopes.append((above - loss_of(model)) / (2 * nudge))
        entry += nudge
    return torch.stack(slopes)


for net in (SpiralNet, DataNet):
    model = trained(net, steps=0).double()  # float32 would round the nudge away
    loss_of(model).backward()
    slopes, grad = measured_slopes(model, model.second.bias), model.second.bias.grad
    for name, numbers in [("measured", slopes), ("backward", grad)]:
        print(f"{net.__name__:9} {name}", *(f"{number:8.4f}" for number in numbers[:4]))

# %% [markdown]
# Both networks have the same slopes, but only `SpiralNet`'s backward finds them. Our check makes this
# comparison for every parameter, after one step of the real loop. An error of 0.10 means that the gradient is off by a tenth of its true size.


# %%
def gradient_errors(model, loop):
    model.double()
    slopes = {name: measured_slopes(model, p) for name, p in model.named_parameters()}
    loop(model, steps=1)
    errors = {}
    for name, parameter in model.named_parameters():
        claimed = 0 if parameter.grad is None else parameter.grad.flatten()[:8]
        size = slopes[name].norm().clamp(min=1e-4)  # a true gradient can be 0
        errors[name] = ((claimed - slopes[name]).norm() / size).item()
    return errors


# %% [markdown] tags=["predict"]
# **Predict.** The write comes just after the layer `second`. Which layers get a wrong gradient?
#
# - [ ] Only `second`. :: The gradient of `first` is computed from the one that comes out of the block.
# - [x] `second` and `first`. :: Backward reaches the head before the fault, and the other two layers
#   after it. So look for a fault just after the last layer whose gradient is wrong.
# - [ ] `second` and `head`. :: The forward pass is right, and backward starts at the head.

# %%
good = gradient_errors(trained(SpiralNet, steps=0), train)
bad = gradient_errors(trained(DataNet, steps=0), train)
rows = [[name, good[name], bad[name]] for name in good]
table(["error of", "correct", "`.data`"], rows)

# %% tags=["claim"]
assert max(good.values()) < 1e-4 and bad["head.weight"] < 1e-4, (
    "The correct network, and the faulty one's head, should have right gradients."
)
assert bad["first.weight"] > 0.05 and bad["second.weight"] > 0.05, (
    "The write should make the gradients of both earlier layers wrong."
)

# %% [markdown]
# `diagnose()` watches the writes themselves, so it can name the line and mark the node.

# %%
with diagnose() as run:
    train(DataNet(), steps=1)

run.findings[0]

# %% [markdown]
# ### Fault 2: a tensor kept on `ctx`
#
# A custom `torch.autograd.Function` is an operation whose backward you write yourself, as in lesson 4.
# Its `forward` should save tensors with `ctx.save_for_backward`. This author did, and got the in-place
# error. Then they found that the error goes away if they store the tensor as an attribute of `ctx`.


# %%
class KeptTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.tanh(x)
        ctx.result = result.detach()
        return result

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output * (1 - ctx.result**2)


class CtxNet(SpiralNet):
    def block(self, hidden):
        out = KeptTanh.apply(self.second(hidden))
        out += hidden
        return out


# %% [markdown]
# The formula in `backward` is right. But `detach()` doesn't copy, so the `+=` overwrites `ctx.result`.
# And PyTorch never checks the version of a tensor that is only an attribute of `ctx`.

# %%
ctx_errors = gradient_errors(trained(CtxNet, steps=0), train)
table(["error of", "`ctx.result`"], list(ctx_errors.items()))
assert ctx_errors["second.weight"] > 0.05, (
    "The write should make the second layer's gradient wrong."
)

# %% [markdown]
# Here is the Function with `save_for_backward`. We try it with the `+=`, and with a plain `+`.


# %%
class SavedTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.tanh(x)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, grad_output):
        (result,) = ctx.saved_tensors
        return grad_output * (1 - result**2)


# %%
class SavedNet(SpiralNet):
    def block(self, hidden):
        out = SavedTanh.apply(self.second(hidden))
        out += hidden
        return out


class FixedNet(SpiralNet):
    def block(self, hidden):
        return SavedTanh.apply(self.second(hidden)) + hidden


compare(
    {
        "`ctx.result` and `+=`": lambda: train(CtxNet(), 4),
        "`save_for_backward` and `+=`": lambda: train(SavedNet(), 4),
        "`save_for_backward` and `+`": lambda: train(FixedNet(), 4),
    },
    reference=lambda: train(SpiralNet(), 4),
)

# %% [markdown]
# `save_for_backward` brings the error back, and the error was right. The fix, for fault 1 too, is to
# write `out + hidden`, which makes a new tensor.
#
# ### What a wrong gradient costs

# %% [markdown] tags=["predict"]
# **Predict.** We train with each of the two faults. The loss starts at about 1. What does it do?
#
# - [ ] It rises, or becomes NaN. :: That would at least warn you. But the head's gradient is still right.
# - [ ] It stays at about 1. :: Every layer still gets a gradient, and the head's is right.
# - [x] It falls, but not as far as it should. :: It ends at more than twice the correct network's loss.
#   With nothing to compare it with, you would blame the learning rate or the size of the network.

# %%
with_data, with_ctx = trained(DataNet), trained(CtxNet)
report({"correct": correct, "`.data`": with_data, "`ctx.result`": with_ctx})

# %% tags=["claim"]
for faulty in (with_data, with_ctx):
    assert 2 * loss_of(correct, TEST) < loss_of(faulty, TEST) < 0.9, (
        "Each faulty network should learn, but less than the correct one."
    )

# %% [markdown]
# Move the slider to compare the three networks during training. Blue is where a network answers 1.

# %%
nets, maps = {"correct": SpiralNet, ".data": DataNet, "ctx.result": CtxNet}, {}
for index in Progress(4):
    steps = 50 * 2**index
    models = {name: trained(net, steps=steps) for name, net in nets.items()}
    maps[f"After {steps} steps"] = plot_spirals(*TRAIN, models)

flip_through(maps, label="snapshot")

# %% [markdown]
# ### Fault 3: a fused optimizer's early step
#
# This loop updates the head first, and only then runs backward for the other layers. (`inputs=` lists
# the only parameters that get a gradient.) As in lesson 7, the step overwrites a weight that the second
# backward needs. With an ordinary Adam, `fused=False`, it is meant to fail.


# %% tags=["raises-exception"]
def train_head_first(model, steps, fused=True, lr=0.01):
    head = list(model.head.parameters())
    body = [*model.first.parameters(), *model.second.parameters()]
    head_optimizer = torch.optim.Adam(head, lr, fused=fused)
    body_optimizer = torch.optim.Adam(body, lr, fused=fused)
    for _ in range(steps):
        loss = loss_of(model)
        model.zero_grad()
        loss.backward(inputs=head, retain_graph=True)
        head_optimizer.step()
        loss.backward(inputs=body)
        body_optimizer.step()


train_head_first(SpiralNet(), steps=4, fused=False)

# %% [markdown]
# With `fused=True`, an optimizer does its whole update in one operation, which is faster. People
# switch it on for speed alone. But look at what it does to the version counter.

# %%
for fused in (False, True):
    w = torch.tensor(1.0, requires_grad=True)
    w.square().backward()
    torch.optim.Adam([w], lr=0.1, fused=fused).step()
    print(f"fused={fused}: w is {w.item():.1f}, at version {w._version}")

# %% [markdown]
# The fused step overwrites the weight without counting the write. So the same loop now runs, and its second
# backward reads the head's new weight in place of the saved one. Check 1 shows how far off
# the first step's gradient is.

# %%
rows = []
for rate in (0.001, 0.01, 0.1):
    loop = partial(train_head_first, lr=rate)
    errors = gradient_errors(trained(SpiralNet, steps=0), loop)
    rows.append([str(rate), max(errors.values())])

table(["learning rate", "largest error"], rows)
assert 1e-3 < rows[0][1] < rows[1][1] < rows[2][1], (
    "The gradient's error should grow with the learning rate."
)

# %% [markdown]
# The error grows with the size of the update. Here is a full training at our rate of 0.01.

# %%
head_first = trained(SpiralNet, train_head_first)
report({"correct": correct, "fused early step": head_first})
assert loss_of(head_first, TEST) < 0.1, (
    "This wrong gradient should still reach a held-out loss under 0.1."
)

# %% [markdown]
# Here the wrong gradient did no visible harm. Another network or a higher rate may be less lucky, so a good score
# doesn't prove a right gradient. The fix is that of lesson 7: both backward calls first, then both
# steps. And try any new loop once without `fused=True`. Checkpointing can hide a write too, as
# [lesson 13](13_bigger_models.ipynb#Checkpointing) shows.
#
# ## Missing gradients
#
# ### Fault 4: a cut graph, hidden by `requires_grad = True`
#
# This author computes the loss in NumPy. PyTorch refuses `numpy()` on a tensor that requires grad,
# so they added a `detach()`. The loop is meant to fail.


# %% tags=["raises-exception"]
def numpy_loss(model):
    points, labels = (part.to(model.head.weight.dtype) for part in TRAIN)
    misses = (model(points) - labels).detach().numpy()
    return torch.tensor((misses**2).mean())


model = SpiralNet()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(4):
    loss = numpy_loss(model)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

# %% [markdown]
# The message says that the loss "does not require grad". So they make it require grad, and the
# error is gone.


# %%
def train_covered(model, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        loss = numpy_loss(model)
        loss.requires_grad = True
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


train_covered(SpiralNet(), steps=4)

# %% [markdown]
# We freeze everything but the head's bias, and draw the correct loss beside this one.

# %%
model = SpiralNet().requires_grad_(False)
names = {"head.bias": model.head.bias.requires_grad_()}
plain, covered = loss_of(model), numpy_loss(model).requires_grad_()
side_by_side(
    {
        "In PyTorch": make_dot(plain, params=names | {"loss": plain}),
        "Through NumPy": make_dot(covered, params=names | {"loss": covered}),
    }
)

# %% [markdown]
# On the right, no gradient path leads from the loss to the bias. The graph was **cut** at the
# `detach()`, and `requires_grad = True` doesn't join it again. It only makes the loss a new leaf, where
# backward starts and ends. `.item()`, `.data`, `torch.tensor(...)` and `argmax` cut a graph too.
#
# ### Check 2: does every parameter get a gradient?
#
# Run one step, and list the parameters that should learn and got nothing. The list should be empty.


# %%
def without_gradient(model, loop):
    loop(model, steps=1)
    trainable = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    return [name for name, p in trainable if p.grad is None or not p.grad.any()]


print("correct:", without_gradient(SpiralNet(), train))
print("cut:    ", *without_gradient(SpiralNet(), train_covered))

# %% [markdown]
# The optimizer skips a parameter whose `.grad` is `None`, with no warning. So 400 steps change nothing.

# %%
untrained = trained(SpiralNet, steps=0)
after_covered = trained(SpiralNet, train_covered)
report({"untrained": untrained, "cut graph, 400 steps": after_covered})
assert loss_of(after_covered, TEST) == loss_of(untrained, TEST), (
    "With the graph cut, training should change no weight."
)

# %% [markdown]
# The fix is to stay in PyTorch from the weights to the loss. A loss never needs
# `requires_grad = True`. A cut in the middle of a network is harder to see: it raises no error at
# all, and the layers after it still learn. [Lesson 12](12_weights_that_never_move.ipynb) has the other
# reasons why a weight never changes.
#
# ## Growing memory
#
# ### Fault 5: losses that pile up
#
# This loop keeps a history for a plot: at each step, the training loss and the held-out loss.


# %%
def train_with_history(model, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    history = []
    for _ in range(steps):
        loss = loss_of(model)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss)
        history.append(loss_of(model, TEST))
    return history


# %% [markdown] tags=["predict"]
# **Predict.** Each entry is a tensor with one number. Which kind keeps more memory alive?
#
# - [ ] Both keep the same. :: Each keeps its whole graph alive. But only one has had a backward.
# - [ ] A training loss. :: It keeps its nodes, but `backward()` has freed their saved tensors.
# - [x] A held-out loss. :: It never gets a backward, so none of its saved tensors is ever freed.

# %%
model = SpiralNet()
training, held_out = train_with_history(model, steps=1)
side_by_side(
    {
        "A training loss": draw({"history[0]": training}, params=model),
        "A held-out loss": draw({"history[1]": held_out}, params=model),
    }
)

# %% [markdown]
# **The holder is `history`**, and it gains two such graphs in every step. No later backward goes
# through them, so there is no error, only a **memory leak**.
#
# ### Check 3: memory per step
#
# In a healthy loop, as many nodes are alive after each step as after the one before. Python's `gc`
# module can list every tensor, and each node lists the nodes before it in `next_functions`.


# %%
def live_nodes():
    gc.collect()
    waiting = [t.grad_fn for t in gc.get_objects() if type(t) is torch.Tensor]
    nodes = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes


# %% [markdown]
# In your own loop, print `len(live_nodes())` every few steps. Our loops are functions, so we count
# after 1 step and after 11. We keep each loop's return value while we count, as its caller would.


# %%
def nodes_per_step(model, loop):
    counts = []
    for steps in (1, 11):
        _returned = loop(model, steps)
        counts.append(len(live_nodes()))
    return (counts[1] - counts[0]) // 10


print("correct:     ", nodes_per_step(SpiralNet(), train))
print("with history:", nodes_per_step(SpiralNet(), train_with_history))

# %% [markdown]
# Each step leaves two graphs of 11 nodes behind. To measure the harm, we add up the tensors that
# live nodes have saved. Reading a freed or an overwritten one raises an error, so we skip those.
# Two nodes can save the same memory, so we count each address once.


# %%
def saved_megabytes():
    sizes = {}
    for node in live_nodes():
        for name in dir(node):
            with suppress(RuntimeError):
                saved = getattr(node, name) if name.startswith("_saved_") else None
                if torch.is_tensor(saved):
                    sizes[saved.data_ptr()] = saved.nbytes
    return sum(sizes.values()) / 1e6


model, history, rows = SpiralNet(), [], []
before = saved_megabytes()
for _ in Progress(4):
    history += train_with_history(model, steps=25)
    rows.append([len(history) // 2, saved_megabytes() - before])

history.clear()
table(["steps", "saved tensors that the history holds, in MB"], rows)
assert 15 < rows[-1][1] < 25, "After 100 steps, the history should hold about 20 MB."

# %% [markdown]
# That is 0.2 MB for each step, from a network of 337 weights. It would fill 1 GB in about 5,000
# steps. `total += loss` piles up graphs in the same way.
#
# One idea is to fill the history under `torch.no_grad()`. Another is to append `loss.item()`.

# %% [markdown] tags=["predict"]
# **Predict.** Does `no_grad` alone stop the leak?
#
# - [ ] Yes: nothing under `no_grad` has a graph. :: `no_grad` stops new nodes from being recorded. It
#   doesn't take a graph away from a tensor that has one.
# - [x] Only for the held-out loss. :: That one is computed inside the block. The training loss was
#   computed before it, and keeps its graph.


# %%
def history_under_no_grad(keep):
    model, history = SpiralNet(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(4):
        loss = loss_of(model)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            history += [keep(loss), keep(loss_of(model, TEST))]


compare(
    {
        "as written": lambda: train_with_history(SpiralNet(), 4),
        "`no_grad` alone": lambda: history_under_no_grad(lambda loss: loss),
        "with `.item()`": lambda: history_under_no_grad(lambda loss: loss.item()),
    },
    reference=lambda: train(SpiralNet(), 4),
)

# %% [markdown]
# To log a loss, keep `loss.item()`, or `loss.detach()` if you want a tensor.
#
# ## All five
#
# Now we run all three checks on all five faults.

# %%
CASES = {
    "correct": (SpiralNet, train),
    "1. `.data`": (DataNet, train),
    "2. `ctx.result`": (CtxNet, train),
    "3. fused early step": (SpiralNet, train_head_first),
    "4. cut graph": (SpiralNet, train_covered),
    "5. history": (SpiralNet, train_with_history),
}

verdicts = []
for index in Progress(len(CASES), "Checking"):
    name, (net, loop) = list(CASES.items())[index]
    right = max(gradient_errors(trained(net, steps=0), loop).values()) < 1e-4
    passed = [right, not without_gradient(net(), loop), not nodes_per_step(net(), loop)]
    verdicts.append([name, *("yes" if one else "no" for one in passed)])
table(["", "1: right gradients", "2: none missing", "3: flat memory"], verdicts)
assert ["no" in row for row in verdicts] == [False] + [True] * 5, (
    "The correct program should pass every check, and each fault should fail one."
)

# %% [markdown]
# Each fault fails a check, and no one check finds them all. The checks tell you that something is
# wrong, and roughly where. `diagnose()` names the line.

# %%
rows = []
for name, (net, loop) in CASES.items():
    with diagnose() as run:
        loop(net(), steps=12)
    lines = [f"`{finding.culprit.source}`" for finding in run.findings]
    rows.append([name, ", ".join(lines) or "nothing found"])
table(["", "culprit"], rows)

# %% [markdown]
# To take the checks home, copy their functions and write your own `loss_of`. The first is also in
# the package, as [`check_gradients`](09_your_own_code.ipynb#Without-a-reference). Know their limits.
#
# | Check | Keep in mind |
# |:--|:--|
# | 1. Gradients against a reference | The loss must be the same at each call: fix the batch, and switch dropout off. The model is left in float64. An intended `detach()` is reported as an error too, and a wrong forward pass is not found. In both cases, compare with a plain version of the network from the same seed, as `compare` does. |
# | 2. Missing gradients | Look after `backward()`, and before the next `zero_grad()`. It misses a cut when another gradient path still leads to the weight, such as a skip connection. |
# | 3. Memory per step | It counts nodes, so it misses a growing list of detached tensors. On a GPU, also print `torch.cuda.memory_allocated()` at each step. |
#
# ## Practice
#
# The checks are yours to use here. For example, run `gradient_errors(MaskedNet(), train)` in a new
# cell.
#
# ### Exercise 2: repair (5 minutes)
#
# This block switches off every second unit and doubles the others, as dropout might. It runs. Make
# its gradient right, and keep its output as it is.


# %% tags=["exercise"]
class MaskedNet(SpiralNet):
    def block(self, hidden):
        mask = torch.tensor([2.0, 0.0]).repeat(8)
        out = torch.tanh(self.second(hidden))
        out.data *= mask
        return out + hidden


def train_masked():
    train(MaskedNet(), steps=4)


# %%
check("08.2")

# %% [markdown] tags=["hint"]
# A write through `.data` does two kinds of harm. Which are they?

# %% [markdown] tags=["hint"]
# The result of `tanh` must stay as it was saved, and the multiplication needs a node.

# %% [markdown] tags=["solution"]
# ```diff
# -        out.data *= mask
# +        out = out * mask
# ```
# The product is a new tensor with a node of its own, and the saved result stays as it was.

# %% [markdown] tags=["also-right"]
# ```diff
# -        out.data *= mask
# +        out = out.clone()
# +        out *= mask
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        out.data *= mask
# +        out *= mask
# ```
# That is progress: PyTorch now sees the write. But it still overwrites the output that `tanh` saved.

# %% [markdown] tags=["tempting"]
# ```diff
# +        out = out.clone()
#          out.data *= mask
# ```
# The saved result is safe now. But the multiplication has no node, so backward doesn't know of the
# mask.

# %% [markdown]
# ### Exercise 3: find the fault (6 minutes)
#
# This network scales each point's features to length 1 before its head. Its loss falls, and levels
# off far too high. Find the check that tells you why, and repair it. Keep the scaling.


# %% tags=["exercise"]
class UnitNet(SpiralNet):
    def forward(self, points):
        features = self.block(torch.tanh(self.first(points)))
        lengths = features.norm(dim=1, keepdim=True)
        unit = nn.Parameter(features / lengths)
        return self.head(unit)[:, 0]


def train_unit():
    train(UnitNet(), steps=4)


# %%
check("08.3")

# %% [markdown] tags=["hint"]
# Run `without_gradient(UnitNet(), train)`. The cut comes after the last layer that it lists.

# %% [markdown] tags=["hint"]
# `unit.requires_grad` is `True`. What is `unit.grad_fn`?

# %% [markdown] tags=["solution"]
# ```diff
# -        unit = nn.Parameter(features / lengths)
# +        unit = features / lengths
# ```
# `nn.Parameter` makes a new leaf, which cuts the graph. That leaf requires grad, so there is no
# error, but only the head learns. A tensor computed from weights needs no such wrapper.

# %% [markdown] tags=["also-right"]
# ```diff
# -        lengths = features.norm(dim=1, keepdim=True)
# -        unit = nn.Parameter(features / lengths)
# +        unit = F.normalize(features, dim=1)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        unit = nn.Parameter(features / lengths)
# +        unit = (features / lengths).detach().requires_grad_()
# ```
# `unit` is still a leaf, and backward ends there.

# %% [markdown] tags=["tempting"]
# ```diff
# -        unit = nn.Parameter(features / lengths)
# +        unit = features / lengths.detach()
# ```
# Every weight gets a gradient now, so check 2 passes. But the lengths depend on the weights too,
# and that gradient path is cut. Check 1 sees it.

# %% [markdown]
# ### Exercise 4: find two faults (10 minutes)
#
# This program has two silent faults. Use the checks on `BowlNet()` and `train_smoothed`, and repair
# both.


# %% tags=["exercise"]
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach()
        return x * x

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output * 2 * ctx.x


class BowlNet(SpiralNet):
    def block(self, hidden):
        mixed = self.second(hidden)
        return Square.apply(mixed) + F.relu(mixed, inplace=True)


def train_smoothed(model, steps):
    optimizer, smoothed = torch.optim.SGD(model.parameters(), lr=0.05), 1.0
    for _ in range(steps):
        loss = loss_of(model)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        smoothed = 0.9 * smoothed + 0.1 * loss
    return smoothed


def train_bowl():
    train_smoothed(BowlNet(), steps=4)


# %%
check("08.4")


# %% tags=["conditions"]
def comparisons():
    model = BowlNet()
    wanted = 0.9 + 0.1 * loss_of(model).item()
    yield "after one step, the smoothed loss", train_smoothed(model, steps=1), wanted


# %% [markdown] tags=["hint"]
# Check 1 fails for `second` and `first`. What does `Square.backward` read, and what happens to that
# memory after `Square.forward`?

# %% [markdown] tags=["hint"]
# Check 3 fails too, and there is no list. Which variable lives from one step to the next?

# %% [markdown] tags=["solution"]
# ```diff
# -        ctx.x = x.detach()
# +        ctx.save_for_backward(x)
# @@
# -        return grad_output * 2 * ctx.x
# +        return grad_output * 2 * ctx.saved_tensors[0]
# @@
# -        return Square.apply(mixed) + F.relu(mixed, inplace=True)
# +        return Square.apply(mixed) + F.relu(mixed)
# @@
# -        smoothed = 0.9 * smoothed + 0.1 * loss
# +        smoothed = 0.9 * smoothed + 0.1 * loss.item()
# ```
# The in-place ReLU overwrote the tensor on `ctx`. Removing the write fixes the gradient, and
# `save_for_backward` makes the next such write an error. `smoothed` was the holder of every step's
# graph.

# %% [markdown] tags=["also-right"]
# ```diff
# -        ctx.x = x.detach()
# +        ctx.x = x.clone()
# @@
# -        smoothed = 0.9 * smoothed + 0.1 * loss
# +        with torch.no_grad():
# +            smoothed = 0.9 * smoothed + 0.1 * loss
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        return Square.apply(mixed) + F.relu(mixed, inplace=True)
# +        return Square.apply(mixed) + F.relu(mixed)
# ```
# The gradient is right now. One fault is left: something holds the graph of every step.

# %% [markdown] tags=["tempting"]
# ```diff
# -        ctx.x = x.detach()
# +        ctx.save_for_backward(x)
# @@
# -        return grad_output * 2 * ctx.x
# +        return grad_output * 2 * ctx.saved_tensors[0]
# ```
# That is progress: the fault is no longer silent. Now find the write.

# %% [markdown] tags=["tempting"]
# ```diff
# -        smoothed = 0.9 * smoothed + 0.1 * loss
# +        smoothed = 0.9 * smoothed + 0.1 * loss.item()
# ```
# The input that `Square.forward` kept is still overwritten before `Square.backward` reads it.

# %% [markdown]
# ### Quiz
#
# Click the answer that you think is right.

# %% [markdown] tags=["quiz"]
# **1. How do `y.data.add_(1)` and `y.detach().add_(1)` differ?**
#
# - [ ] `detach()` makes a copy first. :: Neither copies. Both write into the memory of `y`.
# - [ ] They don't: `.data` is the older name. :: They write to the same memory, but PyTorch counts
#   only one of the writes.
# - [x] Only `detach()` shares the version counter of `y`. :: So its write can raise the in-place
#   error, while the other gives a wrong gradient in silence.

# %% [markdown] tags=["quiz"]
# **2. An in-place error goes away when you pass `fused=True` to the optimizer. What have you
# learned?**
#
# - [x] The optimizer's step is the write, and it still comes too early. :: A fused step overwrites
#   the weights too, but leaves their version alone.
# - [ ] The fused optimizer doesn't write in place. :: It does. We saw the weight change from 1.0
#   to 0.9.
# - [ ] The error was a false alarm. :: Check 1 showed a wrong gradient at every learning rate.

# %% [markdown] tags=["quiz"]
# **3. The loss falls, and every parameter has a gradient. What does that prove?**
#
# - [ ] That the gradients are right. :: Both were true of `DataNet`, whose gradients were far off.
# - [x] That a gradient path leads from the loss to each parameter. :: Only a reference can tell
#   whether those gradients are right.
# - [ ] That memory stays flat. :: The loop with the history had right gradients, and its memory grew
#   at every step.

# %% [markdown] tags=["quiz"]
# **4. Which line keeps no graph alive?**
#
# - [ ] `total += loss`, after `loss.backward()` :: Backward frees the saved tensors. The nodes
#   stay, and `total` holds them.
# - [ ] `history.append(loss.clone())` :: A clone has a node, which leads to the whole graph.
# - [x] `history.append(loss.item())` :: A Python number has no `grad_fn`.

# %% [markdown]
# ### Remember
#
# - `.data`, an attribute of `ctx`, a fused step and `requires_grad = True` can each remove an error
#   and leave its cause.
# - A falling loss proves little. Check that the gradients match a reference, that none is missing,
#   and that memory stays flat.
# - To keep a loss for later, keep `loss.item()`.
#
# Next: [9. Your own code](09_your_own_code.ipynb). If your gradients turn NaN, see
# [lesson 11](11_nan_gradients.ipynb).

# %% [markdown]
# # 13. Bigger models: checkpointing, compile and DDP
#
# When a model outgrows its memory or its device, people wrap it: in `checkpoint`, in
# `torch.compile`, in `DistributedDataParallel`. Each wrapper changes what autograd does. Some
# errors change their words, some disappear while their cause stays, and some are new.
#
# Afterwards you can say what each wrapper does to the computation graph, and read its errors. You
# need lessons [1](01_what_backward_needs.ipynb) and [2](02_hourglass.ipynb), and no GPU.
# Allow 73 minutes. The last part starts two more Python processes, and needs
# about 1 GB in all. If memory is short, shut down the kernels of other lessons first.

# %%
import warnings
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torchviz import make_dot

# %%
from autograd_clinic import diagnose, draw
from autograd_clinic.datasets.poses import make_poses
from autograd_clinic.models.hourglass import Hourglass, Residual
from autograd_clinic.teaching import check, compare, diagram, set_up, show
from autograd_clinic.teaching import side_by_side, table
from autograd_clinic.teaching.plots.memory import measure_memory, plot_memory
from autograd_clinic.teaching.plots.poses import plot_pose
from autograd_clinic.teaching.ranks import on_two_ranks

set_up()

# %% [markdown]
# ## The case
#
# We go back to the stick figures of lesson 2, where a network paints one heatmap for each of six
# joints.

# %%
POSES = make_poses(32, seed=1)


def heatmaps(joints):
    """(..., 2) -> (..., 32, 32)"""
    dx = torch.arange(32) - joints[..., 0, None, None]
    dy = torch.arange(32)[:, None] - joints[..., 1, None, None]
    return torch.exp(-(dx**2 + dy**2) / 4)


show(
    plot_pose(POSES.images[0], POSES.joints[0], heatmaps(POSES.joints[0])),
    alt="A stick figure with six circled joints, and six heatmaps with one spot each.",
)

# %% [markdown]
# This time the network has four hourglasses in a row. `call` says how each block is run, so that we
# can change that later.


# %%
def plain(block, x):
    return block(x)


class DeepPoseNet(nn.Module):
    def __init__(self, call=plain, block=Hourglass, depth=4):
        super().__init__()
        self.call = call
        self.stem = nn.Conv2d(1, 16, 3, padding=1)
        self.blocks = nn.ModuleList(block(16) for _ in range(depth))
        self.head = nn.Conv2d(16, 6, 1)

    def forward(self, images):
        x = self.stem(images)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


# %% [markdown]
# The loss is the squared error of the heatmaps. `part` picks some of a batch's eight images, which
# we will need when two processes share a batch.


# %%
def loss_at(model, step, part=slice(None)):
    rows = (8 * step + torch.arange(8))[part] % 32
    return F.mse_loss(model(POSES.images[rows]), heatmaps(POSES.joints[rows]))


def train(model, steps=4, part=slice(None)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        loss = loss_at(model, step, part)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


print(f"{sum(p.nbytes for p in DeepPoseNet().parameters()) / 1e6:.1f} MB of weights")

# %% [markdown]
# ## Checkpointing
#
# The weights are small. Let us see what one training step needs. `measure_memory` runs a forward
# and a backward pass under PyTorch's profiler, which notes each tensor that is allocated or
# released.

# %%
model = DeepPoseNet()
memory = {"plain": measure_memory(lambda: loss_at(model, step=0))}
show(
    plot_memory(memory),
    alt="Memory climbs through forward, and falls through backward.",
)

# %% [markdown]
# That memory holds the **activations**: the tensors that nodes save in the forward pass, and that
# backward frees. It grows with the depth and the batch size, and here it is far larger than the
# weights.
#
# ### What it saves, and what it costs
#
# `checkpoint(block, x)` runs the block and keeps only its input. When backward reaches the block,
# it runs the block's forward pass again, to get the saved tensors back. This is called **activation
# checkpointing** or gradient checkpointing. It has nothing to do with saving a model to a file.


# %%
def checkpointed(block, x):
    return checkpoint(block, x, use_reentrant=False)


# %% [markdown] tags=["predict"]
# **Predict.** We checkpoint each of the four hourglasses. What happens to the peak?
#
# - [ ] It falls to almost nothing :: The memory at the end of the forward pass does. But backward
#   must bring the saved tensors back.
# - [x] It falls to about a third :: Backward needs the saved tensors of one hourglass at a
#   time, and the inputs that were kept.
# - [ ] It is as high, and comes later :: It would be, if one checkpoint held the whole network.

# %%
model = DeepPoseNet(checkpointed)
memory["checkpointed"] = measure_memory(lambda: loss_at(model, step=0))
show(plot_memory(memory), alt="With checkpoints, backward has four small peaks.")

# %% [markdown]
# Each of the four peaks in backward is one hourglass: its saved tensors are recomputed, used and
# freed. To measure the cost, we count how often a block starts, and the floating-point operations
# of a step.

# %%
rows, gradients = [], []
for name, call in {"plain": plain, "checkpointed": checkpointed}.items():
    torch.manual_seed(0)
    model, starts = DeepPoseNet(call), []
    model.blocks[0].register_forward_pre_hook(lambda *_, s=starts: s.append(1))
    with FlopCounterMode(display=False) as counter:
        loss_at(model, step=0).backward()
    used, work = memory[name], counter.get_total_flops() / 1e9
    rows.append([name, used.forward[-1], used.peak, len(starts), work])
    gradients.append([parameter.grad for parameter in model.parameters()])

table(["", "MB after forward", "peak MB", "runs of a block", "GFLOP"], rows)
torch.testing.assert_close(*gradients, msg="Checkpointing should change no gradient.")

# %% tags=["claim"]
assert 0.25 < rows[1][2] / rows[0][2] < 0.45 and 1.25 < rows[1][4] / rows[0][4] < 1.4, (
    "Checkpointing should save over half the memory, for a third more arithmetic."
)

# %% [markdown]
# The cell also checks that the gradients are the same. The price is a third more arithmetic. A
# backward pass costs about two forward passes, so a step now costs four instead of three.
#
# ### Trap 1: frozen inputs
#
# There are two implementations, and much existing code uses the older one, `use_reentrant=True`. We
# use it to fine-tune with a frozen stem. From here on, two residual blocks are enough.


# %%
def reentrant(block, x):
    return checkpoint(block, x, use_reentrant=True)


def small_net(call=plain, block=Residual):
    return DeepPoseNet(call, block, depth=2)


def frozen_stem(call):
    model = small_net(call)
    model.stem.requires_grad_(False)
    return model


# %% [markdown] tags=["predict"]
# **Predict.** Only the stem is frozen. Which layers get a gradient?
#
# - [ ] The blocks and the head :: That is what we want, and what happens without checkpoints.
# - [x] Only the head :: The blocks get none, and the loop still runs.
# - [ ] None, and backward raises an error :: It would if the head were frozen too. But the head
#   gives the loss a graph.

# %%
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    model = train(frozen_stem(reentrant))

print("warning:", caught[0].message)
print("got a gradient:", [n for n, p in model.named_parameters() if p.grad is not None])

# %% [markdown]
# One warning, easily lost in a log, is all that we get. The graphs show why. We draw one small
# block, whose input `x` requires grad, in all three ways. torchviz paints `x` orange where a custom
# node has saved it.

# %%
block = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Tanh())
x = torch.ones(1, 2, requires_grad=True)
names = {"weight": block[0].weight, "x": x}
side_by_side(
    {
        "plain": make_dot(plain(block, x), names),
        "`use_reentrant=False`": make_dot(checkpointed(block, x), names),
        "`use_reentrant=True`": make_dot(reentrant(block, x), names),
    }
)

# %% [markdown]
# The newer checkpoint records the usual graph, and only drops what the nodes would save. The
# reentrant one runs the block under `no_grad`, and records a single node, which later calls a
# second, inner backward: that is what "reentrant" means. **The weight is not in its graph.** The
# node exists only if an input requires grad, and behind a frozen stem none does.
#
# People try `requires_grad_()` on the block's output, or on its input. `compare` runs each beside
# the network without checkpoints.


# %%
def output_requires_grad(block, x):
    return reentrant(block, x).requires_grad_()


def input_requires_grad(block, x):
    return reentrant(block, x.requires_grad_())


compare(
    {
        "`use_reentrant=True`": lambda: train(frozen_stem(reentrant)),
        "the output requires grad": lambda: train(frozen_stem(output_requires_grad)),
        "the input requires grad": lambda: train(frozen_stem(input_requires_grad)),
        "`use_reentrant=False`": lambda: train(frozen_stem(checkpointed)),
    },
    reference=lambda: train(frozen_stem(plain)),
)

# %% [markdown]
# Making the input require grad gives the right gradients, plus an unused one for the input. The
# simple fix is `use_reentrant=False`, which PyTorch recommends.
#
# `diagnose()` confirms where the graph was cut.

# %%
with warnings.catch_warnings(record=True), diagnose() as run:
    train(frozen_stem(reentrant), steps=8)

run.findings[0]

# %% [markdown]
# ### Trap 2: an in-place write
#
# This function computes $(e^w + 2)^2$, whose derivative at 0 is $2 \cdot 3 \cdot 1 = 6$. But it
# overwrites the result that `exp` saved, so it is meant to fail.


# %% tags=["raises-exception"]
def overwrite(w):
    y = w.exp()
    y += 2
    return y * y


w = torch.tensor(0.0, requires_grad=True)
overwrite(w).backward()

# %% [markdown] tags=["predict"]
# **Predict.** What happens to the same function under `use_reentrant=False`?
#
# - [ ] The same error :: The version check belongs to the ordinary way of saving a tensor, which
#   this checkpoint replaces.
# - [ ] The gradient is 6, since `exp` is computed afresh :: `exp` does run again, but so does the
#   `+=`.
# - [x] No error, and a wrong gradient :: The node of `exp` reads 3 where it saved 1, and nothing
#   checks.

# %%
w = torch.tensor(0.0, requires_grad=True)
checkpointed(overwrite, w).backward()
w.grad

# %% [markdown]
# We get 18 instead of 6. This checkpoint uses *saved-tensor hooks*, functions that replace the
# usual saving, and PyTorch doesn't check the version of a tensor that they hand back. `save_on_cpu`
# uses them too. Here is the same fault in a network, in a block that adds its skip connection in
# place.


# %%
class InPlaceBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 1)

    def forward(self, x):
        out = self.first(x).tanh()
        out += x
        return self.second(out)


class FixedBlock(InPlaceBlock):
    def forward(self, x):
        return self.second(self.first(x).tanh() + x)


compare(
    {
        "`+=`": lambda: train(small_net(plain, InPlaceBlock)),
        "`+=`, checkpointed": lambda: train(small_net(checkpointed, InPlaceBlock)),
        "`+`, checkpointed": lambda: train(small_net(checkpointed, FixedBlock)),
    },
    reference=lambda: train(small_net(plain, FixedBlock)),
)

# %% [markdown]
# If an in-place error goes away when you switch checkpointing on, the fault is still there. **Run
# new code once without checkpoints**, on a batch small enough to fit.
#
# `diagnose()` watches the writes themselves, so it finds this one under the checkpoint too.

# %%
with diagnose() as run:
    train(small_net(checkpointed, InPlaceBlock))

run.findings[0]

# %% [markdown]
# ## `torch.compile`
#
# Normally PyTorch runs one operation at a time, in **eager mode**. `torch.compile` traces your code
# at its first call, and works out the forward and the backward pass ahead of time. Its default
# backend then generates fast code, which needs a compiler. The `aot_eager` backend leaves that last
# stage out. It treats autograd in the same way, so it is good for debugging.

# %% [markdown] tags=["predict"]
# **Predict.** How many nodes does a compiled block add to the graph?
#
# - [ ] As many as before, but faster ones :: The operations inside are no longer recorded one by
#   one.
# - [x] One :: Its backward is the whole backward pass of the block.
# - [ ] None :: Autograd still needs a node, to link the block to the layers around it.

# %%
compile_it = partial(torch.compile, backend="aot_eager")
block, x = FixedBlock(4), torch.ones(1, 4, 8, 8)
block.first.bias.requires_grad = block.second.bias.requires_grad = False  # fewer boxes
names = dict(block.named_parameters())
side_by_side(
    {
        "eager, as usual": draw({"output": block(x)}, params=names),
        "compiled": draw({"output": compile_it(block)(x)}, params=names),
    }
)

# %% [markdown]
# Both weights are in the graph, and the operations are hidden in `CompiledFunctionBackward`. Code
# that can't be traced causes a **graph break**, and then you get one such node for each traced
# piece.
#
# The node saves tensors and frees them like any other. So a fault outside the compiled block raises
# the error that you know. `show_error` prints only the start of each message.


# %%
def show_error(function):
    try:
        function()
    except RuntimeError as error:
        print(f"{type(error).__name__}: {str(error)[:150]} ...")


block, x = compile_it(FixedBlock(4)), torch.ones(1, 4, 8, 8)
loss = block(x).sum()
loss.backward()
show_error(loss.backward)  # a second time

loss = block(x).sum()
torch.optim.SGD(block.parameters(), lr=0.1).step()
show_error(loss.backward)  # after an update

# %% [markdown] tags=["predict"]
# **Predict.** Now we compile `InPlaceBlock`, which has its `+=` inside. When does the fault show?
#
# - [x] At the first forward call :: That call traces the backward pass too, and the tracing meets
#   the overwritten tensor.
# - [ ] In `backward()`, as usual :: The compiled backward pass is worked out earlier than that.
# - [ ] Never, as under a checkpoint :: The tracing uses autograd, with its version check.

# %%
with warnings.catch_warnings(record=True):
    show_error(lambda: compile_it(InPlaceBlock(4))(torch.ones(1, 4, 8, 8)))

# %% [markdown]
# We never called backward. The name `BackendCompilerFailed` sounds like a bug in the compiler, but
# its second line is our own in-place error.
#
# One error is new. The compiled backward may reuse the memory of its saved tensors, which PyTorch
# calls **donated buffers**. This code is right in eager mode. Compiled, it is meant to fail.

# %% tags=["raises-exception"]
block, x = compile_it(FixedBlock(4)), torch.ones(1, 4, 8, 8)
block(x).sum().backward()  # an ordinary step

out = block(x)
out.sum().backward(retain_graph=True)
out.square().sum().backward()

# %% [markdown]
# Add the two losses and call backward once, or change the setting that the message names. For any
# error under `torch.compile`, **first run the same step without it**. If it fails there too, the
# fault is yours, and the eager graph shows where it is.
#
# ## DistributedDataParallel
#
# With DDP, several processes each hold a copy of the model. Each has a number, its **rank**, and
# trains on its own part of the batch. DDP puts a hook on every parameter, which marks it as *ready*
# when its gradient arrives. When a whole group of parameters is ready, the processes average those
# gradients. That exchange is the **reduction**.

# %%
reduction = "reduction:\naverage each .grad"
stages = ["forward on 4", "backward marks\nthe weights ready", "step"]
paths = [[f"rank {rank}:\n{stage}" for stage in stages] for rank in (0, 1)]
diagram(
    *(["8 images", *path[:2], reduction, path[2]] for path in paths),
    highlight=[reduction],
    alt="Two ranks each take half a batch, average their gradients, and step.",
)

# %% [markdown]
# At work you would start a script with `torchrun`. Here, `on_two_ranks(function)` starts two real
# processes on this computer, connects them with PyTorch's `gloo` backend, and calls
# `function(rank)` in each. It returns both results, and ends the processes. Each call takes several
# seconds.
#
# First a model with one weight, whose loss is `weight * x`, so that its gradient is `x`. Rank 0 has
# `x = 1`, and rank 1 has `x = 3`.


# %%
def alone_and_together(rank):
    model, x = nn.Linear(1, 1, bias=False), torch.tensor([1.0, 3.0])[rank : rank + 1]
    model(x).backward()
    alone = model.weight.grad.item()

    model.zero_grad()
    wrapped = DistributedDataParallel(model)
    wrapped(x).backward()
    return [f"rank {rank}", alone, model.weight.grad.item()]


rows = on_two_ranks(alone_and_together)
table(["gradient", "alone", "with DDP"], rows)
assert [row[1:] for row in rows] == [[1, 2], [3, 2]], (
    "Alone, the gradients should be 1 and 3. With DDP, both should be 2."
)

# %% [markdown]
# With DDP both ranks get the average, so they take the same step, and their copies stay
# equal. This rests on one rule: **in each backward, every parameter is marked ready exactly
# once.** DDP's two errors are the two ways to break it.
#
# ### Error 1: never ready
#
# Someone adds a normalization layer to the network. It trains in one process. `train_with_ddp`
# gives each rank half of every batch, and is meant to fail.


# %%
class NormedNet(DeepPoseNet):
    def __init__(self):
        super().__init__(plain, Residual, depth=1)
        self.norm = nn.GroupNorm(4, 16)

    def forward(self, images):
        x = self.blocks[0](self.stem(images))
        self.norm(x)
        return self.head(x)


def train_with_ddp(rank, model_class, **options):
    torch.manual_seed(0)
    model, half = model_class(), slice(4 * rank, 4 * rank + 4)
    train(DistributedDataParallel(model, **options), part=half)
    return model


train(NormedNet())
print("One process: no error.")

# %% tags=["raises-exception"]
on_two_ranks(train_with_ddp, NormedNet)

# %% [markdown]
# | PyTorch says | It means |
# |:--|:--|
# | "Expected to have finished reduction in the prior iteration" | The last backward left some parameter unmarked, so its group was never averaged. DDP notices at the next **forward** pass. |
# | "parameters that were not used in producing loss" | The cause: they are not in the loss's graph. |
# | "Parameter indices which did not receive grad" | Their positions among the model's trainable parameters. |
#
# You don't need two processes to find them. Run one backward on the bare model, and see which have
# no gradient.

# %%
model = NormedNet()
loss_at(model, step=0).backward()
for index, (name, parameter) in enumerate(model.named_parameters()):
    if parameter.grad is None:
        print(index, name)

# %% [markdown]
# `forward` calls `self.norm(x)` and throws the result away. In one process that is a silent fault,
# a layer that never learns. DDP has done us a favour.
#
# ### Error 2: ready twice
#
# This network refines its features by running the same block twice, each time under a reentrant
# checkpoint. It too trains in one process, and is meant to fail on two.


# %% tags=["raises-exception"]
class TwiceNet(DeepPoseNet):
    def __init__(self, call=reentrant):
        super().__init__(call, Residual, depth=1)

    def forward(self, images):
        x = self.call(self.blocks[0], self.stem(images))
        x = self.call(self.blocks[0], x)
        return self.head(x)


on_two_ranks(train_with_ddp, TwiceNet)

# %% [markdown]
# The message's last lines name a parameter that was "marked as ready twice". Is it wrong to use a
# weight twice? We can count in one process how often a gradient arrives, with a hook like DDP's.

# %% [markdown] tags=["predict"]
# **Predict.** Without checkpoints, how often does the shared weight's hook run in one backward?
#
# - [x] Once :: Both uses lead to the same `AccumulateGrad` node. Backward adds up their gradients
#   before it runs that node.
# - [ ] Twice, once for each use :: Backward runs each node once, after all the gradients for it
#   have arrived.

# %%
rows = []
for call in (plain, checkpointed, reentrant):
    model, arrivals = TwiceNet(call), []
    model.blocks[0].gate.weight.register_post_accumulate_grad_hook(arrivals.append)
    loss_at(model, step=0).backward()
    rows.append([f"`{call.__name__}`", len(arrivals)])
table(["", "times marked ready"], rows)

# %% tags=["claim"]
assert [count for _, count in rows] == [1, 1, 2], (
    "Only the last way should deliver the shared weight's gradient twice."
)

# %% [markdown]
# Sharing a weight is fine. But each reentrant checkpoint runs an inner backward of its own, and
# each of those delivers a gradient.
#
# `diagnose()` works inside a worker too. It confirms both causes, with the parameters' names.


# %%
def diagnose_both(rank):
    rows = []
    for model_class in (NormedNet, TwiceNet):
        with suppress(RuntimeError), diagnose() as run:
            train_with_ddp(rank, model_class)
        found = run.findings[0]
        names = ", ".join(f"`{name}`" for name in found.names)
        rows.append([found.cause, names, f"`{found.culprit.source}`"])
    return rows


table(["cause", "parameters", "culprit"], on_two_ranks(diagnose_both)[0])

# %% [markdown]
# ### Judge `find_unused_parameters=True`
#
# The first message suggests this option, and people try it on both errors. With it, DDP walks the
# graph after every forward pass, and marks each parameter that it doesn't find there as ready.
#
# We try it beside the real fixes. We also try it on a network that skips a block on purpose, in
# every second step.


# %%
class FixedNormedNet(NormedNet):
    def forward(self, images):
        return self.head(self.norm(self.blocks[0](self.stem(images))))


class SkippingNet(DeepPoseNet):
    def __init__(self):
        super().__init__(plain, Residual, depth=1)
        self.calls = 0

    def forward(self, images):
        x, self.calls = self.stem(images), self.calls + 1
        return self.head(self.blocks[0](x) if self.calls % 2 else x)


ATTEMPTS = {
    "`norm` unused, with the option": (NormedNet, True),
    "`norm` used": (FixedNormedNet, False),
    "reentrant twice, with the option": (TwiceNet, True),
    "`use_reentrant=False` twice": (partial(TwiceNet, checkpointed), False),
    "a skipped block": (SkippingNet, False),
    "a skipped block, with the option": (SkippingNet, True),
}

# %% [markdown]
# For each attempt we ask whether it runs, whether every weight has moved, and whether the weights
# end up as they do in one process on the whole batch.


# %%
def verdict(rank, model_class, find_unused):
    try:
        model = train_with_ddp(rank, model_class, find_unused_parameters=find_unused)
    except RuntimeError as error:
        return [f"no: {' '.join(str(error).split()[:7])} ...", "-", "-"]
    torch.manual_seed(0)
    alone = model_class()
    pairs = list(zip(model.parameters(), alone.parameters()))
    stuck = sum(torch.equal(trained, untrained) for trained, untrained in pairs)
    train(alone)
    same = all(torch.allclose(ours, theirs, atol=1e-5) for ours, theirs in pairs)
    return [
        "yes",
        f"no: {stuck} never move" if stuck else "yes",
        "yes" if same else "no",
    ]


# %% [markdown] tags=["predict"]
# **Predict.** What does the option do for the network that throws `norm`'s result away?
#
# - [ ] It repairs it :: The option tells DDP not to wait for `norm`. It can't put `norm` in the
#   graph.
# - [x] It removes the error, and `norm` still never learns :: We are back at the silent fault that
#   we had in one process.
# - [ ] Nothing: the error stays :: DDP now marks `norm` as ready itself, so the reduction finishes.

# %%
verdicts, _ = on_two_ranks(lambda rank: [verdict(rank, *a) for a in ATTEMPTS.values()])
rows = [[name, *one] for name, one in zip(ATTEMPTS, verdicts)]
table(["", "runs", "every weight learns", "same weights as one process"], rows)

# %% tags=["claim"]
passed = [one == ["yes"] * 3 for one in verdicts]
assert passed == [False, True, False, True, False, True] and verdicts[0][0] == "yes", (
    "Every second attempt should pass, and the first should at least run."
)

# %% [markdown]
# The option is right when parts of a model are unused **on purpose, in some steps**. It costs a
# walk through the graph in every step. For a layer that is never used, it hides the fault: use the
# layer, delete it, or freeze it before you wrap the model. And it does nothing for error 2.
#
# ## Practice
#
# ### Exercise 1: predict (2 minutes)
#
# BatchNorm counts the batches that have gone into its running statistics. What does it say after
# one checkpointed step? Replace `...` with your answer, and run both cells.


# %% tags=["exercise"]
def count_batches():
    block = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())
    checkpoint(block, torch.randn(8, 3), use_reentrant=False).sum().backward()
    return block[1].num_batches_tracked.item()


batches_counted = ...

# %%
check("13.1")

# %% [markdown] tags=["hint"]
# BatchNorm counts inside its `forward`.

# %% [markdown] tags=["hint"]
# How does backward get the tensors that the block didn't save?

# %% [markdown] tags=["solution"]
# ```diff
# -batches_counted = ...
# +batches_counted = 2
# ```
# The recomputation is a real forward pass, with all its side effects. The running statistics are
# updated twice, and a list that the block appends to would grow twice as fast.

# %% [markdown] tags=["tempting"]
# ```diff
# -batches_counted = ...
# +batches_counted = 1
# ```
# That is the count after the forward pass. What does `backward()` run first?

# %% [markdown]
# ### Exercise 2: repair (5 minutes)
#
# This is how language models are often fine-tuned: the embedding is frozen, and the rest is
# checkpointed. Make `middle` learn. Keep the embedding frozen, and keep the checkpoint: the check
# counts how often `middle` runs, so add no other pass.


# %% tags=["exercise"]
def fine_tune():
    embedding = nn.Embedding(20, 8).requires_grad_(False)
    middle, head = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 20)
    layers, runs = nn.ModuleList([embedding, middle, head]), []
    middle.register_forward_pre_hook(lambda *_: runs.append(1))
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
    for tokens in torch.randint(20, (4, 16)):
        features = checkpoint(middle, embedding(tokens), use_reentrant=True)
        optimizer.zero_grad()
        F.cross_entropy(head(features), tokens).backward()
        optimizer.step()
    return len(runs)


# %%
check("13.2")

# %% tags=["conditions"]
import traceback


def comparisons():
    in_backward = []

    def note(module, _):
        in_backward.append(
            any(f.name in ("backward", "grad") for f in traceback.extract_stack())
        )

    with nn.modules.module.register_module_forward_pre_hook(note):
        fine_tune()
    assert any(in_backward), (
        "The gradients are right, but `backward()` never runs `middle` again. So they don't come "
        "through the checkpoint, and it saves no memory."
    )


# %% [markdown] tags=["hint"]
# Print `features.grad_fn`. Does any input of the checkpoint require grad?

# %% [markdown] tags=["hint"]
# Which of the two implementations has the block's weights in its graph?

# %% [markdown] tags=["solution"]
# ```diff
# -        features = checkpoint(middle, embedding(tokens), use_reentrant=True)
# +        features = checkpoint(middle, embedding(tokens), use_reentrant=False)
# ```
# This checkpoint records the usual graph, so it doesn't matter whether its input requires grad.

# %% [markdown] tags=["solution"]
# ```diff
# -        features = checkpoint(middle, embedding(tokens), use_reentrant=True)
# +        embedded = embedding(tokens).requires_grad_()
# +        features = checkpoint(middle, embedded, use_reentrant=True)
# ```
# If a library gives you no choice of implementation, make the checkpoint's input require grad.

# %% [markdown] tags=["also-right"]
# ```diff
# -        features = checkpoint(middle, embedding(tokens), use_reentrant=True)
# +        features = checkpoint(lambda t: middle(embedding(t)), tokens, use_reentrant=False)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
#          features = checkpoint(middle, embedding(tokens), use_reentrant=True)
# +        features.requires_grad_()
# ```
# The checkpoint still records no node, so backward ends before it reaches `middle`.

# %% [markdown] tags=["tempting"]
# ```diff
# -    embedding = nn.Embedding(20, 8).requires_grad_(False)
# +    embedding = nn.Embedding(20, 8)
# ```
# `middle` learns now, but so does the embedding.

# %% [markdown] tags=["tempting"]
# ```diff
# -        features = checkpoint(middle, embedding(tokens), use_reentrant=True)
# +        features = middle(embedding(tokens))
# ```
# The gradients are right, but the checkpoint is gone, and so is the memory that it saved.

# %% [markdown]
# ### Exercise 3: find the fault (6 minutes)
#
# This gated block runs, and its loss falls. Its gradient is wrong. Repair it, with the same output.


# %% tags=["exercise"]
class GatedBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Conv2d(width, width, 1)
        self.value = nn.Conv2d(width, width, 1)

    def forward(self, x):
        gate = self.gate(x).sigmoid()
        gate *= 2
        value = self.value(x)
        value += x
        return gate * value


def train_gated():
    train(small_net(checkpointed, GatedBlock))


# %%
check("13.3")

# %% [markdown] tags=["hint"]
# Let PyTorch check the versions: run `train(small_net(plain, GatedBlock))` in a new cell.

# %% [markdown] tags=["hint"]
# There are two in-place writes. A convolution saves its input, and a sigmoid saves its output.

# %% [markdown] tags=["solution"]
# ```diff
# -        gate *= 2
# +        gate = gate * 2
# ```
# The write landed on the output that `sigmoid` saved, and the checkpoint hid the error.
# `value += x` is harmless, because no node has saved `value` by then.

# %% [markdown] tags=["also-right"]
# ```diff
# -        gate *= 2
# @@
# -        return gate * value
# +        return 2 * gate * value
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        value += x
# +        value = value + x
# ```
# A saved tensor is still overwritten. Which operation in this block saves its own output?

# %% [markdown] tags=["tempting"]
# ```diff
# -    train(small_net(checkpointed, GatedBlock))
# +    train(small_net(plain, GatedBlock))
# ```
# That is progress: without the checkpoint, PyTorch sees the write. Now repair it.

# %% [markdown]
# ### Exercise 4: get it ready for DDP (6 minutes)
#
# This network should add the output of every block to its features. It trains in one process, and
# `on_two_ranks(train_with_ddp, SummingNet)` fails. Find the cause in one process, and repair it.


# %% tags=["exercise"]
class SummingNet(DeepPoseNet):
    def __init__(self):
        super().__init__(plain, Residual, depth=3)

    def forward(self, images):
        features = total = self.stem(images)
        for block in self.blocks:
            total = features + block(features)
        return self.head(total)


def train_summing():
    train(SummingNet())


# %%
check("13.4")

# %% [markdown] tags=["hint"]
# Run one backward, and list the parameters whose `.grad` is `None`.

# %% [markdown] tags=["hint"]
# Every block runs. What becomes of `total` from the first round of the loop?

# %% [markdown] tags=["solution"]
# ```diff
# -            total = features + block(features)
# +            total = total + block(features)
# ```
# Each round replaced the sum, so only the last block reached the loss.
# `find_unused_parameters=True` would have hidden that two of the three blocks never learn.

# %% [markdown] tags=["solution"]
# ```diff
# -        features = total = self.stem(images)
# +        features = self.stem(images)
#          for block in self.blocks:
# -            total = features + block(features)
# -        return self.head(total)
# +            features = features + block(features)
# +        return self.head(features)
# ```
# Or chain the blocks, so that each reads what the one before has added.

# %% [markdown] tags=["also-right"]
# ```diff
# -        for block in self.blocks:
# -            total = features + block(features)
# +        total = features + sum(block(features) for block in self.blocks)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        return self.head(total)
# +        return self.head(total) + 0 * sum(p.sum() for p in self.parameters())
# ```
# That well-known trick satisfies DDP with a gradient of 0. The first two blocks still learn
# nothing.

# %% [markdown] tags=["tempting"]
# ```diff
# -            total = features + block(features)
# +            total += block(features)
# ```
# `total` starts as the same tensor as `features`, which the blocks have saved.

# %% [markdown]
# ### Quiz
#
# Click the answer that you think is right.

# %% [markdown] tags=["quiz"]
# **1. You put one checkpoint around the whole network. What happens to the peak memory?**
#
# - [ ] It falls further than with one for each block. :: Only the memory at the end of the forward
#   pass does.
# - [x] It hardly changes. :: Backward recomputes everything at once, and then holds all the saved
#   tensors.
# - [ ] It doubles. :: The first forward pass keeps almost nothing, so there is only one set of
#   saved tensors.

# %% [markdown] tags=["quiz"]
# **2. A compiled model raises `BackendCompilerFailed`. What do you try first?**
#
# - [x] The same step without `torch.compile`. :: An ordinary in-place fault can be behind that
#   name, and is easier to find in the eager graph.
# - [ ] `retain_graph=True`. :: The error comes from the forward call, before any backward.
# - [ ] Checkpointing the block that fails. :: That may hide an in-place error, and leave a wrong
#   gradient.

# %% [markdown] tags=["quiz"]
# **3. "Expected to have finished reduction" is raised by the forward pass of step 2. Where is the
# cause?**
#
# - [ ] In the data of step 2. :: DDP raises this before it runs the model on that data.
# - [ ] In the connection between the processes. :: The processes are fine. DDP is still waiting for
#   a gradient from its own process.
# - [x] In step 1, whose loss didn't reach some parameter. :: One backward on the bare model shows
#   which.

# %% [markdown]
# ### Remember
#
# - Checkpointing trades memory for a second forward pass. Pass `use_reentrant=False`, and know that
#   it doesn't check for overwritten tensors.
# - DDP needs exactly one gradient for each parameter in each backward. Find out why a parameter is
#   unused before you reach for `find_unused_parameters=True`.
# - Debug without the wrappers: one process, no `torch.compile`, no checkpoints, and a small batch.
#
# Next: [14. A real job](14_a_real_job.ipynb).
#
# ## Going further
#
# ### A recomputation that differs
#
# The second forward pass must do what the first did. `checkpoint` restores PyTorch's random state
# for it, so dropout is safe. It can't restore your own variables, or Python's `random`. This
# function keeps fewer entries at each call, and is meant to fail.

# %% tags=["raises-exception"]
lengths = iter([3, 2])
w = torch.ones(4, requires_grad=True)
checkpointed(lambda w: w[: next(lengths)].exp(), w).sum().backward()

# %% [markdown]
# PyTorch notices only because the shapes differ. Draw such numbers outside the checkpoint, and pass
# them in as arguments.
#
# To read on: Chen, Xu, Zhang and Guestrin,
# [Training Deep Nets with Sublinear Memory Cost](https://arxiv.org/abs/1604.06174) (2016), and
# PyTorch's [notes on DDP](https://docs.pytorch.org/docs/stable/notes/ddp.html).

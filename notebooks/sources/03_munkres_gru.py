# %% [markdown]
# # 3. A GRU that keeps its state
#
# We build a recurrent network that pairs workers with jobs. Its first training step works. Its
# second fails with **Trying to backward through the graph a second time**, and this time no list
# is growing.
#
# Two different changes make the error go away, and you will learn which one a task needs. You need
# [lesson 2](02_hourglass.ipynb). Allow 40 minutes, and 30 more for the exercises. In a hurry?
# Choose *Run > Run All Cells* and skip to [Break](#Break).

# %%
import copy
import time
from contextlib import suppress

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from torchviz import make_dot

# %%
from autograd_clinic import diagnose, draw
from autograd_clinic.datasets.costs import held_out_costs, make_costs
from autograd_clinic.models import munkres as package
from autograd_clinic.teaching import Progress, assert_same, browse, check, compare
from autograd_clinic.teaching import flip_through, set_up, show, side_by_side, table
from autograd_clinic.teaching.plots.costs import plot_matrices, plot_munkres_net

set_up()

# %% [markdown]
# ## The case
#
# In a **cost matrix**, each row is a worker and each column is a job. An **assignment** gives each
# worker a job of their own. We want the cheapest one.
#
# | | job A | job B |
# |:--|:--|:--|
# | worker 1 | 0.1 | 0.2 |
# | worker 2 | 0.3 | 0.9 |
#
# By hand: the **greedy** method takes the cheapest pair first. That is 0.1, which leaves 0.9, for a
# total of 1.0. The other assignment costs 0.2 + 0.3 = 0.5. The Hungarian algorithm, also named
# after Munkres, always finds the cheapest. SciPy has a solver that does the same.

# %%
from scipy.optimize import linear_sum_assignment

workers, jobs = linear_sum_assignment([[0.1, 0.2], [0.3, 0.9]])
for worker, job in zip(workers, jobs):
    print(f"worker {worker + 1} gets job {'AB'[job]}")

# %% [markdown]
# Why train a network, then? Because the solver's answer has no gradient. A video tracker that
# pairs boxes with objects can't learn through the solver, but it can through a network that
# imitates it.
#
# Our data are independent random 4×4 matrices. The solver gives the **ground truth**: 1 for each
# chosen pair, and 0 elsewhere.

# %%
COSTS = make_costs(64_000, seed=1)
show(
    plot_matrices(
        COSTS.matrices[0], COSTS.chosen[0], {"ground truth": COSTS.chosen[0]}
    ),
    alt="A 4 by 4 cost matrix, and its ground truth: one 1 in each row and column.",
)

# %% [markdown]
# ## Build
#
# ### A GRU
#
# A **GRU** (gated recurrent unit) reads a sequence, one item at a time. Its **hidden state** is a
# vector that summarises the sequence so far, and each item updates it.
#
# `nn.GRU` takes a batch of sequences and an initial hidden state, where `None` means zeros. It
# returns an output for each item, and the last hidden state. Here it reads one sequence of 5 items.

# %%
torch.manual_seed(0)
gru = nn.GRU(input_size=1, hidden_size=32, batch_first=True)
items = torch.ones(1, 5, 1, requires_grad=True)
outputs, last_state = gru(items, None)
last_state.sum().backward()

print("outputs:", outputs.shape, " last hidden state:", last_state.shape)
print("gradient of each item:", items.grad.flatten())

# %% [markdown]
# Even the first item gets a gradient. Each hidden state is computed from the one before, so the
# computation graph runs through the whole sequence. This is **backpropagation through time**.
#
# ### The reader
#
# Whether a pair is chosen depends on the other costs in its row and in its column. So we read the
# matrix twice: row by row, and then column by column.
#
# A reader flattens the grid, runs a GRU along it, and reshapes the outputs into a grid. Its GRU
# has two layers and is **bidirectional**: each layer also reads from the end to the start, so
# that every output depends on the whole matrix.


# %%
class Reader(nn.Module):
    def __init__(self, features, hidden):
        super().__init__()
        self.gru = nn.GRU(
            features, hidden, num_layers=2, bidirectional=True, batch_first=True
        )
        self.state = None

    def forward(self, grid):
        outputs, self.state = self.gru(grid.flatten(1, 2), self.state)
        return outputs.unflatten(1, grid.shape[1:3])


Reader(features=1, hidden=32)(torch.zeros(8, 4, 4, 1)).shape

# %% [markdown]
# Each pair now has 64 features, 32 from each direction.
#
# ### The whole network
#
# Two readers run one after the other, and then a small `head` scores each pair. Each grey square is
# a GRU reading one pair, given as (row, column). We draw only one layer and one direction. With two
# of each, the hidden state holds 4 vectors for each of the N matrices.

# %%
show(
    plot_munkres_net(size=4, hidden=32),
    alt="Two GRUs read the pairs, by rows and by columns, and a head scores each. "
    "A hidden state enters each GRU, passes from pair to pair, and is stored.",
)

# %% [markdown]
# ### Exercise 0: build the network (8 minutes)
#
# The reader's class is an argument, so that we can swap it later. Write the rest.
#
# | step | shape afterwards |
# |:--|:--|
# | 1. `self.rows` reads the costs. This step is written. | (N, rows, columns, 2 × hidden) |
# | 2. Swap rows and columns, let `self.columns` read that, and swap them back. | (N, rows, columns, 2 × hidden) |
# | 3. `self.head` has three linear layers, to `hidden`, 64 and 1 features, with a ReLU after the first two. | (N, rows, columns, 1) |
# | 4. Drop the last dimension, and apply a sigmoid. | (N, rows, columns) |


# %% tags=["exercise"]
class MyMunkresNet(nn.Module):
    def __init__(self, reader, hidden=32):
        super().__init__()
        self.rows = reader(1, hidden)
        self.columns = ...
        self.head = ...

    def forward(self, costs):
        x = self.rows(6 * costs[..., None] - 3)  # costs from -3 to 3, centred on 0
        x = ...
        return x


# %%
check("03.0")


# %% tags=["driver"]
class StatelessReader(Reader):
    def forward(self, grid):
        self.state = None
        return super().forward(grid)


def examples():
    for hidden, shape in [(3, (2, 2, 3)), (5, (1, 3, 3))]:
        costs = torch.rand(shape, requires_grad=True)
        yield MyMunkresNet(StatelessReader, hidden), costs


# %% [markdown] tags=["hint"]
# The first reader returns `2 * hidden` features for each pair. So the second one is
# `reader(2 * hidden, hidden)`.

# %% [markdown] tags=["hint"]
# `x.transpose(1, 2)` swaps rows and columns. `x.squeeze(3)` drops the last dimension.

# %% [markdown] tags=["solution"]
# ```python
# class MyMunkresNet(nn.Module):
#     def __init__(self, reader, hidden=32):
#         super().__init__()
#         self.rows = reader(1, hidden)
#         self.columns = reader(2 * hidden, hidden)
#         self.head = nn.Sequential(
#             nn.Linear(2 * hidden, hidden),
#             nn.ReLU(),
#             nn.Linear(hidden, 64),
#             nn.ReLU(),
#             nn.Linear(64, 1),
#         )
#
#     def forward(self, costs):
#         x = self.rows(6 * costs[..., None] - 3)
#         x = self.columns(x.transpose(1, 2)).transpose(1, 2)
#         return self.head(x).squeeze(3).sigmoid()
# ```
# A reader always reads row by row. It reads the columns when it is given the transposed grid.

# %% [markdown] tags=["also-right"]
# ```diff
# -        x = self.columns(x.transpose(1, 2)).transpose(1, 2)
# -        return self.head(x).squeeze(3).sigmoid()
# +        x = self.head(self.columns(x.permute(0, 2, 1, 3)))
# +        return torch.sigmoid(x[..., 0]).mT
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        x = self.columns(x.transpose(1, 2)).transpose(1, 2)
# +        x = self.columns(x)
# ```
# Both readers read row by row. Swap rows and columns before the second one, and back after it.

# %% [markdown] tags=["tempting"]
# ```diff
# -        return self.head(x).squeeze(3).sigmoid()
# +        return self.head(x).squeeze(3)
# ```
# The sigmoid is missing. The loss needs a probability for each pair.

# %% [markdown]
# Whether or not you wrote yours, run the collapsed cell. It defines the lesson's own `MunkresNet`.


# %% tags=["folded"]
class MunkresNet(nn.Module):
    def __init__(self, reader, hidden=32):
        super().__init__()
        self.rows = reader(1, hidden)
        self.columns = reader(2 * hidden, hidden)
        self.head = nn.Sequential(
            nn.Linear(2 * hidden, hidden),
            nn.ReLU(),
            nn.Linear(hidden, 64),
            nn.ReLU(),
            nn.Linear(64, 1),
        )

    def forward(self, costs):
        x = self.rows(6 * costs[..., None] - 3)
        x = self.columns(x.transpose(1, 2)).transpose(1, 2)
        return self.head(x).squeeze(3).sigmoid()


MunkresNet(Reader)(COSTS.matrices[:8]).shape

# %% [markdown]
# ### The loss
#
# Each pair is a yes-or-no question, so we start from binary cross-entropy. The **focal loss**
# multiplies it by the squared error, so that nearly right pairs count for little. Only a quarter of
# the pairs are chosen, so those are weighted by 3/4, and the others by 1/4. Predicting 0.5 for
# every pair gives a loss of 0.065.


# %%
def focal_loss(predictions, chosen):
    weights = (chosen - chosen.mean()).abs()
    entropy = F.binary_cross_entropy(predictions, chosen, reduction="none")
    return (weights * (predictions - chosen).square() * entropy).mean()


focal_loss(torch.full((1, 4, 4), 0.5), COSTS.chosen[:1])

# %% [markdown]
# Each step takes a batch of 64 matrices. `loss_at` runs one step's forward pass.


# %%
def batch(step, size=64):
    picks = (step * size + torch.arange(size)) % len(COSTS.matrices)
    return COSTS.matrices[picks], COSTS.chosen[picks]


def loss_at(model, step, size=64):
    costs, chosen = batch(step, size)
    return focal_loss(model(costs), chosen)


torch.manual_seed(0)
loss_at(MunkresNet(Reader), step=1)

# %% [markdown]
# ## Break
#
# Here is an ordinary training loop. It is meant to fail.

# %% tags=["raises-exception"]
torch.manual_seed(0)
model = MunkresNet(Reader)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(1, 5):
    costs, chosen = batch(step)
    loss = focal_loss(model(costs), chosen)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} done")

# %% [markdown]
# This is lesson 2's error, and again it comes at step 2. So the gradient path from loss 2 leads into
# step 1's graph, whose saved tensors are freed. Some **holder** has kept a tensor from step 1.
#
# ### Exercise 1: predict (3 minutes)
#
# Three batches go through the network, and we call `backward()` only on the last one's output. How
# many of the batches get a gradient? Replace `...` with your answer.


# %% tags=["exercise"]
def count_batches_reached():
    model = MunkresNet(Reader, hidden=4)
    batches = [torch.rand(8, 2, 2, requires_grad=True) for _ in range(3)]
    for costs in batches:
        predictions = model(costs)
    predictions.sum().backward()
    return sum(costs.grad is not None for costs in batches)


batches_with_a_gradient = ...

# %%
check("03.1")

# %% [markdown] tags=["hint"]
# Reread `Reader.forward`. What goes into the GRU, apart from the grid?

# %% [markdown] tags=["hint"]
# Batch 3 starts from a tensor that batch 2 computed. What was that tensor computed from?

# %% [markdown] tags=["solution"]
# ```diff
# -batches_with_a_gradient = ...
# +batches_with_a_gradient = 3
# ```
# Each call starts from the previous call's last hidden state. So the three graphs form one chain.

# %% [markdown] tags=["tempting"]
# ```diff
# -batches_with_a_gradient = ...
# +batches_with_a_gradient = 1
# ```
# That would be so if the last output depended on the last batch alone. What else does the GRU
# read?

# %% [markdown] tags=["tempting"]
# ```diff
# -batches_with_a_gradient = ...
# +batches_with_a_gradient = 2
# ```
# Each call does replace the hidden state. But the new one was computed from the old one, so its
# graph includes the old one's.

# %% [markdown]
# ## Look
#
# ### With torchviz
#
# On a CPU, a GRU records new nodes for every item that it reads. One forward pass makes nearly
# 2,000. For a small picture, we give one reader a 1×1 matrix, and freeze all weights but one.
# We also swap its GRU for the simpler `nn.RNN`, which is called in the same way.


# %%
def two_calls(reader_class):
    reader = reader_class(features=1, hidden=2)
    reader.gru = nn.RNN(1, 2, batch_first=True).requires_grad_(False)
    bias = reader.gru.bias_hh_l0.requires_grad_()
    states = []
    reader.gru.register_forward_hook(lambda _, __, out: states.append(out[1]))
    reader(torch.rand(8, 1, 1, 1))  # batch 1
    reader(torch.rand(8, 1, 1, 1))  # batch 2
    names = {"bias": bias, "state 1": states[0], "state 2": states[1]}
    return make_dot(tuple(states), params=names)


# %% [markdown]
# We draw the last hidden state of each call. Follow the gradient path upwards from `state 2`.

# %%
show(two_calls(Reader), alt="The graphs of state 1 and state 2.")

# %% [markdown]
# Each call records four nodes, from `AddmmBackward0` to `StackBackward0`. The path from `state 2` goes
# through its own four, and then on through those of call 1. `UnbindBackward0`, between them, is where
# call 2 unpacks its initial hidden state.
#
# ### Through two steps
#
# Now the real network, with `draw`. As before, we make a new model and stop before the error.

# %%
torch.manual_seed(0)
model = MunkresNet(Reader)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

moments = {}
loss = loss_at(model, step=1)
states = {"rows.state": model.rows.state, "columns.state": model.columns.state}
tensors = {"loss 1": loss, **states}
moments["Forward 1: every layer saves tensors."] = draw(tensors, params=model)
loss.backward()
moments["Backward 1: the saved tensors are freed."] = draw(tensors, params=model)
optimizer.step()
moments["Update: the hidden states keep their graph."] = draw(states, params=model)
tensors = {"loss 2": loss_at(model, step=2), **states}
moments["Forward 2: each GRU starts from its old state."] = draw(tensors, params=model)

# %% [markdown]
# Move the slider through the four moments, and watch the two hidden states of step 1. A GRU's box
# stands for all 16 items, each of which uses the same weights.

# %%
flip_through(moments)

# %% [markdown]
# At the last moment, two purple arrows lead from the old graph into the new one: one for each GRU.
#
# ### Find the holder
#
# A weight has no `grad_fn`. So between two steps, any tensor on a module that does have one is a
# suspect. Plain Python can list them: `vars` gives an object's attributes.

# %%
model = MunkresNet(Reader)
loss_at(model, step=1).backward()

for path, module in model.named_modules(prefix="model"):
    for name, value in vars(module).items():
        if torch.is_tensor(value) and value.grad_fn is not None:
            print(f"{path}.{name}")

# %% [markdown]
# **The holder is `self.state`**, in both readers. Each call replaces it with a new tensor. But the
# new hidden state was computed from the old one, so it keeps the old graph alive.
#
# `diagnose()` confirms it.

# %%
with suppress(RuntimeError), diagnose() as run:
    model = MunkresNet(Reader)
    for step in (1, 2):
        loss_at(model, step).backward()

run.findings[0]

# %% [markdown]
# ## Tempting fixes
#
# To try fixes quickly, we put the loop in a function.


# %%
def four_steps(model, retain_graph=False, optimizer_class=torch.optim.SGD):
    optimizer = optimizer_class(model.parameters(), lr=0.1)
    for step in range(1, 5):
        loss = loss_at(model, step)
        optimizer.zero_grad()
        loss.backward(retain_graph=retain_graph)
        optimizer.step()


# %% [markdown]
# ### Do what the message says
#
# As in lesson 2, `retain_graph=True` only swaps one error for the other.

# %% tags=["raises-exception"]
four_steps(MunkresNet(Reader), retain_graph=True)

# %% [markdown]
# Step 1's nodes saved the GRU's weights, and `optimizer.step()` has overwritten them.
#
# This network comes from a question on the PyTorch forum, whose author tried the same and ran out
# of memory instead. Before PyTorch 1.5, optimizers wrote through `weight.data`. That changes the
# weight without raising its version counter, so autograd didn't notice. Here is such an optimizer.


# %%
class OldSGD(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data.sub_(group["lr"] * weight.grad)


# %% [markdown] tags=["predict"]
# **Predict.** With `OldSGD` and `retain_graph=True`, no error stops the loop. What happens to the time
# that one step takes?
#
# - [ ] It stays the same. :: The forward pass takes the same time. But how far back does each
#   backward go?
# - [x] It grows from step to step. :: Backward 12 runs through the graphs of all 12 batches. All their saved
#   tensors are still in memory too, which is why the author ran out of memory.
# - [ ] It doubles at every step. :: Backward visits each node once, and each step adds the same
#   number of nodes.

# %%
torch.manual_seed(0)
model = MunkresNet(Reader)
optimizer = OldSGD(model.parameters(), lr=0.1)

progress = Progress(12)
for step in progress:
    started = time.process_time()
    loss = loss_at(model, step, size=8)
    optimizer.zero_grad()
    loss.backward(retain_graph=True)
    optimizer.step()
    progress.plot(seconds_for_one_step=time.process_time() - started)

# %% [markdown]
# Timings are noisy, so look at the trend.
#
# ### Call `detach()`
#
# The author also gave the model a method to detach its hidden state, and called it at every batch.
# They didn't show the method, so here is our guess at it.


# %%
class ForumReader(Reader):
    def detach_(self):
        if self.state is not None:
            self.state.detach()

    def forward(self, grid):
        self.detach_()
        return super().forward(grid)


# %% [markdown] tags=["predict"]
# **Predict.** Does `ForumReader` get through step 2? The next cell tries it last.
#
# - [ ] Yes, the hidden state is detached now. :: Look at what the method does with the result of
#   `self.state.detach()`.
# - [x] No, it fails as before. :: `detach()` doesn't change the tensor that it is called on. It
#   returns a new tensor without the graph, and this method throws that result away.
# - [ ] No, it raises the in-place error. :: That needs `retain_graph=True`. Without it, step 1's
#   saved tensors are freed.

# %%
compare(
    {
        "as built": lambda: four_steps(MunkresNet(Reader)),
        "`retain_graph=True`": lambda: four_steps(MunkresNet(Reader), True),
        "the same, with `OldSGD`": lambda: four_steps(MunkresNet(Reader), True, OldSGD),
        "`self.state.detach()`": lambda: four_steps(MunkresNet(ForumReader)),
    },
    reference=lambda: four_steps(package.MunkresNet()),
)

# %% [markdown]
# None of these attempts gives the right gradients.
#
# ## Fix
#
# Two changes really do keep step 2 out of step 1's graph. Each is one line, after the GRU has run.
#
# | | The line | What the next batch gets |
# |:--|:--|:--|
# | **Detach** | `self.state = self.state.detach()` | The hidden state's numbers, without their graph. |
# | **Reset** | `self.state = None` | Nothing. It starts from zeros. |
#
# ### Exercise 2: choose (4 minutes)
#
# Both stop the error, and only one is right for our task. Add its line before you read on.


# %% tags=["exercise"]
class MyReader(Reader):
    def forward(self, grid):
        outputs, self.state = self.gru(grid.flatten(1, 2), self.state)
        return outputs.unflatten(1, grid.shape[1:3])


def train_my_reader():
    model = MunkresNet(MyReader, hidden=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 5):
        costs, chosen = make_costs(8, seed=step, rows=2, columns=2)
        optimizer.zero_grad()
        focal_loss(model(costs), chosen).backward()
        optimizer.step()


# %%
check("03.2")


# %% tags=["conditions"]
def comparisons():
    model = MunkresNet(MyReader, hidden=4)
    train = make_costs(8, seed=1, rows=2, columns=2)[0]
    model(train)
    if getattr(model.rows, "state", None) is not None:
        try:
            model(train[:3])
        except RuntimeError:
            raise AssertionError(
                "It trains, but a smaller batch fails: the reader keeps a state for 8 matrices."
            ) from None


# %% [markdown] tags=["hint"]
# The hidden state summarises what the GRU has read. When batch 2 starts, what has it read?

# %% [markdown] tags=["hint"]
# Should the answer for a matrix depend on the matrix that came before it?

# %% [markdown] tags=["solution"]
# ```diff
#          outputs, self.state = self.gru(grid.flatten(1, 2), self.state)
# +        self.state = None
# ```
# Reset. The matrices are independent, so a summary of one says nothing about the next.

# %% [markdown] tags=["also-right"]
# ```diff
# -        outputs, self.state = self.gru(grid.flatten(1, 2), self.state)
# +        outputs, _ = self.gru(grid.flatten(1, 2))
# ```

# %% [markdown] tags=["tempting"]
# ```diff
#          outputs, self.state = self.gru(grid.flatten(1, 2), self.state)
# +        self.state = self.state.detach()
# ```
# The old graph is gone, but each matrix still starts from the previous matrix's hidden state. Are
# the two related?

# %% [markdown] tags=["tempting"]
# ```diff
#          outputs, self.state = self.gru(grid.flatten(1, 2), self.state)
# +        self.state.detach()
# ```
# `self.state` still has its graph when the next batch comes. It must be given a new value.

# %% [markdown]
# ### Try both
#
# Here is a reader for each change. If the hidden state is reset at every call, there is no need to
# store it. So `ResetReader` passes none in, and ignores the one that comes out.
#
# ```diff
#      def forward(self, grid):
# -        outputs, self.state = self.gru(grid.flatten(1, 2), self.state)
# +        outputs, _ = self.gru(grid.flatten(1, 2))
# ```


# %%
class DetachReader(Reader):
    def forward(self, grid):
        outputs, self.state = self.gru(grid.flatten(1, 2), self.state)
        self.state = self.state.detach()
        return outputs.unflatten(1, grid.shape[1:3])


class ResetReader(Reader):
    def forward(self, grid):
        outputs, _ = self.gru(grid.flatten(1, 2))
        return outputs.unflatten(1, grid.shape[1:3])


side_by_side({"Broken": two_calls(Reader), "Reset": two_calls(ResetReader)})

# %% [markdown]
# After a reset, each call has its own chain of nodes. A detach would give the same picture, because a
# graph shows where gradients go, not where numbers came from. To see the difference, we give each
# network the same batch twice, with no update in between.

# %%
for reader_class in (DetachReader, ResetReader):
    torch.manual_seed(0)
    model = MunkresNet(reader_class)
    for call in (1, 2):
        model.zero_grad()
        loss_at(model, step=1).backward()
        gradient = model.rows.gru.weight_hh_l0.grad.norm()
        print(f"{reader_class.__name__:12} call {call}: gradient norm {gradient:.6f}")

# %% [markdown]
# Same weights, same batch, and yet the detach gives a different gradient the second time: the previous
# batch leaks in through the hidden state.

# %%
compare(
    {
        "detach": lambda: four_steps(MunkresNet(DetachReader)),
        "reset": lambda: four_steps(MunkresNet(ResetReader)),
    },
    reference=lambda: four_steps(package.MunkresNet()),
)

# %% [markdown]
# The detach has a second problem, when the last batch of an epoch is smaller than the others.

# %%
model = MunkresNet(DetachReader)
for costs in COSTS.matrices[:104].split(64):
    try:
        model(costs)
        print(len(costs), "matrices: done")
    except RuntimeError as error:
        print(len(costs), "matrices:", error)

# %% [markdown]
# The stored hidden state is for 64 matrices, and doesn't fit 40. So **reset** is the fix here. With
# it, our network agrees with the one in the course's package.


# %%
def one_pass(model, loss_function):
    costs, chosen = batch(step=1)
    predictions = model(costs)
    return predictions, loss_function(predictions, chosen)


assert_same(
    MunkresNet(ResetReader),
    package.MunkresNet(),
    lambda mine: one_pass(mine, focal_loss),
    lambda theirs: one_pass(theirs, package.focal_loss),
)

# %% [markdown]
# ### When to detach
#
# One question decides: **does this batch continue the one before?** Ours didn't. But a long text
# or a recording is a **stream**, which we cut into chunks because its whole graph would not fit in
# memory.
#
# Here are 64 streams of random signs, in chunks of 8. The task is to echo: to repeat each sign
# three items later.

# %%
GENERATOR = torch.Generator().manual_seed(0)
STREAMS = torch.randint(2, (64, 2000, 1), generator=GENERATOR) * 2.0 - 1


def chunk(step):
    items = 8 * step + torch.arange(8)
    return STREAMS[:, items], STREAMS[:, items - 3]


for step in (1, 2):
    signs, echoes = (part[0, :, 0].tolist() for part in chunk(step))
    print(f"chunk {step}:  in ", *(f"{sign:+.0f}" for sign in signs))
    print("          out", *(f"{echo:+.0f}" for echo in echoes))

# %% [markdown]
# Each `out` row is the stream shifted right by three items.
#
# `Echo` is not bidirectional, since the rest of a stream hasn't arrived yet. It doesn't store its
# hidden state: the loop passes it in, and gets the next one back.


# %%
class Echo(nn.Module):
    def __init__(self, recurrent=nn.GRU):
        super().__init__()
        self.recurrent = recurrent(1, 16, batch_first=True)
        self.head = nn.Linear(16, 1)

    def forward(self, signs, state):
        outputs, state = self.recurrent(signs, state)
        return self.head(outputs), state


[part.shape for part in Echo()(STREAMS[:, :8], None)]

# %% [markdown]
# This loop trains it with either fix. It returns the squared error at each of the 8 positions in
# the last chunk: 0 for a perfect echo, and about 1 for a network that can only guess.


# %%
def train_echo(fix):
    torch.manual_seed(0)
    model, state = Echo(), None
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for step in range(1, 201):
        signs, echoes = chunk(step)
        predictions, state = model(signs, state)
        state = state.detach() if fix == "detach" else None
        optimizer.zero_grad()
        F.mse_loss(predictions, echoes).backward()
        optimizer.step()
    return (predictions.detach() - echoes).square().mean(dim=(0, 2))


# %% [markdown] tags=["predict"]
# **Predict.** At which positions does the reset do worse than the detach?
#
# - [ ] Nowhere. :: Where are the signs that the first answers of a chunk must repeat?
# - [x] At the first three. :: Their answers are in the previous chunk, and a reset forgets it. A
#   detached hidden state still carries those three signs.
# - [ ] At all eight. :: From position 4 on, the sign to repeat is in the same chunk.

# %%
errors = {fix: train_echo(fix) for fix in ("detach", "reset")}

figure = Figure()
axes = figure.add_subplot(xlabel="position in the chunk", ylabel="squared error")
for (fix, error), style in zip(errors.items(), ["o-", "x--"]):
    axes.plot(range(1, 9), error, style, label=fix)
axes.legend()
show(figure, alt="The error at each position, after a detach and after a reset.")

# %% tags=["claim"]
assert errors["detach"].max() < 0.1, (
    "With a detach, the network should get every position of a chunk right."
)
assert errors["reset"][3:].max() < 0.1 and errors["reset"][:3].min() > 0.8, (
    "With a reset, the first three positions should be wrong, and only those."
)

# %% [markdown]
# With a detach, the hidden state's numbers flow forward through the whole stream, while each backward
# stops at the start of its chunk. This is called **truncated backpropagation through time**.
#
# ## Train
#
# Back to the matrices. This time the loop has a second phase, **validation**: every 50 steps, it
# measures the loss on matrices that it doesn't train on.

# %% [markdown] tags=["predict"]
# **Predict.** In the next cell, `running_loss += loss` keeps a tensor from one batch to the next. Does
# it keep their graphs alive?
#
# - [ ] Yes, it needs `loss.item()`. :: In a training loop it would need that. Look at the `with`
#   line above it.
# - [x] No. :: Under `torch.no_grad()` no graph is recorded, so there is none to keep. Without
#   `no_grad`, the same line would keep the graph of every batch.

# %%
VALIDATION = [make_costs(256, seed=2), make_costs(256, seed=3)]


def validate(model):
    running_loss = 0
    with torch.no_grad():
        for costs, chosen in VALIDATION:
            loss = focal_loss(model(costs), chosen)
            running_loss += loss
    return running_loss / len(VALIDATION)


print("grad_fn:", validate(MunkresNet(ResetReader)).grad_fn)

# %% [markdown]
# The batches are larger now, and the learning rate rises and then falls. We keep the weights that
# validate best, as a deep copy: `state_dict()` shares its memory with the weights, and the next
# update would overwrite it.

# %%
STEPS = 500
torch.manual_seed(0)
trained, best_loss = MunkresNet(ResetReader), float("inf")
optimizer = torch.optim.AdamW(trained.parameters(), betas=(0.9, 0.99), fused=True)
schedule = torch.optim.lr_scheduler.OneCycleLR(
    optimizer, 1e-2, total_steps=STEPS, pct_start=0.15, anneal_strategy="linear"
)

progress = Progress(STEPS)
for step in progress:
    loss = loss_at(trained, step, size=128)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    progress.plot(training_loss=loss.item())
    if (step + 1) % 50 == 0:
        validation_loss = validate(trained).item()
        progress.plot(validation_loss=validation_loss)
        if validation_loss < best_loss:
            best_loss, best = validation_loss, copy.deepcopy(trained.state_dict())

_ = trained.load_state_dict(best)

# %% [markdown]
# We test on matrices that neither phase has seen. In each row, the network picks the pair with
# the highest probability. The score is **row accuracy**, the share of rows where that is the solver's choice. The
# baseline is the greedy method.

# %%
test = held_out_costs()
with torch.no_grad():
    predicted = torch.cat([trained(part) for part in test.matrices.split(256)])
taken = package.greedy(test.matrices)

score = package.row_accuracy(predicted, test.chosen)
baseline = package.row_accuracy(taken, test.chosen)
table(["", "row accuracy"], [["greedy", baseline], ["GRU", score]])
assert score >= 0.90, "The target is 0.90. Did the training run to its end?"

# %% [markdown]
# That meets our target of 0.90. Browse the answers: the dark cells should sit in the frames. Look
# for a matrix where greedy takes the smallest cost, and pays for it in another row.

# %%
browse(
    32,
    lambda i: plot_matrices(
        test.matrices[i], test.chosen[i], {"GRU": predicted[i], "greedy": taken[i]}
    ),
    alt="A held-out cost matrix, the GRU's predictions, and the greedy assignment.",
)

# %% [markdown]
# ## Practice
#
# Both exercises use the echo streams.
#
# ### Exercise 3: repair (7 minutes)
#
# An **LSTM** is a relative of the GRU, whose state is a pair of tensors: the hidden state and the
# cell state. This one fails at step 2.
# Choose the fix, and make it train.


# %% tags=["exercise"]
def train_lstm():
    model, state = Echo(nn.LSTM), None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 5):
        signs, echoes = chunk(step)
        predictions, state = model(signs, state)
        optimizer.zero_grad()
        F.mse_loss(predictions, echoes).backward()
        optimizer.step()


# %%
check("03.3")

# %% [markdown] tags=["hint"]
# Does this batch continue the one before?

# %% [markdown] tags=["hint"]
# `state` is a tuple, and a tuple has no `detach()`. Each of its two tensors has a graph.

# %% [markdown] tags=["solution"]
# ```diff
#          optimizer.step()
# +        state = tuple(part.detach() for part in state)
# ```
# The chunks are a stream, so keep the numbers and drop the graph, in both parts. The holder here is
# a plain variable of the loop.

# %% [markdown] tags=["also-right"]
# ```diff
# -        predictions, state = model(signs, state)
# +        predictions, (hidden, cell) = model(signs, state)
# +        state = hidden.detach().clone(), cell.detach().clone()
# ```

# %% [markdown] tags=["tempting"]
# ```diff
#          optimizer.step()
# +        state = None
# ```
# Each chunk now starts from zeros, and its first three answers depend on the chunk before it.

# %% [markdown] tags=["tempting"]
# ```diff
#          optimizer.step()
# +        state = state[0].detach(), state[1]
# ```
# At least one of the state's two tensors still leads into the old graph.

# %% [markdown] tags=["tempting"]
# ```diff
# -        F.mse_loss(predictions, echoes).backward()
# +        F.mse_loss(predictions, echoes).backward(retain_graph=True)
# ```
# Keeping the old graph doesn't help: `optimizer.step()` has overwritten the weights that it saved.

# %% [markdown]
# ### Exercise 4: find the fault (10 minutes)
#
# This loop trains on 32 of the streams, and validates on the other 32. It has neither a detach nor
# a reset, and yet it raises no error. Find out why. Then make its gradients and its validation loss
# right.


# %% tags=["exercise"]
def train_and_validate():
    model, state, running_loss = Echo(), None, 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 5):
        signs, echoes = chunk(step)
        predictions, state = model(signs[:32], state)
        optimizer.zero_grad()
        F.mse_loss(predictions, echoes[:32]).backward()
        optimizer.step()
        with torch.no_grad():
            predictions, state = model(signs[32:], state)
            running_loss += F.mse_loss(predictions, echoes[32:])
    return running_loss


# %%
check("03.4")

# %% [markdown] tags=["hint"]
# At the start of step 2, `state.grad_fn` is `None`. Which line made that state?

# %% [markdown] tags=["hint"]
# Which 32 streams produced that hidden state? Which 32 start from it?

# %% [markdown] tags=["hint"]
# If your first change brings the error back, you are on the right track. One more line is needed.

# %% [markdown] tags=["solution"]
# ```diff
#      model, state, running_loss = Echo(), None, 0
# +    validation_state = None
# @@
#          optimizer.step()
# +        state = state.detach()
#          with torch.no_grad():
# -            predictions, state = model(signs[32:], state)
# +            predictions, validation_state = model(signs[32:], validation_state)
# ```
# Training and validation shared one hidden state, so each started from the other's streams. Validation
# runs under `no_grad`, so the state that it left had no graph, which hid the missing detach.
# `running_loss` is harmless here too.

# %% [markdown] tags=["also-right"]
# ```diff
#      model, state, running_loss = Echo(), None, 0
# +    other = torch.zeros(1, 32, 16)
# @@
#          with torch.no_grad():
# -            predictions, state = model(signs[32:], state)
# -            running_loss += F.mse_loss(predictions, echoes[32:])
# +            state = state.clone()
# +            predictions, other = model(signs[32:], other)
# +            running_loss += F.mse_loss(predictions, echoes[32:]).item()
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -            running_loss += F.mse_loss(predictions, echoes[32:])
# +            running_loss += F.mse_loss(predictions, echoes[32:]).item()
# ```
# Training still starts from a state that belongs to other streams.

# %% [markdown] tags=["tempting"]
# ```diff
#      model, state, running_loss = Echo(), None, 0
# +    validation_state = None
# @@
# -            predictions, state = model(signs[32:], state)
# +            predictions, validation_state = model(signs[32:], validation_state)
# ```
# The training state now reaches the next step, and it brings its graph along.

# %% [markdown] tags=["tempting"]
# ```diff
#          optimizer.step()
# +        state = state.detach()
#          with torch.no_grad():
# -            predictions, state = model(signs[32:], state)
# +            predictions, _ = model(signs[32:], None)
# ```
# The training is right. But the validation chunks are a stream too, and need a state of their own.

# %% [markdown]
# ### Quiz
#
# Click the answer that you think is right.

# %% [markdown] tags=["quiz"]
# **1. You run `kept = state.detach()`. What is `kept`?**
#
# - [ ] A copy of the numbers. :: Nothing is copied. A write into `kept` changes `state` too. For a
#   copy, add `.clone()`.
# - [ ] `state` itself, which has now lost its graph. :: `state` keeps its `grad_fn`. That is why
#   `self.state.detach()` on a line of its own did nothing.
# - [x] A new tensor on the same memory, with no graph. :: So it costs almost nothing, and it helps
#   only if you use it in place of `state`.

# %% [markdown] tags=["quiz"]
# **2. A GRU rates product reviews. Each batch holds 32 whole reviews, in shuffled order. What should
# happen to its hidden state between batches?**
#
# - [x] Reset it. :: No review continues another, so there is nothing to carry.
# - [ ] Detach it. :: That stops the error, but each rating then depends on some other review.
# - [ ] Keep it, with `retain_graph=True`. :: The next backward would meet weights that the
#   optimizer has overwritten.

# %% [markdown] tags=["quiz"]
# **3. On a stream, you detach the hidden state after every chunk. What does chunk 2 get from chunk 1?**
#
# - [ ] Nothing. :: That is a reset. A detached state keeps its numbers.
# - [x] The state's numbers, but no gradient path. :: The GRU can use what it remembers,
#   and backward stops at the start of the chunk.
# - [ ] The numbers and the graph, without the saved tensors. :: That is the broken loop, after
#   backward 1 has freed them.

# %% [markdown] tags=["quiz"]
# **4. An old script trains a GRU with `retain_graph=True`. On today's PyTorch it raises the in-place
# error. What has changed?**
#
# - [ ] Optimizers have begun to write in place. :: They did so before, through `.data`, where the
#   version counter doesn't see it.
# - [ ] `retain_graph=True` no longer keeps saved tensors. :: It does keep them. They are
#   overwritten, not freed.
# - [x] PyTorch now notices the optimizer's write. :: The script was wrong before, too: its old
#   nodes computed gradients from weights that had changed.

# %% [markdown]
# ### Remember
#
# - A hidden state that is carried into the next batch keeps the graphs of all earlier batches alive.
# - Does this batch continue the one before? If not, reset the hidden state. If so, detach it.
# - `detach()` returns a new tensor, so assign the result: `state = state.detach()`.
#
# Next: [4. YOLO-Tiny and the borrowed context](04_yolo_tiny.ipynb).
#
# ## Going further
#
# ### `clone()` and `detach_()`
#
# People also try `clone()`, to get a state that is "just numbers". And tensors have a `detach_()` of
# their own, with an underscore. The table shows what still has a graph after each call.

# %%
rows = []
for method in ("clone", "detach", "detach_"):
    _, state = nn.GRU(1, 2)(torch.zeros(3, 1, 1))
    result = getattr(state, method)()
    graphs = ["graph" if one.grad_fn else "none" for one in (result, state)]
    rows.append([f"`state.{method}()`", *graphs])
table(["", "the result", "`state` afterwards"], rows)

# %% [markdown]
# A clone keeps the graph, so it fixes nothing. `detach_()` changes the tensor itself. With
# `self.state.detach_()`, `ForumReader` would have run, with the same wrong gradients as
# `DetachReader`.
#
# ### At full size
#
# The published network has a hidden state of 256 numbers. No weight depends on the size of the matrix, so
# the same network takes 2 workers and 3 jobs. On the `meta` device we can try that for free.

# %%
with torch.device("meta"):
    full_size = MunkresNet(ResetReader, hidden=256)
    print("predictions of shape", tuple(full_size(torch.zeros(1, 2, 3)).shape))

print(f"{sum(p.numel() for p in full_size.parameters()):,} parameters")

# %% [markdown]
# The paper calls it the Deep Hungarian Net, and gives it distances between boxes in videos,
# where we use random costs. To read on: Xu and others,
# [How To Train Your Deep Multi-Object Tracker](https://arxiv.org/abs/1906.06618) (2020), and for
# the loss, Lin and others,
# [Focal Loss for Dense Object Detection](https://arxiv.org/abs/1708.02002) (2017).

# %% [markdown]
# # 3. A GRU that runs out of memory
#
# We build a recurrent network that pairs workers with jobs. Its second training step fails with
# **Trying to backward through the graph a second time**. Two different changes stop that error, and
# you will learn which one a task needs.
#
# You need [lesson 2](02_hourglass.ipynb). Allow 58 minutes. In a hurry? Click [Break](#Break), and
# choose *Run > Run All Above Selected Cell*.

# %%
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import nn

# %%
from autograd_clinic import check_gradients, diagnose, draw
from autograd_clinic.datasets.costs import held_out_costs, make_costs
from autograd_clinic.models import munkres as package
from autograd_clinic.teaching import Progress, browse, check, compare
from autograd_clinic.teaching import set_up, show, table
from autograd_clinic.teaching.plots import costs as plots
from autograd_clinic.teaching.saved import saved_megabytes
from autograd_clinic.teaching.search import crop, make_marked_dot, shared_nodes

set_up()

# %% [markdown]
# ## The case
#
# Someone was training a recurrent network, and met this error at the second batch. They called a
# `detach_()` method of their own at every batch, to no effect. Then they added `retain_graph=True`,
# and asked on the PyTorch forum: **why does it now run for a few iterations, and then out of
# memory?**
#
# Their task was **assignment**. In a cost matrix, each row is a worker and each column is a job. We
# want to give every worker a different job, at the lowest total cost. The Hungarian (or Munkres)
# algorithm finds those pairs, our **ground truth**, but gives no gradient. A network that imitates it
# does.

# %%
MATRICES, CHOSEN = make_costs(8, seed=1)
figure = plots.plot_matrices(MATRICES[0], CHOSEN[0], {"ground truth": CHOSEN[0]})
show(figure, alt="A cost matrix, and its ground truth: one 1 in each row and column.")

# %% [markdown]
# ## Build
#
# A **GRU** (gated recurrent unit) reads a sequence, one item at a time. Its **hidden state** is a
# vector that summarises the sequence so far, and each item updates it.
#
# Whether a worker gets a job depends on the other costs in that row and that column. So one GRU reads
# the matrix row by row, and a second reads the result column by column.

# %%
figure = plots.plot_munkres_net(size=4, hidden=32)
show(figure, alt="Two GRUs read the pairs, by rows and by columns. A head scores each.")

# %% [markdown]
# ### The reader
#
# A reader flattens the grid into a sequence. `nn.GRU` takes that and an initial hidden state, where
# `None` means zeros. It returns an output for each item, and the last hidden state.
#
# Ours is **bidirectional**: it also reads from the end to the start, which doubles its output features.
# With two layers, that makes four state vectors for each of a batch's N matrices.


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
# ### Exercise 0: build the network (8 minutes)
#
# The reader's class is an argument, so that we can swap it later. Write the rest.
#
# | step | shape afterwards |
# |:--|:--|
# | 1. `self.rows` reads the costs. This step is written. | (N, rows, columns, 2 × hidden) |
# | 2. Swap rows and columns, let `self.columns` read that, and swap them back. | the same |
# | 3. `self.head` has three linear layers, to `hidden`, 64 and 1 features, with ReLUs between them. | (N, rows, columns, 1) |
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


MunkresNet(Reader)(MATRICES).shape

# %% [markdown]
# ### The loss
#
# The **focal loss** multiplies each pair's cross-entropy by its squared error, so that nearly right
# pairs count for little. The chosen pairs are rarer, so they weigh more. `loss_at` runs one step's
# forward pass, on new random matrices.


# %%
def focal_loss(predictions, chosen):
    weights = (chosen - chosen.mean()).abs()
    entropy = F.binary_cross_entropy(predictions, chosen, reduction="none")
    return (weights * (predictions - chosen).square() * entropy).mean()


def loss_at(model, step, size=64, side=4):
    costs, chosen = make_costs(size, seed=step, rows=side, columns=side)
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
    loss = loss_at(model, step)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} done")

# %% [markdown]
# Step 2 again, so a tensor from step 1 is still in use.
#
# ## Look
#
# ### Which nodes do two steps share?
#
# `shared_nodes` is lesson 2's search. On a CPU, a GRU records new nodes for every
# item that it reads, so we keep the graphs small with 2×2 matrices.

# %%
model = MunkresNet(Reader)
first, second = loss_at(model, step=1, side=2), loss_at(model, step=2, side=2)
shared = shared_nodes(first, second)
print(f"The two graphs share {len(shared)} nodes.")

# %% [markdown]
# ### With torchviz
#
# A correct network would share none. `make_marked_dot` is torchviz's `make_dot`, with the shared
# nodes coloured. Read upwards from `loss 2`. In which layer does it enter the old graph?

# %%
dot = make_marked_dot(first, second, params=dict(model.named_parameters()))
show(crop(dot, shared, rows=8), alt="Both losses lead to shared nodes of columns.gru.")

# %% [markdown]
# In `columns.gru`. At the fork, something that this GRU computed in step 1 goes two ways: on to
# `loss 1`, and into step 2.
#
# ### Find the holder
#
# As in lesson 2, we stop between two steps, and look for attributes with a `grad_fn`.

# %%
model = MunkresNet(Reader)
loss_at(model, step=1).backward()

for name, module in model.named_modules():
    for attribute, value in vars(module).items():
        if torch.is_tensor(value) and value.grad_fn is not None:
            print(f"{name}.{attribute} holds a tensor of shape {tuple(value.shape)}")

# %% [markdown]
# **The holder is `self.state`**, in both readers.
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
# ### Through two steps
#
# `draw` shows the moment before the error. How many arrows lead from the old graph into the new one?

# %%
model = MunkresNet(Reader)
loss_at(model, step=1).backward()
states = {"rows.state": model.rows.state, "columns.state": model.columns.state}
draw({"loss 2": loss_at(model, step=2), **states}, params=model)

# %% [markdown]
# Two: each GRU starts from its own old hidden state. `diagnose()` confirms it.

# %%
with suppress(RuntimeError), diagnose() as run:
    model = MunkresNet(Reader)
    for step in (1, 2):
        loss_at(model, step).backward()

run.findings[0]

# %% [markdown]
# ## Tempting fixes
#
# We try both of the asker's ideas. Their `detach_()` was not PyTorch's, and they didn't show it.
# `ForumReader` is our guess.


# %%
def four_steps(model, retain_graph=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 5):
        loss = loss_at(model, step)
        optimizer.zero_grad()
        loss.backward(retain_graph=retain_graph)
        optimizer.step()


class ForumReader(Reader):
    def forward(self, grid):
        outputs = super().forward(grid)
        self.state.detach()
        return outputs


# %% [markdown] tags=["predict"]
# **Predict.** Does `ForumReader` get through step 2?
#
# - [ ] Yes, the hidden state is detached now. :: Look at what `forward` does with the result of
#   `self.state.detach()`.
# - [x] No, it fails as before. :: `detach()` doesn't change the tensor that it is called on. It
#   returns a new tensor without the graph, and this line throws that result away.

# %%
compare(
    {
        "`self.state.detach()`": lambda: four_steps(MunkresNet(ForumReader)),
        "`retain_graph=True`": lambda: four_steps(MunkresNet(Reader), True),
    },
    reference=lambda: four_steps(package.MunkresNet()),
)

# %% [markdown]
# `detach()` returns a new tensor, which `ForumReader` throws away. And `retain_graph=True` meets
# weights that `optimizer.step()` has overwritten, as in lesson 2.
#
# Then why did the asker's loop run on? Before PyTorch 1.5, an optimizer's writes escaped the
# version counter. To imitate that, we keep `retain_graph=True` and leave out the update.

# %% [markdown] tags=["predict"]
# **Predict.** What happens to the memory that the saved tensors take?
#
# - [ ] It stays the same. :: Each step does replace `self.state`. But what was the new state computed
#   from?
# - [x] It grows by the same amount at every step. :: Each step adds one graph to the chain, and no
#   backward frees anything.
# - [ ] It doubles at every step. :: The old graph is kept, and not copied.

# %%
model = MunkresNet(Reader)
for step in range(1, 6):
    loss = loss_at(model, step)
    loss.backward(retain_graph=True)
    print(f"after step {step}: {saved_megabytes(loss):4.1f} MB of saved tensors")

# %% [markdown]
# That is over 8 MB a step, or a gigabyte in about 120 steps, from our small network.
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
# Only one is right for our task. Add its line before you read on.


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
# Here is a reader for each change. A state that is always reset need not be stored at all:
#
# ```diff
# -        outputs, self.state = self.gru(grid.flatten(1, 2), self.state)
# +        outputs, _ = self.gru(grid.flatten(1, 2))
# ```
#
# We give each network the same matrices twice, with no update in between.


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


for reader in (DetachReader, ResetReader):
    torch.manual_seed(0)
    model = MunkresNet(reader)
    change = (model(MATRICES) - model(MATRICES)).abs().max()
    print(f"{reader.__name__}: the predictions change by up to {change:.4f}")

# %% [markdown]
# With the detach, one batch leaks into the next. And a smaller last batch would crash, since the stored
# state wouldn't fit it. So **reset** is the fix here. The two graphs now meet only at the weights.

# %%
model = MunkresNet(ResetReader)
first, second = loss_at(model, step=1, side=2), loss_at(model, step=2, side=2)
dot = make_marked_dot(first, second, params=dict(model.named_parameters()))
near = [model.columns.gru.bias_hh_l0]
show(crop(dot, near, rows=5), alt="Each loss has a chain of its own, from one weight.")

# %% [markdown]
# `check_gradients` tests the gradients of `model.rows`. It can't make the choice for you:
# `DetachReader` cuts nothing within one step, and would pass too.

# %%
torch.manual_seed(0)
model = MunkresNet(ResetReader)
result = check_gradients(lambda: loss_at(model, step=1, size=2, side=2), model.rows)
assert result, "With the reset, no gradient should be wrong."
result

# %% [markdown]
# **So why a few iterations, and then out of memory?** The stored hidden state chained each batch's
# graph to all the earlier ones, and `retain_graph=True` kept `backward()` from freeing any of them.
# That silenced the error, but each iteration added one more batch's saved tensors, until no room
# was left.

# %% tags=["test"]
from autograd_clinic.teaching import assert_same


def one_pass(model, loss_function):
    predictions = model(MATRICES)
    return predictions, loss_function(predictions, CHOSEN)


assert_same(
    MunkresNet(ResetReader),
    package.MunkresNet(),
    lambda mine: one_pass(mine, focal_loss),
    lambda theirs: one_pass(theirs, package.focal_loss),
)

# %% tags=["test"]
# What the prose says of the detach, and of an optimizer that writes through `.data`.
import pytest

model = MunkresNet(DetachReader)
loss_at(model, step=1, size=2, side=2)
result = check_gradients(lambda: loss_at(model, step=2, size=2, side=2), model.rows)
assert result, "The detach should pass too."
with pytest.raises(RuntimeError, match="Expected hidden size"):
    loss_at(model, step=3, size=1)

model, sizes = MunkresNet(Reader), []
for step in (1, 2):
    loss = loss_at(model, step)
    loss.backward(retain_graph=True)
    for weight in model.parameters():
        weight.data -= 0.1 * weight.grad
    sizes.append(saved_megabytes(loss))
assert 8 < sizes[1] - sizes[0] < 9, "Each step should add over 8 MB."

# %% [markdown]
# ## When to detach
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


signs, echoes = chunk(step=2)
print("signs: ", signs[0, :, 0], "\nechoes:", echoes[0, :, 0])

# %% [markdown]
# The echoes are the signs, shifted right by three.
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
show(plots.plot_errors(errors), alt="The error at each position, with either fix.")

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
# Back to the matrices, with the reset. This is the loop that failed, with AdamW and a learning rate
# that falls to zero.

# %%
STEPS = 350
torch.manual_seed(0)
trained = MunkresNet(ResetReader)
optimizer = torch.optim.AdamW(trained.parameters(), lr=0.015, betas=(0.8, 0.95))
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=STEPS)

progress = Progress(STEPS)
for step in progress:
    loss = loss_at(trained, step, size=128)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    progress.plot(loss=loss.item())

# %% [markdown]
# We test on new matrices. The score is **row accuracy**: the share of rows whose most probable pair is
# the right one. The **greedy** baseline keeps taking the cheapest pair that is still free.

# %%
test = held_out_costs()
with torch.no_grad():
    predicted = trained(test.matrices)

score = package.row_accuracy(predicted, test.chosen)
baseline = package.row_accuracy(package.greedy(test.matrices), test.chosen)
table(["", "row accuracy"], [["greedy", baseline], ["GRU", score]])
assert score >= 0.90, "The target is 0.90. Did the training run to its end?"

# %% [markdown]
# Browse the predictions: the dark cells should sit in the frames.


# %%
def plot_answer(i):
    return plots.plot_matrices(test.matrices[i], test.chosen[i], {"GRU": predicted[i]})


browse(32, plot_answer, alt="A held-out cost matrix, and the GRU's predictions.")

# %% [markdown]
# ## Practice
#
# ### Exercise 3: repair (7 minutes)
#
# An **LSTM** is a relative of the GRU, whose state is a pair of tensors. This one fails at step 2 on
# the echo streams. Choose the fix, and make it train.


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
# ### What else was wrong
#
# The asker's head had three linear layers, with no activation between them. Such a chain can do no
# more than one layer, whose weight is the product of theirs.

# %%
head = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 64), nn.Linear(64, 1))
weight = head[2].weight @ head[1].weight @ head[0].weight
bias, x = head(torch.zeros(64)), torch.randn(1000, 64)
print("Same as one layer:", torch.allclose(head(x), x @ weight.T + bias, atol=1e-5))

# %% [markdown]
# ### Remember
#
# - A hidden state that is carried into the next batch keeps the graphs of all earlier batches alive.
# - Does this batch continue the one before? If not, reset the hidden state. If so, detach it.
# - `detach()` returns a new tensor, so assign the result: `state = state.detach()`.
#
# Next: [4. YOLO-Tiny and the hand-written backward](04_yolo_tiny.ipynb).
#
# ## More practice
#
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
# `running_loss` has no graph either.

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
# **3. A validation loop runs `running_loss += loss` under `torch.no_grad()`. Which graphs does that
# keep alive?**
#
# - [ ] Every batch's. :: Only without `no_grad`. Then add `loss.item()` instead.
# - [ ] The last batch's. :: Does that batch record a graph?
# - [x] None. :: Under `no_grad` no graph is recorded, so there is none to keep.

# %% [markdown]
# ## Going further
#
# ### At full size
#
# The published network, the Deep Hungarian Net, has a hidden state of 256 numbers. It takes a matrix
# of any size.

# %%
with torch.device("meta"):
    full_size = MunkresNet(ResetReader, hidden=256)
    print("predictions of shape", tuple(full_size(torch.zeros(1, 2, 3)).shape))

print(f"{sum(p.numel() for p in full_size.parameters()):,} parameters")

# %% [markdown]
# To read on: Xu and others,
# [How To Train Your Deep Multi-Object Tracker](https://arxiv.org/abs/1906.06618) (2020).

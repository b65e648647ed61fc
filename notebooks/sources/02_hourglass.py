# %% [markdown]
# # 2. The hourglass that remembered
#
# We build a network that finds the joints of a stick figure. Its second training step fails with
# **Trying to backward through the graph a second time**. You will learn a search that finds the
# usual cause of that error.
#
# You need [lesson 1](01_what_backward_needs.ipynb). Allow 57 minutes. In a hurry? Click
# [Break](#Break), and choose *Run > Run All Above Selected Cell*.

# %%
import torch
import torch.nn.functional as F
from torch import nn
from torchviz import make_dot

# %%
from autograd_clinic import check_gradients, diagnose, draw
from autograd_clinic.datasets.poses import held_out_poses, make_poses
from autograd_clinic.models import hourglass as package
from autograd_clinic.teaching import Progress, browse, check, compare, flip_through
from autograd_clinic.teaching import set_up, show, table
from autograd_clinic.teaching.plots.poses import plot_hourglass, plot_pose
from autograd_clinic.teaching.search import crop

set_up()

# %% [markdown]
# ## The case
#
# Someone new to PyTorch wrote an hourglass network, borrowed a loss function, and put both in an
# ordinary training loop. It failed on the second batch. They switched on anomaly mode, suspected
# the borrowed loss, and after two days asked on the PyTorch forum: **why "a second time", when the
# loop calls `backward()` once for each batch?**
#
# Their task was **pose estimation**. Our images show one figure with six joints. For each joint,
# the network predicts a **heatmap**: an image that is 1 at the joint, and fades with the distance.


# %%
def heatmaps(joints, size=32):
    """(..., 2) -> (..., size, size)"""
    pixels = torch.arange(size)
    dx = pixels - joints[..., 0, None, None]
    dy = pixels[:, None] - joints[..., 1, None, None]
    return torch.exp(-(dx**2 + dy**2) / 4)


POSES = make_poses(2048, seed=1)
show(
    plot_pose(POSES.images[0], POSES.joints[0], heatmaps(POSES.joints[0])),
    alt="A stick figure with six circled joints, and six heatmaps with one spot each.",
)

# %% [markdown]
# ## Build
#
# A hand and a foot look alike from close up. To tell them apart, the network must see the whole
# figure. To place them on the right pixel, it needs detail.
#
# An **hourglass** does both. It halves the size of its **feature maps**, the many-channel images that
# convolutions produce, four times. Then it doubles them four times. At each size, a **skip
# connection** carries the detail from the way down across to the way up.

# %%
show(
    plot_hourglass([32, 16, 8, 4, 2]),
    alt="Maps shrink from 32 to 2 pixels and grow back. Skip connections join equal sizes.",
)

# %% [markdown]
# ### The residual block
#
# The basic block runs three convolutions in a row, and concatenates their outputs. Then it adds its
# own input, passed through a linear `gate` that mixes the channels. `nn.Linear` works on the last
# dimension, so we move the channels there and back.


# %%
class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1 = nn.Conv2d(width, width // 2, 3, padding=1)
        self.conv2 = nn.Conv2d(width // 2, width // 4, 3, padding=1)
        self.conv3 = nn.Conv2d(width // 4, width // 4, 3, padding=1)
        self.gate = nn.Linear(width, width, bias=False)

    def forward(self, x):
        a = F.relu(self.conv1(x))
        b = F.relu(self.conv2(a))
        c = F.relu(self.conv3(b))
        gated = self.gate(x.movedim(1, -1)).movedim(-1, 1)
        return torch.cat([a, b, c], dim=1) + gated


Residual(width=16)(torch.zeros(1, 16, 32, 32)).shape

# %% [markdown]
# ### One level down
#
# A level on the way down has two outputs: the feature map at half the size, and a `skip` at full
# size, for the skip connection. The skip has a residual block of its own, `side`.


# %%
class Down(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.main = Residual(width)
        self.side = Residual(width)

    def forward(self, x):
        x = self.main(x)
        return F.max_pool2d(x, 2), self.side(x)


small, skip = Down(width=16)(torch.zeros(1, 16, 32, 32))
small.shape, skip.shape

# %% [markdown]
# ### Exercise 0: build a level of the way up (6 minutes)
#
# A level on the way up takes a small feature map `x`, and a `skip` of twice its size. Write it.
#
# | step | with | shape, for `small` and `skip` above |
# |:--|:--|:--|
# | 1. Shrink the skip to half its size. | `F.max_pool2d` | (1, 16, 16, 16) |
# | 2. Concatenate the channels, `x` first. | `torch.cat` | (1, 32, 16, 16) |
# | 3. `merge` them back to `width` channels. | a 3×3 `nn.Conv2d`, padding 1 | (1, 16, 16, 16) |
# | 4. Enlarge the result to the skip's size. | `F.interpolate`, in any mode | (1, 16, 32, 32) |
# | 5. Run a residual block, `main`. | `Residual` | (1, 16, 32, 32) |


# %% tags=["exercise"]
class MyUp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.merge = ...
        self.main = ...

    def forward(self, x, skip):
        return ...


# %%
check("02.0")


# %% tags=["driver"]
def examples():
    for width, rows, columns in [(4, 3, 5), (8, 2, 2)]:
        x = torch.randn(2, width, rows, columns, requires_grad=True)
        skip = torch.randn(2, width, 2 * rows, 2 * columns, requires_grad=True)
        yield MyUp(width), x, skip


# %% [markdown] tags=["hint"]
# Channels are dimension 1. After step 2 there are `2 * width` of them, so that is the number of
# input channels of `merge`.

# %% [markdown] tags=["hint"]
# Step 1 is `F.max_pool2d(skip, 2)`. Step 4 is `F.interpolate(x, size=skip.shape[2:])`.

# %% [markdown] tags=["solution"]
# ```python
# class MyUp(nn.Module):
#     def __init__(self, width):
#         super().__init__()
#         self.merge = nn.Conv2d(2 * width, width, 3, padding=1)
#         self.main = Residual(width)
#
#     def forward(self, x, skip):
#         x = self.merge(torch.cat([x, F.max_pool2d(skip, 2)], dim=1))
#         return self.main(F.interpolate(x, size=skip.shape[2:]))
# ```
# In the backward pass, `torch.cat` splits the gradient: one half of the channels goes to `x`, and
# the other half to `skip`.

# %% [markdown] tags=["hidden-solution"]
# ```diff
# -        return self.main(F.interpolate(x, size=skip.shape[2:]))
# +        return self.main(F.interpolate(x, skip.shape[2:], mode="bilinear"))
# ```
# Another mode.

# %% [markdown] tags=["hidden-solution"]
# ```diff
# -        return self.main(F.interpolate(x, size=skip.shape[2:]))
# +        return self.main(F.interpolate(x, skip.shape[2:], mode="bilinear", align_corners=True))
# ```
# Another mode.

# %% [markdown] tags=["hidden-solution"]
# ```diff
# -        return self.main(F.interpolate(x, size=skip.shape[2:]))
# +        return self.main(F.interpolate(x, skip.shape[2:], mode="bicubic"))
# ```
# Another mode.

# %% [markdown] tags=["hidden-solution"]
# ```diff
# -        return self.main(F.interpolate(x, size=skip.shape[2:]))
# +        return self.main(F.interpolate(x, skip.shape[2:], mode="bicubic", align_corners=True))
# ```
# Another mode.

# %% [markdown] tags=["also-right"]
# ```diff
# -        return self.main(F.interpolate(x, size=skip.shape[2:]))
# +        return self.main(F.interpolate(x, scale_factor=2))
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        x = self.merge(torch.cat([x, F.max_pool2d(skip, 2)], dim=1))
# +        x = self.merge(torch.cat([F.max_pool2d(skip, 2), x], dim=1))
# ```
# That order would train just as well, but the check needs ours: `x` first, then the skip.

# %% [markdown] tags=["tempting"]
# ```diff
# -        return self.main(F.interpolate(x, size=skip.shape[2:]))
# +        return F.interpolate(self.main(x), size=skip.shape[2:])
# ```
# Enlarge first, so that the residual block works at the full size.

# %% [markdown]
# Whether or not you wrote yours, run the collapsed cell. It defines the lesson's own `Up`.


# %% tags=["folded"]
class Up(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.merge = nn.Conv2d(2 * width, width, 3, padding=1)
        self.main = Residual(width)

    def forward(self, x, skip):
        x = self.merge(torch.cat([x, F.max_pool2d(skip, 2)], dim=1))
        return self.main(F.interpolate(x, size=skip.shape[2:]))


Up(width=16)(small, skip).shape

# %% [markdown]
# ### The hourglass
#
# Four levels go down and four come up. The way up uses the skips in reverse order.


# %%
class Hourglass(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.downs = nn.ModuleList(Down(width) for _ in range(4))
        self.ups = nn.ModuleList(Up(width) for _ in range(4))
        self.skips = []

    def forward(self, x):
        for down in self.downs:
            x, skip = down(x)
            self.skips.append(skip)
        for i, up in enumerate(self.ups):
            x = up(x, self.skips[3 - i])
        return x


Hourglass(width=16)(torch.zeros(1, 16, 32, 32)).shape

# %% [markdown]
# ### The whole network
#
# The `stem` makes one channel for each joint. A **stack** widens that to 16 channels, runs an
# hourglass, and narrows the result to heatmaps. Further stacks would refine them, but one is enough
# for stick figures. The hourglass class is an argument, so that we can swap it later.


# %%
class PoseNet(nn.Module):
    def __init__(self, hourglass, joints=6, width=16, stacks=1):
        super().__init__()
        self.stem = nn.Conv2d(1, joints, 3, padding=1)
        self.stacks = nn.ModuleList()
        for _ in range(stacks):
            widen = nn.Conv2d(joints, width, 1)
            middle = hourglass(width)
            narrow = nn.Conv2d(width, joints, 1)
            self.stacks.append(nn.Sequential(widen, middle, narrow))

    def forward(self, images):
        x, predictions = self.stem(images), []
        for stack in self.stacks:
            x = stack(x)
            predictions.append(x)
        return predictions


[part.shape for part in PoseNet(Hourglass, stacks=2)(POSES.images[:8])]

# %% [markdown]
# ### The loss
#
# For each joint inside the image, we take half the mean squared error of its heatmap. We average
# over joints and images, and add up the stacks. `loss_at` runs one step's forward pass.


# %%
def heatmap_loss(predictions, targets, visible):
    errors = (torch.stack(predictions) - targets).square().mean(dim=(3, 4))
    return 0.5 * (errors * visible).mean(dim=(1, 2)).sum()


def loss_at(model, step, size=8):
    rows = (step * size + torch.arange(size)) % len(POSES.images)
    targets = heatmaps(POSES.joints[rows])
    return heatmap_loss(model(POSES.images[rows]), targets, POSES.visible[rows])


torch.manual_seed(0)
loss_at(PoseNet(Hourglass), step=1)

# %% [markdown]
# ## Break
#
# Here is an ordinary training loop. It is meant to fail.

# %% tags=["raises-exception"]
torch.manual_seed(0)
model = PoseNet(Hourglass)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(1, 5):
    loss = loss_at(model, step)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} done")

# %% [markdown]
# The traceback points at `loss.backward()`, but that is only where the problem shows. The best clue
# is the timing. Step 1 ran, and freed its nodes' saved tensors. Step 2's backward has reached one of those
# nodes. So **a tensor from step 1 is still in use**, and we have to find it.
#
# ## Look
#
# ### Which nodes do two steps share?
#
# Every node lists the nodes before it in `next_functions`. So a few lines collect a whole graph. We
# leave out each weight's own node, `AccumulateGrad`, which has the weight as its `variable`.


# %%
def nodes_behind(tensor):
    found, waiting = set(), [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node and node not in found and not hasattr(node, "variable"):
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


# %% [markdown] tags=["predict"]
# **Predict.** We run two forward passes on a new model, with no backward. In a *correct* network,
# how many of these nodes would be in both graphs?
#
# - [x] None. :: Each forward pass records new nodes. The two graphs meet only at the weights.
# - [ ] All of them, since the layers are the same. :: A node belongs to one call of an operation,
#   and not to the layer.

# %%
model = PoseNet(Hourglass)
first, second = loss_at(model, step=1), loss_at(model, step=2)
shared = nodes_behind(first) & nodes_behind(second)
print(f"{len(shared)} of step 2's {len(nodes_behind(second))} nodes are step 1's.")

# %% [markdown]
# ### With torchviz
#
# Where does step 2 enter the old graph? `make_dot` draws both graphs, and names the weights that we
# give it. We colour the shared nodes. The whole picture is far too large for this page, so the
# course's `crop` keeps the part where `loss 2` first reaches one of them.


# %%
def two_steps(model, first, second):
    names = {"loss 1": first, "loss 2": second, **dict(model.named_parameters())}
    dot = make_dot((first, second), params=names)
    for node in nodes_behind(first) & nodes_behind(second):
        dot.node(str(id(node)), fillcolor="plum", xlabel="shared")
    return dot


show(
    crop(two_steps(model, first, second), near=shared),
    alt="One chain of shared nodes, from downs.0.side, leads to both losses.",
)

# %% [markdown]
# Read upwards from `loss 2`. That is the **gradient path**, the route that `backward()` takes.
# Above `ups.3.merge`, the path joins step 1's graph, at the
# output of `downs.0.side`. That output is a skip.
#
# (`make_dot(loss, show_saved=True)` also draws each node's saved tensors. Use it before
# `backward()`, since it raises our very error on a freed node.)
#
# ### Find the holder
#
# Something has kept step 1's skip. We call that the **holder**, which is our own word. Stop between
# two steps, and look through the modules' attributes for tensors that still have a `grad_fn`.

# %%
model = PoseNet(Hourglass)
loss_at(model, step=1).backward()

for name, module in model.named_modules():
    for attribute, value in vars(module).items():
        for item in value if isinstance(value, list) else [value]:
            if torch.is_tensor(item) and item.grad_fn is not None:
                print(f"{name}.{attribute} holds a tensor of shape {tuple(item.shape)}")

# %% [markdown]
# **The holder is `self.skips`.** A tensor is more than its numbers: its `grad_fn` keeps alive the
# graph that made it.
#
# ### Exercise 1: predict (2 minutes)
#
# Why does step 2 read the old skips? Reread `Hourglass`. Then replace `...` with the number that you
# expect this function to return, and run both cells.


# %% tags=["exercise"]
def count_skips():
    hourglass = Hourglass(width=4)
    for _ in range(3):
        hourglass(torch.zeros(1, 4, 32, 32))
        hourglass.zero_grad()
    return len(hourglass.skips)


skips_after_three_calls = ...

# %%
check("02.1")

# %% [markdown] tags=["hint"]
# How often does `__init__` run? How often does `forward` run?

# %% [markdown] tags=["hint"]
# Find every line that adds to the list, and every line that empties it.

# %% [markdown] tags=["solution"]
# ```diff
# -skips_after_three_calls = ...
# +skips_after_three_calls = 12
# ```
# The list is made once, in `__init__`. Each call adds four skips, and nothing takes them out.

# %% [markdown] tags=["tempting"]
# ```diff
# -skips_after_three_calls = ...
# +skips_after_three_calls = 4
# ```
# One call adds four skips. But which line starts a new list for the next call?

# %% [markdown] tags=["tempting"]
# ```diff
# -skips_after_three_calls = ...
# +skips_after_three_calls = 0
# ```
# `zero_grad()` clears the `.grad` of each parameter, and nothing else.

# %% [markdown]
# ### Through two steps
#
# The list only grows, and `self.skips[3 - i]` always picks one of its first four entries. torchviz
# can't show which nodes are freed, but the course's `draw` can. Move the slider, and watch
# `skips[3]`.

# %%
model, moments = PoseNet(Hourglass), {}
loss = loss_at(model, step=1)
tensors = {"loss 1": loss, "skips[3]": model.stacks[0][1].skips[3]}
moments["Forward 1: every layer saves tensors."] = draw(tensors, params=model)
loss.backward()
moments["Backward 1: the saved tensors are freed."] = draw(tensors, params=model)
tensors = {"loss 2": loss_at(model, step=2), "skips[3]": tensors["skips[3]"]}
moments["Forward 2: `ups` reads the old skips."] = draw(tensors, params=model)
flip_through(moments)

# %% [markdown]
# The course's `diagnose()` watches a run, and names the `culprit`: the line to change. (`suppress` hides the
# traceback.)

# %%
from contextlib import suppress

with suppress(RuntimeError), diagnose() as run:
    model = PoseNet(Hourglass)
    for step in (1, 2):
        loss_at(model, step).backward()

run.findings[0]

# %% [markdown]
# ## Tempting fixes
#
# We try what the message says, `retain_graph=True`. And we try `detach()`, which returns a skip's
# numbers without their graph.


# %%
def four_steps(model, retain_graph=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 5):
        loss = loss_at(model, step)
        optimizer.zero_grad()
        loss.backward(retain_graph=retain_graph)
        optimizer.step()


class DetachedHourglass(Hourglass):
    def forward(self, x):
        for down in self.downs:
            x, skip = down(x)
            self.skips.append(skip.detach())
        for i, up in enumerate(self.ups):
            x = up(x, self.skips[3 - i])
        return x


# %% [markdown] tags=["predict"]
# **Predict.** With `retain_graph=True`, step 2's backward finds step 1's saved tensors, among them the
# layers' weights. What happens?
#
# - [ ] All four steps run. :: Between the two backward passes comes `optimizer.step()`. What does it
#   do to the weights?
# - [ ] The same error as before. :: Nothing is freed now, so that error can't come.
# - [x] A different error. :: `optimizer.step()` updates the weights in place, which overwrites what
#   step 1's nodes saved.

# %% [markdown] tags=["predict"]
# **Predict.** With the skips detached, which weights get no gradient?
#
# - [ ] None: detaching only drops old graphs. :: It cuts this step's graph too. Some blocks reach
#   the loss only through a skip.
# - [x] Those of the `side` blocks. :: Their only path to the loss is the skip. The `main` blocks
#   still get a gradient through the pooled `x`, but a wrong one: the part from the skip is missing.
# - [ ] All those on the way down. :: `x` also goes down through the `main` blocks and back up, and
#   that path is not cut.

# %% [markdown]
# `compare` runs each attempt beside a correct network. Its four columns are the questions to ask of
# any fix.

# %%
compare(
    {
        "`retain_graph=True`": lambda: four_steps(PoseNet(Hourglass), True),
        "detach the skips": lambda: four_steps(PoseNet(DetachedHourglass)),
    },
    reference=lambda: four_steps(package.PoseNet()),
)

# %% [markdown]
# The detached version is the dangerous one, because it runs. But 28 weights and biases never learn,
# every batch still gets batch 1's skips, and the list still grows.
#
# ## Fix
#
# The skips belong to one forward pass. So the list should live for one forward pass, as a local
# variable.
#
# ```diff
#      def forward(self, x):
# +        skips = []
#          for down in self.downs:
#              x, skip = down(x)
# -            self.skips.append(skip)
# +            skips.append(skip)
#          for i, up in enumerate(self.ups):
# -            x = up(x, self.skips[3 - i])
# +            x = up(x, skips[3 - i])
# ```
#
# In your own code you would edit the class, and delete `self.skips`. We use a new name, so that
# the cells above still show the fault.


# %%
class FixedHourglass(Hourglass):
    def forward(self, x):
        skips = []
        for down in self.downs:
            x, skip = down(x)
            skips.append(skip)
        for i, up in enumerate(self.ups):
            x = up(x, skips[3 - i])
        return x


model = PoseNet(FixedHourglass)
dot = two_steps(model, loss_at(model, step=1), loss_at(model, step=2))
show(
    crop(dot, near=[model.stacks[0][1].downs[0].side.conv1.weight]),
    alt="Each loss has a chain of its own, and they meet only at the weights.",
)

# %% [markdown]
# Each step now has nodes of its own. But are the gradients right? At work you have no correct network
# to compare with. `check_gradients` needs none: it nudges each weight, and tests whether the loss
# changes as the gradient says. We give it the first level down, which makes a skip.

# %%
torch.manual_seed(0)
model = PoseNet(FixedHourglass)
four_steps(model)
result = check_gradients(lambda: loss_at(model, 5, size=1), model.stacks[0][1].downs[0])
assert result, "With the local list, no gradient should be wrong."
result

# %% [markdown]
# **So why "a second time"?** The loop did call `backward()` once for each batch, but every batch read
# batch 1's skips from a list that was never emptied, and so went back through batch 1's graph. The
# borrowed loss was innocent.

# %% tags=["test"]
from autograd_clinic.teaching import assert_same


def one_pass(model, loss_function):
    predictions = model(POSES.images[:8])
    targets = heatmaps(POSES.joints[:8])
    return predictions, loss_function(predictions, targets, POSES.visible[:8])


assert_same(
    PoseNet(FixedHourglass, stacks=2),
    package.PoseNet(stacks=2),
    lambda mine: one_pass(mine, heatmap_loss),
    lambda theirs: one_pass(theirs, package.heatmap_loss),
)

# %% [markdown]
# ## Train
#
# This is the loop that failed, with AdamW and a learning-rate schedule. The `channels_last` memory
# layout only speeds up the convolutions.

# %%
STEPS = 300
torch.manual_seed(0)
trained = PoseNet(FixedHourglass).to(memory_format=torch.channels_last)
optimizer = torch.optim.AdamW(trained.parameters(), fused=True)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS)

progress = Progress(STEPS)
for step in progress:
    loss = loss_at(trained, step)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    progress.plot(loss=loss.item())

# %% [markdown]
# We test on figures that it has never seen. The predicted position of a joint is the peak of its
# heatmap. The score is **PCK** (percentage of correct keypoints): the share of visible joints within
# 2 pixels of their true position. The baseline puts each joint at its average position.

# %%
test = held_out_poses()
with torch.no_grad():
    predicted = torch.cat([trained(part)[-1] for part in test.images.split(32)])
found = package.peaks(predicted)

score = package.pck(found, test.joints, test.visible)
baseline = package.pck(POSES.joints.mean(dim=0), test.joints, test.visible)
table(["", "PCK"], [["average position", baseline], ["hourglass", score]])
assert score >= 0.95, "The target is 0.95. Did the training run to its end?"

# %% [markdown]
# Browse the predictions: each cross should sit in its circle.

# %%
browse(
    32,
    lambda i: plot_pose(test.images[i], test.joints[i], predicted[i], found[i]),
    alt="A held-out figure with its true and predicted joints, and their heatmaps.",
)

# %% [markdown]
# ## Practice
#
# ### Exercise 2: repair (7 minutes)
#
# A U-Net is a relative of the hourglass. This small one fails at step 2. Make it train, with a
# gradient for every weight. Keep what it computes from each batch.


# %% tags=["exercise", "any-layers"]
class TinyUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.detail = nn.Conv2d(1, 4, 3, padding=1)
        self.coarse = nn.Conv2d(1, 4, 3, padding=1)
        self.head = nn.Conv2d(8, 6, 1)
        self.maps = {}

    def forward(self, images):
        size = images.shape[2:]
        if size not in self.maps:
            self.maps[size] = F.relu(self.detail(images))
        x = F.interpolate(F.relu(self.coarse(F.max_pool2d(images, 4))), size)
        return [self.head(torch.cat([x, self.maps[size]], dim=1))]


def train_unet():
    model = TinyUNet()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 5):
        optimizer.zero_grad()
        loss_at(model, step).backward()
        optimizer.step()


# %%
check("02.2")

# %% [markdown] tags=["hint"]
# Which tensor is computed at step 1 and still read at step 2? What holds it?

# %% [markdown] tags=["hint"]
# All batches have the same size. How often does `self.detail` run?

# %% [markdown] tags=["solution"]
# ```diff
# -        self.maps = {}
# @@
# -        if size not in self.maps:
# -            self.maps[size] = F.relu(self.detail(images))
# +        detail = F.relu(self.detail(images))
# @@
# -        return [self.head(torch.cat([x, self.maps[size]], dim=1))]
# +        return [self.head(torch.cat([x, detail], dim=1))]
# ```
# The holder is `self.maps`. The feature map depends on this batch and on this step's weights, so it can't
# be kept for later. Emptying the dictionary at every step is right too, but easier to forget.

# %% [markdown] tags=["also-right"]
# ```diff
#          optimizer.step()
# +        model.maps.clear()
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -            self.maps[size] = F.relu(self.detail(images))
# +            self.maps[size] = F.relu(self.detail(images)).detach()
# ```
# The detach cut off the `detail` branch, and every batch still gets batch 1's feature map.

# %% [markdown] tags=["tempting"]
# ```diff
# -        loss_at(model, step).backward()
# +        loss_at(model, step).backward(retain_graph=True)
# ```
# Keeping the old graph doesn't help: `optimizer.step()` has overwritten the weight that it saved.

# %% [markdown]
# ### What else was wrong
#
# With the list mended, the asker's program would run, and still not be the network that they meant.
# Each of their residual blocks made BatchNorm and ReLU layers in `__init__`, and `forward` never
# called them. PyTorch doesn't mind, so look for weights with no gradient.

# %%
model = PoseNet(FixedHourglass)
for block in [module for module in model.modules() if isinstance(module, Residual)]:
    block.norms = nn.ModuleList(nn.BatchNorm2d(width) for width in (8, 4, 4))

loss_at(model, step=1).backward()
idle = [name for name, weight in model.named_parameters() if weight.grad is None]
print(f"{len(idle)} tensors get no gradient, such as {idle[0]}")

# %% [markdown]
# Their other mistake is the one in Exercise 3, below.
#
# ### The method
#
# When "a second time" comes at step 2:
#
# 1. **Find the shared nodes.** Run two forward passes, and intersect their graphs.
# 2. **Find the holder.** Between two steps, which attribute or variable still has a tensor with a
#    `grad_fn`, from that part of the network?
# 3. **Ask how long that tensor should live.** What one forward pass computes belongs in a local
#    variable.
# 4. **Judge the fix by its gradients.** `retain_graph=True` and `detach()` may only change the
#    symptom.
#
# You are ready to try that on other programs: take [the first cases](09_your_own_code.ipynb#The-clinic)
# of lesson 9, A to D. The next network is [3. A GRU that runs out of memory](03_munkres_gru.ipynb).

# %% [markdown]
# ## More practice
#
# ### Exercise 3: find the fault (8 minutes)
#
# This one raises no error, and its loss goes down. Yet one weight never changes. Find it, and
# make it learn. (`nn.PReLU` is a ReLU with a learned slope for negative inputs.)


# %% tags=["exercise", "any-layers"]
class Refiner(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 8, 3, padding=1)
        self.block = Residual(8)
        self.head = nn.Conv2d(8, 6, 1)

    def forward(self, images):
        self.predictions = []
        x = self.stem(images)
        for _ in range(2):
            x = nn.PReLU()(self.block(x))
            self.predictions.append(self.head(x))
        return self.predictions


def train_refiner():
    model = Refiner()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 5):
        optimizer.zero_grad()
        loss_at(model, step).backward()
        optimizer.step()


# %%
check("02.3")

# %% [markdown] tags=["hint"]
# `self.predictions` looks like a holder. Does any step read what an earlier step put there?

# %% [markdown] tags=["hint"]
# Is anything created at every call of `forward` that should be created only once?

# %% [markdown] tags=["hint"]
# Print the names in `dict(Refiner().named_parameters())`. Which layer is missing?

# %% [markdown] tags=["solution"]
# ```diff
#          self.head = nn.Conv2d(8, 6, 1)
# +        self.activation = nn.PReLU()
# @@
# -            x = nn.PReLU()(self.block(x))
# +            x = self.activation(self.block(x))
# ```
# A layer that is built inside `forward` gets new weights at every call, and the optimizer doesn't
# know them. A layer with weights belongs in `__init__`. `self.predictions` is
# harmless, because each call starts a new list.

# %% [markdown] tags=["solution"]
# ```diff
#          self.head = nn.Conv2d(8, 6, 1)
# +        self.activations = nn.ModuleList([nn.PReLU(), nn.PReLU()])
# @@
# -        for _ in range(2):
# -            x = nn.PReLU()(self.block(x))
# +        for activation in self.activations:
# +            x = activation(self.block(x))
# ```
# The same, with a slope of its own for each round.

# %% [markdown] tags=["also-right"]
# ```diff
# -        self.block = Residual(8)
# +        self.block = nn.Sequential(Residual(8), nn.PReLU())
# @@
# -            x = nn.PReLU()(self.block(x))
# +            x = self.block(x)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        self.predictions = []
# +        predictions = []
# @@
# -            self.predictions.append(self.head(x))
# -        return self.predictions
# +            predictions.append(self.head(x))
# +        return predictions
# ```
# That list was harmless. Look for a weight that didn't exist yet when the optimizer was created.

# %% [markdown]
# ### Quiz
#
# Click the answer that you think is right.

# %% [markdown] tags=["quiz"]
# **1. A module keeps `self.last = self.conv(x)`. What does `self.last` keep alive?**
#
# - [ ] Only its numbers. :: That is true of a detached tensor. This one has a `grad_fn`.
# - [x] Its numbers, and every node that led to them. :: A tensor holds its `grad_fn`, and each
#   node holds the nodes before it.
# - [ ] Nothing, once `backward()` has run. :: `backward()` frees what the nodes saved. The tensor
#   and the nodes stay.

# %% [markdown] tags=["quiz"]
# **2. Does `optimizer.zero_grad()` get rid of the old graph?**
#
# - [ ] Yes, that is why it is in the loop. :: It is there because `backward()` adds to `.grad`.
#   The broken loop calls it at every step.
# - [ ] Only with `set_to_none=True`. :: That is already the default. `.grad` holds backward's
#   results, and is not part of the graph.
# - [x] No, it only clears each `.grad`. :: A graph stays alive as long as any tensor
#   refers to it through its `grad_fn`.

# %% [markdown] tags=["quiz"]
# **3. You add a `detach()`, and the error goes away. What do you check next?**
#
# - [x] That every weight that should learn has a gradient. :: A detach cuts the gradient path to
#   everything before it. Here it cut off 28 parameters.
# - [ ] That the loss goes down. :: The other weights still learn, so the loss can fall while a part
#   of the network never changes.
# - [ ] Nothing: PyTorch would warn me. :: A weight without a gradient is legal. The optimizer skips
#   it without a warning.

# %% [markdown]
# ## Going further
#
# ### At full size
#
# The paper's network has 8 stacks of 256 channels, and predicts 64×64 heatmaps for 16 joints. On the
# `meta` device, tensors have shapes but no numbers, so we can try that size for free.

# %%
with torch.device("meta"):
    full_size = PoseNet(FixedHourglass, joints=16, width=256, stacks=8)
    predictions = full_size(torch.zeros(1, 1, 64, 64))

print(len(predictions), "predictions of shape", tuple(predictions[-1].shape))
print(f"{sum(p.numel() for p in full_size.parameters()):,} parameters")

# %% [markdown]
# Our blocks follow the asker's, and differ from the paper's, which adds each skip where we concatenate
# it. To read on: Newell, Yang and Deng,
# [Stacked Hourglass Networks for Human Pose Estimation](https://arxiv.org/abs/1603.06937) (2016).

# %% [markdown]
# # 6. Region proposals: find the fault yourself
#
# We build the first stage of the detector Faster R-CNN, which proposes boxes that may contain an
# object. Its second training step fails with **Trying to backward through the graph a second
# time**. This time you find the cause.
#
# You need lessons [1](01_what_backward_needs.ipynb) and [2](02_hourglass.ipynb). Allow 58 minutes.
# In a hurry? Click [Break](#Break), and choose *Run > Run All Above Selected Cell*.

# %%
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import nn

# %%
from autograd_clinic import check_gradients, diagnose, draw
from autograd_clinic.datasets.scenes import held_out_scenes, make_scenes
from autograd_clinic.detection.anchors import anchor_grid, anchor_shapes
from autograd_clinic.detection.metrics import proposal_recall
from autograd_clinic.models import region_proposals as package
from autograd_clinic.models.region_proposals import IGNORED, POSITIVE, sample_anchors
from autograd_clinic.teaching import Progress, browse, check, compare, flip_through
from autograd_clinic.teaching import set_up, show, table
from autograd_clinic.teaching.plots import proposals as plots
from autograd_clinic.teaching.search import crop, make_marked_dot, shared_nodes

set_up()

# %% [markdown]
# ## The case
#
# Someone wrote a **region proposal network**, or RPN, and trained it on a single image. The first
# step ran, and the second failed. They added `retain_graph=True`, as the message suggests, and still
# got nowhere. So they asked on the PyTorch forum: **why doesn't `retain_graph=True` help, when the
# input never changes?**
#
# Our scenes have up to three digits, whose true boxes are the **ground truth**. For each scene we
# want ten **proposals**: boxes with no class, such that every digit fits well in at least one.
#
# Proposals start from [anchors](appendix_boxes_and_anchors.ipynb#Anchors), which are fixed boxes on
# a grid. We put nine anchor shapes on each of 8×8 cells. That makes 576 anchors, ordered by row,
# then by column, then by shape.

# %%
IMAGES, OBJECTS = make_scenes(2000, seed=1)
SHAPES = anchor_shapes(sides=(14, 20, 28), ratios=(1, 1.4, 2))
ANCHORS = anchor_grid(SHAPES, rows=8, columns=8, stride=8)

show(
    plots.plot_anchors(IMAGES[2], OBJECTS[2][0], ANCHORS),
    alt="Three digits in their boxes, and nine anchors around one cell of a grid.",
)

# %% [markdown]
# ## Build
#
# There are two networks. The **backbone** turns an image into a feature map, with 32 numbers for
# each cell. From that, the RPN predicts five numbers for each anchor. The **objectness** is a logit
# that says whether a digit is there. Four **offsets** say how to shift and stretch the anchor so that
# it fits the digit.

# %%
show(
    plots.plot_rpn(package.Backbone(), package.RegionProposalNetwork()),
    alt="The backbone makes features. From them, the RPN makes objectness and offsets.",
)

# %% [markdown]
# ### The backbone
#
# Its block is a convolution and a ReLU. `kaiming_normal_` keeps the activations from shrinking at
# each layer.


# %%
def conv_block(in_channels, out_channels):
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return nn.Sequential(conv, nn.ReLU())


conv_block(1, 8)(IMAGES[:16]).shape

# %% [markdown]
# Between four such blocks, pooling halves the size three times. So 64×64 pixels become 8×8 cells.


# %%
class Backbone(nn.Module):
    def __init__(self, width=32, channels=1):
        super().__init__()
        self.layers = nn.Sequential(
            conv_block(channels, width // 4),
            nn.AvgPool2d(2),
            conv_block(width // 4, width // 2),
            nn.AvgPool2d(2),
            conv_block(width // 2, width),
            nn.AvgPool2d(2),
            conv_block(width, width),
        )

    def forward(self, images):
        return self.layers(images)


Backbone()(IMAGES[:16]).shape

# %% [markdown]
# ### Exercise 0: build the RPN (7 minutes)
#
# Write these steps:
#
# 1. A 3×3 convolution from `width` to `hidden` channels, padded to keep the size, and then a ReLU.
# 2. Two 1×1 convolutions, which both read that result. One outputs a logit for each anchor shape.
#    The other outputs four offsets for each shape: first those of shape 0, then those of shape 1,
#    and so on.
# 3. Flatten both outputs so that they list the anchors in our order: by row, then column, then
#    shape.


# %% tags=["exercise"]
class MyRPN(nn.Module):
    def __init__(self, width=32, hidden=128, shapes=9):
        super().__init__()
        ...

    def forward(self, features):
        """(N, width, rows, columns) -> logits (N, anchors), offsets (N, anchors, 4)"""
        ...


# %%
check("06.0")


# %% tags=["driver"]
def examples():
    yield MyRPN(6, 10, 9), torch.randn(2, 6, 8, 8, requires_grad=True)
    yield MyRPN(5, 7, 2), torch.randn(3, 5, 4, 6, requires_grad=True)


# %% [markdown] tags=["hint"]
# The two 1×1 convolutions have `shapes` and `4 * shapes` output channels. There are
# rows × columns × `shapes` anchors, and `reshape` works that number out if you pass -1.

# %% [markdown] tags=["hint"]
# A convolution returns (N, channels, rows, columns), but the anchors are ordered by row first. Move
# the channels to the end with `permute` before you reshape.

# %% [markdown] tags=["solution"]
# ```python
# class MyRPN(nn.Module):
#     def __init__(self, width=32, hidden=128, shapes=9):
#         super().__init__()
#         self.conv = nn.Conv2d(width, hidden, 3, padding=1)
#         self.objectness = nn.Conv2d(hidden, shapes, 1)
#         self.offsets = nn.Conv2d(hidden, 4 * shapes, 1)
#
#     def forward(self, features):
#         hidden = F.relu(self.conv(features))
#         logits = self.objectness(hidden).permute(0, 2, 3, 1)
#         offsets = self.offsets(hidden).permute(0, 2, 3, 1)
#         return logits.flatten(1), offsets.reshape(len(features), -1, 4)
# ```
# Both outputs come from `hidden`, so the first convolution gets the sum of their gradients.

# %% [markdown] tags=["also-right"]
# ```diff
# -        logits = self.objectness(hidden).permute(0, 2, 3, 1)
# -        offsets = self.offsets(hidden).permute(0, 2, 3, 1)
# -        return logits.flatten(1), offsets.reshape(len(features), -1, 4)
# +        offsets = self.offsets(hidden).movedim(1, -1).flatten(1).unflatten(1, (-1, 4))
# +        return [self.objectness(hidden).movedim(1, -1).flatten(1), offsets]
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        logits = self.objectness(hidden).permute(0, 2, 3, 1)
# -        offsets = self.offsets(hidden).permute(0, 2, 3, 1)
# +        logits = self.objectness(hidden)
# +        offsets = self.offsets(hidden)
# ```
# Flattening never reorders. Move the channels to the end first.

# %% [markdown] tags=["tempting"]
# ```diff
# -        hidden = F.relu(self.conv(features))
# +        hidden = self.conv(features)
# ```
# The ReLU after the first convolution is missing.

# %% [markdown] tags=["tempting"]
# ```diff
# -        return logits.flatten(1), offsets.reshape(len(features), -1, 4)
# +        return logits.flatten(1).sigmoid(), offsets.reshape(len(features), -1, 4)
# ```
# Return logits, not probabilities. The loss applies the sigmoid itself.

# %% [markdown]
# Whether or not you wrote yours, run the collapsed cell. It defines the lesson's own `RPN`.


# %% tags=["folded"]
class RPN(nn.Module):
    def __init__(self, width=32, hidden=128, shapes=9):
        super().__init__()
        self.conv = nn.Conv2d(width, hidden, 3, padding=1)
        self.objectness = nn.Conv2d(hidden, shapes, 1)
        self.offsets = nn.Conv2d(hidden, 4 * shapes, 1)

    def forward(self, features):
        hidden = F.relu(self.conv(features))
        logits = self.objectness(hidden).permute(0, 2, 3, 1)
        offsets = self.offsets(hidden).permute(0, 2, 3, 1)
        return logits.flatten(1), offsets.reshape(len(features), -1, 4)


[output.shape for output in RPN()(torch.zeros(16, 32, 8, 8))]

# %% [markdown]
# ### The labels
#
# The course's `assign_targets` labels each anchor by its overlap with the true boxes, measured by
# [IoU](appendix_boxes_and_anchors.ipynb#IoU), and finds its true offsets.
#
# - **Positive** (1): an IoU of 0.7 or more, or the best anchor for a true box.
# - **Negative** (0): an IoU under 0.3 with every true box.
# - **Ignored** (-1): anything in between.

# %%
LABELS, TRUE_OFFSETS = package.assign_targets(OBJECTS, ANCHORS)
show(
    plots.plot_positives(IMAGES[2], OBJECTS[2][0], ANCHORS[LABELS[2] == POSITIVE]),
    alt="Three digits with their boxes, and one positive anchor on each.",
)

# %% [markdown]
# ### The loss
#
# Very few anchors are positive. To give them more weight, `sample_anchors` keeps them, adds random
# negative ones until there are 256, and marks the rest as ignored.
#
# For every sampled anchor, we take the binary cross-entropy of its objectness. For a positive
# anchor, we add three times the **smooth L1** loss of its offsets: the absolute error, but squared
# near 0.


# %%
def proposal_loss(logits, offsets, labels, true_offsets):
    sampled, positive = labels != IGNORED, labels == POSITIVE
    objectness = F.binary_cross_entropy_with_logits(
        logits[sampled], labels[sampled], reduction="sum"
    )
    box = F.smooth_l1_loss(
        offsets[positive], true_offsets[positive], beta=1 / 9, reduction="sum"
    )
    return (objectness + 3 * box) / sampled.sum()


# %% [markdown]
# For now, four batches of 16 scenes are enough. `rows` holds the indices of one batch's scenes.

# %%
FEW_IMAGES = IMAGES[:64]
BATCHES = torch.arange(64).split(16)


def loss_on(rpn, features, rows, labels=LABELS):
    logits, offsets = rpn(features)
    sample = sample_anchors(labels[rows])
    return proposal_loss(logits, offsets, sample, TRUE_OFFSETS[rows])


torch.manual_seed(0)
print(loss_on(RPN(), Backbone()(IMAGES[BATCHES[0]]), BATCHES[0]))

# %% [markdown]
# ## Break
#
# This training loop is meant to fail.

# %% tags=["raises-exception"]
torch.manual_seed(0)
backbone, rpn = Backbone(), RPN()
features = backbone(FEW_IMAGES)
optimizer = torch.optim.SGD(rpn.parameters(), lr=0.1)

for step, rows in enumerate(BATCHES, start=1):
    logits, offsets = rpn(features[rows])
    sample = sample_anchors(LABELS[rows])
    loss = proposal_loss(logits, offsets, sample, TRUE_OFFSETS[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} done")

# %% [markdown]
# ### Exercise 1: diagnose (10 minutes)
#
# Find the holder with [lesson 2's method](02_hourglass.ipynb#The-method), and without `diagnose()`.
# The failed cell's variables still exist, so work in a new cell.
#
# 1. Keep the last loss, as `first = loss`. Then run the first three lines of the loop's body again.
# 2. `shared_nodes(first, loss)` returns the nodes that are in both graphs.
# 3. Look for a tensor whose `grad_fn` is among them. `vars(rpn)` gives a module's attributes by
#    name, and `globals().copy()` gives the notebook's variables.
#
# Then repair this copy of the loop, so that the RPN trains. The answer is below.


# %% tags=["exercise"]
def train_rpn():
    backbone, rpn = Backbone(), RPN()
    features = backbone(FEW_IMAGES)
    optimizer = torch.optim.SGD(rpn.parameters(), lr=0.1)
    for rows in BATCHES:
        logits, offsets = rpn(features[rows])
        sample = sample_anchors(LABELS[rows])
        loss = proposal_loss(logits, offsets, sample, TRUE_OFFSETS[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %%
check("06.1")

# %% [markdown] tags=["hint"]
# Neither network keeps a tensor on `self`. Which tensors are computed before the loop, and read
# inside it? Only one with a `grad_fn` can keep a graph alive.

# %% [markdown] tags=["hint"]
# Here is the whole search. Run it straight after the failed cell.
#
# ```python
# first = loss
# logits, offsets = rpn(features[rows])
# sample = sample_anchors(LABELS[rows])
# loss = proposal_loss(logits, offsets, sample, TRUE_OFFSETS[rows])
#
# shared = shared_nodes(first, loss)
# for name, value in globals().copy().items():
#     if torch.is_tensor(value) and value.grad_fn in shared:
#         print(name)
# ```

# %% [markdown] tags=["hint"]
# Does any weight in the optimizer need a gradient from the holder's graph? If not, don't record it.

# %% [markdown] tags=["solution"]
# ```diff
# -    features = backbone(FEW_IMAGES)
# +    with torch.no_grad():
# +        features = backbone(FEW_IMAGES)
# ```
# The holder is `features`. Its `grad_fn` leads into the backbone's graph, which step 1 frees. The
# optimizer trains only the RPN, so the graph is not needed.

# %% [markdown] tags=["solution"]
# ```diff
# -    features = backbone(FEW_IMAGES)
# -    optimizer = torch.optim.SGD(rpn.parameters(), lr=0.1)
# +    optimizer = torch.optim.SGD([*backbone.parameters(), *rpn.parameters()], lr=0.1)
# @@
# -        logits, offsets = rpn(features[rows])
# +        logits, offsets = rpn(backbone(IMAGES[rows]))
# ```
# This is right too, if you want the backbone to learn. Then each step must run the backbone again.

# %% [markdown] tags=["also-right"]
# ```diff
# -        logits, offsets = rpn(features[rows])
# +        logits, offsets = rpn(features[rows].detach())
# ```

# %% [markdown] tags=["also-right"]
# ```diff
# -    features = backbone(FEW_IMAGES)
# +    features = backbone.requires_grad_(False)(FEW_IMAGES)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        loss.backward()
# +        loss.backward(retain_graph=True)
# ```
# The holder is still there, and so is its graph. Does the RPN need that graph?

# %% [markdown] tags=["tempting"]
# ```diff
# -        sample = sample_anchors(LABELS[rows])
# +        sample = sample_anchors(LABELS[rows]).detach()
# ```
# The holder is still there. Which tensor from before the loop has a `grad_fn`?

# %% [markdown] tags=["tempting"]
# ```diff
# -    features = backbone(FEW_IMAGES)
# @@
# -        logits, offsets = rpn(features[rows])
# +        logits, offsets = rpn(backbone(IMAGES[rows]))
# ```
# You found the holder. Now decide whether the backbone should learn. If so, give it to the
# optimizer. If not, keep it out of the graph.

# %% [markdown]
# ## Look
#
# ### What do two steps share?
#
# We run two forward passes as the loop does, and torchviz draws them with the shared nodes
# coloured. Whose weights do they read?

# %%
backbone, rpn = Backbone(), RPN()
features = backbone(FEW_IMAGES)
first, second = (loss_on(rpn, features[rows], rows) for rows in BATCHES[:2])
shared = shared_nodes(first, second)

model = nn.ModuleDict({"backbone": backbone, "rpn": rpn})
dot = make_marked_dot(first, second, dict(model.named_parameters()))
show(crop(dot, near=shared), alt="Both losses lead to shared nodes in the backbone.")

# %% [markdown]
# The shared nodes are the backbone's. Each step's own nodes begin below them, at `IndexBackward0`,
# which picks a batch's rows. Now we search the notebook's variables for the holder.

# %%
variables = globals().items()
tensors = {name: value for name, value in variables if torch.is_tensor(value)}
[name for name, tensor in tensors.items() if tensor.grad_fn in shared]

# %% [markdown]
# **The holder is `features`**, a plain variable. `LABELS` is computed before the loop too, but from
# data alone, so it has no graph. The features are computed from weights.
#
# ### Through two steps

# %% [markdown] tags=["predict"]
# **Predict.** The optimizer has only the RPN's weights. Does step 1's `backward()` stop at
# `features`?
#
# - [ ] Yes, since no weight before `features` is trained. :: Autograd knows nothing about the
#   optimizer. It looks only at `requires_grad`.
# - [x] No, it goes on through the backbone. :: The backbone's weights require grad, so `backward()`
#   computes their gradients too, and frees the backbone's nodes on the way.

# %%
features, moments = backbone(FEW_IMAGES), {}
roots = {"loss 1": loss_on(rpn, features[:16], BATCHES[0]), "features": features}
moments["Forward 1: every layer saves tensors."] = draw(roots, params=model)
roots["loss 1"].backward()
moments["Backward 1: every node that it visits is freed."] = draw(roots, params=model)
roots = {"loss 2": loss_on(rpn, features[16:32], BATCHES[1]), "features": features}
moments["Forward 2: loss 2 is built on `features`."] = draw(roots, params=model)
flip_through(moments)

# %% [markdown]
# Move the slider. The numbers in `features` never change, just as the asker said. What changes is
# the graph behind them. `diagnose()` confirms it.

# %%
with suppress(RuntimeError), diagnose() as run:
    features = backbone(FEW_IMAGES)
    optimizer = torch.optim.SGD(rpn.parameters(), lr=0.1)
    for rows in BATCHES:
        optimizer.zero_grad()
        loss_on(rpn, features[rows], rows).backward()
        optimizer.step()

run.findings[0]

# %% [markdown]
# ## Tempting fixes
#
# We split the failing cell into two functions: what comes before the loop, and the loop.


# %%
def before_the_loop():
    torch.manual_seed(0)
    backbone, rpn = Backbone(), RPN()
    return backbone, rpn, backbone(FEW_IMAGES)


def four_steps(backbone, rpn, features, retain=False, both=False, labels=LABELS):
    trained = nn.ModuleList([backbone, rpn]) if both else rpn
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.1)
    for step, rows in enumerate(BATCHES, start=1):
        loss = loss_on(rpn, features[rows], rows, labels)
        optimizer.zero_grad()
        loss.backward(retain_graph=retain)
        optimizer.step()
        print(f"step {step} done")


# %% [markdown] tags=["predict"]
# **Predict.** In lesson 2, `retain_graph=True` led to the in-place error, because the update
# overwrote weights that the old graph had saved. What happens here, where we train only the RPN?
#
# - [x] The loop runs. :: The only weights in the old graph are the backbone's, and nothing updates
#   them. But every `backward()` now runs through the whole backbone, for gradients that nobody
#   uses.
# - [ ] The in-place error again. :: The only weights in the old graph are the backbone's, and the
#   optimizer doesn't update those.
# - [ ] Still the second-backward error. :: That error needs a freed node, and now nothing is freed.

# %% [markdown]
# We also try it with both networks training. And in case the reused labels are to blame, we detach
# them.


# %%
def rpn_alone():
    backbone, rpn, features = before_the_loop()
    four_steps(backbone, rpn, features.detach())


def attempt(**changes):
    return lambda: four_steps(*before_the_loop(), **changes)


compare(
    {
        "`retain_graph=True`": attempt(retain=True),
        "the same, training both": attempt(retain=True, both=True),
        "detach the labels": attempt(labels=LABELS.detach()),
    },
    reference=rpn_alone,
)

# %% [markdown]
# The labels had no graph, so detaching them changes nothing. `retain_graph=True` gives the right
# gradients, but wastes a backward pass through the backbone at every step. And once the backbone
# trains, its update overwrites weights that the old graph saved.
#
# But the first attempt did run. Why not for the asker?
#
# ### `retain_graph=True`, after a failed run
#
# In a notebook, the features often come from a cell further up. The
# loop's cell fails, so you add `retain_graph=True` and run that cell again. The next cell acts out
# both runs, and trains only the RPN.

# %% [markdown] tags=["predict"]
# **Predict.** How many of its four steps does the second run complete?
#
# - [ ] All four. :: It would from a fresh start. But `features` is left over from the first run.
# - [ ] One, like the first run. :: The first run began with an intact graph. The second doesn't.
# - [x] None. :: The first run freed the backbone's graph, and `features` still points to it.
#   `retain_graph=True` can't bring freed tensors back, which would explain why it didn't help on
#   the forum. If a loop's **very first** `backward()` raises this error, the graph was freed before
#   the loop.

# %% tags=["raises-exception"]
from_further_up = before_the_loop()

print("First run:")
with suppress(RuntimeError):
    four_steps(*from_further_up)

print("Second run, with retain_graph=True:")
four_steps(*from_further_up, retain=True)

# %% [markdown]
# What is freed stays freed. In a notebook, restart the kernel before you judge a fix.
#
# ## Fix
#
# There are two fixes, and the right one depends on what you want. **Should the backbone learn?**
#
# ### No: freeze it
#
# A **frozen** backbone is one whose weights are not trained. Its features are then plain data, like
# the labels, and we may compute them once. Under `torch.no_grad()`, autograd records no graph.
#
# ```diff
# -features = backbone(FEW_IMAGES)
# +with torch.no_grad():
# +    features = backbone(FEW_IMAGES)
# ```


# %%
def frozen_steps(backbone, rpn):
    with torch.no_grad():
        features = backbone(FEW_IMAGES)
    four_steps(backbone, rpn, features)


frozen_steps(Backbone(), RPN())

# %% [markdown]
# ### Yes: fine-tune it
#
# To **fine-tune** the backbone is to train it along with the RPN. Then its features change with
# every update, so every step must compute its own.
#
# ```diff
# -features = backbone(FEW_IMAGES)
# -optimizer = torch.optim.SGD(rpn.parameters(), lr=0.1)
# +optimizer = torch.optim.SGD([*backbone.parameters(), *rpn.parameters()], lr=0.1)
#  for step, rows in enumerate(BATCHES, start=1):
# -    logits, offsets = rpn(features[rows])
# +    logits, offsets = rpn(backbone(IMAGES[rows]))
# ```

# %%
torch.manual_seed(0)
backbone, rpn = Backbone(), RPN()
first, second = (loss_on(rpn, backbone(IMAGES[rows]), rows) for rows in BATCHES[:2])

model = nn.ModuleDict({"backbone": backbone, "rpn": rpn})
dot = make_marked_dot(first, second, dict(model.named_parameters()))
show(
    crop(dot, near=[backbone.layers[6][0].weight], rows=6),
    alt="Each loss has backbone nodes of its own, and none is shared.",
)

# %% [markdown]
# The two graphs now meet only at the weights. We check their gradients on one scene.

# %%
image, targets = IMAGES[2:3], (LABELS[2:3], TRUE_OFFSETS[2:3])
result = check_gradients(lambda: proposal_loss(*rpn(backbone(image)), *targets), model)
assert result, "With the backbone inside the step, no gradient should be wrong."
result

# %% [markdown]
# **So why didn't `retain_graph=True` help?** The feature map never changed, but it held the
# backbone's graph, and most likely an earlier run had already freed that graph for good. A feature
# map that is meant to stay the same needs no graph at all, so compute it under `no_grad`.

# %% tags=["test"]
from autograd_clinic.teaching import assert_same


def one_pass(model, loss_function):
    outputs, sample = model(IMAGES[:16]), sample_anchors(LABELS[:16])
    return outputs, loss_function(*outputs, sample, TRUE_OFFSETS[:16])


assert_same(
    nn.Sequential(Backbone(), RPN()),
    nn.Sequential(package.Backbone(), package.RegionProposalNetwork()),
    lambda mine: one_pass(mine, proposal_loss),
    lambda theirs: one_pass(theirs, package.proposal_loss),
)

# %% [markdown]
# ## Train
#
# We train both ways, from the same starting weights, on all 2,000 scenes.


# %%
def new_model():
    torch.manual_seed(0)
    return nn.Sequential(Backbone(), RPN()).to(memory_format=torch.channels_last)


def train(rpn, features_of, parameters, rate, size, steps=700):
    optimizer = torch.optim.AdamW(parameters, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    progress = Progress(steps)
    for _ in progress:
        rows = torch.randint(len(IMAGES), (size,))
        loss = loss_on(rpn, features_of(rows), rows)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.plot(loss=loss.item())


# %% [markdown]
# First with a frozen backbone. In practice it would be pretrained on another task, but ours keeps its
# random weights.

# %%
frozen = new_model()
backbone, rpn = frozen
cached = torch.empty(len(IMAGES), 32, 8, 8, memory_format=torch.channels_last)
with torch.no_grad():
    for part in torch.arange(len(IMAGES)).split(16):
        cached[part] = backbone(IMAGES[part])

train(rpn, lambda rows: cached[rows], rpn.parameters(), rate=0.02, size=16)

# %% [markdown]
# Fine-tuning also runs the backbone, so each scene costs two or three times as much. We halve the
# batch.

# %%
tuned = new_model()
backbone, rpn = tuned
train(rpn, lambda rows: backbone(IMAGES[rows]), tuned.parameters(), rate=0.01, size=8)

# %% [markdown]
# We test on digits that neither has seen. `propose` moves each anchor by its offsets,
# [drops duplicates](appendix_boxes_and_anchors.ipynb#NMS), and keeps the ten boxes with the highest
# objectness. The score is **recall**: the share of digits that some proposal covers with an IoU of
# 0.7 or more.

# %%
test = held_out_scenes()
networks = {"untrained": new_model(), "frozen": frozen, "fine-tuned": tuned}
found = {name: [] for name in networks}
for name, network in networks.items():
    with torch.no_grad():
        for images in test.images.split(16):
            found[name] += package.propose(*network(images), ANCHORS)

recall = {name: proposal_recall(found[name], test.objects) for name in found}
table(["", "recall at IoU 0.7"], list(recall.items()))
worst = min(recall["frozen"], recall["fine-tuned"])
assert worst >= 0.8, "The target is 0.80. Did the training run to its end?"
assert recall["frozen"] < recall["fine-tuned"], "Did fine-tuning run to its end?"

# %% [markdown]
# Even random features are enough to find ink on a quiet background, but fine-tuning is ahead.
# Below, the ten proposals are grey, and the best for each digit is orange.


# %%
def plot_scene(i):
    proposals = {name: found[name][i] for name in ("frozen", "fine-tuned")}
    return plots.plot_proposals(test.images[i], test.objects[i][0], proposals)


browse(32, plot_scene, alt="A held-out scene, and the proposals of both networks.")

# %% [markdown]
# ## Practice
#
# ### Exercise 2: predict (3 minutes)
#
# The author of this code wants a frozen backbone, and tries to make sure of it in two ways. What
# happens? Replace `...` with `"runs"`, with `"freed"` for the second-backward error, or with
# `"overwritten"` for the in-place error.


# %% tags=["exercise"]
def freeze_and_train():
    backbone, rpn = Backbone(), RPN()
    backbone.eval()
    features = backbone(FEW_IMAGES)
    backbone.requires_grad_(False)
    four_steps(backbone, rpn, features)


after_freezing = ...

# %%
check("06.2")

# %% [markdown] tags=["hint"]
# `eval()` switches layers such as dropout and BatchNorm to their test behaviour. Does it say
# anything about the graph?

# %% [markdown] tags=["hint"]
# On which line is the graph recorded? Do the weights require grad at that moment?

# %% [markdown] tags=["solution"]
# ```diff
# -after_freezing = ...
# +after_freezing = "freed"
# ```
# `eval()` doesn't stop autograd. `requires_grad_(False)` does, but only for later forward
# passes, and `features` already has its graph. Move that line up by one, and the function runs.

# %% [markdown] tags=["tempting"]
# ```diff
# -after_freezing = ...
# +after_freezing = "runs"
# ```
# Only one of the two lines stops autograd from recording a graph. Does it run before the forward
# pass?

# %% [markdown] tags=["tempting"]
# ```diff
# -after_freezing = ...
# +after_freezing = "overwritten"
# ```
# Neither line writes into a tensor, and the optimizer has only the RPN's weights.

# %% [markdown]
# ### What else was wrong
#
# The asker's RPN had no ReLU, and its batch size was fixed at 1. It also flattened its outputs with
# `view`, and no `permute`. The shapes come out right, so PyTorch doesn't mind. To see the harm, we
# fill an output with each cell's own number, and flatten it both ways.

# %%
cells = torch.arange(64).view(1, 1, 8, 8).repeat(1, 9, 1, 1)
misplaced = cells.view(-1) != cells.permute(0, 2, 3, 1).flatten()
print(f"{misplaced.sum()} of 576 anchors get their objectness from another cell.")

# %% [markdown]
# ### Remember
#
# - A tensor that is computed from trainable weights before the loop is a **holder** of its graph,
#   even if its numbers never change.
# - If those weights shouldn't learn, compute it under `no_grad`. If they should learn, compute it in
#   every step.
# - A freed graph stays freed when you run a cell again. Restart the kernel before you judge a fix.
#
# You have finished the six main lessons. Take the [exit test](exit_test.ipynb), or go on to
# [7. Two losses, one graph](07_two_losses.ipynb).
#
# ## More practice
#
# ### Exercise 3: choose and repair (8 minutes)
#
# Another model in use shares the early layers of this backbone, so they must not change. The
# backbone's last block should learn, along with the RPN. Choose the right fix for each part.


# %% tags=["exercise"]
def adapt_last_block():
    backbone, rpn = Backbone(), RPN()
    early, last = backbone.layers[:-1], backbone.layers[-1]
    features = last(early(FEW_IMAGES))
    optimizer = torch.optim.SGD([*last.parameters(), *rpn.parameters()], lr=0.1)
    for rows in BATCHES:
        loss = loss_on(rpn, features[rows], rows)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %%
check("06.3")

# %% [markdown] tags=["hint"]
# Follow the forward pass. Which is the last tensor that doesn't depend on any weight in the
# optimizer?

# %% [markdown] tags=["hint"]
# Compute that tensor once, with no graph. Compute everything after it in every step.

# %% [markdown] tags=["solution"]
# ```diff
# -    features = last(early(FEW_IMAGES))
# +    with torch.no_grad():
# +        maps = early(FEW_IMAGES)
# @@
# -        loss = loss_on(rpn, features[rows], rows)
# +        loss = loss_on(rpn, last(maps[rows]), rows)
# ```
# The early layers are frozen, so their output is plain data. The last block is fine-tuned, so it
# runs inside the loop. In general, everything from the first trained layer on must run in every
# step.

# %% [markdown] tags=["also-right"]
# ```diff
# -    features = last(early(FEW_IMAGES))
# +    early.requires_grad_(False)
# @@
# -        loss = loss_on(rpn, features[rows], rows)
# +        loss = loss_on(rpn, backbone(IMAGES[rows]), rows)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -    features = last(early(FEW_IMAGES))
# +    with torch.no_grad():
# +        features = last(early(FEW_IMAGES))
# ```
# That freezes the last block too. It can learn only if it is in each step's graph.

# %% [markdown] tags=["tempting"]
# ```diff
# -    features = last(early(FEW_IMAGES))
# @@
# -        loss = loss_on(rpn, features[rows], rows)
# +        loss = loss_on(rpn, last(early(IMAGES[rows])), rows)
# ```
# The last block learns now. But `backward()` also computes gradients for the early layers, which
# nothing uses.

# %% [markdown] tags=["tempting"]
# ```diff
# -        loss.backward()
# +        loss.backward(retain_graph=True)
# ```
# The old graph saved the last block's weight, and the optimizer updates that weight.

# %% [markdown]
# ### Exercise 4: find the faults (9 minutes)
#
# This RPN has one convolution for all five numbers, and the asker's three other faults. Only one of
# them raises an error. Mend all three in `forward`, for any number of scenes.


# %% tags=["exercise"]
class OneHeadRPN(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(32, 64, 3, padding=1)
        # Five channels for shape 0, five for shape 1, ...: a logit, then four offsets.
        self.head = nn.Conv2d(64, 9 * 5, 1)

    def forward(self, features):
        output = self.head(self.conv(features))
        output = output.view(1, 576, 5)
        return output[..., 0], output[..., 1:]


def train_one_head():
    frozen_steps(Backbone(), OneHeadRPN())


# %%
check("06.4")


# %% tags=["conditions"]
def comparisons():
    for scenes in (1, 3):
        try:
            shape = OneHeadRPN()(torch.zeros(scenes, 32, 8, 8))[0].shape
        except RuntimeError:
            shape = None
        assert shape == (scenes, 576), (
            f"It trains, but not on a batch of {scenes}. Take the size from `features`."
        )


# %% [markdown] tags=["hint"]
# Call `train_one_head()` in a new cell. The error is about the batch size.

# %% [markdown] tags=["hint"]
# `view` never reorders numbers. The head's output is shaped (scenes, channels, rows, columns). Do
# its first five numbers belong to one anchor?

# %% [markdown] tags=["hint"]
# Two linear layers in a row are still one linear function. What does our `RPN` have between them?

# %% [markdown] tags=["solution"]
# ```diff
# -        output = self.head(self.conv(features))
# -        output = output.view(1, 576, 5)
# +        output = self.head(F.relu(self.conv(features)))
# +        output = output.permute(0, 2, 3, 1).reshape(len(features), 576, 5)
# ```
# The batch size was fixed at 1. The ReLU was missing, so the RPN was linear. And without the
# `permute`, anchor 0 got its five numbers from five different cells. The shapes were right, so
# PyTorch raised no error.

# %% [markdown] tags=["also-right"]
# ```diff
# -        output = self.head(self.conv(features))
# -        output = output.view(1, 576, 5)
# +        output = self.head(self.conv(features).relu())
# +        output = output.flatten(2).mT.contiguous().view(-1, 576, 5)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        output = output.view(1, 576, 5)
# +        output = output.view(-1, 576, 5)
# ```
# The batch size is mended. The two faults that raise no error are left.

# %% [markdown] tags=["tempting"]
# ```diff
# -        output = self.head(self.conv(features))
# -        output = output.view(1, 576, 5)
# +        output = self.head(F.relu(self.conv(features)))
# +        output = output.view(-1, 576, 5)
# ```
# One fault is left: the outputs are not in the order of the anchors.

# %% [markdown] tags=["tempting"]
# ```diff
# -        output = output.view(1, 576, 5)
# +        output = output.permute(0, 2, 3, 1).reshape(-1, 576, 5)
# ```
# The outputs now match the anchors. One fault is left: this RPN has no activation function.

# %% [markdown]
# ### Quiz

# %% [markdown] tags=["quiz"]
# **1. Which of these is safe to compute once, before the loop?**
#
# - [ ] Any tensor whose numbers never change. :: A tensor can have a graph too. The numbers in
#   `features` never changed, and its graph was freed all the same.
# - [ ] The output of any network that is not in the optimizer. :: Autograd doesn't know the
#   optimizer. It records the graph if the weights require grad.
# - [x] A tensor with no `grad_fn`, computed from data and frozen weights. :: It holds no graph, and
#   no update can make it stale.

# %% [markdown] tags=["quiz"]
# **2. In a notebook, your loop failed at step 2. You add `retain_graph=True` and run its cell
# again. Now it fails at step 1. Why?**
#
# - [x] The first run freed a graph that a variable still holds. :: The kernel keeps variables from
#   run to run. Compute the tensor again, or restart.
# - [ ] `retain_graph=True` belongs on the last backward, not the first. :: It is the other way
#   round: of several backward calls through one graph, all but the last need it.
# - [ ] The cell should have started with `zero_grad()`. :: That clears each `.grad`. It can't bring
#   back a freed tensor.

# %% [markdown] tags=["quiz"]
# **3. You compute `features` under `no_grad`, and give the backbone's weights to the optimizer.
# What happens to them?**
#
# - [ ] They learn, a little late. :: No gradient path leads to them, so they never get a gradient.
# - [x] They never change, and there is no error. :: Their `.grad` stays `None`, and the optimizer
#   skips them. To fine-tune, compute the features in the loop.
# - [ ] The update overwrites them, and backward raises the in-place error. :: No node has saved
#   them. That error needs the old graph, as with `retain_graph=True`.

# %% [markdown]
# ## Going further
#
# ### At full size
#
# The asker's RPN reads a 28×28 feature map with 256 channels. We try that size on the `meta` device.

# %%
with torch.device("meta"):
    full_size = RPN(width=256, hidden=512)
    print([tuple(output.shape) for output in full_size(torch.zeros(1, 256, 28, 28))])
print(f"{sum(p.numel() for p in full_size.parameters()):,} parameters")

# %% [markdown]
# The question doesn't show its backbone, so ours is a stand-in. If yours has BatchNorm, freeze it with
# `eval()` as well: `no_grad` doesn't stop the running statistics from changing.
#
# To read on: Ren, He, Girshick and Sun,
# [Faster R-CNN: Towards Real-Time Object Detection with Region Proposal Networks](https://arxiv.org/abs/1506.01497) (2015).

# %% [markdown]
# # 6. Region proposals from stale features
#
# We build the first stage of the detector Faster R-CNN, which proposes boxes that may contain an
# object. Its second training step fails with **Trying to backward through the graph a second
# time**. In this lesson, you find the cause yourself.
#
# Afterwards you can choose between two fixes for this error, by what you want to train. You need
# lessons [1](01_what_backward_needs.ipynb) and [2](02_hourglass.ipynb). Allow 45 minutes, and 20
# more for the practice. In a hurry? Choose *Run > Run All Cells* and skip to [Break](#Break).

# %%
from contextlib import redirect_stdout, suppress

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchviz import make_dot

# %%
from autograd_clinic import diagnose, draw
from autograd_clinic.datasets.scenes import held_out_scenes, make_scenes
from autograd_clinic.detection.anchors import anchor_grid, anchor_shapes
from autograd_clinic.detection.boxes import pairwise_iou, to_centres
from autograd_clinic.detection.metrics import proposal_recall
from autograd_clinic.models import region_proposals as package
from autograd_clinic.teaching import Progress, assert_same, browse, check, compare
from autograd_clinic.teaching import flip_through, set_up, show, side_by_side, table
from autograd_clinic.teaching.plots import proposals as plots

set_up()

# %% [markdown]
# ## The case
#
# Each scene has up to three digits, and their true boxes are our **ground truth**. For each scene
# we want ten **proposals**: boxes with no class, such that every digit fits well in at least one. A
# second stage would then classify what is in each proposal.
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
# For each anchor, the network predicts five numbers. The **objectness** says whether a digit is
# there. It is a logit: a score that a sigmoid turns into a probability. Four **offsets** say how to
# shift and stretch the anchor so that it fits the digit.
#
# By hand: an anchor runs from x = 0 to 10, and the true box from 0 to 20. The centre must move by 5
# pixels, so the shift is 0.5 anchor widths. The width must double, so the stretch is log 2 = 0.69.


# %%
def to_offsets(boxes, anchors):
    """(..., 4) and (..., 4) -> (..., 4): shift x, shift y, stretch x, stretch y"""
    boxes, anchors = to_centres(boxes), to_centres(anchors)
    shift = (boxes[..., :2] - anchors[..., :2]) / anchors[..., 2:]
    stretch = (boxes[..., 2:] / anchors[..., 2:]).log()
    return torch.cat([shift, stretch], dim=-1)


to_offsets(torch.tensor([0.0, 0, 20, 20]), anchors=torch.tensor([0.0, 0, 10, 20]))

# %% [markdown]
# ## Build
#
# There are two networks. The **backbone** turns an image into a **feature map**, with 32 numbers
# for each cell. We call it `features`. The **region proposal network**, or RPN, reads the features,
# and never sees the image.

# %%
show(
    plots.plot_rpn(package.Backbone(), package.RegionProposalNetwork()),
    alt="The backbone makes features. From them, the RPN makes objectness and offsets.",
)

# %% [markdown]
# ### The backbone
#
# Its block is a convolution and a ReLU. `kaiming_normal_` picks starting weights that keep the
# activations from shrinking at each layer.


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
# ### The RPN
#
# The RPN predicts the objectness and the offsets of each cell's nine anchors.
#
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
#
# The check compares shapes, values and gradients. You may skip this exercise.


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
# The lesson goes on with its own version, `RPN`. Run this collapsed cell.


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
# Each anchor gets a label from its overlap with the true boxes, measured by
# [IoU](appendix_boxes_and_anchors.ipynb#IoU).
#
# - **Positive**: an IoU of 0.7 or more. The best anchor for each true box is always positive.
# - **Negative**: an IoU under 0.3 with every true box.
# - **Ignored**: anything in between. The loss leaves these out.

# %%
POSITIVE, NEGATIVE, IGNORED = 1.0, 0.0, -1.0


def label_anchors(boxes):
    """One scene's boxes (M, 4) -> labels (576,) and true offsets (576, 4)"""
    if len(boxes) == 0:
        return torch.full([len(ANCHORS)], NEGATIVE), torch.zeros_like(ANCHORS)
    overlaps = pairwise_iou(ANCHORS, boxes)
    overlap, nearest = overlaps.max(dim=1)
    is_best = (overlaps == overlaps.amax(dim=0)).any(dim=1)
    labels = torch.where(overlap < 0.3, NEGATIVE, IGNORED)
    labels[(overlap >= 0.7) | is_best] = POSITIVE
    return labels, to_offsets(boxes[nearest], ANCHORS)


# %% [markdown]
# The scenes and the anchors never change, so we label them all now.

# %%
LABELS = torch.empty(len(IMAGES), 576)
TRUE_OFFSETS = torch.empty(len(IMAGES), 576, 4)
for scene, (boxes, _) in enumerate(OBJECTS):
    LABELS[scene], TRUE_OFFSETS[scene] = label_anchors(boxes)

positives = ANCHORS[LABELS[2] == POSITIVE]
show(
    plots.plot_positives(IMAGES[2], OBJECTS[2][0], positives),
    alt="Three digits with their boxes, and the positive anchors.",
)
assert len(positives) == 3, "This scene should have three positive anchors."

# %% [markdown]
# In this scene, only 3 of the 576 anchors are positive. To give them more weight, each step uses a
# random sample of 256 anchors per scene. We shuffle the anchors, keep up to 128 positive ones, and
# fill the sample with negative ones. The rest are ignored in that step.


# %%
def sample_anchors(labels, count=256):
    order = torch.randperm(labels.shape[1])
    shuffled = labels[:, order]
    positive, negative = shuffled == POSITIVE, shuffled == NEGATIVE
    positive &= positive.cumsum(dim=1) <= count // 2
    negative &= negative.cumsum(dim=1) <= count - positive.sum(dim=1, keepdim=True)
    return shuffled.where(positive | negative, IGNORED)[:, order.argsort()]


(sample_anchors(LABELS[:4]) != IGNORED).sum(dim=1)

# %% [markdown]
# ### The loss
#
# For every sampled anchor, we take the binary cross-entropy of its objectness. For a positive
# anchor, we add three times the **smooth L1** loss of its offsets: the absolute error, but squared
# near 0. Then we divide by the number of sampled anchors.
#
# By hand: a logit of 0 means a probability of 0.5, which costs log 2 = 0.69. Perfect offsets add
# nothing.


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


perfect = torch.ones(2, 4)
proposal_loss(torch.zeros(2), perfect, torch.tensor([POSITIVE, NEGATIVE]), perfect)

# %% [markdown]
# We also need batches. Until [Train](#Train), four batches of 16 scenes are enough. `rows` holds
# the indices of one batch's scenes, and `loss_on` computes the RPN's loss on that batch.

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
# Here is a training loop for the RPN. It is meant to fail.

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
# You know this message. Each phrase leaves you a question.
#
# | PyTorch says | Ask |
# |:--|:--|
# | "Trying to backward through the graph a second time" | Which nodes are in the computation graphs of both step 1 and step 2? |
# | "Saved intermediate values of the graph are freed when you call .backward()" | Step 1 freed their saved tensors. Which holder connects step 2 to those nodes? |
# | "Specify retain_graph=True if you need to backward through the graph a second time" | Does the backward pass need to visit those nodes twice? Does it need to visit them at all? |
#
# The person who asked about this on the PyTorch forum gave two more clues: the inputs never change,
# and `retain_graph=True` didn't help.
#
# ### Exercise 1: diagnose (8 minutes)
#
# First find the holder: the variable that keeps part of step 1's graph alive. The failed cell's
# variables still exist, so inspect them in a new cell. Use `grad_fn`, `make_dot` or `draw`, but not
# `diagnose()`.
#
# Then repair this copy of the loop, so that the RPN trains. The next section gives the answer.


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
# Neither network keeps a tensor on `self`. List the tensors that are computed before the loop, and
# read inside it.

# %% [markdown] tags=["hint"]
# Only a tensor with a `grad_fn` can keep a graph alive. Print it for each tensor on your list.

# %% [markdown] tags=["hint"]
# Does any weight in the optimizer need a gradient from that graph? If not, don't record it.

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
# ### With torchviz
#
# As in lesson 2, we make the graph small enough to read. Only two weights stay trainable: the
# backbone's last and the RPN's first. We draw the output of the RPN's first convolution for two
# batches. `features_from` is a function that returns their features.


# %%
def two_batches(features_from):
    backbone, rpn = Backbone().requires_grad_(False), RPN().requires_grad_(False)
    names = {"backbone": backbone.layers[-1][0].weight, "RPN": rpn.conv.weight}
    for weight in names.values():
        weight.requires_grad_()
    first, second = (rpn.conv(features) for features in features_from(backbone))
    names |= {"batch 1": first, "batch 2": second}
    return make_dot((first, second), params=names)


def as_in_break(backbone):
    features = backbone(FEW_IMAGES)
    return features[BATCHES[0]], features[BATCHES[1]]


# %% [markdown]
# The graphs of two batches should share only the weights. Look for what else these two share.

# %%
show(two_batches(as_in_break), alt="The graphs of batch 1 and batch 2.")

# %% [markdown]
# They share the backbone's convolution and ReLU, which are in the picture only once. Each batch's
# own nodes begin below them, at `IndexBackward0`, the node of `features[rows]`.
#
# ### Through two steps
#
# We start again with new networks, and draw the whole graph at four moments before the error.

# %% [markdown] tags=["predict"]
# **Predict.** The optimizer has only the RPN's weights. Does step 1's `backward()` stop at
# `features`?
#
# - [ ] Yes, since no weight before `features` is trained. :: Autograd knows nothing about the
#   optimizer. It looks only at `requires_grad`.
# - [x] No, it goes on through the backbone. :: The backbone's weights require grad, so `backward()`
#   computes their gradients too, and frees the backbone's nodes on the way.

# %%
torch.manual_seed(0)
backbone, rpn = Backbone(), RPN()
features = backbone(FEW_IMAGES)
optimizer = torch.optim.SGD(rpn.parameters(), lr=0.1)

moments, networks = {}, {"backbone": backbone, "rpn": rpn}


def snapshot(caption, losses):
    moments[caption] = draw({**losses, "features": features}, params=networks)


loss = loss_on(rpn, features[BATCHES[0]], BATCHES[0])
snapshot("Forward 1: the nodes save tensors.", {"loss 1": loss})
loss.backward()
snapshot("Backward 1: every node that it visits is freed.", {"loss 1": loss})
optimizer.step()
snapshot("Update: `features` still holds its graph.", {})
loss = loss_on(rpn, features[BATCHES[1]], BATCHES[1])
snapshot("Forward 2: loss 2 is built on that graph.", {"loss 2": loss})

# %% [markdown]
# Move the slider, and keep your eye on the boxes above `features`. They are the backbone's layers.

# %%
flip_through(moments)

# %% [markdown]
# The numbers in `features` never change, just as the forum question said. What changes is the graph
# behind them: step 1 frees it, and the gradient path of loss 2 leads straight into it.
#
# ### Find the holder
#
# Each loss uses three tensors that were computed before the loop. `grad_fn` shows which of them has
# a graph.

# %%
suspects = {"LABELS": LABELS, "TRUE_OFFSETS": TRUE_OFFSETS, "features": features}
for name, tensor in suspects.items():
    print(f"{name:12} has a graph: {tensor.grad_fn is not None}")

# %% [markdown]
# The labels and the offsets are computed from data alone, so it is safe to compute them once. The
# features are computed from weights. **The holder is `features`**, a plain variable. `diagnose()`
# confirms it.

# %%
with suppress(RuntimeError), diagnose() as run:
    backbone, rpn = Backbone(), RPN()
    features = backbone(FEW_IMAGES)
    optimizer = torch.optim.SGD(rpn.parameters(), lr=0.1)
    for rows in BATCHES:
        loss = loss_on(rpn, features[rows], rows)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

run.findings[0]

# %% [markdown]
# ## Tempting fixes
#
# To try fixes quickly, we split the failing cell into two functions: what comes before the loop,
# and the loop. With `both=True`, the optimizer gets the weights of both networks.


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


# %% [markdown]
# ### `retain_graph=True`, from a fresh start

# %% [markdown] tags=["predict"]
# **Predict.** In lesson 2, `retain_graph=True` led to the in-place error, because the update
# overwrote weights that the old graph had saved. What happens here, where we train only the RPN?
#
# - [x] The loop runs. :: The old graph has saved only the backbone's weights, and nothing updates
#   them. But every `backward()` now runs through the whole backbone, for gradients that nobody
#   uses.
# - [ ] The in-place error again. :: The old graph has saved only the backbone's weights, and the
#   optimizer doesn't update those.
# - [ ] Still the second-backward error. :: That error needs a freed node, and now nothing is freed.

# %%
four_steps(*before_the_loop(), retain=True)

# %% [markdown]
# ### `retain_graph=True`, with the backbone in the optimizer
#
# This time we train both networks. This cell is meant to fail.

# %% tags=["raises-exception"]
four_steps(*before_the_loop(), retain=True, both=True)

# %% [markdown]
# Now the update overwrites weights that the old graph saved. The shape in the message belongs to
# the backbone's last convolution. This error is useful, because `features` is **stale**: it was
# computed from the old weights, and no update would ever change it.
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
# In a notebook, restart the kernel before you judge a fix.
#
# ### Detach the labels
#
# People also blame the reused labels. They detach them, and switch on `requires_grad`. `compare`
# judges that beside the other attempts. The reference is the course's RPN, on a backbone that isn't
# trained.


# %%
def rpn_alone():
    backbone = package.Backbone().requires_grad_(False)
    four_steps(backbone, package.RegionProposalNetwork(), backbone(FEW_IMAGES))


def attempt(**changes):
    return lambda: four_steps(*before_the_loop(), **changes)


compare(
    {
        "as built": attempt(),
        "`retain_graph=True`": attempt(retain=True),
        "the same, training both": attempt(retain=True, both=True),
        "detach the labels": attempt(labels=LABELS.detach().requires_grad_()),
    },
    reference=rpn_alone,
)

# %% [markdown]
# The labels had no graph, so detaching them changes nothing. `retain_graph=True` gives the right
# gradients with flat memory, but every `backward()` visits the old graph again. That wastes time
# now, and it fails as soon as you train the backbone.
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
# Here is torchviz's picture again, before and after this fix.


# %%
def without_a_graph(backbone):
    with torch.no_grad():
        return as_in_break(backbone)


side_by_side(
    {"Broken": two_batches(as_in_break), "Frozen": two_batches(without_a_graph)}
)

# %% [markdown]
# The backbone's nodes are gone. The two batches share only the RPN's weight.
#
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
def fine_tuning_steps(backbone, rpn):
    optimizer = torch.optim.SGD([*backbone.parameters(), *rpn.parameters()], lr=0.1)
    for step, rows in enumerate(BATCHES, start=1):
        loss = loss_on(rpn, backbone(IMAGES[rows]), rows)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} done")


fine_tuning_steps(Backbone(), RPN())

# %% [markdown]
# And here is the picture for this fix.


# %%
def in_each_step(backbone):
    return backbone(IMAGES[BATCHES[0]]), backbone(IMAGES[BATCHES[1]])


show(two_batches(in_each_step), alt="Each batch has its own backbone nodes.")

# %% [markdown]
# Now each batch has its own backbone nodes, and again the two share only weights.
#
# ### Which gradients does each fix compute?
#
# We run each loop, and print the norm of the last gradient in two layers.

# %%
norms = []
for fix, steps in {"frozen": frozen_steps, "fine-tuned": fine_tuning_steps}.items():
    torch.manual_seed(0)
    backbone, rpn = Backbone(), RPN()
    with redirect_stdout(None):  # hides "step 1 done"
        steps(backbone, rpn)
    grads = backbone.layers[6][0].weight.grad, rpn.conv.weight.grad
    norms.append([fix, *(None if g is None else f"{g.norm():.4f}" for g in grads)])

table(["", "gradient of `backbone.layers.6`", "gradient of `rpn.conv`"], norms)

# %% [markdown]
# With the frozen fix, no gradient path leads to the backbone, so its `.grad` stays `None`. If you
# meant to train it, no error will tell you.
#
# ### What a step costs
#
# PyTorch's `FlopCounterMode` counts the arithmetic operations in the convolutions, forward and
# backward.

# %% [markdown] tags=["predict"]
# **Predict.** Which step needs more arithmetic: fine-tuning both networks, or training only the RPN
# with `retain_graph=True`?
#
# - [ ] Fine-tuning, because it also runs the backbone forward. :: It does run the backbone, but
#   only for the 16 scenes of one batch. How many scenes are in the retained graph?
# - [x] `retain_graph=True` :: The retained graph covers all 64 scenes in `features`, and every
#   `backward()` goes through all of it. So a step needs nearly six times the arithmetic of a frozen
#   one, against three times for fine-tuning. And its cost grows with the data set.


# %%
def cost(way):
    backbone, rpn, features = before_the_loop()
    rows = BATCHES[0]
    with FlopCounterMode(display=False) as counter:
        if way == "frozen":
            loss_on(rpn, features.detach()[rows], rows).backward()
        elif way == "fine-tuned":
            loss_on(rpn, backbone(IMAGES[rows]), rows).backward()
        else:
            loss_on(rpn, features[rows], rows).backward(retain_graph=True)
    return counter.get_total_flops() / 1e9


costs = {way: cost(way) for way in ("frozen", "fine-tuned", "`retain_graph=True`")}
table(["", "billions of operations in one step"], list(costs.items()))

# %% tags=["claim"]
assert [round(one / costs["frozen"]) for one in costs.values()] == [1, 3, 6], (
    "The three ways should cost about 1, 3 and 6 times the frozen one."
)

# %% [markdown]
# ### The same as the package
#
# The networks, the labels and the loss that you built are the ones in the course's package. Given
# the same weights, they compute the same output and gradients.


# %%
def my_pass(model):
    outputs, sample = model(IMAGES[:16]), sample_anchors(LABELS[:16])
    return outputs, proposal_loss(*outputs, sample, TRUE_OFFSETS[:16])


def their_pass(model):
    labels, true_offsets = package.assign_targets(OBJECTS.select(range(16)), ANCHORS)
    outputs, sample = model(IMAGES[:16]), package.sample_anchors(labels)
    return outputs, package.proposal_loss(*outputs, sample, true_offsets)


assert_same(
    nn.Sequential(Backbone(), RPN()),
    nn.Sequential(package.Backbone(), package.RegionProposalNetwork()),
    my_pass,
    their_pass,
)

# %% [markdown]
# ## Train
#
# We train both ways, from the same starting weights, on all 2,000 scenes. `features_of` is a
# function that returns a batch's features.


# %%
def new_model():
    torch.manual_seed(0)
    # This memory layout only makes the convolutions quicker.
    return nn.Sequential(Backbone(), RPN()).to(memory_format=torch.channels_last)


def train(rpn, features_of, parameters, rate, steps=800):
    optimizer = torch.optim.AdamW(parameters, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    progress = Progress(steps)
    for _ in progress:
        rows = torch.randint(len(IMAGES), (16,))
        loss = loss_on(rpn, features_of(rows), rows)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.plot(loss=loss.item())


# %% [markdown]
# First with a frozen backbone. We compute the features once, 16 scenes at a time to save memory. In
# practice, a frozen backbone is pretrained on another task. Ours keeps its random weights.

# %%
frozen = new_model()  # [0] is the backbone, and [1] is the RPN
all_features = torch.empty(len(IMAGES), 32, 8, 8, memory_format=torch.channels_last)
with torch.no_grad():
    for part in torch.arange(len(IMAGES)).split(16):
        all_features[part] = frozen[0](IMAGES[part])

train(frozen[1], lambda rows: all_features[rows], frozen[1].parameters(), rate=2e-2)
all_features = None  # releases 16 MB

# %% [markdown]
# Then with fine-tuning, for the same number of steps.

# %%
tuned = new_model()
train(tuned[1], lambda rows: tuned[0](IMAGES[rows]), tuned.parameters(), rate=1e-2)

# %% [markdown]
# We test on scenes with digits that neither model has seen. `propose` moves each anchor by its
# offsets, drops duplicates with [non-maximum suppression](appendix_boxes_and_anchors.ipynb#NMS),
# and keeps the ten boxes with the highest objectness.
#
# The metric is **recall**: the fraction of digits that some proposal covers with an IoU of 0.7 or
# more.

# %%
test = held_out_scenes()
models = {"untrained": new_model(), "frozen": frozen, "fine-tuned": tuned}
proposals = {name: [] for name in models}
parts = test.images.split(50)
for i in Progress(len(parts), "Proposing"):
    for name, model in models.items():
        with torch.no_grad():
            proposals[name] += package.propose(*model(parts[i]), ANCHORS)

recall = {name: proposal_recall(proposals[name], test.objects) for name in models}
table(["", "recall at IoU 0.7"], list(recall.items()))
worst = min(recall["frozen"], recall["fine-tuned"])
assert worst >= 0.8, "The target is 0.80. Did each training run to its end?"
assert recall["frozen"] < recall["fine-tuned"], "Did fine-tuning finish?"

# %% [markdown]
# Both meet our target of 0.80. Even random features are enough to find ink on a quiet background.
# But fine-tuning is ahead. Does it find more digits, or fit them better? To see, we vary the IoU
# that a proposal needs.

# %%
ious = torch.linspace(0.5, 0.95, 10).tolist()
curves = {
    name: [proposal_recall(found, test.objects, iou) for iou in ious]
    for name, found in proposals.items()
}
figure, axes = plt.subplots()
for (name, curve), colour in zip(curves.items(), ["grey", "C0", "C1"]):
    axes.plot(ious, curve, "o-", color=colour, label=name)
axes.set(xlabel="the IoU that a proposal needs", ylabel="recall", ylim=(0, 1.05))
figure.legend(loc="outside right upper", reverse=True)
show(figure, alt="Recall falls as the IoU rises, later for the fine-tuned backbone.")
assert curves["frozen"][0] > 0.95, "Did both trainings finish?"
assert curves["fine-tuned"][6] > curves["frozen"][6] + 0.1, "Did fine-tuning finish?"

# %% [markdown]
# At an IoU of 0.5, both find nearly every digit. At 0.8, fine-tuning is well ahead: its boxes fit
# better. Browse the scenes. The ten proposals are grey, and the best for each digit is orange.


# %%
def plot_scene(i):
    found = {name: proposals[name][i] for name in ("frozen", "fine-tuned")}
    return plots.plot_proposals(test.images[i], test.objects[i][0], found)


browse(32, plot_scene, alt="A held-out scene, and the proposals of both networks.")

# %% [markdown]
# ## Practice
#
# Each cell below only defines code, and its check runs it.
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
# This RPN has one convolution for all five numbers. It ran for its author, who fed it one scene at
# a time. It has three faults, and only one of them raises an error. Compare it with
# [our RPN](#The-RPN), and mend all three in `forward`, for any number of scenes.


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
#
# Click the answer that you think is right.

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
# ### Remember
#
# - A tensor that is computed from trainable weights before the loop is a **holder** of its graph,
#   even if its numbers never change.
# - If those weights are frozen, compute it under `no_grad`. If they should learn, compute it in
#   every step.
# - A freed graph stays freed when you run a cell again. Restart the kernel before you judge a fix.
#
# You have finished the six main lessons. Take the [exit test](exit_test.ipynb), or go on to
# [7. Two losses, one graph](07_two_losses.ipynb).
#
# ## Going further
#
# ### `no_grad` is not `eval`
#
# Many backbones contain BatchNorm, which keeps a running mean of its inputs. Does `no_grad` freeze
# that mean too?

# %%
for mode in ("train", "eval"):
    norm = nn.BatchNorm2d(1).train(mode == "train")
    with torch.no_grad():
        norm(FEW_IMAGES)
    print(f"in {mode} mode, the running mean moved: {norm.running_mean.item() != 0}")

# %% [markdown]
# It doesn't. `no_grad` stops autograd from recording a graph, and `eval()` stops the running
# statistics from changing. To freeze such a backbone, you need both. And with random data
# augmentation, even a frozen backbone's features change at every step. Then compute them inside the
# loop, still under `no_grad`.
#
# ### At full size
#
# The RPN in the forum question reads a 28×28 feature map with 256 channels, and has 512 hidden
# channels. On the `meta` device, tensors have shapes but no numbers, so we can try that size
# without using memory.

# %%
with torch.device("meta"):
    big_features = Backbone(width=256, channels=3)(torch.zeros(1, 3, 224, 224))
    big_rpn = RPN(width=256, hidden=512)
    big_logits, big_offsets = big_rpn(big_features)

print("features:", tuple(big_features.shape))
print("logits:  ", tuple(big_logits.shape))
print("offsets: ", tuple(big_offsets.shape))
print(f"{sum(p.numel() for p in big_rpn.parameters()):,} parameters in the RPN")

# %% [markdown]
# The question on the forum doesn't show its backbone, so ours is a stand-in. We can only guess why
# `retain_graph=True` didn't help there: an earlier run may have freed the graph.
#
# The paper starts from a large backbone, trained on ImageNet. In training it leaves out the anchors
# that cross the image's edge, and it weighs the two losses about equally. It uses both of our
# fixes: its first round of training fine-tunes the backbone, and its third trains the RPN on a
# frozen one.
#
# To read on: Ren, He, Girshick and Sun,
# [Faster R-CNN: Towards Real-Time Object Detection with Region Proposal Networks](https://arxiv.org/abs/1506.01497) (2015).

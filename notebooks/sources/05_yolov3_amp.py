# %% [markdown]
# # 5. YOLOv3 and the suspicious ReLU
#
# We build a detector that finds digits. Its very first training step fails with **modified by an
# inplace operation**, and this time you find the write.
#
# You need lessons [1](01_what_backward_needs.ipynb) and [2](02_hourglass.ipynb). Allow 60 minutes.
# In a hurry? Click [Break](#Break), and choose *Run > Run All Above Selected Cell*.

# %%
import math
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import nn
from torchviz import make_dot

# %%
from autograd_clinic import check_gradients, diagnose, draw
from autograd_clinic.datasets.scenes import held_out_scenes, make_scenes
from autograd_clinic.detection.anchors import kmeans_shapes
from autograd_clinic.detection.metrics import mean_average_precision
from autograd_clinic.devices import choose_device
from autograd_clinic.models import yolov3 as package
from autograd_clinic.teaching import Progress, browse, check, set_up, show
from autograd_clinic.teaching import side_by_side, table
from autograd_clinic.teaching.plots import yolov3 as plots
from autograd_clinic.teaching.plots.scenes import plot_detections
from autograd_clinic.teaching.search import crop_to

set_up()

# %% [markdown]
# ## The case
#
# Someone built YOLOv3, and ran it in mixed precision. The first backward pass failed with the
# in-place error. When they took out the ReLU at the end of the network, the error was gone. So they
# asked on the PyTorch forum: **why does the error go away without the ReLU?**
#
# Their task was **object detection**. Our scenes hold up to three digits, and we want each one's
# class and [bounding box](appendix_boxes_and_anchors.ipynb#Boxes). YOLOv3 lays three grids over the
# image. Each grid has three [**anchors**](appendix_boxes_and_anchors.ipynb#Anchors): typical box
# sizes, which the network corrects. On each grid that has an anchor of about a digit's size, the
# cell at the digit's centre should report it.

# %%
SCENES = make_scenes(4000, seed=1)
ANCHORS = kmeans_shapes(SCENES.objects.boxes, 9).round()


def batch(step, size=2):
    rows = (step * size + torch.arange(size)) % len(SCENES.images)
    targets = package.assign_targets(SCENES.objects.select(rows), ANCHORS)
    return SCENES.images[rows], targets


images, targets = batch(step=1)
show(
    plots.plot_targets(images[0], SCENES.objects[2], [grid[0] for grid in targets]),
    alt="A 5 and a 2 on three grids. The cells that hold their centres are marked.",
)

# %% [markdown]
# Those cells are orange. The targets hold six numbers for each anchor in each cell. The first is
# its **role**: 1 to report a digit, 0 to report nothing, and -1 to be ignored. Then come four
# numbers for the box, and the class.
#
# ## Build
#
# A **backbone** turns the image into smaller and smaller feature maps. Each of the last three goes
# through a **neck**, which mixes its channels, to a **head**, which predicts. Two **routes** pass
# what a coarse neck has found on to the next finer one.

# %%
show(
    plots.plot_yolov3(package.YoloV3()),
    alt="Three feature maps each feed a neck and a head. Two routes join the necks.",
)

# %% [markdown]
# ### Two blocks
#
# Nearly every layer is a convolution, a BatchNorm and a LeakyReLU. A residual block halves the
# number of channels, restores it, and adds its own input through a skip connection.


# %%
def conv_block(inputs, outputs, kernel, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.LeakyReLU(0.1),
    )


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.squeeze = conv_block(width, width // 2, 1)
        self.expand = conv_block(width // 2, width, 3)

    def forward(self, x):
        return x + self.expand(self.squeeze(x))


Residual(width=32)(torch.zeros(1, 32, 16, 16)).shape

# %% [markdown]
# ### The backbone
#
# YOLOv3's backbone is called Darknet, and is built from a list of stages. Each stage halves the
# feature map's size. `CONFIG` gives its channels and residual blocks.

# %%
CONFIG = [(16, 0), (32, 1), (64, 1), (64, 1)]


class Darknet(nn.Module):
    def __init__(self, config, channels):
        super().__init__()
        width = config[0][0] // 2
        self.stem = conv_block(channels, width, 3)
        self.stages = nn.ModuleList()
        for wider, repeats in config:
            halve = conv_block(width, wider, 3, stride=2)
            blocks = [Residual(wider) for _ in range(repeats)]
            self.stages.append(nn.Sequential(halve, *blocks))
            width = wider

    def forward(self, images):
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[-3:]


[x.shape for x in Darknet(CONFIG, channels=1)(SCENES.images[:2])]

# %% [markdown]
# ### Necks and routes
#
# A neck reduces its input to `width // 2` channels. (The full-size network adds `repeats` more
# pairs of layers.) A route halves the channels again, and doubles the size of the feature map.


# %%
def neck(inputs, width, repeats):
    layers = [conv_block(inputs, width // 2, 1)]
    for _ in range(repeats):
        layers += [conv_block(width // 2, width, 3), conv_block(width, width // 2, 1)]
    return nn.Sequential(*layers)


def route(width):
    return nn.Sequential(conv_block(width, width // 2, 1), nn.Upsample(scale_factor=2))


mixed = neck(64, width=64, repeats=0)(torch.zeros(1, 64, 4, 4))
mixed.shape, route(32)(mixed).shape

# %% [markdown]
# ### The head
#
# The head predicts 15 numbers for each of three anchors.
#
# | index | meaning |
# |:--|:--|
# | `0` | **objectness**: is there a digit? It is a *logit*, which a sigmoid turns into a probability. |
# | `1:3` | the box's centre, which a sigmoid turns into a position within the cell |
# | `3:5` | the box's width and height, as logarithms of their ratio to the anchor's |
# | `5:` | a logit for each of the ten classes |
#
# ### Exercise 0: build the head (7 minutes)
#
# The head receives `width // 2` channels from its neck. Write these steps:
#
# 1. A `conv_block` to `width` channels, with a kernel of 3.
# 2. A 1×1 convolution with no bias, to `3 * (5 + classes)` channels. Then a BatchNorm and a ReLU.
# 3. Rearrange the result to the shape (image, anchor, row, column, `5 + classes`), like the
#    targets. The first `5 + classes` channels belong to anchor 0, the next to anchor 1, and so on.


# %% tags=["exercise"]
class MyHead(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        ...

    def forward(self, x):
        """(N, width // 2, rows, columns) -> (N, 3, rows, columns, 5 + classes)"""
        ...


# %%
check("05.0")


# %% tags=["driver"]
def examples():
    yield MyHead(8, 10), torch.randn(2, 4, 5, 6, requires_grad=True)
    yield MyHead(12, 2), torch.randn(4, 6, 2, 5, requires_grad=True)


# %% [markdown] tags=["hint"]
# After step 2, the shape is (N, 3 × (5 + classes), rows, columns). Step 3 takes two calls: one
# splits the channels into two dimensions, and one moves a dimension to the end.

# %% [markdown] tags=["hint"]
# `reshape` can split a dimension, but never reorders the numbers. So reshape to
# (N, 3, 5 + classes, rows, columns) first, and then use `permute`.

# %% [markdown] tags=["solution"]
# ```python
# class MyHead(nn.Module):
#     def __init__(self, width, classes):
#         super().__init__()
#         self.hidden = conv_block(width // 2, width, 3)
#         self.predict = nn.Sequential(
#             nn.Conv2d(width, 3 * (5 + classes), 1, bias=False),
#             nn.BatchNorm2d(3 * (5 + classes)),
#             nn.ReLU(),
#         )
#
#     def forward(self, x):
#         x = self.predict(self.hidden(x))
#         count, _, rows, columns = x.shape
#         return x.reshape(count, 3, -1, rows, columns).permute(0, 1, 3, 4, 2)
# ```
# `reshape` splits the channels by anchor, and `permute` moves each anchor's numbers to the end.

# %% [markdown] tags=["also-right"]
# ```diff
# -        count, _, rows, columns = x.shape
# -        return x.reshape(count, 3, -1, rows, columns).permute(0, 1, 3, 4, 2)
# +        return torch.stack(x.chunk(3, dim=1), dim=1).movedim(2, -1)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        return x.reshape(count, 3, -1, rows, columns).permute(0, 1, 3, 4, 2)
# +        return x.reshape(count, 3, rows, columns, -1)
# ```
# `reshape` never reorders, so it can't move the channels to the end. That takes a `permute`.

# %% [markdown] tags=["tempting"]
# ```diff
# -        return x.reshape(count, 3, -1, rows, columns).permute(0, 1, 3, 4, 2)
# +        return x.reshape(count, -1, 3, rows, columns).permute(0, 2, 3, 4, 1)
# ```
# Each anchor's channels lie next to each other, so the 3 comes first when you split the channels.

# %% [markdown] tags=["tempting"]
# ```diff
# -        self.predict = nn.Sequential(
# -            nn.Conv2d(width, 3 * (5 + classes), 1, bias=False),
# -            nn.BatchNorm2d(3 * (5 + classes)),
# -            nn.ReLU(),
# -        )
# +        self.predict = conv_block(width, 3 * (5 + classes), 1)
# ```
# `conv_block` ends in a LeakyReLU, and step 2 asks for a plain ReLU.

# %% [markdown]
# Whether or not you wrote yours, run the collapsed cell. It defines the lesson's own `Head`.


# %% tags=["folded"]
class Head(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.hidden = conv_block(width // 2, width, 3)
        self.predict = nn.Sequential(
            nn.Conv2d(width, 3 * (5 + classes), 1, bias=False),
            nn.BatchNorm2d(3 * (5 + classes)),
            nn.ReLU(),
        )

    def forward(self, x):
        x = self.predict(self.hidden(x))
        count, _, rows, columns = x.shape
        return x.reshape(count, 3, -1, rows, columns).permute(0, 1, 3, 4, 2)


Head(width=64, classes=10)(mixed).shape

# %% [markdown]
# ### The whole network
#
# `forward` follows the diagram, and returns one output for each grid, the coarse one first.


# %%
class YoloV3(nn.Module):
    def __init__(self, head, config=CONFIG, repeats=0, classes=10, channels=1):
        super().__init__()
        fine, middle, coarse = [width for width, _ in config[-3:]]
        self.backbone = Darknet(config, channels)
        self.coarse_neck = neck(coarse, coarse, repeats)
        self.coarse_route = route(coarse // 2)
        self.middle_neck = neck(coarse // 4 + middle, middle, repeats)
        self.middle_route = route(middle // 2)
        self.fine_neck = neck(middle // 4 + fine, fine, repeats)
        self.heads = nn.ModuleList(head(w, classes) for w in (coarse, middle, fine))

    def forward(self, images):
        fine, middle, coarse = self.backbone(images)
        coarse = self.coarse_neck(coarse)
        middle = self.middle_neck(torch.cat([self.coarse_route(coarse), middle], dim=1))
        fine = self.fine_neck(torch.cat([self.middle_route(middle), fine], dim=1))
        return [head(x) for head, x in zip(self.heads, (coarse, middle, fine))]


[output.shape for output in YoloV3(Head)(SCENES.images[:2])]

# %% [markdown]
# ### The loss
#
# The loss adds up three terms for each head. Only anchors with a digit count for the box and the
# class.


# %%
def mean(costs):
    return costs.sum() / max(costs.numel(), 1)


def box_term(output, target):
    has_digit = target[..., 0] == 1
    output[..., 1:3] = output[..., 1:3].sigmoid()
    return 10 * mean((output[..., 1:5] - target[..., 1:5])[has_digit].square())


def objectness_term(output, target):
    role = target[..., 0]
    costs = F.binary_cross_entropy_with_logits(output[..., 0], role, reduction="none")
    costs[role == 0] *= 10
    return mean(costs[role == 1]) + mean(costs[role == 0])


def class_term(output, target):
    has_digit = target[..., 0] == 1
    logits, classes = output[has_digit][..., 5:], target[has_digit][..., 5].long()
    return mean(F.cross_entropy(logits, classes, reduction="none"))


# %%
def yolo_loss(outputs, targets, terms=(box_term, objectness_term, class_term)):
    total = 0
    for output, target in zip(outputs, targets):
        for term in terms:
            total += term(output, target)
    return total


# %% [markdown]
# ### Mixed precision
#
# A float16 number takes half the memory of a float32 one, and is faster on a GPU. With **automatic
# mixed precision** (AMP), PyTorch picks a type for each operation inside an `autocast` block. The
# weights stay float32. Convolutions get float16 copies, and cross-entropies run in float32.


# %%
def loss_at(model, step, loss_function=yolo_loss):
    images, targets = batch(step)
    with torch.autocast("cpu", dtype=torch.float16):
        return loss_function(model(images), targets)


torch.manual_seed(0)
loss_at(YoloV3(Head), step=1)

# %% [markdown]
# ## Break
#
# In float16, a very small gradient is rounded to 0. So a `GradScaler` multiplies the loss by a large
# **scale**, and divides the gradients by it before the update. This is the usual loop for AMP, and
# it is meant to fail.

# %% tags=["raises-exception"]
torch.manual_seed(0)
model = YoloV3(Head)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu")

for step in range(1, 5):
    loss = loss_at(model, step)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step} done")

# %% [markdown]
# This is step 1, so there is no old graph, and no holder to look for. The message describes the
# overwritten tensor: a ReLU's output, with 45 channels on a 16×16 grid. So it is in the fine head.
# Its version went from 0 to 1, so there was one write.
#
# ## Look
#
# ### Watch the version
#
# Anomaly mode would only lead us to the ReLU, which *saved* the tensor. To find the write, get hold
# of that tensor, and print its `_version` at points on the way to `backward()`. A **forward hook**
# hands us any layer's output.

# %%
model, saved = YoloV3(Head), []
relu = model.heads[2].predict[2]
relu.register_forward_hook(lambda layer, inputs, output: saved.append(output))

images, targets = batch(step=1)
outputs = model(images)
print("after the network: version", saved[0]._version)
yolo_loss(outputs, targets)
print("after the loss:    version", saved[0]._version)

# %% [markdown]
# The write is in the loss. Yet the loss never gets that tensor. It gets the head's output, which is
# a **view** of it: the two share their memory and their version counter.
#
# ### Exercise 2: find the write (5 minutes)
#
# Narrow the search, one term at a time. Reread [the loss](#The-loss), and look for every in-place
# write. Which term will this function name? Answer in quotes, as in `"class_term"`. Then find the
# line, before you scroll on.


# %% tags=["exercise"]
def search_the_terms():
    images, targets = batch(step=1)
    output = YoloV3(Head)(images)[2]
    for term in (objectness_term, class_term, box_term):
        before = output._version
        term(output, targets[2])
        if output._version > before:
            return term.__name__
    return "none of them"


guilty_term = ...

# %%
check("05.2")

# %% [markdown] tags=["hint"]
# Methods such as `add_` are not the only in-place writes. Look for `+=`, `*=`, and square brackets
# to the left of `=`.

# %% [markdown] tags=["hint"]
# For each write, ask where its tensor comes from. Did the function compute it, or was it passed in?

# %% [markdown] tags=["solution"]
# ```diff
# -guilty_term = ...
# +guilty_term = "box_term"
# ```
# The line is `output[..., 1:3] = output[..., 1:3].sigmoid()`. The writes to `costs` and `total` are
# harmless: those tensors have memory of their own, and no node saved them.

# %% [markdown] tags=["tempting"]
# ```diff
# -guilty_term = ...
# +guilty_term = "objectness_term"
# ```
# It does write, with `*=`. But `costs` is a new tensor, with a version counter of its own.

# %% [markdown] tags=["tempting"]
# ```diff
# -guilty_term = ...
# +guilty_term = "class_term"
# ```
# `class_term` only reads: all of its indexing is to the right of `=`.

# %% [markdown] tags=["tempting"]
# ```diff
# -guilty_term = ...
# +guilty_term = "none of them"
# ```
# The version was 0 at the ReLU and 1 at `backward()`. Only the loss ran in between.

# %% [markdown]
# ### With torchviz
#
# We draw the head's output after an innocent term and after the guilty one, cropped to the ReLU. A
# view's `_base` is the tensor whose memory it shares. `show_saved=True` adds saved tensors in orange.
# We can't use it after the write, where it raises our very error.


# %%
def picture(term, show_saved=False):
    model = YoloV3(Head)
    images, targets = batch(step=1)
    output = model(images)[2]
    relu = output._base.grad_fn
    term(output, targets[2])
    names = {"output": output, "base": output._base, **dict(model.named_parameters())}
    dot = make_dot(output, params=names, show_saved=show_saved)
    if output._base.grad_fn is not relu:
        dot.node(str(id(output._base.grad_fn)), fillcolor="plum", xlabel="the write")
    return crop_to(dot, relu)


innocent, guilty = picture(class_term, show_saved=True), picture(box_term)
side_by_side({"After `class_term`": innocent, "After `box_term`": guilty})

# %% [markdown]
# On the left, `result`, `base` and `output` are all the same memory. On the right, `base` has a new
# node. **`CopySlices` is the node of a write to part of a tensor**, here `output[..., 1:3] = ...`.
# The course's `draw` shows that it happens in all three heads.

# %%
model = YoloV3(Head)
draw({"loss": loss_at(model, step=1)}, params=model)

# %% [markdown]
# `diagnose()` watches the writes as they happen. It should name the line that you found.

# %%
with suppress(RuntimeError), diagnose() as run:
    loss_at(YoloV3(Head), step=1).backward()

run.findings[0]

# %% [markdown]
# ## Tempting fixes
#
# `HalfTensor` in the message means float16, so you might blame AMP, or try `retain_graph=True`.
# This function tries one step, and also counts the writes to the head's output.


# %%
def attempt(activation, amp=True, retain_graph=False):
    model = YoloV3(Head)
    for head in model.heads:
        head.predict[2] = activation
    images, targets = batch(step=1)
    with torch.autocast("cpu", dtype=torch.float16, enabled=amp):
        outputs = model(images)
        loss = yolo_loss(outputs, targets)
    try:
        loss.backward(retain_graph=retain_graph)
    except RuntimeError:
        return "no", outputs[2]._version
    return "yes", outputs[2]._version


# %% [markdown]
# ### Take out the ReLU
#
# We also do what the asker did, and we try two other activations. Like ReLU, `Tanh` saves its
# output. `LeakyReLU` saves its input.

# %% [markdown] tags=["predict"]
# **Predict.** With which attempts does `backward()` run?
#
# - [ ] With all but `retain_graph=True`. :: The ReLU saves its output in float32 too, and so does
#   `Tanh`.
# - [x] With no activation, and with `LeakyReLU`. :: In those two, no node saves the tensor that the
#   loss overwrites. `retain_graph=True` keeps saved tensors from being freed, not from being
#   overwritten.
# - [ ] With none, since the write is still there. :: A write raises an error only if some node has
#   saved the tensor that it changes.

# %%
rows = [
    ["float32", *attempt(nn.ReLU(), amp=False)],
    ["`retain_graph=True`", *attempt(nn.ReLU(), retain_graph=True)],
    ["no activation", *attempt(nn.Identity())],
    ["`Tanh`", *attempt(nn.Tanh())],
    ["`LeakyReLU`", *attempt(nn.LeakyReLU())],
]
table(["", "backward runs", "writes to the output"], rows)

# %% [markdown]
# The write is there in every row. Where the error is gone, the loss still changes the predictions,
# and code that decodes them afterwards takes the sigmoid of a sigmoid.
#
# ## Fix
#
# Leave `output` as it is, and build the box in a new tensor.
#
# ```diff
# -    output[..., 1:3] = output[..., 1:3].sigmoid()
# -    return 10 * mean((output[..., 1:5] - target[..., 1:5])[has_digit].square())
# +    box = torch.cat([output[..., 1:3].sigmoid(), output[..., 3:5]], dim=-1)
# +    return 10 * mean((box - target[..., 1:5])[has_digit].square())
# ```


# %%
def fixed_box_term(output, target):
    has_digit = target[..., 0] == 1
    box = torch.cat([output[..., 1:3].sigmoid(), output[..., 3:5]], dim=-1)
    return 10 * mean((box - target[..., 1:5])[has_digit].square())


def fixed_loss(outputs, targets):
    return yolo_loss(outputs, targets, (fixed_box_term, objectness_term, class_term))


show(picture(fixed_box_term, show_saved=True), alt="The same graph with no CopySlices.")

# %% [markdown]
# `CopySlices` is gone, and the saved `result` can be read again. So backward runs under AMP, with
# the ReLU still there. `check_gradients` tests the layers just before it.

# %%
torch.manual_seed(0)
model = YoloV3(Head)
loss_at(model, 1, fixed_loss).backward()
result = check_gradients(lambda: loss_at(model, 1, fixed_loss), model.heads[2].predict)
assert result, "Without the write, no gradient should be wrong."
result

# %% [markdown]
# **So why does the error go away without the ReLU?** A ReLU saves its output, and the loss
# overwrote that output through a view. Without the ReLU the write is still there, but no node has
# saved the tensor, so PyTorch has nothing to object to.
#
# ## Train
#
# The ReLU must still go, for another reason. Its output is never negative, so the objectness could
# never fall below sigmoid(0), which is 50%. A head should end in a plain convolution. We set its
# bias so that the objectness starts at 1%.


# %%
class LinearHead(Head):
    def __init__(self, width, classes):
        super().__init__(width, classes)
        self.predict = nn.Conv2d(width, 3 * (5 + classes), 1)
        nn.init.constant_(self.predict.bias[:: 5 + classes], math.log(0.01 / 0.99))


LinearHead(width=64, classes=10).predict.bias[0].sigmoid().item()

# %% tags=["test"]
from autograd_clinic.teaching import assert_same


def one_pass(model, loss_function):
    images, targets = batch(step=1)
    outputs = model(images.double())
    return outputs, loss_function(outputs, [target.double() for target in targets])


assert_same(
    YoloV3(LinearHead).double(),
    package.YoloV3().double(),
    lambda mine: one_pass(mine, fixed_loss),
    lambda theirs: one_pass(theirs, package.yolov3_loss),
)

# %% [markdown]
# ### A short run in float16
#
# Here is the loop that failed. An update is a write too, so a weight's `_version` tells us whether
# the scaler let it through.

# %%
torch.manual_seed(0)
model = YoloV3(LinearHead)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
scaler = torch.amp.GradScaler("cpu")
weight, scales, updated = model.backbone.stem[0].weight, [], []

for step in Progress(10, "Training with a scaler"):
    version = weight._version
    scales.append(scaler.get_scale())
    optimizer.zero_grad()
    scaler.scale(loss_at(model, step, fixed_loss)).backward()
    scaler.step(optimizer)
    scaler.update()
    updated.append(weight._version > version)

show(plots.plot_scales(scales, updated), alt="The scale halves until updates begin.")
assert not updated[0] and any(updated), "The scaler should skip step 1, but not all."

# %% [markdown]
# At first the scaled gradients exceed 65,504, the largest float16 number, and become infinite. Then
# the scaler skips the update and halves the scale. A few skipped steps are normal.
#
# ### The long run
#
# The long run takes a GPU if you have one. It uses float16 and the scaler only on CUDA, since on
# many CPUs float16 is several times slower than float32.

# %%
STEPS, device = 420, choose_device()
torch.manual_seed(0)
trained = YoloV3(LinearHead).to(device, memory_format=torch.channels_last)
optimizer = torch.optim.AdamW(trained.parameters(), 0.01, betas=(0.8, 0.9), fused=True)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=STEPS)
scaler = torch.amp.GradScaler(device.type, enabled=device.type == "cuda")

progress = Progress(STEPS, f"Training in float{16 if scaler.is_enabled() else 32}")
for step in progress:
    images, targets = batch(step, size=12)
    with torch.autocast(device.type, torch.float16, enabled=scaler.is_enabled()):
        loss = fixed_loss(trained(images.to(device)), [t.to(device) for t in targets])
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    schedule.step()
    progress.plot(loss=loss.item())

# %% [markdown]
# We test on digits that it has never seen. `detect` turns the outputs into boxes, and the score is
# [mean average precision](appendix_boxes_and_anchors.ipynb#mAP) (mAP), from 0 to 1.

# %%
test = held_out_scenes()


@torch.no_grad()
def find_digits(model):
    model.cpu().eval()
    detections = []
    for part in test.images.split(25):
        detections += package.detect(model(part), ANCHORS)
    return detections


found = find_digits(trained)
score = mean_average_precision(found, test.objects)
baseline = mean_average_precision(find_digits(YoloV3(LinearHead)), test.objects)
table(["", "mAP"], [["untrained", baseline], ["trained", score]])
assert score >= 0.85, "The target is 0.85. Did the training run to its end?"

# %% [markdown]
# Browse the predictions: each box has a class and a score, and a hard digit gets several.

# %%
browse(
    32,
    lambda i: plot_detections(test.images[i], test.objects[i], found[i]),
    alt="A held-out scene with its true boxes, and the boxes that were found.",
)

# %% [markdown]
# ## Practice
#
# ### Exercise 1: predict (3 minutes)
#
# This function makes an output as the head does, and then writes four times. How many of the writes
# change `result`? Replace `...` with the version that you expect.


# %% tags=["exercise"]
def count_writes():
    result = torch.ones(1, 45, 4, 4).relu()
    output = result.reshape(1, 3, 15, 4, 4).permute(0, 1, 3, 4, 2)

    output[..., 0] = 2

    classes = output[..., 5:]
    classes -= 1

    likely = output[output[..., 0] > 0]
    likely[:, 0] = 0

    doubled = output * 2
    doubled[..., 0] = 0
    return result._version


version_at_the_end = ...

# %%
check("05.1")

# %% [markdown] tags=["hint"]
# A view shares its memory and its version counter with its base. Which of
# `output`, `classes`, `likely` and `doubled` are views of `result`?

# %% [markdown] tags=["hint"]
# Slices are views. Indexing with a boolean mask, such as `output[..., 0] > 0`, can pick any
# elements at all. Can its result be a view too?

# %% [markdown] tags=["solution"]
# ```diff
# -version_at_the_end = ...
# +version_at_the_end = 2
# ```
# This `reshape`, a `permute` and a slice all return views, so the first two writes change `result`.
# Reading with a boolean mask returns a copy, and so does arithmetic.

# %% [markdown] tags=["tempting"]
# ```diff
# -version_at_the_end = ...
# +version_at_the_end = 0
# ```
# `output` has another name and another shape. But does it have memory of its own?

# %% [markdown] tags=["tempting"]
# ```diff
# -version_at_the_end = ...
# +version_at_the_end = 1
# ```
# Both `x[0] = y` and `x -= y` write in place, and a view of a view is still a view.

# %% [markdown] tags=["tempting"]
# ```diff
# -version_at_the_end = ...
# +version_at_the_end = 3
# ```
# Slices are views, but reading with a boolean mask returns a copy.

# %% [markdown] tags=["tempting"]
# ```diff
# -version_at_the_end = ...
# +version_at_the_end = 4
# ```
# Two of the writes go to tensors with memory of their own.

# %% [markdown]
# ### What else was wrong
#
# The asker made up labels with `torch.rand`, which never returns exactly 1. Here is the mended box
# term on such labels, with PyTorch's own mean.

# %%
labels = torch.rand(2, 3, 16, 16, 6)
has_digit = labels[..., 0] == 1
output = YoloV3(Head)(SCENES.images[:2])[2]
box = torch.cat([output[..., 1:3].sigmoid(), output[..., 3:5]], dim=-1)
loss = F.mse_loss(box[has_digit], labels[..., 1:5][has_digit])
print(f"{has_digit.sum()} anchors have an object, and the loss is {loss:.2f}")
assert loss.isnan(), "The mean of an empty tensor should be NaN."

# %% [markdown]
# So once the write is mended, their loss is NaN: the mean of nothing is 0/0. That is why our `mean`
# divides by at least 1.
#
# Their objectness target was a multiple of the prediction, and not detached. So training moved the
# target too, and that term could fall without limit. Their loss also had both faults of exercise 4.
#
# ### Remember
#
# - To find a write, follow the saved tensor's `_version` from its node to `backward()`.
# - `x[0] = y` is an in-place write, and a write to a view overwrites its base.
# - Remove the write, not the layer that saved the tensor. A loss should only read its arguments.
#
# Next: [lesson 6](06_region_proposals.ipynb).
#
# ## More practice
#
# ### Exercise 3: repair (7 minutes)
#
# This small network multiplies each position of its 4×4 feature map by a gate. In the top row, the
# gate is meant to be 0.5. Training fails at step 1. Find the node that saved the tensor, and then
# the write. Make the network train, without changing what its forward pass computes.


# %% tags=["exercise"]
class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(1, 8, 16, stride=16)
        self.gate = nn.Conv2d(8, 1, 1)
        self.head = LinearHead(width=16, classes=10)

    def forward(self, images):
        x = self.features(images)
        x += 1
        gate = self.gate(x).sigmoid()
        places = gate.detach().flatten(1)
        places[:, :4] = 0.5
        return self.head(x * gate)


def train_gated():
    model = Gated()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, 5):
        images, targets = batch(step)
        optimizer.zero_grad()
        fixed_loss([model(images)], targets[:1]).backward()
        optimizer.step()


# %%
check("05.3")

# %% [markdown] tags=["hint"]
# Run `train_gated()` in a new cell, and read the message. Which operation does it name, and what
# does that operation's node save?

# %% [markdown] tags=["hint"]
# There are two writes. Print `gate._version` before and after each line. Does `detach()` copy?

# %% [markdown] tags=["hint"]
# The 0.5 must go into the gate that multiplies `x`, but not into the tensor that the sigmoid saved.

# %% [markdown] tags=["solution"]
# ```diff
# -        gate = self.gate(x).sigmoid()
# -        places = gate.detach().flatten(1)
# -        places[:, :4] = 0.5
# +        gate = self.gate(x).sigmoid().clone()
# +        gate[:, :, 0] = 0.5
# ```
# A sigmoid saves its output, and neither `detach()` nor this `flatten` copies it. A clone helps
# here, because the write then goes into the clone. `torch.where` works too. `x += 1` is harmless:
# the first convolution doesn't save its output, and the next one saves `x` only after the write.

# %% [markdown] tags=["also-right"]
# ```diff
# -        places = gate.detach().flatten(1)
# -        places[:, :4] = 0.5
# +        gate = torch.where(torch.arange(4)[:, None] > 0, gate, 0.5)
# ```

# %% [markdown] tags=["also-right"]
# ```diff
# -        places = gate.detach().flatten(1)
# -        places[:, :4] = 0.5
# +        gate = F.pad(gate[:, :, 1:], (0, 0, 1, 0), value=0.5)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        gate = self.gate(x).sigmoid()
# +        gate = self.gate(x).sigmoid().clone()
# ```
# The clone protects what the sigmoid saved. But the write goes through `detach()`, so no node records
# it, and the top row still sends a gradient to the gate. Write into `gate` itself.

# %% [markdown] tags=["tempting"]
# ```diff
# -        x += 1
# +        x = x + 1
# ```
# A write still changes the tensor that the sigmoid saved. Follow `gate._version` line by line.

# %% [markdown] tags=["tempting"]
# ```diff
# -        places = gate.detach().flatten(1)
# +        places = gate.clone().flatten(1)
# ```
# The 0.5 now goes into a copy that nothing reads, so the forward pass computes something else.

# %% [markdown] tags=["tempting"]
# ```diff
# -        gate = self.gate(x).sigmoid()
# +        gate = self.gate(x).sigmoid().detach()
# ```
# `detach()` cuts the gradient path through the sigmoid, so the gate can't learn.

# %% [markdown] tags=["tempting"]
# ```diff
# -        places = gate.detach().flatten(1)
# +        places = gate.data.flatten(1)
# ```
# `.data` only hides the write from the version counter. The sigmoid still gets a gradient for the
# top row, although its output is not used there.

# %% [markdown]
# ### Exercise 4: find the faults (10 minutes)
#
# A good test of a loss is to train on one batch again and again. This loss raises no error, but it
# trains the network towards the wrong answer. Mend its two faults. Here the target holds each box's
# width and height in pixels, and `ANCHORS[6:]` are the coarse grid's anchors.


# %% tags=["exercise"]
def size_loss(output, target):
    has_digit = target[..., 0] == 1
    sizes = target[..., 3:5]
    sizes /= ANCHORS[6:, None, None]
    size_costs = (output[..., 3:5][has_digit] - sizes[has_digit].log()).square()
    objectness = output[..., 0].sigmoid()
    object_cost = F.binary_cross_entropy_with_logits(objectness, has_digit.float())
    return mean(size_costs) + object_cost


def fit_one_batch():
    model = nn.Sequential(nn.Conv2d(1, 8, 16, stride=16), LinearHead(16, classes=10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    target = torch.zeros(1, 3, 4, 4, 5)
    target[0, 0, 1, 2] = torch.tensor([1, 0.53, 0.38, 23, 26])
    for _ in range(4):
        optimizer.zero_grad()
        size_loss(model(SCENES.images[2:3]), target).backward()
        optimizer.step()


# %%
check("05.4")


# %% tags=["conditions"]
def remark():
    target = torch.ones(1, 3, 4, 4, 5)
    size_loss(torch.zeros(1, 3, 4, 4, 15), target)
    return (
        "But `size_loss` still writes into its `target`, so every caller must pass a copy."
    ) * bool(target._version)


# %% [markdown] tags=["hint"]
# A loss should never modify its arguments. Print `target._version` at each step.

# %% [markdown] tags=["hint"]
# What does "with logits" say about the input that this function expects?

# %% [markdown] tags=["solution"]
# ```diff
# -    sizes = target[..., 3:5]
# -    sizes /= ANCHORS[6:, None, None]
# +    sizes = target[..., 3:5] / ANCHORS[6:, None, None]
# @@
# -    objectness = output[..., 0].sigmoid()
# +    objectness = output[..., 0]
# ```
# `sizes` was a view, so each step divided the caller's target again. No node had saved the target,
# so PyTorch raised no error. And `binary_cross_entropy_with_logits` applies the sigmoid itself.
# After an extra sigmoid, the logit is never negative, so the probability can't fall below 0.5.

# %% [markdown] tags=["also-right"]
# ```diff
# -    object_cost = F.binary_cross_entropy_with_logits(objectness, has_digit.float())
# +    object_cost = F.binary_cross_entropy(objectness, has_digit.float())
# @@
# -        size_loss(model(SCENES.images[2:3]), target).backward()
# +        size_loss(model(SCENES.images[2:3]), target.clone()).backward()
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -    objectness = output[..., 0].sigmoid()
# +    objectness = output[..., 0]
# ```
# One fault is gone. The other modifies a tensor that the next step uses again.

# %% [markdown] tags=["tempting"]
# ```diff
# -    sizes /= ANCHORS[6:, None, None]
# +    sizes = sizes / ANCHORS[6:, None, None]
# ```
# The target is safe now. Count the sigmoids between the head and the objectness cost.

# %% [markdown]
# ### Quiz
#
# Click the answer that you think is right.

# %% [markdown] tags=["quiz"]
# **1. `y = x.relu()`. You change `y[:2] = y[:2].sigmoid()` to `y[:2] = y[:2].clone().sigmoid()`. Does
# backward run now?**
#
# - [ ] Yes: a clone has its own memory. :: It has, but this clone copies only what the line reads.
# - [x] No: the line still writes into `y`. :: A clone helps only if the write goes into the clone.
# - [ ] No: `clone()` cuts the gradient path. :: That is `detach()`. A clone stays in the graph.

# %% [markdown] tags=["quiz"]
# **2. You swap a ReLU for a SiLU, and the in-place error goes away. What has changed?**
#
# - [x] Another tensor is saved, and the write is still there. :: SiLU saves its input. Code that
#   reads its output after the write still gets the changed numbers.
# - [ ] The write is gone, since ReLU works in place. :: A plain ReLU makes a new tensor. The write
#   was in another line, and you didn't touch it.
# - [ ] PyTorch no longer checks versions. :: It still checks the tensor that SiLU saved, its input.

# %% [markdown] tags=["quiz"]
# **3. Under AMP, the first few calls of `scaler.step` leave the weights as they were. Why?**
#
# - [ ] A saved tensor was overwritten. :: Then `backward()` would have raised an error.
# - [x] The scaled gradients were too large for float16. :: The scaler skips such an update, and
#   halves the scale.
# - [ ] The weights are float16, and the updates are too small for them. :: The weights stay
#   float32. Only the operations get float16 copies.

# %% [markdown]
# ## Going further
#
# ### Why PyTorch refuses
#
# The loss changes only six of the ReLU's 45 channels: `x` and `y` of three anchors. Would it matter
# if backward carried on?

# %%
torch.manual_seed(0)
images, targets = batch(step=1)
output = YoloV3(Head)(images)[0]
as_saved = output._base.clone()
box_term(output, targets[0])
show(
    plots.plot_write(as_saved[0], output._base[0]),
    alt="The ReLU's 45 channels. Six of them, two for each anchor, are overwritten.",
)

# %% [markdown]
# Every white 0 in those channels has become a grey 0.5. The ReLU's backward lets the gradient
# through wherever its saved output is above 0. So it would now pass a gradient where the right
# answer is 0.
#
# ### At full size
#
# The paper's Darknet-53 has five stages. On the `meta` device, tensors have shapes but no numbers,
# so we can try it without using memory, on a 416×416 colour image with 20 classes.

# %%
DARKNET_53 = [(64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)]
with torch.device("meta"):
    full_size = YoloV3(Head, DARKNET_53, repeats=2, classes=20, channels=3)
    outputs = full_size(torch.zeros(1, 3, 416, 416))

print(*[tuple(output.shape) for output in outputs])
print(f"{sum(p.numel() for p in full_size.parameters()):,} parameters")

# %% [markdown]
# We depart from the paper in more than size. It assigns each object to one anchor, and we assign it
# to every anchor of about its size, which trains faster. It scores each class with a sigmoid of its
# own, and we use a softmax. It measures the error of `x` and `y` before the sigmoid. The weights of
# our loss terms are the asker's.
#
# To read on: Redmon and Farhadi,
# [YOLOv3: An Incremental Improvement](https://arxiv.org/abs/1804.02767) (2018), and Micikevicius and
# others, [Mixed Precision Training](https://arxiv.org/abs/1710.03740) (2018).

# %% [markdown]
# # 4. YOLO-Tiny and the borrowed context
#
# We build a network that finds handwritten digits, and write the backward pass of its loss by hand,
# as a custom `autograd.Function`. PyTorch refuses our first version as a **Legacy autograd
# function**. We port it to today's style, and then step 2 fails with **Trying to backward through
# the graph a second time**.
#
# Afterwards you can write an `autograd.Function`, and prove that its gradient is right. You need
# lessons [1](01_what_backward_needs.ipynb) and [2](02_hourglass.ipynb). Allow 45 minutes, and 15
# more for the practice. In a hurry? Choose *Run > Run All Cells* and skip to [Break](#Break).

# %%
import warnings
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn
from torchviz import make_dot

# %%
from autograd_clinic import diagnose, draw
from autograd_clinic.datasets.scenes import held_out_scenes, make_scenes
from autograd_clinic.detection.metrics import mean_average_precision
from autograd_clinic.models import yolo_tiny as package
from autograd_clinic.models.yolo_tiny import encode, target_and_factor
from autograd_clinic.teaching import Progress, assert_same, browse, check, compare
from autograd_clinic.teaching import flip_through, set_up, show, side_by_side, table
from autograd_clinic.teaching.plots.scenes import plot_detections
from autograd_clinic.teaching.plots.yolo_grid import plot_gradients, plot_truth
from autograd_clinic.teaching.plots.yolo_grid import plot_yolo_tiny

set_up()

# %% [markdown]
# ## The case
#
# Each 64×64 image shows up to three digits. For each digit, the network should find its class and
# its [bounding box](appendix_boxes_and_anchors.ipynb#Boxes).
#
# The number of digits varies, but a network's output has a fixed shape. So YOLO ("You Only Look
# Once") lays a **grid** over the image, here of 8×8 cells, and makes a prediction in every cell.
# Each digit should be reported by the cell that contains its centre. For example, cells are 8
# pixels wide, so a centre at x = 20, y = 34 lies in column 2 and row 4, counted from 0.
#
# `encode` puts the right answers, called the **ground truth**, on that grid.

# %%
SCENES = make_scenes(4000, seed=1)
TRUTH = encode(SCENES.objects)
show(
    plot_truth(SCENES.images[1], SCENES.objects[1], confidence=TRUTH[1, 4]),
    alt="Three digits in boxes. On a grid, the cell at each digit's centre is marked.",
)

# %% [markdown]
# A blue cell holds 15 numbers: four for the box, a **confidence** of 1 that says "there is a digit
# here", and ten class scores. Every other cell holds zeros.
#
# ## Build
#
# ### The network
#
# YOLO-Tiny is a chain of nine convolutions. Each makes a **feature map**: an image with many
# channels. Three max-pools halve its size, until one pixel is left for each cell of the grid. In
# the diagram, each bar is a layer's output.

# %%
show(
    plot_yolo_tiny(package.YoloTiny()),
    alt="Eight blocks and three max-pools turn the image into 20 numbers per cell.",
)

# %% [markdown]
# ### Exercise 0: build a block (5 minutes)
#
# Each of the eight blocks has three layers. Write them in this order:
#
# 1. A 3×3 convolution from `in_channels` to `out_channels`, padded so that the feature map keeps
#    its size. It has no bias, because the next layer would subtract it again.
# 2. A `BatchNorm2d`, which keeps each channel at a steady mean and scale.
# 3. A `LeakyReLU` that multiplies negative numbers by 0.1, where a ReLU would make them 0.
#
# The check compares shapes, values and gradients. You may skip this exercise.


# %% tags=["exercise"]
class MyBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        ...

    def forward(self, x):
        """(N, in_channels, H, W) -> (N, out_channels, H, W)"""
        ...


# %%
check("04.0")


# %% tags=["driver"]
def examples():
    yield MyBlock(3, 8), torch.randn(2, 3, 6, 7, requires_grad=True)
    yield MyBlock(1, 4), torch.randn(3, 1, 5, 4, requires_grad=True)


# %% [markdown] tags=["hint"]
# Make the layers in `__init__`, and call them in `forward`. A 3×3 convolution keeps the size of its
# input with `padding=1`.

# %% [markdown] tags=["hint"]
# The first layer is `nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)`.
# `nn.BatchNorm2d` takes the number of channels that it receives, and `nn.LeakyReLU` takes the
# factor for negative numbers.

# %% [markdown] tags=["solution"]
# ```python
# class MyBlock(nn.Module):
#     def __init__(self, in_channels, out_channels):
#         super().__init__()
#         self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
#         self.norm = nn.BatchNorm2d(out_channels)
#         self.activation = nn.LeakyReLU(0.1)
#
#     def forward(self, x):
#         return self.activation(self.norm(self.conv(x)))
# ```
# The factor of 0.1 also applies to the gradient. So a negative input still gets a tenth of it,
# where a ReLU would give it none.

# %% [markdown] tags=["also-right"]
# ```python
# class MyBlock(nn.Sequential):
#     def __init__(self, in_channels, out_channels):
#         super().__init__(
#             nn.Conv2d(in_channels, out_channels, 3, padding="same", bias=False),
#             nn.BatchNorm2d(out_channels),
#             nn.LeakyReLU(0.1, inplace=True),
#         )
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
# +        self.conv = nn.Conv2d(in_channels, out_channels, 3, bias=False)
# ```
# Without padding, a 3×3 convolution loses one pixel on each side.

# %% [markdown] tags=["tempting"]
# ```diff
# -        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
# +        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)
# ```
# A convolution has a bias unless you pass `bias=False`.

# %% [markdown] tags=["tempting"]
# ```diff
# -        self.activation = nn.LeakyReLU(0.1)
# +        self.activation = nn.LeakyReLU()
# ```
# By default, `LeakyReLU` multiplies negative numbers by 0.01.

# %% [markdown] tags=["tempting"]
# ```diff
# -        return self.activation(self.norm(self.conv(x)))
# +        return self.norm(self.activation(self.conv(x)))
# ```
# The BatchNorm comes before the activation.

# %% [markdown]
# The lesson goes on with its own version, `conv_block`. Run this collapsed cell.


# %% tags=["folded"]
def conv_block(in_channels, out_channels):
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.LeakyReLU(0.1),
    )


conv_block(1, 8)(SCENES.images[:4]).shape

# %% [markdown]
# ### The whole network
#
# Each cell predicts two boxes with a confidence each, and ten class scores. So the last convolution
# has 2 × 5 + 10 = 20 channels. It starts with small weights, because nearly every right answer is
# 0.

# %%
WIDTHS, POOL_AFTER = (8, 16, 32, 32, 32, 64, 64, 64), (1, 2, 4)


class YoloTiny(nn.Module):
    def __init__(self, widths=WIDTHS, pool_after=POOL_AFTER, channels=1, outputs=20):
        super().__init__()
        self.layers = nn.Sequential()
        for number, width in enumerate(widths, start=1):
            self.layers.append(conv_block(channels, width))
            if number in pool_after:
                self.layers.append(nn.MaxPool2d(2))
            channels = width
        self.layers.append(nn.Conv2d(channels, outputs, 3, padding=1))
        nn.init.normal_(self.layers[-1].weight, std=0.002)

    def forward(self, images):
        return self.layers(images)


YoloTiny()(SCENES.images[:4]).shape

# %% [markdown]
# ### The loss and its gradient
#
# YOLO's loss is a weighted sum of squared errors. Each number $o$ in the output has a **target**
# $t$, and a **factor** $f$ that says how much its error counts. In a batch of $N$ images, that
# number adds $f\,(o - t)^2 / N$ to the loss. So its gradient is $2f\,(o - t) / N$.
#
# By hand, for one image with only three numbers:
#
# | | output | target | factor | loss | gradient |
# |:--|--:|--:|--:|--:|--:|
# | a box that is too narrow | 0.25 | 0.5 | 5 | 0.3125 | −2.5 |
# | a confidence that is too high | 0.75 | 0.25 | 1 | 0.25 | 1 |
# | a confidence in an empty cell | 0.5 | 0 | 0.5 | 0.125 | 0.5 |
#
# Autograd confirms the gradient.


# %%
def squared_error(output, target, factor):
    return (factor * (output - target) ** 2).sum() / len(output)


def derivative(output, target, factor):
    return 2 * factor * (output - target) / len(output)


guess = torch.tensor([[0.25, 0.75, 0.5]], requires_grad=True)
target, factor = torch.tensor([[0.5, 0.25, 0]]), torch.tensor([[5, 1, 0.5]])
squared_error(guess, target, factor).backward()

print("our formula:", derivative(guess, target, factor).tolist())
print("autograd:   ", guess.grad.tolist())

# %% [markdown]
# For a real output, `target_and_factor` works out the targets and factors from the ground truth.
# Autograd treats both as constants. YOLO's rules for them play no part in our error, so they are in
# [Going further](#Targets-and-factors).
#
# We also need batches, of four images for now. A *criterion* is PyTorch's word for a loss function.


# %%
def plain_loss(output, truth):
    return squared_error(output, *target_and_factor(output, truth))


def batch(step, size=4):
    rows = (step * size + torch.arange(size)) % len(TRUTH)
    return SCENES.images[rows], TRUTH[rows]


def loss_at(model, criterion, step):
    images, truth = batch(step)
    return criterion(model(images), truth)


torch.manual_seed(0)
loss_at(YoloTiny(), plain_loss, step=1)

# %% [markdown]
# ### A node of our own
#
# We could train with `plain_loss`, and autograd would add a node to the computation graph for each
# of its operations. But we know the derivative, so we can also write a single node ourselves.
# People do this to save memory, or to call code that autograd can't follow, such as NumPy or C++.
#
# To write a node, subclass `torch.autograd.Function` and define two methods. Here is one for $x^3$.
#
# - `forward` computes the result. Autograd records nothing inside it, so we must save what the
#   gradient will need. PyTorch passes in an object for that: `ctx`, short for **context**.
# - `backward` receives `grad_output`, the gradient of the loss with respect to our result. It
#   applies the chain rule: it multiplies `grad_output` by our own derivative, $3x^2$. It returns
#   one gradient for each input of `forward`.


# %%
class Cube(torch.autograd.Function):
    @staticmethod  # a method with no self
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad_output):
        (x,) = ctx.saved_tensors
        print("grad_output is", grad_output)
        return grad_output * 3 * x**2


x = torch.tensor(2.0, requires_grad=True)
Cube.apply(x)

# %% [markdown]
# We never call either method ourselves. `Cube.apply` runs `forward`, and gives the result a
# `grad_fn`, the node `CubeBackward`. When the backward pass reaches that node, it runs our
# `backward`.

# %% [markdown] tags=["predict"]
# **Predict.** The loss is $10x^3$, at $x = 2$. Which `grad_output` does our `backward` receive?
#
# - [ ] 1 :: It would be 1 if our result were the loss itself. Here the loss is 10 times our result.
# - [x] 10 :: The loss is 10 times our result, so its gradient with respect to our result is 10. The
#   chain rule then gives `x.grad` = 10 × 3 × 2² = 120.
# - [ ] 12 :: That is our own derivative, 3 × 2². `grad_output` comes from the operations after
#   ours.

# %%
x = torch.tensor(2.0, requires_grad=True)
(10 * Cube.apply(x)).backward()
x.grad

# %% [markdown]
# ### The loss as one node
#
# This lesson follows an old question on the PyTorch forum. We first write the Function as people
# did then: like a module, with `self`. The target and the factor need no gradient, so `backward`
# returns `None` for them.


# %%
class LegacyLoss(torch.autograd.Function):
    def forward(self, output, target, factor):
        self.save_for_backward(output, target, factor)
        return squared_error(output, target, factor)

    def backward(self, grad_output):
        return grad_output * derivative(*self.saved_tensors), None, None


# %% [markdown]
# ## Break
#
# In the old style you made one instance, as with `nn.MSELoss()`, and called it at every step. We
# try a single call, which is meant to fail. (We hide a similar warning.)

# %% tags=["raises-exception"]
warnings.filterwarnings("ignore", ".*should not be instantiated")

legacy_loss = LegacyLoss()
legacy_loss(guess, target, factor)

# %% [markdown]
# "Non-static forward method" means a `forward` that takes `self`, and "new-style" means the style
# of `Cube`. PyTorch has changed since the question was asked. Back then, this code ran for one
# step, and failed at step 2 with the second-backward error.
#
# ### Port it
#
# So we make the methods static, and call `apply`. The old code saved its tensors on one object that
# lived through all steps, and our port keeps that design. The object is a `Criterion`. It stores a
# `ctx`, and `backward` reads the saved tensors from there.
#
# `save_for_backward` takes only tensors, so we pass the criterion to `backward` as an attribute of
# `ctx`. You can ignore the line with `ctx.loss`: it only makes older PyTorch behave like today's.


# %%
class PortedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, target, factor, criterion):
        ctx.save_for_backward(output, target, factor)
        ctx.criterion = criterion
        loss = squared_error(output, target, factor)
        if criterion.ctx is None:
            criterion.ctx = ctx
            ctx.loss = loss  # Older PyTorch empties a ctx once its result is gone.
        return loss

    @staticmethod
    def backward(ctx, grad_output):
        saved = ctx.criterion.ctx.saved_tensors
        return grad_output * derivative(*saved), None, None, None


class Criterion:
    def __init__(self):
        self.ctx = None

    def __call__(self, output, truth):
        target, factor = target_and_factor(output, truth)
        return PortedLoss.apply(output, target, factor, self)


torch.manual_seed(0)
loss_at(YoloTiny(), Criterion(), step=1)

# %% [markdown]
# PyTorch accepts it, and the loss is the same as with `plain_loss`. Here is an ordinary training
# loop. It too is meant to fail.

# %% tags=["raises-exception"]
torch.manual_seed(0)
model, criterion = YoloTiny(), Criterion()
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

for step in range(1, 5):
    images, truth = batch(step)
    loss = criterion(model(images), truth)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} done")

# %% [markdown]
# This is the error from the forum question. You know the message from lesson 2, but this time the
# phrase in brackets matters most.
#
# | PyTorch says | It means |
# |:--|:--|
# | "Trying to backward through the graph a second time" | Something asked for saved tensors that are already freed. The usual cause is a second `backward()` through the same node. |
# | "or directly access saved tensors after they have already been freed" | The other cause: Python code read `saved_tensors` from a freed node. |
# | "Specify retain_graph=True" | With that argument, `backward()` frees nothing. We try it below. |
#
# The traceback goes on past `loss.backward()`, and ends in our own `backward`. And the error comes
# at step 2, so something from step 1 is still in use.
#
# ### Exercise 1: predict (2 minutes)
#
# Where does a `ctx` come from? This Function adds its `ctx` to a set at each call. Replace `...`
# with the number of different contexts that you expect in the set.


# %% tags=["exercise"]
def count_contexts():
    contexts = set()

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            contexts.add(ctx)
            return 2 * x

    x = torch.ones(1, requires_grad=True)
    for _ in range(3):
        Double.apply(x)
    return len(contexts)


contexts_after_three_calls = ...

# %%
check("04.1")

# %% [markdown] tags=["hint"]
# A network might call `Cube.apply` in three layers before one `backward()`. Where would PyTorch
# keep the three saved inputs?

# %% [markdown] tags=["hint"]
# In lesson 1, saved tensors lived in nodes. How many nodes do three calls of `x.exp()` create?

# %% [markdown] tags=["solution"]
# ```diff
# -contexts_after_three_calls = ...
# +contexts_after_three_calls = 3
# ```
# Each call of `apply` makes a new `ctx`, even for the same input. Each call has its own tensors to
# save.

# %% [markdown] tags=["tempting"]
# ```diff
# -contexts_after_three_calls = ...
# +contexts_after_three_calls = 1
# ```
# With one shared `ctx`, a second call would replace the tensors that the first call saved, perhaps
# before the backward pass has read them.

# %% [markdown]
# ## Look
#
# ### With torchviz
#
# As in lesson 2, we make the computation graph small enough to read by freezing weights. Only the
# last layer stays trainable. We run step 1, and stop after the forward pass of step 2.


# %%
def last_layer_only():
    model = YoloTiny().requires_grad_(False)
    model.layers[-1].requires_grad_()
    return model


def two_losses(model, criterion):
    first = loss_at(model, criterion, step=1)
    first.backward()
    return first, loss_at(model, criterion, step=2)


# %% [markdown]
# In lesson 2, the graph of loss 2 led back into step 1's graph. Look for the same fault here.

# %%
model = last_layer_only()
_, loss_2 = two_losses(model, Criterion())
names = {"loss 2": loss_2, **dict(model.layers[-1].named_parameters())}
names.update(zip(["output", "target", "factor"], loss_2.grad_fn.saved_tensors))
show(make_dot(loss_2, params=names), alt="The graph of loss 2.")

# %% [markdown]
# This graph is healthy. It has one node for the last convolution, and one for the whole loss,
# `PortedLossBackward`. The three orange boxes are the tensors that our Function saved, and none of
# them is freed. Yet `loss_2.backward()` fails.
#
# ### Find the holder
#
# A computation graph shows how the nodes are connected. It can't show what the Python code inside a
# node reads. Our `backward` reads `criterion.ctx`, so let's look at that object.

# %%
criterion = Criterion()
loss_1, loss_2 = two_losses(last_layer_only(), criterion)

print("It is a", type(criterion.ctx).__name__)
print("loss 1's node?", criterion.ctx is loss_1.grad_fn)
print("loss 2's node?", criterion.ctx is loss_2.grad_fn)

# %% [markdown]
# **A `ctx` is a node of the graph.** Each `apply` makes a new one, which becomes the result's
# `grad_fn`. So `ctx.save_for_backward` saves tensors in a node, and `backward()` frees them as it
# does in any other node.
#
# Our criterion stores step 1's node, and never replaces it. **The holder is `criterion.ctx`.**
#
# ### Through two steps
#
# No edge leads from loss 2 to that node, so we draw both losses in one picture. It shows the whole
# network, by layer.

# %%
model, criterion = YoloTiny(), Criterion()
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
moments, losses = {}, {}


def snapshot(caption):
    notes = {criterion.ctx: "this is criterion.ctx"}
    moments[caption] = draw(losses, params=model, notes=notes)


losses["loss 1"] = loss_at(model, criterion, step=1)
snapshot("Forward 1: the criterion stores the node of loss 1.")
losses["loss 1"].backward()
snapshot("Backward 1: the tensors that this node saved are freed.")
optimizer.step()
snapshot("Update: the criterion still holds the freed node.")
losses["loss 2"] = loss_at(model, criterion, step=2)
snapshot("Forward 2: loss 2 has a new node, but the criterion holds the old one.")

# %% [markdown]
# Move the slider through the four moments, and keep your eye on `criterion.ctx`.

# %%
flip_through(moments)

# %% [markdown]
# Each step has a graph of its own, as it should, and the node of loss 2 has saved all that it
# needs. But its `backward` reads the context of loss 1, whose tensors are freed.
#
# The old style had the same fault: the instance itself was the node, for all steps.
#
# `diagnose()` confirms the holder.

# %%
with suppress(RuntimeError), diagnose() as run:
    model, criterion = YoloTiny(), Criterion()
    for step in (1, 2):
        loss_at(model, criterion, step).backward()

run.findings[0]

# %% [markdown]
# ## Tempting fixes
#
# To try fixes quickly, we put the loop in a function.


# %%
def four_steps(criterion, retain_graph=False):
    model = YoloTiny()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for step in range(1, 5):
        loss = loss_at(model, criterion, step)
        optimizer.zero_grad()
        loss.backward(retain_graph=retain_graph)
        optimizer.step()


# %% [markdown]
# ### Do what the message says

# %% [markdown] tags=["predict"]
# **Predict.** In lesson 2, `retain_graph=True` led to the in-place error. What happens here? Think
# about which tensors `criterion.ctx` has saved.
#
# - [x] The loop runs. :: The old node saved an output, a target and a factor. They are no longer
#   freed, and nothing overwrites them. So PyTorch has nothing to object to.
# - [ ] The in-place error again. :: In lesson 2, the old nodes had saved weights, which
#   `optimizer.step()` overwrites. This node has saved no weight.
# - [ ] Still the second-backward error. :: That error needs a freed node, and now nothing is freed.

# %%
four_steps(Criterion(), retain_graph=True)
print("done")

# %% [markdown]
# Whatever a fix does to the error, check the gradient too. For three batches, we compute the
# gradient of the loss with respect to the network's output, once with `plain_loss` and once with
# our criterion. (`torch.autograd.grad` runs a backward pass and returns the gradient, where
# `backward()` would add it to `.grad`.)
#
# The picture shows one image of each batch, and the size of the gradient in each cell. It should be
# large in the cells that contain a digit's centre.

# %%
torch.manual_seed(0)
model, criterion = YoloTiny(), Criterion()
right, ours = [], []
for step in (1, 2, 3):
    images, truth = batch(step)
    output = model(images)
    right += torch.autograd.grad(plain_loss(output, truth), output)
    ours += torch.autograd.grad(criterion(output, truth), output, retain_graph=True)

show(
    plot_gradients(
        [batch(step)[0][1] for step in (1, 2, 3)],
        {"plain_loss": [g[1] for g in right], "our criterion": [g[1] for g in ours]},
    ),
    alt="The right gradient follows the digits. Ours stays where step 1's digit was.",
)

# %% tags=["claim"]
assert all(torch.allclose(gradient, right[0]) for gradient in ours), (
    "The port should give step 1's gradient at every step."
)
assert not torch.allclose(right[1], right[0], atol=0.5), (
    "The right gradients of steps 1 and 2 should differ."
)

# %% [markdown]
# In the top row, the gradient follows the digits. In the bottom row, every step gets the numbers of
# step 1. So the network is trained to find step 1's digit, whatever the image shows, and PyTorch
# gives no warning.
#
# ### Keep the latest context
#
# If the first `ctx` is too old, we could replace it at each call.


# %%
class LatestCriterion(Criterion):
    def __call__(self, output, truth):
        self.ctx = None
        return super().__call__(output, truth)


# %% [markdown]
# Many training loops call a criterion more than once in a step: for two outputs, or for two crops
# of an image. `in_halves` imitates that. It calls a criterion on each half of the batch and
# averages the two results, which gives the same loss as before.


# %%
def in_halves(criterion):
    def average(output, truth):
        first, second = map(criterion, output.chunk(2), truth.chunk(2))
        return (first + second) / 2

    return average


# %% [markdown] tags=["predict"]
# **Predict.** Does keeping the latest context work with one call per step? And with two?
#
# - [ ] It works in both cases. :: After two calls there are two nodes, but the criterion stores
#   only one context.
# - [x] It works only with one call. :: With one call, the latest context happens to be the right
#   one. With two, both nodes read the second call's context. The second call's node runs first and
#   is freed, so the first call's node fails.
# - [ ] It works in neither case. :: With one call per step, the latest context belongs to the very
#   node whose `backward` is running.

# %%
compare(
    {
        "as ported": lambda: four_steps(Criterion()),
        "`retain_graph=True`": lambda: four_steps(Criterion(), retain_graph=True),
        "latest `ctx`, one call": lambda: four_steps(LatestCriterion()),
        "latest `ctx`, two calls": lambda: four_steps(in_halves(LatestCriterion())),
    },
    reference=lambda: four_steps(plain_loss),
)

# %% [markdown]
# ## Fix
#
# ### Exercise 2: finish the port (6 minutes)
#
# Here is a copy of our port. Change `MyLoss` and `MyCriterion` so that the gradient is right,
# however many times the criterion is called in a step. Try it before you read on: the next section
# has the answer.


# %% tags=["exercise"]
class MyLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, target, factor, criterion):
        ctx.save_for_backward(output, target, factor)
        loss = squared_error(output, target, factor)
        ctx.criterion = criterion
        if criterion.ctx is None:
            criterion.ctx, ctx.loss = ctx, loss
        return loss

    @staticmethod
    def backward(ctx, grad_output):
        saved = ctx.criterion.ctx.saved_tensors
        return grad_output * derivative(*saved), None, None, None


class MyCriterion:
    def __init__(self):
        self.ctx = None

    def __call__(self, output, truth):
        return MyLoss.apply(output, *target_and_factor(output, truth), self)


def train_my_port():
    four_steps(in_halves(MyCriterion()))


# %%
check("04.2")


# %% tags=["conditions"]
def comparisons():
    try:
        criterion = MyCriterion()
    except TypeError:  # It may have been given arguments.
        return
    outputs = [torch.rand(4, 20, 8, 8, requires_grad=True) for _ in range(2)]
    first, _ = (criterion(output, TRUTH[:4]) for output in outputs)
    got, right = (
        torch.autograd.grad(loss, outputs[0])[0]
        for loss in (first, plain_loss(outputs[0], TRUTH[:4]))
    )
    assert torch.allclose(got, right, atol=1e-5), (
        "It trains. But after two calls, a backward from the first loss alone gives a wrong "
        "gradient. Each node must read the tensors that its own call saved."
    )


# %% [markdown] tags=["hint"]
# `Cube` needed no criterion. Where did its `backward` find `x`?

# %% [markdown] tags=["hint"]
# `backward` receives the same `ctx` that `forward` received in that call. What is saved on it?

# %% [markdown] tags=["solution"]
# ```diff
# -    def forward(ctx, output, target, factor, criterion):
# +    def forward(ctx, output, target, factor):
# @@
# -        ctx.criterion = criterion
# -        if criterion.ctx is None:
# -            criterion.ctx, ctx.loss = ctx, loss
# @@
# -        saved = ctx.criterion.ctx.saved_tensors
# -        return grad_output * derivative(*saved), None, None, None
# +        return grad_output * derivative(*ctx.saved_tensors), None, None
# @@
# -    def __init__(self):
# -        self.ctx = None
# -
#      def __call__(self, output, truth):
# -        return MyLoss.apply(output, *target_and_factor(output, truth), self)
# +        return MyLoss.apply(output, *target_and_factor(output, truth))
# ```
# Reading `ctx.saved_tensors` is the fix. The other changes remove the holder, which nothing uses
# now.

# %% [markdown] tags=["also-right"]
# ```diff
# -        saved = ctx.criterion.ctx.saved_tensors
# +        saved = ctx.saved_tensors
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        if criterion.ctx is None:
# -            criterion.ctx, ctx.loss = ctx, loss
# +        criterion.ctx = ctx
# ```
# The criterion is called twice before each `backward()`, and both nodes read the same context.

# %% [markdown] tags=["tempting"]
# ```diff
# -    four_steps(in_halves(MyCriterion()))
# +    four_steps(in_halves(MyCriterion()), retain_graph=True)
# ```
# Nothing is freed now, but every node reads the tensors that the very first call saved.

# %% [markdown] tags=["tempting"]
# ```diff
# -        if criterion.ctx is None:
# -            criterion.ctx, ctx.loss = ctx, loss
# +        criterion.saved = output, target, factor
# @@
# -        saved = ctx.criterion.ctx.saved_tensors
# +        saved = ctx.criterion.saved
# ```
# The second call replaces the first call's tensors before the backward pass has read them.

# %% [markdown]
# ### One call, one context
#
# PyTorch passes each `backward` the `ctx` of its own `forward`, so we don't need to store it
# anywhere.
#
# ```diff
#      def backward(ctx, grad_output):
# -        saved = ctx.criterion.ctx.saved_tensors
# +        saved = ctx.saved_tensors
# ```
#
# Then the `Criterion` class has no purpose, and a plain function can replace it. Here is the new
# node on our three numbers. Its gradient is the one that we worked out by hand.


# %%
class YoloLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, target, factor):
        ctx.save_for_backward(output, target, factor)
        return squared_error(output, target, factor)

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output * derivative(*ctx.saved_tensors), None, None


def yolo_loss(output, truth):
    return YoloLoss.apply(output, *target_and_factor(output, truth))


torch.autograd.grad(YoloLoss.apply(guess, target, factor), guess)

# %% [markdown]
# Here are the two steps again, for the last layer. A note marks the node whose saved tensors step
# 2's backward pass will read.

# %%
model, criterion = last_layer_only(), Criterion()
broken = dict(zip(["loss 1", "loss 2"], two_losses(model, criterion)))
fixed = dict(zip(["loss 1", "loss 2"], two_losses(model, yolo_loss)))

note = "step 2 reads this"
side_by_side(
    {
        "Broken": draw(broken, params=model, notes={criterion.ctx: note}),
        "Fixed": draw(fixed, params=model, notes={fixed["loss 2"].grad_fn: note}),
    }
)

# %% [markdown]
# The two graphs are the same. The fix changes only which node is read: loss 2's own, not a freed
# one.
#
# ### Prove the backward
#
# PyTorch never checks that a custom `backward` is correct, so we must test it. `gradcheck` does
# that with finite differences: it changes each input by a tiny amount, measures how the result
# changes, and compares that with what `backward` returns. Such tiny changes need double precision.
#
# `gradcheck` is slow, so we give it only 2×2 cells of two images. Image 0 is empty, and image 1 has
# a digit in those cells.

# %%
from torch.autograd import gradcheck

torch.manual_seed(0)
small_truth = TRUTH[:2, :, 2:4, 4:6].double()
small_output = torch.empty(2, 20, 2, 2).double().uniform_(0.4, 0.8).requires_grad_()
assert small_truth[:, 4].sum(dim=(1, 2)).tolist() == [0, 1], (
    "The check needs one image with a digit and one without."
)

constants = target_and_factor(small_output, small_truth)
gradcheck(YoloLoss.apply, (small_output, *constants))

# %% [markdown]
# `True` means that the two agree. A second test compares our gradients with those of `plain_loss`,
# over four steps of real training.

# %%
compare(
    {
        "own `ctx`, one call": lambda: four_steps(yolo_loss),
        "own `ctx`, two calls": lambda: four_steps(in_halves(yolo_loss)),
    },
    reference=lambda: four_steps(plain_loss),
)

# %% [markdown]
# The network and the loss that you built are the ones in the course's package. Given the same
# weights, they compute the same output and gradients.


# %%
def one_pass(model, criterion):
    images, truth = batch(step=4)
    output = model(images)
    return output, criterion(output, truth)


assert_same(
    YoloTiny(),
    package.YoloTiny(),
    lambda mine: one_pass(mine, yolo_loss),
    lambda theirs: one_pass(theirs, package.yolo_loss),
)

# %% [markdown]
# ## Train
#
# In this run, every gradient passes through the `backward` that we wrote. The learning rate warms
# up, and then decays.

# %%
STEPS = 800
torch.manual_seed(0)
trained = YoloTiny().to(memory_format=torch.channels_last)
optimizer = torch.optim.AdamW(trained.parameters(), lr=3e-3, fused=True)
schedule = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: min(10 * (step + 1), (STEPS - step) / 0.9) / STEPS
)

progress = Progress(STEPS)
for step in progress:
    images, truth = batch(step, size=16)
    loss = yolo_loss(trained(images), truth)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    progress.plot(loss=loss.item())

# %% [markdown]
# We test on scenes made of digits that the network has never seen. `detect` turns the output into
# boxes, and drops duplicates with [non-maximum suppression](appendix_boxes_and_anchors.ipynb#NMS).
#
# The metric is [mean average precision](appendix_boxes_and_anchors.ipynb#mAP), or mAP, which runs
# from 0 to 1. A digit counts as found if a box has its class and overlaps it well enough. Our
# baseline knows the true boxes, but guesses their classes.

# %%
test = held_out_scenes()
trained.eval()
with torch.no_grad():
    found = package.detect(torch.cat([trained(part) for part in test.images.split(20)]))

torch.manual_seed(0)
random_classes = torch.randint_like(test.objects.labels, 10)
guessed = encode(replace(test.objects, labels=random_classes))
baseline = mean_average_precision(package.detect(guessed), test.objects)
score = mean_average_precision(found, test.objects)
table(["", "mAP"], [["true boxes, random classes", baseline], ["YOLO-Tiny", score]])
assert score >= 0.85, "The target is 0.85. Did the training run to its end?"

# %% [markdown]
# That meets our target of 0.85. Browse the predictions. Each found box shows its class and score.

# %%
browse(
    32,
    lambda i: plot_detections(test.images[i], test.objects[i], found[i]),
    alt="A held-out scene with its true boxes, and the boxes that the network found.",
)

# %% [markdown]
# ## Practice
#
# ### Exercise 3: repair (7 minutes)
#
# This `backward` works through the batch one image at a time. It should return the gradient of
# `squared_error`. It raises no error, but it has two mistakes. Mend both, inside `backward`.


# %% tags=["exercise"]
class PerImageLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, target, factor):
        ctx.save_for_backward(output, target, factor)
        return squared_error(output, target, factor)

    @staticmethod
    def backward(ctx, grad_output):
        output, target, factor = ctx.saved_tensors
        gradient = torch.zeros_like(output)
        for i in range(len(output)):
            if target[i].any():
                gradient[i] = 2 * factor[i] * (output[i] - target[i]) / len(output)
        return gradient, None, None


def train_per_image():
    def criterion(output, truth):
        return PerImageLoss.apply(output, *target_and_factor(output, truth))

    four_steps(in_halves(criterion))


# %%
check("04.3")

# %% [markdown] tags=["hint"]
# Compare this `backward` with the one in `Cube`. Which of its arguments does it never use? The
# chain rule needs that argument whenever the loss is scaled afterwards, as it is in `in_halves`.

# %% [markdown] tags=["hint"]
# The `if` skips every image with no digit. Is the loss of such an image zero? Is its gradient?

# %% [markdown] tags=["solution"]
# ```diff
# -            if target[i].any():
# -                gradient[i] = 2 * factor[i] * (output[i] - target[i]) / len(output)
# -        return gradient, None, None
# +            gradient[i] = 2 * factor[i] * (output[i] - target[i]) / len(output)
# +        return grad_output * gradient, None, None
# ```
# `grad_output` is 1 as long as nothing scales the loss, so a `backward` that ignores it can look
# right for a long time. And an empty image has a gradient too: it pushes every confidence towards
# 0.

# %% [markdown] tags=["also-right"]
# ```diff
# -        gradient = torch.zeros_like(output)
# -        for i in range(len(output)):
# -            if target[i].any():
# -                gradient[i] = 2 * factor[i] * (output[i] - target[i]) / len(output)
# +        gradient = derivative(output, target, factor) * grad_output
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        return gradient, None, None
# +        return grad_output * gradient, None, None
# ```
# `backward` now applies the chain rule. The other mistake shows only when a batch has an image with
# no digit.

# %% [markdown] tags=["tempting"]
# ```diff
# -            if target[i].any():
# -                gradient[i] = 2 * factor[i] * (output[i] - target[i]) / len(output)
# +            gradient[i] = 2 * factor[i] * (output[i] - target[i]) / len(output)
# ```
# Empty images get their gradient now. But `backward` still ignores any scaling of the loss.

# %% [markdown]
# ### Exercise 4: find the fault (8 minutes)
#
# Someone wrote a LeakyReLU of their own. It passes `gradcheck`, and this network trains without an
# error. Yet the first convolution gets a wrong gradient. Find out why, and mend it.


# %% tags=["exercise"]
class Leaky(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slopes):
        ctx.slopes = slopes.fill_(0.1).masked_fill_(x > 0, 1)
        return x * ctx.slopes

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output * ctx.slopes, None


def train_leaky():
    convs = nn.ModuleList(
        [nn.Conv2d(1, 16, 8, stride=8), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 20, 1)]
    )
    optimizer = torch.optim.SGD(convs.parameters(), lr=0.001)
    scratch = torch.empty(4, 16, 8, 8)
    for step in range(1, 5):
        x, truth = batch(step)
        for conv in convs[:2]:
            x = Leaky.apply(conv(x), scratch)
        optimizer.zero_grad()
        yolo_loss(convs[2](x), truth).backward()
        optimizer.step()


# %%
check("04.4")

# %% [markdown] tags=["hint"]
# Each call has its own `ctx`. Does each call also have its own `slopes` tensor?

# %% [markdown] tags=["hint"]
# PyTorch doesn't check the version of a tensor that is only an attribute of `ctx`. Save the slopes
# with `save_for_backward`, and read the error that you get.

# %% [markdown] tags=["solution"]
# ```diff
# -    def forward(ctx, x, slopes):
# -        ctx.slopes = slopes.fill_(0.1).masked_fill_(x > 0, 1)
# -        return x * ctx.slopes
# +    def forward(ctx, x):
# +        slopes = torch.where(x > 0, 1.0, 0.1)
# +        ctx.save_for_backward(slopes)
# +        return x * slopes
# @@
# -        return grad_output * ctx.slopes, None
# +        (slopes,) = ctx.saved_tensors
# +        return grad_output * slopes
# @@
# -    scratch = torch.empty(4, 16, 8, 8)
# @@
# -            x = Leaky.apply(conv(x), scratch)
# +            x = Leaky.apply(conv(x))
# ```
# Both contexts pointed at `scratch`, so the second layer overwrote the first layer's slopes.
# PyTorch doesn't check a tensor that is only an attribute of `ctx`, and `gradcheck` tests one layer
# alone. Give each call a new tensor, and save it with `save_for_backward`.

# %% [markdown] tags=["also-right"]
# ```diff
# -            x = Leaky.apply(conv(x), scratch)
# +            x = Leaky.apply(conv(x), scratch.clone())
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        ctx.slopes = slopes.fill_(0.1).masked_fill_(x > 0, 1)
# -        return x * ctx.slopes
# +        ctx.save_for_backward(slopes.fill_(0.1).masked_fill_(x > 0, 1))
# +        return x * slopes
# @@
# -        return grad_output * ctx.slopes, None
# +        return grad_output * ctx.saved_tensors[0], None
# ```
# That is progress: PyTorch can detect the fault now. Saving a tensor doesn't copy it. Which line
# writes into the slopes after the first layer has saved them?

# %% [markdown] tags=["tempting"]
# ```diff
# -        ctx.slopes = slopes.fill_(0.1).masked_fill_(x > 0, 1)
# +        ctx.slopes = slopes.fill_(0.1).masked_fill_(x > 0, 1).detach()
# ```
# Both layers still keep their slopes in the same memory. `detach()` doesn't make a copy.

# %% [markdown]
# ### Quiz
#
# Click the answer that you think is right.

# %% [markdown] tags=["quiz"]
# **1. What is the `ctx` of a Function?**
#
# - [ ] The Function's `self`, shared by all its calls. :: That was the old style, which caused the
#   second-backward error. Each `apply` makes a new `ctx`.
# - [ ] A plain container, which has nothing to do with the graph. :: Then keeping one would be
#   harmless. But `backward()` frees what it saved.
# - [x] The node of one call. :: It is the result's `grad_fn`. Anything that stores it keeps that
#   step's graph alive.

# %% [markdown] tags=["quiz"]
# **2. Step 2 raises the second-backward error, but nothing in the graph of its loss is freed. Where
# do you look?**
#
# - [x] At the last line of the traceback, for code that reads another node's saved tensors. :: A
#   custom `backward` can read a node that is not in the loss's graph.
# - [ ] For a missing `zero_grad()`. :: That clears each `.grad`. It neither frees nor keeps a node.
# - [ ] For a write into a saved tensor. :: That raises the other error, about an inplace operation.

# %% [markdown] tags=["quiz"]
# **3. You add `retain_graph=True`, and the error goes away. What do you know now?**
#
# - [ ] That the gradient is right, at some cost in memory. :: Here memory stayed flat, and the
#   gradient was wrong from step 2 on.
# - [x] Only that the saved tensors are no longer freed. :: `backward` may still read the wrong
#   ones. Compare the gradient with a reference.
# - [ ] That the loop really needs two backward passes through one graph. :: Ours needed one for
#   each graph, and the error went away all the same.

# %% [markdown] tags=["quiz"]
# **4. Would `gradcheck` have caught the fault in `LatestCriterion`, which keeps the latest `ctx`?**
#
# - [ ] Yes, it catches every mistake in a Function. :: It tests the function that you give it, on
#   the inputs that you give it, and nothing else.
# - [x] Only if the function under test calls the criterion twice. :: With a single call, the
#   latest context is the right one. Test a Function the way that it is used.
# - [ ] No, it never runs `backward`. :: It does. It compares `backward` with finite differences.

# %% [markdown]
# ### Remember
#
# - A `ctx` is the graph's node for one call. Save tensors on it with `save_for_backward`, and never
#   store the `ctx` itself.
# - A custom `backward` can read a node outside its own graph, so read its code as well as the
#   picture.
# - PyTorch never checks that a custom `backward` is correct. Test it with `gradcheck`, and against
#   plain autograd.
#
# Next: [5. YOLOv3 and the write through a view](05_yolov3_amp.ipynb).
#
# ## Going further
#
# ### Training on the wrong gradient
#
# What would you have seen if you had settled for `retain_graph=True`? The forward pass of our
# criterion is right, so this curve shows the true loss.

# %%
torch.manual_seed(0)
model, criterion = YoloTiny(), Criterion()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

curve, progress = [], Progress(40)
for step in progress:
    loss = loss_at(model, criterion, step)
    optimizer.zero_grad()
    loss.backward(retain_graph=True)
    optimizer.step()
    curve.append(loss.item())
    progress.plot(loss=loss.item())
assert min(curve) < curve[0] < curve[-1] / 2, (
    "With the stale gradient, the loss should fall and then climb."
)

# %% [markdown]
# A correct gradient shrinks as the output nears its target. This one never changes, so it keeps
# pushing the output past the target. The loss falls for a few steps and then climbs, which is easy
# to mistake for a learning rate that is too high.
#
# ### Targets and factors
#
# A box has five numbers: the x and y of its centre within the cell, the square roots of its width
# and height as fractions of the image, and its confidence. The square roots make an error of one
# pixel cost more in a small box than in a large one.
#
# A cell predicts two boxes. If it contains a digit's centre, the box that overlaps the digit more
# is **responsible** for it. Overlap is measured by [IoU](appendix_boxes_and_anchors.ipynb#IoU).
#
# | Numbers | Target | Factor |
# |:--|:--|:--|
# | x, y, √w, √h of a responsible box | the true box | 5 |
# | confidence of a responsible box | its IoU | 1 |
# | confidence of every other box | 0 | 0.5 |
# | class scores of a cell with a digit | 1 for the true class, 0 for the others | 1 |
# | all the rest | | 0 |
#
# Here they are for the cell with the digit, on the random output that we gave to `gradcheck`.

# %%
rows = zip(["output", "target", "factor"], [small_output, *constants])
table(
    ["", *(f"{name} {n}" for n in (1, 2) for name in ["x", "y", "√w", "√h", "conf."])],
    [[name, *numbers[1, :10, 0, 1].tolist()] for name, numbers in rows],
)

# %% [markdown]
# One target, the IoU, depends on the output. No gradient should flow through it, so
# `target_and_factor` runs under `torch.no_grad()`. That is also why we gave `gradcheck` fixed
# targets. Here is what happens if they are computed again after each tiny change.

# %%
passed = gradcheck(yolo_loss, (small_output, small_truth), raise_exception=False)
print("passed:", passed)
assert not passed, (
    "gradcheck should fail, since the IoU target is left out of the gradient."
)

# %% [markdown]
# The check fails, although `backward` is right. Changing a box changes its IoU. Finite differences
# include that effect, and our gradient leaves it out on purpose.
#
# ### One table for all boxes
#
# Images have different numbers of digits, so their boxes can't be stacked into a batch. The data
# set keeps them in one long table, and `starts` gives the first row of each image.

# %%
SCENES.objects.starts[:4], SCENES.objects.boxes[:5]

# %% [markdown]
# Images 0 and 1 both start at row 0, so image 0 has no boxes. Image 1 has rows 0 to 2.
#
# ### A ReLU at the end
#
# The network in the forum question had a ReLU after its last convolution. That seems reasonable,
# since no target is negative. But a ReLU passes no gradient to a negative input. Of the outputs
# that are below their target, how many would get a gradient of 0?

# %%
torch.manual_seed(0)
images, truth = batch(step=1, size=16)
raw = YoloTiny()(images)
(gradient,) = torch.autograd.grad(yolo_loss(raw.relu(), truth), raw)

should_rise = target_and_factor(raw.relu(), truth)[0] > raw.relu()
stuck = (gradient[should_rise] == 0).float().mean().item()
print(f"share with no gradient: {stuck:.2f}")
assert stuck > 0.05, (
    "A final ReLU should leave over 5% of these outputs with no gradient."
)

# %% [markdown]
# Those outputs get no push towards their targets. The YOLO paper's last layer has no activation,
# and neither has ours.
#
# ### At full size
#
# The full network takes 448×448 colour images, and pools after each of its first six blocks. With
# three boxes per cell and 80 classes, it outputs 3 × 5 + 80 = 95 channels on a 7×7 grid. On the
# `meta` device, tensors have shapes but no numbers, so we can try that size without using memory.

# %%
with torch.device("meta"):
    widths = (16, 32, 64, 128, 256, 512, 1024, 256)
    full_size = YoloTiny(widths, pool_after=range(1, 7), channels=3, outputs=95)
    print("output of shape", tuple(full_size(torch.zeros(1, 3, 448, 448)).shape))

print(f"{sum(p.numel() for p in full_size.parameters()):,} parameters")

# %% [markdown]
# These layers follow the question on the PyTorch forum. The paper's network ends in fully connected
# layers instead. The question doesn't show the inside of its loss, so ours follows the paper.
# To read on: Redmon, Divvala, Girshick and Farhadi,
# [You Only Look Once](https://arxiv.org/abs/1506.02640) (2016), and PyTorch's
# [Extending PyTorch](https://docs.pytorch.org/docs/stable/notes/extending.html).

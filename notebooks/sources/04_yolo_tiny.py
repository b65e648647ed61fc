# %% [markdown]
# # 4. YOLO-Tiny and the hand-written backward
#
# We build a network that finds handwritten digits, and write the backward pass of its loss
# ourselves, as a custom `autograd.Function`. You will learn what such a `backward` must compute, how
# it goes wrong, and how to prove it right.
#
# You need lessons [1](01_what_backward_needs.ipynb) and [2](02_hourglass.ipynb). Allow 59 minutes.
# In a hurry? Click [Break](#Break), and choose *Run > Run All Above Selected Cell*.

# %%
import warnings
from contextlib import suppress

import torch
from torch import nn, optim
from torchviz import make_dot

# %%
from autograd_clinic import check_gradients, diagnose, draw
from autograd_clinic.datasets.scenes import held_out_scenes, make_scenes
from autograd_clinic.detection.metrics import mean_average_precision
from autograd_clinic.models import yolo_tiny as package
from autograd_clinic.models.yolo_tiny import encode, target_and_factor
from autograd_clinic.teaching import Progress, browse, check, compare
from autograd_clinic.teaching import set_up, show, table
from autograd_clinic.teaching.plots.scenes import plot_detections
from autograd_clinic.teaching.plots.yolo_grid import (
    plot_gradients,
    plot_truth,
    plot_yolo_tiny,
)
from autograd_clinic.teaching.search import crop, shared_nodes

set_up()

# %% [markdown]
# ## The case
#
# Years ago, someone built the object detector YOLO-Tiny, and derived the gradient of its loss by
# hand. They wrote the loss as an `autograd.Function`, and called it at every training step. Step 1
# ran. Step 2 stopped inside their own `backward`, with **Trying to backward through the graph a
# second time**. They asked on the PyTorch forum: **why does the first backward work, and the second
# fail at `self.saved_tensors`?**
#
# Our detector must find the class and [bounding box](appendix_boxes_and_anchors.ipynb#Boxes) of up
# to three digits. YOLO ("You Only Look Once") lays an 8×8 **grid** over the image, and each digit is
# reported by the cell that contains its centre. `encode` puts the right answers, the **ground
# truth**, on that grid.

# %%
SCENES = make_scenes(4000, seed=1)
TRUTH = encode(SCENES.objects)
show(
    plot_truth(SCENES.images[1], SCENES.objects[1], confidence=TRUTH[1, 4]),
    alt="Three digits in boxes. On a grid, the cell at each digit's centre is marked.",
)

# %% [markdown]
# A blue cell holds a box, a class, and a **confidence** of 1 that says "there is a digit here".
#
# ## Build
#
# YOLO-Tiny is a chain of nine convolutions. Three max-pools halve the feature maps, until one pixel
# is left for each cell of the grid.

# %%
show(plot_yolo_tiny(package.YoloTiny()), alt="Eight blocks lead to 20 numbers a cell.")

# %% [markdown]
# ### Exercise 0: build a block (5 minutes)
#
# Each of the eight blocks has three layers. Write them in this order:
#
# 1. A 3×3 convolution from `in_channels` to `out_channels`, padded so that the feature map keeps
#    its size. It has no bias, because the next layer would subtract it again.
# 2. A `BatchNorm2d`, which keeps each channel at a steady mean and scale.
# 3. A `LeakyReLU` that multiplies negative numbers by 0.1, where a ReLU would make them 0.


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
# Whether or not you wrote yours, run the collapsed cell. It defines the lesson's own `conv_block`.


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
# ### The loss
#
# YOLO's loss is a weighted sum of squared errors. Each number $o$ in the output has a **target** $t$,
# and a **factor** $f$ that says how much its error counts. In a batch of $N$ images, it adds
# $f\,(o - t)^2 / N$ to the loss, so the derivative is $2f\,(o - t) / N$.
#
# `target_and_factor` works out $t$ and $f$ by [YOLO's rules](#Targets-and-factors). Autograd treats
# both as constants.


# %%
def squared_error(output, target, factor):
    return (factor * (output - target) ** 2).sum() / len(output)


def derivative(output, target, factor):
    return 2 * factor * (output - target) / len(output)


def plain_loss(output, truth):
    return squared_error(output, *target_and_factor(output, truth))


# %% [markdown]
# `loss_at` runs one step's forward pass. A *criterion* is PyTorch's word for a loss function.


# %%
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
# Autograd records a node for each operation in `plain_loss`. With a `torch.autograd.Function` we can
# write one node for all of them. People do that to save memory, or to call NumPy or C++.
#
# What must a node compute? Take $y = Ax$, with three inputs and two outputs. Its **Jacobian** is the
# table of all the derivatives $\partial y_i / \partial x_j$, and here that is $A$ itself.
#
# `backward` receives a vector, `grad_output`: the gradient of the loss with respect to $y$. By the
# chain rule, the gradient with respect to $x$ is that vector times the Jacobian. So every `backward`
# is a **vector-Jacobian product**. It returns one for each input, or `None` if none is needed.
#
# `apply` runs `forward`, which saves what `backward` will need on `ctx`, the **context**. That is the
# node itself: the result's `grad_fn`.


# %%
class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, matrix, x):
        ctx.save_for_backward(matrix)
        return matrix @ x

    @staticmethod
    def backward(ctx, grad_output):
        (matrix,) = ctx.saved_tensors
        return None, grad_output @ matrix


# %% [markdown] tags=["predict"]
# **Predict.** $A$ has the rows (1, 2, 3) and (4, 5, 6), and the loss is $10 y_0 + y_1$. What is the
# gradient of $x$?
#
# - [ ] (5, 7, 9) :: That is (1, 1) times $A$: right for `y.sum()`, but this loss counts $y_0$ ten
#   times.
# - [x] (14, 25, 36) :: `grad_output` is (10, 1). So we get ten times the first row, plus the second.
# - [ ] $A$ itself :: That is the Jacobian. A gradient has the shape of its tensor: three numbers.

# %%
x = torch.ones(3, requires_grad=True)
y = Product.apply(torch.tensor([[1.0, 2, 3], [4, 5, 6]]), x)
(10 * y[0] + y[1]).backward()
x.grad

# %% [markdown]
# A `backward` seldom builds its Jacobian, which would be huge. It only needs a formula for the product.
# A loss has one output, so its `grad_output` is one number, which multiplies `derivative`.
#
# ## Break
#
# The asker wrote their Function in the style of the time: like a module, with `self`, and with one
# instance for the whole run. This cell is meant to fail.


# %% tags=["raises-exception"]
class LegacyLoss(torch.autograd.Function):
    def forward(self, output, target, factor):
        self.save_for_backward(output, target, factor)
        return squared_error(output, target, factor)

    def backward(self, grad_output):
        return grad_output * derivative(*self.saved_tensors), None, None


warnings.filterwarnings("ignore", ".*should not be instantiated")
LegacyLoss()(torch.ones(1), torch.zeros(1), torch.ones(1))

# %% [markdown]
# Today's PyTorch refuses that style at the first call. Back then it ran, and **the instance was itself
# the node** in the graph. One instance meant one node for all steps.
#
# To see what the asker saw, we have to imitate that. `OldCriterion` runs their two methods, and gives
# `backward` the same node as `self` at every step: the node of the first loss. You would
# never write this yourself.


# %%
class OldLoss(torch.autograd.Function):
    forward = staticmethod(LegacyLoss.forward)

    @staticmethod
    def backward(ctx, grad_output):
        return LegacyLoss.backward(ctx.instance, grad_output)


class OldCriterion:
    first = None

    def __call__(self, output, truth):
        loss = OldLoss.apply(output, *target_and_factor(output, truth))
        if self.first is None:
            self.first = loss
        loss.grad_fn.instance = self.first.grad_fn
        return loss


# %% [markdown]
# Here is an ordinary training loop. It is meant to fail, at step 2.


# %% tags=["raises-exception"]
def four_steps(criterion, retain_graph=False):
    model = YoloTiny()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for step in range(1, 5):
        loss = loss_at(model, criterion, step)
        optimizer.zero_grad()
        loss.backward(retain_graph=retain_graph)
        optimizer.step()


four_steps(OldCriterion())

# %% [markdown]
# That is the asker's error, at the asker's line. The traceback goes on past `loss.backward()`, and ends
# at `self.saved_tensors`. The message has a phrase for it: "or directly access saved tensors after
# they have already been freed".
#
# ## Look
#
# We start with lesson 2's search, for nodes that two steps share. But a custom node runs Python code,
# which can read anything. So when a traceback ends in one, list its attributes too, with `vars`.

# %%
model, criterion = YoloTiny(), OldCriterion()
first, second = (loss_at(model, criterion, step) for step in (1, 2))
print("nodes in both graphs:", len(shared_nodes(first, second)))
for name, value in vars(second.grad_fn).items():
    print(f"Is the attribute {name!r} step 1's node?", value is first.grad_fn)

# %% [markdown]
# In our imitation the graphs share nothing, and yet step 2's node can reach step 1's. torchviz draws
# only the edges that autograd follows, so we add that link ourselves.


# %%
def two_steps(model, first, second):
    names = {"loss 1": first, "loss 2": second, **dict(model.named_parameters())}
    return crop(make_dot((first, second), names), near=[model.layers[-1].weight])


dot = two_steps(model, first, second)
dot.node(str(id(first.grad_fn)), fillcolor="plum")
dot.edge(str(id(second.grad_fn)), str(id(first.grad_fn)), "reads", constraint="false")
show(dot, alt="Two chains from one weight. The node of loss 2 reads that of loss 1.")

# %% [markdown]
# Each loss is a single node, `OldLossBackward`. What is left in step 1's, once its backward has run?

# %%
criterion = OldCriterion()
losses = {f"loss {step}": loss_at(model, criterion, step) for step in (1, 2)}
losses["loss 1"].backward()
draw(losses, params=model, notes={losses["loss 1"].grad_fn: "step 2 reads this node"})

# %% [markdown]
# Nothing: `backward()` frees what a custom node saved, like any other's. `diagnose()` confirms that
# step 2 reads this node, as `self`.

# %%
with suppress(RuntimeError), diagnose() as run:
    four_steps(OldCriterion())
print(run.findings[0])

# %% [markdown]
# ## Tempting fixes

# %% [markdown] tags=["predict"]
# **Predict.** We try what the message says, `retain_graph=True`. Step 1's node has saved an output, a
# target and a factor. What happens?
#
# - [ ] The in-place error, as in lesson 2. :: There the old nodes had saved weights, which
#   `optimizer.step()` overwrites. This node has saved no weight.
# - [ ] It runs, and trains properly. :: Whose output and target does step 2's `backward` read?
# - [x] It runs, with wrong gradients. :: Nothing is freed or overwritten, so PyTorch can't object.
#   But in our imitation, every step computes its gradient from step 1's output and target.

# %%
compare(
    {"`retain_graph=True`": lambda: four_steps(OldCriterion(), retain_graph=True)},
    reference=lambda: four_steps(plain_loss),
)

# %% [markdown]
# The error is gone, and the network now learns from the wrong numbers.
#
# ## Fix
#
# ### Exercise 2: finish the port (6 minutes)
#
# This rewrite is in today's style, like `Product`, but still keeps one `ctx` for all steps. Change `MyLoss` and
# `MyCriterion` so that the gradient is right, even if the criterion is called twice in a step, as
# `in_halves` does.


# %%
def in_halves(criterion):
    def average(output, truth):
        first, second = map(criterion, output.chunk(2), truth.chunk(2))
        return (first + second) / 2

    return average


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
# `Product` needed no criterion. Where did its `backward` find the matrix?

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
# Today, **`ctx` is the node**, and each `apply` makes a new one. So the port is small: make the
# methods static, write `ctx` for `self`, and call `apply` on the class. Then it simply runs.
#
# ```diff
# -    def backward(self, grad_output):
# -        return grad_output * derivative(*self.saved_tensors), None, None
# +    @staticmethod
# +    def backward(ctx, grad_output):
# +        return grad_output * derivative(*ctx.saved_tensors), None, None
# ```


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


model = YoloTiny()
dot = two_steps(model, loss_at(model, yolo_loss, 1), loss_at(model, yolo_loss, 2))
show(dot, alt="Each loss has a node of its own, and nothing links the two.")

# %% [markdown]
# Each step now reads its own node. But PyTorch never checks that a custom `backward` is right, so we must. `gradcheck` nudges each input,
# builds the Jacobian from how the result changes, and compares `backward` with that. It needs double
# precision, and few numbers.

# %%
output, target, factor = torch.rand(3, 2, 5, dtype=torch.double)
torch.autograd.gradcheck(YoloLoss.apply, (output.requires_grad_(), target, factor))

# %% [markdown]
# `check_gradients` tests the node inside the network. The confidence's target is how well the
# predicted box fits: it is computed from the output, and detached on purpose. A nudge would move it, and a right gradient would
# look wrong. So we hold the targets fixed.

# %%
torch.manual_seed(0)
model, (images, truth) = YoloTiny(), batch(step=0, size=2)
fixed = [part.double() for part in target_and_factor(model(images), truth)]
result = check_gradients(lambda: YoloLoss.apply(model(images), *fixed), model.layers[0])
assert result, "With a node for each call, no gradient should be wrong."
result

# %% [markdown]
# **So why did only the first backward work?** The asker's one instance was the node, and step 1's
# backward freed its saved tensors. Step 2 came back to that same node, whereas today each call gets
# its own.

# %% tags=["test"]
from autograd_clinic.teaching import assert_same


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

# What the text says of step 1, of nodes, and of the confidence target.
loss_at(YoloTiny(), OldCriterion(), step=1).backward()
losses = [loss_at(YoloTiny(), yolo_loss, step) for step in (1, 2)]
assert losses[0].grad_fn is not losses[1].grad_fn, "Each call should have its own node."
torch.manual_seed(0)
near_truth = torch.empty(2, 20, 2, 2).double().uniform_(0.4, 0.8).requires_grad_()
inputs = near_truth, TRUTH[:2, :, 2:4, 4:6].double()
assert not torch.autograd.gradcheck(yolo_loss, inputs, raise_exception=False), (
    "With targets that move, the right gradient should look wrong."
)

# %% [markdown]
# ## What goes wrong today
#
# This Function is in today's style, and raises no error. It has two common mistakes. Can you see them?


# %%
class HastyLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, target, factor):
        ctx.tensors = output, target, factor
        return squared_error(output, target, factor)

    @staticmethod
    def backward(ctx, grad_output):
        return derivative(*ctx.tensors), None, None


for scale in (1, 1000):
    x = torch.tensor([3.0], requires_grad=True)
    (scale * HastyLoss.apply(x, torch.ones(1), torch.ones(1))).backward()
    print(f"{scale} * (x - 1)**2 at x = 3: gradient {x.grad.item():.0f}")

# %% [markdown]
# The second gradient should be 4000. **This `backward` ignores `grad_output`.** That goes unnoticed
# while it is 1. It bites once you weight the loss, average it over several batches, or scale it for
# mixed precision. `gradcheck` tests for it, so this cell is meant to fail.

# %% tags=["raises-exception"]
torch.autograd.gradcheck(HastyLoss.apply, (output, target, factor))

# %% [markdown]
# **It also keeps its tensors as an attribute of `ctx`.** PyTorch checks a tensor's version only if it
# went through `save_for_backward`. Suppose that we refill the target's buffer before the backward
# pass. The right gradient is still 4. (`torch.autograd.grad` returns a gradient, where `backward()`
# would add it to `.grad`.)

# %% tags=["raises-exception"]
for function in (HastyLoss, YoloLoss):
    x, buffer = torch.tensor([3.0], requires_grad=True), torch.ones(1)
    loss = function.apply(x, buffer, torch.ones(1))
    buffer.fill_(5)
    print(function.__name__, torch.autograd.grad(loss, x))

# %% [markdown]
# `HastyLoss` silently points the wrong way. `YoloLoss` raises the in-place error, which is what you
# want. `gradcheck` can't find this mistake, because the write is outside the Function.
#
# ## Train
#
# Every gradient in this run passes through the `backward` that we wrote.

# %%
STEPS = 620
torch.manual_seed(0)
trained = YoloTiny().to(memory_format=torch.channels_last)
optimizer = optim.AdamW(trained.parameters(), fused=True)
schedule = optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, STEPS, max_momentum=0.85)

progress = Progress(STEPS)
for step in progress:
    images, truth = batch(step, size=12)
    loss = yolo_loss(trained(images), truth)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    progress.plot(loss=loss.item())

# %% [markdown]
# We test on digits that the network has never seen. `detect` turns its output into boxes. The score is
# [mean average precision](appendix_boxes_and_anchors.ipynb#mAP), or mAP, from 0 to 1. The baseline
# gives each image the boxes that were found in another.

# %%
test = held_out_scenes()
trained.eval()
with torch.no_grad():
    found = package.detect(torch.cat([trained(part) for part in test.images.split(20)]))

score = mean_average_precision(found, test.objects)
baseline = mean_average_precision(found[::-1], test.objects)
table(["", "mAP"], [["another image's boxes", baseline], ["YOLO-Tiny", score]])
assert score >= 0.85, "The target is 0.85. Did the training run to its end?"

# %% [markdown]
# Browse the predictions. Each found box shows its class and score.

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


# %% tags=["conditions"]
def comparisons():
    output = torch.rand(2, 20, 8, 8, requires_grad=True)
    target, factor = target_and_factor(output, torch.zeros_like(TRUTH[:2]))
    PerImageLoss.apply(output, target, factor).backward()
    assert torch.allclose(output.grad, derivative(output, target, factor), atol=1e-5), (
        "It trains, but the gradient is wrong for a batch in which no image has a digit."
    )


# %% [markdown] tags=["hint"]
# Compare this `backward` with the one in `YoloLoss`. Which of its arguments does it never use? The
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
# ### What else was wrong
#
# Unlike our copy, the asker's `backward` had both of that exercise's mistakes. Their loop built a new optimizer at each
# change of learning rate, which loses its momentum. And their network ended in a ReLU, which passes
# no gradient to a negative input. How many of the outputs that should rise would be stuck?

# %%
torch.manual_seed(0)
clipped = YoloTiny()(SCENES.images[:16]).relu()
should_rise = target_and_factor(clipped, TRUTH[:16])[0] > clipped
print(f"share stuck at 0: {(clipped[should_rise] == 0).float().mean():.2f}")

# %% [markdown]
# Those outputs get no push towards their targets. The paper's last layer has no activation, and neither has ours.
#
# ### Remember
#
# - A `backward` is a vector-Jacobian product, so it must use `grad_output`.
# - `ctx` is the node of one call. Give it tensors with `save_for_backward`, and never keep it.
# - Prove every custom `backward` with `gradcheck`.
#
# Next: [lesson 5](05_yolov3_amp.ipynb), on YOLOv3.
#
# ## More practice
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
# A network might call `Product.apply` in three layers before one `backward()`. Where would PyTorch
# keep the three saved matrices?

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
# **1. A Function turns 5 numbers into 2. How many numbers does its `backward` receive, and return?**
#
# - [x] It receives 2, and returns 5. :: `grad_output` has the shape of the output, and the result
#   has the shape of the input.
# - [ ] It receives 5, and returns 2. :: That is `forward`. The backward pass runs the other way.
# - [ ] It receives 1, and returns 10. :: The Jacobian has 10 numbers, but `backward` returns only a
#   vector's product with it.

# %% [markdown] tags=["quiz"]
# **2. Step 2 raises the second-backward error, but nothing in the graph of its loss is freed. Where
# do you look?**
#
# - [x] At the last line of the traceback, for code that reads another node's saved tensors. :: A
#   custom `backward` can read a node that is not in the loss's graph.
# - [ ] For a missing `zero_grad()`. :: That clears each `.grad`. It neither frees nor keeps a node.
# - [ ] For a write into a saved tensor. :: That raises the other error, about an inplace operation.

# %% [markdown] tags=["quiz"]
# **3. Your Function passes `gradcheck`. What can still be wrong?**
#
# - [ ] Nothing. :: It tests one call, on the inputs that you give it, and nothing else.
# - [ ] It may ignore `grad_output`. :: `gradcheck` tests for that, as `HastyLoss` showed.
# - [x] A tensor on `ctx` may change before `backward` reads it. :: That write comes from the rest of
#   your program, which `gradcheck` never runs. With `save_for_backward`, PyTorch detects it.

# %% [markdown]
# ## Going further
#
# ### Targets and factors
#
# A box is the x and y of its centre, and the square roots of its width and height. The roots make an
# error of one pixel cost more in a small box than in a large one.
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
# ### What `retain_graph=True` computed
#
# For one image in each of three batches, we plot the gradient's size in each cell.

# %%
torch.manual_seed(0)
model, criterion = YoloTiny(), OldCriterion()
scenes, rows = [], {"plain_loss": [], "OldCriterion": []}
for step in (1, 2, 3):
    images, truth = batch(step)
    output = model(images)
    scenes.append(images[1])
    for row, function in zip(rows.values(), (plain_loss, criterion)):
        loss = function(output, truth)
        row.append(torch.autograd.grad(loss, output, retain_graph=True)[0][1])

show(plot_gradients(scenes, rows), alt="Only the right gradient follows the digits.")

# %% [markdown]
# In the top row, the gradient follows the digits. In the bottom row, every step gets step 1's numbers.
#
# ### At full size
#
# The asker's network takes 448×448 colour images. With three boxes per cell and 80 classes, it outputs
# 95 channels. The `meta` device gives us its shapes for free.

# %%
with torch.device("meta"):
    widths = (16, 32, 64, 128, 256, 512, 1024, 256)
    full_size = YoloTiny(widths, pool_after=range(1, 7), channels=3, outputs=95)
    print("output of shape", tuple(full_size(torch.zeros(1, 3, 448, 448)).shape))

print(f"{sum(p.numel() for p in full_size.parameters()):,} parameters")

# %% [markdown]
# The question doesn't show its loss's formula, so ours follows the paper: Redmon, Divvala,
# Girshick and Farhadi, [You Only Look Once](https://arxiv.org/abs/1506.02640) (2016). For more on
# Functions, read [Extending PyTorch](https://docs.pytorch.org/docs/stable/notes/extending.html).

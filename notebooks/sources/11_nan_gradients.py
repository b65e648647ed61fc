# %% [markdown]
# # 11. A finite loss with a NaN gradient
#
# We train a small detector with YOLO's loss. The first loss is an ordinary number. The second is
# **NaN**, "not a number", and so is every loss after it. PyTorch raises no error.
#
# Afterwards you can trace a NaN back to the operation that made it, and you know the usual sources:
# `sqrt` and norms at zero, `torch.where`, a masked softmax, and float16. You need lessons
# [1](01_what_backward_needs.ipynb) and [2](02_hourglass.ipynb). Allow 78 minutes.
# In a hurry? Choose *Run > Run All Cells* and skip to [Break](#Break).

# %%
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torchviz import make_dot

# %%
from autograd_clinic import diagnose, draw
from autograd_clinic.datasets.scenes import held_out_scenes, make_scenes
from autograd_clinic.models.yolo_tiny import encode
from autograd_clinic.teaching import Progress, browse, check, compare, flip_through
from autograd_clinic.teaching import set_up, show, table
from autograd_clinic.teaching.plots.nans import plot_boxes, plot_nans, plot_scales

set_up()

# %% [markdown]
# ## The case
#
# The task is to put a box around each digit. As in [lesson 4](04_yolo_tiny.ipynb), the image is cut
# into 8×8 cells, and a digit belongs to the cell that holds its centre.
#
# The ground truth has five numbers for each cell: the centre's `x` and `y`, the box's width and
# height as shares of the image, and a **confidence** of 1 that says "here is an object". In an
# empty cell, all five are 0.


# %%
def ground_truth(scenes):
    """(N, 5, 8, 8)"""
    truth = encode(scenes.objects)[:, :5]
    truth[:, 2:4] **= 2  # encode gives the square roots of the sizes
    return truth


SCENES = make_scenes(1024, seed=1)
TRUTH = ground_truth(SCENES)
show(
    plot_boxes(SCENES.images[0], TRUTH[0], {}),
    alt="Digits on a noisy canvas, each in its box, under a grid of 8 by 8 cells.",
)

# %% [markdown]
# ## Build
#
# Three convolutions each halve the image, and a fourth lets each cell see more of it. The `head`
# gives five numbers for each cell, and a sigmoid keeps them between 0 and 1.


# %%
class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 8, 5, stride=2, padding=2)
        self.conv2 = nn.Conv2d(8, 16, 3, stride=2, padding=1)
        self.conv3 = nn.Conv2d(16, 32, 3, stride=2, padding=1)
        self.conv4 = nn.Conv2d(32, 32, 3, padding=1)
        self.head = nn.Conv2d(32, 5, 3, padding=1)

    def forward(self, x):
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = F.leaky_relu(conv(x), 0.1)
        return self.head(x).sigmoid()


Detector()(SCENES.images[:16]).shape

# %% [markdown]
# Two pixels of error matter more in a small box than in a large one. So YOLO's loss compares the
# square roots of the sizes. Only cells with an object count, so we multiply by `has_object`, which
# is 1 or 0.
#
# By hand, for two cells that both predict a width of 0.25: the first has a digit of width 0.09, and
# costs $(0.5 - 0.3)^2 = 0.04$. The second is empty, and costs nothing.


# %%
def size_loss(sizes, true_sizes, has_object):
    masked = has_object * sizes
    return (masked.sqrt() - true_sizes.sqrt()).square().sum()


def two_cells():
    sizes = torch.tensor([0.25, 0.25], requires_grad=True)
    return sizes, torch.tensor([0.09, 0.0]), torch.tensor([1.0, 0.0])


size_loss(*two_cells())

# %% [markdown]
# The whole loss adds squared errors for the centre and for the confidence. `loss_at` computes it on
# the batch for one step. The size term is an argument, so that we can try others later.


# %%
def loss_at(model, step, size_loss=size_loss, batch_size=16):
    rows = (step * batch_size + torch.arange(batch_size)) % len(TRUTH)
    output, truth = model(SCENES.images[rows]), TRUTH[rows]
    has_object = truth[:, 4:]
    centre = (has_object * (output[:, :2] - truth[:, :2])).square().sum()
    size = size_loss(output[:, 2:4], truth[:, 2:4], has_object)
    confidence = (output[:, 4:] - has_object).square().sum()
    return (5 * centre + 5 * size + confidence) / batch_size


# %% [markdown]
# ## Break
#
# Here is an ordinary training loop. It is meant to go wrong.

# %%
torch.manual_seed(0)
model = Detector()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(1, 5):
    loss = loss_at(model, step)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.2f}")

# %% [markdown]
# Floating-point arithmetic doesn't raise errors. A result that is too large becomes `inf`, and a
# result that has no meaning becomes `nan`. Any arithmetic on a NaN gives NaN again, **even a
# multiplication by 0**. Most of this lesson follows from the last row of this table.

# %%
zero, inf, nan = torch.tensor([0.0, torch.inf, torch.nan])
results = {"1 / 0": 1 / zero, "0 / 0": zero / zero, "sqrt(-1)": (zero - 1).sqrt()}
results |= {"inf - inf": inf - inf, "0 * inf": 0 * inf, "0 * nan": 0 * nan}
table(["expression", "result"], [[f"`{k}`", v.item()] for k, v in results.items()])

# %% [markdown]
# ## Look

# %% [markdown] tags=["predict"]
# **Predict.** The loss of step 1 was finite, so something in its backward pass or its update went
# wrong. Suppose that one node returned a NaN, for a few of the outputs. Which weights get a NaN
# gradient?
#
# - [ ] A few weights in each layer :: A convolution's weight is used in every cell, and its
#   gradient is a sum over all of them. One NaN in a sum is enough.
# - [x] Every weight that those outputs depend on :: That is some of the head's weights, and all
#   weights of the layers before it.
# - [ ] Only those of the head :: Backward goes on through the head, and takes the NaN with it.

# %% [markdown]
# We start again, and take a picture of all gradients and weights at six moments. One of them is in
# the middle of backward: a hook takes it as soon as the head has its gradient.

# %%
torch.manual_seed(0)
model, moments = Detector(), {}
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def snapshot(caption):
    moments[caption] = plot_nans(model, ["x", "y", "width", "height", "object"])


loss = loss_at(model, step=1)
snapshot(f"Forward 1: the loss is {loss.item():.1f}.")
with model.head.weight.register_post_accumulate_grad_hook(
    lambda _: snapshot("Backward 1 reaches the head.")
):
    loss.backward()
snapshot("Backward 1 goes on through the other layers.")
optimizer.step()
snapshot("Update 1: each weight takes on the NaN of its gradient.")
optimizer.zero_grad()
loss = loss_at(model, step=2)
loss.backward()
snapshot(f"Forward and backward 2: the loss is {loss.item():.1f}.")
optimizer.step()
snapshot("Update 2: every weight is NaN.")
flip_through(moments, still=2)

# %% tags=["claim"]
assert all(parameter.isnan().all() for parameter in model.parameters()), (
    "By now, the NaN should have reached every weight."
)

# %% [markdown]
# Move the slider to watch the NaN spread. A NaN weight never recovers, so after a fix you must
# start again, or load weights that you saved earlier.
#
# The second moment holds a clue. In the head, only the rows for width and height are NaN. So the
# source lies between those two outputs and the loss: in `size_loss`.
#
# ### Follow the gradient with hooks
#
# `tensor.register_hook(function)` calls the function with that tensor's gradient, when backward has
# computed it. We write `size_loss` out for the two cells, with a hook on each tensor.


# %%
def watched(name, tensor):
    tensor.register_hook(lambda gradient: print(f"gradient of {name:7}", gradient))
    return tensor


sizes, true_sizes, has_object = two_cells()
masked = watched("masked", has_object * watched("sizes", sizes))
roots = watched("roots", masked.sqrt())
errors = watched("errors", roots - true_sizes.sqrt())
errors.square().sum().backward()

# %% [markdown]
# The lines come in the order of backward. The gradient of `roots` is finite, and the next one is
# not. The operation between them is the source: `sqrt`.
#
# The derivative of $\sqrt{x}$ is $1 / (2\sqrt{x})$, and by the chain rule the node multiplies the
# incoming gradient by it. The first cell gets $0.4 / (2 \cdot 0.5) = 0.4$. In the empty cell the
# mask has made $x$ exactly 0, so it gets $0 / 0$. The mask then multiplies that NaN by 0, which
# doesn't remove it.
#
# ### The same on the computation graph
#
# torchviz shows the nodes of this loss, and nothing looks wrong with them.

# %%
sizes, true_sizes, has_object = two_cells()
loss = size_loss(sizes, true_sizes, has_object)
show(
    make_dot(loss, params={"sizes": sizes, "loss": loss}),
    alt="A chain from sizes to the loss: Mul, Sqrt, Sub, Pow and Sum.",
)

# %% [markdown]
# A node takes hooks too, and those see both the gradient that it receives and the one that it
# passes on. That needs no change to the loss's code. We write both gradients on each node. Backward
# starts at the loss, so read the picture from the bottom up.


# %%
def short(gradient):
    return "[" + ", ".join(f"{entry + 0:.2g}" for entry in gradient.flatten()) + "]"


def note_gradients(node, notes):
    def hook(passed_on, received):
        given = " and ".join(short(one) for one in passed_on if one is not None)
        notes[node] = f"gets {short(received[0])}, gives {given}"

    if node is not None and node.next_functions:
        node.register_hook(hook)
        for earlier, _ in node.next_functions:
            note_gradients(earlier, notes)


sizes, true_sizes, has_object = two_cells()
loss, notes = size_loss(sizes, true_sizes, has_object), {}
note_gradients(loss.grad_fn, notes)
loss.backward(retain_graph=True)  # so that the picture shows what each node saved
draw({"loss": loss}, params={"sizes": sizes}, notes=notes)

# %% [markdown]
# **Look for the node that gets finite numbers and gives a NaN.** The nodes that backward reaches
# later only pass the NaN on.
#
# ### Anomaly mode
#
# PyTorch can make this check at every node for you. In anomaly mode, backward stops at the first
# node that returns a NaN. Here it is on the real network, where it is meant to fail.

# %% tags=["raises-exception"]
with warnings.catch_warnings(record=True) as caught:
    with torch.autograd.set_detect_anomaly(True):
        loss_at(Detector(), step=1).backward()

# %% [markdown]
# The error names the node. A warning comes with it, which holds the traceback of the forward call
# that made this node. In a notebook it starts with many lines of Jupyter's own, so we caught it.
# Its last line of code is the one that matters.

# %%
lines = str(caught[-1].message).splitlines()
print([line for line in lines if line.startswith("    ")][-1].strip())

# %% [markdown]
# Anomaly mode makes each step slower, so switch it on only to search. It checks only backward, and
# only for NaN: when a NaN comes from the data or the forward pass, or begins as an `inf`, the node
# that it names is not the source.
#
# ## Tempting fixes
#
# People try four remedies: a lower learning rate, clipping, `nan_to_num`, and an epsilon. To judge
# them, we put the loop in a function. `treat` is what we do to the gradients between backward and
# the update.


# %%
def train(steps, size_loss=size_loss, lr=0.01, treat=None):
    model = Detector()
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss_at(model, step, size_loss).backward()
        if treat:
            treat(model)
        optimizer.step()
    return model


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)


def replace_nans(model):
    for parameter in model.parameters():
        parameter.grad.nan_to_num_(nan=0.0)


def epsilon_outside(sizes, true_sizes, has_object):
    roots = (has_object * sizes).sqrt() + 1e-12
    return (roots - true_sizes.sqrt()).square().sum()


# %% [markdown] tags=["predict"]
# **Predict.** Which of the four keeps NaN out of the weights?
#
# - [ ] A lower learning rate :: The update is the rate times the gradient, and any rate times NaN
#   is NaN.
# - [ ] Clipping the gradients :: Clipping divides all gradients by their joint norm, and that norm
#   is NaN.
# - [x] `nan_to_num` on the gradients :: But look in the table at what is left of the gradient.
# - [ ] Adding an epsilon to the square root :: It is added after `sqrt`, which still sees a 0.

# %%
REMEDIES = {
    "as built": {},
    "a learning rate of 1e-9": {"lr": 1e-9},
    "`clip_grad_norm_`": {"treat": clip},
    "`sqrt(x) + 1e-12`": {"size_loss": epsilon_outside},
    "`nan_to_num`": {"treat": replace_nans},
}
rows = []
for name, remedy in REMEDIES.items():
    torch.manual_seed(0)
    model = train(steps=1, **remedy)
    by_output = model.head.bias.grad.tolist()
    finite = all(parameter.isfinite().all() for parameter in model.parameters())
    first_layer = model.conv1.weight.grad.norm().item()
    rows.append([name, "yes" if finite else "no", first_layer, *by_output[2::2]])
gradients = ["gradient of `conv1`", "of the head's width", "of its confidence"]
table(["after one step", "finite weights", *gradients], rows)

# %% tags=["claim"]
assert [row[1] for row in rows] == ["no"] * 4 + ["yes"], (
    "Only the last attempt should leave the weights finite."
)
assert str(rows[2][4]) == "nan" and rows[4][2] == rows[4][3] == 0 < rows[4][4], (
    "Clipping should spread the NaN, and nan_to_num should zero the sizes' gradients."
)

# %% [markdown]
# A lower rate and clipping help when gradients are finite but too large. Here clipping even spreads
# the NaN, to the confidence's gradient, which was fine.
#
# `nan_to_num` is the dangerous one, because it runs. A weight's gradient is a sum over all cells,
# and one NaN makes the whole sum NaN. Replacing that by 0 throws away the good cells too. Only the
# head's weights for `x`, `y` and the confidence can still learn.
#
# Before we repair the loss, the course's `diagnose()` confirms what we found. Unlike anomaly mode,
# it watches the forward pass and the update too.

# %%
with diagnose() as run:
    model = Detector()
    loss_at(model, step=1).backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()

run.findings[0]

# %% [markdown]
# ## Fix
#
# A NaN can't be taken out afterwards. **Keep the bad input away from the operation.** We pick the
# cells with an object first, so that `sqrt` never sees the others.
#
# ```diff
# -    masked = has_object * sizes
# -    return (masked.sqrt() - true_sizes.sqrt()).square().sum()
# +    keep = has_object.expand_as(sizes) == 1
# +    return (sizes[keep].sqrt() - true_sizes[keep].sqrt()).square().sum()
# ```


# %%
def fixed_size_loss(sizes, true_sizes, has_object):
    keep = has_object.expand_as(sizes) == 1
    return (sizes[keep].sqrt() - true_sizes[keep].sqrt()).square().sum()


sizes, true_sizes, has_object = two_cells()
fixed_size_loss(sizes, true_sizes, has_object).backward()
sizes.grad

# %% [markdown]
# That is the 0.4 that we worked out by hand, and 0 for the empty cell. A tiny epsilon works too, if
# it goes **inside** the root. `compare` runs each version beside the fix, from the same seed.


# %%
def epsilon_inside(sizes, true_sizes, has_object):
    roots = (has_object * sizes + 1e-12).sqrt()
    return (roots - true_sizes.sqrt()).square().sum()


compare(
    {
        "`sqrt(x) + 1e-12`": lambda: train(4, epsilon_outside),
        "`nan_to_num`": lambda: train(4, treat=replace_nans),
        "`sqrt(x + 1e-12)`": lambda: train(4, epsilon_inside),
    },
    reference=lambda: train(4, fixed_size_loss),
)

# %% [markdown]
# The real YOLO avoids the question. Its network predicts the square root of the size, so the loss
# takes the root of the ground truth alone, which needs no gradient.
#
# ## Train
#
# We train two detectors from the same start: one with the fix, and one with `nan_to_num`.

# %%
STEPS = 400
torch.manual_seed(0)
fixed, patched = Detector(), Detector()
patched.load_state_dict(fixed.state_dict())
optimizer = torch.optim.Adam([*fixed.parameters(), *patched.parameters()], lr=3e-3)

progress = Progress(STEPS)
for step in progress:
    losses = loss_at(fixed, step, fixed_size_loss), loss_at(patched, step)
    optimizer.zero_grad()
    sum(losses).backward()
    replace_nans(patched)
    optimizer.step()
    progress.plot(fixed=losses[0].item(), with_nan_to_num=losses[1].item())

# %% [markdown]
# Both losses fall, so the second curve alone would not warn you. On held-out scenes, we measure how
# far off the widths and heights are. As a baseline, we give every digit the average size.

# %%
test = held_out_scenes()
test_truth = ground_truth(test)
with torch.no_grad():
    outputs = {"nan_to_num": patched(test.images), "fixed": fixed(test.images)}

has_digit = test_truth[:, 4] == 1


def digit_sizes(output):
    """(N, 5, 8, 8) -> (digits, 2), in pixels"""
    return 64 * output.movedim(1, -1)[has_digit][:, 2:4]


guesses = {"average size": digit_sizes(test_truth).mean(dim=0)}
guesses |= {name: digit_sizes(output) for name, output in outputs.items()}
off = {name: (g - digit_sizes(test_truth)).abs().mean() for name, g in guesses.items()}
table(["", "error of the size, in pixels"], [[k, v.item()] for k, v in off.items()])
assert off["fixed"] < 3, "The target is 3. Did the training run to its end?"
assert off["fixed"] < off["average size"] < off["nan_to_num"], (
    "The fix should beat the average size, and nan_to_num should not."
)

# %% [markdown]
# With `nan_to_num`, the sizes were never trained, and are worse than the baseline. Browse the boxes
# that each detector predicts in the cells that hold a digit.

# %%
scenes = has_digit.flatten(1).any(dim=1).nonzero()[:24, 0]


def plot_scene(index):
    i = scenes[index]
    found = {name: output[i] for name, output in outputs.items()}
    return plot_boxes(test.images[i], test_truth[i], found)


browse(
    len(scenes), plot_scene, alt="A scene's true boxes, and those of both detectors."
)

# %% [markdown]
# ## Three more sources
#
# ### A norm at zero
#
# A distance is a square root too. It is 0 when two points are equal, as on the diagonal of a
# distance matrix. We try four expressions on the vector `[0, 0]`.


# %%
def value_and_gradient(function, values):
    x = torch.tensor(values, requires_grad=True)
    y = function(x).sum()
    y.backward()
    return [f"{y.item():.3g}", short(x.grad)]


norms = {
    "`x.square().sum().sqrt()`": lambda x: x.square().sum().sqrt(),
    "`x.norm()`": lambda x: x.norm(),
    "`x / x.norm()`": lambda x: x / x.norm(),
    "`F.normalize(x, dim=0)`": lambda x: F.normalize(x, dim=0),
}
rows = [[name, *value_and_gradient(f, [0.0, 0.0])] for name, f in norms.items()]
table(["", "value", "gradient"], rows)

# %% [markdown]
# The built-in norm defines its gradient at zero to be 0, so prefer it to your own. Dividing by it
# is $0 / 0$ in the forward pass. `F.normalize` divides by at least `eps=1e-12`, which is finite but
# gives a huge gradient. If your vectors can be zero, pass it a larger `eps`.
#
# ### The branch that `torch.where` didn't take
#
# Softplus is $\log(1 + e^x)$. For a large $x$, `exp` overflows to `inf`, while the true result is
# almost exactly $x$. So this version returns $x$ above 20.


# %%
def softplus(x):
    return torch.where(x > 20, x, torch.log(1 + x.exp()))


softplus(torch.tensor([0.0, 100.0]))

# %% [markdown] tags=["predict"]
# **Predict.** Both values are right, but the gradient at $x = 100$ is NaN. Which node makes it?
#
# - [ ] That of `where` :: It passes 1 to the branch that was taken, and 0 to the other.
# - [ ] That of `log` :: It divides a gradient of 0 by its saved `inf`, which gives 0.
# - [x] That of `exp` :: It receives a gradient of 0, and multiplies that by its saved `inf`.

# %%
x = torch.tensor([0.0, 100.0], requires_grad=True)
y, notes = softplus(x), {}
note_gradients(y.grad_fn, notes)
y.backward(torch.ones(2), retain_graph=True)
print("gradient of x:", x.grad)
draw({"y": y}, params={"x": x}, notes=notes)

# %% [markdown]
# `torch.where` is not an `if`. Both branches are computed for every entry, and both are in the
# graph. The branch that wasn't taken gets a gradient of 0, and at `ExpBackward0` that becomes
# `0 * inf`.
#
# The fix is the same as before: keep the bad input away from the operation. The unused branch may
# compute anything, as long as it and its derivative are finite.


# %%
def safe_softplus(x):
    return torch.where(x > 20, x, torch.log(1 + x.clamp(max=20).exp()))


versions = {
    "as written": softplus,
    "clamped": safe_softplus,
    "`F.softplus`": F.softplus,
}
rows = [[name, *value_and_gradient(f, [100.0])] for name, f in versions.items()]
table(["at 100", "value", "gradient"], rows)

# %% [markdown]
# ### A softmax row that is fully masked
#
# Attention hides padding by adding `-inf` to its scores, which softmax turns into a weight of 0. In
# this batch the second sequence is empty, so its whole row is hidden.

# %%
PADDING = torch.tensor([[False, False, True], [True, True, True]])


def attention(scores, hidden=PADDING):
    return (scores + torch.where(hidden, -torch.inf, 0.0)).softmax(dim=1)


attention(torch.zeros(2, 3))

# %% [markdown] tags=["predict"]
# **Predict.** Softmax divides by the sum of the row's exponentials. In the second row that is
# $0 / 0$. We leave that row out, and compute the loss from the first row alone. Is the gradient
# finite?
#
# - [ ] Yes, because the loss doesn't depend on the second row :: That gives the row a gradient of
#   0. The softmax node still runs on the whole batch.
# - [x] No, although the loss is finite :: Softmax saved its output, and multiplies the second row's
#   gradient of 0 by that NaN.
# - [ ] No, and the loss is NaN too :: Indexing does keep the NaN out of the loss.

# %%
unhidden = PADDING & ~PADDING.all(dim=1, keepdim=True)
versions = {
    "drop the row afterwards": lambda s: attention(s)[0, 0],
    "`nan_to_num` on the weights": lambda s: attention(s).nan_to_num()[:, 0],
    "hide nothing in the empty row": lambda s: attention(s, unhidden)[0, 0],
}
zeros = [[0.0] * 3] * 2
rows = [[name, *value_and_gradient(f, zeros)] for name, f in versions.items()]
table(["", "loss", "gradient of the six scores"], rows)

# %% tags=["claim"]
assert ["nan" in row[2] for row in rows] == [True, True, False], (
    "Only the last way should give a gradient with no NaN."
)

# %% [markdown]
# Once more, cleaning the output afterwards repairs only the forward pass. Give softmax at least one
# visible entry in each row, and then leave the empty rows out of the loss.
#
# `diagnose()` tells the last two sources apart: the NaN of `torch.where` began in backward, and
# that of the softmax in the forward pass. It reports a NaN only if it reaches a weight, so we make
# an update.


# %%
def diagnose_one_update(function, values):
    weight = torch.tensor(values, requires_grad=True)
    with diagnose() as run:
        function(weight)[0].sum().backward()
        torch.optim.SGD([weight], lr=0.1).step()
    return [run.findings[0].cause, f"`{run.findings[0].culprit.source}`"]


rows = [diagnose_one_update(softplus, [100.0]), diagnose_one_update(attention, zeros)]
table(["cause", "culprit"], rows)

# %% [markdown]
# ## Overflow in float16
#
# Mixed precision, the subject of [lesson 5](05_yolov3_amp.ipynb), computes much of the network in
# float16. Its largest number is 65,504, and it rounds very small numbers to 0. bfloat16 has fewer
# digits, and about the range of float32.

# %%
numbers = torch.tensor([320.0 * 320.0, 1e-8])
rows = [
    [str(dtype), *(f"{number:.3g}" for number in numbers.to(dtype))]
    for dtype in (torch.float32, torch.float16, torch.bfloat16)
]
table(["", "the area of a 320×320 box", "an epsilon of 1e-8"], rows)

# %% [markdown]
# `GradScaler` keeps small gradients from being rounded to 0. It multiplies the loss by a large
# **scale** before backward, and divides the gradients by it before the update. If a gradient is
# then `inf` or NaN, it skips the update and halves the scale. This loop records the scale.


# %%
def scales_in_float16(size_loss, steps=16):
    torch.manual_seed(0)
    model, scaler = Detector(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scales = [scaler.get_scale()]
    for step in range(steps):
        with torch.autocast("cpu", torch.float16):
            loss = loss_at(model, step, size_loss, batch_size=2)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


# %% [markdown]
# We run it with the fixed loss, with our `sqrt` at 0, and with a loss that computes each box's area
# in the pixels of a 640×640 photo, as code for overlaps often does. The untrained network predicts
# boxes of about 320×320. A fourth run computes those areas in float32.


# %%
def area_loss(sizes, true_sizes, has_object):
    width, height = (640 * sizes).split(1, dim=1)
    areas = width * height
    errors = areas / 640 / 640 - true_sizes.prod(dim=1, keepdim=True)
    return (has_object * errors).square().sum()


def area_loss_in_float32(sizes, true_sizes, has_object):
    return area_loss(sizes.float(), true_sizes, has_object)


# %% [markdown] tags=["predict"]
# **Predict.** What does the scaler do about the `sqrt` at 0?
#
# - [ ] It finds a scale at which the gradient is finite :: $0 / 0$ is NaN at every scale.
# - [ ] It lets the NaN into the weights :: It checks the gradients before each update.
# - [x] It skips every update, and says nothing :: The weights stay finite, the loss stays finite,
#   and nothing is learned.

# %%
cases = {
    "fixed loss": fixed_size_loss,
    "sqrt at 0": size_loss,
    "area in float16": area_loss,
    "area in float32": area_loss_in_float32,
}
runs = {}
for index in Progress(len(cases)):
    name = list(cases)[index]
    runs[name] = scales_in_float16(cases[name])
show(
    plot_scales(runs), alt="The scale at each step of four runs, and the steps skipped."
)

# %% tags=["claim"]
halvings = [torch.tensor(s[0] / s[-1]).log2().round() for s in runs.values()]
assert (
    halvings[1] == halvings[2] == 16 and 0 < halvings[0] < 8 and 0 < halvings[3] < 8
), "Two of the runs should halve the scale at every step, and the others a few times."

# %% [markdown]
# In the first run the scale starts too high, and the scaled gradients overflow. The scaler lowers
# it until they fit. A few skipped steps are normal. The scaler cures no other overflow.
#
# The scale doesn't touch the forward pass, so it can't help an area that is already `inf` there.
# Compute such things in float32, as the last run does. And log `scaler.get_scale()`: **a scale that
# keeps falling means a NaN or an `inf` that the scaler is hiding.**
#
# `diagnose()` lets a few skipped steps pass. When they don't stop, it names the line.

# %%
with diagnose() as run:
    scales_in_float16(area_loss, steps=30)

run.findings[0]

# %% [markdown]
# ## Practice
#
# ### Exercise 1: predict (2 minutes)
#
# This function takes four square roots, and uses only the last. How many entries of the gradient
# are NaN? Replace `...` with your answer, and run both cells.


# %% tags=["exercise"]
def count_nans():
    x = torch.tensor([-1.0, 0.0, 1.0, 4.0], requires_grad=True)
    x.sqrt()[3].backward()
    return x.grad.isnan().sum().item()


nans_in_the_gradient = ...

# %%
check("11.1")

# %% [markdown] tags=["hint"]
# The `sqrt` node runs on all four entries. Which gradient does it receive for the unused ones?

# %% [markdown] tags=["hint"]
# It receives `[0, 0, 0, 1]`, and divides each entry by twice the root that it saved.

# %% [markdown] tags=["solution"]
# ```diff
# -nans_in_the_gradient = ...
# +nans_in_the_gradient = 2
# ```
# The first entry is `0 / nan`, and the second is `0 / 0`. Indexing before the root, as in
# `x[3].sqrt()`, gives no NaN.

# %% [markdown] tags=["tempting"]
# ```diff
# -nans_in_the_gradient = ...
# +nans_in_the_gradient = 0
# ```
# The unused entries get a gradient of 0, but the `sqrt` node still divides that by something.

# %% [markdown] tags=["tempting"]
# ```diff
# -nans_in_the_gradient = ...
# +nans_in_the_gradient = 1
# ```
# One root is NaN in the forward pass. Another is finite there, and has no finite derivative.

# %% [markdown]
# ### Exercise 2: repair (5 minutes)
#
# This loss pulls the embeddings of equal labels together, and pushes the others apart. It is finite
# at step 1, and NaN at step 2. Make the gradient finite, and keep the loss as it is.


# %% tags=["exercise"]
def contrastive_loss(points, labels):
    differences = points[:, None] - points[None, :]
    distances = differences.square().sum(dim=2).sqrt()
    same = labels[:, None] == labels[None, :]
    return torch.where(same, distances, F.relu(1 - distances)).mean()


def train_embedding():
    model = nn.Linear(6, 3)
    inputs, labels = torch.randn(12, 6), torch.tensor([0, 1, 2] * 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        contrastive_loss(model(inputs), labels).backward()
        optimizer.step()


# %%
check("11.2")


# %% tags=["conditions"]
def remark():
    points = torch.tensor([[1.0, 2, 3], [1, 2, 3], [0, 1, 0]], requires_grad=True)
    contrastive_loss(points, torch.tensor([0, 0, 1])).backward()
    return "But two equal points would still give a NaN gradient." * bool(
        points.grad.isnan().any()
    )


# %% [markdown] tags=["hint"]
# Call `train_embedding()` in anomaly mode. Which node returns the first NaN?

# %% [markdown] tags=["hint"]
# How far is each point from itself?

# %% [markdown] tags=["solution"]
# ```diff
# -    distances = differences.square().sum(dim=2).sqrt()
# +    distances = differences.norm(dim=2)
# ```
# The diagonal of the matrix is 0. There `sqrt` gives an infinite gradient, and `square` multiplies
# that by 0. The built-in norm gives 0 instead. An epsilon inside the root works too.

# %% [markdown] tags=["also-right"]
# ```diff
# -    distances = differences.square().sum(dim=2).sqrt()
# +    distances = (differences.square().sum(dim=2) + 1e-8).sqrt()
# ```

# %% [markdown] tags=["also-right"]
# ```diff
# -    distances = differences.square().sum(dim=2).sqrt()
# +    distances = torch.cdist(points, points)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -    distances = differences.square().sum(dim=2).sqrt()
# +    distances = differences.square().sum(dim=2).sqrt() + 1e-8
# ```
# `sqrt` still sees the zeros on the diagonal. An epsilon or a mask after it comes too late.

# %% [markdown] tags=["tempting"]
# ```diff
# -    distances = differences.square().sum(dim=2).sqrt()
# +    distances = differences.square().sum(dim=2)
# ```
# The NaN is gone, but squared distances make a different loss.

# %% [markdown]
# ### Exercise 3: repair (5 minutes)
#
# This activation is $x$ up to 1, and grows like a square root above that. Its output is always
# finite. Make its gradient finite and right at every $x$, with the same output.


# %% tags=["exercise", "any-layers"]
def soft_limit(x):
    return torch.where(x > 1, 2 * x.sqrt() - 1, x)


def train_limited():
    first, second = nn.Linear(4, 8), nn.Linear(8, 1)
    inputs, targets = 3 * torch.randn(16, 4), torch.randn(16, 1)
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.05)
    for _ in range(4):
        optimizer.zero_grad()
        F.mse_loss(second(soft_limit(first(inputs))), targets).backward()
        optimizer.step()


# %%
check("11.3")


# %% tags=["conditions"]
def comparisons():
    for value, output, slope in [(-4, -4, 1), (0, 0, 1), (1, 1, 1), (4, 3, 0.5)]:
        x = torch.tensor([[float(value)]], requires_grad=True)
        y = soft_limit(x * 1)
        y.sum().backward()
        yield f"at x = {value}, the output", y.item(), output
        yield f"at x = {value}, the gradient", x.grad.item(), slope


# %% [markdown] tags=["hint"]
# For which entries is `x.sqrt()` computed? Which of them are used?

# %% [markdown] tags=["hint"]
# Give `sqrt` an input that equals `x` above 1, and is harmless everywhere else.

# %% [markdown] tags=["solution"]
# ```diff
# -    return torch.where(x > 1, 2 * x.sqrt() - 1, x)
# +    return torch.where(x > 1, 2 * x.clamp(min=1).sqrt() - 1, x)
# ```
# The root of a negative entry is NaN. `torch.where` hid that from the output, but not from
# backward. With the clamp, the unused branch takes the root of 1.

# %% [markdown] tags=["also-right"]
# ```diff
# -    return torch.where(x > 1, 2 * x.sqrt() - 1, x)
# +    safe = torch.where(x > 1, x, 1.0)
# +    return torch.where(x > 1, 2 * safe.sqrt() - 1, x)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -    return torch.where(x > 1, 2 * x.sqrt() - 1, x)
# +    return torch.where(x > 1, 2 * x.sqrt().nan_to_num() - 1, x)
# ```
# `sqrt` still gets negative entries, and its node divides by the NaN that it saved.

# %% [markdown] tags=["tempting"]
# ```diff
# -    return torch.where(x > 1, 2 * x.sqrt() - 1, x)
# +    return torch.where(x > 1, 2 * x.detach().sqrt() - 1, x)
# ```
# The NaN is gone, but so is the gradient of every entry above 1.

# %% [markdown]
# ### Exercise 4: find the fault (8 minutes)
#
# This model pools each sequence with attention. It trains well for two steps. At step 3 the loss is
# still finite, and the gradient is not. Find out what is special about that batch, and repair it.


# %% tags=["exercise"]
def pooled_loss(score, readout, tokens, lengths):
    hidden = torch.arange(5) >= lengths[:, None]
    weights = score(tokens)[..., 0].masked_fill(hidden, -torch.inf).softmax(dim=1)
    answers = (weights * readout(tokens)[..., 0]).sum(dim=1)
    return (answers[lengths > 0] - 1).square().mean()


def train_pooling():
    score, readout = nn.Linear(4, 1, bias=False), nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*score.parameters(), *readout.parameters()], lr=0.1)
    for lengths in torch.tensor([[5, 2, 3], [1, 4, 4], [3, 0, 2], [2, 5, 1]]):
        optimizer.zero_grad()
        pooled_loss(score, readout, torch.randn(3, 5, 4), lengths).backward()
        optimizer.step()


# %%
check("11.4")


# %% tags=["conditions"]
def remark():
    try:
        with torch.autograd.detect_anomaly():
            train_pooling()
    except RuntimeError:
        return (
            "But anomaly mode still finds a NaN in your backward pass. Cleaning up after a softmax "
            "usually comes too late. It works here only because the mask's own backward sets the "
            "gradient of each hidden score to 0, and in the NaN row every score is hidden. "
            "With a mask that is added to the scores, the NaN would reach the weights."
        )
    return ""


# %% [markdown] tags=["hint"]
# Print `weights` at step 3. The loss leaves one row out. Does backward?

# %% [markdown] tags=["hint"]
# The multiplication saved `weights`, to compute the gradient of `readout`. Make sure that no row of
# `weights` is NaN in the first place.

# %% [markdown] tags=["solution"]
# ```diff
# -    hidden = torch.arange(5) >= lengths[:, None]
# +    hidden = torch.arange(5) >= lengths[:, None].clamp(min=1)
# ```
# The empty sequence had a fully masked row. Now it shows one token of padding to softmax, and the
# loss leaves its answer out as before. Dropping the empty sequences first is right too.

# %% [markdown] tags=["also-right"]
# ```diff
# +    tokens, lengths = tokens[lengths > 0], lengths[lengths > 0]
#      hidden = torch.arange(5) >= lengths[:, None]
# ```

# %% [markdown] tags=["also-right"]
# ```diff
# -    weights = score(tokens)[..., 0].masked_fill(hidden, -torch.inf).softmax(dim=1)
# +    weights = score(tokens)[..., 0].masked_fill(hidden, -1e9).softmax(dim=1)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -    return (answers[lengths > 0] - 1).square().mean()
# +    return (answers.nan_to_num()[lengths > 0] - 1).square().mean()
# ```
# One row of `weights` is still NaN when the multiplication saves it. Nothing that comes after the
# multiplication can undo that.

# %% [markdown] tags=["tempting"]
# ```diff
# -    weights = score(tokens)[..., 0].masked_fill(hidden, -torch.inf).softmax(dim=1)
# +    weights = score(tokens)[..., 0].masked_fill(hidden, 0).softmax(dim=1)
# ```
# A score of 0 hides nothing: softmax now gives weight to the padding.

# %% [markdown]
# ### Quiz
#
# Click the answer that you think is right.

# %% [markdown] tags=["quiz"]
# **1. The loss is first NaN at step 5,000. Where do you look?**
#
# - [ ] Only at the forward pass of step 5,000. :: First check whether the weights were already NaN
#   when it began.
# - [x] At the weights first, and if they are NaN, at the gradients of step 4,999. :: A NaN gradient
#   shows in the loss one step late. If the weights are finite, check the batch and the forward
#   pass.
# - [ ] At the learning rate. :: That is a suspect if the loss grew first. It does nothing about
#   `0 / 0`.

# %% [markdown] tags=["quiz"]
# **2. Some entries of `p` are 0. Which expression has a finite gradient?**
#
# - [ ] `(p > 0) * p.log()` :: `log` still sees the zeros, and even the value is `0 * -inf`.
# - [ ] `torch.where(p > 0, p.log(), 0)` :: The value is finite. But the node of `log` divides a
#   gradient of 0 by 0.
# - [x] `p[p > 0].log()` :: The zeros never reach `log`.

# %% [markdown] tags=["quiz"]
# **3. With `GradScaler`, the loss is finite and never falls. The scale is 1e-20. What is going
# on?**
#
# - [x] The gradients are not finite at any scale, so every update is skipped. :: Run one step in
#   float32 and in anomaly mode to find the node.
# - [ ] The scaler is still searching for the right scale. :: That takes a few steps, and ends far
#   above 1e-20.
# - [ ] The gradients are too small for float16. :: The scaler lowers its scale only when it finds
#   `inf` or NaN.

# %% [markdown]
# ### Remember
#
# - A finite loss can have a NaN gradient. Find the first node that gets finite numbers and gives a
#   NaN, with hooks or with anomaly mode.
# - A mask, `torch.where` or `nan_to_num` after the operation comes too late, because `0 * nan` is
#   NaN. Keep the bad input away from the operation.
# - A lower rate, clipping and `GradScaler` help with gradients that are too large. None of them
#   cures `0 / 0`.
#
# Next: [12. Weights that never move](12_weights_that_never_move.ipynb).
#
# ## Going further
#
# ### Stop before the weights are lost
#
# If your loop clips its gradients, one argument makes it stop at the first that is not finite. The
# weights and the batch are then still there to examine. This cell is meant to fail.

# %% tags=["raises-exception"]
model = Detector()
loss_at(model, step=1).backward()
nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0, error_if_nonfinite=True)

# %% [markdown]
# With `GradScaler`, call `scaler.unscale_(optimizer)` before you clip. Otherwise you clip gradients
# that are still multiplied by the scale, and the weights hardly move.
#
# ### A NaN from the update
#
# Adam divides by the size of recent gradients plus an epsilon of 1e-8. In float16 that epsilon is
# 0. So after `model.half()`, a gradient of 0 gives $0 / 0$, with a finite loss and a finite
# gradient. Keep the weights in float32, and let `autocast` choose where to use float16.

# %%
for dtype in (torch.float32, torch.float16):
    weight = torch.ones(2, dtype=dtype, requires_grad=True)
    weight[0].backward()
    torch.optim.Adam([weight], lr=0.5).step()
    print(f"{dtype}: gradient {weight.grad.tolist()}, weight {weight.tolist()}")

# %% [markdown]
# To read on: PyTorch's notes on
# [autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html) say which gradient
# an operation returns where it has no derivative.

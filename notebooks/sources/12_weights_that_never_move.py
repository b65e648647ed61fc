# %% [markdown]
# # 12. Weights that never move
#
# We build an autoencoder for handwritten digits. Its loss falls, PyTorch raises no error, and it
# turns every digit into the same blur. Some of its layers are not learning.
#
# Afterwards you can follow any weight from the loss to its update, and say at which link the chain
# breaks. You need lessons [1](01_what_backward_needs.ipynb) and [2](02_hourglass.ipynb).
# Allow 78 minutes. In a hurry? Choose *Run > Run All Cells* and skip to
# [Break](#Break).

# %%
from collections import OrderedDict
from copy import deepcopy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.distributions import Normal, kl_divergence
from torchviz import make_dot

# %%
from autograd_clinic import diagnose, draw
from autograd_clinic.teaching import Progress, check, diagram
from autograd_clinic.teaching import set_up, show, table
from autograd_clinic.teaching.plots.updates import plot_digits, plot_updates

set_up()

# %% [markdown]
# ## The case
#
# We use scikit-learn's digits, which have 8×8 pixels. An **autoencoder** squeezes those 64 numbers
# into a **code** of 8, and must rebuild the image from the code alone. We train on 1,500 digits,
# and hold out the rest.

# %%
IMAGES = torch.tensor(load_digits().data, dtype=torch.float32) / 16
LABELS = torch.tensor(load_digits().target, dtype=torch.long)
HELD_OUT = slice(1500, None)


def batch(step, size=64):
    rows = (step * size + torch.arange(size)) % 1500
    return IMAGES[rows], LABELS[rows]


show(plot_digits({"digits": IMAGES[:10]}), alt="Handwritten digits from 0 to 9.")

# %% [markdown]
# ## Build
#
# Ours is a *variational* autoencoder, or VAE. Its encoder gives a mean and a standard deviation for
# each number of the code. The code is drawn at random from that normal distribution, and the
# decoder turns it into pixels.


# %%
class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(64, 64)
        self.to_code = nn.Linear(64, 2 * 8)
        self.hidden = [nn.Linear(8, 32), nn.Linear(32, 32)]
        self.to_pixels = nn.Linear(32, 64)

    def pick(self, distribution):
        return distribution.sample()

    def forward(self, images):
        mean, log_std = self.to_code(self.encoder(images).tanh()).chunk(2, dim=1)
        distribution = Normal(mean, log_std.exp())
        x = self.pick(distribution)
        for layer in self.hidden:
            x = F.relu(layer(x))
        return self.to_pixels(x).sigmoid(), distribution


VAE()(IMAGES[:10])[0].shape

# %% [markdown]
# The loss has two terms. The **reconstruction** term is the squared error of the pixels. The **KL**
# term is a penalty that pulls each distribution towards a mean of 0 and a standard deviation of 1.


# %%
def loss_terms(model, images):
    pixels, distribution = model(images)
    reconstruction = (pixels - images).square().sum(dim=1).mean()
    kl = kl_divergence(distribution, Normal(0, 1)).sum(dim=1).mean()
    return reconstruction, 0.1 * kl


def train_step(model, optimizer, step):
    loss = sum(loss_terms(model, batch(step)[0]))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


# %% [markdown]
# ## Break
#
# `start` makes a model and its optimizer, always from the same seed. The training is meant to go
# wrong.


# %%
def start(model_class, lr=0.005):
    torch.manual_seed(0)
    model = model_class()
    return model, torch.optim.Adam(model.parameters(), lr)


broken, optimizer = start(VAE)
progress = Progress(600)
for step in progress:
    progress.plot(loss=train_step(broken, optimizer, step).item())

# %% [markdown]
# The loss falls by more than half, and levels off. That looks like a model that has converged,
# until we look at its output.

# %%
digits = IMAGES[HELD_OUT][:10]
show(
    plot_digits({"held-out digits": digits, "rebuilt": broken(digits)[0]}),
    alt="Ten different digits, and under each the same grey blur.",
)

# %% [markdown]
# ## Look
#
# A loss curve is one number for the whole network. We want two numbers for each layer: the size of
# its gradient, and the size of its **update**, which is how far its weight moved in that step. We
# train again and record both.


# %%
def weights_of(model):
    layers = [model.encoder, model.to_code, *model.hidden, model.to_pixels]
    names = ["encoder", "to_code", "hidden[0]", "hidden[1]", "to_pixels"]
    return {name: layer.weight for name, layer in zip(names, layers)}


def record(model, optimizer, steps=600):
    weights = weights_of(model)
    history = {name: [] for name in weights}
    for step in Progress(steps):
        before = {name: weight.detach().clone() for name, weight in weights.items()}
        train_step(model, optimizer, step)
        for name, weight in weights.items():
            update = weight.detach() - before[name]
            history[name].append((weight.grad.norm().item(), update.norm().item()))
    return history


history = record(*start(VAE))
show(plot_updates(history), alt="The gradient and update of five layers, step by step.")

# %% tags=["claim"]
assert not any(update for _, update in history["hidden[0]"] + history["hidden[1]"]), (
    "The two hidden layers should never move."
)
assert history["hidden[1]"][-1][0] > 10 * history["hidden[1]"][0][0], (
    "The hidden layers' gradients should grow, since nothing clears them."
)
assert history["encoder"][-1][0] < history["encoder"][0][0] / 30, (
    "The encoder's gradient should fade away."
)

# %% [markdown]
# Two things are odd. The two `hidden` layers have large gradients, and never move. And the
# gradients of `encoder` and `to_code` fade away, although those layers have learned nothing useful.
#
# ### Four questions
#
# Between the loss and a weight's update there are four links, and each can break without an error.

# %%
diagram(
    [
        "loss",
        "1. Is the weight\nin the graph?",
        "2. Does it get\na gradient?",
        "3. Does the\noptimizer hold it?",
        "4. Is it\nstepped?",
        "update",
    ],
    alt="From the loss to the update: in the graph, a gradient, held, stepped.",
)

# %% [markdown]
# We follow one healthy weight through all four, in plain PyTorch.
#
# **1. Is it in the computation graph?** Each node lists the nodes before it in `next_functions`. A
# path ends at an `AccumulateGrad` node, whose `variable` is a leaf, such as a weight.


# %%
def in_graph(weight, loss):
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return any(getattr(node, "variable", None) is weight for node in seen)


model, _ = start(VAE)
in_graph(model.to_pixels.weight, sum(loss_terms(model, batch(0)[0])))

# %% [markdown]
# **2. Does it get a gradient?** Look at `.grad` just before the step. `None` means that no backward
# has reached the weight since it was cleared. All zeros mean that backward reached it, and the
# derivative was 0 on the way, as behind `round` or a ReLU that is never active.
#
# **3. Does the optimizer hold it?** An optimizer knows nothing about the model or the graph. It has
# lists of tensors in `param_groups`, filled when it was made.


# %%
def has_gradient(weight):
    return weight.grad is not None and bool(weight.grad.any())


def is_held(weight, optimizer):
    return any(weight is p for group in optimizer.param_groups for p in group["params"])


# %% [markdown]
# **4. Is it stepped?** Copy the weight, take the step, and compare. With plain SGD we can check the
# update by hand: it should be minus the learning rate times the gradient.

# %%
model, _ = start(VAE)
weight, optimizer = model.to_pixels.weight, torch.optim.SGD(model.parameters(), lr=0.1)
before = weight.detach().clone()
train_step(model, optimizer, step=0)

print("has a gradient:", has_gradient(weight), "  held:", is_held(weight, optimizer))
print(f"gradient of one entry: {weight.grad[0, 0]:.5f}")
print(f"that entry moved by:  {weight[0, 0] - before[0, 0]:.5f}")

# %% [markdown]
# `examine` takes one step, and asks all four questions of each weight. In each row, look for the
# first "no".


# %%
def examine(weights, optimizer, take_step):
    before = {name: weight.detach().clone() for name, weight in weights.items()}
    loss, rows = take_step(), []
    for name, w in weights.items():
        moved = not torch.equal(w, before[name])
        answers = in_graph(w, loss), has_gradient(w), is_held(w, optimizer), moved
        rows.append([f"`{name}`", *("yes" if answer else "no" for answer in answers)])
    table(["", "1. in the graph", "2. gradient", "3. held", "4. stepped"], rows)


# %% [markdown] tags=["predict"]
# **Predict.** At which question do the `hidden` layers fail first?
#
# - [ ] 1: they are not in the graph :: The graph records every operation on a tensor that requires
#   grad, wherever that tensor is stored.
# - [ ] 2: they get no gradient :: The picture above shows that they do.
# - [x] 3: the optimizer doesn't hold them :: It was given `model.parameters()`. Reread how `hidden`
#   is stored.
# - [ ] 4: the optimizer holds them, and its step is 0 :: The other layers move, and all share one
#   learning rate.

# %%
model, optimizer = start(VAE)
examine(weights_of(model), optimizer, lambda: train_step(model, optimizer, step=0))

# %% [markdown]
# ### Fault 1: layers that are not registered
#
# The optimizer holds what `model.parameters()` gave it. Here is that list.

# %%
[name for name, _ in VAE().named_parameters()]

# %% [markdown]
# When you assign a module or an `nn.Parameter` to an attribute, `nn.Module` **registers** it. It
# does not look inside a plain list or dictionary. So `hidden` takes part in the forward pass and
# gets gradients, but `parameters()` leaves it out.
#
# The optimizer doesn't step these layers, and its `zero_grad()` doesn't clear them. That is why
# their gradients grow in the picture.
#
# ### Fault 2: a gradient from the wrong place
#
# The encoder passes all four questions. But our loss has two terms, and one of them is enough to
# give a weight some gradient. So we ask question 1 for each term separately.

# %% [markdown] tags=["predict"]
# **Predict.** Which terms have the encoder in their graph?
#
# - [ ] Both :: They should. But then the encoder would be rewarded for useful codes.
# - [ ] Only the reconstruction term :: The KL term is computed straight from the encoder's output.
# - [x] Only the KL term :: Something between the encoder and the pixels cuts the graph.

# %%
model, _ = start(VAE)
reconstruction, kl = loss_terms(model, batch(0)[0])
print("reconstruction:", in_graph(model.encoder.weight, reconstruction))
print("KL:            ", in_graph(model.encoder.weight, kl))
draw({"reconstruction": reconstruction, "KL": kl}, params=model)

# %% [markdown]
# There are two separate graphs. The reconstruction's graph begins with the unregistered layers, so
# the cut is at the code: in `distribution.sample()`. The encoder is trained by the KL term alone,
# which asks for the same distribution for every image. Once the encoder outputs that distribution,
# its gradient fades, and the code is pure noise.
#
# `sample()` draws its numbers under `no_grad`. `rsample()` draws plain noise, and then computes
# `mean + std * noise` with ordinary operations. This is known as the **reparameterization trick**.

# %%
mean = torch.tensor(2.0, requires_grad=True)
std = torch.tensor(0.5, requires_grad=True)
torch.manual_seed(0)
print("sample(): ", repr(Normal(mean, std).sample()))

torch.manual_seed(0)
code = Normal(mean, std).rsample()
print("rsample():", repr(code))
code.backward()
print(f"gradient of mean: {mean.grad:.2f}, of std: {std.grad:.2f}, which is the noise")
show(
    make_dot(code, params={"mean": mean, "std": std, "code": code}),
    alt="The graph of rsample: std is multiplied by the noise, and added to mean.",
)

# %% [markdown]
# Both give the same number, and only one has a gradient path back to `mean` and `std`. For the
# other ways to cut a graph, such as `detach()`, `.item()` and NumPy, see
# [lesson 8](08_silent_faults.ipynb#Missing-gradients).
#
# `diagnose()` confirms both faults. It is less sure of the second, because the encoder does get a
# gradient, from the KL term.

# %%
with diagnose() as run:
    model, optimizer = start(VAE)
    for step in range(8):
        train_step(model, optimizer, step)

run

# %% tags=["claim"]
first, second = run.findings
assert first.holder == "model.hidden" and first.certain, (
    "The first finding should name the plain list, for certain."
)
assert "sample()" in second.culprit.source and not second.certain, (
    "The second finding should suspect the call of sample()."
)

# %% [markdown]
# ## Tempting fixes
#
# When a layer doesn't learn, people raise the learning rate, or switch on `requires_grad`. Those
# who have found fault 1 may hand the missing layers to the optimizer themselves. We judge each
# remedy by one step on the reconstruction term alone.


# %%
class RequiresGradVAE(VAE):
    def pick(self, distribution):
        return distribution.sample().requires_grad_()


def start_with_extra_group():
    model, optimizer = start(VAE)
    missing = [p for layer in model.hidden for p in layer.parameters()]
    optimizer.add_param_group({"params": missing})
    return model, optimizer


# %% [markdown] tags=["predict"]
# **Predict.** With `sample().requires_grad_()`, does the reconstruction term reach the encoder?
#
# - [ ] Yes, because the code now requires grad :: That makes the code a new leaf. Backward ends
#   there.
# - [x] No :: Switching on `requires_grad` starts a new graph. It can't join a tensor to the
#   operations that made it.


# %%
def judge(attempts):
    rows = []
    for name, (model, optimizer) in attempts.items():
        loss_terms(model, batch(0)[0])[0].backward()  # the reconstruction term alone
        gradient = model.encoder.weight.grad
        size = "None" if gradient is None else f"{gradient.norm():.3f}"
        before = model.hidden[0].weight.detach().clone()
        optimizer.step()
        update = (model.hidden[0].weight - before).norm()
        rows.append([name, size, f"{update:.3f}", f"{len(model.state_dict())} of 10"])
    saved = "tensors in `state_dict()`"
    table(["", "encoder's gradient", "update of `hidden[0]`", saved], rows)


judge(
    {
        "as built": start(VAE),
        "100 times the learning rate": start(VAE, lr=0.5),
        "`sample().requires_grad_()`": start(RequiresGradVAE),
        "`add_param_group`": start_with_extra_group(),
    }
)

# %% [markdown]
# The first two remedies change nothing. The third makes `hidden` learn, and leaves a trap: the
# layers are still missing from `state_dict()`. A saved model would load without complaint, with two
# random layers in its decoder. `model.to(device)` and `model.eval()` would skip them too.
#
# ## Fix
#
# ```diff
# -        self.hidden = [nn.Linear(8, 32), nn.Linear(32, 32)]
# +        self.hidden = nn.ModuleList([nn.Linear(8, 32), nn.Linear(32, 32)])
# @@
# -        return distribution.sample()
# +        return distribution.rsample()
# ```
#
# For a dictionary of layers there is `nn.ModuleDict`, and for bare weights `nn.ParameterList`. We
# use a new name, so that the cells above still show the faults.


# %%
class FixedVAE(VAE):
    def __init__(self):
        super().__init__()
        self.hidden = nn.ModuleList(self.hidden)

    def pick(self, distribution):
        return distribution.rsample()


judge({"fixed": start(FixedVAE)})

# %% [markdown]
# ## Train
#
# Here is the picture of a healthy network, on the same scale. Every layer keeps a gradient, and
# every layer moves.

# %%
trained, optimizer = start(FixedVAE)
history = record(trained, optimizer)
show(plot_updates(history), alt="All five layers have steady gradients and updates.")

# %% [markdown]
# We score both models on the held-out digits. As a baseline, we answer every digit with the average
# of the training images.

# %%
digits = IMAGES[HELD_OUT]
torch.manual_seed(0)
with torch.no_grad():
    rebuilt = {"average image": IMAGES[:1500].mean(dim=0).expand_as(digits)}
    rebuilt |= {"broken": broken(digits)[0], "fixed": trained(digits)[0]}

errors = {k: (v - digits).square().sum(dim=1).mean().item() for k, v in rebuilt.items()}
table(["", "squared error"], list(errors.items()))
shown = {"held-out digits": digits} | rebuilt
show(
    plot_digits({name: images[:10] for name, images in shown.items()}),
    alt="The broken model gives the average image. The fixed one rebuilds each digit.",
)
assert errors["fixed"] < 3, "The target is 3. Did the training run to its end?"
assert abs(errors["broken"] - errors["average image"]) < 0.3, (
    "The broken model should do about as well as the average image."
)

# %% [markdown]
# The broken model had learned the average image, and nothing more.
#
# ## Fine-tuning with a new head
#
# The next faults are in the training code. We reuse the trained encoder to classify digits. As
# usual in fine-tuning, we replace the last layer, the **head**, with a new one for ten classes.


# %%
def classifier(encoder=None, head=None):
    encoder, head = encoder or nn.Linear(64, 64), head or nn.Linear(64, 10)
    return nn.Sequential(OrderedDict(encoder=encoder, tanh=nn.Tanh(), head=head))


def classifier_loss(model, images, labels):
    return F.cross_entropy(model(images), labels)


def classifier_step(model, optimizer, step):
    loss = classifier_loss(model, *batch(step))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def start_fine_tuning():
    torch.manual_seed(0)
    model = deepcopy(classifier(trained.encoder, trained.to_code))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    model.head = nn.Linear(64, 10)
    return model, optimizer


# %% [markdown] tags=["predict"]
# **Predict.** The new head is registered, and `model.parameters()` lists it. Will it learn?
#
# - [ ] Yes, since the optimizer was given `model.parameters()` :: It was given the tensors that the
#   model had at that moment. It never asks the model again.
# - [x] No, the optimizer still holds the old head :: The old head gets no gradient, so the
#   optimizer skips it without a word.
# - [ ] No, the step raises an error about the shapes :: The optimizer never sees the new head, so
#   there is nothing to mismatch.

# %%
model, optimizer = start_fine_tuning()
weights = {"encoder": model.encoder.weight, "head": model.head.weight}
examine(weights, optimizer, lambda: classifier_step(model, optimizer, step=0))

# %% [markdown]
# The head was replaced too late. **Make the optimizer last**, after every change to the model's
# layers. The same goes for a `deepcopy`: the copy has new tensors, which the original's optimizer
# doesn't hold.
#
# This fault is easy to miss, because the encoder adapts to the random head.

# %%
late, late_optimizer = start_fine_tuning()
in_time, _ = start_fine_tuning()
optimizer = torch.optim.Adam(in_time.parameters(), lr=0.005)
for step in Progress(200):
    classifier_step(late, late_optimizer, step)
    classifier_step(in_time, optimizer, step)

rows = []
for name, net in {"head replaced too late": late, "in time": in_time}.items():
    right = net(IMAGES[HELD_OUT]).argmax(dim=1) == LABELS[HELD_OUT]
    rows.append([name, right.float().mean().item()])
table(["", "held-out accuracy"], rows)
assert rows[0][1] > 0.7 and rows[1][1] > 0.8, (
    "Both classifiers should learn. Did the training run to its end?"
)

# %% [markdown]
# ## Where `zero_grad` belongs
#
# A training step makes three calls. We try four orders of them, for three steps on a single
# weight. Its loss is `3 * w`, so the true gradient is 3 at every step.


# %%
def gradients_at_each_step(order, steps=3):
    w = torch.tensor(0.0, requires_grad=True)
    optimizer, seen = torch.optim.SGD([w], lr=1), []
    for call in order.split(", ") * steps:
        if call == "zero_grad":
            optimizer.zero_grad()
        if call == "backward":
            (3 * w).backward()
        if call == "step":
            seen.append(None if w.grad is None else w.grad.item())
            optimizer.step()
    return [order, str(seen), w.item()]


# %% [markdown] tags=["predict"]
# **Predict.** With no `zero_grad()` at all, which gradients do three steps use?
#
# - [ ] 3, 3, 3 :: Neither `step()` nor `backward()` clears `.grad`.
# - [x] 3, 6, 9 :: Each step uses the sum of all gradients so far.
# - [ ] 3, and then the second-backward error :: Each step builds a new graph. `zero_grad()` has
#   nothing to do with the graph.

# %%
orders = [
    "zero_grad, backward, step",
    "backward, step, zero_grad",
    "backward, step",
    "backward, zero_grad, step",
]
rows = [gradients_at_each_step(order) for order in orders]
table(["order in the loop", "gradients that `step()` sees", "`w` at the end"], rows)

# %% [markdown]
# `backward()` **adds** to `.grad`, `step()` reads it, and `zero_grad()` sets it to `None`. So the
# first two orders are both right. Without `zero_grad`, old gradients are applied again and again.
# A `zero_grad()` between backward and the step wipes the gradient before it is used, and the weight
# fails question 2.
#
# ### Gradient accumulation
#
# Adding to `.grad` is useful when a batch doesn't fit in memory. Split the batch into
# **micro-batches**, call `backward()` on each, and step once. The result should be the gradient of
# the whole batch.


# %%
def train_accumulating(parts=4, divide=True, clear_each_part=False, steps=4):
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        images, labels = batch(step)
        for part in zip(images.chunk(parts), labels.chunk(parts)):
            if clear_each_part:
                optimizer.zero_grad()
            loss = classifier_loss(model, *part)
            (loss / parts if divide else loss).backward()
        optimizer.step()
    return model.head.bias.grad


# %% [markdown] tags=["predict"]
# **Predict.** We leave out the division by `parts`. How does the gradient compare with the whole
# batch's?
#
# - [ ] It is the same :: Each part's loss is already a mean, and backward adds the four up.
# - [x] It is 4 times as large :: With SGD, that is like 4 times the learning rate.
# - [ ] It is a quarter of it :: `backward()` adds to `.grad`. It doesn't average.

# %%
ways = {
    "the whole batch at once": {"parts": 1},
    "4 parts, each loss divided by 4": {},
    "4 parts, not divided": {"divide": False},
    "4 parts, `zero_grad()` before each": {"clear_each_part": True},
}
gradients = {}
for name, way in ways.items():
    torch.manual_seed(0)
    gradients[name] = train_accumulating(steps=1, **way)
rows = [[name, *(f"{entry:.4f}" for entry in g[:3])] for name, g in gradients.items()]
table(["gradient of the head's bias", "entry 0", "entry 1", "entry 2"], rows)

# %% tags=["claim"]
whole, divided, summed, cleared = gradients.values()
torch.testing.assert_close(
    [divided, summed],
    [whole, 4 * whole],
    msg="The divided parts should give the whole batch's gradient, and their sum four times that.",
)
assert not torch.allclose(cleared, whole, atol=1e-3), (
    "Clearing inside the loop should give another gradient than the whole batch."
)

# %% [markdown]
# With `zero_grad()` inside the inner loop, only the last micro-batch counts, and three quarters of
# the data are wasted. Clear once for each `step()`. If the parts differ in size, weight each loss
# by its share of the batch.
#
# `diagnose()` confirms these faults in the training code, all but one.


# %%
def fine_tune_late():
    model, optimizer = start_fine_tuning()
    for step in range(8):
        classifier_step(model, optimizer, step)


programs = {
    "a head replaced too late": fine_tune_late,
    "no `zero_grad()`": lambda: gradients_at_each_step(orders[2], steps=8),
    "`zero_grad()` before the step": lambda: gradients_at_each_step(orders[3], steps=8),
    "`zero_grad()` before each part": lambda: train_accumulating(clear_each_part=True),
    "parts not divided": lambda: train_accumulating(divide=False),
}
rows = []
for name, program in programs.items():
    with diagnose() as run:
        program()
    found = [f"{one.cause}: `{one.culprit.source}`" for one in run.findings]
    rows.append([name, ", ".join(found) or "nothing found"])
table(["", "finding"], rows)

# %% tags=["claim"]
assert [row[1] == "nothing found" for row in rows] == [False] * 4 + [True], (
    "The diagnosis should find a fault in the first four loops, and none in the last."
)

# %% [markdown]
# `diagnose()` can't know whether you meant the sum of the parts' losses or their mean. To be sure
# of an accumulating loop, compare it once with the whole batch, as we did.
#
# ## Held, and still not stepped
#
# One link is left. This loop warms its learning rate up over 100 steps, as many recipes do.

# %%
torch.manual_seed(0)
model = classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 100, 1))
for step in range(20):
    classifier_step(model, optimizer, step)

weights = {"encoder": model.encoder.weight, "head": model.head.weight}
examine(weights, optimizer, lambda: classifier_step(model, optimizer, step=20))
print("learning rate:", optimizer.param_groups[0]["lr"])

# %% [markdown]
# A scheduler sets the first learning rate as soon as it is made. Here that rate is 0, and it stays
# 0, because the loop never calls `warm_up.step()`.
#
# When only question 4 fails, print the rate that the optimizer really has. Then check that its step
# runs at all: `optimizer.step` without its parentheses does nothing, and `GradScaler` can
# [skip every step](11_nan_gradients.ipynb#Overflow-in-float16).
#
# Here are the four links again, with what usually breaks each.
#
# | First "no" | Usual causes |
# |:--|:--|
# | 1. In the graph | `.sample()`, `detach()` or another cut; `requires_grad=False`; a layer that `forward` never calls. Check each term of the loss separately. |
# | 2. A gradient | `zero_grad()` between backward and the step; no `backward()`; a derivative of 0 on the way. |
# | 3. Held | Layers in a plain list or dictionary; a layer or a copy made after the optimizer. |
# | 4. Stepped | No `step()`; a learning rate of 0; steps that `GradScaler` skips. |
#
# ## Practice
#
# You can use `in_graph`, `has_gradient` and `is_held` here.
#
# ### Exercise 1: predict (2 minutes)
#
# How many tensors does `parameters()` find in this module? Replace `...` with your answer, and run
# both cells.


# %% tags=["exercise"]
def count_parameters():
    module = nn.Module()
    module.a = nn.Parameter(torch.ones(3))
    module.b = torch.ones(3, requires_grad=True)
    module.c = nn.Parameter(torch.ones(3)).to(torch.float64)
    module.d = {"scale": nn.Parameter(torch.ones(3))}
    return len(list(module.parameters()))


parameters_found = ...

# %%
check("12.1")

# %% [markdown] tags=["hint"]
# An attribute is registered only if its own type is `nn.Parameter` or `nn.Module`.

# %% [markdown] tags=["hint"]
# `.to(...)` is an operation like any other. What type does it return when it has to convert?

# %% [markdown] tags=["solution"]
# ```diff
# -parameters_found = ...
# +parameters_found = 1
# ```
# Only `a`. `b` is a plain tensor, `d` is a dictionary, and `c` is the result of an operation on a
# parameter. `nn.Parameter(...).to("cuda")` goes wrong in the same way. Convert first, and wrap
# last.

# %% [markdown] tags=["tempting"]
# ```diff
# -parameters_found = ...
# +parameters_found = 2
# ```
# One of your two is not an `nn.Parameter` when it is assigned. Print the `type` of each attribute.

# %% [markdown] tags=["tempting"]
# ```diff
# -parameters_found = ...
# +parameters_found = 4
# ```
# All four can get a gradient. But `parameters()` lists only what the module has registered.

# %% [markdown]
# ### Exercise 2: repair (4 minutes)
#
# This network has one head for the digit, and one that says whether the digit is odd. Its loss
# falls, but only because of the encoder. Make every weight learn.


# %% tags=["exercise", "any-layers"]
class TwoTasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(64, 16)
        self.gain = nn.Parameter(torch.ones(16, dtype=torch.float64)).float()
        self.heads = {"digit": nn.Linear(16, 10), "odd": nn.Linear(16, 2)}

    def forward(self, images):
        features = self.gain * F.relu(self.encoder(images))
        return self.heads["digit"](features), self.heads["odd"](features)


def train_two_tasks():
    model = TwoTasks()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        images, labels = batch(step)
        digit, odd = model(images)
        optimizer.zero_grad()
        (F.cross_entropy(digit, labels) + F.cross_entropy(odd, labels % 2)).backward()
        optimizer.step()


# %%
check("12.2")


# %% tags=["conditions"]
def remark():
    return (
        "But `model.parameters()` still leaves weights out, and so will `state_dict()` and `.to()`."
    ) * (len(list(TwoTasks().parameters())) < 7)


# %% [markdown] tags=["hint"]
# Print the names in `TwoTasks().named_parameters()`. There should be seven.

# %% [markdown] tags=["hint"]
# Two attributes are not registered, each for a reason that you met in exercise 1.

# %% [markdown] tags=["solution"]
# ```diff
# -        self.gain = nn.Parameter(torch.ones(16, dtype=torch.float64)).float()
# -        self.heads = {"digit": nn.Linear(16, 10), "odd": nn.Linear(16, 2)}
# +        self.gain = nn.Parameter(torch.ones(16))
# +        self.heads = nn.ModuleDict({"digit": nn.Linear(16, 10), "odd": nn.Linear(16, 2)})
# ```
# The dictionary hid both heads, and `.float()` turned the parameter into a plain tensor.

# %% [markdown] tags=["also-right"]
# ```diff
# -        self.gain = nn.Parameter(torch.ones(16, dtype=torch.float64)).float()
# +        self.gain = nn.Parameter(torch.ones(16, dtype=torch.float64).float())
#          self.heads = {"digit": nn.Linear(16, 10), "odd": nn.Linear(16, 2)}
# +        self.digit, self.odd = self.heads.values()
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        self.heads = {"digit": nn.Linear(16, 10), "odd": nn.Linear(16, 2)}
# +        self.heads = nn.ModuleDict({"digit": nn.Linear(16, 10), "odd": nn.Linear(16, 2)})
# ```
# The heads learn now. What is the type of `self.gain`?

# %% [markdown] tags=["tempting"]
# ```diff
# -        self.gain = nn.Parameter(torch.ones(16, dtype=torch.float64)).float()
# +        self.gain = nn.Parameter(torch.ones(16))
# ```
# The gain learns now. But `nn.Module` doesn't look inside a plain dictionary.

# %% [markdown]
# ### Exercise 3: repair (5 minutes)
#
# This loop should update once for every two micro-batches, with the gradient of their mean loss. It
# has two faults.


# %% tags=["exercise"]
def train_in_pairs():
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for index in range(8):
        loss = classifier_loss(model, *batch(index, size=16))
        optimizer.zero_grad()
        loss.backward()
        if index % 2 == 1:
            optimizer.step()


# %%
check("12.3")

# %% [markdown] tags=["hint"]
# When `step()` runs, how many micro-batches have left their gradient in `.grad`?

# %% [markdown] tags=["hint"]
# Once both gradients are there, `.grad` holds their sum. You want their mean.

# %% [markdown] tags=["solution"]
# ```diff
# -        optimizer.zero_grad()
# -        loss.backward()
# +        (loss / 2).backward()
#          if index % 2 == 1:
#              optimizer.step()
# +            optimizer.zero_grad()
# ```
# `zero_grad()` goes with `step()`, and each loss is divided by the number of micro-batches.

# %% [markdown] tags=["also-right"]
# ```diff
# -        optimizer.zero_grad()
# -        loss.backward()
# +        if index % 2 == 0:
# +            optimizer.zero_grad()
# +        (0.5 * loss).backward()
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        optimizer.zero_grad()
#          loss.backward()
#          if index % 2 == 1:
#              optimizer.step()
# +            optimizer.zero_grad()
# ```
# Both micro-batches count now, but you step with their sum, which is twice their mean.

# %% [markdown] tags=["tempting"]
# ```diff
# -        optimizer.zero_grad()
# -        loss.backward()
# +        (loss / 2).backward()
# ```
# The first step is right. Nothing clears its gradient, so the second step uses it again.

# %% [markdown] tags=["tempting"]
# ```diff
# -        loss.backward()
# +        (loss / 2).backward()
# ```
# `zero_grad()` still wipes the first micro-batch of each pair.

# %% [markdown]
# ### Exercise 4: find the fault (4 minutes)
#
# This policy should learn to choose actions near a target. A bonus for entropy keeps it exploring.
# Every weight gets a gradient and moves, and yet the actions never get closer. Repair it, and
# keep the loss as it is.


# %% tags=["exercise"]
def train_policy():
    policy = nn.Linear(4, 2)
    states = torch.randn(32, 4)
    targets = states.sum(dim=1)
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.02)
    for _ in range(4):
        mean, log_std = policy(states).unbind(dim=1)
        distribution = Normal(mean, log_std.exp())
        actions = distribution.sample()
        cost = (actions - targets).square().mean()
        optimizer.zero_grad()
        (cost - 0.1 * distribution.entropy().mean()).backward()
        optimizer.step()


# %%
check("12.4")

# %% [markdown] tags=["hint"]
# The loss has two terms. Ask question 1 of each.

# %% [markdown] tags=["hint"]
# What is `cost.grad_fn`?

# %% [markdown] tags=["solution"]
# ```diff
# -        actions = distribution.sample()
# +        actions = distribution.rsample()
# ```
# `cost` had no graph. The entropy term gave the loss one, so backward raised no error. (`sample()`
# is right where the gradient goes through `log_prob` instead, as in REINFORCE.)

# %% [markdown] tags=["also-right"]
# ```diff
# -        actions = distribution.sample()
# +        actions = mean + log_std.exp() * torch.randn_like(mean)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        actions = distribution.sample()
# +        actions = distribution.sample().requires_grad_()
# ```
# There is still no gradient path from `cost` back to the policy.

# %% [markdown] tags=["tempting"]
# ```diff
# -        actions = distribution.sample()
# +        actions = distribution.mean
# ```
# The mean learns now, but the actions are no longer random, so `cost` doesn't depend on `log_std`.

# %% [markdown]
# ### Exercise 5: find the fault (5 minutes)
#
# This loop trains the head alone for two steps, and should then train the whole network. The
# encoder never moves.


# %% tags=["exercise"]
def train_in_stages():
    model = classifier()
    model.encoder.requires_grad_(False)
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(trainable, lr=0.1)
    for step in range(5):
        if step == 2:
            model.encoder.requires_grad_(True)
        classifier_step(model, optimizer, step)


# %%
check("12.5")

# %% [markdown] tags=["hint"]
# Ask the four questions of `model.encoder.weight` at the last step.

# %% [markdown] tags=["hint"]
# When was `trainable` computed? An optimizer may hold a frozen weight: it skips those whose `.grad`
# is `None`.

# %% [markdown] tags=["solution"]
# ```diff
# -    trainable = [p for p in model.parameters() if p.requires_grad]
# -    optimizer = torch.optim.SGD(trainable, lr=0.1)
# +    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
# ```
# Unfreezing puts the encoder in the graph, but not in the optimizer. Give the optimizer all weights
# from the start.

# %% [markdown] tags=["solution"]
# ```diff
#              model.encoder.requires_grad_(True)
# +            optimizer.add_param_group({"params": model.encoder.parameters()})
# ```
# Or add them when you unfreeze them. That also lets them have a learning rate of their own.

# %% [markdown] tags=["also-right"]
# ```diff
# -    trainable = [p for p in model.parameters() if p.requires_grad]
# +    trainable = [*model.head.parameters(), *model.encoder.parameters()]
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -    model.encoder.requires_grad_(False)
# ```
# The encoder learns now, but from the start. It should stay frozen for the first two steps.

# %% [markdown]
# ### Quiz
#
# Click the answer that you think is right.

# %% [markdown] tags=["quiz"]
# **1. A layer's gradient grows from step to step, and its weight never changes. What is most
# likely?**
#
# - [ ] The graph is cut before it. :: Then it would get no gradient at all.
# - [x] The optimizer doesn't hold it. :: So `step()` doesn't move it, and `optimizer.zero_grad()`
#   doesn't clear it.
# - [ ] `zero_grad()` comes between backward and the step. :: Then its gradient would be `None` at
#   every step.

# %% [markdown] tags=["quiz"]
# **2. After making the optimizer, which change leaves it holding the wrong tensors?**
#
# - [ ] `model.load_state_dict(saved)` :: That copies numbers into the tensors that are already
#   there.
# - [ ] `model.head.requires_grad_(False)` :: The optimizer holds the same tensors, and skips them
#   while their `.grad` is `None`.
# - [x] `model.head = nn.Linear(64, 10)` :: The new layer has new tensors, and the optimizer keeps
#   the old ones.

# %% [markdown] tags=["quiz"]
# **3. Every weight of a network moves at every step. What does that prove?**
#
# - [ ] That every term of the loss reaches every weight. :: Our encoder moved, and only the KL
#   term reached it.
# - [ ] That `zero_grad()` is in the right place. :: Weights also move when it is missing, or wipes
#   all but the last micro-batch.
# - [x] Only that the optimizer holds and steps them, with some gradient. :: Whether it is the
#   gradient that you meant is a separate question.

# %% [markdown]
# ### Remember
#
# - Ask four questions of a weight: is it in the graph, does it get a gradient, does the optimizer
#   hold it, and is it stepped? Repeat the first question for each term of the loss.
# - Keep layers in `nn.ModuleList` or `nn.ModuleDict`, and make the optimizer last.
# - Call `zero_grad()` once for each `step()`, and never between a backward and its step.
#
# Next: [13. Bigger models](13_bigger_models.ipynb).
#
# ## Going further
#
# ### An update that is rounded away
#
# bfloat16 has only two or three decimal digits. If the weights themselves are stored in it, a small
# update can pass the first three questions and vanish in the fourth. That is one reason why mixed
# precision keeps the weights in float32.

# %%
for dtype in (torch.float32, torch.bfloat16):
    w = torch.tensor(1.0, dtype=dtype, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=0.001)
    for _ in range(100):
        optimizer.zero_grad()
        w.backward()
        optimizer.step()
    print(f"{dtype}: after 100 steps of 0.001, w is {w.item():.2f}")

# %% [markdown]
# To read on: Kingma and Welling, [Auto-Encoding Variational Bayes](https://arxiv.org/abs/1312.6114)
# (2013), which introduced the VAE and trained it with the reparameterization trick.

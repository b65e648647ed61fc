# %% [markdown]
# # 7. Two losses, one graph
#
# In lessons 2 to 6, each step had one loss. Here it has two, and they share a part of the
# computation graph. We build a GAN, which fails with **Trying to backward through the graph a second time**. Then we
# build an actor-critic, which fails with **modified by an inplace operation**. Both fail at step 1.
#
# Afterwards you can choose between summing, detaching and reordering, and you know when
# `retain_graph` and `create_graph` are right. You need [lesson 1](01_what_backward_needs.ipynb) and
# [lesson 2](02_hourglass.ipynb). Allow 81 minutes. In a hurry? Choose
# *Run > Run All Cells* and skip to [Which fix](#Which-fix).

# %%
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import nn
from torchviz import make_dot

# %%
from autograd_clinic import diagnose, draw
from autograd_clinic.teaching import Progress, check, compare, diagram
from autograd_clinic.teaching import flip_through, set_up, show, table
from autograd_clinic.teaching.plots.two_losses import plot_maze, plot_ring

set_up()

# %% [markdown]
# ## A GAN and its shared graph
#
# A **GAN** (generative adversarial network) learns to make new data that looks like its training
# data. Our real data are points on a ring. We also draw **noise**: four random numbers for each
# point that the GAN will make.


# %%
def ring_and_noise(count):
    torch.manual_seed(1)
    angles = 2 * torch.pi * torch.rand(count)
    points = torch.stack([angles.cos(), angles.sin()], dim=1)
    return points + 0.05 * torch.randn(count, 2), torch.randn(count, 4)


REAL, NOISE = ring_and_noise(8192)
show(plot_ring(REAL[:500]), alt="Points on a ring of radius 1.")

# %% [markdown]
# A GAN has two networks. The **generator** turns noise into a fake point.
# The **discriminator** gives any point a score: high if it looks real. Each has a loss of its own,
# and both losses depend on the same fake points.

# %%
diagram(
    ["noise", "generator", "fake", "discriminator", "d_loss: tell real from fake"],
    ["real", "discriminator", "g_loss: pass fake as real"],
    highlight=["fake"],
    alt="The generator makes fake points. The discriminator scores them, for two losses.",
)

# %% [markdown]
# Each network has three layers, and an optimizer of its own.


# %%
def mlp(inputs, outputs, width=64):
    first, middle = nn.Linear(inputs, width), nn.Linear(width, width)
    return nn.Sequential(first, nn.ReLU(), middle, nn.ReLU(), nn.Linear(width, outputs))


def new_gan(optimizer=torch.optim.SGD, lr=0.1, **options):
    generator, discriminator = mlp(4, 2), mlp(2, 1)
    g_optimizer = optimizer(generator.parameters(), lr, **options)
    d_optimizer = optimizer(discriminator.parameters(), lr, **options)
    return generator, discriminator, g_optimizer, d_optimizer


mlp(4, 2)(torch.zeros(128, 4)).shape

# %% [markdown]
# Both losses use binary cross-entropy, with the label 1 for real and 0 for fake. `d_loss` gives
# fake points their true label. `g_loss` gives them the label 1, because the generator wants them to
# pass as real. A score of 0 means "as likely real as fake", and its loss is $\ln 2 = 0.69$.
#
# Each batch has 128 real points, and the noise for 128 fake ones.


# %%
def bce(scores, label):
    return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))


def batch(step, size=128):
    rows = (step * size + torch.arange(size)) % len(REAL)
    return REAL[rows], NOISE[rows]


bce(torch.zeros(3, 1), label=1)

# %% [markdown]
# ### Break the GAN
#
# In each step the discriminator learns, and then the generator. This loop is meant to fail.

# %% tags=["raises-exception"]
torch.manual_seed(0)
generator, discriminator, g_optimizer, d_optimizer = new_gan()

for step in range(1, 5):
    real, noise = batch(step)
    fake = generator(noise)

    d_loss = bce(discriminator(real), 1) + bce(discriminator(fake), 0)
    d_optimizer.zero_grad()
    d_loss.backward()
    d_optimizer.step()
    print(f"step {step}: discriminator done")

    g_loss = bce(discriminator(fake), 1)
    g_optimizer.zero_grad()
    g_loss.backward()
    g_optimizer.step()
    print(f"step {step}: generator done")

# %% [markdown]
# This is the error of lesson 2, but it comes at step 1, so no graph can be left from an earlier step.
# **Two backward calls of the same step have gone through the same node.**
#
# ### Exercise 1: predict (2 minutes)
#
# The generator has six parameters: three weights and three biases. Only the discriminator learns
# here. How many of the six have a gradient at the end?


# %% tags=["exercise"]
def count_generator_gradients():
    generator, discriminator, _, d_optimizer = new_gan()
    real, noise = batch(step=1)
    d_loss = bce(discriminator(real), 1) + bce(discriminator(generator(noise)), 0)
    d_loss.backward()
    d_optimizer.step()
    return sum(parameter.grad is not None for parameter in generator.parameters())


parameters_with_a_gradient = ...

# %%
check("07.1")

# %% [markdown] tags=["hint"]
# Does `d_loss.backward()` know which optimizer will step next?

# %% [markdown] tags=["hint"]
# Start at `d_loss` in the diagram above, and follow every arrow backwards.

# %% [markdown] tags=["solution"]
# ```diff
# -parameters_with_a_gradient = ...
# +parameters_with_a_gradient = 6
# ```
# Backward follows the graph to every leaf that requires grad. The gradient path from `d_loss` leads
# through the fake points into every layer of the generator.

# %% [markdown] tags=["tempting"]
# ```diff
# -parameters_with_a_gradient = ...
# +parameters_with_a_gradient = 0
# ```
# The optimizer decides which weights are updated. It doesn't decide which ones get a gradient.

# %% [markdown] tags=["tempting"]
# ```diff
# -parameters_with_a_gradient = ...
# +parameters_with_a_gradient = 2
# ```
# Backward does reach the generator's last layer. What would stop it there?

# %% [markdown]
# ### Look at both losses
#
# To keep torchviz's picture small, we freeze all parameters but one in the last layer of each network.
# Then we draw the discriminator's two sets of scores for the fake points.

# %%
generator = mlp(4, 2).requires_grad_(False)
discriminator = mlp(2, 1).requires_grad_(False)
names = {"generator weight": generator[4].weight.requires_grad_()}
names["discriminator bias"] = discriminator[4].bias.requires_grad_()

fake = generator(batch(step=1)[1])
for_d, for_g = discriminator(fake), discriminator(fake)
names |= {"for d_loss": for_d, "for g_loss": for_g}
show(make_dot((for_d, for_g), params=names), alt="Two chains start at one node.")

# %% [markdown]
# Each call of the discriminator has a chain of its own. Both chains start at the `AddmmBackward0`
# near the top: the generator's last layer, which made `fake`. From there up, the two losses have
# one **shared graph**. (They also share the bias. That is harmless: a leaf saves nothing.)
#
# `draw` shows the whole networks, by their layers. Move the slider, and watch the generator.

# %%
torch.manual_seed(0)
generator, discriminator, _, _ = new_gan()
gan = {"generator": generator, "discriminator": discriminator}
fake = generator(batch(step=1)[1])

moments = {}
d_loss = bce(discriminator(fake), 0)
tensors = {"d_loss": d_loss, "fake": fake}
moments["After the forward pass for `d_loss`"] = draw(tensors, params=gan)
d_loss.backward()
moments["After `d_loss.backward()`"] = draw(tensors, params=gan)
tensors = {"g_loss": bce(discriminator(fake), 1), "fake": fake}
moments["After the forward pass for `g_loss`"] = draw(tensors, params=gan)
flip_through(moments)

# %% [markdown]
# `d_loss.backward()` didn't stop at `fake`. It went on through the generator, and freed the tensors
# that were saved there. `g_loss` needs those nodes, which the picture marks as an old graph.
# `diagnose()` agrees.

# %%
with suppress(RuntimeError), diagnose() as run:
    generator, discriminator, _, _ = new_gan()
    fake = generator(batch(step=1)[1])
    d_loss = bce(discriminator(fake), 0)
    d_loss.backward()
    g_loss = bce(discriminator(fake), 1)
    g_loss.backward()

run.findings[0]

# %% [markdown]
# ### Where the detach goes
#
# We put the loop in a function, with an argument for each fix that we want to try. Our reference
# runs the generator a second time, so that the losses share no node. That wastes work, but its
# gradients are certainly right.


# %%
def four_gan_steps(retain_graph=False, detach_for="", second_forward=False):
    generator, discriminator, g_optimizer, d_optimizer = new_gan()
    for step in range(1, 5):
        real, noise = batch(step)
        fake = generator(noise)
        for_d = fake.detach() if detach_for in ("d_loss", "both") else fake
        for_g = fake.detach() if detach_for == "both" else fake
        if second_forward:
            for_g = generator(noise)

        d_loss = bce(discriminator(real), 1) + bce(discriminator(for_d), 0)
        d_optimizer.zero_grad()
        d_loss.backward(retain_graph=retain_graph)
        d_optimizer.step()

        g_optimizer.zero_grad()
        bce(discriminator(for_g), 1).backward()
        g_optimizer.step()


# %% [markdown] tags=["predict"]
# **Predict.** With `retain_graph=True`, `d_loss.backward()` still goes through the generator. Is the
# generator then updated with the right gradient?
#
# - [x] Yes, it is. :: But only because `g_optimizer.zero_grad()` throws away what
#   `d_loss` added. With that line at the top of the loop, the generator would learn from its opponent's
#   loss too. Either way, the first pass through the generator is wasted.
# - [ ] No, it learns from both losses. :: `d_loss` does add to the generator's `.grad`. But which line
#   runs between the two backward calls?
# - [ ] No, the in-place error is raised. :: `d_optimizer.step()` overwrites only the discriminator's
#   weights, and `g_loss` runs the discriminator again after that.

# %%
compare(
    {
        "`retain_graph=True`": lambda: four_gan_steps(retain_graph=True),
        "detach for both losses": lambda: four_gan_steps(detach_for="both"),
        "detach for `d_loss` alone": lambda: four_gan_steps(detach_for="d_loss"),
    },
    reference=lambda: four_gan_steps(second_forward=True),
)

# %% [markdown]
# If we detach `fake` for both losses, the generator never learns. It is `d_loss` that should not
# train the generator, so the detach belongs in `d_loss` alone.
#
# ```diff
# -    d_loss = bce(discriminator(real), 1) + bce(discriminator(fake), 0)
# +    d_loss = bce(discriminator(real), 1) + bce(discriminator(fake.detach()), 0)
# ```
#
# Here is that change in numbers: the size (the norm) of the gradient that `d_loss` gives to the first
# layer of each network.

# %%
rows = []
for text in ["fake", "fake.detach()"]:
    torch.manual_seed(0)
    generator, discriminator, _, _ = new_gan()
    fake = generator(batch(step=1)[1])
    bce(discriminator(fake if text == "fake" else fake.detach()), 0).backward()
    grads = [network[0].weight.grad for network in (discriminator, generator)]
    sizes = [None if grad is None else f"{grad.norm():.4f}" for grad in grads]
    rows.append([f"`discriminator({text})`", *sizes])

table(["`d_loss` uses", "discriminator's gradient", "generator's gradient"], rows)
assert rows[0][1] == rows[1][1] and rows[1][2] is None, (
    "The detach should change only the generator's gradient, to None."
)

# %% [markdown]
# The discriminator's gradient is unchanged, and backward no longer enters the generator.
#
# ## A gradient inside a loss
#
# A GAN is hard to train when the discriminator's score has a steep slope: a small move of a point
# changes it a lot. A **gradient penalty** adds the squared slope to `d_loss`. The slope is the
# gradient of the score with respect to the point. So this step, too, goes backward twice through
# one graph.
#
# `torch.autograd.grad(output, input)` is a backward that returns the gradient, and leaves `.grad`
# alone. Take a discriminator with one weight: its score is $wx$, with $w = 3$.
#
# By hand: the slope is $w$, the penalty is $w^2 = 9$, and its gradient with respect to $w$ is
# $2w = 6$. We choose $x = 0$, so that the score itself adds nothing to that gradient. With no
# options, the function is meant to fail.


# %%
def tiny_penalty(**options):
    w = torch.tensor(3.0, requires_grad=True)
    x = torch.tensor(0.0, requires_grad=True)
    score = w * x
    (slope,) = torch.autograd.grad(score, x, **options)
    penalty = slope**2
    (score + penalty).backward()
    return penalty, w.grad


# %% tags=["raises-exception"]
tiny_penalty()

# %% [markdown]
# `autograd.grad` freed what the score's node had saved, as any backward does. This time we do mean
# to go through that node again.

# %% [markdown] tags=["predict"]
# **Predict.** We pass `retain_graph=True`, as the message suggests. What happens?
#
# - [ ] `w.grad` is 6. :: The penalty has the right value, 9. But does it have a graph that leads to `w`?
# - [x] `w.grad` is 0. :: By default, autograd doesn't record the operations of a backward pass. So the slope has no
#   graph, and the penalty is a constant that trains nothing.
# - [ ] The same error is raised. :: `retain_graph=True` does keep the saved tensors.

# %%
penalties = []
for option in ["retain_graph", "create_graph"]:
    penalty, gradient = tiny_penalty(**{option: True})
    has_graph = "yes" if penalty.grad_fn else "no"
    penalties.append([f"`{option}=True`", penalty.item(), has_graph, gradient.item()])

table(["", "penalty", "it has a graph", "its gradient"], penalties)

# %% tags=["claim"]
assert [row[3] for row in penalties] == [0, 6], (
    "The penalty should reach no weight without create_graph, and six with it."
)

# %% [markdown]
# `create_graph=True` records a computation graph of the backward pass itself. It also implies
# `retain_graph=True`. Here is the penalty for a batch of real points. Each score depends on its own
# point alone, so one backward from the sum of the scores gives the slope at every point.


# %%
def gradient_penalty(scores, points):
    (slopes,) = torch.autograd.grad(scores.sum(), points, create_graph=True)
    return slopes.square().sum(dim=1).mean()


points = batch(step=1)[0].requires_grad_()
gradient_penalty(mlp(2, 1)(points), points).grad_fn.name()

# %% [markdown]
# The penalty has a `grad_fn`, so it can train the weights. This form is from Mescheder, Geiger and Nowozin,
# [Which Training Methods for GANs do actually Converge?](https://arxiv.org/abs/1801.04406) (2018).
#
# ### Train the GAN
#
# The loop has the detach and the penalty. It uses Adam, and a learning rate that falls to 0. At
# eight of the steps we keep 2,000 fake points, from noise that the training never uses.

# %%
GAN_STEPS = 1500
torch.manual_seed(0)
generator, discriminator, g_optimizer, d_optimizer = new_gan(
    torch.optim.Adam, lr=3e-3, betas=(0.5, 0.99)
)
new_noise, fakes_at = torch.randn(2000, 4), {}

progress = Progress(GAN_STEPS)
for step in progress:
    for optimizer in (g_optimizer, d_optimizer):
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / GAN_STEPS)
    real, noise = batch(step)
    fake = generator(noise)

    scores = discriminator(real.requires_grad_())
    d_loss = bce(scores, 1) + bce(discriminator(fake.detach()), 0)
    d_optimizer.zero_grad()
    (d_loss + 0.2 * gradient_penalty(scores, real)).backward()
    d_optimizer.step()

    g_loss = bce(discriminator(fake), 1)
    g_optimizer.zero_grad()
    g_loss.backward()
    g_optimizer.step()

    progress.plot(d_loss=d_loss.item(), g_loss=g_loss.item())
    if step + 1 in (1, 25, 50, 100, 200, 400, 800, GAN_STEPS):
        fakes_at[step + 1] = generator(new_noise).detach()

# %% [markdown]
# A GAN's losses don't fall to 0. When fake looks like real, the discriminator can only guess, and each
# `bce` is 0.69. `g_loss` has one such term, and `d_loss` has two.
#
# So we judge the fake points themselves. They should lie within 0.15 of the ring, and be spread evenly:
# each eighth of the ring should get about 0.125 of them. Our baseline is a round cloud of random points.


# %%
def ring_scores(points):
    on_ring = ((points.norm(dim=1) - 1).abs() < 0.15).float().mean()
    eighths = torch.atan2(points[:, 1], points[:, 0]).histc(8, -torch.pi, torch.pi)
    return on_ring.item(), eighths.min().item() / len(points)


on_ring, emptiest = ring_scores(fakes_at[max(fakes_at)])
rows = [
    ["round cloud", *ring_scores(NOISE[:, :2] * REAL.std())],
    ["GAN", on_ring, emptiest],
]
table(["", "share on the ring", "share in the emptiest eighth"], rows)
assert on_ring >= 0.95 and emptiest >= 0.08, "Did the training run to its end?"

# %% [markdown]
# That meets our target: 0.95 on the ring, and 0.08 in every eighth. Move the slider to watch the
# generator find the ring.

# %%
rings = {
    f"After step {at}": plot_ring(REAL[:500], fakes[:400])
    for at, fakes in fakes_at.items()
}
flip_through(rings, label="snapshot")

# %% [markdown]
# ## An actor-critic with a shared trunk
#
# In a GAN, only one of the losses should train the shared part. In this reinforcement learning task,
# both should.
#
# An agent in this maze can move up, right, down or left. The goal gives a **reward** of 1, and a
# pit gives -1. Both end the walk. Squares are numbered row by row, from 0 to 24.

# %%
MAZE = ["....G", ".XX.X", ".....", "X.XX.", "....."]
REWARDS = torch.tensor([{"G": 1, "X": -1, ".": 0}[sign] for sign in "".join(MAZE)])
STARTS = (REWARDS == 0).nonzero()[:, 0]


def walk(squares, moves):
    down, right = torch.tensor([[-1, 0], [0, 1], [1, 0], [0, -1]])[moves].T
    return 5 * (squares // 5 + down).clamp(0, 4) + (squares % 5 + right).clamp(0, 4)


show(plot_maze(MAZE), alt="A 5 by 5 maze with six pits, and the goal at the top right.")

# %% [markdown]
# An **actor-critic** has two heads. The **actor** gives a probability for each move. The **critic** gives
# the square's **value**, the reward that it expects from there. Both read the features of one
# shared **trunk** (or backbone), which starts with an `nn.Embedding`: a learned vector for each square.

# %%
diagram(
    ["square", "trunk", "features", "actor", "actor_loss"],
    ["features", "critic", "critic_loss"],
    highlight=["features"],
    alt="The trunk's features go to the actor and to the critic, each with a loss.",
)

# %% [markdown]
# There are two optimizers again. The actor's optimizer also updates the trunk.


# %%
class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Embedding(25, 32), nn.Linear(32, 32), nn.Tanh())
        self.actor, self.critic = nn.Linear(32, 4), nn.Linear(32, 1)

    def forward(self, squares):
        features = self.trunk(squares)
        return self.actor(features), self.critic(features)[:, 0]


def two_optimizers(model, optimizer=torch.optim.SGD, lr=0.1):
    actor_weights = [*model.trunk.parameters(), *model.actor.parameters()]
    return optimizer(actor_weights, lr), optimizer(model.critic.parameters(), lr)


[output.shape for output in ActorCritic()(STARTS)]

# %% [markdown]
# In each training step, the actor tries eight moves from each of the 18 open squares. A move's
# **return** is its reward if the walk ends, and otherwise 0.9 times the value of the next square. The
# **advantage** is the return minus the value that the critic expected.
#
# If the critic expects 0.5 and the move leads to a square of value 1, the advantage is
# $0.9 - 0.5 = 0.4$. So the critic should expect more, and the actor should favour that move. A small
# *entropy* bonus keeps the actor trying other moves too.


# %%
def two_losses(model):
    squares = STARTS.repeat(8)
    logits, values = model(squares)
    policy = torch.distributions.Categorical(logits=logits)
    moves = policy.sample()
    reached = walk(squares, moves)
    with torch.no_grad():
        onward = 0.9 * model(reached)[1]
    advantage = torch.where(REWARDS[reached] == 0, onward, REWARDS[reached]) - values
    # Without the detach, the actor's loss would train the critic too.
    gain = policy.log_prob(moves) * advantage.detach() + 0.02 * policy.entropy()
    return -gain.mean(), advantage.square().mean()


torch.manual_seed(0)
actor_loss, critic_loss = two_losses(ActorCritic())
print(f"actor_loss {actor_loss.item():.2f}, critic_loss {critic_loss.item():.2f}")

# %% [markdown]
# ### Break the actor-critic
#
# The author of this loop saw that both losses need the trunk's nodes, and passed
# `retain_graph=True` to the first backward. So nothing is freed too soon. It still fails.

# %% tags=["raises-exception"]
torch.manual_seed(0)
model = ActorCritic()
actor_optimizer, critic_optimizer = two_optimizers(model)

for step in range(1, 5):
    actor_loss, critic_loss = two_losses(model)
    actor_optimizer.zero_grad()
    actor_loss.backward(retain_graph=True)
    actor_optimizer.step()
    print(f"step {step}: actor done")

    critic_optimizer.zero_grad()
    critic_loss.backward()
    critic_optimizer.step()
    print(f"step {step}: critic done")

# %% [markdown]
# The overwritten tensor has the shape `[32, 32]`. `AsStrided` only says that it is a view.

# %% [markdown] tags=["predict"]
# **Predict.** The loop has no `+=`, and no `inplace=True`. Which line overwrites that tensor?
#
# - [ ] `actor_loss.backward(retain_graph=True)` :: It writes into each `.grad`, but no node has saved a
#   `.grad`. Which tensor of the model has that shape?
# - [x] `actor_optimizer.step()` :: The trunk's linear layer saved its weight, to compute the gradient of
#   the embedding. The step overwrites that weight before `critic_loss.backward()` has read it.
# - [ ] `critic_optimizer.zero_grad()` :: It only clears the `.grad` of the critic's parameters.

# %%
torch.manual_seed(0)
model = ActorCritic()
actor_optimizer, _ = two_optimizers(model)

moments = {}
actor_loss, critic_loss = two_losses(model)
losses = {"critic_loss": critic_loss}
moments["After the forward pass"] = draw(losses, params=model)
actor_loss.backward(retain_graph=True)
moments["After the actor's backward"] = draw(losses, params=model)
actor_optimizer.step()
moments["After the actor's step"] = draw(losses, params=model)
flip_through(moments)

# %% [markdown]
# The slider shows the graph of `critic_loss`. Find the moment at which a saved tensor turns red.
# `diagnose()` names the line.

# %%
with suppress(RuntimeError), diagnose() as run:
    model = ActorCritic()
    actor_optimizer, _ = two_optimizers(model)
    actor_loss, critic_loss = two_losses(model)
    actor_loss.backward(retain_graph=True)
    actor_optimizer.step()
    critic_loss.backward()

run.findings[0]

# %% [markdown]
# ### Sum, reorder or detach
#
# Here are three versions of the loop. The first is the one that failed. The second **sums** the losses.
# The third **reorders** the lines, so that both backward calls come before the updates.


# %%
def four_maze_steps(model, way):
    actor_optimizer, critic_optimizer = two_optimizers(model)
    for _ in range(4):
        actor_loss, critic_loss = two_losses(model)
        model.zero_grad()
        if way == "early step":
            actor_loss.backward(retain_graph=True)
            actor_optimizer.step()
            critic_loss.backward()
        elif way == "sum":
            (actor_loss + critic_loss).backward()
            actor_optimizer.step()
        elif way == "reorder":
            actor_loss.backward(retain_graph=True)
            critic_loss.backward()
            actor_optimizer.step()
        critic_optimizer.step()


# %% [markdown]
# We could also keep the early step, and **detach** the features that the critic reads, as we did in
# the GAN. The trunk should learn from both losses, so the sum is our reference.


# %%
class DetachedCritic(ActorCritic):
    def forward(self, squares):
        features = self.trunk(squares)
        return self.actor(features), self.critic(features.detach())[:, 0]


# %% [markdown] tags=["predict"]
# **Predict.** Does reordering give the same gradients as the sum? Does detaching?
#
# - [x] Only reordering. :: Each backward adds to `.grad`, so two calls give the sum. Here `retain_graph=True`
#   is right: we mean to use the graph twice, and no weight changes in between.
# - [ ] Only detaching. :: It runs, but the critic's loss no longer reaches the trunk.
# - [ ] Both. :: Both get rid of the error. But after the detach, which loss trains the trunk?

# %%
compare(
    {
        "reorder": lambda: four_maze_steps(ActorCritic(), "reorder"),
        "detach": lambda: four_maze_steps(DetachedCritic(), "early step"),
    },
    reference=lambda: four_maze_steps(ActorCritic(), "sum"),
)

# %% [markdown]
# To see why, here are the gradients of three of the trunk's biases, from each loss and from their sum.

# %%
torch.manual_seed(0)
model = ActorCritic()
losses = dict(zip(["actor_loss", "critic_loss"], two_losses(model)))
losses["their sum"] = sum(losses.values())

for name, loss in losses.items():
    (grad,) = torch.autograd.grad(loss, model.trunk[1].bias, retain_graph=True)
    print(f"{name:12}", *(f"{number:8.4f}" for number in grad[:3]))

# %% [markdown]
# With the detach, the trunk gets only the first row. Some designs want that. Choose it on purpose, and
# not just to get rid of an error.
#
# ### Train the actor-critic
#
# We sum the losses, which is simplest and runs the trunk's nodes only once. To score the actor, we start 50 new walks on each open square, and count
# those that reach the goal within 20 moves.


# %%
@torch.no_grad()
def share_at_goal(model):
    squares = STARTS.repeat(50)
    for _ in range(20):
        moves = model(squares)[0].softmax(dim=1).multinomial(1)[:, 0]
        squares = torch.where(REWARDS[squares] == 0, walk(squares, moves), squares)
    return (REWARDS[squares] == 1).float().mean().item()


# %%
MAZE_STEPS = 600
torch.manual_seed(0)
walker = ActorCritic()
actor_optimizer, critic_optimizer = two_optimizers(walker, torch.optim.Adam, lr=2e-3)
untrained, outputs_at = share_at_goal(walker), {}

progress = Progress(MAZE_STEPS)
for step in progress:
    actor_loss, critic_loss = two_losses(walker)
    walker.zero_grad()
    (actor_loss + critic_loss).backward()
    actor_optimizer.step()
    critic_optimizer.step()
    if step + 1 in (1, 10, 25, 50, 100, 200, 400, MAZE_STEPS):
        progress.plot(share_at_goal=share_at_goal(walker))
        outputs_at[step + 1] = [output.detach() for output in walker(torch.arange(25))]

# %%
score = share_at_goal(walker)
rows = [["untrained", untrained], ["actor-critic", score]]
table(["", "share of walks that reach the goal"], rows)
assert score >= 0.95, "The target is 0.95. Did the training run to its end?"

# %% [markdown]
# That meets our target of 0.95. A longer arrow is a likelier move. Watch the high values spread out
# from the goal, and the arrows follow them.

# %%
mazes = {
    f"After step {at}": plot_maze(MAZE, logits.softmax(dim=1), values)
    for at, (logits, values) in outputs_at.items()
}
flip_through(mazes, label="snapshot")

# %% [markdown]
# ## Which fix
#
# When two losses share a graph, ask **which of them should train the shared part**.
#
# | What you want | What to write |
# |:--|:--|
# | Only one loss trains it, as in a GAN. | Detach the shared tensor, in the other loss alone. |
# | Both train it, as with a shared trunk. | Sum the losses, and call `backward()` once. |
# | Both train it, and you need their gradients one at a time. | `retain_graph=True` on every backward but the last, and every `step()` after the last. |
# | The second loss should see the updated weights. | Run the forward pass again after `step()`, as the GAN does with its discriminator. |
# | A loss contains a gradient. | `create_graph=True` in `torch.autograd.grad`. |
#
# ## Practice
#
# ### Exercise 2: repair (7 minutes)
#
# This GAN tries to skip a forward pass: it scores the fake points once, for both losses. Make it run. Each
# network should learn from its own loss alone.


# %% tags=["exercise"]
def train_thrifty_gan():
    generator, discriminator, g_optimizer, d_optimizer = new_gan()
    for step in range(1, 5):
        real, noise = batch(step)
        fake = generator(noise)
        scores = discriminator(fake)

        d_loss = bce(discriminator(real), 1) + bce(scores, 0)
        d_optimizer.zero_grad()
        d_loss.backward(retain_graph=True)
        d_optimizer.step()

        g_loss = bce(scores, 1)
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()


# %%
check("07.2")

# %% [markdown] tags=["hint"]
# Which weights were saved when `scores` was computed? Which line overwrites them?

# %% [markdown] tags=["hint"]
# Backward can't go through scores that were computed before the update. And should `d_loss` reach
# the generator?

# %% [markdown] tags=["solution"]
# ```diff
# -        scores = discriminator(fake)
# +        scores = discriminator(fake.detach())
# @@
# -        d_loss.backward(retain_graph=True)
# +        d_loss.backward()
# @@
# -        g_loss = bce(scores, 1)
# +        g_loss = bce(discriminator(fake), 1)
# ```
# `d_optimizer.step()` overwrote the weights that the graph of `scores` had saved. So `g_loss`
# needs a forward pass of its own, after the update. The detach keeps `d_loss` out of the generator.

# %% [markdown] tags=["solution"]
# ```diff
# -        d_loss.backward(retain_graph=True)
# -        d_optimizer.step()
# +        d_loss.backward(retain_graph=True, inputs=list(discriminator.parameters()))
# @@
# -        g_loss.backward()
# +        g_loss.backward(inputs=list(generator.parameters()))
# +        d_optimizer.step()
# ```
# This keeps the single forward pass, and delays the update. `inputs=` lists the only parameters that
# get a gradient. The generator now learns against the discriminator from before the update.

# %% [markdown] tags=["also-right"]
# ```diff
# -        d_loss.backward(retain_graph=True)
# +        d_loss.backward()
# @@
# -        g_loss = bce(scores, 1)
# +        g_loss = bce(discriminator(generator(noise)), 1)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        d_optimizer.step()
# @@
#          g_loss.backward()
# +        d_optimizer.step()
# ```
# `g_loss` goes back through the discriminator, and adds to its gradient before it steps. So the
# discriminator learns from its opponent's loss too.

# %% [markdown] tags=["tempting"]
# ```diff
# -        g_loss = bce(scores, 1)
# +        g_loss = bce(discriminator(fake), 1)
# ```
# The gradients are right, but `d_loss` still goes back through the generator for nothing. Detach
# `fake` for `d_loss`, and you won't need `retain_graph=True`.

# %% [markdown] tags=["tempting"]
# ```diff
# -        scores = discriminator(fake)
# +        scores = discriminator(fake.detach())
# @@
# -        g_loss = bce(scores, 1)
# +        g_loss = bce(discriminator(fake.detach()), 1)
# ```
# No loss leads to the generator any more. `g_loss` needs `fake` with its graph.

# %% [markdown]
# ### Exercise 3: repair (4 minutes)
#
# This physics-informed network (PINN) should learn a curve that starts at 1, and whose slope is always
# minus its height. The loop runs, but its gradient is wrong. Repair it, and keep the loss.


# %% tags=["exercise", "any-layers"]
def train_decay():
    curve = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(curve.parameters(), lr=0.05)
    for _ in range(4):
        times = torch.linspace(0, 2, 20)[:, None].requires_grad_()
        heights = curve(times)
        (slopes,) = torch.autograd.grad(heights.sum(), times, retain_graph=True)
        loss = (slopes + heights).square().mean() + (heights[0, 0] - 1).square()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# %%
check("07.3")

# %% [markdown] tags=["hint"]
# The loss depends on the weights through `heights` and through `slopes`. Do both have a graph?

# %% [markdown] tags=["hint"]
# What is `slopes.grad_fn`?

# %% [markdown] tags=["solution"]
# ```diff
# -        (slopes,) = torch.autograd.grad(heights.sum(), times, retain_graph=True)
# +        (slopes,) = torch.autograd.grad(heights.sum(), times, create_graph=True)
# ```
# The slopes had no graph, so backward treated them as constants. The loss contains a gradient, just
# as the GAN's penalty does.

# %% [markdown] tags=["also-right"]
# ```diff
# -        (slopes,) = torch.autograd.grad(heights.sum(), times, retain_graph=True)
# +        slopes = torch.func.grad(lambda t: curve(t).sum())(times)
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        (slopes,) = torch.autograd.grad(heights.sum(), times, retain_graph=True)
# +        (slopes,) = torch.autograd.grad(heights.sum(), times)
# ```
# `autograd.grad` frees the saved tensors in the graph of `heights`, and the loss needs them again.

# %% [markdown] tags=["tempting"]
# ```diff
#          (slopes,) = torch.autograd.grad(heights.sum(), times, retain_graph=True)
# +        slopes.requires_grad_()
# ```
# No graph leads from `slopes` back to the weights. It must be recorded while they are computed.

# %% [markdown]
# ### Exercise 4: find the fault (8 minutes)
#
# One encoder feeds two heads. One head reconstructs the point, and the other tells whether it lies in
# the upper half. Both losses should train the encoder. There is no error, and every weight gets a
# gradient. Yet one of the losses teaches the encoder nothing. Repair that, with one update
# of each weight in a step.


# %% tags=["exercise"]
def train_encoder():
    encoder, decoder, classifier = mlp(2, 8), nn.Linear(8, 2), nn.Linear(8, 1)
    main = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], lr=0.1)
    side = torch.optim.SGD(classifier.parameters(), lr=0.1)
    for step in range(1, 5):
        points, _ = batch(step)
        codes = encoder(points)
        upper = (points[:, 1:] > 0).float()
        class_loss = F.binary_cross_entropy_with_logits(classifier(codes), upper)
        rebuild_loss = F.mse_loss(decoder(codes), points)

        side.zero_grad()
        class_loss.backward(retain_graph=True)
        side.step()

        main.zero_grad()
        rebuild_loss.backward()
        main.step()


# %%
check("07.4")

# %% [markdown] tags=["hint"]
# `side.step()` looks too early. But is the classifier's weight in the graph of `rebuild_loss`?

# %% [markdown] tags=["hint"]
# Follow the encoder's `.grad` through one step. What is in it after each line?

# %% [markdown] tags=["solution"]
# ```diff
#          side.zero_grad()
# -        class_loss.backward(retain_graph=True)
# -        side.step()
# -
#          main.zero_grad()
# -        rebuild_loss.backward()
# +        (class_loss + rebuild_loss).backward()
# +        side.step()
#          main.step()
# ```
# `main.zero_grad()` stood between the two backward calls, and threw away what `class_loss` had
# given the encoder. Clear all gradients, then go backward, then update.
# [Lesson 12](12_weights_that_never_move.ipynb) has more on where `zero_grad()` belongs.

# %% [markdown] tags=["solution"]
# ```diff
#          side.zero_grad()
# +        main.zero_grad()
# @@
# -        main.zero_grad()
#          rebuild_loss.backward()
# ```
# Moving that one line is enough. `side.step()` may stay, because `rebuild_loss` doesn't need the
# classifier's weight.

# %% [markdown] tags=["also-right"]
# ```diff
# -        main.zero_grad()
# @@
#          main.step()
# +        main.zero_grad()
# ```

# %% [markdown] tags=["tempting"]
# ```diff
# -        side.step()
# @@
#          main.step()
# +        side.step()
# ```
# The encoder still learns from `rebuild_loss` alone. What happens to its `.grad` between the two
# backward calls?

# %% [markdown] tags=["tempting"]
# ```diff
# -        main.zero_grad()
# ```
# Both losses reach the encoder now, but so do the gradients of all earlier steps. They must still
# be cleared, once in each step.

# %% [markdown]
# ### Quiz
#
# Click the answer that you think is right.

# %% [markdown] tags=["quiz"]
# **1. Two networks have an optimizer each. What decides how far `loss.backward()` goes?**
#
# - [ ] The optimizer that steps next. :: `backward()` doesn't know about optimizers. `d_loss` gave every
#   layer of the generator a gradient.
# - [x] The loss's computation graph. :: Backward goes to every leaf that the graph leads to, unless you
#   pass `inputs=`.
# - [ ] The optimizer whose `zero_grad()` ran last. :: That clears `.grad`, and leaves the graph
#   as it is.

# %% [markdown] tags=["quiz"]
# **2. After `for_d = fake.detach()`, can `g_loss` still reach the generator through `fake`?**
#
# - [x] Yes. :: `detach()` returns a new tensor on the same memory, with no graph. `fake` keeps its
#   own.
# - [ ] No, `fake` has lost its graph. :: That is what `fake.detach_()` does, with the underscore.
# - [ ] Only with `retain_graph=True`. :: The backward from `d_loss` stops at `for_d`, so it frees
#   none of the generator's nodes.

# %% [markdown] tags=["quiz"]
# **3. You add `retain_graph=True` to the first of two backward calls, and get the in-place error.
# What do you look for first?**
#
# - [ ] A ReLU with `inplace=True`. :: A write in the shared forward pass would have stopped the
#   first backward already.
# - [ ] A second place that needs `retain_graph=True`. :: That keeps saved tensors from being freed, but
#   not from being overwritten.
# - [x] An `optimizer.step()` between the two calls. :: It writes into weights that the shared
#   nodes saved.

# %% [markdown] tags=["quiz"]
# **4. A gradient penalty uses `retain_graph=True` in place of `create_graph=True`. What happens?**
#
# - [ ] The second-backward error. :: Nothing is freed too soon, so it runs.
# - [x] The loss looks right, and the penalty trains nothing. :: The slopes have no graph, so the
#   penalty is a constant.
# - [ ] The same training, with less memory. :: It does use less memory, because it leaves out the graph
#   that the penalty needs.

# %% [markdown]
# ### Remember
#
# - A second-backward error at step 1 points to a shared graph. Sum the losses if both should train
#   it. If one of them should not, detach the shared tensor in that loss.
# - `optimizer.step()` overwrites weights. Call it after every backward that needs them.
# - `retain_graph=True` keeps a graph for another backward. `create_graph=True` also gives the
#   gradient a graph of its own.
#
# Next: [8. Silent faults](08_silent_faults.ipynb).

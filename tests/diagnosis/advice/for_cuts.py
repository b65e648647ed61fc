"""Trials of the advice for a loss that has lost its graph, or a part of it."""

from tests.diagnosis.advice.trials import fault, loop, train

BOTH = "opt = sgd(net, other)"
TWO_OPTIMIZERS = "early = sgd(other)"
OTHER_FIXED = train("F.mse_loss(net(h), y)", before="with torch.no_grad():\n    h = other(x)")
BOTH_LEARN = train("F.mse_loss(nn.Sequential(other, net)(x), y)", before=BOTH)
HARD = "soft + (hard - soft).detach()"


def two_stages(cut):
    return loop(
        "early.zero_grad()",
        f"h = other(x){cut}",
        "update(F.mse_loss(net(h), y))",
        "early.step()",
        before=TWO_OPTIMIZERS,
    )


def straight_through(hard, soft):
    """Takes the gradient at the hard values, and hands it to the soft ones."""
    return loop(
        "opt.zero_grad()",
        "h = net(x)",
        f"{soft}.backward(2 * ({hard} - y).detach() / y.numel())",
        "opt.step()",
    )


WITHOUT_EARLY = {TWO_OPTIMIZERS: "", "early.zero_grad()": "", "early.step()": ""}
ONE_HOT = "F.one_hot(h.argmax(1), 4).float()"

TRIALS = [
    *fault(
        "losses copied into a tensor",
        loop(
            "parts = [F.mse_loss(net(a), b) for a, b in zip(x, y)]",
            "update(torch.tensor(parts).mean())",
        ),
        ("Use {`parts`} as computed, with no copy", {"torch.tensor(": "torch.stack("}),
        right=train(),
    ),
    *fault(
        "a loss wrapped anew",
        loop(
            "loss = (net(x) - y).square().mean()",
            "loss = torch.autograd.Variable(loss, requires_grad=True)",
            "update(loss)",
        ),
        (
            "Use {`loss`} as it is, unwrapped",
            {"torch.autograd.Variable(loss, requires_grad=True)": "loss"},
        ),
        right=train(),
    ),
    *fault(
        "a trip through NumPy",
        loop("h = np.abs(net(x).detach().numpy())", "update(F.mse_loss(torch.from_numpy(h), y))"),
        (
            "Compute the loss from {`net(x)`} itself",
            {"np.abs(net(x).detach().numpy())": "torch.abs(net(x))", "torch.from_numpy(h)": "h"},
        ),
        right=train("F.mse_loss(net(x).relu() + (-net(x)).relu(), y)"),
    ),
    *fault(
        "argmax",
        loop("h = net(x)", f"hard = {ONE_HOT}", "update(F.mse_loss(hard, y))"),
        (
            "a smooth version of {`hard`}, such as `softmax` for `argmax`",
            {ONE_HOT: "h.softmax(1)"},
            train("F.mse_loss(net(x).exp() / net(x).exp().sum(1, keepdim=True), y)"),
        ),
        (
            HARD,
            {"update(F.mse_loss(hard,": f"soft = h.softmax(1)\nupdate(F.mse_loss({HARD},"},
            straight_through(ONE_HOT, "h.softmax(1)"),
        ),
    ),
    *fault(
        "a comparison",
        loop("hard = (net(x) > 0).float()", "update(F.mse_loss(hard, y))"),
        ("`sigmoid` for a comparison", {"(net(x) > 0).float()": "net(x).sigmoid()"}),
        right=train("F.mse_loss(1 / (1 + (-net(x)).exp()), y)"),
    ),
    *fault(
        "rounding",
        loop("soft = 4 * net(x)", "hard = soft.round()", "update(F.mse_loss(hard, y))"),
        (HARD, {"mse_loss(hard,": f"mse_loss({HARD},"}),
        right=straight_through("(4 * h).round()", "(4 * h)"),
    ),
    *fault(
        "a sample that goes into a decoder",
        loop(
            "z = torch.distributions.Normal(other(x), 1.0).sample()",
            "update(F.mse_loss(net(z), y))",
            before=BOTH,
        ),
        ("Draw {`z`} with a distribution's `.rsample()`", {".sample()": ".rsample()"}),
        right=train("F.mse_loss(net(other(x) + torch.randn(8, 4)), y)", before=BOTH),
    ),
    *fault(
        "a sampled coin",
        loop(
            "policy = torch.distributions.Bernoulli(logits=net(x))",
            "action = policy.sample()",
            "cost = action * y",
            "update(cost.mean())",
        ),
        (
            "train on `log_prob` of {`action`}",
            {"cost.mean()": "(cost * policy.log_prob(action)).mean()"},
        ),
        right={"cost.mean()": "-F.binary_cross_entropy_with_logits(net(x), action, cost)"},
    ),
    *fault(
        "a normal sample",
        loop("z = torch.distributions.Normal(net(x), 1.0).sample()", "update(F.mse_loss(z, y))"),
        ("Draw {`z`} with a distribution's `.rsample()`", {".sample()": ".rsample()"}),
        right=train("F.mse_loss(net(x) + torch.randn(8, 4), y)"),
    ),
    *fault(
        "a sample from torch.normal",
        loop("z = torch.normal(net(x), 1.0)", "update(F.mse_loss(z, y))"),
        (
            "Draw {`z`} with a distribution's `.rsample()`",
            {"torch.normal(net(x), 1.0)": "torch.distributions.Normal(net(x), 1.0).rsample()"},
        ),
        right=train("F.mse_loss(net(x) + torch.randn(8, 4), y)"),
    ),
    *fault(
        "a sampled choice",
        loop(
            "policy = torch.distributions.Categorical(logits=net(x))",
            "action = policy.sample()",
            "cost = (action - 2.0).square()",
            "update(cost.mean())",
        ),
        (
            "train on `log_prob` of {`action`}",
            {"cost.mean()": "(cost * policy.log_prob(action)).mean()"},
        ),
        right={"cost.mean()": "-(cost * F.cross_entropy(net(x), action, reduction='none')).mean()"},
    ),
    *fault(
        "a reentrant checkpoint",
        train("F.mse_loss(checkpoint(net, x, use_reentrant=True), y)"),
        ("set `use_reentrant=False`", {"=True": "=False"}),
        right=train(),
    ),
    *fault(
        "a library's Function that is not given the weights",
        loop(
            "h = Recompute.apply(lambda h, w=net[0].weight: h @ w, True, x)",
            "update(F.mse_loss(h, y))",
            before="from torch.utils.checkpoint import CheckpointFunction as Recompute",
        ),
        ("pass the weights in as inputs", {"True, x)": "True, x, net[0].weight)"}),
        right=train("F.mse_loss(x @ net[0].weight, y)"),
    ),
    *fault(
        "a gradient penalty",
        loop(
            "out = net(x.requires_grad_()).sum()",
            "(slope,) = torch.autograd.grad(out, x, retain_graph=True)",
            "update(out / 8 + slope.square().sum())",
        ),
        ("with `torch.autograd.grad(..., create_graph=True)`", {"retain_": "create_"}),
        right=loop(
            "slope = ((1 - net[:2](x) ** 2) * net[2].weight.sum(0)) @ net[0].weight",
            "update(net(x).sum() / 8 + slope.square().sum())",
        ),
    ),
    *fault(
        "data between two stages",
        two_stages(".data"),
        ("Compute {`h`} without `.data`", {".data": ""}, BOTH_LEARN),
    ),
    *fault(
        "a detach between two stages",
        two_stages(".detach()"),
        ("Use {`other(x)`} itself here, without `.detach()`", {".detach()": ""}, BOTH_LEARN),
    ),
    *fault(
        "a detach after a fixed stage",
        two_stages(".detach()"),
        ("take them out of the optimizer", WITHOUT_EARLY, OTHER_FIXED),
        was_right=True,
    ),
    *fault(
        "a forward pass under no_grad",
        loop("with torch.no_grad():", "    h = net(x)", "update((h - y).square().mean())"),
        ("Compute {`h`} outside `no_grad`", {"with torch.no_grad():\nh = net(x)": "h = net(x)"}),
        (
            "turn recording on again",
            {"h = net(x)": "with torch.enable_grad():\n h = net(x)"},
        ),
        right=train(),
    ),
    *fault(
        "a forward pass under inference_mode",
        loop("with torch.inference_mode():", "    h = net(x)", "update((h - y).square().mean())"),
        (
            "Compute {`h`} outside `no_grad`",
            {"with torch.inference_mode():\nh = net(x)": "h = net(x)"},
        ),
        right=train(),
    ),
    *fault(
        "backward in an evaluation",
        loop(
            "update((net(x) - y).square().mean())",
            "with torch.no_grad():",
            "    score = F.mse_loss(net(y), x)",
            "score.backward()",
        ),
        ("only an evaluation, don't call backward", {"score.backward()": ""}),
        right=train(),
    ),
    *fault(
        "everything frozen",
        train(before="net.requires_grad_(False)"),
        (
            "on the weights of {`net`} that should learn",
            {"(False)": "(False)\nnet[2].requires_grad_()"},
        ),
        right=train(before="opt = sgd(net[2])"),
    ),
    *fault(
        "a weight replaced by its update",
        loop(
            "(x @ w).square().mean().backward()",
            "grads.append(w.grad.clone())",
            "with torch.no_grad():",
            "    w = w - 0.1 * w.grad",
            before="w, grads = torch.ones(4, requires_grad=True), []",
        ),
        (
            "as in `{w} -= rate * {w}.grad`",
            {"w = w - 0.1 * w.grad": "w -= 0.1 * w.grad\nw.grad = None"},
        ),
        right=loop(
            "grads.append(x.T @ x @ w / 4)",
            "w = w - 0.1 * grads[-1]",
            before="w, grads = torch.ones(4), []",
        ),
    ),
    *fault(
        "nothing requires grad",
        "w = torch.ones(4)\n(x @ w).square().sum().backward()\ngrads = [w.grad]",
        ("should learn with `requires_grad=True`", {"ones(4)": "ones(4, requires_grad=True)"}),
        right="grads = [2 * x.T @ x.sum(1)]",
    ),
    *fault(
        "a constant loss for an empty batch",
        loop(
            "errors = (net(x) - y).square()[: 8 * (step != 2)]",
            "if len(errors):",
            "    loss = errors.mean()",
            "else:",
            "    loss = torch.tensor(0.0)",
            "update(loss)",
        ),
        ("skip its backward and its step", {"loss = torch.tensor(0.0)": "continue"}),
        right=train(steps=3),
    ),
    *fault(
        "a loss that is capped by a constant",
        loop(
            "loss = F.mse_loss(net(x), y) * (1 + 9 * (step == 2))",
            "if loss > 5:",
            "    loss = torch.tensor(5.0)",
            "update(loss)",
        ),
        ("keep the graph at this line", {"torch.tensor(5.0)": "loss * (5 / loss.item())"}),
        right=loop(
            "loss = F.mse_loss(net(x), y)",
            "update(5 * loss.log() if step == 2 else loss)",
        ),
    ),
]

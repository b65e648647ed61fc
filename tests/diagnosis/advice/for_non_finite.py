"""Trials of the advice for NaN and inf."""

from tests.diagnosis.advice.trials import fault, loop, train

LABELS = "labels = y.argmax(1)"
FAR = "logits = net(x) + torch.tensor([0, 0, 0, -200.0])"
CROSS_ENTROPY = loop(FAR, "update(F.cross_entropy(logits, y.argmax(1)))")
LOWEST = "torch.finfo(torch.float32).min"
PADDING = "padding = torch.zeros(8, 4).bool()\npadding[0] = padding[:, 3] = True"
INSIDE = "add an epsilon inside a `log`, a `sqrt` or a divisor"
ROWS = "rows = torch.arange(8)[:, None] > 0"
ENTROPY = loop(
    "log_p = net(x).masked_fill(torch.arange(4) == 3, -torch.inf).log_softmax(1)",
    "update(WEIGHT * (log_p.exp() * log_p).sum())",
)
ENTROPY_OF_THREE = train(
    "-WEIGHT * torch.distributions.Categorical(logits=net(x)[:, :3]).entropy().sum()"
)
INFINITE = "Set the infinite values in {`log_p.exp() * log_p`} to 0"
MISSING = "y[0] = torch.nan"
WITHOUT_FIRST_ROW = train("F.mse_loss(net(x[1:]), y[1:])")
HALF_SUM = loop(
    "h = (net(x) + 300).half()", "size = h * h", "update(F.mse_loss(size.float() / 9e4, y))"
)
DECAYING = "opt = torch.optim.SGD([w], lr=1e4, weight_decay=1)"

TRIALS = [
    *fault(
        "the log of a softmax",
        loop(FAR, "log_p = logits.softmax(1).log()", "update(F.nll_loss(log_p, y.argmax(1)))"),
        ("such as `log_softmax`", {".softmax(1).log()": ".log_softmax(1)"}),
        (
            "a loss that takes logits",
            {"log_p = logits.softmax(1).log()": "", "nll_loss(log_p": "cross_entropy(logits"},
            loop(FAR, "update((logits.logsumexp(1) - logits[range(8), y.argmax(1)]).mean())"),
        ),
        right=CROSS_ENTROPY,
    ),
    *fault(
        "the log of a row of zeros",
        loop("p = net(x).sigmoid() * rows", "update(-p.log().sum() / 32)", before=ROWS),
        (
            "keep {`p`} where the result is defined: clamp it",
            {"p.log()": "p.clamp(min=1e-8).log()"},
        ),
        (INSIDE, {"p.log()": "(p + 1e-8).log()"}),
        right=train("-F.logsigmoid(net(x[1:])).sum() / 32"),
    ),
    *fault(
        "a division by a norm of zero",
        loop(
            "h = net(x) * rows",
            "update(F.mse_loss(h / h.abs().sum(1, keepdim=True), y))",
            before=ROWS,
        ),
        (INSIDE, {"h.abs().sum(1, keepdim=True)": "(h.abs().sum(1, keepdim=True) + 1e-8)"}),
        right=train("F.mse_loss(F.normalize(net(x[1:]), 1), y[1:]) * 7 / 8"),
    ),
    *fault(
        "a row that is all padding",
        loop(
            "scores = net(x).masked_fill(padding, -torch.inf)",
            "p = scores.softmax(1)",
            "update(F.mse_loss(p, y))",
            before=PADDING,
        ),
        ("Mask {`scores`} with `masked_fill`", {"-torch.inf": LOWEST, "(p, y)": "(p[1:], y[1:])"}),
        ("drop the empty rows before", {"scores.soft": "scores[1:].soft", "(p, y)": "(p, y[1:])"}),
        right=train("F.mse_loss(F.pad(net(x[1:])[:, :3].softmax(1), (0, 1)), y[1:])"),
    ),
    *fault(
        "the mean of an empty selection",
        loop(
            "errors = (net(x) - y).square()",
            "hard = errors[: 2 * (step != 2)]",
            "loss = errors.mean()",
            "loss = loss * hard.mean()",
            "update(loss)",
        ),
        (
            "If {`hard`} may rightly be empty, skip this term then",
            {"loss = loss *": "if len(hard):\n    loss = loss *"},
        ),
        right=train("F.mse_loss(net(x), y) * (1 if step == 2 else F.mse_loss(net(x[:2]), y[:2]))"),
    ),
    *fault(
        "every label masked by mistake",
        train(
            "F.cross_entropy(net(x), labels)",
            steps=10,
            before=f"{LABELS}\nlabels[labels >= 0] = -100",
        ),
        ("in {`F.cross_entropy(net(x), labels)`} should count, mend the line", {">= 0": "== 0"}),
        right=train("F.cross_entropy(net(x), y.argmax(1), ignore_index=0)", steps=10),
    ),
    *fault(
        "a batch with no labels",
        loop(
            "labels = y.argmax(1) if step != 2 else torch.full((8,), -100)",
            "loss = F.cross_entropy(net(x), labels)",
            "assert loss.isfinite()",
            "update(loss)",
        ),
        (
            "rightly have none, skip it",
            {"loss = ": "if (labels == -100).all():\n    continue\nloss = "},
        ),
        right=train("F.cross_entropy(net(x), y.argmax(1))", steps=3),
    ),
    *fault(
        "a learning rate that is too high",
        loop(
            "h = net(x)",
            "update((h.exp() - h * y.abs()).mean())",
            before="opt = torch.optim.SGD(net.parameters(), 5e3)",
        ),
        ("If {`h`} grows from step to step, lower {the learning rate of `opt`}", {"5e3": "0.05"}),
        right=train("F.poisson_nll_loss(net(x), y.abs())"),
    ),
    *fault(
        "a softmax by hand",
        loop("e = (net(x) + 100).exp()", "update(F.mse_loss(e / e.sum(1, keepdim=True), y))"),
        ("use `softmax`", {".exp()": "", "e / e.sum(1, keepdim=True)": "e.softmax(1)"}),
        right={" + 100": ""},
    ),
    *fault(
        "a log-sum-exp by hand",
        train("(net(x) + 100).exp().sum(1).log().mean()"),
        ("or `logsumexp`", {".exp().sum(1).log()": ".logsumexp(1)"}),
        right={" + 100": ""},
    ),
    *fault(
        "a square in float16",
        HALF_SUM,
        ("compute {`h * h`} in float32", {"h * h": "h.float() * h.float()"}),
        right=train("F.mse_loss((net(x) / 300 + 1) ** 2, y)"),
        tolerance=0.01,
    ),
    *fault(
        "the entropy of masked logits",
        ENTROPY.replace("WEIGHT", "0.1"),
        (INFINITE, {"* log_p)": "* log_p.masked_fill(log_p.isinf(), 0))"}),
        right=ENTROPY_OF_THREE.replace("WEIGHT", "0.1"),
    ),
    *fault(
        "the entropy of masked logits, with a weight above 1",
        ENTROPY.replace("WEIGHT", "2"),
        (INFINITE, {"* log_p)": "* log_p.masked_fill(log_p.isinf(), 0))"}),
        right=ENTROPY_OF_THREE.replace("WEIGHT", "2"),
    ),
    *fault(
        "a distance of zero",
        loop("size = (net(x) * rows).square().sum(1)", "update(size.sqrt().mean())", before=ROWS),
        (
            "Keep {`size`} away from that point: put an epsilon inside",
            {"size.sqrt()": "(size + 1e-8).sqrt()"},
        ),
        ("clamp it first", {"size.sqrt()": "size.clamp(min=1e-8).sqrt()"}),
        right=train("net(x[1:]).norm(dim=1).sum() / 8"),
    ),
    *fault(
        "an angle of zero",
        loop("cosine = 1 - net(x).sigmoid() * rows", "update(cosine.acos().mean())", before=ROWS),
        (
            "Keep {`cosine`} away from both ends",
            {"cosine.acos()": "cosine.clamp(-1 + 1e-6, 1 - 1e-6).acos()"},
        ),
        right=train("(-net(x[1:])).sigmoid().acos().sum() / 32"),
    ),
    *fault(
        "the branch that where did not take",
        loop("h = net(x)", "root = h.sqrt()", "update(torch.where(h > 0, root, 0).sum() / 32)"),
        (
            "Select the elements of {`h`} that count first",
            {"h.sqrt()": "h[h > 0].sqrt()", "torch.where(h > 0, root, 0)": "root"},
        ),
        ("Or give `{sqrt}` a safe value", {"h.sqrt()": "torch.where(h > 0, h, 1).sqrt()"}),
        right=train("net(x).clamp(min=1e-20).sqrt().mean()"),
    ),
    *fault(
        "gradients that add up to inf in float16",
        loop(
            "opt.zero_grad()",
            "for _ in range(2):",
            "    (w * 4e4).sum().backward()",
            "opt.step()",
            before="w = nn.Parameter(torch.zeros(4).half())\nopt = torch.optim.SGD([w], lr=1e-6)",
        ),
        ("If it overflowed in float16, keep {the weights `w`}", {".half()": ""}),
        right=train(
            "8e4 * w.sum()", before="w = nn.Parameter(torch.zeros(4))\nopt = torch.optim.SGD([w])"
        ),
    ),
    *fault(
        "a gradient that overflows in float16",
        train(
            "(x.half().abs() * w).float().sum() * 3e4",
            before="w = nn.Parameter(torch.zeros(4).half())\nopt = torch.optim.SGD([w], lr=1e-6)",
        ),
        (
            "If it overflowed in float16, keep {the weights `w`}",
            {"zeros(4).half()": "zeros(4)", "x.half()": "x"},
        ),
        right=train(
            "3e4 * x.abs().sum(0) @ w",
            before="w = nn.Parameter(torch.zeros(4))\nopt = torch.optim.SGD([w])",
        ),
    ),
    *fault(
        "NaN in the inputs",
        train(before="x[0, 0] = torch.nan"),
        (
            "in {`x`} with `torch.isfinite`, and drop their rows",
            {"update(": "ok = x.isfinite().all(1)\nx, y = x[ok], y[ok]\nupdate("},
            WITHOUT_FIRST_ROW,
        ),
        (
            "If you fill them instead",
            {"update(": "x = x.nan_to_num()\nupdate("},
            train(before="x[0, 0] = 0"),
        ),
    ),
    *fault(
        "missing targets that are masked too late",
        loop("errors = (net(x) - y) ** 2", "update(errors[y.isfinite()].mean())", before=MISSING),
        (
            "in {`y`} with `torch.isfinite`, and drop their rows",
            {"errors = ": "ok = y.isfinite().all(1)\nx, y = x[ok], y[ok]\nerrors = "},
        ),
        (
            "take any mask before you do",
            {
                MISSING: f"{MISSING}\nok, y = y.isfinite(), y.nan_to_num()",
                "errors[y.isfinite()]": "errors[ok]",
            },
        ),
        right=WITHOUT_FIRST_ROW,
    ),
    *fault(
        # What `torch.empty` leaves can't be relied on.
        "a weight that was never initialised",
        train(
            "F.mse_loss(net(x) + shift, y)",
            before="shift = nn.Parameter(torch.full((4,), torch.nan))",
        ),
        ("initialise {`shift`}", {"torch.nan))": "torch.nan))\nnn.init.zeros_(shift)"}),
        right=train(),
    ),
    *fault(
        "a gradient divided by its norm of zero",
        loop(
            "opt.zero_grad()",
            "(F.mse_loss(net(x), y) * step).backward()",
            "for p in net.parameters():",
            "    p.grad /= p.grad.norm()",
            "opt.step()",
        ),
        ("add an epsilon to {`p.grad.norm()`}", {".norm()": ".norm() + 1e-8"}),
        right={
            "p.grad /= p.grad.norm()": "p.grad = F.normalize(p.grad.flatten(), dim=0).view_as(p)"
        },
    ),
    *fault(
        "a weight decay that overshoots",
        train("w.sin().sum()", steps=12, before=f"w = nn.Parameter(torch.ones(4))\n{DECAYING}"),
        (
            "If {the weights `w`} grow from step to step, lower {the learning rate of `opt`}",
            {"1e4": "0.1"},
        ),
        right={
            "1e4, weight_decay=1": "0.1",
            "sum())": "sum())\nw.data -= 0.1 * (w.data + 0.1 * w.grad)",
        },
    ),
    *fault(
        "Adam in float16",
        loop(
            "h = net(x.half())",
            "update(F.mse_loss(h.float(), y) / 100)",
            before="net.half()\nopt = torch.optim.Adam(net.parameters())",
        ),
        (
            "Keep {the weights of `net`} in float32",
            {
                "net.half()": "",
                "h = net(x.half())": "with torch.autocast('cpu', torch.float16):\n    h = net(x)",
            },
        ),
        right=train(
            "F.mse_loss(net(x), y) / 100", before="opt = torch.optim.Adam(net.parameters())"
        ),
        tolerance=1e-3,
    ),
]

"""Trials of the advice for a graph that is used again, or kept, and for a write into one."""

from tests.diagnosis.advice.trials import IN_SLOTS, fault, loop, train

ZEROS = "h = torch.zeros(8, 4)"
TRUNCATED = loop(
    "h = other(x + h.data)",
    "update(F.mse_loss(net(h), y))",
    before=f"{ZEROS}\nopt = sgd(net, other)",
)
STATEFUL = """
class Stream(nn.Module):
    h = 0
    def forward(self, x):
        self.h = other(x + self.h)
        return net(self.h)
model, opt = Stream(), sgd(net, other)
for step in range(4):
    update(F.mse_loss(model(x), y))
"""
FIXED_FEATURES = train("F.mse_loss(net(other(x)), y)", before="other.requires_grad_(False)")
CACHE = """
class Model(nn.Module):
    table = None
    def forward(self, h):
        if self.table is None:
            self.table = other(x)
        return net(h * self.table)
model, opt = Model(), sgd(net, other)
for step in range(4):
    loss = F.mse_loss(model(x), y)
    update(loss)
"""
TWO_HEADS = loop(
    "opt.zero_grad()",
    "h = other(x)",
    "F.mse_loss(net(h), y).backward()",
    "F.l1_loss(head(h), y).backward()",
    "opt.step()",
    before="head = mlp()\nopt = sgd(net, other, head)",
)
TWO_UPDATES = loop(
    "first, second = F.mse_loss(net(x), y), F.l1_loss(net(y), x)",
    "opt.zero_grad()",
    "first.backward()",
    "opt.step()",
    "opt.zero_grad()",
    "second.backward()",
    "opt.step()",
)
IN_TURN = loop("update(F.mse_loss(net(x), y))", "update(F.l1_loss(net(y), x))")
AGAIN = "second = F.l1_loss(net(y), x)\nsecond.backward()"
NEW_TENSOR = "Make a new tensor: `{h = h + x}`"
INTO_A_CLONE = "write into a `.clone()` of {`h`} that nothing has used yet"

TRIALS = [
    *fault(
        "a carried state",
        TRUNCATED.replace(".data", ""),
        (
            "replace {`h`} with its `.detach()` after each backward",
            {"y))": "y))\nh = h.detach()"},
            TRUNCATED,
        ),
        (
            "reset it at each step",
            {"h = other(": f"{ZEROS}\nh = other("},
            train("F.mse_loss(net(other(x)), y)", before="opt = sgd(net, other)"),
        ),
    ),
    *fault(
        "a state on the model",
        STATEFUL,
        (
            "replace {`model.h`} with its `.detach()` after each backward",
            {"y))": "y))\nmodel.h = model.h.detach()"},
            TRUNCATED,
        ),
        (
            "make it a local variable",
            {"self.h = other(x + self.h)": "h = other(x)", "net(self.h)": "net(h)"},
            train("F.mse_loss(net(other(x)), y)", before="opt = sgd(net, other)"),
        ),
    ),
    *fault(
        "a bank of earlier results",
        loop(
            "h = net(x)",
            "update(F.mse_loss(h, y))",
            "bank.append(h)",
            steps=16,
            before="bank = collections.deque(maxlen=1000)",
        ),
        ("Put the `.detach()` of each value into {`bank`}", {"append(h)": "append(h.detach())"}),
        right=train(steps=16),
    ),
    *fault(
        "features computed once",
        train("F.mse_loss(net(features), y)", before="opt = sgd(net, other)\nfeatures = other(x)"),
        (
            "compute {`features`} again in every step",
            {"update(": "features = other(x)\nupdate("},
            train("F.mse_loss(nn.Sequential(other, net)(x), y)", before="opt = sgd(net, other)"),
        ),
    ),
    *fault(
        "fixed features computed once",
        train("F.mse_loss(net(features), y)", before="features = other(x)"),
        (
            "If not, compute it under `torch.no_grad()`",
            {"features = other(x)": "with torch.no_grad():\n    features = other(x)"},
        ),
        ("`torch.no_grad()`, or detach it", {"other(x)": "other(x).detach()"}),
        ("Only while no weight behind it is updated", {"y))": "y), retain_graph=True)"}),
        right=FIXED_FEATURES,
    ),
    *fault(
        "a cache",
        CACHE,
        (
            "compute {`model.table`} again in every call",
            {"if self.table is None:\nself.table": "self.table"},
            train("F.mse_loss(net(x * other(x)), y)", before="opt = sgd(net, other)"),
        ),
        (
            "`torch.no_grad()`, or detach it",
            {"other(x)": "other(x).detach()"},
            train("F.mse_loss(net(x * other(x)), y)"),
        ),
    ),
    *fault(
        "a rollout with its graph",
        loop(
            "ratio = (net(x).log_softmax(1) - old).exp()",
            "update((ratio * y).mean())",
            before="old = torch.stack([net(row).log_softmax(0) for row in x])",
        ),
        (
            "Collect these values under `torch.no_grad()`",
            {"old = torch": "with torch.no_grad():\n    old = torch"},
        ),
        right=train(
            "(net(x).softmax(1) / old * y).mean()", before="old = net(x).softmax(1).detach()"
        ),
    ),
    *fault(
        "a total for the log",
        loop(
            "loss = F.mse_loss(net(x), y)",
            "update(loss)",
            "total += loss",
            steps=8,
            before="total = 0",
        ),
        ("give {`total`} `loss.item()`", {"+= loss": "+= loss.item()"}),
        ("or `loss.detach()`", {"+= loss": "+= loss.detach()"}),
        right=train(steps=8),
    ),
    *fault(
        "a total that is never reset",
        loop(
            "for a, b in zip(x, y):",
            "    total = total + F.mse_loss(net(a), b) / 8",
            "update(total)",
            before="total = 0",
        ),
        ("reset it after each backward", {"update(total)": "update(total)\ntotal = 0"}),
        right=train(),
    ),
    *fault(
        "an evaluation that keeps its graphs",
        "scores = []\nfor row in x.repeat(2, 1):\n    scores.append(F.mse_loss(net(row), row))"
        + train(),
        (
            "Run these passes under `torch.no_grad()`",
            {"scores.append(": "with torch.no_grad():\n    scores.append("},
        ),
        right=train("(net(x) - y).square().mean()"),
    ),
    *fault(
        "two heads on one trunk",
        TWO_HEADS,
        (
            "all the weights that they reach, add them and call backward once",
            {
                "F.mse_loss(net(h), y).backward()": "first = F.mse_loss(net(h), y)",
                "F.l1_loss(head(h), y)": "(first + F.l1_loss(head(h), y))",
            },
        ),
        (
            "detach {`h`} where that loss uses it",
            {"head(h)": "head(h.detach())"},
            {"head(h), y).backward()": "head(other(x)), y).backward(inputs=[*head.parameters()])"},
        ),
        (
            "Yes, on the first call",
            {"net(h), y).backward(": "net(h), y).backward(retain_graph=True"},
        ),
        right={"head(h)": "head(other(x))"},
    ),
    *fault(
        "a gradient penalty that frees the graph",
        loop(
            "out = net(x.requires_grad_()).sum()",
            "(slope,) = torch.autograd.grad(out, x)",
            "update(out / 8 + slope.square().sum())",
        ),
        ("a gradient penalty needs `create_graph=True`", {"out, x)": "out, x, create_graph=True)"}),
        right=loop(
            "slope = ((1 - net[:2](x) ** 2) * net[2].weight.sum(0)) @ net[0].weight",
            "update(net(x).sum() / 8 + slope.square().sum())",
        ),
    ),
    *fault(
        "two updates from one forward pass",
        TWO_UPDATES,
        ("Run the forward pass for {`second`} again", {"second.backward()": AGAIN}, IN_TURN),
        (
            "call every backward before the update",
            {"second.backward()": "", "first.backward()": "first.backward()\nsecond.backward()"},
            train("F.mse_loss(net(x), y) + F.l1_loss(net(y), x)"),
        ),
    ),
    *fault(
        "an early step under a checkpoint",
        TWO_UPDATES.replace("net(y)", "checkpoint(net, y, use_reentrant=False)"),
        ("Run the forward pass for {`second`} again", {"second.backward()": AGAIN}),
        right=IN_TURN,
    ),
    *fault(
        "a residual added in place",
        loop("h = net(x).sigmoid()", "h += x", "update(F.mse_loss(h, y))"),
        (NEW_TENSOR, {"h += x": "h = h + x"}),
        right=train("F.mse_loss(net(x).sigmoid(), y - x)"),
    ),
    *fault(
        "a write under a checkpoint",
        "def block(h):\n    h = net(h).sigmoid()\n    h += x\n    return other(h)\n"
        + train("F.mse_loss(checkpoint(block, x, use_reentrant=False), y)"),
        (NEW_TENSOR, {"h += x": "h = h + x"}),
        right=train("F.mse_loss(other(x + net(x).sigmoid()), y)"),
        skip=IN_SLOTS,
    ),
    *fault(
        "a method that works in place",
        loop("h = net(x).sigmoid()", "h.mul_(2)", "update(F.mse_loss(h, y))"),
        ("Make a new tensor: `{h = h.mul(2)}`", {"h.mul_(2)": "h = h.mul(2)"}),
        right=train("F.mse_loss(2 * net(x).sigmoid(), y)"),
    ),
    *fault(
        "a write in the middle of a line",
        train("F.mse_loss(net(x).sigmoid().mul_(2), y)"),
        ("use the out-of-place operation", {"mul_": "mul"}),
        right=train("F.mse_loss(2 * net(x).sigmoid(), y)"),
    ),
    *fault(
        "a layer that works in place",
        train("F.mse_loss(relu(net(x).tanh()), y)", before="relu = nn.ReLU(inplace=True)"),
        ("`inplace=False` in a layer", {"=True": "=False"}),
        right=train("F.mse_loss(net(x).tanh().clamp(min=0), y)"),
    ),
    *fault(
        "a slice computed from another",
        loop("h = net(x)", "h[:, 0] = h[:, 1].sin()", "update(F.mse_loss(h, y))"),
        (INTO_A_CLONE, {"h[:, 0] =": "new = h.clone()\nnew[:, 0] =", "(h, y)": "(new, y)"}),
        right=loop(
            "h = net(x)", "update(F.mse_loss(torch.cat([h[:, 1:2].sin(), h[:, 1:]], 1), y))"
        ),
    ),
    *fault(
        "a recurrence written row by row",
        loop(
            "h = net(x)",
            "for t in range(1, 8):",
            "    h[t] = h[t] + h[t - 1].sin()",
            "update(F.mse_loss(h, y))",
        ),
        (
            "collect them in a list, and `torch.stack` it",
            {
                "h = net(x)": "h = net(x)\nnew = [h[0]]",
                "h[t] = h[t] + h[t - 1].sin()": "new.append(h[t] + new[-1].sin())",
                "(h, y)": "(torch.stack(new), y)",
            },
        ),
        right=loop(
            "rows = list(net(x))",
            "for t in range(1, 8):",
            "    rows[t] = rows[t] + rows[t - 1].sin()",
            "update(F.mse_loss(torch.stack(rows), y))",
        ),
    ),
    *fault(
        "a write into one of several views",
        loop("a, b = net(x).chunk(2, 1)", "a += 1", "update((a * b).mean())"),
        ("Make a new tensor: `{a = a + 1}`", {"a += 1": "a = a + 1"}),
        right=train("((net(x)[:, :2] + 1) * net(x)[:, 2:]).mean()"),
    ),
    *fault(
        "an update while recording",
        loop(
            "(x @ w).square().mean().backward()",
            "grads.append(w.grad)",
            "w -= 0.1 * w.grad",
            "w.grad = None",
            before="w, grads = torch.ones(4, requires_grad=True), []",
        ),
        ("{`w`}, put it under `torch.no_grad()`", {"w -= ": "with torch.no_grad():\n    w -= "}),
        right={"w -= ": "w.data -= "},
    ),
    *fault(
        "a weight masked in the forward pass",
        loop("w = net[0].weight", "w[0] = 0", "update(F.mse_loss(x @ w, y))"),
        ("forward pass, write into a `.clone()` of {`w`}", {".weight": ".weight.clone()"}),
        right=train("F.mse_loss(x[:, 1:] @ net[0].weight[1:], y)"),
    ),
    *fault(
        "a NumPy buffer that is filled again",
        loop(
            "loss = 0",
            "for a, b in zip(x.numpy(), y):",
            "    buffer[:] = a",
            "    loss = loss + F.mse_loss(net(torch.from_numpy(buffer)), b) / 8",
            "update(loss)",
            before="buffer = np.zeros(4, 'float32')",
        ),
        ("Keep {`buffer`} apart from the tensor", {"from_numpy": "tensor"}),
        right=train(),
    ),
    *fault(
        "a picture that is scaled in NumPy",
        loop(
            "h = net(x).sigmoid()",
            "loss = F.mse_loss(h, y)",
            "picture = h.detach().numpy()",
            "picture *= 2",
            "update(loss)",
        ),
        ("`.numpy().copy()` on the way out", {".numpy()": ".numpy().copy()"}),
        right=train("F.mse_loss(net(x).sigmoid(), y)"),
    ),
]

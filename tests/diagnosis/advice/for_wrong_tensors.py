"""Trials of the advice for a `.grad` that is None, a tensor that doesn't fit, and DDP's errors."""

from tests.diagnosis.advice.trials import fault, loop, train

BACKWARD = "F.mse_loss(net(x), y).backward()"
READ = "grads.append(net[0].bias.grad.clone())"
READ_ALL = "grads += [p.grad.clone() for p in net.parameters()]"
SKIP_NONE = {"net.parameters()]": "net.parameters() if p.grad is not None]"}
WITH_BIAS = loop(
    "grads += torch.autograd.grad(F.mse_loss(net(x), y), net[0].bias)",
    "update(F.mse_loss(net(x), y))",
    before="grads = []",
)
INPUT_GRADIENT = "grads = [torch.func.grad(lambda x: F.mse_loss(net(x), y))(x)]"
SCALED = "z = 0.1 * torch.ones(4, requires_grad=True)"
Z_LEARNS = train(
    "F.mse_loss(x * z, y)",
    before="z = nn.Parameter(torch.full((4,), 0.1))\nopt = torch.optim.SGD([z], lr=0.1)",
)
TEACHER = loop(
    "net.last = net(x)",
    "update(F.mse_loss(net.last, y))",
    "if step == 0:",
    "    best = copy.deepcopy(net)",
)
FROM_BEST = "\nupdate(F.mse_loss(net(y), best(y).detach()))"
AFTER_ONE_STEP = (
    train(steps=1)
    + "\nwanted = net(y).detach()"
    + train(steps=3)
    + "\nupdate(F.mse_loss(net(y), wanted))"
)
DISTRIBUTED = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net
        self.spare = other
    def forward(self, h, step):
        return {}
model = Model()
model = nn.parallel.DistributedDataParallel(model)
opt = sgd(model)
for step in range(4):
    update(F.mse_loss(model(x.requires_grad_(), step), y))
"""
UNWRAPPED = {"nn.parallel.DistributedDataParallel(model)": "model"}
WRAP = "model = nn.parallel"

TRIALS = [
    *fault(
        "a gradient read after zero_grad",
        loop(BACKWARD, "opt.step()", "opt.zero_grad()", READ, before="grads = []"),
        (
            "Read `{net[0].bias}.grad` between",
            {READ: "", "opt.zero_grad()": f"{READ}\nopt.zero_grad()"},
        ),
        right=WITH_BIAS,
    ),
    *fault(
        "a gradient read before backward",
        loop("opt.zero_grad()", READ, BACKWARD, "opt.step()", before="grads = []"),
        (
            "Read `{net[0].bias}.grad` after `backward()`",
            {READ: "", BACKWARD: f"{BACKWARD}\n{READ}"},
        ),
        right=WITH_BIAS,
    ),
    *fault(
        "a gradient cleared before the first backward",
        loop("for p in net.parameters():", "    p.grad.zero_()", BACKWARD, "opt.step()"),
        ("To clear it before, set it to None", {"p.grad.zero_()": "p.grad = None"}),
        right=train(),
    ),
    *fault(
        "the result of autograd.grad dropped",
        "x.requires_grad_()\ntorch.autograd.grad(F.mse_loss(net(x), y), x)\n"
        "grads = [x.grad.clone()]",
        ("use its result", {"torch.autograd": "(slope,) = torch.autograd", "x.grad.": "slope."}),
        right=INPUT_GRADIENT,
    ),
    *fault(
        "an input that requires no grad",
        f"{BACKWARD}\ngrads = [x.grad.clone()]",
        ("If you need its gradient, call", {BACKWARD: f"x.requires_grad_()\n{BACKWARD}"}),
        right=INPUT_GRADIENT,
    ),
    *fault(
        "the gradient of a frozen weight",
        f"grads = []\nnet[0].requires_grad_(False)\n{BACKWARD}\n{READ_ALL}",
        ("If it is frozen on purpose, skip", SKIP_NONE),
        right="grads = torch.autograd.grad(F.mse_loss(net(x), y), [*net[2].parameters()])",
    ),
    *fault(
        "the gradient of a copy",
        f"image = x.clone().requires_grad_()\n{BACKWARD}\ngrads = [image.grad.clone()]",
        ("depend on {`image`}, use this very tensor", {"net(x)": "net(image)"}),
        right=INPUT_GRADIENT,
    ),
    *fault(
        "the gradient of an unused weight",
        f"grads = []\nF.mse_loss(net[0](x), y).backward()\n{READ_ALL}",
        ("If it is unused on purpose, skip", SKIP_NONE),
        right="grads = torch.autograd.grad(F.mse_loss(net[0](x), y), [*net[0].parameters()])",
    ),
    *fault(
        "the gradient of a result",
        "h = net(x)\nF.mse_loss(h, y).backward()\ngrads = [h.grad.clone()]",
        ("call `.retain_grad()` on {`h`}", {"net(x)": "net(x)\nh.retain_grad()"}),
        (
            "learn, add `{h} = {h}.detach().requires_grad_()`",
            {"net(x)": "net(x)\nh = h.detach().requires_grad_()"},
        ),
        right="grads = [(net(x) - y) / 16]",
    ),
    *fault(
        "a converted tensor for an optimizer",
        Z_LEARNS.replace("torch.full((4,), 0.1))", "torch.ones(4)).div(10)"),
        ("with `.requires_grad_()` at the end", {".div(10)": ".div(10).detach().requires_grad_()"}),
        right=Z_LEARNS,
    ),
    *fault(
        "a scaled tensor for an optimizer",
        Z_LEARNS.replace("z = nn.Parameter(torch.full((4,), 0.1))", SCALED),
        (
            "with `.requires_grad_()` at the end",
            {SCALED: SCALED + "\nz = z.detach().requires_grad_()"},
        ),
        right=Z_LEARNS,
    ),
    *fault(
        "freezing a result",
        loop("h = other(x)", "h.requires_grad = False", "update(F.mse_loss(net(h), y))"),
        ("After this line, add `{h} = {h}.detach()`", {"other(x)": "other(x)\nh = h.detach()"}),
        right=train("F.mse_loss(net(other(x)), y)"),
    ),
    *fault(
        "a gradient for a slice taken afterwards",
        "loss = F.mse_loss(net(x.requires_grad_()), y)\ngrads = torch.autograd.grad(loss, x[:, 0])",
        (
            "slice the gradient afterwards",
            {"torch.autograd.grad(loss, x[:, 0])": "[torch.autograd.grad(loss, x)[0][:, 0]]"},
        ),
        right=INPUT_GRADIENT.replace("(x)]", "(x)[:, 0]]"),
    ),
    *fault(
        "a gradient for unused weights",
        "grads = torch.autograd.grad(F.mse_loss(net[0](x), y), [*net.parameters()])[:2]",
        ("Pass `allow_unused=True`", {"()])": "()], allow_unused=True)"}),
        right="F.mse_loss(net[0](x), y).backward()\ngrads = [p.grad for p in net[0].parameters()]",
    ),
    *fault(
        "a gradient for a plain input",
        "grads = torch.autograd.grad(F.mse_loss(net(x), y), x)",
        ("Call `requires_grad_()` on {`x`} before", {"grads =": "x.requires_grad_()\ngrads ="}),
        right=INPUT_GRADIENT,
    ),
    *fault(
        "a gradient for frozen weights",
        "net[0].requires_grad_(False)\n"
        "grads = torch.autograd.grad(F.mse_loss(net(x), y), [*net.parameters()])",
        ("a frozen weight, leave it out", {"*net.parameters": "*net[2].parameters"}),
        right=f"{BACKWARD}\ngrads = [p.grad for p in net[2].parameters()]",
    ),
    *fault(
        "a loss that is not reduced",
        train("(net(x) - y).square()"),
        ("Reduce {it} with `.mean()`", {".square()": ".square().mean()"}, train()),
        (
            "`.sum()` if you mean the total",
            {".square()": ".square().sum()"},
            train("F.mse_loss(net(x), y, reduction='sum')"),
        ),
    ),
    *fault(
        "targets from inference mode",
        loop(
            "with torch.inference_mode():",
            "    wanted = other(x)",
            "update(F.mse_loss(net(x), wanted))",
        ),
        ("Make {`wanted`} under `torch.no_grad()` instead", {"inference_mode": "no_grad"}),
        ("take a `.clone()` of it outside", {"wanted))": "wanted.clone()))"}),
        right=train("F.mse_loss(net(x), other(x).detach())"),
    ),
    *fault(
        "a copy of a model that keeps a record",
        TEACHER.replace("(net.last, y)", "(net(x), y)") + FROM_BEST,
        ("computed from {`net.last`}, store it with", {"= net(x)": "= net(x).detach()"}),
        right=AFTER_ONE_STEP,
    ),
    *fault(
        "a copy of a model that keeps its output",
        TEACHER + FROM_BEST,
        ("set it to None once it has been used", {"if step": "net.last = None\nif step"}),
        (
            "`copy.deepcopy` on its `state_dict()`",
            {
                "copy.deepcopy(net)": "copy.deepcopy(net.state_dict())",
                "best(y)": "torch.func.functional_call(net, best, y)",
            },
        ),
        right=AFTER_ONE_STEP,
    ),
    *fault(
        "NumPy for the log",
        loop("h = net(x)", "shown = h.numpy()", "update((h - y).square().mean())"),
        ("use `{h}.detach().cpu().numpy()`", {".numpy()": ".detach().cpu().numpy()"}),
        right=train(),
    ),
    *fault(
        "NumPy for the loss",
        train("np.square(net(x) - y).mean()"),
        ("stay with tensors", {"np.": "torch."}),
        right=train(),
    ),
    *fault(
        "a part that DDP never sees used",
        DISTRIBUTED.format("self.net(h)"),
        ("never used, remove it", {"self.spare = other": ""}),
        ("freeze it before you wrap", {WRAP: f"model.spare.requires_grad_(False)\n{WRAP}"}),
        right=train(),
    ),
    *fault(
        "a part that only some batches use",
        DISTRIBUTED.format("self.net(h if step % 2 else self.spare(h))"),
        (
            "`find_unused_parameters=True`",
            {"(model)\nopt": "(model, find_unused_parameters=True)\nopt"},
        ),
        right=UNWRAPPED,
    ),
    *fault(
        "a layer under two checkpoints",
        "saving = functools.partial(checkpoint, use_reentrant=True)"
        + DISTRIBUTED.format("saving(self.net, saving(self.net, self.spare(h)))"),
        ("pass `use_reentrant=False`", {"=True": "=False"}),
        right=train("F.mse_loss(net(net(other(x))), y)", before="opt = sgd(net, other)"),
    ),
    *fault(
        "a penalty with a backward of its own",
        DISTRIBUTED.format("self.net(self.spare(h))").replace(
            "update(F.mse_loss(model(x.requires_grad_(), step), y))",
            "loss = F.mse_loss(model(x, step), y)\n"
            "    opt.zero_grad()\n"
            "    net[0].weight.square().sum().backward()\n"
            "    loss.backward()\n"
            "    opt.step()",
        ),
        (
            "add the losses up for one backward",
            {
                "self.spare(h))": "self.spare(h)), self.net[0].weight.square().sum()",
                "loss = F.mse_loss(model(x, step), y)": "out, penalty = model(x, step)",
                "net[0].weight.square().sum().backward()": "",
                "loss.backward()": "(F.mse_loss(out, y) + penalty).backward()",
            },
        ),
        right=UNWRAPPED,
    ),
]

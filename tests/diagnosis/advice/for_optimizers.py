"""Trials of the advice on what an optimizer holds, and on clearing, clipping and stepping."""

from tests.diagnosis.advice.trials import fault, loop, train

BACKWARD = "F.mse_loss(net(x), y).backward()"
HALVES = "for a, b in zip(x.chunk(2), y.chunk(2)):"
HALF = "    (F.mse_loss(net(a), b) / 2).backward()"
CLIP = "nn.utils.clip_grad_norm_(net.parameters(), 0.1)"
CLIPPED = loop(
    "opt.zero_grad()",
    BACKWARD,
    "norm = torch.cat([p.grad.flatten() for p in net.parameters()]).norm()",
    "for p in net.parameters():",
    "    p.grad *= 0.1 / norm",
    "opt.step()",
)
SCALER = "scaler = torch.amp.GradScaler('cpu')"
SCALED = "scaler.scale(F.mse_loss(net(x), y)).backward()"
WARM_UP = "scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: n / 9)"
WARMING_UP = loop(
    "opt.param_groups[0]['lr'] = 0.05 * step / 9", "update(F.mse_loss(net(x), y))", steps=9
)
MODEL = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net
        self.part = {}
    def forward(self, h):
        return {}
model = Model()
opt = sgd(model)
for step in range(4):
    update(F.mse_loss(model(x), y))
"""
LAYER = "nn.Linear(4, 4)"
WITH_LAYER = train("F.mse_loss(layer(net(x)), y)", before=f"layer = {LAYER}\nopt = sgd(net, layer)")
WITH_GAIN = train(
    "F.mse_loss(net(x) * gain, y)",
    before="gain = torch.ones(4, requires_grad=True)\nopt.add_param_group({'params': [gain]})",
)
GAIN = "torch.ones(4, requires_grad=True)"
NEW_HEAD = f"net[2] = {LAYER}"
OTHER_LEARNS = train("(other(x) - y).square().mean()", before="opt = sgd(other)")
REBUILD = "If {`%s`} is the model that you mean to train, build `{%s}` from it"
ACTOR_AND_CRITIC = loop(
    "own, foreign = F.mse_loss(net(x), y), net(other(x)).mean()",
    "opt.zero_grad()",
    "second.zero_grad()",
    "own.backward()",
    "foreign.backward()",
    "opt.step()",
    "second.step()",
    before="second = sgd(other)",
)

TRIALS = [
    *fault(
        "a clip before backward",
        loop("opt.zero_grad()", CLIP, BACKWARD, "opt.step()"),
        (
            "Clip between {`F.mse_loss(net(x), y).backward()`} and `{opt}.step()`",
            {CLIP: "", "opt.step()": f"{CLIP}\nopt.step()"},
        ),
        right=CLIPPED,
    ),
    *fault(
        "a clip of another model",
        loop("opt.zero_grad()", BACKWARD, CLIP.replace("net", "other"), "opt.step()"),
        ("clip the weights that it updates", {"other.": "net."}),
        right=CLIPPED,
    ),
    *fault(
        "a clip of a spent generator",
        loop(
            "opt.zero_grad()",
            BACKWARD,
            "nn.utils.clip_grad_norm_(weights, 0.1)",
            "opt.step()",
            before="weights = net.parameters()",
        ),
        (
            "If {`weights`} came from `parameters()`, it can be gone through only once: call that",
            {"(weights,": "(net.parameters(),"},
        ),
        ("keep it as a list", {"net.parameters()": "list(net.parameters())"}),
        right=CLIPPED,
    ),
    *fault(
        "a clip out of place",
        loop(
            "opt.zero_grad()",
            BACKWARD,
            "for p in net.parameters():",
            "    p.grad.clamp(-0.01, 0.01)",
            "opt.step()",
        ),
        ("Clip {`p.grad`} in place, with `clamp_`", {"clamp": "clamp_"}),
        right={"p.grad.clamp(-0.01, 0.01)": "nn.utils.clip_grad_value_(p, 0.01)"},
    ),
    *fault(
        "a clip between batches",
        loop("opt.zero_grad()", HALVES, HALF, f"    {CLIP}", "opt.step()"),
        ("just before `{opt}.step()`", {CLIP: "", "opt.step()": f"{CLIP}\nopt.step()"}),
        right=CLIPPED,
    ),
    *fault(
        "a clip of scaled gradients",
        loop("opt.zero_grad()", SCALED, CLIP, "scaler.step(opt)", "scaler.update()", before=SCALER),
        (
            "Call `{scaler}.unscale_({opt})` before you clip",
            {CLIP: f"scaler.unscale_(opt)\n{CLIP}"},
        ),
        right=CLIPPED,
    ),
    *fault(
        "a loss that goes through the other network",
        ACTOR_AND_CRITIC,
        (
            "{`foreign.backward()`} to its own weights: pass it `inputs=list({other}.param",
            {"foreign.backward()": "foreign.backward(inputs=list(other.parameters()))"},
            {"net(other(x))": "copy.deepcopy(net)(other(x))"},
        ),
    ),
    *fault(
        "two losses that are both for both networks",
        ACTOR_AND_CRITIC,
        (
            "meant to train both parts, add them",
            {"own.backward()\nforeign.backward()": "(own + foreign).backward()"},
            train("F.mse_loss(net(x), y) + net(other(x)).mean()", before="opt = sgd(net, other)"),
        ),
        was_right=True,
    ),
    *fault(
        "an optimizer of the frozen part",
        train(before="opt = sgd(net[0])\nnet[0].requires_grad_(False)"),
        (
            "If part of {`net[0]`} should learn, call `requires_grad_(True)` on it, after",
            {"(False)": "(False)\nnet[0].requires_grad_(True)"},
            train(before="net[2].requires_grad_(False)"),
        ),
        (
            "build `{opt}` from those",
            {"sgd(net[0])": "sgd(net[2])"},
            train("F.mse_loss(net[2](net[:2](x).detach()), y)"),
        ),
    ),
    *fault(
        "a step without brackets",
        loop("opt.zero_grad()", BACKWARD, "opt.step"),
        (
            "Call `{opt}.step()`, with the brackets, after {`F.mse_loss(net(x), y).backward()`}",
            {"opt.step": "opt.step()"},
        ),
        right=train(),
    ),
    *fault(
        "no step after a scaled backward",
        loop("opt.zero_grad()", SCALED, before=SCALER),
        (
            "Call `{scaler}.step({opt})` and then",
            {SCALED: f"{SCALED}\nscaler.step(opt)\nscaler.update()"},
        ),
        right=train(),
    ),
    *fault(
        "a warm-up that never starts",
        train(steps=9, before=WARM_UP),
        ("call `{scheduler}.step()` after each `{opt}.step()`", {"y))": "y))\nscheduler.step()"}),
        right=WARMING_UP,
    ),
    *fault(
        "no zero_grad",
        loop(BACKWARD, "opt.step()"),
        (
            "`{opt}.zero_grad()` just before this backward",
            {BACKWARD: f"opt.zero_grad()\n{BACKWARD}"},
        ),
        right=train(),
    ),
    *fault(
        "no zero_grad, with two batches",
        loop(HALVES, HALF, "opt.step()"),
        (
            "`{opt}.zero_grad()` once in each step, just before the first",
            {HALVES: f"opt.zero_grad()\n{HALVES}"},
        ),
        right=train(),
    ),
    *fault(
        "updates by hand that never clear",
        loop(
            "(x @ w + b).square().mean().backward()",
            "grads += [w.grad.clone(), b.grad.clone()]",
            "with torch.no_grad():",
            "    w -= 0.1 * w.grad",
            "    b -= 0.1 * b.grad",
            before=f"w, b, grads = {GAIN}, torch.ones(8, requires_grad=True), []",
        ),
        (
            ".grad = None` after each update{, and so for the others}",
            {"0.1 * b.grad": "0.1 * b.grad\nw.grad = b.grad = None"},
        ),
        right={
            "(x @ w + b).square().mean().backward()": "w.grad, b.grad = "
            "torch.autograd.grad((x @ w + b).square().mean(), [w, b])"
        },
    ),
    *fault(
        "zero_grad before the step",
        loop(BACKWARD, "opt.zero_grad()", "opt.step()"),
        (
            "order: `{opt}.zero_grad()`, {`F.mse_loss(net(x), y).backward()`}, `{opt}.step()`",
            {"opt.zero_grad()": "", BACKWARD: f"opt.zero_grad()\n{BACKWARD}"},
        ),
        right=train(),
    ),
    *fault(
        "zero_grad for each batch",
        loop(HALVES, "    opt.zero_grad()", HALF, "opt.step()"),
        (
            "`{opt}.zero_grad()` once in each step, before the first",
            {"opt.zero_grad()": "", HALVES: f"opt.zero_grad()\n{HALVES}"},
        ),
        right=train(),
    ),
    *fault(
        "layers in a list",
        MODEL.format(f"[{LAYER}]", "self.part[0](self.net(h))"),
        ("Make {`model.part`} an `nn.ModuleList`", {f"[{LAYER}]": f"nn.ModuleList([{LAYER}])"}),
        right=WITH_LAYER,
    ),
    *fault(
        "fixed layers in a list",
        MODEL.format(f"[{LAYER}]", "self.part[0](self.net(h))"),
        (
            "call `requires_grad_(False)` on it",
            {LAYER: f"{LAYER}.requires_grad_(False)"},
            train("F.mse_loss(layer(net(x)), y)", before=f"layer = {LAYER}"),
        ),
        was_right=True,
    ),
    *fault(
        "layers in a dict",
        MODEL.format(f"dict(last={LAYER})", "self.part['last'](self.net(h))"),
        ("`nn.ModuleDict`", {f"dict(last={LAYER})": f"nn.ModuleDict(dict(last={LAYER}))"}),
        right=WITH_LAYER,
    ),
    *fault(
        "parameters in a list",
        MODEL.format("[nn.Parameter(torch.ones(4))]", "self.net(h) * self.part[0]"),
        (
            "`nn.ParameterList`",
            {"[nn.Parameter(": "nn.ParameterList([nn.Parameter(", "))]": "))])"},
        ),
        right=WITH_GAIN,
    ),
    *fault(
        "a plain tensor on a module",
        MODEL.format(GAIN, "self.net(h) * self.part"),
        ("for a single tensor an `nn.Parameter`", {GAIN: f"nn.Parameter({GAIN})"}),
        right=WITH_GAIN,
    ),
    *fault(
        "a Parameter that is converted",
        MODEL.format("nn.Parameter(torch.ones(4).double()).float()", "self.net(h) * self.part"),
        (
            "the last thing that you do to {`model.part`}",
            {".double()).float()": ".double().float())"},
        ),
        right=WITH_GAIN,
    ),
    *fault(
        "a head that is replaced late",
        train(before=NEW_HEAD),
        (
            "with `{opt}.add_param_group`",
            {NEW_HEAD: NEW_HEAD + "\nopt.add_param_group({'params': net[2].parameters()})"},
        ),
        ("build `{opt}` after this line", {NEW_HEAD: f"{NEW_HEAD}\nopt = sgd(net)"}),
        right=train(before=f"net = nn.Sequential(*net[:2], {LAYER})\nopt = sgd(net)"),
    ),
    *fault(
        "a layer that is made in forward",
        MODEL.format("None", f"{LAYER}(self.net(h))"),
        ("once, in `__init__`, before `{opt}` is built", {LAYER: "self.part", "None": LAYER}),
        right=WITH_LAYER,
    ),
    *fault(
        "an optimizer of the original",
        train("F.mse_loss(model(x), y)", before="model = copy.deepcopy(net)"),
        (REBUILD % ("model", "opt"), {"deepcopy(net)": "deepcopy(net)\nopt = sgd(model)"}),
        right=train(),
    ),
    *fault(
        "an optimizer of a newer model",
        train(before="opt = sgd(other)"),
        ("`{opt}` has the newer model, `{other}`", {"net(x)": "other(x)"}, OTHER_LEARNS),
        (REBUILD % ("net", "opt"), {"sgd(other)": "sgd(net)"}, train()),
    ),
    *fault(
        "two optimizers of one model",
        loop(
            "second.zero_grad()",
            "update(F.mse_loss(net(other(x)), y))",
            "second.step()",
            before="second = sgd(net)",
        ),
        (REBUILD % ("other", "second"), {"sgd(net)": "sgd(other)"}),
        right=train("F.mse_loss(net(other(x)), y)", before="opt = sgd(net, other)"),
    ),
]

"""Trials of the advice for a custom Function, and for a function under `checkpoint`."""

import textwrap

from autograd_diagnosis.graph.internals import SLOTS_ARE_OPEN
from tests.diagnosis.advice.trials import IN_BACKWARD, fault, loop, train

LOSS = "F.mse_loss(Op.apply(net(x)), y)"
SAVING = "ctx.save_for_backward(a)\nreturn a.sin()"
SLOPE = "return grad * ctx.saved_tensors[0].cos()"
SINE = train("F.mse_loss(net(x).sin(), y)")
OWN_CONTEXT = "keep nothing of one call in {`%s`}"
ONE_EACH = "Return one value for each argument of `{Op}.apply`"


def function(forward, backward, rest=None, takes="a"):
    forward, backward = (textwrap.indent(body, "    ") for body in (forward, backward))
    methods = f"@staticmethod\ndef forward(ctx, {takes}):\n{forward}\n"
    methods += f"@staticmethod\ndef backward(ctx, grad):\n{backward}\n"
    head = "class Op(torch.autograd.Function):\n"
    return head + textwrap.indent(methods, "    ") + (rest or train(LOSS))


TWO_BACKWARDS = (
    "out = Op.apply(net(x))\nout.square().sum().backward(retain_graph=True)\nout.mean().backward()"
)
ONE_BACKWARD = "out = net(x).sin()\n(out.square().sum() + out.mean()).backward()"
INNER_CALL = {"ctx.inner, grad)": "ctx.inner, grad, retain_graph=True)"}

TRIALS = [
    *fault(
        "a Function called as an instance",
        """
        class Op(torch.autograd.Function):
            def forward(self, a):
                self.save_for_backward(a)
                return a.sin()
            def backward(self, grad):
                return grad * self.saved_tensors[0].cos()
        for step in range(4):
            update(F.mse_loss(Op()(net(x)), y))
        """,
        (
            "static methods that take `ctx`, and call `{Op}.apply(...)`",
            {
                "def forward(self,": "@staticmethod\ndef forward(ctx,",
                "def backward(self,": "@staticmethod\ndef backward(ctx,",
                "self.save_for": "ctx.save_for",
                "self.saved": "ctx.saved",
                "Op()": "Op.apply",
            },
        ),
        right=SINE,
    ),
    *fault(
        "too few gradients",
        function(
            "return a * k", "return grad * 2", train("Op.apply(net(x), 2).sin().mean()"), "a, k"
        ),
        (ONE_EACH, {"grad * 2": "grad * 2, None"}),
        right=train("(2 * net(x)).sin().mean()"),
    ),
    *fault(
        "a gradient of another shape",
        function("return a.sum(1)", "return grad", train("Op.apply(net(x)).sin().mean()")),
        (ONE_EACH, {"return grad": "return grad[:, None].expand(8, 4)"}),
        right=train("net(x).sum(1).sin().mean()"),
    ),
    *fault(
        "too few arguments",
        function(
            "return 2 * a, -a", "return 2 * grad", train("torch.mul(*Op.apply(net(x))).mean()")
        ),
        (
            "Give `{Op}.backward` one argument after `ctx` for each output",
            {"ctx, grad)": "ctx, grad, second)", "2 * grad": "2 * grad - second"},
        ),
        right=train("-2 * net(x).square().mean()"),
    ),
    *fault(
        "the incoming gradient ignored",
        function(SAVING, "return ctx.saved_tensors[0].cos()"),
        (
            "by the incoming gradient of `{Op}.backward`",
            {"return ctx.saved": "return grad * ctx.saved"},
        ),
        right=SINE,
    ),
    *fault(
        "a write into a shared gradient",
        function(
            "return -a",
            "return grad.neg_()",
            loop("h = net(x)", "update(F.mse_loss(h + Op.apply(other(h)), y))"),
        ),
        ("Compute out of place", {"neg_()": "neg()"}),
        right=train("F.mse_loss(net(x) - other(net(x)), y)"),
        skip=IN_BACKWARD,
    ),
    *fault(
        "a write into the input",
        function(
            "a.mul_(2)\nreturn a.clone()", "return 2 * grad", train("Op.apply(net(x).exp()).mean()")
        ),
        ("Compute out of place", {"a.mul_(2)": "a = a.mul(2)"}),
        right=train("2 * net(x).exp().mean()"),
    ),
    *fault(
        "the output on ctx",
        function("ctx.out = out = a.exp()\nreturn out", "return grad * ctx.out"),
        (
            "In place of {`ctx.out`}, save it",
            {
                "ctx.out = out = a.exp()": "out = a.exp()\nctx.save_for_backward(out)",
                "* ctx.out": "* ctx.saved_tensors[0]",
            },
        ),
        right=train("F.mse_loss(net(x).exp(), y)"),
    ),
    *fault(
        "a tensor on ctx, overwritten",
        function(
            "ctx.a = a\nreturn a.sin()",
            "return grad * ctx.a.cos()",
            loop("h = net(x)", "out = Op.apply(h)", "h += 1", "update(F.mse_loss(out + h, y))"),
        ),
        (
            "Save a `.clone()` of it",
            {"ctx.a = a": "ctx.save_for_backward(a.clone())", "ctx.a.": "ctx.saved_tensors[0]."},
        ),
        right=train("F.mse_loss(net(x).sin() + net(x) + 1, y)"),
    ),
    *fault(
        "the first ctx kept",
        "kept = {}\n"
        + function(
            "if not kept:\n    kept['ctx'] = ctx\n" + SAVING, SLOPE.replace("ctx", "kept['ctx']")
        ),
        (
            OWN_CONTEXT % "kept['ctx']",
            {"if not kept:\nkept['ctx'] = ctx": "", "kept['ctx'].": "ctx."},
        ),
        right=SINE,
        skip="" if SLOTS_ARE_OPEN else "this PyTorch can't read a `ctx` whose output is gone",
    ),
    *fault(
        "a tensor on the class",
        function(
            "Op.a = a.detach()\nreturn a.sin()",
            "return grad * Op.a.cos()",
            train("Op.apply(net(Op.apply(net(x)))).mean()"),
        ),
        (
            OWN_CONTEXT % "Op.a",
            {"Op.a = a.detach()": "ctx.save_for_backward(a)", "Op.a.": "ctx.saved_tensors[0]."},
        ),
        right=train("net(net(x).sin()).sin().mean()"),
        skip=IN_BACKWARD,
    ),
    *fault(
        "a graph of its own, used twice",
        function(
            "with torch.enable_grad():\n"
            "    ctx.inner = a.detach().requires_grad_()\n"
            "    ctx.result = ctx.inner.sin()\n"
            "return ctx.result.detach()",
            "return torch.autograd.grad(ctx.result, ctx.inner, grad)",
            TWO_BACKWARDS,
        ),
        ("Pass `retain_graph=True` to this inner call", INNER_CALL),
        ("Yes, but on the inner call", INNER_CALL),
        right=ONE_BACKWARD,
    ),
    *fault(
        "a backward that enters the outer graph",
        function(
            SAVING,
            "(a,) = ctx.saved_tensors\n"
            "with torch.enable_grad():\n"
            "    a.sin().backward(grad)\n"
            "return a.grad",
        ),
        (
            "Detach the saved inputs",
            {"ctx.saved_tensors": "ctx.saved_tensors\na = a.detach().requires_grad_()"},
        ),
        right=SINE,
        skip=IN_BACKWARD,
    ),
    *fault(
        "a backward that records nothing",
        function(
            SAVING,
            "(a,) = ctx.saved_tensors\nout = a.sin()\nreturn torch.autograd.grad(out, a, grad)",
        ),
        (
            "Compute what you differentiate under `torch.enable_grad()`",
            {
                "out = a.sin()": "a = a.detach().requires_grad_()\n"
                "with torch.enable_grad():\n    out = a.sin()"
            },
        ),
        right=SINE,
        skip=IN_BACKWARD,
    ),
    *fault(
        "a backward in NumPy, differentiated",
        function(
            SAVING,
            "(a,) = ctx.saved_tensors\nreturn grad * torch.from_numpy(np.cos(a.detach().numpy()))",
            loop(
                "h = net(x)",
                "(slope,) = torch.autograd.grad(Op.apply(h).sum(), h, create_graph=True)",
                "update(F.mse_loss(slope, y))",
            ),
        ),
        (
            "write backward with differentiable operations",
            {"torch.from_numpy(np.cos(a.detach().numpy()))": "a.cos()"},
        ),
        right=train("F.mse_loss(net(x).cos(), y)"),
    ),
    *fault(
        "forward called directly",
        function("return (a > 0).float()", "return grad", train(LOSS)).replace(
            "apply(", "forward(None, "
        ),
        ("Call `{Op}.apply(...)`, which puts", {"forward(None, net": "apply(net"}),
        right=loop("h = net(x)", "update(F.mse_loss(h - h.detach() + (h > 0), y))"),
    ),
    *fault(
        "the result marked as not differentiable",
        function("out = a * 2\nctx.mark_non_differentiable(out)\nreturn out", "return grad * 2"),
        ("mark only indices and masks", {"ctx.mark_non_differentiable(out)": ""}),
        right=train("F.mse_loss(net(x) * 2, y)"),
    ),
    *fault(
        "a weight that apply is not given",
        function(
            "return a + net[0].bias", "return grad", train("F.mse_loss(Op.apply(x), y)"), takes="a"
        ),
        (
            "Pass every weight to `apply`",
            {
                "a + net[0].bias": "a + bias",
                "ctx, a)": "ctx, a, bias)",
                "apply(x)": "apply(x, net[0].bias)",
                "return grad": "return grad, grad.sum(0)",
            },
        ),
        right=train("F.mse_loss(x + net[0].bias, y)"),
    ),
    *fault(
        "a random size under a checkpoint",
        """
        import random
        random.seed(0)
        def block(h):
            rows = random.randint(1, 8)
            return net(h[:rows])
        for step in range(4):
            update(checkpoint(block, x, use_reentrant=False).square().mean())
        """,
        (
            "Make {`block`} depend on its arguments alone: draw or look up the value outside",
            {
                "block(h)": "block(h, rows)",
                "rows = random.randint(1, 8)": "",
                "block, x,": "block, x, random.randint(1, 8),",
            },
        ),
        right={"checkpoint(block, x, use_reentrant=False)": "block(x)"},
    ),
]

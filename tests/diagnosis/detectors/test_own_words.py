"""A fix has the program's own names, and general words where a name could be the wrong one."""

import pytest

pytestmark = pytest.mark.filterwarnings("ignore")

LOOP = "for _ in range(4):\n    "
NEGATIVE = "score, count = -net(x).abs(), torch.zeros(())\n"
SHOWN = {
    "a method": (NEGATIVE + "update(score.sqrt().sum())", "keep `score` where"),
    "a function": (NEGATIVE + "update(torch.sqrt(2 * score).sum())", "keep `2 * score` where"),
    "a divisor": (NEGATIVE + "update(score.sum() / count / 8)", "keep `count` where"),
    "a function of two tensors": (
        NEGATIVE + "update(torch.xlogy(score, count).sum())",
        "keep the input of `torch.xlogy(score, count)` where",
    ),
    "attention, which is not given the scores": (
        "h, layer = net(x), nn.MultiheadAttention(4, 1)\n"
        "update(layer(h, h, h, torch.ones(8).bool())[0].sum())",
        "Mask the scores with",
    ),
    "a base": (NEGATIVE + "update((score**0.5 - y**2).sum())", "keep `score` where"),
    "a method with a tensor": (
        NEGATIVE + "update(score.div(count).sum())",
        "keep the input of `score.div(count)` where",
    ),
    "one of two": (
        NEGATIVE + "update((score.sqrt() + y.abs().sqrt()).sum())",
        "keep `score` or `y.abs()` where",
    ),
    "a division inside a library, beside one of the program's": (
        NEGATIVE + "normal, n = torch.distributions.Normal(score, count, False), 8\n"
        "update(normal.log_prob(score).sum() / n)",
        "keep the input of `",
    ),
    "braces": (NEGATIVE + "update({'a': score}['a'].sqrt().sum())", "`{'a': score}['a']`"),
    "the optimizer of the weights that it reached": (
        "fast, slow = sgd(other), sgd(net)\nother(x).mul(999).exp().sum().backward()\nfast.step()",
        "lower the learning rate of `fast`",
    ),
    "a backward through a wrapper": (
        "runner = types.SimpleNamespace(backward=torch.Tensor.backward)\n"
        f"{LOOP}fit = net(x).sum()\n    runner.backward(fit)\n    opt.zero_grad(), opt.step()",
        "`opt.zero_grad()`, `runner.backward(fit)`, `opt.step()`",
    ),
    "a layer that is made in every step": (
        f"{LOOP}head = nn.Linear(4, 4)\n    update(head(net(x)).sum())",
        "Make `head` once, in `__init__`, before `opt` is built",
    ),
}


@pytest.mark.parametrize("name", SHOWN)
def test_the_fix_has_the_programs_words(watch, name):
    program, words = SHOWN[name]
    assert words in watch(program).findings[0].fix


def test_without_the_source_the_verdict_stays(watch):
    (found,) = watch(NEGATIVE + 'exec("update(score.sqrt().sum())")').findings
    assert found.cause == "nan-in-forward" and "keep the input of `sqrt` where" in found.fix


@pytest.mark.parametrize(
    "check",
    ["assert loss < 1e9", "ok = loss.isfinite()\nif not ok:\n    raise ValueError('diverged')"],
)
def test_a_check_for_nan_is_explained_in_any_spelling(expect, check):
    expect(f"loss = net(x).log().mean()  # culprit: non-finite nan-in-forward\n{check}")


@pytest.mark.parametrize(
    "program",
    [
        "loss, nan = net(x).log().mean(), {}\nnan['count']",
        "mask = torch.zeros(4).log()\nassert len(mask) == 5",
    ],
)
def test_another_error_is_not_put_down_to_nan(watch, program):
    run = watch(program)
    assert run.error and run.findings == []


def test_a_backward_with_no_second_derivative_is_found_in_any_spelling(expect):
    expect("""
        class Sine(torch.autograd.Function):
            @staticmethod
            def forward(ctx, a):
                ctx.slope = a.cos()
                return a.sin()
            @staticmethod
            def backward(ctx, g):
                return g * ctx.slope  # culprit: no-grad-fn custom-function
        x.requires_grad_()
        (d,) = torch.autograd.grad(Sine.apply(x).sum(), x, create_graph=True)
        d.sum().backward()
    """)

"""Runs one program on two autograd engines: the one that lesson 10 builds, and PyTorch."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from autograd_diagnosis.graph.internals import FREED_PHRASE, OVERWRITTEN_PHRASE

_ERRORS = {
    "freed": ("FreedError", FREED_PHRASE),
    "overwritten": ("OverwrittenError", OVERWRITTEN_PHRASE),
}


def error_word(error: BaseException) -> str | None:
    """Which of the two errors this is, on either engine. A learner's class counts, not its text."""
    classes = [one.__name__ for one in type(error).__mro__]
    ours = [word for word, (name, _) in _ERRORS.items() if name in classes]
    theirs = [word for word, (_, phrase) in _ERRORS.items() if phrase in str(error)]
    return next(iter(ours + theirs), None)


def result_of(program: Callable[..., Any], *arguments: Any) -> Any:
    """The numbers that the program returns, or the error it ends in: "freed" or "overwritten"."""
    try:
        result = program(*arguments)
    except RuntimeError as error:
        if word := error_word(error):
            return word
        raise
    return None if result is None else result.data.tolist()


def same_result(one: Any, other: Any) -> bool:
    """The same error, or the same numbers as far as PyTorch's float32 can tell."""
    if isinstance(one, str | None) or isinstance(other, str | None):
        return bool(one == other)
    return np.shape(one) == np.shape(other) and np.allclose(one, other, rtol=1e-3, atol=1e-3)


def describe(result: Any) -> str:
    if isinstance(result, str):
        return f"error: {result}"
    return str(result if result is None else np.round(result, 3).tolist())


def random_program(seed: int) -> Callable[[Any], Any]:
    """A program that takes `torch.tensor` or its like, and returns a gradient.

    Its text is its `__doc__`. It has either writes or repeated backward calls, and never both:
    which error came first would depend on the order of the nodes, which each engine chooses.
    """
    rng = random.Random(seed)
    writes = rng.random() < 0.5
    lines = ["w = tensor([0.3, -0.7], requires_grad=True)", "t0 = w + 0.5"]
    names = ["t0"]
    # Both factors of a product require grad, since PyTorch would save only one of them otherwise.
    formulas = ["{a} + {b}", "{a} * {b}", "{a} * w", "{a}.sin()", "{a}.detach() + {b}", "w.exp()"]
    for _ in range(rng.randint(3, 9)):
        operands = {"a": rng.choice(names), "b": rng.choice(names)}
        if rng.random() < 0.7:
            names.append(f"t{len(names)}")
            lines.append(f"{names[-1]} = {rng.choice(formulas).format(**operands)}")
        elif writes:
            statements = ["{a} += 1", "{a} += w", "{a}.detach().add_(1)", "w.detach().add_(1)"]
            lines.append(rng.choice(statements).format(**operands))
        else:
            lines.append(f"{operands['a']}.sum().backward(retain_graph={rng.random() < 0.3})")
    lines += [f"({names[-1]} + {rng.choice(names)}).sum().backward()", "return w.grad"]

    source, scope = "\n    ".join(["def program(tensor):", *lines]), dict[str, Any]()
    exec(source, scope)
    scope["program"].__doc__ = source
    return scope["program"]

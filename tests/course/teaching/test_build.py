"""Exercises in which the learner builds a block, or a piece that a driver compares with PyTorch."""

import linecache

import jupytext
import pytest
import torch
from torch import nn

from autograd_clinic.teaching import exercises, yours_or_ours
from autograd_clinic.teaching.exercises import Exercise, judge
from tools.lesson_source import to_exercises, to_notebook

LESSON = """
# %% tags=["exercise"]
class MyBlock(nn.Module):
    def forward(self, x): ...

# %%
check("99.1")

# %% tags=["driver"]
def examples():
    yield MyBlock(4), torch.randn(3, 4, 5, 6, requires_grad=True)

# %% [markdown] tags=["solution"]
# ```python
# class MyBlock(nn.Module):
#     def __init__(self, width):
#         super().__init__()
#         self.a = nn.Conv2d(width, width, 3, padding=1)
#         self.b = nn.Conv2d(width, width, 3, padding=1)
#         self.norm = nn.BatchNorm2d(width)
#
#     def forward(self, x):
#         left = self.norm(self.a(x)).relu()
#         right = self.b(x)
#         return torch.cat([left, right + x], dim=1)
# ```
# Two branches.

# %% [markdown] tags=["tempting"]
# ```diff
# -        return torch.cat([left, right + x], dim=1)
# +        return torch.cat([left, right], dim=1)
# ```
# The skip connection is missing.

# %% tags=["exercise"]
def my_slope(x): ...

# %%
check("99.2")

# %% tags=["driver"]
def comparisons():
    x = torch.tensor(3.0, requires_grad=True)
    (x * x).backward()
    yield "the slope at 3", my_slope(3.0), x.grad
    assert my_slope(0.0) == 0, "A parabola is flat at 0."

# %% [markdown] tags=["solution"]
# ```python
# def my_slope(x):
#     return TWO * x
# ```
"""
CELLS = jupytext.reads(LESSON, "py:percent").cells
EXERCISES = {number: Exercise(**parts) for number, parts in to_exercises(CELLS).items()}
BLOCK, SLOPE = EXERCISES.values()


def after_running(code):
    namespace = {"torch": torch, "nn": nn, "TWO": 2, "__name__": "__main__"}
    linecache.cache["<cell>"] = (len(code), None, code.splitlines(keepends=True), "<cell>")
    exec(compile(code, "<cell>", "exec"), namespace)
    return namespace


def verdict_on(*edits):
    code = BLOCK.solutions[0]
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in code
        code = code.replace(old, new)
    return judge(BLOCK, after_running(code))


def test_the_driver_stays_out_of_the_notebook():
    assert not any("def examples" in cell.source for cell in to_notebook(CELLS).cells)


def test_an_untouched_cell_is_not_judged():
    for exercise in (BLOCK, SLOPE):
        assert judge(exercise, after_running(exercise.starter)).passed is None


@pytest.mark.parametrize(
    "edits",
    [
        (),
        ("self.a", "self.zebra"),
        ("self.a(x)", "self.B(x)", "self.b(x)", "self.a(x)", "self.B", "self.b"),
        ("left = ", "right = self.b(x); left = ", "        right = self.b(x)\n", ""),
        (
            "nn.BatchNorm2d(width)",
            "nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(inplace=True))",
            ".relu()",
            "",
        ),
    ],
)
def test_names_and_order_of_layers_do_not_matter(edits):
    assert verdict_on(*edits).passed


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        (("right + x", "right - x"), "sizes of its own, here `MyBlock(4)`"),
        (("return ", ""), "Is a `return` missing"),
        (("nn.BatchNorm2d(width)", "..."), "A `...` is still there"),
        (("return ", "return ...  # "), "It returns `...`"),
        (("dim=1", "dim=0"), "shape `(3, 8, 5, 6)`. Yours is a tensor of shape `(6, 4, 5, 6)`"),
        (("self.b(x)", "self.a(x)"), "never uses your layer `b`"),
        (("self.b(x)", "nn.Conv2d(4, 4, 1)(x)"), "not in `parameters()`"),
        (("3, padding=1", "1"), "asks for a layer with parameters of shapes `(4, 4, 3, 3)`"),
        (("nn.BatchNorm2d(width)", "nn.Identity()"), "A layer is missing"),
        (("right + x", "x.add_(right)"), "modifies its input in place"),
        (("left, right + x", "right + x, left"), "right numbers in the wrong order"),
        (("dim=1)", "dim=1) / 2"), "0.5 times what it should be"),
        (("dim=1)", "dim=1).relu()"), "None of your values is negative"),
        (("right + x", "right", "self.b", "self.other"), "The skip connection is missing."),
        (("right + x", "right + x.detach()"), "the gradient of its input is wrong"),
        (("self.b(x)", "self.b(x).detach()", "right + x", "right + x"), "gradient of its input"),
        (("right = ", "left *= 1; right = "), "In-place error"),
        (
            ("right = self.b(x)", "right = self.kept = getattr(self, 'kept', self.b(x))"),
            "a second call of the same module",
        ),
    ],
)
def test_each_way_of_being_wrong_has_its_message(edits, expected):
    verdict = verdict_on(*edits)
    assert verdict.passed is False and expected in verdict.message


def test_another_mistake_does_not_get_the_tempting_answers_reason():
    assert "skip connection" not in verdict_on("right + x", "right - x").message


def test_an_error_is_shown_at_the_learners_line():
    assert verdict_on("self.b(x)", "self.c(x)").line == "your line 10:  right = self.c(x)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("x + x", "passes every test"),
        ("x", "The slope at 3 should be `6`. Yours is `3`."),
        ("x + 3", "A parabola is flat at 0."),
        ("y", "NameError"),
    ],
)
def test_comparisons(body, expected):
    assert expected in judge(SLOPE, after_running(f"def my_slope(x): return {body}")).message


@pytest.mark.parametrize(("body", "is_mine"), [("x + x", True), ("x", False)])
def test_the_lesson_goes_on_with_the_learners_piece_only_if_it_passes(monkeypatch, body, is_mine):
    monkeypatch.setattr(exercises, "load", EXERCISES.get)
    names = after_running(f"def my_slope(x): return {body}")
    mine, names["yours_or_ours"] = names["my_slope"], yours_or_ours
    exec("slope = yours_or_ours('99.2')", names)
    assert names["slope"](4) == 8 and names["my_slope"] is mine
    assert (names["slope"] is mine) == is_mine

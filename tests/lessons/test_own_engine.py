"""Lesson 10, for a learner who wrote every piece in a way of their own."""

import re

import pytest
import torch

from autograd_clinic.teaching.engines import random_program, result_of, same_result
from autograd_clinic.teaching.exercises import judge, load
from tests.lessons.test_exercises import names_at_each_check
from tools.lesson_source import ROOT, answers, apply_diff, read_source, to_notebook
from tools.running import run_notebook

LESSON = "10_build_an_autograd"
ANSWER = re.compile(r"^## (\S+) (right|wrong): (.*?)\n```(diff|python)\n(.*?)\n```", re.M | re.S)


def blind_answers(number, label):
    """The code of each answer with this label, by its title."""
    text = (ROOT / "tests" / "lessons" / "answers" / f"{LESSON}.md").read_text(encoding="utf-8")
    return {
        title: apply_diff(load(number).starter, code) if form == "diff" else code
        for *key, title, form, code in ANSWER.findall(text)
        if key == [number, label]
    }


def verdict_on(number, *cells):
    names = dict(names_at_each_check(LESSON)[number])
    for cell in cells:
        exec(compile(cell, "<cell>", "exec"), names)
    before = dict(names), dict(names["Tensor"].__init__.__globals__)
    verdict = judge(load(number), names)
    assert before == (names, names["Tensor"].__init__.__globals__), "The check changed a name."
    return verdict


@pytest.mark.slow
@pytest.mark.parametrize("choice", range(4))
def test_the_learners_own_pieces_run_every_later_cell(choice):
    cells = read_source(LESSON)
    notebook, written = to_notebook(cells), {}
    for number, parts in answers(cells).items():
        right = [parts["also-right"][0]["code"], *blind_answers(number, "right").values()]
        assert len(right) == 4, "Each right answer needs a run."
        written[parts["starter"]] = right[choice]
    for cell in notebook.cells:
        cell.source = written.pop(cell.source, cell.source)
    assert not written
    run_notebook(notebook)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    errors = [output.ename for output in outputs if "ename" in output]
    assert errors[1:] == ["FreedError", "RuntimeError", "OverwrittenError", "RuntimeError"]
    assert "<solution" not in str(outputs) and "uses its own" not in str(outputs)
    # Without the version check, the loss stays right and the gradient doesn't.
    rows = outputs[-1].data["text/plain"].splitlines()[1:]
    numbers = [[float(item) for item in row.split(" | ")[1:]] for row in rows]
    assert numbers == [[25, 30], [25, 36], [25, -30]]


@pytest.mark.parametrize(
    ("number", "title", "expected"),
    [
        ("10.2", "saves the array", "gets a NumPy array in `saved`, where it needs a `Tensor`."),
        ("10.3", "stops at a None", "One AccumulateGrad node is missing."),
        ("10.4", "drops the None", "For `y = c * w; y.backward()` with w = 2.0 and the constant c"),
        ("10.7", "records no node", "`x` should get a new node"),
        ("10.7", "saves its operands", "your node saves tensors"),
        ("10.7", "counts a write", "the version of `other` changes"),
        ("10.7", "uses +=", "calls the very piece that you are writing"),
    ],
)
def test_a_wrong_piece_is_told_what_is_wrong(number, title, expected):
    (code,) = [code for its, code in blind_answers(number, "wrong").items() if title in its]
    verdict = verdict_on(number, code)
    assert verdict.passed is False and expected in verdict.message, verdict


def test_a_piece_is_not_blamed_for_an_earlier_one():
    broken = "topological_order = my_topological_order = lambda root: [root]"
    right, wrong = load("10.4").solutions[0], load("10.4").tempting[0]["code"]
    assert verdict_on("10.4", broken, right).passed

    right, wrong = (code.replace("topological", "my_topological") for code in (right, wrong))
    assert verdict_on("10.4", load("10.3").solutions[0], right).passed
    assert "`w.grad` should be" in verdict_on("10.4", broken, wrong).message
    verdict = verdict_on("10.4", broken, right)
    assert not verdict.passed and "is right, but it calls `my_topological_order`" in verdict.message


def test_a_cell_that_has_not_run_is_named():
    names = {**names_at_each_check(LESSON)["10.2"], "my_exp": lambda x: x}
    del names["Tensor"]
    assert "earlier cells first: name 'Tensor'" in judge(load("10.2"), names).message


def test_random_programs_end_in_all_three_ways():
    results = [result_of(random_program(seed), torch.tensor) for seed in range(100)]
    assert {r if isinstance(r, str) else len(r) for r in results} == {"freed", "overwritten", 2}


def test_results_that_differ_are_told_apart():
    assert same_result([1.0, 2.0], [1.0, 2.0001]) and same_result("freed", "freed")
    assert not same_result([1.0, 2.0], [1.0, 2.1])
    assert not same_result("freed", "overwritten") and not same_result([1.0], "freed")
    assert not same_result([1.0], 1.0) and not same_result(None, [1.0])


def test_another_error_is_not_hidden():
    with pytest.raises(RuntimeError, match="does not require grad"):
        result_of(lambda: torch.ones(1).backward())

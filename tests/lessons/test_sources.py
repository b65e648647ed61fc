"""The stored notebooks are what their sources say, and suit a reader and a learner."""

import ast
import itertools
import json
import re

import nbformat
import pytest

from autograd_clinic.resources import JOB_SCRIPT
from autograd_clinic.teaching.widgets import WIDGET_VIEW
from tools import lesson_source
from tools.lesson_source import ROOT, lesson_names, read_source, tag_of
from tools.lesson_time import minutes

ALL = lesson_names()
WITH_PRACTICE = [name for name in ALL if name[:2].isdigit() and name[:2] != "00"]
TESTS = ["entry_test", "exit_test"]


def stored(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)


def outputs(name):
    return [output for cell in stored(name).cells for output in cell.get("outputs", [])]


def test_every_notebook_has_a_source():
    assert sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb")) == ALL


@pytest.mark.parametrize("name", ALL)
def test_the_notebook_is_built_from_its_source(name):
    def essence(notebook):
        return [(cell.cell_type, cell.source, cell.metadata) for cell in notebook.cells]

    assert essence(stored(name)) == essence(lesson_source.to_notebook(read_source(name)))


@pytest.mark.parametrize("name", WITH_PRACTICE + TESTS)
def test_the_exercises_are_built_from_the_source(name):
    text = (ROOT / "data" / "exercises" / f"{name}.json").read_text(encoding="utf-8")
    assert json.loads(text) == lesson_source.to_exercises(read_source(name))


@pytest.mark.parametrize("name", ALL)
def test_every_cell_ran_and_only_tagged_cells_raised(name):
    # nbval compares against these outputs, so this is what makes it fail when an error goes away.
    for cell in stored(name).cells:
        if cell.cell_type == "code":
            assert cell.execution_count, cell.source
            raised = any(output.output_type == "error" for output in cell.outputs)
            assert raised == (tag_of(cell) == "raises-exception"), cell.source
            assert len(cell.source.splitlines()) <= 36, cell.source


@pytest.mark.parametrize("name", ALL)
def test_the_outputs_suit_a_reader_with_no_kernel(name):
    for output in outputs(name):
        data = output.get("data", {})
        assert output.get("name") != "stderr", output.text
        assert WIDGET_VIEW not in data
        assert "image/png" not in data, "pass the figure to show(), with its alt text"
        assert not re.search(r'<img src="[^"]*"(?! alt="[^"])', data.get("text/html", ""))
        text = re.sub(r'base64,[^"]*', "", json.dumps(output))
        assert not re.search(r"site-packages|ipykernel_|/(home|root|tmp|work|Users)/", text)


@pytest.mark.parametrize("name", ALL)
def test_links_lead_somewhere(name):
    text = "\n".join(cell.source for cell in stored(name).cells if cell.cell_type == "markdown")
    text = re.sub(r"(?s)<pre>.*?</pre>", "", text)  # `heads[0](x)` in a diff is no link.
    assert not re.search(r"\w@\d", re.sub("`[^`]*`", "", text)), "JupyterLab links it as an address"
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        assert target in ("", JOB_SCRIPT) or target.removesuffix(".ipynb") in ALL, target
        if anchor:
            cells = stored(target.removesuffix(".ipynb") or name).cells
            titles = re.findall(r"^#+ (.*)", "\n".join(cell.source for cell in cells), re.M)
            assert anchor in [title.replace(" ", "-") for title in titles]


@pytest.mark.parametrize("name", ALL)
def test_no_assert_gives_a_prediction_away(name):
    for question, cell in itertools.pairwise(stored(name).cells):
        if "**Predict" in question.source and cell.cell_type == "code":
            assert "assert " not in cell.source, cell.source
        if tag_of(cell) == "claim":
            assert cell.metadata.jupyter.source_hidden


@pytest.mark.parametrize("name", [*WITH_PRACTICE, "appendix_boxes_and_anchors"])
def test_the_lesson_and_the_start_page_state_the_estimated_time(name):
    wanted = minutes(stored(name))
    assert f"Allow {wanted} minutes" in " ".join(stored(name).cells[0].source.split())
    start_page = "".join(cell.source for cell in stored("00_start_here").cells)
    assert re.search(rf"\({name}.ipynb\) [|(] ?{wanted} ", start_page)
    assert wanted <= 60 or name > "07"


@pytest.mark.parametrize("name", ALL)
def test_every_assert_says_what_went_wrong(name):
    tree = ast.parse((lesson_source.SOURCES / f"{name}.py").read_text(encoding="utf-8"))
    assert not [n.lineno for n in ast.walk(tree) if isinstance(n, ast.Assert) and not n.msg]


@pytest.mark.parametrize("name", WITH_PRACTICE)
def test_the_quiz_has_feedback_on_every_option(name):
    questions = [cell.source for cell in read_source(name) if tag_of(cell) == "quiz"]
    assert len(questions) in ((12,) if name == "14_a_real_job" else (3, 4))
    for question in questions:
        _, options = lesson_source.quiz_options(question)
        assert len(options) >= 3
        assert sum(right for right, _, _ in options) == 1
        assert all(option and feedback for _, option, feedback in options)


@pytest.mark.parametrize("name", ALL)
def test_a_prediction_has_one_right_option_and_feedback_on_all(name):
    for cell in read_source(name):
        if tag_of(cell) == "predict":
            _, options = lesson_source.quiz_options(cell.source)
            assert len(options) >= 2 and sum(right for right, _, _ in options) == 1, cell.source
            assert all(option and feedback for _, option, feedback in options), cell.source


@pytest.mark.parametrize("name", TESTS)
def test_the_entry_and_exit_test_show_no_answer(name):
    assert not any("<details>" in cell.source for cell in stored(name).cells)


def test_a_double_click_gives_no_answer_away():
    quiz = nbformat.v4.new_markdown_cell("Which?\n- [x] This. :: Yes.\n- [ ] That. :: No.")
    for tag in ("quiz", "predict", "hint"):
        quiz.metadata.tags = [tag]
        (cell,) = lesson_source.to_notebook([quiz]).cells
        assert cell.metadata.editable is False
        first_screen = "".join(cell.source.splitlines()[:35])
        assert "Shift+Enter" in first_screen and "This." not in first_screen


def test_a_diff_that_does_not_fit_is_refused():
    assert lesson_source.apply_diff("a\nb\nc", " a\n-b\n+x\n@@\n c\n+d") == "a\nx\nc\nd"
    with pytest.raises(ValueError, match="2 times"):
        lesson_source.apply_diff("a\nb\na", "-a")

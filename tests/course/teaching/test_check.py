"""`check`, and the other helpers, as a notebook calls them."""

from types import SimpleNamespace

import ipywidgets
import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from matplotlib.figure import Figure

from autograd_clinic.classroom import progress_file
from autograd_clinic.classroom.learner import Learner
from autograd_clinic.teaching import Progress, browse, exercises, kernel, table
from autograd_clinic.teaching import progress as progress_module
from autograd_clinic.teaching.exercises import load


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell.instance()
    shell.run_cell("import torch; from autograd_clinic.teaching import check")
    yield shell
    shell.reset()
    InteractiveShell.clear_instance()


def checked(shell, number, cell=""):
    shell.run_cell(cell, store_history=True).raise_error()
    with capture_output() as captured:
        shell.run_cell(f"check({number!r})").raise_error()
    return captured.outputs[0].data["text/plain"]


def test_from_unrun_to_right_and_back(shell):
    exercise = load("01.2")
    assert "Run the exercise's cell first" in checked(shell, "01.2")
    assert checked(shell, "01.2", exercise.starter + "  # hm").startswith("Not done yet.")
    assert checked(shell, "01.2", exercise.solutions[0]).startswith("Right.")
    assert checked(shell, "01.2").startswith("Right.")
    assert checked(shell, "01.2", exercise.tempting[0]["code"]).startswith("Not yet.")


def test_an_error_is_shown_at_the_learners_line(shell):
    text = checked(shell, "01.2", load("01.2").starter.replace("scores.exp()", "scoers.exp()"))
    assert "'scoers' is not defined" in text
    assert "your line 5:  shares = scoers.exp()" in text


def test_missing_earlier_cells_are_not_the_learners_fault(shell):
    assert "earlier cells first" in checked(shell, "02.1", load("02.1").solutions[0])


def test_a_prediction_forgives_case_and_explains_its_form(shell):
    checked(shell, "01.1", load("01.1").starter)
    assert checked(shell, "01.1", "second_backward = ' Runs'").startswith("Right.")
    assert "in quotes" in checked(shell, "01.1", "second_backward = True")


def test_verdicts_are_recorded_with_the_wrong_answer(shell, monkeypatch):
    recorded = []
    monkeypatch.setattr(exercises, "record_verdict", lambda *verdict: recorded.append(verdict[:3]))
    checked(shell, "01.1", load("01.1").tempting[0]["code"])
    checked(shell, "01.1", load("01.1").solutions[0])
    assert recorded == [("01.1", False, "'freed'"), ("01.1", True, "")]


def test_checking_the_same_wrong_answer_again_makes_nobody_stuck(shell, monkeypatch, tmp_path):
    def status():
        return Learner("", progress_file.read(tmp_path / progress_file.NAME)).status("01.2")

    monkeypatch.setattr(kernel, "learners_folder", lambda: tmp_path)
    wrong = load("01.2").tempting[0]["code"]
    for _ in range(4):
        checked(shell, "01.2", wrong)
    assert status() == "tried"
    for edit in ("\nunused = 1", "\nunused = 2"):
        checked(shell, "01.2", wrong + edit)
    assert status() == "stuck"


def test_a_cell_that_fails_is_not_judged_by_its_last_version(shell):
    wrong = load("01.2").starter.replace("scores.exp()", "scoers.exp()")
    assert "scoers" in checked(shell, "01.2", wrong)
    shell.run_cell(load("01.2").starter.replace("range(4):", "range(4)"), store_history=True)
    text = checked(shell, "01.2")
    assert "SyntaxError" in text and "for step in range(4)" in text and "scoers" not in text


def test_an_unknown_exercise():
    with pytest.raises(ValueError, match="no exercise '01.99'"):
        load("01.99")


def test_a_table_keeps_text_as_text(shell):
    with capture_output() as captured:
        table(["<b>"], [["`a<b`"], [0.126]])
    html = captured.outputs[0].data["text/html"]
    assert "&lt;b&gt;" in html and "<code>a&lt;b</code>" in html and ">0.13<" in html


def test_a_slider_has_a_still_and_shows_its_errors(shell, monkeypatch):
    boxes = []
    make_box = ipywidgets.VBox
    monkeypatch.setattr(ipywidgets, "VBox", lambda parts: boxes.append(parts) or make_box(parts))
    with capture_output() as captured:
        browse(2, lambda index: Figure(figsize=(1, 1 / (1 - index))), alt="empty")
    assert 'alt="empty"' in captured.outputs[0].data["text/html"]
    assert not captured.outputs[0].metadata, "only a build of the lessons records the frames"
    slider, view = boxes[0]
    slider.value = 2
    assert "ZeroDivisionError" in view.value


def test_progress_counts_like_range_and_ends_with_its_curve(shell):
    progress, seen = Progress(3), []
    with capture_output() as captured:
        for step in progress:
            seen.append(step)
            progress.plot(loss=1 / (step + 1))
    assert seen == [0, 1, 2]
    assert "3 of 3" in captured.outputs[-1].data["text/html"]
    assert "<img" in captured.outputs[-1].data["text/html"]


def test_the_clock_runs_during_a_long_step(shell, monkeypatch):
    seconds = iter(range(0, 100, 3))
    monkeypatch.setattr(progress_module, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    progress = Progress(1)
    with capture_output() as captured:
        for _ in progress:
            progress.tick()
    assert "0 of 1, 3 s" in captured.outputs[1].data["text/html"]


def test_set_up_reminds_only_on_binder(shell, monkeypatch):
    monkeypatch.delenv("BINDER_REPO_URL", raising=False)
    with capture_output() as elsewhere:
        kernel.set_up()
    monkeypatch.setenv("BINDER_REPO_URL", "anything")
    with capture_output() as on_binder:
        kernel.set_up()
    assert len(on_binder.outputs) == len(elsewhere.outputs) + 1
    assert "Download" in on_binder.outputs[-1].data["text/html"]


def test_set_up_notes_an_untested_pytorch(shell, monkeypatch):
    monkeypatch.setattr("torch.__version__", "2.5.1")
    with capture_output() as captured:
        kernel.set_up()
    assert "This is PyTorch 2.5.1," in captured.outputs[-1].data["text/html"]

"""The first cell of the Colab edition, in a shell of this process. Drive is a plain folder."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from autograd_clinic.classroom import progress_file
from autograd_clinic.classroom.overview import overview
from autograd_clinic.classroom.progress_file import NAME, Attempt
from autograd_clinic.teaching import colab, kernel
from autograd_clinic.teaching.expected_errors import checksum, go_on_after


def new_shell():
    return InteractiveShell(config=Config(HistoryManager={"enabled": False}))


@pytest.fixture(autouse=True)
def restore_main(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


@pytest.fixture
def said(monkeypatch):
    said = []
    monkeypatch.setattr(colab, "remark", said.append)
    return said


@pytest.fixture
def drive(tmp_path, monkeypatch):
    (tmp_path / "Drive" / "MyDrive").mkdir(parents=True)

    def mount(place):
        if not Path(place).exists():
            Path(place).symlink_to(tmp_path / "Drive")

    monkeypatch.setitem(sys.modules, "google.colab.drive", SimpleNamespace(mount=mount))
    return tmp_path / "Drive" / "MyDrive" / colab.IN_DRIVE


@pytest.fixture
def runtime(tmp_path, monkeypatch, said):
    """Turns to the runtime of this name, and makes it on first use."""
    shells = {}

    def turn_to(name):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        if name not in shells:
            shells[name] = new_shell()
        for module in (colab, kernel):
            monkeypatch.setattr(module, "get_ipython", lambda: shells[name])
        return shells[name]

    return turn_to


def solve(shell, number):
    kernel.record_verdict(number, True)
    shell.run_cell("pass")


def recorded(path):
    return [attempt.exercise for attempt in progress_file.read(path).attempts]


def test_a_second_start_keeps_progress_and_edits(runtime, tmp_path, said):
    shell, copy = runtime("a"), tmp_path / "a" / colab.COPY
    colab.start("02_hourglass")
    solve(shell, "02.1")
    (copy / "cases" / "README.md").write_text("mine")
    colab.start("02_hourglass")
    assert Path.cwd() == copy and not (copy / colab.COPY).exists()
    assert recorded(copy / NAME) == ["02.1"]
    assert (copy / "cases" / "README.md").read_text() == "mine"
    assert "lost when this runtime ends" in said[-1]


def test_uploaded_files_are_taken_in_once_and_others_are_named(runtime, tmp_path, said):
    shell = runtime("a")
    colab.start("01_what_backward_needs")
    solve(shell, "01.1")
    download = (tmp_path / "a" / colab.COPY / NAME).read_text()
    runtime("b")
    Path("progress (1).jsonl").write_text(download, "utf-8-sig", newline="\r\n")
    Path("data.jsonl").write_text('{"image": 1}\n')
    for _ in range(2):
        colab.start("00_start_here")
    assert recorded(tmp_path / "b" / colab.COPY / NAME) == ["01.1"]
    assert "data.jsonl" in said[1]


@pytest.mark.skipif(sys.platform == "win32", reason="the imitated Drive is a link")
def test_two_open_lessons_both_reach_the_start_page_through_drive(runtime, drive, tmp_path, said):
    for lesson in ("02_hourglass", "03_munkres_gru"):
        runtime(lesson)
        colab.start(lesson, use_drive=True)
    solve(runtime("02_hourglass"), "02.1")
    solve(runtime("03_munkres_gru"), "03.1")
    assert recorded(drive / "02_hourglass.jsonl") == ["02.1"]
    runtime("start")
    colab.start("00_start_here", use_drive=True)
    assert sorted(recorded(tmp_path / "start" / colab.COPY / NAME)) == ["02.1", "03.1"]
    assert "kept in the folder" in said[-1]


def test_a_refused_drive_is_said_and_the_lesson_goes_on(runtime, monkeypatch, said):
    def refuse(place):
        raise ValueError("mount failed")

    monkeypatch.setitem(sys.modules, "google.colab.drive", SimpleNamespace(mount=refuse))
    runtime("a")
    colab.start("02_hourglass", use_drive=True)
    assert "mount failed" in said[0] and "lost when this runtime ends" in said[1]


def test_a_merge_orders_by_time_and_drops_no_line(tmp_path):
    progress_file.append(tmp_path, "02.1", True)
    with (tmp_path / NAME).open("a") as file:
        file.write('{"version": 99}\ncut sho')
    progress_file.merge(tmp_path / NAME, [Attempt("2020-01-01T00:00:00Z", "entry.1", True)])
    history = progress_file.read(tmp_path / NAME)
    assert recorded(tmp_path / NAME) == ["entry.1", "02.1"]
    assert (history.newer_lines, history.damaged_lines) == (1, 1)


def test_the_overview_links_to_the_lessons_where_they_are_or_not_at_all(tmp_path):
    progress_file.append(tmp_path, "02.1", True)
    html = overview(tmp_path, "https://example.org/colab/")["text/html"]
    assert 'href="https://example.org/colab/02_hourglass.ipynb" target="_blank"' in html
    assert "<a " not in overview(tmp_path, None)["text/html"]


@pytest.mark.parametrize(
    ("source", "cell_id", "goes_on"),
    [
        ("1 / 0\n", None, True),
        ("2 / 0", checksum("1 / 0"), True),
        ("def my_loss(:", None, True),
        ("2 / 0", None, False),
        ("my_loss_2", None, False),
        ("my_loss = 1\nraise KeyboardInterrupt", None, False),
    ],
)
def test_which_errors_stop_a_run(source, cell_id, goes_on, capsys):
    shell, seen = new_shell(), []
    shell.parent_header = {"metadata": {"colab": {"cell_id": cell_id}}}
    shell.events.register("post_run_cell", lambda result: seen.append(result.success))
    go_on_after(shell, [checksum("1 / 0")], {"my_loss"})
    assert shell.run_cell(source).success == goes_on
    assert seen == [False]
    assert not goes_on or "Error" in capsys.readouterr().err

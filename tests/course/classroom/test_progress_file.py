import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from autograd_clinic.classroom import progress_file
from autograd_clinic.resources import FIRST_LESSON, LESSONS
from autograd_clinic.teaching import kernel

VERSION_1 = (
    '{"version": 1, "time": "2026-03-02T09:15:04Z", "exercise": "01.1", "passed": false,'
    ' "answer": "\'libéré\'"}\n'
    '{"version": 1, "time": "2026-03-02T09:16:40Z", "exercise": "01.1", "passed": true,'
    ' "answer": "", "added later": 1}\n'
)


def verdicts(folder):
    return [
        (a.exercise, a.passed, a.answer)
        for a in progress_file.read(folder / progress_file.NAME).attempts
    ]


@pytest.fixture
def remarks(tmp_path, monkeypatch):
    """A kernel that was started in a learner's copy, and what it tells them."""
    said = []
    (tmp_path / FIRST_LESSON).touch()
    monkeypatch.setattr(kernel, "get_ipython", lambda: SimpleNamespace(starting_dir=tmp_path))
    monkeypatch.setattr(kernel, "remark", said.append)
    return said


def test_verdicts_are_recorded_and_an_unjudged_check_is_not(tmp_path, remarks):
    kernel.record_verdict("01.1", None)
    kernel.record_verdict("01.1", False, "two\nlines " + "x" * 999)
    kernel.record_verdict("01.1", True, "a right answer is not kept")
    wrong = "two lines ".ljust(progress_file.LONGEST_ANSWER, "x")
    assert verdicts(tmp_path) == [("01.1", False, wrong), ("01.1", True, "")]
    first = json.loads((tmp_path / progress_file.NAME).read_text().splitlines()[0])
    assert list(first) == ["version", "time", "exercise", "passed", "answer", "code_hash"]
    assert remarks == []


def test_a_file_that_cannot_be_written_gets_a_remark_and_no_error(tmp_path, remarks):
    # Not with chmod, which neither root nor Windows obeys.
    (tmp_path / progress_file.NAME).mkdir()
    (tmp_path / progress_file.LOCK).mkdir()
    kernel.record_verdict("01.1", True)
    assert len(remarks) == 1 and "not saved" in remarks[0]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_version_1_is_read_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / progress_file.NAME).write_text(VERSION_1, encoding, newline=newline)
    assert verdicts(tmp_path) == [("01.1", False, "'libéré'"), ("01.1", True, "")]


@pytest.mark.parametrize(
    "damage",
    [
        b'{"version": 1, "ti',
        b"\0\0\0\xff",
        b"[1]",
        pytest.param(b"[" * 100_000, id="deep"),
        b'{"version": "1"}',
        b'{"version": 1, "time": "today", "exercise": "01.1", "passed": true}',
        b'{"version": 1, "time": "2026-03-02T09:15:04Z", "exercise": "01.1", "passed": "no"}',
    ],
)
def test_damage_costs_its_own_line_only(tmp_path, damage):
    before = VERSION_1.encode() + damage
    (tmp_path / progress_file.NAME).write_bytes(before)
    progress_file.append(tmp_path, "02.1", True)
    history = progress_file.read(tmp_path / progress_file.NAME)
    assert [attempt.exercise for attempt in history.attempts] == ["01.1", "01.1", "02.1"]
    assert history.damaged_lines == 1
    assert (tmp_path / progress_file.NAME).read_bytes().startswith(before)


def test_a_later_versions_lines_are_counted_and_not_guessed_at(tmp_path):
    (tmp_path / progress_file.NAME).write_text(
        VERSION_1.replace('"version": 1', '"version": 2', 1), "utf-8"
    )
    history = progress_file.read(tmp_path / progress_file.NAME)
    assert (len(history.attempts), history.newer_lines, history.damaged_lines) == (1, 1, 0)


def test_two_kernels_may_write_at_once(tmp_path):
    program = (
        "import sys, pathlib, filelock\n"
        "from autograd_clinic.classroom.progress_file import append\n"
        "print(flush=True); input()\n"
        "for n in range(100): append(pathlib.Path(), sys.argv[1], False, str(n))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": tmp_path}
    writers = [subprocess.Popen([sys.executable, "-c", program, name], **pipes) for name in "ab"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0]
    assert sorted(verdicts(tmp_path)) == sorted(
        (name, False, str(n)) for name in "ab" for n in range(100)
    )


def test_only_a_learners_folder_gets_a_file(tmp_path):
    assert progress_file.folder_for(LESSONS) is None
    assert progress_file.folder_for(LESSONS.parent) is None
    assert progress_file.folder_for(tmp_path) is None
    (tmp_path / "done").mkdir()
    (tmp_path / "done" / "02_hourglass.ipynb").touch()
    assert progress_file.folder_for(tmp_path / "done") == tmp_path / "done"
    (tmp_path / FIRST_LESSON).touch()
    assert progress_file.folder_for(tmp_path / "done") == tmp_path

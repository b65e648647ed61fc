"""Makes a Colab runtime a learner's copy. The Colab edition's first cell calls `start`."""

import os
from collections.abc import Collection, Iterable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython

from autograd_clinic.classroom import hand_ins, progress_file
from autograd_clinic.classroom.copying import copy_course
from autograd_clinic.classroom.learner import lessons
from autograd_clinic.teaching.checking.exercise import definitions, load
from autograd_clinic.teaching.expected_errors import go_on_after
from autograd_clinic.teaching.kernel import remark

COPY = "my-lessons"
IN_DRIVE = "autograd-clinic"


def start(lesson: str, use_drive: bool = False, failing: Collection[str] = ()) -> None:
    """`failing` has the checksums of the cells that are meant to fail. Safe to call twice."""
    shell = get_ipython()
    runtime = _runtime_of(shell)
    go_on_after(shell, failing, _exercise_names(lesson))
    copy_course(runtime.copy)
    os.chdir(runtime.copy)
    # Where a kernel beside its notebook would have started, and so where `check` records.
    shell.starting_dir = str(runtime.copy)  # type: ignore[union-attr]
    runtime.take_in(runtime.home.glob("*.jsonl"))
    runtime.backup = None
    if use_drive:
        runtime.connect_drive(lesson)
    hand_in = f"download `{COPY}/{progress_file.NAME}` from the Files pane, on the left"
    if runtime.backup:
        remark(
            f"Ready. Your progress is kept in the folder `{IN_DRIVE}` of your Google Drive. "
            f"To hand in all of it, run this cell again, and {hand_in}."
        )
    else:
        remark(
            "Ready. Your progress is lost when this runtime ends. To keep it, tick the box above "
            f"and run this cell again. Or, to keep it or hand it in, {hand_in}."
        )


class _Runtime:
    def __init__(self, home: Path) -> None:
        self.home, self.copy = home, home / COPY
        self.backup: Path | None = None
        self._progress = self.copy / progress_file.NAME
        self._backed_up = progress_file.History()

    def take_in(self, files: Iterable[Path]) -> None:
        """Adds the verdicts of other runtimes to this one's."""
        search = hand_ins.Search()
        for path in files:
            search.add(path)
        for path, reason in search.passed_over.items():
            remark(f"`{path}`: {reason}.")
        for history in search.histories.values():
            progress_file.merge(self._progress, history.attempts)

    def connect_drive(self, lesson: str) -> None:
        drive = self.home / "drive"
        folder = drive / "MyDrive" / IN_DRIVE
        try:
            import_module("google.colab.drive").mount(str(drive))
            folder.mkdir(exist_ok=True)
        except Exception as error:  # Colab has errors of its own, as for a refused permission.
            remark(f"Google Drive could not be connected: {error}")
            return
        self.take_in(folder.glob("*.jsonl"))
        # Drive syncs whole files, so two open lessons that shared one would overwrite each other.
        self.backup, self._backed_up = folder / f"{lesson}.jsonl", progress_file.History()

    def back_up(self, result: Any = None) -> None:
        if not self.backup or not self._progress.exists():
            return
        try:
            if (history := progress_file.read(self._progress)) != self._backed_up:
                self._backed_up = history
                progress_file.merge(self.backup, history.attempts)
        except OSError as error:
            remark(
                f"Your progress was not saved in Google Drive: {error.strerror}. "
                "Run the first cell again."
            )


@cache
def _runtime_of(shell: Any) -> _Runtime:
    runtime = _Runtime(Path(shell.starting_dir))
    shell.events.register("post_run_cell", runtime.back_up)
    return runtime


def _exercise_names(lesson: str) -> set[str]:
    exercises = [load(n) for one in lessons() if one.name == lesson for n in one.exercises]
    names = (name for one in exercises for name in (*definitions(one.starter), one.prediction))
    return set(filter(None, names))

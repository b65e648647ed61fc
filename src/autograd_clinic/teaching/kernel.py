"""Prepares a kernel for a lesson, and records and shows its verdicts."""

import os
from pathlib import Path

import matplotlib.style
import torch
from IPython.core.getipython import get_ipython
from IPython.display import display

from autograd_clinic.classroom import progress_file, updating
from autograd_clinic.classroom.overview import overview
from autograd_clinic.teaching.pictures import ORANGE, STYLE, inline_html
from autograd_diagnosis.graph import show_make_dot_without_dot
from autograd_diagnosis.versions import NEWEST_TORCH, OLDEST_TORCH, is_tested


def set_up() -> None:
    """One thread, short tracebacks, the course's plot style, and graphs without `dot`."""
    # The networks are too small to gain from more, and a shared host shows cores it won't grant.
    torch.set_num_threads(1)
    matplotlib.style.use(STYLE)
    if shell := get_ipython():
        # The default mode prints so much of PyTorch's source that the message gets lost.
        shell.InteractiveTB.set_mode(mode="Plain")
        # IPython's colours can't be read on the dark theme's red.
        shell.run_line_magic("colors", "nocolor")
        show_make_dot_without_dot(shell)
    if not is_tested(torch.__version__):
        oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST_TORCH, NEWEST_TORCH))
        remark(
            f"This is PyTorch {torch.__version__}, and the course is tested on {oldest} to "
            f"{newest}. If a cell does not do what the text says, try a version in that range."
        )
    # On a hub, nobody runs `copy` or `start`, which would say it.
    if (folder := learners_folder()) and (notice := updating.notice(folder)):
        remark(notice)
    if "BINDER_REPO_URL" in os.environ:
        remark(
            "Binder keeps no files, and closes after 10 idle minutes. "
            "To keep your work, choose File > Download."
        )


def record_verdict(number: str, passed: bool | None, answer: str = "", code: str = "") -> None:
    """Adds a verdict to the learner's progress file, or says why it can't. Never raises.

    `answer` is a short form of a wrong answer, the same for all who make the same mistake.
    """
    folder = learners_folder()
    if folder is None or passed is None:
        return
    try:
        progress_file.append(folder, number, bool(passed), answer, code)
    except OSError as error:
        remark(f"This result was not saved in `{folder / progress_file.NAME}`: {error.strerror}.")


def show_progress(lessons_at: str | None = "") -> None:
    """Shows what is solved in each lesson, and where to go on. `overview` explains the argument."""
    display(overview(learners_folder(), lessons_at), raw=True)


def learners_folder() -> Path | None:
    # Jupyter starts a kernel in its notebook's folder, and a cell may have left it since.
    shell = get_ipython()
    return progress_file.folder_for(Path(shell.starting_dir)) if shell else None


def remark(text: str) -> None:
    # HTML alone, which nbval doesn't compare: a remark about the machine is no failure.
    style = f"border-left: 4px solid {ORANGE}; padding: 4px 12px"
    display({"text/html": f'<div style="{style}">{inline_html(text)}</div>'}, raw=True)

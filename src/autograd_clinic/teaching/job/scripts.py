"""The learner's script, the lesson's own copies of it, and a way to run them."""

import contextlib
import ctypes
import functools
import gc
import io
import itertools
import runpy
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch.optim.optimizer import register_optimizer_step_post_hook

from autograd_clinic.classroom import copying
from autograd_clinic.resources import JOB_SCRIPT, LESSONS
from autograd_clinic.teaching.checking.edits import apply_diff
from autograd_clinic.teaching.checking.exercise import load

EXERCISES = ("14.1", "14.2", "14.3", "14.4", "14.5")


def own_script() -> Path:
    """The learner's script, in the working folder. If it is missing, a new copy is made."""
    path = Path(JOB_SCRIPT)
    if not path.exists():
        copying.write(path.absolute(), (LESSONS / JOB_SCRIPT).read_bytes())
    return path


def mended_text(solved: Collection[str]) -> str:
    """The script as it was handed out, with the solutions of these exercises."""
    text = (LESSONS / JOB_SCRIPT).read_text(encoding="utf-8")
    for number in solved:
        text = apply_diff(text, load(number).script_fix) + "\n"
    return text


def mended_copy(solved: Collection[str]) -> Path:
    """The same, as a file that lasts as long as this process."""
    path = Path(_scratch_folder().name, "-".join(["mended", *solved]), JOB_SCRIPT)
    copying.write(path, mended_text(solved).encode())
    return path


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="clinic-job-", ignore_cleanup_errors=True)


def run_script(
    script: Path, *arguments: object, after_update: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """Runs the script in this process, with nothing printed, and returns its global variables."""
    with (
        patch.object(sys, "argv", [str(script), *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()),
        register_optimizer_step_post_hook(lambda *_: after_update()),
    ):
        return runpy.run_path(str(script), run_name="__main__")


def run_a_few_updates(script: Path, count: int) -> None:
    """Ends the script after `count` updates of the weights."""
    updates = itertools.count(1)

    def stop_at_count() -> None:
        if next(updates) == count:
            raise _Enough

    with contextlib.suppress(_Enough):
        run_script(script, after_update=stop_at_count)


class _Enough(BaseException):
    """Not an Exception, which the script might catch."""


def release_memory() -> None:
    """Gives back what earlier runs have freed. A leak would fill that first, and go unseen."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

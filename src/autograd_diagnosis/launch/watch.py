"""Watches one process of a job, and publishes its report as it grows."""

import gc
import os
import sys
import textwrap
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autograd_diagnosis.launch.job import Job, Record
from autograd_diagnosis.launch.output import Terminal
from autograd_diagnosis.launch.shadowing import standard_modules
from autograd_diagnosis.report import Finding, Report, printable
from autograd_diagnosis.report.report import CAUGHT_ERROR

if TYPE_CHECKING:
    from autograd_diagnosis.session import Run

# A finding is published at once. The count of steps can wait this long.
PUBLISH_SECONDS = 5


class Watch:
    """`on_step` gets the number of training steps so far. `rank` is used until PyTorch has one."""

    def __init__(
        self,
        job: Job,
        namespace: dict[str, Any] | None = None,
        on_step: Callable[[int], None] | None = None,
        rank: int | None = None,
    ) -> None:
        self.job, self.namespace, self.rank = job, namespace, rank
        self.terminal = Terminal()
        self._on_step = on_step
        self._thread = threading.get_ident()
        self._run: Run | None = None
        self._name = ""
        self._next_publish = 0.0
        self._has_explained = False
        self.is_ending = False

    def start(self) -> None:
        """Call this once the program has imported PyTorch."""
        self._name = f"{time.time_ns()}-{os.getpid()}"
        self.is_ending = False
        if not self.is_on_this_thread:
            return self._give_up("another thread imported PyTorch first. Import it at the top")
        try:
            with standard_modules():
                from autograd_diagnosis import session
        except Exception as error:  # It would come out of the program's own `import torch`.
            return self._give_up(f"the diagnosis doesn't load with this PyTorch ({error!r})")
        self._run = session.Run(
            namespace=self.namespace,
            packages=self.job.settings.packages,
            files=self.job.settings.files,
            on_finding=self._found,
            on_step=self._stepped,
        )
        # Importing the diagnosis brings on a full collection, which would fall in the first steps.
        gc.collect()
        self._run.start()

    @property
    def active(self) -> bool:
        return self._run is not None

    @property
    def is_on_this_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def explain(self, error: Exception) -> str | None:
        """For an error that is meant, and so stays out of the report."""
        finding = self._run.explain(error) if self._run else None
        self._has_explained |= finding is not None
        return str(finding) if finding else None

    def stop(self, error: BaseException | None = None, completed: bool = True) -> None:
        run = self._run
        if run is None or self.is_ending:
            return
        self.is_ending = True
        # `except Exception: ...; sys.exit(1)`, as in Hydra, ends the program with that exception.
        if isinstance(error, SystemExit) and error.code and error.__context__:
            error = error.__context__
        run.stop(error, completed=completed and not isinstance(error, KeyboardInterrupt))
        report = run.report
        if self._has_explained:
            remarks = [remark for remark in report.remarks if remark != CAUGHT_ERROR]
            report = replace(report, remarks=remarks)
        self._publish(report, finished=True)
        self._run = None

    def leave(self, error: BaseException | None) -> None:
        """Before `os._exit` or `os.exec*`. Another thread can only publish what is certain."""
        if self.is_on_this_thread:
            self.stop(error)
        elif run := self._run:
            self._publish(run.report)

    def cancel(self) -> None:
        """Stops, and reports nothing."""
        run, self._run = self._run, None
        if run:
            run.cancel()

    def _found(self, finding: Finding) -> None:
        if self._run is None or self.is_ending:
            return
        self._publish(self._run.report)
        if self.job.settings.announces and self.job.is_first_with(finding):
            self.terminal.print(_announcement(finding, self.rank))

    def _stepped(self, steps: int) -> None:
        if self._run is None or self.is_ending:
            return
        if time.monotonic() >= self._next_publish:
            self._publish(self._run.report)
        if self._on_step:
            self._on_step(steps)

    def _give_up(self, reason: str) -> None:
        self._publish(Report(remarks=[f"Nothing was watched, because {reason}."]), finished=True)

    def _publish(self, report: Report, finished: bool = False) -> None:
        # Asked each time, because the process group may be gone by the end.
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            self.rank = distributed.get_rank()
        self.job.publish(self._name, Record(report, os.getpid(), self.rank, finished))
        self._next_publish = time.monotonic() + PUBLISH_SECONDS


def _announcement(finding: Finding, rank: int | None) -> str:
    """Enough to act on if the process is killed. The report at the end has the rest."""
    where = "" if rank is None else f" in rank {rank}"
    lines = [
        f"autograd-clinic has found {finding.cause}{where}. The full report follows at the end.",
        *([f"  {finding.culprit}"] if finding.culprit else []),
        *textwrap.wrap(
            f"{finding.summary} {finding.fix}", 100, initial_indent="  ", subsequent_indent="  "
        ),
    ]
    return "\n".join(["", *map(printable, lines)])

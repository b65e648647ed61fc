"""`diagnose` and `Run`: starts the trace and its listeners, and ends with a report."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType, TracebackType
from typing import Any

import torch

from autograd_diagnosis import thresholds
from autograd_diagnosis.analysis import table
from autograd_diagnosis.analysis.analyses import Analyses
from autograd_diagnosis.findings import Findings, ranked
from autograd_diagnosis.graph import internals
from autograd_diagnosis.report import Finding, GradientTable, Line, Report
from autograd_diagnosis.report.report import CAUGHT_ERROR, UNTESTED
from autograd_diagnosis.trace import events, tracebacks, tracer
from autograd_diagnosis.trace.context import GraphContext
from autograd_diagnosis.versions import is_tested

_STILL_WATCHING = "Still watching."

_thread = threading.local()


class Session:
    """A trace with its analyses. Nested runs share one, and so do the cells of a notebook."""

    def __init__(self) -> None:
        self.tracer = tracer.Tracer()
        self.recorder = self.tracer.recorder
        self.analyses = Analyses(self.recorder)
        self.watches: list[_Watch] = []

    def add(self, watch: "_Watch") -> None:
        if not self.watches:
            _thread.session = self
            self.recorder.start_run()
            self.tracer.start()
        # Other files may now be the user's, and a reloaded module has other text on its lines.
        self.recorder.sites.places.forget_routes()
        self._listen([*self.watches, watch])
        self.analyses.log.start_run()
        self.recorder.record_in_detail()

    def remove(self, watch: "_Watch") -> None:
        self._listen([other for other in self.watches if other is not watch])
        if not self.watches:
            _thread.session = None
            self.tracer.stop()

    def _listen(self, watches: list["_Watch"]) -> None:
        self.watches = watches
        own = [part for w in watches for part in (*w.findings.detectors, w.findings, w)]
        self.recorder.set_listeners([*self.analyses.listeners, *own])


class _Watch(events.Listener):
    """One run's share of a session."""

    def __init__(self, session: Session, on_finding: Any, on_step: Any) -> None:
        self.session, self.history = session, session.recorder.history
        self._started = session.analyses.log.tick()
        self.findings = Findings(session.recorder, session.analyses, on_finding)
        self.shown_by_inner_run: set[Line | None] = set()
        self._on_step, self._steps_told = on_step, 0
        self._start = self._totals()

    def report(self) -> Report:
        """All but the findings and the remarks."""
        steps, calls, measured = (
            now - then for now, then in zip(self._totals(), self._start, strict=True)
        )
        analyses, guard = self.session.analyses, self.session.recorder.guard
        rows = guard(table.gradient_table, analyses, self._started, bool(steps)) or GradientTable()
        return Report([], [], steps, calls, None, rows, measured, guard(table.replica, analyses))

    def on_progress(self, updates: int) -> None:
        # A loop that never updates must come to an end too. One that accumulates gradients for
        # its first update does not clear them.
        steps = updates - self._start[0] or max(
            self.history.clears - thresholds.BATCHES_BEFORE_STEP,
            self.history.backward_calls - self._start[1] - thresholds.ACCUMULATED_BATCHES,
        )
        if steps > self._steps_told and self._on_step:
            self._steps_told = steps
            self._on_step(steps)

    def _totals(self) -> tuple[int, int, int]:
        measured = self.session.analyses.meter.measured_steps
        return self.history.updates, self.history.backward_calls, measured


class Run:
    """One watched block. `findings`, `remarks` and `gradients` are filled when the block ends.

    The arguments are for whatever runs the user's code: the command, pytest or IPython. Holders are
    looked for in `namespace` at the end. `on_finding` gets each finding that is certain before the
    end, and `on_step` the count of training steps. A `session` brings the history of earlier cells.
    """

    def __init__(
        self,
        *,
        namespace: dict[str, Any] | None = None,
        packages: Iterable[str] = (),
        files: Iterable[str] = (),
        on_finding: Callable[[Finding], None] | None = None,
        on_step: Callable[[int], None] | None = None,
        session: Session | None = None,
    ) -> None:
        self.findings: list[Finding] = []
        self.remarks: list[str] = []
        self._report = Report()
        self._namespace, self._packages, self._files = namespace, tuple(packages), tuple(files)
        self._callbacks, self._lasting = (on_finding, on_step), session
        self._watch: _Watch | None = None
        self.backward_failed = False

    def __enter__(self) -> "Run":
        file = sys._getframe(1).f_code.co_filename
        self.start(() if "contextlib" in file else (file,))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._stop(error, not isinstance(error, KeyboardInterrupt), sys._getframe(1))

    def start(self, files: tuple[str, ...] = ()) -> None:
        if self._watch:
            raise RuntimeError("This run is already watching. Call diagnose() again for another.")
        session = getattr(_thread, "session", None) or self._lasting or Session()
        session.recorder.sites.code.include((*self._files, *files), self._packages)
        self.findings, self.remarks, self._watch = [], [], _Watch(session, *self._callbacks)
        session.add(self._watch)

    def explain(self, error: BaseException | None) -> Finding | None:
        """Explains an error while its frames are alive, and takes ours out of its traceback."""
        if self._watch is None or not isinstance(error, Exception):
            return None
        errors, recorder = self._watch.findings.errors, self._watch.session.recorder
        chain = list(tracebacks.causes(error))
        for cause in [cause for cause in chain if internals.message_of(cause)] + chain[:1]:
            if not any(args is cause.args for args, _ in errors):
                caller = cause.__traceback__ and cause.__traceback__.tb_frame.f_back
                recorder.guard(recorder.error, cause, caller)
        recorder.guard(tracebacks.hide_frames, error)
        found = (finding for cause in chain for args, finding in errors if args is cause.args)
        return next(filter(None, found), None)

    def stop(self, error: BaseException | None = None, completed: bool = True) -> None:
        """`completed` is false if the program was cut short."""
        frame = sys._getframe(1)
        if self._namespace is not None:
            # The user's frame has ended, so look for holders from a new one with the same globals.
            frame = eval("here()", self._namespace, {"here": sys._getframe})
        self._stop(error, completed, frame)

    def cancel(self) -> None:
        """Stops without a report."""
        watch, self._watch = self._watch, None
        if watch:
            watch.session.remove(watch)

    @property
    def report(self) -> Report:
        """While the run is watching, this has the findings that are already settled."""
        if self._watch:
            return replace(self._watch.report(), findings=ranked(self._watch.findings.settled))
        self._report.findings, self._report.remarks = self.findings, self.remarks
        return self._report

    @property
    def gradients(self) -> GradientTable:
        """What each module's gradients did."""
        return self.report.gradients

    def __repr__(self) -> str:
        return _STILL_WATCHING if self._watch else str(self.report)

    def _repr_html_(self) -> str:
        return _STILL_WATCHING if self._watch else self.report._repr_html_()

    def _stop(self, error: BaseException | None, completed: bool, frame: FrameType) -> None:
        watch = self._watch
        if watch is None:
            return
        session, recorder = watch.session, watch.session.recorder
        failed = isinstance(error, Exception)
        try:
            error_finding = self.explain(error)
            recorder.guard(recorder.flush, frame)
            ended = [entry.tb_frame for entry in tracebacks.entries(error)] if error else []
            context = GraphContext(recorder.history, recorder.sites, frame, ended=ended)
            # Code that did not reach its end might have gone on to use what looks wasted.
            interrupted = failed or not completed
            completed = not interrupted and not self._lasting
            found, self.remarks = watch.findings.conclude(
                context, completed, interrupted, error_finding
            )
        finally:
            self.cancel()
        if failed and not session.watches:
            recorder.history.note_failed_run()
        if self._lasting:
            found = [
                finding for finding in found if finding.culprit not in watch.shown_by_inner_run
            ]
        self.findings, self._report = ranked(found, error_finding), watch.report()
        for outer in session.watches:
            outer.shown_by_inner_run.update(finding.culprit for finding in self.findings)
        self.backward_failed = watch.findings.backward_failed
        if self.backward_failed and error is None:
            self.remarks.append(CAUGHT_ERROR)
        if not is_tested(torch.__version__):
            self.remarks.append(f"{UNTESTED}{torch.__version__}.")
        if recorder.failure:
            self.remarks.append(f"The diagnosis may have missed something ({recorder.failure}).")
            recorder.failure = None
        if failed and not error_finding:
            headline = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
            self._report.unexplained_error = headline[:200]


def diagnose(*, packages: Iterable[str] = ()) -> Run:
    """Watches a block of PyTorch code, and explains its autograd faults.

        with diagnose() as run:
            train()

    An error leaves the block unchanged. Afterwards `run.findings` holds the findings, the most
    certain first, and `run.gradients` the table of what each module's gradients did. An error
    that is caught inside the block is taken as meant, and gives no finding.
    `packages` names installed packages that count as your own code.
    """
    return Run(packages=[packages] if isinstance(packages, str) else packages)


@contextmanager
def paused() -> Iterator[None]:
    """Stops this thread's trace, if it has one, for a block that is not the user's own run."""
    session, _thread.session = getattr(_thread, "session", None), None
    if session:
        session.tracer.stop()
    try:
        yield
    finally:
        _thread.session = session
        if session:
            session.tracer.start()

"""`%load_ext autograd_clinic`: watches every cell, and explains its faults under its output."""

import sys
from dataclasses import replace
from typing import Any

from autograd_diagnosis.graph import show_make_dot_without_dot
from autograd_diagnosis.report.text import as_html, printable
from autograd_diagnosis.session import Run, Session

_loaded: dict[int, "_Extension"] = {}


class _Notes(list[str]):
    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(printable("\n".join(self)))

    def _repr_html_(self) -> str:
        return "".join(f"<p>{as_html(note)}</p>" for note in self)


class _Extension:
    """One run for each cell. They share a session, so a cell knows the history of earlier ones."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._session = Session()
        self._remarks_shown: set[str] = set()
        self._runs: list[Run] = []
        self._show_traceback = shell.showtraceback
        self._shell.events.register("pre_run_cell", self._before_cell)
        self._shell.events.register("post_run_cell", self._after_cell)
        self._shell.showtraceback = self._show_own_traceback
        self._before_cell()  # For the rest of the cell that loads us.

    def unload(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        if self._shell.showtraceback == self._show_own_traceback:
            self._shell.showtraceback = self._show_traceback
        while self._runs:
            self._runs.pop().cancel()

    def _before_cell(self, info: Any = None) -> None:
        self._runs.append(Run(namespace=self._shell.user_ns, session=self._session))
        self._runs[-1].start()

    def _show_own_traceback(self, *args: Any, **kwargs: Any) -> Any:
        # IPython has no event between an error and its traceback, which must not show our frames.
        if self._runs:
            self._runs[-1].explain(sys.exc_info()[1])
        return self._show_traceback(*args, **kwargs)

    def _after_cell(self, result: Any = None) -> None:
        from IPython.display import display

        if not self._runs:
            return
        run = self._runs.pop()
        error = getattr(result, "error_in_exec", None)
        run.stop(error, completed=not isinstance(error, KeyboardInterrupt))
        for finding in run.findings:
            display(finding)
        # Most errors in a notebook are typing mistakes, which need no word from us.
        unexplained = run.report.unexplained_error if run.backward_failed else None
        remarks = [remark for remark in run.remarks if remark not in self._remarks_shown]
        self._remarks_shown.update(remarks)
        if unexplained or remarks:
            report = replace(
                run.report, findings=[], remarks=remarks, unexplained_error=unexplained
            )
            display(_Notes(report.notes(with_verdict=False)))
        if (run.findings or remarks) and run.gradients:
            display(run.gradients)


def load_ipython_extension(shell: Any) -> None:
    if id(shell) not in _loaded:
        show_make_dot_without_dot(shell)
        _loaded[id(shell)] = _Extension(shell)


def unload_ipython_extension(shell: Any) -> None:
    if id(shell) in _loaded:
        _loaded.pop(id(shell)).unload()

"""`pytest --diagnose`: watches each test, with its fixtures' set-up and the processes it starts."""

from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pytest

from autograd_diagnosis.launch import children
from autograd_diagnosis.launch.job import Job, Settings
from autograd_diagnosis.launch.watch import Watch
from autograd_diagnosis.report import Report


class DiagnoseTests:
    def __init__(self, packages: tuple[str, ...], strict: bool) -> None:
        self._packages, self._strict = packages, strict
        self._watch: Watch | None = None
        self._exits = ExitStack()
        self._to_show: Report | None = None
        self._backward_calls: list[int] = []

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._to_show = None
        if not item.get_closest_marker("no_diagnose"):
            settings = Settings(self._packages, files=(str(item.path),), announces=False)
            module = getattr(item, "module", None)
            self._watch = Watch(Job.create(settings), vars(module) if module else None)
            self._exits.callback(self._watch.job.close)
            self._exits.enter_context(children.watching(self._watch))
        try:
            return (yield)
        except BaseException as error:
            self._to_show = self._finish(error)
            raise

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        try:
            result = yield
        except BaseException as error:
            self._to_show = self._finish(error)
            raise
        # pytest keeps the errors of a unittest.TestCase here, and doesn't raise them.
        kept = getattr(item, "_excinfo", None)
        self._to_show = report = self._finish(kept[0].value if kept else None)
        if report and report.findings and not kept:
            first = report.findings[0]
            place = f" at {first.culprit.place}" if first.culprit else ""
            pytest.fail(
                f"The test passed, but --diagnose found {first.cause}{place}", pytrace=False
            )
        if report and self._strict and report.backward_calls and report.strict_remarks and not kept:
            remark = report.strict_remarks[0]
            pytest.fail(
                f"The test passed, but --diagnose-strict has a remark: {remark}", pytrace=False
            )
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        result = yield
        report, self._to_show = self._to_show, None
        if report and (report.findings or report.backward_calls):
            # On the result, since that is what pytest-xdist sends back from its workers.
            result.watched_backward_calls = report.backward_calls
            # With the traceback, it also reaches --junitxml and survives --show-capture=no.
            if result.failed and hasattr(result.longrepr, "addsection"):
                result.longrepr.addsection("autograd-clinic", str(report))
            else:
                result.sections.append(("autograd-clinic", str(report)))
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self._finish(None)  # Under --setup-only, the test is never called.

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if calls := getattr(report, "watched_backward_calls", 0):
            self._backward_calls.append(calls)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        calls, tests = sum(self._backward_calls), len(self._backward_calls)
        watched = (
            f"{calls:,} backward call{'s' * (calls != 1)} in {tests:,} test{'s' * (tests != 1)}"
        )
        terminalreporter.write_line(
            f"autograd-clinic watched {watched}."
            if calls
            else "autograd-clinic saw no backward call, so it has checked nothing."
        )

    def _finish(self, error: BaseException | None) -> Report | None:
        watch, self._watch = self._watch, None
        if watch is None:
            return None
        with self._exits:
            # A failed assertion or a skip cuts the test short, but is no error to explain.
            is_verdict = isinstance(error, AssertionError) or not isinstance(
                error, Exception | None
            )
            watch.stop(None if is_verdict else error, completed=error is None)
            return watch.job.report()

"""`autograd-clinic diagnose`: runs a program under a watch, and reports once, however it ends."""

import _thread
import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from autograd_diagnosis.launch import after_exec, children, exits, processes, steps, stopping
from autograd_diagnosis.launch.destinations import save_picture
from autograd_diagnosis.launch.job import Job, Settings
from autograd_diagnosis.launch.notebook import Notebook
from autograd_diagnosis.launch.options import Refusal, parse
from autograd_diagnosis.launch.program import Module, Program, Script
from autograd_diagnosis.launch.ranks import OtherRanks
from autograd_diagnosis.launch.shadowing import standard_modules
from autograd_diagnosis.launch.watch import Watch
from autograd_diagnosis.report import Report

_NO_UPDATE_REACHED = (
    "No training step was checked, because no weight was updated in {backward_calls} backward "
    "calls. If the loop updates once in more batches than that, give --steps their number."
)


def main(argv: list[str]) -> int:
    try:
        options = parse(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        is_notebook = options.command[0].lower().endswith(".ipynb")
        kind = Module if options.module else Notebook if is_notebook else Script
        program = kind(options.command)
        settings = Settings(
            packages=(*program.packages, *options.package),
            files=program.files,
            steps=options.steps,
            json=options.json and str(options.json),
            picture=options.picture and str(options.picture),
            rank=options.rank,
            strict=options.strict,
        )
        job = Job.create(settings)
        job.start_json()
        return _Command(program, job).run()
    except Refusal as refusal:
        print(f"autograd-clinic diagnose: error: {refusal}", file=sys.stderr)
        return 2


def resume(folder: str, command: list[str]) -> int:
    """Goes on with the job in `folder`, whose program has called `os.exec*` with `command`."""
    job = Job.join(Path(folder))
    assert job is not None
    return _Command(after_exec.Executable(command), job).run()


class _Command:
    def __init__(self, program: Program, job: Job) -> None:
        self._program, self._job = program, job
        self._watch = Watch(job, vars(program.main), self._after_step, job.settings.rank)
        program.explain = self._watch.explain
        self._say = self._watch.terminal.print
        self._sigterm = stopping.SigtermHandler(self._on_sigterm)
        self._own_path = sys.path[:]
        self._other_ranks = None if job.settings.rank is None else OtherRanks()
        self._reporting, self._reported = threading.Lock(), threading.Event()
        self._is_training = False
        self._has_other_threads = True
        self._status = 0
        self._ending = "completed"

    def run(self) -> int:
        # Registered first, so that they run after the program's, and those of `multiprocessing`.
        if self._other_ranks:
            atexit.register(self._leave_other_ranks)
        atexit.register(self._report_at_exit)
        exits.intercept(self._before_exit, self._before_exec)
        self._sigterm.install()
        if self._job.settings.steps:
            processes.mark_as_alive(self._job)
            # Not with `threading`, because a program may join every thread that it lists.
            _thread.start_new_thread(self._end_after_steps, ())
        error = None
        try:
            with children.watching(self._watch):
                self._program.run()
        except Refusal:
            self._job.close()
            self._stop_listening()
            with suppress(OSError):
                self._job.write_json(Report(), "failed")
            raise
        except BaseException as raised:
            error = raised
        self._status = self._program.show_ending(error)
        if not self._is_first_process():  # A child that the program forked has run to its end.
            return self._status

        if isinstance(error, KeyboardInterrupt):
            self._ending = "interrupted"
        else:
            self._ending = "failed" if self._status else "completed"
            if stopping.workers_end_at_exit(self._job):
                return self._status  # `_report_at_exit` has their findings too.
        return self._finish()

    def _after_step(self, step: int) -> None:
        self._is_training = True
        if steps.is_last(self._job, step):
            self._watch.stop(completed=False)
            self._has_other_threads = threading.active_count() > 1
            self._job.mark_steps_done()
            self._pause()

    def _pause(self) -> NoReturn:
        """Keeps the program where it is, until `_end_after_steps` ends the process."""
        steps.silence_signal_handlers()
        with suppress(ValueError):  # Only the main thread can set a handler.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        while True:
            time.sleep(1)

    def _end_after_steps(self) -> None:
        """On a thread of its own, since the main one may be waiting for the workers."""
        while not self._job.are_steps_done():
            if self._reporting.locked():
                return
            time.sleep(steps.POLL_SECONDS)
        try:
            steps.wait_for_reports(self._job, lambda: self._is_training and self._watch.active)
            self._ending = "steps"
            self._report()
            steps.wait_for_saves(self._job, self._say, self._has_other_threads)
            self._leave_other_ranks()
        finally:
            steps.kill_job(self._job, self._status)

    def _leave_other_ranks(self) -> None:
        other_ranks, self._other_ranks = self._other_ranks, None
        if other_ranks is None or not self._is_first_process() or self._ending == "interrupted":
            return
        # After `--steps`, a rank that is still in its last step would fail without this one.
        by_steps = self._ending == "steps"
        fails_for_report = self._ending == "completed" and bool(self._status)
        other_ranks.leave(wait=by_steps or fails_for_report, say=self._say)
        if by_steps and not other_ranks.can_be_awaited:
            time.sleep(stopping.GRACE_SECONDS)

    def _before_exit(self, status: int) -> int:
        if not self._is_first_process():
            return status
        if self._job.are_steps_done():
            self._pause()
        if not self._reporting.locked():
            self._status, self._ending = status, "failed" if status else "completed"
            self._watch.leave(sys.exc_info()[1] if status else None)
            self._finish()
        self._reported.wait(stopping.GRACE_SECONDS)  # Another thread may be printing it.
        self._leave_other_ranks()
        return status or self._status

    def _before_exec(self, path: str, argv: Sequence[Any], environment: Mapping[Any, Any]) -> None:
        if not self._is_first_process() or self._reporting.locked():
            return
        self._watch.leave(None)
        if self._job.are_steps_done():
            self._pause()
        if os.name == "posix":
            after_exec.hand_over(self._job, self._own_path, path, argv, environment)
        self._say(f"autograd-clinic: the program becomes {path}, which is not watched.")
        self._finish()

    def _on_sigterm(self) -> None:
        if self._reporting.locked() or (self._watch.is_ending and self._watch.active):
            return  # The report is on its way.
        if self._job.are_steps_done():
            return
        try:
            self._ending = "terminated"
            self._watch.stop(completed=False)
            stopping.terminate_children(self._job)
            self._report()
            self._job.close()
        finally:
            stopping.die_of_sigterm()

    def _report_at_exit(self) -> None:
        if self._is_first_process():
            status = self._status
            if self._finish() != status:
                self._leave_other_ranks()
                exits.exit_now(self._status)

    def _finish(self) -> int:
        """For a program that has ended by itself. Returns the exit status."""
        stopping.wait_for_children(self._job)
        if self._job.are_steps_done():
            self._pause()
        self._report()
        self._job.close()
        self._stop_listening()
        return self._status

    def _report(self) -> None:
        """Prints and saves the report, unless that was done before."""
        if not self._reporting.acquire(blocking=False):
            return
        settings, report = self._job.settings, self._job.report()
        if self._ending == "steps" and not report.steps:
            remark = _NO_UPDATE_REACHED.format(backward_calls=report.backward_calls)
            report = replace(report, remarks=[remark, *report.remarks])
            self._say("\nautograd-clinic stopped the program, which had updated no weight.")
            self._say("\n" + report.as_text(with_verdict=False))
        else:
            if self._ending == "steps":
                option = f"--steps {settings.steps}"
                self._say(f"\nautograd-clinic stopped the program, as {option} asked.")
            self._say(f"\n{report}")
        status = int(bool(report.findings or (settings.strict and report.strict_remarks)))
        for save in (self._save_json, self._save_picture):
            try:
                save(report)
            except (OSError, RuntimeError) as error:
                self._say(f"autograd-clinic: {error}")
                status = 2
        if not self._other_ranks or self._other_ranks.can_be_awaited:
            self._status = self._status or status
        self._reported.set()

    def _save_json(self, report: Report) -> None:
        self._job.write_json(report, self._ending)

    def _save_picture(self, report: Report) -> None:
        if path := self._job.settings.picture:
            with standard_modules():
                picture = self._job.picture(report)
            if picture:
                save_picture(Path(path), picture)
                self._say(f"The marked graph is in {path}")
            else:
                self._say("There is no graph to draw, so no picture was saved.")

    def _stop_listening(self) -> None:
        atexit.unregister(self._report_at_exit)
        self._sigterm.remove()

    def _is_first_process(self) -> bool:
        return os.getpid() == self._job.settings.first_process

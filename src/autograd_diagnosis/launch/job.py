"""A job is a program and the processes below it. They share a temporary folder.

Each process keeps its own report there, and any of them can merge them all. So the JSON stays
current while the first process waits for its workers, and no thread has to run beside the program.
"""

import json
import os
import pickle
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from autograd_diagnosis.launch import processes
from autograd_diagnosis.launch.destinations import save_report
from autograd_diagnosis.launch.output import is_stream, write_whole
from autograd_diagnosis.report import Finding, Report

_NO_PYTORCH = (
    "The program did not import PyTorch, or only in a child process that can't be watched: one "
    "with a PYTHONPATH of its own, or with Python's option -I, -E or -S."
)


@dataclass(frozen=True)
class Settings:
    """What every process of a job must know. `announces` prints each finding when it is certain."""

    packages: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    steps: int | None = None
    json: str | None = None
    picture: str | None = None
    announces: bool = True
    strict: bool = False
    rank: int | None = None  # If a launcher has started the command once for each rank.
    first_process: int = field(default_factory=os.getpid)


@dataclass(frozen=True)
class Record:
    """The report of one process, so far."""

    report: Report
    pid: int
    rank: int | None
    finished: bool

    @property
    def saw_training(self) -> bool:
        return bool(self.report.findings or self.report.backward_calls)


class Job:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder, self.settings = folder, settings
        # Also kept here, so that this process can report when the disk is full.
        self._own: dict[str, Record] = {}

    @classmethod
    def create(cls, settings: Settings) -> "Job":
        chosen = tempfile.tempdir
        folder = Path(tempfile.mkdtemp(prefix="autograd-clinic-")).absolute()
        # `tempfile` remembers its choice, and the program may set TMPDIR.
        tempfile.tempdir = chosen
        (folder / "settings").write_text(json.dumps(asdict(settings)))
        return cls(folder, settings)

    @classmethod
    def join(cls, folder: Path) -> "Job | None":
        """None if the job is over."""
        try:
            return cls(folder, Settings(**json.loads((folder / "settings").read_text())))
        except OSError:
            return None

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def publish(self, name: str, record: Record) -> None:
        """Replaces the record of this name. Names sort by time."""
        if record.finished and not (record.saw_training or record.report.remarks):
            name = "0-idle"  # One file for all helper processes, of which there may be thousands.
        self._own[name] = record
        # A process that outlives its job finds no folder, and must go on undisturbed.
        with suppress(OSError):
            content = {**vars(record), "report": record.report.as_json()}
            write_whole(self.folder / f"{name}.json", json.dumps(content).encode())
            if self.settings.picture and (picture := _first_picture(record.report)):
                write_whole(self.folder / f"{name}.picture", pickle.dumps(picture))
            self.refresh_json()

    def is_first_with(self, finding: Finding) -> bool:
        """True for only one of the processes that have this finding."""
        key = sha256(ascii((str(finding.cause), str(finding.culprit))).encode()).hexdigest()
        try:
            (self.folder / key).touch(exist_ok=False)
        except OSError:
            return False
        return True

    def mark_steps_done(self) -> None:
        with suppress(OSError):
            (self.folder / "steps done").touch(exist_ok=False)

    def are_steps_done(self) -> bool:
        """Whether any process has done the steps that `--steps` asked for."""
        return (self.folder / "steps done").exists()

    def seconds_since_steps_done(self) -> float:
        try:
            return time.time() - (self.folder / "steps done").stat().st_mtime
        except OSError:
            return 0

    def records(self) -> dict[str, Record]:
        records = {}
        for file in self.folder.glob("*.json"):
            with suppress(OSError, ValueError):
                content = json.loads(file.read_bytes())
                content["report"] = Report.from_json(content["report"])
                records[file.stem] = Record(**content)
        records.update((name, own) for name, own in self._own.items() if own.pid == os.getpid())
        return dict(sorted(records.items()))

    def report(self, final: bool = True) -> Report:
        records = list(self.records().values())
        # The others may have an error to add. A worker's says more than its launcher's, so the
        # latest come first. Beside real training, a helper process with no rank is left out.
        training = [record for record in records if record.saw_training]
        records = training + [
            record
            for record in reversed(records)
            if not record.saw_training
            and (
                not training or record.rank is not None or record.pid == self.settings.first_process
            )
        ]
        if not records:
            return Report(remarks=[_NO_PYTORCH] if final else [])
        report = Report.merge([(record.rank, record.report) for record in records])
        unfinished = [
            f"{f'Process {r.pid}' if r.rank is None else f'Rank {r.rank}'} was killed, or is still "
            "running. The report has only what was certain by then."
            for r in records
            if final and not r.finished
        ]
        return replace(report, remarks=[*report.remarks, *unfinished])

    def picture(self, report: Report) -> Any:
        """The graph of the first finding that has one, in whichever process it was drawn."""
        drawn = sorted(self.folder.glob("*.picture"))
        return _first_picture(report) or (pickle.loads(drawn[0].read_bytes()) if drawn else None)

    def start_json(self) -> None:
        """So that a kill never leaves an earlier run's report there."""
        if self.settings.json and not is_stream(path := Path(self.settings.json)):
            save_report(path, {**Report().as_json(), "ending": "running"}, is_first=True)

    def refresh_json(self) -> None:
        if not self.settings.json or is_stream(Path(self.settings.json)):
            return
        # In turn, so that a slow process never replaces a newer report, or the final one.
        with processes.taking_turns(self.folder / "json.lock"):
            if not self._has_ended():
                self._save_json(self.report(final=False), "running")

    def write_json(self, report: Report, ending: str) -> None:
        """The final report, which ends the job."""
        with processes.taking_turns(self.folder / "json.lock"):
            with suppress(OSError):
                (self.folder / "settings").unlink()
            self._save_json(report, ending)

    def _save_json(self, report: Report, ending: str) -> None:
        if self.settings.json:
            save_report(Path(self.settings.json), {**report.as_json(), "ending": ending})

    def _has_ended(self) -> bool:
        return not (self.folder / "settings").exists()


def _first_picture(report: Report) -> Any:
    return next((finding.picture for finding in report.findings if finding.picture), None)

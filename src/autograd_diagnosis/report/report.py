"""All that one run found and watched, as plain data, and as text, HTML and JSON."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from autograd_diagnosis import thresholds
from autograd_diagnosis.report.catalogue import QUIET
from autograd_diagnosis.report.finding import Finding
from autograd_diagnosis.report.gradients import GradientTable
from autograd_diagnosis.report.replicas import Replica, drift
from autograd_diagnosis.report.text import as_html, counted, wrapped

VERSION = 1

CAUGHT_ERROR = (
    "A backward call failed, and the error was caught inside the watched code. To have it "
    "explained, catch it outside."
)
UNTESTED = "The diagnosis is not tested on PyTorch "
_NO_FINDING = "Diagnosis: no finding. That doesn't show that the training is right."
_NO_BACKWARD = (
    "Diagnosis: no backward call was seen, so no gradient was checked. Training on another thread "
    "is not watched."
)
_UNEXPLAINED = "Diagnosis: this error is not one that the diagnosis explains: {error}"
_CHECKED = (
    "Checked: errors, NaN and growing graphs throughout, and the way to each loss in the first "
    "steps{more}."
)
_MEASURED = "; the gradients and updates in {count}"
_NOT_CHECKED = (
    "Not checked: {more}whether each gradient is the derivative of the loss, which "
    "`check_gradients` tests, and whether that loss is the one you meant."
)
_NO_UPDATE = "the updates, since no weight was updated; "
_TOO_SHORT = "faults that take more steps to show; "


@dataclass
class Report:
    """`steps` counts rounds of updates. `unexplained_error` ended the run, and has no finding."""

    findings: list[Finding] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    steps: int = 0
    backward_calls: int = 0
    unexplained_error: str | None = None
    gradients: GradientTable = field(default_factory=GradientTable)
    measured_steps: int = 0
    replica: Replica | None = None

    @property
    def strict_remarks(self) -> list[str]:
        """Those that fail a strict run. An untested PyTorch says nothing about the program."""
        return [remark for remark in self.remarks if not remark.startswith(UNTESTED)]

    def __str__(self) -> str:
        return self.as_text()

    def as_text(self, with_verdict: bool = True) -> str:
        notes = (wrapped(note) for note in self.notes(with_verdict))
        table = [repr(self.gradients)] if self.gradients else []
        return "\n\n".join([*map(str, self.findings), *notes, *table])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        notes = (f"<p>{as_html(note)}</p>" for note in self.notes())
        table = self.gradients._repr_html_() if self.gradients else ""
        return "".join([*(finding._repr_html_() for finding in self.findings), *notes, table])

    def as_json(self) -> dict[str, Any]:
        parts = {
            "findings": [finding.as_json() for finding in self.findings],
            "gradients": self.gradients.as_json(),
            "replica": self.replica and asdict(self.replica),
        }
        return {"version": VERSION, **vars(self), **parts}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Report":
        if data.get("version") != VERSION:
            raise ValueError(f"This report has version {data.get('version')!r}, not {VERSION}.")
        known = {name: data[name] for name in vars(cls()) if name in data}
        known["findings"] = [Finding.from_json(finding) for finding in data["findings"]]
        known["gradients"] = GradientTable.from_json(data.get("gradients", ()))
        known["replica"] = data.get("replica") and Replica(**data["replica"])
        return cls(**known)

    @classmethod
    def merge(cls, reports: Iterable[tuple[int | None, "Report"]]) -> "Report":
        """One report for several processes, each with its rank or None. Counts are the highest."""
        merged = cls()
        findings: dict[object, Finding] = {}
        replicas: dict[int, Replica] = {}
        tables = []
        for rank, report in reports:
            for finding in report.findings:
                key = finding.symptom, finding.cause, finding.culprit
                first = findings.get(key, finding)
                ranks = {*first.ranks, *finding.ranks, *([] if rank is None else [rank])}
                findings[key] = replace(first, ranks=tuple(sorted(ranks)))
            merged.remarks += [remark for remark in report.remarks if remark not in merged.remarks]
            for count in ("steps", "backward_calls", "measured_steps"):
                setattr(merged, count, max(getattr(merged, count), getattr(report, count)))
            merged.unexplained_error = merged.unexplained_error or report.unexplained_error
            tables += [report.gradients] if report.gradients else []
            if report.replica and rank is not None:
                replicas[rank] = report.replica
        merged.findings = sorted(findings.values(), key=lambda finding: not finding.certain)
        merged.remarks += drift([replicas[rank] for rank in sorted(replicas)])
        # The ranks' tables are mostly alike, so the one with the most to see stands for all.
        merged.gradients = max(
            tables, key=lambda rows: sum(row.unusual for row in rows), default=GradientTable()
        )
        # When one process fails, the others fail for want of it.
        if any(finding.symptom not in QUIET for finding in merged.findings):
            merged.unexplained_error = None
        return merged

    def notes(self, with_verdict: bool = True) -> list[str]:
        """What follows the findings."""
        steps = counted(self.steps, "training step")
        watched = f"Watched {steps} and {counted(self.backward_calls, 'backward call')}."
        remarks = [f"Remark: {remark}" for remark in self.remarks]
        if self.unexplained_error:
            return [_UNEXPLAINED.format(error=self.unexplained_error), watched, *remarks]
        if self.findings or not with_verdict:
            return remarks
        if not self.backward_calls:
            return [_NO_BACKWARD, *remarks]
        measured = _MEASURED.format(count=counted(self.measured_steps, "step"))
        checked = _CHECKED.format(more=measured if self.measured_steps else "")
        is_short = self.steps < thresholds.NON_FINITE_STEPS
        short = _TOO_SHORT if is_short else ""
        not_checked = _NOT_CHECKED.format(more=short if self.steps else _NO_UPDATE)
        return [f"{_NO_FINDING} {watched}", *remarks, f"{checked} {not_checked}"]

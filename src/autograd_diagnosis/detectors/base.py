"""What a detector is, and the one place where a finding is made."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from autograd_diagnosis.analysis.analyses import Analyses
from autograd_diagnosis.analysis.cells import line_of
from autograd_diagnosis.analysis.weights import Optimizer, Weight
from autograd_diagnosis.graph import Picture
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import LESSONS, SILENT_LESSON, Cause, Label, Symptom
from autograd_diagnosis.report.gradients import path_of
from autograd_diagnosis.report.text import listing
from autograd_diagnosis.trace.context import GraphContext
from autograd_diagnosis.trace.events import ErrorRaised, Listener
from autograd_diagnosis.trace.user_code import Call

Events = Mapping[Label, Call | None] | Sequence[tuple[Label, Call | None]]

NOT_NOTICED = "PyTorch did not notice, so the gradient is wrong."
# Answers to whether `retain_graph=True` would help.
NOT_FREED = "No. Nothing was freed."
NOT_OVERWRITING = "No. It keeps saved tensors from being freed, and not from being overwritten."
KEEPS_MORE = "No. It would keep even more in memory."
_NOT_SEEN = "The diagnosis did not see what led to this error, so this is only its usual cause."
_PACKAGE_HINT = (
    "To look inside that package, count it as your own: `--package {package}`, or "
    '`diagnose(packages=["{package}"])`.'
)


class Entry:
    """The wording for one kind of fault. `finding` fills in each `{name}`.

    Of the `options` for a fix, the first is nearly always right, or else each states its condition.
    `retain_graph` says if that flag helps, where someone might try it.
    """

    def __init__(
        self,
        cause: Cause,
        summary: str,
        *options: str,
        lesson: str | None = None,
        retain_graph: str = "",
    ) -> None:
        self.cause, self.summary, self.options = cause, summary, options
        self.lesson, self.retain_graph = lesson or LESSONS[cause], retain_graph

    def with_summary(self, summary: str, **changes: str) -> "Entry":
        entry = copy.copy(self)
        vars(entry).update(changes, summary=summary)
        return entry

    def with_options(self, *options: str) -> "Entry":
        return Entry(
            self.cause, self.summary, *options, lesson=self.lesson, retain_graph=self.retain_graph
        )


class RunEnded(NamedTuple):
    """`completed` is false if more code would have followed, as in a notebook or after Ctrl-C."""

    context: GraphContext
    completed: bool
    interrupted: bool
    findings: tuple[Finding, ...]  # of the detectors so far


class Detector(Listener):
    """Listens to the trace for one kind of fault.

    `report` takes a finding that nothing later can change. `suspect` takes one that counts only if
    the backward that is under way succeeds: if it fails, the error is the better evidence.
    """

    def __init__(
        self,
        analyses: Analyses,
        report: Callable[[Finding], None],
        suspect: Callable[[Finding], None],
    ) -> None:
        self.flow, self.log = analyses.flow, analyses.log
        self.gradients, self.losses = analyses.gradients, analyses.losses
        self.report, self.suspect, self.started = report, suspect, analyses.log.now
        self.set_up()

    def set_up(self) -> None:
        """Makes the detector's own state."""

    @property
    def stepped_optimizers(self) -> list[Optimizer]:
        """Those that took a step in this run, since a notebook's cells share their analyses."""
        return [optimizer for optimizer in self.log.optimizers if optimizer.stepped > self.started]

    def learns(self, weight: Weight) -> bool:
        """Whether a loss has a gradient path to it, or something else trains it."""
        return weight.has_had_gradient or bool(weight.updated or weight.bit & self.losses.connected)

    def explain(self, event: ErrorRaised) -> Finding | None:
        """Of the detectors that explain an error, the first one's finding is used."""
        return None

    def conclude(self, end: RunEnded) -> Iterable[Finding | str]:
        """The findings that had to wait for the end of the run, and the remarks."""
        return ()


def finding(
    entry: Entry,
    symptom: Symptom,
    culprit: Call | None,
    *also: str,
    holder: str | None = None,
    events: Events = (),
    certain: bool = True,
    picture: Picture | None = None,
    names: Sequence[str] = (),
    step: int | None = None,
    **facts: Any,
) -> Finding:
    """`also` are more sentences for the summary, and `facts` fill the gaps in all of them."""
    unnamed = facts.pop("unnamed", "A tensor")
    it = f"`{holder}`" if holder else "it"
    every = f"each of {listing([holder, *names])}" if holder and names else it
    facts |= {"holder": it if holder else unnamed, "it": it, "every": every}
    facts |= {"names": listing(names), "step": f"{step or 0:,}"}
    rows = list(events.items() if isinstance(events, Mapping) else events)
    fix, lesson = " ".join(entry.options).format(**facts), entry.lesson
    if inside := getattr(culprit, "inside", None):
        rows.insert(0, (Label.IN_PACKAGE, inside))
        package = inside.file.name.rpartition(f"-packages{os.sep}")[2].partition(os.sep)[0]
        fix += " " + _PACKAGE_HINT.format(package=package.removesuffix(".py"))
    if symptom in (Symptom.SILENT, Symptom.MEMORY_GROWTH) and lesson < SILENT_LESSON:
        lesson = f"{SILENT_LESSON}, then {lesson}"
    return Finding(
        symptom=symptom.value,
        cause=entry.cause.value,
        culprit=culprit and line_of(culprit),
        holder=holder,
        certain=certain and culprit is not None,
        summary=" ".join(filter(None, [entry.summary, *also])).format(**facts),
        events=tuple((label.value, line_of(call)) for label, call in rows if call),
        fix=fix,
        retain_graph=entry.retain_graph,
        lesson=lesson,
        picture=picture,
        names=tuple(names),
        step=step,
    )


def unseen_finding(entry: Entry, symptom: Symptom, raised_at: Call | None) -> Finding:
    return finding(entry.with_summary(_NOT_SEEN), symptom, None, events={Label.RAISED: raised_at})


def place_of(call: Call | None) -> str:
    return line_of(call).place if call else "a line that was not watched"


def model_name(weights: Sequence[str], unknown: str = "model") -> str:
    """The module that has all the weights of these names."""
    modules = [path_of(name)[:-1] for name in weights]
    return "".join(os.path.commonprefix(modules)) or unknown


def is_about_none(error: BaseException) -> bool:
    """Whether None was used where a tensor could have been."""
    if isinstance(error, AttributeError) and not hasattr(Tensor, error.name or "data"):
        return False
    return isinstance(error, AttributeError | TypeError) and "NoneType" in str(error)

"""Gradients that are applied, never cleared, and applied again."""

from collections import Counter

from autograd_diagnosis import thresholds
from autograd_diagnosis.analysis.weights import Action, Round, Weight, labels
from autograd_diagnosis.detectors.base import Detector, Entry, finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.events import OptimizerStep, Writing
from autograd_diagnosis.trace.sites import Site

NOT_CLEARED = Entry(
    Cause.MISSING_ZERO_GRAD,
    "The gradients of {names} are not cleared after an update. This backward adds to them, so "
    "each update also applies the gradients of earlier steps.",
    "Call `{optimizer}.zero_grad()` just before this backward.",
)
NOT_CLEARED_AFTER_BATCHES = NOT_CLEARED.with_options(
    "Call `{optimizer}.zero_grad()` once in each step, just before the first of its backward calls."
)
NOT_CLEARED_BY_HAND = NOT_CLEARED.with_options(
    "Set `{weight}.grad = None` after each update{others}."
)


class MissingZeroGradDetector(Detector):
    def set_up(self) -> None:
        self._stale_steps: Counter[Site] = Counter()

    def on_optimizer_step(self, event: OptimizerStep) -> None:
        # A loop may also clear them once for several steps.
        stale = [w for w in self.gradients.just_updated if _repeats_a_step(w)]
        self._stale_steps[event.site] += bool(stale)
        is_habit = self._stale_steps[event.site] >= thresholds.REPEATS
        self._check(stale if is_habit else [])

    def on_writing(self, event: Writing) -> None:
        self._check([])

    def _check(self, stale: list[Weight]) -> None:
        stale = list(filter(_is_never_cleared, self.gradients.just_updated)) or stale
        if not stale:
            return
        events, optimizer = stale[0].rounds[-1], next(reversed(stale[0].optimizers), None)
        passes = [event.backward for event in events if event.backward]
        # A backward for another optimizer may reach these weights too.
        own = [backward for backward in passes if len(backward.applied_by) == 1] or passes
        entry = NOT_CLEARED if len(own) == 1 else NOT_CLEARED_AFTER_BATCHES
        if optimizer is None:
            stale = [
                w for w in self.log.named.values() if w in own[0].weights and w.updated
            ] or stale
        self.report(
            finding(
                entry if optimizer else NOT_CLEARED_BY_HAND,
                Symptom.SILENT,
                own[0].site.line,
                names=labels(stale),
                events={Label.UPDATE: events[-1].site.line if events[-1].site else None},
                optimizer=optimizer and optimizer.in_code,
                weight=stale[0].name or "weight",
                others=", and so for the others" * (len(stale) > 1),
            )
        )


def _is_never_cleared(weight: Weight) -> bool:
    return len(weight.rounds) == thresholds.REPEATS and all(map(_adds_to_old, weight.rounds))


def _repeats_a_step(weight: Weight) -> bool:
    rounds = weight.rounds
    return len(rounds) > 1 and rounds[-1][-1] == rounds[-2][-1] and _adds_to_old(rounds[-1])


def _adds_to_old(events: Round) -> bool:
    actions = [event.action for event in events]
    if Action.BACKWARD not in actions or Action.CLEARED in actions or Action.ASSIGNED in actions:
        return False
    # A write after the update, such as a decay, shows that the gradient is meant to stay.
    return Action.WRITTEN not in actions[: actions.index(Action.BACKWARD)]

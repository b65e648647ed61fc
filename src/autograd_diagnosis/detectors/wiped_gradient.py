"""Gradients that are cleared before any step has used them."""

from collections import Counter, deque

from autograd_diagnosis import thresholds
from autograd_diagnosis.analysis import holders, quotes
from autograd_diagnosis.analysis.weights import Action, Optimizer, Pass, labels, since_cleared
from autograd_diagnosis.detectors.base import Detector, Entry, finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.events import NonFinite, OptimizerStep
from autograd_diagnosis.trace.values import Stage

WIPED_BEFORE_STEP = Entry(
    Cause.WIPED_GRADIENT,
    "This line clears the gradients of {names} between backward and the step, so the step has "
    "nothing to apply.",
    "Keep the order: `{optimizer}.zero_grad()`, {backward}, `{optimizer}.step()`.",
)
WIPED_BACKWARD = Entry(
    Cause.WIPED_GRADIENT,
    "This line clears gradients that no step has used yet, so {count} of the {total} backward "
    "calls before each step count for nothing.",
    "Call `{optimizer}.zero_grad()` once in each step, before the first of its backward calls.",
)


class WipedGradientDetector(Detector):
    def set_up(self) -> None:
        self._empty_steps: Counter[Optimizer] = Counter()
        self._wasteful_steps: Counter[Optimizer] = Counter()
        self._non_finite: deque[int] = deque(maxlen=64)  # steps whose gradients are rightly dropped

    def on_non_finite(self, event: NonFinite) -> None:
        if event.reading.stage in (Stage.LOSS, Stage.BACKWARD):
            self._non_finite.append(event.reading.step)

    def on_optimizer_step(self, event: OptimizerStep) -> None:
        optimizer, weights = self.log.optimizer(event.optimizer), self.gradients.just_updated
        rounds = dict.fromkeys(weight.rounds[-1] for weight in weights)
        passes = list({e.backward: None for events in rounds for e in events if e.backward})
        applied = {e.action for events in rounds for e in since_cleared(events)}
        is_empty = passes and applied.isdisjoint((Action.BACKWARD, Action.ASSIGNED, Action.WRITTEN))
        is_empty = is_empty and not any(None in backward.applied_by for backward in passes)
        if _count(self._empty_steps, optimizer, is_empty):
            wiped = [w for w in weights if any(e.backward for e in w.rounds[-1])]
            events = wiped[0].rounds[-1]
            last = max(index for index, one in enumerate(events) if one.backward)
            site = next(one.site for one in events[last:] if one.action is Action.CLEARED)
            self.report(
                finding(
                    WIPED_BEFORE_STEP,
                    Symptom.SILENT,
                    site.line if site else None,
                    names=labels(wiped),
                    events={Label.UPDATE: event.site.line},
                    backward=quotes.backward(one.site for one in passes),
                    optimizer=optimizer.in_code,
                )
            )

        used = [backward for backward in passes if optimizer in backward.applied_by]
        lines = {backward.site for backward in used}
        # A backward may be there for a hook to see its gradients, unless its line also trains.
        wasted = [b for b in passes if self._is_wasted(b) and (b.site in lines or not b.has_hooks)]
        if _count(self._wasteful_steps, optimizer, wasted and used) and wasted[-1].wiped_at:
            if (backward := wasted[-1].site) in lines or not holders.has_backward_hooks(
                event.context
            ):
                self.report(
                    finding(
                        WIPED_BACKWARD,
                        Symptom.SILENT,
                        wasted[-1].wiped_at.line,
                        events={Label.BACKWARD: backward.line, Label.UPDATE: event.site.line},
                        count=len(wasted),
                        total=len(wasted) + len(used),
                        optimizer=optimizer.in_code,
                    )
                )

    def _is_wasted(self, backward: Pass) -> bool:
        # One that was meant for another step, and missed its weights, is another fault.
        missed = any(o.follows is backward and o.idle_steps for o in self.log.optimizers)
        has_reason = missed or backward.was_read or backward.step in self._non_finite
        return bool(backward.wiped_at) and not has_reason


def _count(counts: Counter[Optimizer], optimizer: Optimizer, happened: object) -> bool:
    """Whether it has now happened often enough in a row."""
    counts[optimizer] = counts[optimizer] + 1 if happened else 0
    return counts[optimizer] == thresholds.REPEATS

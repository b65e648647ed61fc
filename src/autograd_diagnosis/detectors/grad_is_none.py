"""The `.grad` of a leaf is None where the program expects a gradient."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from autograd_diagnosis import thresholds
from autograd_diagnosis.analysis import cuts, holders, quotes
from autograd_diagnosis.analysis.cuts import Cut, CutKind
from autograd_diagnosis.analysis.weight_log import making_line
from autograd_diagnosis.analysis.weights import Action, Weight
from autograd_diagnosis.detectors.base import Detector, Entry, RunEnded, finding, is_about_none
from autograd_diagnosis.detectors.shared.cut import cut_finding
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.events import ErrorRaised, GradientRead
from autograd_diagnosis.trace.sites import Site

SO_GRAD_IS_NONE = "So backward doesn't reach {holder}, and its `.grad` is None."
CLEARED = Entry(
    Cause.WIPED_GRADIENT,
    "This line sets the `.grad` of {holder} to None, and it is read before the next backward.",
    "Read `{tensor}.grad` between {backward} and the line that clears it.",
)
NO_BACKWARD_YET = Entry(
    Cause.WRONG_TENSOR,
    "The `.grad` of {holder} is None until a `backward()` fills it, and none had.",
    "Read `{tensor}.grad` after `backward()`. To clear it before, set it to None.",
    "`torch.autograd.grad` returns its gradients, and fills no `.grad`: use its result.",
)
NOT_REQUIRED = Entry(
    Cause.CUT_GRAPH,
    "{holder} didn't require grad in the forward pass, so backward leaves its `.grad` None.",
    "If you need its gradient, call `{tensor}.requires_grad_()` before the forward pass.",
    "If it is frozen on purpose, skip the weights whose `.grad` is None.",
)
NOT_USED = Entry(
    Cause.WRONG_TENSOR,
    "The loss was not computed from {holder}, so backward leaves its `.grad` None.",
    "If the loss should depend on {it}, use this very tensor in the forward pass.",
    "If it is unused on purpose, skip the weights whose `.grad` is None.",
)


class _Read(NamedTuple):
    weight: Weight
    key: int  # the tensor's `id`
    site: Site


class GradIsNoneDetector(Detector):
    def set_up(self) -> None:
        self._latest: _Read | None = None
        self._backwards_before_read = 0
        self._cut_inputs: dict[tuple[Cut, Site], set[int]] = {}  # the steps in which it was so
        self._answered: Counter[Site] = Counter()

    def on_gradient_read(self, event: GradientRead) -> None:
        tensor, context = event.tensor, event.context
        if not event.is_by_program or not tensor.is_leaf:
            return
        site = context.sites.at(context.frame)
        if tensor.grad is not None:
            self._answered[site] += 1
            return
        weight = self.log.of(tensor)
        weight_is_input = not weight.is_parameter and not weight.optimizers
        self._latest = _Read(weight, id(tensor), site)
        self._backwards_before_read = context.history.backward_calls
        if weight_is_input and tensor.requires_grad and (cut := self._cut_before(weight)):
            steps = self._cut_inputs.setdefault((cut, site), set())
            steps.update([context.history.step.index] if len(steps) < thresholds.REPEATS else ())

    def explain(self, event: ErrorRaised) -> Finding | None:
        if not self._latest or not is_about_none(event.error):
            return None
        (weight, key, site), context = self._latest, event.context
        if context.history.backward_calls != self._backwards_before_read:
            return None
        held = next((h.value for h in holders.search(context) if id(h.value) == key), None)
        holder = None if held is None else holders.holder_of(context, held)
        name, events = holder.name if holder else None, {Label.READ: site.line}
        if weight.trainable and not weight.backwards and (cut := self._cut_before(weight)):
            return cut_finding(
                cut, Symptom.GRAD_IS_NONE, SO_GRAD_IS_NONE, holder=name, events=events
            )
        entry, culprit = self._why(weight, site)
        line = culprit.line if culprit is not weight.made.site else making_line(culprit)
        words: Any = {"tensor": name or "", "backward": quotes.backward(weight.backwards)}
        return finding(entry, Symptom.GRAD_IS_NONE, line, holder=name, events=events, **words)

    def conclude(self, end: RunEnded) -> Iterator[Finding]:
        for (cut, site), steps in self._cut_inputs.items():
            if len(steps) >= thresholds.REPEATS and not self._answered[site]:
                details = {"events": {Label.READ: site.line}, "unnamed": "the input"}
                yield cut_finding(cut, Symptom.SILENT, SO_GRAD_IS_NONE, certain=False, **details)

    def _cut_before(self, weight: Weight) -> Cut | None:
        latest = next(reversed(self.losses.losses.values()), None)
        if latest is None or not latest.accumulates:
            return None
        before = [c for c in latest.cuts if c.weights & weight.bit and c.kind is not CutKind.FROZEN]
        return min(before, key=cuts.suspicion, default=None)

    def _why(self, weight: Weight, read_at: Site) -> tuple[Entry, Site]:
        switched_at, switched = weight.switched or (None, 0)
        called = [loss.last_called for loss in self.losses.losses.values() if loss.accumulates]
        cleared = [e.site for e in weight.events if e.action is Action.CLEARED and e.site]
        if weight.trainable and weight.backwards:
            latest = self.gradients.latest
            was_reached = latest and weight in latest.weights
            return (CLEARED, cleared[-1]) if cleared and was_reached else (NOT_USED, read_at)
        if not weight.trainable:
            return NOT_REQUIRED, switched_at or weight.made.site or read_at
        if max(called, default=0) < max(weight.made.moment, 1):
            return NO_BACKWARD_YET, read_at
        if switched_at and switched > self.log.last_forward:
            return NOT_REQUIRED, switched_at
        return NOT_USED, read_at if weight.is_parameter else weight.made.site or read_at

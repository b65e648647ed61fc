"""Remarks on weights that don't move: no gradient, a zero one, or no effect."""

from collections.abc import Iterator

from autograd_diagnosis import thresholds
from autograd_diagnosis.analysis.weight_log import last_assignment, making_line
from autograd_diagnosis.analysis.weights import Action, Gradient, Optimizer, Weight, labels
from autograd_diagnosis.detectors.base import Detector, RunEnded, place_of
from autograd_diagnosis.report.catalogue import Cause, Symptom
from autograd_diagnosis.report.gradients import path_of
from autograd_diagnosis.report.text import counted, listing
from autograd_diagnosis.trace.sites import Site

NEVER_CALLED = (
    "{names}, made at {made}, took no part in the loss in {steps}: nothing called that part while "
    "a graph was recorded. That is right if it is unused on purpose."
)
RESULT_UNUSED = (
    "{names}, made at {made}, got no gradient in {steps}. That part is called at {used}, and its "
    "result doesn't reach the loss. That is right if it is unused on purpose."
)
ALWAYS_ZERO = (
    "The gradient of {names} was exactly 0 in all {steps}.{dies}{zeros} That is right for a part "
    "that is switched off."
)
DIES_AT = " It dies in the backward of `{operation}`, at {place}."
ALL_ZEROS = " The weights themselves are all 0, set at {places}."
UNCHANGED = "The {update} at {place} leaves {names} unchanged, in spite of a gradient.{why}"
ROUNDS_AWAY = (
    "The {update} at {place} changes under a tenth of the numbers in {names}, in spite of a "
    "gradient.{why}"
)
RATE_IS_ZERO = " The learning rate is 0 for that part of `{optimizer}`, made at {place}."
IN_16_BITS = " The update rounds away in {dtype}, which was chosen at {place}."
USE_AUTOCAST = (
    " Keep the weights in float32 and use `torch.autocast`, or raise the learning rate of "
    "`{optimizer}`, made at {place}."
)
SEE_OPTIMIZER = (
    " Either `{optimizer}`, made at {place}, skips that part, or the update is so small that it "
    "rounds away."
)
NOTHING_MOVES = (
    "No weight changed in {calls}, though {place} reads the gradients of {names}. That is right "
    "if the gradients are all that you are after. An update has to write in place, as in `w -= "
    "rate * w.grad`."
)
_MOST_REMARKS = 4


class IdleWeightsDetector(Detector):
    def conclude(self, end: RunEnded) -> Iterator[str]:
        explained = {name for found in end.findings for name in found.names}
        causes = {found.cause for found in end.findings}
        groups: dict[tuple[str, tuple[tuple[str, str], ...]], list[Weight]] = {}
        for optimizer in self.stepped_optimizers:
            for weight in optimizer.weights:
                is_left_behind = weight.is_only_in_optimizer or optimizer.idle_steps
                is_replaced = Cause.NOT_OPTIMIZED in causes and is_left_behind
                if weight.trainable and weight.name not in explained and not is_replaced:
                    if remark := self._remark(weight, optimizer, end):
                        facts = remark[1] | {"steps": counted(optimizer.steps, "step")}
                        groups.setdefault((remark[0], tuple(facts.items())), []).append(weight)
        yield from self._without_optimizer(end)
        for (text, items), weights in list(groups.items())[:_MOST_REMARKS]:
            made = _places(self._made(weight, end) for weight in weights)
            zeros = _places(
                _place(w.initialised_at or w.made.site) for w in weights if w.is_all_zeros
            )
            facts = dict(items, made=made, zeros=zeros and ALL_ZEROS.format(places=zeros))
            yield text.format(names=listing(labels(weights)), **facts)

    def _without_optimizer(self, end: RunEnded) -> Iterator[str]:
        weights = [
            w
            for w in self.log.named.values()
            if w.seen >= self.started and not any(o.steps for o in w.optimizers)
        ]
        if stuck := [weight for weight in weights if weight.is_stuck]:
            place, why = _place(stuck[0].updated_at), _in_16_bits(stuck[0])
            names = listing(labels(stuck))
            yield ROUNDS_AWAY.format(update="update", place=place, names=names, why=why)
        history = end.context.history
        read = [weight for weight in weights if weight.is_parameter and weight.gradient_read]
        is_idle = not history.updates and history.clears >= thresholds.ZERO_STEPS
        if read and is_idle and not end.findings:
            sites = (one.site for one in reversed(read[0].events) if one.action is Action.READ)
            calls = counted(history.backward_calls, "backward call")
            yield NOTHING_MOVES.format(
                calls=calls, place=_place(next(sites, None)), names=listing(labels(read))
            )

    def _remark(
        self, weight: Weight, optimizer: Optimizer, end: RunEnded
    ) -> tuple[str, dict[str, str]] | None:
        causes = {found.cause for found in end.findings}
        if weight.is_stuck and not causes & {Cause.MISSING_STEP, Cause.SCALED_CLIPPING}:
            place, why = place_of(optimizer.step_line), _why_stuck(weight, optimizer)
            facts = {"update": "step", "place": place, "why": why}
            return ROUNDS_AWAY if weight.share_changed else UNCHANGED, facts
        if weight.has_had_gradient or self.losses.cuts_before(weight.bit & ~self.losses.connected):
            return None
        if weight.gradients[Gradient.ZERO] and (weight.backwards or weight.terms):
            has_nan = any(found.symptom == Symptom.NON_FINITE for found in end.findings)
            if weight.gradients[Gradient.ZERO] < thresholds.ZERO_STEPS or has_nan:
                return None
            if len(weight.shape) == 1 and _layer_learns(weight, optimizer):
                return None  # A bias can cancel out, as between a critic's two scores.
            name, line = weight.gradient_died_at or ("", None)
            dies = name and DIES_AT.format(operation=name, place=place_of(line))
            return ALWAYS_ZERO, {"dies": dies}
        if self.learns(weight) or not self.losses.losses:
            return None
        if weight.uses:
            return RESULT_UNUSED, {"used": _place(next(iter(weight.uses)))}
        return NEVER_CALLED, {}

    def _made(self, weight: Weight, end: RunEnded) -> str:
        if weight.made.site:
            return place_of(making_line(weight.made.site))
        modules = [part[1:] if part[0] == "." else part for part in path_of(weight.name)[:-1]]
        lines = (last_assignment(end.context, {name}) for name in reversed(modules))
        return place_of(next(filter(None, lines), None))


def _layer_learns(weight: Weight, optimizer: Optimizer) -> bool:
    return any(
        other.has_had_gradient
        and weight.uses
        and other.uses == weight.uses
        and path_of(other.name)[:-1] == path_of(weight.name)[:-1]
        for other in optimizer.weights
    )


def _why_stuck(weight: Weight, optimizer: Optimizer) -> str:
    facts = {"optimizer": optimizer.name, "place": place_of(optimizer.line)}
    if weight in optimizer.at_rate_0:
        return RATE_IS_ZERO.format(**facts)
    if reason := _in_16_bits(weight):
        return reason + USE_AUTOCAST.format(**facts)
    return SEE_OPTIMIZER.format(**facts)


def _in_16_bits(weight: Weight) -> str:
    if weight.dtype is None or weight.dtype.itemsize >= 4:
        return ""
    dtype = str(weight.dtype).removeprefix("torch.")
    return IN_16_BITS.format(dtype=dtype, place=_place(weight.made.dtype_set_at))


def _place(site: Site | None) -> str:
    return place_of(site.line if site else None)


def _places(places: Iterator[str]) -> str:
    return " and ".join(list(dict.fromkeys(places))[:3])

"""Turns the record of each weight into plain data for the report."""

import math

from autograd_diagnosis import thresholds
from autograd_diagnosis.analysis.analyses import Analyses
from autograd_diagnosis.analysis.cells import line_of
from autograd_diagnosis.analysis.weights import Action, Event, Gradient, Weight
from autograd_diagnosis.report.gradients import GradientTable, Row, Status, path_of
from autograd_diagnosis.report.replicas import Replica
from autograd_diagnosis.trace.sites import Site, shared_depth

_MOST_EVENTS = 8


def gradient_table(analyses: Analyses, since: int, has_updates: bool) -> GradientTable:
    """Of the models that took part after the moment `since`, with their unused weights too."""
    named = analyses.log.named.values()
    weights = [w for w in named if w.is_parameter or w.is_optimized or w.updated]
    models = {_model(weight) for weight in weights if weight.seen >= since}
    rows = [_row(weight, has_updates) for weight in weights if _model(weight) in models]
    return GradientTable.folded(rows)


def replica(analyses: Analyses) -> Replica | None:
    """What this rank's weights were at some steps, and the lines that act on them."""
    log = analyses.log
    if not log.is_distributed:
        return None
    weights = [weight for weight in log.named.values() if weight.checksums]
    return Replica(
        _place(log.wrapped_in_ddp_at),
        {w.name: {str(step): total for step, total in w.checksums.items()} for w in weights},
        {w.name: _history(w) for w in weights},
    )


def _model(weight: Weight) -> tuple[str, ...]:
    return path_of(weight.name)[: weight.model_depth]


def _row(weight: Weight, has_updates: bool) -> Row:
    events = weight.rounds[-1] if weight.rounds else weight.events
    order = list(dict.fromkeys(map(_described, events)))
    stepped = [optimizer for optimizer in weight.optimizers if optimizer.steps]
    return Row(
        module=weight.name,
        weights=(weight.name,),
        elements=math.prod(weight.shape),
        trainable=weight.trainable,
        optimizers=tuple(
            {o.name: None for o in stepped or weight.optimizers if o.steps or o.alive()}
        ),
        losses=tuple(weight.terms),
        backward_calls=tuple(dict.fromkeys(filter(None, map(_place, weight.backwards)))),
        order=tuple(order[-_MOST_EVENTS:]),
        gradient_norm=_if_finite(weight.gradient_norm),
        change=_if_finite(weight.change),
        status=_status(weight, has_updates).value,
    )


def _if_finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _described(event: Event) -> str:
    if event.site is None:
        return "None at first"
    line = event.site.line
    return f"{event.action.value} (line {line.line})" if line else event.action.value


def _status(weight: Weight, has_updates: bool) -> Status:
    counts, norm = weight.gradients, weight.gradient_norm
    is_stepped = any(optimizer.steps for optimizer in weight.optimizers)
    last_round = [event.action for event in weight.rounds[-1]] if weight.rounds else []
    if norm is not None and not math.isfinite(norm):
        return Status.NON_FINITE
    if not weight.trainable and not weight.has_had_gradient:
        return Status.FROZEN
    if not weight.has_had_gradient:
        if counts[Gradient.ZERO] >= thresholds.REPEATS:
            return Status.ZERO
        if weight.terms and (counts[Gradient.ZERO] or not weight.backwards):
            return Status.REACHED
        return Status.SET_BY_HAND if weight.updated else Status.NO_GRADIENT
    if weight.zero_steps > 2:
        return Status.TURNED_ZERO
    if weight.is_stuck:
        return Status.ROUNDS_AWAY if weight.share_changed else Status.UNCHANGED
    if weight.has_changed or (weight.updated and not is_stepped):
        return Status.UPDATED
    if is_stepped:
        is_wiped = last_round[-2:] == [Action.CLEARED, Action.STEP]
        return Status.UNCHANGED if weight.change == 0 or is_wiped else Status.HAS_GRADIENT
    is_overdue = weight.is_optimized and counts.total() >= thresholds.REPEATS
    return Status.NOT_UPDATED if has_updates or is_overdue else Status.HAS_GRADIENT


def _history(weight: Weight) -> list[str]:
    """Its latest step, from the forward pass on."""
    events: list[tuple[str, Site | None]] = []
    if weight.uses and weight.backwards:
        # The line that calls the model, in the function that also leads to backward.
        use, backward = next(iter(weight.uses)).stack, next(iter(weight.backwards)).stack
        events.append(("forward pass", Site(use[: shared_depth(use, backward) + 1])))
    events += [(e.action.value, e.site) for e in (weight.rounds or [()])[-1] if e.site]
    events += [("updated", weight.updated_at)] if weight.updated_at else []
    return [f"{what} at {place}" for what, site in events if (place := _place(site))]


def _place(site: Site | None) -> str | None:
    return line_of(site.line).place if site and site.line else None

"""An optimizer whose weights get gradients, and that never takes a step that moves them."""

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch.optim.lr_scheduler import LRScheduler

from autograd_diagnosis import thresholds
from autograd_diagnosis.analysis import holders, quotes, source
from autograd_diagnosis.analysis.weights import Optimizer, Weight, labels, since_cleared
from autograd_diagnosis.detectors.base import Detector, Entry, RunEnded, finding, place_of
from autograd_diagnosis.graph import internals
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.report.text import listing
from autograd_diagnosis.trace.context import GraphContext
from autograd_diagnosis.trace.events import BackwardCall, GradientRead
from autograd_diagnosis.trace.operations import is_weight, weights_of
from autograd_diagnosis.trace.sites import Stack
from autograd_diagnosis.trace.user_code import Call

MISSING_STEP = Entry(
    Cause.MISSING_STEP,
    "Backward gave gradients to {names}, and their optimizer never took a step.",
    "Call `{optimizer}.step()`, with the brackets, after {backward}. A scheduler's `step()` only "
    "changes the learning rate.",
)
MISSING_SCALED_STEP = MISSING_STEP.with_options(
    "Call `{scaler}.step({optimizer})` and then `{scaler}.update()` after {backward}."
)
RATE_IS_ZERO = Entry(
    Cause.MISSING_STEP,
    "The learning rate was 0 at each of this optimizer's {count} steps.",
    "If a warm-up schedule starts it at 0, call `{scheduler}.step()` after each "
    "`{optimizer}.step()`.",
)
NEVER_STEPPED = (
    "`{optimizer}` never took a step, though {names} got gradients from the backward at {place}."
)


@dataclass
class _Waiting:
    """An optimizer that has not stepped yet. `calls` counts the backward calls, by their line."""

    backward: Stack
    weights: dict[Weight, None] = field(default_factory=dict)
    calls: Counter[Stack] = field(default_factory=Counter)
    has_other_use: bool = False
    states: set[tuple[int, int]] = field(default_factory=set)  # Up to two, from `_state`.
    clears: int = 0
    scaler: str = ""


class MissingStepDetector(Detector):
    def set_up(self) -> None:
        self._waiting: dict[Optimizer, _Waiting] = {}
        self._latest_backward: Stack = ()
        self._read_after: set[Stack] = set()

    def on_gradient_read(self, event: GradientRead) -> None:
        """A backward may be there for the gradient of an input, as for a saliency map."""
        if event.is_by_program and is_weight(event.tensor) and event.tensor.grad is not None:
            self._read_after.add(self._latest_backward)

    def on_backward_ended(self, call: BackwardCall) -> None:
        stack = self._latest_backward = call.record.site.stack
        latest = self.gradients.latest
        for optimizer in self.log.optimizers if latest else ():
            alive = None if optimizer.steps else optimizer.alive()
            if alive is None or latest is None or latest.weights.isdisjoint(optimizer.weights):
                continue
            reached = [weight for weight in optimizer.weights if weight in latest.weights]
            waiting = self._waiting.setdefault(optimizer, _Waiting(stack))
            was_cleared = since_cleared(reached[0].events) == [reached[0].events[-1]]
            waiting.clears += was_cleared and bool(waiting.calls)
            waiting.calls[stack] += 1
            waiting.weights |= dict.fromkeys(reached)
            if len(waiting.states) < 2:
                waiting.states.add(_state(alive))
            if waiting.calls.total() == thresholds.REPEATS:
                waiting.scaler = holders.variable_of(call.context, torch.amp.GradScaler, "")
                has_hooks = holders.has_backward_hooks(call.context)
                # One from before the watch may belong to an earlier stage of training.
                is_done = bool(alive.state) or (
                    not optimizer.made and call.context.history.updates > 0 and not waiting.clears
                )
                waiting.has_other_use = (
                    has_hooks or is_done or self._optimizes_an_input(call.context)
                )
            # The last backward to reach them is most likely the one that is meant for them.
            if len(reached) == len(latest.weights) or waiting.clears == 0:
                waiting.backward = stack

    def conclude(self, end: RunEnded) -> Iterator[Finding | str]:
        for optimizer in self.stepped_optimizers:
            is_zero = optimizer.weights and optimizer.at_rate_0.issuperset(optimizer.weights)
            if is_zero and optimizer.steps >= thresholds.EARLY_UPDATES:
                yield finding(
                    RATE_IS_ZERO,
                    Symptom.SILENT,
                    optimizer.step_line,
                    count=optimizer.steps,
                    optimizer=optimizer.in_code,
                    scheduler=holders.variable_of(end.context, LRScheduler, "scheduler"),
                )
        if any(found.symptom == Symptom.NON_FINITE for found in end.findings):
            return  # That is why the steps are skipped.
        for optimizer, waiting in self._waiting.items():
            weights, calls = optimizer.weights, waiting.calls
            is_trained = any(w.updated or any(o.steps for o in w.optimizers) for w in weights)
            is_trained |= len(waiting.states) > 1
            if is_trained or calls.total() < thresholds.REPEATS or not waiting.backward:
                continue
            is_read = (
                sum(n for stack, n in calls.items() if stack not in self._read_after)
                < thresholds.REPEATS
                or waiting.has_other_use
                # GradScaler has been asked for the step, and may be skipping it.
                or self.gradients.has_unscaled
                or end.context.history.has_gradient_hooks
                or any(weight.gradient_read for weight in weights)
            )
            needed = thresholds.BATCHES_BEFORE_STEP if end.interrupted else thresholds.REPEATS
            is_long = waiting.clears >= needed or (
                end.completed and calls.total() > thresholds.EARLY_UPDATES
            )
            backward, names = waiting.backward[-1], labels(waiting.weights)
            line = _step_without_brackets(waiting.backward) or _other_step(backward)
            if is_long and not is_read:
                yield finding(
                    MISSING_SCALED_STEP if waiting.scaler else MISSING_STEP,
                    Symptom.SILENT,
                    line,
                    names=names,
                    events={Label.OPTIMIZER: optimizer.line},
                    optimizer=optimizer.in_code,
                    scaler=waiting.scaler,
                    backward=quotes.call(backward, "backward") or "backward",
                )
            else:
                place = place_of(backward) + f" (see also line {line.line})" * (line != backward)
                yield NEVER_STEPPED.format(
                    optimizer=optimizer.name, names=listing(names), place=place
                )

    def _optimizes_an_input(self, context: GraphContext) -> bool:
        """Whether another optimizer trains a tensor of no model, as an attack trains its noise."""
        trained = [t for t in context.weights if any(o.steps for o in self.log.of(t).optimizers)]
        places = filter(None, (holders.holder_of(context, leaf) for leaf in trained))
        return any(not any(map(holders.is_module, place.objects)) for place in places)


def _state(optimizer: torch.optim.Optimizer) -> tuple[int, int]:
    """Changes at a step that no mode sees, as on another thread. A fused one only adds state."""
    return sum(map(internals.version, weights_of(optimizer))), len(optimizer.state)


def _other_step(backward: Call) -> Call:
    """Where the step belongs: at a scheduler's or another optimizer's, or else after backward."""
    for statement in reversed(source.scope(backward)):
        line = backward._replace(line=statement.lineno)
        called = getattr(statement.value, "func", None) if isinstance(statement, ast.Expr) else None
        if line.line > backward.line and "step" in source.names(called):
            if source.loops(line)[:1] == source.loops(backward)[:1]:
                return line
    return backward


def _step_without_brackets(stack: Stack) -> Call | None:
    def is_bare(node: ast.stmt) -> bool:
        return isinstance(node, ast.Expr) and getattr(node.value, "attr", None) == "step"

    return next(filter(None, (source.first_call(call, is_bare) for call in reversed(stack))), None)

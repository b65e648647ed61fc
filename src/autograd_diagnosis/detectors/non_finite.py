"""When NaN or inf is a fault: it reaches a weight, stops the program, or never goes away."""

import dis
import re
from collections import deque
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import torch

from autograd_diagnosis import thresholds
from autograd_diagnosis.analysis import cells, holders, pictures
from autograd_diagnosis.analysis.weights import Optimizer
from autograd_diagnosis.detectors.base import Detector, RunEnded
from autograd_diagnosis.detectors.shared.nan_source import Sources, Suspect, line_of
from autograd_diagnosis.graph import Picture, internals
from autograd_diagnosis.graph.internals import Message, Node, sequence_number
from autograd_diagnosis.report import Finding
from autograd_diagnosis.trace import events, tracebacks, values
from autograd_diagnosis.trace.context import GraphContext
from autograd_diagnosis.trace.history import History
from autograd_diagnosis.trace.operations import weights_of
from autograd_diagnosis.trace.sites import Site
from autograd_diagnosis.trace.user_code import USER, Call
from autograd_diagnosis.trace.values import Range, Reading, Severity, Stage

REACHED_WEIGHTS = "The update then spread it to {names}."
REACHED_GRADIENTS = "It reached the gradients of {names}."
STALLED = "Every step since has been skipped."
EVERY_STEP = "The loss has been NaN or inf in every step since."
SKIPPED = "A step had NaN or inf, which reached no weight. It began at {place}."
MAY_HAVE_SPREAD = "A step had NaN or inf, which may have reached the weights. It began at {place}."

_ABOUT_NON_FINITE = re.compile(r"\b((is_?|non-?)?(nan|inf|finite)|invalid values)\b", re.IGNORECASE)


class NonFiniteDetector(Detector):
    def set_up(self) -> None:
        self._sources = Sources(self.log, self.flow.history)
        self._suspects: deque[Suspect] = deque(maxlen=512)
        self._pictures: dict[Call | None, Picture | None] = {}
        self._optimizers: dict[int, set[int]] = {}
        self._behind_bad_losses: set[int] = set()  # the `id`s of weights
        self._first_update = self.flow.history.updates
        # By the line of backward: the first of its bad losses in a row, and the last.
        self._bad_losses: dict[Site | None, tuple[Suspect, Reading]] = {}
        self._calls: deque[tuple[Site, int]] = deque(maxlen=256)  # of backward, with their steps
        self._first_skipped: Reading | None = None
        # For each optimizer, its steps so far, and the clears of gradients up to the latest.
        self._cleared_by_step: WeakKeyDictionary[Optimizer, tuple[int, int]] = WeakKeyDictionary()
        self._never_stepped: tuple[Optimizer, Suspect] | None = None
        self._reported: Finding | None = None

    def on_computed(self, event: events.Computed) -> None:
        if event.frame and self.flow.code[event.frame.f_code.co_filename] != USER:
            self._sources.in_library.add((event.site.line, event.name))

    def on_optimizer_step(self, event: events.OptimizerStep) -> None:
        """Some weights have -inf from the start, as the transitions of a CRF do."""
        self._sources.epsilon = event.optimizer.param_groups[0].get("eps", 0.0)
        if id(event.optimizer) not in self._optimizers and len(self._optimizers) < 1024:
            ranges = zip(event.weights, values.ranges_of(event.weights), strict=True)
            masked = (weight for weight, seen in ranges if seen.severity == Severity.INF)
            self._optimizers[id(event.optimizer)] = set(map(internals.storage_key, masked))

    def on_backward_ended(self, call: events.BackwardCall) -> None:
        """Looks at the gradients of an optimizer that has long gone without a step."""
        history = call.context.history
        self._calls.append((call.record.site, call.record.step))
        for optimizer in self.log.optimizers if call.accumulates and not self._reported else ():
            steps, clears = self._cleared_by_step.get(optimizer, (-1, 0))
            if steps != optimizer.steps:
                self._cleared_by_step[optimizer] = optimizer.steps, history.clears
                continue
            skipped, alive = history.clears - clears + 1, optimizer.alive()
            is_due = skipped in (thresholds.NON_FINITE_STEPS, thresholds.SKIPPED_STEPS + 1)
            if not is_due or not alive or history.cleared_in_step != history.step.index:
                continue
            if not optimizer.steps and any(weight.updated for weight in optimizer.weights):
                continue  # The program updates them by hand.
            if not any(weight.backwards for weight in optimizer.weights):
                continue  # Whatever its gradients are, they were left by an earlier run.
            seen = values.ranges_of([weight.grad for weight in weights_of(alive)])
            if not values.severity(seen):
                self._never_stepped = None
                continue
            now = Reading(Stage.BACKWARD, "", None, history.step.index, history.updates)
            now.inputs = now.outputs = seen
            suspect = self._latest(history.cleared_in_step, history.updates)
            made = list(self._sources.in_forward)
            suspect = suspect or self._sources.without_suspect(now, made, has_bad_gradient=True)
            if skipped > thresholds.SKIPPED_STEPS:
                self._report(suspect, STALLED)
            elif not optimizer.steps:
                self._never_stepped = optimizer, suspect

    def on_non_finite(self, event: events.NonFinite) -> None:
        reading, context = event
        if self._reported:
            return
        if reading.stage is Stage.UPDATE:
            self._see_update(reading, context)
        elif reading.stage in (Stage.FORWARD, Stage.DATA):
            self._sources.add(reading, context)
        else:
            is_loss = reading.stage is Stage.LOSS
            suspect = (
                self._sources.behind_loss(reading, context)
                if is_loss
                else self._sources.in_backward(reading)
            )
            self._suspects.append(suspect)
            self._behind_bad_losses.update(map(id, context.weights))
            self._draw(context, suspect)
            if self._first_skipped is None or self._first_skipped.updates != reading.updates:
                self._first_skipped = reading
            if reading.clears - self._first_skipped.clears >= thresholds.SKIPPED_STEPS:
                self._report(self._latest(reading.cleared_in_step) or suspect, STALLED)
            elif is_loss:
                self._count_bad_loss(suspect)

    def _count_bad_loss(self, suspect: Suspect) -> None:
        """A loss can be NaN while the steps go on, if its gradient is zero."""
        seen = suspect.seen
        first, last = self._bad_losses.get(seen.site, (suspect, seen))
        between = (
            step for site, step in self._calls if site is seen.site and last.step < step < seen.step
        )
        first = suspect if any(between) else first
        self._bad_losses[seen.site] = first, seen
        is_late = first.seen.updates > self._first_update
        enough = thresholds.SKIPPED_STEPS if is_late else thresholds.NON_FINITE_STEPS
        if suspect.seen.updates - first.seen.updates + 1 >= enough:
            self._report(first, EVERY_STEP)

    def explain(self, event: events.ErrorRaised) -> Finding | None:
        """For anomaly mode's error, and for a check of the program's own that has stopped it."""
        if event.message not in (None, Message.ANOMALY):
            return None
        context, history = event.context, event.context.history
        says_so = event.message or _ABOUT_NON_FINITE.search(str(event.error))
        is_about_it = says_so or _is_own_check(event)
        if self._reported:
            return self._reported if is_about_it or _has_nan(context) else None
        if not is_about_it:
            return None
        suspect = self._behind_held_loss(context) or next(reversed(self._recent(history)), None)
        # A check that doesn't say what it is about is not about a mask of -inf.
        least = Severity.INF if says_so else Severity.NAN
        made = [r for r in self._made_now(history) if values.severity(r.outputs) >= least]
        suspect = suspect or (self._sources.made_by(made[0], made[0]) if made else None)
        return suspect and self._finding(suspect)

    def conclude(self, end: RunEnded) -> Iterator[Finding | str]:
        history = end.context.history
        if self._reported:
            return
        if self._never_stepped and not self._never_stepped[0].steps and not end.interrupted:
            yield self._finding(self._never_stepped[1], STALLED)
            return
        recent = self._recent(history)
        if recent and not history.updates and not any(o.alive() for o in self.log.optimizers):
            # With no optimizer, the gradient is all that the program is after.
            weights = [weight for weight in holders.weights(end.context) if weight.grad is not None]
            ranges = zip(weights, values.ranges_of([w.grad for w in weights]), strict=True)
            if names := holders.names_of(end.context, [w for w, seen in ranges if seen.severity]):
                yield self._finding(recent[0], REACHED_GRADIENTS, names)
                return
        in_loss = [suspect for suspect in self._suspects if suspect.seen.stage is Stage.LOSS]
        suspect = next(iter(in_loss), None)
        if not suspect and self._made_now(history):
            suspect = self._behind_held_loss(end.context)
        if not suspect:
            return
        same = [r for r in self._sources.in_forward if r.site and r.site.line == suspect.culprit]
        # The program may skip each such loss before its backward, and then nothing learns at all.
        tries = len({s.seen.step for s in in_loss}) if history.backward_calls else len(same)
        enough = thresholds.REPEATS if history.updates else thresholds.NON_FINITE_STEPS
        if tries >= max(history.backward_calls, enough):
            yield self._finding(suspect, EVERY_STEP)
        elif suspect.culprit:
            remark = SKIPPED if self._weights_are_finite(end.context) else MAY_HAVE_SPREAD
            yield remark.format(place=cells.line_of(suspect.culprit))

    def _recent(self, history: History) -> list[Suspect]:
        return [suspect for suspect in self._suspects if suspect.seen.updates == history.updates]

    def _made_now(self, history: History) -> list[Reading]:
        return [made for made in self._sources.in_forward if made.step == history.step.index]

    def _weights_are_finite(self, context: GraphContext) -> bool:
        """Measures them once more, since an update may not have been seen."""
        optimizers = filter(None, (optimizer.alive() for optimizer in self.log.optimizers))
        weights = [weight for optimizer in optimizers for weight in weights_of(optimizer)]
        weights += holders.weights(context)
        are_gone = not weights or not self._behind_bad_losses <= set(map(id, weights))
        if are_gone or context.history.has_unmeasured_weights:
            return False
        ranges = zip(weights, values.ranges_of(weights), strict=True)
        return all(
            values.is_measurable(weight)
            and not self._is_spoilt(internals.storage_key(weight), seen)
            for weight, seen in ranges
        )

    def _is_spoilt(self, storage: int, seen: Range) -> bool:
        had_inf = any(storage in masked for masked in self._optimizers.values())
        return seen.severity > (Severity.INF if had_inf else Severity.FINITE)

    def _see_update(self, update: Reading, context: GraphContext) -> None:
        ranges = zip(update.tensors, update.outputs, strict=True)
        spoilt = {key for key, seen in ranges if self._is_spoilt(key, seen)}
        by_hand = not update.inputs
        has_bad_gradient = values.severity(update.inputs) > 0
        suspect = self._latest(update.cleared_in_step, update.updates - 1)
        made = [r for r in self._sources.in_forward if r.updates >= update.updates - 1]
        if by_hand:
            records = ((w, self.log.of(w)) for w in holders.weights(context))
            trained = (w for w, record in records if record.backwards or record.optimizers)
            spoilt = spoilt and spoilt.intersection(map(internals.storage_key, trained))
            # A line that writes -inf into a weight means it.
            if not suspect and values.severity(update.outputs) < Severity.NAN:
                return
        if not spoilt:
            return
        if not (suspect and (by_hand or has_bad_gradient)):
            suspect = self._sources.without_suspect(update, made, has_bad_gradient)
        weights = [w for w in holders.weights(context) if internals.storage_key(w) in spoilt]
        names = holders.names_of(context, weights)
        self._report(suspect, REACHED_WEIGHTS if names else "", names, line_of(update))

    def _latest(self, since_step: int, since_updates: int = 0) -> Suspect | None:
        """The first suspect since gradients were last cleared. Those of a skipped step are gone."""
        recent = [suspect for suspect in self._suspects if suspect.seen.updates >= since_updates]
        kept = [suspect for suspect in recent if suspect.seen.step >= since_step]
        last = [suspect for suspect in recent if suspect.seen.step == recent[-1].seen.step]
        return next(iter(kept or last), None)

    def _behind_held_loss(self, context: GraphContext) -> Suspect | None:
        """For a loss that the program saw to be NaN, and so never called backward on."""
        history = context.history
        held = (holder for holder in holders.search(context) if not holder.is_context)
        origins = ((holder, history.origin(holder.node)) for holder in held if holder.node)
        recent = [h for h, origin in origins if origin and origin.step is history.step][:64]
        for holder, seen in zip(recent, values.ranges_of([h.value for h in recent]), strict=True):
            least = Severity.INF if holder.value.numel() == 1 else Severity.NAN
            if holder.node and seen.severity >= least:
                graph, now = context.around([holder.node]), (history.step.index, history.updates)
                loss = Reading(Stage.LOSS, "", None, *now, outputs=[seen])
                suspect = self._sources.behind_loss(loss, graph)
                self._draw(graph, suspect)
                return suspect
        return None

    def _draw(self, context: GraphContext, suspect: Suspect) -> None:
        if context.roots and suspect.culprit not in self._pictures:
            nodes: Iterator[Node] = (n for n in context.nodes if sequence_number(n) == suspect.node)
            what = f"{suspect.facts['value']} starts here"
            notes = dict.fromkeys(nodes, pictures.note(what, suspect.culprit))
            self._pictures[suspect.culprit] = pictures.draw(context, notes, old_before=0)

    def _report(
        self, suspect: Suspect, also: str, names: tuple[str, ...] = (), update: Call | None = None
    ) -> None:
        self._reported = self._finding(suspect, also, names, update)
        self.report(self._reported)

    def _finding(
        self,
        suspect: Suspect,
        also: str = "",
        names: tuple[str, ...] = (),
        update: Call | None = None,
    ) -> Finding:
        picture = self._pictures.get(suspect.culprit)
        return self._sources.finding(suspect, also, names, update, picture)


def _is_own_check(event: events.ErrorRaised) -> bool:
    """Whether the error comes from an `assert`, or from a `raise` of the program's own."""
    for entry in list(tracebacks.entries(event.error))[-1:]:
        code = entry.tb_frame.f_code
        if dis.opname[code.co_code[entry.tb_lasti]] == "RAISE_VARARGS":
            is_own = event.context.code[code.co_filename] == USER
            return is_own or isinstance(event.error, AssertionError)
    return False


def _has_nan(context: GraphContext) -> bool:
    """Whether the function that raised an error had been given NaN."""
    given = [value for frame in context.all_frames[-3:] for _, value in holders.locals_of(frame)]
    tensors = [value for value in given if issubclass(type(value), torch.Tensor)][:32]
    return values.severity(values.ranges_of(tensors)) == Severity.NAN

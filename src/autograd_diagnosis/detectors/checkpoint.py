"""What goes wrong under checkpointing, where PyTorch checks no versions and recomputes instead."""

import ast
import random
import sys
from collections import deque
from functools import partial
from types import ModuleType
from typing import Any

from autograd_diagnosis.analysis import holders, pictures, source
from autograd_diagnosis.detectors.base import NOT_NOTICED, Detector, Entry, finding
from autograd_diagnosis.detectors.shared.overwrite import (
    EARLY_STEP,
    UNCHECKED_WRITE,
    early_step_facts,
    overwrite_finding,
)
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import Message, Node, sequence_number
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import BIG_LESSON, Cause, Label, Symptom
from autograd_diagnosis.trace.context import GraphContext
from autograd_diagnosis.trace.events import BackwardCall, Computed, ErrorRaised, Writing
from autograd_diagnosis.trace.history import Write
from autograd_diagnosis.trace.operations import is_weight, node_of, tensors_in
from autograd_diagnosis.trace.sites import Site, Stack, innermost

EARLY_STEP_UNDER_CHECKPOINT = EARLY_STEP.with_summary(
    "This update changed {names} between a checkpointed forward pass and its backward, which "
    "recomputes that pass with the new weights.",
    lesson=BIG_LESSON,
)
CHANGED_RECOMPUTATION = Entry(
    Cause.CHANGED_RECOMPUTATION,
    "Backward ran the checkpointed function again, and it did something else the second time. "
    "`checkpoint` restores PyTorch's random state, but not Python's or NumPy's, nor an attribute, "
    "a cache or a loop variable that has changed since.",
    "Make {function} depend on its arguments alone: draw or look up the value outside, and pass "
    "it in.",
)


class CheckpointDetector(Detector):
    def set_up(self) -> None:
        # By the stack that calls `checkpoint`: the storages of the weights that it uses.
        self._weights: dict[Stack, set[int]] = {}
        self._unchecked: deque[tuple[int, Write]] = deque(maxlen=64)

    def on_computed(self, event: Computed) -> None:
        if event.site.checkpoint_depth is not None and not event.backward:
            used = (tensor for tensor in event.inputs if is_weight(tensor))
            self._weights.setdefault(_caller(event.site), set()).update(
                map(internals.storage_key, used)
            )

    def on_writing(self, event: Writing) -> None:
        """Notes a write into an output that its node saved through a hook, which made no copy."""
        node = None if event.backward else node_of(internals.base(event.tensor))
        origin = node and event.write.site.checkpoint_depth is not None
        for name, packed in internals.hooked_slots(node) if node else ():
            same = internals.storage_key(event.tensor) in map(
                internals.storage_key, tensors_in(packed)
            )
            if node and name == "result" and (origin or same):
                self._unchecked.append((sequence_number(node), event.write))

    def on_backward_started(self, call: BackwardCall) -> None:
        if call.needed and not call.outer and (self._weights or self._unchecked):
            if found := self._early_step(call.context, call.needed) or self._write(call):
                self.suspect(found)

    def explain(self, event: ErrorRaised) -> Finding | None:
        if event.message is not Message.CHECKPOINT:
            return None
        context = event.context
        sites = {
            n: o.site for n, o in context.origins.items() if o.site.checkpoint_depth is not None
        }
        # Backward has freed the checkpoints that it got through.
        failing = [site for node, site in sites.items() if any(internals.hooked_slots(node))]
        site = next(iter(failing or sites.values()), None)
        called = innermost(_caller(site)) if site else None
        inside = [other for other in sites.values() if site and _caller(other) == _caller(site)]
        calls = dict.fromkeys(
            call for other in inside for call in other.stack[other.checkpoint_depth :]
        )
        lines = (
            source.first_call(c, wanted)
            for wanted in (partial(_calls_one_of, _generators(context)), _sets_attribute)
            for c in calls
        )
        culprit = next(filter(None, lines), None)
        statement = source.statement(culprit) if culprit else None
        return finding(
            CHANGED_RECOMPUTATION,
            Symptom.CHECKPOINT_MISMATCH,
            culprit or called,
            holder=_sets_attribute(statement),
            function=f"`{culprit.function}`" if culprit else "the checkpointed function",
            certain=bool(failing) or len(set(map(_caller, sites.values()))) == 1,
            events={Label.CALLED: called, Label.BACKWARD: innermost(context.now)},
        )

    def _early_step(self, context: GraphContext, needed: list[Node]) -> Finding | None:
        history, oldest = context.history, sequence_number(needed[-1])
        writes = (*history.optimizer_steps, *history.writes)
        updates = [write for write in writes if write.is_update and write.sequence_nr > oldest]
        for node in needed if updates else ():
            origin = context.origins.get(node)
            if origin is None or origin.site.checkpoint_depth is None:
                continue
            used = self._weights.get(_caller(origin.site), set())
            for update in updates:
                is_later = (
                    update.sequence_nr > sequence_number(node)
                    and update.site.checkpoint_depth is None
                )
                if is_later and (changed := used.intersection(update.storages)):
                    held = holders.weights(context)
                    weights = [w for w in held if internals.storage_key(w) in changed]
                    note = pictures.note(pictures.OVERWRITTEN, update.site.line)
                    return finding(
                        EARLY_STEP_UNDER_CHECKPOINT,
                        Symptom.SILENT,
                        update.site.line,
                        NOT_NOTICED,
                        names=holders.names_of(context, weights),
                        events={
                            Label.CALLED: innermost(_caller(origin.site)),
                            Label.BACKWARD: innermost(context.now),
                        },
                        picture=pictures.draw(context, {node: note}, old_before=0),
                        loss=early_step_facts(context, update)["loss"],
                    )
        return None

    def _write(self, call: BackwardCall) -> Finding | None:
        writes = dict(reversed(self._unchecked))
        for node in call.needed or () if writes else ():
            if write := writes.get(sequence_number(node)):
                return overwrite_finding(
                    call.context, Symptom.SILENT, node, None, write, entry=UNCHECKED_WRITE
                )
        return None


def _caller(site: Site) -> Stack:
    return site.stack[: site.checkpoint_depth]


def _generators(context: GraphContext) -> set[str]:
    """The program's names for Python's and NumPy's sources of random numbers."""
    numpy: Any = sys.modules.get("numpy.random")
    kinds: list[type] = [random.Random, *([numpy.RandomState, numpy.Generator] if numpy else [])]
    held = [holder for kind in kinds for holder in holders.search(context, kind)]
    others = (*holders.search(context, ModuleType), *holders.search(context, type(random.random)))
    for holder in others:
        if holder.value in (random, numpy) or type(getattr(holder.value, "__self__", 0)) in kinds:
            held.append(holder)
    return {"random"}.union(*(holder.last_names or {holder.path[0]} for holder in held))


def _calls_one_of(names: set[str], statement: ast.stmt) -> bool:
    called = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    return any(source.names(function) & names for function in called)


def _sets_attribute(statement: ast.AST | None) -> str | None:
    """The `self.cache` of a line that changes what the function will find when it runs again."""
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
    return next(
        (ast.unparse(target) for target in targets if isinstance(target, ast.Attribute)), None
    )

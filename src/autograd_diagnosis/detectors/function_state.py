"""A Function whose backward reads another call's tensors, or whose `ctx` keeps itself alive."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from autograd_diagnosis import thresholds
from autograd_diagnosis.analysis import functions, holders, pictures, quotes
from autograd_diagnosis.detectors.base import (
    KEEPS_MORE,
    NOT_FREED,
    NOT_NOTICED,
    Detector,
    Entry,
    finding,
)
from autograd_diagnosis.detectors.shared.kept_context import KEPT_CONTEXT, kept_context_finding
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import sequence_number
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.context import GraphContext, kind_of
from autograd_diagnosis.trace.events import BackwardCall, Computed
from autograd_diagnosis.trace.history import ByStorage
from autograd_diagnosis.trace.operations import node_of
from autograd_diagnosis.trace.user_code import Call

SHARED_STORE = KEPT_CONTEXT.with_summary(
    "Every call of {function} stores its tensors in one place, so backward read those of a later "
    "call.",
    retain_graph=NOT_FREED,
)
OUTPUT_ON_CONTEXT = Entry(
    Cause.CUSTOM_FUNCTION,
    "{function} keeps its output as {holder}, and the output keeps the `ctx`. So each step's graph "
    "stays in memory until Python's garbage collector finds the cycle.",
    "In place of {holder}, save it with `ctx.save_for_backward`, which makes no cycle.",
    retain_graph=KEEPS_MORE,
)


class FunctionStateDetector(Detector):
    def set_up(self) -> None:
        # Each call of a Function is known by its node's number.
        self._calls_that_had: ByStorage[set[int]] = ByStorage()
        self._contexts: dict[int, weakref.ref[Any]] = {}
        self._foreign_reads: dict[int, tuple[int, Call | None]] = {}
        self._cycles: Counter[tuple[type, str]] = Counter()
        self._newest = -1

    def on_computed(self, event: Computed) -> None:
        if not event.site.in_own_function:
            return
        node = internals.running_node() if event.backward else None
        if node is None:
            if event.function_call is not None:
                self._note_tensors(event.function_call, [*event.inputs, *event.outputs])
            return
        number = sequence_number(node)
        for tensor in event.inputs:
            calls = self._calls_that_had.get(tensor) or {number}
            for other in () if number in calls else calls:
                if other in self._contexts and type(self._contexts[other]()) is type(node):
                    self._foreign_reads.setdefault(number, (other, event.site.line))

    def on_backward_started(self, call: BackwardCall) -> None:
        if call.needed is None or call.outer:
            return
        self._contexts = {n: ctx for n, ctx in self._contexts.items() if ctx() is not None}
        for node in functions.own_nodes(call.context):
            self._contexts[sequence_number(node)] = weakref.ref(node)
            kept = [*internals.saved_tensors(node), *functions.attributes(node)]
            self._note_tensors(sequence_number(node), (tensor for _, tensor in kept))

    def on_backward_ended(self, call: BackwardCall) -> None:
        if self._contexts and call.needed is not None:
            if found := self._find_foreign_read(call.context) or self._find_cycle(call.context):
                self.report(found)

    def _note_tensors(self, call: int, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            (self._calls_that_had.get(tensor) or self._calls_that_had.set(tensor, set())).add(call)

    def _find_foreign_read(self, context: GraphContext) -> Finding | None:
        reads, self._foreign_reads = self._foreign_reads, {}
        for number, (other_number, read_at) in reads.items():
            node, other = (self._contexts.get(n, lambda: None)() for n in (number, other_number))
            if node is None or other is None:
                continue
            if holder := next((h for h in holders.search(context) if h.value is other), None):
                return kept_context_finding(context, Symptom.SILENT, holder, read_at)
            if other_number > number:
                store = functions.storing_outside_ctx(context, node)
                stored_at = store or read_at
                note = pictures.note(pictures.FAULT, stored_at)
                return finding(
                    SHARED_STORE,
                    Symptom.SILENT,
                    stored_at,
                    NOT_NOTICED,
                    events={Label.READ: read_at},
                    picture=pictures.draw(context, {node: note}),
                    unnamed=quotes.target(store) or "that place",
                    function=kind_of(node),
                )
        return None

    def _find_cycle(self, context: GraphContext) -> Finding | None:
        """Looks for a `ctx` that still keeps its own output after backward, time after time."""
        new = [ctx() for number, ctx in self._contexts.items() if number > self._newest]
        self._newest = max(self._contexts)
        cycles: dict[tuple[type, str], Any] = {
            (type(node), name): node
            for node in filter(None, new)
            for name, tensor in functions.attributes(node)
            if node_of(tensor) is node
        }
        self._cycles.update(cycles.keys())
        for (kind, name), node in cycles.items():
            if self._cycles[kind, name] == thresholds.REPEATS:
                stored_at = functions.assignment_to_ctx(context, node, name)
                note = pictures.note(pictures.HOLDER.format(name=f"ctx.{name}"), stored_at)
                return finding(
                    OUTPUT_ON_CONTEXT,
                    Symptom.MEMORY_GROWTH,
                    stored_at,
                    holder=f"ctx.{name}",
                    events={Label.CALLED: context.line_of(node)},
                    picture=pictures.draw(context, {node: note}),
                    function=kind_of(node),
                )
        return None

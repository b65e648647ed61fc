"""Records operations, and what a program reads or sets about a tensor's gradient."""

from collections import Counter
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import forward_mode_enabled, next_sequence_number
from autograd_diagnosis.trace import events
from autograd_diagnosis.trace.history import POSITION, TAG
from autograd_diagnosis.trace.operations import (
    Operation,
    has_finite_slope,
    is_harmless,
    is_weight,
    node_of,
    tensors_in,
)
from autograd_diagnosis.trace.places import Route
from autograd_diagnosis.trace.recorder import Recorder
from autograd_diagnosis.trace.sites import Site
from autograd_diagnosis.trace.user_code import INSTALLED, USER
from autograd_diagnosis.trace.values import is_surely_finite
from autograd_diagnosis.trace.writes import WriteRecorder


class CallRecorder:
    def __init__(self, recorder: Recorder, writes: WriteRecorder) -> None:
        self._recorder, self._history, self._writes = recorder, recorder.history, writes
        self._passes: Counter[int] = Counter()  # through each weight, by its `id`
        self._passes_step = self._passes_sent = 0
        self._switches: set[tuple[Site, int, bool]] = set()

    def quick_call(
        self,
        route: Route,
        operation: Operation,
        args: Any,
        result: Any,
        written: Any,
        first: int,
        last: int,
    ) -> bool:
        """Does all that `call` would for most calls of a long run, or else returns False."""
        if operation.may_be_undefined and not is_harmless(operation.name, args):
            needs_hook = last != first and not has_finite_slope(operation.name)
            if written or needs_hook or type(result) is not Tensor:
                return False
            if torch.jit.is_tracing() or not is_surely_finite(result):
                return False
        if written:
            return last == first and not self._writes.is_updating
        if type(result) is not Tensor:
            return last == first
        if last == first and not (torch.is_grad_enabled() and result.is_floating_point()):
            return True
        site = route.sites[forward_mode_enabled()]
        if site is None:
            return False
        if last == first:
            self._note_graphless(site, args, result)
            return True
        node = result.grad_fn
        if node is None or internals.own_sequence_number(node) < first:
            return False
        if site.trained:
            node.metadata[TAG] = site, first, self._history.step  # type: ignore[index]
            site.last_run, self._recorder.sequence_nr = first, last
            if first >= site.guard.due:
                site.guard.see(node, first)
        return site.trained

    def call(
        self,
        frame: FrameType | None,
        operation: Operation,
        args: Any,
        kwargs: dict[str, Any],
        result: Any,
        written: Any,
        first: int,
        bounds_before: Any,
    ) -> None:
        recorder = self._recorder
        site, name = recorder.sites.at(frame), operation.name
        inputs = list(tensors_in((*args, *kwargs.values()) if kwargs else args))
        outputs = written or ([result] if type(result) is Tensor else list(tensors_in(result)))
        if first != recorder.sequence_nr and not recorder.running:
            recorder.numbering.unseen.append(range(recorder.sequence_nr, first))
            if site.function_depth is not None:
                recorder.function_call = site.last_run = first - 1
                self._history.note_function_call(first - 1, site)
        last = recorder.sequence_nr = next_sequence_number()
        if last != first:
            self._tag([*map(internals.base, written), *outputs], site, first)
            if not site.trained and not site.is_recursive:
                self._count_pass(frame, site, inputs)
        elif len(outputs) == 1:
            self._note_graphless(site, inputs, outputs[0])
        if torch.jit.is_tracing():
            return
        if operation.may_be_undefined and outputs and not is_harmless(name, args):
            nodes = range(first, last)
            recorder.probe.see_operation(name, site, bounds_before or inputs, outputs, nodes)
        if recorder.is_detailed and last != first:
            recorder.probe.see_data(name, site, inputs, range(first, last))
        if written:
            self._writes.after(name, site, written)
        if not recorder.running:
            recorder.send_readings(frame)
        if recorder.is_detailed:
            recorder.calls_left -= 1
            recorder.is_detailed = recorder.calls_left > 0
            facts = inputs, outputs, result, bool(written), recorder.running, recorder.function_call
            recorder.send("on_computed", events.Computed(name, site, frame, args, kwargs, *facts))
            self._writes.sample_shared_memory(name, site, inputs, outputs, last != first)

    def setting(
        self, frame: FrameType | None, operation: Operation, args: Any, kwargs: dict[str, Any]
    ) -> None:
        recorder, given = self._recorder, (*args, *kwargs.values())
        if operation.name == "_set_grad_enabled":
            if not given[-1] and torch.is_grad_enabled():
                self._history.grad_mode_switch = recorder.sites.at(frame)
            return
        tensor, by_detach = args[0], operation.name == "detach_"
        value = not by_detach and given[-1] is not False
        if value == tensor.requires_grad:
            return
        site = recorder.sites.at(frame)
        # Freezing or unfreezing a weight starts another stage of training, also on an old line.
        if isinstance(tensor, torch.nn.Parameter) and len(self._switches) < 8192:
            if (site, id(tensor), value) not in self._switches:
                self._switches.add((site, id(tensor), value))
                recorder.record_in_detail()
        if recorder.is_early:
            event = events.RequiresGradChanging(tensor, site, value, by_detach)
            recorder.send("on_requires_grad_changing", event)

    def access(self, frame: FrameType, operation: Operation, args: Any) -> bool:
        """Returns whether the access is also to be traced as an operation."""
        recorder, tensor, name = self._recorder, args[0], operation.name
        if name == "grad" and not internals.is_zeroing(frame):
            owner = recorder.sites.code[frame.f_code.co_filename]
            event = events.GradientRead(tensor, recorder.context(frame), owner in (USER, INSTALLED))
            recorder.send("on_gradient_read", event)
            return recorder.is_detailed and event.is_by_program
        if name == "grad=":
            if args[1] is None:
                self._history.note_clear()
            site = recorder.sites.at(frame)
            recorder.send("on_gradient_assigned", events.GradientAssigned(tensor, site, args[1]))
        elif name == "is_leaf" and (optimizer := internals.optimizer_adding(frame)):
            where = recorder.sites.at(frame), recorder.context(frame)
            recorder.send("on_weight_added", events.WeightAdded(optimizer, tensor, *where))
        elif name in ("register_hook", "register_post_accumulate_grad_hook", "retain_grad"):
            self._history.has_gradient_hooks = True
        return False

    def _tag(self, tensors: list[Tensor], site: Site, first: int) -> None:
        for position, tensor in enumerate(tensors):
            node = node_of(tensor)
            if node is not None and internals.own_sequence_number(node) >= first:
                notes: Any = node.metadata
                notes[TAG] = site, first, self._history.step
                notes.setdefault(POSITION, position)
                if first >= site.guard.due:
                    site.guard.see(node, first)
        site.last_run = first

    def _note_graphless(self, site: Site, given: Any, output: Tensor) -> None:
        """A line that usually records a graph passes on the blame for having none."""
        known, inputs = self._history.graphless, list(tensors_in(given))
        if len(known) > 4096:
            known.clear()
        source = site, any(tensor.requires_grad for tensor in inputs)
        if site.trained and not source[1]:
            sources = [known[id(tensor)] for tensor in inputs if id(tensor) in known]
            source = max(
                sources, key=lambda known: (known[1], not known[0].trained), default=source
            )
        known[id(output)] = source

    def _count_pass(self, frame: FrameType | None, site: Site, inputs: list[Tensor]) -> None:
        recorder, weight = self._recorder, next(filter(is_weight, inputs), None)
        if self._passes_step != self._history.step.index:
            self._passes_step, self._passes_sent = self._history.step.index, 0
            self._passes.clear()
        if weight is None or recorder.running or len(self._passes) > 4096:
            return
        count = self._passes[id(weight)] = self._passes[id(weight)] + 1
        # At growing intervals, so that a long rollout pays for few events.
        if site.next_pass_count <= count <= 4096:
            site.next_pass_count = count * 3 // 2
            if count > self._passes_sent * 5 // 4:
                self._passes_sent = count
                recorder.send("on_repeated_passes", events.RepeatedPasses(recorder.context(frame)))

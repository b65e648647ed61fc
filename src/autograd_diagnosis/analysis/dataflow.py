"""Follows, from tensor to tensor, which weights lie behind each and where their graph was cut."""

import re
from dataclasses import dataclass, field
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autograd_diagnosis.analysis import escapes, functions
from autograd_diagnosis.analysis.cuts import Cut, CutKind, Role, function_with, linear_inputs
from autograd_diagnosis.graph import internals
from autograd_diagnosis.trace import events
from autograd_diagnosis.trace.context import inputs_of
from autograd_diagnosis.trace.history import ByStorage, History
from autograd_diagnosis.trace.operations import node_of, tensors_in, value_inputs
from autograd_diagnosis.trace.sites import Site
from autograd_diagnosis.trace.user_code import UserCode

_UNKNOWN_WEIGHTS = 1
_COPYING = {"__deepcopy__", "tensor", "as_tensor", "asarray", "new_tensor"}
_KINDS = {"detach": CutKind.DETACH, "data": CutKind.DATA, "grad": CutKind.GRADIENT}
_FLAT = {"round", "floor", "ceil", "trunc", "sign", "normal", "bernoulli"}
_ADDING = re.compile("(__[ri]?|r)?(add|sub|subtract)_*|stack|cat")
_SCALING = re.compile("(__[ri]?)?(mul|div|truediv)_*")
_SUMMING = {"neg", "mean", "sum", "to", "float", "view", "reshape", "squeeze", "unsqueeze", "clone"}
_PICKING = {"__getitem__", "gather", "index_select", "take_along_dim"}
_COMPARING = ("loss", "entropy", "kl_div", "cosine", "dist")


class Lineage(NamedTuple):
    """The weights that a tensor's graph leads to, as bits, and the cuts behind its values."""

    weights: int
    cuts: dict[Cut, Role]
    has_graph: bool = False
    site: Site | None = None


@dataclass
class _Memory:
    """The lineage of each tensor in one storage, by its `id`, and of what was written into it."""

    tensors: dict[int, Lineage] = field(default_factory=dict)
    written: Lineage | None = None


class DataFlow(events.Listener):
    def __init__(self, history: History, code: UserCode) -> None:
        self.history, self.code = history, code
        self._memory: ByStorage[_Memory] = ByStorage()
        self._cuts: dict[tuple[Site, CutKind, bool], Cut] = {}
        self._bits: dict[int, int] = {}
        self._escapes = escapes.Escapes()
        self._wrapped = 0  # the leaves that are only a new wrapping of computed values

    def bit(self, weight: Tensor) -> int:
        if len(self._bits) >= 8192 and id(weight) not in self._bits:
            return _UNKNOWN_WEIGHTS
        return 2 << self._bits.setdefault(id(weight), len(self._bits))

    def is_behind_a_cut(self, weight: Tensor) -> bool:
        return any(
            cut.weights & self.bit(weight) for cut in self._cuts.values() if not cut.of_leaves
        )

    def lineage(self, tensor: Tensor, site: Site) -> Lineage:
        memory = self._memory.get(tensor)
        needs_grad = tensor.requires_grad
        is_leaf = not needs_grad or node_of(tensor) is None
        if needs_grad and is_leaf and (base := internals.base(tensor)) is not tensor:
            needs_grad = (
                not base.requires_grad
            )  # A view made under `no_grad` only says that it does.
        if memory is None or not memory.tensors:
            # No mode sees `from_numpy` or `FloatTensor` make a tensor.
            is_new = self._escapes.left and is_leaf and not isinstance(tensor, torch.nn.Parameter)
            known = Lineage(
                0, self._handed_back(site, tensor, Role.NOT_YET, True) if is_new else {}
            )
        else:
            known = memory.tensors.get(id(tensor)) or next(reversed(memory.tensors.values()))
        weights, cuts = known.weights, known.cuts
        in_function = site.function_depth is not None
        # A weight shares its memory with its own views and `.data`, and is not cut by them.
        own = self.bit(tensor) if needs_grad and is_leaf else 0
        if known.site and weights and is_leaf and not in_function and not weights & own:
            if known.has_graph or (known.site.function_depth is not None and not needs_grad):
                kind = CutKind.WRAP if known.has_graph else CutKind.FUNCTION
                cuts = cuts | {self._cut(known.site, kind, weights, False): Role.NOT_YET}
        if memory and memory.written:
            weights, cuts = weights | memory.written.weights, memory.written.cuts | cuts
        if own:
            cuts = {c: role for c, role in cuts.items() if not (c.of_leaves or c.weights & own)}
            is_wrapped = cuts and not isinstance(tensor, torch.nn.Parameter)
            self._wrapped = self._wrapped | own if is_wrapped else self._wrapped & ~own
            return Lineage(own, cuts, False, known.site)
        if needs_grad:
            return Lineage(weights if memory else _UNKNOWN_WEIGHTS, cuts, True, known.site)
        return Lineage(weights if in_function else 0, cuts, False, known.site)

    def on_step_ended(self, event: events.StepEnded) -> None:
        self._escapes.end_step()

    def on_requires_grad_changing(self, event: events.RequiresGradChanging) -> None:
        if not event.value:
            before = self.lineage(event.tensor, event.site)
            kind = CutKind.DETACH if event.by_detach else CutKind.FROZEN
            cut = self._cut(event.site, kind, before.weights, not before.has_graph)
            if memory := self._memory.get(event.tensor):
                memory.written = None
            cuts = {cut: Role.NOT_YET} | before.cuts
            self._remember(event.tensor, Lineage(0, cuts, False, event.site))

    def on_backward_ended(self, call: events.BackwardCall) -> None:
        """The results of `autograd.grad` have a graph only with `create_graph=True`."""
        if call.needed is None or not call.gradients:
            return
        site, kind, weights = call.record.site, CutKind.GRADIENT, 0
        is_lost = call.builds_graph and not any(g.requires_grad for g in tensors_in(call.gradients))
        if is_lost and (line := functions.unrecorded_backward(call.context)):
            site, kind = Site((line,), function_depth=0), CutKind.BACKWARD
        for loss in call.losses:
            weights |= self.lineage(loss, site).weights
        for gradient in tensors_in(call.gradients):
            if gradient.requires_grad:
                self._remember(gradient, Lineage(weights, {}, True, site))
            else:
                cut = self._cut(site, kind, weights, True)
                self._remember(gradient, Lineage(0, {cut: Role.NOT_YET}, False, site))

    def on_computed(self, event: events.Computed) -> None:
        """Passes the lineage of an operation's inputs on to what it returned or wrote."""
        if event.backward:
            return
        name, site, outputs = event.name, event.site, event.outputs
        inputs = value_inputs(name, event.inputs)
        lineages = [self.lineage(tensor, site) for tensor in inputs]
        weights, of_leaves, has_cuts = 0, True, False
        for lineage in lineages:
            weights |= lineage.weights
            of_leaves &= not lineage.has_graph
            has_cuts |= bool(lineage.cuts)
        self._escapes.layers += any(one.weights and not one.has_graph for one in lineages)
        cuts = self._merge(event, inputs, lineages) if has_cuts else {}
        if name in escapes.OPERATIONS:
            cuts = {self._as_number(cut, role): role for cut, role in cuts.items()}
            if weights:
                cut = self._cut_by(event, CutKind.NUMBER, weights, of_leaves)
                cuts = {cut: Role.NOT_YET} | cuts
            if cuts:
                self._escapes.leave(site, cuts, event.result, inputs[0].numel())
            return
        if self._escapes.left and outputs:
            cuts = self._among_arguments(event, bool(weights), bool(inputs)) | cuts
        if name in ("detach", "sign"):
            # A gradient that is detached, or only gives a direction, is not meant to have a graph.
            cuts = {cut: role for cut, role in cuts.items() if cut.kind is not CutKind.GRADIENT}

        several = inputs if len(outputs) > 1 else ()
        constants = {internals.storage_key(t) for t in several if not t.requires_grad}
        for output in outputs:
            has_graph = torch.is_grad_enabled() and node_of(output) is not None
            if not weights or site.function_depth is not None or (has_graph and name not in _FLAT):
                lineage = Lineage(weights, cuts, has_graph, site)
            elif not event.is_write and any(output is tensor for tensor in inputs):
                continue
            elif internals.storage_key(output) in constants:
                continue  # `broadcast_tensors` hands a constant back as it was.
            else:
                cut = self._cut_by(event, _kind(event, has_graph), weights, of_leaves)
                cut.is_for_saving = of_leaves and internals.is_saving(event.frame)
                lineage = Lineage(0, {cut: Role.NOT_YET} | cuts, has_graph, site)
            self._remember(output, lineage, event.is_write)

    def _merge(
        self, event: events.Computed, inputs: list[Tensor], lineages: list[Lineage]
    ) -> dict[Cut, Role]:
        name, outputs = event.name, event.outputs
        if not outputs and name not in escapes.OPERATIONS:
            return {}
        is_recorded = torch.is_grad_enabled() or event.site.function_depth is not None
        live = [bool(is_recorded and lineage.weights & ~self._wrapped) for lineage in lineages]
        scales = bool(_SCALING.fullmatch(name)) and sum(live) <= 1
        if "div" in name:
            scales = scales and not name.startswith("__r") and not any(live[1:])
        is_linear = scales or name in _SUMMING or bool(_ADDING.fullmatch(name))
        if not any(live):
            for cut in (cut for lineage in lineages for cut in lineage.cuts) if outputs else ():
                cut.is_transformed |= not is_linear and name not in _KINDS
                cut.is_weighted |= scales and _is_one_number(outputs[0])
            # Of a prediction and its target, or a table and an index, follow the first.
            follows_first = name in _PICKING or "loss" in name or "entropy" in name
            if lineages[0].cuts and (len(lineages) == 1 or follows_first):
                return lineages[0].cuts
        joined = _role(name, outputs[0]) if any(live) and outputs else Role.NOT_YET
        if name in ("stack", "cat") and joined and all(map(_is_one_number, inputs)):
            joined = Role.TERM
        layer, may_be_layer = 0, is_recorded and not _ADDING.fullmatch(name)
        for tensor, lineage in zip(inputs, lineages, strict=True) if may_be_layer else ():
            layer |= lineage.weights if isinstance(tensor, torch.nn.Parameter) else 0
        merged: dict[Cut, Role] = {}
        for lineage in lineages:
            for cut, role in lineage.cuts.items():
                role = role or joined
                if role >= Role.OFFSET and any(live) and not is_linear:
                    role = Role.TARGET
                cut.feeds |= layer
                roles = {role, merged.get(cut, role), Role.INPUT if layer else role}
                # A value that is added and also used otherwise, as in log-sum-exp, has a purpose.
                merged[cut] = max(roles - {Role.NOT_YET, Role.OFFSET, Role.TERM} or roles)
        return merged

    def _among_arguments(
        self, event: events.Computed, has_weights: bool, has_tensors: bool
    ) -> dict[Cut, Role]:
        """The cuts behind a number or an array that an operation is given."""
        site, output, frame = event.site, event.outputs[0], event.frame
        if event.name in _COPYING and not has_tensors:
            given = event.args[0] if event.args and _is_number(event.args[0]) else output
            return self._handed_back(site, given, Role.NOT_YET, True)
        given = next(filter(_is_number, event.args), None)
        if given is None or not frame or any(given is typed for typed in frame.f_code.co_consts):
            return {}
        role = _role(event.name, output) if has_weights else Role.NOT_YET
        return self._handed_back(site, given, role, False)

    def _handed_back(self, site: Site, given: Any, role: Role, is_new: bool) -> dict[Cut, Role]:
        """`given` is a number, an array, or a new tensor that was made of those."""
        items, size = ([float(given)], 1) if isinstance(given, Real) else _contents(given)
        if size == 1 and items:
            found, looks_measured = self._escapes.behind_number(site, items[0], role is Role.TERM)
        else:
            found = self._escapes.behind_array(site, size, items) if size > 1 else []
            looks_measured = False
        if found or (role is Role.TERM and not looks_measured):
            return dict.fromkeys(found, Role.TARGET if role is Role.OFFSET else role)
        guesses: dict[Cut, Role] = {}
        for cut in self._escapes.guesses(with_logs=is_new):
            guess = self._cut(cut.site, cut.kind, cut.weights, cut.of_leaves, guessed=True)
            guess.switch, guess.operation = cut.switch, cut.operation
            guess.function, guess.looks_measured = cut.function, looks_measured
            guesses[guess] = role if role is Role.TERM else Role.NOT_YET
        return guesses

    def _as_number(self, cut: Cut, role: Role) -> Cut:
        """For `x.detach().item()` and `x.detach().numpy()`, where the `detach` is only a means."""
        if role or cut.guessed or cut.kind not in (CutKind.DETACH, CutKind.DATA):
            return cut
        number = self._cut(cut.site, CutKind.NUMBER, cut.weights, cut.of_leaves)
        number.made_at, number.linear_inputs = cut.made_at, cut.linear_inputs
        number.is_for_saving, number.is_transformed = cut.is_for_saving, cut.is_transformed
        number.operation, number.function, number.was_detached = cut.operation, cut.function, True
        return number

    def _cut(
        self, site: Site, kind: CutKind, weights: int, of_leaves: bool, guessed: bool = False
    ) -> Cut:
        cut = self._cuts.get((site, kind, guessed))
        if cut is None:
            switch = self.history.grad_mode_switch
            cut = self._cuts[site, kind, guessed] = Cut(site, kind, guessed, switch)
        cut.weights |= weights
        cut.of_leaves &= of_leaves
        return cut

    def _cut_by(self, event: events.Computed, kind: CutKind, weights: int, of_leaves: bool) -> Cut:
        """A cut by an operation, with what is known of the graph that it drops."""
        cut = self._cut(event.site, kind, weights, of_leaves)
        nodes = [node for node in map(node_of, value_inputs(event.name, event.inputs)) if node]
        cut.linear_inputs += map(internals.sequence_number, linear_inputs(nodes))
        if not cut.operation:
            cut.operation = event.name
            own = self.code.own(self.code.frames_from(event.frame))
            cut.function = function_with(own[0].f_code) if own else None
            for node in islice(nodes, 256):
                nodes += inputs_of(node)[-4:]
            cut.made_at.update(origin.site for origin in map(self.history.origin, nodes) if origin)
        return cut

    def _remember(self, tensor: Tensor, lineage: Lineage, is_write: bool = False) -> None:
        memory = self._memory.get(tensor) or self._memory.set(tensor, _Memory())
        if is_write:
            # An initialisation or an update of a weight cuts nothing.
            cuts = {cut: role for cut, role in lineage.cuts.items() if not cut.of_leaves}
            before = memory.written or Lineage(0, {})
            memory.written = Lineage(before.weights | lineage.weights, before.cuts | cuts)
            if tensor.requires_grad and not lineage.has_graph:
                return
        memory.tensors.pop(id(tensor), None)
        memory.tensors[id(tensor)] = lineage
        if len(memory.tensors) > 256:
            del memory.tensors[next(iter(memory.tensors))]


def _kind(event: events.Computed, has_graph: bool) -> CutKind:
    if event.name in _KINDS:
        return _KINDS[event.name]
    if not torch.is_grad_enabled():
        frame, package = event.frame, "torch.distributions"
        samples = frame and frame.f_globals.get("__name__", "").startswith(package)
        return CutKind.SAMPLE if samples and _is_under(frame, "sample") else CutKind.NO_GRAD
    if event.name in _COPYING:
        return CutKind.COPY
    if event.name in ("normal", "bernoulli", "multinomial"):
        return CutKind.SAMPLE
    return CutKind.FLAT if has_graph else CutKind.NO_DERIVATIVE


def _is_under(frame: Any, function: str) -> bool:
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back if "distributions" in frame.f_code.co_filename else None
    return frame is not None


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or type(value).__module__ == "numpy"


def _contents(given: Any) -> tuple[list[Any], int]:
    """The items of a tensor or an array, if reading them costs nothing, and their number."""
    if not isinstance(given, Tensor):
        return [], given.size if type(given).__name__ == "ndarray" else 0
    size = 0 if given.is_nested else given.numel()
    is_plain = type(given) is Tensor and given.is_cpu and given.is_floating_point()
    is_readable = is_plain and 0 < size <= 16 and internals.storage_of(given) is not None
    return given.detach().flatten().tolist() if is_readable else [], size


def _is_one_number(tensor: Tensor) -> bool:
    return not tensor.is_nested and tensor.numel() == 1


def _role(name: str, output: Tensor) -> Role:
    if _ADDING.fullmatch(name):
        return Role.TERM if _is_one_number(output) else Role.OFFSET
    return Role.TARGET if any(word in name for word in _COMPARING) else Role.FACTOR

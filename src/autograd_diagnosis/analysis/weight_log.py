"""Keeps the record of each weight: its making, its name, its optimizers and its updates."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import Parameter
from torch.optim.lr_scheduler import LRScheduler

from autograd_diagnosis import thresholds
from autograd_diagnosis.analysis import holders, source
from autograd_diagnosis.analysis.dataflow import DataFlow
from autograd_diagnosis.analysis.holders import Holder
from autograd_diagnosis.analysis.weights import Making, Optimizer, Weight
from autograd_diagnosis.graph import internals
from autograd_diagnosis.trace import events
from autograd_diagnosis.trace.context import GraphContext
from autograd_diagnosis.trace.history import ByStorage
from autograd_diagnosis.trace.operations import is_weight, node_of, tensors_in, weights_of
from autograd_diagnosis.trace.sites import Site
from autograd_diagnosis.trace.user_code import Call

_MOST_WEIGHTS = 50_000
_MOST_OPTIMIZERS = 1024
_MOST_SEARCHES = 32  # for names, in one run
_CONVERTING = {"to", "half", "float", "double", "bfloat16", "type", "cpu", "cuda"}


class WeightLog(events.Listener):
    """Knows weights by their `id`, and keeps none alive."""

    def __init__(self, flow: DataFlow) -> None:
        self.now = self.last_forward = 1  # The latter is when a node was last made.
        self.named: dict[str, Weight] = {}  # the latest weight to have each name
        self.wrapped_in_ddp_at: Site | None = None
        self.is_distributed = False
        self._searches_left = _MOST_SEARCHES
        self._flow = flow
        self._weights: dict[int, Weight] = {}
        self._optimizers: dict[int, Optimizer] = {}
        self._made: ByStorage[Making] = ByStorage()
        self._written: ByStorage[Site] = ByStorage()
        self._temporaries: Counter[Site] = Counter()
        self._sought: weakref.WeakSet[Weight] = weakref.WeakSet()

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._optimizers.values())

    def tick(self) -> int:
        self.now += 1
        return self.now

    def start_run(self) -> None:
        self._searches_left = _MOST_SEARCHES

    def of(self, tensor: Tensor) -> Weight:
        """Python gives a dead tensor's `id` to a new one, so the storage has to match too."""
        weight, storage = self._weights.get(id(tensor)), internals.storage_of(tensor)
        if weight and (weight.storage and weight.storage()) is storage:
            return weight
        if not weight or not (weight.is_moving or any(o.alive() for o in weight.optimizers)):
            if len(self._weights) > _MOST_WEIGHTS:
                self._weights = {key: w for key, w in self._weights.items() if w.is_optimized}
            weight = Weight(None, self._flow.bit(tensor), Making(), isinstance(tensor, Parameter))
            self._weights[id(tensor)] = weight
        weight.storage, weight.is_moving = None if storage is None else weakref.ref(storage), False
        weight.shape, weight.dtype = () if tensor.is_nested else tuple(tensor.shape), tensor.dtype
        weight.trainable, weight.made = tensor.requires_grad, self.made(tensor)
        return weight

    def made(self, tensor: Tensor) -> Making:
        return self._made.get(tensor) or Making()

    def line_that_made(
        self, context: GraphContext, tensor: Tensor, holder: Holder | None
    ) -> Call | None:
        """The line that gave the tensor to this holder, from the trace or else from the source."""
        site = self.made(tensor).site
        stack, names = site.stack if site else (), holder.last_names if holder else set()
        if stored := holder and source.storing_call(stack, names, holder.is_attribute):
            return stored
        return making_line(site) if site else last_assignment(context, names)

    def optimizer(self, optimizer: Any, site: Site | None = None) -> Optimizer:
        known = self._optimizers.get(id(optimizer))
        if known is None or known.alive() is not optimizer:
            if known:
                self._optimizers[-self.now] = self._optimizers.pop(id(optimizer))
            if len(self._optimizers) >= _MOST_OPTIMIZERS:
                self._forget_dead_optimizers()
            name, made = type(optimizer).__name__, self.tick() if site else 0
            known = Optimizer(weakref.ref(optimizer), name, site, made)
            self._optimizers[id(optimizer)] = known
        return known

    def optimizer_variable(self, weights: Iterable[Weight] = ()) -> str:
        """Of the one optimizer that these weights have, or else that the program has, if any."""
        own = [optimizer for weight in weights for optimizer in weight.optimizers[-1:]]
        in_use = [
            optimizer for optimizer in self.optimizers if optimizer.steps or optimizer.alive()
        ]
        variables = {optimizer.variable for optimizer in own or in_use}
        return variables.pop() if len(variables) == 1 else ""

    def live_weights(self, call: events.BackwardCall) -> dict[Weight, Tensor]:
        """Those of the optimizers, and those of the graph in detail or for updates by hand."""
        alive = filter(None, (record.alive() for record in self._optimizers.values()))
        found = [tensor for optimizer in alive for tensor in weights_of(optimizer)]
        is_by_hand = not found and call.context.history.updates
        found += call.context.weights if call.needed is not None or is_by_hand else ()
        return {self.of(tensor): tensor for tensor in found if is_weight(tensor)}

    def find_names(self, context: GraphContext, wanted: Iterable[Weight]) -> None:
        """Names all the weights and optimizers that the program holds, if one of these is new."""
        new = {weight for weight in wanted if not weight.name and weight not in self._sought}
        if not new or self._searches_left <= 0:
            return
        self._searches_left -= 1
        self._sought.update(new)
        for search in (holders.search, holders.search_libraries):
            if not all(weight.name for weight in new):
                self._name(search(context, torch.optim.Optimizer), search(context, Tensor))
        for optimizer in self._optimizers.values():
            for index, weight in enumerate(optimizer.weights):
                if not weight.name and weight in new:
                    weight.name = f"{optimizer.name}.params[{index}]"
                    self.named[weight.name] = weight

    def _name(self, optimizers: list[Holder], tensors: list[Holder]) -> None:
        # An attribute or an item says more than a loop's variable or a function's argument.
        for holder in sorted(optimizers, key=lambda holder: len(holder.path) == 1):
            if "param_groups" not in vars(holder.value):
                continue  # It only wraps another, and reading its property would run its code.
            known = self._adopt(holder.value)
            is_schedulers = any(
                issubclass(type(part), LRScheduler) for part in holder.objects[-2:-1]
            )
            if (
                not known.variable
                and holder.path != ("self",)
                and not is_schedulers
                and "._" not in holder.name
            ):
                known.variable = holder.name
        best = {id(holder.value): holder for holder in reversed(holders.best_first(tensors))}
        for holder in (held for held in tensors if best[id(held.value)] is held):
            tensor = holder.value
            if not holder.is_context and (isinstance(tensor, Parameter) or is_weight(tensor)):
                weight = self.of(tensor)
                was_hidden = weight.is_only_in_optimizer and not holders.is_in_optimizer(holder)
                if not weight.name or was_hidden:
                    self.named.pop(weight.name or holder.name, None)
                    weight.name, weight.trainable = holder.name, tensor.requires_grad
                    weight.model_depth = len(holders.model_of(holder).path)
                    self.named[weight.name] = weight
                weight.is_only_in_optimizer = holders.is_in_optimizer(holder)

    def on_computed(self, event: events.Computed) -> None:
        if event.backward or not event.outputs:
            return
        output, name = event.outputs[0], event.name
        if internals.is_wrapping_in_ddp(event.frame):
            self.wrapped_in_ddp_at = event.site
        has_graph = node_of(output) is not None
        is_copy = name in _CONVERTING or name in ("clone", "detach", "data", "__deepcopy__")
        if has_graph or not (is_copy or event.is_write):
            for tensor in event.inputs[:64]:
                if isinstance(tensor, Parameter):
                    weight = self.of(tensor)
                    weight.seen = self.now
                    if has_graph or event.site.function_depth is not None:
                        weight.uses[event.site] = None
        if has_graph:
            self.last_forward = self.now
            return
        # A result under `no_grad` is seldom to be a weight, and a rollout makes thousands.
        if not torch.is_grad_enabled() and event.inputs and not is_copy:
            self._temporaries[event.site] += 1
            if self._temporaries[event.site] > 32 and not torch.is_inference_mode_enabled():
                return
        if self._made.get(output) is None:
            given = event.inputs[0] if name in _CONVERTING and event.inputs else None
            before = None if given is None else self._made.get(given)
            made = before or Making(event.site, self.tick(), event.site, self._flow.history.updates)
            if given is not None and given.dtype != output.dtype:
                made = made._replace(dtype_set_at=event.site)
            self._made.set(output, made)

    def on_writing(self, event: events.Writing) -> None:
        if event.name == "data=" and id(event.tensor) in self._weights:
            self.of(event.tensor).is_moving = True
        elif event.write.is_update:
            self._written.set(event.tensor, event.write.site)

    def on_requires_grad_changing(self, event: events.RequiresGradChanging) -> None:
        if not event.by_detach:
            weight = self.of(event.tensor)
            weight.trainable, weight.switched = event.value, (event.site, self.tick())

    def on_weight_added(self, event: events.WeightAdded) -> None:
        self._add(self.optimizer(event.optimizer, event.site), self.of(event.weight))

    def on_backward_started(self, call: events.BackwardCall) -> None:
        if call.needed is None or call.outer:
            return
        weights = list(map(self.of, call.context.weights))
        for weight, tensor in zip(weights, call.context.weights, strict=True):
            weight.seen = self.now
            if not weight.backwards:
                weight.initialised_at = self._written.get(tensor)
        for tensor in () if call.accumulates else tensors_in(call.inputs):
            self.of(tensor).is_differentiated = True
        self.find_names(call.context, (w for w in weights if w.is_parameter or w.is_optimized))

    def on_optimizer_step(self, event: events.OptimizerStep) -> None:
        optimizer = self.optimizer(event.optimizer)
        if event.is_early or not optimizer.steps:
            self._adopt(event.optimizer)
            self.is_distributed |= distributed.is_available() and distributed.is_initialized()
            for weight in optimizer.weights:
                weight.seen = self.now
            self.find_names(event.context, optimizer.weights)
        if optimizer.at_rate_0 or not optimizer.steps:
            groups = [group for group in event.optimizer.param_groups if _is_zero(group.get("lr"))]
            at_0 = {self.of(tensor) for group in groups for tensor in group["params"]}
            optimizer.at_rate_0 = at_0 & optimizer.at_rate_0 if optimizer.steps else at_0
        is_idle = all(tensor.grad is None for tensor in event.weights)
        optimizer.idle_steps = optimizer.idle_steps + 1 if is_idle else 0
        optimizer.steps, optimizer.stepped = optimizer.steps + 1, self.tick()
        optimizer.step_line = event.site.line
        optimizer.first_stepped = optimizer.first_stepped or self.now

    def _adopt(self, optimizer: Any) -> Optimizer:
        """Reads its weights, as for an optimizer that was built before the watch began."""
        known = self.optimizer(optimizer)
        before, known.weights = known.weights, {}
        for tensor in weights_of(optimizer):
            self._add(known, self.of(tensor)).trainable = tensor.requires_grad
        for weight in before.keys() - known.weights.keys():
            weight.optimizers = [other for other in weight.optimizers if other is not known]
        return known

    def _add(self, optimizer: Optimizer, weight: Weight) -> Weight:
        optimizer.weights[weight] = None
        if optimizer not in weight.optimizers:
            weight.optimizers = [*weight.optimizers[-thresholds.REPEATS :], optimizer]
        return weight

    def _forget_dead_optimizers(self) -> None:
        self._optimizers = {key: known for key, known in self._optimizers.items() if known.alive()}


def making_line(site: Site) -> Call | None:
    """No mode sees `nn.Parameter(values)`, which may stand below the line that makes the values."""
    line = site.line
    made = source.stored_names(source.statement(line)) if line else set()
    for later in source.scope(line) if line and made else ():
        read = source.names(getattr(later, "value", None))
        if line and later.lineno > line.line and "Parameter" in read and read & made:
            return line._replace(line=later.lineno)
    return line


def last_assignment(context: GraphContext, names: set[str]) -> Call | None:
    """For something that was made before the watch began, or between its detailed stretches."""
    assigned = [call for file in context.sites.files for call in source.assignments(file, names)]
    return next(reversed(assigned), None)


def _is_zero(rate: object) -> bool:
    return isinstance(rate, int | float) and rate == 0

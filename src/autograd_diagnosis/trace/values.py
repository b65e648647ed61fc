"""Measures tensors as they are made, and passes on the readings that have NaN or inf.

Only operations that may be undefined are measured, with their nodes' gradients, the loss and the
updated weights. On the CPU a finite result costs one sum. On an accelerator the readings are
deferred.
"""

import cmath
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import Node
from autograd_diagnosis.trace.context import inputs_of, kind_of
from autograd_diagnosis.trace.deferred import Deferred, fetch
from autograd_diagnosis.trace.history import History
from autograd_diagnosis.trace.operations import has_finite_slope, may_be_undefined, tensors_in
from autograd_diagnosis.trace.sites import Site

_HOOKED = "autograd_clinic.hooked"

Bounds = tuple[Tensor, Tensor] | None


class Stage(Enum):
    DATA = auto()
    FORWARD = auto()
    LOSS = auto()
    BACKWARD = auto()
    UPDATE = auto()


class Severity(IntEnum):
    """The worst kind of value in a tensor."""

    FINITE = 0
    INF = 1
    NAN = 2


class Range(NamedTuple):
    """The least and the greatest value. Both are NaN if any value is, and None if there is none."""

    low: float | None
    high: float | None

    @property
    def severity(self) -> Severity:
        ends = [end for end in self if end is not None]
        if any(map(math.isnan, ends)):
            return Severity.NAN
        return Severity.INF if any(map(math.isinf, ends)) else Severity.FINITE


@dataclass
class Reading:
    """What went into an operation, a node or an update, and what came out.

    `nodes` are the numbers of the nodes concerned. `saved` is what a node saved. An update has the
    gradients as inputs, and as outputs each weight in `tensors`.
    """

    stage: Stage
    name: str
    site: Site | None
    step: int
    updates: int
    nodes: range = range(0)
    dtype: torch.dtype | None = None
    tensors: tuple[int, ...] = ()
    cleared_in_step: int = 0
    clears: int = 0
    inputs: list[Range] = field(default_factory=list)
    outputs: list[Range] = field(default_factory=list)
    saved: list[Range] = field(default_factory=list)

    @property
    def is_worse(self) -> bool:
        """Whether something came out that didn't go in: inf from finite values, or NaN from inf."""
        # Data with inf is most often a mask.
        allowed = {Stage.UPDATE: Severity.FINITE, Stage.DATA: Severity.INF}
        return severity(self.outputs) > allowed.get(self.stage, severity(self.inputs))


class ValueProbe:
    def __init__(self, history: History) -> None:
        self._history, self._deferred = history, Deferred(history)
        self._worse: list[Reading] = []

    def later(self, numbers: Tensor, use: Callable[[list[float]], None]) -> None:
        """Passes on the values of a vector: at once from the CPU, or else after the next wait."""
        if is_on_cpu(numbers.device):
            use(numbers.tolist())
        else:
            self._deferred.add([numbers], use, is_on_cpu=False)

    def see_operation(
        self, name: str, site: Site, inputs: Any, outputs: list[Tensor], nodes: range
    ) -> None:
        """`inputs` are tensors, or their bounds if the operation has written into them."""
        if not all(map(is_surely_finite, outputs)):
            reading = self._reading(Stage.FORWARD, name, site, outputs, nodes)
            self._add(reading, inputs, outputs)
        waiting = [tensor.grad_fn for tensor in outputs if tensor.grad_fn] if nodes else []
        if has_finite_slope(name):
            return
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            if internals.sequence_number(node) in nodes:
                if may_be_undefined(kind_of(node)) and "Softmax" not in kind_of(node):
                    self.hook(node, name, site)
                waiting += set(inputs_of(node)) - seen if len(nodes) > 1 else ()
                seen.update(waiting)

    def see_data(self, name: str, site: Site, inputs: list[Tensor], nodes: range) -> None:
        """Notes NaN that comes into a graph, since a mask further on may hide it from the loss."""
        data = [
            tensor
            for tensor in inputs[:4]
            if not tensor.requires_grad and not is_surely_finite(tensor)
        ]
        if data:
            self._add(self._reading(Stage.DATA, name, site, data, nodes), [], data)

    def hook(self, node: Node, name: str, site: Site | None) -> None:
        if _HOOKED not in node.metadata:  # type: ignore[operator]
            node.metadata[_HOOKED] = True  # type: ignore[index]
            node.register_hook(partial(self._see_gradients, name, site))

    def see_losses(self, site: Site, losses: list[Tensor]) -> None:
        if not all(map(is_surely_finite, losses)):
            self._add(self._reading(Stage.LOSS, "backward", site, losses), [], losses)

    def see_update(self, name: str, site: Site, weights: list[Tensor], gradients: Any) -> None:
        """`gradients` is empty for an update by hand."""
        if _have_finite_norms(weights):
            return
        measured = [weight for weight in weights if is_measurable(weight)]
        self._history.has_unmeasured_weights |= len(measured) < len(weights)
        if not measured:
            return
        reading = self._reading(Stage.UPDATE, name, site, measured)
        self._add(reading, _bounds_of_many(list(gradients)), _bounds_of_many(measured))

    def take(self, may_wait: bool = False, must_wait: bool = False) -> list[Reading]:
        """The readings with a new NaN or inf, in order."""
        self._deferred.flush(may_wait, must_wait)
        worse, self._worse = self._worse, []
        return worse

    def _see_gradients(self, name: str, site: Site | None, outputs: Any, inputs: Any) -> None:
        try:
            with internals.unobserved():
                made = list(tensors_in(outputs))
                node = None if all(map(is_surely_finite, made)) else internals.running_node()
                if node is not None:
                    number = internals.sequence_number(node)
                    nodes = range(number, number + 1)
                    saved = [tensor for _, tensor in internals.saved_tensors(node)]
                    reading = self._reading(Stage.BACKWARD, name, site, made, nodes)
                    self._add(reading, list(tensors_in(inputs)), made, saved)
        except Exception:  # An error here would end the user's backward.
            pass

    def _reading(
        self,
        stage: Stage,
        name: str,
        site: Site | None,
        made: list[Tensor],
        nodes: range = range(0),
    ) -> Reading:
        history, keys = self._history, tuple(map(internals.storage_key, made))
        step, cleared = history.step.index, (history.cleared_in_step, history.clears)
        return Reading(
            stage, name, site, step, history.updates, nodes, made[0].dtype, keys, *cleared
        )

    def _add(self, reading: Reading, inputs: Any, outputs: Any, saved: Iterable[Any] = ()) -> None:
        groups = [[bounds(value) for value in group] for group in (inputs, outputs, saved)]
        ends = [end for group in groups for end in _ends(group)]

        def fill_in(fetched: list[float]) -> None:
            numbers = iter(fetched)
            reading.inputs, reading.outputs, reading.saved = (_ranges(g, numbers) for g in groups)
            if reading.is_worse:
                self._worse.append(reading)

        self._deferred.add(ends, fill_in, all(is_on_cpu(end.device) for end in ends))


def is_on_cpu(device: torch.device) -> bool:
    """Reading a value from any other device makes the program wait for it."""
    return device.type == "cpu"


def is_measurable(tensor: Tensor) -> bool:
    """Whether the tensor can hold NaN, and we can read it."""
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return is_inexact and not _is_float8(tensor) and internals.is_plain(dense(tensor))


def _have_finite_norms(weights: list[Tensor]) -> bool:
    """One quick call for ordinary weights on the CPU. Others need a closer look."""
    if not all(type(w) in (Parameter, Tensor) and is_on_cpu(w.device) for w in weights):
        return False
    # Reading a storage that has been freed, as FSDP does, would crash the process.
    if not all(
        (storage := internals.storage_of(w)) is not None and storage.nbytes() for w in weights
    ):
        return False
    try:
        return not weights or math.isfinite(torch.stack(internals.norms(weights, 2)).sum().item())
    except RuntimeError:  # as for an integer tensor
        return False


def is_surely_finite(tensor: Tensor) -> bool:
    """True also for a tensor that can't be measured."""
    if not is_measurable(tensor):
        return True
    return is_on_cpu(tensor.device) and cmath.isfinite(dense(tensor).detach().sum().item())


def bounds(value: Tensor | Bounds) -> Bounds:
    """Of a complex tensor, those of its real and imaginary parts together."""
    if not isinstance(value, Tensor):
        return value
    value = dense(value)
    if not internals.is_plain(value) or _is_float8(value) or not value.numel():
        return None
    value = value.detach()
    if value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    # `aminmax` would copy an expanded tensor whole.
    return value.amin(), value.amax()


def _bounds_of_many(tensors: list[Tensor]) -> list[Bounds]:
    """On CUDA, the greatest absolute values, which a few kernels give for a whole model."""
    if all(tensor.is_cuda and is_measurable(tensor) for tensor in tensors):
        return [(norm, norm) for norm in internals.norms([*map(dense, tensors)], math.inf)]
    # Elsewhere that norm is no quicker, and on MPS it may drop NaN.
    return [bounds(tensor) for tensor in tensors]


def ranges_of(tensors: list[Any]) -> list[Range]:
    """Waits for the device."""
    group = [bounds(tensor) for tensor in tensors]
    return _ranges(group, (number for (number,) in fetch(_ends(group))))


def _ends(group: list[Bounds]) -> list[Tensor]:
    return [end for ends in group for end in ends or ()]


def _ranges(group: list[Bounds], numbers: Iterator[float]) -> list[Range]:
    return [Range(next(numbers), next(numbers)) if ends else Range(None, None) for ends in group]


def severity(ranges: Iterable[Range]) -> Severity:
    return max((values.severity for values in ranges), default=Severity.FINITE)


def _is_float8(tensor: Tensor) -> bool:
    """PyTorch has no reductions for these."""
    return tensor.is_floating_point() and tensor.element_size() == 1


def dense(tensor: Tensor) -> Tensor:
    """The tensor, or the values that a sparse one stores."""
    return internals.sparse_values(tensor) if tensor.is_sparse else tensor

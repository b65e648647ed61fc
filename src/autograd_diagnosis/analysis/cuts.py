"""A cut in the gradient path: its kind, its line, and the part that its values play in a loss."""

import inspect
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from types import CodeType
from typing import Any

import torch

from autograd_diagnosis.analysis import source
from autograd_diagnosis.graph.internals import Node
from autograd_diagnosis.trace.context import inputs_of, kind_of
from autograd_diagnosis.trace.sites import Site, innermost
from autograd_diagnosis.trace.user_code import Call

WRAPPERS = {"Variable", "Parameter", "Tensor", "FloatTensor"}
_LINEAR_NODES = {"Add", "Sub", "Rsub", "Neg", "Mean", "Sum", "View", "Stack", "ToCopy"}


class CutKind(Enum):
    """How a line cuts the gradient path, from the most suspect way to the least."""

    COPY = "makes a new tensor from the numbers alone"
    WRAP = "wraps the numbers in a new leaf"
    NUMBER = "takes the numbers out of PyTorch"
    NO_DERIVATIVE = "has no derivative"
    FLAT = "has a derivative of zero everywhere"
    SAMPLE = "draws a random sample"
    FUNCTION = "calls a Function that records no graph here"
    BACKWARD = "leaves the graph inside a Function's backward"
    GRADIENT = "takes a gradient without recording its graph"
    DATA = "takes `.data`, which has no graph"
    DETACH = "detaches the tensor"
    NO_GRAD = "turns recording off"
    FROZEN = "stops weights from requiring grad"
    FORWARD_CALLED = "calls a Function's forward directly"
    OWN_FUNCTION = "keeps a Function from recording a graph for this output"
    WEIGHT_REPLACED = "replaces a weight with a tensor that does not require grad"


# The ways to stop a gradient on purpose.
STOPS = (CutKind.DATA, CutKind.DETACH, CutKind.NO_GRAD, CutKind.FROZEN)


class Role(IntEnum):
    """How a value without its graph entered a graph."""

    NOT_YET = 0
    TARGET = 1  # It is compared with a prediction.
    FACTOR = 2
    INPUT = 3  # It goes into a layer that has weights.
    OFFSET = 4  # It is added to the loss, element by element.
    TERM = 5  # It is added to the loss as one number.


@dataclass(eq=False)
class Cut:
    """A line where values lose their graph."""

    site: Site
    kind: CutKind
    guessed: bool  # The values left PyTorch, and we only suppose that they came back.
    switch: Site | None  # Where recording was last turned off.
    operation: str = ""  # PyTorch's name for it, if one was seen
    function: str | None = None  # the Function whose forward it is in
    weights: int = 0  # A bit for each weight behind the values.
    feeds: int = 0  # A bit for each weight that takes them as its input.
    of_leaves: bool = True
    was_detached: bool = False  # on its way out of PyTorch
    is_for_saving: bool = False  # `state_dict` made it.
    is_transformed: bool = False  # More than sums and factors came between it and a graph.
    is_weighted: bool = False  # A single number from it was multiplied by a constant.
    looks_measured: bool = False  # The number that we suppose it gave was new in each step.
    made_at: set[Site] = field(default_factory=set)  # The last lines of the graph that it drops.
    # The numbers of the latest nodes that the dropped values were sums of.
    linear_inputs: deque[int] = field(default_factory=lambda: deque(maxlen=256))


def linear_inputs(start: Iterable[Node]) -> list[Node]:
    """These nodes, and the nearest of those that reach them through sums and constant factors."""
    found = list(start)
    for node in found:
        inputs = inputs_of(node)
        is_scaling = kind_of(node) in ("Mul", "Div") and len(inputs) == 1
        if len(found) < 128 and (is_scaling or kind_of(node) in _LINEAR_NODES):
            found += [earlier for earlier in inputs if inputs_of(earlier)]
    return found


def function_with(forward: CodeType, kind: Any = torch.autograd.Function) -> str | None:
    """The name of the custom Function that has this code as its forward."""
    if getattr(inspect.unwrap(kind.forward), "__code__", None) is forward:
        return kind.__name__
    return next(filter(None, (function_with(forward, sub) for sub in kind.__subclasses__())), None)


def described_as(cut: Cut) -> CutKind:
    """The cut's kind, or the narrower one that its line shows."""
    line = cut.site.line
    if cut.function and cut.site.function_depth is None and len(cut.site.stack) > 1:
        return CutKind.FORWARD_CALLED
    if cut.kind is CutKind.FUNCTION and cut.site.in_own_function:
        return CutKind.OWN_FUNCTION
    if line and cut.kind in (*STOPS, CutKind.GRADIENT) and source.updates_itself(line):
        # As in `w = w - rate * w.grad`.
        if "grad" in source.names(source.statement(line)):
            return CutKind.WEIGHT_REPLACED
    return cut.kind


def suspicion(cut: Cut) -> tuple[bool, bool, bool, int]:
    """Lower is more suspect. Guesses keep the order in which they were made."""
    rank = 0 if cut.guessed else list(CutKind).index(cut.kind)
    is_routine = cut.kind is CutKind.FROZEN or cut.is_for_saving
    return is_routine, cut.kind is CutKind.NO_GRAD, cut.guessed, rank


def line_of(cut: Cut) -> Call | None:
    stack, kind = cut.site.stack[: cut.site.function_depth or None], described_as(cut)
    if kind is CutKind.FORWARD_CALLED:
        return stack[-2]
    if kind is CutKind.NO_GRAD:
        return source.no_grad_call(stack) or (cut.switch or cut.site).line
    if kind is CutKind.OWN_FUNCTION:
        forward = cut.site.stack[len(stack)]
        marking = source.first_call(forward, lambda s: "mark_non_differentiable" in source.names(s))
        return marking or innermost(stack)
    if kind is CutKind.WRAP:
        # No mode sees these constructors, so look for one after the line that made the tensor.
        for call in reversed(stack):
            for node in source.scope(call):
                is_later = not hasattr(node, "body") and (node.end_lineno or 0) >= call.line
                if is_later and source.names(node) & WRAPPERS:
                    return call._replace(line=node.lineno)
        return source.receiving_call(stack)
    return innermost(stack)

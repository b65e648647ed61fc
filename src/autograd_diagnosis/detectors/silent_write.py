"""A write into a saved tensor that PyTorch misses: through `.data`, NumPy or a fused step."""

import re
import sys
from collections.abc import Iterator
from itertools import islice

import torch

from autograd_diagnosis.analysis import functions, holders, pictures, rewrites, source
from autograd_diagnosis.detectors.base import NOT_NOTICED, NOT_OVERWRITING, Detector, Entry, finding
from autograd_diagnosis.detectors.shared.overwrite import overwrite_finding
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import Node, sequence_number
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.context import GraphContext, kind_of
from autograd_diagnosis.trace.events import BackwardCall, ErrorRaised
from autograd_diagnosis.trace.following import BackwardFollower
from autograd_diagnosis.trace.history import Write
from autograd_diagnosis.trace.operations import is_weight
from autograd_diagnosis.trace.samples import changing_write
from autograd_diagnosis.trace.sites import innermost
from autograd_diagnosis.trace.user_code import Call

NUMPY_WRITE = Entry(
    Cause.INPLACE_OP,
    "{node} saved a tensor that shares its memory with a NumPy array, and the array was "
    "overwritten before backward read it.",
    "Keep {array} apart from the tensor with a copy: `torch.tensor(...)` on the way in, "
    "`.numpy().copy()` on the way out.",
    retain_graph=NOT_OVERWRITING,
)
TENSOR_ON_CONTEXT = Entry(
    Cause.CUSTOM_FUNCTION,
    "{function} keeps a tensor as {holder}, and it was overwritten before backward read it. "
    "PyTorch checks only what `save_for_backward` saved, so the gradient is wrong.",
    "Save a `.clone()` of it with `ctx.save_for_backward`, in place of {holder}.",
    retain_graph=NOT_OVERWRITING,
)

_SAVE_FOR_SHAPE = re.compile("Pool|Pad|Upsample|NllLoss|Gather|Take|Unfold|Embedding|IndexPut")


class SilentWriteDetector(Detector):
    def set_up(self) -> None:
        # A write into a tensor on `ctx` counts only if backward then reads that storage.
        self._if_read: list[tuple[BackwardFollower, int, Finding]] = []

    def on_backward_started(self, call: BackwardCall) -> None:
        writes = _find(call.context, call.needed) if call.needed and not call.outer else ()
        for found, context, storage in islice(writes, 8):
            if context is None:
                return self.suspect(found)
            self._if_read.append((functions.follow_backward(context), storage, found))

    def on_backward_ended(self, call: BackwardCall) -> None:
        for follower, storage, found in self._if_read:
            follower.close()
            if storage in follower.read:
                self.suspect(found)
        self._if_read = []

    def on_error(self, event: ErrorRaised) -> None:
        self._if_read = []


def _find(context: GraphContext, needed: list[Node]) -> Iterator[tuple[Finding, Node | None, int]]:
    """Each write, with its storage, and with the `ctx` if that has the tensor as an attribute."""
    oldest, samples = sequence_number(needed[-1]), context.history.samples.by_key()
    steps = [step for step in context.history.optimizer_steps if step.sequence_nr > oldest]
    writes = [*steps, *(sample.write for some in samples.values() for sample in some)]
    last = max((write.sequence_nr for write in writes), default=0)
    for node in needed if last > oldest else ():
        number = sequence_number(node)
        # A number from before the watch began may be another thread's, and then tells no time.
        if not context.history.first_nr <= number < last:
            continue
        for attribute, tensor in _tensors_read_by(context, node):
            storage = internals.storage_key(tensor)
            later = samples.get(id(tensor), []) + samples.get(storage, [])
            later = [
                s for s in later if s.write.sequence_nr > number and not _is_own(s.write, node)
            ]
            stepped = (s for s in steps if s.sequence_nr > number and storage in s.storages)
            write = changing_write(tensor, later) or next(stepped, None)
            if write and write.is_use:
                found = _numpy_write(context, node, tensor, write.site.line)
                # If no line of the program writes into a weight, another worker has updated it.
                if found.culprit or not is_weight(internals.base(tensor)):
                    yield found, None, storage
            elif write and attribute:
                yield _attribute_write(context, node, attribute, write), node, storage
            elif write:
                yield overwrite_finding(context, Symptom.SILENT, node, tensor, write), None, storage


def _tensors_read_by(
    context: GraphContext, node: Node
) -> Iterator[tuple[str | None, torch.Tensor]]:
    """What the node's backward may read. Tensors on a `ctx` come with their attribute."""
    yield from (
        (None, tensor) for name, tensor in internals.saved_tensors(node) if _is_read(node, name)
    )
    if functions.method(context, node, "backward"):
        yield from functions.attributes(node)


def _is_read(node: Node, name: str) -> bool:
    """Some nodes save a tensor only for its shape, or for a gradient that nobody wants."""
    kind = kind_of(node)
    if name.startswith("running_"):
        return not internals.in_training_mode(node)
    if name == "bias" or (name == "self" and _SAVE_FOR_SHAPE.search(kind)):
        return False
    if name == "weight" and (kind == "Convolution" or "Norm" in kind):
        return node.next_functions[0][0] is not None
    if name == "input" and kind == "Convolution":
        return node.next_functions[1][0] is not None
    return True


def _is_own(write: Write, node: Node) -> bool:
    """Whether a Function made this write in its own forward, before it saved anything."""
    is_inside = write.site.function_depth is not None and internals.function_of(node)
    is_this_call = is_inside and write.sequence_nr == sequence_number(node) + 1
    return bool(is_this_call) and all(call.function != "backward" for call in write.site.stack)


def _attribute_write(context: GraphContext, node: Node, name: str, write: Write) -> Finding:
    return finding(
        TENSOR_ON_CONTEXT,
        Symptom.SILENT,
        functions.assignment_to_ctx(context, node, name) or write.site.line,
        holder=f"ctx.{name}",
        events={Label.CALLED: context.line_of(node), Label.OVERWRITTEN: write.site.line},
        picture=pictures.draw(
            context, {node: pictures.note(pictures.OVERWRITTEN, write.site.line)}
        ),
        function=kind_of(node),
    )


def _numpy_write(
    context: GraphContext, node: Node, tensor: torch.Tensor, shared_at: Call | None
) -> Finding:
    """No mode sees NumPy write, so look in the text for a write into an array in that memory."""
    numpy, memory = sys.modules["numpy"], tensor.detach().numpy()
    arrays = holders.search(context, numpy.ndarray)
    arrays = [array for array in arrays if numpy.may_share_memory(array.value, memory)]
    names = {name for array in arrays for name in array.last_names}
    writes = [call for file in context.sites.files for call in source.writes_into(file, names)]
    sharing = source.statement(shared_at) if shared_at else None
    if shared_at and source.names(sharing) & {"numpy", "asarray"}:
        # The array that this line made may be gone by now.
        found = source.writes_into(shared_at.file, source.stored_names(sharing))
        writes = [call for call in found if call.line > shared_at.line][:1] or writes or [shared_at]
    culprit = next(iter(writes), None)
    return finding(
        NUMPY_WRITE,
        Symptom.SILENT,
        culprit,
        NOT_NOTICED,
        holder=arrays[0].name if arrays else None,
        events={Label.SAVED: context.line_of(node), Label.BACKWARD: innermost(context.now)},
        certain=len(writes) == 1,
        picture=pictures.draw(context, {node: pictures.note(pictures.OVERWRITTEN, culprit)}, 0),
        node=type(node).__name__,
        array=rewrites.written(culprit) or (f"`{arrays[0].name}`" if arrays else "the array"),
    )

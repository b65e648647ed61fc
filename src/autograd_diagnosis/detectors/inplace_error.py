"""Explains "modified by an inplace operation", by finding the write."""

import math

import torch

from autograd_diagnosis.detectors.base import Detector, unseen_finding
from autograd_diagnosis.detectors.shared.overwrite import UNSEEN_WRITE, overwrite_finding
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import Message, Node, Shape, sequence_number
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Symptom
from autograd_diagnosis.trace.context import GraphContext, kind_of
from autograd_diagnosis.trace.events import ErrorRaised
from autograd_diagnosis.trace.history import Write


class InplaceErrorDetector(Detector):
    def explain(self, event: ErrorRaised) -> Finding | None:
        if event.message is not Message.OVERWRITTEN:
            return None
        if not event.backward:
            return unseen_finding(UNSEEN_WRITE, Symptom.INPLACE, event.line)
        context = event.context
        shape, now, expected = internals.read_inplace_error(str(event.error)) or (None, None, None)
        slots = ((node, slot) for node in context.nodes for slot in internals.saved_slots(node))
        suspects = [(node, slot.tensor) for node, slot in slots if slot.state == "overwritten"]
        for node, tensor in suspects:
            if tensor is not None and now in (None, internals.version(tensor)):
                writes = context.history.writes_after(node, internals.storage_key(tensor))
                writes = writes or _accumulations(context, node, tensor, expected)
                exact = [write for write in writes if write.version == expected or write.is_step]
                write = next(iter(exact or writes[-1:]), None)
                return overwrite_finding(context, Symptom.INPLACE, node, tensor, write, bool(exact))
        known = [node for node, tensor in suspects if tensor is None]
        return _match_by_version(context, shape, now, expected, known)


def _accumulations(
    context: GraphContext, node: Node, tensor: torch.Tensor, version: int | None
) -> list[Write]:
    """If the tensor is a weight's `.grad`, each later backward has added into it."""
    storage, number = internals.storage_key(tensor), sequence_number(node)
    gradients = [weight.grad for weight in context.weights if weight.grad is not None]
    if storage not in map(internals.storage_key, gradients):
        return []
    later = [backward for backward in context.history.backwards if backward.sequence_nr > number]
    return [Write((storage,), b.site, b.sequence_nr, b.step, version, False) for b in later]


def _match_by_version(
    context: GraphContext,
    shape: Shape | None,
    now: int | None,
    expected: int | None,
    known: list[Node],
) -> Finding:
    """For a node that hides what it saved, as that of a write into a view does.

    In older PyTorch all nodes do, but they say that it is overwritten: those are `known`.
    """
    history = context.history
    first = min(map(sequence_number, known[:1] or context.nodes), default=0)
    writes = [write for write in history.writes if write.sequence_nr > first]
    last = {write.storages: write.version for write in writes}
    fitting = [w for w in writes if w.version == expected and now and last[w.storages] == now - 1]
    size = None if shape is None else math.prod(shape)
    fitting = [write for write in fitting if size and write.elements == size] or fitting
    hiding = known[:1] or [node for node in context.nodes if kind_of(node) == "CopySlices"]
    # A hidden tensor is most often the very one that the hiding node wrote into.
    numbers = {origin.first for node in hiding if (origin := context.origins.get(node))}
    fitting.sort(key=lambda write: any(n < write.sequence_nr <= n + 4 for n in numbers))
    stepped = [step for step in history.optimizer_steps if step.sequence_nr > first]
    write = fitting[-1] if fitting else next(iter(stepped), None)
    earlier = (node for node in hiding if write and sequence_number(node) < write.sequence_nr)
    node = next(earlier, None) or next(iter(known), None)
    certain = len({write.site for write in fitting}) == 1
    return overwrite_finding(context, Symptom.INPLACE, node, None, write, certain, shape)

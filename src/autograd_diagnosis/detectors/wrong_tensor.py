"""Explains the errors of a backward that starts from, or asks for, a tensor that doesn't fit."""

from autograd_diagnosis.analysis import cuts, holders, quotes
from autograd_diagnosis.detectors.base import Detector, Entry, finding
from autograd_diagnosis.detectors.shared.cut import cut_finding
from autograd_diagnosis.graph.internals import Message
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.events import BackwardCall, ErrorRaised
from autograd_diagnosis.trace.operations import node_of, tensors_in

UNUSED_INPUT = Entry(
    Cause.WRONG_TENSOR,
    "The gradient is asked for {names}, which the output was not computed from.",
    "In place of {names}, ask for the very tensor that went into the computation, and reshape or "
    "slice the gradient afterwards.",
    "Pass `allow_unused=True` only for weights that are unused on purpose.",
)
INPUT_WITHOUT_GRAD = Entry(
    Cause.WRONG_TENSOR,
    "The gradient is asked for {names}, which does not require grad.",
    "Call `requires_grad_()` on {names} before the forward pass.",
    "If it is a frozen weight, leave it out.",
)
VECTOR_LOSS = Entry(
    Cause.WRONG_TENSOR,
    "Backward starts from a single number, and this line makes a loss of shape {shape}.",
    "Reduce {loss} with `.mean()`, or with `.sum()` if you mean the total.",
)
SO_NOT_USED = "So the output doesn't depend on {names}."


class WrongTensorDetector(Detector):
    def explain(self, event: ErrorRaised) -> Finding | None:
        call, context = event.backward, event.context
        if call is None:
            return None
        events = {Label.BACKWARD: event.line}
        if event.message is Message.VECTOR_LOSS:
            loss = next(loss for loss in call.losses if loss.numel() != 1)
            line = context.line_of(loss.grad_fn) if loss.grad_fn else None
            return finding(
                VECTOR_LOSS,
                Symptom.VECTOR_LOSS,
                line or event.line,
                events=events,
                shape=tuple(loss.shape),
                loss=quotes.target(line) or "it",
            )
        if event.message is Message.INPUT_WITHOUT_GRAD:
            names = holders.names_of(
                context, (tensor for tensor in tensors_in(call.inputs) if not tensor.requires_grad)
            )
            return finding(INPUT_WITHOUT_GRAD, Symptom.UNUSED_INPUT, event.line, names=names)
        return self._unused(event, call) if event.message is Message.UNUSED_INPUT else None

    def _unused(self, event: ErrorRaised, call: BackwardCall) -> Finding:
        context, site = event.context, call.record.site
        used = set(map(id, context.weights))
        unused = [
            t
            for t in tensors_in(call.inputs)
            if id(t) not in used and node_of(t) not in context.consumers
        ]
        details = {
            "names": holders.names_of(context, unused),
            "events": {Label.BACKWARD: event.line},
        }
        bits = sum({self.flow.bit(tensor) for tensor in unused if tensor.is_leaf})
        behind = [cut for loss in call.losses for cut in self.flow.lineage(loss, site).cuts]
        if cutting := [cut for cut in behind if cut.weights & bits and not cut.guessed]:
            cut = min(cutting, key=cuts.suspicion)
            return cut_finding(cut, Symptom.UNUSED_INPUT, SO_NOT_USED, **details)
        node = node_of(unused[0]) if unused else None
        line = context.line_of(node) if node else None
        return finding(UNUSED_INPUT, Symptom.UNUSED_INPUT, line or event.line, **details)  # type: ignore[arg-type]

"""Explains the errors about a tensor that was made under `inference_mode`."""

from autograd_diagnosis.analysis import holders, source
from autograd_diagnosis.detectors.base import Detector, Entry, finding
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import Message
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.events import ErrorRaised
from autograd_diagnosis.trace.operations import tensors_in

INFERENCE_TENSOR = Entry(
    Cause.INFERENCE_MODE,
    "{holder} was made under `torch.inference_mode()`, so it can't take part in training.",
    "Make {it} under `torch.no_grad()` instead.",
    "Or take a `.clone()` of it outside inference mode.",
)


class InferenceTensorDetector(Detector):
    def explain(self, event: ErrorRaised) -> Finding | None:
        if event.message is not Message.INFERENCE_TENSOR:
            return None
        context = event.context
        held = [
            holder
            for holder in holders.search(context)
            if not holder.is_context and holder.value.is_inference()
        ]
        given = [tensor for tensor in tensors_in(event.args) if tensor.is_inference()]
        tensor = next(iter(given or [holder.value for holder in held]), None)
        if tensor is None:
            return None
        # A slice of an inference tensor is one too, and shares its memory.
        storage = internals.storage_key(tensor)
        sharing = [holder for holder in held if internals.storage_key(holder.value) == storage]
        site = self.log.made(tensor).site
        stored = {
            n
            for c in (site.stack if site else ())
            for n in source.stored_names(source.statement(c))
        }
        holder = max(
            sharing, key=lambda h: (len(h.path) > 1, bool(h.last_names & stored)), default=None
        )
        culprit = self.log.line_that_made(context, tensor, holder)
        mode = source.no_grad_call(site.stack if site else (culprit,) if culprit else ())
        return finding(
            INFERENCE_TENSOR,
            Symptom.INFERENCE_TENSOR,
            culprit,
            holder=holder.name if holder else None,
            events={Label.MODE_SET: mode, Label.USED: event.line},
            certain=bool(site or mode),
        )

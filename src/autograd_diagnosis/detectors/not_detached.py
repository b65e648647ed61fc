"""Explains why `deepcopy` or NumPy refuses a tensor that has a graph."""

from autograd_diagnosis.analysis import holders, old_holders
from autograd_diagnosis.detectors.base import Detector, Entry, finding
from autograd_diagnosis.graph.internals import Message
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.events import ErrorRaised
from autograd_diagnosis.trace.operations import node_of, tensors_in

KEPT_ON_COPIED = Entry(
    Cause.NOT_DETACHED,
    "{holder} keeps a tensor with a graph, which `deepcopy` can't copy.",
    "If no loss is computed from {it}, store it with `.detach()`.",
    "If one is, set it to None once it has been used.",
    "For a snapshot of a model, use `copy.deepcopy` on its `state_dict()`.",
)
TO_NUMPY = Entry(
    Cause.NOT_DETACHED,
    "This line gives NumPy a tensor that requires grad.",
    "If it is only for reporting, use `{name}.detach().cpu().numpy()`.",
    "If it leads to a loss, stay with tensors: `detach()` would cut the graph.",
)


class NotDetachedDetector(Detector):
    def explain(self, event: ErrorRaised) -> Finding | None:
        if event.message not in (Message.NUMPY, Message.DEEPCOPY):
            return None
        context, tensor = event.context, next(tensors_in(event.args), None)
        node = None if tensor is None else node_of(tensor)
        holder = None if tensor is None else holders.holder_of(context, tensor)
        made = context.made_by(node) if node else ()
        if event.message is Message.NUMPY:
            events = {Label.COMPUTED: made[-1] if made else None}
            names = [holder.name] if holder else []
            name = "".join(names)
            return finding(
                TO_NUMPY, Symptom.NUMPY, event.line, events=events, names=names, name=name
            )
        is_kept = holder is not None and len(holder.path) > 1
        culprit = old_holders.storing_line(made, holder) if made and is_kept else None
        return finding(
            KEPT_ON_COPIED,
            Symptom.DEEPCOPY,
            culprit or event.line,
            holder=holder.name if holder else None,
            events={Label.RAISED: event.line},
        )

"""Explains the writes that PyTorch refuses: into a leaf, or into a view that it protects."""

from autograd_diagnosis.analysis import holders, source
from autograd_diagnosis.detectors.base import NOT_FREED, Detector, Entry, finding
from autograd_diagnosis.detectors.shared.old_graph import COMPUTED_ONCE
from autograd_diagnosis.detectors.shared.overwrite import INPLACE_OP, write_finding
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import Message, ViewMaker
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.events import ErrorRaised
from autograd_diagnosis.trace.operations import tensors_in

LEAF_WRITE = Entry(
    Cause.INPLACE_OP,
    "This line writes into a leaf that requires grad, while a graph is being recorded.",
    "If it updates or initialises {written}, put it under `torch.no_grad()`.",
    "If it is part of the forward pass, write into a `.clone()` of {written}.",
    retain_graph=NOT_FREED,
)
VIEW_WRITE = INPLACE_OP.with_summary(
    "This line writes into the memory of a view whose graph PyTorch can't update.",
    retain_graph=NOT_FREED,
)
VIEW_OF_WEIGHT = COMPUTED_ONCE.with_summary(
    "{holder} is a view of a weight. It was made once, and is used after an update.",
    retain_graph=NOT_FREED,
)

_WHY_PROTECTED = {
    ViewMaker.BACKWARD_HOOK: "A full backward hook makes such a view of its module's output.",
    ViewMaker.FUNCTION: "A custom Function returned its input, or a view of it.",
    ViewMaker.NO_GRAD: "The view was made under `no_grad`.",
    ViewMaker.SPLIT: "The view is one of several that `split`, `chunk`, `unbind` or a loop gave.",
}


class RefusedWriteDetector(Detector):
    def explain(self, event: ErrorRaised) -> Finding | None:
        if event.message not in (Message.LEAF_WRITE, Message.VIEW_WRITE, Message.VIEW_BASE_WRITTEN):
            return None
        tensor = holders.describe(event.context, next(tensors_in(event.args), None))
        if event.message is Message.LEAF_WRITE:
            return write_finding(LEAF_WRITE, Symptom.LEAF_INPLACE, event.line, tensor=tensor)
        why = _WHY_PROTECTED[internals.view_maker_in(event.error)]
        if event.message is Message.VIEW_WRITE:
            return write_finding(VIEW_WRITE, Symptom.VIEW_INPLACE, event.line, why, tensor=tensor)

        # PyTorch objects only now, when the view is next used. The write came earlier.
        views = [
            tensor for tensor in tensors_in(event.args, 4) if internals.base(tensor) is not tensor
        ]
        storages, history = set(map(internals.storage_key, views)), event.context.history
        writes = [*history.writes, *history.optimizer_steps]
        writes = [write for write in writes if not storages.isdisjoint(write.storages)]
        writes = [write for write in writes if write.site.line != event.line] or writes
        write = max(reversed(writes), key=lambda write: write.sequence_nr, default=None)
        written_at = write.site.line if write else None
        events = {Label.OVERWRITTEN: written_at, Label.USED: event.line}
        holder = next(
            filter(None, (holders.holder_of(event.context, view) for view in views)), None
        )
        if write and write.is_step and holder and event.line:
            made = next(iter(source.assignments(event.line.file, holder.last_names)), written_at)
            return finding(
                VIEW_OF_WEIGHT,
                Symptom.VIEW_INPLACE,
                made,
                holder=holder.name,
                events=events,
            )
        return write_finding(
            VIEW_WRITE,
            Symptom.VIEW_INPLACE,
            written_at or event.line,
            why,
            tensor=holders.describe(event.context, next(iter(views), None)),
            events=events,
            certain=bool(write),
        )

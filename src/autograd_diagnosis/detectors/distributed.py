"""Explains the two errors of DistributedDataParallel about the gradients that it waits for."""

from torch.nn.parallel import DistributedDataParallel

from autograd_diagnosis.analysis import holders
from autograd_diagnosis.detectors.base import Detector, Entry, finding
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import Message
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.events import ErrorRaised
from autograd_diagnosis.trace.sites import Site, shared_depth
from autograd_diagnosis.trace.user_code import Call

UNUSED_PARAMETER = Entry(
    Cause.UNUSED_PARAMETER,
    "The last backward gave no gradient to {names}, made at this line. DistributedDataParallel "
    "waits for a gradient from every weight.",
    "If {it} is never used, remove it, or freeze it before you wrap the model.",
    "If only some batches use it, pass `find_unused_parameters=True`.",
)
REUSED_PARAMETER = Entry(
    Cause.REUSED_PARAMETER,
    "DistributedDataParallel takes one gradient for each weight in a step, and got a second "
    "for {names}.",
    "Under `checkpoint`, pass `use_reentrant=False`.",
    "Otherwise use {it} only inside the model's forward, and add the losses up for one backward.",
)


class DistributedDetector(Detector):
    def explain(self, event: ErrorRaised) -> Finding | None:
        if event.message not in (Message.DDP_UNUSED, Message.DDP_READY_TWICE):
            return None
        context = event.context
        running = (frame for frame in context.all_frames if frame.f_code.co_name == "forward")
        found = [frame.f_locals.get("self") for frame in running][::-1]
        found += [holder.value for holder in holders.search(context, DistributedDataParallel)]
        model = next((one for one in found if isinstance(one, DistributedDataParallel)), None)
        weights = internals.ddp_weights(event.error, model) if model else []
        if not weights and model and event.message is Message.DDP_UNUSED:
            weights = [w for w in model.parameters() if w.requires_grad and w.grad is None]
        names = holders.names_of(context, weights)
        holder = holders.holder_of(context, weights[0]) if weights else None
        if holder and model and len(holder.path) > 1 and holder.objects[-2] is not model.module:
            holder = holder.up_to(len(holder.path) - 1)  # the layer, and not one of its weights
        name = holder.name if holder else None
        if event.message is Message.DDP_UNUSED:
            made = self.log.line_that_made(context, weights[0], holder) if weights else None
            events = {Label.RAISED: event.line}
            return finding(
                UNUSED_PARAMETER, Symptom.DDP_UNUSED, made, holder=name, names=names, events=events
            )

        uses = list(self.log.of(weights[0]).uses) if weights else []
        first, second = _where_they_part(uses[0], uses[-1]) if uses else (None, None)
        backwards = context.history.backwards
        if first == second and backwards and backwards[-1].site.line != event.line:
            if all(site.checkpoint_depth is None for site in uses):
                first, second = backwards[-1].site.line, event.line
        return finding(
            REUSED_PARAMETER,
            Symptom.DDP_READY_TWICE,
            second,
            holder=name,
            names=names,
            events={Label.FIRST_USE: first, Label.USED_AGAIN: second, Label.BACKWARD: event.line},
        )


def _where_they_part(one: Site, other: Site) -> tuple[Call | None, Call | None]:
    """The two lines, or for one line that runs twice, its call of `checkpoint`."""
    depth = shared_depth(one.stack, other.stack)
    if depth < min(len(one.stack), len(other.stack)):
        return one.stack[depth], other.stack[depth]
    first, second = (site.stack[: site.checkpoint_depth] for site in (one, other))
    return first[-1] if first else None, second[-1] if second else None

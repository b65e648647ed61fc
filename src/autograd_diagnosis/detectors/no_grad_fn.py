"""Explains "does not require grad and does not have a grad_fn", by finding the cut."""

from torch.nn import Parameter

from autograd_diagnosis.analysis import cuts, holders, source
from autograd_diagnosis.analysis.cuts import Cut
from autograd_diagnosis.analysis.losses import Loss
from autograd_diagnosis.detectors.base import (
    NOT_FREED,
    Detector,
    Entry,
    finding,
    model_name,
    unseen_finding,
)
from autograd_diagnosis.detectors.shared.cut import NEVER_RECORDED, cut_finding
from autograd_diagnosis.graph.internals import Message
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.events import ErrorRaised

NO_CUT_SEEN = Entry(
    Cause.CUT_GRAPH,
    "The loss has no graph, and no cut was seen. Perhaps nothing behind it requires grad.",
    "Make the tensors that should learn with `requires_grad=True`, before the forward pass.",
    retain_graph=NEVER_RECORDED,
)
LOST_GRAPH = Entry(
    Cause.CUT_GRAPH,
    "The loss had a graph in earlier steps. This time it is made only of what this line gave, "
    "which has none.",
    "If this batch has nothing to learn from, skip its backward and its step.",
    "If it has, keep the graph at this line.",
    retain_graph=NEVER_RECORDED,
)
NO_GRAPH_IN_FUNCTION = Entry(
    Cause.CUSTOM_FUNCTION,
    "Recording is off inside a Function, so this line has no graph to go through.",
    "Compute what you differentiate under `torch.enable_grad()`, from inputs that you detach and "
    "give `requires_grad_()`.",
    retain_graph=NOT_FREED,
)
SO_NO_GRAPH = "So the loss has no graph. Setting `requires_grad` on it would only hide that."


class NoGradFnDetector(Detector):
    def explain(self, event: ErrorRaised) -> Finding | None:
        if event.message is not Message.NO_GRAD_FN:
            return None
        if not event.backward:
            return unseen_finding(NO_CUT_SEEN, Symptom.NO_GRAD_FN, event.line)
        site, losses = event.backward.record.site, event.backward.losses
        if site.in_own_function:
            return finding(NO_GRAPH_IN_FUNCTION, Symptom.NO_GRAD_FN, site.line)
        loss = next((loss for loss in losses if not loss.requires_grad), losses[0])
        lineage = self.flow.lineage(loss, site)
        events = {
            Label.LOSS: lineage.site.line if lineage.site else None,
            Label.BACKWARD: site.line,
        }
        before = self.losses.losses.get(site) or Loss(site, 0)
        suspects = [cut for cut in lineage.cuts if cut not in before.survived]
        if not suspects and before.has_succeeded:
            if made := event.context.history.graphless.get(id(loss)):
                return finding(LOST_GRAPH, Symptom.NO_GRAD_FN, made[0].line, events=events)
        if not lineage.cuts:
            culprit = events[Label.LOSS]
            return finding(NO_CUT_SEEN, Symptom.NO_GRAD_FN, culprit, events=events, certain=False)

        # A loss that was itself computed with recording off has no graph whatever else is cut.
        off = lineage.site and source.no_grad_call(lineage.site.stack)
        ranks = {cut: cuts.suspicion(cut) for cut in suspects or lineage.cuts}

        def order(cut: Cut) -> tuple[object, ...]:
            return not off or cuts.line_of(cut) != off, *ranks[cut]

        best = min(ranks, key=order)
        rivals = {cuts.line_of(cut) for cut in ranks if ranks[cut][:3] <= ranks[best][:3]}
        certain = bool(off) or (len(rivals) == 1 and not best.guessed)
        held = [h.value for h in holders.search(event.context, Parameter)]
        behind = (weight for weight in held if self.flow.bit(weight) & best.weights)
        model = model_name(holders.names_of(event.context, behind), "")
        named = {"model": f"`{model}`"} if model else {}
        return cut_finding(
            best, Symptom.NO_GRAD_FN, SO_NO_GRAPH, events=events, certain=certain, **named
        )

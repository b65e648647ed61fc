"""Explains "Trying to backward through the graph a second time"."""

from autograd_diagnosis.analysis import functions, holders, old_graph, pictures
from autograd_diagnosis.detectors.base import Detector, Entry, finding, unseen_finding
from autograd_diagnosis.detectors.shared.kept_context import kept_context_finding
from autograd_diagnosis.detectors.shared.old_graph import CARRIED_STATE, old_graph_finding
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import Message, Node, sequence_number
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.context import GraphContext
from autograd_diagnosis.trace.events import BackwardCall, ErrorRaised
from autograd_diagnosis.trace.history import Backward
from autograd_diagnosis.trace.sites import innermost

WAS_FREED = "An earlier backward has freed the tensors that {node} saved in that graph."
BEFORE_THE_WATCH = (
    "That graph was made before the watch began, or on another thread, so its line is not known. "
    "Run that code again while it is watched."
)
INNER_GRAPH = Entry(
    Cause.CUSTOM_FUNCTION,
    "This Function's backward goes through a graph of its own, which it freed the first time that "
    "it ran.",
    "Pass `retain_graph=True` to this inner call.",
    retain_graph="Yes, but on the inner call. The outer call does not pass it on.",
)
INNER_BACKWARD = Entry(
    Cause.CUSTOM_FUNCTION,
    "A backward call inside this Function went on into the outer graph, and freed it.",
    "Detach the saved inputs, and give them `requires_grad_()`, before you build a graph on them "
    "in backward.",
    retain_graph="No. Gradients would count twice.",
)


class SecondBackwardDetector(Detector):
    def explain(self, event: ErrorRaised) -> Finding | None:
        if event.message is not Message.FREED:
            return None
        context = event.context
        running, line = functions.running_backward(context)
        if event.backward and running is not None and not _is_freed(running):
            return _in_function(event._replace(line=line), event.backward, running)
        # The failed call has freed nodes too, so look for one that an earlier call passed.
        freed = [node for node in context.nodes if _is_freed(node)]
        for node in (*freed, *context.nodes):
            is_older_than_watch = sequence_number(node) < context.history.first_nr
            if _freeing_backward(context, node) or (is_older_than_watch and node in freed[-1:]):
                return _freed_node(context, node)
        return unseen_finding(CARRIED_STATE, Symptom.SECOND_BACKWARD, event.line)


def _in_function(event: ErrorRaised, call: BackwardCall, running: Node) -> Finding:
    """The error came from a Function's backward, whose own saved tensors are still there."""
    outer = event.context
    while call.outer:
        call = call.outer
        outer = call.context
    for holder in holders.search(event.context):
        if holder.is_context and holder.value is not running and _is_freed(holder.value):
            return kept_context_finding(outer, Symptom.SECOND_BACKWARD, holder, event.line)
    if _freeing_backward(outer, running) and running in outer.consumers:
        return _freed_node(outer, running)
    return finding(
        INNER_GRAPH,
        Symptom.SECOND_BACKWARD,
        event.line,
        events={Label.CALLED: outer.line_of(running), Label.BACKWARD: call.record.site.line},
        picture=pictures.draw(outer, {running: pictures.note(pictures.FAULT, event.line)}),
    )


def _freed_node(context: GraphContext, node: Node) -> Finding:
    earlier = _freeing_backward(context, node)
    freed_at = earlier.site.line if earlier else None
    events = {Label.SAVED: context.line_of(node), Label.FREED: freed_at}
    if earlier and earlier.site.in_own_function:
        return finding(
            INNER_BACKWARD,
            Symptom.SECOND_BACKWARD,
            freed_at,
            events={Label.SAVED: context.line_of(node), Label.BACKWARD: innermost(context.now)},
            picture=pictures.draw(context),
        )
    old = old_graph.explain(context, node, earlier)
    assert old is not None
    is_unseen = sequence_number(old.reused_node) < context.history.first_nr
    also = WAS_FREED, BEFORE_THE_WATCH if is_unseen else ""
    return old_graph_finding(
        context, old, Symptom.SECOND_BACKWARD, events, *also, node=type(node).__name__
    )


def _freeing_backward(context: GraphContext, node: Node) -> Backward | None:
    number, origin = sequence_number(node), context.origins.get(node)
    calls = (origin.step.ended_by if origin else None, *context.history.backwards)
    later = [call for call in calls if call and call.frees and call.sequence_nr > number]
    sure = [call for call in later if number in (call.passed or ())]
    unknown = [backward for backward in later if backward.passed is None]
    # Of the calls whose nodes were not listed, one at this same line is the likeliest.
    same_line = [backward for backward in unknown if backward.site.stack == context.now]
    return next(iter(sure + same_line + unknown), None)


def _is_freed(node: Node) -> bool:
    return any(slot.state == "freed" for slot in internals.saved_slots(node))

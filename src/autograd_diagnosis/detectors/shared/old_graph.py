"""A graph that an earlier step, or an earlier backward, left behind."""

from typing import Any

from autograd_diagnosis.analysis import pictures
from autograd_diagnosis.analysis.old_graph import OldGraph
from autograd_diagnosis.detectors.base import Entry, finding
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.context import GraphContext
from autograd_diagnosis.trace.user_code import Call

_EARLIER_STEPS = (
    "No. Backward would go on into every earlier step, whose weights have been overwritten."
)
CARRIED_STATE = Entry(
    Cause.CARRIED_STATE,
    "{holder} carries the graph of an earlier step into this one.",
    "If the next step should start from this value, replace {every} with its `.detach()` after "
    "each backward. If a loss reads it, an earlier detach would keep its layers from learning.",
    "If each step should start afresh, reset it at each step, or make it a local variable.",
    retain_graph=_EARLIER_STEPS,
)
COMPUTED_ONCE = Entry(
    Cause.COMPUTED_ONCE,
    "{holder} was computed once, with a graph, and every step uses it.",
    "If the weights behind it should learn, compute {it} again in every step.",
    "If not, compute it under `torch.no_grad()`, or detach it.",
    retain_graph="Only while no weight behind it is updated, and then it wastes work in every "
    "step.",
)
CACHED = Entry(
    Cause.COMPUTED_ONCE,
    "{holder} is a cache, and holds the graph of the call that filled it.",
    "If you need the gradient of what it is computed from, compute {it} again in every call.",
    "If not, compute it under `torch.no_grad()`, or detach it.",
    retain_graph="No. The gradient would go to the tensors of that first call, at their old "
    "values.",
)
ROLLOUT = Entry(
    Cause.COMPUTED_ONCE,
    "{holder} was collected with its graph, and several steps use it.",
    "Collect these values under `torch.no_grad()`. They are a record of what the model did, and "
    "each step computes anew what it trains.",
    retain_graph=_EARLIER_STEPS,
)
ACCUMULATED_LOSS = Entry(
    Cause.ACCUMULATED_LOSS,
    "{holder} still holds an earlier loss, and its graph with it.",
    "If it is only for reporting, give {it} `loss.item()` or `loss.detach()`.",
    "If you call backward on it, reset it after each backward.",
    retain_graph="No. The earlier graphs would pile up, and count again in each gradient.",
)
SHARED_GRAPH = Entry(
    Cause.SHARED_GRAPH,
    "Two backward calls share the graph behind {holder}.",
    "If both losses should train all the weights that they reach, add them and call backward once.",
    "If one should not train the shared part, detach {it} where that loss uses it.",
    retain_graph="Yes, on the first call, if both need the shared part and its weights stay as "
    "they are until the second. After `autograd.grad`, a gradient penalty needs "
    "`create_graph=True`.",
)
_ENTRIES = {e.cause: e for e in (CARRIED_STATE, COMPUTED_ONCE, ACCUMULATED_LOSS, SHARED_GRAPH)}
OTHER_HOLDERS = "The same goes for {names}."


def old_graph_finding(
    context: GraphContext,
    old: OldGraph,
    symptom: Symptom,
    events: dict[Label, Call | None],
    *also: str,
    **facts: Any,
) -> Finding:
    is_shared = old.cause is Cause.SHARED_GRAPH
    rows = [*events.items(), (Label.FIRST_USE, old.first_use), (Label.USED_AGAIN, old.use)]
    other_lines = [
        line for line in dict.fromkeys(old.other_holders.values()) if line != old.culprit
    ]
    rows += [(Label.ALSO_KEPT, line) for line in other_lines[:3]]
    what = pictures.HOLDER.format(name=old.holder_name) if old.holder_name else ""
    note = pictures.note(
        what or pictures.OLD, context.line_of(old.reused_node) if is_shared else old.culprit
    )
    return finding(
        ROLLOUT if old.is_rollout else CACHED if old.is_cached else _ENTRIES[old.cause],
        symptom,
        old.culprit,
        OTHER_HOLDERS if old.other_holders else "",
        *also,
        holder=old.holder_name,
        unnamed="one tensor" if is_shared else "A tensor",
        names=list(old.other_holders),
        events=rows,
        certain=old.certain,
        picture=pictures.draw(context, {old.reused_node: note}, old.split),
        **facts,
    )

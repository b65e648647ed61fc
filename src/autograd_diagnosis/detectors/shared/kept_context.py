"""A custom Function that keeps something of one call where another call finds it."""

from autograd_diagnosis.analysis import functions, pictures, source
from autograd_diagnosis.analysis.holders import Holder
from autograd_diagnosis.detectors.base import NOT_NOTICED, Entry, finding
from autograd_diagnosis.graph.internals import sequence_number
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.context import GraphContext, kind_of
from autograd_diagnosis.trace.sites import innermost
from autograd_diagnosis.trace.user_code import Call

KEPT_CONTEXT = Entry(
    Cause.CUSTOM_FUNCTION,
    "{holder} keeps the `ctx` of an earlier call of {function}, and this call's backward read the "
    "tensors saved there.",
    "Save with `ctx.save_for_backward` on each call's own `ctx`, read `ctx.saved_tensors` in "
    "backward, and keep nothing of one call in {holder}, or anywhere else.",
    retain_graph="No. The error goes, and every step gets a gradient from another call's tensors.",
)
CONTEXT_WAS_FREED = "An earlier backward had freed them."


def kept_context_finding(
    context: GraphContext, symptom: Symptom, holder: Holder, read_at: Call | None
) -> Finding:
    old = holder.value
    made = context.made_by(old)
    stored_at = functions.storing_in_forward(context, old, holder)
    stored_at = stored_at or source.storing_call(made, holder.last_names, holder.is_attribute)
    note = pictures.note(pictures.HOLDER.format(name=holder.name), stored_at)
    roots = {"this step": context.roots[0], holder.name: old} if context.roots else None
    return finding(
        KEPT_CONTEXT,
        symptom,
        stored_at or read_at,
        NOT_NOTICED if symptom is Symptom.SILENT else CONTEXT_WAS_FREED,
        holder=holder.name,
        events={Label.SAVED: innermost(made), Label.READ: read_at},
        picture=pictures.draw(context, {old: note}, sequence_number(old) + 1, roots),
        function=kind_of(old),
    )

"""A write into a saved tensor: by an operation, by a Function, or by an early step."""

from typing import Any

import torch

from autograd_diagnosis.analysis import holders, old_graph, pictures, rewrites
from autograd_diagnosis.analysis.old_graph import OldGraph
from autograd_diagnosis.detectors.base import (
    NOT_NOTICED,
    NOT_OVERWRITING,
    Entry,
    finding,
    model_name,
)
from autograd_diagnosis.detectors.shared.old_graph import old_graph_finding
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import Node, Shape, sequence_number
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import BIG_LESSON, Cause, Label, Symptom
from autograd_diagnosis.trace.context import GraphContext
from autograd_diagnosis.trace.history import Write
from autograd_diagnosis.trace.sites import innermost
from autograd_diagnosis.trace.user_code import Call

_OVERWRITTEN = "{node} saved {tensor}, which was overwritten before backward read it."
INPLACE_OP = Entry(
    Cause.INPLACE_OP,
    _OVERWRITTEN,
    "Make a new tensor instead of writing into {written}: use the out-of-place operation, or "
    "`inplace=False` in a layer.",
    "For an assignment to a slice, write into a `.clone()` of {written} that nothing has used yet, "
    "and go on reading from the original.",
    "If a slice is computed from one that was assigned before, collect them in a list, and "
    "`torch.stack` it.",
    retain_graph=NOT_OVERWRITING,
)
OUT_OF_PLACE = INPLACE_OP.with_options("Make a new tensor: `{new_line}`.")
UNSEEN_WRITE = INPLACE_OP.with_summary(
    f"{_OVERWRITTEN} The write was not seen: it came before the watch began, or from TorchScript, "
    "compiled code or another thread. To get its line, run again with the environment variable "
    "PYTORCH_JIT=0 for TorchScript, or TORCHDYNAMO_DISABLE=1 for `torch.compile`."
)
UNCHECKED_WRITE = INPLACE_OP.with_summary(
    f"{_OVERWRITTEN} Under checkpointing and saved-tensor hooks, PyTorch doesn't check for such "
    "writes, so the gradient can be wrong with no error.",
    lesson=BIG_LESSON,
)
WRITE_IN_FUNCTION = Entry(
    Cause.CUSTOM_FUNCTION,
    _OVERWRITTEN,
    "Compute out of place. A Function must never write into a saved tensor or an incoming "
    "gradient.",
    retain_graph=NOT_OVERWRITING,
)
_FORWARD_AGAIN = "Run the forward pass for {loss} again, after this update."
EARLY_STEP = Entry(
    Cause.EARLY_STEP,
    "{node} saved {tensor}, and this update overwrote it while a backward still needed it.",
    _FORWARD_AGAIN,
    "Or, if both losses are for the same weights, call every backward before the update.",
    retain_graph=NOT_OVERWRITING,
)
EARLY_STEP_OF_OTHER_NETWORK = EARLY_STEP.with_options(
    _FORWARD_AGAIN,
    "Or, if that loss is only for `{model}`, move this update after its backward, and make that "
    "`backward(inputs=list({model}.parameters()))`.",
)
WAS_OVERWRITTEN = (
    "In that old graph, {node} saved {tensor}, which has since been overwritten. That write is "
    "not the fault."
)


def overwrite_finding(
    context: GraphContext,
    symptom: Symptom,
    node: Node | None,
    tensor: torch.Tensor | None,
    write: Write | None,
    certain: bool = True,
    shape: Shape | None = None,
    entry: Entry = INPLACE_OP,
) -> Finding:
    """For a write into what `node` saved. The write is innocent if the node is from an old step."""
    written_at = write.site.line if write else None
    events = {Label.SAVED: context.line_of(node) if node else None, Label.OVERWRITTEN: written_at}
    facts: dict[str, Any] = {"tensor": holders.describe(context, tensor, shape)}
    facts["node"] = type(node).__name__ if node else "A node"
    is_noticed = symptom is not Symptom.SILENT or entry is not INPLACE_OP
    unnoticed = "" if is_noticed else NOT_NOTICED
    old = _old_graph(context, node, write) if node else None
    if old and old.cause is not Cause.SHARED_GRAPH:
        also = WAS_OVERWRITTEN, unnoticed
        return old_graph_finding(context, old, symptom, events, *also, **facts)
    if write is None:
        entry = UNSEEN_WRITE
    elif write.site.in_own_function:
        entry = WRITE_IN_FUNCTION
    elif write.is_update and (write.is_step or _is_weight(context, tensor)):
        facts |= early_step_facts(context, write)
        entry = EARLY_STEP_OF_OTHER_NETWORK if facts["model"] else EARLY_STEP
    notes = {node: pictures.note(pictures.OVERWRITTEN, written_at)} if node and write else {}
    return write_finding(
        entry,
        symptom,
        written_at,
        unnoticed,
        events=events | {Label.BACKWARD: innermost(context.now)},
        certain=certain,
        picture=pictures.draw(context, notes, old_before=0),
        **facts,
    )


def write_finding(
    entry: Entry, symptom: Symptom, line: Call | None, *also: str, tensor: str, **details: Any
) -> Finding:
    """With the fix in the line's own words. `tensor` describes what the line writes into."""
    new_line, written = rewrites.out_of_place(line), rewrites.written(line) or tensor
    if new_line and entry.options == INPLACE_OP.options:
        entry = entry.with_options(*OUT_OF_PLACE.options)
    details |= {"tensor": tensor, "new_line": new_line, "written": written}
    return finding(entry, symptom, line, *also, **details)


def early_step_facts(context: GraphContext, update: Write) -> dict[str, str]:
    """The loss's name, and the model in its graph that the update is not for, if there is one."""
    loss = next((h for h in holders.search(context) if h.node in context.roots), None)
    others = [w for w in context.weights if internals.storage_key(w) not in update.storages]
    names = holders.names_of(context, (w for w in others if isinstance(w, torch.nn.Parameter)))
    updated = holders.names_of(
        context, (w for w in context.weights if internals.storage_key(w) in update.storages)
    )
    model = model_name(names, "")
    is_apart = update.is_step and not any(
        name.startswith((f"{model}.", f"{model}[")) for name in updated
    )
    return {"loss": f"`{loss.name}`" if loss else "the later loss", "model": model * is_apart}


def _old_graph(context: GraphContext, node: Node, write: Write | None) -> OldGraph | None:
    number, history = sequence_number(node), context.history
    before = [b for b in history.backwards if write is None or b.step < write.step]
    later = (b for b in before if b.sequence_nr > number)
    through = [b for b in later if b.passed is None or number in b.passed]
    if through:
        return old_graph.explain(context, node, through[-1])
    if before and write and write.is_update:
        return old_graph.explain(context, node, before[-1])
    if number < history.first_nr and write is None and context.origins:
        return old_graph.explain(context, node, None)
    return None


def _is_weight(context: GraphContext, tensor: torch.Tensor | None) -> bool:
    if tensor is None:
        return True
    named = (h.value for h in holders.search(context) if isinstance(h.value, torch.nn.Parameter))
    return internals.storage_key(tensor) in map(internals.storage_key, (*context.weights, *named))

"""In a notebook: a tensor or a model from before the fix, which keeps the error coming."""

import ast
from collections.abc import Iterator

import torch

from autograd_diagnosis.analysis import cells, holders, old_holders, pictures, source
from autograd_diagnosis.analysis.holders import Holder
from autograd_diagnosis.analysis.weight_log import WeightLog
from autograd_diagnosis.detectors.base import Detector, Entry, finding
from autograd_diagnosis.detectors.shared.old_graph import OTHER_HOLDERS
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import Message, sequence_number
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.context import GraphContext
from autograd_diagnosis.trace.events import ErrorRaised
from autograd_diagnosis.trace.user_code import Call

_ALREADY_FREED = "No. The old graph is already freed."
LEFT_FROM_FAILED_RUN = Entry(
    Cause.LEFTOVER,
    "{holder} is left over from an earlier run that failed, and still holds that run's graph.",
    "Run {cells} again, and then this cell. If the error comes back, the report names its cause.",
    "Or, if it is a state that goes from step to step, replace {every} with its `.detach()` once, "
    "before the loop. That keeps the weights as they are.",
    retain_graph=_ALREADY_FREED,
)
LOSS_ALREADY_USED = Entry(
    Cause.LEFTOVER,
    "This loss is left over from an earlier forward pass, whose graph backward has freed.",
    "Run the forward pass again, in {cells}, and then this cell.",
    lesson="01_what_backward_needs",
    retain_graph=_ALREADY_FREED,
)
OLD_CLASS = Entry(
    Cause.LEFTOVER,
    "{holder} was built before the class `{name}` was edited, and runs the old code.",
    "Run {cells} again to build it anew, and the cell that makes its optimizer.",
    retain_graph=_ALREADY_FREED,
)
SOME_CELL = "the cell that makes it"

_SYMPTOMS = {
    Message.FREED: Symptom.SECOND_BACKWARD,
    Message.OVERWRITTEN: Symptom.INPLACE,
    Message.NO_GRAD_FN: Symptom.NO_GRAD_FN,
    Message.LEAF_WRITE: Symptom.LEAF_INPLACE,
    Message.VIEW_WRITE: Symptom.VIEW_INPLACE,
    Message.LEGACY_FUNCTION: Symptom.LEGACY_FUNCTION,
}


class LeftoverDetector(Detector):
    def explain(self, event: ErrorRaised) -> Finding | None:
        if event.message not in _SYMPTOMS or not cells.shell():
            return None
        context, symptom = event.context, _SYMPTOMS[event.message]
        found = _old_class(context, symptom)
        if event.message is Message.FREED:
            found = found or _loss_already_used(context)
        if event.message in (Message.FREED, Message.OVERWRITTEN):
            found = found or _left_from_failed_run(context, symptom, self.log)
        return found


def _old_class(context: GraphContext, symptom: Symptom) -> Finding | None:
    ran = [site.stack for site in context.sites if site.last_run >= context.history.run_start]
    calls = {call for stack in (*ran, context.now) for call in stack}
    calls.update(map(context.code.call_of, context.frames))
    for holder in holders.search(context, torch.nn.Module):
        for kind in dict.fromkeys(map(type, torch.nn.Module.modules(holder.value))):
            files = {call.file for call in _edited_methods(context, kind)}
            if holder.path[0] != "self" and any(call.file in files for call in calls):
                built = _last_assignment(holder.path[0], ())
                return finding(
                    OLD_CLASS,
                    symptom,
                    built,
                    holder=holder.name,
                    name=kind.__name__,
                    cells=built.file.name if built else SOME_CELL,
                )
    return None


def _edited_methods(context: GraphContext, kind: type) -> Iterator[Call]:
    """The methods that the class which now goes by this one's name has changed."""
    namespace = cells.shell().user_ns
    newer = namespace.get(kind.__name__) if kind.__module__ == "__main__" else None
    for name, method in vars(kind).items() if isinstance(newer, type) and newer is not kind else ():
        code, new = (
            getattr(version, "__code__", None) for version in (method, getattr(newer, name, None))
        )
        if code and (not new or code.replace(co_firstlineno=1) != new.replace(co_firstlineno=1)):
            yield context.code.call_in(code, namespace, code.co_firstlineno)


def _loss_already_used(context: GraphContext) -> Finding | None:
    start, history = context.history.run_start, context.history
    is_first_call = not history.backwards or history.backwards[-1].step < history.run_start_step
    if not context.roots or sequence_number(context.roots[0]) >= start or not is_first_call:
        return None
    numbers = frozenset(map(sequence_number, context.roots))
    earlier = [backward for backward in history.backwards if backward.roots == numbers]
    if not earlier and min(numbers) >= history.first_nr:
        if not any(min(numbers) in failed for failed in history.failed_runs):
            return None
    made = [context.made_by(node) for node in reversed(context.nodes)]
    names = dict.fromkeys(cells.name_of(stack[0].file) for stack in made if stack)
    holder = next((h for h in holders.search(context) if h.node == context.roots[0]), None)
    computed = made[-1][0] if made[-1] else _last_assignment(holder.path[0] if holder else "", ())
    return finding(
        LOSS_ALREADY_USED,
        Symptom.SECOND_BACKWARD,
        computed,
        holder=holder.name if holder else None,
        events={Label.FREED: earlier[0].site.line if earlier else None},
        picture=pictures.draw(context),
        cells=" and ".join(names) or (computed.file.name if computed else SOME_CELL),
    )


def _left_from_failed_run(
    context: GraphContext, symptom: Symptom, log: WeightLog
) -> Finding | None:
    """The old tensor was made in a run that failed, by a line that is still in the running cell."""
    start, failed = context.history.run_start, context.history.failed_runs
    old = [n for n in context.nodes if any(sequence_number(n) in run for run in failed)]
    spoilt = (n for n in old if any(s.state != "saved" for s in internals.saved_slots(n)))
    if not (stale := next(spoilt, None)) or not context.now:
        return None
    reused_node, holder = old_holders.best_reused_node(
        context, old_holders.reused_nodes(context, stale, start), skip=1
    )
    made, running = context.made_by(reused_node), context.now[0].file
    lines = {line.strip() for line in running.lines}
    earlier = {line.strip() for line in made[0].file.lines} if made else set()
    if not made or (made[0].text not in lines and 2 * len(lines & earlier) <= len(earlier)):
        return None
    name = holder.name if holder else source.updates_itself(made[-1])
    root = holder.path[0] if holder else name
    setting = _last_assignment(root, lines | earlier) if root else None
    others = old_holders.other_holders(context, start, 1, holder) if holder else {}
    note = pictures.HOLDER.format(name=name) if name else pictures.OLD
    return finding(
        LEFT_FROM_FAILED_RUN,
        symptom,
        setting,
        OTHER_HOLDERS if others else "",
        holder=name,
        names=list(others),
        picture=pictures.draw(context, {reused_node: note}, start),
        cells=_cells_to_run(setting, holder, log),
    )


def _cells_to_run(setting: Call | None, holder: Holder | None, log: WeightLog) -> str:
    """A model that is built anew needs a new optimizer too."""
    if setting is None:
        return SOME_CELL
    model = holder.objects[0] if holder and holders.is_module(holder.objects[0]) else None
    weights = map(log.of, torch.nn.Module.parameters(model)) if model is not None else ()
    sites = {o.made_at: None for weight in weights for o in weight.optimizers if o.alive()}
    made = (cells.name_of(site.stack[0].file) for site in sites if site and site.stack)
    return " and ".join(dict.fromkeys([setting.file.name, *made]))


def _last_assignment(name: str, other_than: set[str] | tuple[()]) -> Call | None:
    """The latest line of a cell that sets a global variable to a new value."""
    for cell in reversed(cells.cells()):
        for call in source.assignments(cell, {name}):
            around = source.enclosing(call)
            is_global = not any(isinstance(loop, ast.FunctionDef | ast.ClassDef) for loop in around)
            is_new = name in source.variables_set(around[-1]) and not source.updates_itself(call)
            if is_global and is_new and call.text not in other_than:
                return call
    return None

"""Why a program uses an old graph: as state, as a cache, in a total, or for a second loss."""

import ast
from typing import Any

from autograd_diagnosis.analysis import holders, source
from autograd_diagnosis.analysis.holders import Holder
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import Node, sequence_number
from autograd_diagnosis.report.catalogue import Cause
from autograd_diagnosis.trace.context import GraphContext, inputs_of, kind_of, leaves
from autograd_diagnosis.trace.history import Backward
from autograd_diagnosis.trace.sites import Stack, shared_depth

_GATHERING = {"Add", "Sum", "Mean", "Stack", "Cat", "Unsqueeze", "Squeeze", "View", "Clone"}
_GATHERING |= {"CopySlices", "Copy", "ToCopy", "Select", "Slice"}


def find_cause(
    context: GraphContext,
    reused_node: Node,
    earlier: Backward,
    split: int,
    looped: bool,
    remade: bool,
    renewed: bool,
    holder: Holder | None,
    use: Stack,
) -> Cause:
    """`remade`: the node's line ran again. `renewed`: that, or its holder has a newer tensor."""
    now, number = context.now, sequence_number(reused_node)
    if reused_node in context.roots and number not in earlier.roots:
        return Cause.SHARED_GRAPH
    updated = context.history.updated_after(earlier, {*map(internals.storage_key, context.weights)})
    is_total = only_adds(context, reused_node)
    new = [node for node in context.nodes if sequence_number(node) >= split]
    heads = {internals.storage_key(w) for node in new for w in leaves(inputs_of(node))}
    if not looped and not _is_next_step(context, reused_node, earlier, updated):
        # A total's variable has gone on to the new sum.
        if is_total and heads and all(h.node != reused_node for h in holders.search(context)):
            return Cause.ACCUMULATED_LOSS
        if not (remade and holder and holder.is_attribute):
            return Cause.SHARED_GRAPH
    if looped and not renewed and is_cached(context, reused_node, use):
        return Cause.COMPUTED_ONCE
    # A loop that gives each turn weights of its own goes through heads or layers, not steps.
    if heads and earlier.weights and heads.isdisjoint(earlier.weights):
        if not renewed or earlier.site.stack == now:
            return Cause.SHARED_GRAPH
    if renewed:
        return Cause.ACCUMULATED_LOSS if is_total else Cause.CARRIED_STATE
    if earlier.passed is not None and number not in earlier.passed:
        return Cause.SHARED_GRAPH
    if _picks_one_loss(reused_node, new):
        return Cause.SHARED_GRAPH
    if updated:
        # With weights still waiting and no new layer, the loop goes through optimizers.
        is_shared = not heads and _awaits_update(context, earlier, split)
    else:
        # Until an update, both causes run alike. The loop only chooses which line to blame.
        on_a_model = holder and any(map(holders.is_module, holder.objects))
        lasts = on_a_model or _in_steps(context.made_by(reused_node), now)
        is_shared = reused_node in context.roots or not lasts
    return Cause.SHARED_GRAPH if is_shared else Cause.COMPUTED_ONCE


def _in_steps(made: Stack, now: Stack) -> bool:
    """Whether a loop around backward, and not around the tensor's line, goes through steps."""
    depth = shared_depth(made, now)
    around_both = source.loops(made[depth]) if depth < len(made) else []
    loops = [loop for call in now[depth:] for loop in source.loops(call) if loop not in around_both]

    def steps(code: ast.AST) -> bool:
        calls = (node.func for node in ast.walk(code) if isinstance(node, ast.Call))
        return any(getattr(function, "attr", "") == "step" for function in calls)

    def repeats_itself(loop: Any) -> bool:
        used = set().union(*map(source.names, loop.body))
        return not source.names(getattr(loop, "target", None)) & used

    if any(source.first_call(call, steps) for call in now):
        return any(map(steps, loops))
    return any(map(repeats_itself, loops))


def _picks_one_loss(reused_node: Node, new: list[Node]) -> bool:
    """Whether each backward starts from one item of the old tensor, as for a Jacobian."""
    picks = any(kind_of(node) in ("Select", "Slice", "Unbind") for node in (reused_node, *new))
    return picks and all(map(is_gathering, new))


def _awaits_update(context: GraphContext, earlier: Backward, split: int) -> bool:
    """Whether the old graph has a weight that is to learn, and has not been updated since."""
    old_nodes = (node for node in context.nodes if sequence_number(node) < split)
    old = [weight for node in old_nodes for weight in leaves(inputs_of(node))]
    optimized = {id(h.value) for h in holders.search(context) if holders.is_in_optimizer(h)}
    if not optimized.isdisjoint(map(id, context.weights)):
        old = [weight for weight in old if id(weight) in optimized]
    storages = set(map(internals.storage_key, old))
    return not all(context.history.updated_after(earlier, {storage}) for storage in storages)


def is_cached(context: GraphContext, reused_node: Node, use: Stack) -> bool:
    """Whether the call that made the node has been made again, and took the old result."""
    made = context.made_by(reused_node)
    return shared_depth(made, use) > shared_depth(made, context.now) and made != use


def guess_cause(context: GraphContext, reused_node: Node, holder: Holder | None) -> Cause:
    if reused_node in context.roots:
        return Cause.SHARED_GRAPH
    if holder and holder.node == reused_node:
        return Cause.COMPUTED_ONCE
    is_total = only_adds(context, reused_node) and internals.makes_one_number(reused_node)
    return Cause.ACCUMULATED_LOSS if is_total else Cause.CARRIED_STATE


def _is_next_step(
    context: GraphContext, reused_node: Node, earlier: Backward, updated: bool
) -> bool:
    """Whether a step has passed, although the two backward calls stand in source order."""
    number, now, then = sequence_number(reused_node), context.now, earlier.site.stack
    if any(b.site.stack == now and b.sequence_nr > number for b in context.history.backwards):
        return True
    if not updated or reused_node in context.roots:
        return False
    other_cell = bool(then and now) and then[0].file != now[0].file
    loss_now, loss_then = context.made_by(context.roots[0])[-1:], earlier.loss_made_by[-1:]
    same_text = place_of(loss_now, 0) == place_of(loss_then, 0)
    return other_cell or (same_text and place_of(then[-1:], 0) == place_of(now[-1:], 0))


def is_gathering(node: Node) -> bool:
    """Whether the node only collects, moves or scales numbers, as a total of losses does."""
    if kind_of(node) in ("Mul", "Div"):
        return len(inputs_of(node)) == 1 and internals.makes_one_number(node)
    return kind_of(node) in _GATHERING


def only_adds(context: GraphContext, reused_node: Node) -> bool:
    """Whether the reused node's tensor is only added and scaled on its way to the loss."""
    others = [
        node for node in context.downstream([reused_node]) - {reused_node} if not is_gathering(node)
    ]
    # A running total may also be negated, or have its root taken.
    is_total = kind_of(reused_node) in ("Add", "Sub", "Rsub") and internals.makes_one_number(
        reused_node
    )
    return all(
        is_total and internals.makes_one_number(n) and (kind_of(n) == "Sub" or not inputs_of(n)[1:])
        for n in others
    )


def ran_since(context: GraphContext, made: Stack, skip: int, number: int) -> bool:
    place = place_of(made, skip)
    later = (s.stack[: s.function_depth] for s in context.sites if s.last_run >= number)
    return bool(made) and any(place_of(stack, skip) == place for stack in later)


def place_of(stack: Stack, skip: int) -> tuple[object, ...]:
    """What two stacks have in common when they are the same code, perhaps written out twice."""
    calls = stack[min(skip, len(stack) - 1) :]
    return calls if skip == 0 and len(stack) > 1 else tuple(call.text or call for call in calls)

"""Questions about a custom `torch.autograd.Function`, asked of its node, which is its `ctx`."""

import ast
import inspect
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from autograd_diagnosis.analysis import source
from autograd_diagnosis.analysis.holders import Holder
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import Node
from autograd_diagnosis.trace.context import GraphContext
from autograd_diagnosis.trace.following import BackwardFollower
from autograd_diagnosis.trace.operations import tensors_in
from autograd_diagnosis.trace.user_code import FUNCTION_FILE, USER, Call


def method(context: GraphContext, node: Node, *names: str) -> Call | None:
    """The last line of the first of these methods that the user wrote for the node's Function."""
    for name in names:
        function: Any = getattr(internals.function_of(node), name, None)
        function = function and inspect.unwrap(function)
        code = getattr(function, "__code__", None)
        if code and context.code[code.co_filename] == USER:
            last = max(line or 0 for *_, line in code.co_lines())
            return context.code.call_in(code, function.__globals__, last)
    return None


def own_nodes(context: GraphContext) -> list[Node]:
    """The nodes whose backward the user wrote."""
    examples = {type(node): node for node in context.nodes}
    own = {kind for kind, node in examples.items() if method(context, node, "backward")}
    return [node for node in context.nodes if type(node) in own] if own else []


def running_backward(context: GraphContext) -> tuple[Node | None, Call | None]:
    """The `ctx` whose backward, written by the user, is among the frames, and its line there."""
    frames = context.all_frames
    for index, frame in enumerate(frames):
        if (frame.f_code.co_filename, frame.f_code.co_name) == (FUNCTION_FILE, "apply"):
            called = context.code.own(frames[index + 1 :][:3])
            if called and called[0].f_code.co_name in ("backward", "vjp"):
                return frame.f_locals.get("self"), context.code.call_of(called[0])
    return None, None


def attributes(node: Node) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that are kept on a `ctx` without `save_for_backward`."""
    for name, value in list(getattr(node, "__dict__", {}).items()):
        yield from ((name, tensor) for tensor in tensors_in(value))


def return_line(backward: Call) -> Call:
    returns = [line for line in source.scope(backward) if isinstance(line, ast.Return)]
    return backward._replace(line=returns[-1].lineno) if returns else backward


def def_line(method: Call) -> Call:
    definitions = [
        outer for outer in source.enclosing(method) if isinstance(outer, ast.FunctionDef)
    ]
    return method._replace(line=definitions[-1].lineno) if definitions else method


def follow_backward(node: Node) -> BackwardFollower:
    kept = (*internals.saved_tensors(node), *attributes(node))
    return BackwardFollower(node, [tensor for _, tensor in kept])


def incoming_gradients(frames: Iterable[FrameType]) -> Iterator[torch.Tensor]:
    """Of the innermost Function whose backward is running. `frames` come innermost first."""
    caller = next((frame for frame in frames if frame.f_code.co_filename == FUNCTION_FILE), None)
    return tensors_in(caller.f_locals.get("args") if caller else None)


def unrecorded_backward(context: GraphContext) -> Call | None:
    """For a gradient with no graph in spite of `create_graph`: the line of a Function to blame."""
    leaving = {"numpy", "detach", "data", "item"}
    backwards = [*filter(None, (method(context, node, "backward") for node in own_nodes(context)))]
    lines = (source.first_call(one, lambda s: source.names(s) & leaving) for one in backwards)
    return next(filter(None, lines), None) or next(map(return_line, backwards), None)


def assignment_to_ctx(context: GraphContext, node: Node, name: str) -> Call | None:
    forward = method(context, node, "setup_context", "forward")
    return forward and source.first_call(
        forward, lambda s: name in source.stored_names(s) and f".{name}" in ast.unparse(s)
    )


def storing_in_forward(context: GraphContext, node: Node, holder: Holder) -> Call | None:
    """The line of the node's own Function that puts something into this holder."""
    forward = method(context, node, "setup_context", "forward")
    shared = _declared_shared(forward) if forward else set()

    def stores(statement: ast.stmt) -> set[str]:
        local = source.variables_set(statement) - shared
        return (source.stored_names(statement) - local) & holder.last_names

    return forward and source.first_call(forward, stores)


def storing_outside_ctx(context: GraphContext, node: Node) -> Call | None:
    """A line of forward that stores, outside `ctx`, something that backward reads."""
    forward, backward = method(context, node, "forward"), method(context, node, "backward")
    if not forward or not backward:
        return None
    read = set().union(*map(source.names, source.scope(backward)))
    code = inspect.unwrap(internals.function_of(node).forward).__code__  # type: ignore[union-attr]
    own = {*code.co_varnames, *vars(node)} - _declared_shared(forward)

    def stores(statement: ast.stmt) -> set[str]:
        targets = [t for t in getattr(statement, "targets", ()) if isinstance(t, ast.Attribute)]
        on_others = {t.attr for t in targets if ast.unparse(t.value) != code.co_varnames[0]}
        return (source.stored_names(statement) - own | on_others) & read

    return source.first_call(forward, stores)


def _declared_shared(call: Call) -> set[str]:
    declared = (line for line in source.scope(call) if isinstance(line, ast.Global | ast.Nonlocal))
    return {name for declaration in declared for name in declaration.names}

"""Questions about the text of the user's code. Without the source, each has an empty answer.

Names are only ever matched with each other, to follow a value. None has a meaning of its own.
"""

import ast
import re
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache

from autograd_diagnosis.trace.sites import Stack
from autograd_diagnosis.trace.user_code import Call, SourceFile

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_STORING = re.compile(r"append(left)?|extend|insert|add|put|push|update|setdefault|\w+_")
_NO_GRAD = re.compile(r"\b(no_grad|inference_mode|set_grad_enabled)\b")


@lru_cache(maxsize=4096)
def enclosing(call: Call) -> tuple[ast.stmt, ...]:
    """The statements that cover the line, outermost first."""

    def covering(tree: ast.AST) -> Iterator[ast.stmt]:
        for node in _children(tree):
            if node.lineno <= call.line <= (node.end_lineno or 0):
                yield from (node, *covering(node))

    return tuple(covering(_parse(call.file)))


def statement(call: Call) -> ast.AST | None:
    """The simple statement on the line, or the header of the compound one."""
    covering = enclosing(call)
    if not covering:
        return None
    found = covering[-1]
    return getattr(found, "iter", None) or getattr(found, "test", None) or found


@lru_cache(maxsize=1024)
def scope(call: Call) -> tuple[ast.stmt, ...]:
    """Every statement of the function around the line, or of its file, in order."""
    functions = [node for node in enclosing(call) if isinstance(node, _FUNCTIONS)]
    tree = functions[-1] if functions else _parse(call.file)
    return tuple(_statements(tree, into_functions=False))


def names(node: ast.AST | None) -> set[str]:
    """The variables, attributes and string keys that appear in the code."""
    found = set()
    for part in ast.walk(node) if node else ():
        if isinstance(part, ast.Name):
            found.add(part.id)
        elif isinstance(part, ast.Attribute):
            found.add(part.attr)
        elif isinstance(part, ast.Constant) and isinstance(part.value, str):
            found.add(part.value)
    return found - {"self"}


def stored_names(node: ast.AST | None) -> set[str]:
    """The names that a statement assigns to, appends to or writes into."""
    if isinstance(node, ast.Assign):
        return set().union(*map(_target_names, node.targets))
    if isinstance(node, ast.AugAssign | ast.AnnAssign):
        return _target_names(node.target)
    found: set[str] = set()
    for call in ast.walk(node) if isinstance(node, ast.Expr) else ():
        if not isinstance(call, ast.Call):
            continue
        method = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        if method in ("register_buffer", "setattr"):
            found.update(*(names(arg) for arg in call.args[:2] if isinstance(arg, ast.Constant)))
        elif isinstance(call.func, ast.Attribute) and _STORING.fullmatch(method):
            owner = call.func.value
            found |= set() if isinstance(owner, ast.Call) else _target_names(owner)
    return found


def updates_itself(call: Call) -> str | None:
    """The `total` of a statement like `total += x` or `total = total + x`."""
    node = statement(call)
    if isinstance(node, ast.Assign):
        parts = (part for target in node.targets for part in getattr(target, "elts", [target]))
        return next((ast.unparse(p) for p in parts if _target_names(p) & names(node.value)), None)
    return ast.unparse(node.target) if isinstance(node, ast.AugAssign) else None


def read_names(stack: Stack) -> set[str]:
    """The names that the statements of a stack read."""
    found: set[str] = set()
    for node in map(statement, stack):
        found |= names(node.value if isinstance(node, ast.Assign) else node)
    return found


def aliased_names(stack: Stack) -> set[str]:
    """What the stack's statements read, and what they read under another name: `old = kept[0]`."""
    found = read_names(stack)
    for call in stack:
        for node in reversed(scope(call)):
            value = getattr(node, "value", None) or getattr(node, "iter", None)
            bound = names(node.target) if isinstance(node, ast.For) else stored_names(node)
            if node.lineno < call.line and bound & found and not isinstance(node, ast.Expr):
                found |= names(value)
    return found


def assigned_before(call: Call) -> set[str]:
    """The variables that are set anew before each run of the line, and so hold nothing for long."""
    earlier: list[ast.stmt] = []
    is_repeated = False
    for block in enclosing(call):
        if isinstance(block, (*_FUNCTIONS, ast.For, ast.While)):
            earlier, is_repeated = [], True
        earlier += [n for n in getattr(block, "body", ()) if is_repeated and n.lineno < call.line]
    return set().union(*map(variables_set, earlier))


@lru_cache(maxsize=1024)
def renewed_by_loop(call: Call) -> set[str]:
    """The loop variables, and those that the innermost loop sets without reading them first."""
    found = {
        name for node in scope(call) if isinstance(node, ast.For) for name in names(node.target)
    }
    for loop in loops(call)[-1:]:
        for node in _statements(loop, into_functions=False):
            if isinstance(node, ast.Assign):
                found |= variables_set(node) - names(node.value)
    return found


def variables_set(node: ast.stmt) -> set[str]:
    """The plain variables that a statement assigns, as `x` in `x = ctx.x`."""
    parts = (part for target in getattr(node, "targets", ()) for part in ast.walk(target))
    return {p.id for p in parts if isinstance(p, ast.Name) and isinstance(p.ctx, ast.Store)}


def storing_call(stack: Stack, holder_names: set[str], is_attribute: bool) -> Call | None:
    """The line that puts the value, which this stack computed, under one of the names."""
    found = []
    for call in reversed(stack) if is_attribute else stack:
        # A loop over a tensor makes its rows.
        loop = next((loop for loop in loops(call) if loop.lineno == call.line), None)
        carriers = stored_names(statement(call)) or names(getattr(loop, "target", None))
        if carriers & holder_names:
            found.append(call)
        for later in scope(call) if carriers else ():
            if later.lineno > call.line and _passed_on(getattr(later, "value", None)) & carriers:
                if stored_names(later) & holder_names:
                    found.append(call._replace(line=later.lineno))
                elif isinstance(getattr(later, "value", None), ast.Attribute | ast.Subscript):
                    carriers = carriers | variables_set(later)  # As in `loss = output.loss`.
    found.sort(key=lambda call: -len(stored_names(statement(call)) & holder_names))
    if is_attribute:
        found.sort(key=lambda call: not any(f".{name}" in call.text for name in holder_names))
    return found[0] if found else None


def first_call(near: Call, wanted: Callable[[ast.stmt], object]) -> Call | None:
    """The first simple statement, in the function around `near`, that is as wanted."""
    simple = (node for node in scope(near) if not hasattr(node, "body"))
    return next((near._replace(line=node.lineno) for node in simple if wanted(node)), None)


def writes_into(file: SourceFile, wanted: set[str]) -> list[Call]:
    """The lines of a file that write into an array of one of these names. Set-up comes last."""
    found = []
    for node in _statements(_parse(file)):
        targets = [t for t in getattr(node, "targets", ()) if isinstance(t, ast.Subscript)]
        written = stored_names(node) if targets or isinstance(node, ast.AugAssign) else set()
        value = getattr(node, "value", None)
        if isinstance(value, ast.Call):
            written |= {n for word in value.keywords if word.arg == "out" for n in names(word)}
            if names(value.func) & {"fill", "copyto", "shuffle", "sort"}:
                written |= names(value.func) | names(next(iter(value.args), None))
        if written & wanted:
            around = enclosing(Call(file, node.lineno, ""))
            function = next((f.name for f in around[::-1] if isinstance(f, _FUNCTIONS)), "")
            found.append(Call(file, node.lineno, function))
    return sorted(found, key=lambda c: c.function in ("__init__", "reset", "") and not loops(c))


def assignments(file: SourceFile, wanted: set[str]) -> list[Call]:
    assigning = (node for node in _statements(_parse(file)) if isinstance(node, ast.Assign))
    return [Call(file, node.lineno, "") for node in assigning if stored_names(node) & wanted]


def receiving_call(stack: Stack) -> Call | None:
    """The innermost line that does more than hand the value back, or else the last to do that."""
    for call in reversed(stack):
        if not isinstance(statement(call), ast.Return) and call.function != "<lambda>":
            return call
    return stack[0] if stack else None


def loops(call: Call) -> list[ast.stmt]:
    """The loops around the line, within its function, outermost first."""
    found: list[ast.stmt] = []
    for node in enclosing(call):
        if isinstance(node, _FUNCTIONS):
            found = []
        elif isinstance(node, ast.For | ast.While):
            found.append(node)
    return found


def no_grad_call(stack: Stack) -> Call | None:
    """The innermost `with` or decorator on the stack that turns recording off."""
    for call in reversed(stack):
        for node in reversed(enclosing(call)):
            switches = getattr(node, "decorator_list", None) or [
                item.context_expr for item in getattr(node, "items", ())
            ]
            for switch in switches:
                if "enable_grad" in names(switch):
                    return None
                if _NO_GRAD.search(ast.unparse(switch)):
                    return call._replace(line=switch.lineno)
            if isinstance(node, _FUNCTIONS):
                break
    return None


def _passed_on(value: ast.AST | None) -> set[str]:
    """The names whose graph an expression keeps. Each item of a record is judged by itself."""
    if isinstance(value, ast.Call) and len(value.args) == 1 and not value.keywords:
        value = (
            value.args[0] if isinstance(value.args[0], ast.Dict | ast.Tuple | ast.List) else value
        )
    items = getattr(value, "elts", None) or (
        value.values if isinstance(value, ast.Dict) else [value]
    )
    return set().union(*(found for found in map(names, items) if not found & {"detach", "item"}))


def _target_names(target: ast.AST) -> set[str]:
    if isinstance(target, ast.Tuple | ast.List):
        return set().union(*map(_target_names, target.elts))
    if isinstance(target, ast.Subscript):
        key = names(target.slice) if isinstance(target.slice, ast.Constant) else set()
        return _target_names(target.value) | key
    return {target.attr} if isinstance(target, ast.Attribute) else names(target)


def _children(tree: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(tree):
        if isinstance(child, ast.stmt):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _children(child)


def _statements(tree: ast.AST, into_functions: bool = True) -> Iterator[ast.stmt]:
    for child in _children(tree):
        yield child
        if into_functions or not isinstance(child, _FUNCTIONS):
            yield from _statements(child, into_functions)


@lru_cache(maxsize=64)
def _parse(file: SourceFile) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse("".join(file.lines))
        except (SyntaxError, ValueError, RecursionError):
            return ast.parse("")

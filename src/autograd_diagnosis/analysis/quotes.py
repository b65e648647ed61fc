"""The program's own words, for the gaps in a fix. They never decide a verdict.

An `operation` is PyTorch's name for one. Where the line doesn't show it, the quote is empty.
"""

import ast
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any

from autograd_diagnosis.analysis import source
from autograd_diagnosis.trace.sites import Site
from autograd_diagnosis.trace.user_code import Call

_LONGEST = 60
_OPERATORS = {ast.Div: "div", ast.Pow: "pow", ast.Mult: "mul", ast.MatMult: "mm"}


def call(line: Call | None, operation: str) -> str:
    """As in "`loss.backward()`"."""
    return _either(f"`{ast.unparse(node)}`" for node in _uses(line, operation))


def operand(line: Call | None, operation: str) -> str:
    """What the operation is given, as in "`p`" for `p.log()`. Of a division, the divisor."""
    return _either(map(_operand, _uses(line, operation)))


def target(line: Call | None) -> str:
    """What the line assigns to."""
    targets = getattr(line and source.statement(line), "targets", ())
    return _either(f"`{ast.unparse(part)}`" for part in targets)


def backward(sites: Iterable[Site]) -> str:
    """The call of backward, if these are all on one line."""
    lines = {site.line for site in sites}
    return (len(lines) == 1 and call(lines.pop(), "backward")) or "`backward()`"


def _uses(line: Call | None, operation: str) -> Iterator[Any]:
    statement = line and source.statement(line)
    for node in ast.walk(statement) if statement else ():
        if isinstance(node, ast.Call):
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        elif isinstance(node, ast.BinOp | ast.AugAssign):
            name = "" if _is_harmless(node) else _OPERATORS.get(type(node.op), "")
        else:
            continue
        # A node's name has no underscores, and an in-place method has one more.
        if name and name.replace("_", "") == operation.replace("_", ""):
            yield node


def _is_harmless(node: ast.BinOp | ast.AugAssign) -> bool:
    """Scaling by a plain number, or a whole power, is defined everywhere."""
    left, right = (getattr(side, "value", None) for side in _sides(node))
    if isinstance(node.op, ast.Pow):
        return isinstance(right, int)
    return isinstance(right, Real) or (isinstance(node.op, ast.Mult) and isinstance(left, Real))


def _sides(node: ast.BinOp | ast.AugAssign) -> tuple[ast.expr, ast.expr]:
    return (node.left, node.right) if isinstance(node, ast.BinOp) else (node.target, node.value)


def _operand(node: ast.Call | ast.BinOp | ast.AugAssign) -> str:
    if not isinstance(node, ast.Call):
        left, right = _sides(node)
        return f"`{ast.unparse({ast.Div: right, ast.Pow: left}.get(type(node.op), node))}`"
    given = [part for part in node.args if source.names(part)]
    if not given and isinstance(node.func, ast.Attribute):
        return f"`{ast.unparse(node.func.value)}`"
    # Of any other `a`, `a.f(b)` could be a tensor's method as well as a module's function.
    owner = ast.unparse(node.func).rpartition(".")[0].partition(".")[0]
    if len(given) == 1 and owner in ("", "torch", "nn", "F"):
        return f"`{ast.unparse(given[0])}`"
    return f"the input of `{ast.unparse(node)}`"


def _either(quotes: Iterable[str]) -> str:
    """The run tells the line, and not which of two such operations on it."""
    text = " or ".join(dict.fromkeys(quotes))
    return text if len(text) <= _LONGEST else ""

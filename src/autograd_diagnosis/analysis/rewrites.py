"""A line that writes in place: what it writes into, and the same line with a new tensor."""

import ast
import re

import torch

from autograd_diagnosis.analysis import source
from autograd_diagnosis.trace.user_code import Call

_LONGEST = 80
_METHODS = "|".join(name for name in dir(torch.Tensor) if hasattr(torch.Tensor, f"{name}_"))
# Neither `torch.relu_(h)` nor `h.data += x` has a variable that could take the new tensor.
_VARIABLE = r"(?!torch\.|F\.|nn\.|.*\.data\b)([\w.]+)"
_EDITS = {
    rf"^{_VARIABLE} ([-+*/]|\*\*)= (.*)": r"\1 = \1 \2 (\3)",
    rf"^{_VARIABLE}\.({_METHODS})_\(": r"\1 = \1.\2(",
    rf"^{_VARIABLE}( = \1\b.*\.(?:{_METHODS}))_\(": r"\1\2(",
    rf"^{_VARIABLE}( = .*\binplace=)True": r"\1\2False",
}
_WRITE = re.compile(r"\w_\(|inplace=True")


def out_of_place(line: Call | None) -> str:
    """As in `h = h + x` for `h += x`. Empty unless one plain edit leaves no write on the line."""
    text = _text(line)
    for pattern, replacement in _EDITS.items():
        new = re.sub(pattern, replacement, text)
        if new != text and not _WRITE.search(new) and len(new) <= _LONGEST:
            return ast.unparse(ast.parse(new))  # which drops needless parentheses
    return ""


def written(line: Call | None) -> str:
    """As in "`h`" for `h[0] = x`, `h.data += x` or `h.relu_()`. Empty if the line shows none."""
    found = re.match(r"(?!torch\.|F\.|nn\.)([\w.]+?)(\.data)?(\[| \S+= |\.\w+_\()", _text(line))
    return f"`{found[1]}`" if found else ""


def _text(line: Call | None) -> str:
    statement = source.statement(line) if line else None
    is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr)
    return ast.unparse(statement) if statement and is_simple else ""

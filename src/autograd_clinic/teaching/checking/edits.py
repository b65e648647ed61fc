"""What an answer changes in the starter, whatever its comments and layout."""

import ast
import linecache
import re
from difflib import SequenceMatcher

from autograd_clinic.teaching.checking.exercise import Exercise, Namespace, own_cells


def text_of_answer(exercise: Exercise, namespace: Namespace) -> str:
    return "\n".join("".join(linecache.getlines(cell)) for cell in own_cells(exercise, namespace))


def edit_of(starter: str, code: str) -> set[tuple[int, str]] | None:
    """Each removed or added line, with its place in the starter. None if it isn't Python."""
    try:
        old, new = (ast.unparse(ast.parse(text)).splitlines() for text in (starter, code))
    except SyntaxError:
        return None
    edit, matcher = set(), SequenceMatcher(None, old, new, autojunk=False)
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        if tag != "equal":
            edit |= {(place, "") for place in range(start, end)}
            edit |= {(start, line) for line in new[new_start:new_end]}
    return edit


def has_edit(starter: str, answer: str, other: str) -> bool:
    """Whether the answer makes all the changes that the other one makes."""
    mine, theirs = edit_of(starter, answer), edit_of(starter, other)
    return mine is not None and theirs is not None and theirs <= mine


def apply_diff(code: str, diff: str) -> str:
    """Applies hunks that `@@` lines divide. Each hunk's old lines must stand exactly once."""
    text = f"\n{code}\n"
    for hunk in re.split(r"^@@.*\n", diff, flags=re.MULTILINE):
        lines = hunk.splitlines()
        old = "".join(f"\n{line[1:]}" for line in lines if not line.startswith("+")) + "\n"
        new = "".join(f"\n{line[1:]}" for line in lines if not line.startswith("-")) + "\n"
        if text.count(old) != 1:
            raise ValueError(f"These lines stand {text.count(old)} times in the starter:{old}")
        text = text.replace(old, new)
    return text.strip("\n")

"""Tells the learner's own code from another name for the lesson's, or a wrapper around it."""

import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType
from typing import Any

from autograd_clinic.resources import LESSONS
from autograd_clinic.teaching.checking.exercise import (
    Exercise,
    Namespace,
    Verdict,
    code_of,
    define,
)

_MODELS = "autograd_clinic.models"


def inherited(exercise: Exercise, namespace: Namespace, name: str) -> Verdict | None:
    """Is `name` one of the lesson's definitions, or a subclass of one that the task didn't give?"""
    given = getattr(define(exercise.solutions[0], namespace).get(name), "__mro__", ())
    mine = namespace.get(name)
    for source in getattr(mine, "__mro__", [mine]):
        if _is_ours(source, exercise) and source not in given:
            return _refusal(name, source)
    return None


def wrapped(
    exercise: Exercise, namespace: Namespace, passes: Callable[[Namespace], bool]
) -> Verdict | None:
    """Does the answer call a definition of the lesson's that would pass in its place?"""
    name = exercise.function
    scopes = [namespace, *(vars(m) for n, m in list(sys.modules.items()) if n.startswith(_MODELS))]
    ours = [value for scope in scopes for value in scope.values() if _is_ours(value, exercise)]
    owners = {code: definition for definition in ours for code in code_of(definition)}
    cells = {code.co_filename for code in code_of(namespace[name])}

    def is_called_by_learner(frame: FrameType | None) -> bool:
        while frame and frame.f_code.co_filename not in cells:
            frame = frame.f_back
        return frame is not None

    with counting(lambda frame: frame.f_code in owners and is_called_by_learner(frame)) as calls:
        passes(namespace)
    for source in dict.fromkeys(owners[code] for code in calls):
        if passes({**namespace, name: source}):
            return _refusal(name, source)
    return None


@contextmanager
def counting(counts: Callable[[FrameType], bool]) -> Iterator[Counter[CodeType]]:
    """Counts the calls of Python functions in a block."""
    calls: Counter[CodeType] = Counter()

    def count(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and counts(frame):
            calls[frame.f_code] += 1

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(before)


def _is_ours(value: Any, exercise: Exercise) -> bool:
    if not callable(value) or not hasattr(value, "__qualname__"):
        return False
    module = getattr(value, "__module__", None) or ""
    return (
        module.startswith(_MODELS)
        or (module == "__main__" and value.__qualname__ in _defined_by(exercise.lesson))
        or any(code.co_filename.startswith("<solution") for code in code_of(value))
    )


@cache
def _defined_by(lesson: str) -> set[str]:
    cells = json.loads((LESSONS / f"{lesson}.ipynb").read_bytes())["cells"] if lesson else []
    return {
        name
        for cell in cells
        if cell["cell_type"] == "code" and "exercise" not in cell["metadata"].get("tags", [])
        for name in re.findall(r"^(?:def|class) (\w+)", "".join(cell["source"]), re.MULTILINE)
    }


def _refusal(name: str, source: Any) -> Verdict:
    ours = "version" if source.__name__ == name else f"`{source.__name__}`"
    message = f"Your `{name}` leaves the work to the course's own {ours}. Write it yourself."
    return Verdict(False, message, answer="uses the course's own code")

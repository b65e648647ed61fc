"""An exercise as data, and the verdict on an answer."""

import ast
import inspect
import json
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from autograd_clinic.resources import DATA

Namespace = Mapping[str, Any]
RUN_ABOVE = "Choose Run > Run All Above Selected Cell, and run this check again."


@dataclass(frozen=True)
class Exercise:
    """As tools/build_notebooks.py takes it from a lesson's source."""

    starter: str = ""
    solutions: list[str] = field(default_factory=list)
    tempting: list[dict[str, str]] = field(default_factory=list)  # each has "code" and "reason"
    script_fix: str = ""  # a diff, in place of all the rest, if the task is to mend a script
    driver: str = ""  # only if the task is to build something
    conditions: str = ""  # a driver for what a repair's own run doesn't show
    any_layers: bool = False  # whether a repair may give the network other weights
    lesson: str = ""

    @property
    def function(self) -> str:
        """The cell's last definition. Without a driver, the check calls it."""
        return list(definitions(self.starter))[-1]

    @property
    def prediction(self) -> str | None:
        """The variable that the starter sets to `...`, if the task is to predict."""
        for node in ast.parse(self.starter).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.value) == "...":
                return ast.unparse(node.targets[0])
        return None

    @property
    def to_mend(self) -> str | None:
        """The first class or helper function that every solution of a repair changes."""
        if self.driver:
            return None
        *given, _ = definitions(self.starter).items()
        solved = [definitions(solution) for solution in self.solutions]
        changed = (
            name
            for name, node in given
            if all(name in other and ast.dump(other[name]) != ast.dump(node) for other in solved)
        )
        return next(changed, None)


@dataclass(frozen=True)
class Verdict:
    passed: bool | None  # None: there is nothing to judge yet
    message: str
    line: str = ""
    answer: str = ""  # a short form of a wrong answer, equal for equal mistakes


def load(number: str) -> Exercise:
    for path in (DATA / "exercises").glob("*.json"):
        if path.name.startswith(str(number).partition(".")[0] + "_"):
            if found := json.loads(path.read_text(encoding="utf-8")).get(number):
                return Exercise(**found, lesson=path.stem)
    raise ValueError(f'There is no exercise {number!r}. They are numbered as in check("02.1").')


def definitions(code: str) -> dict[str, ast.FunctionDef | ast.ClassDef]:
    body = ast.parse(code).body
    return {node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def define(code: str, namespace: Namespace) -> dict[str, Any]:
    """Runs an answer's definitions in a copy of the notebook's names."""
    copy = dict(namespace)
    exec(compile(code, "<answer>", "exec"), copy)
    return copy


def code_of(definition: Any) -> list[CodeType]:
    """The code of a function, or of a class's own methods."""
    parts = vars(definition).values() if isinstance(definition, type) else [definition]
    return [part.__code__ for part in map(inspect.unwrap, parts) if inspect.isfunction(part)]


def own_cells(exercise: Exercise, namespace: Namespace) -> list[str]:
    """The files, as IPython names them, in which the learner defined the exercise's names."""
    own = [namespace.get(name) for name in definitions(exercise.starter)]
    return list(dict.fromkeys(code.co_filename for one in own for code in code_of(one)))


def failing_line(
    frames: Sequence[traceback.FrameSummary], exercise: Exercise, namespace: Namespace
) -> str:
    """The innermost line of an error's traceback that the learner wrote."""
    cells = own_cells(exercise, namespace)
    frames = [frame for frame in frames if frame.filename in cells]
    return f"your line {frames[-1].lineno}:  {frames[-1].line}" if frames else ""


def earlier_cells(exercise: Exercise, namespace: Namespace, evidence: str) -> str:
    """What to tell a learner in whose notebook the exercise doesn't behave as it was written."""
    if evidence.startswith("NameError"):
        return f"Run the lesson's earlier cells first: {evidence.partition(': ')[2]}. {RUN_ABOVE}"
    nodes = ast.walk(ast.parse(f"{exercise.solutions[0]}\n{exercise.driver}"))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    suspects = [
        f"`{name}`"
        for name in sorted(used - definitions(exercise.starter).keys())
        if getattr(namespace.get(name), "__module__", None) == "__main__"
    ]
    uses = f" This exercise uses {', '.join(suspects)}." if suspects else ""
    return (
        f"An earlier cell has changed. {evidence}{uses} Undo your edit in that cell, with Ctrl+Z "
        "or Cmd+Z, and run it again. If you can't, `%run -m autograd_clinic copy fresh` in a new "
        "cell puts the original lessons in the folder `fresh`, to copy the cell from."
    )


def solution_fails(exercise: Exercise, namespace: Namespace, error: str) -> Verdict:
    error = error.split("\n")[0][:200].rstrip(".")
    if not error.startswith("NameError"):
        error = f"The lesson's own solution now fails too ({error})."
    return Verdict(None, earlier_cells(exercise, namespace, error))

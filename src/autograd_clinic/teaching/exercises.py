"""`check`: judges an exercise as the calling notebook has it, and shows and records the verdict."""

import inspect
import linecache
import re
import textwrap
from html import escape
from typing import Any

from autograd_clinic.teaching.checking.borrowing import inherited
from autograd_clinic.teaching.checking.builds import judge_build
from autograd_clinic.teaching.checking.cells import CellRun, cell_runs, last_run_of
from autograd_clinic.teaching.checking.edits import edit_of, text_of_answer
from autograd_clinic.teaching.checking.exercise import (
    Exercise,
    Namespace,
    Verdict,
    define,
    definitions,
    load,
    solution_fails,
)
from autograd_clinic.teaching.checking.predictions import judge_prediction
from autograd_clinic.teaching.checking.repairs import judge_repair
from autograd_clinic.teaching.job.scripts import own_script
from autograd_clinic.teaching.job.verdicts import judge_script
from autograd_clinic.teaching.kernel import record_verdict
from autograd_clinic.teaching.pictures import GREEN, GREY, RED, inline_html, publish

# A lesson imports `check` at its top, so from here on every run of an exercise's cell is seen.
cell_runs()


def check(number: str) -> None:
    """Judges exercise `number`, such as "02.1". A wrong answer never makes it raise."""
    caller = inspect.currentframe().f_back  # type: ignore[union-attr]
    exercise = load(number)
    if exercise.script_fix:
        script = own_script()
        verdict, code = judge_script(number, script), script.read_text("utf-8", "replace")
    else:
        verdict = judge(exercise, caller.f_globals)  # type: ignore[union-attr]
        runs = (last_run_of(name, cell_runs()) for name in _names_of(exercise))
        code = "\n".join(run.source for run in runs if run)
    heading, colour = {
        True: ("Right.", GREEN),
        False: ("Not yet.", RED),
        None: ("Not done yet.", GREY),
    }[verdict.passed]
    line = f"<pre>{escape(verdict.line)}</pre>" if verdict.line else ""
    publish(
        f'<div style="border-left: 4px solid {colour}; padding: 4px 12px">'
        f"<b>{heading}</b> {inline_html(verdict.message)}{line}</div>",
        f"{heading} {verdict.message}\n{verdict.line}".strip(),
    )
    record_verdict(number, verdict.passed, verdict.answer, code)


def yours_or_ours(number: str) -> Any:
    """The last definition of exercise `number`: the learner's if it passes, else the solution's."""
    namespace = inspect.currentframe().f_back.f_globals  # type: ignore[union-attr]
    exercise = load(number)
    name = exercise.function
    if judge(exercise, namespace).passed:
        print(f"From here on, the lesson uses your {name}.")
        return namespace[name]
    print(f"The lesson uses its own {name} for now. Run this cell again when yours passes.")
    # Inside a function, the solution sees the notebook's names as they change, and replaces none.
    scope: dict[str, Any] = {}
    body = textwrap.indent(f"{exercise.solutions[0]}\nreturn {name}", "    ")
    code, file = f"def solution():\n{body}\n", f"<solution {number}>"
    linecache.cache[file] = (len(code), None, code.splitlines(keepends=True), file)
    exec(compile(code, file, "exec"), namespace, scope)
    return scope["solution"]()


def judge(exercise: Exercise, namespace: Namespace) -> Verdict:
    needed = [name for name in (exercise.function, exercise.prediction) if name]
    for name in _names_of(exercise):
        if run := last_run_of(name, cell_runs()):
            if run.error and name not in run.finished and (run.defines(name) or not run.finished):
                return _cell_failed(exercise, namespace, run)
            still_used = re.search(rf"\b{name}\b", f"{run.source}\n{exercise.driver}")
            if not run.defines(name) and (still_used or name in (*needed, exercise.to_mend)):
                message = f"Your cell no longer defines `{name}`. The check needs it by that name."
                return Verdict(None, message)
    for name in needed:
        if name not in namespace:
            return Verdict(None, f"Run the exercise's cell first, so that `{name}` exists.")
    if _is_untouched(exercise, namespace):
        message = "When you are ready, edit the cell above, run it, and run this check."
        if not exercise.prediction and not exercise.driver:
            message += " Keep its layers and data."
            message += f" To try it as it stands, call `{exercise.function}()` in a new cell."
        return Verdict(None, message)
    return judge_behaviour(exercise, namespace)


def judge_behaviour(exercise: Exercise, namespace: Namespace) -> Verdict:
    if exercise.prediction:
        return judge_prediction(exercise, namespace)
    verdict = (judge_build if exercise.driver else judge_repair)(exercise, namespace)
    name = exercise.function if exercise.driver else exercise.to_mend
    return (verdict.passed and name and inherited(exercise, namespace, name)) or verdict


def _names_of(exercise: Exercise) -> list[str]:
    names = [*definitions(exercise.starter), exercise.function, exercise.prediction]
    return list(dict.fromkeys(filter(None, names)))


def _cell_failed(exercise: Exercise, namespace: Namespace, run: CellRun) -> Verdict:
    try:
        solved = define(exercise.solutions[0], namespace)
    except Exception as error:
        return solution_fails(exercise, namespace, f"{type(error).__name__}: {error}")
    message = f"Your cell stopped with an error ({run.error}). "
    if run.error.startswith("NameError") and isinstance(solved.get(exercise.prediction or ""), str):
        message += "Put your answer in quotes, and run the cell again."
    else:
        message += "Mend that, run the cell again, and then this check."
    return Verdict(False, message, run.line, f"{run.error.partition(':')[0]} in the cell")


def _is_untouched(exercise: Exercise, namespace: Namespace) -> bool:
    if exercise.prediction:
        return namespace[exercise.prediction] is ...
    return edit_of(exercise.starter, text_of_answer(exercise, namespace)) == set()

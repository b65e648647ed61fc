"""Judges a prediction. The truth comes from running the experiment as it was set."""

import ast
import inspect
from typing import Any

from autograd_clinic.teaching.checking.cells import cell_runs
from autograd_clinic.teaching.checking.exercise import (
    Exercise,
    Namespace,
    Verdict,
    define,
    earlier_cells,
)
from autograd_clinic.teaching.judging.flaws import agree, outcome, shown
from autograd_clinic.teaching.judging.recorder import run_trial

OUTCOMES = ("runs", "freed", "overwritten")


def judge_prediction(exercise: Exercise, namespace: Namespace) -> Verdict:
    name, call = exercise.prediction or "", f"`{exercise.function}()`"
    if name in _computed_from(exercise.function):
        message = f"That runs {call}, which is the check's job. Write down what you expect."
        return Verdict(False, message, answer=f"calls {exercise.function}")
    guess = _normal(namespace[name])
    trial = run_trial(lambda: define(exercise.starter, namespace)[exercise.function]())
    if trial.error.startswith("NameError"):
        return Verdict(None, earlier_cells(exercise, namespace, trial.error))
    truth = outcome(trial) if trial.error or trial.result is None else trial.result
    intended = define(exercise.solutions[0], namespace)[name]

    if not agree(_normal(truth), _normal(intended)):
        now = f"raises {outcome(trial)}" if trial.error else f"gives `{shown(truth)}`"
        changed = earlier_cells(exercise, namespace, f"Because of that, {call} now {now}.")
        if agree(guess, _normal(intended)):
            return Verdict(True, f"That is the answer for the lesson as it was written. {changed}")
        return Verdict(None, changed)
    if agree(guess, _normal(truth)):
        return Verdict(True, f"The check ran {call} and saw `{shown(truth)}`.")
    for tempting in exercise.tempting:
        if agree(guess, _normal(define(tempting["code"], namespace)[name])):
            return Verdict(False, tempting["reason"], answer=shown(guess))
    message = _wrong_form(guess, truth) or "The run shows something else. Open a hint, and retry."
    return Verdict(False, message, answer=shown(guess))


def _computed_from(function: str) -> set[str]:
    """The variables whose latest assignment in a cell used the function, or one of them."""
    found = {function}
    for run in cell_runs():
        try:
            statements = ast.parse(run.source).body
        except SyntaxError:
            continue
        for statement in statements:
            if isinstance(statement, ast.Assign):
                names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
                stored = {node.id for node in names if isinstance(node.ctx, ast.Store)}
                read = {node.id for node in names if isinstance(node.ctx, ast.Load)}
                found = found | stored if read & found else found - stored
    return found


def _normal(answer: Any) -> Any:
    """Quotes, case and spaces are no part of a prediction."""
    answer = answer.__name__ if inspect.isfunction(answer) else answer
    if not isinstance(answer, str):
        return answer
    try:
        return float(answer) if "." in answer else int(answer)
    except ValueError:
        return answer.strip().lower()


def _wrong_form(guess: Any, truth: Any) -> str:
    if not isinstance(truth, str):
        return "Answer with a number." * isinstance(guess, str)
    if truth in OUTCOMES:
        is_outcome = isinstance(guess, str) and guess in OUTCOMES
        return "Answer with one of the task's words, in quotes." * (not is_outcome)
    return "The answer is a piece of text. Put it in quotes." * (not isinstance(guess, str))

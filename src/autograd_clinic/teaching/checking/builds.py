"""Judges something that the learner built, by running the exercise's driver on it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from autograd_clinic.teaching.checking.blocks import block_flaw
from autograd_clinic.teaching.checking.borrowing import wrapped
from autograd_clinic.teaching.checking.edits import has_edit, text_of_answer
from autograd_clinic.teaching.checking.exercise import (
    Exercise,
    Namespace,
    Verdict,
    define,
    definitions,
    failing_line,
    solution_fails,
)
from autograd_clinic.teaching.judging.flaws import Flaw, agree, flaw_of_exception, shown
from autograd_clinic.teaching.judging.recorder import isolated

DRIVER = "<driver>"
NUMBERS = ("wrong values", "wrong gradient")


def judge_build(exercise: Exercise, namespace: Namespace) -> Verdict:
    def flaws_of(names: Namespace, solution: str) -> list[Flaw]:
        return driver_flaws(exercise.driver, exercise.function, names, define(solution, namespace))

    solution = exercise.solutions[0]
    try:
        if trouble := flaws_of(define(solution, namespace), solution):
            return solution_fails(exercise, namespace, trouble[0].sentence)
    except Exception as error:
        return solution_fails(exercise, namespace, f"{type(error).__name__}: {error}")

    has_examples, flaws = "examples" in definitions(exercise.driver), flaws_of(namespace, solution)
    others = (code for code in exercise.solutions[1:] if not flaws_of(namespace, code))
    if matched := next(others, "") if flaws else solution:
        if refusal := wrapped(exercise, namespace, lambda names: not flaws_of(names, matched)):
            return refusal
        if has_examples:
            return Verdict(True, "Its shapes, values and gradients match the solution's.")
        return Verdict(True, "It passes every test of this exercise.")

    def is_alike(code: str) -> bool:
        others = flaws_of(define(code, namespace), solution)
        if others != flaws and not (others and others[0].brief == flaws[0].brief in NUMBERS):
            return False
        if has_edit(solution, text_of_answer(exercise, namespace), code):
            return others == flaws
        # Many mistakes fail alike. Only the same mistake gives the same wrong numbers.
        if has_examples:
            return not flaws_of(namespace, code)
        return not any(flaw.frames for flaw in flaws)

    reason = next((wrong["reason"] for wrong in exercise.tempting if is_alike(wrong["code"])), "")
    line = failing_line(flaws[0].frames, exercise, namespace)
    message = f"{flaws[0].sentence} {reason}".strip()
    return Verdict(False, message, line, reason or flaws[0].brief)


def driver_flaws(driver: str, name: str, mine: Namespace, solution: Namespace) -> list[Flaw]:
    """What the driver finds wrong with my definitions. An error of the solution's is raised."""
    with isolated():
        my_driver, their_driver = (_with_driver(driver, names) for names in (mine, solution))
        flaws = []
        if "examples" in their_driver:
            made = _calls_of(name, _with_driver(driver, solution))
            flaws += _example_flaws(my_driver["examples"], their_driver["examples"], made)
        if "comparisons" in my_driver and not flaws:
            flaws += _comparison_flaws(my_driver["comparisons"])
        return flaws


def _with_driver(driver: str, names: Namespace) -> dict[str, Any]:
    copy = {name: value for name, value in names.items() if name not in ("examples", "comparisons")}
    exec(compile(driver, DRIVER, "exec"), copy)
    return copy


def _calls_of(name: str, driver: dict[str, Any]) -> list[str]:
    """How each example makes its module, as in `MyUp(4)`."""

    def as_text(*arguments: Any) -> str:
        return f"{name}({', '.join(getattr(one, '__name__', str(one)) for one in arguments)})"

    driver[name] = as_text
    return [made for made, *_ in driver["examples"]() if isinstance(made, str)]


def _example_flaws(
    mine: Callable[[], Any], theirs: Callable[[], Any], made: list[str]
) -> list[Flaw]:
    def maker(examples: Callable[[], Any], place: int) -> Callable[[], Any]:
        def make() -> Any:
            torch.manual_seed(0)
            return list(examples())[place][0]

        return make

    torch.manual_seed(0)
    # Both blocks get the solution's inputs: other layers would have drawn other random numbers.
    for place, (_, *inputs) in enumerate(list(theirs())):
        if flaw := block_flaw(maker(mine, place), maker(theirs, place), inputs):
            sizes = f"The check uses sizes of its own, here `{made[place]}`. " if made else ""
            return [replace(flaw, sentence=sizes + flaw.sentence)]
    return []


def _comparison_flaws(comparisons: Callable[[], Any]) -> list[Flaw]:
    """All of them, since together they tell one mistake from another."""
    flaws = []
    torch.manual_seed(0)
    try:
        for what, got, expected in comparisons() or ():  # One that only asserts yields nothing.
            if not agree(got, expected):
                sentence = f"{what} should be `{shown(expected)}`. Yours is `{shown(got)}`."
                flaws.append(Flaw(f"wrong: {what}", sentence[0].upper() + sentence[1:]))
    except Exception as error:
        flaw = flaw_of_exception(error)
        if isinstance(error, AssertionError) and flaw.frames[-1].filename == DRIVER:
            flaw = Flaw(str(error), str(error))
        flaws.append(flaw)
    return flaws

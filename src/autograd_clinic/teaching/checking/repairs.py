"""Judges a repaired program by what it does at its own weights."""

import ast
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autograd_clinic.teaching.checking.borrowing import counting
from autograd_clinic.teaching.checking.builds import driver_flaws
from autograd_clinic.teaching.checking.edits import has_edit, text_of_answer
from autograd_clinic.teaching.checking.exercise import (
    Exercise,
    Namespace,
    Verdict,
    code_of,
    define,
    definitions,
    earlier_cells,
    failing_line,
    solution_fails,
)
from autograd_clinic.teaching.judging.flaws import Flaw
from autograd_clinic.teaching.judging.gradients import OTHER_LAYERS
from autograd_clinic.teaching.judging.recorder import TOO_LONG, isolated, run_trial
from autograd_clinic.teaching.judging.trial import Trial
from autograd_clinic.teaching.judging.verdicts import closest_flaw, own_network_flaw
from autograd_diagnosis.session import Run

# What our function meets if the learner has changed how their class is called, which they may.
OTHER_INTERFACE = ("TypeError", "NameError")


@dataclass
class _Run:
    trial: Trial
    uses: int  # how often the class or function to mend was called


def judge_repair(exercise: Exercise, namespace: Namespace) -> Verdict:
    bench = _Bench(exercise, namespace)
    if error := bench.references[0].trial.error:
        return solution_fails(exercise, namespace, error)

    trial, flaw = bench.examine(namespace)
    if flaw is None and bench.passes_a_wrong_answer():
        evidence = "A wrong answer now passes too, so the check can't judge yours."
        return Verdict(None, earlier_cells(exercise, namespace, evidence))
    if flaw is None:
        return Verdict(True, f"{_praise(trial)} {bench.remark()}".strip())

    if flaw.brief == OTHER_LAYERS:  # It may be right, but nothing here can tell.
        return Verdict(None, flaw.sentence)

    answer, line = (
        text_of_answer(exercise, namespace),
        failing_line(flaw.frames, exercise, namespace),
    )
    for tempting in exercise.tempting:
        # The same edit, and no other that changes what happens.
        is_made = has_edit(exercise.starter, answer, tempting["code"])
        if is_made and bench.examine(define(tempting["code"], namespace))[1] == flaw:
            return Verdict(False, f"{flaw.sentence} {tempting['reason']}", line, tempting["reason"])
    # The entry and the exit test have no prepared reasons, and give no help.
    if exercise.tempting and TOO_LONG not in trial.error:
        if found := _diagnosis(trial.program, answer):
            return Verdict(
                False, f"{flaw.sentence} The diagnosis: {found[0]}", found[1], flaw.brief
            )
    return Verdict(False, flaw.sentence, line, flaw.brief)


def _diagnosis(program: Callable[[], Any], answer: str) -> tuple[str, str] | None:
    """The first finding whose line is in the learner's answer: its summary, and that line."""
    run = Run()
    with isolated():
        run.start()
        try:
            program()
        except (Exception, SystemExit) as error:
            run.stop(error)
        else:
            run.stop()
        finally:
            run.cancel()
    for finding in run.findings:
        if (line := finding.culprit) and line.source and line.source in answer:
            return finding.summary, f"your line {line.line}:  {line.source}"
    return None


class _Bench:
    """Runs answers to one exercise, in one notebook."""

    def __init__(self, exercise: Exercise, namespace: Namespace) -> None:
        self.exercise, self.namespace, self.to_mend = exercise, namespace, exercise.to_mend
        self.references = [self._run_solution(code) for code in exercise.solutions]
        self.trials = [run.trial for run in self.references]

    def examine(self, names: Namespace) -> tuple[Trial, Flaw | None]:
        """An answer's first flaw, and the run that shows it."""
        name = self.exercise.function
        function, preface = names[name], ""
        run = self._run(names, function)
        if flaw := self._flaw(run.trial, self.trials):
            return run.trial, flaw
        if self.our_function and not _same_code(function, ours := self._ours(names)):
            # The learner's own function could go around the fault, as by calling the class less.
            again = self._run(names, ours)
            if not again.trial.error.startswith(OTHER_INTERFACE):
                run, function = again, ours
                preface = f"The check also ran your `{self.to_mend}` with the original `{name}`. "
                flaw = self._flaw(run.trial, self.trials)
        flaw = flaw or self._use_flaw(run) or self._chain_rule_flaw(names, function)
        flaw = flaw or next(iter(driver_flaws(self.exercise.conditions, name, names, names)), None)
        return run.trial, flaw and replace(flaw, sentence=preface + flaw.sentence)

    def remark(self) -> str:
        """What the exercise has to say about a right answer."""
        # The learner may have changed what it calls, and a remark is no reason to fail.
        with isolated(), suppress(Exception):
            return define(self.exercise.conditions, {**self.namespace, "remark": str})["remark"]()
        return ""

    def _flaw(self, trial: Trial, references: list[Trial]) -> Flaw | None:
        flaw = closest_flaw(trial, references)
        if flaw and flaw.brief == OTHER_LAYERS and self.exercise.any_layers:
            return own_network_flaw(trial, references[0])
        return flaw

    def passes_a_wrong_answer(self) -> bool:
        """As it can once the learner has edited something that the exercise uses."""
        wrong = [self.exercise.starter, *(tempting["code"] for tempting in self.exercise.tempting)]
        return any(self.examine(define(code, self.namespace))[1] is None for code in wrong)

    @cached_property
    def our_function(self) -> str:
        """The starter's last function, if all it does is hand the class to the lesson's loop.

        A function with a loop of its own is part of the program, and a right fix may be made there.
        """
        node = definitions(self.exercise.starter)[self.exercise.function]
        has_loop = any(isinstance(part, ast.For | ast.While) for part in ast.walk(node))
        solved = [definitions(code)[node.name] for code in self.exercise.solutions]
        is_kept = all(ast.dump(other) == ast.dump(node) for other in solved)
        return ast.unparse(node) if self.to_mend and is_kept and not has_loop else ""

    def _ours(self, names: Namespace) -> Callable[[], Any]:
        return define(self.our_function, names)[self.exercise.function]

    def _use_flaw(self, run: _Run) -> Flaw | None:
        """The numbers are right. Did they come from the code that was to be mended?"""
        reference = self.references[0]
        if reference.uses and not run.uses:
            return Flaw(
                f"doesn't use {self.to_mend}",
                f"The results are right, but your `{self.to_mend}` never runs. "
                "The task is to mend it, so keep its name and keep it in use.",
            )
        rate, wanted = (each.uses / (each.trial.steps or 1) for each in (run, reference))
        if rate < wanted:
            return Flaw(
                f"calls {self.to_mend} less often",
                f"The results are right, but `{self.to_mend}` must also work when it is called "
                f"{wanted:g} times in a step, as in the original `{self.exercise.function}`.",
            )
        return None

    def _chain_rule_flaw(self, names: Namespace, function: Callable[[], Any]) -> Flaw | None:
        """A constant in a custom backward can stand in for `grad_output`, but for one loss only."""
        mended = names.get(self.to_mend or "")
        if not (isinstance(mended, type) and issubclass(mended, torch.autograd.Function)):
            return None
        if self._flaw(run_trial(_with_smaller_loss(function)), self.with_smaller_loss) is None:
            return None
        return Flaw(
            "ignores grad_output",
            "The gradients are right for this loss, and wrong when the check scales the loss. "
            f"By the chain rule, `{self.to_mend}.backward` must multiply by `grad_output`.",
        )

    @cached_property
    def with_smaller_loss(self) -> list[Trial]:
        solved = [define(code, self.namespace) for code in self.exercise.solutions]
        return [run_trial(_with_smaller_loss(names[self.exercise.function])) for names in solved]

    def _run_solution(self, code: str) -> _Run:
        try:
            names = define(code, self.namespace)
        except Exception as error:  # such as a base class whose cell has not run
            return _Run(Trial(error=f"{type(error).__name__}: {error}"), 0)
        return self._run(names, names[self.exercise.function])

    def _run(self, names: Namespace, function: Callable[[], Any]) -> _Run:
        if not self.to_mend:
            return _Run(run_trial(function), 0)
        watched = {id(c) for c in code_of(names.get(self.to_mend)) if c.co_name != "__init__"}
        with counting(lambda frame: id(frame.f_code) in watched) as calls:
            trial = run_trial(function)
        return _Run(trial, max(calls.values(), default=0))


class _SmallerLoss(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            losses = args[0]
            smaller = 0.3 * losses if isinstance(losses, Tensor) else [0.3 * one for one in losses]
            args = (smaller, *args[1:])
        return func(*args, **(kwargs or {}))


def _with_smaller_loss(function: Callable[[], Any]) -> Callable[[], Any]:
    def program() -> Any:
        with _SmallerLoss():
            return function()

    return program


def _same_code(mine: Any, theirs: Any) -> bool:
    def essence(code: Any) -> Any:
        constants = [essence(c) if isinstance(c, type(code)) else c for c in code.co_consts]
        return code.co_code, code.co_names, constants

    return hasattr(mine, "__code__") and essence(mine.__code__) == essence(theirs.__code__)


def _praise(trial: Trial) -> str:
    if not trial.steps:
        return "It runs, and returns the right values."
    spare = " You can drop `retain_graph=True`: no node is run twice." * trial.needless_retain_graph
    return (
        "It runs, each gradient is right, memory stays flat, and `backward()` visits only what it "
        f"should.{spare}"
    )

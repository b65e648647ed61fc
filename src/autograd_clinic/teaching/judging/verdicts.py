"""Judges a run against correct programs: does it run, and are its gradients and memory right?"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autograd_clinic.teaching.judging import flaws, gradients
from autograd_clinic.teaching.judging.flaws import Flaw
from autograd_clinic.teaching.judging.recorder import run_trial
from autograd_clinic.teaching.judging.replay import Match, matches
from autograd_clinic.teaching.judging.trial import Trial
from autograd_clinic.teaching.pictures import table

QUESTIONS = (
    "runs",
    "gradients are right",
    "memory stays flat",
    "backward visits only what it should",
)
_Question = Callable[[Match], Flaw | None]
_OF_GRADIENTS: list[_Question] = [
    gradients.steps_flaw,
    gradients.layers_flaw,
    gradients.learning_flaw,
    gradients.non_finite_flaw,
    gradients.replay_flaw,
    gradients.standstill_flaw,
]
_OF_THE_REST: list[_Question] = [
    lambda match: flaws.result_flaw(match.trial, match.replay),
    lambda match: flaws.memory_flaw(match.trial, match.reference),
    lambda match: flaws.extra_backward_flaw(match.trial, match.reference),
]


def compare(programs: Mapping[str, Callable[[], Any]], reference: Callable[[], Any]) -> None:
    """Runs each program and a correct one from the same seed, and shows a table of verdicts.

    A program makes its own model, and takes four or more steps with a PyTorch optimizer.
    """
    expected = run_trial(reference)
    if expected.error:
        raise RuntimeError(f"The reference itself failed with {expected.error}")
    rows = []
    for name, program in programs.items():
        trial = run_trial(program)
        if flaw := flaws.error_flaw(trial):
            rows.append([name, f"no: {flaw.brief}", "-", "-", "-"])
        else:
            judges = (gradient_flaw, flaws.memory_flaw, flaws.extra_backward_flaw)
            found = [judge(trial, expected) for judge in judges]
            rows.append([name, "yes", *(f"no: {flaw.brief}" if flaw else "yes" for flaw in found)])
    table(["", *QUESTIONS], rows)


def gradient_flaw(trial: Trial, reference: Trial) -> Flaw | None:
    return _closest(trial, [reference], _OF_GRADIENTS)


def closest_flaw(trial: Trial, references: Sequence[Trial]) -> Flaw | None:
    """The run's first flaw. Each reference is one right way to write the program."""
    return flaws.error_flaw(trial) or _closest(trial, references, _OF_GRADIENTS + _OF_THE_REST)


def own_network_flaw(trial: Trial, reference: Trial) -> Flaw | None:
    """The first flaw of a run whose layers no reference has."""
    return (
        gradients.finite_difference_flaw(trial, reference)
        or flaws.memory_flaw(trial, reference)
        or flaws.extra_backward_flaw(trial, reference)
    )


def _closest(trial: Trial, references: Sequence[Trial], questions: list[_Question]) -> Flaw | None:
    """None if one match has no flaw, and otherwise the flaw of the match that got furthest."""
    found = []
    for match in matches(trial, references):
        for passed, question in enumerate(questions):
            if flaw := question(match):
                found.append((passed, flaw.progress, flaw))
                break
        else:
            return None
    return max(found, key=lambda entry: entry[:2])[2]


def assert_same(
    mine: nn.Module,
    theirs: nn.Module,
    my_pass: Callable[[nn.Module], tuple[Any, Tensor]],
    their_pass: Callable[[nn.Module], tuple[Any, Tensor]],
) -> None:
    """Gives `theirs` my weights, and asserts the same output, loss and gradients from both.

    Each pass takes its model and returns the output and the loss.
    """
    theirs.load_state_dict(mine.state_dict())
    results = []
    for model, one_pass in [(mine, my_pass), (theirs, their_pass)]:
        with torch.random.fork_rng(devices=[]):
            output, loss = one_pass(model)
        named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        gradients = torch.autograd.grad(loss, list(named.values()))
        results.append({"output": output, "loss": loss, **dict(zip(named, gradients, strict=True))})
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    print(f"Same output, same loss, and the same gradient in all {len(named)} parameters.")

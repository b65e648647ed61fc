"""The ways in which a run falls short, but for its gradients: an error, memory, its result."""

import itertools
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autograd_clinic.teaching.judging.trial import Trial, Weight
from autograd_diagnosis.graph.internals import FREED_PHRASE, OVERWRITTEN_PHRASE

TOLERANCE = 1e-3
HARMLESS_BYTES = 10_000  # of growth per step: a log of detached losses is no fault


@dataclass(frozen=True)
class Flaw:
    """One way in which a run falls short: in a few words for a table, and as a sentence."""

    brief: str
    sentence: str
    frames: Sequence[traceback.FrameSummary] = field(default=(), compare=False)  # of an error
    progress: float = field(default=0, compare=False)  # how much was right before it


def outcome(trial: Trial) -> str:
    """One of "runs", "freed" and "overwritten", or else the type of the error."""
    if FREED_PHRASE in trial.error:
        return "freed"
    if OVERWRITTEN_PHRASE in trial.error:
        return "overwritten"
    return trial.error.partition(":")[0] or "runs"


def error_flaw(trial: Trial) -> Flaw | None:
    if not trial.error:
        return None
    when = f" at step {trial.error_step}" if trial.error_step else ""
    name, meaning = {
        "freed": (
            "second-backward error",
            "`backward()` reached a node whose saved tensors were already freed.",
        ),
        "overwritten": (
            "in-place error",
            "a tensor that `backward()` needs was overwritten after it was saved.",
        ),
    }.get(outcome(trial), (outcome(trial), trial.error.partition(": ")[2].split("\n")[0][:240]))
    if "'ellipsis'" in meaning or "not ellipsis" in meaning:
        meaning += ". A `...` is still there to be replaced"
    sentence = f"{name[0].upper()}{name[1:]}{when}: {meaning}"
    return Flaw(name + when, sentence + "." * (sentence[-1] not in ".?"), trial.error_frames)


def flaw_of_exception(error: Exception) -> Flaw:
    frames = traceback.extract_tb(error.__traceback__)
    flaw = error_flaw(Trial(error=f"{type(error).__name__}: {error}", error_frames=frames))
    assert flaw is not None
    return flaw


def memory_flaw(trial: Trial, expected: Trial) -> Flaw | None:
    if (nodes := _growth(trial.live_nodes)) > _growth(expected.live_nodes):
        more = f"grows by {nodes} graph node{'s' * (nodes != 1)} per step"
        return Flaw(more, f"It runs, but the graphs of earlier steps stay alive: memory {more}.")
    if (size := _growth(trial.live_bytes)) > _growth(expected.live_bytes) + HARMLESS_BYTES:
        more = f"grows by {size // 1000} kB per step"
        return Flaw(more, f"It runs, but tensors of earlier steps stay alive: memory {more}.")
    return None


def _growth(amounts: list[int]) -> int:
    """The smallest increase from one step to the next, or 0 if there is a step without one."""
    # The first step is left out: only later steps still hold the previous step's variables.
    return max(0, min((b - a for a, b in itertools.pairwise(amounts[1:])), default=0))


def extra_backward_flaw(trial: Trial, expected: Trial) -> Flaw | None:
    if not expected.steps:  # With no optimizer, no graph is old and no gradient is unused.
        return None
    step_ratio = max(1, trial.steps / expected.steps)
    if trial.revisited_nodes > expected.revisited_nodes * step_ratio:
        return Flaw(
            "visits an old graph again",
            f"It runs, but `backward()` goes through {trial.revisited_nodes} nodes again that it "
            "had already visited before an optimizer step.",
        )
    spared = {weight.name for weight in expected.weights if weight.name and not weight.is_reached}
    extra = [weight for weight in trial.unoptimized if weight.name in spared]
    if extra or len(trial.unoptimized) > len(expected.unoptimized) * step_ratio:
        return Flaw(
            "computes gradients that nothing uses",
            "It runs, but `backward()` also computes gradients that no optimizer uses, for "
            f"{named(extra or trial.unoptimized)}.",
        )
    return None


def result_flaw(trial: Trial, expected: Trial) -> Flaw | None:
    result, wanted = trial.result, expected.result
    if wanted is None or agree(result, wanted):
        return None
    if trial.steps > expected.steps:
        if _length(result) == trial.steps and _length(wanted) == expected.steps:
            result = result[: expected.steps]
        elif isinstance(result, int) and result * expected.steps == wanted * trial.steps:
            return None  # A count, at the same rate for each step.
        else:
            return Flaw(
                "another number of steps",
                "The gradients are right. To let the check compare what the function returns too, "
                f"go back from {trial.steps} steps to {expected.steps}.",
            )
    if agree(result, wanted):
        return None
    entry = ""
    if isinstance(result, list) and isinstance(wanted, list) and len(result) == len(wanted):
        place = list(map(agree, result, wanted)).index(False)
        result, wanted, entry = result[place], wanted[place], f"entry {place} is "
    mine, theirs = shown(result), shown(wanted)
    is_worth_showing = mine != theirs and len(mine + theirs) < 100
    detail = f": {entry}`{mine}`, not `{theirs}`" if is_worth_showing else ""
    return Flaw("wrong result", f"It runs, but returns other values than it should{detail}.")


def _length(value: Any) -> int | None:
    is_tensor = isinstance(value, Tensor) and value.dim() > 0
    return len(value) if is_tensor or isinstance(value, list) else None


def shown(value: Any) -> str:
    """A value, short enough for a sentence."""
    value = value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(shown, value[:8]))}{', ...' * (len(value) > 8)}]"
    return f"{value:.5g}" if isinstance(value, float) else repr(value)[:80]


def agree(mine: Any, theirs: Any) -> bool:
    """Equal, up to rounding, whether numbers come as floats, tensors or lists. NaN equals NaN."""
    if isinstance(mine, dict) and isinstance(theirs, dict):
        return mine.keys() == theirs.keys() and all(agree(mine[key], theirs[key]) for key in mine)
    if isinstance(mine, list | tuple) and isinstance(theirs, list | tuple):
        return len(mine) == len(theirs) and all(map(agree, mine, theirs))
    numeric = Number | Tensor | np.ndarray | np.bool_ | list | tuple
    if not (isinstance(mine, numeric) and isinstance(theirs, numeric)):
        return type(mine) is type(theirs) and bool(mine == theirs)
    try:
        a, b = (_dense(torch.as_tensor(value).detach()).double() for value in (mine, theirs))
    except (TypeError, ValueError, RuntimeError):
        return False
    if a.shape != b.shape:
        return False
    finite = b.isfinite()
    if not torch.allclose(a[~finite], b[~finite], equal_nan=True):
        return False
    return bool((a - b)[finite].norm() <= TOLERANCE * b[finite].norm() + 1e-6)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.to_dense() if tensor.is_sparse else tensor


def named(weights: Sequence[Weight]) -> str:
    """The first weight as the program names it, and how many more there are."""
    first, more = weights[0], len(weights) - 1
    name = f"`{first.name}`" if first.name else f"a tensor of shape `{first.shape}`"
    return name + f" and {more} more" * bool(more)

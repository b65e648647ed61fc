"""`check_gradients`: autograd against finite differences, on float64 copies of the weights."""

import inspect
import math
import os
import random
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from autograd_diagnosis.float64_copies import Float64Copies, widened
from autograd_diagnosis.report.text import html_table, text_table
from autograd_diagnosis.session import paused

SHORT_STEP, LONG_STEP = 1e-6, 1e-3  # along a direction of length 1
TOLERANCE = 1e-4  # relative
ROUNDING = 16 * sys.float_info.epsilon  # relative, of a whole forward pass
MAX_TENSORS = 200
MAX_ELEMENTS = 100_000_000  # about 3 GB of copies and gradients
MAX_COPIED = 2_000_000_000  # tensors checked times elements, as each call copies the model
MAX_ROWS = 15

Verdict = Literal["wrong", "undecided", "right"]
_ZERO = "zero both ways"


class Row(NamedTuple):
    """One weight, and the loss's slope along one random direction in it."""

    name: str
    verdict: Verdict
    autograd: float | None = None
    measured: float | None = None
    note: str = ""


@dataclass(frozen=True, repr=False)
class GradientCheck:
    """True when no gradient is wrong, and at least one that is not zero is right."""

    rows: list[Row]
    sample_note: str = ""

    @property
    def wrong(self) -> list[str]:
        return [row.name for row in self._with("wrong")]

    @property
    def undecided(self) -> list[str]:
        return [row.name for row in self._with("undecided")]

    def __bool__(self) -> bool:
        passed = not self.wrong and self._confirms_any()
        # pytest cuts a repr down to one short line, but shows all that a failed test printed.
        if not passed and "PYTEST_CURRENT_TEST" in os.environ:
            print(self)
        return passed

    def __repr__(self) -> str:
        return "\n".join([self._summary(), *text_table(self._table()), *self._notes()])

    def _repr_html_(self) -> str:
        rows = self._table()
        table = html_table(rows, marked=[cells for cells in rows if cells[1] == "wrong"])
        notes = "<br>".join(map(escape, self._notes()))
        return f"<p><b>{self._summary()}</b></p>{table}<p>{notes}</p>"

    def _with(self, verdict: Verdict) -> list[Row]:
        return [row for row in self.rows if row.verdict == verdict]

    def _confirms_any(self) -> bool:
        return any(row.note != _ZERO for row in self._with("right"))

    def _summary(self) -> str:
        wrong, undecided, right = len(self.wrong), len(self.undecided), len(self._with("right"))
        return f"Gradients of the weights: {wrong} wrong, {undecided} undecided, {right} right."

    def _table(self) -> list[list[str]]:
        table = [["weight", "verdict", "autograd", "finite differences", ""]]
        order: list[Verdict] = ["wrong", "undecided", "right"]
        room = MAX_ROWS
        for verdict in order:
            rows = self._with(verdict)
            for name, _, *slopes, note in rows[:room]:
                figures = ["" if slope is None else f"{slope:+.5g}" for slope in slopes]
                table.append([name, verdict, *figures, note])
            if len(rows) > room:
                table.append([f"{len(rows) - room} {'more' if room else 'of them'}", verdict])
                table[-1] += [""] * 3
            room = max(0, room - len(rows))
        return table

    def _notes(self) -> list[str]:
        notes = ["Each figure is the loss's slope along one random direction in that weight."]
        if self.sample_note:
            notes.append(self.sample_note)
        if not self.wrong and not self._confirms_any():
            notes.append("Nothing was confirmed: every gradient is zero or undecided.")
        return [*notes, "A deliberate detach() or no_grad() shows up as wrong too."]


def check_gradients(loss_fn: Callable[..., Tensor], model: nn.Module) -> GradientCheck:
    """Compares autograd's gradient of each trainable weight with finite differences of the loss.

    The model, its `.grad` and the global random states stay as they were. A deliberate detach
    shows up as wrong too. Of more than 200 tensors it checks a sample, and a smaller one past
    10 million elements. It refuses a model with more than 100 million.

    Args:
        loss_fn: runs the forward pass on one fixed batch, and returns the scalar loss. It takes
            no argument, or the model. It is called twice for each weight, and more in doubt.
            It runs in float64, so a tensor that it stores outside any module is float64 too.
        model: the model, or the part of it to check.
    """
    loss_fn = _without_arguments(loss_fn, model)
    with paused(), torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
        weights = _trainable_weights(model)
        sample, sample_note = _sample(list(weights), model)
        loss, gradients = _loss_and_gradients(loss_fn, model, weights)
        # Terms that cancel leave a small loss with the rounding error of a large one.
        sizes = [(g * (1 + weights[name].detach().abs())).norm() for name, g in gradients.items()]
        gradient_size = math.hypot(*filter(math.isfinite, map(float, sizes)))
        probe = _Probe(loss_fn, model, loss, gradient_size)
        probe.require_same_loss()
        rows = [
            probe.compare(name, weight, gradients.get(name))
            if name in sample
            else Row(name, "undecided", note="not checked")
            for name, weight in weights.items()
        ]
        probe.require_same_loss()
    return GradientCheck(rows, sample_note)


def _without_arguments(loss_fn: Callable[..., Tensor], model: nn.Module) -> Callable[[], Tensor]:
    example = "as in check_gradients(lambda: criterion(model(x), y), model)"
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}, {example}.")
    if callable(loss_fn):
        function = loss_fn.forward if isinstance(loss_fn, nn.Module) else loss_fn
        for arguments in [()] if loss_fn is model else [(), (model,)]:
            try:
                inspect.signature(function).bind(*arguments)
            except TypeError:
                continue
            return partial(loss_fn, *arguments)
    raise TypeError(f"loss_fn must be a function that takes no argument, or the model, {example}.")


def _trainable_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    if any(nn.parameter.is_lazy(weight) or weight.is_meta for weight in model.parameters()):
        raise ValueError("The model has lazy or meta weights, with no values yet. Initialize them.")
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not weights:
        raise ValueError("The model has no weight that requires grad, so nothing can be checked.")
    return weights


def _sample(names: list[str], model: nn.Module) -> tuple[set[str], str]:
    elements = sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
    if elements > MAX_ELEMENTS:
        raise ValueError(
            f"The model has {elements:,} elements, and check_gradients takes {MAX_ELEMENTS:,} at "
            "most, since it copies them in float64. Check a narrower model with the same code."
        )
    count = min(MAX_TENSORS, MAX_COPIED // max(elements, 1))
    if len(names) <= count:
        return set(names), ""
    return set(random.Random(0).sample(names, count)), (
        f"The model is large, so only a sample of {count} of its {len(names):,} weights was "
        "checked. To check others, pass a submodule as the model."
    )


def _loss_and_gradients(
    loss_fn: Callable[[], Tensor], model: nn.Module, weights: dict[str, nn.Parameter]
) -> tuple[float, dict[str, Tensor]]:
    """A weight that backward doesn't reach has no entry."""
    with Float64Copies(model).in_use() as copies:
        loss = copies.run(loss_fn)
        if not math.isfinite(loss.item()):
            raise ValueError(f"The loss is {loss.item()}, which has no derivative to check.")
        if loss.requires_grad:
            copies.backward(loss)
        found = {name: copies.of(weight).grad for name, weight in weights.items()}
        return loss.item(), {name: g.to_dense() for name, g in found.items() if g is not None}


@dataclass
class _Probe:
    """Measures the loss near the weights' present values."""

    loss_fn: Callable[[], Tensor]
    model: nn.Module
    loss: float
    gradient_size: float

    @property
    def rounding(self) -> float:
        return ROUNDING * (abs(self.loss) + self.gradient_size)

    def require_same_loss(self) -> None:
        with Float64Copies(self.model).in_use() as copies:
            again = copies.run(self.loss_fn).item()
        if not abs(again - self.loss) <= self.rounding:
            raise ValueError(
                f"loss_fn gave {self.loss} and then {again} for the same weights. Use one fixed "
                "batch, and make any random generator or state of your own anew in each call."
            )

    def slopes(self, weight: Tensor, direction: Tensor, step: float) -> tuple[float, float]:
        """The central difference, and the gap between the left and the right slope."""
        losses = []
        for move in (-step, step):
            with Float64Copies(self.model).in_use() as copies:
                copies.of(weight).detach().add_(direction, alpha=move)
                losses.append(copies.run(self.loss_fn).item())
        left, right = (self.loss - losses[0]) / step, (losses[1] - self.loss) / step
        return (left + right) / 2, abs(left - right)

    def compare(self, name: str, weight: Tensor, gradient: Tensor | None) -> Row:
        direction = _direction(weight, seed=name)
        claimed = 0.0 if gradient is None else (gradient.conj() * direction).sum().real.item()
        row = partial(Row, name, autograd=None if gradient is None else claimed)
        # A short step crosses few kinks, but a small slope needs a longer one to beat rounding.
        needed = 10 * self.rounding / (TOLERANCE * abs(claimed)) if abs(claimed) > 0 else LONG_STEP
        first_step = min(max(needed, SHORT_STEP), LONG_STEP)
        last_slope, last_gap = math.nan, 0.0
        for step in (first_step / 10**power for power in range(5)):
            slope, gap = self.slopes(weight, direction, step)
            noise, size = self.rounding / step, max(abs(slope), abs(claimed))
            error = abs(slope - claimed) if math.isfinite(claimed) else math.inf
            # Curvature makes a gap that shrinks with the step. A kink's gap stays.
            smooth = math.isfinite(gap) and gap <= max(noise, last_gap / 5)
            if error < TOLERANCE * size and (smooth or gap < 100 * TOLERANCE * size):
                return row("right", measured=slope)
            if smooth and error <= noise:
                if size == 0 or size <= noise < TOLERANCE * self.gradient_size:
                    return row("right", measured=slope, note=_ZERO)
                if noise < 10 * TOLERANCE * size:
                    return row("right", measured=slope)
                return row("undecided", measured=slope, note="lost in rounding")
            doubt = 10 * abs(slope - last_slope) + 2 * noise + TOLERANCE * abs(slope)
            if smooth and error > doubt and self._confirms(weight, direction, step, slope, claimed):
                note = "backward doesn't reach it" if gradient is None else ""
                return row("wrong", measured=slope, note=note)
            last_slope, last_gap = slope, gap
        note = "a kink, a jump or rounding" if math.isfinite(gap) else "no finite loss nearby"
        return row("undecided", measured=slope, note=note)

    def _confirms(
        self, weight: Tensor, direction: Tensor, step: float, slope: float, claimed: float
    ) -> bool:
        """Rules out two ways in which a steady slope can differ from a right gradient."""
        error = abs(slope - claimed) if math.isfinite(claimed) else math.inf
        # Rounding to float32, as in NumPy code, can hide a path from every short step.
        if abs(self.slopes(weight, direction, LONG_STEP)[0] - claimed) < error / 10:
            return False
        # At a tie, as in a median, left and right agree, but the slopes don't add up.
        part = _direction(weight, seed="part")
        parts = [self.slopes(weight, half, step)[0] for half in (part, direction - part)]
        return abs(sum(parts) - slope) < error / 10


def _direction(weight: Tensor, seed: str) -> Tensor:
    generator = torch.Generator().manual_seed(random.Random(seed).getrandbits(32))
    direction = torch.randn(weight.shape, dtype=widened(weight.dtype), generator=generator)
    return (direction / direction.norm()).to(weight.device)

"""What one run of a training program did, as plain data."""

import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

MAX_UPDATES = 200


class Update(NamedTuple):
    """A weight as `optimizer.step()` found it. Arrays don't count as the program's tensors."""

    value: np.ndarray
    gradient: np.ndarray | None
    unclipped: np.ndarray | None  # the gradient as the last backward left it


@dataclass(eq=False)
class Weight:
    """A parameter, or another leaf that requires grad."""

    index: int  # the same in every run of one program
    shape: tuple[int, ...]
    name: str = ""
    appearances: int = 0  # as an argument of a PyTorch call
    first_use: int | None = None  # the appearance that first put it in a graph
    order_of_use: int = sys.maxsize
    is_reached: bool = False
    start: np.ndarray | None = None
    end: np.ndarray | None = None
    updates: dict[int, Update] = field(default_factory=dict)  # by step, from 1

    def value_after(self, step: int) -> np.ndarray | None:
        later = (update.value for at, update in self.updates.items() if at > step)
        return next(later, self.start if self.end is None else self.end)

    def moves_at(self, step: int) -> bool:
        update, after = self.updates.get(step), self.value_after(step)
        return update is not None and not np.array_equal(update.value, after)  # type: ignore[arg-type]

    @property
    def moves(self) -> bool:
        return any(map(self.moves_at, self.updates))

    @property
    def gets_gradient(self) -> bool:
        return any(update.gradient is not None for update in self.updates.values())


class Draw(NamedTuple):
    """A call that took random numbers, and the generator's state before it."""

    kind: tuple[Any, ...]
    state: bytes
    backward_calls: int  # before it


@dataclass
class Script:
    """What a run is given in place of its own random numbers and weights."""

    draws: list[Draw] = field(default_factory=list)
    starts: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)  # by index, appearance
    values: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)  # by index, update
    last_update: int = MAX_UPDATES


@dataclass
class Trial:
    """What one run did. A new step begins when a weight is updated again."""

    program: Callable[[], Any] = field(default=lambda: None, repr=False)
    error: str = ""
    error_step: int = 0  # 0 if unknown: before any update, or with several optimizers
    error_frames: list[traceback.FrameSummary] = field(default_factory=list)
    result: Any = None
    weights: list[Weight] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    step_of_update: list[int] = field(default_factory=list)  # for each `optimizer.step()`
    losses: list[float] = field(default_factory=list)  # the sum of each step's backward calls
    live_nodes: list[int] = field(default_factory=list)  # at each step
    live_bytes: list[int] = field(default_factory=list)  # of tensors, at each step
    revisited_nodes: int = 0  # that backward ran both before and after an update
    needless_retain_graph: bool = False

    @property
    def steps(self) -> int:
        return len(self.losses)

    @property
    def unoptimized(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.is_reached and not weight.updates]

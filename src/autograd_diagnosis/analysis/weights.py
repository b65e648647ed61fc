"""The record of each weight, and of the optimizers and the calls that act on its gradient.

`WeightLog` writes it, and detectors only read it. It holds no tensor. Moments are counts of
events, and 0 is never.
"""

import weakref
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch

from autograd_diagnosis import thresholds
from autograd_diagnosis.trace.sites import Site
from autograd_diagnosis.trace.user_code import Call


class Action(Enum):
    """What can be done to a weight's `.grad`."""

    BACKWARD = "backward"
    CLEARED = "cleared"
    ASSIGNED = "assigned"
    WRITTEN = "written"
    READ = "read"
    CLIPPED = "clipped"
    UNSCALED = "unscaled"
    STEP = "step"


class Gradient(Enum):
    MISSING = "missing"
    ZERO = "zero"
    NON_FINITE = "non-finite"
    FINITE = "finite"


class Making(NamedTuple):
    """Where a tensor's values were first made, and where they got their present dtype."""

    site: Site | None = None
    moment: int = 0
    dtype_set_at: Site | None = None
    updates: int = 0  # the training steps before it


@dataclass(eq=False)
class Pass:
    """One backward call that added to `.grad`."""

    site: Site
    moment: int
    step: int  # as in the trace's history
    weights: set["Weight"]
    kept_by: set["Weight"]  # those in an optimizer, until their gradients are cleared
    has_hooks: bool
    applied_by: set["Optimizer | None"] = field(default_factory=set)  # None is an update by hand
    wiped_at: Site | None = None
    was_read: bool = False


@dataclass(eq=False)
class Clip:
    """A line that clips gradients. `updates` are the training steps in which it ran."""

    site: Site
    limit: float
    weights: set["Weight"] = field(default_factory=set)
    updates: set[int] = field(default_factory=set)
    updates_with_weights: set[int] = field(default_factory=set)
    last_run: int = 0
    is_copy: bool = False  # It returns a clipped copy, and leaves `.grad` as it was.
    has_changed_any: bool = False
    is_used: bool = False  # A step or the program took a gradient that it had clipped.
    is_after_unscaling: bool = False
    unscaled_later: tuple[Site, float] | None = None  # where, and the scale


class Event(NamedTuple):
    """`site` is None for a `.grad` that was found to be None."""

    action: Action
    site: Site | None
    backward: Pass | None = None
    clip: Clip | None = None


# All that was done to a `.grad` from one update to the next, which is its last event.
Round = tuple[Event, ...]


@dataclass(eq=False)
class Weight:
    storage: weakref.ref[Any] | None
    bit: int  # as in `DataFlow`
    made: Making
    is_parameter: bool
    name: str = ""
    model_depth: int = 1  # how many parts of the name are the outermost module's
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    trainable: bool = True
    is_only_in_optimizer: bool = False  # The program has no other way to it.
    is_moving: bool = False  # `.data` is being replaced, so it will have another storage.
    seen: int = 0
    switched: tuple[Site, int] | None = None  # the last change of `requires_grad`
    initialised_at: Site | None = None
    optimizers: list["Optimizer"] = field(default_factory=list)
    uses: dict[Site, None] = field(default_factory=dict)
    terms: dict[str, None] = field(default_factory=dict)  # of the losses that reach it
    is_differentiated: bool = False  # by `autograd.grad`

    # What was done to `.grad`, while the trace was early.
    events: deque[Event] = field(default_factory=lambda: deque(maxlen=256))
    rounds: deque[Round] = field(default_factory=lambda: deque(maxlen=thresholds.REPEATS))
    is_round_whole: bool = True
    backwards: dict[Site, None] = field(default_factory=dict)
    gradient_read: int = 0  # by the program
    updated: int = 0  # by a write, since training began
    updated_at: Site | None = None

    # What `StepMeter` measured.
    gradients: Counter[Gradient] = field(default_factory=Counter)
    zero_steps: int = 0  # in a row, up to the latest
    gradient_norm: float | None = None
    largest_norm: float = 0.0
    is_noise: bool = False  # The latest gradient is tiny, beside its earlier ones or its peers'.
    change: float | None = None  # in the latest step, as a share of its norm
    has_changed: bool = False
    is_all_zeros: bool = False
    stuck_steps: int = 0  # in a row, with a gradient and hardly an element changed
    share_changed: float = 0.0  # the most in any of those
    checksums: dict[int, float] = field(default_factory=dict)  # by the optimizer's step
    gradient_died_at: tuple[str, Call | None] | None = None  # the operation, and its line

    @property
    def label(self) -> str:
        return self.name or str(self.shape)

    @property
    def is_optimized(self) -> bool:
        """Whether an optimizer has stepped it, or one that still lives holds it."""
        return any(optimizer.steps or optimizer.alive() for optimizer in self.optimizers)

    @property
    def has_had_gradient(self) -> bool:
        """Whether it ever had one that was not zero."""
        return bool(self.gradients[Gradient.FINITE] or self.gradients[Gradient.NON_FINITE])

    @property
    def is_stuck(self) -> bool:
        return self.stuck_steps >= thresholds.STUCK_STEPS


@dataclass(eq=False)
class Optimizer:
    alive: weakref.ref[Any]
    kind: str
    made_at: Site | None
    made: int
    variable: str = ""
    weights: dict[Weight, None] = field(default_factory=dict)
    at_rate_0: set[Weight] = field(default_factory=set)  # in every step so far
    steps: int = 0
    idle_steps: int = 0  # in a row, in which none of its weights had a gradient
    step_line: Call | None = None
    first_stepped: int = 0
    stepped: int = 0
    follows: Pass | None = None  # the last backward before its latest early step

    @property
    def name(self) -> str:
        return self.variable or self.kind

    @property
    def in_code(self) -> str:
        """For a fix, in which its class would not do."""
        return self.variable or "optimizer"

    @property
    def bits(self) -> int:
        return sum({weight.bit for weight in self.weights})

    @property
    def line(self) -> Call | None:
        return self.made_at.line if self.made_at else None


def labels(weights: Iterable[Weight]) -> list[str]:
    return [weight.label for weight in weights]


def since_cleared(events: Iterable[Event]) -> list[Event]:
    """The events that made the gradient what it is now."""
    found: list[Event] = []
    for event in events:
        found.append(event)
        if event.action is Action.CLEARED:
            found.clear()
    return found

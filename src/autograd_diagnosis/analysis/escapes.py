"""Numbers and arrays that left PyTorch, by `.item()` or `.numpy()`, and whether they came back.

No mode can follow them outside. So a number is known by its value, and by how that changes from
step to step. An array is known by its size, or by coming back before any other layer has run.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import product
from typing import Any

from autograd_diagnosis.analysis.cuts import Cut
from autograd_diagnosis.thresholds import REPEATS
from autograd_diagnosis.trace.sites import Site

OPERATIONS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__"}
_MOST = 16  # of lines, and of the numbers of one line


@dataclass(eq=False)
class _Left:
    """What has left at one line in this step."""

    cuts: dict[Cut, None] = field(default_factory=dict)
    numbers: list[float] = field(default_factory=list)  # the latest first
    size: int = 0  # of the latest array
    total_size: int = 0
    layers: int = 0  # that had run by then. With none, it is from the last step, for its log.

    @property
    def values(self) -> list[float]:
        """What a program makes of the numbers: their sum, their mean, or one of the latest."""
        total = sum(self.numbers)
        return [total, total / len(self.numbers), *self.numbers[:_MOST]] if self.numbers else []


class Escapes:
    def __init__(self) -> None:
        self.left: dict[Site, _Left] = {}  # the latest first
        self.layers = 0  # the operations on a weight in this step
        self._turns: Counter[Site] = Counter()
        # By a line's turn in a step: the numbers it gave PyTorch, with the values that had left.
        self._given: dict[tuple[Site, int], deque[tuple[float, dict[Any, float]]]] = {}

    def end_step(self) -> None:
        self.left, self.layers, self._turns = {}, 0, Counter()

    def leave(self, site: Site, cuts: Iterable[Cut], result: Any, size: int) -> None:
        left = self.left.pop(site, None) or _Left()
        left.cuts = dict.fromkeys([*cuts, *left.cuts])
        left.size, left.total_size, left.layers = size, left.total_size + size, self.layers
        if type(result) in (float, int):
            left.numbers = [result, *left.numbers[:255]]
        self.left = dict([(site, left), *self.left.items()][:_MOST])

    def behind_array(self, site: Site, size: int, items: list[Any]) -> list[Cut]:
        """The cuts that are surely behind an array or a list that PyTorch is given."""
        recent = [left for left in self.left.values() if left.layers]
        same_size = [left for left in recent if size in (left.size, left.total_size)]
        straight_back = [left for left in self._arrays()[:1] if left.layers == self.layers]
        return _cuts(self._with_any(items) or self._on_line(site) or same_size or straight_back)

    def behind_number(self, site: Site, number: float, is_term: bool) -> tuple[list[Cut], bool]:
        """The cuts that are surely behind a number, and whether it looks like a measurement."""
        found = self._with_any([number])
        self._turns[site] += 1
        if self._turns[site] > _MOST:
            return _cuts(found), False
        seen = self._given.setdefault((site, self._turns[site]), deque(maxlen=REPEATS))
        values = {(at, i): v for at, left in self.left.items() for i, v in enumerate(left.values)}
        seen.append((number, values))
        numbers = [given for given, _ in seen if math.isfinite(given)]
        is_always_new = len(set(numbers)) == REPEATS
        for key in values if is_always_new and not found else ():
            if _follows(numbers, [then.get(key, math.nan) for _, then in seen]):
                found.append(self.left[key[0]])
        # A constant that is added to a loss may stand on any line.
        if not found and (not is_term or len(set(numbers)) > 1):
            found = self._on_line(site)
        looks_measured = is_always_new and not all(map(_is_simple_fraction, numbers))
        return _cuts(found or (self._arrays()[:1] if looks_measured else [])), looks_measured

    def guesses(self, with_logs: bool) -> list[Cut]:
        """Whole arrays come back more often than single numbers, which are mostly for logs."""
        found = [left for left in self.left.values() if with_logs or left.layers]
        return _cuts(sorted(found, key=lambda left: bool(left.numbers)))

    def _arrays(self) -> list[_Left]:
        return [left for left in self.left.values() if left.layers and not left.numbers]

    def _with_any(self, numbers: list[Any]) -> list[_Left]:
        """Round numbers are equal by chance, so one of those must be the very same object."""
        sizes = {abs(number) for number in numbers if type(number) is float and number % 0.125}
        objects = {id(number) for number in numbers if type(number) is float}
        return [
            left
            for left in self.left.values()
            if any(abs(value) in sizes or id(value) in objects for value in left.values)
        ]

    def _on_line(self, site: Site) -> list[_Left]:
        # A comprehension has a frame of its own, on the same line.
        lines = ((at.line, left) for at, left in self.left.items())
        return [left for line, left in lines if line and site.line and line[:2] == site.line[:2]]


def _cuts(found: Iterable[_Left]) -> list[Cut]:
    return [cut for left in found for cut in left.cuts]


def _follows(numbers: list[float], values: list[float]) -> bool:
    """Whether the numbers are a linear function of the values, a power, or their log or exp."""
    for xs, ys in product(*((some, list(map(_log, some))) for some in (values, numbers))):
        if len(set(xs)) == len(xs):
            slopes = [(y - ys[0]) / (x - xs[0]) for x, y in zip(xs[1:], ys[1:], strict=True)]
            if slopes[0] and math.isclose(slopes[0], slopes[-1], rel_tol=1e-6):
                return True
    return False


def _log(number: float) -> float:
    return math.log(abs(number)) if number else math.nan


def _is_simple_fraction(number: float) -> bool:
    """As a schedule's values mostly are."""
    return math.isclose(Fraction(number).limit_denominator(1000), number)

"""Runs a correct program at another run's weights, and with its random numbers.

That gives the right gradients for that very run, whatever its optimizer, rates and seed.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from autograd_clinic.teaching.judging.recorder import run_trial
from autograd_clinic.teaching.judging.trial import Draw, Script, Trial, Weight

Pairs = dict[Weight, Weight]  # for a weight of the reference, the one that plays its part


@dataclass
class Match:
    trial: Trial
    reference: Trial
    pairs: Pairs
    optional: set[Weight]  # that this reference trains, and another leaves frozen

    @cached_property
    def should_learn(self) -> list[Weight]:
        """The reference's weights, without the optional ones that the run leaves frozen too."""
        return [
            weight
            for weight in self.reference.weights
            if weight.gets_gradient
            and not (
                weight in self.optional and weight in self.pairs and not self.pairs[weight].moves
            )
        ]

    @cached_property
    def replay(self) -> Trial:
        script = Script(_training_draws(self.trial, self.reference))
        for theirs, mine in self.pairs.items():
            if theirs.updates and theirs.first_use and mine.start is not None:
                script.starts[theirs.index, theirs.first_use] = mine.start
            for update, step in enumerate(self.reference.step_of_update):
                if (value := mine.value_after(step)) is not None:
                    script.values[theirs.index, update] = value
        return run_trial(self.reference.program, script)


def _training_draws(trial: Trial, reference: Trial) -> list[Draw]:
    """Without those of a validation pass: between two backward calls, the last ones train."""
    most: Counter[Any] = Counter()
    for (kind, _), count in Counter((d.kind, d.backward_calls) for d in reference.draws).items():
        most[kind] = max(most[kind], count)
    later: Counter[Any] = Counter()
    kept = []
    for draw in reversed(trial.draws):
        later[draw.kind, draw.backward_calls] += 1
        if not draw.backward_calls or later[draw.kind, draw.backward_calls] <= most[draw.kind]:
            kept.append(draw)
    return kept[::-1]


def matches(trial: Trial, references: Sequence[Trial]) -> Iterator[Match]:
    for reference in references:
        optional = {
            weight
            for other in references
            for weight, twin in _pair(other, reference, _same_name).items()
            if not twin.gets_gradient
        }
        tried: list[Pairs] = []
        # Layers of equal shape may have been renamed, made in another order, or used in another.
        for is_same in (_same_name, _same_start, lambda *_: False):
            if (pairs := _pair(trial, reference, is_same)) not in tried:
                tried.append(pairs)
                yield Match(trial, reference, pairs, optional)


def _pair(trial: Trial, reference: Trial, is_same: Callable[[Weight, Weight], bool]) -> Pairs:
    """Pairs weights of equal shape: first those that `is_same`, and the rest in order of use."""

    def order(weight: Weight) -> tuple[bool, bool, int]:
        return weight.first_use is None, not weight.updates, weight.order_of_use

    def sizes(weight: Weight) -> list[int]:
        return [size for size in weight.shape if size != 1]

    pairs: Pairs = {}
    free = sorted(trial.weights, key=order)
    for fits in (is_same, lambda *_: True):
        for theirs in sorted(
            set(reference.weights) - set(pairs), key=lambda w: (order(w), w.index)
        ):
            found = (mine for mine in free if sizes(mine) == sizes(theirs) and fits(mine, theirs))
            if mine := next(found, None):
                pairs[theirs] = mine
                free.remove(mine)
    return pairs


def _same_name(mine: Weight, theirs: Weight) -> bool:
    return bool(mine.name) and mine.name == theirs.name


def _same_start(mine: Weight, theirs: Weight) -> bool:
    if mine.start is None or theirs.start is None:
        return False
    return np.array_equal(mine.start.ravel(), theirs.start.ravel())

"""Whether the ranks of a job still agree on their weights, from checksums in their reports."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autograd_diagnosis.report.text import listing

DRIFT = (
    "The ranks disagree on {names} by step {step}, so each trains a model of its own. In one "
    "step: {history}.{wrapped} That is right if each rank is meant to have its own weights."
)
WRAPPED = (
    " DistributedDataParallel, made at {place}, averages only the gradients of a forward pass that "
    "goes through it, outside `no_sync()`."
)


@dataclass(frozen=True)
class Replica:
    """One rank's weights, by name. Checksums are by the optimizer's step, and "0" is the start."""

    wrapped_at: str | None
    checksums: dict[str, dict[str, float]]
    histories: dict[str, list[str]]


def drift(replicas: Sequence[Replica]) -> list[str]:
    """Without DistributedDataParallel, only weights that began equal are taken for replicas."""
    wrapped_at = next(filter(None, (replica.wrapped_at for replica in replicas)), None)
    drifted: dict[str, int] = {}
    for name in replicas[0].checksums if len(replicas) > 1 else ():
        sums = [replica.checksums[name] for replica in replicas if name in replica.checksums]
        steps = sorted(set(sums[0]).intersection(*sums), key=int)
        apart = [
            s
            for s in steps
            if not all(math.isclose(sums[0][s], other[s], rel_tol=1e-6) for other in sums)
        ]
        if apart and apart[-1] == steps[-1] and (wrapped_at or apart[0] != "0"):
            drifted[name] = max(int(apart[0]), 1)
    if not drifted:
        return []
    first = next(iter(drifted))
    history = dict.fromkeys(event for r in replicas for event in r.histories.get(first, ()))
    facts = {
        "names": listing(list(drifted)),
        "step": min(drifted.values()),
        "history": "; ".join(history),
    }
    return [DRIFT.format(**facts, wrapped=WRAPPED.format(place=wrapped_at) if wrapped_at else "")]

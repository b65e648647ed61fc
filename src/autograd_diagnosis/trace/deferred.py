"""Keeps numbers on their device, and fetches them together, so that a step waits for it once."""

from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from autograd_diagnosis.graph import internals
from autograd_diagnosis.trace.history import History

_MOST_WAITING = 20_000


class _Waiting(NamedTuple):
    tensors: list[Tensor]
    use: Callable[[list[float]], None]
    is_on_cpu: bool


class Deferred:
    def __init__(self, history: History) -> None:
        self._history = history
        # Hooks add to this from the thread that runs backward.
        self._waiting: deque[_Waiting] = deque()
        self._devices: set[torch.device] = set()
        self._waited_at = -1, 0

    def add(
        self, tensors: list[Tensor], use: Callable[[list[float]], None], is_on_cpu: bool
    ) -> None:
        """`use` will get the values of these scalars and vectors, as one list."""
        self._devices.update(tensor.device for tensor in tensors)
        self._waiting.append(_Waiting(tensors, use, is_on_cpu))

    def flush(self, may_wait: bool, must_wait: bool) -> None:
        """Passes numbers on in the order they came. Waits at most once between two updates."""
        if not self._waiting:
            return
        now = updates, clears = self._history.updates, self._history.clears
        # Steps that are skipped make no update, and show only in how often gradients are cleared.
        if may_wait and (updates != self._waited_at[0] or clears >= self._waited_at[1] + 8):
            self._waited_at, must_wait = now, True
        must_wait |= len(self._waiting) > _MOST_WAITING
        must_wait = must_wait and not any(map(internals.is_capturing, self._devices))
        taken = []
        while self._waiting and (must_wait or self._waiting[0].is_on_cpu):
            taken.append(self._waiting.popleft())
        fetched = iter(fetch([tensor for waiting in taken for tensor in waiting.tensors]))
        for tensors, use, _ in taken:
            use([number for numbers in islice(fetched, len(tensors)) for number in numbers])


def fetch(tensors: list[Tensor]) -> list[list[float]]:
    """The values of scalars and vectors, with one copy from each device."""
    groups: dict[torch.device, dict[torch.dtype, list[Tensor]]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.device, {}).setdefault(tensor.dtype, []).append(tensor)
    values: dict[int, list[float]] = {}
    for by_type in groups.values():
        widest = torch.float64 if torch.float64 in by_type else torch.float32
        numbers = iter(torch.cat([torch.hstack(s).to(widest) for s in by_type.values()]).tolist())
        for some in by_type.values():
            values.update((id(tensor), list(islice(numbers, tensor.numel()))) for tensor in some)
    return [values[id(tensor)] for tensor in tensors]

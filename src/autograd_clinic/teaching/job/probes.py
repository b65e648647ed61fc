"""Tries the network and the data set that a run of the script has made. Spoilers ahead."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autograd_clinic.datasets.smears import KINDS


def path_fault(model: nn.Module, batch: Tensor) -> str:
    """Empty if each feature map that a forward pass uses has its path back to the images."""
    # Of another size than in training, so that nothing kept from then can fit.
    count = 5 if len(batch) == 3 else 3
    try:
        with _CutFinder(count) as finder:
            model(torch.randn(count, *batch.shape[1:], requires_grad=True))
    except RuntimeError:
        return "a forward pass by itself, as in validation, still reads an old tensor"
    return "a gradient path is now cut" if finder.has_found else ""


@torch.no_grad()
def is_linear(model: nn.Module, batch: Tensor) -> bool:
    """Whether the output for an image lies midway between those for two images around it."""
    # Large, so that it shows beside the biases.
    image = 1000 * torch.randn(batch.shape[1:])
    below, middle, above = model.eval()(torch.stack([-image, 0 * image, image]))[-1]
    return bool((below + above - 2 * middle).norm() < 0.01 * (above - below).norm())


def loses_labels(dataset: Any, at_least: int) -> bool:
    """Whether smears are missing, or the targets of one lack a kind of cell. Each has all kinds."""
    with suppress(TypeError, ValueError, LookupError):  # Targets in another form can't be read.
        for index in range(len(dataset)):
            _, targets = dataset[index]
            classes = torch.cat([target[target[..., 0] == 1][:, 5] for target in targets])
            if len(classes.unique()) < len(KINDS):
                return True
        return len(dataset) < at_least
    return False


class _CutFinder(TorchFunctionMode):
    """Looks for a batch of feature maps with no graph, in an operation that is recorded."""

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self._batch_size, self.has_found = batch_size, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.requires_grad:
            given = [one for arg in args for one in (arg if type(arg) in (list, tuple) else [arg])]
            maps = [one for one in given if isinstance(one, Tensor) and one.ndim == 4]
            self.has_found |= any(len(m) == self._batch_size and not m.requires_grad for m in maps)
        return result

"""Measures each of the job's five faults, in short runs on generated smears. Spoilers ahead.

No source text is read. An error would hide the other faults, so these runs can't raise one for a
freed or overwritten tensor: each backward retains its graph, and each node saves copies.
"""

import contextlib
import gc
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from autograd_clinic.models import yolov3
from autograd_clinic.teaching.job.scripts import run_script

ANCHORS, OUTPUT_CHANNELS = 3, 3 * 8
# A batch counts as old once two updates have followed it, and a few old ones are no growth.
FEWEST_UPDATES, OLD_BATCHES = 8, 2


@dataclass(eq=False)
class _Batch:
    """One recorded forward pass. It lives as long as that pass's graph."""

    number: int
    updates_before: int


class Observation:
    """What one run of the script did."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self.updates = 0
        self.model: nn.Module | None = None
        self.dataset: Any = None  # that of the first DataLoader
        self.reuses_graph = self.keeps_feature_maps = self.keeps_graphs = False
        self.is_finite = self.is_aligned = True
        self._batches, self._reached, self._trained = 0, set[int](), set[int]()
        self.images = torch.empty(0)
        self._has_seen_objects = False
        self._last_outputs: dict[int, Tensor] = {}
        self._graphs: weakref.WeakSet[_Batch] = weakref.WeakSet()
        self._maps: weakref.WeakKeyDictionary[Any, _Batch] = weakref.WeakKeyDictionary()

    @property
    def passes_without_backward(self) -> int:
        return self._batches - len(self._reached)

    @property
    def learns_positions(self) -> bool:
        return self.is_aligned and self._has_seen_objects

    @property
    def weights(self) -> list[nn.Parameter]:
        return list(self.model.parameters()) if self.model else []

    @property
    def trains_every_weight(self) -> bool:
        return all(id(weight) in self._trained for weight in self.weights)

    def before_module(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if self.model is None and any(isinstance(one, nn.Conv2d) for one in module.modules()):
            self.model = module
        if module is not self.model or not torch.is_grad_enabled():
            return
        self._batches, self.images = self._batches + 1, inputs[0].detach()
        if self._old_batches() != (self.keeps_feature_maps, self.keeps_graphs):
            gc.collect()  # What only a cycle keeps alive is not a leak.
            maps, graphs = self._old_batches()
            self.keeps_feature_maps |= maps
            self.keeps_graphs |= graphs

    def _old_batches(self) -> tuple[bool, bool]:
        def are_many(batches: Any) -> bool:
            old = {batch.number for batch in batches if batch.updates_before < self.updates - 1}
            return len(old) > OLD_BATCHES

        return are_many(self._maps.values()), are_many(self._graphs)

    def after_module(self, module: nn.Module, _: Any, output: Any) -> None:
        if not isinstance(output, Tensor) or output.ndim != 4:
            return
        is_prediction = isinstance(module, nn.Conv2d) and module.out_channels == OUTPUT_CHANNELS
        if is_prediction:
            self._last_outputs[output.shape[2]] = output.detach()
        if output.grad_fn is None:
            return
        # Weakly, since Python can't collect a cycle that goes through a graph.
        this = weakref.proxy(self)
        number, images, arrivals = self._batches, self.images, set[int]()
        if is_prediction:
            batch = output.grad_fn.metadata["batch"] = _Batch(number, self.updates)  # type: ignore[index]
            self._graphs.add(batch)
            output.register_hook(lambda gradient: this._at_prediction(gradient, images, number))
        else:
            self._maps[output.untyped_storage()] = _Batch(number, self.updates)

        def arrives(_: Tensor) -> None:
            arrivals.add(this._batches)
            this.reuses_graph |= len(arrivals) > 1

        output.register_hook(arrives)

    def _at_prediction(self, gradient: Tensor, images: Tensor, number: int) -> None:
        """Away from the objects, only each anchor's objectness may have a gradient."""
        self._reached.add(number)
        self.is_finite &= bool(gradient.isfinite().all())
        has_object = (gradient != 0).sum(dim=1) > ANCHORS
        background = images.flatten(2).median(dim=2).values[..., None, None]
        contrast = (images - background).abs().sum(dim=1)
        is_drawn = F.adaptive_max_pool2d(contrast, gradient.shape[2:]) > 0.2 * contrast.max()
        self._has_seen_objects |= bool(has_object.any())
        self.is_aligned &= bool(is_drawn[has_object].all())

    def before_detect(self, outputs: list[Tensor]) -> None:
        """Validation must find each cell's numbers in that cell too."""
        for output in outputs:
            if (made := self._last_outputs.get(output.shape[2])) is not None:
                read = output.permute(0, 2, 3, 1, 4).flatten(3).sort().values
                wanted = made.permute(0, 2, 3, 1).sort().values.to(read)
                self.is_aligned &= read.shape != wanted.shape or torch.equal(read, wanted)

    def before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.updates += 1
        for group in optimizer.param_groups:
            moved = [w for w in group["params"] if w.grad is not None and w.grad.any()]
            self._trained.update(map(id, moved if group["lr"] else []))


def observe(script: Path, data: Path, epochs: int) -> Observation:
    seen = Observation()

    def detect(outputs: Any, *args: Any, detect: Any = yolov3.detect, **kwargs: Any) -> Any:
        seen.before_detect(outputs)
        return detect(outputs, *args, **kwargs)

    def make_loader(*args: Any, make: Any = DataLoader.__init__, **kwargs: Any) -> None:
        make(*args, **kwargs)
        seen.dataset = args[0].dataset if seen.dataset is None else seen.dataset

    with (
        patch.object(DataLoader, "__init__", make_loader),
        register_module_forward_pre_hook(seen.before_module),
        register_module_forward_hook(seen.after_module),
        register_optimizer_step_pre_hook(seen.before_update),
        patch.object(yolov3, "detect", detect),
        _without_autograd_errors(),
    ):
        try:
            run_script(script, "--data", data, "--device", "cpu", "--epochs", epochs)
        except (Exception, SystemExit) as error:
            seen.error = error
    return seen


@contextlib.contextmanager
def _without_autograd_errors() -> Iterator[None]:
    def retaining(*args: Any, backward: Any = torch.autograd.backward, **kwargs: Any) -> None:
        backward(*args[:2], retain_graph=True, inputs=kwargs.get("inputs"))

    copies: list[Tensor] = []

    def save_copy(tensor: Tensor) -> Tensor:
        copies.append(tensor.detach().clone())
        return copies[-1]

    def drop_copies(*_: Any) -> None:
        """After an update their values don't matter, and a leak would fill the memory with them."""
        for copy in copies:
            if copy.is_floating_point():
                copy.data = copy.new_zeros(()).expand_as(copy)
        copies.clear()

    with (
        patch.object(torch.autograd, "backward", retaining),
        torch.autograd.graph.saved_tensors_hooks(save_copy, Tensor.contiguous),
        register_optimizer_step_post_hook(drop_copies),
    ):
        yield

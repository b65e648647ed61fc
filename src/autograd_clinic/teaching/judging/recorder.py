"""Runs a few training steps, and records what autograd did in them."""

import contextlib
import gc
import io
import itertools
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from autograd_clinic.teaching.judging.trial import MAX_UPDATES, Draw, Script, Trial, Update, Weight
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.names import read_names
from autograd_diagnosis.graph.snapshot import walk
from autograd_diagnosis.session import paused

TOO_LONG = f"A check stops after {MAX_UPDATES} updates. A few are enough."
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_RANDOM = re.compile("rand|normal_?$|uniform|bernoulli|multinomial|dropout")


def run_trial(program: Callable[[], Any], script: Script | None = None) -> Trial:
    """Calls `program` quietly from seed 0. An error is recorded, not raised."""
    recorder = _Recorder(Trial(program), script)
    trial, optimizers = recorder.trial, 0
    with (
        isolated(),
        register_optimizer_step_pre_hook(recorder.before_update),
        register_optimizer_step_post_hook(recorder.after_update),
        recorder,
    ):
        try:
            trial.result = _detached_copy(program())
        except (Exception, SystemExit) as error:
            trial.error = f"{type(error).__name__}: {error}"
            trial.error_frames = traceback.extract_tb(error.__traceback__)
            optimizers = sum(issubclass(type(thing), Optimizer) for thing in gc.get_objects())
    recorder.number_the_steps()
    # A second optimizer means that an update is not always the end of a step.
    trial.error_step = trial.steps + 1 if trial.steps and optimizers == 1 else 0
    trial.needless_retain_graph = recorder.retained and not recorder.repeated
    return trial


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Runs a block quietly from seed 0, and leaves the kernel's random state as it was."""
    with (
        paused(),
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        warnings.catch_warnings(),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        # Hides every older object from gc.get_objects, so only this trial's tensors count.
        gc.freeze()
        try:
            yield
        finally:
            gc.unfreeze()


class _OptimizerCall(NamedTuple):
    backward_calls: int  # before it, in the whole run
    loss: float  # of the backward calls since the one before
    updates: dict[Weight, Update]
    memory: tuple[int, int]


class _Recorder(TorchFunctionMode):
    def __init__(self, trial: Trial, script: Script | None) -> None:
        super().__init__()
        self.trial, self.script, self.measures_memory = trial, script or Script(), script is None
        # Held weakly, or a new input at each step would count as memory that the program keeps.
        self.weights = WeakIdKeyDictionary()
        self.calls: list[_OptimizerCall] = []
        self.unclipped: dict[Weight, np.ndarray | None] = {}
        self.uses, self.backward_calls, self.loss = itertools.count(), 0, 0.0
        self.retained = self.repeated = self.is_recording = self.has_names = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_recording:
            return func(*args, **kwargs)
        if func in _BACKWARDS:
            return self._backward(func, args, kwargs)
        if func == Tensor.grad.__set__ and args[0] in self.weights:  # type: ignore[union-attr]
            self.unclipped[self.weights[args[0]]] = _array(args[1])
        given = _flat([*args, *kwargs.values()])
        unused = [self._appear(tensor) for tensor in given if _is_weight(tensor)]
        if _RANDOM.search(name := getattr(func, "__name__", "")) and not kwargs.get("generator"):
            self._draw(name, given)
        result = func(*args, **kwargs)
        for tensor, weight in filter(None, unused):
            if any(_has_memory(part) and part.grad_fn for part in _flat([result])):
                weight.first_use, weight.order_of_use = weight.appearances, next(self.uses)
                weight.start = _array(tensor)
        return result

    def _weight(self, tensor: Tensor) -> Weight:
        if tensor not in self.weights:
            self.weights[tensor] = Weight(len(self.trial.weights), tuple(tensor.shape))
            self.trial.weights.append(self.weights[tensor])
        return self.weights[tensor]

    def _appear(self, tensor: Tensor) -> tuple[Tensor, Weight] | None:
        """Returns the weight if it has not been in a graph yet."""
        weight = self._weight(tensor)
        if weight.first_use is not None:
            return None
        weight.appearances += 1
        _assign(tensor, self.script.starts.get((weight.index, weight.appearances)))
        return tensor, weight

    def _draw(self, name: str, given: list[Any]) -> None:
        tensors = [value for value in given if isinstance(value, Tensor)]
        sizes = tensors[0].shape if tensors else [size for size in given if type(size) is int]
        kind = ("randn" in name or "normal" in name, *sizes)
        state = torch.get_rng_state().numpy().tobytes()
        # A seed that both programs set gives equal states. Otherwise draws of a kind go in order.
        if alike := [draw for draw in self.script.draws if draw.kind == kind]:
            draw = next((draw for draw in alike if draw.state == state), alike[0])
            self.script.draws.remove(draw)
            state = draw.state
            torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        self.trial.draws.append(Draw(kind, state, self.backward_calls))

    def _backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        self.retained |= bool(kwargs.get("retain_graph") and not kwargs.get("create_graph"))
        outputs = _flat(args[:1])
        for node in walk(output.grad_fn for output in outputs if output.grad_fn):
            if id(self) not in node.metadata:  # type: ignore[operator]
                node.metadata[id(self)] = self  # type: ignore[index]
                leaf = internals.leaf_of(node)
                node.register_prehook(self._counter(None if leaf is None else self._weight(leaf)))
        self.backward_calls += 1
        if func is torch.autograd.grad:
            return func(*args, **kwargs)
        self._name_the_weights()
        self.loss += sum(output.detach().sum().item() for output in outputs)
        func(*args, **kwargs)
        self.unclipped = {weight: _array(tensor.grad) for tensor, weight in self.weights.items()}
        return None

    def _counter(self, weight: Weight | None) -> Callable[[Any], None]:
        runs: list[int] = []

        def count(_: Any) -> None:
            if weight:
                weight.is_reached = True
            elif runs:
                self.repeated = True
                self.trial.revisited_nodes += runs[-1] == runs[0] != len(self.calls)
            runs.append(len(self.calls))

        return count

    def _name_the_weights(self) -> None:
        """Once, by the program's own variables. Those of the outermost function win."""
        if self.has_names:
            return
        self.has_names = True
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code is run_trial.__code__:
                break
            if not frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
                names = read_names(dict(frame.f_locals)).weights
                for tensor, weight in self.weights.items():
                    weight.name = names.get(id(tensor), weight.name)
        for tensor, weight in self.weights.items():
            weight.start = _array(tensor) if weight.start is None else weight.start

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """An optimizer's hooks run inside the mode, and our calls there are not the program's."""
        self.is_recording = True
        try:
            yield
        finally:
            self.is_recording = False

    def before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if closure is None:
            self._note_update(optimizer)
            return None
        calls = itertools.count()

        def noting() -> Any:
            loss = closure()
            if not next(calls):  # Later calls, as in LBFGS, are at weights on trial.
                self._note_update(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": noting}

    def _note_update(self, optimizer: Optimizer) -> None:
        with self._recording():
            self._name_the_weights()
            updates = {}
            for tensor in _tensors_of(optimizer):
                weight = self._weight(tensor)
                value, gradient = _array(tensor), _array(tensor.grad)
                updates[weight] = Update(value, gradient, self.unclipped.get(weight))  # type: ignore[arg-type]
            memory = _live_nodes_and_bytes() if self.measures_memory else (0, 0)
        self.calls.append(_OptimizerCall(self.backward_calls, self.loss, updates, memory))
        self.loss = 0.0
        if len(self.calls) > self.script.last_update:
            raise RuntimeError(TOO_LONG)

    def after_update(self, optimizer: Optimizer, *_: Any) -> None:
        with self._recording():
            for tensor in _tensors_of(optimizer):
                weight = self._weight(tensor)
                _assign(tensor, self.script.values.get((weight.index, len(self.calls) - 1)))
                weight.end = _array(tensor)

    def number_the_steps(self) -> None:
        """Optimizers that run with no backward between them are always in the same step."""
        trial = self.trial
        for _, group in itertools.groupby(self.calls, lambda call: call.backward_calls):
            calls = list(group)
            weights = [weight for call in calls for weight in call.updates]
            is_repeat = any(trial.steps in weight.updates for weight in weights)
            # After step 1, weights that are new to the optimizers have just been unfrozen.
            is_late = trial.steps > 1 and not any(weight.updates for weight in weights)
            if not trial.steps or is_repeat or is_late:
                trial.losses.append(0.0)
                trial.live_nodes.append(calls[0].memory[0])
                trial.live_bytes.append(calls[0].memory[1])
            for call in calls:
                trial.step_of_update.append(trial.steps)
                trial.losses[-1] += call.loss
                for weight, update in call.updates.items():
                    weight.updates.setdefault(trial.steps, update)


def _is_weight(value: Any) -> bool:
    if isinstance(value, nn.Parameter):
        return not nn.parameter.is_lazy(value)
    return (
        isinstance(value, Tensor) and value.requires_grad and value.is_leaf and _has_memory(value)
    )


def _has_memory(value: Any) -> bool:
    """Inside `torch.func`, tensors are wrappers whose numbers can't be read."""
    return isinstance(value, Tensor) and internals.storage_of(value) is not None


def _tensors_of(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _flat(values: Any) -> list[Any]:
    rows = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for row in rows for item in row]


def _array(tensor: Tensor | None) -> np.ndarray | None:
    return None if tensor is None else tensor.detach().to_dense().float().numpy(force=True).copy()


def _assign(tensor: Tensor, value: np.ndarray | None) -> None:
    if value is not None:
        tensor.data.copy_(torch.from_numpy(value).reshape(tensor.shape))


def _live_nodes_and_bytes() -> tuple[int, int]:
    gc.collect()
    tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), Tensor)]
    nodes = []
    for tensor in tensors:
        # Asking for the node of a view raises if its base was changed where that is forbidden.
        with contextlib.suppress(RuntimeError):
            nodes.append(tensor.grad_fn)
    count = sum(internals.leaf_of(node) is None for node in walk(filter(None, nodes)))
    return count, sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _detached_copy(value: Any) -> Any:
    """A copy with no graph, so that a trial keeps nothing of the run alive."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, torch.nn.Module):
        return _detached_copy(value.state_dict())
    if isinstance(value, Mapping):
        return {key: _detached_copy(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_detached_copy(item) for item in value]
    return value

"""Runs a loss function on float64 copies of its tensors, and leaves the originals as they were."""

import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.snapshot import walk

_NARROW = (torch.float16, torch.bfloat16, torch.float32, torch.complex64)
_CASTS = (Tensor.half, Tensor.bfloat16, Tensor.float)
_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float64) if dtype in _NARROW else dtype


class Float64Copies(torch.overrides.TorchFunctionMode):
    """Runs one call of `loss_fn` on float64 copies of the tensors that it uses.

    A tensor has one copy for the whole call, so a write, through `.data` too, has its usual effect
    and never reaches the original. Casting the weights themselves would drop DDP's hooks on them.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}  # with the original, to keep its id
        self.contents: dict[int, tuple[Any, Any]] = {}  # each container, and what it held
        self.undo = ExitStack()

    @contextmanager
    def in_use(self) -> Iterator["Float64Copies"]:
        with self.undo:
            self.undo.callback(self._swap_back)
            self._keep_random_states()
            self._swap_in(self.model)
            # A criterion or a second network has state too.
            hook = nn.modules.module.register_module_forward_pre_hook(self._before_forward)
            self.undo.callback(hook.remove)
            self.undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
            # Importing the compiler takes seconds, and without it nothing is compiled.
            if "torch._dynamo" in sys.modules:
                self.undo.enter_context(torch.compiler.set_stance("force_eager"))
            yield self

    def run(self, loss_fn: Callable[[], Tensor]) -> Tensor:
        first_node = internals.next_sequence_number()
        with self:
            loss = loss_fn()
        loss = torch.tensor(loss) if isinstance(loss, float) else loss
        expected = "loss_fn must return one floating-point number"
        if not isinstance(loss, Tensor):
            raise TypeError(f"{expected}, not {type(loss).__name__}.")
        if loss.numel() != 1 or not loss.is_floating_point():
            raise TypeError(f"{expected}, not a tensor of shape {tuple(loss.shape)}, {loss.dtype}.")
        if loss.grad_fn and internals.sequence_number(loss.grad_fn) < first_node:
            raise ValueError(
                "loss_fn must run the forward pass, not return a loss computed before."
            )
        return self._promoted(loss)

    def backward(self, loss: Tensor) -> None:
        """Fills the copies' `.grad`, and no other."""
        copies = {id(copy) for _, copy in self.copies.values()}
        leaves = map(internals.leaf_of, walk([loss.grad_fn] if loss.grad_fn else []))
        originals = [leaf for leaf in leaves if leaf is not None and id(leaf) not in copies]
        for leaf in originals:
            self.undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        # Given a tensor, backward would turn the mode off for a checkpoint or a custom Function.
        edge, one = torch.autograd.graph.get_gradient_edge(loss), torch.ones_like(loss)
        with self:
            torch.autograd.backward([edge], [one], retain_graph=True)
        # No mode sees the arguments of `Function.apply`, nor those of a graph that was made before.
        for leaf in originals:
            if leaf.grad is not None:
                copy = self.of(leaf)
                copy.grad = leaf.grad.to(copy.dtype) + (0 if copy.grad is None else copy.grad)

    def of(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.copies:
            with torch.enable_grad():
                copy = self._copy(tensor)
            self.copies[id(tensor)] = self.copies[id(copy)] = (tensor, copy)
        return self.copies[id(tensor)][1]

    def _copy(self, tensor: Tensor) -> Tensor:
        base, dtype = internals.base(tensor), widened(tensor.dtype)
        if not tensor.is_leaf:
            if isinstance(base, nn.Parameter):
                offset = tensor.storage_offset() - base.storage_offset()
                return self.of(base).as_strided(tensor.shape, tensor.stride(), offset)
            return tensor.to(dtype, copy=True)
        copy = tensor.to(dtype, copy=True)
        if isinstance(tensor, nn.Parameter):
            copy = nn.Parameter(copy, tensor.requires_grad)
        elif tensor.requires_grad:
            copy = copy.detach().requires_grad_()
        if tensor.requires_grad:
            for hook in internals.hooks_of(tensor):
                copy.register_hook(hook)
        vars(copy).update(vars(tensor))
        return copy

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward:
            raise ValueError("loss_fn must return the loss, and not call backward() itself.")
        if func is Tensor.type and len(args) == 2 and not isinstance(args[1], torch.dtype):
            # The older spelling of a cast, `x.type(torch.FloatTensor)`.
            func, args = Tensor.to, (args[0], args[0].new_empty(0).type(args[1]))
        options = {name: self._promoted(value) for name, value in (kwargs or {}).items()}
        return (Tensor.double if func in _CASTS else func)(*self._promoted(args), **options)

    def _promoted(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.of(value) if value.dtype in _NARROW or id(value) in self.copies else value
        if type(value) in (list, tuple):
            return type(value)(map(self._promoted, value))
        return widened(value) if isinstance(value, torch.dtype) else value

    def _before_forward(self, module: nn.Module, _: object) -> None:
        with internals.unobserved():
            self._swap_in(module)

    def _swap_in(self, value: Any) -> Any:
        """Puts copies into a module and its containers, and arranges to put back what was there."""
        if isinstance(value, Tensor):
            return self.of(value)
        if isinstance(value, nn.Module):
            if isinstance(value, torch.jit.ScriptModule | nn.parallel.DistributedDataParallel):
                raise TypeError(
                    "check_gradients can't run a TorchScript or DistributedDataParallel module. "
                    "Pass the plain module, such as model.module, and call that in loss_fn."
                )
            self._swap_in(vars(value))
        elif type(value) in _CONTAINERS and id(value) not in self.contents:
            self.contents[id(value)] = (value, value.copy())
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                value[key] = self._swap_in(item)
        return value

    def _swap_back(self) -> None:
        for container, items in self.contents.values():
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(items)
        self.copies.clear()

    def _keep_random_states(self) -> None:
        self.undo.callback(random.setstate, random.getstate())
        self.undo.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy := sys.modules.get("numpy"):
            self.undo.callback(numpy.random.set_state, numpy.random.get_state())
        for device in {weight.device for weight in self.model.parameters() if not weight.is_cpu}:
            backend = torch.get_device_module(device)
            self.undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)

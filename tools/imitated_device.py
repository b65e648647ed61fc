"""An accelerator called "imitated", whose memory is the CPU's, for tests on machines with no GPU.

Its tensors are plain tensors with real values. As on a GPU, backward runs on autograd's own thread,
tensors of two devices don't mix, and reading a value waits for the device. A device is registered
for the whole process, so `call` gives each use a process of its own.

It has no sparse tensors, autocast casts only for its convolutions, and a Python exception that is
raised inside backward aborts its process.
"""

import contextlib
import math
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME = "imitated"
IS_SUPPORTED = "forkserver" in multiprocessing.get_all_start_methods() and hasattr(
    backend_registration, "_setup_privateuseone_for_python_backend"
)

aten = torch.ops.aten
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# Operations whose result, or its shape, the CPU can know only when the device has finished.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select"}
_libraries: list[torch.library.Library] = []  # Their kernels last as long as they do.


class Backend:
    """Becomes `torch.imitated`, like `torch.cuda`. `waits` counts the waits for the device."""

    waits = 0
    _is_capturing = False

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """As the capture of a CUDA graph, which fails if anything has waited for the device."""
        before, self._is_capturing = self.waits, True
        try:
            yield
        finally:
            self._is_capturing = False
        if self.waits != before:
            raise RuntimeError("Something waited for the device during the capture.")

    def is_current_stream_capturing(self) -> bool:
        return self._is_capturing

    def is_available(self) -> bool:
        return True

    def is_initialized(self) -> bool:
        return True

    def _is_in_bad_fork(self) -> bool:
        return False

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def device(self, index: int) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed: int) -> None:
        """The device draws from the CPU's generator, which has been seeded already."""

    def get_rng_state(self, device: object = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: object = None) -> None:
        torch.set_rng_state(state)


backend = Backend()


def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls the function in a new process that has the device. May raise BrokenProcessPool."""
    context = multiprocessing.get_context("forkserver")
    # Importing these takes longer than most programs run.
    context.set_forkserver_preload(["torch._dynamo", "autograd_diagnosis.session"])
    # multiprocessing fails on the `__main__` that an earlier test's IPython shell has left.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        with ProcessPoolExecutor(1, context, initializer=_register) as pool:
            return pool.submit(function, *args, **kwargs).result()
    finally:
        sys.modules["__main__"] = main


def _register() -> None:
    backend_registration._setup_privateuseone_for_python_backend(NAME, backend)
    everything, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_run, "PrivateUse1")
    # For these PyTorch asks a new device for kernels of its own, and never reaches the fallback.
    for operation in (aten.convolution.default, aten.convolution_backward.default):
        kernels.impl(operation, partial(_run, operation), "PrivateUse1")
    kernels.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    kernels.impl("conv2d", _autocast_conv2d, "AutocastPrivateUse1")
    _libraries.extend([everything, kernels])
    # `deepcopy` clones storages, and a device that is written in Python has no allocator.
    torch.UntypedStorage.clone = _clone_storage


def _run(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the CPU's kernel on CPU tensors that share the memory of the device's tensors."""
    name = operation._opname
    if operation.is_view or name in ("set_", "_reshape_alias"):
        return operation.redispatch(_CPU_KERNELS, *args, **kwargs)
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
    is_copy = name.startswith("_copy_from")
    if not is_copy and "index" not in name and any(t.is_cpu and t.dim() for t in tensors):
        raise RuntimeError(f"{operation}: Expected all tensors to be on the same device")
    backend.waits += name in _WAITING or (is_copy and args[1].is_cpu)

    twins = {id(tensor): tensor if tensor.is_cpu else _on_cpu(tensor) for tensor in tensors}

    def to_cpu(value: Any) -> Any:
        return "cpu" if isinstance(value, torch.device) else twins.get(id(value), value)

    cpu_args, cpu_kwargs = tree_map(to_cpu, (args, kwargs))
    if is_copy:
        result = cpu_args[1].copy_(cpu_args[0])
    elif name == "remainder":  # A number comes as a tensor's overload, which Python can't call.
        result = operation.overloadpacket(*cpu_args, **cpu_kwargs)
    else:
        result = operation(*cpu_args, **cpu_kwargs)
    if name == "linalg_vector_norm" and args[1:2] == (math.inf,):
        result.nan_to_num_(0, math.inf)  # As MPS may.

    originals = {}
    for tensor in tensors:
        twin = twins[id(tensor)]
        originals[id(twin)] = tensor
        if (twin.shape, twin.stride()) != (tensor.shape, tensor.stride()):
            _point_at(tensor, _device_storage(twin), like=twin)  # The kernel has resized it.

    def to_device(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return originals[id(value)] if id(value) in originals else _on_device(value)

    return tree_map(to_device, result)


def _autocast_conv2d(*args: Any) -> Tensor:
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return torch.conv2d(*(one.to(dtype) if isinstance(one, Tensor) else one for one in args))


def _on_cpu(tensor: Tensor) -> Tensor:
    twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return _point_at(twin, tensor.untyped_storage().on_cpu, like=tensor)


def _on_device(tensor: Tensor) -> Tensor:
    twin = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _point_at(twin, _device_storage(tensor), like=tensor)


def _device_storage(tensor: Tensor) -> torch.UntypedStorage:
    """A storage of the device in the memory of this CPU tensor, which it keeps alive."""
    memory, device = tensor.untyped_storage(), torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), device, memory.nbytes()
    )
    storage.on_cpu = memory
    return storage


def _clone_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(
        getattr(storage, "on_cpu", storage)
    )
    return memory.clone().to(storage.device).untyped_storage()


def _point_at(tensor: Tensor, storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    layout = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNELS, tensor, storage, *layout
    )


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Any = 0,
    hidden_bias: Any = 0,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = (from_input + input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = (from_hidden + hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (hidden - new), hidden


def _lstm_cell(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, input_bias: Any = 0, hidden_bias: Any = 0
) -> tuple[Tensor, Tensor, Tensor]:
    gates = from_input + input_bias + from_hidden + hidden_bias
    admit, forget, new, output = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return output.sigmoid() * cell.tanh(), cell, gates

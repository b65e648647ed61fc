"""Sorts PyTorch's functions by what they mean to the tracer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from autograd_diagnosis.graph.internals import Node

# ACCESS reads or sets something about a tensor's gradient, and SETTING turns recording on or off.
QUERY, ACCESS, COMPUTE, WRITE, BACKWARD, SETTING = range(6)

_QUERIES = {
    *"size dim ndimension numel nelement stride storage_offset element_size data_ptr".split(),
    *"is_contiguous is_floating_point is_complex untyped_storage storage get_device".split(),
    *"__len__ __hash__ __repr__ __format__ __bool__ __reduce_ex__ __setstate__ __dir__".split(),
    *"share_memory_ _has_compatible_shallow_copy_type".split(),
}
_ACCESSES = {"grad", "grad=", "is_leaf", "retain_grad"}
_ACCESSES |= {"register_hook", "register_post_accumulate_grad_hook"}
_COMPUTED_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_SETTINGS = {"_set_grad_enabled", "requires_grad_", "requires_grad=", "detach_"}
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()
_WRITES = {"__setitem__", "data=", *(f"__i{name}__" for name in _OPERATORS)}
_SEQUENCES = list, tuple
_GRAD_FN: Any = torch.Tensor.grad_fn
_BACKWARDS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)

# Operations whose value or slope is not finite somewhere, and their nodes. The others can only
# overflow, which the saved tensors show afterwards.
_PARTIAL = re.compile(
    r"^(?!.*(logical|expand|sigmoid|mse|l1|(batch|layer|group|instance|rms)_?norm))"
    r".*(sqrt|log|exp|div|pow|norm(?!al_?$)|reciprocal|softm|acos|asin|atan|angle|hypot|std|var"
    r"|cov|corr|mean|loss|entropy|dist|similarity|attention|linalg|inv|solve|cholesky|eig|svd|det$"
    r"|gamma|prod)",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Operation:
    kind: int
    name: str
    may_be_undefined: bool = False


def describe(function: Any) -> Operation:
    name = str(getattr(function, "__name__", "")).partition(".")[0]
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "")
        name = attribute if name == "__get__" else f"{attribute}="
        if name not in _ACCESSES | _COMPUTED_PROPERTIES | _SETTINGS | _WRITES:
            return Operation(QUERY, name)
    if any(function is backward for backward in _BACKWARDS):
        return Operation(BACKWARD, name)
    for kind, names in ((QUERY, _QUERIES), (ACCESS, _ACCESSES), (SETTING, _SETTINGS)):
        if name in names:
            return Operation(kind, name)
    writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
    return Operation(WRITE if writes else COMPUTE, name, may_be_undefined(name))


def may_be_undefined(name: str) -> bool:
    """Whether an operation or a node of this name can make NaN or inf from ordinary numbers."""
    return bool(_PARTIAL.match(name))


def has_finite_slope(name: str) -> bool:
    """Whether the slope of this operation is finite wherever its value is."""
    return any(word in name for word in ("softm", "attention", "entropy", "mean"))


def is_harmless(name: str, args: Any) -> bool:
    """For the commonest calls that need no measuring: `x / 8`, `x ** 2` and a mean of something."""
    if name == "mean":
        return bool(args) and type(args[0]) is torch.Tensor and args[0].numel() > 0
    number = args[1] if len(args) > 1 and type(args[1]) in (int, float) else 0
    if name in ("div", "div_", "__truediv__", "__idiv__", "__itruediv__"):
        return number != 0
    return name in ("pow", "pow_", "__pow__") and number >= 1 and number % 1 == 0


def written(operation: Operation, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that this call writes into."""
    if kwargs.get("out") is not None:
        target = kwargs["out"]
    elif operation.kind == WRITE or kwargs.get("inplace") is True:
        target = args[0] if args else next(iter(kwargs.values()), None)
    elif kwargs.get("max_norm") is not None and operation.name.startswith("embedding"):
        target = args[1]
    else:
        return []
    return [target] if isinstance(target, torch.Tensor) else list(tensors_in(target))


def value_inputs(name: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The arguments whose values, and not only whose shapes or types, go into the result."""
    if name.endswith("_like") or name.startswith("new"):
        return inputs[1:]
    return inputs[:1] if name.endswith("_as") or name == "to" else inputs


def node_of(tensor: torch.Tensor) -> Node | None:
    """`grad_fn`, past any subclass. PyTorch refuses to give it for some overwritten views."""
    try:
        return _GRAD_FN.__get__(tensor)
    except RuntimeError:
        return None


def is_weight(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and node_of(tensor) is None


def tensors_in(value: Any, depth: int = 3) -> Iterator[torch.Tensor]:
    """The tensors in an argument or a result. Of a long list of other things, those at its ends."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, _SEQUENCES):
        if len(value) > 64 and not isinstance(value[0], torch.Tensor):
            value = (value[0], value[-1])
        for item in value:
            if isinstance(item, torch.Tensor):
                yield item
            elif isinstance(item, _SEQUENCES):
                yield from tensors_in(item, depth - 1)


def weights_of(optimizer: Any) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]

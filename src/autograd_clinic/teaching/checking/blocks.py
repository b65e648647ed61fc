"""Judges a module or function that a learner wrote against the solution: shapes, values, gradients.

The learner's layers get the solution's weights first. Layers are paired by their shapes and by
what they compute, so their names and the order in `__init__` don't matter.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autograd_clinic.teaching.judging.flaws import Flaw, agree, flaw_of_exception

Block = Callable[..., Any]
MAX_PAIRINGS = 720
SECOND_CALL = "The first call is right, and a second call of the same module is not. "


@dataclass
class _Layer:
    name: str
    text: str
    weights: list[Tensor]

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Without dimensions of size 1, so that a 1x1 convolution can stand for a `Linear`."""
        return tuple(tuple(weight.squeeze().shape) for weight in self.weights)


@dataclass
class _Call:
    output: Any
    leaves: list[Tensor]  # the tensors among the inputs, as they were before the call
    changed: list[int]  # the places in `leaves` of those that the block wrote into
    weights: list[Tensor]  # the parameters that it used, in the order of use


def block_flaw(
    make_mine: Callable[[], Block], make_theirs: Callable[[], Block], inputs: Any
) -> Flaw | None:
    """The first `Flaw` of my block on these inputs, or None. An error of theirs is raised."""
    theirs = make_theirs()
    expected = _call(theirs, inputs)
    their_layers = _layers(theirs, expected.weights)
    try:
        mine = make_mine()
        got = _call(mine, inputs)
        my_layers = _layers(mine, got.weights)
        flaw = (
            _shape_flaw(got.output, expected.output, "the output", _describe(inputs))
            or _layer_flaw(my_layers, got.weights, their_layers)
            or _write_flaw(got, expected)
        )
        if flaw:
            return flaw
        names = [layer.name for layer in my_layers]
        return _best_pairing(make_mine, make_theirs, inputs, names, their_layers)
    except Exception as error:
        return flaw_of_exception(error)


def _best_pairing(
    make_mine: Callable[[], Block],
    make_theirs: Callable[[], Block],
    inputs: Any,
    my_names: list[str],
    their_layers: list[_Layer],
) -> Flaw | None:
    """Tries each way to pair layers of equal shapes, starting with the order of use."""
    shapes = {layer.name: layer.shapes for layer in _layers(make_mine(), [])}
    groups = list(dict.fromkeys(layer.shapes for layer in their_layers))
    their_names = [layer.name for g in groups for layer in their_layers if layer.shapes == g]
    orders = [
        itertools.islice(
            itertools.permutations(n for n in my_names if shapes[n] == g), MAX_PAIRINGS
        )
        for g in groups
    ]
    first = None
    for order in itertools.islice(itertools.product(*orders), MAX_PAIRINGS):
        # New blocks for each try, since a block may keep a state.
        mine, theirs = make_mine(), make_theirs()
        pairs = _share_weights(mine, theirs, zip(itertools.chain(*order), their_names, strict=True))
        flaw = _step_flaw(mine, theirs, inputs, pairs)
        if flaw is None:
            return _second_call_flaw(mine, theirs, inputs, pairs)
        if flaw.brief != "wrong values":
            return flaw
        first = first or flaw
    return first


def _share_weights(mine: Block, theirs: Block, names: Any) -> list[tuple[str, Tensor, Tensor]]:
    """Gives both blocks the same weights. Returns each pair of weights, with my layer's name."""
    my_layers, their_layers = ({x.name: x for x in _layers(b, [])} for b in (mine, theirs))
    pairs = [
        (f"your layer `{my_name}`", a, b)
        for my_name, their_name in names
        for a, b in zip(my_layers[my_name].weights, their_layers[their_name].weights, strict=True)
    ]
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for _, a, b in pairs:
            # Weights that start at 0 or 1, as BatchNorm's do, would hide a wrong use.
            b += 0.1 * torch.randn(b.shape, generator=generator)
            a.copy_(b.reshape(a.shape))
    return pairs


def _second_call_flaw(mine: Block, theirs: Block, inputs: Any, pairs: list[Any]) -> Flaw | None:
    """Calls both again on other numbers, which shows what a module has kept from its first call."""
    if not isinstance(theirs, nn.Module):
        return None
    others = _map(lambda x: x.detach().flip(0).requires_grad_(x.requires_grad), inputs)
    try:
        flaw = _step_flaw(mine, theirs, others, pairs)
    except _SolutionFails:  # The lesson may be about this very block's second step.
        return None
    except Exception as error:
        flaw = flaw_of_exception(error)
    question = " What does it keep on `self` between calls?"
    return flaw and Flaw(
        "wrong at the second call", SECOND_CALL + flaw.sentence + question, flaw.frames
    )


class _SolutionFails(Exception):
    pass


def _step_flaw(mine: Block, theirs: Block, inputs: Any, pairs: list[Any]) -> Flaw | None:
    """One forward and one backward pass of both."""
    try:
        expected = _call(theirs, inputs)
        wanted = _gradients(expected, [b for _, _, b in pairs])
    except Exception as error:
        raise _SolutionFails(str(error)) from error
    got = _call(mine, inputs)
    if flaw := _value_flaw(got.output, expected.output):
        return flaw
    found = _gradients(got, [a for _, a, _ in pairs], like=expected)
    names = [_input_name(i, got) for i in range(len(got.leaves))] + [name for name, _, _ in pairs]
    for name, gradient, right in zip(names, found, wanted, strict=True):
        if flaw := _gradient_flaw(name, gradient, right):
            return flaw
    return None


def _call(block: Block, inputs: Any) -> _Call:
    leaves: list[Tensor] = []
    given: list[Tensor] = []

    def copy(tensor: Tensor) -> Tensor:
        # The clone is no leaf, as a block's input inside a network is none.
        leaves.append(tensor.detach().requires_grad_(tensor.requires_grad))
        given.append(leaves[-1].clone())
        return given[-1]

    arguments = _map(copy, inputs)
    torch.manual_seed(0)
    with _UsedWeights() as used:
        output = block(*arguments)
    pairs = enumerate(zip(leaves, given, strict=True))
    changed = [i for i, (a, b) in pairs if a.shape != b.shape or not a.allclose(b, equal_nan=True)]
    return _Call(output, leaves, changed, list(used.weights.values()))


class _UsedWeights(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in _parts([args, kwargs or {}]):
            if isinstance(value, nn.Parameter):
                self.weights.setdefault(id(value), value)
        return func(*args, **(kwargs or {}))


def _gradients(call: _Call, weights: list[Tensor], like: _Call | None = None) -> list[Any]:
    """Of a random mix of the outputs, since a plain sum has no gradient through a softmax."""
    generator = torch.Generator().manual_seed(0)
    terms = []
    for output, shown in zip(_parts(call.output), _parts((like or call).output), strict=True):
        if isinstance(shown, Tensor):
            mix = torch.randn(shown.shape, generator=generator)
            terms += [(output * mix).sum()] if output.requires_grad else []
    sources = [*call.leaves, *weights]
    for source in sources:
        source.grad = None
    if terms:
        torch.stack(terms).sum().backward()
    return [source.grad for source in sources]


def _layers(block: Block, used: Sequence[Tensor]) -> list[_Layer]:
    """PyTorch's layers with weights, and parameters that stand alone, in the order of use."""
    layers = []
    for name, module in block.named_modules() if isinstance(block, nn.Module) else []:
        own = dict(module.named_parameters(prefix=name, recurse=False))
        if own and type(module).__module__.startswith("torch.nn."):
            layers.append(_Layer(name, repr(module), list(own.values())))
        else:
            layers += [_Layer(n, f"a parameter of shape {_shape(p)}", [p]) for n, p in own.items()]
    places = {id(weight): place for place, weight in enumerate(used)}
    return sorted(layers, key=lambda layer: places.get(id(layer.weights[0]), len(places)))


def _layer_flaw(mine: list[_Layer], used: list[Tensor], theirs: list[_Layer]) -> Flaw | None:
    registered = {id(weight) for layer in mine for weight in layer.weights}
    if theirs and (loose := [weight for weight in used if id(weight) not in registered]):
        return Flaw(
            "wrong layers",
            f"It uses a weight of shape {_shape(loose[0])} that is not in `parameters()`, so no "
            "optimizer would train it. Make layers in `__init__`, and keep several in an "
            "`nn.ModuleList`, not in a plain list.",
        )
    used_ids = set(map(id, used))
    if unused := [layer for layer in mine if not used_ids & set(map(id, layer.weights))]:
        return Flaw("wrong layers", f"`forward` never uses your layer `{unused[0].name}`.")
    my_count, their_count = (Counter(layer.shapes for layer in side) for side in (mine, theirs))
    spare = [layer for layer in mine if (my_count - their_count)[layer.shapes]]
    missing = [layer for layer in theirs if (their_count - my_count)[layer.shapes]]
    if spare and missing:
        sentence = (
            f"Your layer `{spare[0].name}` is `{spare[0].text}`, with {_weights(spare[0])}. "
            f"The description asks for a layer with {_weights(missing[0])}."
        )
    elif spare:
        sentence = (
            f"It has {len(mine)} layers with weights, and the description has {len(theirs)}. "
            f"It has one too many like `{spare[-1].name}`, which is `{spare[-1].text}`."
        )
    elif missing:
        sentence = f"A layer is missing: the description asks for one with {_weights(missing[0])}."
    else:
        return None
    return Flaw("wrong layers", sentence)


def _weights(layer: _Layer) -> str:
    shapes = " and ".join(map(_shape, layer.weights))
    return f"parameters of shapes {shapes}" if layer.weights[1:] else f"one parameter, {shapes}"


def _shape_flaw(got: Any, expected: Any, name: str, inputs: str) -> Flaw | None:
    if got is None and expected is not None and name == "the output":
        return Flaw("wrong shape", "It returns `None`. Is a `return` missing?")
    if got is ...:
        return Flaw("wrong shape", "It returns `...`, which is still there to be replaced.")
    if isinstance(expected, Mapping) and isinstance(got, Mapping) and got.keys() == expected.keys():
        parts = [(got[key], expected[key], f"entry `{key!r}` of {name}") for key in expected]
    elif _is_row(expected) and _is_row(got) and len(got) == len(expected):
        pairs = enumerate(zip(got, expected, strict=True))
        parts = [(a, b, f"entry {i} of {name}") for i, (a, b) in pairs]
    elif _describe(got) == _describe(expected):
        return None
    else:
        return Flaw(
            "wrong shape",
            f"Given {inputs.removeprefix('[').removesuffix(']')}, {name} should be "
            f"{_describe(expected)}. Yours is {_describe(got)}.",
        )
    return next(filter(None, (_shape_flaw(*part, inputs) for part in parts)), None)


def _write_flaw(got: _Call, expected: _Call) -> Flaw | None:
    if written := [place for place in got.changed if place not in expected.changed]:
        return Flaw(
            "modifies its input",
            f"It modifies {_input_name(written[0], got)} in place. The caller may still need that "
            "tensor, and a node may have saved it. Make a new tensor instead.",
        )
    return None


def _value_flaw(got: Any, expected: Any) -> Flaw | None:
    pairs = list(zip(_parts(got), _parts(expected), strict=True))
    for place, (mine, theirs) in enumerate(pairs):
        if not agree(mine, theirs):
            name = f"output {place}" if pairs[1:] else "the output"
            return Flaw(
                "wrong values", f"The shapes are right, but {_difference(name, mine, theirs)}"
            )
    return None


def _difference(name: str, mine: Any, theirs: Any) -> str:
    if not isinstance(theirs, Tensor):
        return f"{name} is `{mine!r}`, and should be `{theirs!r}`."
    a, b = mine.detach().double(), theirs.detach().double()
    if not a.isfinite().all() and b.isfinite().all():
        return f"{name} contains NaN or inf."
    if agree(a.flatten().sort().values, b.flatten().sort().values):
        return f"{name} has the right numbers in the wrong order."
    if b.numel() > 1 and a.any() and agree(a, b * (factor := (a * b).sum() / (b * b).sum())):
        return f"{name} is {factor:.3g} times what it should be."
    worst = (a - b).abs().nan_to_num(posinf=1e300).argmax()
    index = [int(i) for i in torch.unravel_index(worst, b.shape)] if b.dim() else []
    where = f" at `{index}`" if index else ""
    text = f"{name}{where} is {a.flatten()[worst]:.4g}, and should be {b.flatten()[worst]:.4g}."
    if a.numel() > 20 and a.min() >= 0 > b.min():
        text += " None of your values is negative, and some should be."
    return text


def _gradient_flaw(name: str, mine: Tensor | None, theirs: Tensor | None) -> Flaw | None:
    has, needs = (gradient is not None and bool(gradient.any()) for gradient in (mine, theirs))
    if mine is None or theirs is None:
        if has == needs:
            return None
        sentence = (
            f"{name} gets no gradient. Look for a `detach()`, `.item()`, `.data`, `no_grad()` or "
            "`torch.tensor(...)` that cuts the gradient path."
            if needs
            else f"{name} gets a gradient, and should get none."
        )
    # The gradient of a bias in front of BatchNorm is rounding noise alone.
    elif agree(mine.flatten(), theirs.flatten()) or max(mine.norm(), theirs.norm()) < 1e-3:
        return None
    elif not mine.isfinite().all():
        sentence = f"the gradient of {name} contains NaN or inf."
    else:
        sentence = f"the gradient of {name} is wrong. Is a part of its gradient path cut off?"
    return Flaw("wrong gradient", f"The values are right, but {sentence}")


def _input_name(place: int, call: _Call) -> str:
    shape = _shape(call.leaves[place])
    return f"input {place + 1}, of shape {shape}," if call.leaves[1:] else "its input"


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        kind = "bool " if value.dtype == torch.bool else ""
        kind = kind or ("" if value.is_floating_point() else "integer ")
        return f"a{'n' * kind.startswith('i')} {kind}tensor of shape {_shape(value)}"
    if _is_row(value):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, Mapping):
        return f"a dictionary with the keys {list(value)}"
    if value is None or isinstance(value, int | float):
        return "`None`" if value is None else "a number"
    return f"a `{type(value).__name__}`"


def _shape(tensor: Tensor) -> str:
    return f"`{tuple(tensor.shape)}`"


def _is_row(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value)]
    if _is_row(value):
        for item in value:
            yield from _parts(item)
    else:
        yield value


def _map(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if _is_row(value):
        return getattr(value, "_make", type(value))([_map(change, item) for item in value])
    return value

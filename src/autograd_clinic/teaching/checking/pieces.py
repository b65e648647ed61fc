"""Tries a piece of lesson 10's engine on seeded random programs, beside PyTorch."""

import functools
import linecache
import random
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import CodeType
from typing import Any, NamedTuple

import torch

from autograd_clinic.teaching.checking.exercise import Exercise, definitions, load
from autograd_clinic.teaching.engines import describe, error_word, same_result

Names = dict[str, Any]

# The lines that programs are made of. A piece gets only those that the lesson has introduced.
FORMULAS = ("{a} + {b}", "{a} * {b}") * 3 + ("{a}.sin()", "{a}.exp()") * 2
WITH_NUMBERS = ("{a} + 1", "{a} * 3", "{a} * 0")
RETAINING = ("{a}.sum().backward(retain_graph=True)",) * 2
FREEING = ("{a}.sum().backward()",) * 4
WRITES = ("{old} += {b}", "{old} += 1") * 3
DETACHES = ("{new} = {a}.detach()", "{a}.detach().add_(1)") * 2

_LEAVES = {"w": [2.0, -1.0], "v": [0.5, 1.5], "c": [3.0, -2.0]}  # c needs no gradient
_RESULTS = "yzutsrqp"
_PROGRAMS = 300
_ENDING, _NO_ERROR = "ending", "no error"


class Program(NamedTuple):
    lines: tuple[str, ...]
    scalars: bool
    checks_versions: bool

    def leaves(self) -> Names:
        used = re.findall(r"\w+", " ".join(self.lines))
        return {
            k: values[0] if self.scalars else values for k, values in _LEAVES.items() if k in used
        }

    def statements(self) -> list[str]:
        return [line.replace(".sum()", "") if self.scalars else line for line in self.lines]


def flaw_of_piece(
    number: int, guarded: Callable[..., Any], names: Names, extra: tuple[str, ...]
) -> str:
    """What goes wrong on the smallest program that the piece fails, or else "".

    `guarded` calls the piece, and asserts what its task says, in words that can follow "For this
    program, ". `names` are the driver's globals. Programs have formulas and the `extra` lines.
    The other pieces are the lesson's own, so that none of their faults is put down to this one.
    """
    for name in ("Node", "Tensor", "record"):
        if name not in names:
            raise NameError(f"name {name!r} is not defined")
    programs, called = _programs(extra, checks_versions=number != 10), set[str]()
    with _engine(number, guarded, names, called):
        flaw = _smallest_flaw(programs, lambda one: _flaw(one, number, guarded, names))
    if flaw:
        return flaw
    # In the lesson, a piece that calls an earlier `my_...` will get the learner's.
    for name in sorted(called):
        with _engine(number, guarded, names, set(), keep=name):
            if any(_flaw(program, number, guarded, names) for program in programs):
                return (
                    f"This piece is right, but it calls `{name}`, and the fault is there. "
                    f"Mend that piece, or call `{name.removeprefix('my_')}`, which always works."
                )
    return ""


def nodes_behind(root: Any) -> list[Any]:
    nodes = [root]
    for node in nodes:
        nodes += [one for one in dict.fromkeys(node.inputs) if one and one not in nodes]
    return nodes


def state_of(node: Any) -> list[Any]:
    """All of a node but its saved arrays, to tell whether a piece has left it alone."""
    name, backward, inputs, saved = (
        getattr(node, part, None) for part in ("name", "backward", "inputs", "saved")
    )
    counts = [[getattr(one, part, None) for part in ("counter", "version")] for one in saved or []]
    return [name, backward, list(inputs or []), counts]


@functools.cache
def _piece(number: int) -> Exercise:
    return load(f"10.{number}")


@functools.cache
def _compiled(code: str) -> CodeType:
    return compile(code, "<engine>", "exec")


@contextmanager
def _engine(
    number: int, guarded: Callable[..., Any], names: Names, called: set[str], keep: str = ""
) -> Iterator[None]:
    """For a while, the notebook has the lesson's earlier pieces, this one, and a `backward`."""
    errors = ("FreedError", "OverwrittenError")
    ours = {error: type(error, (RuntimeError,), {}) for error in errors} | names
    swapped: Names = {}

    def noted(name: str, *arguments: Any, **keywords: Any) -> Any:
        called.add(name)
        return ours[name](*arguments, **keywords)

    def backward(loss: Any, retain_graph: bool = False) -> None:
        def run(node: Any, grad: Any) -> Any:
            ours["check_not_freed"](node)
            ours["check_versions"](node)
            grads = node.run(grad)
            if not retain_graph:
                ours["free"](node)
            return grads

        ours["run_backward"](loss.node, run)

    for other in range(1, 10):
        exec(_compiled(_piece(other).solutions[0]), ours)
        mine = _piece(other).function
        name = mine.removeprefix("my_")
        ours[name] = guarded if other == number else ours[mine]
        if other <= number:
            swapped[name] = ours[name]
        if other < number and mine in names and mine != keep:
            swapped[mine] = functools.partial(noted, mine)
    swapped["backward"] = guarded if number == 10 else backward

    # Tensor's methods and the piece look these names up where they were defined.
    functions = guarded, names["Tensor"].__init__, names[_piece(number).function]
    scopes = [getattr(function, "__globals__", {}) for function in functions]
    before = [{name: scope[name] for name in swapped if name in scope} for scope in scopes]
    try:
        for scope in scopes:
            scope.update(swapped)
        yield
    finally:
        for scope, old in zip(scopes, before, strict=True):
            for name in swapped.keys() - old.keys():
                scope.pop(name, None)
            scope.update(old)


@functools.cache
def _programs(extra: tuple[str, ...], checks_versions: bool) -> list[Program]:
    rng, programs = random.Random(0), dict[Program, None]()
    while len(programs) < _PROGRAMS:
        # Without numbers and constants, more programs get to write into a factor of a product.
        leaves, formulas = rng.choice([("wv", FORMULAS), ("wvc", FORMULAS + WITH_NUMBERS)])
        templates = [*(f"{{new}} = {formula}" for formula in formulas), *extra]
        lines, made = [], list[str]()
        for _ in range(rng.randint(2, len(_RESULTS))):
            # Mostly recent results, so that graphs are deep, and their paths meet again.
            a, b = rng.choices([*leaves, *made, *made[-2:] * 2], k=2)
            old = rng.choice([*made[-3:-1], *leaves[2:]] or made or "c")
            template, new = rng.choice(templates), _RESULTS[len(made)]
            lines.append(template.format(a=a, b=b, old=old, new=new))
            made += [new] * ("{new}" in template)
        lines.append(f"{made[-1] if made else a}.sum().backward()")
        program = Program(tuple(lines), rng.random() < 0.5, checks_versions)
        if _on_pytorch(program):
            programs[program] = None
    return sorted(programs, key=lambda program: len(program.lines))


def _run(program: Program, tensor: Any, after: Callable[[str, Names], None] | None = None) -> Names:
    """Each thing that can be seen once the program has ended, by its description."""
    leaves, ending = program.leaves(), _NO_ERROR
    tensors = {name: tensor(value, requires_grad=name != "c") for name, value in leaves.items()}
    try:
        for line in program.statements():
            exec(_compiled(line), {}, tensors)
            if after:
                after(line, tensors)
    except RuntimeError as error:
        if not (word := error_word(error)):
            raise
        ending = f"`{word.title()}Error`"
    seen: Names = {_ENDING: ending}
    for name, one in tensors.items():
        seen[f"`{name}`"] = one.data.tolist()
        version = one._version if isinstance(one, torch.Tensor) else one.counter.version
        seen[f"the version of `{name}`"] = version
    # After an error, the gradients so far depend on the order of the nodes.
    for name in sorted(leaves.keys() - {"c"}, reverse=True) if ending == _NO_ERROR else []:
        grad = tensors[name].grad
        seen[f"`{name}.grad`"] = None if grad is None else grad.data.tolist()
    return seen


@functools.cache
def _on_pytorch(program: Program) -> Names | None:
    """None if PyTorch refuses the program, or differs from the lesson's engine by design."""
    saves_less = False

    def refuse(line: str, tensors: Names) -> None:
        nonlocal saves_less
        result = tensors[line[0]]
        # PyTorch's product saves a factor only if the other one needs a gradient.
        if "*" in line and result.grad_fn:
            saves_less |= any(node is None for node, _ in result.grad_fn.next_functions)
        if (saves_less and ("+=" in line or "add_" in line)) or result.data.abs().max() > 1000:
            raise ValueError(line)

    # PyTorch compares no versions of tensors that hooks have saved.
    unchecked = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
    try:
        with nullcontext() if program.checks_versions else unchecked:
            return _run(program, functools.partial(torch.tensor, dtype=torch.float64), refuse)
    except (NameError, RuntimeError, ValueError):
        return None


def _flaw(program: Program, number: int, guarded: Callable[..., Any], names: Names) -> str:
    expected = _on_pytorch(program) or {}
    ending = expected[_ENDING]
    try:
        seen = _run(program, names["Tensor"])
    except NameError:
        raise  # A typo, or a cell that has not been run. The check explains both.
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        if isinstance(error, AssertionError) and frames[-1][0].f_globals is guarded.__globals__:
            return str(error)
        crash = _wrong_argument(frames, names) or _crash(error, frames, number, names)
        return crash if ending == _NO_ERROR else f"backward should raise {ending}. But {crash}"
    if seen[_ENDING] != ending:
        return f"backward should raise {ending}. Yours raises {seen[_ENDING]}."
    for what, right in expected.items():
        if (got := seen[what]) != right and not same_result(got, right):
            if got is None:
                return f"{what} is still `None`: no gradient has arrived."
            return f"{what} should be `{describe(right)}`. Yours is `{describe(got)}`."
    return ""


def _wrong_argument(frames: Sequence[Any], names: Names) -> str:
    """`record` and `Node` take tensors, and fail obscurely on anything else."""
    takers = {names["record"].__code__: "record", names["Node"].__init__.__code__: "Node"}
    for frame in (frame for frame, _ in frames if frame.f_code in takers):
        for name in ("result", "inputs", "saved"):
            if name not in frame.f_locals:
                continue
            given, where = frame.f_locals[name], f"`{takers[frame.f_code]}`"
            if name != "result" and not isinstance(given, list | tuple):
                return f"the `{name}` that you give to {where} should be a list."
            for one in [given] if name == "result" else given:
                if not isinstance(one, names["Tensor"]):
                    is_array = type(one).__module__ == "numpy"
                    kind = "a NumPy array" if is_array else f"a `{type(one).__name__}`"
                    return f"{where} gets {kind} in `{name}`, where it needs a `Tensor`."
    return ""


def _crash(error: Exception, frames: Sequence[Any], number: int, names: Names) -> str:
    own = (names.get(name) for name in definitions(_piece(number).starter))
    cells = {one.__code__.co_filename for one in own if one and hasattr(one, "__code__")}
    parts = [
        f"the {one.name} node" if isinstance(one, names["Node"]) else one for one in error.args
    ]
    text = " ".join(map(str, parts)).split("\n")[0][:200]
    what = f"stops with {type(error).__name__}{f' ({text})' if text else ''}"
    if sum(frame.f_code.co_name == "guarded" for frame, _ in frames) > 1:
        what = "calls the very piece that you are writing"
    for frame, line in reversed(frames):
        if (file := frame.f_code.co_filename) in cells:
            code = linecache.getline(file, line).strip()
            return f"your line {line}{f', `{code}`,' if code else ''} {what}."
    return f"the engine can't go on with what your piece left behind. It {what}."


def _smallest_flaw(programs: list[Program], flaw_of: Callable[[Program], str]) -> str:
    failing = [(program, flaw) for program in programs if (flaw := flaw_of(program))]
    if not failing:
        return ""
    program, flaw = failing[0]
    while smaller := next(
        ((one, its) for one in _simpler(program) if _on_pytorch(one) and (its := flaw_of(one))),
        None,
    ):
        program, flaw = smaller
    made = [line[0] for line in program.lines if line[1:4] == " = "]
    for old, new in zip(made, _RESULTS, strict=False):
        program = _renamed(program, old, new)
    flaw = flaw_of(program) or flaw
    text, leaves = "; ".join(program.statements()), program.leaves()
    given = " and ".join(
        f"{'the constant ' * (name == 'c')}{name} = {value}" for name, value in leaves.items()
    )
    return (
        f"For `{text}` with {given}, {flaw} "
        f"(It fails {len(failing)} of {len(programs)} random programs.)"
    )


def _simpler(program: Program) -> Iterator[Program]:
    """The program on single numbers, without one of its lines, or with `w` in place of `v`."""
    if not program.scalars:
        yield program._replace(scalars=True)
    for place, line in enumerate(program.lines):
        rest = program.lines[:place] + program.lines[place + 1 :]
        # Later lines use one of this line's operands in place of its result.
        for operand in dict.fromkeys(re.findall(r"\b[a-z]\b", line)) if rest else []:
            yield _renamed(program._replace(lines=rest), line[0], operand)
    if "v" in program.leaves():
        yield _renamed(program, "v", "w")


def _renamed(program: Program, old: str, new: str) -> Program:
    return program._replace(lines=tuple(re.sub(rf"\b{old}\b", new, line) for line in program.lines))

"""Where in the user's code an operation was called from."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from autograd_diagnosis.graph.braces import DeepGraphGuard
from autograd_diagnosis.graph.internals import forward_mode_enabled
from autograd_diagnosis.trace.places import Places
from autograd_diagnosis.trace.user_code import (
    CHECKPOINT_FILE,
    FUNCTION_FILE,
    INSTALLED,
    USER,
    Call,
    PackageCall,
    SourceFile,
    UserCode,
)

Stack = tuple[Call, ...]

_MOST_SITES = 5000


@dataclass(eq=False, slots=True)
class Site:
    """A stack of the user's calls, outermost first.

    `function_depth` and `checkpoint_depth` count the calls that lead to a custom Function or to
    `checkpoint`, if the site is inside one. `trained` is set once a backward reaches its nodes.
    """

    stack: Stack
    function_depth: int | None = None
    checkpoint_depth: int | None = None
    in_own_function: bool = False
    last_run: int = -1
    trained: bool = False
    is_recursive: bool = False
    next_pass_count: int = 8
    guard: DeepGraphGuard = field(default_factory=DeepGraphGuard)

    @property
    def line(self) -> Call | None:
        return innermost(self.stack)


class Sites:
    """Gives each distinct stack one `Site`, and calls `on_new_line` when a line first runs."""

    def __init__(self, on_new_line: Callable[[], None]) -> None:
        self.code = UserCode()
        self.places = Places(self.code)
        self._on_new_line = on_new_line
        self._by_stack: dict[tuple[Any, ...], Site] = {}
        self._lines: set[Call] = set()

    def __iter__(self) -> Iterator[Site]:
        return iter(self._by_stack.values())

    @property
    def files(self) -> list[SourceFile]:
        return list(dict.fromkeys(call.file for site in self for call in site.stack))

    def at(self, start: FrameType | None) -> Site:
        sites, in_forward_mode = self.places.route_to(start).sites, forward_mode_enabled()
        site = sites[in_forward_mode] = sites[in_forward_mode] or self._describe(start)
        return site

    def _describe(self, start: FrameType | None) -> Site:
        # A dict drops repeated calls, so recursion makes few sites.
        calls: dict[Call, None] = {}
        function_depth = checkpoint_depth = in_package = previous = None
        # From PyTorch 2.14, `Function.apply` leaves no frame, so we look for the forward itself.
        in_forward = not forward_mode_enabled() and not torch.is_inference_mode_enabled()
        forwards = set(_methods("forward", "setup_context")) if in_forward else set()
        self.code.read_new_modules()
        frames = list(self.code.frames_from(start))[::-1]
        for frame in frames:
            code, file = frame.f_code, frame.f_code.co_filename
            if (forwards and code in forwards) or (
                file == FUNCTION_FILE and code.co_name.startswith("apply")
            ):
                function_depth = len(calls)
            if file == CHECKPOINT_FILE and checkpoint_depth is None:
                checkpoint_depth = len(calls)
            if self.code[file] == USER:
                if (code.co_filename, frame.f_lineno) != previous:
                    calls[self.code.call_of(frame)] = None
                previous, in_package = (code.co_filename, frame.f_lineno), None
            elif self.code[file] == INSTALLED:
                in_package = frame
        if in_forward and function_depth is None:
            function_depth = len(calls)
        if not self._lines.issuperset(calls):
            self._lines.update(calls)
            self._on_new_line()

        stack, inside = tuple(calls), in_package and self.code.call_of(in_package)
        if inside and stack:
            last = PackageCall(*stack[-1])
            last.inside = inside
            stack = (*stack[:-1], last)
        elif inside:
            stack = (inside,)
        in_own = False
        if function_depth is not None:
            methods = forwards.union(_methods("backward", "vjp"))
            in_own = any(f.f_code in methods for f in self.code.own(frames)[function_depth:])
        if len(self._by_stack) > _MOST_SITES:
            self._by_stack.clear()
        site = Site(stack, function_depth, checkpoint_depth, in_own)
        site = self._by_stack.setdefault((stack, function_depth, checkpoint_depth, inside), site)
        site.is_recursive |= len(self.code.own(frames)) > len(stack)
        return site


def _methods(*names: str, function: Any = torch.autograd.Function) -> Iterator[object]:
    """The code of these methods, in every Function."""
    for name in names:
        method = vars(function).get(name)
        yield method and getattr(inspect.unwrap(method), "__code__", None)
    for subclass in function.__subclasses__():
        yield from _methods(*names, function=subclass)


def innermost(stack: Stack) -> Call | None:
    return stack[-1] if stack else None


def shared_depth(first: Stack, other: Stack) -> int:
    """How many outer calls two stacks have in common."""
    depth = 0
    while depth < min(len(first), len(other)) and first[depth] == other[depth]:
        depth += 1
    return depth


def is_above(stack: Stack, other: Stack) -> bool:
    """Whether `stack` comes first in the source, in the function where the two stacks part."""
    depth = shared_depth(stack, other)
    if depth == min(len(stack), len(other)):
        return False
    first, second = stack[depth], other[depth]
    same_function = (first.file, first.function) == (second.file, second.function)
    return same_function and first.line < second.line

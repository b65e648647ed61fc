"""Finds the lines that lead to a frame, without reading the whole stack at each call into PyTorch.

While a frame runs, its callers stay on their lines. So their `Route` is worked out once, and left
on the frame. A reference to the frame would keep its tensors alive, and `f_trace` is the only
attribute that can hold anything. Python calls it only under a trace function, and a debugger that
starts later replaces it.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from autograd_diagnosis.trace.tracebacks import caller_like
from autograd_diagnosis.trace.user_code import INSTALLED, LIBRARY, RUNNER, USER, UserCode

if TYPE_CHECKING:
    from autograd_diagnosis.trace.sites import Site

_MOST_ROUTES, _MOST_INSTRUCTIONS = 10_000, 50_000
# Such a frame may have another caller each time that it resumes.
_RESUMES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(eq=False, slots=True)
class Place:
    """A line that leads to a call into PyTorch. `runs` counts those without and with grad mode."""

    call: Callable[..., Any]
    runs: list[int] = field(default_factory=lambda: [0, 0])


@dataclass(eq=False, slots=True)
class Route:
    """The lines of a stack, outermost first. Each is there once, so recursion makes few routes."""

    places: tuple[Place, ...] = ()
    own: Place | None = None  # the innermost of the user's
    is_recursive: bool = False
    onward: dict[Place, "Route"] = field(default_factory=dict)
    # Without and with forward-mode gradients, which are off inside a Function's forward.
    sites: "list[Site | None]" = field(default_factory=lambda: [None, None])
    root: "Route | None" = None  # which tells a forgotten route from a current one

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        """As a frame's `f_trace`, it does nothing."""


class Places:
    def __init__(self, code: UserCode) -> None:
        self._owners = code
        self._by_line: dict[tuple[str, int], Place] = {}
        # `f_lineno` reads a table from its start, which is slow in a long script.
        self._by_instruction: dict[tuple[int, int], Place] = {}
        self._codes: list[CodeType] = []  # which keeps each `id` taken
        self.forget_routes()

    def forget_routes(self) -> None:
        self._root = Route()
        self._root.root = self._root
        self._routes: dict[tuple[Any, ...], Route] = {}

    def of(self, frame: FrameType) -> Place:
        return self._by_instruction.get((id(frame.f_code), frame.f_lasti)) or self._add(frame)

    def route_to(self, frame: FrameType | None) -> Route:
        route, frames = self._root, []
        while frame is not None:
            frames.append(frame)
            left = frame.f_trace
            if type(left) is Route:
                if left.root is route:
                    route = left
                    break
                frame.f_trace = None
            frame = frame.f_back
        may_leave = sys.gettrace() is None
        for frame in reversed(frames):
            code = frame.f_code
            if may_leave and frame.f_trace is None and not code.co_flags & _RESUMES:
                frame.f_trace = route
            # A subclass of dict is slow to index.
            if self._owners.get(code.co_filename) != LIBRARY:
                place = self.of(frame)
                route = route.onward.get(place) or self._extend(route, place, code.co_filename)
        return route

    def _add(self, frame: FrameType) -> Place:
        code = frame.f_code
        line = code.co_filename, frame.f_lineno
        if line not in self._by_line:
            self._by_line[line] = Place(caller_like(frame))
        if len(self._codes) > _MOST_INSTRUCTIONS:
            self._by_instruction.clear()
            self._codes.clear()
        self._codes.append(code)
        place = self._by_instruction[id(code), frame.f_lasti] = self._by_line[line]
        return place

    def _extend(self, route: Route, place: Place, file: str) -> Route:
        owner = self._owners[file]
        if owner in (LIBRARY, RUNNER):
            longer = route if owner == LIBRARY else route.root or route
        else:
            places, repeats = route.places, route.is_recursive
            if owner != INSTALLED:
                repeats |= place in places
                places = tuple(dict.fromkeys((*places, place)))
            facts = places, place if owner == USER else route.own, repeats
            # Of an installed package's lines, only the innermost counts.
            longer = self._routes.setdefault((*facts, place), Route(*facts, root=route.root))
        route.onward[place] = longer
        if len(self._routes) > _MOST_ROUTES:
            self.forget_routes()
        return longer


def remove_routes() -> None:
    """Takes them off the frames that are running."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if type(frame.f_trace) is Route:
            frame.f_trace = None
        frame = frame.f_back

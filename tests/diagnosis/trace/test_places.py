"""A frame remembers its callers, and that must neither mislead the diagnosis nor be noticed."""

import bdb
import sys

import pytest
import torch

from autograd_clinic import diagnose
from autograd_diagnosis.trace import places
from autograd_diagnosis.trace.history import TAG

untraced = pytest.mark.skipif(sys.gettrace() is not None, reason="a debugger or coverage is on")


def lines_of(tensor):
    return [call.text for call in tensor.grad_fn.metadata[TAG][0].stack]


def test_a_generator_has_the_caller_that_resumed_it():
    def double(tensor):
        return tensor * 2

    def doubles():
        while True:
            yield double(torch.ones(1, requires_grad=True))

    with diagnose():
        source = doubles()
        first = next(source)
        second = next(source)
    assert lines_of(first)[-3] == "first = next(source)"
    assert lines_of(second)[-3] == "second = next(source)"


@untraced
def test_a_call_deep_in_a_recursion_does_not_read_the_whole_stack(monkeypatch):
    def add(weight, left):
        return add(weight, left - 1) + weight if left else weight * 1

    reads, of = [], places.Places.of
    monkeypatch.setattr(places.Places, "of", lambda *args: reads.append(1) or of(*args))
    with diagnose():
        add(torch.ones(1, requires_grad=True), 300)
    assert len(reads) < 5 * 300


def test_lines_stay_right_when_routes_are_forgotten(monkeypatch):
    def double(tensor):
        return tensor * 2

    monkeypatch.setattr(places, "_MOST_ROUTES", 1)
    with diagnose():
        first = double(torch.ones(1, requires_grad=True))
        second = double(first)
    assert lines_of(second)[-2:] == ["second = double(first)", "return tensor * 2"]


@untraced
def test_no_route_is_left_on_a_frame():
    with diagnose():
        torch.ones(1)
    assert sys._getframe().f_trace is sys._getframe(1).f_trace is None


@untraced
def test_a_debugger_still_steps_out_into_the_caller():
    stops = []

    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            stops.append(frame.f_code.co_name)
            self.set_continue() if stops[-1] == "outer" else self.set_next(frame)

    def inner():
        torch.ones(1)
        Debugger().set_trace()
        return torch.ones(1)

    def outer():
        result = inner()
        return result

    with diagnose():
        outer()
    assert (stops[0], stops[-1], sys.gettrace()) == ("inner", "outer", None)

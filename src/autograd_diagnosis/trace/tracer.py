"""The `TorchFunctionMode` that sees each PyTorch call, and hands it to a recorder."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode, handle_torch_function

from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import next_sequence_number
from autograd_diagnosis.thresholds import LONG_STRETCH, WARM_LINE
from autograd_diagnosis.trace import fast_path, operations
from autograd_diagnosis.trace.calls import CallRecorder
from autograd_diagnosis.trace.events import BackwardCall
from autograd_diagnosis.trace.operations import (
    ACCESS,
    BACKWARD,
    QUERY,
    SETTING,
    WRITE,
    Operation,
)
from autograd_diagnosis.trace.places import remove_routes
from autograd_diagnosis.trace.recorder import Recorder
from autograd_diagnosis.trace.steps import StepRecorder
from autograd_diagnosis.trace.tracebacks import drop_copied_caller
from autograd_diagnosis.trace.user_code import USER
from autograd_diagnosis.trace.writes import WriteRecorder

_redispatch = getattr(torch.overrides, "redispatch_function", None)
_HANDLER = handle_torch_function.__code__


class Tracer(TorchFunctionMode):
    """Calls each function as it was asked to."""

    def __init__(self) -> None:
        super().__init__()
        self.recorder = Recorder()
        self._steps = StepRecorder(self.recorder)
        self._writes = WriteRecorder(self.recorder, self._steps)
        self._calls = CallRecorder(self.recorder, self._writes)
        self._operations: dict[Any, Operation] = {}
        self._thread: int | None = None
        self._hooks: list[Any] = []
        self._is_off_for_step = self._is_only_mode = False

    def start(self) -> None:
        self._thread = threading.get_ident()
        self.recorder.sequence_nr = next_sequence_number()
        self._is_only_mode = not internals.function_modes()
        self._hooks = [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]
        self.__enter__()

    def stop(self) -> None:
        """If this comes in the middle of a call, PyTorch puts the mode back, and it stays idle."""
        internals.remove_function_mode(self)
        remove_routes()
        self._is_off_for_step, self._thread = False, None
        while self._hooks:
            self._hooks.pop().remove()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        operation = self._operations.get(func) or self._learn(func)
        kind = operation.kind
        if kind == QUERY or self._thread is None:
            if operation.name == "dim":
                fast_path.allow(self, sys._getframe(1))
            return func(*args, **kwargs)
        recorder = self.recorder
        caller: FrameType | None = sys._getframe(1)
        if kind == ACCESS:
            is_parameter = type(args[0]) is Parameter
            if recorder.is_early or not is_parameter:
                if not is_compiling() and recorder.guard(
                    self._calls.access, caller, operation, args
                ):
                    is_parameter = False
            elif operation.name == "grad=":
                recorder.history.note_clear()
            elif caller and recorder.sites.code[caller.f_code.co_filename] == USER:
                if operation.name == "grad" and func(*args) is None and not is_compiling():
                    recorder.guard(self._calls.access, caller, operation, args)
            if is_parameter or operation.name != "grad":
                return func(*args, **kwargs)
        if is_compiling():
            return func(*args, **kwargs)

        if caller is not None and caller.f_code is _HANDLER:
            caller = caller.f_back and caller.f_back.f_back
        if caller is None:
            return func(*args, **kwargs)
        places = recorder.sites.places
        place, route = places.of(caller), places.route_to(caller)
        call, runs, has_grad = place.call, (route.own or place).runs, is_grad_enabled()
        if not runs[has_grad] and route.own:
            recorder.record_in_detail()
        runs[has_grad] += 1
        if kind == BACKWARD:
            backward = recorder.guard(self._steps.start_backward, caller, operation, args, kwargs)
            return self._backward(backward, call, func, types, args, kwargs)
        if kind == SETTING and (has_grad or operation.name != "_set_grad_enabled"):
            recorder.guard(self._calls.setting, caller, operation, args, kwargs)

        first = next_sequence_number()
        written: Any = ()
        before = None
        if kind == WRITE or kwargs:
            written = operations.written(operation, args, kwargs)
            if written:
                before = recorder.guard(
                    self._writes.before, caller, operation, args, kwargs, written
                )
        try:
            result = call(func, args, kwargs)
        except BaseException as error:
            drop_copied_caller(error)
            recorder.guard(recorder.error, error, caller, args)
            raise
        if kind == SETTING:
            return result
        is_quick, last = not recorder.is_detailed, next_sequence_number()
        if first == last and not written:
            recorder.graphless_calls += 1
            # A long rollout or evaluation repeats what its first turns have shown.
            if recorder.graphless_calls > LONG_STRETCH and runs[has_grad] > WARM_LINE:
                if not operation.may_be_undefined:
                    return result
                is_quick = True
        if is_quick and first == recorder.sequence_nr and self._is_only_mode:
            try:
                if self._calls.quick_call(route, operation, args, result, written, first, last):
                    return result
            except Exception:  # The full way, below, meets the same fault and reports it.
                pass
        recorder.guard(
            self._calls.call, caller, operation, args, kwargs, result, written, first, before
        )
        return result

    def _learn(self, func: Any) -> Operation:
        if len(self._operations) > 4096:
            self._operations.clear()
        return self._operations.setdefault(func, operations.describe(func))

    def _backward(
        self,
        backward: BackwardCall | None,
        call: Callable[..., Any],
        func: Any,
        types: Any,
        args: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        """`backward` is None for the `torch.autograd.backward` that `Tensor.backward` calls."""
        recorder = self.recorder
        running = backward or recorder.running
        # On an accelerator backward runs on other threads, which are left alone. Nor do we follow
        # nested calls far, since our frames would add to the depth of their recursion.
        looks_inside = (
            running is not None
            and running.needed is not None
            and not (running.outer and running.outer.outer)
            and all(type(loss) is Tensor and loss.is_cpu for loss in running.losses)
            and not internals.function_modes()
        )
        outer, recorder.running = recorder.running, running
        try:
            if looks_inside and _redispatch:
                self.__enter__()
                try:
                    result = call(_redispatch, (func, types, args, kwargs), {})
                finally:
                    internals.remove_function_mode(self)
            else:
                result = call(func, args, kwargs)
        except BaseException as error:
            drop_copied_caller(error)
            if backward:
                recorder.guard(recorder.error, error, sys._getframe(), args, backward)
            raise
        finally:
            recorder.running = outer
        if backward:
            recorder.guard(self._steps.end_backward, backward, result)
        return result

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if is_compiling() or threading.get_ident() != self._thread:
            return
        # PyTorch's own optimizers do nothing but update, and watching them is expensive.
        is_stock = type(optimizer).__module__.startswith("torch.optim.")
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        if is_stock and not has_closure and internals.function_modes()[-1:] == [self]:
            self.__exit__(None, None, None)
            self._is_off_for_step = True
        self.recorder.guard(self._steps.start_step, sys._getframe(1), optimizer, has_closure)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if is_compiling() or threading.get_ident() != self._thread:
            return
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        was_seen = self in internals.function_modes()
        if self._is_off_for_step:
            self._is_off_for_step = False
            self.__enter__()
        recorder = self.recorder
        recorder.guard(self._steps.end_step, sys._getframe(1), optimizer, has_closure, was_seen)


for _entry in (Tracer.__torch_function__, Tracer._before_step, Tracer._after_step):
    internals.keep_from_compiler(_entry)

"""What the parts of the trace share: the history, how closely it looks, and its errors.

Always, each node is tagged with its line and each write is logged. After any line first runs, the
trace is *detailed* for a few backward calls: each operation is an event, and each graph is walked.
It stays *early* for a few updates, in which all that happens to `.grad` is an event too.
"""

import dis
from types import FrameType
from typing import Any

from autograd_diagnosis import thresholds
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import Node, next_sequence_number
from autograd_diagnosis.trace import events, tracebacks, values
from autograd_diagnosis.trace.context import GraphContext
from autograd_diagnosis.trace.dispatcher import Dispatcher
from autograd_diagnosis.trace.events import BackwardCall
from autograd_diagnosis.trace.history import History
from autograd_diagnosis.trace.numbering import Numbering
from autograd_diagnosis.trace.sites import Site, Sites
from autograd_diagnosis.trace.user_code import INSTALLED, USER


class Recorder(Dispatcher):
    def __init__(self) -> None:
        super().__init__()
        self.history = History()
        self.sites = Sites(self.record_in_detail)
        self.probe = values.ValueProbe(self.history)
        self.numbering = Numbering(self.history)
        self.sequence_nr = next_sequence_number()
        self.running: BackwardCall | None = None
        self.step_site: Site | None = None  # of the `optimizer.step()` that is running
        self.graphless_calls = 0  # since the last backward
        self.function_call: int | None = None
        self.last_error: tuple[Any, ...] | None = None
        self.record_in_detail()

    def start_run(self) -> None:
        history = self.history
        history.run_start, history.run_start_step = next_sequence_number(), history.step.index
        self.graphless_calls = 0
        self.last_error = None

    def record_in_detail(self) -> None:
        self.is_detailed = self.is_early = True
        self.backwards_left: float = thresholds.DETAILED_BACKWARDS
        self.calls_left = thresholds.DETAILED_CALLS
        self.early_until = self.history.updates + thresholds.EARLY_UPDATES

    def context(self, frame: FrameType | None, roots: list[Node] | None = None) -> GraphContext:
        return GraphContext(self.history, self.sites, frame, roots or ())

    def error(
        self,
        error: BaseException,
        frame: FrameType | None,
        args: Any = (),
        backward: BackwardCall | None = None,
    ) -> None:
        """Called as an error leaves a PyTorch call, and again as it leaves the watched code."""
        if self.last_error is error.args:
            return
        entries = list(tracebacks.entries(error))
        is_pytorchs = entries and self._is_pytorchs(entries[-1])
        message = internals.message_of(error) if is_pytorchs else None
        # Operators fail on purpose, to let the other operand try.
        if args and not message and not backward:
            return
        self.last_error = error.args
        roots = backward.context.roots if backward else ()
        ended = [entry.tb_frame for entry in entries]
        context = GraphContext(self.history, self.sites, frame, roots, ended)
        own = [entry for entry in entries if entry.tb_frame in context.frames]
        line = self.sites.code.call_of(own[-1].tb_frame, own[-1].tb_lineno) if own else None
        self.send_readings(frame, must_wait=True)
        line = line or self.sites.at(frame).line
        self.send("on_error", events.ErrorRaised(error, message, line, context, backward, args))

    def flush(self, frame: FrameType | None) -> None:
        self.step_site = None
        self.send_readings(frame, must_wait=True)

    def send_readings(
        self, frame: FrameType | None, context: GraphContext | None = None, **waiting: bool
    ) -> None:
        for reading in self.probe.take(**waiting):
            is_current = context and reading.step == self.history.step.index
            where = context if context and is_current else self.context(frame)
            self.send("on_non_finite", events.NonFinite(reading, where))

    def _is_pytorchs(self, innermost: Any) -> bool:
        """False for an error that other code raised itself, whatever its message says."""
        code = innermost.tb_frame.f_code
        is_raise = dis.opname[code.co_code[innermost.tb_lasti]] == "RAISE_VARARGS"
        return not is_raise or self.sites.code[code.co_filename] not in (USER, INSTALLED)

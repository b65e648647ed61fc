"""A Function whose backward ignores its incoming gradient, or writes into one that is shared."""

import torch

from autograd_diagnosis.analysis import functions, pictures
from autograd_diagnosis.detectors.base import NOT_NOTICED, Detector, Entry, Events, finding
from autograd_diagnosis.detectors.shared.overwrite import WRITE_IN_FUNCTION
from autograd_diagnosis.graph import internals
from autograd_diagnosis.graph.internals import Node, sequence_number
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.context import GraphContext, inputs_of, kind_of
from autograd_diagnosis.trace.events import BackwardCall, Computed, ErrorRaised, Writing
from autograd_diagnosis.trace.following import BackwardFollower
from autograd_diagnosis.trace.user_code import Call

IGNORED_GRADIENT = Entry(
    Cause.CUSTOM_FUNCTION,
    "The backward of {function} never uses its incoming gradient, so what it returns is the same "
    "whatever the loss.",
    "Multiply the local derivative by the incoming gradient of `{function}.backward`, as the "
    "chain rule asks.",
)
WRITE_INTO_GRADIENT = WRITE_IN_FUNCTION.with_summary(
    "The backward of {function} writes into its incoming gradient, and another branch of the "
    "graph gets that same tensor.",
)


class FunctionGradientDetector(Detector):
    def set_up(self) -> None:
        self._followers: dict[Node, BackwardFollower] = {}
        self._before_write: torch.Tensor | None = None

    def on_backward_started(self, call: BackwardCall) -> None:
        if call.needed and not call.outer:
            # The first call of each Function, and its last.
            nodes = functions.own_nodes(call.context)
            first, last = ({type(n): n for n in order} for order in (nodes, nodes[::-1]))
            some = dict.fromkeys([*first.values(), *last.values()])
            self._followers = {node: functions.follow_backward(node) for node in some}

    def on_backward_ended(self, call: BackwardCall) -> None:
        context = call.context
        for node, follower in self._stop_following().items():
            backward = functions.method(context, node, "backward")
            if backward and _does_harm(follower):
                events, line = (
                    {Label.CALLED: context.line_of(node)},
                    functions.return_line(backward),
                )
                self._report(context, IGNORED_GRADIENT, node, line, events)

    def on_error(self, event: ErrorRaised) -> None:
        self._stop_following()

    def _stop_following(self) -> dict[Node, BackwardFollower]:
        followers, self._followers = self._followers, {}
        for follower in followers.values():
            follower.close()
        return followers

    def on_writing(self, event: Writing) -> None:
        if event.backward and event.write.site.in_own_function:
            context = event.backward.context
            given = functions.incoming_gradients(context.code.frames_from(event.frame))
            if internals.storage_key(event.tensor) in map(internals.storage_key, given):
                self._before_write = event.tensor.detach().clone()

    def on_computed(self, event: Computed) -> None:
        if not event.is_write or self._before_write is None:
            return
        before, self._before_write = self._before_write, None
        node = internals.running_node()
        if not node or not event.backward or torch.equal(before, event.outputs[0]):
            return
        # A sum hands one tensor to both of its terms, and the older one reads it later.
        context = event.backward.context
        consumers = context.consumers.get(node, [])
        if len(consumers) == 1 and kind_of(consumers[0]) == "Add":
            if any(sequence_number(n) < sequence_number(node) for n in inputs_of(consumers[0])):
                events = {Label.SHARED: context.line_of(consumers[0])}
                self._report(context, WRITE_INTO_GRADIENT, node, event.site.line, events)

    def _report(
        self, context: GraphContext, entry: Entry, node: Node, line: Call | None, events: Events
    ) -> None:
        picture = pictures.draw(context, {node: pictures.note(pictures.FAULT, line)})
        also, name = NOT_NOTICED, kind_of(node)
        self.suspect(
            finding(
                entry, Symptom.SILENT, line, also, events=events, picture=picture, function=name
            )
        )


def _does_harm(follower: BackwardFollower) -> bool:
    """A loss whose incoming gradient is 1 does none, nor a backward that returns zeros."""
    with internals.unrecorded():
        returns_any = any(g.any() for g in filter(internals.is_plain, follower.ignoring))
        incoming = filter(internals.is_plain, follower.incoming)
        return returns_any and any((g != 1).any() for g in incoming)

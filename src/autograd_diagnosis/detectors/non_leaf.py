"""A computed tensor that is taken for a leaf: its `.grad` is read, or an optimizer gets it."""

from collections.abc import Iterator

import torch

from autograd_diagnosis import thresholds
from autograd_diagnosis.analysis import holders, source
from autograd_diagnosis.analysis.weight_log import last_assignment
from autograd_diagnosis.detectors.base import (
    Detector,
    Entry,
    RunEnded,
    finding,
    is_about_none,
    place_of,
)
from autograd_diagnosis.graph.internals import Message, sequence_number
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace import events
from autograd_diagnosis.trace.context import GraphContext
from autograd_diagnosis.trace.operations import node_of, tensors_in
from autograd_diagnosis.trace.user_code import USER, Call

NON_LEAF_GRAD = Entry(
    Cause.NON_LEAF,
    "{holder} is computed at this line, so it is not a leaf, and backward leaves its `.grad` None.",
    "To see its gradient, call `.retain_grad()` on {it} before backward.",
    "If it should be a leaf, and nothing before it should learn, add `{name} = "
    "{name}.detach().requires_grad_()` after this line.",
)
LEAF_REQUIRED = Entry(
    Cause.NON_LEAF,
    "{holder} is computed at this line, so it is not a leaf. Only a leaf can be given to an "
    "optimizer, or have its `requires_grad` turned off.",
    "After this line, add `{name} = {name}.detach()`, with `.requires_grad_()` at the end if it "
    "should learn.",
)
GRAD_WAS_NONE = "{place} read `.grad` of a tensor that is not a leaf, which is always None."


class NonLeafDetector(Detector):
    def set_up(self) -> None:
        # By the line that reads `.grad`: the finding, and the steps in which it got None.
        self._reads: dict[Call, tuple[Finding, set[int]]] = {}
        self._last_read: Call | None = None
        self._refused: Finding | None = None

    def on_gradient_read(self, event: events.GradientRead) -> None:
        tensor, frame, node = event.tensor, event.context.frame, node_of(event.tensor)
        if (
            not node
            or tensor.retains_grad
            or not frame
            or self.flow.code[frame.f_code.co_filename] != USER
        ):
            return
        history, line = self.flow.history, self.flow.code.call_of(frame)
        if any(
            backward.sequence_nr > sequence_number(node)
            for backward in list(history.backwards)[-2:]
        ):
            if line not in self._reads:
                self._reads[line] = _blame(event.context, tensor, NON_LEAF_GRAD, line), set()
            steps = self._reads[line][1]
            steps.update([history.step.index] if len(steps) < thresholds.REPEATS else ())
            self._last_read = line

    def on_weight_added(self, event: events.WeightAdded) -> None:
        if node_of(event.weight):
            self._refused = _blame(event.context, event.weight, LEAF_REQUIRED, event.site.line)

    def explain(self, event: events.ErrorRaised) -> Finding | None:
        if event.message is Message.NON_LEAF_OPTIMIZED:
            return self._refused
        if (
            event.message is Message.NON_LEAF_FLAG
            and (tensor := next(tensors_in(event.args), None)) is not None
        ):
            return _blame(event.context, tensor, LEAF_REQUIRED, event.line)
        if is_about_none(event.error) and self._last_read:
            found, steps = self._reads[self._last_read]
            if max(steps) == event.context.history.step.index or len(steps) > 1:
                # The error's finding says it all.
                del self._reads[self._last_read]
                self._last_read = None
                return found
        return None

    def conclude(self, end: RunEnded) -> Iterator[Finding | str]:
        for line, (found, steps) in self._reads.items():
            if len(steps) >= thresholds.REPEATS:
                yield found
            else:
                yield GRAD_WAS_NONE.format(place=place_of(line))


def _blame(context: GraphContext, tensor: torch.Tensor, entry: Entry, used: Call | None) -> Finding:
    holder, node = holders.holder_of(context, tensor), node_of(tensor)
    made = context.made_by(node) if node else ()
    stored = holder and source.storing_call(made, holder.last_names, holder.is_attribute)
    culprit = stored or (
        made[-1] if made else holder and last_assignment(context, holder.last_names)
    )
    return finding(
        entry,
        Symptom.LEAF_REQUIRED if entry is LEAF_REQUIRED else Symptom.GRAD_IS_NONE,
        culprit or used,
        holder=holder.name if holder else None,
        events={Label.USED: used},
        name=holder.name if holder else "x",
    )

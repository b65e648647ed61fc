"""Explains the errors about how a custom Function is declared and what its backward returns."""

import re

from torch.autograd import Function

from autograd_diagnosis.analysis import functions
from autograd_diagnosis.detectors.base import NOT_FREED, Detector, Entry, finding
from autograd_diagnosis.graph.internals import Message
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.context import kind_of
from autograd_diagnosis.trace.events import ErrorRaised

LEGACY_FUNCTION = Entry(
    Cause.CUSTOM_FUNCTION,
    "A Function was called as an instance. PyTorch no longer allows that style.",
    "Make `forward` and `backward` static methods that take `ctx`, and call "
    "`{function}.apply(...)` on the class, with no instance.",
    retain_graph=NOT_FREED,
)
WRONG_GRADIENTS = Entry(
    Cause.CUSTOM_FUNCTION,
    "What the backward of {function} returns doesn't match the arguments of its forward.",
    "Return one value for each argument of `{function}.apply`, in the same order: a gradient with "
    "the shape of each tensor, and None for everything else.",
)
WRONG_SIGNATURE = Entry(
    Cause.CUSTOM_FUNCTION,
    "The backward of {function} doesn't take as many gradients as its forward has outputs.",
    "Give `{function}.backward` one argument after `ctx` for each output of forward.",
)

# Python's own message, for a call with too many or too few gradients.
_ARGUMENTS = re.compile(r"(\w+)\.backward\(\) (takes \d+|missing \d+ required) positional")


class FunctionErrorDetector(Detector):
    def explain(self, event: ErrorRaised) -> Finding | None:
        if event.message is Message.LEGACY_FUNCTION:
            kind = type(event.context.all_frames[-1].f_locals.get("self"))
            name = kind.__name__ if issubclass(kind, Function) else ""
            return finding(LEGACY_FUNCTION, Symptom.LEGACY_FUNCTION, event.line, function=name)
        returned = event.message is Message.WRONG_GRADIENTS
        named = re.search(
            Message.WRONG_GRADIENTS.value if returned else _ARGUMENTS, str(event.error)
        )
        context = event.context
        for node in functions.own_nodes(context) if named else ():
            backward = functions.method(context, node, "backward")
            if named and backward and kind_of(node) == named[1]:
                return finding(
                    WRONG_GRADIENTS if returned else WRONG_SIGNATURE,
                    Symptom.WRONG_GRADIENTS,
                    functions.return_line(backward) if returned else functions.def_line(backward),
                    events={Label.CALLED: context.line_of(node)},
                    function=named[1],
                )
        return None

"""A cut in the gradient path, with the fix for each kind of cut."""

from typing import Any

from autograd_diagnosis.analysis import cuts, pictures, quotes, source
from autograd_diagnosis.analysis.cuts import Cut, CutKind, Role
from autograd_diagnosis.detectors.base import Detector, Entry, finding
from autograd_diagnosis.graph import Picture
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import BIG_LESSON, Cause, Symptom
from autograd_diagnosis.trace.events import BackwardCall

NEVER_RECORDED = "No. It can't keep a graph that was never recorded."
_SMOOTH = (
    "Train on a smooth version of {result}, such as `softmax` for `argmax` or `sigmoid` for a "
    "comparison.",
    "To keep the hard values in the forward pass, use `soft + (hard - soft).detach()`.",
)
_FREEZE = "If the weights before it are meant to stay fixed, take them out of the optimizer."
_FIXES = {
    CutKind.COPY: ("Use {given} as computed, with no copy: `torch.stack` joins tensors.",),
    CutKind.WRAP: ("Use {given} as it is, unwrapped.",),
    CutKind.NUMBER: (
        "Compute the loss from {given} itself, with no `.detach()`, `.item()`, `float()` or "
        "NumPy on the way: `torch` has most of NumPy's functions. Take a number only for the log.",
    ),
    CutKind.NO_DERIVATIVE: _SMOOTH,
    CutKind.FLAT: _SMOOTH,
    CutKind.SAMPLE: (
        "Draw {result} with a distribution's `.rsample()`, through which gradients flow.",
        "Where the distribution has none, train on `log_prob` of {result}, as REINFORCE does.",
    ),
    CutKind.FUNCTION: (
        "For `checkpoint`, set `use_reentrant=False`.",
        "For another Function, pass the weights in as inputs.",
    ),
    CutKind.BACKWARD: ("For a second derivative, write backward with differentiable operations.",),
    CutKind.GRADIENT: ("Take {result} with `torch.autograd.grad(..., create_graph=True)`.",),
    CutKind.DATA: ("Compute {result} without `.data`.", _FREEZE),
    CutKind.DETACH: ("Use {given} itself here, without `.detach()`.", _FREEZE),
    CutKind.NO_GRAD: (
        "Compute {result} outside `no_grad` or `inference_mode`. Under `no_grad`, you can also "
        "turn recording on again with `torch.enable_grad()`.",
        "If it is only an evaluation, don't call backward on it.",
    ),
    CutKind.FROZEN: (
        "Call `requires_grad_()` on the weights of {model} that should learn, before the forward "
        "pass.",
    ),
    CutKind.FORWARD_CALLED: (
        "Call `{function}.apply(...)`, which puts the Function's backward in the graph.",
    ),
    CutKind.OWN_FUNCTION: (
        "Pass every weight to `apply`, and mark only indices and masks as non-differentiable.",
    ),
    CutKind.WEIGHT_REPLACED: (
        "Update it in place under `torch.no_grad()`, as in `{weight} -= rate * {weight}.grad`, so "
        "that it stays the same leaf. Then clear it with `{weight}.grad = None`.",
    ),
}
_BY_FUNCTION = (CutKind.BACKWARD, CutKind.FORWARD_CALLED, CutKind.OWN_FUNCTION)
_LESSONS = {CutKind.FUNCTION: BIG_LESSON, CutKind.SAMPLE: "12_weights_that_never_move"}
CUTS = {
    kind: Entry(
        Cause.CUSTOM_FUNCTION if kind in _BY_FUNCTION else Cause.CUT_GRAPH,
        f"The gradient path is cut at a line that {kind.value}.",
        *options,
        lesson=_LESSONS.get(kind),
        retain_graph=NEVER_RECORDED,
    )
    for kind, options in _FIXES.items()
}


class CutDetector(Detector):
    """Draws each loss that has a new cut behind it, while its graph is still there."""

    def set_up(self) -> None:
        self.pictures: dict[Cut, Picture | None] = {}

    def on_backward_started(self, call: BackwardCall) -> None:
        loss = self.losses.losses.get(call.record.site)
        behind = loss.cuts if loss and call.needed is not None else {}
        new = [c for c, role in behind.items() if role >= Role.FACTOR and c not in self.pictures]
        if new := [
            c for c in new if not c.guessed and c.kind not in (CutKind.NO_GRAD, CutKind.FROZEN)
        ]:
            if pictures.draw not in call.context.cache:
                call.context.cache[pictures.draw] = pictures.draw(call.context)
            self.pictures |= dict.fromkeys(new, call.context.cache[pictures.draw])


def cut_finding(cut: Cut, symptom: Symptom, consequence: str, **details: Any) -> Finding:
    kind, line = cuts.described_as(cut), cuts.line_of(cut)
    # Under `with torch.no_grad():`, it is a later line of the same function that computes.
    same = (
        c for c in cut.site.stack if line and (c.file, c.function) == (line.file, line.function)
    )
    computing = next(same, line) if kind is CutKind.NO_GRAD else line
    operations = cuts.WRAPPERS if kind is CutKind.WRAP else [cut.operation]
    words: dict[str, Any] = {
        "given": next(filter(None, (quotes.operand(line, o) for o in operations)), "the tensor"),
        "result": quotes.target(computing) or "this value",
        "weight": line and source.updates_itself(line),
        "function": cut.function,
        "model": "the model",
    }
    return finding(CUTS[kind], symptom, line, consequence, **words | details)

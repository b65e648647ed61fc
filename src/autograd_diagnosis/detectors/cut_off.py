"""A cut that raises no error, and keeps an optimizer's weights from ever getting a gradient."""

from collections.abc import Iterator

from autograd_diagnosis.analysis import cuts
from autograd_diagnosis.analysis.cuts import Cut, CutKind, Role
from autograd_diagnosis.analysis.weights import Optimizer, Weight, labels
from autograd_diagnosis.detectors.base import RunEnded, place_of
from autograd_diagnosis.detectors.shared.cut import CutDetector, cut_finding
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Label, Symptom
from autograd_diagnosis.report.text import counted, listing

SO_NO_GRADIENT = "So {names} never got a gradient."
CUT_OFF = (
    "{names} got no gradient in {steps}, because the gradient path is cut: {cuts}. That is right "
    "if that part is meant to stay as it is."
)
_NO_RECORDING = (CutKind.NO_GRAD, CutKind.FROZEN)


class CutOffDetector(CutDetector):
    def conclude(self, end: RunEnded) -> Iterator[Finding | str]:
        trainable = {o: [w for w in o.weights if w.trainable] for o in self.stepped_optimizers}
        waiting = {o: [w for w in some if not self.learns(w)] for o, some in trainable.items()}
        explained = 0
        for optimizer, weights in waiting.items():
            last = optimizer.follows.site if optimizer.follows else None
            suspects = self.losses.cuts_before(sum({w.bit for w in weights}) & ~explained, last)
            is_all = weights == trainable[optimizer]
            blamed = [c for c in suspects if _is_fault(c, suspects, is_all, waiting == trainable)]
            if blamed and not explained:
                cut = min(blamed, key=lambda cut: (cut.guessed, cut.kind is CutKind.NO_DERIVATIVE))
                explained = cut.weights
                yield self._finding(cut, optimizer, weights)
            yield from _remarks(optimizer, [w for w in weights if not w.bit & explained], suspects)

    def _finding(self, cut: Cut, optimizer: Optimizer, weights: list[Weight]) -> Finding:
        losses = [loss.site for loss in self.losses.losses.values() if cut in loss.cuts]
        return cut_finding(
            cut,
            Symptom.SILENT,
            SO_NO_GRADIENT,
            names=labels(weight for weight in weights if weight.bit & cut.weights),
            events={
                Label.BACKWARD: losses[-1].line,
                Label.UPDATE: optimizer.step_line,
            },
            certain=not cut.guessed,
            picture=self.pictures.get(cut),
        )


def _is_fault(
    cut: Cut, suspects: dict[Cut, Role], cuts_off_all: bool, nothing_learns: bool
) -> bool:
    """A right program may stop the gradient of a part, but not of all that an optimizer has."""
    role = suspects[cut]
    if nothing_learns:
        # Targets are meant to have no graph, so here it is the optimizer that has the wrong model.
        return cut.kind not in _NO_RECORDING or role in (Role.NOT_YET, Role.INPUT, Role.TERM)
    if cut.guessed or cut.kind in (*_NO_RECORDING, CutKind.GRADIENT, CutKind.BACKWARD):
        return False
    if cuts_off_all:
        return True
    # Beside a deliberate stop, a cut such as `argmin` may be only the way to an index.
    if any(other.kind in cuts.STOPS and other.weights & cut.weights for other in suspects):
        return False
    if cut.was_detached:
        return role in (Role.INPUT, Role.TERM)
    is_label = cut.kind in (CutKind.NO_DERIVATIVE, CutKind.SAMPLE)
    return not (is_label and role in (Role.TARGET, Role.OFFSET))


def _remarks(optimizer: Optimizer, weights: list[Weight], suspects: dict[Cut, Role]) -> list[str]:
    groups: dict[tuple[str, ...], list[Weight]] = {}
    ordered = sorted(suspects, key=lambda cut: (cut.guessed, cut.kind not in cuts.STOPS))
    for weight in weights:
        own = (cut for cut in ordered if cut.weights & weight.bit)
        lines = {f"{place_of(cuts.line_of(cut))} {cut.kind.value}": None for cut in own}
        groups.setdefault(tuple(lines)[:3], []).append(weight)
    steps = counted(optimizer.steps, "step")
    return [
        CUT_OFF.format(names=listing(labels(group)), steps=steps, cuts="; ".join(lines))
        for lines, group in groups.items()
        if lines
    ][:3]

"""A part of a loss that has lost its graph, while the weights behind it learn from the rest."""

from collections.abc import Iterator

from autograd_diagnosis.analysis import cuts
from autograd_diagnosis.analysis.cuts import Cut, CutKind, Role
from autograd_diagnosis.analysis.losses import Loss
from autograd_diagnosis.detectors.base import RunEnded, place_of
from autograd_diagnosis.detectors.shared.cut import CutDetector, cut_finding
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.report.text import listing
from autograd_diagnosis.trace.events import Computed

SO_LEAF_LOSS = "So the loss is a leaf, and backward reaches no weight."
SO_LOST_TERM = "So one term of the loss adds nothing to any gradient."
SO_ONLY_OTHER_TERMS = (
    "So the layers that take the sample pass no gradient back to its distribution."
)
ONLY_SHIFTS = (
    "{place} {how}, and the result is only added to the loss or subtracted from it. So that part "
    "gives no gradient to {names}. That is right for a baseline."
)
MAY_BE_LOST = (
    "{place} {how}, and a number that changes in each step is added to the loss. If it is computed "
    "from those, that term gives no gradient to {names}."
)
NO_CREATE_GRAPH = (
    "{place} takes a gradient without `create_graph=True`, and the loss is computed from it. So "
    "that part gives no gradient to {names}. That is right for a first-order method."
)


class LostTermDetector(CutDetector):
    def set_up(self) -> None:
        super().set_up()
        self._uses_log_prob = False

    def on_computed(self, event: Computed) -> None:
        self._uses_log_prob |= bool(event.frame and event.frame.f_code.co_name == "log_prob")

    def conclude(self, end: RunEnded) -> Iterator[Finding | str]:
        losses = [loss for loss in self.losses.losses.values() if loss.last_called > self.started]
        parts = [(cut, loss) for loss in losses for cut in loss.cuts]
        parts = [(cut, loss) for cut, loss in parts if cut.looks_measured or not cut.guessed]
        has_finding = any(found.cause == Cause.CUT_GRAPH for found in end.findings)
        blamed = {found.culprit.place for found in end.findings if found.culprit}
        for cut, loss in sorted(parts, key=lambda part: cuts.suspicion(part[0])):
            place, consequence = place_of(cuts.line_of(cut)), self._consequence(cut, loss)
            if place in blamed:
                continue
            if consequence and not has_finding:
                has_finding = True
                yield cut_finding(
                    cut,
                    Symptom.SILENT,
                    consequence,
                    events={Label.BACKWARD: loss.site.line},
                    picture=self.pictures.get(cut),
                    certain=consequence is not SO_ONLY_OTHER_TERMS,
                )
            elif remark := self._remark(cut, loss):
                behind = cut.weights & self._learning(loss)
                names = listing([n for n, w in self.log.named.items() if w.bit & behind])
                yield remark.format(place=place, how=cut.kind.value, names=names or "the weights")
            else:
                continue
            blamed.add(place)

    def _learning(self, loss: Loss) -> int:
        """The weights that learn from this loss. With no update in the run, any may."""
        return self.gradients.applied.get(loss.site, 0) if self.gradients.applied else -1

    def _is_only_added(self, cut: Cut, loss: Loss) -> bool:
        """Not so in `soft + (hard - soft).detach()`, which adds a value to change the value."""
        if loss.cuts[cut] < Role.OFFSET or cut.weights & loss.straight_through:
            return False
        return cut.kind not in (CutKind.FROZEN, CutKind.FUNCTION, CutKind.SAMPLE)

    def _consequence(self, cut: Cut, loss: Loss) -> str | None:
        role, weights = loss.cuts[cut], cut.weights
        if cut.guessed:
            return None
        if loss.is_leaf:
            # That is right when another backward takes its gradient further.
            for other in self.losses.losses.values():
                weights &= ~other.weights
            return SO_LEAF_LOSS if weights else None
        if role is Role.TERM and self._is_only_added(cut, loss):
            # Under `no_grad`, it takes a coefficient to show that the term was meant to count.
            if cut.kind is not CutKind.NO_GRAD or cut.is_weighted:
                return SO_LOST_TERM if weights & self._learning(loss) else None
        # As in a VAE, where the KL term still trains the encoder that the sample cuts off.
        if cut.kind is CutKind.SAMPLE and role is Role.INPUT and not self._uses_log_prob:
            if not (cut.of_leaves or cut.feeds & weights or weights & ~loss.weights):
                return SO_ONLY_OTHER_TERMS
        return None

    def _remark(self, cut: Cut, loss: Loss) -> str | None:
        if not cut.weights & self._learning(loss) or not loss.accumulates:
            return None
        if cut.guessed:
            return MAY_BE_LOST if loss.cuts[cut] is Role.TERM else None
        taken = self.losses.losses.get(cut.site)
        if cut.kind is CutKind.GRADIENT and taken and loss.cuts[cut] is not Role.INPUT:
            # Gradients from before training, such as a Fisher matrix, are data.
            return NO_CREATE_GRAPH if taken.last_called > loss.first_called else None
        return ONLY_SHIFTS if self._is_only_added(cut, loss) else None

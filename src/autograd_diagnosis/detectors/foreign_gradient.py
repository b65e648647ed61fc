"""An optimizer with a loss of its own, which also steps on the gradient of another network's."""

from collections import Counter
from collections.abc import Iterator
from itertools import permutations

from autograd_diagnosis.analysis import quotes
from autograd_diagnosis.analysis.weights import Optimizer, Weight, labels, since_cleared
from autograd_diagnosis.detectors.base import Detector, Entry, RunEnded, finding, model_name
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.trace.events import OptimizerStep
from autograd_diagnosis.trace.sites import Site

FOREIGN_GRADIENT = Entry(
    Cause.FOREIGN_GRADIENT,
    "This backward is for `{other}`, and it also adds to the gradients of {names}. Nothing clears "
    "that, so `{optimizer}` steps on it together with its own loss.",
    "Keep {backward} to its own weights: pass it `inputs=list({model}.parameters())`.",
    "If both losses are meant to train both parts, add them and call backward once.",
)


class ForeignGradientDetector(Detector):
    def set_up(self) -> None:
        # How often a step applied the gradients of two backward lines at once, and to what.
        self._counts: Counter[tuple[Optimizer, Site, Site]] = Counter()
        self._weights: dict[tuple[Optimizer, Site, Site], dict[Weight, None]] = {}

    def on_optimizer_step(self, event: OptimizerStep) -> None:
        optimizer, mixed = self.log.optimizer(event.optimizer), set()
        for weight in self.gradients.just_updated:
            events = weight.rounds[-1]
            applied = since_cleared(events)
            if len(applied) == len(events):
                continue  # With no clear at all, the fault is a missing `zero_grad`.
            sites = {one.backward.site for one in applied if one.backward}
            for foreign, own in permutations(sites, 2) if len(sites) <= 8 else ():
                mixed.add(key := (optimizer, foreign, own))
                self._weights.setdefault(key, {})[weight] = None
        self._counts.update(mixed)

    def conclude(self, end: RunEnded) -> Iterator[Finding]:
        for key, count in self._counts.items():
            (optimizer, foreign, own), weights = key, list(self._weights[key])
            for other in self.stepped_optimizers if count >= 2 else ():
                if not other.bits & optimizer.bits and self._is_for(other, foreign, own, weights):
                    yield finding(
                        FOREIGN_GRADIENT,
                        Symptom.SILENT,
                        foreign.line,
                        names=labels(weights),
                        events={Label.OWN_LOSS: own.line, Label.UPDATE: optimizer.step_line},
                        # Multi-task training can share a part in just this way.
                        certain=False,
                        optimizer=optimizer.name,
                        other=other.name,
                        backward=quotes.backward([foreign]),
                        model=model_name(labels(other.weights)),
                    )
                    return

    def _is_for(self, other: Optimizer, foreign: Site, own: Site, weights: list[Weight]) -> bool:
        """Whether `other` learns from the foreign loss alone, and the two networks are in a row."""
        applied, losses = self.gradients.applied, self.losses.losses
        if not applied.get(foreign, 0) & other.bits or applied.get(own, 0) & other.bits:
            return False
        upstream, mine = losses[foreign].upstream, sum(weight.bit for weight in weights)
        # As when an actor's loss goes through the critic.
        if any(upstream.get(weight.bit, 0) & other.bits for weight in weights):
            return True
        # As when a discriminator's loss goes on into the generator, whose own loss it ignores.
        is_after = any(upstream.get(weight.bit, 0) & mine for weight in other.weights)
        return is_after and bool(losses[own].weights & other.bits)

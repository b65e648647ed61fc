"""An optimizer that goes on stepping while all of its weights are frozen."""

from collections.abc import Iterator

from autograd_diagnosis import thresholds
from autograd_diagnosis.analysis.weights import labels
from autograd_diagnosis.detectors.base import (
    Detector,
    Entry,
    RunEnded,
    finding,
    model_name,
    place_of,
)
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.report.text import counted, listing

ALL_FROZEN = Entry(
    Cause.NOT_OPTIMIZED,
    "Every weight of `{optimizer}` is frozen: {names}. So its steps change nothing.",
    "If part of {model} should learn, call `requires_grad_(True)` on it, after the lines that "
    "freeze.",
    "If other weights are the ones to learn, build `{optimizer}` from those.",
)
WAITING = (
    "Every weight of `{optimizer}` is frozen, at {place}, so its last {steps} changed nothing: "
    "{names}. That is right if that part is to be unfrozen later."
)


class FrozenOptimizerDetector(Detector):
    def conclude(self, end: RunEnded) -> Iterator[Finding | str]:
        for optimizer in self.stepped_optimizers:
            weights, backward = list(optimizer.weights), optimizer.follows
            if optimizer.idle_steps < thresholds.REPEATS or any(w.trainable for w in weights):
                continue
            switches = [weight.switched for weight in weights if weight.switched]
            site, _ = max(switches, key=lambda switch: switch[1], default=(optimizer.made_at, 0))
            line, names = site.line if site else None, labels(weights)
            # With other weights learning from the same loss, this may be one stage of several.
            calls = [one for one in self.gradients.passes if backward and one.site is backward.site]
            if backward and not any(one.applied_by for one in calls[-thresholds.REPEATS :]):
                yield finding(
                    ALL_FROZEN,
                    Symptom.SILENT,
                    line,
                    names=names,
                    events={Label.OPTIMIZER: optimizer.line, Label.BACKWARD: backward.site.line},
                    optimizer=optimizer.name,
                    model=f"`{model}`" if (model := model_name(names, "")) else listing(names),
                )
            else:
                steps, place = counted(optimizer.idle_steps, "step"), place_of(line)
                yield WAITING.format(
                    optimizer=optimizer.name, place=place, steps=steps, names=listing(names)
                )

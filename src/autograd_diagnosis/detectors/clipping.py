"""Gradient clipping at the wrong moment: to no effect, between micro-batches, or while scaled."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch.amp import GradScaler

from autograd_diagnosis import thresholds
from autograd_diagnosis.analysis import holders, quotes
from autograd_diagnosis.analysis.weights import Clip, labels, since_cleared
from autograd_diagnosis.detectors.base import Detector, Entry, RunEnded, finding, place_of
from autograd_diagnosis.graph import internals
from autograd_diagnosis.report import Finding
from autograd_diagnosis.report.catalogue import Cause, Label, Symptom
from autograd_diagnosis.report.text import listing
from autograd_diagnosis.trace.context import GraphContext
from autograd_diagnosis.trace.events import ErrorRaised, OptimizerStep
from autograd_diagnosis.trace.sites import Site

NO_EFFECT = Entry(
    Cause.MISPLACED_CLIPPING,
    "This line clips {names} at a moment when no step will use the result, so nothing is clipped.",
    "Clip between {backward} and `{optimizer}.step()`, and clip the weights that it updates.",
)
NO_WEIGHTS = Entry(
    Cause.MISPLACED_CLIPPING,
    "This line is given no weights, so nothing is clipped.",
    "If {clipped} came from `parameters()`, it can be gone through only once: call that again "
    "here, or keep it as a list.",
)
ONLY_A_COPY = Entry(
    Cause.MISPLACED_CLIPPING,
    "This line makes clipped copies of the gradients of {names}, which nothing uses.",
    "Clip {clipped} in place, with `clamp_`.",
)
BETWEEN_BATCHES = Entry(
    Cause.MISPLACED_CLIPPING,
    "This line clips the gradients of {names} while they are still being accumulated. So the "
    "earlier batches of a step are scaled down again and again, and count for less.",
    "Clip once in each step: after the last {backward}, just before `{optimizer}.step()`.",
)
WHILE_SCALED = Entry(
    Cause.SCALED_CLIPPING,
    "This line clips gradients that GradScaler has multiplied by {scale:,.0f}. They are divided "
    "by that afterwards, so the real limit is {limit:.2g}, and the weights hardly move.",
    "Call `{scaler}.unscale_({optimizer})` before you clip.",
)
BEFORE_ANOTHER_BACKWARD = (
    "{place} clips the gradients of {names}, and the backward at {backward} adds to them before "
    "the step. That is right if the limit is meant for the first part alone."
)
_CLIPS = ("clip_grad_norm_", "clip_grad_value_", "clamp", "clip")


class ClippingDetector(Detector):
    def set_up(self) -> None:
        # The steps in which a backward followed a clip, and whether the same line came before it.
        self._interrupted: Counter[tuple[Clip, Site, bool]] = Counter()
        self._told: set[Clip] = set()

    def on_optimizer_step(self, event: OptimizerStep) -> None:
        found = set()
        for events in {weight.rounds[-1] for weight in self.gradients.just_updated}:
            clip, earlier, applied = None, set(), since_cleared(events)
            for one in applied if len(applied) < len(events) else ():
                if one.backward and clip:
                    found.add((clip, one.backward.site, one.backward.site in earlier))
                earlier |= {one.backward.site} if one.backward else set()
                clip = one.clip if one.clip and earlier else clip
        self._interrupted.update(found)
        for scaled in self._while_scaled(event.context) if event.is_early else ():
            self.report(scaled)

    def explain(self, event: ErrorRaised) -> Finding | None:
        """`clip_grad_value_` fails if no weight has a gradient."""
        if not any(map(internals.is_clipping, event.context.all_frames)):
            return None
        clip = max(self._clips(), key=lambda clip: clip.last_run, default=None)
        if clip and clip.site.line == event.line:
            if all(one.clip for weight in clip.weights for one in since_cleared(weight.events)):
                return self._finding(NO_EFFECT, clip, Symptom.GRAD_IS_NONE)
        return None

    def conclude(self, end: RunEnded) -> Iterator[Finding | str]:
        yield from self._while_scaled(end.context)
        for (clip, backward, is_same_line), count in self._interrupted.items():
            if count >= 2 and is_same_line and clip.has_changed_any:
                yield self._finding(BETWEEN_BATCHES, clip, events={Label.BACKWARD: backward.line})
            elif count >= 2 and _is_meant_to_clip(clip):
                places = {"place": place_of(clip.site.line), "backward": place_of(backward.line)}
                yield BEFORE_ANOTHER_BACKWARD.format(names=listing(_names(clip)), **places)
        if any(found.cause == Cause.WIPED_GRADIENT for found in end.findings):
            return  # There was nothing to clip.
        for clip in filter(_is_meant_to_clip, self._clips()):
            # A scaler, or a test of the norm, may have skipped the steps that it was for.
            waits = any(
                w.is_optimized and not any(o.steps for o in w.optimizers) for w in clip.weights
            )
            if len(clip.updates) < thresholds.REPEATS or waits:
                continue
            if clip.is_copy:
                yield from [self._finding(ONLY_A_COPY, clip)] * (not clip.is_used)
            elif len(clip.updates_with_weights) <= 1:  # A generator serves the first step.
                yield self._finding(NO_WEIGHTS, clip)
            elif not clip.is_used and not clip.is_after_unscaling:
                yield self._finding(NO_EFFECT, clip)

    def _clips(self) -> list[Clip]:
        return [clip for clip in self.gradients.clips.values() if clip.last_run > self.started]

    def _while_scaled(self, context: GraphContext) -> Iterator[Finding]:
        for clip in self._clips():
            site, scale = clip.unscaled_later or (None, 0)
            if site and clip.limit < thresholds.SCALED_LIMIT * scale and clip not in self._told:
                self._told.add(clip)
                facts: dict[str, Any] = {"scale": scale, "limit": clip.limit / scale}
                facts["scaler"] = holders.variable_of(context, GradScaler, "scaler")
                yield self._finding(WHILE_SCALED, clip, events={Label.UNSCALED: site.line}, **facts)

    def _finding(
        self, entry: Entry, clip: Clip, symptom: Symptom = Symptom.SILENT, **details: Any
    ) -> Finding:
        # A clip with no effect may have been given another model's weights.
        weights = () if entry is NO_EFFECT else clip.weights
        backwards = [site for weight in clip.weights for site in weight.backwards]
        clipped = (quotes.operand(clip.site.line, name) for name in _CLIPS)
        return finding(
            entry,
            symptom,
            clip.site.line,
            names=_names(clip),
            optimizer=self.log.optimizer_variable(weights) or "optimizer",
            backward=quotes.backward(backwards or self.gradients.applied),
            clipped=next(filter(None, clipped), "its argument"),
            **details,
        )


def _is_meant_to_clip(clip: Clip) -> bool:
    return clip.has_changed_any or clip.limit < thresholds.LARGEST_LIMIT


def _names(clip: Clip) -> list[str]:
    return labels(sorted(clip.weights, key=lambda weight: weight.bit))

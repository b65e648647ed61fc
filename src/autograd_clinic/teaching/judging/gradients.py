"""Do the right weights learn, and is each gradient right at the run's own weights?"""

import math

import numpy as np

from autograd_clinic.teaching.judging.flaws import TOLERANCE, Flaw, agree, named
from autograd_clinic.teaching.judging.recorder import run_trial
from autograd_clinic.teaching.judging.replay import Match
from autograd_clinic.teaching.judging.trial import Script, Trial, Update, Weight

OTHER_LAYERS = "has other layers"
NOISE = 1e-5  # of the whole gradient's length. A bias in front of BatchNorm gets nothing more.


def steps_flaw(match: Match) -> Flaw | None:
    """A run may go on for longer than the reference. Their common steps are compared."""
    steps, wanted = match.trial.steps, match.reference.steps
    if steps and not wanted:
        return Flaw("trains weights", "It runs, but it updates weights, and none should change.")
    if steps >= wanted:
        return None
    return Flaw(
        f"{steps} optimizer step{'s' * (steps != 1)}, not {wanted}",
        f"It runs, but no optimizer updates a weight more than {steps} time{'s' * (steps != 1)}. "
        f"The check needs {wanted} steps of one model, with a PyTorch optimizer.",
    )


def layers_flaw(match: Match) -> Flaw | None:
    paired = set(match.pairs.values())
    if new := [weight for weight in match.trial.weights if weight.moves and weight not in paired]:
        return Flaw(
            OTHER_LAYERS,
            f"It runs, but it trains {named(new[:1])}, and the task's program has no place for "
            f"that weight of shape `{new[0].shape}`. To be checked, it must keep the layers and "
            "their sizes.",
        )
    return None


def learning_flaw(match: Match) -> Flaw | None:
    def share(weights: list[Weight]) -> str:
        return (
            f"{len(weights)} of {sum(bool(w.updates) for w in match.reference.weights)} parameters"
        )

    if missing := [weight for weight in match.should_learn if weight not in match.pairs]:
        return Flaw(
            f"lacks {share(missing)}",
            f"It runs, but a weight of shape `{missing[0].shape}` should learn, and your program "
            "no longer has one.",
        )
    learners = [match.pairs[weight] for weight in match.should_learn]
    if left_out := [weight for weight in learners if not weight.updates]:
        sentence = f"It runs, but no optimizer updates {named(left_out)}."
        return Flaw(f"no optimizer updates {share(left_out)}", sentence, progress=0.1)
    if cut_off := [weight for weight in learners if not weight.gets_gradient]:
        verb = "gets" if len(cut_off) == 1 else "get"
        sentence = f"It runs, but {named(cut_off)} {verb} no gradient."
        return Flaw(f"{share(cut_off)} {verb} no gradient", sentence, progress=0.2)
    for step in range(1, match.reference.steps + 1):
        frozen = [
            mine
            for theirs, mine in match.pairs.items()
            if mine.moves_at(step) and _gradient(theirs, step) is None
        ]
        if frozen:
            sentence = f"It runs, but step {step} changes {named(frozen)}, which should be frozen."
            return Flaw("trains what should be frozen", sentence)
    return None


def non_finite_flaw(match: Match) -> Flaw | None:
    return None if _first_non_finite(match.reference) else _first_non_finite(match.trial)


def _first_non_finite(trial: Trial) -> Flaw | None:
    for step in range(1, trial.steps + 1):
        gradients = {weight: _gradient(weight, step) for weight in trial.weights}
        for word, has in [("NaN", np.isnan), ("inf", np.isinf)]:
            if bad := [w for w, g in gradients.items() if g is not None and has(g).any()]:
                sentence = f"It runs, but at step {step} the gradient is {word} in {named(bad)}."
                return Flaw(f"{word} from step {step}", sentence)
    return None


def replay_flaw(match: Match) -> Flaw | None:
    trial, replay = match.trial, match.replay
    if replay.error:
        sentence = "It runs, but at its weights a correct program fails. Is a rate too high?"
        return Flaw("diverges", sentence)
    pairs = [(match.pairs[weight], replay.weights[weight.index]) for weight in match.should_learn]
    for step in range(1, replay.steps + 1):
        wanted = {mine: g for mine, theirs in pairs if (g := _gradient(theirs, step)) is not None}
        noise = NOISE * math.hypot(*(np.linalg.norm(np.nan_to_num(g)) for g in wanted.values()))
        wrong = [w for w, g in wanted.items() if not _is_right(w.updates.get(step), g, noise)]
        if not wrong:
            continue
        loss, right_loss = trial.losses[step - 1], replay.losses[step - 1]
        if math.isclose(loss, right_loss, rel_tol=1e-5) or not loss:
            found = f"the gradient of {_difference(wrong, step, wanted[wrong[0]])}"
            sentence = f"It runs, but at step {step} {found}."
            return Flaw(f"wrong from step {step}", sentence, progress=step + 0.5)
        return Flaw(
            f"wrong from step {step}",
            f"It runs, but at step {step} it trains on a loss of {loss:.6g}. At the same weights, "
            f"the task's loss is {right_loss:.6g}, so your program computes something else.",
            progress=step,
        )
    return None


def standstill_flaw(match: Match) -> Flaw | None:
    def moves_clearly(weight: Weight) -> bool:
        return weight.start is not None and not agree(weight.end, weight.start)

    learners = [match.pairs[weight] for weight in match.should_learn if moves_clearly(weight)]
    if still := [weight for weight in learners if not weight.moves]:
        sentence = f"The gradients are right, but no step changes {named(still)}."
        return Flaw("a weight never changes", sentence)
    return None


def _gradient(weight: Weight, step: int) -> np.ndarray | None:
    return weight.updates[step].gradient if step in weight.updates else None


def _is_right(update: Update | None, right: np.ndarray, noise: float) -> bool:
    def is_close(gradient: np.ndarray) -> bool:
        gap = np.linalg.norm(gradient.ravel() - right.ravel())
        return bool(gap <= noise) or agree(gradient.ravel(), right.ravel())

    if update is None or update.gradient is None:
        return is_close(np.zeros_like(right))
    gradient, unclipped = update.gradient, update.unclipped
    if is_close(gradient):
        return True
    # Clipping shortens a right gradient, and never turns or empties it.
    return (
        unclipped is not None
        and is_close(unclipped)
        and np.array_equal(np.sign(gradient), np.sign(unclipped))
        and bool((abs(gradient) <= abs(unclipped)).all())
    )


def _difference(wrong: list[Weight], step: int, right: np.ndarray) -> str:
    """How the first of the wrong gradients differs."""
    gradient, name = _gradient(wrong[0], step), named(wrong[:1])
    more = len(wrong) - 1
    others = f", and {more} more {'is' if more == 1 else 'are'} wrong" * bool(more)
    if gradient is None:
        return f"{name} doesn't reach an optimizer{others}"
    if not right.any() or not gradient.any():
        return f"{name} {'is' if right.any() else 'should be'} all zeros{others}"
    a, b = gradient.ravel(), right.ravel()
    if agree(a, b * (factor := a @ b / (b @ b))):
        return f"{name} is {factor:.3g} times what it should be{others}"
    error = np.linalg.norm(a - b) / np.linalg.norm(b)
    return f"{name} is off by {error:.{1 if error < 100 * TOLERANCE else 0}%}{others}"


def finite_difference_flaw(trial: Trial, reference: Trial) -> Flaw | None:
    """Needs no correct program: runs this one again, with a weight nudged after step 1."""
    weights = [weight for weight in trial.weights if weight.updates]
    if idle := [w for w in weights if any(_gradient(w, step) is None for step in w.updates)]:
        return Flaw("no gradient", f"It runs, but a step leaves {named(idle)} with no gradient.")
    if len(weights) < (wanted := sum(weight.gets_gradient for weight in reference.weights)):
        sentence = (
            f"It runs, but it trains {len(weights)} weights, and at least {wanted} should learn."
        )
        return Flaw("too few weights learn", sentence)
    if flaw := _first_non_finite(trial):
        return flaw
    for weight in weights:
        if (gradient := _gradient(weight, 2)) is None:
            continue
        unclipped = weight.updates[2].unclipped
        if unclipped is not None and _is_right(weight.updates[2], unclipped, noise=0):
            gradient = unclipped
        direction = _unit(np.random.default_rng(weight.index).standard_normal(weight.shape))
        direction = _unit(direction + 2 * _unit(gradient))
        claimed = float((gradient * direction).sum())
        # A shorter nudge crosses fewer kinks, and has more rounding noise.
        for length in (1e-2, 2e-3):
            low, high = (_loss_at_step_2(trial, weight, n * direction) for n in (-length, length))
            slope, noise = (high - low) / (2 * length), 3e-7 * abs(high) / length
            if abs(slope - claimed) <= 0.02 * abs(slope) + noise:
                break
        else:
            return Flaw(
                "wrong at step 2",
                f"It runs, but at step 2 the gradient of {named([weight])} is not that of your "
                f"loss. Its slope is {claimed:.3g}, and finite differences give {slope:.3g}.",
            )
    return None


def _loss_at_step_2(trial: Trial, weight: Weight, nudge: np.ndarray) -> float:
    first, second = (trial.step_of_update.count(step) for step in (1, 2))
    value = np.asarray(weight.updates[2].value + nudge)
    values = {(weight.index, update): value for update in range(first)}
    losses = run_trial(trial.program, Script(values=values, last_update=first + second - 1)).losses
    return losses[1] if losses[1:] else math.nan


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1)

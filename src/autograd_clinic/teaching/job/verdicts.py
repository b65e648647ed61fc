"""Counts the faults that are left in the learner's script, and words that without naming one."""

import contextlib
import io
import runpy
import tempfile
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch

from autograd_clinic.datasets.smears import write_smears
from autograd_clinic.resources import JOB_SCRIPT, LESSONS
from autograd_clinic.teaching.checking.exercise import Verdict
from autograd_clinic.teaching.job import probes, scripts, symptoms
from autograd_clinic.teaching.job.scripts import EXERCISES
from autograd_clinic.teaching.judging.recorder import isolated
from autograd_diagnosis.session import diagnose

# The silent faults can be mended in any order.
STOPPERS = EXERCISES[:2]
USED_BY_THE_LESSON = ("model", "device", "found", "score")
NONE_LEFT = "No fault is left, of the five that it came with. A whole run will tell the score."
PRAISE = {
    "14.1": "The script runs on, and each step has a graph of its own.",
    "14.2": "Every batch has a finite gradient.",
    "14.3": "Every weight gets a gradient, and is updated.",
    "14.4": "No old graph stays alive.",
    "14.5": "The network is now taught the right thing in the right place.",
}


@dataclass
class Examination:
    faults: dict[str, str] = field(default_factory=dict)  # what is still seen, by exercise
    own_fault: Verdict | None = None  # one that the script did not come with


def judge_script(number: str, script: Path) -> Verdict:
    found = examine(script)
    if found.own_fault:
        return found.own_fault
    left = len(found.faults)
    count = {0: NONE_LEFT, 1: "1 fault is left."}.get(left, f"{left} faults are left.")
    if script.read_bytes().splitlines() == (LESSONS / JOB_SCRIPT).read_bytes().splitlines():
        return Verdict(None, f"{count} Edit `{JOB_SCRIPT}`, save it, and run this check again.")
    if first := next((one for one in STOPPERS if one < number and one in found.faults), None):
        return Verdict(None, f"Finish Exercise {first[-1]} first. {count}")
    if number in found.faults:
        return Verdict(False, f"{found.faults[number]} {count}", answer=found.faults[number])
    return Verdict(True, f"{PRAISE[number]} {count}")


def script_after(number: str) -> Path:
    """The learner's script if it passes exercises 14.1 to `number`, and else the lesson's copy."""
    wanted, script = [one for one in EXERCISES if one <= number], scripts.own_script()
    if unsolved := [one for one in wanted if not judge_script(one, script).passed]:
        print(
            f"Your script doesn't pass Exercise {unsolved[0][-1]} yet. "
            "So this is the lesson's copy, mended up to here."
        )
        script = scripts.mended_copy(wanted)
    else:
        print("This is your script.")
    scripts.release_memory()
    return script


_examined: dict[tuple[Path, bytes], Examination] = {}


def examine(script: Path) -> Examination:
    key = script.absolute(), script.read_bytes()
    if key in _examined:
        return _examined[key]
    with (
        tempfile.TemporaryDirectory() as folder,
        isolated(),
        torch.autograd.set_detect_anomaly(False),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        found = _examine(script, Path(folder))
    scripts.release_memory()
    # An error may come from elsewhere, such as a package that is then installed.
    if not found.own_fault:
        _examined[key] = found
    return found


def _examine(script: Path, folder: Path) -> Examination:
    clean = write_smears(folder / "clean", train=32, test=4)
    # With a larger batch, it takes more epochs to reach enough updates.
    for epochs in (2, 16):
        seen = symptoms.observe(script, clean, epochs)
        if seen.error or seen.updates >= symptoms.FEWEST_UPDATES:
            break
    if seen.updates < symptoms.FEWEST_UPDATES or seen.model is None:
        message = (
            f"In {epochs} epochs of 32 pictures, your script updated the weights {seen.updates} "
            "times, which is too few to count its faults. Keep its loop and its batch size."
        )
        verdict = _stopped(seen.error, script) if seen.error else Verdict(None, message)
        return Examination(own_fault=verdict)

    faults = {}
    if seen.reuses_graph:
        faults["14.1"] = "A backward pass still reaches the graph of an earlier batch."
    elif reason := probes.path_fault(seen.model, seen.images):
        faults["14.1"] = f"The error is gone, but {reason}."
    elif seen.keeps_feature_maps:
        faults["14.1"] = "The error is gone, but its holder still grows with each batch."
    elif seen.error:
        return Examination(own_fault=_stopped(seen.error, script))

    flawed_data = write_smears(folder / "flawed", train=20, test=4, flawed=4)
    flawed = symptoms.observe(script, flawed_data, epochs)
    if not flawed.is_finite:
        faults["14.2"] = "A gradient still turns NaN or infinite."
    elif flawed.error and not seen.error:
        faults["14.2"] = "The script stops at a bad batch, and the cause is still there."
    elif flawed.passes_without_backward > seen.passes_without_backward:
        faults["14.2"] = "A whole batch is skipped, and the cause is still there."
    elif probes.loses_labels(flawed.dataset, at_least=20 - 4):
        faults["14.2"] = "The loss is finite, but good boxes are now lost, or get the wrong class."

    if not seen.trains_every_weight:
        faults["14.3"] = "Some weights never get a gradient, or are never updated."
    elif sum(weight.numel() for weight in seen.weights) < _original_size():
        faults["14.3"] = "The network has fewer weights than it had. Keep all its layers."
    elif "14.1" not in faults and probes.is_linear(seen.model, seen.images):
        faults["14.3"] = "Every weight learns, but the network has lost its activations."
    if seen.keeps_graphs:
        faults["14.4"] = "Old graphs still stay alive."
    if not seen.learns_positions:
        faults["14.5"] = "The network still has no way to learn where the cells are."
    return Examination(faults, None if "14.1" in faults else _plain_run(script, clean, faults))


def _plain_run(script: Path, data: Path, faults: dict[str, str]) -> Verdict | None:
    """With autograd's errors back on. Once our faults are gone, any finding is a new one."""
    try:
        with contextlib.nullcontext() if faults else diagnose() as run:
            options = ["--data", data, "--device", "cpu", "--epochs", 2]
            names = scripts.run_script(script, *options)
    except (Exception, SystemExit) as error:
        return _stopped(error, script)
    if run and run.findings:
        finding = run.findings[0]
        message = (
            f"The five faults are gone, but there is a new one. {finding.summary} {finding.fix}"
        )
        return Verdict(False, message, str(finding.culprit or ""), str(finding.cause))
    if missing := [name for name in USED_BY_THE_LESSON if name not in names]:
        message = (
            f"The lesson reads the script's `{missing[0]}`. Keep it global, outside any function."
        )
        return Verdict(None, message)
    return None


def _stopped(error: BaseException, script: Path) -> Verdict:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(script)]
    line = f"your line {frames[-1].lineno}:  {frames[-1].line}" if frames else ""
    kind, text = type(error).__name__, str(error).partition("\n")[0][:200]
    message = f"Your script stops with a new error ({kind}: {text}). Mend that first."
    if isinstance(error, SystemExit):
        message = "Your script exits early. Keep its options `--data`, `--device` and `--epochs`."
    return Verdict(False, message, line, f"{kind} in the script")


def _original_size() -> int:
    names = runpy.run_path(str(LESSONS / JOB_SCRIPT))
    model = names["Detector"](names["SMALL_DARKNET"], 0)
    return sum(weight.numel() for weight in model.parameters())

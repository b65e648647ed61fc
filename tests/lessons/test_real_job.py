"""Lesson 14 as a learner and a reader get it, and the trainings that take a device."""

import ast
import contextlib
import io
import json
import os
import runpy

import nbformat
import pytest
import torch

from autograd_clinic import cli
from autograd_clinic.classroom import progress_file
from autograd_clinic.datasets.smears import write_smears
from autograd_clinic.devices import VARIABLE, choose_device
from autograd_clinic.resources import JOB_SCRIPT, LESSONS
from autograd_clinic.teaching import check, kernel
from autograd_clinic.teaching.job.scripts import EXERCISES, mended_text, run_script
from tests.lessons.test_exercises import is_definition, statements
from tools import imitated_device
from tools.lesson_source import ROOT, read_source, tag_of

LESSON = "14_a_real_job"
on_the_imitated_device = pytest.mark.skipif(
    not imitated_device.IS_SUPPORTED, reason="this PyTorch or system can't imitate a device"
)


def test_no_photograph_is_stored_and_the_stored_scores_are_bccds():
    cells = [c for c in nbformat.read(LESSONS / f"{LESSON}.ipynb", 4).cells if "outputs" in c]
    showing = [cell for cell in cells if "plot_photo" in cell.source]
    assert len(showing) == 2 and "base64" not in json.dumps(showing)
    assert not (ROOT / "docs" / "frames" / f"{LESSON}.json").exists()
    assert "those of BCCD." in json.dumps([cell.outputs for cell in cells])


def test_copy_and_update_keep_the_learners_script(tmp_path, monkeypatch):
    script, edited = tmp_path / JOB_SCRIPT, mended_text(["14.1"])
    cli.main(["copy", str(tmp_path)])
    assert script.read_bytes() == (LESSONS / JOB_SCRIPT).read_bytes()
    script.write_text(edited)
    cli.main(["copy", "--update", str(tmp_path)])
    assert script.read_text() == edited

    # As if the copy were from a release that had another script.
    manifest = json.loads((tmp_path / ".course.json").read_text())
    manifest["files"][JOB_SCRIPT] = "0" * 16
    (tmp_path / ".course.json").write_text(json.dumps(manifest))
    cli.main(["copy", "--update", str(tmp_path)])
    (kept,) = tmp_path.glob(f"before-update/*/{JOB_SCRIPT}")
    assert kept.read_text() == edited


@pytest.mark.slow
def test_the_check_records_progress(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kernel, "learners_folder", lambda: tmp_path)
    check("14.1")
    (tmp_path / JOB_SCRIPT).write_text(mended_text(["14.1"]))
    for number in EXERCISES:
        check(number)
    attempts = progress_file.read(tmp_path / progress_file.NAME).attempts
    assert [(one.exercise, one.passed) for one in attempts] == [("14.1", True), ("14.2", False)]


@pytest.mark.slow
def test_only_the_mended_script_learns_to_find_drawn_cells(tmp_path):
    data, scores = write_smears(tmp_path, train=128, test=16, flawed=2), []
    for solved in (EXERCISES, EXERCISES[:-1]):
        (tmp_path / JOB_SCRIPT).write_text(mended_text(solved))
        scores.append(run_script(tmp_path / JOB_SCRIPT, "--data", data, "--epochs", 8)["score"])
    assert scores[0] > 0.8 > 0.3 > scores[1]


def test_the_full_size_network_has_the_papers_grids(tmp_path):
    (tmp_path / JOB_SCRIPT).write_text(mended_text(EXERCISES))
    names = runpy.run_path(str(tmp_path / JOB_SCRIPT))
    with torch.device("meta"):
        outputs = names["Detector"](names["DARKNET_53"], 2)(torch.zeros(1, 3, 416, 416))
    assert [output.shape for output in outputs] == [(1, 3, grid, grid, 8) for grid in (13, 26, 52)]


def test_a_device_that_is_not_there_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.delenv(VARIABLE)
    assert choose_device() == choose_device("CPU") == torch.device("cpu")
    with pytest.raises(ValueError, match="no device 'cuda' here. Choose cpu."):
        choose_device("cuda")


def train_where_it_chooses(kind, code, folder, is_like_cuda):
    """In a process that has the imitated device."""
    del os.environ[VARIABLE]
    if is_like_cuda:
        assert code.count('device.type == "cuda"') == 1
        code = code.replace('device.type == "cuda"', "True").replace("2 if amp", "0 if amp")
    types, printed = set(), io.StringIO()

    def note(module, _, output):
        if isinstance(module, torch.nn.Conv2d) and module.training:
            types.add((output.device.type, output.dtype))

    with torch.nn.modules.module.register_module_forward_hook(note):
        if kind == "script":
            (folder / JOB_SCRIPT).write_text(code)
            data = write_smears(folder, 16, 4, flawed=2)
            names = run_script(folder / JOB_SCRIPT, "--data", data, "--epochs", 4)
        else:
            *definitions, training = code.split("\n# NEXT\n")
            with contextlib.redirect_stdout(printed):
                exec("\n".join(definitions), names := {})
                types.clear()
                exec(training, names)
    moments = names["optimizer"].state_dict()["state"].values()
    has_learned = all(moment["exp_avg"].cpu().isfinite().all() for moment in moments)
    has_learned &= all(moment["step"].item() > 0 for moment in moments) and len(moments) > 0
    return types, names["scaler"].is_enabled(), has_learned


def lesson_5_up_to_its_score():
    cells = [cell for cell in read_source("05_yolov3_amp") if cell.cell_type == "code"]
    cells = [cell for cell in cells if tag_of(cell) in ("", "folded")]
    start = next(index for index, cell in enumerate(cells) if "choose_device()" in cell.source)
    definitions = [ast.unparse(s) for c in cells[:start] for s in statements(c) if is_definition(s)]
    training = cells[start].source.replace("420", "12")
    scoring = cells[start + 1].source.partition("baseline =")[0]
    return "\n# NEXT\n".join([*definitions, f"{training}\n{scoring}"])


@pytest.mark.slow
@on_the_imitated_device
@pytest.mark.parametrize("is_like_cuda", [False, True], ids=["like MPS", "like CUDA"])
@pytest.mark.parametrize("kind", ["script", "lesson 5"])
def test_the_training_takes_an_accelerator(kind, is_like_cuda, tmp_path):
    code = mended_text(EXERCISES) if kind == "script" else lesson_5_up_to_its_score()
    seen = imitated_device.call(train_where_it_chooses, kind, code, tmp_path, is_like_cuda)
    dtype = torch.float16 if is_like_cuda else torch.float32
    assert seen == ({(imitated_device.NAME, dtype)}, is_like_cuda, True)

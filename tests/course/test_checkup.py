import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import autograd_clinic
from autograd_clinic import checkup, cli


def test_a_working_set_up_is_ready(capsys):
    assert cli.main(["check"]) == 0
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("Ready | ")
    assert f"PyTorch {torch.__version__.split('+')[0]}" in line


def test_the_check_works_under_no_grad_and_draws_no_random_number():
    state = torch.get_rng_state()
    with torch.no_grad():
        assert checkup.summary().startswith("Ready")
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("module", "part"), [("torch", "backward"), ("torchviz", "drawing"), ("ipywidgets", "widgets")]
)
def test_a_missing_package_is_named(module, part, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert cli.main(["check"]) == 1
    line = capsys.readouterr().out
    assert line.startswith(f"NOT READY: {part} failed (ModuleNotFoundError: import of {module}")


def test_a_notebook_needs_no_jupyterlab_but_the_command_does(monkeypatch):
    monkeypatch.setattr(checkup, "_is_installed", lambda name: name != "jupyterlab")
    assert checkup.summary().startswith("Ready") and "JupyterLab" not in checkup.summary()
    assert "jupyterlab" in checkup.find_problems()[0]


def test_a_long_error_still_gives_one_short_line(monkeypatch):
    def fail(tensor):
        raise RuntimeError("no layout\n" * 1000)

    monkeypatch.setitem(vars(autograd_clinic), "draw", fail)
    line = checkup.summary()
    assert "drawing failed (RuntimeError: no layout" in line
    assert "\n" not in line and len(line) < 300


@pytest.mark.parametrize(
    ("arguments", "status"), [(["check"], 1), (["start"], 2), (["copy", "."], 0)]
)
def test_with_no_other_package_each_command_says_what_to_install(tmp_path, arguments, status):
    info = tmp_path / "site" / "autograd_clinic-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(
        "Name: autograd-clinic\nVersion: 1\n"
        "Requires-Dist: jupyterlab<5,>=4.4\nRequires-Dist: pytest; extra == 'test'\n"
    )
    path = os.pathsep.join([str(info.parent), str(Path(autograd_clinic.__file__).parents[1])])
    # With -S, Python sees none of the installed packages.
    command = [sys.executable, "-S", "-m", "autograd_clinic", *arguments]
    variables = os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    said = done.stdout + done.stderr
    assert done.returncode == status, said
    assert 'pip install "jupyterlab<5,>=4.4"' in said
    assert 'pytest"' not in said and "Traceback" not in said

"""The conda and Binder files agree with each other, with pyproject.toml and with run.py."""

import re
import shutil
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

import run

ROOT = Path(run.ROOT)
# Where conda-forge's name is not PyPI's.
CONDA_NAMES = {"graphviz": "python-graphviz", "matplotlib": "matplotlib-base"}


def read(path):
    return yaml.safe_load((ROOT / path).read_bytes())


def test_binders_environment_is_the_root_one_less_the_course_itself():
    environment = read("environment.yml")
    environment["dependencies"][-1]["pip"].remove("-e .")
    assert read("binder/environment.yml") == environment


def test_the_environment_has_every_dependency_since_binder_installs_no_others():
    *from_conda, from_pip = read("binder/environment.yml")["dependencies"]
    listed = [Requirement(line) for line in from_conda + from_pip["pip"] if not is_pinned(line)]
    ranges = {requirement.name: requirement.specifier for requirement in listed}
    for needed in map(Requirement, distribution("autograd-clinic").requires):
        if needed.name != "torch" and needed.marker is None:
            assert ranges.get(CONDA_NAMES.get(needed.name, needed.name)) == needed.specifier


def is_pinned(line):
    return re.fullmatch(r"[\w-]+=\d+\.\d+", line)


def test_the_pins_are_in_the_form_that_repo2docker_reads_and_match_run_py():
    python, pytorch = filter(is_pinned, read("environment.yml")["dependencies"][:-1])
    assert python.startswith("python=3.")
    assert run.TORCH.startswith(pytorch.replace("pytorch-cpu=", "torch==") + ".")


@pytest.mark.skipif(not Path("/bin/bash").exists(), reason="binder/start is a bash script")
def test_start_runs_its_command_on_one_thread():
    command = ["/bin/bash", ROOT / "binder/start", shutil.which("printenv"), "OMP_NUM_THREADS"]
    assert subprocess.check_output(command, env={"OMP_NUM_THREADS": "64"}) == b"1\n"


@pytest.mark.skipif(not Path("/bin/bash").exists(), reason="binder/start is a bash script")
def test_start_names_the_photographs_only_if_the_image_has_them(tmp_path):
    command = ["/bin/bash", ROOT / "binder/start", shutil.which("printenv"), "AUTOGRAD_CLINIC_BCCD"]
    variables = {"NB_PYTHON_PREFIX": str(tmp_path)}
    assert subprocess.run(command, env=variables).returncode == 1
    (tmp_path / "share/bccd/BCCD").mkdir(parents=True)
    assert subprocess.check_output(command, env=variables, text=True) == f"{tmp_path}/share/bccd\n"
    assert 'download "$NB_PYTHON_PREFIX/share/bccd"' in (ROOT / "binder/postBuild").read_text()

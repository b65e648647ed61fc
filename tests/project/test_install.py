"""The course without a checkout: in a fresh environment, beside the learner's own PyTorch."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import indent
from urllib.request import urlopen

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

import run
from autograd_clinic.classroom.copying import GUIDES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("install")]
ROOT = Path(run.ROOT)

BROKEN = """import torch
y = torch.ones(3, requires_grad=True).exp()
y += 1
y.sum().backward()
"""
WATCHED = f"""import autograd_clinic, contextlib
with contextlib.suppress(RuntimeError), autograd_clinic.diagnose() as run:
{indent(BROKEN, "    ")}
print(run.findings[0])
"""
DRAWS = """import torch, autograd_clinic
print(autograd_clinic.draw(torch.ones(3, requires_grad=True).exp())._repr_html_())
"""
SAVED_IN_THE_COURSE = """import torch
from autograd_clinic.models.hourglass import Residual
x = torch.rand(1, 4, 2, 2, requires_grad=True).clone()
y = Residual(4)(x)
x += 1
y.sum().backward()
"""
SILENT = BROKEN.replace("y += 1", "y.data += 1")


class Learner:
    def __init__(self, home):
        self.home = home
        self.scripts = home / "env" / Path(run.SCRIPTS).name
        self.variables = os.environ | {
            "PATH": os.pathsep.join([str(self.scripts), os.defpath]),
            "PYTHONPATH": "",
            "JUPYTER_DATA_DIR": str(home / "jupyter"),
            "JUPYTER_CONFIG_DIR": str(home / "jupyter"),
        }

    def popen(self, program, *arguments):
        command = [shutil.which(program, path=self.scripts), *arguments]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.home, env=self.variables, **streams)

    def run(self, *command, status=0):
        with self.popen(*command) as process:
            output = process.stdout.read()
        assert status in (None, process.returncode), output
        return output

    def packages(self):
        records = (self.home / "env").rglob("site-packages/*.dist-info")
        return {record.name.split("-")[0].replace("_", "-") for record in records}

    def pytorch(self):
        records = (self.home / "env").rglob("torch-*.dist-info/RECORD")
        return [(record, record.stat().st_mtime_ns) for record in records]


def with_only_pytorch(home):
    learner = Learner(home)
    subprocess.run([sys.executable, "-m", "venv", home / "env"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "PYTHON", shutil.which("python", path=learner.scripts))
        pin = run.get_torch(["install", "--no-compile"])
    learner.run("pip", "install", "--no-compile", pin)
    learner.pytorch_before = learner.pytorch()
    (home / "train.py").write_text(BROKEN)
    nbformat.write(new_notebook(cells=[new_code_cell(BROKEN)]), home / "train.ipynb")
    return learner


@pytest.fixture(scope="module")
def learner(tmp_path_factory):
    """The whole course, from a wheel. With no constraints, as pip gives it to a learner today."""
    learner = with_only_pytorch(tmp_path_factory.mktemp("course"))
    learner.run("pip", "wheel", "--no-deps", ROOT)
    learner.run("pip", "install", "--no-compile", *learner.home.glob("*.whl"))
    learner.run("autograd-clinic", "copy", "lessons")
    yield learner
    shutil.rmtree(learner.home / "env")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The diagnosis alone, from a git address."""
    job = with_only_pytorch(tmp_path_factory.mktemp("job"))
    job.packages_before = job.packages()
    job.run("pip", "install", "--no-deps", f"git+{ROOT.as_uri()}")
    yield job
    shutil.rmtree(job.home / "env")


def test_the_diagnosis_alone_adds_one_package(job):
    assert "numpy" not in job.packages_before
    assert job.packages() == job.packages_before | {"autograd-clinic"}


def test_the_diagnosis_alone_finds_the_line(job):
    job.run("autograd-clinic", "diagnose", "--json", "found.json", "train.py", status=1)
    (finding,) = json.loads((job.home / "found.json").read_bytes())["findings"]
    assert finding["culprit"]["line"] == 3

    (job.home / "block.py").write_text(WATCHED)
    assert "block.py, line 5: y += 1" in job.run("python", "block.py")


@pytest.mark.parametrize("install", ["job", "learner"])
@pytest.mark.parametrize(
    "command",
    [
        ["autograd-clinic", "diagnose", "train.py"],
        ["autograd-clinic", "diagnose", "-m", "train"],
        ["autograd-clinic", "diagnose", "train.ipynb"],
        ["python", "-m", "autograd_clinic", "diagnose", "train.py"],
    ],
    ids=" ".join,
)
def test_each_form_of_the_command_finds_the_write(request, install, command):
    output = request.getfixturevalue(install).run(*command, status=1)
    assert re.search(r"culprit .*y \+= 1", output), output


@pytest.mark.parametrize("install", ["job", "learner"])
def test_the_courses_code_is_not_the_users(request, install):
    user = request.getfixturevalue(install)
    (user.home / "uses_course.py").write_text(SAVED_IN_THE_COURSE)
    user.run("autograd-clinic", "diagnose", "--json", "course.json", "uses_course.py", status=1)
    (finding,) = json.loads((user.home / "course.json").read_bytes())["findings"]
    assert "y = Residual(4)(x)" in str(finding) and "hourglass.py" not in str(finding)


@pytest.mark.parametrize(
    "command",
    [
        ["autograd-clinic", "start", "--no-browser"],
        ["autograd-clinic", "check"],
        ["autograd-clinic", "diagnose", "--picture", "graph.svg", "fails_quietly.py"],
        ["python", "-c", DRAWS],
    ],
    ids=["start", "check", "picture of a finding", "draw"],
)
def test_what_needs_more_than_pytorch_says_what_to_install(job, command):
    (job.home / "fails_quietly.py").write_text(SILENT)
    output = job.run(*command, status=None)
    assert "pip install" in output and "Traceback" not in output, output


def test_the_other_commands_end_without_a_traceback(job):
    for command in (["--help"], ["--version"], ["copy", "lessons"], ["progress", "lessons"]):
        assert "Traceback" not in job.run("autograd-clinic", *command, status=None)


def test_the_learners_pytorch_is_left_alone(learner):
    assert len(learner.pytorch_before) == 1
    assert learner.pytorch() == learner.pytorch_before
    # With no bound on it, the same goes for every other version.
    program = "from importlib.metadata import requires; print(*requires('autograd-clinic'))"
    assert "torch" in learner.run("python", "-c", program).split()


def test_the_lessons_and_the_data_come_with_the_package(learner):
    program = "from autograd_clinic.resources import DATA; print(DATA)"
    data = Path(learner.run("python", "-c", program).strip())
    assert data.is_relative_to(learner.home.resolve())
    for pattern in ("*.npz", "cases/*/broken.py"):
        assert len(list(data.glob(pattern))) == len(list((ROOT / "data").glob(pattern))) > 0
    patterns = ["notebooks/*.ipynb", "notebooks/train_cells.py", *GUIDES, "data/cases"]
    originals = [path for pattern in patterns for path in ROOT.glob(pattern)]
    copied = [name for name in os.listdir(learner.home / "lessons") if not name.startswith(".")]
    assert sorted(copied) == sorted(path.name for path in originals)


def test_check(learner):
    assert learner.run("autograd-clinic", "check").startswith("Ready")


def test_every_import_of_the_lessons_works(learner):
    sources = [path.read_text(encoding="utf-8") for path in ROOT.glob("notebooks/sources/*.py")]
    imports = set(
        re.findall(
            r"^from autograd_clinic\S* import (?:\([^)]*\)|.*)", "\n".join(sources), re.MULTILINE
        )
    )
    assert imports
    (learner.home / "imports.py").write_text("\n".join(imports))
    learner.run("python", "imports.py")


def test_draw(learner):
    assert "<img" in learner.run("python", "-c", DRAWS)


def test_the_ipython_extension(learner):
    output = learner.run("ipython", "--ext=autograd_clinic", "-c", SILENT)
    assert "Diagnosis: inplace-op" in output, output


def test_the_pytest_flag(learner):
    learner.run("pip", "install", "--no-compile", "pytest")
    (learner.home / "test_step.py").write_text(f"def test_step():\n{indent(SILENT, '    ')}")
    learner.run("pytest", "test_step.py")
    assert "y.data += 1" in learner.run("pytest", "--diagnose", "test_step.py", status=1)


def test_start(learner):
    with learner.popen("autograd-clinic", "start", "lessons", "--no-browser", "--port=0") as server:
        try:
            link = next(line.strip() for line in server.stdout if "?token=" in line)
            assert b"JupyterLab" in urlopen(link, timeout=120).read()
            contents = json.load(urlopen(link.replace("lab/tree", "api/contents"), timeout=120))
            assert contents["name"] == "00_start_here.ipynb"
        finally:
            server.terminate()


def test_a_lesson_runs(learner):
    lesson = "lessons/01_what_backward_needs.ipynb"
    learner.run("jupyter", "execute", "--inplace", lesson)
    cells = json.loads((learner.home / lesson).read_bytes())["cells"]
    errors = [output.get("evalue", "") for cell in cells for output in cell.get("outputs", [])]
    assert any("backward through the graph a second time" in error for error in errors)

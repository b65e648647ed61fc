"""Runs the Colab edition on Colab's versions of the Jupyter packages, and stops at any error."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat.v4 import new_code_cell
from packaging.requirements import Requirement

from autograd_clinic.classroom import progress_file
from tools import build_colab
from tools.lesson_source import ROOT, answers, lesson_names, read_source, tag_of
from tools.running import MOVE_SLIDERS

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="Colab runs Linux")]

# From pip-freeze.gpu.txt in github.com/googlecolab/backend-info, October 2026.
COLAB_HAS = {
    "ipykernel": "6.17.1",
    "ipython": "7.34.0",
    "ipywidgets": "7.7.1",
    "jupyter-client": "7.4.9",
    "notebook": "6.5.7",
    "psutil": "5.9.5",
    "traitlets": "5.7.1",
    "widgetsnbextension": "3.6.10",
}
COLAB_LACKS = {"jupyterlab", "pygraphviz", "torchviz"}


@dataclass
class Colab:
    python: Path
    edition: Path
    packages_at_first: dict[str, str] | None = None

    def packages(self):
        records = self.python.parents[1].glob("lib/*/site-packages/*.dist-info")
        found = map(metadata.PathDistribution, records)
        return {one.name.lower().replace("_", "-"): one.version for one in found}

    def lesson(self, name):
        return nbformat.read(self.edition / f"{name}.ipynb", 4)

    def run_all(self, notebook, runtime):
        """In an empty folder. Stops at an error in the kernel's reply, and at one in an output."""

        def stop_at_error_output(cell, **_):
            for output in cell.outputs:
                if output.output_type == "error":
                    raise CellExecutionError.from_cell_and_msg(cell, output)

        client = NotebookClient(
            notebook, timeout=900, force_raise_errors=True, on_cell_executed=stop_at_error_output
        )
        client.km = client.create_kernel_manager()
        launch = ["-m", "ipykernel_launcher", "-f", "{connection_file}"]
        client.km.kernel_spec.argv = [str(self.python), *launch]
        client.execute(cwd=runtime, env=os.environ | {"PYTHONPATH": ""})


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    home = tmp_path_factory.mktemp("colab")
    subprocess.run([sys.executable, "-m", "venv", home / "env"], check=True)
    colab = Colab(home / "env" / "bin" / "python", home / "edition")
    # PyTorch is lent from this environment, to save the download.
    (site,) = (home / "env").glob("lib/*/site-packages")
    torch = metadata.distribution("torch")
    for name in {file.parts[0] for file in torch.files} - {".."}:
        (site / name).symlink_to(torch.locate_file(name))
    # The others come in the project's locked versions, but for those that Colab holds back.
    needed = map(Requirement, metadata.requires("autograd-clinic") + torch.requires)
    names = {one.name for one in needed if not one.marker} - {"torch", *COLAB_HAS, *COLAB_LACKS}
    wanted = [f"{name}=={metadata.version(name)}" for name in names]
    wanted += [f"{name}=={version}" for name, version in COLAB_HAS.items()]
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "pip", "install", "--python", colab.python, *wanted], check=True)
    subprocess.run([*uv, "build", "--wheel", "--out-dir", home, ROOT], check=True)
    colab.packages_at_first = colab.packages()
    assert not {"autograd-clinic", *COLAB_LACKS} & set(colab.packages_at_first)
    build_colab.main([str(colab.edition), "--install-from", str(*home.glob("*.whl"))])
    yield colab
    shutil.rmtree(home / "env")


def text_of(cell):
    parts = (o.get("text") or "\n".join(map(str, o.get("data", {}).values())) for o in cell.outputs)
    return "\n".join(parts)


def cells_tagged(name, tag):
    return [cell.source for cell in read_source(name) if tag_of(cell) == tag]


@pytest.mark.parametrize("name", lesson_names())
def test_run_all_reaches_the_end_and_changes_none_of_colabs_packages(colab, name, tmp_path):
    notebook = colab.lesson(name)
    notebook.cells.append(new_code_cell(MOVE_SLIDERS))
    colab.run_all(notebook, tmp_path)

    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    failed = [
        cell.source
        for cell in code
        if any("Traceback" in o.text for o in cell.outputs if o.get("name") == "stderr")
    ]
    assert failed == cells_tagged(name, "raises-exception")
    for cell in code:
        assert "NOT READY" not in text_of(cell) and "expected_errors" not in text_of(cell)
    packages = colab.packages()
    assert COLAB_HAS.items() <= colab.packages_at_first.items() <= packages.items()
    added = packages.keys() - colab.packages_at_first.keys()
    assert added == {"autograd-clinic", "pygraphviz", "torchviz"}


def test_a_learner_errs_and_solves_and_only_an_unexpected_error_stops_the_run(colab, tmp_path):
    name = "09_your_own_code"
    notebook, exercises = colab.lesson(name), answers(read_source(name))
    first, imports = [cell for cell in notebook.cells if cell.cell_type == "code"][:2]
    (breaks,) = cells_tagged(name, "raises-exception")
    sources = {
        "install": first.source,
        "imports": imports.source,
        "unquoted": exercises["09.1"]["starter"].replace("...", "freed"),
        "advice": 'check("09.1")',
        "starter": exercises["09.2"]["starter"],
        "tried out": "case_a()",
        "solution": exercises["09.2"]["solution"][0]["code"],
        "verdict": 'check("09.2")',
        "install again": first.source,
        "watch": "%load_ext autograd_clinic",
        "holder": "log_scale = torch.zeros(3, requires_grad=True)\nscale = log_scale.exp()",
        "breaks": breaks,
        "case": "assert open('cases/README.md').read()",
        "unexpected": "1 / 0",
        "after": "pass",
    }
    cells = {title: new_code_cell(source) for title, source in sources.items()}
    notebook.cells = list(cells.values())
    with pytest.raises(CellExecutionError, match="ZeroDivisionError"):
        colab.run_all(notebook, tmp_path)

    assert cells["after"].execution_count is None
    assert "progress is lost when this runtime ends" in text_of(cells["install"])
    assert "Put your answer in quotes" in text_of(cells["advice"])
    assert re.search(r"(?s)in case_a\n +loss.backward.*inplace op", text_of(cells["tried out"]))
    assert "Right." in text_of(cells["verdict"])
    report = text_of(cells["breaks"])
    assert re.search(r"(?s)line 4.*sum\(\).backward\(\).*RuntimeError: Trying to backward", report)
    assert f"Cell In[{cells['holder'].execution_count}], line 2" in report
    lines = (tmp_path / "my-lessons" / progress_file.NAME).read_text().splitlines()
    verdicts = [(line["exercise"], line["passed"]) for line in map(json.loads, lines)]
    assert verdicts == [("09.1", False), ("09.2", True)]

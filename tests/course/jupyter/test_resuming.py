"""What the course's kernel says under a NameError."""

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from nbformat import v4

CELLS = {
    "imports": "%colors nocolor\nfrom math import exp as check",
    "weights": "for w in [1]:\n    local = lambda inner: inner",
    "unfinished": "def f(:",
    "fails": "loss = 1 / 0",
    "middle": "y = check(w)",
    "later": "z = y",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    cells = [v4.new_code_cell(source, id=name) for name, source in CELLS.items()]
    cells.insert(2, v4.new_markdown_cell("## The <first> `try`\n\n```\n# no heading\n```"))
    nbformat.write(v4.new_notebook(cells=cells), tmp_path / "ma leçon.ipynb")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("JPY_SESSION_NAME", str(tmp_path / "ma leçon.ipynb"))
    shell = InteractiveShell.instance()
    shell.extension_manager.load_extension("autograd_clinic.jupyter.resuming")

    def run(cell, code=None):
        with capture_output() as captured:
            shell.run_cell(code or CELLS[cell], cell_id=cell)
        return "".join(output.data.get("text/html", "") for output in captured.outputs)

    yield run
    shell.reset()
    InteractiveShell.clear_instance()


def test_a_name_from_a_cell_above_gets_what_to_click(run):
    assert "<code>check</code> yet" in run("middle")
    assert run("imports") == ""
    advice = run("middle")
    assert "<code>w</code> yet" in advice and "Run All Above Selected Cell" in advice
    assert "Run All Above" in run("later")
    assert "Run All Above" in run("a new cell", "(lambda: w)()")
    assert run("weights") == run("middle") == ""


@pytest.mark.parametrize("code", ["chekc", "inner", "z", "1 / 0", "def f(): w += 1\nf()"])
def test_no_advice_where_running_the_cells_above_would_not_help(run, code):
    assert run("middle", code) == ""


def test_a_cell_that_failed_is_not_blamed_on_a_restart(run):
    run("fails")
    advice = run("middle", "loss")
    assert "line 1 (ZeroDivisionError): <code>loss = 1 / 0" in advice and "restart" not in advice


@pytest.mark.parametrize(
    ("cell", "code", "where"),
    [
        ("unfinished", "def f(:", "line 1 (SyntaxError): <code>def f(:"),
        ("unfinished", "pass\npritn(1)", "line 2 (NameError): <code>pritn(1)"),
        ("not saved yet", "1 < None", "line 1 (TypeError): <code>1 &lt; None"),
    ],
)
def test_the_cell_that_stopped_the_run_is_named(run, cell, code, where):
    run("unfinished", "pass")
    run(cell, code)
    advice = run("later")
    assert ">The &lt;first&gt; try</a>" in advice and where in advice
    run(cell, "pass")
    assert "doesn't have <code>y</code> yet" in run("later")


def test_a_failure_further_down_is_not_in_the_way(run):
    run("later", "1 / 0")
    assert "doesn't have <code>check</code> yet" in run("middle")


def test_with_no_notebook_to_read_it_asks(run, tmp_path):
    (tmp_path / "ma leçon.ipynb").rename(tmp_path / "renamed.ipynb")
    assert "Does a cell above define <code>check</code>?" in run("middle")

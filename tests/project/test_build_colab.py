"""What `python -m tools.build_colab` writes. test_colab_runs.py runs it."""

import re
import subprocess
from functools import cache
from html.parser import HTMLParser

import nbformat
import pytest
import yaml
from markdown_it import MarkdownIt

from tools import addresses, build_colab
from tools.addresses import COLAB_BRANCH, Repository
from tools.lesson_source import ROOT, lesson_names, read_source, tag_of

pytestmark = pytest.mark.slow
GITHUB = Repository.parse("git@github.com:OWNER/NAME.git")


@cache
def edition(repository):
    return build_colab.edition(repository, f"git+{repository.clone_url}" if repository else "")


class Page(HTMLParser):
    """A notebook's Markdown as it is rendered: its links, and the text that is not folded."""

    def __init__(self, notebook):
        super().__init__()
        self.links, self.open_text, self.depth = [], "", 0
        for cell in notebook.cells:
            if cell.cell_type == "markdown":
                self.feed(MarkdownIt().enable("table").render(cell.source))

    def handle_starttag(self, tag, attrs):
        self.links += [value for name, value in attrs if name in ("href", "src")]
        self.depth += tag == "details"

    def handle_endtag(self, tag):
        self.depth -= tag == "details"

    def handle_data(self, data):
        self.open_text += "" if self.depth else data


@pytest.mark.parametrize("name", lesson_names())
def test_a_lesson_gives_nothing_away_and_speaks_of_colabs_menus(name):
    notebook, source = edition(GITHUB)[name], read_source(name)
    nbformat.validate(notebook)
    assert '"git+https://github.com/OWNER/NAME.git"' in notebook.cells[0].source
    assert not any(cell.get("outputs") for cell in notebook.cells)
    forms = [cell.source for cell in notebook.cells if cell.metadata.get("cellView") == "form"]
    assert all(form.startswith("# @title ") for form in forms)
    to_fold = [cell.source for cell in source if tag_of(cell) in ("claim", "folded")]
    assert [form.partition("\n")[2] for form in forms[1:]] == to_fold
    shown = Page(notebook).open_text
    assert not re.search(r"^(Solution|Hint \d)$|Run\s+>|Binder|JupyterLab|VS Code", shown, re.M)
    assert not any("style=" in c.source for c in notebook.cells if c.cell_type == "markdown")


def test_every_link_leads_to_a_lesson_a_cell_or_a_file_of_the_repository():
    notebooks, files = edition(GITHUB), "https://github.com/OWNER/NAME/blob/HEAD/"
    by_address = {GITHUB.colab_url(name): notebook for name, notebook in notebooks.items()}
    reached = set()
    for notebook in notebooks.values():
        for link in Page(notebook).links:
            page, _, anchor = link.partition("#")
            reached.add(page)
            if page.startswith(files):
                assert (ROOT / page.removeprefix(files)).exists()
            elif "OWNER" in page or not page.startswith("https://"):
                cells = (by_address[page] if page else notebook).cells
                headed = [f"scrollTo={c.metadata.id}" for c in cells if "## " in c.source]
                assert anchor in ("", *headed), link
    assert reached > {*by_address, f"{files}docs/field-guide.md"}
    assert "my-lessons/train_cells.py" in Page(notebooks["14_a_real_job"]).open_text


@pytest.mark.parametrize("repository", [None, Repository.parse("https://example.org/a/b")])
def test_off_github_no_link_is_dead_or_invented(repository):
    sources = "".join(cell.source for name in lesson_names() for cell in read_source(name))
    for notebook in edition(repository).values():
        for link in Page(notebook).links:
            assert link.startswith("#scrollTo=") or (link.startswith("https:") and link in sources)


def test_with_no_address_the_terminal_and_the_first_cell_say_so(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("AUTOGRAD_CLINIC_REPOSITORY", raising=False)
    monkeypatch.setattr(addresses, "remote_address", lambda: "")
    build_colab.main([str(tmp_path)])
    assert "no public address" in capsys.readouterr().out
    assert sorted(path.stem for path in tmp_path.iterdir()) == lesson_names()
    first_cell = nbformat.read(tmp_path / "02_hourglass.ipynb", 4).cells[0].source
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.delattr(subprocess, "run")
    with pytest.raises(RuntimeError, match="address is missing"):
        exec(first_cell, {})


def test_only_its_own_notebooks_are_replaced(tmp_path, capsys):
    for _ in range(2):
        build_colab.main([str(tmp_path), "--repository", "https://example.org/a/b"])
    lesson = tmp_path / "02_hourglass.ipynb"
    lesson.write_bytes(original := (ROOT / "notebooks" / lesson.name).read_bytes())
    with pytest.raises(SystemExit):
        build_colab.main([str(tmp_path)])
    assert "someone's work" in capsys.readouterr().err and lesson.read_bytes() == original


def test_the_workflow_pushes_the_edition_to_the_branch_that_the_links_name(tmp_path):
    def shell(commands, folder):
        done = subprocess.run(["bash", "-ec", commands], cwd=folder, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return done.stdout

    workflow = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text())
    shell("git init -q --bare remote", tmp_path)
    for run in ("first", "second"):
        shell(f"git clone -q --no-tags '{ROOT}' {run}", tmp_path)
        shell(f"git checkout -q --detach; git branch -D {COLAB_BRANCH} || true", tmp_path / run)
        shell("git remote set-url origin ../remote", tmp_path / run)
        for step in workflow["jobs"]["colab"]["steps"]:
            if "download-artifact" in step.get("uses", ""):
                (tmp_path / run / f"{run}.ipynb").write_text("{}")
            shell(step.get("run", ""), tmp_path / run)
    files = shell(f"git ls-tree -r --name-only {COLAB_BRANCH}", tmp_path / "remote")
    assert files.split() == ["second.ipynb"]

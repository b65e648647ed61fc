"""Writes the Colab edition of the lessons, from notebooks/sources.

python -m tools.build_colab FOLDER [--repository ADDRESS] [--install-from WHEEL]
"""

import argparse
import json
import posixpath
import re
from html import unescape
from pathlib import Path
from urllib.parse import quote

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell

from autograd_clinic.teaching.colab import COPY, IN_DRIVE
from autograd_clinic.teaching.expected_errors import checksum
from tools.addresses import FIRST_LESSON, Repository, public_repository
from tools.lesson_source import CLAIM, FOLDED, lesson_names, read_source, tag_of, to_notebook

FIRST_CELL = """\
# @title Run this cell first. It installs the course.
# @markdown Your progress is lost when this runtime ends, unless you tick this box.
keep_progress_in_google_drive = False  # @param {{type:"boolean"}}
{course}

import importlib.util
import subprocess
import sys

# Colab has all else that the course needs, and --no-deps leaves its packages as they are.
wanted = {{"autograd_clinic": course, "torchviz": "torchviz<0.1", "pygraphviz": "pygraphviz>=2,<3"}}
missing = [package for name, package in wanted.items() if not importlib.util.find_spec(name)]
{guard}if missing:
    print("Installing, which can take a minute.")
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", *missing]
    pip = subprocess.run(command, capture_output=True, text=True)
    if pip.returncode:
        raise RuntimeError(f"The course could not be installed. pip said:\\n{{pip.stderr}}")
    importlib.invalidate_caches()

from autograd_clinic.teaching import colab

colab.start("{lesson}", keep_progress_in_google_drive, {failing})"""
ASK_FOR_COURSE = """\
# @markdown **This edition was built without the repository's address.** Enter `git+` and that
# @markdown address, or upload the course's wheel in the Files pane and enter its path.
course = ""  # @param {type:"string"}"""
NO_COURSE = """\
if "" in missing:
    raise RuntimeError("The course's address is missing. Enter it as `course`, above.")
"""
IN_COLAB = f"""\
> **In Colab,** run the cell above before any other, and again after a restart.
>
> - *File > Save a copy in Drive* keeps the answers in this notebook.
> - The course's scripts and cases are in `{COPY}`, in the Files pane. Double-click one to edit it.
>   Your edits are lost with the runtime, unless you download the file.
> - *Run All Above* is *Runtime > Run before*, and restarting the kernel is
>   *Runtime > Restart session*. A terminal's command goes in a cell, after a `!`.
> - Look things up in the [field guide](../docs/field-guide.md) and the
>   [glossary](../docs/glossary.md), which are in `{COPY}` too."""
COMING_BACK = "## Stopping and coming back"
COMING_BACK_IN_COLAB = f"""\
{COMING_BACK}

Each lesson gets a runtime of its own, and Colab deletes that runtime and its files some time after
you stop. *File > Save a copy in Drive* keeps your answers and outputs, but not your variables. When
you come back, open that copy, click the cell where you stopped, and choose *Runtime > Run before*.
An unfinished exercise doesn't stop the run, nor does a cell that is meant to fail.

Each `check` adds a line to `{COPY}/progress.jsonl`: the time, the exercise, whether it passed, a
short form of a wrong answer, and a checksum of your cell. There are two ways to keep that file:

- **In Google Drive.** Tick the box in the first cell of each lesson, and of this page. Colab asks
  for access to your Drive, and the course uses only the folder `{IN_DRIVE}` there.
- **By hand.** Download it from the Files pane before you leave a lesson. In another runtime, upload
  your files beside `{COPY}`, each under a name that ends in `.jsonl`, and run the first cell.

Either way, this page then shows all that you have solved, and its `{COPY}/progress.jsonl` is the
one file to hand in. The course sends it nowhere else. To start afresh, delete these files."""
MENUS = {
    r"Run\s+>\s+Run\s+All\s+Above\s+Selected\s+Cell": "Runtime > Run before",
    r"Run\s+>\s+Run\s+All\s+Cells": "Runtime > Run all",
}
FORM_TITLES = {
    CLAIM: CLAIM.replace("# ", "# @title ", 1),
    FOLDED: "# @title The lesson's own version. Run it, but try yours before you read its code.\n",
}
# Code comes first, so that `layers[0](x)` in it is not taken for a link.
_CODE_OR_LINK = re.compile(
    r"(`+).*?\1|\[(?P<label>[^][]*)\]\((?P<path>[^()\s#:]*)(?:#(?P<anchor>[^()\s]*))?\)", re.DOTALL
)


def edition(repository: Repository | None, course: str) -> dict[str, NotebookNode]:
    """Each notebook by its name. `course` is what pip installs, or empty to ask the learner."""
    start_page = repository.colab_url() if repository else None
    # Colab opens notebooks only from GitHub, so another host's would be dead links.
    linked = repository if start_page else None
    lessons_at = start_page and start_page.removesuffix(f"{FIRST_LESSON}.ipynb")
    notebooks = {name: _lesson(name, course, lessons_at) for name in lesson_names()}
    headings = {name: _headings(notebook) for name, notebook in notebooks.items()}
    for name, notebook in notebooks.items():
        for cell in notebook.cells:
            if cell.cell_type == "markdown":
                cell.source = _relink(cell.source, name, headings, linked)
    return notebooks


def _lesson(name: str, course: str, lessons_at: str | None) -> NotebookNode:
    notebook = to_notebook(read_source(name))
    failing = []
    for cell in notebook.cells:
        if tag_of(cell) == "raises-exception":
            # A copy of the same cell further down needs another id.
            if checksum(cell.source) not in failing:
                cell.id = checksum(cell.source)
            failing += [checksum(cell.source), cell.id]
        # Without the tags, any front end runs the notebook as Colab does.
        cell.metadata = {}
        if cell.cell_type == "markdown":
            cell.source = _in_colabs_words(_plain_diffs(cell.source))
            continue
        cell.source = cell.source.replace("show_progress()", f"show_progress({lessons_at!r})")
        for comment, title in FORM_TITLES.items():
            if cell.source.startswith(comment):
                cell.source = cell.source.replace(comment, title, 1)
                cell.metadata.cellView = "form"
    first_cell = FIRST_CELL.format(
        course=f"course = {json.dumps(course, ensure_ascii=False)}" if course else ASK_FOR_COURSE,
        guard="" if course else NO_COURSE,
        lesson=name,
        failing=json.dumps(sorted(set(failing))),
    )
    notebook.cells[:0] = [
        new_code_cell(first_cell, id="install", metadata={"cellView": "form"}),
        new_markdown_cell(IN_COLAB, id="in-colab"),
    ]
    for cell in notebook.cells:
        cell.metadata.id = cell.id  # Where Colab keeps it.
    notebook.metadata.colab = {"toc_visible": True}
    return notebook


def _plain_diffs(markdown: str) -> str:
    """Colab strips the colours from our own HTML. The + and - remain."""

    def fenced(block: re.Match[str]) -> str:
        return f"```diff\n{unescape(re.sub('</?span[^>]*>', '', block[1]))}\n```"

    return re.sub(r"<pre>(.*?)</pre>", fenced, markdown, flags=re.DOTALL)


def _in_colabs_words(markdown: str) -> str:
    for in_jupyterlab, in_colab in MENUS.items():
        markdown = re.sub(in_jupyterlab, in_colab, markdown)
    return re.sub(rf"(?s){COMING_BACK}\n.*?(?=\n+## |\Z)", COMING_BACK_IN_COLAB, markdown)


def _headings(notebook: NotebookNode) -> dict[str, str]:
    """The id of each heading's cell, by the anchor that Jupyter gives the heading."""
    return {
        title.replace("`", "").replace(" ", "-"): cell.id
        for cell in reversed(notebook.cells)
        if cell.cell_type == "markdown"
        for title in re.findall(r"^#+ +(.+)", cell.source, re.MULTILINE)
    }


def _relink(
    markdown: str, name: str, headings: dict[str, dict[str, str]], repository: Repository | None
) -> str:
    """Colab opens a notebook alone, so a link needs a whole address, or it becomes its label."""

    def moved(link: re.Match[str]) -> str:
        if link["label"] is None:
            return link[0]
        path, anchor = link["path"], link["anchor"]
        lesson = path.removesuffix(".ipynb") or name
        if lesson not in headings and "/" not in path:
            # A neighbour, such as a script: the learner needs their own, not the repository's.
            return f"`{COPY}/{path}`"
        if path and not repository:
            return link["label"]
        if lesson in headings:
            if anchor and anchor not in headings[lesson]:
                raise ValueError(f"{name} links to a heading that doesn't exist: {link[0]}")
            page = repository.colab_url(lesson) if path else ""
            anchor = anchor and f"scrollTo={headings[lesson][anchor]}"
        else:
            file = posixpath.normpath(f"notebooks/{path}")
            page = f"https://{repository.host}/{quote(repository.path)}/blob/HEAD/{file}"
        return f"[{link['label']}]({page}{f'#{anchor}' if anchor else ''})"

    return _CODE_OR_LINK.sub(moved, markdown)


def _is_from_this_command(path: Path) -> bool:
    """Not a lesson of another edition, nor one of this edition that somebody has run."""
    try:
        cells = json.loads(path.read_bytes())["cells"]
        return cells[0]["id"] == "install" and not any(c.get("execution_count") for c in cells)
    except (ValueError, LookupError, TypeError):
        return False


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--repository",
        metavar="ADDRESS",
        help="its public address; by default AUTOGRAD_CLINIC_REPOSITORY, or else origin's",
    )
    parser.add_argument(
        "--install-from", metavar="WHEEL", help="what pip installs in place of the repository"
    )
    options = parser.parse_args(arguments)
    try:
        given = options.repository
        repository = public_repository() if given is None else Repository.parse(given)
    except ValueError as error:
        parser.error(f"--repository: {error}")
    course = options.install_from or (f"git+{repository.clone_url}" if repository else "")
    if options.install_from and Path(course).exists():
        course = str(Path(course).resolve())
    files = {
        options.folder / f"{name}.ipynb": nbformat.writes(notebook) + "\n"
        for name, notebook in edition(repository, course).items()
    }
    try:
        if taken := [path for path in files if path.exists() and not _is_from_this_command(path)]:
            parser.error(f"{taken[0]} may hold someone's work. Choose another folder.")
        options.folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_text(text, "utf-8", newline="\n")
    except OSError as error:
        parser.error(f"Can't write to {error.filename}: {error.strerror}.")
    print(f"Wrote {len(files)} notebooks to {options.folder}")
    if not repository:
        print(
            "The repository has no public address, so the lessons don't link to each other"
            f"{'' if course else ', and their first cell has to ask for it'}. "
            "Give one with --repository."
        )
    elif not repository.colab_url():
        print("Colab opens notebooks only from GitHub, so the lessons don't link to each other.")


if __name__ == "__main__":
    main()

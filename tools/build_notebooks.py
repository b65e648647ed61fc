"""Rebuilds the notebooks, their exercises and their sliders' frames from notebooks/sources.

python -m tools.build_notebooks [--text-only] [NAME...]
"""

import argparse
import json
import os
import re
import sys

import nbformat
from nbformat import NotebookNode

from autograd_clinic.teaching.widgets import RECORD_FRAMES, WIDGET_VIEW
from tools import sliders
from tools.lesson_source import ROOT, lesson_names, read_source, to_exercises, to_notebook
from tools.running import run_notebook

# Everything up to the package's own folder, which is all that a reader needs of a path.
_FOLDER = re.compile(
    r"(?:~|[A-Z]:)?[/\\][\w./\\-]*?[/\\](?:site-packages|src|python3\.\d+(?!\d|/site))[/\\]"
)
_CELL_FILE = re.compile(r"[\w./\\-]*ipykernel_\d+[/\\]\d+\.py")


def build(name: str, text_only: bool) -> None:
    cells = read_source(name)
    notebook, path = to_notebook(cells), ROOT / "notebooks" / f"{name}.ipynb"
    if exercises := to_exercises(cells):
        text = json.dumps(exercises, indent=1, ensure_ascii=False) + "\n"
        (ROOT / "data" / "exercises" / f"{name}.json").write_text(text, "utf-8", newline="\n")
    if text_only:
        _keep_outputs(notebook, nbformat.read(path, 4))
    else:
        measured = run_notebook(notebook)
        notebook.metadata = to_notebook([]).metadata
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = [_for_readers(output) for output in cell.outputs]
                if "photographs" in cell.metadata.get("tags", []):
                    cell.outputs = [_without_photographs(output) for output in cell.outputs]
        sliders.move_frames_out(name, notebook)
        print(f"{name}: {measured.cpu_seconds:.0f} s of CPU, {measured.peak_mb:.0f} MB")
    path.write_text(nbformat.writes(notebook) + "\n", "utf-8", newline="\n")


def _keep_outputs(notebook: NotebookNode, stored: NotebookNode) -> None:
    new, old = ([c for c in one.cells if c.cell_type == "code"] for one in (notebook, stored))
    if [cell.source for cell in new] != [cell.source for cell in old]:
        sys.exit("The code has changed, so the outputs are stale. Build without --text-only.")
    for cell, before in zip(new, old, strict=True):
        cell.outputs, cell.execution_count = before.outputs, before.execution_count


def _for_readers(output: NotebookNode) -> NotebookNode:
    """Without the widget, so that its still picture shows, and without this machine's paths."""
    output.get("data", {}).pop(WIDGET_VIEW, None)
    if "traceback" in output:
        output.traceback = [_without_paths(line) for line in output.traceback]
    if "text" in output:
        output.text = _without_paths(output.text)
    return output


def _without_photographs(output: NotebookNode) -> NotebookNode:
    """They are other people's, so the course stores none. nbval compares the text alone."""
    note = "<p><i>The photographs are not stored here. Run the lesson to see them.</i></p>"
    data = {"text/html": note, "text/plain": output.data["text/plain"]}
    return nbformat.v4.new_output("display_data", data)


def _without_paths(text: str) -> str:
    return _CELL_FILE.sub("cell", _FOLDER.sub("", text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="the start of a lesson's name, such as 02")
    parser.add_argument("--text-only", action="store_true", help="keep the stored outputs")
    arguments = parser.parse_args()
    os.environ[RECORD_FRAMES] = "1"
    for start in arguments.names or [""]:
        names = [name for name in lesson_names() if name.startswith(start)]
        if not names:
            parser.error(f"no lesson's name starts with {start!r}")
        for name in names:
            build(name, arguments.text_only)


if __name__ == "__main__":
    main()

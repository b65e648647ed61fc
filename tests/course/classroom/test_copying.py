import errno
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat import v4

from autograd_clinic import cli
from autograd_clinic.classroom import copying

HINT = "<details><summary>Hint</summary>Look at `skips` — again.</details>"


@pytest.fixture
def course(tmp_path, monkeypatch):
    """A small course in place of the real one."""
    root = tmp_path / "course"
    case = root / "data" / "cases" / "one"
    for folder in (root / "notebooks", root / "docs", case / "__pycache__"):
        folder.mkdir(parents=True)
    (case / "broken.py").write_bytes(b"x = 1\r\n")
    (case / "__pycache__" / "broken.pyc").write_bytes(b"")
    (root / "docs" / "glossary.md").write_text("[Start](../notebooks/00_start_here.ipynb#a)")
    cell = v4.new_code_cell("1 / 0", id="breaks", execution_count=3)
    cell.metadata.tags = ["raises-exception"]
    cell.outputs = [v4.new_output("stream", text="the answer")]
    lesson = v4.new_notebook(cells=[v4.new_markdown_cell(HINT, id="hint"), cell])
    lesson.metadata.widgets = {"state": {}}
    nbformat.write(lesson, root / "notebooks" / "00_start_here.ipynb")
    monkeypatch.setattr(copying, "LESSONS", root / "notebooks")
    return root


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*.*"))


def test_a_copy_has_no_outputs_but_keeps_tags_ids_and_hints(course, tmp_path):
    folder = tmp_path / "mes leçons" / "day 1"
    assert cli.main(["copy", str(folder)]) == 0
    assert files_in(folder) == ["00_start_here.ipynb", "cases/one/broken.py", "glossary.md"]
    assert (folder / "cases/one/broken.py").read_bytes() == b"x = 1\r\n"
    lesson = nbformat.read(folder / "00_start_here.ipynb", 4)
    nbformat.validate(lesson)
    hint, code = lesson.cells
    assert hint.source == HINT
    assert (code.id, code.metadata.tags) == ("breaks", ["raises-exception"])
    assert (code.outputs, code.execution_count) == ([], None)
    assert "widgets" not in lesson.metadata


def test_an_option_keeps_the_outputs(course, tmp_path):
    assert cli.main(["copy", "--keep-outputs", str(tmp_path / "copy")]) == 0
    lesson = nbformat.read(tmp_path / "copy" / "00_start_here.ipynb", 4)
    assert lesson.cells[1].outputs[0].text == "the answer"


def test_a_second_copy_adds_what_is_missing_and_overwrites_nothing(course, tmp_path, capsys):
    folder = tmp_path / "copy"
    cli.main(["copy", str(folder)])
    (folder / "00_start_here.ipynb").write_text("my work")
    (folder / "glossary.md").unlink()
    assert cli.main(["copy", str(folder)]) == 0
    assert (folder / "00_start_here.ipynb").read_text() == "my work"
    assert (folder / "glossary.md").exists()
    said = capsys.readouterr().out
    assert "added: 1." in said and "rename or delete yours" in said


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("[a](../notebooks/00_start_here.ipynb#Fix)", "[a](00_start_here.ipynb#Fix)"),
        ("[`x[0]`](../data/cases/one/broken.py)", "[`x[0]`](cases/one/broken.py)"),
        ("[the\ncases](../data/cases/)", "[the\ncases](cases)"),
        ("see [hosting](hosting.md).", "see hosting."),
        ("[a](https://pytorch.org/docs) [b](#here)", None),
        ("`layers[0](x)`\n```python\ny = heads[i](x)\n```", None),
        ("<pre>+y = heads[i](x)</pre> <code>layers[0](x)</code>", None),
    ],
)
def test_links_lead_somewhere_in_the_copy(course, tmp_path, before, after):
    (course / "docs" / "glossary.md").write_bytes(before.encode())
    copying.copy_course(tmp_path / "copy")
    assert (tmp_path / "copy" / "glossary.md").read_text() == (after or before)


@pytest.mark.parametrize("command", ["copy", "start"])
@pytest.mark.parametrize("folder", ["notes.txt", "notes.txt/below"])
def test_a_file_in_the_way_gets_a_plain_message(course, tmp_path, capsys, command, folder):
    (tmp_path / "notes.txt").write_text("mine")
    assert cli.main([command, str(tmp_path / folder)]) == 2
    assert "notes.txt is a file, not a folder" in capsys.readouterr().err
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_the_originals_are_refused_as_a_place_to_work(course, capsys):
    assert cli.main(["copy", str(course / "notebooks")]) == 2
    assert "holds the originals" in capsys.readouterr().err


def test_start_refuses_the_originals_too(course, capsys):
    assert cli.main(["start", str(course / "notebooks")]) == 2
    assert "holds the originals" in capsys.readouterr().err


def test_a_folder_that_cannot_be_written_gets_a_plain_message(
    course, tmp_path, monkeypatch, capsys
):
    # Not with chmod, which neither root nor Windows obeys.
    def refuse(*args, **kwargs):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(Path, "mkdir", refuse)
    assert cli.main(["copy", str(tmp_path / "copy")]) == 2
    assert f"Can't write to {tmp_path / 'copy'}: Permission denied." in capsys.readouterr().err


@pytest.mark.skipif(os.name == "nt", reason="Windows ends a process with no signal")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_copy_that_is_stopped_in_the_middle_of_a_file_leaves_no_part_of_it(tmp_path, name):
    program = f"""
import os, pathlib, signal, sys
from autograd_clinic import cli
signal.signal(signal.SIGINT, signal.default_int_handler)
def write_half(path, content):
    with open(path, "wb", buffering=0) as file:
        file.write(content[:50])
        os.kill(os.getpid(), signal.{name})
pathlib.Path.write_bytes = write_half
sys.exit(cli.main(["copy", "."]))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert done.returncode and files_in(tmp_path) == []
    if name != "SIGKILL":
        assert os.listdir(tmp_path) == []
        assert b"run the same command again" in done.stderr and b"Traceback" not in done.stderr


def test_an_empty_file_that_an_interrupted_copy_left_is_filled(course, tmp_path):
    (tmp_path / "00_start_here.ipynb").touch()
    assert copying.copy_course(tmp_path) == (3, 0)
    assert nbformat.read(tmp_path / "00_start_here.ipynb", 4).cells


def test_no_link_of_a_real_lesson_is_lost_in_the_copy(tmp_path):
    def links(lesson):
        cells = json.loads(lesson.read_bytes())["cells"]
        text = "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
        return re.findall(r"\]\(([^)#:]+)[)#]", re.sub(r"(?s)(`+).*?\1|<pre>.*?</pre>", "", text))

    copying.copy_course(tmp_path)
    for original in copying.LESSONS.glob("*.ipynb"):
        copied = links(tmp_path / original.name)
        nowhere = [link for link in links(original) if not (original.parent / link).exists()]
        assert nowhere == [], original.name
        assert len(copied) == len(links(original)), f"{original.name} links out of the copy"
        assert [link for link in copied if not (tmp_path / link).exists()] == []

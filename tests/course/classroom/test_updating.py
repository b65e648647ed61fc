"""`--update`, on a small course that changes after the learner has copied it."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import matplotlib
import nbformat
import pytest
from nbformat import v4

from autograd_clinic import cli
from autograd_clinic.classroom import copying, fingerprints, progress_file, updating
from autograd_clinic.teaching import kernel

START, LESSON, GUIDE, CASE = "00_start_here.ipynb", "01_a.ipynb", "glossary.md", "cases/a/broken.py"
ALL = [START, LESSON, GUIDE, CASE]


@pytest.fixture
def publish(tmp_path, monkeypatch):
    root = tmp_path / "course"
    for folder in ("notebooks", "docs", "data/cases/a"):
        (root / folder).mkdir(parents=True)
    monkeypatch.setattr(copying, "LESSONS", root / "notebooks")

    def publish(edition, release=None):
        monkeypatch.setattr(copying, "installed_release", lambda: release or f"0.{edition}.0")
        for name in (START, LESSON):
            lesson = v4.new_notebook(cells=[v4.new_code_cell(f"edition = {edition}\nx = ...")])
            lesson.cells += [
                v4.new_markdown_cell("The same in each edition."),
                v4.new_code_cell(f"check({edition})", metadata={"editable": False}),
            ]
            nbformat.write(lesson, root / "notebooks" / name)
        (root / "docs" / GUIDE).write_bytes(b"Edition %d\n" % edition)
        (root / "data" / CASE).write_bytes(b"edition = %d\n" % edition)

    return publish


@pytest.fixture
def folder(tmp_path, publish):
    publish(1)
    copying.copy_course(tmp_path / "mes leçons")
    return tmp_path / "mes leçons"


def run_and_save(path, edit=""):
    notebook = nbformat.read(path, 4)
    code = next(cell for cell in notebook.cells if cell.cell_type == "code")
    code.update(execution_count=1, outputs=[v4.new_output("stream", text="ran")])
    code.metadata.update(scrolled=True, collapsed=False, trusted=True)
    code.metadata.jupyter = {"outputs_hidden": True}
    notebook.metadata.widgets = {"application/vnd.jupyter.widget-state+json": {"state": {}}}
    code.source += edit
    notebook.cells.append(v4.new_code_cell(""))
    notebook.metadata.language_info = {"name": "python", "version": "3.12.1"}
    path.write_text(nbformat.writes(notebook), "utf-8-sig" if not edit else "utf-8", newline="\r\n")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def update(folder, capsys, status=0):
    """What `--update` says, and the files that it lists."""
    capsys.readouterr()
    assert cli.main(["copy", "--update", str(folder)]) == status
    said = "".join(capsys.readouterr())
    return said, [line.strip() for line in said.splitlines() if line.startswith("    ")]


def test_an_edit_to_the_current_version_is_not_old_and_is_not_moved(folder, capsys):
    run_and_save(folder / LESSON, edit=" # mine")
    (folder / CASE).write_text("mended")
    before = contents(folder)
    assert cli.main(["copy", str(folder)]) == cli.main(["copy", "--update", str(folder)]) == 0
    assert "newer" not in capsys.readouterr().out
    assert contents(folder) == before


def test_copy_says_that_there_are_newer_files_and_replaces_none(folder, publish, capsys):
    publish(2)
    before = contents(folder)
    for _ in range(2):
        assert cli.main(["copy", str(folder)]) == 0
        said = capsys.readouterr().out
        assert "newer version of 2 lessons and 2 other files" in said
        assert f'autograd-clinic copy --update "{folder}"' in said
    assert contents(folder) == before


def test_update_keeps_every_lesson_and_names_only_what_was_edited(folder, publish, capsys):
    run_and_save(folder / START)
    run_and_save(folder / LESSON, edit=" # mine")
    (folder / GUIDE).write_bytes(b"\xef\xbb\xbfEdition 1\r\n")
    (folder / CASE).write_text("mended")
    (folder / "notes.txt").write_text("mine")
    progress_file.append(folder, "01.1", True)
    before = contents(folder)
    publish(2)

    said, listed = update(folder, capsys)
    (kept_in,) = (folder / "before-update").iterdir()
    assert contents(kept_in) == {kept_in / n: before[folder / n] for n in (START, LESSON, CASE)}
    assert str(kept_in) in said and listed == [LESSON, CASE]
    assert {name: (folder / name).read_bytes() for name in ALL} == copying.course_files()
    assert all(
        contents(folder)[folder / n] == before[folder / n]
        for n in ("notes.txt", progress_file.NAME)
    )
    assert updating.notice(folder) == ""


@pytest.mark.parametrize(
    "edit",
    [
        lambda lesson: lesson.metadata.update(authors=[{"name": "Zoë"}]),
        lambda lesson: lesson.cells[0].metadata.update(slideshow={"slide_type": "slide"}),
        lambda lesson: lesson.cells[0].metadata.update(deletable=False),
        lambda lesson: lesson.cells[1].metadata.update(editable=False),
        lambda lesson: lesson.cells[1].update(attachments={"a.png": {"image/png": "AAAA"}}),
        lambda lesson: lesson.cells.append(v4.new_raw_cell("", metadata={"note": "mine"})),
    ],
    ids=["authors", "slides", "deletable", "locked", "attachment", "blank cell"],
)
def test_an_edit_outside_the_cells_sources_is_kept_and_named(folder, publish, capsys, edit):
    lesson = nbformat.read(folder / LESSON, 4)
    edit(lesson)
    nbformat.write(lesson, folder / LESSON)
    mine = (folder / LESSON).read_bytes()
    publish(2)
    assert update(folder, capsys)[1] == [LESSON]
    assert [path.read_bytes() for path in folder.glob(f"before-update/*/{LESSON}")] == [mine]


@pytest.mark.skipif(os.name == "nt", reason="Windows lets only an administrator make a link")
def test_links_are_named_and_what_they_lead_to_is_left_alone(folder, tmp_path, publish, capsys):
    shared = tmp_path / "shared"
    shared.mkdir()
    for name in (LESSON, "cases"):
        (folder / name).symlink_to((folder / name).rename(shared / name))
    (folder / GUIDE).unlink()
    (folder / GUIDE).symlink_to("nowhere")
    (tmp_path / "link to the copy").symlink_to(folder)
    before = contents(shared)
    publish(2)
    said, listed = update(tmp_path / "link to the copy", capsys)
    assert "up to date: 1." in said and listed == [LESSON, GUIDE, CASE]
    assert contents(shared) == before and (folder / LESSON).is_symlink()


@pytest.mark.parametrize("lost", [[], [fingerprints.MANIFEST], [START, LESSON]])
def test_an_older_package_says_so_and_does_not_downgrade(folder, publish, capsys, lost):
    publish(10)
    update(folder, capsys)
    for name in lost:
        (folder / name).unlink()
    before = contents(folder)
    publish(9)
    assert "your package is older (0.9.0): upgrade it" in update(folder, capsys, status=2)[0]
    assert contents(folder) == before
    for _ in range(2):
        assert cli.main(["copy", str(folder)]) == 0
        said = capsys.readouterr().out
        assert "your package is older" in said and "--update" not in said


def test_lessons_that_changed_within_one_release_are_not_called_newer(folder, publish):
    publish(2, release="0.1.0")
    assert "a different version of 2 lessons" in updating.notice(folder)


def test_an_interrupted_update_and_the_next_name_every_backup(folder, publish, capsys, monkeypatch):
    def interrupt(path, content):
        raise KeyboardInterrupt

    for name in (START, LESSON):
        run_and_save(folder / name, edit=" # mine")
    publish(2)
    with monkeypatch.context() as patch:
        patch.setattr(copying, "write_whole", interrupt)
        said, listed = update(folder, capsys, status=130)
    (first,) = (folder / "before-update").iterdir()
    assert f"{first}\n" in said and listed == [START]
    said, listed = update(folder, capsys)
    assert f"{first}\n" in said and f"{first}-2\n" in said and listed == [START, LESSON]
    assert {name: (folder / name).read_bytes() for name in ALL} == copying.course_files()


def test_a_second_update_on_one_day_keeps_both_edits_and_one_progress_file(folder, publish):
    for edition in (2, 3):
        run_and_save(folder / START, edit=f" # before {edition}")
        publish(edition)
        updating.update(folder)
    assert {progress_file.folder_for(path) for path in folder.glob("before-update/*")} == {folder}
    kept = [path.read_text() for path in sorted(folder.glob(f"before-update/*/{START}"))]
    assert len(kept) == 2 and "before 2" in kept[0] and "before 3" in kept[1]


def test_what_cannot_be_recognised_is_kept_as_edited(folder, publish, capsys):
    (folder / LESSON).write_bytes(b'{"cells": [\xff')
    (folder / fingerprints.MANIFEST).write_text("[")
    publish(2)
    assert update(folder, capsys)[1] == [LESSON, GUIDE, CASE]


def test_an_update_that_fails_loses_no_edit(folder, publish, capsys):
    run_and_save(folder / START, edit=" # mine")
    (folder / "before-update").write_text("a file in the way")
    publish(2)
    assert cli.main(["copy", "--update", str(folder)]) == 2
    assert "before-update is a file" in capsys.readouterr().err
    assert "# mine" in (folder / START).read_text()


def test_the_stored_fingerprints_keep_their_meaning():
    notebook = v4.new_notebook(cells=[v4.new_code_cell("é = 1", metadata={"tags": ["exercise"]})])
    assert fingerprints.fingerprint(LESSON, json.dumps(notebook).encode()) == "826882d22b022390"
    assert fingerprints.fingerprint(CASE, b"abc") == "ba7816bf8f01cfea"


@pytest.mark.slow
@pytest.mark.parametrize("release", ["35c6b18", "968397c"])
def test_a_folder_that_an_earlier_release_made_updates_with_nothing_lost(tmp_path, capsys, release):
    root = Path(__file__).parents[3]
    archive = subprocess.check_output(["git", "archive", release], cwd=root)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(tmp_path / "released")
    # Stands for a later edition, whichever lessons have changed by now.
    originals = tmp_path / "released" / "notebooks"
    for lesson in originals.glob("*.ipynb"):
        lesson.write_bytes(lesson.read_bytes().replace(b'"# ', b'"# Old ', 1))
    folder = tmp_path / "lessons"
    subprocess.run(
        [sys.executable, "-m", "autograd_clinic", "copy", "--keep-outputs", folder],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "released" / "src")},
        check=True,
    )
    edited = ["01_what_backward_needs.ipynb", "02_hourglass.ipynb"]
    run_and_save(folder / edited[0], edit=" # mine")
    lesson = nbformat.read(folder / edited[1], 4)
    lesson.cells[0].metadata.slideshow = {"slide_type": "slide"}
    nbformat.write(lesson, folder / edited[1])
    run_and_save(folder / "03_munkres_gru.ipynb")
    (folder / "cases/README.md").write_text("mine")
    mine = {path.read_bytes() for path in [*folder.glob("*.ipynb"), folder / "cases/README.md"]}
    assert "newer version" in updating.notice(folder)

    listed = [name for name in update(folder, capsys)[1] if name.endswith(".ipynb")]
    assert mine <= set(contents(folder).values())
    # The first release stored no fingerprints, so any of its lessons may have been edited.
    assert set(listed) >= set(edited) if release == "35c6b18" else listed == edited
    assert updating.find_old_files(folder) == {}


def test_a_lessons_first_cell_says_it_too_since_nobody_runs_copy_on_a_hub(
    folder, publish, monkeypatch
):
    said = []
    monkeypatch.setattr(kernel, "learners_folder", lambda: folder)
    monkeypatch.setattr(kernel, "remark", said.append)
    for edition, advice in [(1, None), (2, "copy --update"), (0, "your package is older")]:
        said.clear()
        publish(edition)
        with matplotlib.rc_context():
            kernel.set_up()
        notices = [remark for remark in said if "PyTorch" not in remark]
        assert [advice in notice for notice in notices] == ([True] if advice else [])

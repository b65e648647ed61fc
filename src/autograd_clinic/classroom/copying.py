"""Makes a learner's copy of the course: lessons, guides and practice cases in one folder."""

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from autograd_clinic.classroom.fingerprints import (
    KEY,
    MANIFEST,
    fingerprint,
    read_manifest,
    release_order,
)
from autograd_clinic.resources import FIRST_LESSON, JOB_SCRIPT, LESSONS
from autograd_diagnosis.launch.output import write_whole

GUIDES = (
    "docs/field-guide.md",
    "docs/field-guide-backward-twice.md",
    "docs/field-guide-bigger-models.md",
    "docs/field-guide-inplace.md",
    "docs/field-guide-nan.md",
    "docs/field-guide-not-learning.md",
    "docs/field-guide-other-errors.md",
    "docs/glossary.md",
    "docs/diagnosis.md",
    "docs/diagnose-command.md",
)

_GIT_ATTRIBUTES = b"""\
# nbgitpuller merges line by line, which would mix two editions of a lesson.
*.ipynb merge=binary
"""

# Code comes first, so that `layers[0](x)` in it is not taken for a link.
_CODE_OR_LINK = re.compile(
    r"(?P<ticks>`+).*?(?P=ticks)|<(?P<tag>pre|code)>.*?</(?P=tag)>"
    r"|!?\[(?P<label>(?:[^][]|\[[^][]*\])*)\]\((?P<path>[^()\s#:]+)(?P<anchor>#[^()\s]*)?\)",
    re.DOTALL,
)


class CopyError(Exception):
    """The copy can't be made. The message is for the learner."""


def installed_release() -> str:
    return version("autograd-clinic")


def refuse_the_originals(folder: Path) -> None:
    if os.path.realpath(folder) == os.path.realpath(LESSONS):
        raise CopyError(f"{folder} holds the originals. Choose another folder for your copy.")


def copy_course(folder: Path, *, keep_outputs: bool = False) -> tuple[int, int]:
    """Add what `folder` lacks, and return how many files were added and how many were there."""
    files = course_files(keep_outputs)
    added = 0
    for place, content in files.items():
        target = folder / place
        # An empty file is nobody's work, and a full disk can leave one.
        is_empty = os.path.isfile(target) and not target.is_symlink() and not target.stat().st_size
        if not os.path.lexists(target) or (content and is_empty):
            write(target, content)
            added += 1
    # The lessons work without these two, and a read-only copy may be complete otherwise.
    with contextlib.suppress(CopyError):
        write_manifest(folder, files, is_changed=added > 0)
        if not os.path.lexists(folder / ".gitattributes"):
            write(folder / ".gitattributes", _GIT_ATTRIBUTES)
    return added, len(files) - added


def course_files(keep_outputs: bool = False) -> dict[str, bytes]:
    """What a fresh copy holds, by each file's place in it."""
    places, files = _places(), {}
    if FIRST_LESSON not in places.values():
        raise CopyError(f"The lessons are missing from {LESSONS}. Install the course again.")
    for source, place in places.items():
        original = LESSONS.parent / source
        if original.is_dir():
            continue
        content = original.read_bytes()
        if original.suffix == ".ipynb":
            content = _lesson(content, source, places, keep_outputs).encode()
        elif original.suffix == ".md":
            content = _relink(content.decode("utf-8-sig"), source, places).encode()
        files[place] = content
    return files


def _places() -> dict[str, str]:
    """The place in the copy of each file and folder, by its path in the repository."""
    root = LESSONS.parent
    flat = [*sorted(LESSONS.glob("*.ipynb")), LESSONS / JOB_SCRIPT]
    flat += [root / guide for guide in GUIDES]
    places = {path: path.name for path in flat}
    cases = root / "data" / "cases"
    for path in [cases, *sorted(cases.rglob("*"))]:
        place = path.relative_to(cases.parent)
        if not any(part.startswith((".", "__pycache__")) for part in place.parts):
            places[path] = place.as_posix()
    return {path.relative_to(root).as_posix(): to for path, to in places.items() if path.exists()}


def _lesson(content: bytes, source: str, places: dict[str, str], keep_outputs: bool) -> str:
    notebook = json.loads(content)
    # With this key, jupytext would look for the lesson's source beside the copy.
    notebook["metadata"].pop("jupytext", None)
    if not keep_outputs:
        notebook["metadata"].pop("widgets", None)
    for cell in notebook["cells"]:
        if cell["cell_type"] == "markdown":
            text = _relink("".join(cell["source"]), source, places)
            cell["source"] = text.splitlines(keepends=True)
        elif cell["cell_type"] == "code" and not keep_outputs:
            cell.update(outputs=[], execution_count=None)
            cell["metadata"].pop("execution", None)
    original = fingerprint(source, json.dumps(notebook).encode())
    notebook["metadata"][KEY] = {
        "version": 1,
        "fingerprint": original,
        "release": installed_release(),
    }
    # Jupyter indents with spaces, so git finds no line to share with a lesson that was saved, and
    # keeps that one whole. That covers the pull that brings .gitattributes, which ignores it.
    return json.dumps(notebook, indent="\t", sort_keys=True, ensure_ascii=False) + "\n"


def _relink(markdown: str, source: str, places: dict[str, str]) -> str:
    """Point each relative link at the copy. A link to something left behind becomes its label."""

    def moved(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), match["path"]))
        if target not in places:
            return match["label"]
        path = posixpath.relpath(f"/{places[target]}", posixpath.dirname(f"/{places[source]}"))
        return f"{markdown[match.start() : match.start('path')]}{path}{match['anchor'] or ''})"

    return _CODE_OR_LINK.sub(moved, markdown)


def read_or_empty(path: Path) -> bytes:
    """Empty for a folder, a broken link or a file that can't be read."""
    try:
        return path.read_bytes() if path.is_file() else b""
    except OSError:
        return b""


def write_manifest(folder: Path, files: dict[str, bytes], is_changed: bool) -> None:
    """Note which guides and cases are now as in `files`, to tell later edits from updates."""
    before, release = read_manifest(folder)
    after = dict(before)
    for place, content in files.items():
        if not place.endswith(".ipynb") and read_or_empty(folder / place) == content:
            after[place] = fingerprint(place, content)
    if is_changed or after != before:
        release = max(release, installed_release(), key=release_order)
        manifest = {"version": 1, "release": release, "files": after}
        write(folder / MANIFEST, f"{json.dumps(manifest, indent=1, sort_keys=True)}\n".encode())


def write(target: Path, content: bytes) -> None:
    """All or nothing: half a lesson would pass for the learner's own, and never be replaced."""
    with writing_to(target):
        write_whole(target, content)


@contextlib.contextmanager
def writing_to(target: Path) -> Iterator[None]:
    """Makes the folder of `target`, and words any failure for the learner."""
    for parent in target.parents:
        if os.path.isfile(parent):
            raise CopyError(f"{parent} is a file, not a folder. Rename it, or choose another DIR.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise CopyError(f"Can't write to {target.parent}: {error.strerror}.") from error

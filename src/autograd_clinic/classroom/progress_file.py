"""The progress file: one line of JSON for each verdict. docs/progress.md gives the format."""

import codecs
import contextlib
import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from autograd_clinic.resources import BEFORE_UPDATE, FIRST_LESSON
from autograd_diagnosis.launch.output import write_whole

NAME = "progress.jsonl"
LOCK = ".progress.lock"
VERSION = 1
LONGEST_ANSWER = 200
LARGEST_FILE = 20_000_000  # bytes: over 50,000 checks


@dataclass(frozen=True)
class Attempt:
    time: str
    exercise: str
    passed: bool
    answer: str = ""
    code_hash: str = ""  # Tells a new try from an old answer that Run All has checked again.


@dataclass
class History:
    """What could be read of one file, oldest first, and how many lines could not."""

    attempts: list[Attempt] = field(default_factory=list)
    damaged_lines: int = 0
    newer_lines: int = 0


def folder_for(notebook_folder: Path) -> Path | None:
    """Where a notebook in this folder keeps its verdicts, or None if it is no learner's."""
    for folder in (notebook_folder, *notebook_folder.parents):
        if os.path.isfile(folder / FIRST_LESSON) and folder.parent.name != BEFORE_UPDATE:
            # Only the originals have their sources beside them.
            source = (folder / "sources" / FIRST_LESSON).with_suffix(".py")
            return None if os.path.isfile(source) else folder
    # A lesson that was downloaded by itself.
    return notebook_folder if any(notebook_folder.glob("*.ipynb")) else None


def append(folder: Path, exercise: str, passed: bool, answer: str = "", code: str = "") -> None:
    """Adds one line. Nothing that is in the file is ever rewritten. Raises OSError."""
    from filelock import FileLock

    now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    answer = "" if passed else " ".join(answer.split())[:LONGEST_ANSWER]
    code_hash = hashlib.sha256(code.encode(errors="replace")).hexdigest()[:8] if code else ""
    attempt = Attempt(now, exercise, passed, answer, code_hash)
    with contextlib.ExitStack() as stack:
        # Windows needs the lock. Elsewhere an append is atomic, so it works without one.
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(folder / LOCK, timeout=3))
        file = stack.enter_context((folder / NAME).open("a+b"))
        file.seek(max(file.tell() - 1, 0))
        # A line that a crash cut short must not take this one with it.
        start = "" if file.read(1) in (b"", b"\n") else "\n"
        file.write(f"{start}{_line(attempt)}\n".encode())


def merge(path: Path, attempts: list[Attempt]) -> None:
    """Adds those that the file lacks, in order of time. No line is dropped. Raises OSError."""
    known = set(read(path).attempts) if path.exists() else set()
    if new := [_line(attempt).encode() for attempt in attempts if attempt not in known]:
        lines = [*(path.read_bytes().splitlines() if path.exists() else []), *new]
        lines.sort(key=lambda line: [attempt.time for attempt in parse(line).attempts])
        write_whole(path, b"".join(line + b"\n" for line in lines))


def _line(attempt: Attempt) -> str:
    return json.dumps({"version": VERSION, **asdict(attempt)})


def read(path: Path) -> History:
    """Every line that is whole. Raises OSError if the file can't be opened, or is too large."""
    if path.exists() and not path.is_file():
        raise OSError(0, "It is not a plain file")
    with path.open("rb") as file:
        return parse(file.read(LARGEST_FILE + 1))


def parse(content: bytes) -> History:
    if len(content) > LARGEST_FILE:
        raise OSError(0, f"It is over {LARGEST_FILE // 10**6} MB, too large for a progress file")
    # As PowerShell's `>` writes it.
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", "replace").encode()
    history = History()
    for line in filter(bytes.strip, content.splitlines()):
        try:
            fields = json.loads(line)
            if fields["version"] > VERSION:
                history.newer_lines += 1
            else:
                history.attempts.append(_attempt(fields))
        except (ValueError, TypeError, KeyError, RecursionError):
            history.damaged_lines += 1
    return history


def _attempt(fields: dict[str, object]) -> Attempt:
    match {"answer": "", "code_hash": "", **fields}:
        case {
            "time": str(time),
            "exercise": str(number),
            "passed": bool(passed),
            "answer": str(answer),
            "code_hash": str(code_hash),
        } if re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", time):
            return Attempt(time, number, passed, answer[:LONGEST_ANSWER], code_hash)
    raise ValueError("A field is missing, or has the wrong type.")

"""The `autograd-clinic` command. Each subcommand imports only what it needs."""

import argparse
import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from autograd_clinic import checkup
from autograd_clinic.classroom import copying, lab, updating
from autograd_clinic.classroom.copying import CopyError
from autograd_clinic.datasets import bccd
from autograd_clinic.resources import FIRST_LESSON

DEFAULT_FOLDER = "my-lessons"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["diagnose"]:
        # Not parsed here: the script's own options must reach it untouched.
        from autograd_diagnosis import launch

        return launch.main(arguments[1:])

    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name or an answer may have letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(options.run(options))
    except CopyError as error:
        _complain(str(error))
        return 2


def _check(options: argparse.Namespace) -> int:
    problems = checkup.find_problems()
    print(checkup.describe(problems))
    return 1 if problems else 0


def _start(options: argparse.Namespace) -> int:
    if not find_spec("jupyterlab"):
        _complain(checkup.what_to_install())
        return 2
    folder = _copy_folder(options)
    try:
        if status := _copy(options):
            return status
    except CopyError as error:
        if not any(folder.glob("*.ipynb")):
            raise
        _complain(f"{error} Opening the lessons that are there.")
    lab.serve(folder, port=options.port, open_browser=not options.no_browser)
    return 0


@contextlib.contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """So that a half-written file is removed, and an update says where it moved lessons."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, handler)
        yield


@_sigterm_as_ctrl_c()
def _copy(options: argparse.Namespace) -> int:
    folder = _copy_folder(options)
    try:
        if options.update and (warning := updating.older_package_warning(folder)):
            raise CopyError(f"Nothing was updated. {warning}")
        added, kept = copying.copy_course(folder, keep_outputs=options.keep_outputs)
        print(f"The lessons are in {folder}")
        if options.update:
            _update(folder, added, options.keep_outputs)
        elif kept:
            print(f"Files added: {added}. Files already there, and left as they are: {kept}.")
            print("For a fresh copy of one lesson, rename or delete yours and run this again.")
            if notice := updating.notice(folder):
                print(f"\n{notice}\n")
    except KeyboardInterrupt:
        _complain("Interrupted. Nothing is lost: run the same command again to finish.")
        return 130
    finally:
        if options.update:
            _list_backups(folder)
    if advice := checkup.what_to_install():
        print(advice)
    return 0


def _update(folder: Path, added: int, keep_outputs: bool) -> None:
    replaced, passed_over = updating.update(folder, keep_outputs=keep_outputs)
    print(f"Files added: {added}. Files brought up to date: {replaced}.")
    if passed_over:
        print("Not updated, since each is a link, in a linked folder, or not a file:")
        print(*(f"    {place}" for place in passed_over), sep="\n")


def _list_backups(folder: Path) -> None:
    """Those of earlier updates too, since one may have been killed before it could say so."""
    for backup, edited in updating.find_backups(folder).items():
        print(f"Your earlier versions are kept, whole, in {backup}")
        if edited:
            print("  You had edited these, or may have:", *edited, sep="\n    ")


def _progress(options: argparse.Namespace) -> int:
    from autograd_clinic.classroom import learner, progress_report, room

    if options.csv and options.csv.suffix.lower() != ".csv":
        # Above all, `--csv *.jsonl` must not write over the first learner's file.
        _complain(f"--csv takes the name of the file to write, ending in .csv, not {options.csv}.")
        return 2
    found = room.gather(options.paths or [_default_folder()], options.csv)
    learners, course = found.learners, learner.lessons()
    checked = {attempt.exercise for each in learners for attempt in each.history.attempts}
    if unknown := checked.difference(*(lesson.exercises for lesson in course)):
        found.notes.append(f"Not in this release, and left out: {', '.join(sorted(unknown))}.")
    if len(learners) == 1:
        print(progress_report.one_learner(learners[0], course))
    elif learners:
        print(progress_report.room(learners, course))
    for line in found.notes + found.problems:
        _complain(progress_report.one_line(line))
    if not learners:
        _complain("Give the folder of your lessons, or learners' folders or progress files.")
        return 2
    if options.csv:
        is_taken = os.path.isfile(options.csv) and os.path.getsize(options.csv)
        if is_taken and not progress_report.is_our_csv(copying.read_or_empty(options.csv)):
            _complain(f"{options.csv} holds something else, and was kept. Choose another name.")
            return 2
        # With the byte-order mark, Excel reads accents rightly.
        table = progress_report.as_csv(learners, course).encode("utf-8-sig")
        copying.write(options.csv.absolute(), table)
        print(f"\nWrote {options.csv}")
    return 1 if found.problems else 0


def _download(options: argparse.Namespace) -> int:
    if not find_spec("pooch"):
        _complain(checkup.what_to_install())
        return 2
    try:
        folder = bccd.download(options.folder.absolute()) if options.folder else bccd.bccd_folder()
    except bccd.DataError as error:
        _complain(str(error))
        return 2
    print(f"The photographs are in {folder}")
    return 0


def _complain(text: str) -> None:
    print(f"autograd-clinic: {text}", file=sys.stderr)


def _copy_folder(options: argparse.Namespace) -> Path:
    folder = Path(options.folder or _default_folder()).absolute()
    copying.refuse_the_originals(folder)
    return folder


def _default_folder() -> Path:
    return Path("." if Path(FIRST_LESSON).is_file() else DEFAULT_FOLDER)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="autograd-clinic", description="A course on PyTorch's autograd errors."
    )
    parser.add_argument("--version", action="version", version=copying.installed_release())
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add_command(name: str, purpose: str, run: object = None) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(run=run)
        return command

    start = add_command(
        "start", "copy the lessons to a folder, and open them in JupyterLab", _start
    )
    start.add_argument(
        "folder", metavar="DIR", type=_path, nargs="?", help=f"default: {DEFAULT_FOLDER}"
    )
    start.add_argument("--no-browser", action="store_true", help="only print the address")
    start.add_argument("--port", type=_port, default=8888, help="the first port to try")
    copy = add_command("copy", "add the lessons that a folder lacks", _copy)
    copy.add_argument("folder", metavar="DIR", type=_path)
    for command in (start, copy):
        command.add_argument(
            "--keep-outputs", action="store_true", help="keep the outputs, to read without running"
        )
        command.add_argument(
            "--update", action="store_true", help="bring in newer lessons, and keep the old ones"
        )
    progress = add_command("progress", "show what one learner, or a room, has solved", _progress)
    progress.add_argument(
        "paths",
        metavar="DIR",
        type=_path,
        nargs="*",
        help=f"a copy, a progress file, or a folder or zip of several; default: {DEFAULT_FOLDER}",
    )
    progress.add_argument("--csv", metavar="FILE", type=_path, help="also write a spreadsheet")
    download = add_command("download", "fetch the photographs of lesson 14", _download)
    download.add_argument(
        "folder", metavar="DIR", type=_path, nargs="?", help="default: your cache folder"
    )
    add_command("check", "try the set-up, and print one line about it", _check)
    add_command("diagnose", "run a script, and explain its autograd faults")
    return parser


def _path(text: str) -> Path:
    # Windows shells leave the ~ to the program.
    return Path.home() / text[2:] if text[:2] in ("~", "~/", "~\\") else Path(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 65535")
    return int(text)

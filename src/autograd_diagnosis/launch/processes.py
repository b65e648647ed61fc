"""What the system knows of a job's processes: which are alive, and which files they write."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autograd_diagnosis.launch.job import Job

# These free a program's shared memory once it has ended, and run none of its code.
_CLEANERS = ("resource_tracker import main", "torch_shm_manager")
_LONGEST_TURN_SECONDS = 10


def mark_as_alive(job: "Job") -> None:
    """Takes a lock that ends with this process. A process id alone might be reused after a kill."""
    _hold_lock(lock_file(job, os.getpid()))


@cache
def _hold_lock(path: Path) -> None:
    with suppress(OSError):  # As when the job is over.
        take_lock(os.open(path, os.O_CREAT | os.O_WRONLY | os.O_APPEND))


def lock_file(job: "Job", pid: int) -> Path:
    return job.folder / f"{pid}.lock"


def take_lock(descriptor: int) -> bool:
    """False if another process holds the lock."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            os.lockf(descriptor, os.F_TLOCK, 0)
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Lets one process at a time run the block, but never waits for good for a stopped one."""
    deadline = time.monotonic() + _LONGEST_TURN_SECONDS
    with ExitStack() as stack:
        with suppress(OSError):  # As when the job is over.
            lock = stack.enter_context(path.open("ab"))
            while not take_lock(lock.fileno()) and time.monotonic() < deadline:
                time.sleep(0.005)
        yield


def training_workers(job: "Job", also_finished: bool = False) -> set[int]:
    """The other live processes that were seen training, and have yet to finish their report."""
    pids = {record.pid for record in job.records().values() if also_finished or not record.finished}
    alive = set()
    for pid in pids - {os.getpid()}:
        with suppress(OSError), open(lock_file(job, pid), "r+b") as file:
            if not take_lock(file.fileno()):
                alive.add(pid)
    return alive


def multiprocessing_workers(daemon: bool) -> set[int]:
    multiprocessing = sys.modules.get("multiprocessing")
    children = multiprocessing.active_children() if multiprocessing else []
    return {child.pid for child in children if child.daemon == daemon}


def descendants() -> list[int]:
    """The processes below this one, parents first. On Windows, only those of `multiprocessing`."""
    if sys.platform == "win32":
        return [*multiprocessing_workers(daemon=False), *multiprocessing_workers(daemon=True)]
    table, found = _process_table(), [os.getpid()]
    for known in found:
        found += [
            pid
            for pid, parent, command in table
            if parent == known and not any(name in command for name in _CLEANERS)
        ]
    return found[1:]


def files_open_for_writing(pid: int) -> dict[Path, int]:
    """Each file with the flags that it was opened with, but for stdout and stderr. Linux only."""
    files, streams = {}, set()
    with suppress(OSError):
        for number in sorted(map(int, os.listdir(f"/proc/{pid}/fd"))):
            with suppress(OSError):
                path = Path(os.readlink(f"/proc/{pid}/fd/{number}"))
                words = Path(f"/proc/{pid}/fdinfo/{number}").read_text().split()
                flags = int(words[words.index("flags:") + 1], 8)
                if number <= 2:
                    streams.add(path)
                elif flags & (os.O_WRONLY | os.O_RDWR) and path not in streams and path.is_file():
                    files[path] = flags
    return files


def _process_table() -> list[tuple[int, int, str]]:
    """The id, the parent's id and the command of every process."""
    table = []
    if sys.platform == "linux":  # A small container has no `ps`.
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[1]
                command = os.fsdecode((folder / "cmdline").read_bytes())
                table.append((int(folder.name), int(parent), command))
    else:
        with subprocess.Popen(["ps", "-Awwo", "pid=,ppid=,args="], stdout=subprocess.PIPE) as ps:
            rows = [line.split() for line in os.fsdecode(ps.communicate()[0]).splitlines()]
        table = [(int(row[0]), int(row[1]), " ".join(row[2:])) for row in rows]
        table = [row for row in table if row[0] != ps.pid]
    return table

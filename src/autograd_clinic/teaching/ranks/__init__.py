"""Runs a notebook's function in two processes that are joined for DistributedDataParallel.

`torch.multiprocessing.spawn` can't: a spawned process finds its function by importing it, and a
notebook can't be imported. So the function travels by value, and `worker.py` runs it.
"""

import linecache
import marshal
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
import psutil

from autograd_clinic.teaching.progress import Progress

__all__ = ["WorkerError", "on_two_ranks"]

RANKS = 2
_WORKER = Path(__file__).with_name("worker.py")


class WorkerError(RuntimeError):
    """A worker failed. The message is that of the worker's own error."""

    def __init__(self, message: str, traceback: str) -> None:
        super().__init__(message)
        self.traceback = traceback

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the frames that only waited for the worker."""
        return [self.traceback]


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the file's name from code, and a traceback would lose its source lines.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def on_two_ranks(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    """Calls `function(rank, *args, **kwargs)` in two new processes, and returns both results.

    The processes form a gloo group on loopback. What they print is shown when they are done.
    Both have ended when this returns or raises, also after an interrupt.
    """
    with tempfile.TemporaryDirectory() as name, ExitStack() as running:
        folder = Path(name)
        # A cell's source is in no file, and a worker needs it for its tracebacks.
        cells = {file: entry for file, entry in linecache.cache.items() if entry[1:2] == (None,)}
        (folder / "context").write_bytes(pickle.dumps((os.getpid(), sys.path, cells)))
        with (folder / "job").open("wb") as job:
            _Pickler(job).dump((function, args, kwargs))
        workers = [running.enter_context(_worker(folder, rank)) for rank in range(RANKS)]
        outcomes: dict[int, dict[str, Any]] = {}
        try:
            progress = Progress(RANKS, "Running two workers")
            for done in progress:
                while len(outcomes) <= done:
                    time.sleep(0.05)
                    progress.tick()
                    _collect(folder, workers, outcomes)
        finally:
            for rank, outcome in sorted(outcomes.items()):
                for line in outcome["printed"].splitlines():
                    print(f"[rank {rank}] {line}")
        return [outcomes[rank]["result"] for rank in range(RANKS)]


@contextmanager
def _worker(folder: Path, rank: int) -> Iterator[psutil.Popen]:
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": _loopback()}
    command = [sys.executable, str(_WORKER), str(folder), str(rank), str(RANKS)]
    with (folder / f"log{rank}").open("wb") as log:
        process = psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
        try:
            yield process
        finally:
            _kill_tree(process)


def _kill_tree(process: psutil.Popen) -> None:
    """On Windows a venv's python.exe only launches the real one, which holds the log open."""
    children = []
    # A process that has ended, or is ending, raises.
    with suppress(psutil.Error):
        process.suspend()  # So that it starts no child after they are listed.
        children = process.children(recursive=True)
    for member in [*children, process]:
        with suppress(psutil.Error):
            member.kill()
    process.wait()
    psutil.wait_procs(children, timeout=10)


def _loopback() -> str:
    """The interface's name, which differs between systems. By default gloo opens a public port."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == "127.0.0.1" for entry in addresses):
            return str(name)
    raise RuntimeError("The workers talk over 127.0.0.1, and no network interface has it.")


def _collect(
    folder: Path, workers: list[psutil.Popen], outcomes: dict[int, dict[str, Any]]
) -> None:
    """Adds new outcomes. Raises at the first failure, since the other worker may wait for ever."""
    for rank, process in enumerate(workers):
        if rank not in outcomes and process.poll() is not None:
            log = (folder / f"log{rank}").read_text(encoding="utf-8", errors="replace")
            message = (
                f"Worker {rank} ended with status {process.returncode} and no result. "
                "If it printed no reason, it may have run out of memory."
            )
            raise WorkerError(message, f"{log[-2000:]}\n{message}".strip())
    for rank in range(RANKS):
        path = folder / f"outcome{rank}"
        if rank not in outcomes and path.exists():
            outcome = outcomes[rank] = pickle.loads(path.read_bytes())
            if "error" in outcome:
                raise WorkerError(outcome["error"], f"In worker {rank}:\n{outcome['traceback']}")

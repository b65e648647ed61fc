"""Runs a notebook in a fresh kernel on one thread, and measures it."""

import json
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import psutil
from nbclient import NotebookClient
from nbformat import NotebookNode, v4

# Moves every slider through its first places and to its end. Jupyter hides a callback's errors.
MOVE_SLIDERS = """
def _move_sliders():
    import gc, time, ipywidgets
    slowest = 0
    for box in [thing for thing in gc.get_objects() if type(thing) is ipywidgets.VBox]:
        slider, view = box.children
        for value in sorted({*range(2, min(slider.max, 5) + 1), slider.max}):
            before, started = view.value.split("</i></div>")[-1], time.perf_counter()
            slider.value = value
            slowest = max(slowest, time.perf_counter() - started)
            after = view.value.split("</i></div>")[-1]  # Without the notes above the picture.
            assert after != before and "<img" in after, after[:300]
    return slowest

_slowest_slider = _move_sliders()
"""
_REPORT = """
import json as _json, os as _os, psutil as _psutil, sys as _sys
if _sys.platform == "win32":
    _peak = _psutil.Process().memory_info().peak_wset
elif _sys.platform == "linux":
    _peak = 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
else:
    _peak = __import__("resource").getrusage(0).ru_maxrss
print(_json.dumps([sum(_os.times()[:4]), _peak / 1e6, _slowest_slider]))
"""


@dataclass
class Measurements:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_mb: float = 0.0
    first_error_at: float | None = None
    slowest_slider: float = 0.0
    # For each cell, the longest time in which it showed nothing new.
    silent_seconds: dict[int, float] = field(default_factory=dict)


class _TimingClient(NotebookClient):
    message_times: list[float]

    def process_message(self, *args: Any) -> Any:
        self.message_times.append(time.perf_counter())
        return super().process_message(*args)


def run_notebook(notebook: NotebookNode, twice: bool = False) -> Measurements:
    """Fills in the outputs. Raises if a cell fails untagged, or is tagged and does not fail."""
    measured = Measurements()
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    client = _TimingClient(
        notebook, timeout=900, record_timing=False, store_widget_state=False, coalesce_streams=True
    )
    started = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        client.setup_kernel(cwd=folder, env=environment),
        _memory_with_workers(client.km.provisioner.pid) as totals,
    ):
        for index, cell in enumerate(notebook.cells):
            if cell.cell_type != "code":
                continue
            client.message_times = [time.perf_counter()]
            for _ in range(1 + twice):
                client.execute_cell(cell, index, client.code_cells_executed + 1)
                failed = any(output.output_type == "error" for output in cell.outputs)
                if "raises-exception" in cell.metadata.get("tags", []) and not failed:
                    raise RuntimeError(f"This cell should raise, and did not:\n{cell.source}")
            gaps = (after - before for before, after in pairwise(client.message_times))
            measured.silent_seconds[index] = max(gaps, default=0)
            if failed and measured.first_error_at is None:
                measured.first_error_at = time.perf_counter() - started
        measured.seconds = time.perf_counter() - started
        notebook.cells.append(v4.new_code_cell(MOVE_SLIDERS + _REPORT))
        client.execute_cell(notebook.cells[-1], len(notebook.cells) - 1)
        report = json.loads(notebook.cells.pop().outputs[-1].text)
    measured.cpu_seconds, kernel_mb, measured.slowest_slider = report
    measured.peak_mb = max([kernel_mb, *totals])
    return measured


@contextmanager
def _memory_with_workers(pid: int) -> Iterator[list[float]]:
    """Samples the megabytes of a kernel together with the processes that it has started."""
    kernel, finished = psutil.Process(pid), threading.Event()
    totals: list[float] = []

    def sample() -> None:
        before: set[psutil.Process] = set()
        while not finished.wait(0.1):
            with suppress(psutil.Error):
                children = set(kernel.children(recursive=True))
                # Only those seen twice: for an instant, a new process shows its parent's memory.
                lasting, before = children & before, children
                # Linux tells which pages are libraries. The kernel's figure has those already.
                infos = [child.memory_info() for child in lasting]
                workers = sum(info.rss - getattr(info, "shared", 0) for info in infos)
                totals.append((kernel.memory_info().rss + workers) / 1e6)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield totals
    finally:
        finished.set()
        sampler.join()

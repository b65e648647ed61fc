"""A Jupyter Server extension that fits the server to the course.

`autograd-clinic start` turns it on. Binder and the hubs install the file in
jupyter_server_config.d, which does the same.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from autograd_clinic.classroom import progress_file
from autograd_clinic.classroom.overview import overview
from autograd_clinic.resources import FIRST_LESSON

FILES = Path(__file__).resolve().parent
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
STILL_REMARK = "This is a still picture. Run the cell to get its slider."


def put_first(variable: str, entry: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [entry, os.environ.get(variable)]))


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _link_jupyter_server_extension(server: Any) -> None:
    """Runs before the server makes its managers."""
    # Our `python3` kernel comes before any other of that name. Jupyter starts it with this Python.
    put_first("JUPYTER_PATH", str(FILES))

    class CourseContentsManager(server.contents_manager_class):
        def mark_trusted_cells(self, nb: Any, path: str = "") -> None:
            # Jupyter calls this on each notebook that it opens, and it verifies the signature.
            super().mark_trusted_cells(nb, path)
            _drop_dead_sliders(nb)
            if Path(path).name == FIRST_LESSON and hasattr(self, "root_dir"):
                _refresh_progress(nb, Path(self.root_dir, path).parent)

        def check_and_sign(self, nb: Any, *args: Any, **kwargs: Any) -> None:
            # Jupyter calls this on each save. The saved file then shows its pictures in any viewer.
            _drop_dead_sliders(nb)
            super().check_and_sign(nb, *args, **kwargs)

    server.contents_manager_class = CourseContentsManager


def _load_jupyter_server_extension(server: Any) -> None:
    kernels = server.kernel_manager
    if getattr(kernels, "transport_encryption", None) == "disabled" and _kernel_can_encrypt():
        kernels.transport_encryption = "auto"
    _build_font_cache()


def _drop_dead_sliders(notebook: Any) -> None:
    """A saved ipywidgets slider shows "model not found", and hides the picture saved with it."""
    for cell in notebook["cells"]:
        for output in cell.get("outputs", []):
            formats = output.get("data", {})
            if STILL_REMARK in formats.get("text/html", ""):
                formats.pop(WIDGET_VIEW, None)


def _refresh_progress(notebook: Any, folder: Path) -> None:
    """The start page's saved output is older than what the learner has solved since."""
    from nbformat.v4 import new_output

    if not os.path.exists(folder / progress_file.NAME):
        return
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code" and "show_progress()" in cell["source"]:
            printed = [output for output in cell["outputs"] if output["output_type"] == "stream"]
            cell["outputs"] = [*printed, new_output("display_data", overview(folder))]


def _kernel_can_encrypt() -> bool:
    import zmq
    from ipykernel.kernelspec import get_kernel_dict

    supported = get_kernel_dict()["metadata"].get("supported_encryption", [])
    return zmq.has("curve") and "curve" in supported


def _build_font_cache() -> None:
    """Otherwise the learner's first cell builds it, and says so in red."""
    # In a child process, so that the server doesn't hold Matplotlib in memory.
    command = [sys.executable, "-c", "import matplotlib.font_manager"]
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, cwd=FILES, timeout=120)

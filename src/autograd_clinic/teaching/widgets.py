"""Sliders over pictures. Each also carries a still picture, for a reader with no kernel."""

import gc
import os
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import ipywidgets
from IPython.display import display
from matplotlib.figure import Figure

from autograd_clinic.jupyter import STILL_REMARK, WIDGET_VIEW
from autograd_clinic.teaching.pictures import inline_html, picture_html

# With this variable set, a slider also puts its frames in its output's metadata, for the site.
RECORD_FRAMES = "AUTOGRAD_CLINIC_RECORD_FRAMES"
# Examples are alike, so a few will do. On any other slider, each frame is part of the story.
EXAMPLE, RECORDED_EXAMPLES = "example", 4

# A kernel that is gone can't say so, so the browser has to work it out. ipywidgets marks a widget
# after a restart, and JupyterLab's indicator tells of a kernel or a server that was shut down.
_KERNEL_GONE = (
    ":is(.clinic-slider.jupyter-widgets-disconnected, .jp-NotebookPanel:has("
    ".jp-Notebook-ExecutionIndicator:is([data-status=unknown], [data-status=connecting], "
    "[data-status=disconnected])) .clinic-slider)"
)


def flip_through(pictures: Mapping[str, Any], label: str = "moment", still: int = -1) -> None:
    """A slider over captioned pictures. It starts on the first; the still is number `still`."""
    if not pictures:
        raise ValueError("There is no picture to show.")
    # All are laid out now, so that the slider never waits for Graphviz.
    pages = [
        f"<p><b>{inline_html(caption)}</b></p>{_frame_html(picture, caption)}"
        for caption, picture in pictures.items()
    ]
    _slider(len(pages), pages.__getitem__, label, still, "\n".join(pictures))


def browse(count: int, plot: Callable[[int], Any], alt: str, label: str = EXAMPLE) -> None:
    """A slider over `plot(0)` to `plot(count - 1)`. Each figure is drawn when first asked for."""
    if count < 1:
        raise ValueError("There is no picture to show.")
    _slider(count, cache(lambda index: _frame_html(plot(index), alt)), label, 0, alt)


def _frame_html(picture: Any, alt: str) -> str:
    """A figure's titles join the alt text, since they say how this frame differs from the next."""
    panels = picture.axes if isinstance(picture, Figure) else []
    titles = [panel.get_title(side) for panel in panels for side in ("left", "center")]
    said = "; ".join(" ".join(title.split()) for title in titles if title)
    return picture_html(picture, f"{alt} ({said})" if said else alt)


def _slider(count: int, page: Callable[[int], str], label: str, still: int, text: str) -> None:
    # Drawing at each pixel of a fast drag would queue up figures, so it waits for the release.
    slider = ipywidgets.IntSlider(
        1, 1, count, description=label, continuous_update=count <= 8, layout={"width": "420px"}
    )
    view = ipywidgets.HTML(_notes(1) + page(0))

    def show_page(change: Any) -> None:
        # With PyTorch loaded, a full garbage collection takes longer than the drawing.
        gc.disable()
        try:
            html = page(change.new - 1)
        except Exception as error:  # Jupyter would hide it in a log.
            html = inline_html(f"This picture failed ({error!r}). Run the cell again.")
        finally:
            gc.enable()
        view.value = _notes(change.new) + html

    slider.observe(show_page, "value")
    widget = ipywidgets.VBox([slider, view]).add_class("clinic-slider")
    remark = f"<p><i>{STILL_REMARK}</i></p>"
    widget_view = {"model_id": widget.model_id, "version_major": 2, "version_minor": 0}
    display(
        {WIDGET_VIEW: widget_view, "text/html": page(still) + remark, "text/plain": text},
        metadata=_recording(count, page, label) if RECORD_FRAMES in os.environ else {},
        raw=True,
    )


def _recording(count: int, page: Callable[[int], str], label: str) -> dict[str, Any]:
    kept = min(count, RECORDED_EXAMPLES) if label == EXAMPLE else count
    return {"slider": {"label": label, "count": count, "frames": list(map(page, range(kept)))}}


def _notes(number: int) -> str:
    """Hidden notes that go above picture `number`, and the rules for when each shows."""
    # The handle was released at another number than the picture's: the kernel is busy or replaced.
    # Only ipywidgets 8 has this handle. Colab's slider, of version 7, doesn't tell its number.
    handle = f':has(.noUi-handle):not(:has([aria-valuenow="{number}.0"], .noUi-active))'
    out_of_step = f":has(.at-{number}){handle}"
    return f"""<style>
.clinic-slider :is(.gone, .waiting) {{ display: none }}
.clinic-slider::before, .clinic-slider > ::before {{ display: none }}
{_KERNEL_GONE} .gone {{ display: block }}
{_KERNEL_GONE} :is(.widget-slider, .waiting) {{ display: none !important }}
.clinic-slider{out_of_step} .waiting {{
  display: block; overflow: hidden; animation: clinic-wait 2s step-end }}
@keyframes clinic-wait {{ from {{ height: 0 }} to {{ height: 2em }} }}
</style><div class="gone"><i>{STILL_REMARK}</i></div><div class="waiting at-{number}">
<i>The kernel doesn't answer. If no cell is running, run this one again.</i></div>"""

"""The site's sliders, which need no kernel: their frames are recorded when a lesson is built.

The frames lie in docs/frames, so that no notebook, wheel or learner's copy carries them.
"""

import json
from html import escape
from pathlib import Path
from typing import Any

from autograd_clinic.jupyter import STILL_REMARK

FRAMES = Path(__file__).resolve().parents[1] / "docs" / "frames"


def _slider_outputs(notebook: dict[str, Any]) -> list[dict[str, Any]]:
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    return [output for output in outputs if STILL_REMARK in _html(output)]


def _html(output: dict[str, Any]) -> str:
    return "".join(output.get("data", {}).get("text/html", ""))


def move_frames_out(name: str, notebook: dict[str, Any]) -> None:
    """From a notebook that ran with `widgets.RECORD_FRAMES` set, into the lesson's own file."""
    path = FRAMES / f"{name}.json"
    if recorded := [output["metadata"].pop("slider") for output in _slider_outputs(notebook)]:
        FRAMES.mkdir(exist_ok=True)
        path.write_text(json.dumps(recorded, indent=1) + "\n", "utf-8", newline="\n")
    else:
        path.unlink(missing_ok=True)


def put_sliders_in(name: str, notebook: dict[str, Any]) -> None:
    """Replaces each still picture with its slider."""
    path = FRAMES / f"{name}.json"
    recorded = json.loads(path.read_bytes()) if path.exists() else []
    outputs = _slider_outputs(notebook)
    stills = [
        [index for index, frame in enumerate(slider["frames"]) if frame in _html(output)]
        for output, slider in zip(outputs, recorded, strict=False)
    ]
    if len(outputs) != len(recorded) or not all(stills):
        raise ValueError(
            f"docs/frames/{path.name} is missing, or comes from another run than the notebook. "
            f"Run: python -m tools.build_notebooks {name}"
        )
    for output, slider, (still, *_) in zip(outputs, recorded, stills, strict=True):
        output["data"]["text/html"] = _slider_html(still=still, **slider)


def _slider_html(label: str, count: int, frames: list[str], still: int) -> str:
    """Shows frame `still` and no control, until docs/static/sliders.js has run."""
    label, kept = escape(label), len(frames)
    stack = "".join(
        f'<div class="frame{" shown" * (index == still)}">{frame}</div>'
        for index, frame in enumerate(frames)
    )
    note = f"<p><i>This page keeps {kept} of the {count} examples. Run the lesson for all.</i></p>"
    return (
        f'<div class="slider"><div class="control" hidden><label><span>{label}</span>'
        f'<input type="range" min="1" max="{kept}" value="1" autocomplete="off"></label>'
        f'<span class="place" aria-hidden="true"></span></div>'
        f'<div class="frames">{stack}</div>{note if kept < count else ""}</div>'
    )

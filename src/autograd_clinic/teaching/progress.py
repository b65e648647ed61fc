"""A progress bar with a live curve."""

import time
from collections.abc import Iterator

import numpy as np
from IPython.display import display
from matplotlib.figure import Figure

from autograd_clinic.teaching.pictures import BLUE, inline_html, picture_html

BAR_EVERY, CURVES_EVERY = 0.5, 3.0  # seconds


class Progress:
    """Counts like `range(steps)`, and shows a bar and the curves given to `plot`."""

    def __init__(self, steps: int, title: str = "Training") -> None:
        self._steps, self._title, self._step = steps, title, 0
        self._curves: dict[str, list[tuple[int, float]]] = {}
        self._picture = ""

    def plot(self, **values: float) -> None:
        """Adds a point to each named curve, as in `plot(loss=loss.item())`."""
        for name, value in values.items():
            self._curves.setdefault(name, []).append((self._step + 1, float(value)))

    def __iter__(self) -> Iterator[int]:
        self._started = self._bar_at = time.monotonic()
        curves_due = self._started + CURVES_EVERY
        self._curves, self._picture = {}, ""
        self._output = display(self._formats(0, 0.0), raw=True, display_id=True)
        for step in range(self._steps):
            self._step = step
            yield step
            now, is_last = time.monotonic(), step + 1 == self._steps
            if self._curves and (is_last or now > curves_due):
                alt = f"{', '.join(self._curves)}, step by step"
                self._picture = picture_html(self._figure(), alt)
                # Drawing is slow on a busy host, so it gets a twentieth of the time at most.
                curves_due = now + max(CURVES_EVERY, 20 * (time.monotonic() - now))
            self._show(step + 1, at_once=is_last)

    def tick(self) -> None:
        """Keeps the clock running during a long step."""
        self._show(self._step)

    def _show(self, done: int, at_once: bool = False) -> None:
        now = time.monotonic()
        if self._output and (at_once or now - self._bar_at > BAR_EVERY):
            self._output.update(self._formats(done, now - self._started), raw=True)
            self._bar_at = now

    def _formats(self, done: int, seconds: float) -> dict[str, str]:
        filled = round(100 * done / max(self._steps, 1))
        box = "display: inline-block; height: 10px; vertical-align: middle"
        bar = (
            f'<span style="{box}; width: {2 * filled}px; background: {BLUE}"></span>'
            f'<span style="{box}; width: {200 - 2 * filled}px; background: #bbbbbb"></span>'
        )
        title = inline_html(self._title)
        html = f"<p>{bar} &nbsp;{title}: {done} of {self._steps}, {seconds:.0f} s</p>"
        return {"text/html": html + self._picture, "text/plain": self._title}

    def _figure(self) -> Figure:
        figure = Figure(figsize=(min(8.4, 1.8 + 2.8 * len(self._curves)), 2.1))
        panels = figure.subplots(1, len(self._curves), squeeze=False)[0]
        for panel, (name, points) in zip(panels, self._curves.items(), strict=True):
            steps, values = np.array(points).T
            panel.plot(steps, values, linewidth=1, marker="o" if len(points) < 30 else "")
            panel.set(xlim=(0, 1.02 * self._steps), xlabel="step", title=name.replace("_", " "))
            if "loss" in name and 0 < 20 * values.min() < values.max():
                panel.set_yscale("log")
        return figure

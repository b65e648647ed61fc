"""Shows figures, graphs and tables, so that they read well in any theme, trusted or not."""

import io
import re
from collections.abc import Collection, Mapping, Sequence
from html import escape
from typing import Any

import graphviz
import matplotlib.pyplot as plt
from cycler import cycler
from IPython.display import display
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from autograd_clinic.resources import BLUE, GREEN, GREY, ORANGE, RED
from autograd_diagnosis.graph.layout import graph_html, image_tag

PIXELS_PER_INCH = 96
STYLE = {
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREEN, GREY, RED]),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "figure.figsize": (6.0, 2.6),
    "font.size": 10,
    "image.cmap": "gray_r",
    "image.interpolation": "nearest",
    "legend.frameon": False,
}


def fixed_figure(width: float, height: float) -> Figure:
    """A figure without automatic layout, which is slow under a slider and lets the panels shift."""
    return Figure(figsize=(width, height), layout="none")  # type: ignore[arg-type]


def add_frame(panel: Axes, colour: str = GREY) -> None:
    """Gives a panel four sides and no ticks, as suits an image."""
    panel.set(xticks=[], yticks=[])
    panel.spines[:].set(visible=True, color=colour)


def show(picture: Any, alt: str) -> None:
    """Shows a matplotlib figure, a `make_dot` graph or a `draw` picture, with its alt text."""
    publish(picture_html(picture, alt), alt)


def side_by_side(pictures: Mapping[str, Any]) -> None:
    """Shows pictures in a row, each under its title."""
    # No flex box: an untrusted notebook strips it.
    style = f"display: inline-block; vertical-align: top; max-width: {100 // len(pictures) - 1}%"
    cards = " ".join(
        f'<div style="{style}"><p><b>{inline_html(title)}</b></p>'
        f"{picture_html(picture, title)}</div>"
        for title, picture in pictures.items()
    )
    text = "\n".join(_with_node_counts(title, picture) for title, picture in pictures.items())
    publish(f"<div>{cards}</div>", text)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Shows a small table. Floats get two decimals, and a "no" or "no: reason" is marked."""
    rows = [[f"{item:.2f}" if isinstance(item, float) else item for item in row] for row in rows]

    def cell(value: object, tag: str = "td") -> str:
        failed = tag == "td" and re.match(r"no($|[:,])", str(value))
        mark = "; background: rgba(255, 90, 70, 0.22)" if failed else ""
        style = f"text-align: left; font-size: 14px; max-width: none{mark}"
        return f'<{tag} style="{style}">{inline_html(str(value))}</{tag}>'

    head = "".join(cell(title, "th") for title in header)
    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    publish(
        f'<table style="margin-left: 0; table-layout: auto"><thead><tr>{head}</tr></thead>'
        f"<tbody>{body}</tbody></table>",
        "\n".join(" | ".join(map(str, row)) for row in [header, *rows]),
    )


def diagram(*paths: Sequence[str], alt: str, highlight: Collection[str] = ()) -> None:
    """Shows boxes and arrows. Each path is a row of labels; equal labels are one box."""
    font = {"fontname": "Helvetica", "fontsize": "11"}
    drawing = graphviz.Digraph(
        strict=True,
        graph_attr={"rankdir": "LR", "ranksep": "0.28", "pad": "0.1"},
        node_attr={"shape": "box", "style": "filled,rounded", "color": GREY, **font},
        edge_attr={"color": GREY, "arrowsize": "0.7"},
    )
    names: dict[str, str] = {}
    for path in paths:
        for label in path:
            name = names.setdefault(label, f"n{len(names)}")
            colour = "#bfe0fa" if label in highlight else "#f0f0f0"
            drawing.node(name, graphviz.escape(label), fillcolor=colour, height="0.35")
        drawing.edges((names[a], names[b]) for a, b in zip(path, path[1:], strict=False))
    show(drawing, alt)


def picture_html(picture: Any, alt: str) -> str:
    if isinstance(picture, Figure):
        image = io.BytesIO()
        # White, so that dark labels show in a dark theme. Extra pixels keep text sharp.
        picture.savefig(image, format="png", dpi=1.5 * PIXELS_PER_INCH, facecolor="white")
        plt.close(picture)
        width = round(picture.get_figwidth() * PIXELS_PER_INCH)
        return image_tag(image.getvalue(), "image/png", alt, width)
    if hasattr(picture, "source"):
        return graph_html(picture.source, _with_node_counts(alt, picture))
    raise TypeError(f"Can't show a {type(picture).__name__}: pass a figure or a graph.")


def _with_node_counts(text: str, picture: Any) -> str:
    return f"{text} {picture!r}" if hasattr(picture, "freed") else text


def inline_html(text: str) -> str:
    """Text as HTML, in which only `backticks` have a meaning."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text, quote=False))


def publish(html: str, text: str) -> None:
    """The text is what nbval compares, and what a terminal shows."""
    display({"text/html": html, "text/plain": text}, raw=True)

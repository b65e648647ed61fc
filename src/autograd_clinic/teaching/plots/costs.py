"""Cost matrices, their assignments, the network that reads them, and the errors of an echo."""

from collections.abc import Mapping
from itertools import cycle, product

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from autograd_clinic.teaching.pictures import BLUE, GREY, add_frame, fixed_figure
from autograd_clinic.teaching.plots import feature_maps as maps


def plot_matrices(costs: Tensor, chosen: Tensor, answers: Mapping[str, Tensor]) -> Figure:
    """Costs beside titled answers, with the chosen pairs framed. All are (rows, columns)."""
    figure = fixed_figure(2.45 * (1 + len(answers)), 2.75)
    margins = {"left": 0.02, "right": 0.98, "bottom": 0.13, "top": 0.89, "wspace": 0.12}
    panels = figure.subplots(1, 1 + len(answers), squeeze=False, gridspec_kw=margins)[0]
    for panel, (title, matrix) in zip(panels, [("costs", costs), *answers.items()], strict=True):
        # Never darker than mid-grey, so that black numbers stay readable.
        panel.imshow(0 * matrix if matrix is costs else matrix, vmin=0, vmax=3)
        panel.set_title(title)
        add_frame(panel)
        for row, column in product(*map(range, matrix.shape)):
            text = f"{matrix[row, column]:.2f}".removesuffix(".00")
            panel.text(column, row, text, ha="center", va="center")
        for row, column in chosen.nonzero().tolist():
            frame = Rectangle((column - 0.45, row - 0.45), 0.9, 0.9, fill=False, ec=BLUE, lw=2)
            panel.add_patch(frame)
    key = Rectangle((0, 0), 1, 1, fill=False, ec=BLUE, lw=2)
    figure.legend([key], ["the cheapest assignment"], loc="lower center", borderaxespad=0)
    return figure


def plot_errors(errors: Mapping[str, Tensor]) -> Figure:
    """A named curve for each run, of its squared error at each position of a chunk."""
    figure = Figure()
    axes = figure.add_subplot(xlabel="position in the chunk", ylabel="squared error")
    for (name, error), style in zip(errors.items(), cycle(["o-", "x--"])):
        axes.plot(range(1, len(error) + 1), error, style, label=name)
    axes.legend()
    return figure


def plot_munkres_net(size: int, hidden: int) -> Figure:
    """The network from top to bottom, unrolled over the pairs of a matrix (size, size)."""
    figure = Figure(figsize=(8.8, 4.5))
    axes = figure.add_subplot(xlim=(-4.1, 6.4), ylim=(6.3, -0.3), aspect=0.8)
    axes.set_axis_off()
    grid = f"N, {size}, {size}"
    _band(axes, 0, f"costs ({grid}, 1)")
    _unrolled_gru(axes, 1, "rows.gru", size, hidden)
    _band(axes, 2.3, f"features ({grid}, {2 * hidden}), then transposed")
    _unrolled_gru(axes, 3.3, "columns.gru", size, hidden)
    _band(axes, 4.6, f"features ({grid}, {2 * hidden}), transposed back")
    _band(axes, 5.3, "head and sigmoid, on each pair", maps.MAP_GREY)
    _band(axes, 6.0, f"probabilities ({grid})")
    for y in (4.6, 5.3):
        _arrow(axes, (2, y + 0.2), (2, y + 0.5), GREY)
    return figure


def _band(axes: Axes, y: float, text: str, colour: str = "white") -> None:
    maps.add_box(axes, (2, y), 4.6, 0.4, colour)
    axes.text(2, y, text, ha="center", va="center")


def _unrolled_gru(axes: Axes, y: float, name: str, size: int, hidden: int) -> None:
    """A box for each pair in the order of reading, beside a small matrix with that order."""
    by_rows = name.startswith("rows")
    for x, pair in {0: (1, 1), 1: (1, 2), 2: (1, 3), 4: (size, size)}.items():
        maps.add_box(axes, (x, y), 0.6, 0.7)
        text = f"GRU\n{pair if by_rows else pair[::-1]}"
        maps.add_text(axes, (x, y), text)
        _arrow(axes, (x, y - 0.8), (x, y - 0.35), GREY)
        _arrow(axes, (x, y + 0.35), (x, y + 1.1), GREY)
    axes.text(3, y, "…", ha="center", va="center")

    for x in range(-1, 5):
        _arrow(axes, (x + 0.3, y), (x + 0.7, y), BLUE)
    for place, word in [(-1.5, "initial"), (5.5, "last")]:
        text = f"{word} hidden\nstate (4, N, {hidden})"
        axes.text(place, y, text, ha="center", va="center", color=BLUE)

    axes.text(-3.3, y - 0.6, name, ha="center", va="bottom", weight="bold")
    matrix = axes.inset_axes((-3.8, y - 0.5, 1.0, 1.25), transform=axes.transData)
    matrix.set(xlim=(0, size), ylim=(size, 0))
    add_frame(matrix)
    for line in range(size):
        start, end = (0.3, line + 0.5), (size - 0.3, line + 0.5)
        _arrow(matrix, *((start, end) if by_rows else (start[::-1], end[::-1])), GREY)


def _arrow(axes: Axes, start: maps.Point, end: maps.Point, colour: str) -> None:
    maps.add_arrow(axes, start, end, colour=colour, width=1.8 if colour == BLUE else 1)

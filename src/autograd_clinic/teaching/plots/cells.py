"""Lesson 14's photographs, and the pixels on which a prediction depends."""

from pathlib import Path
from xml.etree import ElementTree

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image
from torch import Tensor

from autograd_clinic.detection.objects import Detections
from autograd_clinic.teaching.pictures import BLUE, GREEN, ORANGE, add_frame, fixed_figure
from autograd_clinic.teaching.plots.scenes import add_boxes

# In the order of the script's classes: the name in the files, our word, and the colour.
_KINDS = (
    ("RBC", "red cell", ORANGE),
    ("WBC", "white cell", BLUE),
    ("Platelets", "platelet", GREEN),
)
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def held_out_names(folder: Path) -> list[str]:
    return (folder / "BCCD/ImageSets/Main/test.txt").read_text("utf-8-sig").split()


def plot_photo(
    folder: Path, name: str, found: Detections | None = None, min_score: float = 0.3
) -> Figure:
    """A labelled photograph, beside the plain one or what was found, whose boxes go from 0 to 1."""
    figure = fixed_figure(8.4, 3.6)
    margins = {"left": 0.01, "right": 0.99, "bottom": 0.1, "top": 0.92, "wspace": 0.03}
    left, right = figure.subplots(1, 2, gridspec_kw=margins)
    with Image.open(folder / f"BCCD/JPEGImages/{name}.jpg") as photo:
        size = torch.tensor(photo.size * 2)
        for panel in (left, right):
            panel.imshow(photo.reduce(2), extent=(0, photo.width, photo.height, 0))
            add_frame(panel)
    cells = list(ElementTree.parse(folder / f"BCCD/Annotations/{name}.xml").iter("object"))
    boxes = [[float(cell.findtext(f"bndbox/{tag}", "")) for tag in _CORNERS] for cell in cells]
    labels = [[kind[0] for kind in _KINDS].index(cell.findtext("name", "")) for cell in cells]
    _add_cells(left if found else right, torch.tensor(boxes).view(-1, 4), torch.tensor(labels))
    if found:
        likely = found.scores > min_score
        _add_cells(right, found.boxes[likely] * size, found.labels[likely])
    titles = ("labelled", f"found, with a score over {min_score}") if found else (name, "labelled")
    left.set_title(titles[0])
    right.set_title(titles[1])
    legend = [Patch(fill=False, ec=colour, lw=1.5, label=word) for _, word, colour in _KINDS]
    figure.legend(handles=legend, loc="lower center", ncols=len(legend))
    return figure


def _add_cells(panel: Axes, boxes: Tensor, labels: Tensor) -> None:
    for label, (_, word, colour) in enumerate(_KINDS):
        own = boxes[labels == label]
        # The red cells are too many to caption.
        add_boxes(panel, own, [word] * len(own) if label else [], colour)


def plot_influence(gradients: dict[tuple[int, int], Tensor], grid: int) -> Figure:
    """For each row and column of a grid, a gradient with respect to an image (3, side, side)."""
    figure = fixed_figure(2.7 * len(gradients), 3.1)
    margins = {"left": 0.01, "right": 0.99, "bottom": 0.11, "top": 0.91, "wspace": 0.06}
    panels = figure.subplots(1, len(gradients), squeeze=False, gridspec_kw=margins)[0]
    for panel, ((row, column), gradient) in zip(panels, gradients.items(), strict=True):
        panel.imshow(gradient.abs().sum(dim=0).cpu(), vmin=0, extent=(0, grid, grid, 0))
        add_boxes(panel, torch.tensor([[column, row, column + 1, row + 1]]), colour=ORANGE)
        panel.set_title(f"row {row}, column {column}")
        add_frame(panel)
    legend = [
        Patch(fill=False, ec=ORANGE, lw=1.5, label="the grid cell that predicts"),
        Patch(color="#444444", label="pixels on which its prediction depends"),
    ]
    figure.legend(handles=legend, loc="lower center", ncols=2)
    return figure

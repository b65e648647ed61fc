"""YOLOv3's layers and targets, a write into a head's output, and the gradient scaler at work."""

from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from autograd_clinic.models.yolov3 import OBJECT, YoloV3
from autograd_clinic.teaching.pictures import BLUE, GREY, ORANGE, RED
from autograd_clinic.teaching.plots import feature_maps as maps
from autograd_clinic.teaching.plots.scenes import add_boxes, add_grid, scene_panels


def plot_targets(image: Tensor, truth: tuple[Tensor, Tensor], targets: Sequence[Tensor]) -> Figure:
    """An image (1, H, W) on each grid, with the cells where a target (3, S, S, 6) has an object."""
    titles = [f"{target.shape[1]}×{target.shape[1]} cells" for target in targets]
    panels = scene_panels([image] * len(targets), titles)
    for panel, target in zip(panels, targets, strict=True):
        add_grid(panel, target.shape[1])
        add_boxes(panel, truth[0], truth[1].tolist())
        side = image.shape[2] / target.shape[1]
        for row, column in (target[..., 0] == OBJECT).any(dim=0).nonzero().tolist():
            panel.add_patch(
                Rectangle((column * side, row * side), side, side, fc=ORANGE, alpha=0.6)
            )
    return panels[0].figure  # type: ignore[return-value]


def plot_write(before: Tensor, after: Tensor) -> Figure:
    """One image's maps (C, S, S) before and after a write: a column for each channel."""
    before, after = (x.detach().flatten(1).T for x in (before, after))
    figure = Figure(figsize=(7.0, 3.9))
    top, bottom = figure.subplots(2, 1, sharex=True)
    for panel, values, title in [(top, before, "as saved"), (bottom, after, "after the loss")]:
        panel.imshow(values, vmin=0, vmax=2, aspect="auto")
        panel.set(yticks=[], ylabel="cell", title=title)
        panel.spines[:].set(visible=True, color=GREY)
    changed = (before != after).any(dim=0).nonzero()[:, 0].tolist()
    for channel in changed:
        bottom.axvspan(channel - 0.5, channel + 0.5, fill=False, ec=RED, lw=2)
    bottom.set_title("red frames: overwritten", loc="right", color=RED)
    bottom.set(xlabel="channel", xticks=range(0, before.shape[1], 5))
    return figure


def plot_scales(scales: Sequence[float], updated: Sequence[bool]) -> Figure:
    """The scale that each step used, and whether the step changed the weights."""
    figure = Figure()
    axes = figure.add_subplot(xlabel="step", ylabel="scale")
    steps = range(1, len(scales) + 1)
    axes.plot(steps, scales, color=GREY, linewidth=1)
    for wanted, style, colour, word in [
        (False, "x", ORANGE, "skipped"),
        (True, "o", BLUE, "taken"),
    ]:
        chosen = [index for index, moved in enumerate(updated) if moved == wanted]
        points = [steps[index] for index in chosen], [scales[index] for index in chosen]
        axes.plot(*points, style, color=colour, mew=2, label=f"update {word}")
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set_xticks(steps)
    axes.legend()
    return figure


def plot_yolov3(model: YoloV3) -> Figure:
    """The backbone downwards, a neck and a head for each grid, and the routes back up."""
    shapes = maps.output_shapes(model, torch.zeros(1, model.channels, 64, 64))
    shapes["image"] = (model.channels, 64, 64)
    figure, axes = maps.canvas(9.0, 4.9)
    backbone, join, neck, head, output = 2.0, 3.35, 4.75, 6.45, 7.65

    names = ["image", "backbone.stem", *(f"backbone.stages.{i}" for i in range(4))]
    heights = [4.65, 4.2, 3.75, 3.15, 1.85, 0.55]
    for name, y, above in zip(names, heights, [0, *heights], strict=False):
        width = 1.4 * (shapes[name][1] / 64) ** 0.7
        maps.add_box(axes, (backbone, y), width, 0.2)
        label = f"{name}\n{maps.shape_text(shapes[name])}"
        maps.add_text(axes, (backbone - width / 2 - 0.08, y), label, ha="right")
        if above:
            maps.add_arrow(axes, (backbone, above - 0.1), (backbone, y + 0.1))

    for index, grid in enumerate(["coarse", "middle", "fine"]):
        y, shape = heights[-1 - index], shapes[f"heads.{index}"]
        start = backbone + 0.7 * (shape[1] / 64) ** 0.7
        maps.add_arrow(axes, (start, y), (neck - 0.55, y))
        maps.add_box(axes, (neck, y), 1.1, 0.46)
        maps.add_text(axes, (neck, y), f"{grid}_neck\n{maps.shape_text(shapes[f'{grid}_neck'])}")
        maps.add_arrow(axes, (neck + 0.55, y), (head - 0.38, y))
        maps.add_box(axes, (head, y), 0.76, 0.46)
        maps.add_text(axes, (head, y), f"heads.{index}")
        maps.add_arrow(axes, (head + 0.38, y), (output - 0.42, y))
        maps.add_cells(axes, (output, y), 0.84, shape[1])
        label = f"{grid} grid\n{maps.shape_text(shape[1:3])} cells"
        maps.add_text(axes, (output + 0.5, y), label, ha="left")
        if grid != "fine":
            above = heights[-2 - index]
            path = (neck, y + 0.23), (neck, y + 0.5), (join, y + 0.5), (join, above - 0.12)
            maps.add_arrow(axes, *path, colour=BLUE, width=1.6)
            label = f"{grid}_route\nupsamples to {maps.shape_text(shapes[f'{grid}_route'])}"
            maps.add_text(axes, (join + 0.1, y + 0.72), label, ha="left", color=BLUE)
            frame = {"boxstyle": "round", "fc": maps.PALE_BLUE, "ec": BLUE}
            maps.add_text(axes, (join, above), "torch.cat", bbox=frame, zorder=4)

    anchors, *_, numbers = shapes["heads.0"]
    note = f"In each cell: {anchors} anchors,\nwith {numbers} numbers each"
    maps.add_text(axes, (output, 3.9), note)
    maps.add_text(axes, (8.9, 4.7), "Shapes are channels×height×width.", ha="right", style="italic")
    return figure

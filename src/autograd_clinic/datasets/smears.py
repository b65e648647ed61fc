"""Draws blood smears in BCCD's layout, for lesson 14's check and for the tests."""

import random
from pathlib import Path

from PIL import Image, ImageDraw

SIZE = (640, 480)
BACKGROUND = (215, 205, 195)
# Each kind's colour, and its side as a share of the picture's.
KINDS = {
    "RBC": ((190, 110, 110), 0.18),
    "WBC": ((90, 60, 170), 0.33),
    "Platelets": ((130, 60, 130), 0.08),
}


def write_smears(folder: Path, train: int, test: int, flawed: int = 0) -> Path:
    """Fills `folder/BCCD`. The first `flawed` pictures also have a box with no area, as two of
    BCCD's do. Each picture has one cell of each kind, on a plain background."""
    root, numbers = folder / "BCCD", random.Random(0)
    for part in ("Annotations", "ImageSets/Main", "JPEGImages"):
        (root / part).mkdir(parents=True)
    names = [f"smear_{index:03}" for index in range(train + test)]
    (root / "ImageSets/Main/trainval.txt").write_text("\n".join(names[:train]))
    (root / "ImageSets/Main/test.txt").write_text("\n".join(names[train:]))
    for index, name in enumerate(names):
        picture, cells = Image.new("RGB", SIZE, BACKGROUND), []
        for kind, (colour, share) in KINDS.items():
            corner = [numbers.uniform(0, 1 - share) * side for side in SIZE]
            far_corner = [start + share * side for start, side in zip(corner, SIZE, strict=True)]
            box = [round(value) for value in (*corner, *far_corner)]
            ImageDraw.Draw(picture).ellipse(box, colour)
            cells.append(_cell_xml(kind, box))
        if index < flawed:
            cells.insert(1, _cell_xml("RBC", [200, 140, 200, 140]))
        picture.save(root / f"JPEGImages/{name}.jpg", quality=90)
        size = f"<size><width>{SIZE[0]}</width><height>{SIZE[1]}</height></size>"
        xml = f"<annotation>{size}{''.join(cells)}</annotation>"
        (root / f"Annotations/{name}.xml").write_text(xml)
    return folder


def _cell_xml(kind: str, box: list[int]) -> str:
    sides = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in sides)
    return f"<object><name>{kind}</name><bndbox>{corners}</bndbox></object>"

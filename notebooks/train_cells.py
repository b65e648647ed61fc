"""YOLOv3 for blood cells. Usage: python train_cells.py [--epochs N] [--full]"""

import argparse
import os
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

from autograd_clinic.datasets.bccd import bccd_folder
from autograd_clinic.detection.boxes import shape_iou, to_centres
from autograd_clinic.detection.metrics import mean_average_precision
from autograd_clinic.detection.objects import Objects
from autograd_clinic.devices import choose_device
from autograd_clinic.models.yolov3 import DARKNET_53, SMALL_DARKNET, detect

CLASSES = ["RBC", "WBC", "Platelets"]
CORNERS = ["xmin", "ymin", "xmax", "ymax"]
# from k-means, in % of the image
WIDTHS, HEIGHTS = [6, 16, 12, 15, 18, 16, 20, 29, 36], [8, 15, 22, 19, 20, 23, 25, 33, 44]
ANCHORS = torch.tensor([WIDTHS, HEIGHTS]).T / 100


class Cells(Dataset):
    def __init__(self, root, split, side, grids, flip):
        self.grids, self.flip, self.images, self.objects = grids, flip, [], []
        names = (root / f"ImageSets/Main/{split}.txt").read_text("utf-8-sig").split()
        for name in names:  # small enough to keep in RAM
            with Image.open(root / f"JPEGImages/{name}.jpg") as photo:
                size = torch.tensor(photo.size * 2)
                photo.draft("RGB", (side, side))
                pixels = np.array(photo.convert("RGB").resize((side, side)))
            boxes, labels = [], []
            for cell in ElementTree.parse(root / f"Annotations/{name}.xml").iter("object"):
                x1, y1, x2, y2 = [float(cell.findtext(f"bndbox/{k}")) for k in CORNERS]
                boxes.append([x1, y1, x2, y2])
                labels.append(CLASSES.index(cell.findtext("name")))
            self.images.append(torch.from_numpy(pixels).permute(2, 0, 1))
            self.objects.append((torch.tensor(boxes).view(-1, 4) / size, torch.tensor(labels)))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, i):
        image, (boxes, labels) = self.images[i] / 128 - 1, self.objects[i]
        boxes = to_centres(boxes)
        for axis in (0, 1):
            if self.flip and torch.rand(()) < 0.5:
                image, boxes[:, axis] = image.flip(2 - axis), 1 - boxes[:, axis]
        fit = shape_iou(boxes[:, 2:], ANCHORS)
        chosen = (fit > 0.6) | (torch.arange(9) == fit.argmax(dim=1, keepdim=True))
        targets = []  # for each grid (3, S, S, 6): object, x, y, log w, log h, class
        for grid, first in zip(self.grids, (6, 3, 0)):
            box, slot = chosen[:, first : first + 3].nonzero(as_tuple=True)
            xy, wh = boxes[box, :2] * grid, boxes[box, 2:] / ANCHORS[first + slot]
            column, row = xy.long().clamp(max=grid - 1).T
            target = torch.zeros(3, grid, grid, 6)
            values = [torch.ones(len(box)), xy.frac(), wh.log(), labels[box]]
            target[slot, row, column] = torch.column_stack(values)
            targets.append(target)
        return image, targets


class Conv(nn.Module):
    def __init__(self, c_in, c_out, kernel=3, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(c_in, c_out, kernel, stride, kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(c_out)
        self.act = nn.LeakyReLU(0.1, inplace=True)

    def forward(self, x):
        return self.act(self.conv(x))


class Residual(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.body = nn.Sequential(Conv(c, c // 2, 1), Conv(c // 2, c))

    def forward(self, x):
        return x + self.body(x)


class Head(nn.Module):
    def __init__(self, c_in, c, repeats):
        super().__init__()
        more = [Conv(*sizes) for sizes in [(c // 2, c, 3), (c, c // 2, 1)] * repeats]
        self.neck = nn.Sequential(Conv(c_in, c // 2, 1), *more)
        self.hidden = Conv(c // 2, c)
        self.predict = nn.Conv2d(c, 3 * 8, 1)  # per anchor: object, x, y, w, h, 3 classes
        nn.init.constant_(self.predict.bias[::8], -4.6)

    def forward(self, x):
        x = self.neck(x)
        out = self.predict(self.hidden(x))
        n, _, rows, columns = out.shape
        return x, out.reshape(n, 3, rows, columns, 8)


class Detector(nn.Module):
    def __init__(self, config, repeats):
        super().__init__()
        width = config[0][0] // 2
        stages, self.maps = [Conv(3, width)], []
        for c, blocks in config:
            residuals = [Residual(c) for _ in range(blocks)]
            stages.append(nn.Sequential(Conv(width, c, 3, 2), *residuals))
            width = c
        self.backbone = nn.Sequential(*stages)
        for stage in stages[-3:-1]:
            stage.register_forward_hook(lambda _, x, out: self.maps.append(out))
        fine, middle, coarse = [c for c, _ in config[-3:]]
        sizes = [(coarse, coarse), (coarse // 4 + middle, middle), (middle // 4 + fine, fine)]
        self.heads = nn.ModuleList(Head(*pair, repeats) for pair in sizes)
        self.routes = nn.ModuleList(Conv(c // 2, c // 4, 1) for c in (coarse, middle))

    def forward(self, images):
        x, out = self.heads[0](self.backbone(images))
        outputs = [out]
        for i in range(2):
            x = F.interpolate(self.routes[i](x), scale_factor=2)
            x, out = self.heads[i + 1](torch.cat([x, self.maps[1 - i]], dim=1))
            outputs.append(out)
        return outputs


def grid_loss(output, target):
    output, has_object = output.float(), target[..., 0] == 1
    found, wanted = output[has_object], target[has_object]
    box = torch.cat([found[:, 1:3].sigmoid(), found[:, 3:5]], dim=1)
    loss = 2 * F.mse_loss(box, wanted[:, 1:5], reduction="sum")
    loss += F.cross_entropy(found[:, 5:], wanted[:, 5].long(), reduction="sum")
    loss += F.binary_cross_entropy_with_logits(output[..., 0], target[..., 0], reduction="sum")
    return loss / len(output)


@torch.no_grad()
def validate(model, data, device):
    model.eval()
    found = []
    for images, _ in DataLoader(data, batch_size=8):
        found += detect([out.cpu() for out in model(images.to(device))], ANCHORS, side=1)
    return found, mean_average_precision(found, Objects.from_images(data.objects))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder that holds BCCD/")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--full", action="store_true", help="Darknet-53 at 416 px, for a GPU")
    args = parser.parse_args()

    torch.manual_seed(0)
    root, device = (args.data or bccd_folder()) / "BCCD", choose_device(args.device)
    config, repeats, side, lr = SMALL_DARKNET, 0, 96, 8e-3
    if args.full:
        config, repeats, side, lr = DARKNET_53, 2, 416, 1e-3
    grids = [side // 2 ** len(config) * k for k in (1, 2, 4)]
    amp, accumulate = device.type == "cuda", 2
    workers = 2 if amp and os.name != "nt" else 0
    train = Cells(root, "trainval", side, grids, flip=True)
    test = Cells(root, "test", side, grids, flip=False)
    loader = DataLoader(train, 4, shuffle=True, drop_last=True, num_workers=workers)

    model = Detector(config, repeats).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    updates = args.epochs * len(loader) // accumulate
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, updates, pct_start=0.15)
    scaler = torch.amp.GradScaler(device.type, enabled=amp)
    print(f"{side} px, {'float16 with a scaler' if amp else 'float32'}, {workers} workers")

    seen, smoothed, started = 0, 0.0, time.time()
    for epoch in range(1, args.epochs + 1):
        model.train()
        for images, targets in loader:
            with torch.autocast(device.type, torch.float16, enabled=amp):
                outputs = model(images.to(device))
            loss = sum(grid_loss(out, t.to(device)) for out, t in zip(outputs, targets))
            scaler.scale(loss / accumulate).backward()
            seen += 1
            if seen % accumulate == 0:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 10.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                schedule.step()
            smoothed += (loss - smoothed) / min(seen, 50)
        ram, took = psutil.Process().memory_info().rss / 1e6, time.time() - started
        print(f"epoch {epoch:2}  loss {smoothed:7.2f}  RAM {ram:.1f} MB  {took:.1f} s")
    found, score = validate(model, test, device)
    print(f"mAP {score:.3f}")

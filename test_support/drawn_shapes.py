"""A data set of drawn shapes in YOLO's format, and a tiny YOLO that learns it in a few steps. It needs ultralytics."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image, ImageDraw

LABELS = ["disc", "box", "triangle"]
# The model's input has this side, and the photos have these widths and heights.
SIDE = 96
SIZES = [(160, 120), (120, 160), (128, 128), (200, 112), (96, 72)]
_COLOURS = np.array([(220, 50, 50), (50, 200, 60), (60, 80, 230)])
_STEPS, _BATCH, _TRAINING_PHOTOS = 250, 16, 256
_ARCHITECTURE = {
    "nc": len(LABELS),
    "backbone": [
        [-1, 1, "Conv", [8, 3, 2]],
        [-1, 1, "Conv", [16, 3, 2]],
        [-1, 1, "Conv", [32, 3, 2]],
        [-1, 1, "C2f", [32, True]],
        [-1, 1, "Conv", [32, 3, 2]],
        [-1, 1, "SPPF", [32, 5]],
    ],
    "head": [
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, 3], 1, "Concat", [1]],
        [-1, 1, "Conv", [32, 1, 1]],
        [[8, 5], 1, "Detect", ["nc"]],
    ],
}


@dataclass(frozen=True)
class Trained:
    """`weights` is a best.pt. `folder` has data.yaml, and images/ and labels/ with the parts train and val."""

    weights: Path
    folder: Path

    def list_photos(self, part="val"):
        return sorted((self.folder / "images" / part).iterdir())


def draw(width, height, seed=0):
    """Return a photo, and for each of its shapes the label's number and xmin, ymin, xmax and ymax."""
    generator = np.random.default_rng(seed)
    ground = generator.integers(70, 170, size=(4, 4, 1)) + generator.integers(-15, 15, size=(4, 4, 3))
    image = Image.fromarray(ground.astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)
    pen, shapes = ImageDraw.Draw(image), []
    for _ in range(4):
        sides = np.minimum(generator.uniform(0.16, 0.36, 2) * max(width, height), (width - 1, height - 1)).astype(int)
        left, top = (int(generator.integers(room)) for room in (width, height) - sides)
        right, bottom = left + int(sides[0]), top + int(sides[1])
        if any(left < other[3] and other[1] < right and top < other[4] and other[2] < bottom for other in shapes):
            continue
        label = int(generator.integers(len(LABELS)))
        colour = tuple((_COLOURS[label] + generator.integers(-25, 25, 3)).tolist())
        if LABELS[label] == "triangle":
            pen.polygon([(left, bottom - 1), (right - 1, bottom - 1), ((left + right) // 2, top)], colour)
        else:
            (pen.ellipse if LABELS[label] == "disc" else pen.rectangle)((left, top, right - 1, bottom - 1), colour)
        shapes.append((label, left, top, right, bottom))
    return image, shapes


def write_data_set(folder, train=32, val=60):
    """Write that number of photos for each part, with their labels, and return the path of data.yaml."""
    for part, seeds in {"train": range(train), "val": range(10_000, 10_000 + val)}.items():
        for kind in ("images", "labels"):
            (folder / kind / part).mkdir(parents=True)
        for seed in seeds:
            image, shapes = draw(*SIZES[seed % len(SIZES)], seed)
            image.save(folder / "images" / part / f"{seed:05}.png")
            lines = [" ".join(map(str, [label, *_as_shares(box, image.size)])) + "\n" for label, *box in shapes]
            (folder / "labels" / part / f"{seed:05}.txt").write_text("".join(lines))
    data = {"path": str(folder), "train": "images/train", "val": "images/val", "names": dict(enumerate(LABELS))}
    (folder / "data.yaml").write_text(yaml.safe_dump(data))
    return folder / "data.yaml"


@cache
def train_yolo():
    """Return the data set and a YOLO that has learnt it. Both are made once in a process."""
    folder = Path(_scratch().name)
    write_data_set(folder / "shapes")
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(0)
        model = _train()
    # This is the form in which ultralytics' trainer saves a model.
    torch.save({"model": model.half(), "train_args": {"task": "detect", "imgsz": SIDE}}, folder / "best.pt")
    return Trained(folder / "best.pt", folder / "shapes")


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="drawn-shapes-")


def _as_shares(box, size):
    left, top, right, bottom = np.array(box) / np.tile(size, 2)
    return [round(float(x), 6) for x in ((left + right) / 2, (top + bottom) / 2, right - left, bottom - top)]


def _draw_letterboxed(seed):
    width, height = (round(side * SIDE / max(SIZES[seed % len(SIZES)])) for side in SIZES[seed % len(SIZES)])
    (image, shapes), canvas = draw(width, height, seed), Image.new("RGB", (SIDE, SIDE), (114,) * 3)
    corner = np.random.default_rng(seed).integers((SIDE - width + 1, SIDE - height + 1))
    canvas.paste(image, tuple(corner.tolist()))
    rows = [[label, *_as_shares(box + np.tile(corner, 2), canvas.size)] for label, *box in shapes]
    return torch.from_numpy(np.array(canvas)).permute(2, 0, 1) / 255, torch.tensor(rows)


def _train():
    """Use ultralytics' model and loss in a plain loop. Its trainer takes far longer, and looks for fonts."""
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel(dict(_ARCHITECTURE), verbose=False).train()
    model.names, model.args = dict(enumerate(LABELS)), get_cfg()
    photos = [_draw_letterboxed(seed) for seed in range(_TRAINING_PHOTOS)]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=_STEPS, pct_start=0.15)
    for _ in range(_STEPS):
        images, targets = zip(*(photos[number] for number in torch.randint(len(photos), [_BATCH])), strict=True)
        rows, owners = torch.cat(targets), torch.cat([torch.full([len(one)], n) for n, one in enumerate(targets)])
        batch = {"img": torch.stack(images), "batch_idx": owners, "cls": rows[:, :1], "bboxes": rows[:, 1:]}
        optimizer.zero_grad()
        model.loss(batch)[0].sum().backward()
        optimizer.step()
        schedule.step()
    model.criterion = None
    return model.eval().requires_grad_(False)

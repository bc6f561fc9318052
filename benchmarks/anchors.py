"""How long it takes to choose among the 8,400 anchors of a YOLO at 640 pixels, as a ratio to PyTorch on one thread.

python anchors.py
"""

import statistics
import time

import torch
from torch import nn
from torchvision import ops
from ultralytics.utils.nms import non_max_suppression

import lowerkit

ANCHORS, CLASSES, ROUNDS = 8400, 80, 40
# Each scene has a number of objects, and a number of anchors that are above the threshold for each of them.
SCENES = [(0, 0), (10, 10), (50, 20), (200, 42)]


class WithTorchvision(nn.Module):
    def forward(self, prediction):
        rows = prediction[0].T
        scores, labels = rows[:, 4:].max(1)
        is_likely = scores > 0.25
        boxes = ops.box_convert(rows[is_likely, :4], "cxcywh", "xyxy")
        scores, labels = scores[is_likely], labels[is_likely]
        kept = ops.nms(boxes + labels[:, None] * 4096, scores, 0.45)[:300]
        return boxes[kept], scores[kept], labels[kept]


class WithUltralytics(nn.Module):
    def forward(self, prediction):
        return non_max_suppression(prediction, 0.25, 0.45, max_time_img=1e6)[0]


class OnlySuppression(nn.Module):
    """Every anchor takes part, whatever its score, and all that are kept are returned."""

    def forward(self, prediction):
        return ops.nms(ops.box_convert(prediction[0, :4].T, "cxcywh", "xyxy"), prediction[0, 4], 0.45)


class Idle(nn.Module):
    """A call to this takes the time in which the runtime copies the input. Behind a network, there is no such copy."""

    def forward(self, prediction):
        return prediction.flatten()[:1] + 1


MODELS = {"torchvision": WithTorchvision(), "ultralytics": WithUltralytics(), "torchvision, alone": OnlySuppression()}


def draw(objects, anchors_each):
    """Return what a detector's head gives. The anchors of one object have its class, and boxes near its own."""
    rows = torch.cat(
        [torch.rand(ANCHORS, 2) * 640, 20 + torch.rand(ANCHORS, 2) * 180, torch.rand(ANCHORS, CLASSES) / 9], 1
    )
    for anchors in torch.randperm(ANCHORS)[: objects * anchors_each].view(objects, anchors_each):
        box = rows[anchors[0], :4].clone()
        rows[anchors, :4] = box + torch.randn(anchors_each, 4) * box[2:].repeat(2) * 0.08
        rows[anchors, 4 + torch.randint(CLASSES, ())] = 0.3 + torch.rand(anchors_each) * 0.7
    return rows.T[None].contiguous()


def milliseconds(functions, x):
    """Return the median CPU time of each function. They take turns."""
    times = [[] for _ in functions]
    for _ in range(ROUNDS):
        for function, its_times in zip(functions, times, strict=True):
            start = time.process_time()
            function(x)
            its_times.append(time.process_time() - start)
    return [statistics.median(its_times) * 1e3 for its_times in times]


@torch.no_grad()
def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("| NMS of | anchors above the threshold | lowerkit, ms | of that, the call | PyTorch, ms | ratio |")
    print("|---|---:|---:|---:|---:|---:|")
    idle = lowerkit.load(lowerkit.lower(Idle().eval(), draw(0, 0)).buffer, threads=1)
    for name, model in MODELS.items():
        runner = lowerkit.load(lowerkit.lower(model.eval(), draw(10, 10)).buffer, threads=1)
        for objects, anchors_each in SCENES[-1:] if isinstance(model, OnlySuppression) else SCENES:
            x = draw(objects, anchors_each)
            torch.testing.assert_close(runner(x), model(x))
            ours, call, theirs = milliseconds([runner, idle, model], x)
            figures = " | ".join(f"{figure:.2f}" for figure in (ours, call, theirs, ours / theirs))
            print(f"| {name} | {objects * anchors_each} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

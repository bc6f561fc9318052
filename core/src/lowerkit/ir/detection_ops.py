"""The ops that stand for the Python loops of detectors. Their rewrites are in `passes.decompositions`."""

import sys

import torch
from torch import Tensor
from torch.nn import functional as F


@torch.library.custom_op("lowerkit::batched_nms", mutates_args=())
def _batched_nms(boxes: Tensor, scores: Tensor, threshold: float, classes: Tensor) -> Tensor:
    library = sys.modules["torchvision.ops.boxes"]  # Only a model that has called it has this op.
    kept: Tensor = library.batched_nms(boxes, scores, classes, threshold)
    return kept


@_batched_nms.register_fake
def _make_kept(boxes: Tensor, *_others: object) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@torch.library.custom_op("lowerkit::find_peaks", mutates_args=())
def _find_peaks(maps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    heights, places = _make_peaks(maps, sizes)
    for index, size in enumerate(sizes.tolist()):
        resized = F.interpolate(maps[index, :, None], size, mode="bicubic")
        heights[index], places[index] = resized.flatten(1).max(1)
    return heights, places


@_find_peaks.register_fake
def _make_peaks(maps: Tensor, _sizes: Tensor) -> tuple[Tensor, Tensor]:
    return maps.new_empty(maps.shape[:2]), maps.new_empty(maps.shape[:2], dtype=torch.int64)


# This is torchvision's `batched_nms`. Among more than 1,000 boxes, it leaves open the order of those with equal scores.
BATCHED_NMS = torch.ops.lowerkit.batched_nms.default
# This takes heat maps of [boxes, points, height, width], and a height and a width for each box. It gives the largest
# value of each map and its flat place, once the map has been resized bicubically to the size of its box.
FIND_PEAKS = torch.ops.lowerkit.find_peaks.default

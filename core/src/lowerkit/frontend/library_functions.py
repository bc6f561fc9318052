"""Other ways to write the functions of vision libraries that loop over boxes in Python, which no trace can follow.

They are plain Python functions, so no mode of torch sees them, and a model may have imported one under any name. So
each gets other code while a trace lasts. That makes a difference only for fake tensors.
"""

import importlib
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from lowerkit import ir
from lowerkit.ir.detection_ops import BATCHED_NMS, FIND_PEAKS
from lowerkit.upstream.pytorch import is_fake

_ROI_HEADS = "torchvision.models.detection.roi_heads"


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    kept: Tensor = BATCHED_NMS(boxes, scores, iou_threshold, idxs)
    return kept


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Ultralytics has its own loop, so as not to import torchvision, on which it depends."""
    kept: Tensor = importlib.import_module("torchvision").ops.nms(boxes, scores, iou_threshold)
    return kept


def paste_masks_in_image(masks: Tensor, boxes: Tensor, img_shape: tuple[int, int], padding: int = 1) -> Tensor:
    """Resize each mask to its box, and put it there, by one matrix for the rows and one for the columns."""
    library = sys.modules[_ROI_HEADS]
    masks, scale = library.expand_masks(masks, padding=padding)
    corners = library.expand_boxes(boxes, scale).long().to(masks.dtype)
    rows = _spread(masks.shape[2], corners[:, 1], corners[:, 3], img_shape[0])
    columns = _spread(masks.shape[3], corners[:, 0], corners[:, 2], img_shape[1])
    return (rows.mT @ masks[:, 0] @ columns).unsqueeze(1)


def _spread(length: int, first: Tensor, last: Tensor, pixels: int) -> Tensor:
    """Return the [boxes, length, pixels] weights that resize a line bilinearly to the pixels from first to last."""
    size = (last - first + 1).view(-1, 1, 1)
    offsets = torch.arange(pixels, dtype=first.dtype) - first.view(-1, 1, 1)
    is_inside = torch.minimum(offsets + 1, size - offsets).clamp(0, 1)
    centres = (length / size.clamp(min=1) * (offsets + 0.5) - 0.5).clamp(0, length - 1)
    return (is_inside - (centres - torch.arange(length, dtype=first.dtype).unsqueeze(1)).abs()).clamp(min=0)


def heatmaps_to_keypoints(maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    """Return where each map peaks within its box, and its value there."""
    sides = (rois[:, 2:] - rois[:, :2]).clamp(min=1)
    pixels = sides.ceil()
    scores, places = FIND_PEAKS(maps, pixels.long().flip(1))
    width = pixels[:, :1].long()
    found = torch.stack([places % width, places // width], -1).float()
    points = (found + 0.5) * (sides / pixels).unsqueeze(1) + rois[:, None, :2]
    return torch.cat([points, torch.ones_like(points[..., :1])], -1).float(), scores.float()


_SUBSTITUTES: dict[tuple[str, str], Callable[..., Any]] = {
    ("torchvision.ops.boxes", "batched_nms"): batched_nms,
    (_ROI_HEADS, "paste_masks_in_image"): paste_masks_in_image,
    (_ROI_HEADS, "heatmaps_to_keypoints"): heatmaps_to_keypoints,
    ("ultralytics.utils.nms", "TorchNMS.nms"): nms,
}


@contextmanager
def library_functions_substituted() -> Iterator[None]:
    """In this block, trace the substitute of each function whose module has been imported."""
    with ExitStack() as stack:
        for (module, name), substitute in _SUBSTITUTES.items():
            try:
                function = operator.attrgetter(name)(sys.modules.get(module))
            except AttributeError:
                continue
            if isinstance(function, FunctionType) and not function.__closure__:
                stack.enter_context(_redirected(function, substitute))
        yield


@contextmanager
def _redirected(function: FunctionType, substitute: Callable[..., Any]) -> Iterator[None]:
    """Have the function call the substitute for fake tensors, and its own code for real ones."""
    code, keywords = function.__code__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__ = keywords

    def choose(*args: Any, **kwargs: Any) -> Any:
        is_traced = torch.compiler.is_dynamo_compiling() or any(map(is_fake, ir.tensors((args, kwargs))))
        return (substitute if is_traced else original)(*args, **kwargs)

    function.__code__, function.__kwdefaults__ = _pass_on.__code__, {"_callee": choose}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, keywords


def _pass_on(*args: Any, _callee: Callable[..., Any], **kwargs: Any) -> Any:
    """This code runs with the globals of another module, so it reads none."""
    return _callee(*args, **kwargs)

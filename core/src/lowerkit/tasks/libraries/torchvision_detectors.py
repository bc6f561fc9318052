"""The detectors of torchvision. A program runs their layers, and leaves the choice of boxes to the task's `run`.

Their own `forward` is the reference. It has a fixed threshold, and selects label by label with sizes from data.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lowerkit.errors import LowerkitError
from lowerkit.tasks.libraries import description as reading
from lowerkit.tasks.libraries.description import DETECTION, ModelDescription
from lowerkit.tasks.media.images import make_pixels, read_image
from lowerkit.tasks.networks import Network
from lowerkit.tasks.preparation.geometry import Framing, Geometry, Scaling, Stretch, for_each_edge
from lowerkit.tasks.preparation.image_input import ImageInput
from lowerkit.tasks.preparation.resizing import Resize

_FAMILIES = ("SSD", "RetinaNet", "FCOS", "GeneralizedRCNN")
# An R-CNN drops a box with a shorter side than this, in pixels.
_LEAST_SIDE = 0.01


@dataclass(frozen=True)
class _MinAndMaxSize(Scaling):
    """The rule of `GeneralizedRCNNTransform`."""

    least: int
    most: int

    def resize(self, sides: Tensor) -> Tensor:
        factors = torch.tensor([self.least, self.most], dtype=torch.float64) / torch.stack([sides.amin(), sides.amax()])
        return (sides * factors.amin()).floor().clamp(min=1)

    @property
    def largest(self) -> tuple[int, int]:
        return self.most, self.most

    @property
    def largest_shorter_side(self) -> int:
        return self.least


def is_torchvision_detector(model: nn.Module) -> bool:
    return reading.has_base(model, "torchvision", *_FAMILIES)


def read_torchvision_detector(model: Any, said: ModelDescription) -> Network:
    name = type(model).__name__
    said.require_task(DETECTION, name)
    has_weights = reading.has_base(said.preprocess, "torchvision", "WeightsEnum", "Weights")
    if said.preprocess is not None and not has_weights:
        raise LowerkitError(
            f"a {name} prepares its images itself, so preprocess can only be its Weights, for the labels"
        )
    has_two_stages = reading.has_base(model, "torchvision", "GeneralizedRCNN")
    chooser = model.roi_heads if has_two_stages else model
    if has_two_stages and (chooser.has_mask() or chooser.has_keypoint()) and not said.task:
        raise LowerkitError(
            f"a {name} also gives masks or keypoints, which no task has. For its boxes, name the task {DETECTION}"
        )
    image_input = _read_transform(model.transform, said)
    call, decode = (_run_two_stages, _decode_regions) if has_two_stages else (_run_one_stage, _decode_anchors)

    def predict(image: Any, pixels: Tensor | None) -> dict[str, Tensor]:
        seen = image if pixels is None else read_image(make_pixels(image, image_input.max_side))
        with _threshold_lifted(chooser):
            [found] = model([_as_floats(seen)])
        return {**found, "boxes": found["boxes"] * (torch.tensor(image.size) / torch.tensor(seen.size)).repeat(2)}

    sample = next(iter(image_input.samples.values()))
    pixels, framing = image_input.preprocess(sample)
    outputs: Any = call(model, pixels, framing)
    count = decode(model, outputs, framing)["scores"].shape[1]
    labels = said.read_labels(count, said.preprocess.meta.get("categories") if has_weights else None)
    if has_two_stages:
        candidates = model.rpn.post_nms_top_n() * count
    else:
        candidates = model.topk_candidates * (count if _is_ssd(model) else len(outputs[1]))
    settings = {
        "threshold": float(chooser.score_thresh),
        "iou": chooser.nms_thresh,
        "max_detections": chooser.detections_per_img,
        "max_candidates": candidates,
    }
    settings |= reading.read_settings(said.postprocess, "postprocess", reading.SELECTION, f"a {name}")
    # These work on the coordinates of the proposals.
    in_float = [model.rpn, chooser.box_roi_pool] if has_two_stages else []
    decoder = functools.partial(decode, model)
    return Network(name, model, labels, image_input, settings, "torchvision", predict, call, decoder, in_float)


def _read_transform(transform: Any, said: ModelDescription) -> ImageInput:
    """It pads after it has normalized, so with the mean colour."""
    size, fill = transform.fixed_size, tuple(255 * float(level) for level in transform.image_mean)
    scaling = Stretch((size[1], size[0])) if size else _MinAndMaxSize(transform.min_size[-1], transform.max_size)
    is_padded = transform.size_divisible > 1
    geometry = Geometry(scaling, stride=transform.size_divisible, margins="end", fill=fill if is_padded else (0,))
    resizes = [Resize(geometry, "bilinear", antialias=False, rounds=False)]
    what = f"this {type(transform).__name__}"
    return ImageInput(lambda image: transform([_as_floats(image)])[0].tensors, resizes, said.limits, what)


def _as_floats(image: Any) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


@contextmanager
def _threshold_lifted(chooser: Any) -> Iterator[None]:
    """A trained model would find nothing in a made-up image, and there would be nothing to compare."""
    threshold, chooser.score_thresh = chooser.score_thresh, 0.0
    try:
        yield
    finally:
        chooser.score_thresh = threshold


def _is_ssd(model: nn.Module) -> bool:
    return reading.has_base(model, "torchvision", "SSD")


def _list_images(pixels: Tensor, size: Any) -> Any:
    return import_module("torchvision.models.detection.image_list").ImageList(pixels, [tuple(size)])


def _find_features(model: Any, pixels: Tensor) -> dict[str, Tensor]:
    features = model.backbone(pixels)
    return {"0": features} if isinstance(features, Tensor) else features


def _run_one_stage(model: Any, pixels: Tensor, _framing: Framing) -> tuple[Tensor, list[Tensor], Any]:
    levels = list(_find_features(model, pixels).values())
    return pixels, levels, model.head(levels)


def _decode_anchors(model: Any, outputs: tuple[Tensor, Sequence[Tensor], Any], framing: Framing) -> dict[str, Tensor]:
    pixels, levels, heads = outputs
    [anchors] = model.anchor_generator(_list_images(pixels, pixels.shape[2:]), levels)
    logits, offsets = heads["cls_logits"][0], heads["bbox_regression"][0]
    if _is_ssd(model):
        scores = _keep_best(_without_background(logits.softmax(1)), model.topk_candidates)
        return {"scores": scores, "boxes": _clip(model.box_coder.decode_single(offsets, anchors), framing)}
    if "bbox_ctrness" in heads:
        scores, boxes = (
            (logits.sigmoid() * heads["bbox_ctrness"][0].sigmoid()).sqrt(),
            model.box_coder.decode(offsets, anchors),
        )
    else:
        scores, boxes = logits.sigmoid(), model.box_coder.decode_single(offsets, anchors)
    counts = zip(levels, model.anchor_generator.num_anchors_per_location(), strict=True)
    parts = scores.split([level.shape[2] * level.shape[3] * count for level, count in counts])
    best = [_keep_best(part.reshape(-1, 1), model.topk_candidates).reshape(-1, scores.shape[1]) for part in parts]
    return {"scores": torch.cat(best), "boxes": _clip(boxes, framing)}


def _run_two_stages(model: Any, pixels: Tensor, framing: Framing) -> tuple[Tensor, Tensor, Tensor]:
    features, heads = _find_features(model, pixels), model.roi_heads
    images = _list_images(pixels, [side.item() for side in framing.resized.long()])
    proposals, _ = model.rpn(images, features)
    regions = heads.box_roi_pool(features, proposals, images.image_sizes)
    return proposals[0], *heads.box_predictor(heads.box_head(regions))


def _decode_regions(model: Any, outputs: tuple[Tensor, Tensor, Tensor], framing: Framing) -> dict[str, Tensor]:
    proposals, logits, offsets = outputs
    boxes = model.roi_heads.box_coder.decode_single(offsets, proposals).reshape(-1, logits.shape[1], 4)
    boxes = _clip(boxes, framing)
    least = _LEAST_SIDE * for_each_edge(framing.steps)[:2]
    is_large = (boxes[..., 2:] - boxes[..., :2] >= least).all(-1)
    return {"scores": _without_background(logits.softmax(1)) * is_large, "boxes": boxes}


def _without_background(scores: Tensor) -> Tensor:
    return scores * (torch.arange(scores.shape[1]) > 0).float()


def _keep_best(scores: Tensor, count: int) -> Tensor:
    """Return the scores with all but this number of the best in each column set to 0."""
    least = nn.functional.pad(scores, (0, 0, 0, count)).topk(count, dim=0).values[-1]
    return scores * (scores >= least)


def _clip(boxes: Tensor, framing: Framing) -> Tensor:
    """Return boxes in the photo's pixels. They are cut to it before they suppress each other."""
    return framing.move_to_photo(boxes).clamp(min=0).minimum(for_each_edge(framing.sides))

"""The models of ultralytics. Its own predictor is the reference, and tells the settings that a model does not."""

import copy
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lowerkit.errors import LowerkitError
from lowerkit.tasks.image_segmentation.recipe import decode_logits
from lowerkit.tasks.labelling import list_best
from lowerkit.tasks.libraries import description as reading
from lowerkit.tasks.libraries.description import CLASSIFICATION, DETECTION, SEGMENTATION, ModelDescription
from lowerkit.tasks.libraries.image_settings import make_letterbox
from lowerkit.tasks.libraries.own_modules import MAX_CANDIDATES
from lowerkit.tasks.libraries.transforms import read_transform
from lowerkit.tasks.networks import Network
from lowerkit.tasks.preparation.geometry import Framing
from lowerkit.tasks.preparation.image_input import ImageInput
from lowerkit.tasks.preparation.resizing import Resize

# By the class of a model's head, this gives our task, ultralytics' task, its predictor, and what a task leaves out.
_HEADS = {
    "Classify": (CLASSIFICATION, "classify", "ClassificationPredictor", ""),
    "SemanticSegment": (SEGMENTATION, "semantic", "SemanticSegmentationPredictor", ""),
    **dict.fromkeys(("Detect", "v10Detect"), (DETECTION, "detect", "DetectionPredictor", "")),
    **dict.fromkeys(("Segment", "Segment26"), (DETECTION, "segment", "SegmentationPredictor", "masks")),
    **dict.fromkeys(("Pose", "Pose26"), (DETECTION, "pose", "PosePredictor", "keypoints")),
}
# Of a model's `overrides`, these are followed, and the next say nothing about a prediction.
_FOLLOWED = ("imgsz", "conf", "iou", "max_det", "agnostic_nms", "nms")
_NOTES = ("model", "task", "mode", "data", "single_cls", "device", "verbose")
_THRESHOLD, _FILL = 0.25, 114
# The reference needs no more detections than are compared, and would make a mask for each.
_DETECTIONS_PREDICTED = 10


def is_ultralytics(model: Any) -> bool:
    return reading.has_base(model, "ultralytics", "Model", "BaseModel")


def read_yolo(given: Any, said: ModelDescription) -> tuple[str, Network]:
    """Return the task and the network for a `YOLO`, or for its attribute `model`."""
    is_wrapped = reading.has_base(given, "ultralytics", "Model")
    if not reading.has_base(model := given.model if is_wrapped else given, "ultralytics", "BaseModel"):
        raise LowerkitError("this model of ultralytics was loaded from an exported file. Load its .pt instead")
    model = reading.make_ready(model)
    name = PurePath(str(given.model_name if is_wrapped else model.yaml.get("yaml_file", "YOLO"))).name
    if (head := type(model.model[-1]).__name__) not in _HEADS:
        raise LowerkitError(
            f"{name} has the head {head}, for which lowerkit has no task. Lower the bare model. The heads with a task: "
            f"{', '.join(_HEADS)}"
        )
    task, _, _, left_out = _HEADS[head]
    said.require_task(task, name)
    if left_out and not said.task:
        raise LowerkitError(f"{name} also gives {left_out}, which no task has. For its boxes, name the task {task}")
    overrides = _read_overrides(given) if is_wrapped else {"imgsz": dict(getattr(model, "args", {})).get("imgsz")}
    readers = {"size": reading.read_size} | ({} if task == CLASSIFICATION else {"rect": reading.read_switch})
    settings = reading.read_settings(said.preprocess, "preprocess", readers, name)
    overrides |= {"imgsz": list(settings["size"])} if "size" in settings else {}
    read = {CLASSIFICATION: _read_classifier, SEGMENTATION: _read_segmenter, DETECTION: _read_detector}[task]

    def make_network(*, rect: bool) -> Network:
        return read(name, model, _Predictor(model, {**overrides, "rect": rect}), said)

    network = make_network(rect=settings.get("rect", True))
    if task != CLASSIFICATION and "rect" not in settings:
        network = replace(network, with_fixed_size=partial(make_network, rect=False))
    return task, network


def _read_overrides(yolo: Any) -> dict[str, Any]:
    defaults = import_module("ultralytics.utils").DEFAULT_CFG_DICT
    for name, value in yolo.overrides.items():
        if name not in (*_FOLLOWED, *_NOTES) and (name not in defaults or value != defaults[name]):
            raise LowerkitError(f"lowerkit cannot follow {name}={value!r} in the model's overrides. Take it out")
    return {name: value for name, value in yolo.overrides.items() if name in _FOLLOWED}


class _Predictor:
    """Predicts as `YOLO.predict` does, with a copy of the model and with the lowest threshold."""

    def __init__(self, model: Any, overrides: dict[str, Any]) -> None:
        _, task, kind, _ = _HEADS[type(model.model[-1]).__name__]
        overrides = {name: value for name, value in overrides.items() if value is not None}
        overrides |= {"task": task, "mode": "predict", "device": "cpu", "save": False, "verbose": False}
        self.own = getattr(import_module(f"ultralytics.models.yolo.{task}"), kind)(overrides=overrides)
        self.own.callbacks = defaultdict(list)  # One of these would report the use to ultralytics.
        self.args = copy.copy(self.own.args)
        self.own.args.conf, self.own.args.max_det = 0.0, _DETECTIONS_PREDICTED
        self.channels = model.yaml.get("channels", 3)
        if self.channels not in (1, 3):
            raise LowerkitError(f"the model has {self.channels} channels, and a task takes grey or RGB images")
        with _process_settings_kept():
            self.own.setup_model(copy.deepcopy(model), verbose=False)
        self.own(np.zeros((64, 64, self.channels), np.uint8))  # It settles its size and transforms in the first call.
        self.reference = "ultralytics" if self.args.rect else "ultralytics with rect=False"

    def __call__(self, image: Any, pixels: Tensor | None) -> Any:
        if pixels is None:
            return self.own(image)[0]
        return self.own.postprocess(self.own.inference(pixels), pixels, [self._as_opencv(image)])[0]

    def read_letterbox(self, said: ModelDescription) -> ImageInput:
        geometry = make_letterbox(
            tuple(self.own.imgsz), int(self.own.model.stride) if self.args.rect else None, (_FILL,)
        )
        resizes = [Resize(geometry, "bilinear", antialias=False)]
        return ImageInput(self._prepare, resizes, said.limits, "this release of ultralytics", self.channels)

    def _prepare(self, image: Any) -> Tensor:
        return self.own.preprocess([self._as_opencv(image)])

    def _as_opencv(self, image: Any) -> Any:
        return np.array(image.convert("L"))[..., None] if self.channels == 1 else np.array(image)[..., ::-1].copy()


@contextmanager
def _process_settings_kept() -> Iterator[None]:
    """When ultralytics is told to use the CPU, it sets torch's threads, and hides the GPUs from the process."""
    threads, gpus = torch.get_num_threads(), os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update({} if gpus is None else {"CUDA_VISIBLE_DEVICES": gpus})


def _read_classifier(name: str, model: Any, predictor: _Predictor, said: ModelDescription) -> Network:
    reading.read_settings(said.postprocess, "postprocess", {}, name)
    labels = said.read_labels(model.model[-1].linear.out_features, model.names)
    image_input = read_transform(predictor.own.transforms, said.limits)

    def predict(image: Any, pixels: Tensor | None) -> Any:
        return list_best(labels, predictor(image, pixels).probs.data, None)

    def call(model: nn.Module, pixels: Tensor, _framing: Framing) -> Tensor:
        _scores, logits = model(pixels)
        return logits

    return Network(name, model, labels, image_input, {"scores": "softmax"}, predictor.reference, predict, call)


def _read_segmenter(name: str, model: Any, predictor: _Predictor, said: ModelDescription) -> Network:
    reading.read_settings(said.postprocess, "postprocess", {}, name)
    count, image_input = model.model[-1].nc, predictor.read_letterbox(said)
    labels = said.read_labels(max(count, 2), model.names if count > 1 else ["background", model.names[0]])

    def predict(image: Any, pixels: Tensor | None) -> Tensor:
        return predictor(image, pixels).semantic_mask.data

    decode = partial(decode_logits, image_input.preprocess.resize.geometry)
    return Network(name, model, labels, image_input, {}, predictor.reference, predict, decode=decode)


def _read_detector(name: str, model: Any, predictor: _Predictor, said: ModelDescription) -> Network:
    head, args, image_input = model.model[-1], predictor.args, predictor.read_letterbox(said)
    # Such a head has learnt to give one box for an object, so it needs no suppression.
    is_one_to_one = bool(getattr(predictor.own.model.model, "end2end", False))
    settings = {
        "scores": "sigmoid",
        "threshold": _THRESHOLD if args.conf is None else float(args.conf),
        "iou": None if is_one_to_one else args.iou,
        "agnostic": args.agnostic_nms,
        "best_label_only": args.agnostic_nms or not is_one_to_one,
        "max_detections": args.max_det,
        "max_candidates": MAX_CANDIDATES,
        "clip": True,
    }
    readers = {**reading.SELECTION, "best_label_only": reading.read_switch}
    settings |= reading.read_settings(said.postprocess, "postprocess", readers, name)

    def predict(image: Any, pixels: Tensor | None) -> dict[str, Tensor]:
        boxes = predictor(image, pixels).boxes
        return {"boxes": boxes.xyxy, "scores": boxes.conf, "labels": boxes.cls}

    call, decode = partial(_run_layers, "one2one_" if is_one_to_one else ""), partial(_decode, head.stride.tolist())
    labels = said.read_labels(head.nc, model.names)
    return Network(name, model, labels, image_input, settings, predictor.reference, predict, call, decode)


def _run_layers(prefix: str, model: Any, pixels: Tensor, _framing: Framing) -> list[tuple[Tensor, Tensor]]:
    """Return for each level what the head's last convolutions give for the boxes, and for the labels.

    The head's own `forward` also decodes these. It joins boxes and scores in one tensor, to which int8 would give one
    scale, and it keeps the anchors of the last size that it has seen.
    """
    *layers, head = model.model
    results = [pixels]
    for layer in layers:
        sources = [layer.f] if isinstance(layer.f, int) else layer.f
        inputs = [results[source if source < 0 else source + 1] for source in sources]
        results.append(layer(inputs[0] if isinstance(layer.f, int) else inputs))
    levels = [results[source if source < 0 else source + 1] for source in head.f]
    branches = zip(levels, getattr(head, f"{prefix}cv2"), getattr(head, f"{prefix}cv3"), strict=True)
    return [(for_boxes(level), for_labels(level)) for level, for_boxes, for_labels in branches]


def _decode(strides: Sequence[float], levels: list[tuple[Tensor, Tensor]], framing: Framing) -> dict[str, Tensor]:
    """Each cell of a level gives its distances to a box's edges, as numbers or as logits of the whole numbers."""
    scores, boxes, is_x = [], [], torch.tensor([1.0, 0, 1, 0])
    for stride, (edges, logits) in zip(strides, levels, strict=True):
        bins, rows, columns = edges.shape[1] // 4, edges.shape[2], edges.shape[3]
        distances = edges.permute(0, 2, 3, 1).reshape(-1, bins)
        if bins > 1:
            distances = distances.softmax(1) @ torch.arange(bins, dtype=torch.float32)[:, None]
        ys, xs = (torch.arange(count, dtype=torch.float32)[:, None] + 0.5 for count in (rows, columns))
        centers = ((ys * (1 - is_x))[:, None] + xs * is_x).reshape(-1, 4)
        boxes.append((centers + distances.reshape(-1, 4) * torch.tensor([-1.0, -1, 1, 1])) * stride)
        scores.append(logits.permute(0, 2, 3, 1).reshape(-1, logits.shape[1]))
    return {"scores": torch.cat(scores).sigmoid(), "boxes": framing.move_to_photo(torch.cat(boxes))}

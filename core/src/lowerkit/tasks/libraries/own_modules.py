"""A module that takes one prepared tensor. What it returns for a sample tells its task and its number of labels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.errors import LowerkitError, blamed_on
from lowerkit.tasks.image_segmentation.recipe import decode_logits
from lowerkit.tasks.labelling import list_best, make_scores
from lowerkit.tasks.libraries import description as reading
from lowerkit.tasks.libraries.description import CLASSIFICATION, DETECTION, SEGMENTATION, ModelDescription
from lowerkit.tasks.libraries.image_settings import read_image_settings
from lowerkit.tasks.libraries.transforms import is_timm_config, read_timm_config, read_transform
from lowerkit.tasks.media.images import read_image
from lowerkit.tasks.media.options import read_amount, read_count
from lowerkit.tasks.networks import Network
from lowerkit.tasks.object_detection.recipe import find_corners
from lowerkit.tasks.preparation.audio_input import AudioInput, Waveform
from lowerkit.tasks.preparation.geometry import Framing, for_each_edge
from lowerkit.tasks.preparation.image_input import ImageInput

_SCORES = {"scores": reading.choice_of("softmax", "sigmoid", "none")}
_DETECTOR = {
    **_SCORES,
    "boxes": reading.choice_of("xyxy", "cxcywh"),
    "normalized": reading.read_switch,
    "background": reading.optional(partial(read_count, least=0)),
    "best_label_only": reading.read_switch,
    **reading.SELECTION,
}
# These are the defaults of a detector. The most candidates are those of ultralytics.
_IOU, _MAX_DETECTIONS, MAX_CANDIDATES = 0.5, 300, 30_000
# The results of a softmax in float32 sum to 1 within this.
_SUM_ERROR = 1e-5
_LAYOUTS = {
    CLASSIFICATION: "logits of [1, labels]",
    SEGMENTATION: "logits of [1, labels, rows, columns]",
    DETECTION: "boxes of [n, 4] with scores of [n, labels], or with scores and labels of [n], in a dict or a tuple",
}


@dataclass(frozen=True)
class _Module:
    """A module for images, with what it returns for a sample, and the labels that its library knows for a count."""

    name: str
    model: nn.Module
    input: ImageInput
    reference: str
    outputs: Any
    find_labels: Callable[[Any], Any]

    def run(self, image: Any, pixels: Tensor | None) -> Any:
        return self.model(self.input.prepare(image) if pixels is None else pixels)

    def place(self, image: Any) -> Framing:
        return self.input.preprocess.resize.geometry.place(torch.tensor(image.size[::-1]))


def read_image_module(model: nn.Module, said: ModelDescription) -> tuple[str, Network]:
    """Return the task and the network."""
    image_input, find_labels, reference = _read_preprocess(model, said)
    pixels = image_input.prepare(read_image(next(iter(image_input.samples.values()))))
    with blamed_on(f"the model, on an input of {list(pixels.shape)},"):
        outputs = model(pixels)
    logits, task = _find_logits(outputs), None
    if _find_boxes(outputs):
        task = DETECTION
    elif logits is not None and logits.dim() in (2, 4) and len(logits) == 1:
        task = CLASSIFICATION if logits.dim() == 2 else SEGMENTATION
    if not task or said.task not in (None, task):
        wanted = "; ".join(f"for {name}, {form}" for name, form in _LAYOUTS.items() if said.task in (None, name))
        raise LowerkitError(f"the model returns {_describe(outputs)}. Wrap it in a module that returns, {wanted}")
    name = getattr(model, "pretrained_cfg", {}).get("architecture") or type(model).__name__
    read = {CLASSIFICATION: _read_classifier, SEGMENTATION: _read_segmenter, DETECTION: _read_detector}[task]
    return task, read(_Module(name, model, image_input, reference, outputs, find_labels), said)


def read_audio_module(model: nn.Module, said: ModelDescription) -> Network:
    readers: dict[str, reading.Reader] = {"sampling_rate": read_count, "seconds": read_amount}
    readers |= {"normalize": reading.read_switch, "features": _read_features}
    settings = reading.read_settings(said.preprocess, "preprocess", readers, "audio")
    if "sampling_rate" not in settings:
        raise LowerkitError("a model of audio needs its rate, as in preprocess={'sampling_rate': 16000}")
    window = round(settings["seconds"] * settings["sampling_rate"]) if "seconds" in settings else None
    if window is not None and window < 2:
        raise LowerkitError(f"seconds is {settings['seconds']}, which is less than two samples")
    waveform = Waveform(normalizes=settings.get("normalize", False), window=window)
    preprocess = nn.Sequential(waveform, settings.get("features", nn.Identity()))
    audio = AudioInput(preprocess, settings["sampling_rate"], window, said.limits)
    with blamed_on("the model, on a waveform of [1, samples] or its features,"):
        outputs = model(preprocess(next(iter(audio.samples.values()))))
    if (logits := _find_logits(outputs)) is None or logits.dim() != 2 or len(logits) != 1:
        raise LowerkitError(f"the model returns {_describe(outputs)}, and not {_LAYOUTS[CLASSIFICATION]}")
    labels, scores = said.read_labels(logits.shape[1]), _read_score_function(said, logits)

    def predict(samples: Tensor) -> Any:
        return list_best(labels, make_scores(_call_for_logits(model, preprocess(samples))[0], scores), None)

    return Network(type(model).__name__, model, labels, audio, {"scores": scores}, "PyTorch", predict, _call_for_logits)


def _read_score_function(said: ModelDescription, logits: Tensor) -> str:
    """A model whose results for a sample sum to 1 has a softmax of its own."""
    settings = reading.read_settings(said.postprocess, "postprocess", _SCORES, "a classifier")
    has_softmax = _are_shares(logits) and abs(float(logits.sum()) - 1) < _SUM_ERROR
    return settings.get("scores", "sigmoid" if logits.shape[1] == 1 else "none" if has_softmax else "softmax")


def _are_shares(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _read_features(name: str, given: Any) -> nn.Module:
    if not isinstance(given, nn.Module):
        raise LowerkitError(f"{name} must be a module, not {type(given).__name__}")
    return reading.make_ready(given)


def _read_preprocess(model: nn.Module, said: ModelDescription) -> tuple[ImageInput, Callable[[Any], Any], str]:
    """Return the input, a function that returns the labels that are known for a count, and whose input that is."""
    given = getattr(model, "pretrained_cfg", None) if said.preprocess is None else said.preprocess
    if given is None:
        raise LowerkitError(
            f"a {type(model).__name__} does not say how its input is prepared. Give preprocess: torchvision's Weights, "
            "a Compose, or settings such as {'size': 224, 'mean': 0.5, 'std': 0.5} or {'sampling_rate': 16000}"
        )
    if is_timm_config(given):
        return *read_timm_config(given, said.limits), "timm"
    if reading.has_base(given, "torchvision", "WeightsEnum", "Weights"):
        return read_transform(given.transforms(), said.limits), lambda _: given.meta.get("categories"), "torchvision"
    if isinstance(given, Mapping):
        return read_image_settings(given, said.limits), lambda _: None, "Pillow and PyTorch"
    return read_transform(given, said.limits), lambda _: None, "torchvision"


def _read_classifier(module: _Module, said: ModelDescription) -> Network:
    logits = _find_logits(module.outputs)
    labels = said.read_labels(logits.shape[1], module.find_labels(logits.shape[1]))
    scores = _read_score_function(said, logits)

    def predict(image: Any, pixels: Tensor | None) -> Any:
        return list_best(labels, make_scores(_find_logits(module.run(image, pixels))[0], scores), None)

    settings = {"scores": scores}
    return Network(
        module.name, module.model, labels, module.input, settings, module.reference, predict, _call_for_logits
    )


def _read_segmenter(module: _Module, said: ModelDescription) -> Network:
    logits = _find_logits(module.outputs)
    readers = {"threshold": reading.read_share} if logits.shape[1] == 1 else {}
    given = reading.read_settings(said.postprocess, "postprocess", readers, f"a segmenter of {list(logits.shape)}")
    if readers and not given and _are_shares(logits):
        raise LowerkitError(
            "the model's one channel is from 0 to 1, so it may be a probability and not a logit. Give "
            "postprocess={'threshold': 0.5} for the first, and a threshold of 0 for the second"
        )
    geometry, count = module.input.preprocess.resize.geometry, max(logits.shape[1], 2)
    largest = geometry.scaling.largest
    if geometry.window and not (largest and largest[0] <= geometry.window[0] and largest[1] <= geometry.window[1]):
        raise LowerkitError("preprocess crops the image, and a segmenter must see all of it. Stretch or letterbox it")
    labels = said.read_labels(count, module.find_labels(count))
    decode = partial(decode_logits, geometry, threshold=given.get("threshold", 0))

    def predict(image: Any, pixels: Tensor | None) -> Tensor:
        logits = decode(_find_logits(module.run(image, pixels)), module.place(image)).permute(2, 0, 1)
        return nn.functional.interpolate(logits[None], image.size[::-1], mode="bilinear")[0].argmax(0)

    return Network(
        module.name, module.model, labels, module.input, {}, module.reference, predict, _call_for_logits, decode
    )


def _read_detector(module: _Module, said: ModelDescription) -> Network:
    _, scores, *numbers = _find_boxes(module.outputs)
    count = None if numbers else scores.shape[1]
    labels = said.read_labels(count, module.find_labels(count))
    given = reading.read_settings(said.postprocess, "postprocess", _DETECTOR, "a detector")
    function, form = given.pop("scores", "none"), given.pop("boxes", "xyxy")
    is_normalized, background = given.pop("normalized", False), given.pop("background", None)
    if function == "none" and not _are_shares(scores):
        raise LowerkitError(
            "the model's scores are not from 0 to 1. For logits, give postprocess={'scores': 'sigmoid'}"
        )
    if numbers and function == "softmax":
        raise LowerkitError("the model gives one score for each box, of which there is no softmax")
    if background is not None and background >= len(labels):
        raise LowerkitError(f"background is {background}, and there are only {len(labels)} labels")

    def decode(outputs: Any, framing: Framing) -> dict[str, Tensor]:
        boxes, scores, *numbers = _find_boxes(outputs)
        scores, columns = make_scores(scores, function), torch.arange(len(labels))
        if numbers:
            is_named = ((numbers[0] >= 0) & (numbers[0] < len(labels))).all()
            torch._assert_async(is_named, "the model gives a label's number for which labels has no name")
            scores = scores[:, None] * (numbers[0][:, None] == columns)
        boxes = find_corners(boxes) if form == "cxcywh" else boxes
        return {
            "scores": scores if background is None else scores * (columns != background),
            "boxes": framing.move_to_photo(boxes * for_each_edge(framing.window) if is_normalized else boxes),
        }

    def predict(image: Any, pixels: Tensor | None) -> dict[str, Tensor]:
        found = decode(module.run(image, pixels), module.place(image))
        best, numbers = found["scores"].max(1)
        boxes = found["boxes"].clamp(min=0).minimum(torch.tensor(image.size).repeat(2))
        return {"boxes": boxes, "scores": best, "labels": numbers}

    # A model that names one label for each box has chosen its boxes already.
    settings = {"iou": None if numbers else _IOU, "max_detections": _MAX_DETECTIONS, "max_candidates": MAX_CANDIDATES}
    settings |= {"scores": function, "clip": True, **given}
    return Network(module.name, module.model, labels, module.input, settings, module.reference, predict, decode=decode)


def _call_for_logits(model: nn.Module, prepared: Tensor, *_: Any) -> Tensor:
    return _find_logits(model(prepared))


def _find_logits(outputs: Any) -> Any:
    """Return the tensor itself, that of a dict as transformers or torchvision name it, or None."""
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits", outputs.get("out"))
    return outputs if isinstance(outputs, Tensor) and outputs.is_floating_point() else None


def _find_boxes(outputs: Any) -> list[Tensor]:
    """Return the boxes, the scores and any labels, without a batch. If these are not a detector's, return nothing."""
    if isinstance(outputs, list | tuple) and len(outputs) == 1:
        [outputs] = outputs
    if isinstance(outputs, Mapping) and {"boxes", "scores"} <= outputs.keys():
        outputs = [outputs[name] for name in ("boxes", "scores", "labels") if name in outputs]
    if not isinstance(outputs, list | tuple) or not outputs or not all(isinstance(one, Tensor) for one in outputs):
        return []
    parts = [one[0] for one in outputs] if outputs[0].dim() == 3 and len(outputs[0]) == 1 else list(outputs)
    return parts if [one.dim() for one in parts] in ([2, 2], [2, 1, 1]) and parts[0].shape[1] == 4 else []


def _describe(outputs: Any) -> str:
    if isinstance(outputs, Mapping):
        return "{" + ", ".join(f"{name}: {_describe(one)}" for name, one in outputs.items()) + "}"
    if isinstance(outputs, list | tuple):
        return f"({', '.join(map(_describe, outputs))})"
    if isinstance(outputs, Tensor):
        return f"{str(outputs.dtype).removeprefix('torch.')}{list(outputs.shape)}"
    return type(outputs).__name__

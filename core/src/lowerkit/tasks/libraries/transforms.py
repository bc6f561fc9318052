"""Reads a transform of torchvision or timm, which is also the reference for the program's pixels."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from lowerkit.errors import LowerkitError
from lowerkit.tasks.libraries.description import find_library, has_base, read_levels, read_size
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.preparation.filters import FILTERS
from lowerkit.tasks.preparation.geometry import Geometry, KeepShape, Scaling, ShortestEdge, Stretch
from lowerkit.tasks.preparation.image_input import ImageInput
from lowerkit.tasks.preparation.resizing import Resize

_RESIZES, _CROPS = ("Resize", "ResizeKeepRatio"), ("CenterCrop", "CenterCropOrPad")
_TO_BYTES, _TO_FLOATS = ("PILToTensor", "ToImage"), ("ToTensor", "MaybeToTensor", "ToDtype", "ConvertImageDtype")
_STEPS = (*_RESIZES, *_CROPS, *_TO_BYTES, *_TO_FLOATS, "Normalize", "Grayscale", "RGB", "ToPureTensor")
# Memory is planned for the longest side. Where a transform sets no bound on it, it is this multiple of the shorter.
_LONGEST_SHAPE = 2.5
_TIMM_SETTINGS = ("input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")
# These tell where timm's weights are from, what its layers and labels are called, and which other sizes would work.
_TIMM_NOTES = """
    url file state_dict hf_hub_id hf_hub_filename source architecture tag custom_load license description origin_url
    paper_name paper_ids notes first_conv classifier pool_size num_classes label_offset label_names label_descriptions
    test_input_size test_crop_pct test_pool_size min_input_size fixed_input_size
""".split()


@dataclass(frozen=True)
class _BoundedEdge(Scaling):
    """The rule of torchvision's `Resize` with a `max_size`."""

    length: int
    longest: int

    def resize(self, sides: Tensor) -> Tensor:
        resized = ShortestEdge(self.length).resize(sides)
        shrunk = (self.longest * resized / resized.amax()).floor().clamp(min=1)
        return torch.where(resized.amax() > self.longest, shrunk, resized)

    @property
    def largest(self) -> tuple[int, int]:
        return self.longest, self.longest

    @property
    def largest_shorter_side(self) -> int:
        return self.length


def is_timm_config(given: Any) -> bool:
    return has_base(given, "timm", "PretrainedCfg") or (isinstance(given, Mapping) and "input_size" in given)


def read_timm_config(given: Any, limits: Limits) -> tuple[ImageInput, Callable[[int], Any]]:
    """Return the input of a `pretrained_cfg`, and a function that returns its labels if it has that number of them."""
    config = dict(given) if isinstance(given, Mapping) else dataclasses.asdict(given)
    if unknown := [name for name in config if name not in (*_TIMM_SETTINGS, *_TIMM_NOTES) and config[name] is not None]:
        raise LowerkitError(f"timm's configuration has settings that lowerkit does not know: {', '.join(unknown)}")
    if config.get("crop_mode") not in (None, "center", "squash", "border"):
        raise LowerkitError(f"timm's configuration has crop_mode={config['crop_mode']!r}, which lowerkit does not know")
    try:
        data = import_module("timm.data")
    except ImportError as error:
        raise LowerkitError(
            "preprocess has 'input_size', so it is a configuration of timm, which is missing"
        ) from error
    settings = data.resolve_data_config(pretrained_cfg=config)
    if (channels := settings["input_size"][0]) not in (1, 3):
        raise LowerkitError(f"timm's configuration has {channels} channels, and a task takes grey or RGB images")
    transform = data.create_transform(**settings)
    if channels == 1:
        transform.transforms.insert(0, import_module("torchvision.transforms").Grayscale())

    def find_labels(count: int) -> Any:
        if names := config.get("label_names"):
            return {int(number): name for number, name in names.items()} if isinstance(names, Mapping) else names
        subset = data.infer_imagenet_subset(config) if config.get("num_classes") == count else None
        return data.ImageNetInfo(subset).label_descriptions() if subset else None

    return read_transform(transform, limits), find_labels


def read_transform(transform: Any, limits: Limits) -> ImageInput:
    """Return the input for a `Compose`, or for what the method `transforms` of a `Weights` returns."""
    steps = _list_steps(transform)
    names = [type(step).__name__ for step in steps]
    moves = [step for step, name in zip(steps, names, strict=True) if name in (*_RESIZES, *_CROPS)]
    kinds = ["resize" if type(step).__name__ in _RESIZES else "crop" for step in moves]
    if kinds not in (["resize"], ["resize", "crop"]) or not set(names) & set(_TO_FLOATS):
        raise LowerkitError(
            f"the transform has the steps {', '.join(names)}. It must resize once, may then crop the middle, and must "
            "make a tensor of floats"
        )
    resize, earlier = moves[0], set(names[: steps.index(moves[0])])
    geometry = _read_geometry(*moves)
    filter_name = str(getattr(resize.interpolation, "value", resize.interpolation)).removesuffix("-exact")
    # Pillow always smooths, and a tensor only on request.
    antialias = not earlier & {*_TO_BYTES, *_TO_FLOATS} or bool(resize.antialias)
    way = {"antialias": antialias, "rounds": not earlier & set(_TO_FLOATS)}
    resizes = [Resize(geometry, filter_name, **way)] if filter_name in FILTERS else []

    def prepare(image: Any) -> Tensor:
        scaling = geometry.scaling
        if isinstance(scaling, _BoundedEdge) and max(image.size) * scaling.length > scaling.longest * min(image.size):
            bounded = copy.copy(resize)
            bounded.max_size = scaling.longest
            for step in steps:
                image = (bounded if step is resize else step)(image)
            return image.as_subclass(Tensor)[None]
        return transform(image).as_subclass(Tensor)[None]

    return ImageInput(prepare, resizes, limits, " ".join(str(transform).split()), 1 if "Grayscale" in names else 3)


def _list_steps(transform: Any) -> Sequence[Any]:
    name, library = type(transform).__name__, find_library(transform)
    if library == "torchvision" and name == "Compose":
        return [step for part in transform.transforms for step in _list_steps(part)]
    if library == "torchvision" and name in ("ImageClassification", "SemanticSegmentation") and transform.resize_size:
        steps = import_module("torchvision.transforms")
        crops = [steps.CenterCrop(transform.crop_size)] if name == "ImageClassification" else []
        resize = steps.Resize(transform.resize_size, transform.interpolation)
        return [resize, *crops, steps.ToTensor(), steps.Normalize(transform.mean, transform.std)]
    if library not in ("torchvision", "timm") or name not in _STEPS:
        raise LowerkitError(
            f"lowerkit cannot do the transform {getattr(transform, '__name__', name)} in a program. Give the one that "
            f"you evaluate with, whose steps may be {', '.join(_STEPS)}"
        )
    return [transform]


def _read_geometry(resize: Any, crop: Any = None) -> Geometry:
    scaling: Scaling
    size = [resize.size] if isinstance(resize.size, int) else list(resize.size or ())
    if type(resize).__name__ == "ResizeKeepRatio":
        if resize.longest not in (0, 1) or resize.random_scale_prob or resize.random_aspect_prob:
            raise LowerkitError(f"lowerkit cannot do {resize} in a program")
        scaling = KeepShape(read_size("size", size), covers=not resize.longest)
    elif len(size) != 1:
        scaling = Stretch(read_size("the size of Resize", size))
    elif crop and not resize.max_size:
        scaling = ShortestEdge(size[0])
    else:
        scaling = _BoundedEdge(size[0], resize.max_size or int(_LONGEST_SHAPE * size[0]))
    if crop:
        return Geometry(scaling, tuple(crop.size), margins="round", fill=read_levels("fill", getattr(crop, "fill", 0)))
    if not scaling.largest:
        raise LowerkitError(f"{resize} sets no bound on the size of its result, so a crop must follow it")
    return Geometry(scaling)

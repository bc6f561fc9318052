"""`as_task`: from a module of one's own, or of torchvision, timm or ultralytics, to a task that `lower` takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lowerkit.errors import LowerkitError, blamed_on, one_of
from lowerkit.model_state.isolation import isolated
from lowerkit.tasks.libraries.description import AUDIO_CLASSIFICATION, DETECTION, TASKS, ModelDescription, make_ready
from lowerkit.tasks.libraries.own_modules import read_audio_module, read_image_module
from lowerkit.tasks.libraries.torchvision_detectors import is_torchvision_detector, read_torchvision_detector
from lowerkit.tasks.libraries.yolo import is_ultralytics, read_yolo
from lowerkit.tasks.media.camera import Camera, as_camera
from lowerkit.tasks.networks import Network
from lowerkit.tasks.recipe import Limits, Recipe
from lowerkit.tasks.registry import find_task, import_part


def as_task(
    model: nn.Module,
    task: str = "auto",
    *,
    labels: Sequence[str] | Mapping[int, str] | None = None,
    preprocess: Any = None,
    postprocess: Mapping[str, Any] | None = None,
    max_side: int | None = None,
    max_seconds: float | None = None,
    camera: Camera | str | None = None,
) -> Recipe:
    """Describe a model of images or audio for `lower`, which then makes a file that takes a photo or a recording.

    Args:
        model: A module, or a `YOLO` of ultralytics.
        task: "image-classification", "object-detection", "image-segmentation" or "audio-classification". "auto" takes
            the one that fits the model's outputs.
        labels: The name of each label, in the order of the model's scores. By default they are its library's.
        preprocess: How the input is prepared: torchvision's `Weights` or `Compose`, timm's `pretrained_cfg`, or a dict
            of the settings in docs/your-own-task.md. A model of timm or ultralytics, and a detector of torchvision,
            has its own.
        postprocess: Settings for the model's outputs, such as `{"scores": "sigmoid"}` or a detector's `{"iou": 0.6}`.
        max_side: The most pixels along either side of an image. The default is 2,048.
        max_seconds: The longest clip in one call, for a model that has no window of its own. The default is 30.
        camera: The program takes the frames of this `Camera`, or of one with this format, in the place of photos.

    Raises:
        LowerkitError: If the model does not fit the task, or a setting is unknown. The model is never changed.
    """
    if not isinstance(model, nn.Module):
        raise LowerkitError(
            f"as_task takes a module, not {type(model).__name__}. For a Hugging Face name or folder, call pretrained"
        )
    wanted = one_of("task for a module", task, ["auto", *TASKS])
    limits = Limits(None, max_side, max_seconds, as_camera(camera))
    said = ModelDescription(None if wanted == "auto" else wanted, labels, preprocess, postprocess, limits)
    with isolated(), torch.no_grad(), blamed_on(f"the {type(model).__name__}, or what prepares its input,"):
        name, network = _read_network(model, said)
        spec = find_task(name)
        recipe_class = import_part(spec, spec.recipes[0])
        limits.refuse_others(recipe_class.limits, name)
        recipe: Recipe = recipe_class(network, limits)
    return recipe


def _read_network(model: nn.Module, said: ModelDescription) -> tuple[str, Network]:
    if is_ultralytics(model):
        return read_yolo(model, said)
    if is_torchvision_detector(model):
        return DETECTION, read_torchvision_detector(make_ready(model), said)
    has_rate = isinstance(said.preprocess, Mapping) and "sampling_rate" in said.preprocess
    if said.task == AUDIO_CLASSIFICATION or (has_rate and not said.task):
        return AUDIO_CLASSIFICATION, read_audio_module(make_ready(model), said)
    return read_image_module(make_ready(model), said)

"""Reads what a checkpoint's image processor does. Processors differ in more than their settings tell."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from lowerkit.errors import LowerkitError
from lowerkit.tasks.checkpoint import Checkpoint
from lowerkit.tasks.huggingface.inputs.processor_settings import describe_settings, refuse_unknown_settings
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.preparation.filters import FILTERS
from lowerkit.tasks.preparation.geometry import Geometry, ScaleLeast, ShortestEdge, Stretch
from lowerkit.tasks.preparation.image_input import ImageInput
from lowerkit.tasks.preparation.resizing import Resize

# Some processors resize for the usual crop of 224 out of 256, whatever their own size.
_USUAL_CROP_SHARE = 224 / 256
# Where a processor keeps a photo's shape with no bound, a side may get this multiple of its size.
_MOST_ASPECT = 3


class ProcessorInput(ImageInput):
    """The image that a checkpoint's model takes."""

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        import_extra("PIL.Image")  # transformers would only say that it finds no processor.
        self.processor = processor = checkpoint.load_part("AutoImageProcessor", "an image processor")
        timm = getattr(processor, "data_config", None)
        if not timm:  # timm's settings are part of the model's config.
            refuse_unknown_settings(processor, checkpoint.name)
        channels = timm["input_size"][0] if timm else _count_channels(checkpoint.config)
        if channels not in (1, 3):
            raise LowerkitError(
                f"{checkpoint.name} has num_channels={channels}, and a task takes grey or RGB images. Lower the bare "
                "model"
            )
        self._mode = "L" if channels == 1 else "RGB"
        filter_name, geometries = _read_settings(processor)
        resizes = [Resize(geometry, filter_name) for geometry in geometries if filter_name in FILTERS]
        what = f"this {type(processor).__name__}, with {timm or describe_settings(processor) or 'its defaults'},"
        if self.process(import_extra("PIL.Image").new("RGB", (64, 64)))["pixel_values"].dim() != 4:
            raise LowerkitError(
                f"{what} cuts an image into patches or tiles, which this task cannot do. Lower the bare model, and "
                "prepare the images in the app"
            )
        super().__init__(lambda image: self.process(image)["pixel_values"], resizes, limits, what, channels)

    def process(self, image: Any, pixels: Tensor | None = None) -> dict[str, Any]:
        """Return what transformers gives a model for a Pillow image, with these pixels in the place of its own."""
        inputs = dict(self.processor(image.convert(self._mode), return_tensors="pt"))
        return inputs if pixels is None else {**inputs, "pixel_values": pixels}


def _count_channels(config: Any) -> int:
    """A detector's backbone is what reads the image."""
    return getattr(getattr(config, "backbone_config", None), "num_channels", getattr(config, "num_channels", 3))


def _read_settings(processor: Any) -> tuple[str, list[Geometry]]:
    """Return the name of the filter, and the geometries that the settings could mean."""
    if timm := getattr(processor, "data_config", None):
        crop = (timm["input_size"][1], timm["input_size"][2])
        size = (int(crop[0] / timm["crop_pct"]), int(crop[1] / timm["crop_pct"]))
        by_edge = Geometry(ShortestEdge(max(size)), crop, margins="round")
        return timm["interpolation"], [by_edge, Geometry(Stretch(size), crop, margins="round")]
    return read_filter(processor), list(_list_geometries(processor))


def read_filter(processor: Any) -> str:
    """Pillow numbers its filters, and torchvision names them."""
    resample = getattr(processor, "resample", None)
    name = import_extra("PIL.Image").Resampling(resample).name if isinstance(resample, int) else str(resample)
    return name.rpartition(".")[2].lower().removesuffix("_exact")


def _list_geometries(processor: Any) -> Iterator[Geometry]:
    settings = dict(getattr(processor, "size", None) or {})
    size, edge = _read_size(settings), settings.get("shortest_edge")
    if edge and settings.get("longest_edge"):
        for multiple in (1, 16):
            yield Geometry(ShortestEdge(edge, settings["longest_edge"], multiple))
        return
    if not (size := size or (edge and (edge, edge))):
        return
    if getattr(processor, "keep_aspect_ratio", False):
        multiple = getattr(processor, "ensure_multiple_of", 1)
        longest = -(-_MOST_ASPECT * max(size) // multiple) * multiple
        yield Geometry(ScaleLeast(size, multiple, longest), stride=multiple)
    yield Geometry(Stretch(size))
    crop = _read_size(dict(getattr(processor, "crop_size", None) or {})) or size
    for share in (1, getattr(processor, "crop_pct", None) or _USUAL_CROP_SHARE):
        larger = (int(size[0] / share), int(size[1] / share))
        if edge:
            yield Geometry(ShortestEdge(larger[0]), crop)
        yield Geometry(Stretch(larger), crop)


def _read_size(settings: dict[str, Any]) -> Any:
    return (settings["height"], settings["width"]) if settings.get("height") and settings.get("width") else None

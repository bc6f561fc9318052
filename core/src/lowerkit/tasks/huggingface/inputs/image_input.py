"""Does inside a program what a checkpoint's image processor does.

Processors differ in more than their settings tell. So the colours are measured on the processor itself, and of the
geometries that its settings could mean, the one is taken that gives its pixels.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from lowerkit.errors import LowerkitError
from lowerkit.settings import Method
from lowerkit.tasks.checkpoint import Checkpoint
from lowerkit.tasks.huggingface import samples
from lowerkit.tasks.huggingface.inputs.processor_settings import describe_settings, refuse_unknown_settings
from lowerkit.tasks.huggingface.inputs.resizing import FILTERS, Geometry, Resize
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.media.images import make_pixels, read_image
from lowerkit.tasks.recipe import Difference

# A score, or an edge as a share of the image, may differ from that of transformers by this much.
BOUND = 0.02
_DEFAULT_SIDE = 2048
# The mean difference from the processor's pixels, in levels of 255. A crop that is one pixel off differs by more.
_MOST_LEVELS_OFF = 0.5
# Some processors resize for the usual crop of 224 out of 256, whatever their own size.
_USUAL_CROP_SHARE = 224 / 256
# The weights of red, green and blue in Pillow's grey, in 65,536ths.
_LUMA = (19_595, 38_470, 7_471)


class Preprocess(nn.Module):
    """From uint8 of [height, width, 3] to the `pixel_values` of one image."""

    def __init__(self, resize: Resize, colours: nn.Conv2d) -> None:
        super().__init__()
        self.resize, self.colours = resize, colours

    def forward(self, image: Tensor) -> Tensor:
        if self.colours.in_channels == 1:
            grey = image.float() @ (torch.tensor(_LUMA)[:, None] / 2**16)
            image = (grey + 0.5).floor()
        return self.colours(self.resize(image)[None])


class ImageInput:
    """The image that one method takes."""

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        import_extra("PIL.Image")  # transformers would only say that it finds no processor.
        self.processor = checkpoint.load_part("AutoImageProcessor", "an image processor")
        self._timm = getattr(self.processor, "data_config", None)
        if not self._timm:  # timm's settings are part of the model's config.
            refuse_unknown_settings(self.processor, checkpoint.name)
        self._channels = self._timm["input_size"][0] if self._timm else _count_channels(checkpoint.config)
        if self._channels not in (1, 3):
            raise LowerkitError(
                f"{checkpoint.name} has num_channels={self._channels}, and a task takes grey or RGB images. Lower the "
                "bare model"
            )
        self.max_side = limits.max_side or _DEFAULT_SIDE
        self.samples = samples.make_images(self.max_side)
        self.preprocess = self._imitate_processor()

    def process(self, given: Any) -> Any:
        """Return what transformers gives a model for an image."""
        return self.processor(read_image(given).convert("L" if self._channels == 1 else "RGB"), return_tensors="pt")

    def compare(self, given: Any, compare_on: Callable[[Any], Difference]) -> Difference:
        """Compare with transformers, for which `compare_on` takes the model's arguments.

        A few of the program's pixels round to another level than the processor's, as they do between transformers' own
        backends. A model that ranks its proposals can make much of that, so it is then asked about those pixels too.
        """
        inputs = self.process(given)
        difference = compare_on(inputs)
        if difference.size > difference.bound:
            own = self.preprocess(make_pixels(read_image(given), self.max_side))
            if _are_alike(own, inputs["pixel_values"], self.preprocess.colours):
                return compare_on({**inputs, "pixel_values": own})
        return difference

    def make_method(self, module: nn.Module) -> Method:
        sides = {0: Dim("height", max=self.max_side), 1: Dim("width", max=self.max_side)}
        return Method(module.eval(), dynamic_shapes=(sides,))

    def _imitate_processor(self) -> Preprocess:
        colours = self._measure_colours()
        trials = [(image, self.process(image)["pixel_values"]) for image in _make_trial_images()]
        filter_name, geometries = _read_settings(self.processor)
        for geometry in geometries if filter_name in FILTERS else ():
            preprocess = Preprocess(Resize(geometry, filter_name), colours)
            if all(_are_alike(preprocess(image), wanted, colours) for image, wanted in trials):
                return preprocess
        settings = self._timm or describe_settings(self.processor) or "its defaults"
        raise LowerkitError(
            f"lowerkit cannot do in a program what this {type(self.processor).__name__} does to an image, with "
            f"{settings}. It can resize ({', '.join(FILTERS)}), crop the middle and normalize. Lower the bare model, "
            "and prepare the images in the app"
        )

    def _measure_colours(self) -> nn.Conv2d:
        """Return the layer that rescales, normalizes and reorders the channels as the processor does."""

        def process_colour(colour: Tensor) -> Tensor:
            pixels = self.process(colour.to(torch.uint8).expand(64, 64, -1))["pixel_values"][0]
            return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].double()

        black = process_colour(torch.zeros(self._channels))
        primaries = torch.stack([process_colour(colour) - black for colour in 255 * torch.eye(self._channels)], dim=1)
        layer = nn.Conv2d(self._channels, len(black), 1).requires_grad_(False)
        layer.load_state_dict({"weight": primaries[..., None, None] / 255, "bias": black})
        return layer


def _count_channels(config: Any) -> int:
    """A detector's backbone is what reads the image."""
    return getattr(getattr(config, "backbone_config", None), "num_channels", getattr(config, "num_channels", 3))


def _make_trial_images() -> list[Tensor]:
    """Return the samples, and images of the shapes at which a bound on a side or a rule for padding starts to apply."""
    images = list(samples.make_images(_DEFAULT_SIDE).values())
    return [*images, images[0][:131], images[0][:, :101], images[0][:257, :257]]


def _are_alike(got: Tensor, wanted: Tensor, colours: nn.Conv2d) -> bool:
    level = colours.weight.abs().max()
    return got.shape == wanted.shape and bool((got - wanted).abs().mean() <= _MOST_LEVELS_OFF * level)


def _read_settings(processor: Any) -> tuple[str, list[Geometry]]:
    """Return the name of the filter, and the geometries that the settings could mean."""
    if timm := getattr(processor, "data_config", None):
        crop = (timm["input_size"][1], timm["input_size"][2])
        size = (int(crop[0] / timm["crop_pct"]), int(crop[1] / timm["crop_pct"]))
        by_edge = Geometry(shortest_edge=max(size), crop=crop, rounds_crop=True)
        return timm["interpolation"], [by_edge, Geometry(size, crop=crop, rounds_crop=True)]
    resample = getattr(processor, "resample", None)
    # Pillow numbers its filters, and torchvision names them.
    name = import_extra("PIL.Image").Resampling(resample).name if isinstance(resample, int) else str(resample)
    return name.rpartition(".")[2].lower().removesuffix("_exact"), list(_list_geometries(processor))


def _list_geometries(processor: Any) -> Iterator[Geometry]:
    settings = dict(getattr(processor, "size", None) or {})
    size, edge = _read_size(settings), settings.get("shortest_edge")
    if edge and settings.get("longest_edge"):
        for multiple in (1, 16):
            yield Geometry(shortest_edge=edge, longest_edge=settings["longest_edge"], multiple=multiple)
        return
    if not (size := size or (edge and (edge, edge))):
        return
    yield Geometry(size)
    crop = _read_size(dict(getattr(processor, "crop_size", None) or {})) or size
    for share in (1, getattr(processor, "crop_pct", None) or _USUAL_CROP_SHARE):
        larger = (int(size[0] / share), int(size[1] / share))
        if edge:
            yield Geometry(shortest_edge=larger[0], crop=crop)
        yield Geometry(larger, crop=crop)


def _read_size(settings: dict[str, Any]) -> Any:
    return (settings["height"], settings["width"]) if settings.get("height") and settings.get("width") else None

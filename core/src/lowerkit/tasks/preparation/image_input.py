"""Does inside a program what a model's library does to an image.

The colours are measured on the library's own function. Of the ways to resize that its settings could mean, the one is
taken that gives its pixels.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.errors import LowerkitError
from lowerkit.settings import Method
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.media.images import make_pixels, read_image
from lowerkit.tasks.preparation import photo, samples
from lowerkit.tasks.preparation.geometry import Placement
from lowerkit.tasks.preparation.resizing import FILTERS, Resize
from lowerkit.tasks.recipe import Difference

# A score, or an edge as a share of the image, may differ from that of the library by this much.
BOUND = 0.02
_DEFAULT_SIDE = 2048
# The mean difference from the library's pixels, in levels of 255. A crop that is one pixel off differs by more.
_MOST_LEVELS_OFF = 0.5
# The weights of red, green and blue in Pillow's grey, in 65,536ths.
_LUMA = (19_595, 38_470, 7_471)


class Preprocess(nn.Module):
    """From a photo to a model's input of [1, channels, height, width]."""

    def __init__(self, resize: Resize, colours: nn.Conv2d) -> None:
        super().__init__()
        self.resize, self.colours = resize, colours

    def forward(self, image: Tensor) -> Tensor:
        if self.colours.in_channels == 1:
            grey = image.float() @ (torch.tensor(_LUMA)[:, None] / 2**16)
            image = (grey + 0.5).floor()
        return self.colours(self.resize(image)[None])

    def place(self, image: Tensor) -> Placement:
        """Return where the photo lies in that input."""
        return self.resize.geometry.place(photo.measure_sides(image))


class ImageInput:
    """The image that one method takes.

    Attributes:
        prepare: The library's own function, from an RGB image of Pillow to the model's input.
        preprocess: The module that does the same in a program.
    """

    def __init__(
        self, prepare: Callable[[Any], Tensor], resizes: Iterable[Resize], limits: Limits, what: str, channels: int = 3
    ) -> None:
        """`what` is the function's name in a message. With one of `channels`, the function makes the image grey."""
        self.prepare, self.max_side = prepare, limits.max_side or _DEFAULT_SIDE
        self.samples = samples.make_images(self.max_side)
        colours = self._measure_colours(channels)
        trials = [(image, prepare(read_image(image))) for image in _make_trial_images()]
        for resize in resizes:
            self.preprocess = Preprocess(resize, colours)
            if all(self._are_alike(self.preprocess(image), wanted) for image, wanted in trials):
                return
        raise LowerkitError(
            f"lowerkit cannot do in a program what {what} does to an image. It can resize ({', '.join(FILTERS)}), "
            "crop the middle, pad and normalize. Lower the bare model, and prepare the images in the app"
        )

    @property
    def settings(self) -> dict[str, Any]:
        """What the task stores of its input."""
        return {"max_side": self.max_side}

    def compare(self, given: Any, compare_on: Callable[[Tensor | None], Difference]) -> Difference:
        """Compare with the library. `compare_on` takes the model's input, or None to have the library prepare it.

        A few of the program's pixels round to another level than the library's, as they do between transformers' own
        backends. A model that ranks its proposals can make much of that, so it is then asked about those pixels too.
        """
        difference = compare_on(None)
        if difference.size > difference.bound:
            pixels = make_pixels(read_image(given), self.max_side)
            if self._are_alike(own := self.preprocess(pixels), self.prepare(read_image(pixels))):
                return compare_on(own)
        return difference

    def make_method(self, module: nn.Module) -> Method:
        return Method(module.eval(), dynamic_shapes=photo.make_dynamic_shapes(self.max_side))

    def _measure_colours(self, channels: int) -> nn.Conv2d:
        """Return the layer that rescales, normalizes and reorders the channels as the library does."""

        def prepare_colour(colour: Tensor) -> Tensor:
            pixels = self.prepare(read_image(colour.to(torch.uint8).expand(64, 64, -1)))[0]
            return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].double()

        black = prepare_colour(torch.zeros(channels))
        primaries = torch.stack([prepare_colour(colour) - black for colour in 255 * torch.eye(channels)], dim=1)
        layer = nn.Conv2d(channels, len(black), 1).requires_grad_(False)
        layer.load_state_dict({"weight": primaries[..., None, None] / 255, "bias": black})
        return layer

    def _are_alike(self, got: Tensor, wanted: Tensor) -> bool:
        level = self.preprocess.colours.weight.abs().max()
        return got.shape == wanted.shape and bool((got - wanted).abs().mean() <= _MOST_LEVELS_OFF * level)


def _make_trial_images() -> list[Tensor]:
    """Return the samples, and images of the shapes at which a bound on a side or a rule for padding starts to apply."""
    images = list(samples.make_images(_DEFAULT_SIDE).values())
    return [*images, images[0][:131], images[0][:, :101], images[0][:257, :257]]

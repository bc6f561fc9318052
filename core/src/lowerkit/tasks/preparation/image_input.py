"""Does inside a program what a model's library does to an image.

The colours are measured on the library's own function. Of the ways to resize that its settings could mean, the one is
taken that gives its pixels.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowerkit.errors import LowerkitError
from lowerkit.settings import Method
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.media import frames
from lowerkit.tasks.media.camera import Camera, find_rgb
from lowerkit.tasks.media.images import read_image
from lowerkit.tasks.preparation import samples
from lowerkit.tasks.preparation.filters import FILTERS
from lowerkit.tasks.preparation.geometry import Framing
from lowerkit.tasks.preparation.photo import Photo, Plane, make_dynamic_shapes, open_frame
from lowerkit.tasks.preparation.resizing import Resize
from lowerkit.tasks.recipe import Difference

# A score, or an edge as a share of the image, may differ from that of the library by this much.
BOUND = 0.02
DEFAULT_SIDE = 2048
# The mean difference from the library's pixels, in levels of 255. A crop that is one pixel off differs by more.
_MOST_LEVELS_OFF = 0.5
# The weights of red, green and blue in Pillow's grey, in 65,536ths.
_LUMA = (19_595, 38_470, 7_471)


class ModelInput(NamedTuple):
    """A model's input of [1, channels, height, width], and where the upright photo lies in it."""

    pixels: Tensor
    framing: Framing


class Preprocess(nn.Module):
    """From a photo or a camera's frame to a model's input."""

    def __init__(self, resize: Resize, colours: nn.Conv2d, camera: Camera | None = None) -> None:
        super().__init__()
        self.resize, self.colours, self._camera = resize, colours, camera
        self._to_rgb = find_rgb(camera) if camera and camera.format != "rgb" else None

    def forward(self, image: Tensor, rotation: Tensor | None = None) -> ModelInput:
        photo = self._open(image, rotation)
        framing = self.resize.geometry.place(photo.sides)
        pixels = self.resize(photo, framing)
        if pixels.shape[0] > self.colours.in_channels:
            pixels = _make_grey(pixels.permute(1, 2, 0)).permute(2, 0, 1)
        return ModelInput(self.colours(pixels[None]), framing)

    def _open(self, image: Tensor, rotation: Tensor | None) -> Photo:
        if not self.resize.has_bands:  # A backend that has no use for bands also takes no op on bytes.
            image = image.float()
        if self._camera:
            return open_frame(self._camera, image, rotation, self._to_rgb)
        if self.colours.in_channels == 1:  # Pillow makes it grey before it resizes it.
            image = (_make_grey(image.float()) + 0.5).floor()
        return Photo([Plane(image)])


def _make_grey(pixels: Tensor) -> Tensor:
    return pixels @ (torch.tensor(_LUMA)[:, None] / 2**16)


class ImageInput:
    """The image that one method takes.

    Attributes:
        prepare: The library's own function, from an RGB image of Pillow to the model's input.
        preprocess: The module that does the same to the pixels of an upright photo.
    """

    def __init__(
        self, prepare: Callable[[Any], Tensor], resizes: Iterable[Resize], limits: Limits, what: str, channels: int = 3
    ) -> None:
        """`what` is the function's name in a message. With one of `channels`, the function makes the image grey."""
        self.prepare, self._camera = prepare, limits.camera
        self.max_side = max(limits.camera.width or 0, limits.camera.height or 0) if limits.camera else 0
        self.max_side = self.max_side or limits.max_side or DEFAULT_SIDE
        self.samples = samples.make_images(self.max_side)
        if self._camera:
            self.samples = self._make_frames_samples()
        colours = measure_colours(prepare, channels)
        trials = [(image, prepare(read_image(image))) for image in _make_trial_images()]
        for resize in resizes:
            self.preprocess, scaling = Preprocess(resize, colours), resize.geometry.scaling
            taken = [(image, wanted) for image, wanted in trials if scaling.takes(torch.tensor(image.shape[:2]))]
            if all(have_same_pixels(self.preprocess(image).pixels, wanted, colours) for image, wanted in taken):
                return
        raise LowerkitError(
            f"lowerkit cannot do in a program what {what} does to an image. It can resize ({', '.join(FILTERS)}), "
            "crop the middle, pad and normalize. Lower the bare model, and prepare the images in the app"
        )

    @property
    def settings(self) -> dict[str, Any]:
        """What the task stores of its input."""
        return {"max_side": self.max_side, **({"camera": asdict(self._camera)} if self._camera else {})}

    def read(self, given: Any) -> Any:
        """Return a picture for the library, as an image of Pillow. With a camera, it shows what the frame does."""
        image = read_image(given)
        return read_image(frames.show(frames.shoot(image, self.settings), self.settings)) if self._camera else image

    def without_sizes_from_data(self) -> "ImageInput":
        """Return the input for an accelerator, which is quick at a whole matrix and takes no gather."""
        twin = copy.copy(self)
        twin.preprocess = copy.deepcopy(self.preprocess)
        twin.preprocess.resize.has_bands = False
        return twin

    def compare(self, given: Any, compare_on: Callable[[Tensor | None], Difference]) -> Difference:
        """Compare with the library. `compare_on` takes the model's input, or None to have the library prepare it.

        A few of the program's pixels round to another level than the library's, as they do between transformers' own
        backends. A model that ranks its proposals can make much of that, so it is then asked about those pixels too.
        """
        difference = compare_on(None)
        if difference.size > difference.bound:
            shot = frames.shoot(read_image(given), self.settings)
            wanted = self.prepare(read_image(frames.show(shot, self.settings)))
            own = self.make_preprocess()(*shot.arguments).pixels
            if have_same_pixels(own, wanted, self.preprocess.colours):
                return compare_on(own)
        return difference

    def make_preprocess(self) -> Preprocess:
        """Return the module that does it in the program, which may take a camera's frames."""
        return Preprocess(self.preprocess.resize, self.preprocess.colours, self._camera)

    def make_method(self, module: nn.Module) -> Method:
        return Method(module.eval(), dynamic_shapes=make_dynamic_shapes(self._camera, self.max_side))

    def _make_frames_samples(self) -> dict[str, Tensor]:
        """Return the samples in the sizes that the camera's frames can have."""
        shots = [frames.shoot(read_image(image), self.settings, warns=False) for image in self.samples.values()]
        return {
            f"made-up frame {number} of {shot.size[0]} by {shot.size[1]} pixels": frames.show(shot, self.settings)
            for number, shot in enumerate(shots, 1)
        }


def measure_colours(prepare: Callable[[Any], Tensor], channels: int = 3) -> nn.Conv2d:
    """Return the layer that rescales, normalizes and reorders the channels as a library's function does."""

    def prepare_colour(colour: Tensor) -> Tensor:
        pixels = prepare(read_image(colour.to(torch.uint8).expand(64, 64, -1)))[0]
        return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].double()

    black = prepare_colour(torch.zeros(channels))
    primaries = torch.stack([prepare_colour(colour) - black for colour in 255 * torch.eye(channels)], dim=1)
    layer = nn.Conv2d(channels, len(black), 1).requires_grad_(False)
    layer.load_state_dict({"weight": primaries[..., None, None] / 255, "bias": black})
    return layer


def have_same_pixels(got: Tensor, wanted: Tensor, colours: nn.Conv2d) -> bool:
    """Return whether two inputs of a model differ by no more than the rounding of their levels explains."""
    level = colours.weight.abs().max()
    return got.shape == wanted.shape and bool((got - wanted).abs().mean() <= _MOST_LEVELS_OFF * level)


def _make_trial_images() -> list[Tensor]:
    """Return the samples, and images of the shapes at which a bound on a side or a rule for padding starts to apply."""
    images = list(samples.make_images(DEFAULT_SIDE).values())
    return [*images, images[0][:131], images[0][:, :101], images[0][:257, :257]]

"""What the methods `run` share that take a photo or a camera's frame."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number, Parameter
from lowerkit.tasks.app.run_method import App, Option, RunMethod
from lowerkit.tasks.media import frames
from lowerkit.tasks.media.camera import ANY, read_camera
from lowerkit.tasks.media.images import read_image
from lowerkit.tasks.stored import StoredTask

_ROTATION = Option("rotation", 0, "The degrees by which the frame must be turned clockwise: 0, 90, 180 or 270.")


def is_an_image(given: Array) -> Number:
    """Return whether it is more than one black pixel, which stands for none."""
    is_more = asm.variable(True)
    with asm.when(given.size * given.size_of(1) == 1):
        is_more.set(given.reshape(-1).narrow(0, 3, 3).to(torch.bool).any())
    return is_more


class ImageRun(RunMethod):
    """A subclass puts its own options before those that are here."""

    def __init__(self, stored: StoredTask) -> None:
        super().__init__(stored)
        self._camera = read_camera(self.settings)
        self.options = [_ROTATION] if self._camera and self._camera.rotation == ANY else []

    @property
    def parameter(self) -> Parameter:
        camera, most = self._camera, self.settings["max_side"]
        if not camera:
            return Parameter("image", torch.uint8, ["height", "width", 3], [most, most, 3])
        height, width = camera.height or most, camera.width or most
        sizes = [height // 2 * 3, width] if camera.is_yuv else [height, width, len(camera.format)]
        if camera.width:
            return Parameter("frame", torch.uint8, sizes)
        return Parameter("frame", torch.uint8, ["rows" if camera.is_yuv else "height", "width", *sizes[2:]], sizes)

    def call_model(self, given: Array, options: Mapping[str, Any], method: str = "forward") -> list[Array]:
        further = [asm.array([options[_ROTATION.name]], torch.int64)] if _ROTATION.name in options else []
        return asm.call(method, given, *further)

    def read_sides(self, given: Array, options: Mapping[str, Any]) -> tuple[Number, Number]:
        """Return the height and the width of the upright photo."""
        camera, height, width = self._camera, given.size, given.size_of(1)
        if not camera:
            return height, width
        height = height // 3 * 2 if camera.is_yuv else height
        is_sideways = asm.as_number(options.get(_ROTATION.name, camera.rotation)) % 180 != 0
        return asm.where(is_sideways, width, height), asm.where(is_sideways, height, width)

    def ask(self, app: App, given: Any, **options: Any) -> list[torch.Tensor]:
        """Return what `run` gives for a sample, in the frame that the pipeline makes of that."""
        shot = frames.shoot(read_image(given), self.settings)
        further = {_ROTATION.name: shot.rotation} if _ROTATION in self.options else {}
        return app(shot.arguments[0], **options, **further)

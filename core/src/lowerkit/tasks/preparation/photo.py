"""The form in which a program takes a photo: upright RGB, as uint8 of [height, width, 3].

No other part of a program reads the photo's size from its shape.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from lowerkit.assembly import Array, Number, Parameter


def measure_sides(image: Tensor) -> Tensor:
    """Return the height and the width as a tensor."""
    return torch.stack([torch.full((), side, dtype=torch.int64) for side in image.shape[:2]])


def make_dynamic_shapes(max_side: int) -> Any:
    """Return those of a compiled method that takes the photo."""
    return ({0: Dim("height", max=max_side), 1: Dim("width", max=max_side)},)


def make_parameter(settings: Mapping[str, Any]) -> Parameter:
    """Return the first input of the method `run`."""
    return Parameter("image", torch.uint8, ["height", "width", 3], [settings["max_side"], settings["max_side"], 3])


def read_sides(image: Array) -> tuple[Number, Number]:
    """Return the height and the width in the method `run`."""
    return image.size, image[0].size

"""Resizes images with a filter, first along the width and then along the height.

PyTorch resizes bytes in fixed point, and rounds after each of the two passes. The same is done here, so that each pixel
gets the same level. Where the sizes are fixed, the tables of places and weights are folded into constants.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional as F

from lowerkit import ir
from lowerkit.ir import op_info
from lowerkit.passes.decompositions.layers import batch_as_slices, slices_as_batch
from lowerkit.passes.decompositions.registry import aten, fixed, repeat, rewrite
from lowerkit.targets import kernel_bugs

# The weights for bytes are as precise as fits in an int16, with at most this number of fraction bits.
_MOST_FRACTION_BITS = 22
# A filter with more taps than this is applied in a loop of the program.
_MOST_UNROLLED_TAPS = 8
# This is the slope of PyTorch's cubic without antialiasing.
_SLOPE = -0.75


class _Filter(NamedTuple):
    # This gives the weight of a pixel from its distance. It is 0 from the radius on.
    weigh: Callable[[Tensor], Tensor]
    radius: int
    # With antialiasing, the filter is as many times wider as the image shrinks.
    antialias: bool


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _near_cubic(slope: float, distance: Tensor) -> Tensor:
    return ((slope + 2) * distance - (slope + 3)) * distance * distance + 1


def _far_cubic(slope: float, distance: Tensor) -> Tensor:
    return (((distance - 5) * distance + 8) * distance - 4) * slope


def _cubic(slope: float, distance: Tensor) -> Tensor:
    """This is Keys' cubic, which has this slope at a distance of 1."""
    near, far = _near_cubic(slope, distance), _far_cubic(slope, distance)
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def weigh_cubically(share: Tensor) -> dict[int, Tensor]:
    """Return the weights of the four pixels around a point that lies this far beyond pixel 0."""
    near, far = partial(_near_cubic, _SLOPE), partial(_far_cubic, _SLOPE)
    return {-1: far(share + 1), 0: near(share), 1: near(1 - share), 2: far(2 - share)}


def _lanczos(distance: Tensor) -> Tensor:
    angle = distance * math.pi
    weight = angle.sin() / angle * ((angle / 3).sin() / (angle / 3))
    return torch.where(distance == 0, 1, torch.where(distance < 3, weight, 0))


_FILTERS = {
    "upsample_bilinear2d": _Filter(_triangle, 1, antialias=False),
    "upsample_bicubic2d": _Filter(partial(_cubic, _SLOPE), 2, antialias=False),
    "_upsample_bilinear2d_aa": _Filter(_triangle, 1, antialias=True),
    "_upsample_bicubic2d_aa": _Filter(partial(_cubic, -0.5), 2, antialias=True),
    "_upsample_lanczos2d_aa": _Filter(_lanczos, 3, antialias=True),
}


def _lacks_a_right_kernel(node: Node) -> bool:
    has_float_kernel = op_info.family(node) not in ("_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa")
    return ir.value(node).dtype == torch.uint8 or not has_float_kernel


def _is_dynamic(node: Node) -> bool:
    """ExecuTorch's own form of a bicubic resize reads 16 whole images element by element, and keeps them all."""
    return not fixed(*ir.value(node).shape[2:], *ir.value(node.all_input_nodes[0]).shape[2:])


@rewrite(kernel_bugs.SHORT_FILTER)
@rewrite(aten.upsample_bicubic2d.default, aten.upsample_bicubic2d.vec, when=_is_dynamic)
@rewrite(*(f"aten.{name}.{form}" for name in _FILTERS for form in ("default", "vec")), when=_lacks_a_right_kernel)
def resize(x: Tensor, _size: Any, align_corners: bool, *factors: Any, node: Node) -> Tensor:
    if len(factors) == 1:  # One overload has a list for the two scale factors.
        factors = factors[0] or (None, None)
    kind = _FILTERS[op_info.family(node)]
    for dim in (3, 2):
        old, new = x.shape[dim], ir.value(node).shape[dim]
        if fixed(old, new) and old == new:
            continue
        factor = None if align_corners else factors[dim - 2]
        scale = _find_scale(old, new, factor, align_corners=align_corners)
        if kind.antialias:
            taps = _count_taps(kind, old, new, factor, align_corners=align_corners)
            places, weights = _weigh_with_antialias(kind, old, new, scale, taps)
        else:
            scale = scale.float() if x.dtype == torch.float32 else scale  # PyTorch's places are rounded as these are.
            places, weights = _weigh_neighbours(kind, old, new, scale, align_corners=align_corners)
        if x.dtype == torch.uint8:
            integers, one = _as_fixed_point(weights)
            total = _add_up_taps(x, dim, places, integers)
            x = ((total + one // 2) // one).clamp(0, 255).to(torch.uint8)
        else:
            x = _add_up_taps(x, dim, places, weights.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)
    return x


_IN_TWO_DIMS = {
    aten.upsample_nearest3d.vec: aten.upsample_nearest2d.vec,
    aten.upsample_trilinear3d.vec: aten.upsample_bilinear2d.vec,
}


@rewrite(*_IN_TWO_DIMS, when=lambda node: ir.value(node).is_floating_point() and fixed(*ir.value(node).shape[1:]))
def resize_volume(x: Tensor, size: list[int] | None, *rest: Any, node: Node) -> Any:
    """Resize along the depth, as an image of one column whose pixels are whole slices, and then each slice."""
    *options, factors = rest
    if not fixed(*x.shape[1:]):
        return NotImplemented
    op, (batch, channels, depth, height, width) = _IN_TWO_DIMS[node.target], x.shape  # type: ignore[index]
    column = x.permute(0, 2, 3, 4, 1).reshape(batch, depth, 1, -1).permute(0, 3, 1, 2)
    column = op(column, size and [size[0], 1], *options, factors and [factors[0], 1.0])
    volume = column.permute(0, 2, 3, 1).reshape(batch, -1, height, width, channels).permute(0, 4, 1, 2, 3)
    return batch_as_slices(op(slices_as_batch(volume), size and size[1:], *options, factors and factors[1:]), batch)


def _find_scale(old: Any, new: Any, factor: float | None, *, align_corners: bool) -> Tensor:
    """Return the distance between two pixels of the result, in pixels of the input."""
    old, new = (torch.scalar_tensor(size, dtype=torch.float64) for size in (old, new))
    if align_corners:
        scale = torch.where(new > 1, (old - 1) / (new - 1), 0)
    else:
        scale = torch.full_like(old, 1 / factor) if factor else old / new
    return torch.where(old == new, 1, scale)


def _count_taps(kind: _Filter, old: Any, new: Any, factor: float | None, *, align_corners: bool) -> Any:
    """Return a number of pixels that the widened filter never exceeds."""
    if factor:
        scale = 1 / factor
    elif fixed(old, new):
        scale = (old - 1) / max(new - 1, 1) if align_corners else old / new
    else:
        return 2 * kind.radius * (old // new + 1) * (2 if align_corners else 1) + 1
    return 2 * math.ceil(kind.radius * max(scale, 1)) + 1


def _weigh_with_antialias(kind: _Filter, old: Any, new: Any, scale: Tensor, taps: Any) -> tuple[Tensor, Tensor]:
    """Return [taps, new] tables of places and weights. The filter is cut off at the border, and adds up to 1."""
    width = scale.clamp(min=1)
    centres = scale * (torch.arange(new, dtype=torch.float64) + 0.5)
    first = (centres - kind.radius * width + 0.5).floor().clamp(min=0)
    places = first + torch.arange(taps, dtype=torch.float64).unsqueeze(1)
    weights = torch.where(places < old, kind.weigh(((places - centres + 0.5) * (1 / width)).abs()), 0)
    return places.long().clamp(max=old - 1), weights / weights.sum(0)


def _weigh_neighbours(
    kind: _Filter, old: Any, new: Any, scale: Tensor, *, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """Return [taps, new] tables of places and weights. The pixel at the border also stands for those beyond it."""
    pixels = torch.arange(new, dtype=scale.dtype)
    centres = scale * pixels if align_corners else scale * (pixels + 0.5) - 0.5
    steps = torch.arange(1 - kind.radius, 1 + kind.radius, dtype=scale.dtype).unsqueeze(1)
    weights = kind.weigh((steps - (centres - centres.floor())).abs())
    places = (centres.floor() + steps).long().clamp(min=0).clamp(max=old - 1)
    # The taps that read one pixel become one before their weights are rounded.
    merged = torch.where(places.unsqueeze(1) == places, weights, 0).sum(1)
    return places, torch.where(places == F.pad(places[:-1], (0, 0, 1, 0), value=-1), 0, merged)


def weigh_bicubically(pixels: Tensor, old: int, new: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the [pixels, old] weights with which PyTorch computes these pixels of a line that it resizes."""
    centres = (torch.full((), old, dtype=dtype) / new.to(dtype) * (pixels.to(dtype) + 0.5) - 0.5).unsqueeze(1)
    taps = centres.floor() + torch.arange(-1, 3, dtype=dtype)
    weights = _FILTERS["upsample_bicubic2d"].weigh((taps - centres).abs())
    is_read = (1 - (taps.clamp(0, old - 1).unsqueeze(2) - torch.arange(old, dtype=dtype)).abs()).clamp(min=0)
    return (weights.unsqueeze(1) @ is_read).squeeze(1)


def _as_fixed_point(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights as int32, and the integer that stands for 1."""
    powers = 2 ** torch.arange(_MOST_FRACTION_BITS + 1, dtype=torch.float64)
    one = torch.where(weights.max() * powers + 0.5 < 2**15, powers, 1).max()
    return (weights.sign() * (weights.abs() * one + 0.5).floor()).int(), one.int()


def _add_up_taps(x: Tensor, dim: int, places: Tensor, weights: Tensor) -> Tensor:
    def weigh(image: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        return image.index_select(dim, places).to(weights.dtype) * (weights if dim == 3 else weights.unsqueeze(1))

    def add_tap(tap: Tensor, total: Tensor, image: Tensor, *tables: Tensor) -> list[Tensor]:
        return [total + weigh(image, *(table.index_select(0, tap + 1)[0] for table in tables))]

    total, taps = weigh(x, places[0], weights[0]), places.shape[0]
    if not fixed(taps) or taps > _MOST_UNROLLED_TAPS:
        return repeat(taps - 1, add_tap, [total], [x, places, weights])[0]
    for tap in range(1, taps):
        total = total + weigh(x, places[tap], weights[tap])
    return total

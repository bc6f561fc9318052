"""Sliding windows as shifted slices: `unfold`, `fold`, and the convolutions that no backend has a kernel for.

PyTorch's own forms look up each element by its index, and the runtime's convolution is a plain loop. A slice copies
whole rows, and backends can take it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional as F

from lowerkit import ir
from lowerkit.passes.decompositions.layers import for_each_dim
from lowerkit.passes.decompositions.registry import aten, fixed, is_large, rewrite, typical

# A window is taken apart into at most this number of slices along one dim.
_MOST_SLICES = 64
# A convolution copies its input at most about this many times for one matrix product.
_MOST_COPIES = 16
# Up to this number of overlaps, frames are added as shifted slices, and else by their indices.
_MOST_OVERLAPS = 16


class _Window(NamedTuple):
    """A window along one dim."""

    taps: int
    stride: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count_places(self, length: Any) -> Any:
        return (length - self.span) // self.stride + 1


def _read_windows(kernel: Sequence[int], stride: list[int], dilation: list[int]) -> list[_Window]:
    return list(map(_Window, kernel, for_each_dim(stride, len(kernel)), for_each_dim(dilation, len(kernel))))


def _pad_along(x: Tensor, dim: int, before: Any, after: Any) -> Tensor:
    return F.pad(x, [0, 0] * (x.dim() - 1 - dim % x.dim()) + [before, after])


def _pad_image(x: Tensor, padding: list[int]) -> Tensor:
    rows, columns = for_each_dim(padding, 2)
    return F.pad(x, (columns, columns, rows, rows))


def _stack_taps(x: Tensor, dim: int, window: _Window, count: Any) -> Tensor:
    """Return what each tap reads at the first `count` places along `dim`. The taps are a new dim, behind the channels.

    `dim` counts from the back.
    """
    taps, stride, dilation = window
    if stride == 1 or dilation > 1 or not fixed(*x.shape[2:]):
        starts = range(0, window.span, dilation)
        return torch.stack([aten.slice(x, dim, at, at + (count - 1) * stride + 1, stride) for at in starts], 2)
    # With the dim cut into pieces as long as the stride, one slice serves that many taps.
    hops = -(-taps // stride)
    pieces = _pad_along(x, dim, 0, (count + hops - 1) * stride - x.shape[dim]).unflatten(dim, (-1, stride))
    # Merging them into the channels makes a backend transpose them now, so that the slices copy long runs.
    pieces = pieces.movedim(dim, 2).flatten(1, 2)
    shifted = [pieces.narrow(dim, hop, count).unflatten(1, (-1, stride)) for hop in range(hops)]
    return torch.cat([part.narrow(2, 0, min(stride, taps - hop * stride)) for hop, part in enumerate(shifted)], 2)


def _add_taps(frames: Tensor, dim: int, window: _Window, length: Any) -> Tensor:
    """Add what each tap holds to the element that it lies on. The taps are the last dim, and their places `dim`."""
    (taps, stride, dilation), count = window, frames.shape[dim]
    frames = frames.movedim(dim, -2)
    hops = -(-window.span // stride)
    if (taps if stride == 1 else hops) > _MOST_OVERLAPS:
        places = (torch.arange(count).unsqueeze(1) * stride + torch.arange(taps) * dilation).flatten()
        return frames.new_zeros(*frames.shape[:-2], length).index_add(-1, places, frames.flatten(-2)).movedim(-1, dim)
    if stride == 1:
        parts = dict(zip(range(0, hops, dilation), frames.split(1, -1), strict=True))
    else:
        spread = F.pad(frames.unsqueeze(-1), (0, dilation - 1)).flatten(-2) if dilation > 1 else frames
        parts = dict(enumerate(F.pad(spread, (0, hops * stride - taps * dilation)).split(stride, -1)))
    shifted = [F.pad(part, (0, 0, hop, hops - hop)) for hop, part in parts.items()]
    return functools.reduce(torch.add, shifted).flatten(-2).narrow(-1, 0, length).movedim(-1, dim)


@rewrite(aten.unfold_backward.default)
def overlap_and_add(frames: Tensor, shape: list[int], dim: int, size: int, step: int) -> Any:
    """This is the last step of an inverse STFT, whose window has one row for all the channels.

    PyTorch's own form takes an op for each place in the window to broadcast that row.
    """
    if frames.dim() != len(shape) + 1 or not shape or not fixed(size, step):
        return NotImplemented
    dim %= len(shape)
    return _add_taps(frames, dim, _Window(size, step), shape[dim]).expand(shape)


@rewrite(aten.im2col.default, when=is_large)
def unfold(x: Tensor, kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> Any:
    if not fixed(*kernel, *dilation, *padding, *stride) or max(kernel) > _MOST_SLICES:
        return NotImplemented
    rows, columns = _read_windows(for_each_dim(kernel, 2), stride, dilation)
    image = _pad_image(x if x.dim() == 4 else x.unsqueeze(0), padding)
    taps = _stack_taps(image, -1, columns, columns.count_places(image.shape[3]))
    taps = _stack_taps(taps, -2, rows, rows.count_places(image.shape[2]))
    return taps.flatten(1, 3).flatten(2) if x.dim() == 4 else taps.flatten(0, 3).flatten(1)


@rewrite(aten.col2im.default, when=is_large)
def fold(
    x: Tensor, size: list[int], kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> Any:
    if not fixed(*kernel, *dilation, *padding, *stride):
        return NotImplemented
    windows, edges = _read_windows(for_each_dim(kernel, 2), stride, dilation), for_each_dim(padding, 2)
    lengths = [length + 2 * edge for length, edge in zip(for_each_dim(size, 2), edges, strict=True)]
    counts = [window.count_places(length) for window, length in zip(windows, lengths, strict=True)]
    taps = [window.taps for window in windows]
    images = (*x.shape[:-2], x.shape[-2] // math.prod(taps))
    image = _add_patches(x.reshape(math.prod(images), *taps, *counts), windows, lengths)
    return _pad_image(image, [-edge for edge in edges]).unflatten(0, images)


def _add_patches(patches: Tensor, windows: Sequence[_Window], lengths: Sequence[Any]) -> Tensor:
    """Turn [images, rows of taps, columns of taps, height, width] into [images, *lengths]."""
    lines = _add_taps(patches.movedim(1, -1), 2, windows[0], lengths[0])
    return _add_taps(lines.movedim(1, -1), 2, windows[1], lengths[1])


def _has_no_fast_kernel(node: Node) -> bool:
    """Backends pack a constant weight of float32 or less. One that they still decline is not meant for them."""
    x, weight = (ir.value(ir.arguments(node)[name]) for name in ("input", "weight"))
    is_packed = ir.constant(node.args[1]) is not None and x.dtype != torch.float64
    has_few_dims = x.dim() in (3, 4) and x.dtype in (torch.float32, torch.float64)
    return not is_packed and has_few_dims and fixed(*weight.shape[2:]) and is_large(node)


@rewrite(aten.convolution.default, when=_has_no_fast_kernel)
def convolve_by_products(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Any:
    if not fixed(*stride, *padding, *dilation, *output_padding, groups):
        return NotImplemented
    is_a_line, output_padding = x.dim() == 3, output_padding or [0]
    if is_a_line:
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        stride, dilation, padding, output_padding = [1, *stride], [1, *dilation], [0, *padding], [0, *output_padding]
    windows = _read_windows(weight.shape[2:], stride, dilation)
    if transposed:
        y = _multiply_and_fold(x, weight, windows, for_each_dim(output_padding, 2), groups)
        y = _pad_image(y, [-edge for edge in padding])
    elif windows[0].taps <= _MOST_SLICES:
        y = _unfold_and_multiply(_pad_image(x, padding), weight, windows, groups)
    else:
        return NotImplemented
    y = y if bias is None else y + bias.view(-1, 1, 1)
    return y.squeeze(2) if is_a_line else y


def _unfold_and_multiply(x: Tensor, weight: Tensor, windows: Sequence[_Window], groups: int) -> Tensor:
    """Only taps of one row are stacked, so that the memory does not grow with the kernel's area.

    A long row is cut into runs, which all read the same stack, each from its own offset.
    """
    rows, columns = windows
    width = columns.count_places(x.shape[3])
    hop = max(_MOST_COPIES, math.isqrt(columns.taps // columns.stride))
    run = min(hop * columns.stride, columns.taps)
    further = (columns.taps - 1) // run * hop * columns.dilation
    if further:  # The last run may be short, and the taps that it lacks read beyond the end.
        x = F.pad(x, (0, run * columns.dilation))
    stacked = _stack_taps(x, -1, columns._replace(taps=run), width + further)
    products = []
    for index, part in enumerate(weight.split(run, 3)):
        taps = stacked.narrow(4, index * hop * columns.dilation, width).narrow(2, 0, part.shape[3])
        products += _multiply_rows(taps, part, rows, groups)
    return functools.reduce(torch.add, products)


def _multiply_rows(taps: Tensor, weight: Tensor, rows: _Window, groups: int) -> list[Tensor]:
    """Return what each row of the kernel adds to the result. `taps` is [batch, channels, taps, height, width]."""
    batch, height, outputs = taps.shape[0], rows.count_places(taps.shape[3]), weight.shape[0]

    def multiply(matrices: Tensor, lines: Tensor) -> Tensor:
        """`matrices` is [outputs, rows, channels, taps]."""
        inner, count = weight.shape[1] * weight.shape[3], matrices.shape[1]
        columns = lines.reshape(batch, groups, inner, math.prod(lines.shape[3:]))
        product = matrices.reshape(groups, outputs // groups * count, inner) @ columns
        return product.reshape(batch, outputs, count, *lines.shape[3:])

    def shift(lines: Tensor, row: int) -> Tensor:
        top = row * rows.dilation
        return aten.slice(lines, 3, top, top + (height - 1) * rows.stride + 1, rows.stride)

    # Either the taps or the products are shifted for each row. The second copies less, if few lines go to waste.
    has_fewer_outputs = typical(outputs) <= typical(taps.shape[1] * taps.shape[2])
    if has_fewer_outputs and 1 < rows.taps <= _MOST_COPIES and 2 * typical(taps.shape[3]) <= 3 * typical(height):
        products = multiply(weight.transpose(1, 2), taps)
        return [shift(products.narrow(2, row, 1), row).squeeze(2) for row in range(rows.taps)]
    return [multiply(weight.select(2, row).unsqueeze(1), shift(taps, row)).squeeze(2) for row in range(rows.taps)]


def _multiply_and_fold(x: Tensor, weight: Tensor, windows: Sequence[_Window], beyond: list[int], groups: int) -> Tensor:
    """Give each pixel its patch of the result by one product, and add up the patches."""
    matrices = weight.reshape(groups, weight.shape[0] // groups, -1).transpose(1, 2)
    patches = matrices @ x.flatten(2).unflatten(1, (groups, weight.shape[0] // groups))
    images = x.shape[0], groups * weight.shape[1]
    lengths = [(count - 1) * window.stride + window.span for window, count in zip(windows, x.shape[2:], strict=True)]
    y = _add_patches(patches.reshape(math.prod(images), *weight.shape[2:], *x.shape[2:]), windows, lengths)
    return F.pad(y, (0, beyond[1], 0, beyond[0])).unflatten(0, images)

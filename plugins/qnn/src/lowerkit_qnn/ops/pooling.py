"""Pools and resizing."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from lowerkit.plugin import (
    CHANNELS_LAST,
    Int8,
    Op,
    TensorType,
    Window,
    pad,
    pool_windows,
    require,
    resize_matrices,
    whole_factors,
)
from lowerkit_qnn.graph import QnnValue, require_float, with_rank
from lowerkit_qnn.ops.convolution import NHWC, describe_windows
from lowerkit_qnn.ops.matrices import along
from lowerkit_qnn.ops.reductions import reduce
from lowerkit_qnn.ops.table import aten, rule

Scales = list[float] | None


@rule(aten.max_pool2d_with_indices.default, layout=CHANNELS_LAST, int8=Int8.SHARES_QPARAMS)
def max_pool(
    x: QnnValue, kernel: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
) -> tuple[QnnValue, None]:
    require(set(dilation) == {1}, f"dilation={dilation}: QNN's pools have none")
    return _pool("PoolMax2d", x, pool_windows(x.shape[-2:], kernel, stride, padding, dilation, ceil_mode)), None


@rule(aten.avg_pool2d.default, layout=CHANNELS_LAST)
def avg_pool(
    x: QnnValue, kernel: list[int], stride: list[int], padding: list[int], ceil_mode: bool, count_include_pad: bool
) -> QnnValue:
    """PyTorch never counts what `ceil_mode` adds, so the padding that does count goes into the tensor."""
    windows = pool_windows(x.shape[-2:], kernel, stride, padding, [1, 1], ceil_mode)
    if count_include_pad:
        x = pad(x, {dim: (edge, edge) for dim, edge in enumerate(padding, x.rank - 2)}, 0)
        windows = [window._replace(before=0, after=window.after - window.before) for window in windows]
    return _pool("PoolAvg2d", x, windows, count_pad_for_edges=False)


def _pool(kind: str, x: QnnValue, windows: Sequence[Window], **params: Any) -> QnnValue:
    require_float(x)
    image = with_rank(x, 4).arranged(NHWC)
    sizes = [window.output_size(size) for window, size in zip(windows, x.shape[-2:], strict=True)]
    params |= describe_windows(windows) | {"filter_size": [window.kernel for window in windows]}
    return x.graph.emit(kind, [image], (*image.shape[:2], *sizes), NHWC, **params).reshaped((*x.shape[:-2], *sizes))


@rule(aten._adaptive_avg_pool2d.default, layout=CHANNELS_LAST)
def adaptive_avg_pool(x: QnnValue, size: list[int], *, out: TensorType) -> QnnValue:
    if size == [1, 1]:
        return reduce("ReduceMean", x, [x.rank - 2, x.rank - 1])
    return _multiply_by_matrices(x, resize_matrices(aten._adaptive_avg_pool2d.default, x, out))


@rule(aten.upsample_nearest2d.vec, layout=CHANNELS_LAST, preserve=True, int8=Int8.SHARES_QPARAMS)
def nearest(x: QnnValue, _size: list[int] | None, scales: Scales, *, out: TensorType) -> QnnValue:
    if whole_factors(x, out, scales):
        return _resize("ResizeNearestNeighbor", x, out, align_corners=False, half_pixel_centers=False)
    return _multiply_by_matrices(x, resize_matrices(aten.upsample_nearest2d.default, x, out, scales=scales))


def _register(op: Op) -> None:
    @rule(op.overloadpacket.vec, layout=CHANNELS_LAST, preserve=True)
    def resize(x: QnnValue, _size: list[int] | None, corners: bool, scales: Scales, *, out: TensorType) -> QnnValue:
        """QNN places its samples by the sizes, as PyTorch does unless it is given a factor that is not whole."""
        if op is aten.upsample_bilinear2d.default and (not scales or whole_factors(x, out, scales)):
            return _resize("ResizeBilinear", x, out, align_corners=corners, half_pixel_centers=not corners)
        return _multiply_by_matrices(x, resize_matrices(op, x, out, corners, scales=scales))


for _name in ("upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"):
    _register(getattr(aten, _name).default)


def _resize(kind: str, x: QnnValue, out: TensorType, **params: Any) -> QnnValue:
    require_float(x)
    return x.graph.emit(kind, [x.arranged(NHWC)], out.shape, NHWC, **params)


def _multiply_by_matrices(x: QnnValue, matrices: Iterable[tuple[int, torch.Tensor]]) -> QnnValue:
    for dim, matrix in matrices:
        x = along(x, dim, x.graph.constant(matrix.to(x.dtype)))
    return x

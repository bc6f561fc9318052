"""Pools and resizing."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce

import torch
from coremltools.converters.mil import Builder as mb

from lowerkit.plugin import Op, TensorType, Window, pool_windows, resize_matrices, whole_factors
from lowerkit_coreml.graph import MilGraph, MilValue, Var
from lowerkit_coreml.movement import pad, sliced, with_rank
from lowerkit_coreml.ops.table import aten, rule

Scales = list[float] | None


@rule(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def max_pool(
    graph: MilGraph,
    x: MilValue,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> tuple[Var, None]:
    windows = pool_windows(x.shape[-len(kernel) :], kernel, stride, padding, dilation, ceil_mode)
    if set(dilation) == {1}:
        return _pool("max_pool", x.var, windows), None
    y = x.var  # Core ML's pools have no dilation. One dim after another, it is the maximum of some slices.
    for dim, window in enumerate(windows, x.rank - len(windows)):
        y = pad(graph, y, {dim: (window.before, window.after)}, -math.inf)
        starts = range(0, window.span, window.dilation)
        taps = [sliced(graph, y, dim, start, start - starts[-1] or None, window.stride) for start in starts]
        y = reduce(lambda a, b: mb.maximum(x=a, y=b), taps)
    return y, None


@rule(aten.avg_pool2d.default, aten.avg_pool3d.default)
def avg_pool(
    graph: MilGraph,
    x: MilValue,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Var:
    """PyTorch never counts what `ceil_mode` adds, so the padding that does count goes into the tensor."""
    windows = pool_windows(x.shape[-len(kernel) :], kernel, stride, padding, [1] * len(kernel), ceil_mode)
    y = x.var
    counts = bool(divisor) or (count_include_pad and all(window.before == window.after for window in windows))
    if count_include_pad and not counts:
        y = pad(graph, y, {dim: (edge, edge) for dim, edge in enumerate(padding, x.rank - len(kernel))}, 0)
        windows = [window._replace(before=0, after=window.after - window.before) for window in windows]
    y = _pool("avg_pool", y, windows, exclude_padding_from_average=not counts)
    return mb.mul(x=y, y=graph.number(math.prod(kernel) / divisor)) if divisor else y


def _pool(name: str, x: Var, windows: Sequence[Window], **options: bool) -> Var:
    y = getattr(mb, name)(
        x=with_rank(x, len(windows) + 2),
        kernel_sizes=[window.kernel for window in windows],
        strides=[window.stride for window in windows],
        pad_type="custom",
        pad=[side for window in windows for side in (window.before, window.after)],
        **options,
    )
    return mb.squeeze(x=y, axes=[0]) if y.rank > x.rank else y


@rule(aten._adaptive_avg_pool2d.default)
def adaptive_avg_pool(graph: MilGraph, x: MilValue, size: list[int], *, out: TensorType) -> Var:
    if out.shape[-2:] == (1, 1):
        return mb.reduce_mean(x=x.var, axes=[-2, -1], keep_dims=True)
    steps = [old // new for old, new in zip(x.shape[-2:], size, strict=True) if isinstance(old, int) and not old % new]
    if len(steps) == 2:
        return _pool("avg_pool", x.var, [Window(step, step, 1, 0, 0) for step in steps])
    return _multiply_by_matrices(graph, x.var, resize_matrices(aten._adaptive_avg_pool2d.default, x, out))


@rule(aten.upsample_nearest2d.vec, symbolic=["output_size"])
def nearest(graph: MilGraph, x: MilValue, _size: list[int] | None, scales: Scales, *, out: TensorType) -> Var:
    if factors := whole_factors(x, out, scales):
        return mb.upsample_nearest_neighbor(x=x.var, scale_factor_height=factors[0], scale_factor_width=factors[1])
    return _multiply_by_matrices(graph, x.var, resize_matrices(aten.upsample_nearest2d.default, x, out, scales=scales))


def _register(op: Op) -> None:
    @rule(op.overloadpacket.vec, symbolic=["output_size"])
    def resize(
        graph: MilGraph, x: MilValue, _size: list[int] | None, corners: bool, scales: Scales, *, out: TensorType
    ) -> Var:
        """At other factors Core ML places its samples differently from PyTorch."""
        if op is aten.upsample_bilinear2d.default and (factors := whole_factors(x, out, scales)):
            height, width = factors
            return mb.upsample_bilinear(
                x=x.var, scale_factor_height=height, scale_factor_width=width, align_corners=corners
            )
        return _multiply_by_matrices(graph, x.var, resize_matrices(op, x, out, corners, scales=scales))


for _op in (
    aten.upsample_bilinear2d,
    aten.upsample_bicubic2d,
    aten._upsample_bicubic2d_aa,
    aten._upsample_bilinear2d_aa,
):
    _register(_op.default)


def _multiply_by_matrices(graph: MilGraph, x: Var, matrices: Iterable[tuple[int, torch.Tensor]]) -> Var:
    for dim, matrix in matrices:
        x = mb.linear(x=x, weight=graph.floats(matrix)) if dim == -1 else mb.matmul(x=graph.floats(matrix), y=x)
    return x

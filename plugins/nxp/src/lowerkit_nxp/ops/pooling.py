"""Pools and resizing, in two dims. PyTorch writes pools in one dim with these."""

import math
from collections.abc import Sequence

from lowerkit.plugin import CHANNELS_LAST, Int8, TensorType, Window, example, pad, pool_windows, require
from lowerkit_nxp.graph import TfliteValue, with_rank
from lowerkit_nxp.ops.convolution import NHWC, pad_for_windows, require_window, strides
from lowerkit_nxp.ops.table import aten, rule


@rule(aten.max_pool2d_with_indices.default, layout=CHANNELS_LAST, int8=Int8.SHARES_QPARAMS)
def max_pool(
    x: TfliteValue, kernel: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
) -> tuple[TfliteValue, None]:
    """Neutron's max pool has no `ceil_mode`, but padding with the lowest value does the same."""
    require(set(dilation) == {1}, f"dilation {tuple(dilation)}: Neutron's pools have no dilation")
    windows = pool_windows(x.shape[-2:], kernel, stride, padding, dilation, ceil_mode)
    return _pool("MAX_POOL_2D", x, windows, -math.inf), None


@rule(aten.avg_pool2d.default, layout=CHANNELS_LAST, int8=Int8.SHARES_QPARAMS)
def avg_pool(
    x: TfliteValue, kernel: list[int], stride: list[int], padding: list[int], ceil_mode: bool, count_include_pad: bool
) -> TfliteValue:
    """Padding is an operator before the pool, so the average always counts it."""
    windows = pool_windows(x.shape[-2:], kernel, stride, padding, [1, 1], ceil_mode)
    if count_include_pad:
        x = pad(x, {x.rank - 2 + side: (edge, edge) for side, edge in enumerate(padding)}, 0)
        windows = [w._replace(before=0, after=w.after - edge) for w, edge in zip(windows, padding, strict=True)]
    require(
        not any(window.before or window.after for window in windows),
        "count_include_pad=False or ceil_mode=True shortens its windows at the edge, and Neutron's are all of one size",
    )
    return _pool("AVERAGE_POOL_2D", x, windows, 0)


@rule(aten._adaptive_avg_pool2d.default, layout=CHANNELS_LAST, int8=Int8.SHARES_QPARAMS)
def adaptive_avg_pool(x: TfliteValue, size: list[int]) -> TfliteValue:
    steps = [divmod(old, new) for old, new in zip(x.sizes[-2:], size, strict=True)]
    require(not any(rest for _, rest in steps), f"{x.sizes[-2:]} to {tuple(size)} takes windows of several sizes")
    return _pool("AVERAGE_POOL_2D", x, [Window(step, step, 1, 0, 0) for step, _ in steps], 0)


def _pool(kind: str, x: TfliteValue, windows: Sequence[Window], fill: float) -> TfliteValue:
    require_window(x, windows)
    shape = (*x.shape[:-2], *map(Window.output_size, windows, x.shape[-2:]))
    x = pad_for_windows(with_rank(x, 4).arranged(NHWC), windows, fill)
    size = {"filterHeight": windows[0].kernel, "filterWidth": windows[1].kernel}
    return x.graph.op(kind, [x], (1, *shape)[-4:], NHWC, None, **strides(windows), **size).reshaped(shape)


@rule(aten.upsample_nearest2d.vec, layout=CHANNELS_LAST, int8=Int8.SHARES_QPARAMS, preserve=True)
def nearest(x: TfliteValue, _size: list[int] | None, scales: list[float] | None, *, out: TensorType) -> TfliteValue:
    return _resize("RESIZE_NEAREST_NEIGHBOR", x, scales, out)


@rule(aten.upsample_bilinear2d.vec, layout=CHANNELS_LAST, int8=Int8.SHARES_QPARAMS, preserve=True)
def bilinear(
    x: TfliteValue, _size: list[int] | None, align_corners: bool, scales: list[float] | None, *, out: TensorType
) -> TfliteValue:
    scales = None if align_corners else scales
    return _resize("RESIZE_BILINEAR", x, scales, out, alignCorners=align_corners, halfPixelCenters=not align_corners)


def _resize(kind: str, x: TfliteValue, scales: list[float] | None, out: TensorType, **options: bool) -> TfliteValue:
    allowed = x.graph.target.resize_factors
    # With aligned corners, the factor is that between the gaps of the pixels, of which there is one fewer.
    corner = 1 if options.get("alignCorners") else 0
    sizes = zip(x.sizes[2:], map(example, out.shape[2:]), strict=True)
    factors = scales or [(new - corner) / (old - corner) if old > corner else math.inf for old, new in sizes]
    shown = " and ".join(f"{factor:.3g}" for factor in factors)
    require(set(factors) <= set(allowed), f"it scales by {shown}, and Neutron only by {', '.join(map(str, allowed))}")
    if out.shape == x.shape:
        return x
    return x.graph.op(kind, [x.arranged(NHWC), x.graph.numbers(out.shape[2:])], out.shape, NHWC, None, **options)

"""Pools in two dims. PyTorch writes those in one dim with these, and the core those in three."""

import math
from collections.abc import Sequence

from lowerkit.plugin import CHANNELS_LAST, Int8, TensorType, Window, pad, pool_windows, static
from lowerkit_xnnpack.arithmetic import in_float32
from lowerkit_xnnpack.contraction import mean
from lowerkit_xnnpack.convolutions import NHWC, POINT, spacing
from lowerkit_xnnpack.graph import XnnValue, require_float, with_rank
from lowerkit_xnnpack.movement import squeeze, subsample
from lowerkit_xnnpack.ops.resizing import resize_by_matrices
from lowerkit_xnnpack.ops.table import aten, rule

# XNNPACK's max pool reads this number of taps at once, however few are left.
_TAPS_IN_A_PASS = 9


@rule(aten.max_pool2d_with_indices.default, layout=CHANNELS_LAST, int8=Int8.SHARES_QPARAMS)
def max_pool(
    x: XnnValue, kernel: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
) -> tuple[XnnValue, None]:
    windows = pool_windows(x.shape[-2:], kernel, stride, padding, dilation, ceil_mode)
    # XNNPACK pads by repeating the edge, which a dilated window may otherwise have stepped over.
    if any(window.dilation > 1 for window in windows):
        x, windows = _pad_beforehand(x, windows, [(window.before, window.after) for window in windows], -math.inf)
    height, width = windows
    if _is_faster_dim_by_dim(height, width):
        x, width = _pool("MaxPooling2d", x, [POINT, width]), POINT
    return _pool("MaxPooling2d", x, [height, width]), None


def _is_faster_dim_by_dim(height: Window, width: Window) -> bool:
    """Return whether pooling the rows and then the columns takes fewer passes, as where large windows overlap."""
    rows, columns, whole = (
        math.ceil(taps / _TAPS_IN_A_PASS) for taps in (width.kernel, height.kernel, width.kernel * height.kernel)
    )
    return rows * height.stride + columns < whole


@rule(aten.avg_pool2d.default, layout=CHANNELS_LAST)
@in_float32
def avg_pool(
    x: XnnValue,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> XnnValue:
    """XNNPACK does not count its own padding, so what must count is padded beforehand."""
    windows = pool_windows(x.shape[-2:], kernel, stride, padding, [1, 1], ceil_mode)
    if divisor:
        x, windows = _pad_beforehand(x, windows, [(window.before, window.after) for window in windows], 0)
        return _pool("AvgPooling2d", x, windows) * (math.prod(kernel) / divisor)
    if count_include_pad:
        x, windows = _pad_beforehand(x, windows, [(edge, edge) for edge in padding], 0)
    return _pool("AvgPooling2d", x, windows)


@rule(aten._adaptive_avg_pool2d.default, layout=CHANNELS_LAST)
@in_float32
def adaptive_avg_pool(x: XnnValue, size: list[int], *, out: TensorType) -> XnnValue:
    if out.shape[-2:] == (1, 1):
        return mean(x, [-2, -1])
    olds = [static(old, "its windows depend on a dynamic height or width") for old in x.shape[-2:]]
    if any(old % new for old, new in zip(olds, size, strict=True)):
        return resize_by_matrices(x, out, aten._adaptive_avg_pool2d.default)
    steps = [old // new for old, new in zip(olds, size, strict=True)]
    return _pool("AvgPooling2d", x, [Window(step, step, 1, 0, 0) for step in steps])


def _pad_beforehand(
    x: XnnValue, windows: Sequence[Window], amounts: Sequence[tuple[int, int]], value: float
) -> tuple[XnnValue, list[Window]]:
    """Move some of the windows' padding into the tensor."""
    pairs = zip(windows, amounts, strict=True)
    rest = [window._replace(before=window.before - a, after=window.after - b) for window, (a, b) in pairs]
    return pad(x, dict(enumerate(amounts, x.rank - 2)), value), rest


def _pool(kind: str, x: XnnValue, windows: Sequence[Window]) -> XnnValue:
    require_float(x)
    if x.rank == 3:
        return squeeze(_pool(kind, with_rank(x, 4), windows), 0)
    height, width = windows
    if height.kernel == width.kernel == 1:  # XNNPACK refuses such a window.
        return subsample(subsample(x, 2, height.stride), 3, width.stride)
    return x.graph.emit(
        kind,
        [x.arranged(NHWC)],
        (*x.shape[:2], height.output_size(x.shape[2]), width.output_size(x.shape[3])),
        NHWC,
        pooling_height=height.kernel,
        pooling_width=width.kernel,
        stride_height=height.stride,
        stride_width=width.stride,
        **spacing(height, width),
    )

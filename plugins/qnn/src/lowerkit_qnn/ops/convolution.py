"""Convolutions in one and two dims. QNN has images as NHWC, and weights as HWIO."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lowerkit.plugin import CHANNELS_LAST, Convolution, Int8, TensorType, Window, channels_last, pad, require
from lowerkit_qnn.graph import QnnValue, per_channel, require_float
from lowerkit_qnn.ops.table import aten, rule

NHWC = channels_last(4)


def describe_windows(windows: Sequence[Window]) -> dict[str, Any]:
    """Return the parameters that convolutions and pools have in common."""
    return {"stride": [one.stride for one in windows], "pad_amount": [[one.before, one.after] for one in windows]}


@rule(aten.convolution.default, layout=CHANNELS_LAST, int8=Int8.WEIGHTED)
def convolution(
    x: QnnValue,
    weight: QnnValue,
    bias: QnnValue | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *,
    out: TensorType,
) -> QnnValue:
    require_float(x)
    require(x.rank in (3, 4), "it convolves in three dims")
    require(weight.data is not None, "its weight is computed at run time", kind="not_constant")
    given = Convolution.from_arguments(weight.shape, stride, padding, dilation, transposed, output_padding)
    geometry = given.in_two_dims()
    if x.rank == 3:
        x, weight = (one.reshaped((*one.shape[:2], 1, one.shape[2])) for one in (x, weight))
    # What a transposed convolution's result has past its windows is added afterwards, and only then the bias.
    own_bias = [bias] if bias and bias.data is not None and not any(geometry.output_padding) else []
    y = (_spread if transposed else _convolve)(x.arranged(NHWC), weight, own_bias, geometry.windows, groups)
    y = pad(y, {dim: (0, amount) for dim, amount in enumerate(geometry.output_padding, 2)}, 0)
    return (y + per_channel(bias, 4) if bias and not own_bias else y).reshaped(out.shape)


def _convolve(
    x: QnnValue, weight: QnnValue, bias: Sequence[QnnValue], windows: Sequence[Window], groups: int
) -> QnnValue:
    x, windows = _take_in_padding(x, windows)
    sizes = [window.output_size(size) for window, size in zip(windows, x.shape[2:], strict=True)]
    params = describe_windows(windows) | {"dilation": [window.dilation for window in windows]}
    is_depthwise = groups == x.shape[1] == weight.shape[0] and groups > 1
    return x.graph.emit(
        "DepthWiseConv2d" if is_depthwise else "Conv2d",
        [x, weight.arranged((2, 3, 1, 0)), *bias],
        (x.shape[0], weight.shape[0], *sizes),
        NHWC,
        **(params if is_depthwise else params | {"group": groups}),
    )


def _take_in_padding(x: QnnValue, windows: Sequence[Window]) -> tuple[QnnValue, Sequence[Window]]:
    """Have a convolution pad by itself where zeros were put around its image, as for TensorFlow's "same" padding."""
    if x.node not in x.graph.zero_padding:
        return x, windows
    source, (of_batch, *of_sides, of_channels) = x.graph.zero_padding[x.node]
    padded = [w._replace(before=w.before + a, after=w.after + b) for w, (a, b) in zip(windows, of_sides, strict=True)]
    if any((*of_batch, *of_channels)) or any(max(w.before, w.after) >= w.span for w in padded):
        return x, windows
    batch, height, width, channels = source.shape
    return replace(x, shape=(batch, channels, height, width), node=source), padded


def _spread(
    x: QnnValue, weight: QnnValue, bias: Sequence[QnnValue], windows: Sequence[Window], groups: int
) -> QnnValue:
    """Emit a transposed convolution."""
    require(groups == 1, f"groups={groups} in a transposed convolution")
    require(all(window.dilation == 1 for window in windows), "it is transposed and dilated")
    sizes = [window.input_size(size) for window, size in zip(windows, x.shape[2:], strict=True)]
    operands = [x, weight.arranged((2, 3, 0, 1)), *bias]
    shape = (x.shape[0], weight.shape[1], *sizes)
    return x.graph.emit("TransposeConv2d", operands, shape, NHWC, **describe_windows(windows))

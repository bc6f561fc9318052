"""Convolutions in one and two dims, and what is written as one."""

import math
from collections.abc import Sequence
from dataclasses import replace

from lowerkit.plugin import (
    CHANNELS_LAST,
    Convolution,
    Int8,
    QParams,
    TensorType,
    Window,
    batch_norm_factors,
    channels_last,
    concat,
    contiguous,
    example,
    narrow,
    pad,
    require,
)
from lowerkit_nxp import weights
from lowerkit_nxp.graph import TfliteValue
from lowerkit_nxp.ops.table import aten, rule

NHWC = channels_last(4)
# The padding mode in which a TensorFlow Lite operator adds no padding of its own.
_VALID = 1
# A grouped convolution takes three operators for each group.
_MAX_GROUPS = 64


@rule(aten.convolution.default, layout=CHANNELS_LAST, int8=Int8.WEIGHTED)
def convolution(
    x: TfliteValue,
    weight: TfliteValue,
    bias: TfliteValue | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *,
    out: TensorType,
) -> TfliteValue:
    require(x.rank in (3, 4), f"Neutron has no convolution in {x.rank - 2} dimensions")
    require(
        x.data is None and weight.data is not None,
        "Neutron needs a constant weight, and an input that is not",
        kind="not_constant",
    )
    geometry = Convolution.from_arguments(weight.shape, stride, padding, dilation, transposed, output_padding)
    windows = geometry.in_two_dims().windows
    if x.rank == 3:
        x, weight = (y.reshaped((*y.shape[:2], 1, y.shape[2])) for y in (x, weight))
    if transposed:
        require(groups == 1, f"groups={groups}: Neutron's transposed convolution has one")
        sizes = (1, *out.shape[2:])[-2:]
        y = _transposed(x, weight.transpose(0, 1), bias, windows, replace(out, shape=(*out.shape[:2], *sizes)))
    else:
        y = convolve(x, weight, bias, windows, groups, out.qparams)
    return y.reshaped(out.shape) if out.rank == 3 else y


def convolve(
    x: TfliteValue,
    weight: TfliteValue,
    bias: TfliteValue | None,
    windows: Sequence[Window],
    groups: int,
    qparams: QParams | None,
) -> TfliteValue:
    depthwise = 1 < groups == x.shape[1]
    if groups > 1 and not depthwise:
        require(groups <= _MAX_GROUPS, f"groups={groups}: Neutron has none, and over {_MAX_GROUPS} are not split up")
        inputs, outputs = weight.sizes[1], weight.sizes[0] // groups
        parts = []
        for group in range(groups):
            channels, first = narrow(x.arranged(NHWC), 1, group * inputs, inputs), group * outputs
            own_bias = bias and narrow(bias, 0, first, outputs)
            parts.append(convolve(channels, narrow(weight, 0, first, outputs), own_bias, windows, 1, qparams))
        return concat(parts, 1, qparams)

    if depthwise and weight.sizes[0] > groups:
        x = _repeat_channels(x, weight.sizes[0] // groups)
    _require_fits(x, weight, windows)
    weight, bias = weights.to_integers(x, weight.arranged(NHWC), bias, qparams)
    shape = (x.shape[0], weight.shape[0], *map(Window.output_size, windows, x.shape[2:]))
    x = pad_for_windows(x.arranged(NHWC), windows, 0)
    height, width = windows
    options = {"dilationHFactor": height.dilation, "dilationWFactor": width.dilation}
    if depthwise:
        assert weight.node.data is not None
        taps = weight.node.data.transpose(0, 3)
        weight = replace(weight, node=replace(weight.node, shape=tuple(taps.shape), data=taps, params={"channels": 3}))
        options["depthMultiplier"] = 1
    kind = "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D"
    return x.graph.op(kind, [x, weight, bias], shape, NHWC, qparams, **strides(windows), **options)


def _repeat_channels(x: TfliteValue, times: int) -> TfliteValue:
    """Repeat each channel in place. Neutron's depthwise convolution is only known to give one output for each."""
    graph, (batch, channels, height, width) = x.graph, x.sizes
    column = graph.reinterpret(x.arranged(NHWC), (batch, height * width, channels, 1), contiguous(4))
    return graph.reinterpret(concat([column] * times, 3, x.grid), (batch, channels * times, height, width), NHWC)


def pad_for_windows(x: TfliteValue, windows: Sequence[Window], fill: float) -> TfliteValue:
    """Pad an image with an operator of its own, as ExecuTorch's Neutron backend does.

    An operator that pads by itself (the mode SAME) has tighter limits on Neutron, such as a stride of 32 in a max pool.
    """
    return pad(x, {2 + side: (window.before, window.after) for side, window in enumerate(windows)}, fill)


def strides(windows: Sequence[Window]) -> dict[str, int]:
    return {"padding": _VALID, "strideH": windows[0].stride, "strideW": windows[1].stride}


def require_window(x: TfliteValue, windows: Sequence[Window]) -> None:
    limit = x.graph.target.max_window
    for name in ("kernel", "stride", "dilation"):
        sizes = tuple(getattr(window, name) for window in windows)
        require(max(sizes) <= limit, f"{name} {sizes}: the most on {x.graph.target.name} is {limit}")


def _require_fits(x: TfliteValue, weight: TfliteValue, windows: Sequence[Window]) -> None:
    require_window(x, windows)
    target = x.graph.target
    count = math.prod(weight.sizes[2:]) * math.ceil(x.sizes[1] / target.macs) * target.macs
    require(
        count <= target.max_weights_per_output,
        f"its kernel times its input channels is {count}, and {target.name} takes {target.max_weights_per_output}",
    )


def _transposed(
    x: TfliteValue, weight: TfliteValue, bias: TfliteValue | None, windows: Sequence[Window], out: TensorType
) -> TfliteValue:
    """The kernel writes all that the windows reach, with the bias alone beyond. Padding is cropped off after."""
    _require_fits(x, weight, windows)
    limit, steps = x.graph.target.max_transposed_stride, tuple(window.stride for window in windows)
    require(all(window.dilation == 1 for window in windows), "Neutron's transposed convolution has no dilation")
    require(max(steps) <= limit, f"stride {steps}: the most for a transposed convolution is {limit}")
    require(all(w.stride <= w.kernel > w.before for w in windows), "its stride or padding is larger than its kernel")
    reached = [
        example(window._replace(before=0, after=0).input_size(size))
        for window, size in zip(windows, x.sizes[2:], strict=True)
    ]
    ends = [window.before + example(size) for window, size in zip(windows, out.shape[2:], strict=True)]
    shape = (*out.shape[:2], *map(max, reached, ends))
    weight, bias = weights.to_integers(x, weight.arranged(NHWC), bias, out.qparams)
    inputs = [x.graph.numbers([shape[dim] for dim in NHWC]), weight, x.arranged(NHWC), bias]
    y = x.graph.op("TRANSPOSE_CONV", inputs, shape, NHWC, out.qparams, dtype=x.dtype, **strides(windows))
    return pad(y, {2 + side: (-windows[side].before, min(ends[side] - reached[side], 0)) for side in (0, 1)}, 0)


@rule(aten._native_batch_norm_legit_no_training.default, layout=CHANNELS_LAST, int8=Int8.RESCALES)
def batch_norm(
    x: TfliteValue,
    weight: TfliteValue | None,
    bias: TfliteValue | None,
    average: TfliteValue,
    variance: TfliteValue,
    _momentum: float,
    eps: float,
    *,
    out: TensorType,
) -> tuple[TfliteValue, None, None]:
    """With no layer before it to fold into, it is a depthwise convolution of one tap."""
    factors, offsets = batch_norm_factors(weight, bias, average, variance, eps)
    require(offsets.isfinite().all(), "its statistics are not finite")
    image = x if x.rank == 4 else x.reshaped((*x.shape[:2], 1, math.prod(x.sizes[2:])))
    taps, point = weights.make_depthwise_weight(x, factors, offsets), [Window(1, 1, 1, 0, 0)] * 2
    y = convolve(image, taps, x.graph.constant(offsets), point, x.sizes[1], out.qparams)
    return y.reshaped(x.shape), None, None

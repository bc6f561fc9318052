"""XNNPACK's convolution node, and a convolution as one matrix product."""

from collections.abc import Sequence
from typing import Any

from lowerkit.plugin import Size, Stored, Window, channels_last, concat, narrow, pad
from lowerkit_xnnpack.contraction import linear
from lowerkit_xnnpack.graph import XnnValue
from lowerkit_xnnpack.movement import reshape, subsample

NHWC = channels_last(4)
# Along a dim with this window, each output reads only its own place.
POINT = Window(kernel=1, stride=1, dilation=1, before=0, after=0)


def convolve(
    x: XnnValue, weight: XnnValue, bias: XnnValue | None, windows: Sequence[Window], groups: int = 1
) -> XnnValue:
    """Convolve an image, whose dims are in PyTorch's order."""
    sizes = [window.output_size(size) for window, size in zip(windows, x.shape[2:], strict=True)]
    return emit_convolution("Conv2d", x, weight, bias, windows, groups, sizes)


def convolve_nhwc(
    x: XnnValue, weight: XnnValue, bias: XnnValue | None, windows: Sequence[Window], groups: int = 1
) -> XnnValue:
    """Convolve an image whose channels are its last dim, as they are in the weight and the result."""
    return convolve(x.permute((0, 3, 1, 2)), weight.permute((0, 3, 1, 2)), bias, windows, groups).permute(NHWC)


def emit_convolution(
    kind: str,
    x: XnnValue,
    weight: XnnValue,
    bias: XnnValue | None,
    windows: Sequence[Window],
    groups: int,
    sizes: Sequence[Size],
    **params: Any,
) -> XnnValue:
    height, width = windows
    inputs = [x.arranged(NHWC), weight.arranged(NHWC)]
    if bias:
        inputs.append(bias)
    return x.graph.emit(
        kind,
        inputs,
        (x.shape[0], weight.shape[0], *sizes),
        NHWC,
        kernel_height=height.kernel,
        kernel_width=width.kernel,
        subsampling_height=height.stride,
        subsampling_width=width.stride,
        groups=groups,
        group_input_channels=weight.shape[1],
        group_output_channels=weight.shape[0] // groups,
        **spacing(height, width),
        **params,
    )


def spacing(height: Window, width: Window) -> dict[str, Any]:
    """Return the fields that convolutions and pools have in common."""
    return {
        "padding_top": height.before,
        "padding_bottom": height.after,
        "padding_left": width.before,
        "padding_right": width.after,
        "dilation_height": height.dilation,
        "dilation_width": width.dilation,
    }


def read_windows(convolution: Stored) -> list[Window]:
    """Return the windows that a node was emitted with."""
    p = convolution.params
    return [
        Window(p[f"kernel_{dim}"], p[f"subsampling_{dim}"], p[f"dilation_{dim}"], p[f"padding_{a}"], p[f"padding_{b}"])
        for dim, a, b in (("height", "top", "bottom"), ("width", "left", "right"))
    ]


def im2col(x: XnnValue, weight: XnnValue, bias: XnnValue | None, windows: Sequence[Window]) -> XnnValue:
    """Do what `convolve_nhwc` does: lay the values under each window side by side, and multiply them by the weights."""
    sizes = [window.output_size(size) for window, size in zip(windows, x.shape[1:3], strict=True)]
    x = pad(x, {dim: (window.before, window.after) for dim, window in enumerate(windows, 1)}, 0)
    for dim in (2, 1):
        window, count = windows[dim - 1], sizes[dim - 1]
        taps = [narrow(x, dim, n, (count - 1) * window.stride + 1) for n in range(0, window.span, window.dilation)]
        x = concat([subsample(tap, dim, window.stride) for tap in taps], 3)
    return linear(x, reshape(weight, (weight.shape[0], x.shape[3])), bias)

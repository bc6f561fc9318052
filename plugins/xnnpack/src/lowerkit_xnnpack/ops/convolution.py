"""Convolutions in one and two dims. The core writes one in three as a sum of these."""

from collections.abc import Callable
from functools import partial

from lowerkit.plugin import CHANNELS_LAST, Convolution, Int8, Window, concat, contiguous, example, pad, require
from lowerkit_xnnpack.arithmetic import in_float32
from lowerkit_xnnpack.contraction import linear
from lowerkit_xnnpack.convolutions import NHWC, convolve, emit_convolution
from lowerkit_xnnpack.depthwise import KERNEL_TAPS, split_depthwise
from lowerkit_xnnpack.graph import XnnValue, require_float
from lowerkit_xnnpack.movement import reshape, squeeze, unsqueeze
from lowerkit_xnnpack.ops.table import aten, rule


@rule(aten.convolution.default, layout=CHANNELS_LAST, int8=Int8.WEIGHTED)
def convolution(
    x: XnnValue,
    weight: XnnValue,
    bias: XnnValue | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> XnnValue:
    require_float(x, weight)
    require(
        weight.data is not None,
        "its weight is computed at run time, and XNNPACK packs weights when it loads",
        kind="not_constant",
    )
    require(x.rank in (3, 4), f"XNNPACK has no convolution in {x.rank - 2} dimensions")
    geometry = Convolution.from_arguments(weight.shape, stride, padding, dilation, transposed, output_padding)
    apply = partial(_transposed if transposed else _regular, geometry=geometry.in_two_dims(), groups=groups)
    constant_bias = bias if bias and bias.data is not None else None
    if x.rank == 3:
        y = squeeze(apply(unsqueeze(x, 2), unsqueeze(weight, 2), constant_bias), 2)
    else:
        y = apply(x, weight, constant_bias)
    if bias and not constant_bias:
        y = y + reshape(bias, (*bias.shape, *[1] * (x.rank - 2)))
    return y


def _regular(x: XnnValue, weight: XnnValue, bias: XnnValue | None, geometry: Convolution, groups: int) -> XnnValue:
    height, width = windows = geometry.windows
    forms = {}
    is_depthwise = 1 < groups == x.shape[1] == weight.shape[0]
    if is_depthwise and height.kernel * width.kernel > KERNEL_TAPS[-1]:
        forms["split"] = partial(split_depthwise, windows=windows, groups=groups)
    forms["direct"] = partial(convolve, windows=windows, groups=groups)
    what = f"depthwise convolution (stride {height.stride}, dilation {height.dilation})"
    return x.graph.choose(what, forms, x, weight, bias)


def _transposed(x: XnnValue, weight: XnnValue, bias: XnnValue | None, geometry: Convolution, groups: int) -> XnnValue:
    forms: dict[str, Callable[..., XnnValue]] = {
        "direct": partial(_transposed_directly, geometry=geometry, groups=groups)
    }
    has_own_patches = all(window == Window(window.stride, window.stride, 1, 0, 0) for window in geometry.windows)
    # The product has the weight in another order, in which integers are lost, and a shared one is stored again.
    may_reorder = weight.node.quantized is None and not weight.node.shared
    if has_own_patches and may_reorder and groups == 1 and not any(geometry.output_padding) and x.is_static(2, 3):
        forms = {"product": _transposed_by_product, **forms}
    return x.graph.choose("transposed convolution", forms, x, weight, bias)


def _transposed_by_product(x: XnnValue, weight: XnnValue, bias: XnnValue | None) -> XnnValue:
    """Where each pixel becomes a patch that overlaps no other, one matrix product makes them all."""
    batch, inputs, height, width = x.shape
    _, outputs, rows, columns = weight.shape
    matrix = reshape(weight.permute((2, 3, 1, 0)), (rows * columns * outputs, inputs))
    biases = bias and concat([bias] * example(rows * columns), 0)
    patches = linear(x.permute(NHWC).arranged(contiguous(4)), matrix, biases)
    patches = x.graph.reinterpret(patches, (batch * height, width, rows, columns * outputs), contiguous(4))
    y = patches.permute((0, 2, 1, 3)).arranged(contiguous(4))
    return x.graph.reinterpret(y, (batch, outputs, height * rows, width * columns), NHWC)


@in_float32  # XNNPACK refuses most of them in float16.
def _transposed_directly(
    x: XnnValue, weight: XnnValue, bias: XnnValue | None, geometry: Convolution, groups: int
) -> XnnValue:
    # The weight goes from [groups * inputs, outputs, ...] to [groups * outputs, inputs, ...]
    inputs, outputs, *kernel = weight.shape
    weight = reshape(
        reshape(weight, (groups, inputs // groups, outputs, *kernel)).transpose(1, 2),
        (groups * outputs, inputs // groups, *kernel),
    )
    windows, beyond = geometry.windows, geometry.output_padding
    # XNNPACK adds output padding by itself only if that is less than the stride.
    native = all(more < window.stride for window, more in zip(windows, beyond, strict=True))
    adjustment = beyond if native else (0, 0)
    sizes = [
        window.input_size(size) + more for window, size, more in zip(windows, x.shape[2:], adjustment, strict=True)
    ]
    adjusted = {"adjustment_height": adjustment[0], "adjustment_width": adjustment[1]}
    y = emit_convolution("ConvTranspose2d", x, weight, bias if native else None, windows, groups, sizes, **adjusted)
    if native:
        return y
    y = pad(y, {2: (0, beyond[0]), 3: (0, beyond[1])}, 0)
    return y if bias is None else y + reshape(bias, (*bias.shape, 1, 1))

"""The equal forms that a convolution or a matrix product can take, once all has been folded into it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch

from lowerkit.plugin import UNBOUNDED, Stored, concat, dynamic_dims, example, in_order, narrow
from lowerkit_xnnpack.arithmetic import clamp
from lowerkit_xnnpack.contraction import linear
from lowerkit_xnnpack.convolutions import POINT, im2col, read_windows
from lowerkit_xnnpack.fuse import WEIGHTED
from lowerkit_xnnpack.graph import XnnGraph, XnnValue, may_be_float16
from lowerkit_xnnpack.winograd import suits_winograd, winograd, winograd_along

DIRECT, IM2COL = "direct", "im2col"


@dataclass(frozen=True)
class Form:
    """One way to compute a group of layers."""

    # This takes the node that the layers read, and returns the nodes of their results.
    build: Callable[[Stored], Sequence[Stored]]
    # The weights are this many times as large as in the usual form.
    growth: float = 1
    # Winograd's forms compute tiles of this height and width at once.
    tile: tuple[int, int] = (1, 1)


def group_layers(outputs: Sequence[Stored]) -> list[list[Stored]]:
    """Return the graph's layers. Fully connected nodes that read one tensor are a group, and any other is alone."""
    groups: dict[object, list[Stored]] = defaultdict(list)
    for node in in_order(outputs):
        if node.kind in WEIGHTED:
            x, weight = node.inputs[:2]
            joinable = node.kind == "FullyConnected" and _is_plain(node) and node.bounds == UNBOUNDED
            groups[(x, may_be_float16(node)) if joinable and not weight.shared else node].append(node)
    return list(groups.values())


def list_forms(group: Sequence[Stored]) -> dict[str, Form]:
    """Return the forms that a group of layers can take, with the usual one first."""

    def unchanged(x: Stored) -> list[Stored]:
        return [replace(layer, inputs=(x, *layer.inputs[1:])) for layer in group]

    layer = group[0]
    if len(group) > 1:
        return {"separate": Form(unchanged), "fused": Form(partial(_join_layers, group))}
    if layer.dtype == torch.int8:
        return {"int8": Form(unchanged), "float": Form(partial(_run_in_float, layer), growth=torch.float32.itemsize)}
    if layer.kind != "Conv2d" or layer.params["groups"] > 1 or not _is_plain(layer) or dynamic_dims(layer.shape[1:]):
        return {}
    windows = read_windows(layer)

    def convolve_by(function: Callable[..., XnnValue], x: Stored) -> list[Stored]:
        image, weight, *bias = _to_values(layer, [x, *layer.inputs[1:]])
        y = function(image, weight, bias[0] if bias else None, windows)
        return [_clamp_in_kernels(y.node, layer.bounds) or clamp(y, *layer.bounds).node]

    def tiled(function: Callable[..., XnnValue], height: int, width: int) -> Form:
        growth = math.prod((step + 2) / 3 for step in (height, width))
        return Form(partial(convolve_by, function), growth, (height, width))

    forms = {DIRECT: Form(unchanged)}
    if windows != [POINT, POINT]:
        forms[IM2COL] = Form(partial(convolve_by, im2col))
    dims = [] if dynamic_dims(layer.shape) else [dim for dim, w in enumerate(windows, 1) if suits_winograd(w)]
    # Larger tiles err two to four times as much as the direct form, which float16 cannot afford.
    steps = (2,) if may_be_float16(layer) else (2, 4)
    for step in steps if dims else ():
        tile = (step, 1) if dims[0] == 1 else (1, step)
        forms[f"Winograd {step}"] = tiled(partial(winograd_along, dims[0], step), *tile)
    for step in steps if len(dims) == 2 else ():
        forms[f"Winograd {step}x{step}"] = tiled(partial(winograd, step), step, step)
    return forms


def _clamp_in_kernels(node: Stored, bounds: tuple[float, float]) -> Stored | None:
    """Return a form's last node with the kernels that compute its values clamping them, if they all can."""
    if node.kind in ("Add", "Subtract", "FullyConnected"):
        return replace(node, bounds=bounds)
    if not XnnGraph.only_moves(node.kind):
        return None
    inputs = [clamped for x in node.inputs if (clamped := _clamp_in_kernels(x, bounds))]
    return replace(node, inputs=tuple(inputs)) if len(inputs) == len(node.inputs) else None


def _join_layers(layers: Sequence[Stored], x: Stored) -> list[Stored]:
    """Run layers that read one tensor, as attention's three projections do, in one product."""
    rows, *weights = _to_values(layers[0], [x, *(layer.inputs[1] for layer in layers)])
    widths = [example(weight.shape[0]) for weight in weights]
    biases = [
        layer.inputs[2].data if layer.inputs[2:] else torch.zeros(n) for layer, n in zip(layers, widths, strict=True)
    ]
    y = linear(rows, concat(weights, 0), rows.graph.constant(torch.cat(biases)))  # type: ignore[arg-type]
    return [
        narrow(y, -1, start, width).node for start, width in zip(accumulate(widths, initial=0), widths, strict=False)
    ]


def _run_in_float(layer: Stored, x: Stored) -> list[Stored]:
    """Run an int8 layer in float, between two conversions."""

    def dequantize(weight: Stored) -> Stored:
        assert weight.data is not None and weight.scales is not None
        data = weight.data * weight.scales.view(-1, *[1] * (weight.data.dim() - 1))
        return Stored("Constant", weight.shape, torch.float32, data=data)

    operands = (Stored("Convert", x.shape, torch.float32, (x,)), *map(dequantize, layer.inputs[1:]))
    floats = replace(layer, dtype=torch.float32, qparams=None, inputs=operands)
    return [Stored("Convert", layer.shape, torch.int8, (floats,), qparams=layer.qparams)]


def _is_plain(layer: Stored) -> bool:
    """Return whether the layer is in float32, with no quantized operand."""
    return all(x.dtype == torch.float32 and x.scales is None and x.kind != "RoundRows" for x in (layer, *layer.inputs))


def _to_values(layer: Stored, nodes: Sequence[Stored]) -> list[XnnValue]:
    """Return the nodes as values of a new graph, which computes in the layer's precision."""
    return list(map(XnnGraph(in_float16=may_be_float16(layer)).adopt, nodes))

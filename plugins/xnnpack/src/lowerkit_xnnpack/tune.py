"""`tune=True`: gives each costly op the form that is fastest on this CPU.

A rule offers forms through `Graph.choose`. Convolutions and matrix products get theirs here, once
scales and activations have been folded into them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from lowerkit.plugin import (
    UNBOUNDED,
    Partition,
    Stored,
    Trial,
    Tuner,
    Window,
    concat,
    constant,
    contiguous,
    dynamic_dims,
    example,
    in_order,
    narrow,
    qparams_of,
    rewrite_nodes,
    tensor_types,
)
from lowerkit_xnnpack.arithmetic import clamp
from lowerkit_xnnpack.contraction import linear
from lowerkit_xnnpack.convolutions import im2col, winograd
from lowerkit_xnnpack.fuse import WEIGHTED, fuse
from lowerkit_xnnpack.graph import Graph, Value
from lowerkit_xnnpack.ops import rule
from lowerkit_xnnpack.serialize import DELEGATE_ID, serialize

aten = torch.ops.aten
# A form takes the node that a group of layers reads, and returns the nodes of their results.
Form: TypeAlias = Callable[[Stored], Sequence[Stored]]
# XNNPACK builds these from several passes or a matrix product, where a portable kernel needs one pass.
_EMULATED = (aten.cumsum.default, aten._log_softmax.default, aten.native_layer_norm.default, aten.var.correction)
# With fewer elements or multiply-adds than these an op takes too little time to tell its forms apart.
_MANY_ELEMENTS, _MANY_PRODUCTS = 1 << 14, 1 << 19
# A portable op costs another delegate call, and the layouts and fusions around it.
_PORTABLE_MARGIN = 0.7
# Float and integer kernels may round to neighbouring steps.
_TWO_STEPS = 2 / 127


def choose(tuner: Tuner, what: str, forms: Mapping[str, Callable[..., Value]], operands: Sequence[Value | None]) -> str:
    """Return the name of the fastest form of an op, for `Graph.choose`."""
    usual_name, usual_form = next(iter(forms.items()))
    computed = [x for x in operands if x and x.data is None]
    if not computed or max(math.prod(map(example, x.shape)) for x in computed) < _MANY_ELEMENTS:
        return usual_name
    # Every form must leave its result in this order, so that the results can be compared.
    order = usual_form(*_copy_operands(operands, Graph())).order

    def make_trial(form: Callable[..., Value]) -> Trial:
        graph = Graph()
        result = form(*_copy_operands(operands, graph))
        return _make_trial(graph.inputs, fuse([result.arranged(order).node]))

    trials = {name: partial(make_trial, form) for name, form in forms.items()}
    key = [(x.shape, x.order) if x else None for x in operands]
    return tuner.fastest(
        f"{what} of {_format_shape(computed[0].shape)}", trials, [_make_blank(x.node) for x in computed], key=key
    )


def _copy_operands(operands: Sequence[Value | None], graph: Graph) -> list[Value | None]:
    """Return the operands in another graph, where each that is no constant is an input."""
    copies: list[Value | None] = []
    for operand in operands:
        if operand is None:
            copies.append(None)
            continue
        node = operand.node
        if operand.data is None:
            node = _make_input(node)
            graph.inputs.append(node)
        copies.append(replace(operand, graph=graph, node=node, unexpanded=None))
    return copies


def why_portable(node: Node, tuner: Tuner) -> str:
    """Return a reason to decline the op if its portable kernel is much faster, and otherwise an empty string."""
    inputs = tuple(x for x in node.all_input_nodes if constant(x) is None)
    if node.target not in _EMULATED or len(inputs) != 1 or not (x := tensor_types(inputs[0])[0]).is_static():
        return ""
    if x.dtype != torch.float32 or math.prod(map(example, x.shape)) < _MANY_ELEMENTS:
        return ""

    def delegated() -> Trial:
        graph = Graph()
        getitems = tuple(node.users) if len(tensor_types(node)) > 1 else ()
        results = rule.emit(Partition((node, *getitems), inputs, getitems or (node,), {}), graph)
        return _make_trial(graph.inputs, fuse([result.node for result in results]))

    key = [x for x in (*node.args, *node.kwargs.items()) if not isinstance(x, Node)]
    forms: dict[str, Any] = {"delegated": delegated, "portable": lambda: node}
    if tuner.fastest(str(node.target), forms, [torch.empty(tuple(map(example, x.shape)))], key=key) == "portable":
        choice = tuner.choices[-1]
        usual, portable = (choice.ms or choice.instructions).values()
        if portable < _PORTABLE_MARGIN * usual:
            unit = "ms" if choice.ms else "instructions"
            return f"tuning found the portable kernel faster on {choice.cpu}: {portable:.2g} {unit} to {usual:.2g}"
    return ""


def tune_layers(outputs: Sequence[Stored], tuner: Tuner) -> list[Stored]:
    """Give each large layer its fastest form, in place, and return the graph's new outputs."""
    # Fully connected nodes that read one tensor are a group. Any other layer is a group by itself.
    layers: dict[object, list[Stored]] = defaultdict(list)
    for node in in_order(outputs):
        if node.kind in WEIGHTED:
            joinable = node.kind == "FullyConnected" and _is_plain(node) and node.bounds == UNBOUNDED
            layers[node.inputs[0] if joinable and not node.inputs[1].shared else (node,)].append(node)
    chosen: dict[Stored, tuple[list[Stored], Form]] = {}
    for group in layers.values():
        first, x = group[0], group[0].inputs[0]
        products = math.prod(map(example, first.shape[:-1] + first.inputs[1].shape))
        if products >= _MANY_PRODUCTS and len(forms := _list_forms(group)) > 1:
            weights = ", ".join(_format_shape(layer.inputs[1].shape) for layer in group)
            what = f"{first.kind} of {_format_shape(x.shape)} by {weights}"
            error = {"error": _TWO_STEPS} if first.dtype == torch.int8 else {}
            trials = {name: partial(_make_trial_of_form, form, x) for name, form in forms.items()}
            name = tuner.fastest(what, trials, [_make_blank(x)], key=first.params, **error)
            chosen.update(dict.fromkeys(group, (group, forms[name])))

    replacements: dict[Stored, Stored] = {}

    def apply_form(node: Stored) -> Stored | None:
        if node in chosen and node not in replacements:  # The first layer of a group replaces them all.
            group, form = chosen[node]
            replacements.update(zip(group, form(node.inputs[0]), strict=True))
        return replacements.get(node)

    return rewrite_nodes(outputs, apply_form)


def _list_forms(group: Sequence[Stored]) -> dict[str, Form]:
    """Return the forms that a group of layers can take, with the usual one first."""

    def unchanged(x: Stored) -> list[Stored]:
        return [replace(layer, inputs=(x, *layer.inputs[1:])) for layer in group]

    layer = group[0]
    if len(group) > 1:
        return {"separate": unchanged, "fused": partial(_join_layers, group)}
    if layer.dtype == torch.int8:
        return {"int8": unchanged, "float": partial(_run_in_float, layer)}
    if layer.kind != "Conv2d" or layer.params["groups"] > 1 or not _is_plain(layer) or dynamic_dims(layer.shape[1:]):
        return {}
    p = layer.params
    windows = [
        Window(p[f"kernel_{dim}"], p[f"subsampling_{dim}"], p[f"dilation_{dim}"], p[f"padding_{a}"], p[f"padding_{b}"])
        for dim, a, b in (("height", "top", "bottom"), ("width", "left", "right"))
    ]

    def convolve_by(function: Callable[..., Value], x: Stored) -> list[Stored]:
        image, weight, *bias = _to_values([x, *layer.inputs[1:]])
        y = function(image, weight, windows, bias[0] if bias else None)
        if y.node.kind in ("Add", "FullyConnected"):
            return [replace(y.node, bounds=layer.bounds)]
        return [clamp(y, *layer.bounds).node]

    forms: dict[str, Form] = {"direct": unchanged, "im2col": partial(convolve_by, im2col)}
    is_dense_3x3 = all((window.kernel, window.stride, window.dilation) == (3, 1, 1) for window in windows)
    if is_dense_3x3 and not dynamic_dims(layer.shape):
        forms |= {f"Winograd {step}x{step}": partial(convolve_by, partial(winograd, step)) for step in (2, 4)}
    return forms


def _join_layers(layers: Sequence[Stored], x: Stored) -> list[Stored]:
    """Run layers that read one tensor, as attention's three projections do, in one product."""
    rows, *weights = _to_values([x, *(layer.inputs[1] for layer in layers)])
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


def _to_values(nodes: Sequence[Stored]) -> list[Value]:
    graph = Graph()
    nodes = [replace(node, data=node.scaled(), factors=()) if node.factors else node for node in nodes]
    return [Value(node.shape, node.dtype, contiguous(len(node.shape)), graph, node) for node in nodes]


def _make_trial_of_form(form: Form, x: Stored) -> Trial:
    return _make_trial([given := _make_input(x)], form(given))


def _make_trial(inputs: Sequence[Stored], results: Sequence[Stored]) -> Trial:
    return Trial(replace(serialize(inputs, results), delegate_id=DELEGATE_ID), list(map(_make_blank, results)))


def _make_input(like: Stored) -> Stored:
    return Stored("Input", like.shape, like.dtype, qparams=qparams_of(like) if like.dtype == torch.int8 else None)


def _make_blank(node: Stored) -> torch.Tensor:
    return torch.empty(tuple(map(example, node.shape)), dtype=node.dtype, device="meta")


def _format_shape(shape: Sequence[Any]) -> str:
    return "x".join(str(example(size)) for size in shape)

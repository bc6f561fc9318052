"""Chooses a precision for each layer, from what the user asks for and what the layer allows.

A layer is an op whose precision is chosen: one with a weight, or one that computes on a backend that has no float.
The ops between the layers follow them, as `int8_region` describes.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import nn
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.ir.patterns import Patterns
from lowerkit.ir.weights import memory
from lowerkit.quantize.roles import Roles
from lowerkit.settings import FLOAT, FP16, INT4, INT8, INT8_DYNAMIC, Quantize

aten = torch.ops.aten
_MATRIX_PRODUCTS = (aten.linear.default, aten.addmm.default, aten.mm.default, aten.matmul.default)
_WEIGHTED_OPS = (*_MATRIX_PRODUCTS, aten.convolution.default, aten.embedding.default)
# This has a mode, or FLOAT, for each layer.
Precisions: TypeAlias = Mapping[OpId, str]


@dataclass(frozen=True)
class Layer:
    node: Node
    precision: str
    # This tells the user why the layer has that precision.
    reason: str


def list_precisions(layers: Mapping[OpId, Layer]) -> dict[OpId, str]:
    return {op_id: layer.precision for op_id, layer in layers.items()}


def read_requested(method: MethodGraph, model: object, settings: Quantize) -> list[Layer]:
    """Return the precision that the user's settings ask for, for every op, whether or not it can be a layer."""
    ops = list(method.ops())
    modules = list(model.named_modules(remove_duplicate=False)) if isinstance(model, nn.Module) else []
    overrides = [(Patterns([pattern], "overrides"), mode) for pattern, mode in settings.overrides.items()]
    overrides.append((Patterns(settings.skip, "skip"), FLOAT))
    for patterns, _ in overrides:
        patterns.bind(modules)
        patterns.require_matches(ops)

    def read(node: Node) -> Layer:
        for patterns, mode in reversed(overrides):  # The last that matches counts.
            if label := patterns.match(node):
                return Layer(node, mode, f"by {label}")
        return Layer(node, settings.mode, f"the mode is {settings.mode}")

    return [read(node) for node in ops]


def choose_layers(requested: Sequence[Layer], roles: Roles, group_size: int) -> dict[OpId, Layer]:
    """Return the layers among the `requested` ops, each with the nearest precision that it can have."""
    tables = {
        memory(ir.constant_data(weight.node))
        for request in requested
        if is_table(request.node) and (weight := op_info.weight_of(request.node))
    }
    layers: dict[OpId, Layer] = {}
    for request in requested:
        if request.precision == FP16:  # See `half`.
            continue
        node = request.node
        weight = op_info.weight_of(node) if node.target in _WEIGHTED_OPS else None
        if weight is None:
            if roles.needs_int8(node) and not op_info.only_moves_data(node):
                layers[ir.identity(node)] = Layer(node, INT8 if request.precision == INT8 else FLOAT, request.reason)
        # A weight that the user has quantized is kept. Few kernels take zero points, so one with those is rounded anew.
        elif ir.value(node).dtype == torch.float32 and ir.scales_of(weight.node) is None:
            layers[ir.identity(node)] = _fit_to_weight(request, weight, roles, tables, group_size)
    return layers


def _fit_to_weight(
    request: Layer, weight: op_info.Weight, roles: Roles, tables: Collection[object], group_size: int
) -> Layer:
    node, mode, data = request.node, request.precision, ir.constant_data(weight.node)
    if mode == FLOAT:
        return request
    # A table needs no backend, since the portable kernel copies rows of any dtype.
    if not is_table(node) and (obstacle := roles.obstacles.get(ir.identity(node))):
        return Layer(node, FLOAT, obstacle)
    if not data.sum().isfinite():
        return Layer(node, FLOAT, "its weight is not finite")
    if is_table(node):
        return Layer(node, INT8, "a table has a scale for each row")
    if mode != INT8 and node.target not in _MATRIX_PRODUCTS:
        return Layer(node, FLOAT, f"{mode} quantizes only matrix products and tables")
    if mode == INT4 and memory(data) in tables:
        return Layer(node, INT8_DYNAMIC, "its weight is tied to an int8 table, and is stored once")
    if mode == INT4 and (inputs := data.shape[1 - weight.channel_dim]) % group_size:
        return Layer(node, INT8_DYNAMIC, f"its {inputs} inputs do not make groups of {group_size}")
    return request


def is_table(node: Node) -> bool:
    """Return whether the op looks up rows of a weight. It has no activation, so only that weight is quantized."""
    return node.target is aten.embedding.default

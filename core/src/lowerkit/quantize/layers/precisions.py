"""Chooses a precision for each layer, from what the user asks for and what the layer allows.

A layer is an op whose precision is chosen: one with a weight, or one that computes on a backend that has no float.
The ops between the layers follow them, as `static_region` describes.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.ir.patterns import Patterns
from lowerkit.ir.quantized import DEQUANTIZE, ROUND_ROWS, QuantizedWeight
from lowerkit.ir.weights import memory
from lowerkit.quantize.layers.roles import Roles
from lowerkit.settings import AUTO, FLOAT, FP16, INT4, INT8, INT8_DYNAMIC, INTEGER_MODES, STATIC_MODES, W8A16, Quantize

aten = torch.ops.aten
# Under "int4", a table with at least this number of elements has 4 bits too. A smaller one would save little.
_LARGE_TABLE = 1 << 20
# A constant with fewer numbers than this, or with one dim as a bias has, is not reported as a weight.
_SMALLEST_WEIGHT = 64
# This has a mode, or FLOAT, for each layer.
Precisions: TypeAlias = Mapping[OpId, str]


@dataclass(frozen=True)
class Layer:
    node: Node
    precision: str
    # This tells the user why the layer has that precision.
    reason: str
    # Whether the user has named this layer, so that only a bound may change its precision.
    is_pinned: bool = False


def list_precisions(layers: Mapping[OpId, Layer]) -> dict[OpId, str]:
    return {op_id: layer.precision for op_id, layer in layers.items()}


def list_integer_layers(ops: Iterable[Node], precisions: Precisions) -> list[Node]:
    """Return those of the ops that multiply an activation by a weight in integers."""
    quantized = [node for node in ops if precisions.get(ir.identity(node)) in INTEGER_MODES]
    return [
        node for node in quantized if node.target in op_info.WEIGHTED and not is_table(node) and op_info.weight_of(node)
    ]


def read_requested(method: MethodGraph, model: object, settings: Quantize, default: str) -> list[Layer]:
    """Return the precision that is asked for, for every op, whether or not it can be a layer.

    `default` is the mode of the settings, or the one that "auto" is trying.
    """
    ops = list(method.ops())
    overrides = bind_overrides(settings, [model])

    def read(node: Node) -> Layer:
        for patterns, mode in reversed(overrides):  # The last that matches counts.
            if label := patterns.match(node):
                return Layer(node, mode, f"by {label}", is_pinned=True)
        return Layer(node, default, f"auto chose {default}" if settings.mode == AUTO else f"the mode is {default}")

    return [read(node) for node in ops]


def require_patterns_match(settings: Quantize, methods: Sequence[MethodGraph], models: Sequence[object]) -> None:
    """Refuse a pattern that matches nothing in any of the methods that have these settings."""
    ops = [node for method in methods for node in method.ops()]
    for patterns, _ in bind_overrides(settings, models):
        patterns.require_matches(ops)


def bind_overrides(settings: Quantize, models: Sequence[object]) -> list[tuple[Patterns, str]]:
    """Return each pattern with its mode. Those of `skip` come last."""
    roots = [model for model in models if isinstance(model, nn.Module)]
    modules = [named for root in roots for named in root.named_modules(remove_duplicate=False)]
    overrides = [(Patterns([pattern], "overrides"), mode) for pattern, mode in settings.overrides.items()]
    overrides.append((Patterns(settings.skip, "skip"), FLOAT))
    for patterns, _ in overrides:
        patterns.bind(modules)
    return overrides


def choose_layers(
    requested: Sequence[Layer], roles: Roles, group_size: int, uses_data: Callable[[Node], bool]
) -> dict[OpId, Layer]:
    """Return the layers among the `requested` ops, each with the nearest precision that it can have.

    Args:
        uses_data: This tells of an op whether calibration data will have a say in its bits.
    """
    weights = {
        request: ir.constant_data(weight.node)
        for request in requested
        if request.node.target in op_info.WEIGHTED and (weight := op_info.weight_of(request.node))
    }
    tied = {memory(data) for request, data in weights.items() if not is_table(request.node)}
    tables = {
        request: _fit_to_table(
            request, data, group_size, may_have_4_bits=uses_data(request.node) or memory(data) not in tied
        )
        for request, data in weights.items()
        if is_table(request.node)
    }
    int8_tables = {memory(weights[request]) for request, table in tables.items() if table.precision != INT4}
    layers: dict[OpId, Layer] = {}
    for request in requested:
        node = request.node
        if request.precision == FP16:  # See `float16.selection`.
            continue
        if request not in weights:
            if roles.needs_int8(node) and not op_info.only_moves_data(node):
                layers[ir.identity(node)] = replace(request, precision=INT8 if request.precision == INT8 else FLOAT)
        elif request.precision == INT4 and find_kept_integers(node) and ir.identity(node) not in roles.obstacles:
            layers[ir.identity(node)] = Layer(node, INT4, "it keeps the 4-bit integers that it has", is_pinned=True)
        elif ir.value(node).dtype == torch.float32 and not (_is_quantized_already(node) or _only_picks_taps(request)):
            layers[ir.identity(node)] = tables.get(request) or _fit_to_weight(request, roles, int8_tables, group_size)
    return layers


def find_kept_integers(layer: Node) -> QuantizedWeight | None:
    """Return the weight of a matrix product, if that has 4 bits already and only its activation is left to quantize."""
    weight = op_info.weight_of(layer) if layer.target in op_info.PRODUCTS_WITH_WEIGHTS else None
    given = ir.quantized_weight(weight.node) if weight else None
    if not (weight and given) or given.bits != 4 or op_info.activation_of(layer).target in (ROUND_ROWS, DEQUANTIZE):
        return None
    return given if given.scales.shape[weight.channel_dim] == given.integers.shape[weight.channel_dim] else None


def _is_quantized_already(layer: Node) -> bool:
    """A weight that the user has quantized is kept. Few kernels take zero points, so one with those is rounded anew."""
    weight = op_info.weight_of(layer)
    quantized = ir.quantized_weight(weight.node) if weight else None
    return quantized is not None and quantized.zero_points is None


def _only_picks_taps(request: Layer) -> bool:
    """Return whether the op is one of the convolutions with which `write_as_products` slices a dynamic dim."""
    if request.node.target is not aten.convolution.default or request.precision not in (INT8_DYNAMIC, INT4):
        return False
    named = ir.arguments(request.node)
    return bool(ir.value(named["weight"]).shape[1] == 1) and _is_a_pattern(ir.constant_data(named["weight"]))


def _is_a_pattern(data: torch.Tensor) -> bool:
    """Return whether a constant has at most two values, as a mask or a starting state does, and no learnt weight."""
    low, high = data.aminmax()
    return bool(((data == low) | (data == high)).all())


def _fit_to_table(request: Layer, data: torch.Tensor, group_size: int, *, may_have_4_bits: bool) -> Layer:
    """A table needs no backend, since the portable kernel copies rows of any dtype."""
    if request.precision in (FLOAT, FP16):
        return request
    if not data.sum().isfinite():
        return Layer(request.node, FLOAT, "its weight is not finite")
    if request.precision != INT4:
        return Layer(request.node, INT8, "a table has a scale for each row")
    if data.shape[1] % group_size:
        return Layer(request.node, INT8, f"the table's rows of {data.shape[1]} do not make groups of {group_size}")
    if request.is_pinned:
        return request
    if data.numel() < _LARGE_TABLE:
        return Layer(request.node, INT8, "the table is so small that 4 bits would save little")
    return request if may_have_4_bits else Layer(request.node, INT8, "a layer that is tied to the table needs 8 bits")


def _fit_to_weight(request: Layer, roles: Roles, int8_tables: Collection[object], group_size: int) -> Layer:
    node, mode = request.node, request.precision
    data, channel_dim = read_weight(node)
    if mode == FLOAT:
        return request
    if obstacle := roles.obstacles.get(ir.identity(node)):
        return Layer(node, FLOAT, obstacle)
    if not data.sum().isfinite():
        return Layer(node, FLOAT, "its weight is not finite")
    if mode == W8A16 and not roles.has_mode(node, W8A16):
        reason = f"it runs on {roles.backends[ir.identity(node)].name}, which lacks the mode {W8A16}"
        is_dynamic = node.target in op_info.PRODUCTS_WITH_WEIGHTS and roles.has_mode(node, INT8_DYNAMIC)
        return Layer(node, INT8_DYNAMIC if is_dynamic else FLOAT, reason)
    if mode in STATIC_MODES and ir.has_mark(node, ir.Mark.RECURRENT):
        return Layer(node, INT8_DYNAMIC, "it is part of a recurrent layer, whose steps share no range")
    if mode not in STATIC_MODES and node.target is aten.convolution.default:
        return Layer(node, FLOAT, _explain_convolution(node, mode))
    if mode == INT4 and memory(data) in int8_tables:
        return Layer(node, INT8_DYNAMIC, "its weight is tied to an int8 table, and is stored once")
    if mode == INT4 and (inputs := data.shape[1 - channel_dim]) % group_size:
        return Layer(node, INT8_DYNAMIC, f"its {inputs} inputs do not make groups of {group_size}")
    return request


def _explain_convolution(node: Node, mode: str) -> str:
    """Return why a convolution was not written as a matrix product."""
    named = ir.arguments(node)
    kernel = ir.value(named["weight"]).shape[2:]
    if named["transposed"] or named["groups"] > 1:
        kind = "a transposed convolution" if named["transposed"] else "a convolution in groups"
    elif len(kernel) > 1 and max(kernel) > 1:
        kind = f"a {'x'.join(map(str, kernel))} convolution"
    else:
        kind = "a convolution with over 32 taps"
    return f"{mode} quantizes only matrix products, and {kind} is not written as one"


def list_other_weights(requested: Sequence[Layer], followers: Collection[OpId]) -> dict[OpId, Layer]:
    """Return those of some ops that have a float weight, though they are no layers, so that the report has them too.

    `followers` are the ops that take the precision of their operands, and their constants with them.
    """
    layers = {}
    for request in requested:
        node = request.node
        constants = [x for x in node.all_input_nodes if ir.constant(x) is not None and not ir.quantized_weight(x)]
        # The first step of a recurrent layer has had its starting state folded into a constant.
        if ir.identity(node) in followers or ir.has_mark(node, ir.Mark.RECURRENT):
            continue
        if any(_is_a_weight(ir.constant_data(x)) for x in constants):
            reason = request.reason if request.precision == FLOAT else _explain_other_weight(node, request.precision)
            layers[ir.identity(node)] = Layer(node, FLOAT, reason)
    return layers


def _is_a_weight(data: torch.Tensor) -> bool:
    is_vector = data.numel() == max(data.shape, default=1)
    return data.is_floating_point() and not is_vector and data.numel() >= _SMALLEST_WEIGHT and not _is_a_pattern(data)


def _explain_other_weight(node: Node, mode: str) -> str:
    if (dtype := ir.tensors(ir.value(node))[0].dtype) != torch.float32:
        return f"it computes in {dtype}, and only float32 is quantized"
    if mode == FP16:
        return "float16 cannot hold its values, or it does not run on a backend that has that mode"
    if op_info.family(node) in op_info.RECURRENT:
        return "a recurrent layer is quantized only on a backend that takes it and has the mode int8-dynamic"
    if op_info.family(node) in ("bmm", "baddbmm", "matmul", "mm", "addmm"):
        return "its constant is not the right operand of a product, as one matrix or a batch of up to 256"
    return "only the weights of convolutions, matrix products and embeddings are quantized"


def is_table(node: Node) -> bool:
    """Return whether the op looks up rows of a weight. It has no activation, so only that weight is quantized."""
    return node.target is aten.embedding.default


def read_weight(layer: Node) -> tuple[Tensor, int]:
    """Return the weight of a layer that has one, and the dim along which its outputs run."""
    weight = op_info.weight_of(layer)
    assert weight
    return ir.constant_data(weight.node), weight.channel_dim

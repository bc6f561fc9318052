"""Multiplies each channel of a tensor by a factor, in the constants that it is computed from if there is a way to.

Each function changes the graph in place. It is for the caller to leave the method computing what it did.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, lazy, op_info
from lowerkit.ir.types import regrouping, type_of
from lowerkit.ir.weights import memory
from lowerkit.quantize.layers.precisions import is_table, read_weight
from lowerkit.quantize.layers.weights import weight_key

aten = torch.ops.aten
# Each of these multiplies one constant of the graph.
Edits: TypeAlias = list[Callable[[], None]]
# These treat each channel by itself, and give a multiple of their result for a positive multiple of their operand.
_ELEMENTWISE = frozenset({"relu", "leaky_relu"})
_POOLS = frozenset({"max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "upsample_nearest2d"})


def has_own_weight(layer: Node, shared: Collection[object]) -> bool:
    """Return whether the layer's channels can be scaled. `shared` has the memory of weights that must not change."""
    is_layer = layer.target in op_info.PRODUCTS_WITH_WEIGHTS or layer.target is aten.convolution.default
    if not is_layer or ir.arguments(layer).get("transposed") or not (weight := op_info.weight_of(layer)):
        return False
    data = ir.constant_data(weight.node)
    is_plain = data.dtype == torch.float32 and not ir.quantized_weight(weight.node)
    return is_plain and memory(data) not in shared and op_info.activation_of(layer) is not weight.node


def spread_over_inputs(layer: Node, by_channel: Tensor) -> Tensor:
    """Return a number for each channel of the layer's activation, in a form that broadcasts to its weight."""
    data, channel_dim = read_weight(layer)
    if layer.target is not aten.convolution.default:
        return by_channel.unsqueeze(channel_dim)
    shape, groups = data.shape, ir.arguments(layer)["groups"]
    by_output = by_channel.view(groups, -1).repeat_interleave(shape[0] // groups, 0)
    return by_output.view(*shape[:2], *[1] * (len(shape) - 2))


def scale_inputs(layer: Node, factors: Tensor) -> None:
    """Multiply the weights that meet each channel of the layer's activation."""
    weight = op_info.weight_of(layer)
    assert weight
    _multiply_constant(layer, weight.node, spread_over_inputs(layer, factors))


def find_tied_lookups(method: MethodGraph) -> dict[Node, list[Node]]:
    """Return each linear layer whose weight is read by nothing else but some embeddings, with those."""
    readers: dict[object, list[Node]] = defaultdict(list)
    for op in method.ops():
        for data in map(ir.constant, op.all_input_nodes):
            if data is not None and data.dim() == 2:
                readers[memory(data)].append(op)
    tied = {}
    for ops in readers.values():
        lookups, layers = [op for op in ops if is_table(op)], [op for op in ops if not is_table(op)]
        is_one_layer = len(layers) == 1 and has_own_weight(layers[0], shared=())
        if lookups and is_one_layer and all(weight_key(lookup) == weight_key(layers[0]) for lookup in lookups):
            tied[layers[0]] = lookups
    return tied


def retie_lookup(lookup: Node, layer: Node, factors: Tensor) -> Node:
    """Give an embedding the weight of a layer whose inputs were scaled, and return the op that scales its rows back."""
    table = ir.arguments(lookup)["weight"]
    with lookup.graph.inserting_before(lookup):
        scaled = ir.add_constant(lookup.graph, read_weight(layer)[0], ir.value(table).fake_mode)
    lookup.replace_input_with(table, scaled)
    if not table.users:
        lookup.graph.erase_node(table)
    return insert_multiplication(lookup, -1, 1 / factors, sorted(lookup.users), "unsmooth")


def plan_scaling_outputs(layer: Node, factors: Tensor) -> Edits | None:
    """Return the edits that multiply each channel of the layer's result, unless its bias is no constant."""
    weight, name = op_info.weight_of(layer), op_info.bias_name(layer)
    assert weight
    bias = ir.arguments(layer)[name] if name else None
    if bias is not None and ir.constant(bias) is None:
        return None
    edits: Edits = [partial(_multiply_constant, layer, weight.node, _along(factors, weight.channel_dim, weight.node))]
    return edits if bias is None else [*edits, partial(_multiply_constant, layer, bias, factors)]


def insert_multiplication(tensor: Node, dim: int, factors: Tensor, readers: Collection[Node], name: str) -> Node:
    """Have `readers`, which are in the order of the graph, read the tensor times the factors."""
    first = next(iter(readers))
    beside = tensor if ir.has_origin(tensor) and len(readers) == len(tensor.users) else first
    with tensor.graph.inserting_before(first):
        constant = ir.add_constant(tensor.graph, _along(factors, dim, tensor), ir.value(tensor).fake_mode)
        product = ir.add_op(aten.mul.Tensor, (tensor, constant), beside, name)
    for reader in readers:
        reader.replace_input_with(tensor, product)
    return product


class ScaleFolder:
    """Finds the constants in which a tensor's factors can be folded, by walking up through the ops that compute it."""

    def __init__(self, shared: Collection[object], *, passes_products: bool) -> None:
        """`shared` is as for `has_own_weight`. With `passes_products`, one side of `a * b` may take the factors."""
        self._shared, self._passes_products = shared, passes_products

    def plan(self, node: Node, dim: int, factors: Tensor) -> Edits | None:
        """Return the edits that multiply the node's result along `dim`, and nothing else, or None if there are none."""
        if ir.is_getitem(node):
            source = node.all_input_nodes[0]
            return self.plan(source, dim, factors) if node.args[1] == 0 and len(source.users) == 1 else None
        family = op_info.family(node)
        if not family:
            return None
        rank = _rank(node)
        dim %= rank
        if has_own_weight(node, self._shared):
            return plan_scaling_outputs(node, factors) if dim == op_info.channel_dim(node) % rank else None
        if node.target in op_info.ROW_NORMS:
            return _plan_norm(node, factors) if dim == rank - 1 else None
        if node.target is aten.mul.Tensor:
            return self._plan_product(node, dim, factors)
        if node.target is aten.add.Tensor:
            return self._plan_shift(node, dim, factors)
        if node.target is aten.cat.default:
            return self._plan_cat(node, dim, factors)
        operand_dim = _follow_dim(node, dim)
        return None if operand_dim is None else self._plan_operand(node, node.args[0], operand_dim, factors)

    def _plan_operand(self, node: Node, operand: Any, dim: int, factors: Tensor) -> Edits | None:
        """Scale an operand that nothing else reads. A negative `dim` allows for its having fewer dims."""
        if not isinstance(operand, Node) or sum(leaf is operand for leaf in ir.leaves(node)) > 1:
            return None
        if ir.constant(operand) is not None:
            is_plain = ir.value(operand).is_floating_point() and not ir.quantized_weight(operand)
            # A constant that is neither a vector nor as long as the channels would grow.
            fits = ir.value(operand).numel() <= len(factors) or _has_channels(operand, dim, factors)
            along = factors.view(-1, *[1] * (-dim - 1 if dim < 0 else _rank(operand) - dim - 1))
            return [partial(_multiply_constant, node, operand, along)] if is_plain and fits else None
        if len(operand.users) > 1 or not _has_channels(operand, dim, factors):
            return None
        return self.plan(operand, dim, factors)

    def _plan_product(self, node: Node, dim: int, factors: Tensor) -> Edits | None:
        sides = [x for x in node.args[:2] if isinstance(x, Node)]
        constants = [x for x in sides if ir.constant(x) is not None]
        for side in constants or (sides if self._passes_products or len(sides) == 1 else []):
            if edits := self._plan_operand(node, side, dim - _rank(node), factors):
                return edits
        return None

    def _plan_shift(self, node: Node, dim: int, factors: Tensor) -> Edits | None:
        if all(ir.constant(side) is None for side in node.args[:2]):
            return None
        return _join([self._plan_operand(node, side, dim - _rank(node), factors) for side in node.args[:2]])

    def _plan_cat(self, node: Node, dim: int, factors: Tensor) -> Edits | None:
        named = ir.arguments(node)
        parts = named["tensors"]
        shares = [factors] * len(parts)
        if dim == named["dim"] % _rank(node):
            shares = list(factors.split([int(ir.value(part).shape[dim]) for part in parts]))
        return _join([self._plan_operand(node, part, dim, share) for part, share in zip(parts, shares, strict=True)])


def _follow_dim(node: Node, dim: int) -> int | None:
    """Return the dim of the op's operand that becomes this dim of its result, if a factor passes through the op."""
    family, named = op_info.family(node), ir.arguments(node)
    if family in _ELEMENTWISE or (family in _POOLS and dim < _rank(node) - 2):
        return dim
    if family == "permute":
        return int(named["dims"][dim] % _rank(node))
    if node.target is aten.select.int:
        return dim + int(dim >= named["dim"] % _rank(named["self"]))
    if node.target is aten.slice.Tensor:
        return None if dim == named["dim"] % _rank(node) else dim
    if node.target is aten.mean.dim:
        rank = _rank(named["self"])
        reduced = {one % rank for one in named["dim"] or range(rank)}
        if named["keepdim"]:
            return None if dim in reduced else dim
        return [one for one in range(rank) if one not in reduced][dim]
    if node.target is aten.view.default or family in ("squeeze", "unsqueeze"):
        shapes = (type_of(ir.value(x)).shape for x in (named["self"], node))
        return next((old[0] for old, new in regrouping(*shapes) or () if new == [dim] and len(old) == 1), None)
    return None


def _plan_norm(norm: Node, factors: Tensor) -> Edits | None:
    named = ir.arguments(norm)
    affine = [x for x in (named["weight"], named.get("bias")) if x is not None]
    if named["weight"] is None or len(set(affine)) < len(affine) or any(ir.constant(x) is None for x in affine):
        return None
    return [partial(_multiply_constant, norm, x, factors) for x in affine]


def _join(plans: list[Edits | None]) -> Edits | None:
    return None if None in plans else [edit for plan in plans for edit in plan or ()]


def _multiply_constant(reader: Node, constant: Node, factors: Tensor) -> None:
    """Give one op a multiple of a constant. Its data stays as it is, since it may be the user's own."""
    data = ir.constant_data(constant)
    with reader.graph.inserting_before(reader):
        scaled = ir.add_constant(reader.graph, lazy.multiply(data, factors), ir.value(constant).fake_mode)
    reader.replace_input_with(constant, scaled)
    if not constant.users:
        ir.release_constant(constant)
        reader.graph.erase_node(constant)


def _along(vector: Tensor, dim: int, tensor: Node) -> Tensor:
    """Return the vector in a form that broadcasts along one dim of the tensor."""
    return vector.view(-1, *[1] * (_rank(tensor) - 1 - dim % _rank(tensor)))


def _has_channels(tensor: Node, dim: int, factors: Tensor) -> bool:
    shape = ir.tensor_types(tensor)[0].shape
    return -len(shape) <= dim < len(shape) and shape[dim] == len(factors)


def _rank(node: Node) -> int:
    return ir.tensors(ir.value(node))[0].dim()

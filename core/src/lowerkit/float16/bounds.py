"""Proves how large a tensor's values can be, whatever finite inputs a method gets.

A norm gives each row a known length, and by Cauchy-Schwarz a linear layer then gives no more than that length times
that of its longest row of weights. So the keys and the values of a transformer have a bound that needs no data.
"""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import op_info
from lowerkit.ir.quantized import DEQUANTIZE, ROUND_ROWS
from lowerkit.ir.types import type_of

aten = torch.ops.aten
# Rounding a row to 256 steps moves an element by at most one step, which is this share of the largest.
_STEP = 2 / 255
# These give no magnitude that their first operand lacks, and keep its rows if they keep its last size.
_KEEPING_ROWS = frozenset({"_to_copy", "embedding", "neg", "view"})
# These only pick and arrange the elements of their float operands.
_ARRANGING = frozenset(
    "cat expand flip index index_select permute repeat roll select slice split_with_sizes squeeze unsqueeze".split()
)


class ValueBound(NamedTuple):
    """No element has a larger magnitude than `largest`, and no row along the last dim a larger Euclidean `length`."""

    largest: float
    length: float = math.inf


_UNKNOWN = ValueBound(math.inf)


class Bounds:
    """Finds the bounds of a graph's float tensors. It reads only the weights that a question depends on."""

    def __init__(self) -> None:
        self._known: dict[Node, ValueBound] = {}

    def of(self, x: Any) -> ValueBound:
        """Return the bound of a node or of a number. It is infinite if none can be proved."""
        if not isinstance(x, Node):
            return ValueBound(abs(x)) if isinstance(x, int | float) else _UNKNOWN
        if x not in self._known:
            largest, length = (math.inf if math.isnan(limit) else limit for limit in self._derive(x))
            self._known[x] = ValueBound(min(largest, length), min(length, largest * math.sqrt(_width(x))))
        return self._known[x]

    def _derive(self, node: Node) -> ValueBound:
        if (data := ir.constant(node)) is not None:
            return _measure(data, -1)
        if ir.is_getitem(node):
            source = node.all_input_nodes[0]
            is_rows = source.target in op_info.ROW_NORMS and node.args[1] == 0
            return self.of(source) if is_rows or op_info.family(source) in _ARRANGING else _UNKNOWN
        family, args = op_info.family(node), node.args
        if family in _KEEPING_ROWS and ir.value(node.all_input_nodes[0]).is_floating_point():
            return self._as_operand(args[0], node)
        if family in _ARRANGING or family == "mean":
            floats = [x for x in node.all_input_nodes if ir.value(x).is_floating_point()]
            return ValueBound(max((self.of(x).largest for x in floats), default=math.inf))
        if family in ("sin", "cos", "tanh", "sigmoid"):
            return ValueBound(1)
        if family in ("clamp", "hardtanh"):
            return ValueBound(max(map(abs, op_info.bounds_of(node))))
        if family in ("add", "sub"):
            a, b, alpha = ir.arguments(node).values()
            return _add(self._as_operand(a, node), _multiply(self._as_operand(b, node), self.of(alpha)))
        if family == "mul":
            if _is_normalized(*args) or _is_normalized(*reversed(args)):
                return ValueBound(math.inf, math.sqrt(_width(node)))
            return _multiply(*(self._as_operand(x, node) for x in args))
        if family == "div" and isinstance(args[1], int | float) and args[1] and not node.kwargs:
            return _multiply(self.of(args[0]), ValueBound(1 / abs(args[1])))
        if node.target in op_info.ROW_NORMS:
            return self._of_norm(node)
        if node.target in op_info.PRODUCTS_WITH_WEIGHTS:
            return self._of_product(node)
        if node.target is ROUND_ROWS:
            largest, length = self.of(args[0])
            return ValueBound(largest * (1 + _STEP), length + largest * _STEP * math.sqrt(_width(node)))
        if node.target is DEQUANTIZE:
            named = ir.arguments(node)
            return ValueBound((named["quant_max"] - named["quant_min"]) * named["scale"])
        return _UNKNOWN

    def _as_operand(self, x: Any, node: Node) -> ValueBound:
        """Return the bound of an operand, whose rows tell nothing of the node's unless they are as long."""
        bound = self.of(x)
        return bound if isinstance(x, Node) and _width(x) == _width(node) else ValueBound(bound.largest)

    def _of_norm(self, node: Node) -> ValueBound:
        named = ir.arguments(node)
        standard = math.sqrt(math.prod(named["normalized_shape"]))
        scaled = _multiply(ValueBound(standard, standard), self.of(named["weight"] or 1))
        return _add(scaled, self.of(named["bias"])) if named.get("bias") else scaled

    def _of_product(self, node: Node) -> ValueBound:
        if not (weight := op_info.weight_of(node)) or node.kwargs:
            return _UNKNOWN
        longest = _measure(ir.constant_data(weight.node), 1 - weight.channel_dim).length
        bias = ir.arguments(node).get(op_info.bias_name(node) or "") or 0
        return ValueBound(self.of(op_info.activation_of(node)).length * longest + self.of(bias).largest)


def _measure(data: torch.Tensor, dim: int) -> ValueBound:
    if not data.numel():
        return ValueBound(0)
    values = torch.atleast_1d(data.detach().float())
    largest, length = torch.linalg.vector_norm(values, math.inf), torch.linalg.vector_norm(values, dim=dim).max()
    return ValueBound(float(largest), float(length))


def _add(a: ValueBound, b: ValueBound) -> ValueBound:
    return ValueBound(a.largest + b.largest, a.length + b.length)


def _multiply(a: ValueBound, b: ValueBound) -> ValueBound:
    return ValueBound(a.largest * b.largest, min(a.length * b.largest, b.length * a.largest))


def _is_normalized(x: Any, factor: Any) -> bool:
    """Return whether the factor is `rsqrt(mean(x ** 2, -1) + epsilon)`, as in an RMS norm that a model writes out."""
    if not isinstance(factor, Node) or not (factor.target is aten.rsqrt.default or _is_power(factor, -0.5)):
        return False
    total = factor.all_input_nodes[0]
    if op_info.family(total) != "add" or total.kwargs or len(total.args) != 2:
        return False
    mean, epsilon = total.args
    if not isinstance(epsilon, int | float) or epsilon <= 0 or getattr(mean, "target", None) is not aten.mean.dim:
        return False
    squares, dims, keeps_dim, _ = ir.arguments(total.all_input_nodes[0]).values()
    is_by_row = keeps_dim and list(dims or ()) in ([-1], [ir.value(squares).dim() - 1])
    is_square = _is_power(squares, 2) or (squares.target is aten.mul.Tensor and squares.args[0] is squares.args[1])
    return bool(is_by_row and is_square and squares.args[0] is x)


def _is_power(node: Node, exponent: float) -> bool:
    return node.target is aten.pow.Tensor_Scalar and bool(node.args[1] == exponent)


def _width(node: Node) -> float:
    """Return the last size of the node's first result. One that is dynamic has no limit here."""
    results = ir.tensors(ir.value(node))
    size = (1, *type_of(results[0]).shape)[-1] if results else math.inf
    return size if isinstance(size, int) else math.inf

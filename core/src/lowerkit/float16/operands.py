"""Reads the values that each op computes with, and sorts the ops into the kinds that the analysis knows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import torch
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.ir import op_info
from lowerkit.ir.types import example, type_of
from lowerkit.upstream.pytorch import Op, pytree, schema

# Each element of the result of these is an element of an operand, or a number that they are given.
_SELECTIONS = frozenset(
    "_to_copy abs amax amin full full_like index_put masked_fill max max_pool2d_with_indices min neg relu "
    "scalar_tensor scatter sort topk tril triu where".split()
)
ADDITIONS = frozenset({"add", "sub", "rsub"})
SUMS = frozenset({"sum", "mean", "cumsum", "avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d"})
CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum"})
PRODUCTS = frozenset({"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "convolution"})
# These ops are made of long sums of products.
LAYERS = PRODUCTS | op_info.RECURRENT | {"scaled_dot_product_attention"}
# A backend folds a batch norm's variance into its scale, and looks after the mask of an attention that it keeps whole.
_LEFT_TO_THE_BACKEND = frozenset({"running_var", "attn_mask"})
_VALUE_TYPES = frozenset({"Tensor", "Optional[Tensor]", "List[Tensor]", "number", "Optional[number]"})


@dataclass(frozen=True)
class ValueOperand:
    """A tensor or a number that an op computes with. An index or a condition is none."""

    # This is the argument's name in the op's schema.
    name: str
    # A number has no node.
    node: Node | None
    # This is the largest finite magnitude in a constant or a number, and None for what is only known at run time.
    magnitude: float | None

    @property
    def is_constant(self) -> bool:
        return self.magnitude is not None


# This has every op and getitem of a graph, in order.
Operands: TypeAlias = Mapping[Node, Sequence[ValueOperand]]


def read_operands(graph: Graph) -> Operands:
    magnitudes = {node: _measure(data) for node in graph.nodes if (data := ir.constant(node)) is not None}
    operands = {}
    for node in graph.nodes:
        if node.op == "call_function":
            operands[node] = [
                ValueOperand(name, x, magnitudes.get(x))
                if isinstance(x, Node)
                else ValueOperand(name, None, _measure_number(x))
                for name, x in _list_values(node)
            ]
    return operands


def list_variables(operands: Sequence[ValueOperand]) -> list[Node]:
    """List the operands that are only known at run time."""
    return [operand.node for operand in operands if operand.node and not operand.is_constant]


def selects(node: Node) -> bool:
    """Return whether the op only picks, arranges or converts the values that it is given, apart from their signs."""
    return ir.is_getitem(node) or op_info.only_moves_data(node) or op_info.family(node) in _SELECTIONS


def is_float32(node: Node) -> bool:
    return any(tensor.dtype == torch.float32 for tensor in ir.tensors(ir.value(node)))


def has_dtype(node: Node, *dtypes: torch.dtype) -> bool:
    return getattr(ir.value(node), "dtype", None) in dtypes


def is_wide_integer(node: Node) -> bool:
    """Return whether the node holds integers of a type whose values float16 cannot count."""
    return has_dtype(node, torch.int64, torch.int32, torch.int16)


def get_exponent(node: Node) -> float | None:
    """Return the fixed power to which the op raises its operand, if that is what it does."""
    family = op_info.family(node)
    if family == "pow":
        exponent = node.args[1]
        data = ir.constant(exponent)
        if data is not None and data.numel() == 1:
            return float(data)
        return exponent if isinstance(exponent, int | float) else None
    if family == "mul" and node.args[0] is node.args[1]:
        return 2
    return {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}.get(family)


def count_terms(product: Node) -> int:
    """Return how many terms a matrix product or a convolution adds up for each element of its result."""
    elements = math.prod(example(size) for size in type_of(ir.tensors(ir.value(product))[0]).shape)
    return op_info.flops(product) // max(2 * elements, 1)


def _list_values(node: Node) -> Iterator[tuple[str, Node | float]]:
    if ir.is_getitem(node):
        yield "self", node.all_input_nodes[0]
    if not isinstance(node.target, Op):
        return
    takes_indices = selects(node) and op_info.family(node) != "_to_copy"
    for (name, given), is_value in zip(ir.arguments(node).items(), _find_value_arguments(node.target), strict=True):
        is_neutral_factor = name in ("alpha", "beta") and given == 1
        if not is_value or is_neutral_factor:
            continue
        for leaf in pytree.tree_leaves(given):
            is_an_index = isinstance(leaf, Node) and takes_indices and not is_float32(leaf)
            if isinstance(leaf, Node | int | float) and not is_an_index:
                yield name, leaf


@cache
def _find_value_arguments(op: Op) -> list[bool]:
    return [str(x.type) in _VALUE_TYPES and x.name not in _LEFT_TO_THE_BACKEND for x in schema(op).arguments]


def _measure(data: torch.Tensor) -> float:
    if not data.numel() or data.is_complex() or data.element_size() == 1:
        return 1.0
    largest = max(abs(float(data.amin())), abs(float(data.amax())))
    return largest if math.isfinite(largest) else float(data.nan_to_num(0, 0, 0).abs().max())


def _measure_number(number: float) -> float:
    return abs(float(number)) if math.isfinite(number) else 0.0  # float16 has infinity too.

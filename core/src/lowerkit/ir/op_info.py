"""What kind of work an op does, which weight it has, and how much arithmetic it is on the example inputs."""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir.types import Shape, Size, example, product, type_of
from lowerkit.upstream.pytorch import Op

aten = torch.ops.aten
_MOVES = frozenset(
    "cat clone constant_pad_nd copy embedding flip gather index index_select pad pixel_shuffle pixel_unshuffle "
    "reflection_pad1d reflection_pad2d reflection_pad3d repeat replication_pad1d replication_pad2d replication_pad3d "
    "roll select_scatter slice_scatter stack _unsafe_view".split()
)
# This has the place of each product's left operand among its arguments.
_MATRIX_PRODUCTS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
_RIGHT_OPERANDS: dict[Any, str] = {aten.mm.default: "mat2", aten.addmm.default: "mat2", aten.matmul.default: "other"}
# These are the matrix products of which one operand may be a weight.
PRODUCTS_WITH_WEIGHTS = (aten.linear.default, *_RIGHT_OPERANDS)
# `weight_of` knows these ops.
WEIGHTED = (*PRODUCTS_WITH_WEIGHTS, aten.convolution.default, aten.embedding.default)
# Beyond these ranges of its operand, each of these activations changes by less than 0.0002.
_SATURATION = {
    "gelu": (-4.0, math.inf),
    "hardswish": (-3.0, math.inf),
    "sigmoid": (-9.0, 9.0),
    "silu": (-11.0, math.inf),
    "tanh": (-5.0, 5.0),
}
_BOUNDED = {"_softmax": (0.0, 1.0), "sigmoid": (0.0, 1.0), "tanh": (-1.0, 1.0)}
# These normalize each row by itself, over the last dims.
ROW_NORMS = (aten.native_layer_norm.default, aten.rms_norm.default)
RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})


def family(node: Node) -> str:
    """Return the op's name without its namespace and overload, such as "add" for aten.add.Tensor."""
    return node.target.overloadpacket.__name__ if isinstance(node.target, Op) else ""


def only_moves_data(node: Node) -> bool:
    """Return whether the op views, copies, picks or pads, and does no arithmetic."""
    return isinstance(node.target, Op) and (node.target.is_view or family(node).removesuffix("_copy") in _MOVES)


def flops(node: Node) -> int:
    """Count the op's arithmetic on the example inputs."""
    return example(symbolic_flops(node))


def symbolic_flops(node: Node) -> Size:
    """Count the op's arithmetic: two for a multiply-add, and else one for each element of its largest tensor."""
    results = ir.tensors(ir.value(node))
    if not isinstance(node.target, Op) or not results or only_moves_data(node):
        return 0
    name, args, out = family(node), list(ir.arguments(node).values()), _shape(results[0])
    if name in ("index_copy", "index_put") and not ir.arguments(node).get("accumulate"):
        return 0  # Writing some rows of a cache is no work on all of it.
    if name in _MATRIX_PRODUCTS:
        return 2 * product(out) * _shape(args[_MATRIX_PRODUCTS[name]])[-1]
    if name.startswith("conv") and len(args) > 2:
        transposed = "transpose" in name or ir.arguments(node).get("transposed")
        return 2 * product(_shape(args[0]) if transposed else out) * product(_shape(args[1])[1:])
    if name == "scaled_dot_product_attention":
        return 2 * product(out[:-1]) * _shape(args[1])[-2] * (_shape(args[1])[-1] + out[-1])
    if name in RECURRENT:
        weights = ir.arguments(node)["params"]
        return 2 * product(out[:-1]) * sum(example(product(_shape(weight))) for weight in weights)
    tensors = [*results, *ir.tensors([ir.value(operand) for operand in node.all_input_nodes])]
    return max((product(_shape(tensor)) for tensor in tensors), key=example)


def _shape(tensor: Any) -> Shape:
    return type_of(ir.value(tensor) if isinstance(tensor, Node) else tensor).shape


class Weight(NamedTuple):
    """The constant weight of a layer."""

    node: Node
    # The layer's output channels run along this dim.
    channel_dim: int


def weight_of(layer: Node) -> Weight | None:
    """Return the weight of a convolution, a matrix product or an embedding, if it is a constant."""
    named = ir.arguments(layer)
    right_operand = _RIGHT_OPERANDS.get(layer.target)
    weight: Any = named.get(right_operand or "weight")
    data = ir.constant(weight)
    if data is None or data.dim() < 2:
        return None
    if right_operand:
        return Weight(weight, 1) if data.dim() == 2 else None
    return Weight(weight, 1 if named.get("transposed") else 0)


def activation_of(layer: Node) -> Node:
    """Return the operand that a layer's weight multiplies."""
    activation: Any = layer.args[activation_place(layer)]
    return activation


def activation_place(layer: Node) -> int:
    """Return the place of that operand among the layer's arguments."""
    return 1 if layer.target is aten.addmm.default else 0


def channel_dim(layer: Node) -> int:
    """Return the dim of a layer's activation, and of its result, along which the channels run."""
    return 1 if layer.target is aten.convolution.default else -1


def bias_name(layer: Node) -> str | None:
    """Return the name of the argument that a layer adds to its product, if it has such an argument."""
    if layer.target is aten.addmm.default:
        return "self"
    return "bias" if layer.target in (aten.linear.default, aten.convolution.default) else None


def widens_bytes(node: Node) -> bool:
    """Return whether the op only converts a tensor of uint8 to a wider type."""
    return node.target is aten._to_copy.default and ir.value(node.all_input_nodes[0]).dtype == torch.uint8


def range_that_matters(tensor: Node) -> tuple[float, float]:
    """Return the range to which a tensor can be clipped, since the activations that read it are flat beyond that."""
    everything = (-math.inf, math.inf)
    ranges = [_SATURATION.get(family(reader), everything) for reader in _list_readers(tensor)] or [everything]
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def holds_logits(tensor: Node) -> bool:
    """Return whether a sigmoid makes scores of the tensor's values, other than for a SiLU that is written out."""
    families = set(map(family, _list_readers(tensor)))
    return "sigmoid" in families and "mul" not in families


def _list_readers(tensor: Node) -> set[Node]:
    """Return the nodes that read the tensor's values, if need be behind ops that only move them."""
    readers, seen, waiting = set(), set(), list(tensor.users)
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        if ir.is_getitem(node) or (only_moves_data(node) and ir.tensors(ir.value(node))[0].is_floating_point()):
            waiting += node.users
        else:
            readers.add(node)
    return readers


def averages_a_softmax(layer: Node) -> bool:
    """Return whether a layer has one output and reads probabilities, as where a detector predicts each edge in bins."""
    weight, x = weight_of(layer), activation_of(layer)
    while only_moves_data(x) and len(x.all_input_nodes) == 1:
        [x] = x.all_input_nodes
    return bool(weight and ir.value(weight.node).shape[weight.channel_dim] == 1) and family(x) == "_softmax"


def bounds_of(tensor: Node) -> tuple[float, float]:
    """Return the range that a tensor cannot leave, if it is the result of a clamp or of a bounded activation."""
    if tensor.target in (aten.hardtanh.default, aten.clamp.default):
        _, low, high = ir.arguments(tensor).values()
        return low if isinstance(low, int | float) else -math.inf, high if isinstance(high, int | float) else math.inf
    return _BOUNDED.get(family(tensor), (-math.inf, math.inf))


def picks_matrices(node: Node) -> bool:
    """Return whether the op picks matrices from a constant stack for a product, as `experts[chosen] @ x` does."""
    if node.target not in (aten.index.Tensor, aten.index_select.default):
        return False
    stack, *how = ir.arguments(node).values()
    if (data := ir.constant(stack)) is None or data.dim() != 3 or data.dtype != torch.float32:
        return False
    is_by_first_dim = how[0] == 0 if len(how) == 2 else len(how[0]) == 1
    return is_by_first_dim and _is_multiplied(node)


def _is_multiplied(tensor: Node) -> bool:
    return all(family(x) in _MATRIX_PRODUCTS or (only_moves_data(x) and _is_multiplied(x)) for x in tensor.users)

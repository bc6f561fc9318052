"""The graph under construction: XNNPACK's nodes, and the values through which rules see them.

A `Node` is a tensor as it lies in memory. A `Value` is the same tensor with PyTorch's shape, and the
order that maps one to the other. So a permute costs nothing, and a transpose appears only where a
kernel needs an order that the data does not have.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch

from lowerkit.plugin import Order, QParams, Shape, Symbolic, TensorType, contiguous, example, heaviest, require, spread

MAX_RANK = 6
FLOATS = (torch.float32, torch.float16)
# XNNPACK has no such types, but can move them and convert them to floats as integers of scale 1.
BYTES = (torch.bool, torch.uint8, torch.int8)
UNBOUNDED = (-math.inf, math.inf)
# Ops on constants are done now, unless that would grow them past this many elements.
_GROWTH_LIMIT = 1 << 16

Operand: TypeAlias = "Value | float"


@dataclass(eq=False)
class Node:
    # "Input", "Constant", "RoundRows", or a node type of the schema without its "XNN".
    kind: str
    shape: Shape
    dtype: torch.dtype
    inputs: tuple["Node", ...] = ()
    params: dict[str, Any] = field(default_factory=dict)
    bounds: tuple[float, float] = UNBOUNDED
    data: torch.Tensor | None = None
    shared: bool = False
    # Of a quantized weight. See `scales_of`.
    scales: torch.Tensor | None = None
    # Of an int8 tensor that stands for floats.
    qparams: QParams | None = None


@dataclass(frozen=True)
class Value(TensorType):
    graph: "Graph"
    node: Node
    # If this is a broadcast of something smaller, that. An op that broadcasts anyway can use it instead.
    unexpanded: "Value | None" = None

    @property
    def data(self) -> torch.Tensor | None:
        """The tensor, if it is a constant."""
        return None if self.node.data is None else self.node.data.permute([self.axis(d) for d in range(self.rank)])

    def permute(self, dims: Sequence[int]) -> "Value":
        shape, order = tuple(self.shape[dim] for dim in dims), tuple(dims.index(dim) for dim in self.order)
        return Value(shape, self.dtype, order, self.graph, self.node)

    def transpose(self, a: int, b: int) -> "Value":
        dims = list(range(self.rank))
        dims[a], dims[b] = dims[b], dims[a]
        return self.permute(dims)

    def arranged(self, order: Order) -> "Value":
        return self.graph.arrange(self, order)

    def innermost(self, *dims: int) -> "Value":
        """With these dims last in memory, and the others in the order that they have."""
        last = [dim % self.rank for dim in dims]
        return self.arranged((*(dim for dim in self.order if dim not in last), *last))

    def to(self, dtype: torch.dtype) -> "Value":
        if dtype == self.dtype:
            return self
        if self.node.data is not None:
            return replace(self.graph.constant(self.node.data.to(dtype)), shape=self.shape, order=self.order)
        require(dtype in FLOATS, f"XNNPACK cannot convert to {dtype}")
        if self.dtype == torch.int8:
            return self.dequantized(QParams(1.0, 0)).to(dtype)
        source = self.to(torch.float32) if self.dtype in BYTES and dtype != torch.float32 else self
        return self.graph.emit("Convert", [source], self.shape, self.order, dtype=dtype)

    def dequantized(self, qparams: QParams) -> "Value":
        """XNNPACK ties qparams to the tensor. If it has others already, the difference is made up in float."""
        source = self.node
        while source.kind.startswith("Static"):
            source = source.inputs[0]
        held = source.qparams = source.qparams or qparams
        floats = self.graph.emit("Convert", [self], self.shape, self.order, dtype=torch.float32)
        return floats * (qparams.scale / held.scale) + (held.zero_point - qparams.zero_point) * qparams.scale

    def __add__(self, other: Operand) -> "Value":
        return binary("Add", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return binary("Subtract", self, other)

    def __rsub__(self, other: Operand) -> "Value":
        return binary("Subtract", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return binary("Multiply", self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return binary("Div", self, other)

    def __rtruediv__(self, other: Operand) -> "Value":
        return binary("Div", other, self)

    __radd__, __rmul__ = __add__, __mul__


class Graph:
    def __init__(self) -> None:
        self.inputs: list[Node] = []
        self._nodes: dict[Hashable, Node] = {}

    def input(self, tensor: TensorType) -> Value:
        self.inputs.append(_checked(Node("Input", tensor.shape, tensor.dtype)))
        return Value(tensor.shape, tensor.dtype, tensor.order, self, self.inputs[-1])

    def constant(self, data: torch.Tensor, *, shared: bool = False, scales: torch.Tensor | None = None) -> Value:
        node = Node("Constant", tuple(data.shape), data.dtype, data=data, shared=shared, scales=scales)
        return Value(node.shape, data.dtype, contiguous(data.dim()), self, node)

    def full(self, shape: Sequence[int], number: float, dtype: torch.dtype) -> Value:
        """Equal ones are one node, so that what is computed from them can be recognized as equal too."""
        value = self.constant(torch.tensor(number, dtype=torch.float64).to(dtype).expand(shape))
        return replace(value, node=self._nodes.setdefault((tuple(shape), repr(float(number)), dtype), value.node))

    def emit(
        self,
        kind: str,
        inputs: Sequence[Value],
        shape: Shape,
        order: Order,
        *,
        dtype: torch.dtype | None = None,
        bounds: tuple[float, float] = UNBOUNDED,
        fold: Callable[..., torch.Tensor] | None = None,
        **params: Any,
    ) -> Value:
        """Add a node whose result has `shape`, and lies in memory in `order`.

        `params` and `fold`, which computes the node if its inputs are constants, see dims as they lie in memory.
        """
        nodes, stored = tuple(value.node for value in inputs), tuple(shape[dim] for dim in order)
        node = Node(kind, stored, dtype or inputs[0].dtype, nodes, params, bounds)
        key = (kind, nodes, stored, node.dtype, repr(params), bounds)
        if key in self._nodes:
            node = self._nodes[key]
        elif (
            fold
            and all(x.data is not None for x in nodes)
            and _count(node) <= max(_GROWTH_LIMIT, sum(map(_count, nodes)))
        ):
            shared = any(x.shared for x in nodes)
            node = Node("Constant", stored, node.dtype, data=fold(*(x.data for x in nodes)), shared=shared)
            node.scales = _moved_scales(kind, nodes, fold)
        else:
            for part in (*nodes, node):
                _checked(part)
        return Value(shape, node.dtype, order, self, self._nodes.setdefault(key, node))

    def arrange(self, x: Value, order: Order) -> Value:
        if order == x.order:
            return x
        source, perm = x.node, [x.axis(dim) for dim in order]
        if source.kind == "StaticTranspose":
            source, perm = source.inputs[0], [source.params["perm"][axis] for axis in perm]
        held = replace(x, node=source, order=order)
        moved = [axis for axis in perm if source.shape[axis] != 1]
        if perm == sorted(perm):
            return held
        if moved == sorted(moved) and dynamic_dims(x.shape) <= 1:
            return self.reinterpret(held, x.shape, order)
        return self.emit("StaticTranspose", [held], x.shape, order, fold=lambda data: data.permute(perm), perm=perm)

    def reinterpret(self, x: Value, shape: Shape, order: Order) -> Value:
        """The same bytes as a tensor of another shape and order."""
        source = x.node.inputs[0] if x.node.kind == "StaticReshape" else x.node
        stored = tuple(shape[dim] for dim in order)
        held = Value(shape, x.dtype, order, self, source)
        if source.shape == stored:
            return held
        require(dynamic_dims(shape) <= 1, "XNNPACK can reshape to only one dynamic dimension")
        new_shape = [size if isinstance(size, int) else 0 for size in stored]
        return self.emit(
            "StaticReshape", [held], shape, order, fold=lambda data: data.reshape(stored), new_shape=new_shape
        )


_BINARY: dict[str, Callable[..., torch.Tensor]] = {
    "Add": torch.add,
    "Subtract": torch.sub,
    "Multiply": torch.mul,
    "Div": torch.div,
    "Minimum": torch.minimum,
    "Maximum": torch.maximum,
    "PReLU": lambda x, slope: torch.where(x < 0, x * slope, x),
}
_NEUTRAL = {"Add": 0, "Subtract": 0, "Multiply": 1, "Div": 1, "Minimum": math.inf, "Maximum": -math.inf}


def binary(kind: str, left: Operand, right: Operand) -> Value:
    """With PyTorch's broadcasting, in the order that the larger operand has."""
    like = left if isinstance(left, Value) else right
    assert isinstance(like, Value)
    a, b = (x if isinstance(x, Value) else like.graph.full((), x, like.dtype) for x in (left, right))
    require_float(a, b)
    require(a.dtype == b.dtype, f"its operands are {a.dtype} and {b.dtype}")
    if kind in ("Add", "Multiply", "Minimum", "Maximum") and a.node.data is not None:
        a, b = b, a
    shape = broadcast(a.shape, b.shape)
    if shape == a.shape and b.node.data is not None and bool((b.node.data == _NEUTRAL.get(kind, math.nan)).all()):
        return a
    if a.unexpanded and broadcast(a.unexpanded.shape, b.shape) == shape:
        a = a.unexpanded
    if b.unexpanded and broadcast(a.shape, b.unexpanded.shape) == shape:
        b = b.unexpanded
    peers = [x for x in (a, b) if x.rank == len(shape) and x.node.data is None]
    order = heaviest(peers).order if peers else contiguous(len(shape))
    return like.graph.emit(kind, [_aligned(a, order), _aligned(b, order)], shape, order, fold=_BINARY[kind])


def with_rank(x: Value, rank: int) -> Value:
    """With dims of size 1 put in front."""
    extra = rank - x.rank
    shape, order = (1,) * extra + x.shape, (*range(extra), *(dim + extra for dim in x.order))
    if not extra or dynamic_dims(shape) <= 1:
        return x.graph.reinterpret(x, shape, order) if extra else x
    require_float(x)
    return x.graph.emit("Multiply", [x, x.graph.full((1,) * rank, 1, x.dtype)], shape, order)


def broadcast(a: Shape, b: Shape) -> Shape:
    rank = max(len(a), len(b))
    pairs = zip(*((1,) * (rank - len(shape)) + shape for shape in (a, b)), strict=True)
    return tuple(n if m == 1 else m for m, n in pairs)


def dynamic_dims(shape: Shape) -> int:
    return sum(isinstance(size, Symbolic) for size in shape)


def require_float(*values: Value) -> None:
    for value in values:
        require(value.dtype in FLOATS, f"XNNPACK does not compute in {value.dtype}")


def in_order(outputs: Sequence[Node]) -> Iterator[Node]:
    """All that `outputs` need, each after its inputs."""
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(outputs)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((operand, False) for operand in reversed(node.inputs))]


def _aligned(x: Value, order: Order) -> Value:
    """XNNPACK lines operands up by their innermost dims in memory."""
    extra = len(order) - x.rank
    if all(size == 1 for size in x.shape):
        return x
    if all(dim >= extra for dim in order[extra:]):
        return x.arranged(tuple(dim - extra for dim in order[extra:]))
    return with_rank(x, len(order)).arranged(order)


def _moved_scales(kind: str, weights: Sequence[Node], move: Callable[..., torch.Tensor]) -> torch.Tensor | None:
    """The scales of a quantized weight go with it when a rule rearranges it."""
    pairs = [(x.scales, x.data.shape) for x in weights if x.scales is not None and x.data is not None]
    if len(pairs) < len(weights) or not kind.startswith(("Static", "Concatenate")):
        return None
    if kind == "StaticTranspose":
        return move(pairs[0][0])
    return move(*(spread(scales, shape).expand(shape) for scales, shape in pairs))


def qparams_of(node: Node) -> QParams:
    """Of a tensor of bytes. One that only moves another has the same."""
    while node.qparams is None and node.inputs:
        node = node.inputs[0]
    return node.qparams or QParams(1.0, 0)


def _checked(node: Node) -> Node:
    require(node.dtype in (*FLOATS, *BYTES), f"XNNPACK has no {node.dtype} tensors")
    require(len(node.shape) <= MAX_RANK, f"it needs {len(node.shape)} dimensions, and XNNPACK holds {MAX_RANK}")
    require(0 not in node.shape, "a tensor is empty")
    return node


def _count(node: Node) -> int:
    return math.prod(map(example, node.shape))

"""The graph under construction, and the values through which rules see it. The core's `Dataflow` does the layouts."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from lowerkit.plugin import (
    Order,
    Ordered,
    QParams,
    Shape,
    Size,
    SlicingDataflow,
    Stored,
    broadcast,
    contiguous,
    dynamic_dims,
    example,
    heaviest,
    product,
    require,
)

DELEGATE_ID = "XnnpackBackend"
MAX_RANK = 6
FLOATS = (torch.float32, torch.float16)
# XNNPACK has no such types, but can move them and convert them to floats as integers of scale 1.
BYTES = (torch.bool, torch.uint8, torch.int8)
# XNNPACK cuts a slice short at the end of its dim.
_TO_THE_END = 1 << 30
# Runs of up to this number of elements are transposed to be cut from short rows or joined, if there are many.
_SHORT_RUN, _SHORT_ROW, _MANY_RUNS = 1, 8, 1 << 12
# This key among a node's `params` lets `use_float16` give it that type. The schema has no such field.
_MAY_BE_FLOAT16 = "may_be_float16"

Operand: TypeAlias = "XnnValue | float"


@dataclass(frozen=True)
class XnnValue(Ordered):
    """A tensor of the graph. Python's arithmetic on it emits nodes."""

    graph: "XnnGraph"
    # A broadcast has its smaller source here. An op that broadcasts anyway can use that instead.
    unexpanded: "XnnValue | None" = None

    def to(self, dtype: torch.dtype) -> "XnnValue":
        """Return the tensor in another dtype. Only a constant can become anything but a float."""
        if dtype == self.dtype:
            return self
        if self.node.data is not None:
            return replace(self.graph.constant(self.node.data.to(dtype)), shape=self.shape, order=self.order)
        require(dtype in FLOATS, f"XNNPACK cannot convert to {dtype}", kind="dtype")
        if self.dtype == torch.int8:
            return self.dequantized(QParams(1.0, 0)).to(dtype)
        source = self.to(torch.float32) if self.dtype in BYTES and dtype != torch.float32 else self
        return self.graph.emit("Convert", [source], self.shape, self.order, dtype=dtype)

    def dequantized(self, qparams: QParams) -> "XnnValue":
        """Return the floats that an int8 tensor stands for.

        XNNPACK ties qparams to the tensor. If it has others already, the difference is made up in float.
        """
        source = self.node
        while source.kind.startswith("Static"):
            source = source.inputs[0]
        if source.qparams is None:
            source.qparams = qparams
        held = source.qparams
        floats = self.graph.emit("Convert", [self], self.shape, self.order, dtype=torch.float32)
        return floats * (qparams.scale / held.scale) + (held.zero_point - qparams.zero_point) * qparams.scale

    def __add__(self, other: Operand) -> "XnnValue":
        return binary("Add", self, other)

    def __sub__(self, other: Operand) -> "XnnValue":
        return binary("Subtract", self, other)

    def __rsub__(self, other: Operand) -> "XnnValue":
        return binary("Subtract", other, self)

    def __mul__(self, other: Operand) -> "XnnValue":
        return binary("Multiply", self, other)

    def __truediv__(self, other: Operand) -> "XnnValue":
        return binary("Div", self, other)

    def __rtruediv__(self, other: Operand) -> "XnnValue":
        return binary("Div", other, self)

    __radd__, __rmul__ = __add__, __mul__


class XnnGraph(SlicingDataflow[XnnValue]):
    """A node's kind is "RoundRows", or a node type of the schema without its "XNN"."""

    NAME = "XNNPACK"
    TRANSPOSE = "StaticTranspose"
    RESHAPE = "StaticReshape"
    MOVES = ("Static", "Concatenate")
    MAX_CONCAT = 5

    def __init__(
        self, tuner: Callable[..., str] | None = None, float16_ops: Container[Node] = (), *, in_float16: bool = False
    ) -> None:
        """`float16_ops` are those that the core has chosen. `in_float16` marks all nodes, where there are no ops."""
        super().__init__(XnnValue)
        self.tuner, self.float16_ops = tuner, float16_ops
        # This is the op that is being emitted.
        self.op: Node | None = None
        # That op may compute in float16, and the nodes that are emitted now are marked for it.
        self.op_is_float16 = self.is_marking = in_float16

    @classmethod
    def only_moves(cls, kind: str) -> bool:
        return kind.startswith(cls.MOVES) and kind != "StaticResizeBilinear2D"

    @contextmanager
    def marking_for_float16(self, is_safe: bool) -> Iterator[None]:
        """Say whether float16 may compute the nodes of this block, if the core has chosen it for their op."""
        before, self.is_marking = self.is_marking, is_safe and self.op_is_float16
        try:
            yield
        finally:
            self.is_marking = before

    def emit(self, kind: str, inputs: Sequence[XnnValue], shape: Shape, order: Order, **settings: Any) -> XnnValue:
        if self.is_marking and not self.only_moves(kind) and kind not in ("Convert", "RoundRows"):
            settings[_MAY_BE_FLOAT16] = True
        return super().emit(kind, inputs, shape, order, **settings)

    def adopt(self, node: Stored) -> XnnValue:
        """Return a node of a finished graph as a value of this one, with its dims as they lie in memory."""
        if node.factors:
            node = replace(node, data=node.scaled(), factors=())
        return XnnValue(node.shape, node.dtype, contiguous(len(node.shape)), self, node)

    def choose(self, what: str, forms: Mapping[str, Callable[..., XnnValue]], *operands: XnnValue | None) -> XnnValue:
        """Emit one of several equal forms of an op: the first, or when tuning the fastest."""
        name = self.tuner(what, forms, operands) if self.tuner and len(forms) > 1 else next(iter(forms))
        return forms[name](*operands)

    def check(self, node: Stored) -> None:
        require(node.dtype in (*FLOATS, *BYTES), f"XNNPACK has no {node.dtype} tensors", kind="dtype")
        require(len(node.shape) <= MAX_RANK, f"it needs {len(node.shape)} dimensions, and XNNPACK holds {MAX_RANK}")
        require(0 not in node.shape, "a tensor is empty")
        if node.kind == self.RESHAPE:
            require(
                dynamic_dims(node.shape) <= 1, "XNNPACK can reshape to only one dynamic dimension", kind="dynamic_size"
            )

    def emit_slice(self, x: XnnValue, dim: int, start: int, shape: Shape) -> XnnValue:
        if order := _find_order_with_long_runs(x, dim, [shape[dim]], x.shape[dim]):
            return self.emit_slice(x.arranged(order), dim, start, shape).arranged(x.order)
        return self.emit(
            "StaticSlice",
            [x],
            shape,
            x.order,
            fold=lambda data: data.narrow(x.axis(dim), start, shape[dim]),
            offsets=[start if stored == dim else 0 for stored in x.order],
            sizes=[shape[stored] if isinstance(shape[stored], int) else _TO_THE_END for stored in x.order],
        )

    def emit_concat(self, parts: Sequence[XnnValue], dim: int, shape: Shape, _qparams: QParams | None) -> XnnValue:
        first, axis = parts[0], parts[0].axis(dim)
        if len(parts) == 1:
            return first
        require(first.dtype != torch.int8, "XNNPACK joins int8 tensors only where they stand for floats", kind="dtype")
        sizes = [part.shape[dim] for part in parts]
        if order := _find_order_with_long_runs(first, dim, sizes, shape[dim]):
            return self.emit_concat([part.arranged(order) for part in parts], dim, shape, None).arranged(first.order)
        kind = f"Concatenate{len(parts)}"
        return self.emit(kind, parts, shape, first.order, fold=lambda *data: torch.cat(data, axis), axis=axis)

    def emit_pad(self, x: XnnValue, amounts: Sequence[tuple[int, int]], fill: float, shape: Shape) -> XnnValue:
        require_float(x)
        if x.dtype == torch.float16 and fill:  # See `_shield_pad` in float16.py.
            return self.emit_pad(x.to(torch.float32), amounts, fill, shape).to(torch.float16)
        return self.emit(
            "StaticConstantPad",
            [x],
            shape,
            x.order,
            pre_paddings=[before for before, _ in amounts],
            post_paddings=[after for _, after in amounts],
            padding_value=fill,
        )


def _find_order_with_long_runs(x: XnnValue, dim: int, parts: Sequence[Size], whole: Size) -> Order | None:
    """Return a better order for cutting `dim` into these parts or joining them, as for pairs of complex numbers.

    A slice or a concatenation makes a call for each run of neighbouring elements. For very short runs it is faster to
    transpose the dim to the front and back.
    """
    axis, stored = x.axis(dim), x.stored_shape
    if x.data is not None or x.dtype not in FLOATS or dynamic_dims((*stored, *parts, whole)):
        return None
    rows, inner = example(product(stored[:axis])), example(product(stored[axis + 1 :]))
    is_short = max(map(example, parts)) * inner <= _SHORT_RUN and example(whole) * inner <= _SHORT_ROW
    return (*x.order[axis:], *x.order[:axis]) if is_short and rows >= _MANY_RUNS else None


def may_be_float16(node: Stored) -> bool:
    return _MAY_BE_FLOAT16 in node.params


_BINARY: dict[str, Callable[..., torch.Tensor]] = {
    "Add": torch.add,
    "Subtract": torch.sub,
    "Multiply": torch.mul,
    "Div": torch.div,
    "Minimum": torch.minimum,
    "Maximum": torch.maximum,
    "PReLU": lambda x, slope: torch.where(x < 0, x * slope, x),
}
# As the right operand, these numbers leave the left one as it is.
_NEUTRAL = {"Add": 0, "Subtract": 0, "Multiply": 1, "Div": 1, "Minimum": math.inf, "Maximum": -math.inf}


def binary(kind: str, left: Operand, right: Operand) -> XnnValue:
    """Emit a function of two operands with PyTorch's broadcasting, in the order that the larger operand has."""
    like = left if isinstance(left, XnnValue) else right
    assert isinstance(like, XnnValue)
    a, b = (x if isinstance(x, XnnValue) else like.graph.full((), x, like.dtype) for x in (left, right))
    require_float(a, b)
    require(a.dtype == b.dtype, f"its operands are {a.dtype} and {b.dtype}", kind="dtype")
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
    return like.graph.emit(kind, [_align(a, order), _align(b, order)], shape, order, fold=_BINARY[kind])


def with_rank(x: XnnValue, rank: int) -> XnnValue:
    """Return `x` with as many dims of size 1 put in front as give it this rank."""
    extra = rank - x.rank
    if not extra:
        return x
    shape = (1,) * extra + x.shape
    order = (*range(extra), *(dim + extra for dim in x.order))
    if dynamic_dims(shape) <= 1:
        return x.graph.reinterpret(x, shape, order)
    # XNNPACK cannot reshape to several dynamic dims, but it can broadcast to them.
    require_float(x)
    return x.graph.emit("Multiply", [x, x.graph.full((1,) * rank, 1, x.dtype)], shape, order)


def require_float(*values: XnnValue) -> None:
    for value in values:
        require(value.dtype in FLOATS, f"XNNPACK does not compute in {value.dtype}", kind="dtype")


def _align(x: XnnValue, order: Order) -> XnnValue:
    """Arrange an operand for a result in `order`. XNNPACK lines operands up by their innermost dims in memory."""
    extra = len(order) - x.rank
    if all(size == 1 for size in x.shape):
        return x
    if all(dim >= extra for dim in order[extra:]):
        return x.arranged(tuple(dim - extra for dim in order[extra:]))
    return with_rank(x, len(order)).arranged(order)

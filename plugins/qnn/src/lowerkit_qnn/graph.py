"""The graph under construction, and the values through which rules see it. The core's `Dataflow` does the layouts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from lowerkit.plugin import (
    Ordered,
    QParams,
    Shape,
    Size,
    SlicingDataflow,
    Stored,
    Symbolic,
    broadcast,
    concat,
    contiguous,
    example,
    heaviest,
    refuse,
    require,
)

DELEGATE_ID = "QnnBackend"
MAX_RANK = 5
NOT_ENUMERATED = "a size is dynamic, and the NPU takes only those that the option enumerated_shapes lists"
# The NPU computes both in float16.
FLOATS = (torch.float32, torch.float16)

Operand: TypeAlias = "QnnValue | float"


@dataclass(frozen=True)
class QnnValue(Ordered):
    """A tensor of the graph. Python's arithmetic on it emits ops."""

    graph: "QnnGraph"

    def apply(self, kind: str, *others: "QnnValue", **params: Any) -> "QnnValue":
        """Emit an op whose result has the shape, the order and the dtype of this tensor."""
        return self.graph.emit(kind, [self, *others], self.shape, self.order, **params)

    def to(self, dtype: torch.dtype) -> "QnnValue":
        if dtype == self.dtype:
            return self
        return self.apply("Cast", dtype=dtype, fold=lambda data: data.to(dtype))

    def __add__(self, other: Operand) -> "QnnValue":
        return self if other == 0 else elementwise("ElementWiseAdd", self, other, fold=torch.add)

    def __sub__(self, other: Operand) -> "QnnValue":
        return elementwise("ElementWiseSubtract", self, other, fold=torch.sub)

    def __mul__(self, other: Operand) -> "QnnValue":
        return self if other == 1 else elementwise("ElementWiseMultiply", self, other, fold=torch.mul)

    def __truediv__(self, other: Operand) -> "QnnValue":
        return elementwise("ElementWiseDivide", self, other, fold=torch.div)


class QnnGraph(SlicingDataflow[QnnValue]):
    """A node's kind is the name of an op of QNN, and its parameters have QNN's names."""

    NAME = "QNN"
    TRANSPOSE = "Transpose"
    RESHAPE = "Reshape"
    MOVES = ("Concat", "Gather", "StridedSlice", "Tile")
    MAX_CONCAT = 64

    def __init__(
        self, find_objection: Callable[[Stored], str] = lambda _: "", resolve: Callable[[Symbolic], Size] | None = None
    ) -> None:
        """`find_objection` says why Qualcomm's validator refuses an op, and `resolve` fixes each dynamic size."""
        super().__init__(QnnValue)
        self._find_objection, self._resolve = find_objection, resolve
        self._checked: set[Stored] = set()
        # For each tensor that is another with zeros around it, this has that one, and the amounts by dim in memory.
        self.zero_padding: dict[Stored, tuple[Stored, Sequence[tuple[int, int]]]] = {}

    def resolve(self, size: Symbolic) -> Size:
        return self._resolve(size) if self._resolve else refuse(NOT_ENUMERATED, kind="dynamic_size")

    def check(self, node: Stored) -> None:
        if node in self._checked:
            return
        is_index = node.dtype == torch.int32 and node.data is not None
        is_own = is_index or node.kind == "Quantize"
        require(is_own or node.dtype in (*FLOATS, torch.bool), f"it has a tensor of {node.dtype}", kind="dtype")
        require(len(node.shape) <= MAX_RANK, f"it needs {len(node.shape)} dimensions, and QNN holds {MAX_RANK}")
        require(0 not in node.shape, "a tensor is empty")
        if node.inputs:
            objection = self._find_objection(node)
            require(not objection, f"Qualcomm's validator refuses its {node.kind}: {objection}")
        self._checked.add(node)

    def emit_slice(self, x: QnnValue, dim: int, start: int, shape: Shape, step: int = 1) -> QnnValue:
        axis, ranges = x.axis(dim), [[0, size, 1] for size in x.stored_shape]
        ranges[axis] = [start, start + (shape[dim] - 1) * step + 1, step]
        index = (*[slice(None)] * axis, slice(*ranges[axis]))
        return self.emit("StridedSlice", [x], shape, x.order, fold=lambda data: data[index], ranges=ranges)

    def emit_concat(self, parts: Sequence[QnnValue], dim: int, shape: Shape, _qparams: QParams | None) -> QnnValue:
        if len(parts) == 1:
            return parts[0]
        axis = parts[0].axis(dim)
        return self.emit("Concat", parts, shape, parts[0].order, fold=lambda *data: torch.cat(data, axis), axis=axis)

    def emit_pad(self, x: QnnValue, amounts: Sequence[tuple[int, int]], fill: float, _shape: Shape) -> QnnValue:
        """Join constants to the tensor. QNN 2.49's own Pad gives wrong numbers at the end of the innermost dim."""
        padded = x
        for dim, sides in zip(x.order, amounts, strict=True):
            before, after = ([self._fill(padded, dim, size, fill)] if size else [] for size in sides)
            padded = concat([*before, padded, *after], dim)
        if not fill:
            self.zero_padding[padded.node] = (x.node, amounts)
        return padded

    def _fill(self, like: QnnValue, dim: int, size: int, number: float) -> QnnValue:
        sizes = [size if index == dim else example(own) for index, own in enumerate(like.shape)]
        return self.full(sizes, number, like.dtype)


def elementwise(kind: str, *operands: Operand, dtype: torch.dtype | None = None, **settings: Any) -> QnnValue:
    """Emit a function with PyTorch's broadcasting, in the order that the largest operand has."""
    like = next(x for x in reversed(operands) if isinstance(x, QnnValue))
    values = [x if isinstance(x, QnnValue) else like.graph.full((), x, like.dtype) for x in operands]
    shape = values[0].shape
    for value in values[1:]:
        shape = broadcast(shape, value.shape)
    peers = [x for x in values if x.rank == len(shape) and x.node.data is None]
    order = heaviest(peers).order if peers else contiguous(len(shape))
    aligned = [with_rank(x, len(shape)).arranged(order) for x in values]
    return like.graph.emit(kind, aligned, shape, order, dtype=dtype or like.dtype, **settings)


def with_rank(x: QnnValue, rank: int) -> QnnValue:
    """Return `x` with as many dims of size 1 put in front as give it this rank."""
    return x.reshaped((1,) * (rank - x.rank) + x.shape) if x.rank < rank else x


def per_channel(vector: QnnValue, rank: int) -> QnnValue:
    """Reshape a vector so that it broadcasts along dim 1 of a tensor of this rank."""
    return vector.reshaped((*vector.shape, *[1] * (rank - 2)))


def require_float(*values: QnnValue) -> None:
    for value in values:
        require(value.dtype in FLOATS, f"it computes in {value.dtype}", kind="dtype")

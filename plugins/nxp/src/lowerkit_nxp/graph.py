"""The TensorFlow Lite graph under construction. Every tensor in it is int8, whatever a rule sees as its dtype."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from lowerkit.plugin import (
    Order,
    Ordered,
    QParams,
    Shape,
    SlicingDataflow,
    Stored,
    example,
    qparams_of,
    require,
)
from lowerkit_nxp.targets import TARGETS, Target

# TensorFlow Lite Micro's slice and pad go no further.
MAX_RANK = 5


@dataclass(frozen=True)
class TfliteValue(Ordered):
    graph: "TfliteGraph"

    @property
    def grid(self) -> QParams:
        """The scale and zero point of a tensor that is not a constant."""
        return qparams_of(self.node)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, which `TfliteGraph.check` has seen to be fixed."""
        return tuple(map(example, self.shape))


class TfliteGraph(SlicingDataflow[TfliteValue]):
    """A node's kind is a builtin operator, and its params are the fields of that operator's options."""

    NAME = "Neutron"
    TRANSPOSE = "TRANSPOSE"
    RESHAPE = "RESHAPE"
    MOVES = ("SLICE",)
    MAX_CONCAT = 10  # This is the limit of TensorFlow Lite Micro.

    def __init__(self, target: Target = TARGETS["imxrt700"]) -> None:
        super().__init__(TfliteValue)
        self.target = target
        # The op whose rule is running, and for each node that a rule has made, that rule's op.
        self.current_op: Node | None = None
        self.emitted_by: dict[Stored, Node] = {}

    def emit(self, *args: Any, **kwargs: Any) -> TfliteValue:
        value = super().emit(*args, **kwargs)
        if self.current_op is not None:
            self.emitted_by.setdefault(value.node, self.current_op)
        return value

    def check(self, node: Stored) -> None:
        require(
            all(isinstance(size, int) for size in node.shape),
            "a size is dynamic, and Neutron's are all fixed",
            kind="dynamic_size",
        )
        require(len(node.shape) <= MAX_RANK, f"it needs {len(node.shape)} dimensions, and Neutron holds {MAX_RANK}")
        require(0 not in node.shape, "a tensor is empty")

    def op(
        self,
        kind: str,
        inputs: Sequence[TfliteValue],
        shape: Shape,
        order: Order,
        qparams: QParams | None,
        **options: Any,
    ) -> TfliteValue:
        """Emit an operator. With no `qparams`, its result has those of the first input."""
        return self.emit(kind, inputs, shape, order, qparams=qparams or inputs[0].grid, **options)

    def numbers(self, values: Any) -> TfliteValue:
        """Return an int32 operand that tells an operator what to do, such as its axes."""
        return self.constant(torch.tensor(values, dtype=torch.int32))

    def quantized(self, x: TfliteValue, qparams: QParams | None = None) -> TfliteValue:
        """Return `x` in int8. Without `qparams`, a constant gets those that suit it."""
        data = x.node.data
        if data is None or x.node.qparams:
            return self.requantize(x, qparams or x.grid)
        require(not data.isnan().any() and (qparams or data.isfinite().all()), "a constant operand is not finite")
        qparams = qparams or QParams.symmetric(float(data.min()), float(data.max()))
        node = Stored("Constant", x.node.shape, torch.int8, data=qparams.integers(data.float()), qparams=qparams)
        return replace(x, node=node, dtype=torch.float32)

    def requantize(self, x: TfliteValue, qparams: QParams) -> TfliteValue:
        return x if x.grid == qparams else self._add_zero(x, qparams)

    def emit_slice(self, x: TfliteValue, dim: int, start: int, shape: Shape) -> TfliteValue:
        if x.data is not None:
            return self.emit(
                "SLICE", [x], shape, x.order, fold=lambda data: data.narrow(x.axis(dim), start, shape[dim]), at=start
            )
        begin = self.numbers([start if stored == dim else 0 for stored in x.order])
        sizes = self.numbers([shape[stored] for stored in x.order])
        return self.op("SLICE", [x, begin, sizes], shape, x.order, None)

    def emit_concat(self, parts: Sequence[TfliteValue], dim: int, shape: Shape, qparams: QParams | None) -> TfliteValue:
        first, *others = (self.quantized(part, qparams) for part in parts)
        if not others:
            return first
        return self.op("CONCATENATION", [first, *others], shape, first.order, None, axis=first.axis(dim))

    def emit_pad(self, x: TfliteValue, amounts: Sequence[tuple[int, int]], fill: float, shape: Shape) -> TfliteValue:
        if fill == 0:
            return self.op("PAD", [x, self.numbers(amounts)], shape, x.order, None)
        value = self.quantized(self.full((), fill, torch.float32), x.grid)
        return self.op("PADV2", [x, self.numbers(amounts), value], shape, x.order, None)

    def _add_zero(self, x: TfliteValue, qparams: QParams) -> TfliteValue:
        """Rescale by adding zero, which is the one way to do it that Neutron is known to have."""
        require(x.grid.scale < qparams.scale * 2**18, "its scales in and out are too far apart", kind="quantization")
        return self.op("ADD", [x, self.quantized(self.full((), 0, torch.float32), x.grid)], x.shape, x.order, qparams)


def with_rank(x: TfliteValue, rank: int) -> TfliteValue:
    """Return `x` with as many dims of size 1 put in front as give it this rank."""
    return x.reshaped((1,) * (rank - x.rank) + x.shape) if x.rank < rank else x

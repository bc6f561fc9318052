"""A builder for backends whose kernels see tensors as they lie in memory.

A `Stored` is such a tensor. An `Ordered` is the same tensor with PyTorch's shape, and the order that
maps one to the other. So a permute costs nothing, and a transpose appears only where a kernel needs
an order that the data does not have. Equal nodes are made once, and those on constants are folded.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import torch

from lowerkit.backends.kit.layouts import reshaped_order
from lowerkit.backends.kit.rules import Builder
from lowerkit.backends.kit.stored import UNBOUNDED, Stored
from lowerkit.ir.quantized import QParams, QuantizedWeight, spread
from lowerkit.ir.types import Order, Shape, TensorType, contiguous, dynamic_dims, example

# A fold computes a node's data from the data of its inputs.
Fold: TypeAlias = Callable[..., torch.Tensor]
# Ops on constants are done now, unless that would grow them past this many elements.
_GROWTH_LIMIT = 1 << 16


@dataclass(frozen=True)
class Ordered(TensorType):
    """A tensor as a rule sees it, with PyTorch's shape. `node` holds it, with its dims in `order`."""

    graph: Any
    node: Stored

    @property
    def data(self) -> torch.Tensor | None:
        """The tensor, if it is a constant."""
        return None if self.node.data is None else self.node.data.permute([self.axis(d) for d in range(self.rank)])

    def permute(self, dims: Sequence[int]) -> Self:
        """Return the tensor with its dims renumbered, as `torch.permute` does. No data moves."""
        shape = tuple(self.shape[dim] for dim in dims)
        order = tuple(dims.index(dim) for dim in self.order)
        return type(self)(shape, self.dtype, order, self.graph, self.node)

    def transpose(self, a: int, b: int) -> Self:
        """Return the tensor with two dims swapped. No data moves."""
        dims = list(range(self.rank))
        dims[a], dims[b] = dims[b], dims[a]
        return self.permute(dims)

    def arranged(self, order: Order) -> Self:
        """Return the same tensor with its dims in this order in memory."""
        return self.graph.arrange(self, order)

    def innermost(self, *dims: int) -> Self:
        """Return the same tensor with these dims last in memory, and the others in the order that they have."""
        last = [dim % self.rank for dim in dims]
        return self.arranged((*(dim for dim in self.order if dim not in last), *last))

    def reshaped(self, shape: Shape) -> Self:
        """Return the tensor in another shape. The data stays where it is if an order of the new dims describes it."""
        order = reshaped_order(self, shape)
        if order is None:
            return self.graph.reinterpret(self.arranged(contiguous(self.rank)), shape, contiguous(len(shape)))
        return self.graph.reinterpret(self, shape, order)


V = TypeVar("V", bound=Ordered)


class Dataflow(Builder[V]):
    """A `Builder`. A backend names its kernels that move data, and adds its limits in `check`."""

    # This kernel gets the parameter `perm`.
    TRANSPOSE: ClassVar[str]
    RESHAPE: ClassVar[str]
    # The names of the other kernels that only move data start with one of these.
    MOVES: ClassVar[tuple[str, ...]]

    def __init__(self, value: Callable[..., V]) -> None:
        """`value` is the backend's subclass of `Ordered`."""
        self.inputs: list[Stored] = []
        self._value = value
        self._nodes: dict[Hashable, Stored] = {}

    def check(self, node: Stored) -> None:
        """Refuse a tensor that the backend cannot hold."""

    def input(self, tensor: TensorType) -> V:
        node = Stored("Input", tensor.shape, tensor.dtype, qparams=tensor.qparams)
        self.inputs.append(node)
        self.check(node)
        return self._value(tensor.shape, tensor.dtype, tensor.order, self, node)

    def constant(self, data: torch.Tensor, *, shared: bool = False) -> V:
        node = Stored("Constant", tuple(data.shape), data.dtype, data=data, shared=shared)
        return self._value(node.shape, data.dtype, contiguous(data.dim()), self, node)

    def quantized_constant(self, data: torch.Tensor, weight: QuantizedWeight, *, shared: bool = False) -> V:
        """Return a constant of the floats `data`, whose node also has the integers behind them."""
        value = self.constant(data, shared=shared)
        value.node.quantized, value.node.scales = weight, _symmetric_scales(weight)
        return value

    def full(self, shape: Sequence[int], number: float, dtype: torch.dtype) -> V:
        """Return a constant filled with one number.

        Equal ones are one node, so that what is computed from them can be recognized as equal too.
        """
        value = self.constant(torch.tensor(number, dtype=torch.float64).to(dtype).expand(shape))
        return replace(value, node=self._nodes.setdefault((tuple(shape), repr(float(number)), dtype), value.node))

    def emit(
        self,
        kind: str,
        inputs: Sequence[V],
        shape: Shape,
        order: Order,
        *,
        dtype: torch.dtype | None = None,
        bounds: tuple[float, float] = UNBOUNDED,
        qparams: QParams | None = None,
        fold: Fold | None = None,
        **params: Any,
    ) -> V:
        """Add a node whose result has `shape`, and lies in memory in `order`.

        `params` and `fold`, which computes the node if its inputs are constants, see dims as they lie in memory.
        """
        operands = tuple(value.node for value in inputs)
        stored_shape = tuple(shape[dim] for dim in order)
        node = Stored(kind, stored_shape, dtype or inputs[0].dtype, operands, params, bounds, qparams=qparams)
        key = (kind, operands, stored_shape, node.dtype, repr(params), bounds, qparams)
        if key not in self._nodes:
            if fold and _can_fold(node):
                self._nodes[key] = self._fold(node, fold)
            else:
                for tensor in (*operands, node):
                    self.check(tensor)
                self._nodes[key] = node
        return self._value(shape, node.dtype, order, self, self._nodes[key])

    def arrange(self, x: V, order: Order) -> V:
        if order == x.order:
            return x
        source, perm = x.node, [x.axis(dim) for dim in order]
        if source.kind == self.TRANSPOSE:  # Two transposes make one, or none.
            source, perm = source.inputs[0], [source.params["perm"][axis] for axis in perm]
        operand = replace(x, node=source, order=order)
        if perm == sorted(perm):
            return operand
        long_axes = [axis for axis in perm if source.shape[axis] != 1]
        if long_axes == sorted(long_axes) and dynamic_dims(x.shape) <= 1:  # Only dims of size 1 move.
            return self.reinterpret(operand, x.shape, order)
        return self.emit(self.TRANSPOSE, [operand], x.shape, order, fold=lambda data: data.permute(perm), perm=perm)

    def reinterpret(self, x: V, shape: Shape, order: Order) -> V:
        """Return the same bytes as a tensor of another shape and order."""
        source = x.node.inputs[0] if x.node.kind == self.RESHAPE else x.node
        stored_shape = tuple(shape[dim] for dim in order)
        operand = self._value(shape, x.dtype, order, self, source)
        if source.shape == stored_shape:
            return operand
        return self.emit(self.RESHAPE, [operand], shape, order, fold=lambda data: data.reshape(stored_shape))

    def _fold(self, node: Stored, fold: Fold) -> Stored:
        """Return the constant that the node computes. A quantized weight that is only moved stays quantized."""
        operands = node.inputs
        constant = Stored("Constant", node.shape, node.dtype, data=fold(*(x.data for x in operands)))
        constant.shared = any(x.shared for x in operands)
        if not node.kind.startswith((self.TRANSPOSE, self.RESHAPE, *self.MOVES)):
            return constant

        weights = [x.quantized for x in operands if x.quantized is not None]
        scales = [x.scales for x in operands if x.scales is not None]
        if len(weights) == len(operands):
            constant.quantized = self._move_weights(node, fold, weights)
            constant.scales = _symmetric_scales(constant.quantized)
        elif len(scales) == len(operands):
            constant.scales = self._move_blocks(node, fold, scales)
        return constant

    def _move_weights(self, node: Stored, move: Fold, weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
        zero_points = None
        if any(weight.zero_points is not None for weight in weights):
            zero_points = self._move_blocks(node, move, [_explicit_zero_points(weight) for weight in weights])
        return QuantizedWeight(
            move(*(weight.integers for weight in weights)),
            max(weight.bits for weight in weights),
            self._move_blocks(node, move, [weight.scales for weight in weights]),
            zero_points,
        )

    def _move_blocks(self, node: Stored, move: Fold, by_block: Sequence[torch.Tensor]) -> torch.Tensor:
        """Move the scales, or the zero points, of the node's inputs as the node moves their elements."""
        if node.kind == self.TRANSPOSE:
            return move(by_block[0])
        # Any other move may cut through blocks, so each element becomes a block of its own.
        shapes = [torch.Size(map(example, x.shape)) for x in node.inputs]
        return move(*(spread(values, shape).expand(shape) for values, shape in zip(by_block, shapes, strict=True)))


def _can_fold(node: Stored) -> bool:
    if any(x.data is None for x in node.inputs):
        return False
    return _count_elements(node) <= max(_GROWTH_LIMIT, sum(map(_count_elements, node.inputs)))


def _count_elements(node: Stored) -> int:
    return math.prod(map(example, node.shape))


def _symmetric_scales(weight: QuantizedWeight) -> torch.Tensor | None:
    return weight.scales if weight.zero_points is None else None


def _explicit_zero_points(weight: QuantizedWeight) -> torch.Tensor:
    return torch.zeros_like(weight.scales, dtype=torch.int8) if weight.zero_points is None else weight.zero_points

"""The MIL function under construction, and the values through which rules see it.

A value keeps PyTorch's dtype and shape. In MIL a float is fp16 or fp32, whichever the op at hand
computes in, every integer is int32, and a tensor of no dims has shape [1], as the runtime passes it.
"""

import math
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import torch
from coremltools import target as Target
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, get_new_symbol, types

from lowerkit.plugin import (
    Builder,
    Order,
    Partition,
    QuantizedWeight,
    Shape,
    Size,
    TensorType,
    contiguous,
    refuse,
    require,
    tensor_types,
)
from lowerkit_coreml import weights
from lowerkit_coreml.options import MACOS, specification

MAX_RANK = 5
Var: TypeAlias = Any
_NUMPY: dict[str, Any] = {"fp16": np.float16, "fp32": np.float32, "int32": np.int32, "bool": np.bool_}
_FLOATS, _INTEGERS = (torch.float32, torch.float16), (torch.int64, torch.int32)
# The runtime widens these on the way in. Arithmetic in int32 would not wrap as theirs does.
_ONLY_READ = (torch.uint8, torch.int16)


@dataclass(frozen=True, eq=False)
class MilValue(TensorType):
    graph: "MilGraph"
    # A variable, or for a constant its data, which becomes a variable in the type that each user needs.
    source: Any
    # A constant that is a quantized weight has its integers here.
    quantized: QuantizedWeight | None = None

    @property
    def data(self) -> torch.Tensor | None:
        return self.source if isinstance(self.source, torch.Tensor) else None

    @property
    def var(self) -> Var:
        return self.graph.operand(self, self.dtype)


Operand: TypeAlias = MilValue | float


class MilGraph(Builder[MilValue]):
    def __init__(self, precision: str = "float16", target: int = max(MACOS)) -> None:
        self.usual_float = "fp16" if precision == "float16" else "fp32"
        # What the op at hand computes in.
        self.float = self.usual_float
        self.target = target
        # The oldest version of iOS that has all that the function needs.
        self.needed = min(MACOS)
        self.in_float32: Container[object] = frozenset()
        # The report says these things about the function.
        self.notes: list[str] = []
        self._made: dict[object, tuple[Var, object]] = {}
        self._sizes: dict[object, tuple[Var, int]] = {}

    @contextmanager
    def building(self, partition: Partition) -> Iterator[None]:
        mb.name_count.clear()  # Or names, and so the bytes, would depend on what was built before.
        symbols: dict[Size, Any] = {}
        placeholders = {}
        for index, node in enumerate(partition.inputs):
            [tensor] = tensor_types(node)
            require(
                tensor.dtype in (*_FLOATS, *_INTEGERS, *_ONLY_READ, torch.bool),
                f"Core ML has no {tensor.dtype}",
                kind="dtype",
            )
            self.check(tensor.shape)
            shape = [n if isinstance(n, int) else symbols.setdefault(n, get_new_symbol()) for n in tensor.shape]
            placeholders[f"input{index}"] = mb.placeholder(shape or [1], getattr(types, _at_the_border(tensor.dtype)))
        self.in_float32 = partition.in_float32
        self.function = Function(placeholders, opset_version=Target(specification(self.target)))
        self._unread = iter(self.function.inputs.values())
        with self.function:
            yield

    def set_outputs(self, results: Sequence[MilValue]) -> None:
        """The runtime converts between these types and those of its own tensors."""
        outputs = [self.cast(result.source, _at_the_border(result.dtype)) for result in results]
        self.function.set_outputs([mb.identity(x=var, name=f"output{index}") for index, var in enumerate(outputs)])

    def input(self, tensor: TensorType) -> MilValue:
        return self.value(next(self._unread), tensor)

    def constant(self, data: torch.Tensor, *, shared: bool = False) -> MilValue:  # noqa: ARG002
        return MilValue(tuple(data.shape), data.dtype, contiguous(data.dim()), self, data)

    def quantized_constant(self, data: torch.Tensor, weight: QuantizedWeight, *, shared: bool = False) -> MilValue:
        return replace(self.constant(data, shared=shared), quantized=weight)

    def arrange(self, x: MilValue, _order: Order) -> MilValue:
        """Core ML chooses layouts on the device, so every value here is contiguous."""
        return x

    def value(self, var: Var, tensor: TensorType) -> MilValue:
        for axis, size in enumerate(tensor.shape):
            if not isinstance(size, int):
                self._sizes.setdefault(size.expr, (var, axis))
        return MilValue(tensor.shape, tensor.dtype, tensor.order, self, var)

    def check(self, shape: Shape) -> None:
        require(len(shape) <= MAX_RANK, f"it needs {len(shape)} dimensions, and Core ML holds {MAX_RANK}")
        require(0 not in shape, "a tensor is empty")

    def needs(self, target: int, what: str) -> None:
        require(
            self.target >= target,
            f"{what} needs minimum_deployment_target='iOS{target}', and it is iOS{self.target}",
            kind="option",
        )
        self.needed = max(self.needed, target)

    def keep_precision(self, *operands: Operand | None) -> None:
        """For an op that moves or compares values: those that are still in fp32 are not rounded for it."""
        held = [x.source for x in operands if isinstance(x, MilValue) and x.data is None and x.dtype == torch.float32]
        if held and all(type_name(var) == "fp32" for var in held):
            self.float = "fp32"

    def type_for(self, dtype: torch.dtype) -> str:
        require(dtype in (*_FLOATS, *_INTEGERS, torch.bool), f"Core ML does not compute in {dtype}", kind="dtype")
        return self.float if dtype in _FLOATS else "bool" if dtype == torch.bool else "int32"

    def operand(self, x: Operand, dtype: torch.dtype) -> Var:
        """A tensor or a number, converted to `dtype`."""
        name = self.type_for(dtype)
        if not isinstance(x, MilValue):
            require(name != "int32" or abs(x) < 2**31, f"{x} does not fit in Core ML's int32")
            return _NUMPY[name](x)
        self.check(x.shape)
        if x.data is None:
            return self.cast(x.source, name)
        return self._once((id(x.data), name), x.data, lambda: self._constant(x.source, x.quantized, name))

    def number(self, x: float) -> Any:
        return _NUMPY[self.float](x)

    def floats(self, data: torch.Tensor) -> Var:
        return self.constant(data.float()).var

    def cast(self, var: Var, name: str) -> Var:
        return var if type_name(var) == name else self._once((id(var), name), var, lambda: mb.cast(x=var, dtype=name))

    def sizes(self, sizes: Sequence[Size]) -> Var:
        """A vector of them. A dynamic one is read off a tensor of the partition."""
        if all(isinstance(size, int) for size in sizes):
            return np.array(sizes, np.int32)
        parts = [np.array([size], np.int32) if isinstance(size, int) else self._size(size.expr) for size in sizes]
        return mb.concat(values=parts, axis=0) if len(parts) > 1 else parts[0]

    def ones(self, size: Size, name: str) -> Var:
        """A vector of ones of the type `name`.

        A dynamic one is cut from a tensor of that size, so that Core ML can infer its shape. An op that is given
        a shape as a tensor has a data-dependent shape, which is reported to fail on the GPU and the Neural Engine.
        """
        if isinstance(size, int):
            return mb.const(val=np.ones(size, _NUMPY[name]))
        require(size.expr in self._sizes, "it needs a dynamic size that none of its operands has", kind="dynamic_size")
        self.needs(16, "a sum, broadcast or causal mask along a dynamic dim")
        var, axis = self._sizes[size.expr]

        def fill() -> Var:
            kept = [dim == axis for dim in range(var.rank)]
            dropped = [dim != axis for dim in range(var.rank)]
            line = mb.slice_by_index(
                x=var, begin=[0] * var.rank, end=[1] * var.rank, end_mask=kept, squeeze_mask=dropped
            )
            return mb.fill_like(ref_tensor=line, value=_NUMPY[name](1))

        return self._once((size.expr, name), None, fill)

    def knows(self, size: Size) -> bool:
        return isinstance(size, int) or size.expr in self._sizes or size.expr.free_symbols <= set(self._sizes)

    def _size(self, expr: Any) -> Var:
        if expr.is_Integer:
            return np.array([int(expr)], np.int32)
        if expr in self._sizes:
            var, axis = self._sizes[expr]
            if isinstance(var.shape[axis], int):  # coremltools would fold the slice below into an array of objects.
                return np.array([var.shape[axis]], np.int32)
            return self._once(expr, None, lambda: mb.slice_by_index(x=mb.shape(x=var), begin=[axis], end=[axis + 1]))
        name = type(expr).__name__
        operands = [expr.args[0]] * int(expr.args[1]) if name == "Pow" and expr.args[1].is_positive else expr.args
        ops = {
            "Add": mb.add,
            "Mul": mb.mul,
            "Pow": mb.mul,
            "FloorDiv": mb.floor_div,
            "Min": mb.minimum,
            "Max": mb.maximum,
        }
        if name not in ops:
            refuse("it needs a dynamic size that none of its operands has", kind="dynamic_size")
        return reduce(lambda a, b: ops[name](x=a, y=b), map(self._size, operands))

    def _once(self, key: object, keep_alive: object, make: Any) -> Var:
        if key not in self._made:
            self._made[key] = make(), keep_alive
        return self._made[key][0]

    def _constant(self, data: torch.Tensor, weight: QuantizedWeight | None, name: str) -> Var:
        require(data.dtype != torch.bfloat16 and not data.is_complex(), f"Core ML has no {data.dtype}", kind="dtype")
        if weight and name in ("fp16", "fp32"):
            reason = weights.why_in_float(weight, _NUMPY[name], self.target)
            if not reason:
                self.needs(*weights.requirement(weight))
                return weights.dequantize(weight, _NUMPY[name])
            self.notes.append(f"A quantized weight is stored in float, since {reason}.")
        return mb.const(val=np.ascontiguousarray(data.detach().numpy(), _NUMPY[name]))


def type_name(var: Var) -> str:
    return types.builtin_to_string(var.dtype)


def fits_float16(x: object) -> bool:
    """Whether a number or a constant survives, give or take rounding."""
    if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel():
        x = float(x.nan_to_num(0, 0, 0).abs().max())
    return not isinstance(x, int | float) or not math.isfinite(x) or x == 0 or 1e-7 < abs(x) <= 65504


def _at_the_border(dtype: torch.dtype) -> str:
    return "int32" if dtype in (*_INTEGERS, *_ONLY_READ) else "fp32"

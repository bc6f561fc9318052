"""Reads what each method of a .pte takes and returns, for a wrapper that passes tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lowerkit.cli.wrappers.languages import Language
from lowerkit.runtime import reading
from lowerkit.runtime.signature import structure
from lowerkit.runtime.signature.signature import Signature, Slot, dtype_name
from lowerkit.upstream.file_outline import DTYPES, is_a


@dataclass(frozen=True)
class Size:
    """The range of a dim or of a dynamic int. Sizes that have the same formula are equal in each call."""

    least: int
    most: int
    formula: str | None = None

    def __str__(self) -> str:
        if self.least == self.most:
            return str(self.most)
        return f"{self.formula}: {self.least} to {self.most}" if self.formula else f"up to {self.most}"


@dataclass(frozen=True)
class WrappedValue:
    """An input or an output, as the runtime has it.

    Attributes:
        kind: "tensor", "number" for a dynamic int, or else the schema's class in lower case, such as "double".
        sizes: A tensor's shape, or the one range of a dynamic int.
        constant: What an input that is no tensor was fixed to.
        dim_order: The order of a tensor's dims in memory, if that is not their own.
    """

    name: str
    kind: str
    dtype: str | None = None
    sizes: Sequence[Size] = ()
    constant: Any = None
    dim_order: Sequence[int] = ()

    @property
    def is_argument(self) -> bool:
        return self.kind in ("tensor", "number")

    def __str__(self) -> str:
        if self.kind != "tensor":
            return f"from {self.sizes[0].least} to {self.sizes[0].most}" if self.sizes else self.kind
        layout = f", whose dims lie in memory in the order {list(self.dim_order)}" if self.dim_order else ""
        return f"{self.dtype}[{', '.join(map(str, self.sizes))}]{layout}"


@dataclass(frozen=True)
class WrappedMethod:
    name: str
    inputs: Sequence[WrappedValue]
    outputs: Sequence[WrappedValue]
    # The sizes must also satisfy these. The program checks them itself, as it does a size that is a formula.
    conditions: Sequence[str]
    shares_state: bool

    @property
    def arguments(self) -> list[WrappedValue]:
        return [value for value in self.inputs if value.is_argument]

    @property
    def results(self) -> list[tuple[int, WrappedValue]]:
        """The outputs that are not None, each with its index."""
        return [(index, value) for index, value in enumerate(self.outputs) if value.kind != "null"]

    def pair_equal_dims(self) -> Iterator[tuple[str, int, str, int]]:
        """Yield an argument and its axis, and then the earlier argument and axis whose size it must have."""
        first: dict[str, tuple[str, int]] = {}
        for value in self.inputs:
            for axis, size in enumerate(value.sizes if value.kind == "tensor" else ()):
                if size.formula in first:
                    yield value.name, axis, *first[size.formula]
                elif size.formula:
                    first[size.formula] = value.name, axis

    def find_obstacle(self, language: Language) -> str | None:
        """Return why the language cannot call this method, if it cannot."""
        if self.shares_state and not language.shares_state:
            return "it shares state with another method, which only the Module of C++ allows"
        kinds = {"tensor", "number", *language.scalars, *(["null"] if language.takes_none else [])}
        for values, known in ((self.inputs, kinds - {"string"}), (self.outputs, kinds)):
            for value in values:
                if value.kind not in known:
                    return f"{value.name!r} is of the kind {value.kind}, which a {language.name} wrapper cannot pass"
                if value.kind == "tensor" and value.dtype not in language.tensors:
                    return f"{value.name!r} is a tensor of {value.dtype}, which a {language.name} wrapper cannot pass"
        return None


def read_methods(contents: reading.Contents) -> list[WrappedMethod]:
    plans = reading.parse(contents.data)[0].execution_plan
    return [_read_method(plan, contents.signatures[plan.name], plan.name in contents.sharers) for plan in plans]


def _read_method(plan: Any, signature: Signature, shares_state: bool) -> WrappedMethod:
    slots = [slot for slot in signature.inputs if slot.reaches_runtime]
    inputs = [_read_input(slot, plan.values[at].val, signature) for slot, at in zip(slots, plan.inputs, strict=True)]
    names = [signature.inputs[index].name for index in signature.written]
    names += [name.removeprefix("output.") for name in structure.leaf_names(signature.outputs, "output")]
    outputs = [_read_value(name, plan.values[at].val) for name, at in zip(names, plan.outputs, strict=True)]
    return WrappedMethod(plan.name, inputs, outputs, signature.conditions, shares_state)


def _read_input(slot: Slot, value: Any, signature: Signature) -> WrappedValue:
    def find_range(formula: int | str, largest: int) -> Size:
        if isinstance(formula, int):
            return Size(largest, largest)
        least, most = signature.bounds.get(formula, (0, largest))
        return Size(int(least), int(min(most, largest)), formula)

    if slot.number:
        is_bounded = slot.number in signature.bounds
        return WrappedValue(slot.name, "number", sizes=[find_range(slot.number, 2**63 - 1)] if is_bounded else [])
    if not is_a(value, "Tensor"):
        return _read_value(slot.name, value)
    return _read_tensor(slot.name, value, [find_range(*pair) for pair in zip(slot.shape, value.sizes, strict=True)])


def _read_value(name: str, value: Any) -> WrappedValue:
    if not is_a(value, "Tensor"):
        return WrappedValue(name, type(value).__name__.lower(), constant=reading.unwrap_scalar(value))
    return _read_tensor(name, value, [Size(0 if value.shape_dynamism else size, size) for size in value.sizes])


def _read_tensor(name: str, tensor: Any, sizes: Sequence[Size]) -> WrappedValue:
    dim_order = () if tensor.dim_order == sorted(tensor.dim_order) else tensor.dim_order
    return WrappedValue(name, "tensor", dtype_name(DTYPES[tensor.scalar_type]), sizes, dim_order=dim_order)

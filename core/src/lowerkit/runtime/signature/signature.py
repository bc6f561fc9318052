"""What a method takes and returns. It is stored in the .pte, and checks each call."""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from lowerkit.errors import LowerkitError
from lowerkit.runtime.signature import formulas, structure
from lowerkit.runtime.signature.structure import Tree
from lowerkit.wording import counted, describe_sizes


@dataclass(frozen=True)
class Slot:
    """This is one flat input: a tensor if it has a dtype, and else a fixed value."""

    name: str
    dtype: str | None = None
    shape: Sequence[int | str] = ()
    channels_last: bool = False
    value: Any = None
    # This marks a number in a file that lowerkit did not write. The runtime checks it.
    unchecked: bool = False
    # A dynamic int has this formula. The runtime takes it as a 0-d tensor.
    number: str | None = None

    @property
    def reaches_runtime(self) -> bool:
        return self.unchecked or not isinstance(self.value, str)


@dataclass(frozen=True)
class Signature:
    # These are the example's arguments, in flat order.
    arguments: Mapping[str, Tree]
    # The model gives these names to its positional arguments.
    positional: Sequence[str]
    inputs: Sequence[Slot]
    outputs: Tree
    # Each name in a shape has a smallest and a largest value.
    bounds: Mapping[str, Sequence[int]] = field(default_factory=dict)
    # The sizes must also satisfy these. Enumerated sizes are stored as such conditions too.
    conditions: Sequence[str] = ()
    # The method writes to these flat inputs. The runtime returns them before the outputs.
    written: Sequence[int] = ()
    stateful: bool = False
    # Each name in a shape had this value in the example inputs.
    example: Mapping[str, int] = field(default_factory=dict)

    @property
    def enumerations(self) -> list[Sequence[Mapping[str, int]]]:
        """For each group of dims that may have only listed sizes, those sizes."""
        return [choices for condition in self.conditions if (choices := formulas.read_choices(condition))]

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        for slot in stored["inputs"]:
            if slot["number"] is None:  # The format has this key only for a dynamic int.
                del slot["number"]
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Signature":
        return cls(**{**stored, "inputs": [Slot(**slot) for slot in stored["inputs"]]})

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Return the flat inputs of a call, as the caller gave them."""
        first = self.arguments.get(self.positional[0]) if self.positional else None
        if len(args) == 1 and not kwargs and isinstance(args[0], Mapping) and first is None:
            return self.flatten((), args[0])  # This is a tokenizer's output, without the stars.
        if fault := next(self._find_call_faults(len(args), kwargs), None):
            count = counted(len(self.arguments), "argument")
            raise LowerkitError(f"the program takes {count} ({', '.join(self.arguments)}), but {fault}")
        named = {**dict(zip(self.positional, args, strict=False)), **kwargs}
        return [leaf for name, tree in self.arguments.items() for leaf in structure.leaves_of(tree, named[name], name)]

    def _find_call_faults(self, positional_count: int, keywords: Collection[str]) -> Iterator[str]:
        if positional_count > len(self.positional):
            yield f"got {positional_count} positional"
        by_position = self.positional[:positional_count]
        given = [*by_position, *keywords]
        yield from (f"got {name!r} twice" for name in keywords if name in by_position)
        yield from (f"{name!r} is missing" for name in self.arguments if name not in given)
        yield from (f"the example inputs had no {name!r}" for name in given if name not in self.arguments)

    def checked(self, leaves: Sequence[Any]) -> list[Any]:
        """Return the flat inputs in the dtype, shape and layout that the runtime assumes without looking."""
        ready = [_check_input(slot, leaf) for slot, leaf in zip(self.inputs, leaves, strict=True)]
        self.sizes(ready)
        return ready

    def takes(self, leaves: Sequence[Any]) -> bool:
        """Return whether `checked` accepts these flat inputs."""
        try:
            self.checked(leaves)
        except LowerkitError:
            return False
        return True

    def for_runtime(self, ready: Sequence[Any]) -> list[Any]:
        """Return those of the checked inputs that the runtime takes."""
        pairs = zip(self.inputs, ready, strict=True)
        return [torch.tensor(leaf) if slot.number else leaf for slot, leaf in pairs if slot.reaches_runtime]

    def sizes(self, ready: Sequence[Any]) -> dict[str, int]:
        """Return the size of each dynamic dim in a call, and refuse sizes that the program was not lowered for."""
        sizes = self._solve_sizes(ready)
        for choices in self.enumerations:
            given = {name: sizes[name] for name in choices[0]}
            if given not in choices:
                raise LowerkitError(
                    f"this call has {describe_sizes(given)}, but the program was lowered only for these "
                    f"enumerated sizes: {'; '.join(map(describe_sizes, choices))}"
                )
        for condition in self.conditions:
            if not formulas.evaluate(condition, sizes):
                raise LowerkitError(f"the model was exported for shapes with {condition}, but this call has {sizes}")
        return sizes

    def _solve_sizes(self, ready: Sequence[Any]) -> dict[str, int]:
        axes: list[tuple[str, int, str]] = []
        for slot, leaf in zip(self.inputs, ready, strict=True):
            if slot.number:
                axes.append((slot.number, leaf, f"argument {slot.name!r} is {leaf}"))
            for axis, formula in enumerate(slot.shape):
                if isinstance(formula, str):
                    where = f"argument {slot.name!r} has size {leaf.shape[axis]} in dimension {axis}"
                    axes.append((formula, leaf.shape[axis], where))
        axes.sort(key=lambda axis: formulas.order_of_solving(axis[0]))
        # An enumerated dim has a better message of its own than that it is out of bounds.
        enumerated = {name for choices in self.enumerations for name in choices[0]}
        sizes: dict[str, int] = {}
        for formula, size, where in axes:
            for name in formulas.names(formula) - set(sizes):
                sizes[name] = formulas.solve(formula, name, size, sizes)
                low, high = self.bounds[name]
                if name not in enumerated and not low <= sizes[name] <= high:
                    advice = ". To allow an empty input, lower with an example that is empty there" if not size else ""
                    raise LowerkitError(f"{where}, but the program was lowered for {low} <= {name} <= {high}{advice}")
            if (expected := formulas.evaluate(formula, sizes)) != size:
                raise LowerkitError(f"{where}, but it must be {formula}, which is {expected} in this call")
        return sizes


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_tensor(leaf: Any, what: str) -> torch.Tensor:
    """Return the value as a plain dense CPU tensor, which is all that the runtime's bindings take."""
    if isinstance(leaf, np.ndarray):
        try:
            return torch.from_numpy(np.require(leaf, requirements=["C", "W"]))
        except (TypeError, ValueError) as error:
            raise LowerkitError(f"{what} is a numpy array of {leaf.dtype}, which torch cannot hold") from error
    if not isinstance(leaf, torch.Tensor):
        raise LowerkitError(f"{what} must be a tensor, not {type(leaf).__name__}")
    if leaf.is_meta or leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized:
        raise LowerkitError(f"{what} must be a dense tensor that holds data, not a sparse, nested or meta one")
    return leaf.detach().cpu().as_subclass(torch.Tensor).resolve_conj().resolve_neg()


def _check_input(slot: Slot, leaf: Any) -> Any:
    what = f"argument {slot.name!r}"
    if slot.unchecked:
        return leaf
    if slot.number:
        try:
            return operator.index(leaf)
        except TypeError:
            raise LowerkitError(f"{what} must be an int, not {type(leaf).__name__}") from None
    if slot.dtype is None:
        if isinstance(leaf, torch.Tensor | np.ndarray) or leaf != slot.value:
            given = "a tensor" if isinstance(leaf, torch.Tensor | np.ndarray) else repr(leaf)
            raise LowerkitError(f"{what} was fixed to {slot.value!r} by the example inputs, but is {given}")
        return slot.value
    tensor = as_tensor(leaf, what)
    if dtype_name(tensor.dtype) != slot.dtype:
        raise LowerkitError(f"{what} has dtype {dtype_name(tensor.dtype)}, but the program takes {slot.dtype}")
    pairs = zip(slot.shape, tensor.shape, strict=False)
    if tensor.dim() != len(slot.shape) or any(isinstance(want, int) and want != got for want, got in pairs):
        wanted = ", ".join(map(str, slot.shape))
        raise LowerkitError(f"{what} has shape {list(tensor.shape)}, but the program takes [{wanted}]")
    return tensor.contiguous(memory_format=torch.channels_last if slot.channels_last else torch.contiguous_format)

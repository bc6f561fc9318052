"""Lists the calls on which a program must be right: the user's own, and those that follow from the signature."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.ir import MethodGraph
from lowerkit.settings import as_call
from lowerkit.verify.reference import Reference
from lowerkit.verify.sizes import list_corner_sizes, list_enumerated_sizes, resize_example
from lowerkit.wording import describe_sizes


class Kind(Enum):
    """Where the inputs of a call come from."""

    # The user gave them. Only these say what quantization costs in use.
    CHOSEN = auto()
    # They are the user's, resized or repeated, or a recipe's.
    IMPLIED = auto()
    # They were derived, and are as ordinary as the example.
    TYPICAL = auto()
    # They were derived to strain the program.
    EXTREME = auto()

    @property
    def is_derived(self) -> bool:
        """Whether the model may never get such inputs, so that no program is refused over them."""
        return self in (Kind.TYPICAL, Kind.EXTREME)


@dataclass(eq=False)
class Probe:
    """One call to a method, with the right answer once the model has given it."""

    method: Reference
    label: str
    # These are flat.
    inputs: Sequence[Any]
    kind: Kind
    # These are the inputs that the method writes to, and then its outputs.
    expected: Sequence[Any] = ()
    # PyTorch took this long.
    seconds: float = 0.0
    # For a quantized method, whose `expected` is the quantized model's, this is what the float model gives.
    unquantized: Sequence[Any] = ()
    # If the exported graph differs from the model on this call, this tells the user why.
    explanation: str = ""

    @property
    def graph(self) -> MethodGraph:
        """The graph that should give `expected`."""
        return self.method.graph if self.unquantized else self.method.exported

    def find_result(self, index: int) -> Any:
        """Return what gives a result in that graph, or None for an input that it writes to."""
        place = index - len(self.expected)  # Those inputs come first.
        return self.graph.results[place] if -place <= len(self.graph.results) else None


def list_chosen_calls(method: Reference, more_calls: Sequence[Any]) -> Iterator[Probe]:
    """Yield the example, and the calls in the user's `Verify.inputs`."""
    signature = method.signature
    yield Probe(method, "the example inputs", method.example, Kind.CHOSEN)
    for index, call in enumerate(more_calls):
        label = f"Verify.inputs[{index}]"
        try:
            inputs = signature.checked(signature.flatten(*as_call(call)))
        except LowerkitError as error:
            raise LowerkitError(f"{label} does not fit the example inputs: {error}") from error
        yield Probe(method, label, inputs, Kind.CHOSEN)


def list_hardest_calls(method: Reference) -> Iterator[Probe]:
    """Yield the calibration batch that loses most, since that loss was measured in PyTorch and not on the program."""
    quantization = method.quantization
    if not quantization or method.signature.stateful or (place := quantization.hardest_place) is None:
        return
    inputs = quantization.calibration.source[place]
    if method.signature.takes(inputs):  # Calibration may have other sizes than the enumerated ones.
        yield Probe(method, f"calibration batch {place}", inputs, Kind.IMPLIED)


def list_resized_calls(method: Reference) -> Iterator[Probe]:
    """Yield the example at the enumerated sizes, and at the corners of the dynamic ones."""
    signature = method.signature
    example = signature.sizes(method.example)
    for sizes in [*list_enumerated_sizes(signature, example), *list_corner_sizes(signature, example)]:
        inputs = resize_example(signature, method.example, sizes)
        yield Probe(method, describe_sizes(sizes), inputs, Kind.IMPLIED)


def list_repeated_calls(methods: Sequence[Reference], rounds: int) -> Iterator[Probe]:
    """Yield the example of each method again, round by round. A method that only returns numbers is left out."""
    computing = [method for method in methods if method.example or any(method.graph.ops())]
    for number in range(2, 2 + rounds):
        for method in computing:
            yield Probe(method, f"call {number} with the example", method.example, Kind.IMPLIED)

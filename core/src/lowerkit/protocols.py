"""All that the compiler asks of the code above it, such as a task: of a whole model, and of a method's module."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from lowerkit.errors import LowerkitError
from lowerkit.evaluation.job import EvaluationJob
from lowerkit.runtime.runner import Runner
from lowerkit.settings import Method, Verify


@dataclass(frozen=True)
class Finished:
    """A program whose methods have been through verification, for a check of the whole.

    Attributes:
        load: Loads it on this host. It is None if the program was not verified, or if this host cannot run it.
        has_fewer_bits: It is quantized, or a backend computes it in less than float32.
        error_bound: The largest error that verification allowed in any output, as a share of its values.
        has_ties: A tie, or rounding alone, has decided a part of some output.
        run_on_device: Returns the flat results of calls on the device or the older runtime that verified it, if any.
    """

    load: Callable[[], Runner] | None
    has_fewer_bits: bool
    error_bound: float
    has_ties: bool
    run_on_device: Callable[[Sequence[tuple[str, list[Any]]]], list[list[Any]]] | None = None


@dataclass(frozen=True)
class Findings:
    """What the check of a finished program adds to the fields of its report, and to the warnings of `lower`."""

    facts: Mapping[str, Any] = field(default_factory=dict)
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Plan:
    """What `lower` is to do, in terms of modules and tensors.

    Attributes:
        arguments: The model, and the arguments that hold for each of its methods that has none of its own.
        verify: As `lower` takes it.
        attachments: By key, further data for the file.
        link: Takes what has been emitted of the methods, and adds further ones that call them.
        check: Judges the finished program. It raises a LowerkitError if that must not be returned.
        make_evaluation: Takes the data of `Quantize.validation`. Without it, the model is evaluated as a bare one.
        callers: The names of those of the added methods that call the others.
    """

    arguments: Method
    verify: bool | Verify
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    check: Callable[[Finished], Findings] = lambda _program: Findings()
    link: Callable[[Any], Any] | None = None
    make_evaluation: Callable[[Any], EvaluationJob] | None = None
    callers: tuple[str, ...] = ()


class Lowerable(ABC):
    """A model that gives `lower`'s arguments a meaning of its own, as a task takes texts for its calibration."""

    @abstractmethod
    def plan(self, given: Method, verify: bool | Verify) -> Plan:
        """Return the plan for the arguments that `lower` was given."""

    def list_methods(self) -> Sequence[Method]:
        """Return the methods with their modules, so that a lowering that cannot fit is refused before it is planned."""
        return []

    def without_sizes_from_data(self) -> "Lowerable":
        """Return what to lower for a backend that takes no size from data, if the model can do without some."""
        return self

    def with_fixed_shapes(self, _enumerated: Mapping[tuple[str, ...], Sequence[tuple[int, ...]]], /) -> "Lowerable":
        """Return what to lower for a backend that takes these enumerated sizes, or with none only fixed shapes."""
        return self

    def without_float(self) -> "Lowerable":
        """Return what to lower for a backend that has only int8, if the model keeps more in float than it must."""
        return self


@dataclass(frozen=True)
class ScriptedCall:
    """One call to the method, with the answer of the user's own model."""

    label: str
    args: tuple[Any, ...]
    outputs: Any


@dataclass(frozen=True)
class Script:
    """Calls that make sense in this order, whatever state the method is in before the first."""

    calls: Sequence[ScriptedCall]
    # If the method differs from the user's model, this tells the user why.
    explanation: str
    # These sentences say what the calls leave out.
    notes: Sequence[str] = ()


class Scripted(nn.Module, ABC):
    """A module whose calls depend on each other, so that no input derived from the example would be a valid one."""

    @property
    def tokens_in_script(self) -> int:
        """For a language model, about how many tokens its script gives it. The time of a lowering follows from that."""
        return 0

    @abstractmethod
    def write_script(self, is_taken: Callable[[tuple[Any, ...]], bool]) -> Script:
        """Ask the user's model, which is then in eval mode and without gradients.

        `is_taken` says whether the method takes these arguments, as the user may have lowered it for other shapes.
        """


@dataclass(frozen=True)
class QuantizationHints:
    """What a module tells the quantizer of its tensors, by returning this from a method `quantization_hints()`.

    Inputs and outputs have the names that the report gives them, such as "input_ids" and "output". The quantizer finds
    logits, a mask or positions that are not declared from the graph and the data.

    Attributes:
        logits: The outputs that are logits, with their classes along the last dim. KL divergence judges them.
        padding_mask: The input of `[texts, length]` that is 0 for padding. An output's rows for padding are not judged.
        positions: The input that tells a module with state where in a sequence a call goes on. A sample of the
            calibration data then enters no sequence in the middle.
        is_language_model: Whether it returns the logits of the next token. Its layers are then ranked by KL divergence,
            and its head is never rounded to a fixed range.
        write_calibration: The source of calibration data if the user gives none. It takes `is_taken`, which says
            whether the method takes some arguments, a number of tokens or other rows to write in all, and a seed. It
            returns the arguments of calls that make sense in that order.
    """

    logits: Collection[str] = ()
    padding_mask: str | None = None
    positions: str | None = None
    is_language_model: bool = False
    write_calibration: Callable[[Callable[[tuple[Any, ...]], bool], int, int], list[tuple[Any, ...]]] | None = None


def read_hints(model: Any, outputs: Sequence[str] = ()) -> QuantizationHints:
    """Return what a method's module declares. Without the method, it can declare logits by calling an output that."""
    if not hasattr(model, "quantization_hints"):
        return QuantizationHints(logits=[name for name in outputs if name.lower().endswith("logits")])
    hints = model.quantization_hints()
    if not isinstance(hints, QuantizationHints):
        raise LowerkitError(f"quantization_hints() must return QuantizationHints, not {type(hints).__name__}")
    return replace(hints, logits=[hints.logits]) if isinstance(hints.logits, str) else hints

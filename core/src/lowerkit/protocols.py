"""All that the compiler asks of the code above it, such as a task: of a whole model, and of a method's module."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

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
    """

    load: Callable[[], Runner] | None
    has_fewer_bits: bool
    error_bound: float
    has_ties: bool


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
        check: Judges the finished program. It raises a LowerkitError if that must not be returned.
    """

    arguments: Method
    verify: bool | Verify
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    check: Callable[[Finished], Findings] = lambda _program: Findings()


class Lowerable(ABC):
    """A model that gives `lower`'s arguments a meaning of its own, as a task takes texts for its calibration."""

    @abstractmethod
    def plan(self, given: Method, verify: bool | Verify) -> Plan:
        """Return the plan for the arguments that `lower` was given."""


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

    @abstractmethod
    def write_script(self, is_taken: Callable[[tuple[Any, ...]], bool]) -> Script:
        """Ask the user's model, which is then in eval mode and without gradients.

        `is_taken` says whether the method takes these arguments, as the user may have lowered it for other shapes.
        """


class LanguageModel(Scripted):
    """A module that returns the logits of the next token, and can write the text on which it is calibrated."""

    @abstractmethod
    def write_text(self, is_taken: Callable[[tuple[Any, ...]], bool], tokens: int, seed: int) -> list[tuple[Any, ...]]:
        """Return the arguments of calls with up to about so many tokens in all, which make sense in this order."""

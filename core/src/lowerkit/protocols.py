"""How a recipe has its method verified against the model that it wraps, and not only against its own wrapper."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn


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

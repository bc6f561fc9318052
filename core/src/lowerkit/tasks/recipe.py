"""What `pretrained` returns, and what `lower` asks of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

from torch import nn

from lowerkit.tasks.stored import StoredTask

# These are the arguments of one call to a method.
Call: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True)
class Difference:
    """How far the program's result for one input is from that of transformers.

    Attributes:
        size: It is 0 if they are equal. `Task.measure` says what it is.
        bound: The most that a program in float32 may differ.
        got: What the program gave, in a few words for a message.
        wanted: The same for transformers.
    """

    size: float
    bound: float
    got: str = ""
    wanted: str = ""


class Task(ABC):
    """A checkpoint that is ready to be lowered for one task. Give it to `lower` as the model.

    Attributes:
        stored: What goes into the file beside the methods.
        methods: As `lower` takes them. A `Method` without inputs gets those that the pipeline makes of a sample.
        samples: By its label, each input on which the result is verified if the user gives none.
        in_float: These parts of a quantized method prepare its input or finish its result, and stay in float.
        folder: The checkpoint was read from here.
        reference: What the result is compared with, for the report and for messages.
    """

    name: ClassVar[str]
    # This says what `Difference.size` is.
    measure: ClassVar[str]
    # The user is warned if a program with fewer bits differs by more. Without it, the difference is only reported.
    lossy_bound: ClassVar[float | None] = None

    stored: StoredTask
    methods: Mapping[str, Any]
    samples: Mapping[str, Any]
    in_float: Sequence[nn.Module] = ()
    folder: Path | None = None
    reference: str = "transformers"

    @abstractmethod
    def compare(self, handler: Any, given: Any) -> Difference:
        """Give an input to the handler of the task's pipeline, and to transformers with its own processor."""

    def exercise(self, handler: Any, given: Any) -> None:
        """Have the handler make the calls from which the methods learn what is typical."""
        handler.run(given)

    def join_calls(self, _method: str, calls: list[Call]) -> list[Call]:
        """Return calls that do the same as these, and that may be fewer."""
        return calls

    def __repr__(self) -> str:
        return f"<{self.stored.model} for {self.name}, to be given to lowerkit.lower>"

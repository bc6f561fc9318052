"""What the pipelines of all tasks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

from lowerkit.pte.stored_task import StoredTask


class Methods(Protocol):
    """A `Runner`, or the PyTorch modules from which its methods are made."""

    def __getitem__(self, method: str, /) -> Callable[..., Any]: ...


class Handler(ABC):
    """Does for one task what an app does: it reads an input, calls the methods, and puts names to their results."""

    # This is "text", "image" or "audio".
    medium: ClassVar[str]

    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        self.stored, self.methods = stored, methods

    @abstractmethod
    def run(self, given: Any, /) -> Any:
        """Return the result for an input. The keyword arguments of a subclass are the options of its task."""


class Writer(Handler):
    """A handler whose result is a text that is made piece by piece."""

    @abstractmethod
    def stream(self, given: Any, /) -> Iterator[str]:
        """Check the input and the options at once, and return the pieces to come."""

    def run(self, given: Any, /, **options: Any) -> str:
        return "".join(self.stream(given, **options))

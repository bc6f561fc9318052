"""What the pipelines of all tasks have in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Protocol

from lowerkit.errors import LowerkitError
from lowerkit.tasks.media.text import split_texts
from lowerkit.tasks.registry import find_task, import_part
from lowerkit.tasks.stored import StoredTask


class Methods(Protocol):
    """A `Runner`, or the PyTorch modules from which its methods are made."""

    def __getitem__(self, method: str, /) -> Callable[..., Any]: ...


class Handler(ABC):
    """Does for one task what an app does: it reads an input, calls the methods, and puts names to their results.

    Attributes:
        takes_several: A call may give several inputs, as in `run(a, b)`, which `run` gets as one tuple.
        tensor_name: If the result is a tensor, or `make_tensor` makes one of it, `lowerkit run -o` saves it under this
            name.
        is_chat: `lowerkit run` gives a text as the user's message, and without one it holds a conversation.
    """

    takes_several: ClassVar[bool] = False
    tensor_name: ClassVar[str] = ""
    is_chat: bool = False

    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        self.stored, self.methods, self.medium = stored, methods, find_task(stored.name).medium

    @abstractmethod
    def run(self, given: Any, /) -> Any:
        """Return the result for an input. The keyword arguments of a subclass are the options of its task."""

    def split_batch(self, given: Any, /) -> list[Any] | None:
        """Return the inputs of a batch, each of which `run` takes, or None if this is a single input."""
        return split_texts(given) if self.medium == "text" else None

    def format_result(self, result: Any, /) -> str:
        """Return what `lowerkit run` prints for a person to read."""
        return json.dumps(self.make_plain(result), ensure_ascii=False)

    def make_plain(self, result: Any, /) -> Any:
        """Return a result in the types of JSON, for `lowerkit run --json`."""
        return json.loads(json.dumps(result, default=lambda array: array.tolist()))

    def make_tensor(self, result: Any, /) -> Any:
        """Return what `lowerkit run -o` saves of a result."""
        return result

    def draw(self, _given: Any, _result: Any, /) -> Any:
        """Return the image of Pillow that `lowerkit run -o` saves as a .png."""
        raise LowerkitError(f"{self.stored.name} has no picture to save as a .png")


class Writer(Handler):
    """A handler whose result is a text that is made piece by piece."""

    @abstractmethod
    def stream(self, given: Any, /) -> Iterator[str]:
        """Check the input and the options at once, and return the pieces to come."""

    def split_batch(self, given: Any, /) -> list[Any] | None:
        """A list of messages is one conversation. A list of texts or of conversations is a batch."""
        if isinstance(given, list | tuple) and (not given or any(isinstance(item, Mapping) for item in given)):
            return None
        return super().split_batch(given)

    def run(self, given: Any, /, **options: Any) -> str:
        return "".join(self.stream(given, **options))


def make_handler(stored: StoredTask, methods: Methods) -> Handler:
    task = find_task(stored.name)
    return import_part(task, task.pipeline)(stored, methods)

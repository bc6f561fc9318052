"""Generated tokens and text that say why they ended."""

from collections.abc import Generator, Iterator
from typing import Literal, TypeAlias, TypeVar

FinishReason: TypeAlias = Literal["end_token", "stop_string", "length", "time", "cache_full"]
_Item = TypeVar("_Item")


class Stream(Iterator[_Item]):
    """Yields tokens, or pieces of text, as they are made.

    Attributes:
        finish_reason: Why they ended. It is None until they have.
    """

    def __init__(self, items: Generator[_Item, None, FinishReason | None]) -> None:
        self._items = items
        self.finish_reason: FinishReason | None = None

    def __next__(self) -> _Item:
        try:
            return next(self._items)
        except StopIteration as end:
            self.finish_reason = self.finish_reason or end.value
            raise

    def close(self) -> None:
        self._items.close()


class GeneratedText(str):
    """A text that a model has written.

    Attributes:
        finish_reason: Why it ended.
    """

    __slots__ = ("finish_reason",)
    finish_reason: FinishReason | None

"""Generated tokens and text that say why they ended."""

from collections.abc import Generator, Iterator
from typing import Any, Literal, TypeAlias, TypeVar

FinishReason: TypeAlias = Literal["end_token", "stop_string", "length", "time", "cache_full"]
_Item = TypeVar("_Item")


class Stream(Iterator[_Item]):
    """Yields tokens, or pieces of text, as they are made.

    Attributes:
        finish_reason: Why they ended. It is None until they have.
        message: The assistant's message, once the text that answers a conversation has ended.
    """

    def __init__(self, items: Generator[_Item, None, FinishReason | None]) -> None:
        self._items = items
        self.finish_reason: FinishReason | None = None
        self.message: dict[str, Any] | None = None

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
        message: If it answers a conversation, this is the assistant's message to append for the next turn.
    """

    __slots__ = ("finish_reason", "message")
    finish_reason: FinishReason | None
    message: dict[str, Any] | None

    @property
    def content(self) -> str:
        """The text without its reasoning and its tool calls."""
        return str(self.message["content"] if self.message else self)

    @property
    def reasoning(self) -> str | None:
        """What the model thought before it answered."""
        return (self.message or {}).get("reasoning_content")

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Each call has an "id", and a "function" with its "name" and a dict of "arguments"."""
        return list((self.message or {}).get("tool_calls", ()))

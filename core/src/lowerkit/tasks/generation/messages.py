"""Reads chat messages as users bring them, and finds how many turns of a conversation fit a program."""

import bisect
import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.media.text import MOST_CHARACTERS, read_text

Message = Mapping[str, Any]
_EXPECTED = 'a text, or a list of messages such as {"role": "user", "content": "Hello"}'
# Services and templates have these names for what a model thought before it answered.
_REASONING = ("reasoning_content", "thinking", "reasoning")
# A conversation of up to this number of turns is first tried whole.
_FIRST_TRY = 32


def read_json_value(name: str, given: Any) -> Any:
    """Return a copy that has only JSON's types, so that a template gets no object with methods of its own."""
    try:
        return json.loads(json.dumps(given, default=_as_plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise LowerkitError(f"{name} must be made of what JSON has: {error}") from error


def _as_plain(given: Any) -> Any:
    if isinstance(given, Mapping):
        return dict(given)
    if dataclasses.is_dataclass(given) and not isinstance(given, type):
        return dataclasses.asdict(given)
    if hasattr(given, "model_dump"):  # The clients of chat services return models of pydantic.
        return given.model_dump()
    if hasattr(given, "tolist"):
        return given.tolist()
    if callable(given):
        raise TypeError("a function is not. Give its JSON schema, which transformers.utils.get_json_schema makes")
    raise TypeError(f"{type(given).__name__} is not")


def read_messages(given: Any, *, keeps_images: bool = False) -> list[Message]:
    """With `keeps_images`, a content that has parts of the type "image" stays a list. Any other becomes a text."""
    items = list(given) if isinstance(given, list | tuple) else [given]
    if not items:
        raise LowerkitError(f"the list of messages is empty. This model takes {_EXPECTED}")
    return [_read_message(item, keeps_images) for item in items]


def _read_message(given: Any, keeps_images: bool) -> Message:
    if not (isinstance(given, Mapping) or dataclasses.is_dataclass(given) or hasattr(given, "model_dump")):
        raise LowerkitError(f"this model takes {_EXPECTED}, not {type(given).__name__}")
    # Templates expect a field that has no value to be missing.
    message = {name: value for name, value in read_json_value("a message", given).items() if value is not None}
    reasoning = next((message[name] for name in _REASONING if name in message), None)
    if not isinstance(message.get("role"), str) or not ({"content", "tool_calls"} & set(message) or reasoning):
        raise LowerkitError(f'a message needs a "role" and a "content" or "tool_calls", and one has {list(message)}')
    message["role"] = message["role"].strip().lower()
    if "content" in message:
        message["content"] = _read_content(message["content"], message["role"], keeps_images)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def _read_content(content: Any, role: str, keeps_images: bool) -> Any:
    """Return a message's text, which chat services also take as a list of parts. A tool may answer with any JSON."""
    parts = content if isinstance(content, list) and all(isinstance(part, dict) for part in content) else None
    if keeps_images and parts and any(part.get("type") == "image" for part in parts):
        return [
            part if part.get("type") == "image" else {"type": "text", "text": _read_content([part], "user", True)}
            for part in parts
        ]
    if role == "tool" and not (parts and all(part.get("type") == "text" for part in parts)):
        return content
    if parts is None:
        return read_text(content, "text as the content of a message")
    if others := [part.get("type") for part in parts if "text" not in part]:
        known = "text and images" if keeps_images else "text"
        raise LowerkitError(f"this model reads only {known}, and a message has a part of the type {others[0]!r}")
    return "".join(read_text(part["text"]) for part in parts)


class Conversation:
    """The system's messages at the start, and then turns, each of which starts with a message of the user's.

    Attributes:
        turns: Their number.
    """

    def __init__(self, messages: Sequence[Message], encode: Callable[[list[Message]], list[int] | None]) -> None:
        """`encode` returns the prompt for some messages, or None if its text is too long to be read."""
        self._messages, self._encode = messages, encode
        roles = [message["role"] for message in messages]
        first = next((place for place, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
        self._starts = [first, *(place for place in range(first + 1, len(roles)) if roles[place] == "user")]
        self._prompts: dict[int, list[int] | None] = {}
        self.turns = len(self._starts)

    def count_turns_within(self, limit: int) -> int:
        """Return how many of the last turns fit in `limit` tokens. The turns long before are never encoded."""

        def is_too_long(turns: int) -> bool:
            prompt = self._try_to_encode(turns)
            return prompt is None or len(prompt) > limit

        tried = min(_FIRST_TRY, self.turns)
        while not is_too_long(tried):
            if tried == self.turns:
                return tried
            tried = min(2 * tried, self.turns)
        return bisect.bisect_left(range(1, tried), True, key=is_too_long)

    def encode(self, turns: int) -> list[int]:
        """Return the prompt that has the system's messages and this number of the last turns."""
        if (prompt := self._try_to_encode(turns)) is None:
            raise LowerkitError(
                f"the prompt is too long: the chat template makes more than {MOST_CHARACTERS:,} characters of the "
                "last turn"
            )
        return prompt

    def count_opening_tokens(self) -> int:
        """Return how many tokens stand before the text of the last turn, in the prompt that has no other turn."""
        if self._starts[-1] == len(self._messages):  # It has only the system's messages.
            return 0
        with_other_text = [*self._messages[: self._starts[0]], {**self._messages[self._starts[-1]], "content": "."}]
        pairs = zip(self.encode(1), self._encode(with_other_text) or (), strict=False)
        return next((place for place, (one, other) in enumerate(pairs) if one != other), 0)

    def _try_to_encode(self, turns: int) -> list[int] | None:
        if turns not in self._prompts:
            kept = [*self._messages[: self._starts[0]], *self._messages[self._starts[-turns] :]]
            # Each message may be nearly as long as a text can be.
            is_readable = sum(len(str(message.get("content", ""))) for message in kept) <= MOST_CHARACTERS
            self._prompts[turns] = self._encode(kept) if is_readable else None
        return self._prompts[turns]

"""Turns the tokens that a model writes into text, and in a chat into the assistant's message."""

import hashlib
import json
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.answer_format import ReasoningMarkers
from lowerkit.tasks.generation.call_syntax import Call, Tools
from lowerkit.tasks.generation.messages import Message
from lowerkit.tasks.generation.stop import cut_at_stop
from lowerkit.tasks.generation.token_rules import as_list
from lowerkit.tasks.generation.tool_calls import CallFormat
from lowerkit.tasks.media.text import Tokenizer
from lowerkit.tasks.media.warning import warn_each_time

# Mistral's templates take only ids of this many letters and digits.
_ID_LENGTH = 9


@dataclass(frozen=True)
class ChatTurn:
    """What is expected of the answer to a conversation.

    Attributes:
        begun: The part of the message that the prompt has already: one that is continued, or its opened reasoning.
        may_reason: The prompt has not closed the reasoning, as it does to switch that off.
        calls: It is None if there are no tools, or if their format is not understood.
    """

    begun: Message
    reasoning: ReasoningMarkers | None
    may_reason: bool
    tools: Tools
    calls: CallFormat | None

    def find_markers(self, special_tokens: Mapping[int, str]) -> list[int]:
        """Return the ids of the special tokens without which the answer could not be taken apart."""
        if self.tools and not self.calls:  # Any of them may be part of a call that the user has to read.
            return list(special_tokens)
        parts = [self.reasoning, self.calls, self.calls and self.calls.syntax]
        markers = "\0".join(field for part in parts if part for field in vars(part).values() if isinstance(field, str))
        return [number for number, token in special_tokens.items() if token in markers]


class AnswerReader:
    """Reads the tokens of one answer as they come."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: Mapping[str, Any],
        before: Sequence[int],
        turn: ChatTurn | None,
        *,
        is_json: bool,
    ) -> None:
        """`before` are the tokens of a text to which the answer joins on. There is no `turn` after a plain text."""
        self._tokenizer, self._before, self._turn, self._is_json = tokenizer, before, turn, is_json
        self._stops, self._skips = settings.get("stop", ()), settings.get("skip_special_tokens", True)
        # Tidying the spaces of a call or of JSON would change its values.
        self._is_exact = is_json or bool(turn and turn.tools)
        self._written: list[int] = []
        special = tokenizer.special_tokens if self._skips else {}
        self._hidden = set(special) - set(turn.find_markers(special) if turn else ())
        self._hidden.update(as_list(settings.get("eos_token_id")))
        for number, token in special.items():
            is_shown = self._is_exact and number not in self._hidden
            if not is_shown and any(token in stop and token != stop for stop in self._stops):
                raise LowerkitError(
                    f"stop joins other text to {token}, a special token that the text leaves out. Give that token by "
                    "itself, or skip_special_tokens=False"
                )

    def read(self, tokens: Iterable[int]) -> Generator[str, None, bool]:
        """Yield the text in pieces, and return whether a string of `stop` has ended it."""
        tokens = self._record(tokens)
        if self._is_exact:
            pieces = self._decode_with_markers(tokens)
        else:
            pieces = self._tokenizer.decode_in_pieces(tokens, self._before, skips_special_tokens=self._skips)
        return cut_at_stop(self._skip_to_json(pieces) if self._is_json else pieces, self._stops)

    def make_message(self, prompt: Sequence[int]) -> dict[str, Any] | None:
        """Return the message of all that has been read, as chat templates take it."""
        if (turn := self._turn) is None:
            return None
        pieces = self._decode_with_markers(self._written)
        text = turn.begun["content"] + "".join(pieces if self._is_json else cut_at_stop(pieces, self._stops))
        reasoning, content = turn.reasoning.split(text) if turn.reasoning and turn.may_reason else (None, text)
        message = {**turn.begun, "content": content.lstrip() if self._is_json else content}
        if reasoning:  # Templates read it under one name or the other.
            message |= {"reasoning_content": reasoning, "thinking": reasoning}
        if turn.calls:
            content, calls, faults = turn.calls.split(content, turn.tools)
            for fault in faults:
                warn_each_time(f"a tool call could not be read, and stays in the content: {fault}")
            if calls:
                described = [_describe_call(call, [prompt, self._written, call.end]) for call in calls]
                message |= {"content": content.strip(), "tool_calls": described}
        return message

    def _record(self, tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            self._written.append(token)
            yield token

    def _decode_with_markers(self, tokens: Iterable[int]) -> Iterator[str]:
        kept = (token for token in tokens if token not in self._hidden)
        return self._tokenizer.decode_in_pieces(
            kept, self._before, skips_special_tokens=False, tidies=not self._is_exact
        )

    def _skip_to_json(self, pieces: Iterator[str]) -> Iterator[str]:
        """Leave out the reasoning and the white space that stand before the JSON."""
        turn, text = self._turn, ""
        markers = turn.reasoning if turn and turn.may_reason else None
        for piece in chain([turn.begun["content"]] if turn else [], pieces):
            text = (text + piece).lstrip()
            if markers and markers.opening.startswith(text):
                continue
            if start := markers.split(text)[1] if markers else text:
                yield start
                yield from pieces


def _describe_call(call: Call, origin: Any) -> dict[str, Any]:
    """The id comes from the call's origin and not from chance, so that a seed fixes a whole conversation."""
    name = hashlib.sha256(json.dumps(origin).encode()).hexdigest()[:_ID_LENGTH]
    return {"id": name, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

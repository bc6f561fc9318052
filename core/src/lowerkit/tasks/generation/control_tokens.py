"""Keeps the control tokens in a user's text from acting as such, for a tokenizer's `sanitize_control_tokens`.

Such a token is put between two marks before the template sees it. What stands between the marks in the prompt is then
encoded as plain text. Only the template's own tokens can so end a turn.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

from lowerkit.errors import LowerkitError

# These characters are for private use. transformers has the same, so a template sees the same text.
_OPEN, _CLOSE = "\U000f0000", "\U000f0001"


class ControlTokens:
    def __init__(self, backend: Any, spellings: Iterable[str]) -> None:
        """`backend` is a `Tokenizer` of tokenizers."""
        self._backend, tokens = backend, _match_any(spellings)
        self._tokens = re.compile(tokens)
        # A template may cut a text between two marks. One that is left alone still parts what stands around it.
        self._marked = re.compile(f"{_OPEN}({tokens}){_CLOSE}|[{_OPEN}{_CLOSE}]")

    def mark(self, value: Any) -> Any:
        """Return the JSON value with the control tokens of each of its strings marked."""
        if isinstance(value, dict):
            return {key: self.mark(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mark(item) for item in value]
        if isinstance(value, str):
            return self._tokens.sub(rf"{_OPEN}\g<0>{_CLOSE}", value.replace(_OPEN, "").replace(_CLOSE, ""))
        return value

    def split(self, prompt: str, token: str) -> list[str]:
        """Split a prompt where the template itself has written a token."""
        return re.split(f"(?<!{_OPEN}){re.escape(token)}", prompt)

    def encode(self, prompt: str) -> list[int]:
        first, *rest = self._marked.split(prompt)
        ids = self._encode(first)
        for token, text in zip(rest[::2], rest[1::2], strict=True):
            if token:
                spelling = self._encode_inside(token, self._spell)
                if self._backend.token_to_id(token) in spelling:
                    raise LowerkitError(f"a message holds {token}, which this tokenizer cannot read as plain text")
                ids += spelling
            if text:
                ids += self._encode_inside(text, self._encode)
        return ids

    def _encode_inside(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Some tokenizers put a space before a text. After a newline, which is then dropped, they do not."""
        newline, ids = self._encode("\n"), encode("\n" + text)
        return ids[len(newline) :] if ids[: len(newline)] == newline else encode(text)

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        return ids

    def _spell(self, text: str) -> list[int]:
        """Take the tokenizer's steps but for the one that looks for added tokens."""
        normalizer, splitter = self._backend.normalizer, self._backend.pre_tokenizer
        text = text if normalizer is None else normalizer.normalize_str(text)
        words = [text] if splitter is None else [word for word, _ in splitter.pre_tokenize_str(text)]
        return [token.id for word in words for token in self._backend.model.tokenize(word)]


def _match_any(texts: Iterable[str]) -> str:
    """Return a pattern in which a text comes before those that it starts with. Of no texts, it matches nothing."""
    return "|".join(map(re.escape, sorted(texts, reverse=True))) or "(?!)"

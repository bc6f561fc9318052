"""From ids back to text. The text of each token is found by asking the library, as the first token and as a later."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.media.text import UNTIDY
from lowerkit.tasks.tokenization import probing, utf8
from lowerkit.tasks.tokenization.normalizers import compile_normalizer
from lowerkit.tasks.tokenization.tables import Strings
from lowerkit.tasks.tokenization.text import NotCompilable, Text, apply_stages

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class CompiledDetokenizer:
    """Has the tables of a decoder. Its methods write instructions of the routine that is being written.

    Attributes:
        count: The number of ids. A larger id has no text, as the spare rows of a model's head have none.
        tidy: Takes and returns code points. It takes out the spaces before punctuation, if that was asked for.
    """

    def __init__(self, backend: Any, *, tidies_spaces: bool) -> None:
        """With `tidies_spaces`, the space before punctuation is taken out, as transformers does it on request."""
        kinds = list(_list_kinds(json.loads(backend.to_str())["decoder"]))
        if "ByteLevel" in kinds and len(kinds) > 1:
            raise NotCompilable("the tokenizer's decoder does more than ByteLevel, and lowerkit cannot follow that")
        self.count = max(backend.get_vocab().values()) + 1
        tokens = [backend.id_to_token(number) for number in range(self.count)]
        first, later = _spell_bytes(tokens) if "ByteLevel" in kinds else _ask_for_texts(backend, tokens)
        self._bytes = None
        if "ByteFallback" in kinds:
            values = [int(found[1], 16) if (found := _BYTE_TOKEN.fullmatch(one or "")) else -1 for one in tokens]
            for number in (number for number, value in enumerate(values) if value >= 0x80):
                first[number] = later[number] = bytes([values[number]])
            self._bytes = asm.constant([*values, -1])
        # The string after those of the tokens is the replacement character.
        replacement = chr(utf8.REPLACEMENT).encode()
        self._strings = _store([*later, replacement], [*first, replacement])
        self._has_first_form, self._longest = first != later, max(map(len, [*first, *later, replacement]))
        special = {number for number, token in backend.get_added_tokens_decoder().items() if token.special}
        self._exists = asm.constant([token is not None for token in tokens] + [False], torch.bool)
        is_shown = [token is not None and number not in special for number, token in enumerate(tokens)]
        self._is_shown = asm.constant([*is_shown, False], torch.bool)
        self.tidy, self._tidies = make_tidying() if tidies_spaces else lambda codes: codes, tidies_spaces

    def keep_shown(self, ids: Array, *, shows_special_tokens: bool = False) -> Array:
        """Return those of the ids that add to a text. None may be negative."""
        return ids[(self._exists if shows_special_tokens else self._is_shown)[ids.clamp(most=self.count)]]

    def decode(self, ids: Array, is_start: Number | bool, room: int) -> Array:
        """Return the code points of ids from `keep_shown`. `is_start` says whether no text comes before them."""
        numbers = asm.variable(ids if self._bytes is None else self._replace_malformed(ids, self._bytes))
        if self._has_first_form:
            with asm.when((numbers.size > 0) & is_start):
                numbers[0] = numbers[0] + self.count + 1
        data, _ = self._strings.join(numbers, room, f"the text of these tokens has more than {room:,} bytes")
        return utf8.decode(data)[0]

    def spell(self, ids: Array) -> tuple[Array, Array]:
        """Return the bytes of a few ids from `keep_shown` inside a text, and the place of the id that each is from."""
        return self._strings.join(ids, ids.room * self._longest)

    def is_settled(self, ids: Array, codes: Array) -> Number:
        """Return whether no later token can change the text of these ids, which `decode` has given as these codes."""
        is_settled = asm.variable(codes.size > 0)
        with asm.when(is_settled):
            is_settled.set(codes[-1] != utf8.REPLACEMENT)  # It may be the start of a character.
            if self._bytes is not None:
                is_settled.set(is_settled & (self._bytes[ids[-1]] < 0))
            if self._tidies:  # Nothing that is tidied has a space more than three characters before its end.
                is_settled.set(is_settled & ~(codes[-3:] == ord(" ")).any())
        return is_settled

    def _replace_malformed(self, ids: Array, values: Array) -> Array:
        """If a run of byte tokens is not all whole characters, each of them becomes the replacement character."""
        data = values[ids]
        is_byte = data >= 0
        starts, is_whole = utf8.scan(data.clamp(least=0))
        runs, is_malformed = (~is_byte).cumsum(), asm.full(ids.size + 1, False, torch.bool, ids.room + 1)
        is_malformed[runs[starts[~is_whole]]] = True
        return ids.fill_where(is_byte & is_malformed[runs], self.count)


def make_tidying() -> Callable[[Array], Array]:
    """Return a function of code points that does what `tidy_spaces` does."""
    replacements = [{"type": "Replace", "pattern": {"String": one}, "content": one.strip()} for one in UNTIDY]
    stages = compile_normalizer({"type": "Sequence", "normalizers": replacements})
    return lambda codes: apply_stages(stages, Text.of(codes, codes.room + 2)).codes[1:-1]


def _list_kinds(given: Mapping[str, Any] | None) -> Iterator[str]:
    """Yield the kinds of a decoder's steps, and refuse one whose text for a token depends on other tokens."""
    match given:
        case None:
            return
        case {"type": "Sequence", "decoders": parts}:
            yield from (kind for part in parts for kind in _list_kinds(part))
        case {"type": "ByteLevel" | "ByteFallback" | "Fuse" | "Metaspace" | "WordPiece"}:
            yield given["type"]
        case {"type": "Strip", "start": 0 | 1, "stop": 0}:
            yield given["type"]
        case {"type": "Replace", "pattern": {"String": old}} if len(old) == 1:
            yield given["type"]
        case _:
            raise NotCompilable(f"lowerkit cannot compile the tokenizer's decoder {given['type']}")


def _spell_bytes(tokens: list[str | None]) -> tuple[list[bytes], list[bytes]]:
    """A token with a character that stands for no byte, as an added token may have, is its own text."""
    values = {ord(character): byte for byte, character in enumerate(probing.list_byte_characters())}
    alphabet = set(map(chr, values))
    texts = [token or "" for token in tokens]
    spelled = [
        text.translate(values).encode("latin-1") if alphabet.issuperset(text) else text.encode() for text in texts
    ]
    return spelled, spelled


def _ask_for_texts(backend: Any, tokens: list[str | None]) -> tuple[list[bytes], list[bytes]]:
    decode = backend.decoder.decode if backend.decoder else " ".join
    first = [b"" if token is None else decode([token]).encode() for token in tokens]
    return first, [b"" if token is None else decode(["a", token])[1:].encode() for token in tokens]


def _store(later: list[bytes], first: list[bytes]) -> Strings:
    """Return the later texts and then the first ones, most of which are the end of the later text."""
    lengths = np.array([*map(len, later), *map(len, first)])
    ends = np.tile(np.cumsum(lengths[: len(later)]), 2)
    own = [place for place, text in enumerate(first) if not later[place].endswith(text)]
    ends[[len(later) + place for place in own]] = ends[-1] + np.cumsum([len(first[place]) for place in own])
    items = np.frombuffer(b"".join([*later, *(first[place] for place in own)]), np.uint8)
    count = len(later) if first == later else len(lengths)
    return Strings(items, (ends - lengths)[:count], lengths[:count], torch.uint8)

"""Joins the stages of a tokenizer: from code points to tokens, and from those to what a model reads."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.tokenization import probing
from lowerkit.tasks.tokenization.added_tokens import AddedTokens, Guard
from lowerkit.tasks.tokenization.bpe import BytePairs
from lowerkit.tasks.tokenization.normalizers import compile_normalizer
from lowerkit.tasks.tokenization.pre_tokenizers import compile_pre_tokenizer
from lowerkit.tasks.tokenization.tables import CODES
from lowerkit.tasks.tokenization.text import BORDER, NotCompilable, Text, apply_stages
from lowerkit.tasks.tokenization.unigram import Unigram
from lowerkit.tasks.tokenization.wordpiece import WordPiece

# A model returns the ids, and the place of each token's first code. It gives each mark one token, with any id.
_MODELS: Mapping[str, Callable[[Any], Callable[[Text], tuple[Array, Array]]]] = {
    "BPE": BytePairs,
    "Unigram": Unigram,
    "WordPiece": WordPiece,
}
# A text may grow by this factor while it is normalized. Only rare characters, such as U+FDFA, outgrow their bytes.
_MOST_GROWTH = 1.5
_PROCESSORS = ("BertProcessing", "ByteLevel", "RobertaProcessing", "Sequence", "TemplateProcessing")


@dataclass(frozen=True)
class Encoding:
    """The tokens of a text, without the special ones that go around it.

    Attributes:
        words: A number that changes wherever a word starts.
        starts: The place in the text of each token's first character.
        ends: The place after its last.
        is_added: Whether it is an added token, and not one that the model has found.
    """

    ids: Array
    words: Array
    starts: Array
    ends: Array
    is_added: Array


class CompiledTokenizer:
    """Has the tables of a tokenizer. Its methods write instructions of the routine that is being written.

    Attributes:
        backend: The `Tokenizer` of the library tokenizers.
        unknown_id: The token that the model gives for what it has no other for, if there is one.
    """

    def __init__(self, backend: Any) -> None:
        """Raises NotCompilable for a tokenizer with a part that lowerkit cannot follow."""
        self.backend, given = backend, json.loads(backend.to_str())
        if (kind := given["model"]["type"]) not in _MODELS:
            raise NotCompilable(f"lowerkit cannot compile the tokenizer's model {kind}")
        self._added = added = dict(enumerate(given["added_tokens"], BORDER + 1))
        if BORDER + len(added) >= CODES:
            raise NotCompilable(f"the tokenizer has {len(added):,} added tokens")
        self._added_ids = asm.constant([-1, *(token["id"] for token in added.values())])
        self._normalizers = compile_normalizer(given["normalizer"])
        self._pre_tokenizers = compile_pre_tokenizer(given["pre_tokenizer"])
        self._model, unknown = _MODELS[kind](given["model"]), given["model"].get("unk_token")
        self.unknown_id = backend.token_to_id(unknown) if unknown else given["model"].get("unk_id")
        self._trimming = [part for part in _list_processors(given["post_processor"]) if part.get("trim_offsets")]
        self._raw_tokens, self._normalized_tokens = (self._compile_added(normalized=one) for one in (False, True))

    def _compile_added(self, *, normalized: bool) -> AddedTokens | None:
        if not (tokens := {mark: token for mark, token in self._added.items() if token["normalized"] == normalized}):
            return None
        normalize = self.backend.normalizer.normalize_str if normalized and self.backend.normalizer else str
        spellings = [normalize(token["content"]) for token in tokens.values()]
        return AddedTokens(tokens, spellings, trims=bool(self._trimming))

    def encode(self, codes: Array, guards: Sequence[Guard] = ()) -> Encoding:
        """Take the code points of a text."""
        if self.backend.encode_special_tokens:
            special = [token["id"] for token in self._added.values() if token["special"]]
            guards = [*guards, Guard(codes >= 0, special)]
        text = Text.of(codes, int(codes.room * _MOST_GROWTH) + 64)
        if self._raw_tokens:
            text = self._raw_tokens.mark(text, guards)
        text = apply_stages(self._normalizers, text)
        if self._normalized_tokens:
            text = self._normalized_tokens.mark(text, guards)
        text = apply_stages(self._pre_tokenizers, text.split_at_marks())

        ids, firsts = self._model(text)
        # The bytes of one character may be several tokens, and the first and the last token are the borders.
        lasts = (asm.shift(firsts, 1, 0) - 1).maximum(firsts)[1:-1]
        ids, firsts = ids[1:-1], firsts[1:-1]
        marks = text.codes[firsts] - BORDER
        ids = asm.where(marks > 0, self._added_ids[marks.clamp(least=0)], ids)
        tokens = Encoding(ids, text.words[firsts], text.starts[firsts], text.ends[lasts], marks > 0)
        for processor in self._trimming:
            tokens = self._trim(tokens, keeps_first_space=processor["add_prefix_space"])
        return tokens

    def _trim(self, tokens: Encoding, *, keeps_first_space: bool) -> Encoding:
        """Take the spaces at either end of a token out of the characters that it covers."""
        spaces = "".join(map(chr, probing.find_spaces().nonzero()[0])) + probing.list_byte_characters()[ord(" ")]
        count = max(self.backend.get_vocab().values()) + 1
        spelled = [self.backend.id_to_token(number) or "" for number in range(count)]
        leading, trailing = (
            asm.constant([len(token) - len(strip(token, spaces)) for token in spelled])[tokens.ids]
            for strip in (str.lstrip, str.rstrip)
        )
        if keeps_first_space:
            is_first = (asm.arange(leading.size, leading.room) == 0) | (tokens.starts == 0)
            leading = leading.fill_where(is_first & (leading == 1), 0)
        starts = (tokens.starts + leading).minimum(tokens.ends)
        ends = asm.where(tokens.ends >= trailing, (tokens.ends - trailing).maximum(starts), tokens.ends)
        return replace(tokens, starts=starts, ends=ends)

    def find_frame(self, texts: int = 1) -> "Frame":
        """Return the special tokens that go around one text, or around a pair."""
        samples = ["a", "0", *(token["content"] for token in self._added.values())]
        if not (sample := next((one for one in samples if self.backend.encode(one, add_special_tokens=False).ids), "")):
            raise NotCompilable("the tokenizer gives no token for a simple text")
        encoding = self.backend.encode(*[sample] * texts)
        rows = zip(encoding.sequence_ids, encoding.type_ids, encoding.ids, strict=True)
        runs = groupby(rows, lambda row: row[:2])
        return Frame([(text, kind, [row[2] for row in run]) for (text, kind), run in runs])


@dataclass(frozen=True)
class Frame:
    """Each part has the number of a text, or None for special tokens, and then a type and the ids of those tokens."""

    parts: Sequence[tuple[int | None, int, Sequence[int]]]

    @property
    def special_count(self) -> int:
        return sum(len(ids) for text, _, ids in self.parts if text is None)

    def count_before(self, text: int) -> int:
        """Return the number of special tokens before the first text, which is 0, or before the second."""
        first = next(place for place, part in enumerate(self.parts) if part[0] == text)
        return sum(len(ids) for own, _, ids in self.parts[:first] if own is None)

    def add_special_tokens(self, *texts: Array, stand_in: int | None = None) -> Array:
        """Return the ids in a row. With a `stand_in`, that takes the place of each special token."""
        return asm.cat(
            *(
                asm.array([one if stand_in is None else stand_in for one in ids]) if text is None else texts[text]
                for text, _, ids in self.parts
            )
        )

    def list_types(self, *texts: Array) -> Array:
        return asm.cat(
            *(
                asm.array([kind] * len(ids)) if text is None else texts[text] * 0 + kind
                for text, kind, ids in self.parts
            )
        )

    def truncate(self, texts: Sequence[Array], limit: int, side: str) -> list[Array]:
        """Cut the texts until they fit in `limit` tokens with the special ones. Of two, the longer is cut first."""
        room = max(limit - self.special_count, 0)
        counts: list[asm.Int] = [room]
        if len(texts) == 2:
            first, second = (text.size for text in texts)
            shorter = asm.smaller(asm.smaller(first, second), room // 2)
            counts = [
                asm.where(is_shorter, shorter, room - shorter) for is_shorter in (first <= second, second < first)
            ]
        return [
            text.narrow(0, count, limit)
            if side == "right"
            else text.narrow(asm.larger(text.size - count, 0), None, limit)
            for text, count in zip(texts, counts, strict=True)
        ]


def _list_processors(given: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    if given is not None:
        if given["type"] not in _PROCESSORS:
            raise NotCompilable(f"lowerkit cannot compile the tokenizer's post-processor {given['type']}")
        yield given
        yield from (part for one in given.get("processors", ()) for part in _list_processors(one))

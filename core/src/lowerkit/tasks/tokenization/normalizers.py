"""The normalizers, which rewrite a text before it is cut into words."""

import base64
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.tokenization import graphemes, probing, unicode_forms
from lowerkit.tasks.tokenization.patterns import Pattern, read_pattern
from lowerkit.tasks.tokenization.tables import CodeTable, Strings, Trie
from lowerkit.tasks.tokenization.text import ITSELF, NotCompilable, Stage, Text, find_spaces_beside

# In the library, SentencePiece's map is tried on a whole cluster of characters if that has at most this many bytes.
_MOST_CLUSTER_BYTES = 5


def compile_normalizer(given: Mapping[str, Any] | None) -> list[Stage]:
    match given:
        case None:
            return []
        case {"type": "Sequence", "normalizers": parts}:
            return [stage for part in parts for stage in compile_normalizer(part)]
        case {"type": "Lowercase" | "StripAccents" | "Nmt" | "ByteLevel"}:
            return [_CharacterMap(given)]
        case {"type": "NFD" | "NFKD"}:
            return [_CharacterMap(given), unicode_forms.order_marks]
        case {"type": "NFC" | "NFKC" as form}:
            return [*compile_normalizer({"type": form.replace("C", "D")}), unicode_forms.compose]
        case {"type": "BertNormalizer", "strip_accents": strips, "lowercase": lowers}:
            if not (lowers if strips is None else strips):
                return [_CharacterMap(given)]
            # It decomposes the text before it takes the accents off, which also puts the marks that stay in order.
            cleaning = {**given, "strip_accents": False, "lowercase": False}
            decomposing = {"type": "Sequence", "normalizers": [cleaning, {"type": "NFD"}]}
            stripping = {**given, "clean_text": False, "handle_chinese_chars": False}
            return [_CharacterMap(decomposing), unicode_forms.order_marks, _CharacterMap(stripping)]
        case {"type": "Precompiled"}:
            return [_SentencePieceMap(given)]
        case {"type": "Replace", "pattern": pattern, "content": content}:
            return [partial(_replace, read_pattern(pattern), Strings.of([[ITSELF], [], list(map(ord, content))]))]
        case {"type": "Prepend", "prepend": prefix}:
            return [partial(_prepend, prefix)]
        case {"type": "Strip", "strip_left": left, "strip_right": right}:
            return [partial(strip, CodeTable(probing.find_spaces()), left=left, right=right)]
    raise NotCompilable(f"lowerkit cannot compile the tokenizer's normalizer {given['type']}")


def strip(spaces: CodeTable, text: Text, *, left: bool = True, right: bool = True) -> Text:
    marks = text.find_marks()
    return text.drop(find_spaces_beside(text.codes, spaces, marks if left else None, marks if right else None))


def _prepend(prefix: str, text: Text) -> Text:
    marks = text.find_marks()
    return text.prepend(prefix, asm.shift(marks, -1, False) & ~marks)


def _replace(pattern: Pattern, strings: Strings, text: Text) -> Text:
    """The last character of a match becomes the new text, and the others nothing."""
    inside, firsts = pattern(text.split_at_marks())
    is_last = inside & ~asm.shift(inside & ~firsts, 1, False)
    return text.rewrite(strings, inside.to(text.codes.dtype) + is_last)


class _CharacterMap:
    """Does what a normalizer does to each character by itself."""

    def __init__(self, description: Mapping[str, Any], further: Mapping[str, str] = {}) -> None:
        """The results of `further` are stored too, and get the numbers in `further_numbers`."""
        changes = probing.list_changes(description)
        # With `ITSELF`, all the ideographs around which BERT puts spaces have one string.
        strings: dict[tuple[int, ...], int] = {(ITSELF,): 0, (): 1}
        spelled = (
            tuple(ITSELF if one == old else ord(one) for one in new) for old, new in {**changes, **further}.items()
        )
        numbers = [strings.setdefault(string, len(strings)) for string in spelled]
        self._numbers = CodeTable.of_codes(list(map(ord, changes)), numbers[: len(changes)], 0)
        self._strings, self._further_numbers = Strings.of(list(strings)), numbers[len(changes) :]

    def __call__(self, text: Text) -> Text:
        return text.rewrite(self._strings, self._numbers[text.codes])


class _SentencePieceMap(_CharacterMap):
    """A short cluster is replaced whole, by what the map has for its shortest start. The rest goes by character."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        normalize = probing.load_normalizer(description).normalize_str
        keys = list(_list_short_keys(base64.b64decode(description["precompiled_charsmap"])))
        longer = {key: normalize(key) for key in keys if len(key) > 1}
        super().__init__(description, longer)
        self._keys = Trie([*longer, *(key for key in keys if len(key) == 1)])
        self._longer_count, self._key_count = len(longer), len(keys)

    def __call__(self, text: Text) -> Text:
        numbers = self._numbers[text.codes]
        with asm.when(graphemes.may_have_short_clusters(text.codes)):
            self._replace_clusters(text.codes, numbers)
        return text.rewrite(self._strings, numbers)

    def _replace_clusters(self, codes: Array, numbers: Array) -> None:
        is_start = graphemes.find_cluster_starts(codes)
        start, end = asm.find_runs(is_start)
        sizes = (codes >= 0x80).to(codes.dtype) + (codes >= 0x800) + (codes >= 0x10000) + 1
        bytes_before = asm.cat(asm.array([0]), sizes).cumsum()
        is_short = (end - start > 1) & (bytes_before[end] - bytes_before[start] <= _MOST_CLUSTER_BYTES)
        places = (is_start & is_short).positions()
        keys = self._keys.find_longest(codes, is_start, places)
        is_replaced = asm.full(codes.size, False, is_start.dtype, codes.room)
        is_replaced[places] = keys < self._key_count
        numbers[(is_replaced[start] & ~is_start).positions()] = 1
        longer = (keys < self._longer_count).positions()
        numbers[places[longer]] = asm.constant([*self._further_numbers, 0])[keys[longer]]


def _list_short_keys(charsmap: bytes) -> Iterator[str]:
    """Yield the short keys of SentencePiece's map that start with no other key. It is a double-array trie of bytes."""
    units = np.frombuffer(charsmap, "<u4", int.from_bytes(charsmap[:4], "little") // 4, 4).astype(np.int64)
    offsets, labels = units >> 10 << ((units & 1 << 9) >> 6), np.arange(1, 256)
    keys, nodes = [b""], np.zeros(1, np.int64)
    for _ in range(_MOST_CLUSTER_BYTES):
        children = (nodes ^ offsets[nodes])[:, None] ^ labels
        parents, columns = np.nonzero((units.take(children, mode="clip") & (1 << 31 | 0xFF)) == labels)
        keys = [keys[parent] + bytes([column + 1]) for parent, column in zip(parents, columns, strict=True)]
        nodes = children[parents, columns]
        is_key = units[nodes] & 1 << 8 != 0
        yield from (key.decode() for key, ends in zip(keys, is_key, strict=True) if ends)
        keys, nodes = [key for key, ends in zip(keys, is_key, strict=True) if not ends], nodes[~is_key]

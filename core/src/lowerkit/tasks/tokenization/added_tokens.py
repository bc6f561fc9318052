"""Finds the tokens that were added to a vocabulary, such as `[SEP]`, and puts a mark in the place of each."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.tokenization import probing
from lowerkit.tasks.tokenization.tables import CodeTable, Trie
from lowerkit.tasks.tokenization.text import Text, find_spaces_beside


class Guard(NamedTuple):
    """Where the mask is true for a character of the given text, the added tokens with these ids are plain text."""

    mask: Array
    ids: Collection[int]


class AddedTokens:
    """Those that are looked for before a text is normalized, or those after."""

    def __init__(self, tokens: Mapping[int, Mapping[str, Any]], spellings: Sequence[str], *, trims: bool) -> None:
        """`tokens` has the entry of tokenizer.json by each mark. With `trims`, no token covers the spaces beside it."""
        self._tokens, self._trims, self._trie = tokens, trims, Trie(spellings)
        self._may_start = CodeTable.of_codes([ord(spelling[0]) for spelling in spellings if spelling])

    def mark(self, text: Text, guards: Sequence[Guard]) -> Text:
        text = text.copy()
        places = self._may_start[text.codes].positions()
        with asm.when(places.size > 0):
            text.set(self._put_marks(text, places, guards))
        strips_left, strips_right = (self._find_marks_with(text, flag) for flag in ("lstrip", "rstrip"))
        if either := [mask for mask in (strips_left, strips_right) if mask is not None]:
            with asm.when((either[0] | either[-1]).any()):
                text.set(self._strip(text, strips_left, strips_right))
        return text

    def _put_marks(self, text: Text, places: Array, guards: Sequence[Guard]) -> Text:
        """Take the longest token at the first place that has one, and go on after it."""
        count, is_start = len(self._tokens), text.split_at_marks().find_word_starts()
        tokens = asm.full(text.codes.size, count, room=text.room)
        tokens[places] = self._trie.find_longest(text.codes, is_start, places)
        starts = asm.follow(self._trie.lengths[tokens])
        starts = starts[tokens[starts] < count]
        for guard in guards:
            is_guarded = asm.constant([token["id"] in guard.ids for token in self._tokens.values()], torch.bool)
            before, lasts = (
                asm.cat(asm.array([0]), guard.mask).cumsum(),
                starts + self._trie.lengths[tokens[starts]] - 1,
            )
            touches = before[text.ends[lasts]] > before[text.starts[starts]]
            starts = starts[~(touches & is_guarded[tokens[starts]])]
        if any(needs_borders := [token["single_word"] for token in self._tokens.values()]):
            in_word = CodeTable(probing.find_word_characters())[text.codes]
            touches = in_word[starts - 1] | in_word[starts + self._trie.lengths[tokens[starts]]]
            starts = starts[~(touches & asm.constant(needs_borders, torch.bool)[tokens[starts]])]
        lasts = starts + self._trie.lengths[tokens[starts]] - 1
        text = text.copy()
        text.codes[starts], text.ends[starts] = asm.constant(list(self._tokens))[tokens[starts]], text.ends[lasts]
        here, last_covered = asm.arange(tokens.size, text.room), asm.full(tokens.size, -1, room=text.room)
        last_covered[starts] = lasts
        is_first = last_covered >= 0
        return text.drop(~is_first & (here <= asm.cat(asm.array([-1]), lasts)[is_first.cumsum()]))

    def _find_marks_with(self, text: Text, flag: str) -> Array | None:
        marks = [mark for mark, token in self._tokens.items() if token[flag]]
        return CodeTable.of_codes(marks)[text.codes] if marks else None

    def _strip(self, text: Text, strips_left: Array | None, strips_right: Array | None) -> Text:
        """Have each such token take in the spaces on that side."""
        spaces = CodeTable(probing.find_spaces())
        after = find_spaces_beside(text.codes, spaces, strips_right, None)
        before = find_spaces_beside(text.codes, spaces, None, strips_left) & ~after
        if not self._trims:
            first = asm.shift(asm.nearest_before(~before), -1, -1) + 1
            text = replace(text, starts=text.starts[first], ends=text.ends[asm.nearest_after(~after) - 1])
        return text.drop(before | after)

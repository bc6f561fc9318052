"""SentencePiece's model: it splits each word so that the scores of the pieces have the largest sum."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.tokenization.tables import Strings, Trie
from lowerkit.tasks.tokenization.text import NotCompilable, Text

# An unknown character scores this much less than the worst piece.
_UNKNOWN_PENALTY = 10


class Unigram:
    """The number after those of the pieces stands for an unknown character."""

    def __init__(self, model: Mapping[str, Any]) -> None:
        if model["unk_id"] is None or model["byte_fallback"]:
            raise NotCompilable("the tokenizer's Unigram model has byte_fallback, or no unknown token")
        pieces, scores = zip(*model["vocab"], strict=True)
        self._trie, self._unknown, self._count = Trie(pieces), model["unk_id"], len(pieces)
        self._scores = asm.constant([*scores, min(scores) - _UNKNOWN_PENALTY], torch.float64)
        # Where a piece matches, so do those that it starts with. So only the longest need be looked for.
        starts: dict[str, list[int]] = {}
        for piece in sorted(filter(None, pieces), key=len):
            shorter = piece[:-1]
            while shorter and shorter not in starts:
                shorter = shorter[:-1]
            before = starts[shorter] if shorter else [self._count] * (len(piece) > 1)
            starts[piece] = [*before, self._trie.nodes[piece]]
        self._matches = Strings.of([*(starts.get(piece, ()) for piece in pieces), [self._count]])

    def __call__(self, text: Text) -> tuple[Array, Array]:
        """Return the ids, and the place of each token's first code. Unknown characters in a row are one token."""
        is_start, count = text.find_word_starts(), text.codes.size
        here = asm.arange(count, text.room)
        best_pieces = self._find_best_pieces(self._trie.find_longest(text.codes, is_start, here), is_start)
        # The best split is read from the end.
        lengths, backwards = self._trie.lengths[best_pieces], (count - 1) - here
        from_the_end = asm.follow(lengths[backwards])
        lasts = backwards[from_the_end[(from_the_end.size - 1) - asm.arange(from_the_end.size, text.room)]]
        pieces, firsts = best_pieces[lasts], lasts - lengths[lasts] + 1
        ids = pieces.fill_where(pieces == self._count, self._unknown)
        is_unknown = ids == self._unknown
        kept = (~(is_unknown & asm.shift(is_unknown, -1, False)) | is_start[firsts]).positions()
        return ids[kept], firsts[kept]

    def _find_best_pieces(self, longest: Array, is_start: Array) -> Array:
        """Return for each place the last piece of the best split that ends there. This is Viterbi's algorithm.

        All words take a step together. The sums are made in the library's order and precision, so ties fall alike.
        """
        count, room = longest.size, longest.room
        best_sums, best_pieces = asm.full(count, -math.inf, torch.float64, room), asm.full(count, 0, room=room)
        places, goes_on = is_start.positions(), asm.shift(~is_start, 1, False)
        sums_before = asm.full(places.size, 0, torch.float64, room)
        with asm.loop() as steps:
            steps.leave_unless(places.size > 0)
            pieces, sources = self._matches.join(longest[places], room)
            lasts, sums = places[sources] + self._trie.lengths[pieces] - 1, self._scores[pieces] + sums_before[sources]
            better = (sums > best_sums[lasts]).positions()
            improved = lasts[better]
            best_sums[improved], best_pieces[improved] = sums[better], pieces[better]
            unfinished = places[goes_on[places]]
            sums_before.set(best_sums[unfinished])
            places.set(unfinished + 1)
        return best_pieces

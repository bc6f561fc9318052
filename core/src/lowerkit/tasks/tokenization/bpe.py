"""Byte-pair encoding: in each word, the pair of the best rank is merged until none is left. In a tie the first is."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.tokenization import utf8
from lowerkit.tasks.tokenization.tables import CodeTable, PairTable, Trie
from lowerkit.tasks.tokenization.text import TOO_LONG, NotCompilable, Text

# Words of up to two to this power of symbols are merged together, which takes each a time of its length squared.
_SHORT_WORD_BITS = 6
# For longer words, the best rank of each block of this many places is kept.
_BLOCK = 64
# These stand for no token: in the place of a symbol that was merged into the one before, and of a mark.
_GONE, _MARK = -1, -2
# UTF-8 has these bytes in its characters of more than one.
_HIGH_BYTES = [*range(0x80, 0xC0), *range(0xC2, 0xF5)]


class BytePairs:
    def __init__(self, model: Mapping[str, Any]) -> None:
        for setting in ("dropout", "continuing_subword_prefix"):
            if model[setting]:
                raise NotCompilable(f"the tokenizer's BPE model has a {setting}")
        vocabulary = model["vocab"]
        single = {ord(token): number for token, number in vocabulary.items() if len(token) == 1}
        self._symbols = CodeTable.of_codes(list(single), list(single.values()), _GONE)
        self._last_symbols = _list_last_symbols(model) if model["end_of_word_suffix"] else None
        self._byte_tokens = _list_byte_tokens(vocabulary) if model["byte_fallback"] else None
        self._unknown, self._fuses = vocabulary.get(model["unk_token"], _GONE), model["fuse_unk"]
        if model["unk_token"] is not None and self._unknown == _GONE and self._byte_tokens is None:
            raise NotCompilable(f"the tokenizer's vocabulary lacks its unknown token {model['unk_token']}")
        merges = np.array([(vocabulary[a], vocabulary[b], vocabulary[a + b]) for a, b in model["merges"]]).reshape(
            -1, 3
        )
        self._no_rank = len(merges)
        self._ranks = PairTable(merges[:, 0], merges[:, 1], np.arange(len(merges)))
        self._merged = asm.constant([*merges[:, 2], _GONE])
        whole = _list_unreachable(model) if model["ignore_merges"] else []
        self._whole = (Trie(whole), asm.constant([*map(vocabulary.get, whole), _GONE])) if whole else None

    def __call__(self, text: Text) -> tuple[Array, Array]:
        """Return the ids, and the place of each token's first code."""
        tokens, places = self._list_symbols(text)
        words = text.words[places]
        is_start = words != asm.shift(words, -1, -1)
        if self._no_rank:
            start, end = asm.find_runs(is_start)
            is_short = end - start <= 1 << _SHORT_WORD_BITS
            self._merge_together(tokens, start, (is_short & (end - start > 1)).positions())
            with asm.when((~is_short).any()):
                long = (~is_short | (tokens == _MARK)).positions()
                tokens[long] = self._merge_in_turn(tokens[long], is_start[long])
        kept = (tokens != _GONE).positions()
        return tokens[kept], places[kept]

    def _list_symbols(self, text: Text) -> tuple[Array, Array]:
        """Return the tokens with which merging starts, and the place of the code that each comes from."""
        tokens, is_start = self._symbols[text.codes], text.find_word_starts()
        if self._last_symbols is not None:
            tokens = asm.where(asm.shift(is_start, 1, True), self._last_symbols[text.codes], tokens)
        tokens = tokens.fill_where(text.find_marks(), _MARK)
        places, is_unknown = asm.arange(tokens.size, text.room), tokens == _GONE
        if self._unknown != _GONE and self._byte_tokens is None:
            fused = is_unknown & asm.shift(is_unknown, -1, False) & ~is_start
            tokens = tokens.fill_where(is_unknown & ~fused if self._fuses else is_unknown, self._unknown)
        if self._whole:
            trie, ids = self._whole
            (start, end), firsts = asm.find_runs(is_start), is_start.positions()
            found, whole = trie.find_longest(text.codes, is_start, firsts), asm.full(tokens.size, _GONE, room=text.room)
            whole[firsts] = asm.where(trie.lengths[found] == end[firsts] - firsts, ids[found], _GONE)
            is_whole = whole[start] != _GONE
            tokens, is_unknown = asm.where(is_whole, whole, tokens), is_unknown & ~is_whole
        if self._byte_tokens is not None:
            data, places = utf8.encode(text.codes, text.room, TOO_LONG, only=is_unknown)
            tokens = asm.where(is_unknown[places], self._byte_tokens[data & 0xFF], tokens[places])
        known = (tokens != _GONE).positions()
        return tokens[known], places[known]

    def _merge_together(self, tokens: Array, word_starts: Array, places: Array) -> None:
        """Merge the words at these places. Each merges one pair in a round, and leaves when it has none."""
        places = asm.variable(places)
        with asm.loop() as rounds:
            rounds.leave_unless(places.size > 0)
            left, start = tokens[places], word_starts[places]
            is_first = start != asm.shift(start, -1, -1)
            is_last = asm.shift(is_first, 1, True)
            ranks = self._ranks.look_up(left, asm.shift(left, 1, 0), self._no_rank).fill_where(is_last, self._no_rank)
            # Each word is a ring, around which its best key spreads by doubling.
            best = keys = ranks * (1 << _SHORT_WORD_BITS) + (places - start)
            ring = asm.where(is_last, asm.nearest_before(is_first), asm.arange(places.size, places.room) + 1)
            for _ in range(_SHORT_WORD_BITS):
                best, ring = best.minimum(best[ring]), ring[ring]
            is_busy = best < self._no_rank << _SHORT_WORD_BITS
            is_chosen = is_busy & (keys == best)
            chosen = is_chosen.positions()
            tokens[places[chosen]], tokens[places[chosen + 1]] = self._merged[ranks[chosen]], _GONE
            places.set(places[is_busy & ~asm.shift(is_chosen, -1, False)])

    def _merge_in_turn(self, tokens: Array, is_start: Array) -> Array:
        """Merge one pair after another in a linked list, whose first and last tokens are marks."""
        count, room, no_rank = tokens.size, tokens.room, self._no_rank
        tokens, here = asm.variable(tokens), asm.arange(count, room)
        before, after = here - 1, here + 1
        ranks = self._ranks.look_up(tokens, asm.shift(tokens, 1, 0), no_rank)
        ranks = asm.cat(ranks.fill_where(asm.shift(is_start, 1, True), no_rank), asm.full(_BLOCK, no_rank))
        blocks = count // _BLOCK + 1
        best_ranks = ranks.narrow(0, blocks * _BLOCK, ranks.room).reshape(blocks, _BLOCK).min()

        def read_block(block: asm.Number) -> Array:
            return ranks.narrow(block * _BLOCK, (block + 1) * _BLOCK, _BLOCK)

        def set_rank(place: asm.Number, rank: asm.Int) -> None:
            ranks[place] = rank
            best_ranks[place // _BLOCK] = read_block(place // _BLOCK).min()

        with asm.loop() as merging:
            block = best_ranks.argmin()
            merging.leave_unless((best := best_ranks[block]) < no_rank)
            left = block * _BLOCK + read_block(block).argmin()
            earlier, right = before[left], after[left]
            later, merged = after[right], self._merged[best]
            tokens[left], tokens[right], after[left], before[later] = merged, _GONE, later, left
            set_rank(right, no_rank)
            set_rank(left, asm.where(is_start[later], no_rank, self._ranks.look_up(merged, tokens[later], no_rank)))
            with asm.when(~is_start[left]):
                set_rank(earlier, self._ranks.look_up(tokens[earlier], merged, no_rank))
        return tokens


def _list_last_symbols(model: Mapping[str, Any]) -> CodeTable:
    """Return the token of each character at the end of a word, which has the model's suffix, as in CLIP."""
    if model["byte_fallback"] or model["ignore_merges"]:
        raise NotCompilable("the tokenizer's BPE model has an end_of_word_suffix, and byte_fallback or ignore_merges")
    suffix = model["end_of_word_suffix"]
    last = {ord(token[0]): number for token, number in model["vocab"].items() if token[1:] == suffix}
    return CodeTable.of_codes(list(last), list(last.values()), _GONE)


def _list_byte_tokens(vocabulary: Mapping[str, int]) -> Array:
    """Return the token of each byte. A byte needs none if it is a character that has its own."""
    ids = [vocabulary.get(f"<0x{byte:02X}>", _GONE) for byte in range(256)]
    needed = [*(byte for byte in range(0x80) if chr(byte) not in vocabulary), *_HIGH_BYTES]
    if any(ids[byte] == _GONE for byte in needed):
        raise NotCompilable("the tokenizer has byte_fallback, but no token for some bytes")
    return asm.constant(ids, torch.int32)


def _list_unreachable(model: Mapping[str, Any]) -> list[str]:
    """Return the tokens that merging does not make of their own text. `ignore_merges` matters only for these."""
    merging = (
        import_extra("tokenizers").Tokenizer.from_str(json.dumps({"model": {**model, "ignore_merges": False}})).model
    )
    return [
        token for token, number in model["vocab"].items() if [one.id for one in merging.tokenize(token)] != [number]
    ]

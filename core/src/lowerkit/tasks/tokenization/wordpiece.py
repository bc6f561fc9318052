"""BERT's model: from the start of each word, it takes the longest piece again and again."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.tokenization.tables import Trie
from lowerkit.tasks.tokenization.text import NotCompilable, Text


class WordPiece:
    def __init__(self, model: Mapping[str, Any]) -> None:
        vocabulary, self._prefix = model["vocab"], model["continuing_subword_prefix"]
        if model["unk_token"] not in vocabulary:
            raise NotCompilable(f"the tokenizer's vocabulary lacks its unknown token {model['unk_token']}")
        # The prefix has a node even if no piece has it.
        self._trie = Trie([*vocabulary, *([self._prefix + "\ud800"] if self._prefix else [])])
        self._ids = asm.constant([*vocabulary.values(), -1, -1])
        self._unknown, self._longest_word = vocabulary[model["unk_token"]], model["max_input_chars_per_word"]

    def __call__(self, text: Text) -> tuple[Array, Array]:
        """Return the ids, and the place of each token's first code. A word that gets stuck is one unknown token."""
        is_start, nodes = text.find_word_starts(), self._trie.nodes
        inner = (~is_start).to(torch.int32)
        roots = asm.constant([nodes[""], nodes[self._prefix]])[inner]
        pieces = self._trie.find_longest(text.codes, is_start, asm.arange(inner.size, text.room), roots)
        firsts = asm.follow((self._trie.lengths[pieces] - inner * len(self._prefix)).clamp(least=1))
        ids, (word_start, word_end) = self._ids[pieces[firsts]], asm.find_runs(is_start)
        is_unknown = word_end - word_start > self._longest_word
        is_unknown[word_start[firsts[ids < 0]]] = True
        is_unknown = is_unknown[word_start[firsts]]
        kept = (is_start[firsts] | ~is_unknown).positions()
        return ids.fill_where(is_unknown, self._unknown)[kept], firsts[kept]

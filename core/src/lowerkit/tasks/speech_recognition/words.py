"""Finds when each word of a transcript is spoken, from where some heads of Whisper's cross-attention look."""

import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowerkit.tasks.media.text import UNFINISHED, Tokenizer

# These have no spaces between their words, so each character has its own time.
LANGUAGES_WITHOUT_SPACES = ("ja", "lo", "my", "th", "yue", "zh")
# After a space, one of the first belongs to the next word. Without a space, one of the second belongs to the last.
_OPENING, _CLOSING = "\"'“¡¿([{-", "\"'.。,，!！?？:：”)]}、"


class Word(NamedTuple):
    """Its text, the place of its first token, and the place after its last."""

    text: str
    first: int
    stop: int


def find_first_steps(scores: Tensor, steps: int, filter_width: int) -> list[int]:
    """Return for each token the step of the encoder at which attention reaches it.

    Args:
        scores: Those of the cross-attention before its softmax, as [heads, tokens, steps].
        steps: The number of those that have sound, and not padding.
        filter_width: A median over this number of steps smooths the attention.
    """
    weights, margin = scores.softmax(-1)[..., : max(steps, 1)], filter_width // 2
    deviation, mean = torch.std_mean(weights, dim=1, correction=0, keepdim=True)
    weights = ((weights - mean) / deviation).nan_to_num()
    if weights.shape[2] > margin:
        mirrored = torch.nn.functional.pad(weights, (margin, margin), mode="reflect")
        weights = mirrored.unfold(2, filter_width, 1).median(3).values
    return _warp_time(-weights.mean(0).double().numpy())


def _warp_time(costs: np.ndarray) -> list[int]:
    """Return the column at which the cheapest path from corner to corner enters each row: dynamic time warping."""
    totals = np.full((costs.shape[0] + 1, costs.shape[1] + 1), np.inf)
    totals[0, 0] = 0
    for row, own in enumerate(costs, 1):
        # A path enters the row at some column, from above or diagonally, and then runs along it.
        sums, entering = own.cumsum(), np.minimum(totals[row - 1, :-1], totals[row - 1, 1:])
        totals[row, 1:] = sums + np.minimum.accumulate(entering - (sums - own))
    columns, column = [], costs.shape[1]
    for row in range(costs.shape[0], 0, -1):
        while totals[row, column - 1] <= totals[row - 1, column - 1 : column + 1].min():
            column -= 1
        columns.append(column - 1)
        column -= int(totals[row - 1, column - 1] < totals[row - 1, column])
    return columns[::-1]


def split_into_words(tokenizer: Tokenizer, tokens: Sequence[int], *, has_spaces: bool) -> list[Word]:
    """A word has the space before it, and the punctuation that touches it."""
    words: list[Word] = []
    for piece in _split_into_characters(tokenizer, tokens):
        starts_word = not has_spaces or piece.text.startswith(" ") or piece.text.strip() in string.punctuation
        _append(words, piece, joins=not starts_word)
    joined: list[Word] = []
    is_opened = False
    for word in words:
        _append(joined, word, joins=is_opened or word.text in _CLOSING)
        is_opened = word.text.startswith(" ") and word.text.strip() in _OPENING
    return joined


def _append(words: list[Word], word: Word, *, joins: bool) -> None:
    if joins and words:
        words[-1] = Word(words[-1].text + word.text, words[-1].first, word.stop)
    else:
        words.append(word)


def _split_into_characters(tokenizer: Tokenizer, tokens: Sequence[int]) -> Iterator[Word]:
    """Yield each token, or several if one ends inside a character."""
    first = 0
    for stop in range(1, len(tokens) + 1):
        text = tokenizer.decode(tokens[first:stop])
        if stop == len(tokens) or not text.endswith(UNFINISHED):
            yield Word(text, first, stop)
            first = stop

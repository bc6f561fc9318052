"""Compares a text that a program wrote with the one that transformers wrote."""

import math
from collections.abc import Sequence
from difflib import SequenceMatcher

import torch
from torch import Tensor

from lowerkit.tasks.recipe import Difference

TEXT_MEASURE = "share of the text that differs"
# A shorter text counts as one of this length, since one wrong token says little of a program.
FEWEST_TOKENS = 8
# A token is unlikely if its probability is below this share of that of the likeliest.
_UNLIKELY = 0.02
# Two scores are in a near tie if they are closer than this share of the largest. Rounding may then pick either.
_TIE = 3e-4
# A message quotes this number of characters.
_QUOTED = 200


def is_near_tie(scores: Tensor) -> Tensor:
    """Return for each row of scores whether its best two are in a near tie."""
    best = scores.topk(2).values
    return best[..., 0] - best[..., 1] < _TIE * scores.nan_to_num(neginf=0).abs().amax(-1)


def is_unlikely(scores: Tensor, tokens: Sequence[int]) -> Tensor:
    """Return for each row of logits whether it makes its token unlikely."""
    chosen = scores[torch.arange(len(tokens)), list(tokens)]
    return chosen - scores.amax(-1) < math.log(_UNLIKELY)


def quote_texts(size: float, got: str, wanted: str, bound: float = 0) -> Difference:
    return Difference(size, bound, repr(got.strip()[:_QUOTED]), repr(wanted.strip()[:_QUOTED]))


def compare_texts(got: str, wanted: str, bound: float = 0) -> Difference:
    share = 1 - SequenceMatcher(None, got.strip(), wanted.strip(), autojunk=False).ratio()
    return quote_texts(share, got, wanted, bound)

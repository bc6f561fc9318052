"""Compares a text that a program wrote with the one that transformers wrote."""

import math
from collections.abc import Sequence
from difflib import SequenceMatcher

import torch
from torch import Tensor

from lowerkit.tasks.recipe import Difference, Recipe

# A token is unlikely if its probability is below this share of that of the likeliest.
_UNLIKELY = 0.02
# Two scores are in a near tie if they are closer than this share of the largest. Rounding may then pick either.
_TIE = 3e-4
# A message quotes this number of characters.
_QUOTED = 200


class TextWriting(Recipe):
    """A recipe whose result is a text.

    With fewer bits, a program often picks a token that is nearly as likely, and then all that follows differs. So
    transformers judges each of its tokens after the program's own tokens before it, which is known as teacher forcing.
    """

    measure, lossy_measure = "share of the text that differs", "share of the tokens that transformers finds unlikely"
    lossy_bound, is_any_loss_noticed = 0.25, True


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

"""Compares a text that a program wrote with the one that transformers wrote."""

from difflib import SequenceMatcher

from torch import Tensor

from lowerkit.tasks.recipe import Difference

TEXT_MEASURE = "share of the text that differs"
# Two scores are in a near tie if they are closer than this share of the largest. Rounding may then pick either.
_TIE = 3e-4
_QUOTED = 200


def is_near_tie(scores: Tensor) -> Tensor:
    """Return for each row of scores whether its best two are in a near tie."""
    best = scores.topk(2).values
    return best[..., 0] - best[..., 1] < _TIE * scores.nan_to_num(neginf=0).abs().amax(-1)


def compare_texts(got: str, wanted: str, bound: float = 0) -> Difference:
    got, wanted = got.strip(), wanted.strip()
    share = 1 - SequenceMatcher(None, got, wanted, autojunk=False).ratio()
    return Difference(share, bound, repr(got[:_QUOTED]), repr(wanted[:_QUOTED]))

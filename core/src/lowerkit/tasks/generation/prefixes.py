"""Finds how far two sequences agree, so that what was done for the start of one can be kept for the other."""

from collections.abc import Sequence


def count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the number of items with which both sequences start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))

"""Confidence intervals by the paired bootstrap.

The samples are drawn again with replacement, and each draw is scored for the program and the float model alike. What
makes a sample hard for both then cancels, so the interval of the change is far narrower than that of either figure.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lowerkit.evaluation.measures.measure import Array, TaskMeasure

_DRAWS = 1000
# These are the ends of an interval of 95%, and its middle.
_QUANTILES = (0.025, 0.5, 0.975)
# With fewer samples, the draws say too little of other data for any interval to be given.
FEWEST_SAMPLES = 10
# If none of n samples shows something, up to 3/n of all inputs may have it, with a confidence of 95%.
_RULE_OF_THREE = 3


def estimate_intervals(
    measure: TaskMeasure, sides: Sequence[Sequence[Any]], *, is_agreement: bool
) -> tuple[Array | None, Array | None]:
    """Return the two ends for each of the program's figures, and for each one's change from the float model.

    Args:
        sides: The tallies of the program, and those of the float model if there is one.
        is_agreement: The float model's results are the truth, so the program can only be worse.
    """
    if (count := len(sides[0])) < FEWEST_SAMPLES:
        return None, None
    scorers, generator = list(map(measure.make_scorer, sides)), np.random.default_rng(0)
    weights = (np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(_DRAWS))
    draws = np.array([[score(drawn.astype(np.float64)) for score in scorers] for drawn in weights])
    draws = draws[np.isfinite(draws).all((1, 2))]

    own = _find_ends(measure, draws[:, 0], count).clip(0, 100 if measure.higher_is_better else None)
    if len(sides) == 1:
        return own, None
    changes = _find_ends(measure, draws[:, 0] - draws[:, 1], count)
    if is_agreement:
        changes = changes.clip(max=0) if measure.higher_is_better else changes.clip(min=0)
    return own, changes


def _find_ends(measure: TaskMeasure, draws: Array, count: int) -> Array:
    """The draws have only what the data has shown, so the rule of three gives the least width.

    That applies to a count of samples, in which a few changed answers are all the spread, and where all draws agree.
    """
    low, middle, high = np.quantile(draws, _QUANTILES, axis=0)
    is_sparse = measure.counts_samples | (np.ptp(draws, axis=0) < 1e-9)
    margin = 100 * _RULE_OF_THREE / count * is_sparse * measure.is_percent
    return np.array([np.minimum(low, middle - margin), np.maximum(high, middle + margin)])

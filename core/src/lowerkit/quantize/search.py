"""Finds the fewest layers to keep in a higher precision, so that the model meets the user's bound on accuracy."""

import bisect
from collections.abc import Sequence

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.ir import OpId
from lowerkit.quantize.half import DEFAULT_MIN_SQNR
from lowerkit.quantize.judge import Judge
from lowerkit.quantize.layers import Layer, Precisions, list_precisions
from lowerkit.settings import FLOAT, FP16, INT4, INT8_DYNAMIC, Quantize
from lowerkit.user_code import running_users_code


def raise_to_meet_bound(settings: Quantize, precisions: Precisions, judge: Judge) -> dict[OpId, Layer]:
    """Return the layers that must be raised from `precisions`, each with its new precision.

    A join such as `cat` is among them if it must stay in float, which makes it a layer from then on.
    """
    name, bound = ("min_metric", settings.min_metric) if settings.metric else ("min_sqnr", settings.min_sqnr)
    if bound is None and settings.modes == {FP16}:
        bound = DEFAULT_MIN_SQNR

    def score(raised: Sequence[Layer]) -> float:
        chosen = {**precisions, **list_precisions(_by_id(raised))}
        if settings.metric:
            quantized_model = judge.make_function(chosen)
            with running_users_code("the metric"):
                return float(settings.metric(quantized_model))
        return judge.measure_worst_sqnr(chosen)

    if bound is None or score([]) >= bound:
        return {}
    steps = _list_steps(precisions, judge, f"{name}={bound}")
    count = bisect.bisect_left(range(len(steps) + 1), True, lo=1, key=lambda count: score(steps[:count]) >= bound)
    if count > len(steps):
        raise LowerkitError(f"{name}={bound} cannot be met: with no layer quantized the score is {score(steps):.4g}")
    raised = steps[:count]
    # A join in float gains nothing if a layer rounds its result again, so it is raised only where that is needed.
    for join in [step for step in raised if ir.identity(step.node) not in precisions]:
        others = [step for step in raised if step is not join]
        if score(others) >= bound:
            raised = others
    return _by_id(raised)


def _list_steps(precisions: Precisions, judge: Judge, bound: str) -> list[Layer]:
    """Return every raise there is, in the order in which to make them. int4 goes to 8 bits before any goes to float."""
    to_8_bits, to_float = [], []
    for node, sqnr in judge.rank_by_harm(precisions):
        reason = f"raised to meet {bound}: quantized alone, it leaves an SQNR of {sqnr:.1f} dB"
        if precisions.get(ir.identity(node)) == INT4:
            to_8_bits.append(Layer(node, INT8_DYNAMIC, reason))
        to_float.append(Layer(node, FLOAT, reason))
    return [*to_8_bits, *to_float]


def _by_id(steps: Sequence[Layer]) -> dict[OpId, Layer]:
    """Return the last step of each layer."""
    return {ir.identity(step.node): step for step in steps}

"""Finds what each form of an op costs, in a way that stands up to a busy device.

The forms take turns, and each is compared with the usual one within a round, since noise that lasts hits both alike.
A form that seems to win must do so in more rounds than chance explains. Until that is settled the forms are loaded
and timed again, as where its memory happens to lie can favour a form for as long as it stays loaded.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

import torch

from lowerkit.devices.device import CostUnit, Device
from lowerkit.devices.rounds import Rounds
from lowerkit.upstream.file_outline import Pte
from lowerkit.verify.compare import compare

# A form must cost at most this share of the usual one's. A count misses memory traffic, of which others have more.
MARGINS = {CostUnit.MS: 0.97, CostUnit.INSTRUCTIONS: 0.85}
# One load may favour a form by chance, so a close result counts only after this number of loads.
_MIN_LOADS = 2
# A result that is still open after this number of loads goes to the usual form.
_MAX_LOADS = 5
# A form whose cost is this multiple of the least is not timed again.
_HOPELESS = 1.25
# A form must win this many standard deviations more rounds than a coin would, which a coin does once in a hundred.
_DEVIATIONS = 2.3


def find_costs(
    device: Device,
    ptes: Mapping[str, Pte],
    inputs: Sequence[torch.Tensor],
    threads: int,
    other_bytes: int,
    error: float,
) -> dict[str, float]:
    """Return the cost of each program that agrees with the first. One that may only seem cheaper gets the first's."""
    rounds = Rounds(min_rounds=6, max_rounds=30, seconds=0.15, other_bytes=other_bytes, in_cpu_time=threads == 1)
    usual = next(iter(ptes))
    usual_costs: list[float] = []
    # For each program, this has its cost over the usual one's in each round.
    ratios: dict[str, list[float]] = {}
    contenders = list(ptes)
    for loads in range(1, _MAX_LOADS + 1):
        timings = device.benchmark([ptes[name] for name in contenders], inputs, threads, rounds)
        usual_costs += timings[0].costs
        for name, timing in zip(contenders, timings, strict=True):
            if _agree(timing.results, timings[0].results, error):
                pairs = zip(timing.costs, timings[0].costs, strict=True)
                ratios.setdefault(name, []).extend(own / other if other else 1 for own, other in pairs)
        if usual not in ratios:
            return {}
        if device.unit is CostUnit.INSTRUCTIONS:  # A count has no noise.
            return {name: float(round(ratio * usual_costs[0])) for name, [ratio] in ratios.items()}
        medians = {name: statistics.median(by_round) for name, by_round in ratios.items()}
        least = min(medians.values())
        contenders = [name for name in ratios if name == usual or medians[name] < _HOPELESS * least]
        best = min(medians, key=medians.__getitem__)
        is_settled = least >= MARGINS[device.unit] or _wins_clearly(ratios[best])
        if len(contenders) == 1 or (loads >= _MIN_LOADS and is_settled):
            break
    cost = statistics.median(usual_costs)
    return {name: cost * (ratio if _wins_clearly(ratios[name]) else max(ratio, 1)) for name, ratio in medians.items()}


def _wins_clearly(ratios: Sequence[float]) -> bool:
    """This is the sign test."""
    wins = sum(ratio < 1 for ratio in ratios)
    return wins >= len(ratios) / 2 + _DEVIATIONS * math.sqrt(len(ratios)) / 2


def _agree(results: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor], error: float) -> bool:
    return not any(compare(a.float(), b.float(), error).fault for a, b in zip(results, wanted, strict=True))

"""The measures in which a loss of accuracy is bounded, and by which layers are ranked.

Each has a distortion, which is 0 without loss, and to which small errors from different layers add up. The sensitivity
of a layer is the distortion that it causes if it alone is quantized. Each also has a score, for which higher is
better.
"""

import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lowerkit.quantize.metrics.loss import NOISELESS, Loss
from lowerkit.quantize.metrics.regions import find_small_regions

# To hold on unseen inputs, an SQNR must lie this number of standard deviations below the mean of those seen.
_DEVIATIONS = 3
# Few calls tell the deviation badly, so it counts as at least this, in dB.
_LEAST_DEVIATION = 0.3
# A single call counts as having this deviation.
_DEVIATION_OF_ONE_CALL = 0.7
# A mean KL divergence must lie this number of its standard errors below its bound.
_STANDARD_ERRORS = 2


class Sqnr:
    """The SQNR of the worst output in the worst call. Its distortion is the noise's energy over the signal's."""

    def read_distortion(self, loss: Loss) -> float:
        return float(10 ** (-loss.worst_sqnr / 10))

    def rank_calls(self, loss: Loss) -> list[int]:
        """Return the places of the calls, starting with the one that has lost most."""
        ratios = [min(of_call) for of_call in zip(*loss.sqnrs.values(), strict=True)]
        return sorted(range(len(ratios)), key=ratios.__getitem__)

    def read_score(self, loss: Loss, *, with_margin: bool) -> float:
        """Return what a bound applies to. `with_margin` lowers it to what can be expected on other such inputs."""
        if not with_margin:
            return loss.worst_sqnr
        return min(map(_predict_least, loss.sqnrs.values()), default=NOISELESS)

    def describe_distortion(self, distortion: float) -> str:
        return self.describe_score(-10 * math.log10(distortion) if distortion > 0 else NOISELESS)

    def describe_score(self, score: float) -> str:
        return f"an SQNR of {score:.1f} dB"

    def draw_probes(self, results: Sequence[Any], generator: torch.Generator) -> dict[int, Tensor]:
        """Return random tensors for the results. Their product with a small error has its distortion as mean square."""
        probes = {}
        for index, result in enumerate(results):
            if isinstance(result, Tensor) and result.is_floating_point():
                is_finite = result.detach().isfinite()
                signal = result.detach().float().where(is_finite, 0)
                # A region of small values counts as an output of its own.
                regions = [is_finite, *find_small_regions(signal)]
                gains = sum(region / signal[region.expand_as(signal)].norm().clamp(min=1e-20) for region in regions)
                probes[index] = _draw_signs(signal, generator) * gains
        return probes


class TypicalSqnr(Sqnr):
    """The SQNR of the worst output in the median call. In a transformer, the worst call is often down to chance."""

    def read_score(self, loss: Loss, *, with_margin: bool) -> float:  # noqa: ARG002
        return min(map(statistics.median, loss.sqnrs.values()), default=NOISELESS)


@dataclass(frozen=True)
class Kl:
    """The mean KL divergence of the worst logits, which is its own distortion."""

    # These are the places of the results that are logits.
    logits: Collection[int]

    def read_distortion(self, loss: Loss) -> float:
        return loss.worst_kl

    def rank_calls(self, loss: Loss) -> list[int]:
        divergences = [max(one.kl for one in of_call) for of_call in zip(*loss.agreements.values(), strict=True)]
        return sorted(range(len(divergences)), key=lambda call: -divergences[call])

    def read_score(self, loss: Loss, *, with_margin: bool) -> float:
        errors = [
            _measure_deviation([one.kl for one in calls]) / len(calls) ** 0.5 for calls in loss.agreements.values()
        ]
        return -loss.worst_kl - (_STANDARD_ERRORS * max(errors, default=0) if with_margin else 0)

    def describe_distortion(self, distortion: float) -> str:
        return f"a KL divergence of {distortion:.2g}"

    def describe_score(self, score: float) -> str:
        return self.describe_distortion(-score)

    def draw_probes(self, results: Sequence[Any], generator: torch.Generator) -> dict[int, Tensor]:
        """For a small error, the divergence is half the error's variance under the row's own distribution."""
        probes = {}
        for index in self.logits:
            shares = results[index].detach().float().softmax(-1).nan_to_num(0)
            probe = shares.sqrt() * _draw_signs(shares, generator)
            rows = max(shares.numel() // shares.shape[-1], 1)
            probes[index] = (probe - shares * probe.sum(-1, keepdim=True)) / math.sqrt(2 * rows)
        return probes


Measure: TypeAlias = Sqnr | Kl


def _draw_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randint(2, like.shape, generator=generator, dtype=like.dtype).mul_(2).sub_(1)


def _predict_least(sqnrs: Sequence[float]) -> float:
    """Return an SQNR that nearly every further call will reach."""
    # A call that happens to lose nothing says little of how bad others can be.
    capped = [min(ratio, min(sqnrs) + 10) for ratio in sqnrs]
    deviation = max(_measure_deviation(capped), _LEAST_DEVIATION) if len(sqnrs) > 1 else _DEVIATION_OF_ONE_CALL
    return min(*sqnrs, sum(capped) / len(capped) - _DEVIATIONS * deviation * math.sqrt(1 + 1 / len(sqnrs)))


def _measure_deviation(numbers: Sequence[float]) -> float:
    return statistics.stdev(numbers) if len(numbers) > 1 else 0.0

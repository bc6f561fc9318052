"""Measures what quantization loses, as a ratio of signal to quantization noise (SQNR), and for logits as KL."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowerkit.quantize.metrics.regions import find_small_regions
from lowerkit.report.verdict import USELESS_SQNR

# This is the most that is reported, since JSON has no infinity.
NOISELESS = 200.0
# For the same reason, no row counts for more KL divergence than this.
_WORST_KL = 100.0


def sqnr(got: Any, want: Any) -> float | None:
    """Return the SQNR of an output in dB, or None if it is not a float tensor.

    It is the least of that of the whole output and those of its `regions` of small values.
    """
    if not (isinstance(want, torch.Tensor) and want.is_floating_point()):
        return None
    if got.shape != want.shape:
        return 0.0
    signal, noise = _split_off_noise(got, want)
    ratios = [_in_decibels(signal[region], noise[region]) for region in find_small_regions(signal)]
    return min([_in_decibels(signal, noise), *ratios])


def overall_sqnr(got: Tensor, want: Tensor) -> float:
    """Return the SQNR of a float tensor as a whole, in dB."""
    return _in_decibels(*_split_off_noise(got, want)) if got.shape == want.shape else 0.0


def sqnr_in_any_order(got: Tensor, want: Tensor) -> float:
    """Return the SQNR of the sorted values, which is 0 if one tensor has over twice as many as the other."""
    fewer, more = sorted((got.numel(), want.numel()))
    if not fewer or more > 2 * fewer:
        return 0.0 if more else NOISELESS
    got, want = (x.flatten().sort().values[torch.arange(fewer) * x.numel() // fewer] for x in (got, want))
    return overall_sqnr(got, want)


class Agreement(NamedTuple):
    """How close the distributions that some logits give are to those of the float model."""

    # This is the mean KL divergence from the float model's distribution, in nats.
    kl: float
    # This is the share of the rows in which both models put the same class first.
    same_top_choice: float
    rows: int


def compare_logits(got: Tensor, want: Tensor) -> Agreement:
    """Compare logits that have their classes along the last dim."""
    rows = want.numel() // max(want.shape[-1], 1)
    if got.shape != want.shape:
        return Agreement(_WORST_KL, 0.0, rows)
    if not rows:
        return Agreement(0.0, 1.0, 0)
    got_logs, want_logs = (x.detach().float().log_softmax(-1) for x in (got, want))
    # A class that the float model rules out, as a mask does, adds nothing.
    terms = (want_logs.exp() * (want_logs - got_logs)).where(want_logs.isfinite(), 0)
    kl = terms.sum(-1).nan_to_num(_WORST_KL).clamp(0, _WORST_KL).mean()
    return Agreement(float(kl), float((got.argmax(-1) == want.argmax(-1)).float().mean()), rows)


def pool(agreements: Sequence[Agreement]) -> Agreement:
    """Return the agreement over the rows of several calls."""
    rows = sum(one.rows for one in agreements)
    if not rows:
        return Agreement(0.0, 1.0, 0)
    kl = sum(one.kl * one.rows for one in agreements) / rows
    return Agreement(kl, sum(one.same_top_choice * one.rows for one in agreements) / rows, rows)


@dataclass
class Loss:
    """What the results of a method have lost in each of some calls, by the place of each result in the runtime's."""

    sqnrs: dict[int, list[float]] = field(default_factory=dict)
    agreements: dict[int, list[Agreement]] = field(default_factory=dict)
    # This is the number of values that each SQNR was measured on.
    sizes: dict[int, list[int]] = field(default_factory=dict)
    # These are the SQNRs of the sorted values, where a result would be noise as it is, and else the plain ones.
    sqnrs_in_any_order: dict[int, list[float]] = field(default_factory=dict)

    def add_call(self, results: Sequence[Any], exact_results: Sequence[Any], logits: Collection[int]) -> None:
        """Take note of one more call. `logits` has the places of the results that are logits."""
        for index, (got, want) in enumerate(zip(results, exact_results, strict=True)):
            if (ratio := sqnr(got, want)) is not None:
                self.sqnrs.setdefault(index, []).append(ratio)
                self.sizes.setdefault(index, []).append(want.numel())
                in_any_order = sqnr_in_any_order(got, want) if ratio < USELESS_SQNR else ratio
                self.sqnrs_in_any_order.setdefault(index, []).append(in_any_order)
                if index in logits:
                    self.agreements.setdefault(index, []).append(compare_logits(got, want))

    @property
    def worst_sqnr(self) -> float:
        """The least SQNR of any result in any call."""
        return min(map(min, self.sqnrs.values()), default=NOISELESS)

    @property
    def worst_kl(self) -> float:
        """The largest mean KL divergence of any result."""
        return max((pool(calls).kl for calls in self.agreements.values()), default=0.0)


def _split_off_noise(got: Tensor, want: Tensor) -> tuple[Tensor, Tensor]:
    """Return the signal and the noise. Both are 0 where `want` is not finite."""
    want = want.detach().to(torch.promote_types(want.dtype, torch.float32))
    is_finite = want.isfinite()
    return want.where(is_finite, 0), (got.detach() - want).where(is_finite, 0)


def _in_decibels(signal: Tensor, noise: Tensor) -> float:
    signal_norm, noise_norm = (float(x.norm(dtype=torch.float64)) for x in (signal, noise))
    if noise_norm == 0:
        return NOISELESS
    if signal_norm == 0 or not math.isfinite(noise_norm):
        return 0.0
    return min(20 * math.log10(signal_norm / noise_norm), NOISELESS)

"""The KL divergence and the top choice, by which logits are compared."""

import math

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from lowerkit.quantize.metrics.loss import compare_logits, pool
from lowerkit.quantize.metrics.measures import Kl, Sqnr


def test_it_is_the_divergence_from_the_float_distribution():
    want, got = torch.randn(2, 3, 7, 10)
    wanted = kl_divergence(Categorical(logits=want), Categorical(logits=got)).mean()
    kl, same_top_choice, rows = compare_logits(got, want)
    assert (kl, rows) == (pytest.approx(float(wanted), rel=1e-5), 21)
    assert same_top_choice == pytest.approx(float((got.argmax(-1) == want.argmax(-1)).float().mean()))


def test_a_shift_and_a_mask_cost_nothing():
    want = torch.randn(4, 10).masked_fill(torch.arange(10) > 6, -math.inf)
    assert compare_logits(want + 5, want) == (pytest.approx(0, abs=1e-6), 1, 4)


def test_it_is_finite_whatever_the_program_gives():
    assert math.isfinite(compare_logits(torch.full((2, 5), math.nan), torch.randn(2, 5)).kl)


def test_calls_count_by_their_rows():
    want, got = torch.randn(2, 9, 10)
    pooled = pool([compare_logits(got[:1], want[:1]), compare_logits(got[1:], want[1:])])
    assert pooled == pytest.approx(compare_logits(got, want))


@pytest.mark.parametrize("measure", [Sqnr(), Kl([0])], ids=["SQNR", "KL"])
def test_a_probe_turns_a_small_error_into_its_distortion(measure):
    want, error, generator = 2 * torch.randn(6, 20), 0.02 * torch.randn(6, 20), torch.Generator().manual_seed(0)
    products = torch.stack([(measure.draw_probes([want], generator)[0] * error).sum() for _ in range(1500)])
    distortion = compare_logits(want + error, want).kl if isinstance(measure, Kl) else (error.norm() / want.norm()) ** 2
    assert float(products.square().mean()) == pytest.approx(float(distortion), rel=0.15)

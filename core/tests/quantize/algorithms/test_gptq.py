"""Rounding a matrix with GPTQ."""

import pytest
import torch

from lowerkit.ir.quantized import spread
from lowerkit.quantize.algorithms.gptq import GptqSolver
from lowerkit.quantize.layers.weights import Int4Format, round_to_nearest

INT4 = Int4Format(32, [torch.bfloat16])


def correlated(rows, inputs=96):
    """Return activations that mostly lie in a few directions, as those of a trained model do."""
    generator = torch.Generator().manual_seed(1)
    directions = torch.randn(8, inputs, generator=generator)
    return torch.randn(rows, 8) @ directions + 0.3 * torch.randn(rows, inputs)


def measure_noise(x, weight, rounded):
    return float((x @ (rounded.dequantize() - weight).T).square().mean())


@pytest.mark.parametrize("bits", [4, 8])
def test_compensation_loses_far_less_on_unseen_rows(bits):
    weight, seen, unseen = torch.randn(40, 96), correlated(2000), correlated(500)
    compensated = GptqSolver(seen.T @ seen, len(seen)).round(weight, 0, bits, INT4)
    assert measure_noise(unseen, weight, compensated) < 0.3 * measure_noise(
        unseen, weight, round_to_nearest(weight, 0, bits, INT4)
    )


@pytest.mark.parametrize("rows", [32, 64, 200])
def test_few_rows_of_unrelated_inputs_do_little_harm(rows):
    weight, seen, unseen = torch.randn(40, 256), torch.randn(rows, 256), torch.randn(500, 256)
    compensated = GptqSolver(seen.T @ seen, rows).round(weight, 0, 4, INT4)
    assert measure_noise(unseen, weight, compensated) < 1.25 * measure_noise(
        unseen, weight, round_to_nearest(weight, 0, 4, INT4)
    )


@pytest.mark.parametrize(("bits", "limits", "scales"), [(4, (-8, 7), (40, 3)), (8, (-127, 127), (40, 1))])
def test_it_has_the_form_that_kernels_take_either_way_round(bits, limits, scales):
    weight, x = torch.randn(40, 96), correlated(300)
    x[:, 5] = 0
    before, solver = weight.clone(), GptqSolver(x.T @ x, len(x))
    rounded, transposed = solver.round(weight, 0, bits, INT4), solver.round(weight.T, 1, bits, INT4)
    assert torch.equal(weight, before)
    assert (rounded.scales.shape, rounded.zero_points) == (scales, None)
    assert limits[0] <= rounded.integers.min() <= rounded.integers.max() <= limits[1]
    assert bits == 8 or torch.equal(rounded.scales.bfloat16().float(), rounded.scales)
    assert torch.equal(transposed.dequantize().T, rounded.dequantize())
    # An input that was always 0 may yet be used, so its weights are kept.
    assert ((rounded.dequantize() - weight).abs() / spread(rounded.scales, weight.shape))[:, 5].median() < 0.5


def test_a_hessian_that_says_nothing_is_refused():
    with pytest.raises(RuntimeError):
        GptqSolver(torch.zeros(32, 32), 100)

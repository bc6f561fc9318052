"""The SQNR shows small values that are lost beside large ones, and is the plain ratio for an ordinary output."""

import math

import pytest
import torch

from lowerkit.ir.quantized import QParams
from lowerkit.quantize.metrics.loss import NOISELESS, sqnr


def in_int8(x):
    return QParams.covering(float(x.min()), float(x.max())).rounded(x)


def plain_sqnr(got, want):
    return 20 * math.log10(want.double().norm() / (got - want).double().norm())


def scores(*shape):
    return torch.randn(shape).sigmoid()


def scaled(x, dim, indices, factor):
    x.movedim(dim, 0)[indices] *= factor
    return x


BOXES_BESIDE_SCORES = {
    "channels": lambda: torch.cat([scores(1, 4, 8, 8) * 640, scores(1, 4, 8, 8)], 1),
    "last dim": lambda: torch.cat([scores(2, 50, 4) * 640, scores(2, 50, 81)], -1),
    "rows": lambda: torch.cat([scores(3, 16), scores(5, 16) * 640]),
    "one score": lambda: torch.cat([scores(1, 100, 4) * 320, scores(1, 100, 1)], -1),
    "a score in the middle": lambda: scaled(scores(100, 15) * 640, 1, [4], 1 / 640),
    "unlikely classes": lambda: torch.cat([scores(1, 4, 200) * 640, (torch.randn(1, 80, 200) - 9).sigmoid()], 1),
    "small images": lambda: torch.cat([scores(20, 4) * 64, scores(20, 2)], 1),
    "several anchors": lambda: torch.cat([scores(1, 3, 4, 25) * 416, scores(1, 3, 2, 25)], 2).view(1, 18, 5, 5),
    "interleaved and flat": lambda: torch.cat([scores(30, 4) * 640, scores(30, 2)], 1).flatten(),
    "flat offsets": lambda: torch.cat([torch.randn(1, 800) * 300, scores(1, 200)], 1),
    "one box": lambda: torch.cat([scores(1, 4) * 640, scores(1, 1)], 1),
    "small units": lambda: torch.cat([torch.randn(16, 8), torch.randn(16, 8) / 1000], 1),
}


@pytest.mark.parametrize("name", BOXES_BESIDE_SCORES)
def test_small_values_that_share_a_scale_with_large_ones_are_seen_to_be_lost(name):
    want = BOXES_BESIDE_SCORES[name]()
    assert plain_sqnr(in_int8(want), want) > 30
    assert sqnr(in_int8(want), want) < (20 if name == "small images" else 9)
    assert sqnr(want * 1.01, want) == pytest.approx(40, abs=0.01)


@pytest.mark.parametrize("fill", [-1e4, -1e9, 1e9, torch.finfo(torch.float32).min, -torch.inf])
@pytest.mark.parametrize(
    "hides",
    [lambda: torch.ones(16, 16).triu(1) > 0, lambda: torch.arange(16) == 3, lambda: torch.arange(256).view(16, 16) > 1],
    ids=["causal", "one column", "nearly all"],
)
@pytest.mark.parametrize("scale", [1e-3, 20])
def test_a_masks_fill_value_counts_for_nothing(fill, hides, scale):
    logits = torch.randn(16, 16) * scale
    assert sqnr((logits * 1.1).masked_fill(hides(), fill), logits.masked_fill(hides(), fill)) == pytest.approx(
        20, abs=0.01
    )


def test_a_mask_hides_no_scores_beside_boxes():
    want = BOXES_BESIDE_SCORES["last dim"]()
    is_padding = torch.arange(50).view(50, 1) > 30
    assert sqnr(in_int8(want).masked_fill(is_padding, -1e9), want.masked_fill(is_padding, -1e9)) < 9


def test_a_fill_value_that_is_lost_is_noise():
    want = torch.randn(8, 8).masked_fill(torch.eye(8) > 0, -1e9)
    assert sqnr(want.clamp(min=-5), want) < 1


ORDINARY = {
    "logits": lambda: torch.randn(1, 1000) * 4,
    "few large logits": lambda: torch.randn(1, 10) * 15,
    "a batch of logits": lambda: torch.randn(32, 2) * 12,
    "probabilities": lambda: (torch.randn(4, 100) * 8).softmax(-1),
    "log probabilities": lambda: (torch.randn(16, 10) + 14 * torch.eye(10)[torch.arange(16) % 10] - 7).log_softmax(-1),
    "outlier channels": lambda: scaled(torch.randn(2, 16, 384), 2, [7, 200, 201], 60),
    "outlier channels in front": lambda: scaled(torch.randn(8, 64), 1, [0, 1], 50),
    "dead channels": lambda: scaled(torch.randn(1, 32, 8, 8).relu(), 1, slice(20), 0),
    "silent channels": lambda: scaled(torch.randn(1, 32, 8, 8).relu(), 1, slice(0, 32, 2), 1e-3),
    "silent channels in front": lambda: scaled(torch.randn(1, 32, 8, 8), 1, slice(8), 1e-4),
    "dead and silent channels": lambda: scaled(
        scaled(torch.randn(1, 32, 8, 8), 1, slice(12), 0), 1, [12, 13, 14, 15], 1e-4
    ),
    "channels of every scale": lambda: torch.randn(1, 64, 8, 8) * torch.logspace(-3, 1.5, 64).view(64, 1, 1),
    "pooled features": lambda: (torch.randn(1, 1280) - 1).relu() * 3,
    "a pause in sound": lambda: scaled(torch.randn(1, 4000) / 8, 1, slice(3000), 1e-3),
    "an image": lambda: torch.rand(1, 3, 32, 32) * 255,
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_output_has_its_plain_sqnr(name):
    for _ in range(50):
        want = ORDINARY[name]()
        assert sqnr(in_int8(want), want) == pytest.approx(plain_sqnr(in_int8(want), want))


@pytest.mark.parametrize(
    ("got", "want", "expected"),
    [
        (torch.ones(2), torch.ones(2), NOISELESS),
        (torch.ones(0), torch.ones(0), NOISELESS),
        (torch.tensor(22.0), torch.tensor(20.0), 20),
        (torch.tensor([2.0, 22.0]).half(), torch.tensor([2.0, 20.0]).half(), pytest.approx(20.04, abs=0.01)),
        (torch.ones(2), torch.zeros(2), 0),
        (torch.tensor([1, torch.nan]), torch.ones(2), 0),
        (torch.ones(3), torch.ones(2), 0),
        (torch.arange(2), torch.arange(2), None),
    ],
    ids=["equal", "empty", "scalar", "half", "no signal", "NaN", "another shape", "integers"],
)
def test_edge_cases(got, want, expected):
    assert sqnr(got, want) == expected

"""The range of a detector's logits, of which very few stand for an object."""

import pytest
import torch
from torch import nn

import lowerkit
from harness import ops_on


def draw_features():
    """The first channel is high at one place in 6,400."""
    features = torch.rand(1, 4, 80, 80)
    features[0, 0] *= 0.1
    features[0, 0, 0, 0] = 1
    return features


@pytest.mark.parametrize("backend", ["xnnpack", "nxp"])
def test_the_score_of_a_rare_object_is_not_clipped(backend):
    layer = nn.Conv2d(4, 80, 1).requires_grad_(False)
    layer.weight.normal_(std=0.3)
    layer.weight[:, 0], layer.bias[:] = 0, -6
    layer.weight[7] = torch.tensor([10, 0, 0, 0])[:, None, None]
    model = nn.Sequential(layer, nn.Flatten(2), nn.Sigmoid()).eval()
    fresh, *known = [draw_features() for _ in range(9)]
    settings = lowerkit.Quantize("int8", rounding="nearest")
    program = lowerkit.lower(model, known[0], [backend], quantize=settings, calibration=known, verify=False)
    assert "convolution" in ops_on(program, backend)
    assert model(fresh).max() > 0.98 and program(fresh).max() > 0.95

"""The range of a detector's logits, of which very few stand for an object."""

import pytest
import torch
from torch import nn

import lowerkit
from harness import ops_on
from quantized import facts


def draw_features():
    """The first channel is high at one place in 6,400."""
    features = torch.rand(1, 4, 80, 80)
    features[0, 0] *= 0.1
    features[0, 0, 0, 0] = 1
    return features


@pytest.mark.parametrize(
    ("backend", "function", "least"),
    [
        ("xnnpack", nn.Sigmoid(), 0.95),
        ("nxp", nn.Sigmoid(), 0.95),
        ("xnnpack", nn.Softmax(1), 0.95),
        ("nxp", nn.Identity(), 3.8),
    ],
    ids=["sigmoid", "sigmoid on nxp", "softmax", "the offset of a box"],
)
def test_what_the_last_layer_gives_for_a_rare_object_is_not_clipped(backend, function, least):
    layer = nn.Conv2d(4, 80, 1).requires_grad_(False)
    layer.weight.normal_(std=0.3)
    layer.weight[:, 0], layer.bias[:] = 0, -6
    layer.weight[7] = torch.tensor([10, 0, 0, 0])[:, None, None]
    model = nn.Sequential(layer, nn.Flatten(2), function).eval()
    fresh, *known = [draw_features() for _ in range(9)]
    settings = lowerkit.Quantize("int8", rounding="nearest")
    program = lowerkit.lower(model, known[0], [backend], quantize=settings, calibration=known, verify=False)
    assert "convolution" in ops_on(program, backend)
    assert model(fresh).max() > least and program(fresh).max() > least


def test_the_product_that_gives_boxes_keeps_its_result_in_float():
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4), nn.Sigmoid()).eval()
    queries = list(torch.randn(4, 1, 100, 16))
    program = lowerkit.lower(model, queries[0], quantize="int8", calibration=queries)
    assert [layer["precision"] for layer in facts(program)["layers"]] == ["int8", "int8-dynamic"]

"""Each plugin gives a decline the kind that leads to advice which helps."""

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn

X, IDS = torch.ones(2, 8), torch.ones(2, 8, dtype=torch.int64)
IMAGE = torch.linspace(-1, 1, 256).reshape(1, 4, 8, 8)
LENGTH = {"dynamic_shapes": [({1: torch.export.Dim("length", max=16)},)]}
INT8 = {"quantize": "int8", "calibration": [IMAGE, -IMAGE]}
CASES = {
    "a dynamic length": ("xnnpack", Fn(lambda x: x.cumsum(1)), X, LENGTH, {"cumsum": "dynamic_size"}),
    "a long length": ("xnnpack", Fn(lambda x: x.cumsum(0)), torch.ones(9000), {}, {"cumsum": "limit"}),
    "a computed weight": ("xnnpack", Fn(lambda x: torch.conv2d(x, x)), IMAGE, {}, {"convolution": "not_constant"}),
    "integers": ("xnnpack", Fn(lambda x: x * x), IDS, {}, {"mul": "dtype"}),
    "only a move": ("xnnpack", Fn(lambda x: x.t()), X, {}, {"permute": "no_gain"}),
    "wide integers": ("coreml", Fn(lambda x: x * x), IDS, {}, {"mul": "dtype"}),
    "no int8 would help": (
        "nxp",
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.MaxPool2d(2, dilation=2), Fn(torch.atan)),
        IMAGE,
        INT8,
        {"round": "conversion", "max_pool2d_with_indices": "limit", "atan": "missing_op"},
    ),
    "left in float": (
        "nxp",
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)),
        IMAGE,
        INT8 | {"quantize": lowerkit.Quantize("int8", skip=["1"])},
        {"convolution": "not_quantized"},
    ),
}


@pytest.mark.parametrize(("backend", "model", "x", "options", "wanted"), CASES.values(), ids=CASES)
def test_a_decline_has_the_kind_of_its_cause(backend, model, x, options, wanted):
    ops = lowerkit.lower(model.eval(), x, [backend], verify=False, **options).report.to_dict()["ops"]
    kinds = {op["op"].split(".")[1]: op["kinds"][backend] for op in ops if op["kinds"]}
    assert kinds.items() >= wanted.items()

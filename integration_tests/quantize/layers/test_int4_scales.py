"""Each backend declares what the scales of its 4-bit weights must be."""

import pytest
import torch
from torch import nn

import lowerkit
from harness import ops_on
from lowerkit.quantize.layers.weights import Int4Format
from quantized import precisions


@pytest.mark.parametrize(
    ("backends", "dtypes"),
    [
        (["xnnpack"], {torch.bfloat16, torch.float16}),
        (["coreml"], {torch.float16}),
        ([lowerkit.backend("coreml", precision="float32")], set()),
        (["coreml", "xnnpack"], {torch.bfloat16, torch.float16}),
    ],
)
def test_int4_scales_are_only_as_coarse_as_the_backends_declare(backends, dtypes, monkeypatch):
    found, choose = [], Int4Format.choose_scales
    monkeypatch.setattr(Int4Format, "choose_scales", lambda *args: found.append(choose(*args)) or found[-1])
    program = lowerkit.lower(nn.Linear(64, 8).eval(), torch.randn(2, 64), backends, quantize="int4")
    assert (precisions(program), ops_on(program, "portable")) == (["int4"], [])
    [scales] = found
    assert {one for one in (torch.bfloat16, torch.float16) if torch.equal(scales.to(one).float(), scales)} == dtypes

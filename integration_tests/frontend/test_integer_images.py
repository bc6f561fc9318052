"""Images of bytes that are resized, and the unsigned types that ExecuTorch's kernels lack."""

import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn, check
from lowerkit import LowerkitError

FILTERS = [("bicubic", False), ("bilinear", True)]
MORE_FILTERS = [
    pytest.param(*kind, marks=pytest.mark.long) for kind in [("bilinear", False), ("bicubic", True), ("lanczos", True)]
]


def frame(height, width):
    return torch.randint(256, (1, 3, height, width), dtype=torch.uint8)


@pytest.mark.parametrize(("mode", "antialias"), FILTERS + MORE_FILTERS)
def test_resized_bytes_get_pytorchs_own_levels(mode, antialias):
    def resize(x):
        options = {"mode": mode, "antialias": antialias}
        return (
            F.interpolate(x, (5, 40), align_corners=mode != "lanczos", **options),
            F.interpolate(x, scale_factor=(1.02, 0.3), **options),
        )

    check(resize, frame(31, 23), backends=[])


@pytest.mark.long
@pytest.mark.parametrize(("mode", "antialias"), FILTERS)
def test_a_frame_of_dynamic_size_is_resized(mode, antialias):
    def resize(x):
        return F.interpolate(x, (6, 7), mode=mode, antialias=antialias)

    shapes = (({2: Dim("height", min=2, max=64), 3: Dim("width", min=2, max=64)},),)
    more = [[frame(*size)] for size in itertools.product((2, 6, 64), (3, 50))]
    check(resize, frame(16, 20), more=more, backends=[], dynamic_shapes=shapes)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["bicubic", "lanczos"])
def test_floats_are_resized_with_antialias(mode):
    check(lambda x: F.interpolate(x, (4, 30), mode=mode, antialias=True), (1, 2, 21, 13), backends=[])


def test_unsigned_integers_may_lie_inside_a_model():
    def convert(m, bits, places):
        depth = bits.view(torch.uint16)
        wrapped = (places - 2).to(torch.uint32)
        return depth.T.float(), m.table[places].long(), wrapped.double(), wrapped.view(torch.int32), depth == 65535

    table = nn.Buffer(torch.tensor([1, 40000, 65535], dtype=torch.uint16))
    bits = torch.tensor([[-1, 0, 7], [-32768, 32767, -9]], dtype=torch.int16)
    check(Fn(convert, table=table), bits, torch.tensor([2, 0, 1]), backends=[], verify=True)


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (lambda x: x.float(), torch.uint16, r"input .* has dtype uint16.* int32, .* x.view\(torch.uint16\)"),
        (lambda x: x.float(), torch.uint64, r"input .* has dtype uint64.* Make it int64\."),
        (lambda x: x.to(torch.uint32), torch.float32, "an output has dtype uint32"),
        (lambda x: x.to(torch.uint64).float(), torch.int64, "works on uint64"),
    ],
)
def test_an_unsigned_type_that_no_kernel_can_convert_is_refused(function, dtype, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.lower(Fn(function), torch.ones(3, dtype=dtype), [])

"""A report with a profile counts the arithmetic of the call that was timed."""

import torch
from torch import nn

import lowerkit
from harness import Fn


def attend_to_pixels(model, image):
    pixels = model.conv(image).flatten(2)
    return (pixels.transpose(1, 2) @ pixels).relu()


def test_the_arithmetic_at_a_profiles_sizes_is_that_of_an_example_of_those_sizes():
    model = Fn(attend_to_pixels, conv=nn.Conv2d(1, 2, 3, stride=2)).eval()
    shapes = [({2: torch.export.Dim("height", min=5, max=32)},)]
    small, large = torch.ones(1, 1, 7, 7), torch.ones(1, 1, 20, 7)
    program, other = (lowerkit.lower(model, x, [], shapes, verify=False) for x in (small, large))

    def list_flops(report):
        return [op["flops"] for op in report.to_dict()["ops"]]

    timed = program.report.with_profile(program.profile(large))
    assert list_flops(timed) == list_flops(other.report) != list_flops(program.report)
    assert list_flops(timed.with_profile(program.profile(small))) == list_flops(program.report)

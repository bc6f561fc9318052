"""A channels-last input or output is another name for a contiguous NHWC tensor."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from harness import Fn, check


def image(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def layouts(program, side):
    return [one["channels_last"] for one in program.report.to_dict()["methods"]["forward"][side]]


def test_outputs_keep_the_layout_that_pytorch_gives_them():
    model = Fn(lambda m, n, x, y: (m.conv(x), x, x.mean((2, 3)), y + n), conv=nn.Conv2d(3, 4, 1))
    later = [2, torch.randn(2, 3, 4, 5), image(2, 3, 4, 5)]
    program = check(model, 2, image(2, 3, 4, 5), (2, 3, 4, 5), backends=[], more=[later], verify=True)
    assert layouts(program, "inputs") == [False, True, False]
    assert layouts(program, "outputs") == [True, True, False, False]
    assert program(*later)[0].is_contiguous(memory_format=torch.channels_last)


def test_with_contiguous_inputs_every_output_is_contiguous():
    program = check(nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), (1, 3, 5, 6), backends=[])
    assert layouts(program, "outputs") == [False]


@pytest.mark.parametrize("function", [torch.relu, lambda x: x.add_(1) * 2], ids=["read", "written"])
def test_a_dynamic_input_is_copied(function):
    axes = [({0: Dim("batch", max=4)},)]
    program = check(function, image(2, 3, 4, 5), backends=[], more=[[image(3, 3, 4, 5)]], dynamic_shapes=axes)
    assert layouts(program, "inputs") == [True]
    assert not layouts(program, "outputs")[-1]

"""What calibration learns of each channel of a tensor."""

from functools import reduce

import pytest
import torch

from lowerkit.quantize.calibration.channels import Channels


def measure(batches):
    return reduce(Channels.merge, [Channels.of(x, -1) for x in batches])


def test_steady_channels_need_little_headroom_however_uneven():
    channels = measure(torch.randn(8, 500, 32) * torch.ones(32).index_fill(0, torch.tensor(3), 50))
    assert channels.excess[3] == pytest.approx(50, rel=0.3)
    assert channels.find_headroom(1) < 1.3


def test_channels_that_are_loud_only_now_and_then_need_more():
    batches = torch.rand(8, 500, 32)
    for batch in range(8):  # Each batch has a rare token, for which a channel of its own is loud.
        batches[batch, 0, batch] = 10
    channels = measure(batches)
    assert channels.find_headroom(1) > 4
    # Without factors, the range is that of the loudest value, which each half has seen.
    assert channels.find_headroom(0) < 1.1


def test_one_batch_and_silence_tell_of_no_overshoot():
    assert measure(torch.randn(1, 400, 8)).find_headroom(1) == measure(torch.zeros(2, 200, 8)).find_headroom(1) == 1.2

"""GPTQ makes weights lose less in the same size."""

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn
from lowerkit.quantize.algorithms import gptq
from quantized import WIDTH, linear, lower_both_ways, precisions


def correlated_batches(count=6, rows=128):
    directions = torch.randn(6, WIDTH)
    return [torch.randn(rows, 6) @ directions + 0.2 * torch.randn(rows, WIDTH) for _ in range(count)]


def test_compensation_makes_int4_lose_less_in_the_same_size():
    program, best, nearest = lower_both_ways(linear(), correlated_batches(), "int4")
    assert precisions(program) == ["int4"]
    assert best > nearest + 5
    assert "GPTQ compensated the rounding errors in 1 weight, on 5 batches" in str(program.report)


def test_the_layers_take_turns_with_the_same_result(monkeypatch):
    model, batches = nn.Sequential(linear(), nn.Tanh(), linear(), nn.Tanh(), linear()).eval(), correlated_batches()
    passes, gather = [], gptq._gather_hessians
    monkeypatch.setattr(gptq, "_gather_hessians", lambda *args: [passes.append(len(args[-1])), gather(*args)])
    at_once = lowerkit.lower(model, batches[0], quantize="int4", calibration=batches, verify=False)
    monkeypatch.setattr(gptq, "_MOST_BYTES_FOR_HESSIANS", 0)
    in_turns = lowerkit.lower(model, batches[0], quantize="int4", calibration=batches, verify=False)
    assert passes == [3, 1, 1, 1]
    assert in_turns.buffer == at_once.buffer


def test_a_weight_with_several_uses_is_compensated_for_all_and_stored_once():
    model = Fn(lambda m, x: m.fc(m.fc(x).tanh()), fc=nn.Linear(256, 256))
    directions = torch.randn(6, 256)
    program, best, nearest = lower_both_ways(model, [torch.randn(256, 6) @ directions for _ in range(5)], "int4")
    assert best > nearest + 2
    assert len(program.buffer) < 0.18 * model.fc.weight.nbytes


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_methods_with_their_own_data_store_the_weights_that_they_share_once(mode):
    model = nn.Sequential(nn.Linear(WIDTH, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Linear(1024, 512)).eval()
    data = {"one": correlated_batches(2, 64), "other": correlated_batches(2, 96)}
    methods = {name: lowerkit.Method(model, batches[0], calibration=batches) for name, batches in data.items()}
    both = lowerkit.lower(methods, quantize=mode, verify=False)
    alone = lowerkit.lower({"one": methods["one"]}, quantize=mode, verify=False)
    assert len(both.buffer) < 1.08 * len(alone.buffer)
    assert "shares with other methods were rounded to the nearest" in str(both.report)

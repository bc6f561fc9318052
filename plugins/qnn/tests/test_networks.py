"""Small networks on the NPU: their layouts, which ops run in integers of which width, and what that loses."""

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, partitions, trained
from quantized import facts, precisions

BATCHES = list(torch.randn(4, 2, 4, 9, 10))


def block():
    layers = [nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU6(), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.SiLU()]
    return trained(nn.Sequential(*layers, nn.Conv2d(8, 8, 1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(96, 5)))


def test_a_network_has_one_transpose_into_its_layout_and_one_out(kinds):
    lowerkit.lower(block(), BATCHES[0], ["qnn"], verify=False)
    assert kinds.count("Transpose:float32") == 2


def lower(model, quantize, batches=BATCHES):
    program = lowerkit.lower(model, batches[0], ["qnn"], quantize=quantize, calibration=batches)
    verification = program.report.to_dict()["verification"]
    assert (verification["status"], verification["demoted"], len(partitions(program))) == ("passed", [], 1)
    return program


def measure_sqnr(program, model, x):
    with torch.no_grad():
        return float(20 * (model(x).norm() / (program(x) - model(x)).norm()).log10())


@pytest.mark.parametrize(("mode", "dtype", "least"), [("int8", "uint8", 25), ("w8a16", "uint16", 38)])
def test_a_static_mode_runs_in_integer_ops_from_end_to_end(kinds, mode, dtype, least):
    program = lower(model := block(), lowerkit.Quantize(mode, overrides={"*": mode}))
    assert [kind for kind in kinds if not kind.endswith(f":{dtype}")] == ["Dequantize:float32", "Reshape:float32"]
    assert measure_sqnr(program, model, BATCHES[1]) > least


def test_layers_of_both_widths_are_joined_by_conversions_of_integers(kinds):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 4, 3)).eval()
    program = lower(model, lowerkit.Quantize("int8", overrides={"*": "int8", "2": "w8a16"}))
    computing = [kind for kind in kinds if kind.startswith("Conv")]
    assert computing == ["Conv2d:uint8", "Convert:uint16", "Conv2d:uint16", "Convert:uint8", "Conv2d:uint8"]
    assert measure_sqnr(program, model, BATCHES[1]) > 25


def test_auto_gives_16_bits_only_to_the_layer_that_needs_them():
    """The second layer reads a few values that are far larger than the rest, and its tanh makes little of those."""
    layers = {name: nn.Linear(256, 256) for name in ("calm", "spiky")}
    model = Fn(lambda m, x: m.calm(x.clamp(-1, 1)) + m.spiky(x).tanh(), **layers)
    batches = torch.randn(8, 64, 256) * (1 + 200 * (torch.rand(8, 64, 256) < 0.001))
    program = lower(model, lowerkit.Quantize("auto", min_sqnr=25), list(batches))
    assert [trial["mode"] for trial in facts(program)["trials"]] == ["float32", "fp16", "w8a16", "int8"]
    assert precisions(program) == ["int8", "w8a16"]
    assert measure_sqnr(program, model, batches[0]) > 25

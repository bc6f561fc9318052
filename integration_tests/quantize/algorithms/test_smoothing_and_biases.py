"""SmoothQuant, AWQ and bias correction move outliers and mean errors to where they cost least."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lowerkit
from harness import Fn, ops_on, partitions
from lowerkit import ir
from lowerkit.driver import quantizing
from lowerkit.ir import lazy
from lowerkit.ir.evaluate import run
from lowerkit.quantize import flow
from lowerkit.quantize.layers.weights import read_weight
from lowerkit.quantize.metrics.loss import overall_sqnr
from lowerkit.testing import assert_agrees
from quantized import WIDTH, facts, linear, lower_both_ways, precisions

# Two channels are outliers.
UNEVEN = torch.ones(WIDTH).index_fill(0, torch.tensor([3, 40]), 60)


def ignoring_outliers(layer):
    """Return the layer with small weights for the outlier channels, as training leaves them."""
    with torch.no_grad():
        layer.weight /= UNEVEN.view(-1, *[1] * (layer.weight.dim() - 2))
    return layer


def making_outliers(layer):
    with torch.no_grad():
        layer.weight *= UNEVEN.view(-1, *[1] * (layer.weight.dim() - 1))
    return layer


def conv(size=1, **options):
    return nn.Conv2d(WIDTH, WIDTH, size, padding=size // 2, **options)


def depthwise():
    layer = conv(3, groups=WIDTH)
    with torch.no_grad():
        layer.weight /= UNEVEN.view(-1, 1, 1, 1)
    return layer


def two(first, between, second):
    return Fn(lambda m, x: m.second(between(m.first(x))), first=making_outliers(first), second=second)


ROWS, IMAGE = (2, 48, WIDTH), (2, WIDTH, 8, 8)
# Each has outliers before a layer, with the shape of its input and the number of multiplications that it takes.
OUTLIERS = {
    "a norm": (lambda: two(nn.LayerNorm(WIDTH), lambda y: y, ignoring_outliers(linear())), ROWS, 0),
    "an RMS norm": (lambda: two(nn.RMSNorm(WIDTH), lambda y: y.flatten(0, 1), ignoring_outliers(linear())), ROWS, 0),
    "a slice": (lambda: two(nn.LayerNorm(WIDTH), lambda y: y[1, 2:], ignoring_outliers(linear())), ROWS, 0),
    "a ReLU": (lambda: two(linear(), F.relu, ignoring_outliers(linear())), ROWS, 0),
    "a pool": (lambda: two(conv(), lambda y: F.max_pool2d(y.relu(), 2), ignoring_outliers(conv(3))), IMAGE, 0),
    "a depthwise convolution": (lambda: two(conv(), F.relu, depthwise()), IMAGE, 0),
    "a permute": (lambda: two(conv(), lambda y: y.permute(0, 2, 3, 1), ignoring_outliers(linear())), IMAGE, 0),
    "a GELU": (lambda: two(linear(), F.gelu, ignoring_outliers(linear())), ROWS, 2),
    "a norm that a residual reads": (
        lambda: Fn(
            lambda m, x: (lambda y: m.fc(y) + y.tanh())(m.norm(x)),
            norm=making_outliers(nn.LayerNorm(WIDTH)),
            fc=ignoring_outliers(linear()),
        ),
        ROWS,
        1,
    ),
}


@pytest.mark.parametrize("name", OUTLIERS)
def test_static_int8_moves_outliers_into_the_weights(name):
    make, shape, multiplications = OUTLIERS[name]
    program, best, nearest = lower_both_ways(make(), list(torch.randn(6, *shape)), "int8")
    assert set(precisions(program)) == {"int8"}
    assert ops_on(program, "xnnpack").count("mul") == multiplications
    assert (len(partitions(program)), ops_on(program, "portable")) == (1, [])
    assert best > max(nearest + 8, 24)


def gated():
    forward = lambda m, x: (lambda y: m.down(F.silu(m.gate(y) / 60) * m.up(y)))(m.norm(x))
    return Fn(
        forward, norm=making_outliers(nn.RMSNorm(WIDTH)), gate=linear(), up=making_outliers(linear()), down=linear()
    )


@pytest.mark.parametrize("mode", ["int8", "int8-dynamic", "int4"])
@pytest.mark.parametrize("name", [*OUTLIERS, "gated"])
def test_scaling_channels_leaves_the_float_method_and_the_users_model_as_they_were(name, mode, monkeypatch):
    make, shape, _ = OUTLIERS.get(name, (gated, ROWS, 0))
    model, batches, results = make().eval(), list(torch.randn(2, *shape)), []
    before, smooth = copy.deepcopy(model.state_dict()), flow.smooth

    def run_after_smoothing(plan, *args):
        smoothed = smooth(plan, *args)
        results.extend(run(plan.method, [batches[1]], {}))
        return smoothed

    monkeypatch.setattr(flow, "smooth", run_after_smoothing)
    lowerkit.lower(model, batches[0], quantize=mode, calibration=batches, verify=False)
    for result in results:  # There is none if the mode leaves every layer in float.
        assert_agrees(result, model(batches[1]))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_dynamic_modes_fold_their_factors_and_add_no_op():
    model = two(nn.RMSNorm(WIDTH), lambda y: y, ignoring_outliers(linear()))
    program, best, nearest = lower_both_ways(model, list(torch.randn(6, *ROWS)), "int8-dynamic")
    assert ops_on(program, "xnnpack") == ["rms_norm", "lowerkit", "linear"]
    assert best > nearest + 8


def test_a_bias_takes_up_the_mean_error_of_a_convolution():
    model = conv(3, groups=4, bias=False)
    with torch.no_grad():
        model.weight[:, 0, 1, 1] = 4  # This makes the steps of the other weights coarse.
    batches = list(torch.rand(6, *IMAGE) * (torch.arange(WIDTH) % 16 > 0).view(-1, 1, 1))
    program, best, nearest = lower_both_ways(model, batches, "int8")
    assert best > nearest + 3
    assert "Biases were corrected in 1 convolution" in str(program.report)


def test_a_tied_layer_is_smoothed_and_still_stored_once():
    forward = lambda m, ids: F.linear(m.norm(m.table(ids)), m.table.weight)
    model = Fn(forward, table=nn.Embedding(3000, WIDTH), norm=making_outliers(nn.RMSNorm(WIDTH)))
    with torch.no_grad():
        model.table.weight[:, UNEVEN > 1] /= 8
    program, best, nearest = lower_both_ways(model, list(torch.randint(3000, (5, 64))), "int8-dynamic")
    assert len(program.buffer) < 0.3 * model.table.weight.nbytes
    assert best > nearest + 3


def test_loops_whose_operands_have_the_same_names_are_measured_apart():
    model = Fn(lambda m, x: m.wide(m.narrow(x)[0])[0], narrow=nn.GRU(WIDTH, 32), wide=nn.GRU(32, 96)).eval()
    *seen, unseen = torch.randn(4, 20, 2, WIDTH)
    shapes = (({0: torch.export.Dim("steps", max=30)},),)
    program = lowerkit.lower(model, seen[0], dynamic_shapes=shapes, quantize="int8", calibration=seen)
    assert overall_sqnr(program(unseen), model(unseen)) > 25


def test_a_range_from_few_values_leaves_room_for_later_ones():
    batches = list(torch.randn(8, 1, WIDTH))
    model = nn.Linear(WIDTH, 2, bias=False).eval()
    loudest = max(batches, key=lambda x: model(x).abs().max())
    _, best, nearest = lower_both_ways(model, [*batches, 1.2 * loudest], "int8")
    assert best > 28 > 20 > nearest


def test_neither_a_scaled_weight_nor_its_rounded_floats_are_kept_and_its_layer_is_still_measured(monkeypatch):
    monkeypatch.setattr(lazy, "SMALLEST_LAZY", 0)
    results, quantize = [], quantizing.quantize
    monkeypatch.setattr(quantizing, "quantize", lambda *a, **k: results.append(quantize(*a, **k)) or results[-1])
    program, _, _ = lower_both_ways(gated(), list(torch.randn(4, *ROWS)), "int8-dynamic")
    quantized = {ir.identity(node): node for node in results[0].method.ops()}
    for op_id, layer in results[0].layers.items():
        assert all(isinstance(read_weight(node)[0], lazy.LazyTensor) for node in (layer.node, quantized[op_id]))
    assert all(25 < layer["sqnr_db"] < 60 for layer in facts(program)["layers"])

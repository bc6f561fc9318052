"""What calibration data buys: compensated rounding, even channels, corrected biases, and 8 bits where they pay."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lowerkit
from harness import Fn, ops_on, partitions
from lowerkit import Quantize, ir
from lowerkit.driver import quantizing
from lowerkit.ir.evaluate import run
from lowerkit.quantize import draft, flow, gptq, judge
from lowerkit.quantize.accuracy import overall_sqnr
from lowerkit.quantize.measures import Sqnr
from lowerkit.quantize.weights import read_weight
from lowerkit.testing import assert_agrees

WIDTH = 64
# Two channels are outliers.
UNEVEN = torch.ones(WIDTH).index_fill(0, torch.tensor([3, 40]), 60)


def facts(program):
    return program.report.to_dict()["quantization"]["forward"]


def precisions(program):
    return [layer["precision"] for layer in facts(program)["layers"]]


def lower_both_ways(model, batches, mode, **options):
    """Return the program, its SQNR on a batch that it has not seen, and that with rounding to the nearest."""
    *seen, unseen = batches
    best = lowerkit.lower(model.eval(), seen[0], quantize=Quantize(mode, **options), calibration=seen)
    assert not best.report.to_dict()["verification"]["demoted"]
    settings = Quantize(mode, rounding="nearest", **options)
    nearest = lowerkit.lower(model, seen[0], quantize=settings, calibration=seen, verify=False)
    return best, overall_sqnr(best(unseen), model(unseen)), overall_sqnr(nearest(unseen), model(unseen))


def correlated_batches(count=6, rows=128):
    directions = torch.randn(6, WIDTH)
    return [torch.randn(rows, 6) @ directions + 0.2 * torch.randn(rows, WIDTH) for _ in range(count)]


def ignoring_outliers(layer):
    """Return the layer with small weights for the outlier channels, as training leaves them."""
    with torch.no_grad():
        layer.weight /= UNEVEN.view(-1, *[1] * (layer.weight.dim() - 2))
    return layer


def making_outliers(layer):
    with torch.no_grad():
        layer.weight *= UNEVEN.view(-1, *[1] * (layer.weight.dim() - 1))
    return layer


def linear():
    return nn.Linear(WIDTH, WIDTH)


def test_compensation_makes_int4_lose_less_in_the_same_size():
    program, best, nearest = lower_both_ways(linear(), correlated_batches(), "int4")
    assert precisions(program) == ["int4"]
    assert best > nearest + 5
    assert "compensated in 1 weight, on 5 batches" in str(program.report)


def test_the_layers_take_turns_with_the_same_result(monkeypatch):
    model, batches = nn.Sequential(linear(), nn.Tanh(), linear(), nn.Tanh(), linear()).eval(), correlated_batches()
    passes, gather = [], gptq._gather_moments
    monkeypatch.setattr(gptq, "_gather_moments", lambda *args: [passes.append(len(args[-1])), gather(*args)])
    at_once = lowerkit.lower(model, batches[0], quantize="int4", calibration=batches, verify=False)
    monkeypatch.setattr(gptq, "_LEAST_BYTES_FOR_MOMENTS", 0)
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


def branches(count, loud):
    """Return a sum of branches, of which one has most of the say."""
    gains = [30.0 if index == loud else 1.0 for index in range(count)]
    forward = lambda m, x: sum(fc(x).tanh() * gain for fc, gain in zip(m.fcs, gains, strict=True))
    return Fn(forward, fcs=nn.ModuleList(linear() for _ in range(count)))


@pytest.mark.parametrize("count", [12, 20], ids=["measured", "estimated"])
def test_8_bits_go_to_the_layer_that_gains_most(count):
    program, best, nearest = lower_both_ways(branches(count, loud=7), list(torch.randn(4, 64, WIDTH)), "int4")
    assert [place for place, one in enumerate(precisions(program)) if one != "int4"] == [7]
    assert best > nearest + 12


def test_a_layer_that_the_user_has_named_keeps_its_4_bits():
    batches = list(torch.randn(4, 64, WIDTH))
    program, _, _ = lower_both_ways(branches(12, loud=7), batches, "int4", overrides={"fcs.7": "int4"})
    assert precisions(program)[7] == "int4"


@pytest.mark.parametrize("mode", ["int8", "int8-dynamic", "int4"])
def test_estimated_harms_are_close_to_measured_ones(mode, monkeypatch):
    model = nn.Sequential(*(part for _ in range(5) for part in (linear(), nn.ReLU(), nn.LayerNorm(WIDTH)))).eval()
    batches, found = list(torch.randn(2, 200, WIDTH)), []

    def compare(chosen, job, annotator, most_growth):
        changes = [{op_id: precision} for op_id, precision in chosen.precisions.items()]
        for most_measured in (0, 99):
            monkeypatch.setattr(judge, "MOST_MEASURED", most_measured)
            one = judge.Judge(annotator, job.study, job.data.judged.batches)
            found.append(torch.tensor(one.find_harms(changes, chosen.precisions, Sqnr())))
        return {}, None

    monkeypatch.setattr(flow, "_raise_layers", compare)
    lowerkit.lower(model, batches[0], quantize=Quantize(mode, rounding="nearest"), calibration=batches, verify=False)
    estimated, measured = found
    assert not torch.equal(estimated, measured)
    torch.testing.assert_close(estimated, measured, rtol=0.4, atol=0)


def test_a_model_from_inference_mode_is_ranked_and_left_as_it_was():
    with torch.inference_mode():
        model, batches = branches(20, loud=7).eval(), list(torch.randn(4, 64, WIDTH))
        before = copy.deepcopy(model.state_dict())
        program = lowerkit.lower(model, batches[0], quantize="int4", calibration=batches, verify=False)
    assert precisions(program)[7] == "int8-dynamic"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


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
    before, smooth = copy.deepcopy(model.state_dict()), draft.smooth

    def run_after_smoothing(method, *args, **kwargs):
        smoothed = smooth(method, *args, **kwargs)
        results.extend(run(method, [batches[1]], {}))
        return smoothed

    monkeypatch.setattr(draft, "smooth", run_after_smoothing)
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


def with_loud_rows():
    """Return a model and batches in which a few rows are far larger than the others, so that no channel is to blame."""
    model = Fn(
        lambda m, x: m.b(m.norm(m.a(x))), a=nn.Linear(WIDTH, WIDTH, bias=False), norm=nn.LayerNorm(WIDTH), b=linear()
    )
    return model, list(torch.randn(4, 50, WIDTH) * torch.ones(50, 1).index_fill(0, torch.tensor(0), 40))


def test_static_int8_gives_a_range_for_each_row_to_only_the_layer_that_needs_it():
    program, best, nearest = lower_both_ways(*with_loud_rows(), "int8")
    assert precisions(program) == ["int8-dynamic", "int8"]
    assert "each row gets its own" in str(program.report)
    assert best > 30 > 15 > nearest


@pytest.mark.parametrize("pattern", ["a", "*"])
def test_a_layer_that_the_user_has_named_stays_static(pattern):
    model, batches = with_loud_rows()
    settings = Quantize("int8", overrides={pattern: "int8"})
    program = lowerkit.lower(model.eval(), batches[0], quantize=settings, calibration=batches, verify=False)
    assert precisions(program) == ["int8", "int8"]


def test_a_bound_tries_a_range_for_each_row_before_float():
    model, batches = with_loud_rows()
    program = lowerkit.lower(model.eval(), batches[0], quantize=Quantize("int8", min_sqnr=28), calibration=batches)
    assert precisions(program) == ["int8-dynamic", "int8"]


class Padded(nn.Module):
    """What it gives for padding is as sensitive as can be."""

    def __init__(self):
        super().__init__()
        self.fc = linear()

    def forward(self, x, attention_mask):
        y = self.fc(x)
        return torch.where(attention_mask.unsqueeze(-1) != 0, y, 3 * (y * 50).sin())


def test_padding_is_not_judged():
    inputs = torch.randn(2, 6, WIDTH), (torch.arange(6) < 3).long().repeat(2, 1)
    program = lowerkit.lower(Padded().eval(), inputs, quantize=Quantize("int8-dynamic", min_sqnr=35))
    assert precisions(program) == ["int8-dynamic"]
    assert facts(program)["sqnr_db"]["output"] > 35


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


def test_a_scaled_weight_is_rounded_in_place_and_its_layer_is_still_measured(monkeypatch):
    results, quantize = [], quantizing.quantize
    monkeypatch.setattr(quantizing, "quantize", lambda *a, **k: results.append(quantize(*a, **k)) or results[-1])
    program, _, _ = lower_both_ways(gated(), list(torch.randn(4, *ROWS)), "int8-dynamic")
    quantized = {ir.identity(node): node for node in results[0].method.ops()}
    for op_id, layer in results[0].layers.items():
        assert read_weight(layer.node)[0] is read_weight(quantized[op_id])[0]
    assert all(25 < layer["sqnr_db"] < 60 for layer in facts(program)["layers"])

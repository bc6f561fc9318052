"""What quantization loses is kept within the user's bound, or told: in small values too, and from bad calibration."""

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, ops_on, partitions
from lowerkit import LowerkitError, LowerkitWarning, Quantize
from lowerkit.quantize.metrics.loss import overall_sqnr
from quantized import facts

IMAGES = list(torch.randn(4, 1, 3, 12, 12, generator=torch.Generator().manual_seed(0)))
ROWS = list(torch.randn(3, 4, 8, generator=torch.Generator().manual_seed(0)))


def in_float(program):
    return [layer["op"] for layer in facts(program)["layers"] if layer["precision"] == "float32"]


def detector():
    """Return a model whose output has four channels of boxes in pixels, and then four of scores."""

    def head(m, x):
        features = m.body(x).relu()
        return torch.cat([m.boxes(features), m.scores(features)], 1)

    model = Fn(head, body=nn.Conv2d(3, 8, 3), boxes=nn.Conv2d(8, 4, 1), scores=nn.Conv2d(8, 4, 1))
    with torch.no_grad():
        model.boxes.weight *= 2000
    return model.eval()


@pytest.mark.parametrize("backend", ["xnnpack", "nxp"])
def test_min_sqnr_keeps_in_float_only_the_cat_that_joins_boxes_and_scores(backend):
    model, x = detector(), IMAGES[0]
    program = lowerkit.lower(model, x, [backend], quantize=Quantize("int8", min_sqnr=25), calibration=IMAGES)
    assert in_float(program) == ["aten.cat.default"]
    assert ops_on(program, backend).count("convolution") == 3
    assert ("cat" in ops_on(program, "portable")) == (backend == "nxp")
    of_the_scores = overall_sqnr(program(x)[:, 4:], model(x)[:, 4:])
    assert of_the_scores >= 25
    assert facts(program)["sqnr_db"]["output"] <= of_the_scores + 0.01


@pytest.mark.parametrize("backend", ["xnnpack", "nxp"])
def test_very_different_ranges_are_joined_in_float(backend):
    model, x = detector(), IMAGES[0]
    program = lowerkit.lower(model, x, [backend], quantize="int8", calibration=IMAGES)
    assert ops_on(program, backend).count("convolution") == 3
    assert in_float(program) == ["aten.cat.default"]
    assert "times too coarse for one of its operands" in str(program.report)
    assert overall_sqnr(program(x)[:, 4:], model(x)[:, 4:]) > 30


def test_where_the_output_must_be_int8_the_join_is_warned_of_and_so_are_the_lost_scores():
    message = r"aten.cat.default .* joins tensors of very different ranges.*mostly noise.*themselves: aten.cat.default"
    settings = Quantize("int8", int8_outputs=True)
    with pytest.warns(LowerkitWarning, match=message):
        program = lowerkit.lower(detector(), IMAGES[0], ["nxp"], quantize=settings, calibration=IMAGES)
    assert facts(program)["sqnr_db"]["output"] < 3


def test_an_output_that_the_bound_keeps_in_float_cannot_be_int8():
    quantize = Quantize("int8", min_sqnr=25, int8_outputs=True)
    with pytest.raises(
        LowerkitError, match=r"aten.cat.default .* is in float: it has a higher precision to meet min_sqnr=25"
    ):
        lowerkit.lower(detector(), IMAGES[0], quantize=quantize, calibration=IMAGES)


def mixer_of_scores():
    model = Fn(lambda m, x: m.mix(m.head(x)), head=detector(), mix=nn.Conv2d(8, 2, 1))
    with torch.no_grad():
        model.mix.weight[:, :4] = 0
    return model.eval()


def test_a_cat_goes_to_float_together_with_a_layer_that_would_round_its_result_again():
    model, quantize = mixer_of_scores(), Quantize("int8", min_sqnr=25, rounding="nearest")
    program = lowerkit.lower(model, IMAGES[0], quantize=quantize, calibration=IMAGES, verify=False)
    assert in_float(program) == ["aten.cat.default", "aten.convolution.default"]
    assert overall_sqnr(program(IMAGES[0]), model(IMAGES[0])) >= 25


@pytest.mark.parametrize("backend", ["xnnpack", "nxp", "coreml"])
def test_the_operands_of_a_cat_are_smoothed_for_the_layer_that_reads_it(backend):
    model, x = mixer_of_scores(), torch.randn(IMAGES[0].shape)
    program = lowerkit.lower(model, IMAGES[0], [backend], quantize="int8", calibration=IMAGES)
    assert in_float(program) == []
    assert ops_on(program, backend).count("convolution") == 4
    assert len(partitions(program)) == 1
    assert overall_sqnr(program(x), model(x)) >= 22


def block_with_outliers():
    """Return a feed-forward block of a transformer, whose residual stream has an outlier channel."""
    model = Fn(
        lambda m, x: (lambda y: m.last(y + m.down(m.up(y).relu())))(m.first(x)),
        first=nn.LayerNorm(64),
        up=nn.Linear(64, 128),
        down=nn.Linear(128, 64),
        last=nn.LayerNorm(64),
    )
    with torch.no_grad():
        model.first.weight[5], model.last.weight[5] = 80, 0.01
        model.up.weight[:, 5] /= 80
        model.down.weight[5] *= 80
    return model.eval()


@pytest.mark.parametrize("backend", ["xnnpack", "nxp", "coreml"])
def test_each_backend_keeps_the_layers_of_a_block_with_outliers_in_static_int8(backend):
    model, (*seen, unseen) = block_with_outliers(), torch.randn(6, 64, 64)
    program = lowerkit.lower(model, seen[0], [backend], quantize="int8", calibration=seen)
    assert [one["precision"] for one in facts(program)["layers"] if one["weight_bytes"]] == ["int8", "int8"]
    assert sum(op in ("linear", "addmm") for op in ops_on(program, backend)) == 2
    assert len(partitions(program)) == 1
    assert overall_sqnr(program(unseen), model(unseen)) > 25
    settings = Quantize("int8", rounding="nearest")
    plain = lowerkit.lower(model, seen[0], [backend], quantize=settings, calibration=seen, verify=False)
    assert overall_sqnr(plain(unseen), model(unseen)) < 18


@pytest.mark.parametrize(("backend", "mode"), [("nxp", "int8"), ("coreml", "int8-dynamic")])
def test_auto_estimates_the_speed_of_a_simulated_backend(backend, mode):
    model, (*seen, unseen) = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 64)), torch.randn(9, 64, 256)
    program = lowerkit.lower(model.eval(), seen[0], [backend], quantize="auto", calibration=seen)
    assert [layer["precision"] for layer in facts(program)["layers"] if layer["weight_bytes"]] == [mode] * 2
    assert "by an estimate" in facts(program)["trials"][0]["outcome"]
    assert overall_sqnr(program(unseen), model(unseen)) > 25


def test_auto_needs_data_for_a_backend_with_only_static_int8():
    with pytest.raises(LowerkitError, match="'auto' needs calibration= here"):
        lowerkit.lower(detector(), IMAGES[0], ["nxp"], quantize="auto")


def test_a_mask_in_the_output_does_not_meet_the_bound_for_the_logits():
    model, x = (
        Fn(lambda m, x: m.fc(x).masked_fill(torch.arange(16) >= 12, -1e9), fc=nn.Linear(64, 16)),
        torch.randn(4, 64),
    )
    program = lowerkit.lower(model.eval(), x, quantize=Quantize("int4", min_sqnr=35))
    assert [layer["precision"] for layer in facts(program)["layers"]] == ["int8-dynamic"]
    assert 35 <= facts(program)["sqnr_db"]["output"] < 60


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, features, gate, keep, unused):
        return self.fc(features) * gate * keep


def calibrate(features, gates, mask=None):
    mask = torch.ones(4, 1, dtype=torch.int64) if mask is None else mask
    batches = [(x, gate, mask, torch.zeros(2)) for x, gate in zip(features, gates, strict=True)]
    return lowerkit.lower(Gated().eval(), batches[0], quantize="int8", calibration=iter(batches), verify=False)


@pytest.mark.parametrize(
    ("features", "gates", "named"),
    [
        ([torch.zeros(4, 8)] * 3, ROWS, "in 'features'\\."),
        (ROWS, [torch.ones(4, 8)] * 3, "in 'gate'\\."),
        ([torch.full((4, 8), x) for x in (0.5, 2.0, 7.0)], [torch.ones(1)] * 3, "in 'features' and 'gate'\\."),
    ],
    ids=["zeros", "ones in another input", "one value to a batch"],
)
def test_constant_calibration_data_is_warned_of(features, gates, named):
    with pytest.warns(LowerkitWarning, match=f"calibration.*{named}") as caught:
        program = calibrate(features, gates)
    assert facts(program)["warning"] == str(caught.pop(LowerkitWarning).message)
    assert "WARNING: the calibration data" in str(program.report)


@pytest.mark.parametrize(
    ("features", "gates", "mask"),
    [
        ([torch.zeros(4, 8)] * 17 + ROWS, ROWS[:1] * 20, None),
        (ROWS, [torch.tensor([x]) for x in (1.0, 2.0, 3.0)], None),
        (ROWS, ROWS, torch.ones(4, 1)),
    ],
    ids=["only the first batches are constant", "a number that varies", "a float mask of ones"],
)
def test_typical_calibration_data_is_not_warned_of(features, gates, mask):
    assert facts(calibrate(features, gates, mask))["warning"] == ""


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_core_ml_takes_recurrent_layers_convolutions_and_large_tables_in_integers(mode):
    forward = lambda m, ids: m.lstm(m.conv(m.table(ids).mT).mT)[0]
    model = Fn(forward, table=nn.Embedding(8200, 128), conv=nn.Conv1d(128, 128, 3), lstm=nn.LSTM(128, 128)).eval()
    *seen, unseen = torch.randint(8200, (5, 3, 12))
    program = lowerkit.lower(model, seen[0], ["coreml"], quantize=mode, calibration=seen)
    assert (in_float(program), len(partitions(program))) == ([], 1)
    assert len(program.buffer) < (0.3 if mode == "int8" else 0.18) * sum(x.nbytes for x in model.parameters())
    assert overall_sqnr(program(unseen), model(unseen)) > 14

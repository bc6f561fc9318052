"""Every form is right. Which is fastest is for the benchmark to show, so the clock is replaced here."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn, check, ops_on, partitions, raising, reasons, trained
from lowerkit.errors import DeviceError
from lowerkit.tuning import tuner
from lowerkit_xnnpack import layer_forms

TUNED = [lowerkit.backend("xnnpack", tune=True)]
CONVOLUTION_FORMS = ["direct", "im2col", "Winograd 2", "Winograd 4", "Winograd 2x2", "Winograd 4x4"]
pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def benchmarks(monkeypatch):
    """The last form wins by far, or the one that a test puts in `winner`."""

    class Benchmarks(list):
        winner = -1

        def __call__(self, device, ptes, *rest):
            self.append(len(ptes))
            winner = list(ptes)[self.winner % len(ptes)]
            return {name: 1.0 if name == winner else 3.0 for name in real(device, ptes, *rest)}

    real = tuner.find_costs
    monkeypatch.setattr(tuner, "find_costs", benchmarks := Benchmarks())
    return benchmarks


def chosen(program):
    return [one["chosen"] for one in program.report.to_dict()["tuning"]]


@pytest.mark.parametrize(("shape", "padding"), [((1, 16, 16, 16), 1), ((2, 16, 13, 18), 0), ((3, 16, 5, 21), (2, 1))])
@pytest.mark.parametrize(("winner", "form"), list(enumerate(CONVOLUTION_FORMS)))
def test_each_form_of_a_convolution_keeps_what_was_folded_into_it(benchmarks, winner, form, shape, padding):
    benchmarks.winner = winner
    model = trained(nn.Sequential(nn.Conv2d(16, 24, 3, padding=padding), nn.BatchNorm2d(24), nn.ReLU6()))
    assert chosen(check(model, shape, backends=TUNED, tolerance=2e-5)) == [form]


@pytest.mark.parametrize(("winner", "form"), [(2, "Winograd 2"), (3, "Winograd 4")])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(32, 48, 3, padding=1), (2, 32, 101)),
        (nn.Conv2d(16, 16, (3, 5), (1, 2), (0, 2), bias=False), (1, 16, 21, 19)),
        (nn.Conv2d(16, 16, 3, (2, 1), 1), (2, 16, 18, 15)),
    ],
    ids=["in one dim", "along the height", "along the width"],
)
def test_winograd_needs_only_one_dim_of_three_taps(benchmarks, winner, form, layer, shape):
    benchmarks.winner = winner
    assert chosen(check(layer, shape, backends=TUNED, tolerance=2e-5)) == [form]


@pytest.mark.parametrize(
    ("max_growth", "forms"),
    [(None, ["Winograd 4x4"] * 2), (2, ["Winograd 4x4", "Winograd 2"]), (1, ["direct"] * 2)],
)
def test_the_growth_of_the_weights_is_capped_and_spent_where_it_saves_most(monkeypatch, max_growth, forms):
    """Both layers save the same time, and the first has an eighth of the weights."""
    costs = dict(zip(CONVOLUTION_FORMS, [10.0, 11.0, 8.0, 7.0, 6.0, 5.0], strict=True))
    monkeypatch.setattr(tuner, "find_costs", lambda *_: costs)
    model = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.Conv2d(32, 128, 3, padding=1))
    backends = [lowerkit.backend("xnnpack", tune=True, max_growth=max_growth)]
    program = check(model, (1, 16, 16, 16), backends=backends)
    assert chosen(program) == forms
    assert len(program.buffer) < (max_growth or 4) * sum(x.nbytes for x in model.parameters()) + 40_000


def test_a_device_that_fails_stops_the_lowering(monkeypatch):
    monkeypatch.setattr(tuner, "find_costs", raising(DeviceError("lost the connection")))
    for model, shape in ((nn.Conv2d(16, 32, 3), (1, 16, 16, 16)), (nn.LayerNorm(256), (128, 256))):
        with pytest.raises(lowerkit.LowerkitError, match="lost the connection"):
            check(model, shape, backends=TUNED)


def test_im2col_takes_strides_dilation_and_a_dynamic_batch(benchmarks):
    model = nn.Conv2d(16, 32, (3, 2), (2, 3), (1, 0), (2, 1), bias=False)
    shapes = ({0: Dim("batch", max=4)},)
    program = check(model, (2, 16, 30, 31), more=[[(3, 16, 30, 31)]], dynamic_shapes=shapes, backends=TUNED)
    assert chosen(program) == ["im2col"]


def test_a_large_depthwise_convolution_may_stay_whole(benchmarks):
    assert chosen(check(nn.Conv2d(32, 32, 7, padding=3, groups=32), (1, 32, 24, 24), backends=TUNED)) == ["direct"]


@pytest.mark.parametrize(("winner", "forms"), [(1, ["by head", "fused"]), (2, ["by head and rows", "separate"])])
def test_attention_and_its_projections(benchmarks, winner, forms):
    def attend(m, x, mask):
        q, k, v = (layer(x).unflatten(-1, (2, 32)).transpose(1, 2) for layer in m.layers)
        return F.scaled_dot_product_attention(q, k, v, mask)

    benchmarks.winner = winner
    model = Fn(attend, layers=nn.ModuleList(nn.Linear(64, 64, bias=n != 1) for n in range(3)))
    program = check(model, (1, 300, 64), torch.rand(300, 300).triu(1) > 0.5, backends=TUNED)
    assert (chosen(program), len(partitions(program))) == (forms, 1)


def test_an_int8_layer_may_run_in_float(benchmarks):
    model, x = nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU()).eval(), torch.randn(1, 16, 16, 16)
    program = lowerkit.lower(model, x, TUNED, quantize="int8", calibration=[x])
    assert (chosen(program), ops_on(program, "portable")) == (["float"], [])


def test_an_op_may_go_to_its_portable_kernel(benchmarks):
    program = check(nn.LayerNorm(256), (128, 256), backends=TUNED)
    assert "native_layer_norm" in ops_on(program, "portable")
    assert any("portable kernel faster" in reason for reason in reasons(program, "xnnpack"))


def test_times_are_cached_by_shape_and_threads_and_the_report_tells_the_gain(benchmarks, empty_cache):
    model = nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1) for _ in range(3)))
    lowered = lambda backends: check(model, (1, 16, 16, 16), backends=backends)
    assert lowered(TUNED).buffer == lowered(TUNED).buffer
    assert benchmarks == [6]
    for file in (empty_cache / "tuning").iterdir():
        file.write_text("{")
    assert "on 1 thread: 3 of 3 ops took another form, which timed alone saves 6 ms" in str(lowered(TUNED).report)
    lowered([lowerkit.backend("xnnpack", tune=True, threads=2)])
    assert benchmarks == [6] * 3


@pytest.mark.parametrize("damaged", [b"\xff\0", b"[1]", b'{"direct": NaN}', b'{"direct": 1.0, "im2col": -1.0}'])
def test_damaged_times_are_measured_again(benchmarks, empty_cache, damaged):
    lowered = lambda: check(nn.Conv2d(16, 16, 3, padding=1), (1, 16, 16, 16), backends=TUNED)
    first = chosen(lowered())
    [entry] = (empty_cache / "tuning").iterdir()
    entry.write_bytes(damaged)
    assert (chosen(lowered()), benchmarks) == (first, [6, 6])


def test_a_form_that_is_wrong_is_never_chosen(benchmarks, monkeypatch):
    real = layer_forms.winograd
    monkeypatch.setattr(layer_forms, "winograd", lambda *arguments: real(*arguments) * 1.001)
    [choice] = check(nn.Conv2d(16, 32, 3), (1, 16, 16, 16), backends=TUNED).report.to_dict()["tuning"]
    assert list(choice["ms"]) == CONVOLUTION_FORMS[:4]


@pytest.mark.parametrize("options", [{"tune": "yes"}, {"threads": 0}, {"max_growth": 0.5, "tune": True}])
def test_a_bad_option_is_named(options):
    with pytest.raises(lowerkit.LowerkitError, match=f"{next(iter(options))} must be"):
        lowerkit.lower(nn.ReLU(), torch.ones(1), [lowerkit.backend("xnnpack", **options)])

"""`quantize="fp16"`. What float16 costs in accuracy shows only on Arm, so those tests use an emulated core."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn, check, ops_on, trained
from lowerkit import Quantize
from lowerkit.quantize.metrics.loss import overall_sqnr
from lowerkit.testing.apps import run_as_apps

A53, A76 = "emulated:cortex-a53", "emulated:cortex-a76"
on_arm = pytest.mark.usefixtures("emulator")


def attend(m, x, mask=None):
    q, k, v = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in m.qkv)
    return m.norm(x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


def attention():
    return trained(Fn(attend, qkv=nn.ModuleList(nn.Linear(32, 32) for _ in "qkv"), norm=nn.LayerNorm(32)))


def convolutions():
    first = [nn.Conv2d(56, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU6()]
    return trained(
        nn.Sequential(*first, nn.Conv2d(16, 16, 3, groups=16), nn.Hardswish(), nn.ConvTranspose2d(16, 8, 2, 2))
    )


def recurrent(kind):
    return Fn(lambda m, x: m.layer(x)[0], layer=kind(64, 64, batch_first=True)).eval()


MODELS = {
    "a long product": (lambda: nn.Sequential(nn.Linear(2000, 64), nn.GELU(), nn.Linear(64, 32)), (8, 2000)),
    "convolutions": (convolutions, (1, 56, 8, 8)),
    "attention": (attention, (1, 48, 32)),
    "a product of two inputs": (lambda: Fn(lambda x: x[:, :8] @ x[:, 8:].mT), (2, 24, 900)),
    "lstm": (lambda: recurrent(nn.LSTM), (1, 12, 64)),
    "gru": (lambda: recurrent(nn.GRU), (1, 4, 64)),
}


def facts(program):
    return program.report.to_dict()["quantization"]["forward"]


def precisions(program):
    return {layer["module"]: layer["precision"] for layer in facts(program)["layers"]}


def sqnr_on(device, program, model, *inputs):
    return min(overall_sqnr(results[0], model(*inputs)) for _, results in run_as_apps(program, [inputs], device))


def kernels(program, *inputs):
    return " ".join(program.profile(*inputs, device=A76).to_dict()["delegate_kernels"])


@pytest.mark.parametrize("mode", ["fp16", "FP16", "float16"])
def test_inputs_and_outputs_stay_float32_and_the_weights_take_half_the_bytes(mode):
    model = nn.Sequential(nn.Embedding(1000, 128), nn.Linear(128, 1024), nn.ReLU(), nn.Linear(1024, 128))
    program = check(model, torch.arange(9), backends=["xnnpack"], quantize=mode, tolerance=2e-3, verify=True)
    assert precisions(program) == dict.fromkeys("013", "fp16") and ops_on(program, "portable") == ["embedding"]
    assert len(program.buffer) < 0.51 * sum(weight.nbytes for weight in model.parameters())
    assert model[1].weight.dtype == torch.float32 and "estimate for Arm" in str(program.report)


@on_arm
@pytest.mark.parametrize("name", MODELS)
def test_the_hosts_estimate_is_a_little_under_what_arm_gives(name):
    build, shape = MODELS[name]
    model, x = build().eval(), torch.randn(shape)
    program = lowerkit.lower(model, x, quantize="fp16")
    assert set(precisions(program).values()) == {"fp16"} and not ops_on(program, "portable")
    assert "F32) GEMM" not in kernels(program, x).replace("Fully Connected (NC, F32) GEMM", "", name == "attention")
    on_arm = sqnr_on(A76, program, model, x)
    assert on_arm - 8 < facts(program)["sqnr_db"]["output"] < on_arm < sqnr_on(A53, program, model, x)


@on_arm
def test_on_arm_the_report_has_what_was_measured():
    model, x = nn.Linear(300, 40), torch.randn(8, 300)
    program = lowerkit.lower(model, x, quantize="fp16", device=A76)
    assert facts(program)["sqnr_db"]["output"] == pytest.approx(sqnr_on(A76, program, model, x))
    assert "estimate" not in str(program.report) and not program.report.to_dict()["verification"]["widened"]


@on_arm
def test_a_bound_that_the_host_finds_holds_on_arm_for_other_inputs():
    model = nn.Sequential(nn.Linear(16, 400), nn.Linear(400, 16), nn.Linear(16, 64))
    program = lowerkit.lower(model, torch.randn(32, 16), quantize=Quantize("fp16", min_sqnr=55))
    assert precisions(program) == {"0": "fp16", "1": "float32", "2": "fp16"}
    assert sqnr_on(A76, program, model, torch.randn(32, 16)) > 55


@on_arm
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_long_sum_errs_no_more_than_a_short_one(dtype):
    def measure(channels):
        model, x = nn.Conv2d(channels, 32, 3).to(dtype), torch.randn(1, channels, 5, 5).to(dtype)
        program = lowerkit.lower(model, x, quantize="fp16" if dtype == torch.float32 else None, verify=False)
        return sqnr_on(A76, program, model, x)

    assert measure(512) > measure(40) - 1.5


@on_arm
def test_tiny_values_are_not_lost_in_a_long_attention():
    model = Fn(lambda q, v: F.scaled_dot_product_attention(q, q, v))
    q, v = torch.randn(1, 1, 300, 8) / 4, torch.rand(1, 1, 300, 8) / 100
    program = lowerkit.lower(model, (q, v), quantize="fp16", verify=False)
    assert precisions(program) == {"": "fp16"} and sqnr_on(A76, program, model, q, v) > 45


@on_arm
@pytest.mark.parametrize("left_out", [None, -torch.inf, torch.finfo(torch.float32).min])
def test_a_mask_of_any_size_works(left_out):
    seen = torch.rand(12, 12) > 0.4
    seen[3] = False
    mask = seen if left_out is None else torch.zeros(12, 12).masked_fill(~seen, left_out)
    program = check(attention(), (1, 12, 32), mask, backends=["xnnpack"], quantize="fp16", tolerance=3e-3, device=A76)
    assert set(precisions(program).values()) == {"fp16"}


@on_arm
def test_a_model_in_float16_pads_with_its_value_on_a_core_without_float16():
    program = check(
        lambda x: F.pad(x * x, (1, 2), value=1.5) * x.sum(), torch.randn(3, 4).half(), backends=["xnnpack"], device=A53
    )
    assert not ops_on(program, "portable")


@pytest.mark.parametrize("factor", [1e5, 1e-6], ids=["overflow", "underflow"])
def test_a_layer_whose_values_float16_cannot_hold_stays_in_float32(factor):
    model = Fn(
        lambda m, x, gain: m.b(F.layer_norm(m.a(x * gain), [8], eps=0)), a=nn.Linear(8, 8, False), b=nn.Linear(8, 8)
    )
    inputs = torch.randn(4, 8), torch.tensor(factor)
    program = check(model, *inputs, backends=["xnnpack"], quantize="fp16", tolerance=3e-3)
    assert precisions(program) == {"a": "float32", "b": "fp16"}


def test_the_analysis_keeps_what_the_example_does_not_show_in_float32():
    model = Fn(lambda m, x: (m.fc(x).square().sum(-1) + 1e-10).log(), fc=nn.Linear(8, 8, bias=False))
    program = check(model, (4, 8), more=[[torch.zeros(4, 8)]], backends=["xnnpack"], quantize="fp16", tolerance=3e-3)
    assert precisions(program) == {"fc": "fp16"} and "lose the epsilon" in str(program.report)


def test_it_mixes_with_other_modes_and_with_skip():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3)))
    settings = Quantize("fp16", overrides={"1": "int8-dynamic"}, skip="2")
    program = check(model, (4, 256), backends=["xnnpack"], quantize=settings, tolerance=2e-2, verify=True)
    assert precisions(program) == {"0": "fp16", "1": "int8-dynamic", "2": "float32"}
    assert len(program.buffer) == pytest.approx(256 * 256 * (2 + 1 + 4), rel=0.03)


def test_a_sum_of_dynamic_length_stays_in_float32_and_the_report_says_so():
    shapes = (({1: Dim("length", max=600)},),)
    options = {"dynamic_shapes": shapes, "more": [[(1, 600, 32)]], "quantize": "fp16", "tolerance": 3e-3}
    assert "cannot be cut into shorter" in str(check(attention(), (1, 9, 32), backends=["xnnpack"], **options).report)


@on_arm
def test_a_long_recurrence_keeps_its_weights_where_they_are_packed_once():
    model, x = Fn(lambda m, x: m.layer(x)[0], layer=nn.LSTM(8, 512)).eval(), torch.randn(12, 1, 8)
    program = lowerkit.lower(model, x, quantize="fp16")
    assert program.profile(x, device=A76).to_dict()["peak_memory_bytes"] < 2 * model.layer.weight_hh_l0.nbytes
    assert set(precisions(program).values()) == {"fp16"} and "stores its weights in float32" in str(program.report)


def test_the_portable_kernels_have_no_such_mode():
    with pytest.raises(lowerkit.LowerkitError, match="no backend can run quantize='fp16'"):
        lowerkit.lower(nn.Linear(4, 4), torch.ones(4), [], quantize="fp16")


def test_the_search_can_run_a_graph_that_divides_by_a_fraction_of_a_size():
    model = Fn(lambda m, x: m.fc(x) / ((x.shape[0] - 1) / 2), fc=nn.Linear(8, 8))
    options = {"dynamic_shapes": (({0: Dim("rows", min=2, max=9)},),), "more": [[(7, 8)]], "tolerance": 3e-3}
    assert precisions(check(model, (4, 8), backends=["xnnpack"], quantize="fp16", **options)) == {"fc": "fp16"}

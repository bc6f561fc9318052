"""Quantization through XNNPACK: which kernels run, what the file holds, and what is lost."""

import io
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lowerkit
from harness import Fn, ops_on, partitions, trained
from lowerkit import LowerkitError, Quantize
from lowerkit.testing import assert_agrees
from lowerkit_xnnpack import serialize
from lowerkit_xnnpack.fuse import WEIGHTED

IMAGE, ROWS = (2, 4, 8, 8), (6, 64)


@pytest.fixture
def kernels(monkeypatch):
    """What is written, as "Conv2d:int8", apart from moves."""
    found, write = [], serialize._xnode

    def noting(node, ids):
        weight = node.inputs[1].dtype if node.kind in WEIGHTED and node.dtype == torch.float32 else node.dtype
        name = {torch.uint8: "int4"}.get(weight, str(weight).removeprefix("torch."))
        found.extend([f"{node.kind}:{name}"] * (not node.kind.startswith(("Static", "Concatenate"))))
        return write(node, ids)

    monkeypatch.setattr(serialize, "_xnode", noting)
    return found


def lower(model, shape=ROWS, quantize="int8", **options):
    x = torch.randn(shape) if isinstance(shape, tuple) else shape
    program = lowerkit.lower(model.eval(), x, quantize=quantize, **{"calibration": [x], **options})
    return program, x


def facts(program):
    return program.report.to_dict()["quantization"]["forward"]


def precisions(program):
    return [layer["precision"] for layer in facts(program)["layers"]]


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))


def convs(between, channels=4):
    return Fn(lambda m, x: m.b(between(m.a(x))), a=nn.Conv2d(4, 4, 3, padding=1), b=nn.Conv2d(channels, 3, 1))


STATIC = {
    "norm and activation": (
        lambda: trained(nn.Sequential(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.ReLU6())),
        "Conv2d",
    ),
    "transposed with a norm": (
        lambda: trained(nn.Sequential(nn.ConvTranspose2d(4, 6, 2, 2, groups=2), nn.BatchNorm2d(6))),
        "ConvTranspose2d",
    ),
    "conv1d": (lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 4, 4, padding="same"), nn.ReLU()), "Conv2d"),
    "residual": (
        lambda: Fn(lambda m, x: (m.b(m.a(x)) + x).relu(), a=nn.Conv2d(4, 4, 1), b=nn.Conv2d(4, 4, 1)),
        "Conv2d Conv2d Add",
    ),
    "product": (lambda: convs(lambda y: y * y[:, :1]), "Conv2d Multiply Conv2d"),
    "max pool": (lambda: convs(lambda y: F.max_pool2d(y, 3, 2, ceil_mode=True)), "Conv2d MaxPooling2d Conv2d"),
    "mean": (lambda: convs(lambda y: y.mean((2, 3), keepdim=True)), "Conv2d GlobalAvgPooling2d Conv2d"),
    "table": (lambda: convs(F.hardswish), "Conv2d Hardswish Conv2d"),
    "SiLU": (lambda: convs(F.silu), "Conv2d Sigmoid Multiply Conv2d"),
    "moves": (
        lambda: convs(lambda y: F.pad(torch.cat(y.transpose(2, 3).split(2, 1)[::-1], 1)[..., ::2], (1, 1), value=3.0)),
        "Conv2d Conv2d",
    ),
    "linear": (
        lambda: nn.Sequential(nn.Linear(8, 8), nn.Flatten(), nn.Linear(256, 3)),
        "FullyConnected FullyConnected",
    ),
}


@pytest.mark.parametrize("name", STATIC)
def test_static_int8_runs_in_integer_kernels_from_end_to_end(kernels, name):
    make, expected = STATIC[name]
    program, _ = lower(make(), IMAGE)
    assert kernels == ["Convert:int8", *(f"{kind}:int8" for kind in expected.split()), "Convert:float32"]
    assert (len(partitions(program)), ops_on(program, "portable")) == (1, [])
    assert facts(program)["sqnr_db"]["output"] > 22


@pytest.mark.parametrize(("low", "high"), [(-30, 0.5), (-3, 200)])
def test_the_table_in_a_silu_errs_by_less_than_half_a_step_of_its_input(kernels, low, high):
    model = Fn(lambda m, x: (y := m.layer(x), F.silu(y)), layer=nn.Linear(1, 1, bias=False))
    nn.init.ones_(model.layer.weight)
    program, x = lower(model, torch.linspace(low, high, 256)[:, None], Quantize("int8", overrides={"*": "int8"}))
    rounded, result = program(x)
    assert "Sigmoid:int8" in kernels
    assert (result - F.silu(rounded)).abs().max() < (high - low) / 255 / 2


@pytest.mark.parametrize(
    ("mode", "kernel", "share", "sqnr"), [("int8-dynamic", "int8", 0.27, 38), ("int4", "int4", 0.16, 17)]
)
def test_weights_are_stored_small_and_rows_are_rounded_once(kernels, mode, kernel, share, sqnr):
    model = Fn(lambda m, x: m.a(x) * m.b(x), a=nn.Linear(512, 512), b=nn.Linear(512, 512))
    program, _ = lower(model, (2, 5, 512), mode, dynamic_shapes=(({0: Dim("b", max=3), 1: Dim("n", max=9)},),))
    assert sorted(kernels) == [f"FullyConnected:{kernel}"] * 2 + ["Multiply:float32", "RoundRows:float32"]
    assert len(program.buffer) < share * 2 * model.a.weight.nbytes
    assert facts(program)["sqnr_db"]["output"] > sqnr


@pytest.mark.parametrize("mode", ["int8", "int8-dynamic", "int4"])
def test_a_tied_table_is_int8_and_stored_once(mode):
    model = Fn(lambda m, ids: F.linear(m.table(ids * 2 + 1).tanh(), m.table.weight), table=nn.Embedding(500, 256))
    program, _ = lower(model, torch.randint(200, (2, 5)), mode)
    assert len(program.buffer) < 0.28 * model.table.weight.nbytes


def test_a_mask_is_never_quantized(kernels):
    model, inputs = (
        Fn(lambda m, x, mask: (m.fc(x) + mask).softmax(-1), fc=nn.Linear(64, 6)),
        (torch.randn(ROWS), torch.full((6, 6), -torch.inf).triu(1)),
    )
    program = lowerkit.lower(model, inputs, quantize="int8", calibration=[inputs])
    assert "Add:float32" in kernels
    assert_agrees(program(*inputs), model(*inputs), 0.02)


def pruned():
    layer = nn.Linear(64, 4)
    with torch.no_grad():
        layer.weight[1], layer.weight[2], layer.bias[1:3] = 0, 1e-12, 2
    return layer


def dead():
    model = mlp()
    nn.init.constant_(model[0].bias, -99)
    return model


@pytest.mark.parametrize("make", [pruned, dead])
def test_dead_channels_and_zero_ranges_stay_in_integer_kernels(kernels, make):
    model = make()
    program, x = lower(model)
    assert "FullyConnected:float32" not in kernels
    assert_agrees(program(x), model(x), 0.03)


def test_scales_that_a_kernel_cannot_take_are_computed_in_float(kernels):
    model = Fn(lambda m, x: m.a(x * 1e4) + m.b(x * 1e-3), a=nn.Linear(64, 4), b=nn.Linear(64, 4, bias=False))
    program, x = lower(model)
    assert "Add:float32" in kernels
    assert_agrees(program(x), model(x), 0.03)


def test_int8_crosses_the_border_between_partitions():
    program, _ = lower(Fn(lambda m, x: m.b(y := m.a(x)) + m.b(y.erf()) + y, a=nn.Linear(64, 64), b=nn.Linear(64, 64)))
    assert ops_on(program, "portable") == ["erf"]
    assert facts(program)["sqnr_db"]["output"] > 30


def test_state_branches_and_methods_work_quantized():
    def step(m, x):
        return m.total.add_(torch.cond(x.sum() > 0, lambda: m.a(x), lambda: m.b(x))) * 1

    total, x = nn.Buffer(torch.zeros(6, 4)), torch.rand(ROWS)
    model = Fn(step, a=nn.Linear(64, 4), b=nn.Linear(64, 4), total=total)
    methods = {
        "step": lowerkit.Method(model, x),
        "read": lowerkit.Method(Fn(lambda m: m.total * 2, total=total), (), quantize=False),
    }
    program = lowerkit.lower(methods, quantize="int8", calibration=iter([x]))
    layers = program.report.to_dict()["quantization"]["step"]["layers"]
    assert [(one["precision"], "never reached" in one["reason"]) for one in layers] == [
        ("int8", False),
        ("float32", True),
    ]
    assert_agrees([program["step"](x), program["step"](-x), program["read"]()], [model(x), model(-x), total * 2], 0.03)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (Quantize("INT8", skip="4"), "int8 int8 float32"),
        (Quantize("int8", skip=[nn.Linear]), "float32 float32 float32"),
        (Quantize("int4", overrides={"[02]": "int8_dynamic", "0": "float32"}), "float32 int8-dynamic int4"),
        (Quantize("int8-dynamic", overrides={"aten.linear": "int8"}, skip=["2"]), "int8 float32 int8"),
        (Quantize("int4", group_size=128), "int8-dynamic int8-dynamic int8-dynamic"),
    ],
)
def test_precision_by_layer(settings, expected):
    program, _ = lower(mlp(), quantize=settings)
    assert precisions(program) == expected.split()
    assert all(layer["reason"] for layer in facts(program)["layers"])


def test_a_layer_that_is_off_the_backend_stays_in_float():
    program, _ = lower(mlp(), backends=[lowerkit.backend("xnnpack", skip="2")])
    assert precisions(program) == ["int8", "float32", "int8"]
    assert ops_on(program, "portable") == ["mm", "add"]


def test_int8_inputs_and_outputs(kernels):
    model = mlp()
    program, x = lower(model, quantize=Quantize("int8", int8_inputs=True, int8_outputs=True))
    method = program.report.to_dict()["methods"]["forward"]
    [taken], [returned] = method["inputs"], method["outputs"]
    result = program((x / taken["scale"] + taken["zero_point"]).round().to(torch.int8))
    assert (kernels, result.dtype) == (["FullyConnected:int8"] * 3, torch.int8)
    assert_agrees((result.float() - returned["zero_point"]) * returned["scale"], model(x), 0.05)


def with_an_outlier():
    """One channel of the middle layer's input is huge, and that layer ignores it."""
    model = Fn(
        lambda m, x: m.c(m.b(m.a(x).tanh() * m.gain).tanh()),
        a=nn.Linear(64, 64),
        b=nn.Linear(64, 64),
        c=nn.Linear(64, 8),
        gain=nn.Buffer(torch.ones(64)),
    )
    with torch.no_grad():
        model.gain[0], model.b.weight[:, 0] = 2000, 0
    return model


def test_a_useless_result_is_warned_of_with_its_cause():
    with pytest.warns(lowerkit.LowerkitWarning, match=r"mostly noise.*themselves: aten.linear.default in b "):
        program, _ = lower(with_an_outlier())
    assert "WARNING" in "".join(str(program.report).splitlines()[:10])


def test_min_sqnr_raises_only_the_layer_at_fault():
    program, _ = lower(with_an_outlier(), quantize=Quantize("int8", min_sqnr=25))
    assert precisions(program) == ["int8", "float32", "int8"]
    assert "min_sqnr=25" in facts(program)["layers"][1]["reason"]
    assert facts(program)["sqnr_db"]["output"] >= 25


def test_int4_layers_go_to_eight_bits_first():
    program, _ = lower(mlp(), quantize=Quantize("int4", min_sqnr=32))
    assert "int8-dynamic" in precisions(program)
    assert "float32" not in precisions(program)


def test_the_users_own_metric():
    model, held_out = with_an_outlier(), torch.randn(ROWS)

    def closeness(quantized):
        return -(quantized(held_out) - model(held_out)).abs().mean()

    program, _ = lower(model, quantize=Quantize("int8-dynamic", metric=closeness, min_metric=-0.01))
    assert precisions(program) == ["int8-dynamic", "float32", "int8-dynamic"]
    with pytest.raises(LowerkitError, match="min_metric=1 cannot be met"):
        lower(model, quantize=Quantize("int8", metric=closeness, min_metric=1))


def test_calibration_is_read_once_from_any_iterable():
    model, data = mlp(), torch.cat([torch.randn(ROWS), torch.randn(12, 64) / 9])
    forms = [list(data.split(6)), ({"input": x} for x in data.split(6)), DataLoader(TensorDataset(data), batch_size=6)]
    assert len({lower(model, data[-6:], calibration=form, verify=False)[0].buffer for form in forms}) == 1


def test_calibration_shows_progress_on_a_terminal(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "__stderr__", terminal)
    lower(mlp(), verify=False)
    assert "Calibrating" in terminal.getvalue()


X = torch.randn(ROWS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": None}, "needs calibration"),
        ({"calibration": iter([])}, "calibration is empty"),
        ({"calibration": X}, "iterable of batches"),
        ({"calibration": [X, X[:2]]}, r"batch 1 does not fit.*\[2, 64\]"),
        ({"calibration": [X, {"other": X}]}, "batch 1 does not fit"),
        ({"calibration": [X, X, X / 0 * 0]}, "batch 2 is not finite"),
        ({"calibration": [X, -X.abs() / 0]}, "batch 1 is not finite"),
        ({"quantize": "itn8"}, "The modes: int8, w8a16, int8-dynamic, int4"),
        ({"quantize": Quantize("int8", skip="head")}, "skip='head' matches no"),
        ({"quantize": Quantize("int8", overrides={nn.Conv2d: "int4"})}, "overrides='Conv2d' matches no"),
        ({"backends": []}, "no backend can run quantize='int8'"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(LowerkitError, match=message):
        lower(mlp(), **options)


def by_pt2e(model, x, **config):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
    from torchao.quantization.pt2e import move_exported_model_to_eval
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

    quantizer = stock.XNNPACKQuantizer().set_global(stock.get_symmetric_quantization_config(**config))
    observed = (prepare_qat_pt2e if config.get("is_qat") else prepare_pt2e)(
        torch.export.export(model, (x,)).module(), quantizer
    )
    observed(x)
    return move_exported_model_to_eval(convert_pt2e(observed))


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [{"is_per_channel": True}, {"is_per_channel": False}, pytest.param({"is_qat": True}, marks=pytest.mark.long)],
    ids=str,
)
def test_a_model_quantized_by_pt2e_lowers_as_it_is(kernels, config):
    layers = nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(216, 5)
    x = torch.randn(IMAGE)
    program = lowerkit.lower(by_pt2e(trained(nn.Sequential(*layers)), x, **config), x)
    assert {"Conv2d:int8", "FullyConnected:int8"} <= set(kernels)
    assert ops_on(program, "portable") == []


def test_a_model_quantized_dynamically_by_pt2e(kernels):
    lowerkit.lower(by_pt2e(mlp().eval(), X, is_per_channel=True, is_dynamic=True), X)
    assert kernels == ["RoundRows:float32", "FullyConnected:int8"] * 3


@pytest.mark.parametrize("backends", [["xnnpack"], []])
def test_a_slice_between_different_zero_points_is_requantized(backends):
    ops = torch.ops.quantized_decomposed

    def through(x, scale, zero):
        return ops.dequantize_per_tensor(
            ops.quantize_per_tensor(x, scale, zero, -128, 127, torch.int8), scale, zero, -128, 127, torch.int8
        )

    model = Fn(lambda x: through(through(x, 0.03, 5)[:, 2:9], 0.017, -40))
    program = lowerkit.lower(model, X, backends, verify=False)
    assert len(partitions(program)) == len(backends)
    assert_agrees(program(X), model(X), 0.005)


@pytest.mark.parametrize(
    ("config", "kernel"),
    [
        ("Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=PerGroup(32))", "int4"),
        ("IntxWeightOnlyConfig(weight_dtype=torch.int8, granularity=PerAxis(0))", "int8"),
        ("Int8WeightOnlyConfig()", "int8"),
        ("Int8DynamicActivationInt8WeightConfig()", "int8"),
    ],
)
def test_a_model_quantized_by_torchao_lowers_as_it_is(kernels, config, kernel):
    from torchao import quantization

    model = mlp().eval()
    quantization.quantize_(model, eval(config, {**vars(quantization), "torch": torch}))
    lowerkit.lower(model, X)
    assert [one for one in kernels if "Connected" in one] == [f"FullyConnected:{kernel}"] * 3


def test_a_dim_added_between_int8_tensors_of_dynamic_shape():
    model, shapes = (
        Fn(lambda m, x: m.fc(x).unsqueeze(1), fc=nn.Linear(3, 3)),
        (({0: Dim("a", max=5), 1: Dim("b", max=5)},),),
    )
    program, x = lower(model, (4, 4, 3), dynamic_shapes=shapes)
    assert_agrees(program(x[:2, :3]), model(x[:2, :3]), 0.03)

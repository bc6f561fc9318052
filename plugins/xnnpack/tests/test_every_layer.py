"""Each kind of weight is quantized, or else the report says why it is not."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn, ops_on, partitions, trained
from lowerkit import Quantize
from lowerkit.quantize.metrics.loss import overall_sqnr

# For each mode, this has the largest share of the float size and the least SQNR.
MODES = {"int8-dynamic": (0.33, 32), "int4": (0.22, 16)}


def lower(model, x, mode, **options):
    program = lowerkit.lower(model.eval(), x, quantize=mode, **options)
    assert not program.report.to_dict()["verification"]["demoted"]
    return program


def layers(program):
    return program.report.to_dict()["quantization"]["forward"]["layers"]


def share_of_float_size(program, model):
    return len(program.buffer) / sum(weight.nbytes for weight in model.parameters())


def first(result):
    return result[0] if isinstance(result, tuple) else result


RECURRENT = {
    "lstm": lambda: nn.LSTM(256, 256, batch_first=True),
    "gru both ways": lambda: nn.GRU(256, 256, bidirectional=True),
    "two layers without bias": lambda: nn.RNN(256, 512, 2, bias=False),
    "projection": lambda: nn.LSTM(256, 256, proj_size=128),
}
CONVOLUTIONS = {
    "1x1": (lambda: nn.Conv2d(256, 512, 1), (2, 256, 5, 6)),
    "1x1 with a stride and a norm": (
        lambda: trained(
            nn.Sequential(nn.Conv2d(256, 512, 1, 2, padding=1, bias=False), nn.BatchNorm2d(512), nn.ReLU())
        ),
        (1, 256, 5, 6),
    ),
    "1D": (lambda: nn.Conv1d(128, 512, 3, padding=1), (2, 128, 9)),
    "1D with a stride and gaps": (lambda: nn.Conv1d(64, 512, 4, stride=3, dilation=2, padding=2), (1, 64, 21)),
}
EXPERTS = {
    "bmm": (lambda m, x: torch.bmm(x, m.experts), (4, 3, 256)),
    "shared rows": (lambda m, x: x @ m.experts, (3, 256)),
    "broadcast": (lambda m, x: x @ m.experts, (2, 1, 3, 256)),
    "einsum": (lambda m, x: torch.einsum("etd,edh->eth", x, m.experts), (4, 3, 256)),
}


def assert_wholly_quantized(model, shape, mode):
    x, (share, sqnr) = torch.randn(shape), MODES[mode]
    program = lower(model, x, mode)
    assert {layer["precision"] for layer in layers(program)} == {mode}
    assert (len(partitions(program)), ops_on(program, "portable")) == (1, [])
    assert share_of_float_size(program, model) < share
    assert overall_sqnr(first(program(x)), first(model(x))) > sqnr
    return program


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_is_quantized_and_each_weight_is_listed_once(name, mode):
    model = RECURRENT[name]()
    program = assert_wholly_quantized(model, (3, 3, 256), mode)
    assert len(layers(program)) == sum(weight.dim() == 2 for weight in model.parameters())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_that_is_a_matrix_product_is_quantized(name, mode):
    make, shape = CONVOLUTIONS[name]
    assert_wholly_quantized(make(), shape, mode)


@pytest.mark.parametrize("name", EXPERTS)
def test_a_batch_of_experts_is_quantized(name):
    function, shape = EXPERTS[name]
    assert_wholly_quantized(Fn(function, experts=nn.Parameter(torch.randn(4, 256, 256))), shape, "int4")


@pytest.mark.parametrize(
    "pick", [lambda stack, chosen: stack[chosen - 4], lambda stack, chosen: stack.index_select(0, chosen)]
)
def test_experts_that_are_picked_by_index_are_stored_in_integers(pick):
    forward = lambda m, x: (pick(m.experts, x[:, :4].argmax(1)) @ x.unsqueeze(-1)).squeeze(-1)
    model, x = Fn(forward, experts=nn.Parameter(torch.randn(4, 128, 256))), torch.randn(5, 256)
    program = lower(model, x, "int8-dynamic")
    assert [layer["precision"] for layer in layers(program)] == ["int8"]
    assert share_of_float_size(program, model) < 0.28
    assert overall_sqnr(program(x), model(x)) > 40


def test_static_int8_gives_a_recurrent_layer_a_range_for_each_row():
    model, batches = RECURRENT["lstm"](), list(torch.randn(3, 2, 4, 256))
    program = lower(model, batches[0], "int8", calibration=batches)
    assert [layer["precision"] for layer in layers(program)] == ["int8-dynamic"] * 2
    assert share_of_float_size(program, model) < 0.33


@pytest.mark.parametrize("shapes", [None, ({1: Dim("steps", max=400)},)], ids=["fixed", "dynamic"])
def test_a_long_recurrent_layer_is_quantized_in_a_loop(shapes):
    model, x = RECURRENT["lstm"](), torch.randn(1, 300, 256)
    program = lower(model, x, "int8-dynamic", dynamic_shapes=shapes, calibration=[x])
    assert [layer["precision"] for layer in layers(program)] == ["int8-dynamic"] * 2
    assert len(program.report.to_dict()["ops"]) < 60
    assert overall_sqnr(program(x)[0], model(x)[0]) > 32


@pytest.mark.parametrize(
    "make", [lambda: nn.Conv1d(64, 64, 1), lambda: nn.Conv1d(64, 64, 3, 2, 1)], ids=["one tap", "three taps"]
)
def test_a_convolution_of_dynamic_length_is_quantized(make):
    model = make()
    program = lower(model, torch.randn(1, 64, 9), "int8-dynamic", dynamic_shapes=({2: Dim("length", max=40)},))
    assert [layer["precision"] for layer in layers(program)] == ["int8-dynamic"]
    assert (len(partitions(program)), ops_on(program, "portable")) == (1, [])
    for x in (torch.randn(1, 64, 1), torch.randn(1, 64, 40)):
        assert overall_sqnr(program(x), model(x)) > 35


def test_a_skipped_layer_stays_whole():
    model = Fn(lambda m, x: m.lstm(m.conv(x))[0], conv=nn.Conv1d(8, 8, 1), lstm=nn.LSTM(32, 32))
    program = lower(model, torch.randn(3, 8, 32), Quantize("int8-dynamic", skip=[nn.LSTM, "convolution"]))
    assert ops_on(program, "xnnpack") == ["convolution", "lstm"]
    assert [layer["reason"] for layer in layers(program)] == ["by skip='convolution'", "by skip='LSTM'"]


def test_each_weight_in_float_is_listed_with_its_size_and_its_reason():
    def forward(m, x):
        x = m.up(m.depthwise(m.square(x))) + m.places
        return m.mixing @ x

    model = Fn(
        forward,
        square=nn.Conv2d(8, 8, 3),
        depthwise=nn.Conv2d(8, 8, 3, groups=8),
        up=nn.ConvTranspose2d(8, 4, 2, 2),
        places=nn.Parameter(torch.randn(4, 8, 8)),
        mixing=nn.Parameter(torch.randn(16, 8)),
    )
    program = lower(model, torch.randn(1, 8, 8, 8), "int8-dynamic")
    reasons = ["a 3x3 convolution", "a convolution in groups", "a transposed", "only the weights of", "right operand"]
    for layer, reason in zip(layers(program), reasons, strict=True):
        assert (layer["precision"], reason in layer["reason"]) == ("float32", True)
        assert layer["reason"] in str(program.report)
    listed = sum(layer["weight_bytes"] for layer in layers(program))
    assert listed == sum(weight.nbytes for weight in model.parameters() if weight.dim() > 1)


def test_a_row_of_zeros_does_not_take_an_int4_layer_off_the_backend():
    program = lower(nn.Linear(256, 64, bias=False), torch.randn(3, 256), "int4")
    assert "zeros" in str(program.report)
    assert ops_on(program, "portable") == []
    assert program(torch.zeros(3, 256)).abs().max() < 1e-3


def test_a_large_table_has_4_bits():
    model, ids = nn.Embedding(9000, 128), torch.randint(9000, (2, 7))
    program = lower(model, ids, "int4")
    assert [layer["precision"] for layer in layers(program)] == ["int4"]
    assert share_of_float_size(program, model) < 0.143
    assert 19 < overall_sqnr(program(ids), model(ids)) < 24


def test_a_tied_table_that_is_given_4_bits_is_stored_once():
    model = Fn(lambda m, ids: F.linear(m.table(ids).tanh(), m.table.weight), table=nn.Embedding(2000, 128))
    program = lower(model, torch.randint(2000, (2, 5)), Quantize("int4", overrides={"table": "int4"}))
    assert [layer["precision"] for layer in layers(program)] == ["int4", "int4"]
    assert share_of_float_size(program, model) < 0.15


def test_a_4_bit_table_a_convolution_and_an_lstm_run_on_an_emulated_core(emulator):
    forward = lambda m, ids: m.lstm(m.conv(m.table(ids).mT).mT)[0]
    model = Fn(forward, table=nn.Embedding(8200, 128), conv=nn.Conv1d(128, 64, 3), lstm=nn.LSTM(64, 64))
    program = lower(model, torch.randint(8200, (3, 6)), "int4", device="emulated:cortex-a76")
    assert {layer["precision"] for layer in layers(program)} == {"int4"}
    assert program.report.to_dict()["verification"]["status"] == "passed"

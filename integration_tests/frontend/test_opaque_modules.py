"""Modules that export cannot see into: TorchScript, and those that `torch.ao` has quantized."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.export import Dim

import lowerkit
from harness import Fn, check, ops_on, trained
from lowerkit import LowerkitError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
BATCH = ({0: Dim("batch", max=4)},)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Dropout()])
        self.repeats = 2

    def forward(self, x, gain: float = 0.5):
        parts = []
        for layer in self.layers:
            x = layer(x)
        for index in range(self.repeats):
            parts.append(x.tanh() * gain if index else x)
        x = torch.cat(parts, 1)
        return x.view(x.size(0) * 2, x.size(1) // 2, -1).sum(-1, dtype=torch.float32)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.calls = nn.Buffer(torch.zeros(3)), 0

    def forward(self, x):
        self.total += x
        self.calls += 1
        return self.total * 2


COMPILERS = {
    "scripted": lambda block: torch.jit.script(block),
    "traced": lambda block: torch.jit.trace(block, torch.ones(2, 2, 3, 3)),
    "frozen": lambda block: torch.jit.freeze(torch.jit.script(block)),
}


@pytest.mark.parametrize("name", COMPILERS)
@pytest.mark.parametrize("is_whole_model", [False, True])
@needs_torchscript
def test_torchscript_keeps_its_sizes_dynamic(name, is_whole_model):
    block = COMPILERS[name](trained(Block()))
    model = block if is_whole_model else nn.Sequential(nn.ReLU(), copy.deepcopy(block))
    program = lowerkit.lower(model, torch.randn(2, 2, 3, 3), ["xnnpack"], BATCH)
    torch.testing.assert_close(program(x := torch.randn(3, 2, 3, 3)), model(x))
    assert "convolution" in ops_on(program, "xnnpack")


@needs_torchscript
def test_torchscript_has_state_and_is_left_as_it_was():
    model = nn.Sequential(torch.jit.script(Counter()))
    counter = model[0]
    program = lowerkit.lower(model, torch.ones(3), [])
    assert model[0] is counter
    assert (counter.training, counter.calls, counter.total.any()) == (True, 0, False)
    for x in torch.randn(3, 3):
        torch.testing.assert_close(program(x), model(x))


class Forking(nn.Module):
    def forward(self, x):
        return torch.jit.wait(torch.jit.fork(torch.neg, x))


@needs_torchscript
def test_torchscript_that_cannot_be_followed_is_named():
    with pytest.raises(LowerkitError, match="a scripted or traced part of it uses prim::fork"):
        lowerkit.lower(nn.Sequential(torch.jit.script(Forking())), torch.ones(3), [])


def with_state(m, x):
    return m.layer(x, m.layer(x)[1])


IDS = torch.tensor([1, 5, 2, 2, 0])
BY_ROW, BY_CHANNEL = quantization.float_qparams_weight_only_qconfig, quantization.per_channel_dynamic_qconfig
PACKED = {
    "linear": (lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3, bias=False)), {}, (2, 3, 8)),
    "by channel": (lambda: nn.Sequential(nn.Linear(8, 3)), {"qconfig_spec": {nn.Linear: BY_CHANNEL}}, (2, 8)),
    "float16": (lambda: nn.Sequential(nn.Linear(8, 3)), {"dtype": torch.float16}, (2, 8)),
    "lstm": (lambda: nn.Sequential(nn.LSTM(4, 3, batch_first=True, bidirectional=True)), {}, (1, 2, 4)),
    "gru": (lambda: nn.Sequential(nn.GRU(4, 3, num_layers=2)), {}, (2, 1, 4)),
    "cells": (lambda: nn.Sequential(nn.RNNCell(4, 4), nn.GRUCell(4, 3), nn.LSTMCell(3, 2)), {}, (2, 4)),
    "tables": (
        lambda: Fn(
            lambda m, ids, at: (m.table(ids), m.bag(ids, at)), table=nn.Embedding(6, 4), bag=nn.EmbeddingBag(6, 4)
        ),
        {"qconfig_spec": dict.fromkeys([nn.Embedding, nn.EmbeddingBag], BY_ROW)},
        IDS,
        torch.tensor([0, 2, 2]),
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("linear", "lstm") else pytest.mark.long) for name in PACKED]
)
def test_a_module_of_quantize_dynamic_rounds_as_in_pytorch(name):
    make, options, *inputs = PACKED[name]
    model = quantization.quantize_dynamic(make().eval(), **options)
    before = repr(model)
    check(model, *inputs, backends=["xnnpack"], verify=name == "linear")
    assert repr(model) == before


def convert(model, *shape, engine="x86"):
    """Quantize the model statically, in eager mode."""
    model.eval().qconfig = quantization.get_default_qconfig(engine)
    prepared = quantization.prepare(quantization.fuse_modules(model, getattr(model, "to_fuse", [])))
    prepared(torch.randn(16, *shape[1:]))
    return quantization.convert(prepared)


class Residual(nn.Module):
    to_fuse = (["stem", "relu"],)

    def __init__(self):
        super().__init__()
        self.quantize, self.dequantize = quantization.QuantStub(), quantization.DeQuantStub()
        self.stem, self.relu = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU()
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Hardswish(), nn.BatchNorm2d(8))
        self.sum, self.product, self.join = (torch.ao.nn.quantized.FloatFunctional() for _ in range(3))
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.relu(self.stem(self.quantize(x))), 2)
        y = self.product.mul(self.sum.add_relu(self.body(x), x), x.mean((2, 3), keepdim=True).sigmoid())
        y = self.join.cat([x, self.sum.add_scalar(self.sum.mul_scalar(y, -0.5), 2.0)], 1)
        return self.dequantize(self.head(nn.functional.adaptive_avg_pool2d(y, 1).flatten(1)))


def test_a_statically_quantized_module_keeps_its_integers():
    model, x = convert(Residual(), 2, 3, 12, 12), torch.randn(2, 3, 12, 12)
    program = lowerkit.lower(model, torch.randn_like(x))
    assert not ops_on(program, "portable")
    assert ((program(x) - model(x)) / model.head.scale).abs().max() < 3.5
    layers = [op for op in program.report.to_dict()["ops"] if op["op"].startswith(("aten.conv", "aten.linear"))]
    assert [layer["operands"][0]["dtype"] for layer in layers] == ["int8"] * 3


def test_a_module_from_convert_fx_lowers():
    quantize_fx = pytest.importorskip("torch.ao.quantization.quantize_fx")
    x, model = torch.randn(4, 3, 6, 6), nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5))
    prepared = quantize_fx.prepare_fx(model.eval(), quantization.get_default_qconfig_mapping("x86"), (x,))
    prepared(x)
    check(quantize_fx.convert_fx(prepared), x, backends=["xnnpack"], tolerance=0.1)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_frozen_torchscript_of_a_quantized_module_is_refused_with_what_to_pass():
    frozen = torch.jit.freeze(torch.jit.trace(convert(Residual(), 1, 3, 8, 8), torch.randn(1, 3, 8, 8)))
    with pytest.raises(LowerkitError, match="Lower the module that this TorchScript was made from"):
        lowerkit.lower(frozen, torch.randn(1, 3, 8, 8), [])


QUANTIZED = torch.ao.nn.quantized.Quantize(0.1, 0, torch.quint8)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (Fn(lambda x: x.sort().values.dequantize()), r'calls sort on a .* Lower the float model, with quantize="int8"'),
        (nn.Identity(), r"returns a quantized tensor. Call .dequantize\(\)"),
    ],
    ids=["an unknown op", "a quantized result"],
)
def test_what_cannot_be_followed_in_a_quantized_module_is_refused(rest, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.lower(nn.Sequential(QUANTIZED, rest), torch.ones(3), [])


def test_a_packed_recurrent_layer_of_dynamic_length_is_refused():
    model = quantization.quantize_dynamic(nn.Sequential(nn.GRU(2, 2)))
    with pytest.raises(LowerkitError, match=r"only for a fixed length.*int8-dynamic"):
        lowerkit.lower(model, torch.ones(3, 1, 2), [], BATCH)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, norm_first=True, activation="gelu")
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x, padding):
        x = self.layer(x, src_key_padding_mask=padding)
        return self.attention(x, x, x, key_padding_mask=padding)


@pytest.mark.long
@needs_torchscript
def test_the_fused_ops_of_a_scripted_transformer_are_taken_apart():
    padding = torch.tensor([[False, False, True], [False, True, True]])
    program = check(torch.jit.script(Encoder().eval()), (2, 3, 8), padding, backends=["xnnpack"])
    assert "linear" in ops_on(program, "xnnpack")

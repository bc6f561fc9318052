"""Each rule gives the operators that it should, and the numbers of the quantized PyTorch model."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn, ops_on, partitions, reasons, trained
from lowerkit_nxp.graph import TfliteGraph
from neutron import assert_micro_agrees, lowered, operators

IMAGE, ROWS = [(2, 4, 7, 6)], [(3, 8)]
SCALE = torch.linspace(-1, 2, 4).view(4, 1, 1)
# A mean keeps its input's step. The means of plain noise are a few steps from zero, where a wrong factor cannot show.
SPREAD_ROWS = [torch.linspace(-4, 4, 14).view(2, 1, 7, 1) + torch.arange(24).view(4, 1, 6).sin()]
# The model, its inputs, and its operators apart from transposes and reshapes.
DELEGATED = {
    "conv, same padding": (nn.Conv2d(4, 5, 3, padding=1), IMAGE, "PAD CONV_2D"),
    "conv, other padding": (nn.Conv2d(4, 5, (3, 2), 2, (2, 0), (1, 2), bias=False), IMAGE, "PAD CONV_2D"),
    "conv, norm and relu6": (nn.Sequential(nn.Conv2d(4, 5, 1), nn.BatchNorm2d(5), nn.ReLU6()), IMAGE, "CONV_2D"),
    "depthwise": (nn.Conv2d(4, 4, 3, padding=1, groups=4), IMAGE, "PAD DEPTHWISE_CONV_2D"),
    "depthwise, multiplied": (nn.Conv2d(4, 12, 3, groups=4), IMAGE, "CONCATENATION DEPTHWISE_CONV_2D"),
    "grouped": (nn.Conv2d(4, 6, 3, groups=2), IMAGE, "SLICE CONV_2D SLICE CONV_2D CONCATENATION"),
    "conv1d": (nn.Conv1d(4, 5, 3, 2), [(2, 4, 9)], "CONV_2D"),
    "transposed": (nn.ConvTranspose2d(4, 3, 2, 2), IMAGE, "TRANSPOSE_CONV"),
    "transposed, padded": (nn.ConvTranspose2d(4, 3, 3, 2, 1, 1), IMAGE, "TRANSPOSE_CONV SLICE SLICE"),
    "transposed, grown": (nn.ConvTranspose1d(4, 3, 2, 2, 0, 1), [(1, 4, 5)], "TRANSPOSE_CONV"),
    "batch norm": (nn.BatchNorm2d(4), IMAGE, "DEPTHWISE_CONV_2D"),
    "batch norm 1d": (nn.BatchNorm1d(8), ROWS, "DEPTHWISE_CONV_2D"),
    "linear": (nn.Linear(6, 3), IMAGE, "CONV_2D"),
    "mm": (lambda x: x @ torch.linspace(-1, 1, 16).view(8, 2), ROWS, "CONV_2D"),
    "addmm": (lambda x: torch.addmm(torch.ones(1, 2), x, torch.linspace(-1, 1, 16).view(8, 2)), ROWS, "CONV_2D"),
    "bmm": (lambda a, b: a.relu() @ b, [(2, 3, 4), (2, 4, 5)], "RELU BATCH_MATMUL"),
    "max pool": (nn.MaxPool2d(2), IMAGE, "MAX_POOL_2D"),
    "max pool, ceil": (nn.MaxPool2d(3, 2, 1, ceil_mode=True), IMAGE, "PADV2 MAX_POOL_2D"),
    "max pool, same padding": (nn.MaxPool2d(3, 1, 1), IMAGE, "PADV2 MAX_POOL_2D"),
    "max pool, padded, stride over 32": (nn.MaxPool1d(35, 33, 1), [(1, 2, 66)], "PADV2 MAX_POOL_2D"),
    "max pool 1d": (nn.MaxPool1d(2), [(2, 4, 9)], "MAX_POOL_2D"),
    "avg pool": (nn.AvgPool2d(3, 2, 1), IMAGE, "PAD AVERAGE_POOL_2D"),
    "avg pool, no padding to leave out": (nn.AvgPool2d(3, 1, count_include_pad=False), IMAGE, "AVERAGE_POOL_2D"),
    "adaptive pool": (nn.AdaptiveAvgPool2d((7, 2)), IMAGE, "AVERAGE_POOL_2D"),
    "nearest": (nn.Upsample(scale_factor=(2, 4)), IMAGE, "RESIZE_NEAREST_NEIGHBOR"),
    "bilinear": (nn.Upsample(scale_factor=2, mode="bilinear"), IMAGE, "RESIZE_BILINEAR"),
    "bilinear, corners": (nn.Upsample((13, 21), mode="bilinear", align_corners=True), IMAGE, "RESIZE_BILINEAR"),
    "add": (torch.add, [(3, 8), (8,)], "ADD"),
    "add in five dims": (torch.add, [(2, 3, 2, 4, 3), (3, 1, 4, 3)], "ADD"),
    "sub from a number": (lambda x: 2 - x, ROWS, "SUB"),
    "mul by a constant": (lambda x: x * SCALE, IMAGE, "MUL"),
    "div by a number": (lambda x: x / 3, ROWS, "MUL"),
    "neg": (torch.neg, ROWS, "MUL"),
    "maximum": (torch.maximum, ROWS * 2, "MAXIMUM"),
    "minimum": (lambda x: torch.minimum(x, SCALE), IMAGE, "MINIMUM"),
    "abs": (torch.abs, ROWS, "ABS"),
    "relu": (torch.relu, ROWS, "RELU"),
    "relu6": (lambda x: F.relu6(x), [torch.randn(3, 8) * 9], "RELU6"),
    "clamp": (lambda x: x.clamp(-0.3, 0.4), ROWS, "MAXIMUM MINIMUM"),
    "leaky relu": (nn.LeakyReLU(0.2), ROWS, "LEAKY_RELU"),
    "prelu": (nn.PReLU(4), IMAGE, "PRELU"),
    "hardswish": (nn.Hardswish(), ROWS, "HARD_SWISH"),
    "silu": (nn.SiLU(), ROWS, "LOGISTIC MUL"),
    "tanh": (torch.tanh, ROWS, "TANH"),
    "exp": (torch.exp, ROWS, "EXP"),
    "log": (torch.log, [torch.rand(3, 8) + 0.2], "LOG"),
    "rsqrt": (torch.rsqrt, [torch.rand(3, 8) + 0.2], "RSQRT"),
    "softmax": (nn.Softmax(-1), IMAGE, "SOFTMAX"),
    "mean": (lambda x: x.mean((1, 3)), SPREAD_ROWS, "MEAN"),
    "sum": (lambda x: x.sum(2, keepdim=True), IMAGE, "SUM"),
    "amax": (lambda x: x.amax(1), IMAGE, "REDUCE_MAX"),
    "amin": (lambda x: x.amin((0, 2)), IMAGE, "REDUCE_MIN"),
    "slices": (lambda x: x[1, :, 2:-1].abs(), IMAGE, "SLICE SLICE ABS"),
    "chunk": (lambda x: torch.mul(*x.chunk(2, 1)), IMAGE, "SLICE SLICE MUL"),
    "cat of two grids": (lambda x: torch.cat([x.sigmoid(), x.abs()], 1), ROWS, "LOGISTIC ADD ABS CONCATENATION"),
    "pad and crop": (lambda x: F.pad(x.abs(), [1, -2, 0, 2], value=9), IMAGE, "ABS SLICE PADV2"),
    "reflection pad": (lambda x: F.pad(x.abs(), [1, 2, 2, 0], "reflect"), IMAGE, "ABS MIRROR_PAD"),
}
# TensorFlow Lite Micro has these only in float.
NOT_IN_MICRO = {"exp", "log"}
DECLINED = {
    "dilation (2, 2): Neutron's pools": (nn.MaxPool2d(2, dilation=2), IMAGE),
    "result 1 is used": (lambda x: F.max_pool2d(x, 2, return_indices=True)[1].float(), IMAGE),
    "divisor_override=3": (nn.AvgPool2d(2, divisor_override=3), IMAGE),
    "count_include_pad=False": (nn.AvgPool2d(3, 1, 1, count_include_pad=False), IMAGE),
    "ceil_mode=True": (nn.AvgPool2d(2, ceil_mode=True), IMAGE),
    "stride (1, 4098): the most on imxrt700 is 4096": (nn.MaxPool1d(2, 4098, 1), [(1, 1, 5000)]),
    "windows of several sizes": (nn.AdaptiveAvgPool2d(4), IMAGE),
    "input channels is 73800, and imxrt700 takes 65535": (nn.Conv2d(8193, 1, 3), [(1, 8193, 3, 3)]),
    "stride (1, 4097): the most on imxrt700 is 4096": (nn.Conv1d(1, 1, 1, 4097), [(1, 1, 5000)]),
    "stride (3, 3): the most for a transposed": (nn.ConvTranspose2d(4, 3, 3, 3), IMAGE),
    "groups=2": (nn.ConvTranspose2d(4, 4, 2, groups=2), IMAGE),
    "needs a constant weight": (F.conv2d, [*IMAGE, (3, 4, 1, 1)]),
    "needs one of full size": (torch.add, [(3, 1), (1, 4)]),
    "2041 channels": (nn.Softmax(-1), [(1, 2041)]),
    "4097 positions": (nn.Softmax(-1), [(4097, 2)]),
    "600000 values": (nn.Softmax(-1), [(600, 1000)]),
    "scales by 3 and 3": (nn.Upsample(scale_factor=3), IMAGE),
    "needs 6 dimensions": (lambda x: x.permute(5, 4, 3, 2, 1, 0), [(2,) * 6]),
    "computes in torch.int64": (lambda x: (x + 1).float(), [torch.arange(4)]),
    "large negative values of a mask": (lambda x: x + torch.tensor([0, -1e9]), [(3, 2)]),
}


@pytest.mark.parametrize("name", DELEGATED)
def test_delegated(name):
    model, specs, expected = DELEGATED[name]
    program = lowered(trained(model) if isinstance(model, nn.Module) else model, *specs)
    [found] = operators(program)
    assert [kind for kind in found if kind not in ("TRANSPOSE", "RESHAPE")] == expected.split()
    outside = [op for op in program.report.to_dict()["ops"] if op["backend"] != "nxp"]
    assert all("quantize_per_tensor" in op["part_of"][0] for op in outside)
    if name not in NOT_IN_MICRO:
        assert_micro_agrees(program, steps=1)


@pytest.mark.parametrize("factor", [1.1, 1.03, 0.97])
def test_a_mean_that_is_a_little_off_fails_its_row(factor, monkeypatch):
    emit = TfliteGraph.op

    def emit_with_a_wrong_mean(graph, kind, *args, **options):
        result = emit(graph, kind, *args, **options)
        if kind != "MEAN":
            return result
        constant = graph.quantized(graph.full((), factor, torch.float32))
        return emit(graph, "MUL", [result, constant], result.shape, result.order, result.grid)

    monkeypatch.setattr(TfliteGraph, "op", emit_with_a_wrong_mean)
    with pytest.raises(AssertionError, match="not close"):
        test_delegated("mean")


@pytest.mark.parametrize("reason", DECLINED)
def test_declined(reason):
    model, specs = DECLINED[reason]
    program = lowered(model, *specs)
    assert not partitions(program)
    assert any(reason in given for given in reasons(program, "nxp"))


def test_a_dynamic_size_is_declined():
    program = lowered(nn.Linear(8, 2), *ROWS, dynamic_shapes=[{0: Dim("rows", max=5)}])
    assert "a size is dynamic, and Neutron's are all fixed" in str(reasons(program, "nxp"))


def test_no_partition_only_moves_data_or_does_nothing():
    assert not partitions(lowered(lambda x: x.T[1:].reshape(-1), *ROWS))
    assert not partitions(lowered(torch.relu, torch.rand(3, 8)))


def test_state_and_branches():
    def forward(m, x):
        m.total.mul_(0.3).add_(m.fc(x))
        return torch.cond(x.sum() > 0, lambda y: m.fc(y), lambda y: y.tanh(), (m.total.clone(),))

    model = Fn(forward, fc=nn.Linear(4, 4))
    model.register_buffer("total", torch.ones(2, 4))
    calls = [(torch.rand(2, 4),), (-torch.rand(2, 4),)] * 3
    program = lowerkit.lower(
        model, calls[0], "nxp", quantize="int8", calibration=calls, verify=lowerkit.Verify(inputs=calls)
    )
    assert ops_on(program, "nxp").count("linear") == 2
    assert "tanh" in ops_on(program, "nxp")


def test_each_method_has_its_own_quantization():
    fc, x = nn.Linear(8, 8), (torch.randn(3, 8),)
    methods = {"int8": lowerkit.Method(fc), "exact": lowerkit.Method(fc, quantize=False)}
    program = lowerkit.lower(methods, x, "nxp", quantize="int8", calibration=[x])
    assert [one["method"] for one in partitions(program)] == ["int8"]
    torch.testing.assert_close(lowerkit.load(program.buffer)["exact"](*x), fc(*x))


def test_a_bound_on_accuracy_may_keep_an_op_without_weights_in_float():
    quantize = lowerkit.Quantize("int8", min_sqnr=25)
    program = lowered(Fn(lambda m, x: m.fc(x).softmax(-1), fc=nn.Linear(8, 900)), *ROWS, quantize=quantize)
    assert "linear" in ops_on(program, "nxp")
    assert "_softmax" in ops_on(program, "portable")

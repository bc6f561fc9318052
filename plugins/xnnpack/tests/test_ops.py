"""Each rule, with verification off: the numbers, and that every op ran in one delegate call."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from harness import Fn, check, inputs_from, ops_on, partitions, reasons, trained

IMAGE, ROWS = (2, 4, 9, 8), (3, 5, 8)
QKV = [(2, 4, 5, 8)] * 3
SOME_ROWS_EMPTY = torch.ones(5, 5).tril(-2).bool()
sdpa = F.scaled_dot_product_attention


def weighted(function, *shape):
    return Fn(lambda m, *x: function(m.w, *x), w=nn.Parameter(torch.randn(shape)))


def after_conv(function):
    """Gives a move something to be delegated with, and a channels-last operand."""
    return Fn(lambda m, x: function(m.conv(x)), conv=nn.Conv2d(4, 4, 1)), IMAGE


UNARY = "abs ceil cos exp floor neg relu sigmoid sin tanh trunc square"
ACTIVATIONS = (
    "celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu silu softplus softsign"
)
DELEGATED = {
    **{name: (getattr(torch, name), ROWS) for name in UNARY.split()},
    **{name: (getattr(F, name), ROWS) for name in ACTIVATIONS.split()},
    **{
        name: (lambda x, name=name: getattr(torch, name)(x.abs() + 0.1), ROWS)
        for name in "log log2 log10 sqrt rsqrt reciprocal".split()
    },
    "gelu tanh": (nn.GELU("tanh"), torch.linspace(-4, 0.5, 32)),
    "powers": (lambda x: [(x.abs() + 0.5) ** n for n in (3, 7, -2, 0.5, -0.5, 1.5, 0.75)] + [3**x], ROWS),
    "prelu": (weighted(lambda w, x: F.prelu(x, w), 5), ROWS),
    "clamps": (lambda x, y: (x.clamp(1, -1), x.clamp(-torch.inf, 0.5), x.clamp(y), x.clamp(y, y + 1)), ROWS, (8,)),
    "alpha": (
        lambda x, y: (torch.add(x, y, alpha=2), torch.sub(x, y, alpha=-0.5), torch.rsub(x, y, alpha=3)),
        ROWS,
        (5, 1),
    ),
    "divide": (lambda x, y: (x / (y.abs() + 1), 2 / (y.abs() + 1), x.div(0.25, rounding_mode="trunc")), ROWS, (8,)),
    "extremes of two": (lambda x, y: (torch.maximum(x, y), torch.minimum(x, y)), ROWS, ()),
    "masked fill": (lambda x, mask: x.masked_fill(mask, -torch.inf).softmax(-1), (3, 5, 5), SOME_ROWS_EMPTY),
    "times a mask": (lambda x, mask: x * mask.unsqueeze(0), (3, 5, 5), SOME_ROWS_EMPTY),
    "linear": (nn.Linear(8, 3), ROWS),
    "linear of a vector": (nn.Linear(8, 3, bias=False), (8,)),
    "linear with run-time weights": (F.linear, ROWS, (3, 8), (3,)),
    "linear with a vector for weight": (weighted(lambda w, x: F.linear(x, w), 8), ROWS),
    "addmm": (weighted(lambda w, c, x: torch.addmm(c, x, w, beta=0.5, alpha=2), 8, 3), (2, 3), (2, 8)),
    "matmul broadcasts": (torch.matmul, (2, 1, 3, 4), (5, 4, 2)),
    "matmul of constants in batches": (weighted(lambda w, x: w @ x.mT @ x @ w.mT, 3, 2, 8), ROWS),
    "einsum": (lambda x, y: torch.einsum("bij,bkj->bki", x, y), ROWS, ROWS),
    "conv1d": (nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2), (2, 4, 11)),
    "conv2d": (nn.Conv2d(4, 3, (3, 2), (1, 2), (2, 0), (2, 1)), IMAGE),
    "conv2d unbatched": (nn.Conv2d(4, 3, 3), IMAGE[1:]),
    "conv2d same, even kernel": (nn.Conv2d(4, 3, (2, 4), padding="same"), IMAGE),
    "conv3d": (nn.Conv3d(2, 3, 2, (2, 1, 1), 1), (1, 2, 5, 4, 4)),
    "depthwise multiplier": (nn.Conv2d(4, 8, 3, groups=4), IMAGE),
    "depthwise 7x7": (nn.Conv2d(4, 4, 7, padding=3, groups=4), IMAGE),
    "depthwise 7x7, strided and unpadded": (nn.Conv2d(4, 4, 7, 2, groups=4), IMAGE),
    "depthwise of 31 taps": (nn.Conv1d(4, 4, 31, padding=15, groups=4), (1, 4, 20)),
    "transposed conv": (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), IMAGE),
    "transposed conv, padded past the stride": (nn.ConvTranspose2d(4, 3, 3, output_padding=1, dilation=2), IMAGE),
    "transposed conv1d": (nn.ConvTranspose1d(5, 2, 2, 3, output_padding=2), ROWS),
    **{
        f"{mode} padding": (nn.Conv2d(4, 3, 3, padding=2, padding_mode=mode), IMAGE)
        for mode in ("reflect", "replicate", "circular")
    },
    "max pool, ceil": (nn.MaxPool2d(2, ceil_mode=True), torch.randn(1, 3, 23, 23) - 3),
    "max pool, dilated": (nn.MaxPool2d(3, 2, 1, 2, ceil_mode=True), torch.randn(1, 3, 10, 8) - 3),
    "max pool, last window all padding": (nn.MaxPool2d(2, 3, 1, ceil_mode=True), IMAGE),
    "max pool of one": (nn.MaxPool2d(1, 2), IMAGE),
    "max pool 1d": (nn.MaxPool1d(3, 2, ceil_mode=True), ROWS),
    "max pool 3d": (nn.MaxPool3d(2), (1, 2, 4, 6, 6)),
    "avg pool counting padding": (nn.AvgPool2d(3, 2, 1, ceil_mode=True), IMAGE),
    "avg pool not counting it": (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), IMAGE),
    "avg pool with a divisor": (nn.AvgPool2d(3, 2, 1, ceil_mode=True, divisor_override=5), IMAGE),
    "adaptive avg pools": (lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 2), (4, 5))], IMAGE),
    "nearest": (lambda x: [F.interpolate(x, scale_factor=s) for s in ((2, 3), 1.5, 0.5)], IMAGE),
    "bilinear": (lambda x: [F.interpolate(x, (13, 5), mode="bilinear", align_corners=a) for a in (True, False)], IMAGE),
    "bilinear by a factor": (nn.Upsample(scale_factor=1.5, mode="bilinear"), IMAGE),
    "bilinear to one row": (nn.Upsample((1, 9), mode="bilinear", align_corners=True), IMAGE),
    "bicubic": (nn.Upsample(scale_factor=2, mode="bicubic"), IMAGE),
    "batch norm after relu": (trained(nn.Sequential(nn.Conv2d(4, 3, 3), nn.ReLU(), nn.BatchNorm2d(3))), IMAGE),
    "batch norm on other channels": (trained(nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5))), ROWS),
    "batch norm by the batch": (trained(nn.BatchNorm2d(4, track_running_stats=False)), IMAGE),
    "layer norm": (trained(nn.LayerNorm([5, 8])), ROWS),
    "layer norm far from zero": (nn.LayerNorm(64), torch.randn(3, 64) + 100),
    "rms norm of large values": (trained(nn.RMSNorm(8)), torch.randn(ROWS) * 400),
    "group norm": after_conv(lambda x: F.group_norm(x, 2)),
    "instance norm": (trained(nn.InstanceNorm2d(4, affine=True)), IMAGE),
    "normalize": (F.normalize, ROWS),
    "reductions": after_conv(
        lambda x: [
            f(x, d, keepdim=k)
            for f in (torch.sum, torch.mean, torch.amax, torch.amin, torch.var)
            for d, k in (([1], False), ([0, 3], True), ([2, 3], False))
        ]
    ),
    "reductions of all": (lambda x: (x.sum(), x.mean(), x.max(), x.min(), x.std(), x.max(1).values), ROWS),
    "softmax": after_conv(lambda x: (x.softmax(1), x.softmax(2), x.log_softmax(-1))),
    "softmax of a scalar": (lambda x: x.softmax(0), ()),
    "cumsum": (lambda x: x.cumsum(1), ROWS),
    "attention": (sdpa, *QKV),
    "causal attention": (lambda q, k, v: sdpa(q[:, :, :3], k, v, is_causal=True, scale=0.3), *QKV),
    "attention with empty rows": (sdpa, *QKV, SOME_ROWS_EMPTY),
    "attention with rows of -inf": (sdpa, *QKV, torch.randn(5, 5).masked_fill(~SOME_ROWS_EMPTY, -torch.inf)),
    "attention with a constant mask": (lambda q, k, v: sdpa(q, k, v, torch.ones(5, 5).tril(-2).bool()), *QKV),
    "grouped attention": (
        lambda q, k, v, m: sdpa(q, k, v, m, enable_gqa=True),
        QKV[0],
        (2, 2, 5, 8),
        (2, 2, 5, 8),
        (4, 5, 5),
    ),
    "transformer layer": (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), ROWS),
    "lstm": (nn.LSTM(8, 6, 2, bidirectional=True, batch_first=True, proj_size=3), ROWS),
    "gru from a state": (nn.GRU(8, 4, bias=False), ROWS, (1, 5, 4)),
    "rnn": (nn.RNN(8, 4, nonlinearity="relu"), ROWS),
    "reshapes": after_conv(
        lambda x: (x.flatten(1), x.flatten(2).mT, x.view(2, 2, 2, 72).unsqueeze(1), x[:1].squeeze())
    ),
    "slices": after_conv(lambda x: (x[:, -10:-1], x[..., 1::3], x[:, 2], *x.split([2, 7], 2), *x.unbind(0))),
    "cat of eleven": after_conv(lambda x: torch.cat([x * i for i in range(11)], -3)),
    "pads": after_conv(lambda x: (F.pad(x, (1, -2, 0, 1), value=1.5), F.pad(x, (0, 0, 0, 0, 1, 1), value=-torch.inf))),
    "repeats": after_conv(
        lambda x: (x[:1].expand(3, 2, -1, -1, -1), x.repeat(2, 1, 1, 2), x.flip(1, 3), x.roll(5), x.roll(-2, 2))
    ),
    "pixel shuffle": after_conv(lambda x: F.pixel_shuffle(x, 2)),
    "assignment to a slice": after_conv(lambda x: (x[:, 1:3].mul_(2), x[0].zero_(), x)[2]),
    "constant indices": after_conv(lambda x: x.index_select(2, torch.tensor([3, 4, 0]))),
    "an output used again": after_conv(lambda x: (x, x.relu(), x * 1)),
}


def assert_wholly_delegated(program):
    assert ops_on(program, "portable") == [], reasons(program, "xnnpack")
    assert len(partitions(program)) == 1


@pytest.mark.parametrize("name", DELEGATED)
def test_float32(name):
    assert_wholly_delegated(check(*DELEGATED[name], backends=["xnnpack"]))


@pytest.mark.parametrize("name", DELEGATED)
def test_float16(name):
    model, *specs = DELEGATED[name]
    model = copy.deepcopy(model).half() if isinstance(model, nn.Module) else model
    inputs = [x.half() if x.is_floating_point() else x for x in inputs_from(*specs)]
    assert_wholly_delegated(check(model, *inputs, backends=["xnnpack"]))


DECLINED = {
    "its weight is computed at run time": (lambda x, w: F.conv2d(x, w), IMAGE, (3, 4, 1, 1)),
    "result 1 is used": (nn.MaxPool2d(2, return_indices=True), IMAGE),
    "7 dimensions": (torch.relu, (1, 2, 1, 2, 1, 2, 1)),
    "no torch.float64 tensors": (torch.relu, torch.randn(3).double()),
    "no torch.int64 tensors": (lambda x: x + 1, torch.arange(3)),
    "rounding_mode='floor'": (lambda x: x.div(0.1, rounding_mode="floor"), ROWS),
    "no select that drops NaNs": (lambda x: torch.where(x > 0, x.log(), 0), ROWS),
    "only move data": (lambda x: x.permute(2, 0, 1).flatten(1), ROWS),
    "no rule for aten.erf": (torch.erf, ROWS),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_a_fallback_is_right_and_has_a_reason(reason):
    program = check(*DECLINED[reason], backends=["xnnpack"])
    assert any(reason in given for given in reasons(program, "xnnpack"))


def test_bytes_are_converted_inside_the_delegate():
    model = Fn(lambda m, x: m.conv(x.permute(0, 3, 1, 2).float() / 255), conv=nn.Conv2d(3, 2, 3))
    program = check(model, torch.randint(256, (1, 5, 6, 3), dtype=torch.uint8), backends=["xnnpack"])
    assert_wholly_delegated(program)


def test_bfloat16_is_computed_in_float32_and_says_so():
    model = nn.Sequential(nn.Conv2d(4, 3, 3), nn.GELU(), nn.Softmax(1)).bfloat16()
    program = check(model, torch.randn(IMAGE).bfloat16(), backends=["xnnpack"], verify=True)
    assert ops_on(program, "portable") == ["_to_copy", "_to_copy"]
    assert "float32" in program.report.to_dict()["notes"][0]


def test_rows_of_the_lowest_float_are_not_taken_for_masked():
    """PyTorch attends evenly over them, and gives zeros only for -inf."""
    mask = torch.tensor(
        [[torch.finfo().min] * 5, [torch.finfo().min] * 2 + [-torch.inf] * 3, [-torch.inf] * 5, [0.0] * 5, [-1e9] * 5]
    )
    assert_wholly_delegated(check(sdpa, *QKV, mask, backends=["xnnpack"]))


def test_the_bodies_of_control_flow_are_delegated():
    def forward(m, x):
        rows = torch._higher_order_ops.map(lambda row: m.a(row).relu(), x)
        return torch.cond(x.sum() > 0, lambda y: m.a(y), lambda y: m.b(y).tanh(), (rows,))

    x = torch.rand(2, 2, 3)
    program = check(Fn(forward, a=nn.Linear(3, 3), b=nn.Linear(3, 3)), x, more=[[-x]], backends=["xnnpack"])
    assert sorted(ops_on(program, "portable")) == ["cond", "gt", "map_impl"]

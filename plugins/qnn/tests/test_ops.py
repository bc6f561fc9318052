"""Each group of ops is one model with many results, since compiling takes longer than running."""

import pytest
import torch
from torch.nn import functional as F

import lowerkit
from harness import Fn, ops_on, partitions, reasons

X = torch.randn(2, 4, 9, 10)
KERNEL, SPREADING, DEPTHWISE = torch.randn(8, 4, 3, 3) / 6, torch.randn(4, 8, 3, 3) / 4, torch.randn(4, 1, 3, 3) / 3
CHANNELS, ROW = torch.randn(4), torch.randn(10)
MASK = (torch.rand(9, 9) > 0.3).index_fill(0, torch.tensor(2), False)
ACTIVATIONS = "relu relu6 hardswish hardsigmoid silu gelu elu selu leaky_relu sigmoid tanh".split()
GROUPS = {
    "convolutions": [
        lambda x: F.conv2d(x, KERNEL, None, (2, 3), (2, 1), (2, 1)),
        lambda x: F.conv2d(x, KERNEL[:, :2], groups=2),
        lambda x: F.conv2d(x, DEPTHWISE, CHANNELS, 2, 1, groups=4),
        lambda x: F.conv2d(x, KERNEL[:, :1], None, 1, 2, 2, groups=4),
        lambda x: F.conv1d(x[:, :, 0], KERNEL[:, :, 0], None, 2),
        lambda x: F.conv_transpose2d(x, SPREADING, None, 2, 1, 1),
        lambda x: F.conv_transpose2d(x, SPREADING[:, :4], CHANNELS, 2, 0, 1),
    ],
    # QNN's own Pad gets most of these wrong.
    "padding": [
        lambda x: F.pad(x, (0, 1, 0, 1)),
        lambda x: F.pad(x, (1, 2, -1, 0, 1, 1), value=3.0),
        lambda x: F.pad(x, (2, 1, 1, 0), "reflect"),
        lambda x: F.pad(x * 2, (0, 1)).softmax(-1),
        lambda x: F.conv2d(F.pad(x * 3, (0, 1, 0, 1)), KERNEL),
        lambda x: F.conv2d(F.pad(F.conv2d(x, DEPTHWISE, groups=4), (0, 1, 0, 1)), KERNEL, stride=2),
        lambda x: F.max_pool2d(F.pad(x - 3, (1, 1, 1, 1)), 3, 2),
    ],
    "pools and resizing": [
        lambda x: F.max_pool2d(x - 5, 3, 2, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        lambda x: F.adaptive_avg_pool2d(x, (4, 3)),
        lambda x: F.interpolate(x, scale_factor=3.0),
        lambda x: F.interpolate(x, size=(7, 13)),
        lambda x: F.interpolate(x, size=(14, 7), mode="bilinear"),
        lambda x: F.interpolate(x, size=(14, 17), mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, scale_factor=2.0, mode="bicubic"),
    ],
    "element by element": [
        *(getattr(F, name) for name in ACTIVATIONS),
        lambda x: F.prelu(x, CHANNELS),
        lambda x: x.clamp(min=0.2),
        lambda x: torch.where(MASK[:, :1], x, 2 - x),
        lambda x: torch.maximum(-x, x[:, :1]),
    ],
    "reductions and norms": [
        lambda x: x.mean((2, 3)),
        lambda x: x.sum(1),
        lambda x: x.amin((0, 3)),
        lambda x: x.softmax(1),
        lambda x: x.log_softmax(-1),
        lambda x: F.layer_norm(x, [10], ROW, ROW),
        lambda x: F.layer_norm(x, [9, 10]),
        lambda x: F.rms_norm(x, [10], ROW, 1e-5),
        lambda x: F.group_norm(x, 2, CHANNELS, CHANNELS),
    ],
    "products and attention": [
        lambda x: x @ x[0, 0].T,
        lambda x: x @ ROW,
        lambda x: x[0, 0, :, 0] @ x,
        lambda x: F.scaled_dot_product_attention(x, x * 0.3, x, MASK),
        lambda x: F.scaled_dot_product_attention(
            x, x * 0.3, x, x[0, 0, :, :9].new_zeros(9, 9).masked_fill(~MASK, -torch.inf)
        ),
        lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], is_causal=True, enable_gqa=True),
    ],
    "moves": [
        lambda x: torch.cat([x, x * 2], 1),
        lambda x: x[:, :, 1::2, ::3] + 1,
        lambda x: x.flip(1, 3),
        lambda x: x.repeat(2, 1, 2, 1),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: x.roll(2, 2),
        lambda x: x.permute(3, 1, 0, 2) * 2,
    ],
}


@pytest.mark.parametrize("group", GROUPS)
def test_ops_run_on_the_npu_and_agree(group):
    model = Fn(lambda x: [function(x) for function in GROUPS[group]])
    program = lowerkit.lower(model, X, ["qnn"], verify=False)
    assert (ops_on(program, "portable"), len(partitions(program))) == ([], 1)
    for got, wanted in zip(program(X), model(X), strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=5e-3 * float(wanted.abs().max()))


def test_many_inputs_and_results_keep_their_order():
    """The delegate sorts inputs by name, and the first result here is computed last."""
    inputs = tuple(torch.full((3,), float(number)) for number in range(12))
    model = Fn(lambda *xs: ((first := xs[11] * 2 + xs[0]) - xs[2] * xs[10], first, *(x + 1 for x in xs)))
    torch.testing.assert_close(lowerkit.lower(model, inputs, ["qnn"], verify=False)(*inputs), model(*inputs))


def test_an_op_that_needs_float32_falls_back_with_that_reason():
    program = lowerkit.lower(Fn(lambda x: (x.sigmoid() + 1e-10).log()), X, ["qnn"], verify=False)
    assert "log" in ops_on(program, "portable")
    assert "it needs float32, and the NPU computes in float16" in reasons(program, "qnn")


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: (x * 100).log_softmax(-1) / 100, 1e-2),
        (lambda x: F.gelu(x.clamp(-2, 2)), 2e-3),
        (lambda x: F.layer_norm(x * 1e-4, (10,), eps=1e-12) + F.layer_norm(x * 0, (10,), eps=1e-12), 1e-2),
    ],
    ids=["log_softmax of far logits", "gelu", "norms with a tiny epsilon"],
)
def test_functions_at_which_the_npus_own_kernels_err(function, error):
    program = lowerkit.lower(Fn(function), x := X.half().float(), ["qnn"], verify=False)
    assert ops_on(program, "portable") == []
    torch.testing.assert_close(program(x), function(x), rtol=0, atol=error)


def test_attention_is_not_hurt_by_what_all_keys_have_in_common():
    query, key, value = torch.randn(3, 1, 2, 16, 32).half().float()
    model, key = Fn(F.scaled_dot_product_attention), (key + 64).half().float()
    program = lowerkit.lower(model, (query, key, value), ["qnn"], verify=False)
    assert ops_on(program, "portable") == []
    torch.testing.assert_close(program(query, key, value), model(query, key, value), rtol=0, atol=1e-2)

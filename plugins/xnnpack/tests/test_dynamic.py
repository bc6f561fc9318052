"""Dynamic shapes stay delegated."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from harness import Fn, check, ops_on, partitions, reasons, trained

# The example's shape, the dynamic dims, and other shapes.
TOKENS = (2, 5, 8), (0, 1), [(1, 1, 8), (4, 9, 8), (3, 2, 8)]
IMAGES = (2, 4, 8, 8), (0, 2, 3), [(1, 4, 7, 11), (3, 4, 12, 9)]


def attention(m, x):
    q, k, v = (part.unflatten(-1, (2, 4)).transpose(1, 2) for part in m.qkv(x).chunk(3, -1))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


CASES = {
    "attention": (Fn(attention, qkv=nn.Linear(8, 24)), TOKENS),
    "norms": (trained(nn.Sequential(nn.LayerNorm(8), nn.RMSNorm(8), nn.Softmax(1))), TOKENS),
    "linear between views": (
        Fn(lambda m, x: m.fc(x.view(-1, 8)).view(*x.shape[:2], 2, 3).relu(), fc=nn.Linear(8, 6)),
        TOKENS,
    ),
    "addmm between views": (
        Fn(lambda m, x: torch.addmm(m.fc.bias, x.view(-1, 8), m.fc.weight).view(x.shape), fc=nn.Linear(8, 8)),
        TOKENS,
    ),
    "masked mean": (lambda x: (x * x[..., 0].sigmoid().unsqueeze(-1)).sum(1) / x[..., :1].sigmoid().sum(1), TOKENS),
    "reductions": (lambda x: (x.mean(1), x.sum((0, 1)), x.mean(), x[:, 0] * 2), TOKENS),
    "conv1d": (Fn(lambda m, x: m.conv(x.mT), conv=nn.Conv1d(8, 3, 3, padding=1)), TOKENS),
    "lstm of any batch": (
        Fn(lambda m, x: m.rnn(x, (x[None, :, 0] * 1,) * 2), rnn=nn.LSTM(8, 8, batch_first=True)),
        ((2, 3, 8), (0,), [(1, 3, 8), (5, 3, 8)]),
    ),
    "classifier": (
        nn.Sequential(nn.Conv2d(4, 6, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2)),
        IMAGES,
    ),
    "ceil pools": (nn.Sequential(nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(3, 2, 1, ceil_mode=True)), IMAGES),
    "group norm": (trained(nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4))), IMAGES),
    "upsampling": (
        lambda x: [F.interpolate(x, scale_factor=(2, 3), mode=mode) for mode in ("nearest", "bilinear")],
        IMAGES,
    ),
    "large depthwise": (nn.Conv2d(4, 4, 7, padding=3, groups=4), IMAGES),
    "transposed conv": (nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), IMAGES),
}


@pytest.mark.parametrize("name", CASES)
def test_one_delegate_call_serves_every_shape(name):
    model, (example, dims, others) = CASES[name]
    axes = {dim: Dim.DYNAMIC(max=12) for dim in dims}
    shapes = (axes,) if isinstance(model, nn.Sequential | nn.Conv2d | nn.ConvTranspose2d) else ((axes,),)
    program = check(model, example, more=[[shape] for shape in others], backends=["xnnpack"], dynamic_shapes=shapes)
    assert ops_on(program, "portable") == [], reasons(program, "xnnpack")
    assert len(partitions(program)) == 1


def test_causal_attention_of_dynamic_length_leaves_only_its_mask_outside():
    program = check(
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        (1, 2, 5, 4),
        more=[[(1, 2, 1, 4)], [(1, 2, 9, 4)]],
        backends=["xnnpack"],
        dynamic_shapes=(({2: Dim("n", max=9)},),),
    )
    assert ops_on(program, "xnnpack") == ["scaled_dot_product_attention"]


def test_a_view_that_cannot_be_delegated_leaves_the_arithmetic_delegated():
    program = check(
        lambda x: x.relu().flatten(0, 1).tanh().view(x.shape).exp(),
        (2, 5, 3),
        more=[[(3, 2, 3)]],
        backends=["xnnpack"],
        dynamic_shapes=(({0: Dim("batch", max=4), 1: Dim("n", max=9)},),),
    )
    assert ops_on(program, "portable") == ["view"]

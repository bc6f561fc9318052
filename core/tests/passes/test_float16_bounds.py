"""The bounds that decide whether a KV cache fits float16."""

import math

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, trained
from lowerkit.driver.passes import PASSES, Stage
from lowerkit.float16.bounds import Bounds
from toy import Toy

aten = torch.ops.aten


def find_bound(function, monkeypatch):
    """Return the model, and the bound of its result."""
    layers = {"fc": nn.Linear(16, 8), "rms": nn.RMSNorm(16), "norm": nn.LayerNorm(16)}
    layers["w"] = nn.Buffer(torch.randn(16, 8))
    model, found = trained(Fn(function, **layers)).requires_grad_(False), []

    def note_bound(method, _context):
        found.append(Bounds().of(method.results[0]).largest)

    monkeypatch.setitem(PASSES, Stage.BEFORE_PLACEMENT, [note_bound])
    whole = [aten.linear.default, aten.rms_norm.default]
    lowerkit.lower(model, torch.randn(3, 16), [Toy(whole, whole)], verify=False)
    return model, found[0]


def written_out(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.fc(m.rms(x)),
        lambda m, x: m.fc(m.norm(x)),
        lambda m, x: m.fc(m.rms.weight * written_out(x)),
        lambda m, x: (x * (x.pow(2).mean(-1, keepdim=True) + 1e-6) ** -0.5) @ m.w / 3,
        lambda m, x: m.fc(m.norm(x) - 2 * x.tanh()),
        lambda m, x: torch.cat([-m.fc(m.rms(x)), x.sin()], 1) * x.cos()[:, :1],
        lambda m, x: m.fc(written_out(x.view(-1, 4)).view(-1, 16)),
        lambda m, x: m.fc(m.rms(x)[:, :1] + m.rms(x).flip(0)),
    ],
)
def test_the_worst_input_stays_within_a_bound_that_is_not_far_above_it(function, monkeypatch):
    model, bound = find_bound(function, monkeypatch)
    x = torch.randn(64, 16, requires_grad=True)
    optimizer = torch.optim.Adam([x], 0.1, maximize=True)
    for _ in range(100):
        optimizer.zero_grad()
        model(x).abs().amax(-1).sum().backward()
        optimizer.step()
    worst = float(model(x * 1e3).abs().max().maximum(model(x).abs().max()).detach())
    assert worst <= bound * 1.0001 < 10 * worst


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.fc(x),
        lambda m, x: m.fc(m.rms(x) + x),
        lambda m, x: m.fc(x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6)),
        lambda m, x: m.fc(x.exp() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
        lambda m, x: m.fc(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) - 1e-6)),
        lambda m, x: m.fc(m.rms(x) / x.sin()),
        lambda m, x: m.fc(m.rms(x) * x.long().float()),
    ],
)
def test_what_no_norm_holds_has_no_bound(function, monkeypatch):
    assert find_bound(function, monkeypatch)[1] == math.inf

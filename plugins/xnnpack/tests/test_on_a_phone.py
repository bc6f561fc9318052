"""Repair and tuning through `device="adb:"`, with Debian's adbd in the place of a phone."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, ops_on
from lowerkit.files import user_cache
from lowerkit_xnnpack.arithmetic import sin
from lowerkit_xnnpack.ops import rule

pytestmark = pytest.mark.usefixtures("phone")


def test_a_planted_fault_is_found_and_cured(monkeypatch):
    op = torch.ops.aten.cos.default
    monkeypatch.setitem(rule._rules, op, replace(rule._rules[op], function=sin))
    model, x = Fn(lambda m, x: m.fc(x).cos().tanh(), fc=nn.Linear(8, 8)).eval(), torch.randn(4, 8)
    with pytest.warns(lowerkit.LowerkitWarning, match="aten.cos.default .* was taken off xnnpack"):
        cured = lowerkit.lower(model, x, device="adb:")
    assert (ops_on(cured, "portable"), cured.report.to_dict()["verification"]["device"]) == (["cos"], "adb:")
    torch.testing.assert_close(cured(x), model(x))


def test_tuning_times_the_forms_on_the_phone(monkeypatch):
    monkeypatch.setattr(user_cache, "read", lambda name: None)
    monkeypatch.setattr(user_cache, "write", lambda name, data: None)
    tuned = [lowerkit.backend("xnnpack", tune=True)]
    program = lowerkit.lower(nn.Conv2d(16, 32, 3, 2).eval(), torch.randn(1, 16, 32, 32), tuned, device="adb:")
    [choice] = program.report.to_dict()["tuning"]
    assert list(choice["ms"]) == ["direct", "im2col"]

"""Which forms convolutions take with no device. `test_tuning` shows that each form is right."""

import math
from itertools import pairwise

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, check, ops_on
from lowerkit_xnnpack import cost_model, form_choice
from lowerkit_xnnpack.options import ARM_CPUS, SME2_CPU, X86_CPUS

IMAGE = (1, 128, 16, 16)


@pytest.fixture
def forms(monkeypatch):
    """The forms in the partition that was compiled last."""
    found = []

    def noting(outputs, groups, max_growth):
        outputs = form_choice.apply_best_forms(outputs, groups, max_growth)
        found[:] = [group.chosen for group in groups]
        return outputs

    monkeypatch.setattr(cost_model, "apply_best_forms", noting)
    return found


def convolutions(*channels, stride=1):
    pairs = pairwise(channels)
    return nn.Sequential(*(nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), nn.ReLU()) for a, b in pairs))


def xnnpack(**options):
    return [lowerkit.backend("xnnpack", **options)]


def growth(program, model):
    return len(program.buffer) / sum(x.nbytes for x in model.parameters())


def test_by_default_wide_convolutions_take_winograds_form_within_a_modest_growth(forms):
    model = convolutions(128, 128, 128)
    program = check(model, IMAGE, backends=xnnpack(), tolerance=2e-5)
    assert forms == ["Winograd 2"] * 2
    assert growth(program, model) < 1.45
    assert "estimated to be fastest on most CPUs" in str(program.report)
    assert program.report.to_dict()["tuning"] == []


@pytest.mark.parametrize(
    ("model", "shape"),
    [(convolutions(8, 8), (1, 8, 64, 64)), (convolutions(256, 256), (1, 256, 4, 4))],
    ids=["few channels", "few pixels for its weights"],
)
def test_a_convolution_that_would_not_gain_stays_direct(forms, model, shape):
    assert "estimated" not in str(check(model, shape, backends=xnnpack(max_growth=4)).report)
    assert forms == ["direct"]


@pytest.mark.parametrize(("max_growth", "form"), [(1, "direct"), (4, "Winograd 4x4")])
def test_max_growth_needs_no_tuning(forms, max_growth, form):
    model = convolutions(128, 128)
    program = check(model, (1, 128, 48, 48), backends=xnnpack(max_growth=max_growth), tolerance=2e-5)
    assert forms == [form]
    assert growth(program, model) < max_growth + 0.1


@pytest.mark.parametrize(
    ("cpu", "model", "form"),
    [
        ("SME2", convolutions(128, 128), "direct"),
        ("any", convolutions(128, 128, stride=2), "direct"),
        ("x86_avx2", convolutions(128, 256, stride=2), "im2col"),
    ],
)
def test_a_named_class_of_cpu_gets_its_own_forms(forms, cpu, model, form):
    check(model, IMAGE, backends=xnnpack(cpu=cpu))
    assert forms == [form]


def test_every_class_has_weights_for_every_form():
    weights = cost_model._read_weights()
    assert set(weights) == {*ARM_CPUS, SME2_CPU, *X86_CPUS}
    assert all(len(by_form) == 6 and all(by_form.values()) for by_form in weights.values())


def test_a_weight_that_several_layers_share_is_not_stored_again():
    model = Fn(lambda m, x: m.conv(m.conv(x)), conv=nn.Conv2d(128, 128, 3, padding=1))
    assert growth(check(model, IMAGE, backends=xnnpack()), model) < 1.05


def test_float16_keeps_the_direct_form(forms):
    x = torch.randn(IMAGE)
    lowerkit.lower(model := convolutions(128, 128).eval(), x, quantize="fp16", verify=False)
    assert forms == []
    lowerkit.lower(model, x, verify=False)
    assert forms == ["Winograd 2"]


def test_inputs_that_do_not_suit_winograd_get_the_direct_form_and_no_fallback():
    model, x = nn.Conv2d(128, 128, 3, padding=1).eval(), torch.randn(IMAGE)
    x[0, 0, 8, 8] = math.inf
    with pytest.warns(lowerkit.LowerkitWarning, match="each op keeps its usual form"):
        program = lowerkit.lower(model, x)
    assert ops_on(program, "portable") == []
    torch.testing.assert_close(program(x), model(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cpu": "m4"}, "no class of CPU 'm4'. The choices: any, "), ({"cpu": "sme2", "tune": True}, "only one of them")],
)
def test_a_bad_class_is_refused(options, message):
    with pytest.raises(lowerkit.LowerkitError, match=message):
        lowerkit.lower(nn.ReLU(), torch.ones(1), xnnpack(**options))

"""Judging a result. Finding and curing a backend's faults is in the integration tests."""

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, check
from lowerkit import LowerkitError, Verify
from lowerkit.devices.host import sandbox
from lowerkit.passes.decompositions import registry
from lowerkit.targets.releases import Release
from lowerkit.upstream import runtime

X = torch.randn(4, 8)


def verification(program):
    return program.report.to_dict()["verification"]


def test_it_is_on_by_default_and_says_what_it_tried():
    program = lowerkit.lower(nn.Linear(8, 8), X, [], verify=Verify(inputs=[X * 2, {"input": -X}]))
    facts = verification(program)
    assert (facts["status"], facts["runners"], facts["demoted"]) == ("passed", {"portable": "real"}, [])
    assert [one["label"] for one in facts["inputs"]] == [
        "the example inputs",
        "Verify.inputs[0]",
        "Verify.inputs[1]",
        "fresh values",
        "zeros",
        "larger magnitudes",
        *["values of either sign"] * 12,
        "call 2 with the example",
    ]
    assert 0 <= facts["max_error"] < 1e-6
    assert str(program.report).partition("\nVerified: ")[2].startswith("agrees with PyTorch on 19 calls")


def test_a_further_input_that_does_not_fit_is_named():
    with pytest.raises(LowerkitError, match=r"Verify.inputs\[1\].*shape \[8\]"):
        lowerkit.lower(nn.ReLU(), X, [], verify=Verify(inputs=[X, X[0]]))


def test_a_result_that_cancels_to_nothing_passes():
    program = lowerkit.lower(Fn(lambda x: nn.functional.layer_norm(x, [300]).sum(1)), torch.randn(4, 300), [])
    assert verification(program)["status"] == "passed"


def test_topk_may_pick_any_of_equal_values():
    program = lowerkit.lower(Fn(lambda x: x.relu().topk(150).indices), torch.randn(200), [])
    assert verification(program)["status"] == "passed"


@pytest.mark.skipif(Release.from_version(runtime.VERSION) >= (1, 6), reason="that release has mended the kernel")
def test_a_faulty_kernel_is_found_and_rewritten(monkeypatch):
    monkeypatch.setitem(registry._REWRITES, torch.ops.aten.native_layer_norm.default, [])
    model = nn.Sequential(nn.ReLU(), nn.LayerNorm(64), nn.Tanh())
    with pytest.warns(lowerkit.LowerkitWarning, match="native_layer_norm.* in 1 .*rewritten"):
        program = check(model, torch.randn(3, 64) + 1000, backends=[], verify=True, tolerance=1e-3)
    assert [one["backend"] for one in verification(program)["demoted"]] == ["portable"]


@pytest.mark.slow
def test_a_faulty_kernel_with_no_way_round_is_named(monkeypatch):
    monkeypatch.setitem(registry._REWRITES, torch.ops.aten.convolution.default, [])
    with pytest.raises(LowerkitError, match=r"kernel for aten.convolution.* in 1 .*cannot compute"):
        lowerkit.lower(nn.Sequential(nn.ReLU(), nn.Conv3d(1, 1, 1)), torch.randn(1, 1, 2, 2, 2), [])


def test_a_worker_that_died_is_replaced():
    process = sandbox.start().process
    process.kill()
    process.wait()
    assert verification(lowerkit.lower(nn.ReLU(), X, []))["status"] == "passed"

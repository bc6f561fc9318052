"""Several backends in one program."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lowerkit
from harness import Fn, check, ops_on, reasons
from lowerkit.testing import assert_agrees

X = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3)).eval()


def runners(program):
    verification = program.report.to_dict()["verification"]
    assert (verification["status"], verification["demoted"]) == ("passed", [])
    return verification["runners"]


def test_xnnpack_takes_what_core_ml_does_not(model):
    program = lowerkit.lower(model, X, [lowerkit.backend("coreml", skip=nn.GroupNorm), "xnnpack"])
    assert (ops_on(program, "xnnpack"), ops_on(program, "portable")) == (["native_group_norm"], [])
    assert runners(program) == {"coreml": "simulated", "xnnpack": "real"}
    assert_agrees(program(X), model(X), 1e-2)


def test_xnnpack_takes_what_neutron_does_not(model):
    program = lowerkit.lower(model, X, ["nxp", "xnnpack"], quantize="int8", calibration=[X])
    assert ops_on(program, "nxp").count("convolution") == 2
    assert ("native_group_norm" in ops_on(program, "xnnpack"), ops_on(program, "portable")) == (True, [])
    assert any("native_group_norm" in reason for reason in reasons(program, "nxp"))
    assert runners(program) == {"nxp": "simulated", "xnnpack": "real"}
    assert_agrees(program(X), model(X), 8e-2)


def test_one_file_has_a_method_on_each(model):
    program = lowerkit.lower({name: lowerkit.Method(model, X, [name]) for name in ("coreml", "xnnpack")})
    assert all(op["backend"] == op["method"] for op in program.report.to_dict()["ops"])
    assert runners(program) == {"coreml": "simulated", "xnnpack": "real"}
    runner = lowerkit.load(program.buffer)
    assert_agrees(runner["coreml"](X), model(X), 1e-2)
    assert_agrees(runner["xnnpack"](X), model(X))


def test_xnnpack_behind_another_backend_attends_only_to_the_used_part_of_a_kv_cache():
    def step(m, query, place):
        m.cache.index_copy_(2, place, query.sin())
        return F.scaled_dot_product_attention(query, m.cache, m.cache, torch.arange(32).view(1, 32) <= place)

    model, query = Fn(step, cache=nn.Buffer(torch.zeros(1, 2, 32, 8))), (1, 2, 1, 8)
    later_calls = [(query, torch.tensor([place])) for place in (1, 2)]
    backends = [lowerkit.backend("coreml", skip="scaled_dot_product_attention"), "xnnpack"]
    program = check(model, query, torch.tensor([0]), more=later_calls, backends=backends, tolerance=1e-2)
    assert "sin" in ops_on(program, "coreml")
    assert "scaled_dot_product_attention" in ops_on(program, "xnnpack")
    assert "index_select" in ops_on(program, "portable")

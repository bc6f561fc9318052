"""ExecuTorch's own partitioners as backends."""

import pytest
import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn
from torch.export import Dim

import lowerkit
from harness import Fn, check, ops_on, partitions, reasons, trained

pytestmark = pytest.mark.slow

STOCK, IMAGE = "XnnpackPartitioner", (1, 3, 8, 8)


@pytest.fixture
def model():
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        Fn(lambda x: x.cumsum(1)),
        nn.Linear(6, 4),
        nn.Hardswish(),
    )
    return trained(nn.Sequential(*layers))


def test_stocks_xnnpack_is_placed_reported_and_verified(model):
    program = check(model, IMAGE, backends=[XnnpackPartitioner()], verify=True)
    report = program.report.to_dict()
    assert (report["verification"]["runners"], report["verification"]["demoted"]) == ({STOCK: "real"}, [])
    assert ({"convolution", "linear"} <= set(ops_on(program, STOCK)), len(partitions(program))) == (True, 2)
    assert ops_on(program, "portable") == ["cumsum"]
    assert reasons(program, STOCK) == ["the partitioner does not take it, and gives no reason"]


def test_it_shares_a_model_with_a_plugin_in_either_order(model):
    first = check(model, IMAGE, backends=[XnnpackPartitioner(), "xnnpack"])
    assert (ops_on(first, "xnnpack"), ops_on(first, "portable")) == (["cumsum"], [])
    last = check(model, IMAGE, backends=[lowerkit.backend("xnnpack", skip=nn.Linear), XnnpackPartitioner()])
    assert (ops_on(last, STOCK), ops_on(last, "portable")) == (["linear"], [])


def test_its_own_order_of_arguments_and_its_own_grouping_are_kept():
    def function(a, b, c):
        x, y = c - a, b / (a * a + 1)
        return y.sigmoid(), x, y

    specs = (4, 5), (4, 5), (4, 5)
    assert len(partitions(check(function, *specs, backends=[XnnpackPartitioner()]))) == 1
    assert len(partitions(check(function, *specs, backends=[XnnpackPartitioner(per_op_mode=True)]))) == 5


def test_dynamic_shapes_and_state():
    model = Fn(lambda m, x: m.fc(x) + m.seen.add_(1), fc=nn.Linear(4, 4), seen=nn.Buffer(torch.zeros(4)))
    shapes = (({0: Dim("batch", max=9)},),)
    program = check(model, (3, 4), more=[[(9, 4)], [(1, 4)]], dynamic_shapes=shapes, backends=[XnnpackPartitioner()])
    assert ops_on(program, "portable") == []


def test_verification_repairs_what_it_gets_wrong():
    """It runs the tanh form of GELU as the exact one."""
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU("tanh"), nn.Linear(8, 8)).eval()
    with pytest.warns(lowerkit.LowerkitWarning, match="gelu.* was taken off XnnpackPartitioner"):
        program = lowerkit.lower(
            model, torch.randn(9, 8) * 3, [XnnpackPartitioner()], verify=lowerkit.Verify(tolerance=1e-5)
        )
    assert (ops_on(program, STOCK), ops_on(program, "portable")) == (["linear", "linear"], ["gelu"])


def test_what_it_asks_to_keep_goes_through_the_central_filter(model):
    class Greedy(XnnpackPartitioner):
        def ops_to_not_decompose(self, program):
            return [torch.ops.aten.linear.default, torch.ops.aten.view.default, torch.ops.aten.add_.Tensor], None

    program = check(model, IMAGE, backends=[Greedy()])
    assert [one["granted"] for one in program.report.to_dict()["preserve"]] == [True, False, False]
    assert "linear" in ops_on(program, "Greedy")


@pytest.mark.long
def test_vulkan_is_lowered_and_said_not_to_be_verified(model):
    with pytest.warns(lowerkit.LowerkitWarning, match="this host cannot run the delegate of VulkanPartitioner"):
        program = lowerkit.lower(model, torch.randn(IMAGE), [VulkanPartitioner()])
    assert {"convolution", "addmm"} <= set(ops_on(program, "VulkanPartitioner"))
    assert str(program.report).startswith("Not ready")
    with pytest.raises(lowerkit.LowerkitError, match="needs the delegate VulkanBackend"):
        program(torch.randn(IMAGE))

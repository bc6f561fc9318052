"""`lowerkit.testing` fails a backend with a planted fault, and passes the same backend without it."""

import functools

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn
from lowerkit.errors import DynamicSizeError, ExportError
from lowerkit.plugin import Decline, HostRunner, Simulation, hookimpl
from lowerkit.testing import Conformance, RandomGraphs
from lowerkit.testing.agreement import quantization_noise
from lowerkit.testing.apps import accepts
from toy import Toy

aten = torch.ops.aten


class OneOp(Toy):
    """Takes one op, and runs a given function in its place."""

    def __init__(self, op, function):
        super().__init__([op])
        self.function = function

    @hookimpl
    def lowerkit_runner(self):
        function = self.function
        return HostRunner({"ToyBackend": lambda blob: Simulation(1, lambda inputs: [function(*inputs)])})


def gelu_backend(approximate):
    return OneOp(aten.gelu.default, functools.partial(F.gelu, approximate=approximate))


def suite(base, backend, **settings):
    """Return a subclass's instance, which pytest does not collect."""
    return type("Suite", (base,), {"backend": backend, **settings})()


def test_the_tanh_form_of_gelu_passes_its_case():
    backend = gelu_backend("tanh")
    suite(Conformance, backend).test_case("gelu_tanh")
    assert len(backend.partitions) == 1


def test_exact_gelu_fails_the_case_of_the_tanh_form():
    # At three times the default tolerance, so that the margin does not hang on the last digit.
    with pytest.raises(AssertionError, match="not close"):
        suite(Conformance, gelu_backend("none"), tolerance=3e-4).test_case("gelu_tanh")


def test_a_fallback_fails_only_a_case_that_is_named_as_delegated():
    suite(Conformance, Toy()).test_case("linear")
    with pytest.raises(AssertionError, match="toy has no such op"):
        suite(Conformance, Toy(), delegated=["linear"]).test_case("linear")


def test_a_decline_without_a_reason_fails():
    class Silent(Toy):
        @hookimpl
        def lowerkit_op_support(self, node):
            return Decline(" ")

    with pytest.raises(AssertionError, match="declined with no reason"):
        suite(Conformance, Silent()).test_case("linear")


@pytest.mark.filterwarnings("ignore::lowerkit.LowerkitWarning")
def test_an_exception_in_a_rule_fails_even_where_warnings_are_ignored():
    class Buggy(Toy):
        @hookimpl
        def lowerkit_op_support(self, node):
            return node.no_such_attribute

    with pytest.raises(AssertionError, match="no_such_attribute") as failure:
        suite(Conformance, Buggy()).test_case("linear")
    assert isinstance(failure.value.__cause__, AttributeError)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using padding=.same.")
def test_random_graphs_fail_a_backend_that_declines_everything():
    with pytest.raises(pytest.fail.Exception, match="takes no op"):
        suite(RandomGraphs, Toy()).test_random_graphs()


@pytest.mark.slow
def test_random_graphs_pass_a_backend_whose_only_op_was_never_drawn():
    backend = OneOp(aten.erf.default, torch.erf)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lowerkit.testing.random_ops.UNARY", ["{x}.sin()"])
        suite(RandomGraphs, backend).test_random_graphs()
    assert [node.target for partition in backend.partitions for node in partition.nodes] == [aten.erf.default]


def test_noise_is_that_of_the_worst_result_and_nan_is_the_worst_of_all():
    exact = [torch.ones(4), torch.full((4,), 100.0), torch.zeros(4), torch.arange(4)]
    assert quantization_noise([exact[0] * 1.25, exact[1] + 1, *exact[2:]], exact) == pytest.approx(0.25)
    assert quantization_noise([exact[0] * torch.nan, *exact[1:]], exact) > 1


def test_a_call_is_accepted_only_at_the_sizes_that_were_lowered_for():
    rows = ({0: Dim("rows", max=4)},)
    program = lowerkit.lower(nn.Tanh(), torch.ones(2, 3), backends=[], dynamic_shapes=rows, verify=False)
    assert [accepts(program, [torch.ones(shape)]) for shape in [(4, 3), (5, 3), (2, 4)]] == [True, False, False]


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: x.sin() if x.sum() > 0 else x.cos(), ExportError),
        (lambda x: F.max_pool3d(x, 2, ceil_mode=True), DynamicSizeError),
    ],
)
def test_the_refusals_that_random_graphs_pass_over_have_their_own_types(function, error):
    width = (({3: Dim.AUTO(min=2, max=11)},),)
    with pytest.raises(error):
        lowerkit.lower(Fn(function), torch.ones(1, 2, 4, 6), backends=[], dynamic_shapes=width, verify=False)

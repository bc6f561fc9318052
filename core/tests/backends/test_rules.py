"""The rule machinery and layout inference, on a builder that only takes notes."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn, ops_on, reasons
from lowerkit.plugin import (
    CHANNELS_LAST,
    INHERITED,
    PERMUTED,
    BackendInfo,
    Builder,
    Compiled,
    Rules,
    Symbolic,
    TensorType,
    contiguous,
    hookimpl,
    require,
    reshaped_order,
)
from prequantized import by_torchao
from toy import aten

NHWC = (0, 2, 3, 1)


class Notes(Builder):
    def input(self, tensor):
        return tensor

    def constant(self, data, *, shared=False):
        return TensorType(tuple(data.shape), data.dtype, contiguous(data.dim()))

    def arrange(self, x, order):
        return replace(x, order=order)


class Ruled:
    def __init__(self):
        self.rule = Rules(Notes)

    @hookimpl
    def lowerkit_backend(self):
        return BackendInfo("ruled", "RuledBackend")

    @hookimpl
    def lowerkit_format_passes(self):
        return [self.rule.infer_formats]

    @hookimpl
    def lowerkit_op_support(self, node, formats):
        return self.rule.support(node, formats)

    @hookimpl
    def lowerkit_compile(self, partitions):
        return {
            name: [self.rule.emit(one, Notes()) and Compiled(b"-") for one in listed]
            for name, listed in partitions.items()
        }

    def lower(self, model, *inputs, **options):
        return lowerkit.lower(
            model if isinstance(model, nn.Module) else Fn(model), inputs, [self], verify=False, **options
        )


@pytest.fixture
def backend():
    return Ruled()


def test_an_argument_that_the_rule_does_not_take_must_have_its_default(backend):
    backend.rule(aten.gelu.default)(lambda x: x)
    program = backend.lower(lambda x: (aten.gelu(x), aten.gelu(x, approximate="tanh")), torch.randn(3))
    assert ops_on(program, "ruled") == ["gelu"]
    assert reasons(program, "ruled") == ["approximate=tanh is not supported"]


def test_a_result_of_the_wrong_shape_is_declined(backend):
    @backend.rule(aten.avg_pool2d.default)
    def rounds_down(x, kernel, stride, padding, _ceil_mode):
        return replace(x, shape=(*x.shape[:2], x.shape[2] // 2, x.shape[3] // 2))

    program = backend.lower(nn.AvgPool2d(2, ceil_mode=True), torch.randn(1, 1, 23, 23))
    assert reasons(program, "ruled") == [
        "its result would have shape [1, 1, 11, 11], where PyTorch's has [1, 1, 12, 12]"
    ]


def test_a_builder_without_integers_gets_a_quantized_weight_as_floats(backend):
    dtypes = set()
    backend.rule(aten.addmm.default)(lambda bias, x, weight, *, out: dtypes.add(weight.dtype) or out)
    program = backend.lower(by_torchao(nn.Sequential(nn.Linear(8, 4)), bits=8), torch.randn(2, 8))
    assert (ops_on(program, "ruled"), dtypes) == (["addmm"], {torch.float32})


def test_arguments_are_normalized(backend):
    seen = []
    backend.rule(aten.avg_pool2d.default)(lambda x, kernel, stride, pad, *, out: seen.append((kernel, pad)) or out)
    backend.rule(aten.unsqueeze.default, aten._softmax.default)(lambda x, dim, _=None, *, out: seen.append(dim) or out)
    backend.lower(lambda x: F.avg_pool2d(x, [2]).unsqueeze(-1).softmax(-2), torch.randn(1, 1, 4, 4))
    assert seen[:3] == [([2, 2], [0, 0]), 4, 3]


def test_a_result_that_the_rule_cannot_give_declines_only_where_it_is_used(backend):
    backend.rule(aten.max.dim)(lambda x, dim, *, out: (out, None))
    program = backend.lower(lambda x: (x.max(0).values, x.max(1).indices), torch.randn(2, 3))
    assert ops_on(program, "ruled") == ["max"]
    assert "result 1 is used" in reasons(program, "ruled")[0]


def test_dynamic_sizes_are_symbolic_and_arguments_that_hold_one_are_opt_in(backend):
    seen = []
    backend.rule(aten.relu.default)(lambda x: seen.append(x.shape) or x)
    backend.rule(aten.constant_pad_nd.default)(lambda x, pad, value, *, out: out)
    shapes = (({0: Dim("n", max=8)},),)
    program = backend.lower(lambda x: F.pad(x.relu(), (0, x.shape[0])), torch.randn(4, 3), dynamic_shapes=shapes)
    size, fixed = seen[0]
    assert isinstance(size, Symbolic)
    assert (fixed, size * 2 - size, size - size) == (3, size, 0)
    with pytest.raises(TypeError):
        _ = size > 1
    assert reasons(program, "ruled") == ["pad depends on a dynamic size"]


def test_a_rule_that_raises_declines_and_says_so(backend):
    backend.rule(aten.relu.default)(lambda x: 1 / 0)
    with pytest.warns(lowerkit.LowerkitWarning, match="'ruled' has a bug.*ZeroDivisionError") as caught:
        program = backend.lower(torch.relu, torch.randn(2))
    assert "ZeroDivisionError" in reasons(program, "ruled")[0]
    warning = caught.pop(lowerkit.LowerkitWarning)
    assert warning.category is lowerkit.LowerkitWarning
    assert isinstance(warning.message.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("between", "order"),
    [
        (torch.tanh, NHWC),
        (lambda x: x.permute(0, 2, 3, 1), (0, 1, 2, 3)),
        (lambda x: x.permute(1, 0, 2, 3), (1, 2, 3, 0)),
        (torch.erf, (0, 1, 2, 3)),  # Unknown to the backend.
        (torch.sigmoid, (0, 1, 2, 3)),  # Known, and declined.
    ],
)
def test_a_format_passes_through_known_ops_and_stops_at_others(backend, between, order):
    seen = []
    backend.rule(aten.avg_pool2d.default, layout=CHANNELS_LAST)(lambda x, kernel, *, out: out)
    backend.rule(aten.tanh.default, layout=INHERITED)(lambda x: x)
    backend.rule(aten.sigmoid.default, layout=INHERITED)(lambda x: require(False, "no"))
    backend.rule(aten.permute.default, layout=PERMUTED)(lambda x, dims, *, out: out)
    backend.rule(aten.relu.default, layout=INHERITED)(lambda x: seen.append(x.order) or x)
    backend.lower(lambda x: between(F.avg_pool2d(x, 2)).relu(), torch.randn(2, 3, 8, 8))
    assert seen[-2:] == [order, order], "the last dry run and the real one"


@pytest.mark.parametrize(
    ("shape", "order"),
    [((2, 6, 20), (0, 2, 1)), ((2, 2, 3, 4, 5), (0, 3, 4, 1, 2)), ((2, 6, 1, 20), (0, 2, 3, 1)), ((2, 120), None)],
)
def test_a_reshape_keeps_data_in_place_where_an_order_describes_it(shape, order):
    assert reshaped_order(TensorType((2, 6, 4, 5), torch.float32, NHWC), shape) == order

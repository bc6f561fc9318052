"""A quantized weight keeps its integers, bits, scales and zero points from where it is made to the file."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lowerkit
from harness import Fn, check, ops_on
from lowerkit import ir
from lowerkit.ir.quantized import int8_scales, round_to_int8
from lowerkit.quantize.layers.weights import Int4Format, round_to_nearest
from lowerkit.upstream import exir  # noqa: F401  (registers the quantized ops)
from toy import Toy

aten, pt2e, torchao = torch.ops.aten, torch.ops.quantized_decomposed, torch.ops.torchao
X = torch.randn(2, 64)


def weights_seen_by_a_backend(model, x=X, ops=(aten.linear.default,)):
    """Return the quantized weight of each of the `ops`, or None, and check that it stands for the node's floats."""
    backend = Toy(claims=ops, preserve=ops)
    lowerkit.lower(model.eval(), x, [backend], verify=False)
    constants = [node.args[1] for partition in backend.partitions for node in partition.nodes]
    for constant in constants:
        if weight := ir.quantized_weight(constant):
            assert weight.integers.dtype == torch.int8
            torch.testing.assert_close(weight.dequantize(), ir.constant(constant))
    return [ir.quantized_weight(constant) for constant in constants]


def dequantizing(use, integers, zero_point, low, high, block=(1, 64)):
    """Return a model that dequantizes its weight as torchao does, and computes `use(x, weight)`."""
    blocks = [size // width for size, width in zip(integers.shape, block, strict=True)]

    def forward(m, x):
        return use(x, torchao.dequantize_affine(m.integers, block, m.scales, m.zeros, integers.dtype, low, high))

    zeros = torch.as_tensor(zero_point).expand(blocks).contiguous()
    return Fn(forward, integers=nn.Buffer(integers), scales=nn.Buffer(torch.rand(blocks) + 0.5), zeros=nn.Buffer(zeros))


def integers_in(low, high, dtype=torch.int8, shape=(8, 64)):
    return torch.randint(low, high + 1, shape).to(dtype)


@pytest.mark.parametrize(
    ("values", "dtype", "declared", "zero_point", "bits", "shift"),
    [
        pytest.param((-128, 127), torch.int8, (-128, 127), 0, 8, 0, id="symmetric"),
        pytest.param((-128, 127), torch.int8, (-128, 127), 5, 8, 0, id="asymmetric"),
        pytest.param((-3, 3), torch.int8, (-127, 127), 0, 8, 0, id="int8 with small values"),
        pytest.param((-8, 7), torch.int8, (-8, 7), -2, 4, 0, id="int4"),
        pytest.param((-8, 7), torch.int8, (None, None), 0, 4, 0, id="no range is declared"),
        pytest.param((-99, 99), torch.int8, (-8, 7), 0, 8, 0, id="values outside the declared range"),
        pytest.param((-8, 7), torch.int8, (-8, 7), 20, 8, 0, id="a zero point outside 4 bits"),
        pytest.param((0, 255), torch.uint8, (0, 255), 100, 8, 128, id="uint8"),
        pytest.param((0, 255), torch.uint8, (0, 255), 128, 8, 128, id="uint8 that is symmetric once shifted"),
        pytest.param((0, 15), torch.uint8, (0, 15), 3, 4, 8, id="uint4"),
        pytest.param((0, 15), torch.int8, (None, None), 0, 8, 0, id="a symmetric weight stays so"),
    ],
)
def test_an_adopted_weight_has_the_models_integers(values, dtype, declared, zero_point, bits, shift):
    integers = integers_in(*values, dtype)
    [weight] = weights_seen_by_a_backend(dequantizing(F.linear, integers, zero_point, *declared))
    assert weight.bits == bits
    assert torch.equal(weight.integers.int(), integers.int() - shift)
    if zero_point == shift:
        assert weight.zero_points is None
    else:
        assert weight.zero_points.tolist() == [[zero_point - shift]] * 8


def test_a_zero_point_that_no_int8_holds_leaves_the_weight_in_float():
    assert weights_seen_by_a_backend(dequantizing(F.linear, integers_in(-128, 127), 300, -128, 127)) == [None]


@pytest.mark.parametrize(
    ("dequantize", "blocks"),
    [
        (lambda m: pt2e.dequantize_per_channel(m.integers, m.scales, m.zeros, 0, 0, 255, torch.uint8), (8, 1)),
        (lambda m: pt2e.dequantize_per_tensor(m.integers, 0.1, 7, 0, 255, torch.uint8), (1, 1)),
    ],
    ids=["per channel", "per tensor"],
)
def test_pt2e_weights_are_adopted_with_their_zero_points(dequantize, blocks):
    model = Fn(
        lambda m, x: F.linear(x, dequantize(m)),
        integers=nn.Buffer(integers_in(0, 255, torch.uint8)),
        scales=nn.Buffer(torch.rand(8)),
        zeros=nn.Buffer(torch.arange(8)),
    )
    [weight] = weights_seen_by_a_backend(model)
    assert (weight.bits, weight.scales.shape, weight.zero_points.shape) == (8, blocks, blocks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_torchaos_asymmetric_weights_are_adopted(dtype):
    from torchao.quantization import IntxWeightOnlyConfig, MappingType, PerGroup, quantize_

    model = nn.Sequential(nn.Linear(64, 8)).to(dtype)
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32), MappingType.ASYMMETRIC))
    [weight] = weights_seen_by_a_backend(model, X.to(dtype))
    assert (weight.bits, weight.zero_points.shape) == (4, (8, 2))
    assert torch.equal(weight.integers, model[0].weight.qdata)


@pytest.mark.parametrize(
    "transpose",
    [lambda w: w.t(), lambda w: w.T, lambda w: w.transpose(-1, 0), lambda w: w.permute(1, 0)],
    ids=["t", "T", "transpose", "permute"],
)
def test_a_transposed_weight_stays_quantized(transpose):
    integers = integers_in(-128, 127)
    model = dequantizing(lambda x, w: torch.mm(x, transpose(w)), integers, torch.arange(8).view(8, 1), -128, 127)
    [weight] = weights_seen_by_a_backend(model, ops=[aten.mm.default])
    assert torch.equal(weight.integers, integers.T)
    assert weight.zero_points.tolist() == [list(range(8))]


@pytest.mark.parametrize(
    ("shape", "block", "view", "blocks"),
    [
        pytest.param((24, 64), (1, 64), lambda w: w.chunk(3)[1], (8, 1), id="chunk"),
        pytest.param((8, 128), (1, 32), lambda w: w[2:, 64:], (6, 2), id="slice of groups"),
        pytest.param((8, 128), (1, 32), lambda w: w[:, 16:80], (8, 4), id="slice across groups"),
        pytest.param((16, 32), (1, 32), lambda w: w.view(8, 64), (8, 2), id="rows become groups"),
        pytest.param((8, 4, 16), (1, 4, 16), lambda w: w.flatten(1), (8, 1), id="flatten"),
        pytest.param((3, 8, 64), (1, 1, 64), lambda w: w[2], (8, 1), id="select"),
    ],
)
def test_a_view_of_a_weight_stays_quantized(shape, block, view, blocks):
    integers = integers_in(-128, 127, shape=shape)
    model = dequantizing(lambda x, w: F.linear(x, view(w)), integers, 3, -128, 127, block)
    [weight] = weights_seen_by_a_backend(model)
    assert torch.equal(weight.integers, view(integers))
    assert weight.scales.shape == weight.zero_points.shape == blocks


@pytest.mark.parametrize(
    ("use", "zero_point", "why"),
    [
        (F.linear, 5, "which its portable kernel needs"),
        (F.linear, 300, "is no longer int8"),
        (lambda x, w: F.linear(x, w.tanh()), 0, "is no longer int8"),
    ],
    ids=["portable", "a zero point out of range", "arithmetic"],
)
def test_the_report_says_where_a_quantized_weight_is_stored_in_float(use, zero_point, why):
    program = check(dequantizing(use, integers_in(-128, 127), zero_point, -128, 127), X, backends=[])
    [note] = [note for note in program.report.to_dict()["notes"] if "is stored in float" in note]
    assert why in note


@pytest.mark.parametrize(
    ("bounds", "block", "zero_point", "expected"),
    [
        ((-128, 127), (1, 64), 0, 512 + 8 * 4),
        ((-128, 127), (1, 32), 0, 512 + 16 * 4),
        ((-8, 7), (1, 64), 0, 256 + 8 * 2),
        ((-8, 7), (1, 32), 1, 256 + 16 * 2 + 16),
    ],
)
def test_the_report_counts_a_weights_bytes_by_its_bits(bounds, block, zero_point, expected):
    model, ops = dequantizing(F.linear, integers_in(*bounds), zero_point, *bounds, block), [aten.linear.default]
    program = lowerkit.lower(model.eval(), X, [Toy(ops, ops)], verify=False)
    assert [op["weight_bytes"] for op in program.report.to_dict()["ops"]] == [expected]


def test_an_addmm_that_becomes_a_linear_stays_quantized():
    def project(x, weight):
        return torch.addmm(torch.ones(8), x.view(-1, 64), weight).view(2, 3, 8)

    integers = integers_in(-128, 127, shape=(64, 8))
    [weight] = weights_seen_by_a_backend(dequantizing(project, integers, 3, -128, 127, (64, 1)), torch.randn(2, 3, 64))
    assert torch.equal(weight.integers, integers.T)


def test_equal_floats_with_other_scales_are_not_merged():
    def forward(m, x):
        coarse = pt2e.dequantize_per_tensor(m.coarse, 0.5, 0, -128, 127, torch.int8)
        fine = pt2e.dequantize_per_tensor(m.fine, 0.25, 0, -128, 127, torch.int8)
        return F.linear(x, coarse), F.linear(x.sin(), fine)

    integers = integers_in(-60, 60)
    weights = weights_seen_by_a_backend(Fn(forward, coarse=nn.Buffer(integers), fine=nn.Buffer(integers * 2)))
    assert sorted(weight.scales.item() for weight in weights) == [0.25, 0.5]


@pytest.mark.parametrize(
    "block", [(1, 256), (1, 64), (500, 256), (500, 1), (50, 128)], ids=["rows", "groups", "whole", "columns", "tiles"]
)
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_an_asymmetric_table_stays_int8_in_the_file(block, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    integers = integers_in(low, high, dtype, (500, 256))
    zero_points = integers_in(low, high, torch.int32, (500 // block[0], 256 // block[1]))
    model = dequantizing(F.embedding, integers, zero_points, low, high, block)
    program = check(model, torch.randint(500, (2, 5)), backends=[])
    assert "sub" in ops_on(program, "portable")
    assert len(program.buffer) < 1.2 * integers.nbytes


def test_a_weight_rounded_to_int8_has_8_bits_however_small_its_integers_are():
    data = torch.randn(8, 64)
    weight = round_to_int8(data, int8_scales(data, 0, at_least=1.0))
    assert (weight.bits, weight.zero_points) == (8, None)
    assert torch.equal(weight.integers, data.round().to(torch.int8))


def test_int4_groups_run_along_the_inputs_of_either_layout():
    data = torch.randn(8, 64)
    weight, transposed = (round_to_nearest(x, dim, 4, Int4Format(32)) for x, dim in ((data, 0), (data.T, 1)))
    assert (weight.bits, weight.scales.shape, weight.integers.min(), weight.integers.max()) == (4, (8, 2), -8, 7)
    assert torch.equal(transposed.dequantize(), weight.dequantize().T)
    assert (weight.dequantize() - data).norm() < 0.1 * data.norm()


@pytest.mark.parametrize("dtypes", [[torch.bfloat16], [torch.float16], [torch.float16, torch.bfloat16]], ids=str)
def test_int4_scales_are_positive_and_exact_in_each_dtype_that_is_asked_for(dtypes):
    data = torch.randn(4, 64) * torch.tensor([[0], [1e-9], [1e-4], [1]])
    scales = round_to_nearest(data, 0, 4, Int4Format(32, dtypes)).scales
    assert scales.min() > 0 and all(torch.equal(scales.to(dtype).float(), scales) for dtype in dtypes)

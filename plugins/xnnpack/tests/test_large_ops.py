"""Ops whose kernels are slow, and which are written in other ops once they are large. benchmarks/ops.py times them."""

import math
from functools import partial

import pytest
import torch
from torch import nn, rand, randint, randn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import as_module, check, inputs_from, ops_on

SLOW_KERNELS = {"convolution", "addmm", "index_put", "gather", "grid_sampler_2d", "flip", "permute"}
IMAGE = (2, 8, 17, 19)
long = partial(pytest.param, marks=pytest.mark.long)


def draw(high, *shape, low=0):
    return randint(low, high, shape, generator=torch.Generator().manual_seed(math.prod(shape)))


# A third of the rows go to one target, and some targets get none.
TARGETS = torch.cat([draw(90, 400), torch.full((200,), 7)])
BAGS = draw(50, 600), torch.tensor([0, 0, 3, 40, 41, 500, 600])


def spread(index, rows):
    return index.unsqueeze(-1).expand(*index.shape, rows.shape[-1])


def sample(**options):
    return partial(F.grid_sample, **options), IMAGE, (2, 16, 18, 2)


def scatter_rows(how, **options):
    return lambda x, i, rows: x.scatter_reduce(0, spread(i, rows), rows, how, **options), (100, 8), TARGETS, (600, 8)


CASES = {
    "computed weight": (partial(F.conv2d, padding=1, groups=2), IMAGE, (6, 4, 3, 3), (6,)),
    "computed weight, strided": (partial(F.conv2d, stride=(3, 2), dilation=(2, 1)), IMAGE, (4, 8, 2, 3)),
    "computed weight, transposed": (
        partial(F.conv_transpose2d, stride=(2, 1), padding=1, output_padding=(1, 0), dilation=2, groups=2),
        IMAGE,
        (8, 3, 3, 2),
    ),
    "computed weight, long": (partial(F.conv1d, stride=2), (1, 2, 2100), (3, 2, 75)),
    "unfold": (lambda x: F.unfold(x, (3, 2), (1, 2), 1, (2, 1)) * 2, IMAGE),
    "fold": (nn.Fold((17, 19), 3, padding=1, stride=(2, 1)), (2, 18, 171)),
    "trilinear": (nn.Upsample(scale_factor=(2, 1.5, 2), mode="trilinear"), (2, 3, 4, 6, 7)),
    "two indices": (lambda x, i: x[:, :, i[0], i[1]], IMAGE, draw(17, 2, 400, low=-17)),
    "indices that stand apart": (lambda x, i: x[i % 2, :, i], IMAGE, draw(17, 40, low=-17)),
    "gather of rows": (lambda x, i: x.gather(1, spread(i, x)), (2, 50, 16), draw(50, 2, 200)),
    "index_copy": (lambda x, i, y: x.index_copy(1, i, y), (2, 300, 16), torch.arange(0, 300, 2), (2, 150, 16)),
    "index_add": (lambda x, i, rows: x.index_add(0, i, rows), (100, 8), TARGETS, (600, 8)),
    "largest rows": scatter_rows("amax", include_self=False),
    "bags": (nn.EmbeddingBag(50, 8, padding_idx=3), *BAGS),
    "grid_sample": sample(align_corners=False),
    "grid_sample, reflected": sample(mode="bicubic", padding_mode="reflection", align_corners=True),
    "grid_sample, nearest": sample(mode="nearest", padding_mode="border", align_corners=False),
    "grid_sample, a volume": (partial(F.grid_sample, align_corners=False), (2, 3, 5, 6, 7), (2, 9, 10, 8, 3)),
    "flip": (lambda x: x.flip(1), (64, 600)),
    "irfft of an odd length": (lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2, 1025), (72, 1025)),
    "float64": (nn.Linear(64, 64).double(), randn(80, 64).double()),
}
# The transpositions of these are too small to be worth a delegate call.
MAY_TRANSPOSE = {"indices that stand apart", "grid_sample, nearest"}


@pytest.mark.parametrize("name", [long(name) if ", " in name else name for name in CASES])
def test_large_op_avoids_the_slow_kernels(name):
    program = check(*CASES[name], backends=["xnnpack"])
    assert not (SLOW_KERNELS - {"permute"} if name in MAY_TRANSPOSE else SLOW_KERNELS) & {*ops_on(program, "portable")}


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_large_op_is_right_without_a_backend(name):
    check(*CASES[name], backends=[])


def test_rewrite_that_needs_a_backend_is_left_out_without_one():
    assert ops_on(check(*CASES["grid_sample"], backends=[]), "portable") == ["grid_sampler_2d"]


@pytest.mark.parametrize("how", ["sum", long("prod")])
def test_infinity_and_nan_stay_in_their_own_target(how):
    function, x, targets, _ = scatter_rows(how)
    rows = rand(600, 8) * 0.2 + 0.9
    rows[0, 0], rows[1, 1], rows[-1, 2] = math.inf, math.nan, -math.inf
    check(function, x, targets, rows, backends=["xnnpack"])


@pytest.mark.long
def test_number_of_rows_and_of_targets_may_be_dynamic():
    count, edges = Dim("count", max=200), Dim("edges", max=900)
    more = [((1, 8), draw(1, 900), (900, 8)), ((200, 8), draw(200, 1), (1, 8))]
    shapes = (({0: count}, {0: edges}, {0: edges}),)
    for case in (CASES["index_add"], CASES["largest rows"]):
        check(*case, backends=["xnnpack"], dynamic_shapes=shapes, more=more)


@pytest.mark.parametrize(("name", "index"), [("two indices", 17), ("gather of rows", 50), long("index_add", 100)])
def test_index_out_of_range_is_refused_and_not_taken_for_the_next_row(name, index):
    function, *specs = CASES[name]
    inputs = [x.clone() for x in inputs_from(*specs)]
    program = lowerkit.lower(as_module(function), tuple(inputs), verify=False)
    inputs[1].view(-1)[0] = index
    with pytest.raises(lowerkit.LowerkitError):
        program(*inputs)


def test_memory_of_scatter_reduce_follows_the_rows_and_not_their_product_with_the_targets():
    inputs = (4000,), draw(4000, 4000), (4000,)
    program = check(lambda x, i, y: x.scatter_reduce(0, i, y, "amin"), *inputs, backends=["xnnpack"])
    assert program.report.to_dict()["methods"]["forward"]["arena_bytes"] < 4000 * 200


@pytest.mark.long
@pytest.mark.parametrize("how", ["mean", "amax"])
def test_scatter_reduce_takes_a_selection_that_may_be_empty(how):
    def scatter_positive(x, index, values):
        return x.scatter_reduce(0, index[values > 0], values[values > 0], how)

    check(scatter_positive, (100,), TARGETS, (600,), backends=["xnnpack"], more=[((100,), TARGETS, -rand(600))])


def test_resize_of_a_long_dim_stores_only_the_band_of_its_matrix():
    program = check(nn.Upsample((4, 900), mode="bicubic"), (1, 2, 4, 640), backends=["xnnpack"])
    assert not ops_on(program, "portable")
    assert len(program.buffer) < 640 * 900 * 4 / 5


@pytest.mark.parametrize("align_corners", [False, long(True)])
def test_bicubic_resize_to_a_dynamic_size_takes_one_side_at_a_time(align_corners):
    def resize(x, like):
        return F.interpolate(x, like.shape, mode="bicubic", align_corners=align_corners)

    shapes = ((None, {0: Dim("height", max=200), 1: Dim("width", max=200)}),)
    more = [((1, 4, 9, 7), size) for size in [(200, 200), (3, 1), (9, 7)]]
    program = check(resize, (1, 4, 9, 7), (20, 30), backends=["xnnpack"], dynamic_shapes=shapes, more=more)
    assert program.report.to_dict()["methods"]["forward"]["arena_bytes"] < 7 * (4 * 200 * 200 * 4)


@pytest.mark.parametrize("name", ["two indices", "indices that stand apart"])
def test_several_indices_become_one(name):
    ops = lowerkit.lower(as_module(CASES[name][0]), inputs_from(*CASES[name][1:]), verify=False).report.to_dict()["ops"]
    # `index` is left only to look up each index's offset.
    assert [len(op["results"][0]["shape"]) for op in ops if op["op"] == "aten.index.Tensor"] == [1, 1]

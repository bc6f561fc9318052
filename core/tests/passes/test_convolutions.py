"""The passes that take arithmetic out of convolutional networks: which layers are left, and what they compute."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn, as_module, inputs_from, trained
from lowerkit import ir
from lowerkit.driver.passes import PASSES, Stage
from lowerkit.ir import op_info
from lowerkit.ir.evaluate import run
from lowerkit.ir.invariants import find_violations
from lowerkit.plugin import Int8, Quantizer, hookimpl
from toy import Toy


class Quantizing(Toy):
    """Takes convolutions, also quantized ones."""

    def __init__(self):
        super().__init__([torch.ops.aten.convolution.default])

    @hookimpl
    def lowerkit_quantizer(self):
        return Quantizer(("int8-dynamic",), lambda node: Int8.WEIGHTED)


class Stop(BaseException):
    """This ends a lowering, and holds its graph."""


@pytest.fixture
def rewrite(monkeypatch):
    """Return a function that gives a model's graph after the float passes, and compares that with the model."""

    def stop(method, _context):
        raise Stop(method)

    monkeypatch.setitem(PASSES, Stage.IN_FLOAT, [*PASSES[Stage.IN_FLOAT], stop])

    def rewritten(model, *specs, more=(), backend=None, **options):
        model = trained(as_module(model))
        with pytest.raises(Stop) as stopped:
            lowerkit.lower(model, inputs_from(*specs), [backend or Quantizing()], **options)
        [method] = stopped.value.args
        assert not list(find_violations(method))
        for call in (specs, *more):
            inputs = inputs_from(*call)
            wanted = ir.tensors(model(*inputs))
            torch.testing.assert_close(list(run(method, inputs, {})), wanted, atol=2e-5, rtol=1e-4, equal_nan=True)
        return method

    return rewritten


def families(method):
    return [op_info.family(node) for node in method.ops()]


def layers(method):
    """Return the shape of each convolution's weight, and the height of its result."""
    found = [node for node in method.ops() if op_info.family(node) == "convolution"]
    return [(tuple(ir.value(node.args[1]).shape), ir.largest_shape(node)[2]) for node in found]


def with_norm(*args, **kwargs):
    layer = nn.Conv2d(*args, **kwargs)
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels))


def summed(*branches):
    return Fn(lambda m, x: sum(branch(x) for branch in m.branches), branches=nn.ModuleList(branches))


def scaled_difference(m, x):
    return x + torch.linspace(-1, 1, 4).view(4, 1, 1) * torch.sub(m.a(x), m.norm(x), alpha=2)


MERGED = {
    "RepVGG": (summed(with_norm(4, 4, 1), with_norm(4, 4, 3, 1, 1), nn.BatchNorm2d(4)), (4, 4, 3, 3)),
    "alone": (summed(with_norm(4, 6, 1)), (6, 4, 1, 1)),
    "strided": (summed(with_norm(4, 6, 3, 2, 1), with_norm(4, 6, 3, 2, 1), with_norm(4, 6, 1, 2)), (6, 4, 3, 3)),
    "depthwise": (summed(nn.Conv2d(4, 4, 3, 1, 2, 2, 4), nn.Conv2d(4, 4, 5, 1, 2, 1, 4), nn.Identity()), (4, 1, 5, 5)),
    "grouped": (summed(nn.Conv2d(4, 8, 3, 1, 1, groups=2), nn.Conv2d(4, 8, 1, groups=4)), (8, 2, 3, 3)),
    "asymmetric": (summed(*(nn.Conv2d(4, 3, k, padding="same") for k in [(1, 3), (3, 1), 3])), (3, 4, 3, 3)),
    "scaled": (Fn(scaled_difference, a=with_norm(4, 4, 3, 1, 1, groups=2), norm=nn.BatchNorm2d(4)), (4, 2, 3, 3)),
}


@pytest.mark.parametrize("name", MERGED)
def test_parallel_branches_become_one_convolution(name, rewrite):
    model, weight = MERGED[name]
    method = rewrite(model, (2, 4, 7, 6))
    assert (families(method), layers(method)[0][0]) == (["convolution"], weight)


def test_branches_merge_in_one_dim_and_at_any_size(rewrite):
    model = summed(nn.Conv1d(4, 5, 3, 2, 1), nn.Conv1d(4, 5, 1, 2))
    method = rewrite(model, (2, 4, 9), more=[[(2, 4, 4)]], dynamic_shapes=(({2: Dim("n", min=4, max=12)},),))
    assert families(method) == ["convolution"]


def read_twice(m, x):
    return m.a(x) + (y := m.b(x)), y


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (read_twice, 2),
        (lambda m, x: m.a(x) + m.b(x).relu(), 2),
        (lambda m, x: m.a(x) + m.b(-x), 2),
        (lambda m, x: m.a(x) + m.b(x) * torch.arange(4.0), 2),
        (lambda m, x: m.a(x) + m.b(x) * torch.inf, 2),
        (lambda m, x: m.a(m.a(x) + m.b(x)), 3),
        (lambda m, x: m.row(x) + m.column(x), 2),
        (lambda m, x: m.depthwise(x) + m.b(x), 2),
        (lambda m, x: m.a(x) + m.whole(x), 2),
    ],
)
def test_branches_stay_apart_where_one_layer_would_be_wrong_or_more_work(function, count, rewrite):
    kernels = {"a": 3, "b": 1, "row": (1, 3), "column": (3, 1)}
    modules = {name: nn.Conv2d(4, 4, kernel, padding="same") for name, kernel in kernels.items()}
    model = Fn(function, **modules, depthwise=nn.Conv2d(4, 4, 3, 1, 1, groups=4), whole=nn.Conv2d(4, 4, 4))
    assert len(layers(rewrite(model, (1, 4, 4, 4)))) == count


@pytest.mark.parametrize(("skip", "count"), [("branches.1", 2), ("branches", 1)])
def test_a_branch_that_the_user_singles_out_stays(skip, count, rewrite):
    model = summed(nn.Conv2d(4, 4, 3, 1, 1), nn.Conv2d(4, 4, 1))
    for options in (
        {"backend": lowerkit.backend(Quantizing(), skip=skip)},
        {"quantize": lowerkit.Quantize("int8-dynamic", skip=[skip])},
    ):
        assert len(layers(rewrite(model, (1, 4, 4, 4), **options))) == count


@pytest.mark.parametrize(("groups", "left"), [(1, ["convolution", "add"]), (128, ["convolution"])])
def test_an_identity_stays_out_of_a_weight_that_int8_would_then_lose(groups, left, rewrite):
    model = Fn(lambda m, x: x + m.a(x), a=nn.Conv2d(128, 128, 3, 1, 1, groups=groups))
    assert families(rewrite(model, (1, 128, 3, 3), quantize="int8-dynamic")) == left


@pytest.mark.parametrize(
    ("layer", "size", "kernel"),
    [
        (nn.Conv2d(2, 3, 3, 1, 6, 6), (6, 6), (1, 1)),
        (nn.Conv2d(2, 3, 3, 1, 6, 6), (7, 5), (3, 1)),
        (nn.Conv2d(2, 2, 7, 1, 3, groups=2), (2, 3), (3, 5)),
        (nn.Conv2d(2, 3, 3, 2, 1), (2, 1), (2, 1)),
        (nn.Conv2d(2, 3, 3, 3, 4, 4), (4, 5), (1, 3)),
        (nn.Conv2d(2, 3, 2, 1, 2, 4), (1, 1), (2, 2)),
        (nn.Conv1d(2, 3, 5, 1, 8, 4), (6,), (3,)),
    ],
)
def test_taps_that_read_only_padding_are_dropped(layer, size, kernel, rewrite):
    method = rewrite(layer, (1, 2, *size))
    assert (families(method), layers(method)[0][0][2:]) == (["convolution"], kernel)


@pytest.mark.parametrize(("largest", "taps"), [(6, 1), (7, 3)])
def test_a_tap_stays_if_the_largest_input_reaches_it(largest, taps, rewrite):
    shapes = ({2: Dim("n", max=largest)},)
    method = rewrite(nn.Conv1d(2, 3, 3, 1, 6, 6), (1, 2, 4), more=[[(1, 2, largest)]], dynamic_shapes=shapes)
    assert layers(method)[0][0] == (3, 2, taps)


def test_a_weight_that_a_larger_image_needs_is_not_stored_again_in_part(rewrite):
    method = rewrite(Fn(lambda m, x, y: (m.a(x), m.a(y)), a=nn.Conv2d(2, 3, 3, 1, 1)), (1, 2, 1, 1), (1, 2, 4, 4))
    assert layers(method) == [((3, 2, 3, 3), 1), ((3, 2, 3, 3), 4)]


@pytest.mark.parametrize("how", [{"mode": "nearest"}, {"mode": "bilinear", "align_corners": True}])
def test_a_pointwise_layer_runs_before_an_upsampling(how, rewrite):
    model = nn.Sequential(nn.Upsample(scale_factor=2, **how), with_norm(8, 4, 1), nn.ReLU())
    shapes = ({0: Dim("n", max=3)},)
    method = rewrite(model, (2, 8, 3, 4), more=[[(3, 8, 3, 4)]], dynamic_shapes=shapes)
    assert (layers(method), len(families(method))) == ([((4, 8, 1, 1), 3)], 3)


@pytest.mark.parametrize(
    ("quantize", "left"),
    [(None, [((4, 24, 1, 1), 2), ((4, 32, 1, 1), 1), ((4, 6, 1, 1), 4)]), ("int8-dynamic", [((4, 62, 1, 1), 4)])],
)
def test_upsampled_parts_of_a_concatenation_are_multiplied_first_in_float(quantize, left, rewrite):
    def fuse(m, x, y, z):
        return m.a(torch.cat([x, F.interpolate(y, 4), -x, F.interpolate(z, 4, mode="bilinear")], 1))

    sizes = (1, 3, 4, 4), (1, 24, 2, 2), (1, 32, 1, 1)
    assert layers(rewrite(Fn(fuse, a=with_norm(62, 4, 1)), *sizes, quantize=quantize)) == left


@pytest.mark.parametrize(
    ("pool", "height"),
    [
        (nn.AvgPool2d(2, ceil_mode=True), 3),
        (nn.AvgPool2d(3, 2, 1, count_include_pad=False), 3),
        (nn.AdaptiveAvgPool2d(1), 1),
        (nn.AvgPool2d(3, 2, 1), 5),
        (nn.AvgPool2d(2, divisor_override=3), 5),
        (nn.MaxPool2d(2), 5),
        (Fn(lambda x: x.mean(1, keepdim=True)), 5),
    ],
)
def test_a_pointwise_layer_runs_after_a_pool_that_takes_true_means(pool, height, rewrite):
    assert layers(rewrite(nn.Sequential(with_norm(6, 8, 1), pool), (2, 6, 5, 5))) == [((8, 6, 1, 1), height)]


@pytest.mark.parametrize(
    ("model", "height"),
    [
        (nn.Sequential(nn.Upsample(scale_factor=0.5), nn.Conv2d(4, 2, 1)), 2),
        (nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(4, 64, 1)), 8),
        (nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(4, 2, 1, padding=1)), 10),
    ],
)
def test_a_layer_stays_after_a_resize_where_a_swap_would_be_wrong_or_more_work(model, height, rewrite):
    assert layers(rewrite(model, (1, 4, 4, 4)))[0][1] == height


def densely(x):
    features = [x]
    for _ in range(3):
        features.append(torch.cat(features, 1).sum(1, keepdim=True))
    return torch.cat(features, -3)


@pytest.mark.parametrize(
    ("function", "parts"),
    [
        (densely, [2, 2, 2]),
        (lambda x: torch.cat([-x, *x.split([1, 2, 3], 1), -x], 1), [3]),
        (lambda x: torch.cat([x[:, :2], x[:, :2], x[:, -4:]], 1), [2]),
        (lambda x: torch.cat(x.chunk(2, 1)[::-1], 1), [2]),
        (lambda x: torch.cat(x.chunk(2, 1), 2), [2]),
        (lambda x: torch.cat([x[:, :3:2], x[:, 3:]], 1), [2]),
    ],
)
def test_a_concatenation_reads_whole_tensors_where_it_can(function, parts, rewrite):
    method = rewrite(function, (1, 6, 6, 2))
    assert [len(node.args[0]) for node in method.ops() if op_info.family(node) == "cat"] == parts


def shuffle_net(m, x):
    for block in m.blocks:
        kept, changed = x.chunk(2, 1)
        x = F.channel_shuffle(torch.cat([kept, block(changed)], 1), m.groups)
    return m.head(x), m.other(x[:, 1:7])


@pytest.mark.parametrize(
    ("groups", "head", "shuffles"),
    [
        (2, nn.Conv2d(12, 3, 3), 0),
        (3, nn.Sequential(with_norm(12, 12, 3, 2, groups=12), nn.ReLU(), nn.Conv2d(12, 3, 1)), 0),
        (2, nn.Conv2d(12, 4, 1, groups=2), 3),
        (2, nn.Sequential(nn.PReLU(12), nn.Conv2d(12, 3, 1)), 3),
        (2, nn.Identity(), 3),
    ],
)
def test_shuffles_go_into_the_weights_if_only_convolutions_need_them(groups, head, shuffles, rewrite):
    blocks = nn.ModuleList(nn.Sequential(with_norm(6, 6, 1), nn.ReLU()) for _ in range(3))
    model = Fn(shuffle_net, blocks=blocks, groups=groups, head=head, other=nn.Conv2d(6, 2, 1))
    assert families(rewrite(model, (2, 12, 4, 5))).count("permute") == shuffles


def test_a_tensor_beside_its_own_shuffle_is_read_whole_at_any_size(rewrite):
    model = Fn(lambda m, x: m.a(torch.cat([F.channel_shuffle(x, 2), x], 1)), a=nn.Conv1d(12, 2, 1))
    method = rewrite(model, (2, 6, 4), more=[[(2, 6, 7)]], dynamic_shapes=(({2: Dim("n", max=7)},),))
    assert families(method) == ["cat", "convolution"]

"""Rewrites that remove work, seen in the kernels that run."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from harness import Fn, check, ops_on, partitions, trained

XNNPACK = ["xnnpack"]


def flops(program, op):
    return sum(one["flops"] for one in program.report.to_dict()["ops"] if op in one["op"])


@pytest.mark.parametrize("also_returned", [False, True])
def test_the_scale_and_shift_of_a_norm_go_into_the_layers_that_read_it(also_returned):
    def function(m, x):
        return m.a(y := m.norm(x)), m.b(y), *[y] * also_returned

    model = trained(Fn(function, norm=nn.LayerNorm(24), a=nn.Linear(24, 8), b=nn.Linear(24, 4, bias=False)))
    program = check(model, (128, 24), backends=XNNPACK)
    assert (model.norm.weight.detach().numpy().tobytes() in program.buffer) == also_returned


@pytest.mark.parametrize("width", [7, 40, 128, 200, 4112, 4100])
def test_the_mean_of_a_row_of_any_width(width):
    assert (
        ops_on(check(lambda x: x.mean(-1), torch.randn(3, 2, width) + 5, backends=XNNPACK, tolerance=1e-5), "portable")
        == []
    )


@pytest.mark.parametrize(
    ("pick", "rows"), [(lambda y: y[:, -1], 2), (lambda y: y[:, 1:3], 4), (lambda y: y[..., 0], 18)]
)
def test_only_the_rows_that_are_used_go_through_a_layer(pick, rows):
    program = check(Fn(lambda m, x: pick(m.fc(x)), fc=nn.Linear(8, 16)), (2, 9, 8), backends=XNNPACK)
    assert flops(program, "linear") == rows * 2 * 8 * 16


@pytest.mark.parametrize(("dim", "shared"), [(2, True), (1, False)])
def test_heads_that_are_copied_for_a_group_are_read_in_place(dim, shared):
    def attend(q, k):
        k = k.unsqueeze(dim).expand(1, 2, 2, 5, 8).reshape(1, 4, 5, 8)
        return F.scaled_dot_product_attention(q, k, k, is_causal=True)

    program = check(attend, (1, 4, 5, 8), (1, 2, 5, 8), backends=XNNPACK)
    assert ("expand" in ops_on(program, "xnnpack"), ops_on(program, "portable")) == (not shared, [])


def test_attention_reads_only_the_places_of_a_cache_that_its_mask_shows():
    def step(m, x, at, seen):
        return F.scaled_dot_product_attention(x, m.keys.index_copy_(2, at, x), m.values.index_copy_(2, at, -x), seen)

    def call(at, *shown):
        return (
            (1, 2, len(at), 8),
            torch.tensor(at),
            torch.isin(torch.arange(32), torch.tensor(shown)).repeat(len(at), 1),
        )

    model = Fn(step, keys=nn.Buffer(torch.randn(1, 2, 32, 8)), values=nn.Buffer(torch.randn(1, 2, 32, 8)))
    length = Dim("length", max=4)
    more = [call([3], 0), call([31], 5, 17, 31), call([4, 5], -1), call([6], *range(32))]
    shapes = (({2: length}, {0: length}, {0: length}),)
    program = check(model, *call([0, 1, 2], 0, 1, 2), more=more, dynamic_shapes=shapes, backends=XNNPACK, verify=True)
    assert (ops_on(program, "portable").count("index_select"), len(partitions(program))) == (3, 2)
    assert "scaled_dot_product_attention" in ops_on(program, "xnnpack")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_classifier_runs_its_last_layer_on_one_token(norm_first, dynamic):
    def classify(m, x, mask):
        q, k, v = (layer(m.norm(x) if norm_first else x).unflatten(-1, (2, 4)).transpose(1, 2) for layer in m.qkv)
        x = x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        return (x + m.mlp(m.last(x)))[:, 1].tanh()

    layers = {"norm": nn.LayerNorm(8), "last": nn.RMSNorm(8), "mlp": nn.Sequential(nn.Linear(8, 8), nn.GELU())}
    model = trained(Fn(classify, qkv=nn.ModuleList(nn.Linear(8, 8) for _ in "qkv"), **layers))
    length = Dim("length", min=2, max=12)
    options = {"dynamic_shapes": (({1: length}, {0: length, 1: length}),), "more": [[(2, 2, 8), (2, 2)]]}
    program = check(model, (2, 9, 8), (9, 9), backends=XNNPACK, **options if dynamic else {})
    assert (flops(program, "linear"), ops_on(program, "portable")) == ((9 + 9 + 1 + 1) * 2 * 2 * 8 * 8, [])


def list_kernels(program, *inputs):
    return {name.split(" (")[0] for name in program.profile(*inputs).to_dict()["delegate_kernels"]}


@pytest.mark.parametrize(("kernel", "stride", "is_product"), [(2, 2, True), ((1, 3), (1, 3), True), (3, 2, False)])
def test_a_transposed_convolution_without_overlaps_is_a_matrix_product(kernel, stride, is_product):
    model = trained(nn.Sequential(nn.ConvTranspose2d(6, 5, kernel, stride), nn.BatchNorm2d(5), nn.ReLU()))
    program = check(
        model, (2, 6, 4, 3), more=[[(3, 6, 4, 3)]], dynamic_shapes=({0: Dim("n", max=4)},), backends=XNNPACK
    )
    assert ("Fully Connected" in list_kernels(program, torch.randn(2, 6, 4, 3))) == is_product
    assert not ops_on(program, "portable")


@pytest.mark.parametrize("side", [1, 2, 3, 14])
@pytest.mark.parametrize(
    "window", [(7, 1, 3, 1), (9, 2, 4, 1), (7, 1, 6, 2), ((1, 31), 1, (0, 15), 1), ((6, 13), (2, 1), (5, 6), 1)]
)
def test_a_large_depthwise_kernel_is_split_on_an_image_of_any_size(window, side):
    program = check(nn.Conv2d(4, 4, *window, groups=4), (1, 4, side, side + 1), backends=XNNPACK)
    assert not ops_on(program, "portable")


@pytest.mark.parametrize(("batch", "groups", "masks"), [(1, 2, 1), (2, 1, 1), (1, 4, 1), (1, 2, 4)])
def test_the_layers_of_a_cached_model_share_the_work_of_their_mask(batch, groups, masks):
    def step(m, x, at, seen):
        for cache in (m.first, m.second):
            keys = cache.index_copy_(2, at, x[:, :groups])
            x = x + F.scaled_dot_product_attention(x, keys, keys, seen, enable_gqa=True)
        return x

    def call(*at):
        seen = torch.rand(batch, masks, len(at), 32) > 0.7
        seen[:, :, 0] = len(at) != 2  # A row that sees nothing gives zeros.
        return (batch, 4, len(at), 8), torch.tensor(at), seen

    model = Fn(step, **{name: nn.Buffer(torch.randn(batch, groups, 32, 8)) for name in ("first", "second")})
    length = Dim("length", max=4)
    shapes = (({2: length}, {0: length}, {2: length}),)
    program = check(model, *call(0, 1, 2), more=[call(3), call(4, 5)], dynamic_shapes=shapes, backends=XNNPACK)
    delegated = ops_on(program, "xnnpack")
    assert (delegated.count("scaled_dot_product_attention"), delegated.count("sub")) == (2, 1)
    assert delegated.count("cat") == (groups < 4 and masks == 1)

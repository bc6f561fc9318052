"""Rewrites that remove work, seen in the kernels that run."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn, check, ops_on, partitions, trained
from lowerkit.plugin import in_order
from lowerkit_xnnpack.serialize import serialize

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


@pytest.fixture
def nodes(monkeypatch):
    """A list that gets the nodes of each graph that is written, without its inputs and constants."""
    written = []

    def watched(inputs, outputs):
        written.extend(node for node in in_order(outputs) if node.inputs)
        return serialize(inputs, outputs)

    monkeypatch.setattr("lowerkit_xnnpack.compile.serialize", watched)
    return written


def shapes(nodes, kind):
    return [node.shape for node in nodes if node.kind == kind]


@pytest.mark.parametrize(
    ("window", "size", "pixels"),
    [
        ((3, 1, 6, 6), (8, 8), 12 * 12),
        ((3, 2, 9, 9), (13, 12), 11 * 9),
        (((3, 1), 1, (5, 0), 5), (7, 6), 11 * 6),
        ((3, 1, 2, 2), (32, 32), 32 * 32),
    ],
)
def test_a_tap_is_multiplied_only_with_the_pixels_that_it_reads(window, size, pixels, nodes):
    model = trained(nn.Sequential(nn.Conv2d(48, 40, *window), nn.BatchNorm2d(40), nn.ReLU()))
    batch = {"more": [[(3, 48, *size)]], "dynamic_shapes": ({0: Dim("n", max=3)},)}
    check(model, (2, 48, *size), backends=XNNPACK, **batch)
    assert sum(height * width for _, height, width, _ in shapes(nodes, "Conv2d")) == pixels


@pytest.mark.parametrize(("kernel", "quantize"), [(3, None), (7, None), (3, "int8"), (7, "fp16")])
def test_a_channel_multiplier_runs_on_the_depthwise_kernels(kernel, quantize, nodes):
    model = trained(nn.Sequential(nn.Conv2d(8, 24, kernel, 2, kernel // 2, groups=8), nn.BatchNorm2d(24), nn.ReLU()))
    x = torch.randn(2, 8, 9, 8)
    options = {"quantize": quantize, "calibration": [(x,)], "tolerance": 0.03} if quantize else {}
    check(model, x, backends=XNNPACK, **options)
    dtype = {"int8": torch.int8, "fp16": torch.float16, None: torch.float32}[quantize]
    layers = [node for node in nodes if node.kind == "Conv2d"]
    assert {(node.params["group_output_channels"], node.dtype) for node in layers} == {(1, dtype)}


@pytest.mark.parametrize(
    ("amounts", "value", "left"), [((0, 1, 2, 1), 0, 0), ((1, 1), 2, 1), ((0, 0, 0, 1, 0, 0, 1, 0), 0, 1)]
)
def test_a_convolution_takes_in_the_zeros_around_its_input(amounts, value, left, nodes):
    model = Fn(
        lambda m, x: m.b(F.pad(m.a(F.pad(x, amounts, value=value)), amounts, value=value)),
        a=nn.Conv2d(2, 3, 3, 2),
        b=nn.Conv2d(3, 2, 1),
    )
    check(model, (1, 2, 6, 7), backends=XNNPACK)
    assert len(shapes(nodes, "StaticConstantPad")) == 2 * left


@pytest.mark.parametrize(("align_corners", "masks"), [(False, False), (True, False), (False, True)])
def test_a_segmenter_transposes_its_classes_before_they_are_upsampled(align_corners, masks, nodes):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.Upsample((13, 33), mode="bilinear", align_corners=align_corners))
    x = torch.randn(2, 2, 3, 5)
    if masks:  # An infinite class must not spread to the one before it.
        model[0].bias.data[1] = -torch.inf
    program = lowerkit.lower(model, (x,), XNNPACK, verify=False, dynamic_shapes=({0: Dim("n", max=3)},))
    torch.testing.assert_close(program(x[:1])[:, 0 if masks else ...], model(x[:1])[:, 0 if masks else ...])
    assert shapes(nodes, "StaticTranspose")[-1][2] == (13 if masks else 3)


@pytest.mark.parametrize("after", [nn.ReLU6(), nn.Identity()])
def test_a_norm_and_a_clamp_that_follow_no_layer_take_one_pass(after, nodes):
    check(trained(nn.Sequential(nn.MaxPool2d(2), nn.BatchNorm2d(5), after)), (2, 5, 4, 6), backends=XNNPACK)
    kinds = [node.kind for node in nodes[2:-1]]
    assert kinds == (["Conv2d"] if isinstance(after, nn.ReLU6) else ["Multiply", "Add"])


@pytest.mark.parametrize(
    ("window", "count"), [((5, 1, 2), 2), (((7, 9), 2, 3, 1, False, True), 2), ((3, 1, 1), 1), ((5, 5), 1)]
)
def test_a_large_max_pool_takes_rows_and_then_columns(window, count, nodes):
    check(nn.MaxPool2d(*window), (1, 3, 10, 11), backends=XNNPACK)
    assert len(shapes(nodes, "MaxPooling2d")) == count

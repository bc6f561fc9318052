"""What ends up in the delegate: fusions, transposes and the size of the file."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lowerkit
from harness import Fn, check, partitions, trained
from lowerkit.testing import assert_agrees
from lowerkit_xnnpack import serialize


@pytest.fixture
def nodes(monkeypatch):
    """The kinds of the nodes that are written, apart from those that only move data."""
    kinds, write = [], serialize._xnode

    def noting(node, ids):
        kinds.extend([node.kind] * (not node.kind.startswith("Static")))
        return write(node, ids)

    monkeypatch.setattr(serialize, "_xnode", noting)
    return kinds


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("layers", "shape", "kinds"),
    [
        (lambda: [nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.ReLU6()], (1, 4, 5, 5), "Conv2d"),
        (lambda: [nn.Conv1d(4, 6, 3, bias=False), nn.BatchNorm1d(6), nn.ReLU()], (1, 4, 5), "Conv2d"),
        (lambda: [nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6)], (1, 4, 5, 5), "ConvTranspose2d"),
        (lambda: [nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Hardtanh()], (3, 4), "FullyConnected"),
    ],
)
def test_batch_norm_and_activation_fold_into_the_layer_before(nodes, layers, shape, kinds, dtype):
    check(trained(nn.Sequential(*layers())).to(dtype), torch.randn(shape).to(dtype), backends=["xnnpack"])
    widened = kinds == "ConvTranspose2d" and dtype == torch.float16  # XNNPACK has that kernel only in float32.
    assert nodes == (["Convert", kinds, "Convert"] if widened else [kinds])


def test_batch_norm_with_nothing_to_fold_into_is_a_multiply_and_an_add(nodes):
    check(trained(nn.Sequential(nn.Conv2d(4, 6, 3), nn.ReLU(), nn.BatchNorm2d(6))), (1, 4, 5, 5), backends=["xnnpack"])
    assert nodes == ["Conv2d", "Multiply", "Add"]


def test_nothing_is_folded_into_a_result_that_is_used_elsewhere(nodes):
    model = Fn(lambda m, x: (y := m.conv(x), m.norm(y), y.relu()), conv=nn.Conv2d(4, 6, 3), norm=nn.BatchNorm2d(6))
    check(trained(model), (1, 4, 5, 5), backends=["xnnpack"])
    assert sorted(nodes) == ["Add", "Clamp", "Conv2d", "Multiply"]


def test_permutes_around_a_channels_last_block_cost_nothing():
    def block(m, x):
        y = m.fc(m.norm(m.conv(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return m.conv(x + y)

    model = Fn(block, conv=nn.Conv2d(4, 4, 3, padding=1), norm=nn.LayerNorm(4), fc=nn.Linear(4, 4))
    assert partitions(check(model, (1, 4, 5, 6), backends=["xnnpack"]))[0]["transposes"] == 2


def test_the_format_does_not_leak_past_a_fallback():
    model = Fn(lambda m, x: m.conv(x).erf().relu() * 2, conv=nn.Conv2d(4, 4, 3))
    assert [one["transposes"] for one in partitions(check(model, (1, 4, 5, 6), backends=["xnnpack"]))] == [2, 0]


def test_layers_share_the_work_on_their_mask(nodes):
    def twice(x, mask):
        x = F.scaled_dot_product_attention(x, x, x, mask)
        return F.scaled_dot_product_attention(x, x, x, mask)

    check(twice, (1, 2, 5, 4), torch.ones(5, 5).tril().bool(), backends=["xnnpack"])
    assert (nodes.count("Convert"), nodes.count("Softmax")) == (1, 2)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, ids: F.linear(m.table(ids), m.table.weight) * 0.5,
        lambda m, ids: m.table(ids) @ m.table.weight.T,
        lambda m, ids: F.linear(F.linear(m.table(ids), m.table.weight).erf(), m.table.weight) * 2,
    ],
)
def test_a_tied_weight_is_stored_once(forward):
    model = Fn(forward, table=nn.Embedding(400, 400))
    program = check(model, torch.tensor([[1, 7]]), backends=["xnnpack"])
    assert len(program.buffer) < 1.02 * model.table.weight.nbytes


def test_methods_share_weights_and_choose_their_backends():
    fc, x = nn.Linear(300, 300), torch.randn(2, 300)
    methods = {
        "fast": lowerkit.Method(fc, x),
        "row": lowerkit.Method(Fn(lambda m, x: m.fc(x) * 2, fc=fc), x[0]),
        "plain": lowerkit.Method(nn.ReLU(), x, backends=[]),
    }
    program = lowerkit.lower(methods)
    assert len(program.buffer) < 1.05 * fc.weight.nbytes
    assert [one["method"] for one in partitions(program)] == ["fast", "row"]
    assert_agrees(program["row"](x[1]), fc(x[1]) * 2)


def test_the_same_model_gives_the_same_bytes():
    model, x = nn.TransformerEncoderLayer(8, 2, 16), torch.randn(3, 2, 8)
    assert lowerkit.lower(model, x, verify=False).buffer == lowerkit.lower(model, x, verify=False).buffer


def test_a_runner_survives_a_change_of_the_thread_count():
    model, x = nn.Linear(256, 256), torch.randn(64, 256)
    buffer = lowerkit.lower(model, x, verify=False).buffer
    runners = [lowerkit.load(buffer, threads=count) for count in (2, 3, 1)]
    assert_agrees([runner(x) for runner in runners], [model(x)] * 3)

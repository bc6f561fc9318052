"""A lazy tensor behaves as the tensor that it stands for, and is never computed whole where that can be avoided."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional as F

import lowerkit
from lowerkit.ir import lazy
from lowerkit.ir.quantized import QuantizedWeight, spread
from lowerkit.ir.weights import content_key, memory

ROWS, COLUMNS, BLOCK = 24, 16, 64


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(lazy, "SMALLEST_LAZY", 0)
    monkeypatch.setattr(lazy, "BLOCK_ELEMENTS", BLOCK)


@pytest.fixture
def weight():
    """Return a lazy matrix, the plain one that it stands for, and the sizes of the parts that have been computed."""
    plain, sizes = torch.randn(ROWS, COLUMNS), []

    def compute_rows(rows):
        sizes.append(plain[rows].numel())
        return plain[rows].clone()

    return lazy.make_lazy(plain.shape, plain.dtype, compute_rows), plain, sizes


X = torch.randn(3, 5, COLUMNS)
IN_PARTS = {
    "linear": lambda w: F.linear(X, w),
    "linear with a bias": lambda w: F.linear(X, w, torch.arange(float(ROWS))),
    "linear of one row": lambda w: F.linear(X[0, 0], w),
    "linear of rows that are not contiguous": lambda w: F.linear(X[:, -1:], w),
    "linear of no rows": lambda w: F.linear(X[:0], w),
    "linear of some outputs": lambda w: F.linear(X, w[3:17]),
    "a product that is not transposed": lambda w: torch.ones(2, ROWS) @ w,
    "a lookup": lambda w: F.embedding(torch.tensor([[23, 0], [7, 7]]), w),
    "one row": lambda w: w[5] * 2,
    "a part of some rows": lambda w: w[4:6, 3:9].clone(),
    "the sum": lambda w: w.sum(),
    "the least": lambda w: w.t().amin(),
}
WHOLE = {
    "arithmetic": lambda w: w.t() * 2 + 1,
    "a reshape that copies": lambda w: w.t().reshape(-1),
    "a view of the bits": lambda w: w.view(torch.int32),
    "a reduction along a dim": lambda w: w.sum(0),
    "an index": lambda w: w[torch.tensor([3, 1]), 2:],
    "a stack": lambda w: torch.stack([w, w])[1] + 0,
    "a concatenation": lambda w: torch.cat([w, w], 1) + torch.cat([w, w], 0).view(ROWS, -1),
    "an expansion": lambda w: w[:, None].expand(-1, 3, -1).sum(1),
    "NumPy": lambda w: torch.from_numpy(w.t().numpy()),
    "a list": lambda w: torch.tensor(w.tolist()),
    "a pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "a deep copy": lambda w: copy.deepcopy(w) + 0,
}


@pytest.mark.parametrize("name", [*IN_PARTS, *WHOLE])
def test_an_op_gives_what_it_gives_for_the_plain_tensor(weight, name):
    data, plain, sizes = weight
    function = (IN_PARTS | WHOLE)[name]
    result = function(data)
    assert type(result) is torch.Tensor
    torch.testing.assert_close(result, function(plain))
    assert name in WHOLE or max(sizes, default=0) <= BLOCK


def test_a_view_computes_nothing_and_is_known_as_the_same_weight(weight):
    data, plain, sizes = weight
    views = [data.t(), data.view(4, -1), data.detach(), torch.nn.Parameter(data, requires_grad=False)]
    with torch.inference_mode():
        views.append(data.unsqueeze(0))
    assert not sizes
    assert {memory(view) for view in views} == {memory(data)} != {memory(data[1:])}
    assert (content_key(data), content_key(data.t())) == (content_key(plain), content_key(plain.t()))


def test_a_gradient_passes_through_without_a_copy_of_the_weight(weight):
    data, plain, sizes = weight
    gradients = [
        torch.autograd.grad(F.linear(x := X.clone().requires_grad_(), w).sin().sum(), x) for w in (data, plain)
    ]
    torch.testing.assert_close(*gradients)
    assert max(sizes) <= BLOCK


def test_a_write_and_an_id_out_of_range_are_refused(weight):
    data, _, _ = weight
    with pytest.raises(RuntimeError, match="writes to a weight"):
        data[0].mul_(2)
    for bad in (-1, ROWS):
        with pytest.raises(IndexError):
            F.embedding(torch.tensor([bad]), data)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_widening_and_scaling_keep_the_values_and_the_layout(is_transposed):
    stored, factors = torch.randn(ROWS, COLUMNS).bfloat16(), torch.rand(COLUMNS)
    stored = stored.t().contiguous().t() if is_transposed else stored
    scaled = lazy.multiply(lazy.widen(stored), factors)
    assert isinstance(scaled, lazy.LazyTensor) and scaled.stride() == stored.stride()
    assert torch.equal(scaled, stored.float() * factors)


@pytest.mark.parametrize("blocks", [(1, 1), (ROWS, 1), (1, COLUMNS), (ROWS, 2), (3, 4)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_quantized_weight_gives_its_floats_in_any_blocks(blocks, is_transposed):
    integers, zeros = torch.randint(-8, 8, (ROWS, COLUMNS)).char(), torch.randint(-8, 8, blocks).char()
    scales = torch.rand(blocks)
    quantized = QuantizedWeight(integers, 4, scales, zeros)
    floats = (integers.float() - spread(zeros, integers.shape)) * spread(scales, integers.shape)
    got = quantized.transpose().dequantize().t() if is_transposed else quantized.dequantize()
    assert torch.equal(torch.cat(list(lazy.read_blocks(got))), floats)
    assert torch.equal(F.embedding(torch.tensor([22, 1]), got), floats[[22, 1]])


class NeedsDynamo(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.first = self.tied = torch.nn.Parameter(weight, requires_grad=False)

    def forward(self, x):
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            raise NotImplementedError
        return F.linear(x, self.first) @ self.tied


def test_a_model_that_only_dynamo_can_trace_has_its_lazy_weights_in_the_program(weight):
    data, plain, _ = weight
    model = NeedsDynamo(data).eval()
    torch.testing.assert_close(lowerkit.lower(model, X, [])(X), F.linear(X, plain) @ plain)
    assert isinstance(model.first, lazy.LazyTensor) and model.first is model.tied

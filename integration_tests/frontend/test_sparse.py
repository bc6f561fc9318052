"""Sparse tensors that a model holds or makes."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import lowerkit
from harness import Fn, check, ops_on
from lowerkit import LowerkitError

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

EDGES = torch.tensor([[3, 0, 0, 2, 3, 0], [1, 4, 2, 2, 0, 4]])  # They are out of order, and one comes twice.
MATRIX = torch.tensor([[0, 0, 2, 0, -1], [0, 0, 0, 0, 0], [0, 0, 3, 0, 0], [1, 0.5, 0, 0, 0]])


def from_weights(weights):
    return torch.sparse_coo_tensor(EDGES, weights, (4, 5))


def normalize(weights, x):
    adjacency = from_weights(weights.exp())
    degrees = torch.sparse.sum(adjacency, dim=1).to_dense() + 1
    return (adjacency * degrees.rsqrt()[:, None] / 2 + adjacency) @ x


def read_entries(weights, _x):
    adjacency = from_weights(weights).coalesce()
    rows = adjacency.to_sparse_csr()
    return adjacency.indices(), adjacency.values(), rows.crow_indices(), rows.col_indices(), adjacency.to_dense()


def compress(weights, x):
    starts, places = torch.tensor([0, 2, 2, 3, 6]), torch.tensor([0, 4, 1, 0, 2, 3])
    by_rows = torch.sparse_csr_tensor(starts, places, weights, (4, 5))
    return by_rows @ x, torch.sparse_csc_tensor(starts, places, weights, size=(5, 4)) @ x[:4]


MADE = {
    "normalized": normalize,
    "entries": read_entries,
    "compressed": compress,
    "softmax": lambda weights, x: torch.sparse.mm(torch.sparse.softmax(from_weights(weights), 1), x),
    "from a dense tensor": lambda _weights, x: torch.sparse.mm(x.relu().T.to_sparse(), x),
    "two sparse operands": lambda weights, _x: (from_weights(weights) @ from_weights(weights).t()).to_dense(),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in ("normalized", "compressed") else pytest.mark.long) for name in MADE],
)
def test_a_sparse_tensor_that_the_model_makes(name):
    check(MADE[name], (6,), (5, 3), more=[[(6,), (5, 3)]], backends=[])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_tensor_that_the_model_holds(layout):
    def multiply(m, x):
        assert m.buffer.layout == layout
        y = torch.sparse.mm(m.buffer, x)
        return y.T @ m.parameter, torch.addmm(y, m.plain, x, beta=2), m.buffer @ x[:, 0]

    sparse = MATRIX.to_sparse(layout=layout)
    model = Fn(multiply, parameter=nn.Parameter(sparse * 2), plain=sparse * 3)
    model.register_buffer("buffer", sparse)
    program = lowerkit.lower(model.eval(), x := torch.randn(5, 3), [])
    torch.testing.assert_close(program(x), model(x))
    assert dict(model.named_buffers())["buffer"] is sparse


def test_a_large_graph_is_never_made_dense():
    def propagate(edges, weights, x):
        return torch.sparse.mm(torch.sparse_coo_tensor(edges, weights, (len(x), len(x))), x)

    count = Dim("edges", max=99)
    program = check(
        propagate,
        *(EDGES, (6,), (100_000, 1)),
        more=[[EDGES[:, :2].contiguous() * 999, (2,), (100_000, 1)]],
        backends=[],
        dynamic_shapes=(({1: count}, {0: count}, None),),
    )
    assert "mm" not in ops_on(program, "portable")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (from_weights, r"returns a sparse tensor.*to_dense\(\)"),
        (lambda weights: torch.sparse_coo_tensor(EDGES, weights).to_dense(), "Give it a size"),
        (lambda weights: from_weights(weights).mul_(2).to_dense(), "changes a sparse tensor in place with mul_"),
        (lambda weights: from_weights(weights).sin().coalesce().values(), "cannot follow values"),
    ],
)
def test_what_cannot_be_followed_is_refused(function, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.lower(Fn(function), torch.ones(6), [])

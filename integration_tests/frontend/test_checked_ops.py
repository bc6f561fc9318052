"""`torch.distributions`, and other parts of PyTorch that raise on bad data. The program then fails the call too."""

import pytest
import torch
from torch import distributions, linalg
from torch.nn import functional as F

import lowerkit
from harness import Fn
from lowerkit import LowerkitError

MATRIX, SINGULAR = torch.tensor([[2.0, 1], [1, 3]]), torch.tensor([[1.0, 2], [2, 4]])
SHARES, PLACES = torch.tensor([0.2, 0.7]), torch.tensor([0, 1])

# Each has a function, a good input, a bad one, and the words for what is wrong with that.
CASES = {
    "normal": (lambda x: distributions.Normal(x, x).log_prob(x * 2), SHARES, -SHARES, "Expected parameter"),
    "categorical": (lambda x: distributions.Categorical(SHARES).log_prob(x), PLACES, PLACES + 1, "Expected value"),
    "multivariate normal": (
        lambda x: distributions.MultivariateNormal(x[0], x).entropy(),
        MATRIX,
        -MATRIX,
        "not positive definite",
    ),
    "inverse": (linalg.inv, MATRIX, SINGULAR, "singular"),
    "solve": (lambda x: linalg.solve(x, x[:1], left=False), MATRIX, SINGULAR, "singular"),
    "multinomial": (lambda x: torch.multinomial(x, 1), SHARES * PLACES, SHARES * 0, "only weights of 0"),
    "cross entropy": (lambda x: F.binary_cross_entropy(x, x), SHARES, SHARES * 2, "not from 0 to 1"),
    "bincount": (lambda x: x.clamp(max=3).bincount(), PLACES, PLACES - 1, "the runtime failed"),
    "offsets": (lambda x: F.embedding_bag(PLACES, MATRIX, x), PLACES, PLACES + 1, "offsets .* must rise from 0"),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in ("normal", "inverse", "offsets") else pytest.mark.long) for name in CASES],
)
def test_the_program_fails_where_pytorch_raises(name, monkeypatch):
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)  # A `cond` in another test switches it off.
    function, good, bad, message = CASES[name]
    program = lowerkit.lower(Fn(function), good, [], verify=False)
    torch.testing.assert_close(program(good), function(good))
    with pytest.raises((ValueError, RuntimeError)):
        function(bad)
    with pytest.raises(LowerkitError, match=message):
        program(bad)


def test_the_ex_form_reports_a_singular_matrix_and_does_not_fail():
    matrices = torch.stack([MATRIX, SINGULAR])
    program = lowerkit.lower(Fn(lambda x: linalg.inv_ex(x).info), matrices, [], verify=False)
    assert torch.equal(program(matrices), linalg.inv_ex(matrices).info)


def test_shares_need_not_add_up_to_exactly_1_in_a_program():
    program = lowerkit.lower(Fn(lambda x: distributions.Dirichlet(SHARES).log_prob(x)), torch.full((2,), 0.5), [])
    assert program(torch.tensor([0.5, 0.50001])).isfinite()

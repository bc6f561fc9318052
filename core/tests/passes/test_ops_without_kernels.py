"""Ops for which ExecuTorch has no kernel at all: counting, linear algebra, bit casts, random numbers and custom ops."""

import pytest
import torch
from torch import linalg
from torch.export import Dim

import lowerkit
from harness import Fn, check
from lowerkit import LowerkitError, LowerkitWarning

IDS = torch.tensor([3, 3, 0, 7, 7, 7, 3, 1])
ROWS = torch.tensor([[1, 2], [0, 5], [1, 2], [1, 0], [1, 0]])
MATRICES = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0))
POSITIVE = MATRICES @ MATRICES.mT + torch.eye(4)
FLOATS = torch.tensor([0.0, -0.0, 1.5, -2.25e-3, 1e-42, 3e38, torch.inf, -torch.inf])
ALL = {"return_inverse": True, "return_counts": True}


def multiply_out(left, values, right):
    return left[..., : values.shape[-1]] * values.unsqueeze(-2) @ right[..., : values.shape[-1], :], values


CASES = {
    "unique": (lambda x: (x.unique(), x.view(2, 4).unique(**ALL)), IDS),
    "unique rows": (lambda x: (x.unique(dim=0, **ALL), x.T.unique(dim=-1)), ROWS),
    "unique_consecutive": (lambda x, y: (x.unique_consecutive(**ALL), y.unique_consecutive(dim=0, **ALL)), IDS, ROWS),
    "bincount": (lambda x, w: (x.clamp(max=9).bincount(), x.clamp(max=9).bincount(w, 12)), IDS, (8,)),
    "inverse": (linalg.inv, MATRICES),
    "inverse with a zero on the diagonal": (linalg.inv, torch.eye(3).flip(0)),
    "determinants": (lambda x: (linalg.det(x), linalg.slogdet(x), (x @ x.mT).logdet()), MATRICES),
    "determinant of a singular matrix": (linalg.det, torch.ones(3, 3)),
    "solve": (lambda a, b: (linalg.solve(a, b), linalg.solve(a, b[0, :, 0])), MATRICES, (2, 4, 3)),
    "solve_triangular": (lambda a, b: linalg.solve_triangular(a, b, upper=True, left=False), POSITIVE, (2, 3, 4)),
    "cholesky": (lambda a, b: (linalg.cholesky(a, upper=True), b.cholesky_solve(linalg.cholesky(a))), POSITIVE, (4, 1)),
    "cholesky_inverse": (lambda a: linalg.cholesky(a).cholesky_inverse(), POSITIVE),
    "lstsq": (linalg.lstsq, (6, 3), (6, 2)),
    "fake quantization": (
        lambda x, scales, zeros: (
            torch.fake_quantize_per_tensor_affine(x, 0.01, 3, -500, 500),
            torch._fake_quantize_learnable_per_tensor_affine(x, scales[:1], zeros[:1], -8, 7),
            torch._fake_quantize_learnable_per_channel_affine(x, scales, zeros, 0, -8, 7),
        ),
        (2, 9),
        torch.tensor([0.1, 0.3]),
        torch.tensor([1.0, -2.0]),
    ),
    "qr": (lambda x: (linalg.qr(x), linalg.qr(x, "complete"), linalg.qr(x.T)), (5, 3)),
    "svd": (lambda x: (multiply_out(*linalg.svd(x)), multiply_out(*linalg.svd(x.mT, False))), (2, 5, 3)),
    "norms": (lambda x: (linalg.svdvals(x), linalg.matrix_norm(x, 2), linalg.matrix_rank(x)), MATRICES),
    "eigh": (lambda x: (linalg.eigvalsh(x), linalg.eigh(x).eigenvectors.abs()), MATRICES + MATRICES.mT),
    "pinv": (lambda x: (linalg.pinv(x), linalg.pinv(x[:, :1] @ x[:1])), (4, 3)),
    "matrix_exp": (lambda x: (linalg.matrix_exp(x), linalg.matrix_power(x, -2)), MATRICES),
    "bits of floats": (lambda x: (x.view(torch.int32), x.view(torch.uint8), x.half().view(torch.int16)), FLOATS),
    "floats from bits": (lambda x: x.view(torch.float32).view(torch.int32), FLOATS.view(torch.int32)),
    "wider and narrower integers": (lambda x: (x.view(torch.int8), x.to(torch.uint8).view(torch.int32)), IDS * -37),
}


@pytest.mark.parametrize("name", CASES)
def test_op(name):
    check(*CASES[name], backends=[])


def test_a_singular_vector_of_the_other_sign_is_explained():
    with pytest.raises(LowerkitError, match=r"linalg_svd.* may give a vector the other sign.*Fix each sign"):
        lowerkit.lower(Fn(linalg.svd), MATRICES, [])


def test_the_batch_of_matrices_may_be_dynamic():
    check(linalg.inv, MATRICES, more=[[POSITIVE[:1]]], backends=[], dynamic_shapes=(({0: Dim("n", max=4)},),))


DRAWS = {
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint_like": lambda x: torch.randint_like(x, 3, 9),
    "normal": lambda x: torch.normal(x, x * 4),
    "normal_": lambda x: x.clone().normal_(2, 3),
    "uniform_": lambda x: x.clone().uniform_(-3, 5),
    "exponential_": lambda x: x.clone().exponential_(2),
    "bernoulli": lambda x: torch.bernoulli(x / 2),
    "randperm": lambda x: torch.randperm(x.shape[0]),
    "multinomial": lambda x: torch.multinomial(x[:4] * torch.tensor([1, 0, 6, 3]), x.shape[0], replacement=True),
    "multinomial without replacement": lambda x: torch.multinomial(x[:, None] * torch.tensor([1, 0, 6, 3]), 2)[:, 1],
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_have_pytorchs_distribution_and_are_new_in_each_call(name):
    x = torch.full((20000,), 0.5)
    program = lowerkit.lower(Fn(DRAWS[name]), x, [], verify=False)
    got, want = program(x), DRAWS[name](x)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert not torch.equal(got, program(x))
    # By chance, two such samples' distribution functions are this far apart less than once in ten million times.
    shares = [torch.searchsorted(sample.sort().values, want, right=True) / len(x) for sample in (got, want)]
    assert (shares[0] - shares[1]).abs().max() < 0.03


@pytest.mark.parametrize("function", [lambda x: x + torch.randn_like(x), lambda x: x[torch.rand_like(x) > 0.5]])
def test_a_random_output_is_said_to_be_unverified(function):
    with pytest.warns(LowerkitWarning, match="it depends on random numbers"):
        lowerkit.lower(Fn(function), torch.ones(99), [])


def test_noise_that_is_switched_off_hides_nothing_from_verification():
    program = lowerkit.lower(Fn(lambda x: x + torch.randn_like(x) * 0.0), torch.ones(9), [])
    assert program.report.to_dict()["verification"]["status"] == "passed"


@torch.library.custom_op("lowerkit_tests::gate", mutates_args=())
def gate(x: torch.Tensor, power: float) -> torch.Tensor:
    return x * x.sigmoid() ** power


@torch.library.custom_op("lowerkit_tests::halve", mutates_args=("x",))
def halve(x: torch.Tensor) -> None:
    x.mul_(0.5)


@torch.library.custom_op("lowerkit_tests::in_numpy", mutates_args=())
def in_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 3)


gate.register_fake(lambda x, _: torch.empty_like(x))
in_numpy.register_fake(torch.empty_like)


@pytest.mark.parametrize("function", [lambda x: gate(x, 2.0), lambda x: (halve(y := x + 1), y)[1]])
def test_a_custom_op_in_pytorch_is_traced_through(function):
    check(function, (5,), backends=[], verify=True)


@pytest.mark.parametrize(("op", "name"), [(in_numpy, "lowerkit_tests.in_numpy"), (torch.digamma, "aten.digamma")])
def test_an_op_that_nothing_can_run_shows_how_to_give_a_decomposition(op, name):
    with pytest.raises(LowerkitError, match=rf"decompositions=\{{torch.ops.{name}.default: function\}}"):
        lowerkit.lower(Fn(op), torch.ones(3), [])


@pytest.mark.parametrize(
    "key", [in_numpy, torch.ops.lowerkit_tests.in_numpy, torch.ops.lowerkit_tests.in_numpy.default]
)
def test_the_users_decomposition_is_used(key):
    check(lambda x: in_numpy(x), (3,), backends=[], decompositions={key: lambda x: x * 3}, verify=True)


@pytest.mark.parametrize(
    ("decompositions", "message"),
    [
        ({in_numpy: lambda x: x * 4}, r"the function that decompositions= gives for lowerkit_tests.in_numpy"),
        ({in_numpy: lambda: 0}, r"the function that decompositions= gives for .*in_numpy.* fails"),
        ({in_numpy: lambda x: x.sum()}, r"the function that decompositions= gives for .*in_numpy.*shape"),
        ({in_numpy: 3}, "which is not a function"),
        ({"in_numpy": abs}, "which is not an op"),
        ([in_numpy], "must be a mapping"),
    ],
)
def test_a_faulty_decomposition_is_named(decompositions, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.lower(Fn(in_numpy), torch.ones(3), [], decompositions=decompositions)

"""Cholesky, QR, singular values and eigenvalues of small matrices, in loops and in double precision.

A singular vector or an eigenvector is as right with either sign, and these may have another than PyTorch's.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import op_info
from lowerkit.passes.decompositions.linear_systems import identity_like, is_real
from lowerkit.passes.decompositions.registry import aten, fixed, repeat, rewrite

# Jacobi's method converges quadratically. It takes about this number of sweeps, and one more as the size doubles.
_SWEEPS = 5
# exp(A) is exp(A / 2**n) squared n times, and a Taylor series of this degree serves once the norm is below 1.
_TAYLOR_DEGREE = 14


def gives_vectors_of_either_sign(node: Node) -> bool:
    """Return whether an op of the exported graph gives singular vectors or eigenvectors."""
    return op_info.family(node) in ("linalg_eigh", "linalg_svd", "svd")


def _has_fixed_matrices(node: Node) -> bool:
    return is_real(node) and fixed(*ir.value(node.all_input_nodes[0]).shape[-2:])


@rewrite(aten.linalg_cholesky_ex.default, when=is_real)
def cholesky(matrix: Tensor, is_upper: bool, is_checked: bool) -> Any:
    def take_column(column: Tensor, rest: Tensor, factor: Tensor) -> list[Tensor]:
        place = torch.arange(rest.shape[-1])
        values = rest.index_select(-1, column)
        values = torch.where(place.unsqueeze(1) >= column, values / values.index_select(-2, column).sqrt(), 0)
        return [rest - values * values.mT, torch.where(place == column, values, factor)]

    rest = (matrix.mT if is_upper else matrix).double()
    factor = repeat(matrix.shape[-1], take_column, [rest, torch.zeros_like(rest)])[1].to(matrix.dtype)
    # The second result is the size of the first minor that is not positive definite, or else 0.
    is_sound = (factor.diagonal(0, -2, -1) > 0).long()
    failure = (is_sound.sum(-1) + 1) % (matrix.shape[-1] + 1)
    if is_checked:
        torch._assert_async((failure == 0).all(), "linalg.cholesky has a matrix that is not positive definite")
    return factor.mT if is_upper else factor, failure.to(torch.int32)


def _triangulate(matrix: Tensor) -> list[Tensor]:
    """Return a square Q and an R by Householder's reflections, with the signs that LAPACK gives them."""

    def reflect(column: Tensor, q: Tensor, r: Tensor) -> list[Tensor]:
        row = torch.arange(r.shape[-2]).unsqueeze(1)
        values = r.index_select(-1, column)
        head, tail = values.index_select(-2, column), torch.where(row > column, values, 0)
        tail_square = (tail * tail).sum(-2, keepdim=True)
        length = (head * head + tail_square).sqrt()
        head = head + torch.where(head < 0, -length, length)
        normal = torch.where(row == column, head, tail)
        scaled = torch.where(tail_square > 0, 2 * normal / (head * head + tail_square), 0)
        return [q - (q * normal.mT).sum(-1, keepdim=True) * scaled.mT, r - scaled * (normal * r).sum(-2, keepdim=True)]

    return repeat(min(matrix.shape[-2:]), reflect, [identity_like(matrix, matrix.shape[-2]), matrix])


@rewrite(aten.linalg_qr.default, when=_has_fixed_matrices)
def qr(matrix: Tensor, mode: str) -> Any:
    q, r = _triangulate(matrix.double())
    size = matrix.shape[-2] if mode == "complete" else min(matrix.shape[-2:])
    q = matrix.new_zeros(0) if mode == "r" else q[..., :size].to(matrix.dtype)
    return q, r[..., :size, :].triu().to(matrix.dtype)


def _orthogonalize(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rotate pairs of columns until all are orthogonal, which is the one-sided method of Jacobi.

    Returns:
        Those columns, their lengths in falling order, and the orthogonal matrix by which `matrix` was multiplied.
    """
    rows, size = matrix.shape[-2:]

    def rotate_pairs(turn: Tensor, table: Tensor) -> list[Tensor]:
        place = torch.arange(size)
        partner = (turn + size - place) % size  # In `size` turns, each column meets every other.
        others = table.index_select(-1, partner)
        own_square = (table * table)[..., :rows, :].sum(-2, keepdim=True)
        product = (table * others)[..., :rows, :].sum(-2, keepdim=True)
        gap = own_square.index_select(-1, partner) - own_square
        sign = torch.where((gap > 0) | ((gap == 0) & (place < partner)), 1.0, -1.0).double()
        tangent = 2 * product * sign / (gap.abs() + (gap * gap + 4 * product * product).sqrt())
        tangent = torch.where((place == partner) | (product == 0), 0, tangent)
        return [(table - tangent * others) * (1 + tangent * tangent).rsqrt()]

    turns = size * (_SWEEPS + size.bit_length())
    [table] = repeat(turns, rotate_pairs, [torch.cat([matrix, identity_like(matrix, size)], -2)])
    lengths, order = table[..., :rows, :].square().sum(-2).sqrt().topk(size)
    table = table.gather(-1, order.unsqueeze(-2).expand(table.shape))
    return table[..., :rows, :], lengths, table[..., rows:, :]


def _find_singular_vectors(matrix: Tensor, *, is_full: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return U, the singular values, and the transpose of V."""
    rows, size = matrix.shape[-2:]
    if rows < size:
        left, values, right = _find_singular_vectors(matrix.mT, is_full=is_full)
        return right.mT, values, left.mT
    columns, values, right = _orthogonalize(matrix)
    # To divide the columns by their lengths would fail where the rank is not full.
    q, r = _triangulate(columns)
    signs = torch.where(r.diagonal(0, -2, -1) < 0, -1.0, 1.0).double()
    left = q[..., :size] * signs.unsqueeze(-2)
    return torch.cat([left, q[..., size:]], -1) if is_full else left, values, right.mT


@rewrite(aten._linalg_svd.default, when=_has_fixed_matrices)
def svd(matrix: Tensor, is_full: bool, with_vectors: bool, _driver: None) -> Any:
    left, values, right = (x.to(matrix.dtype) for x in _find_singular_vectors(matrix.double(), is_full=is_full))
    return (left, values, right) if with_vectors else (matrix.new_zeros(0), values, matrix.new_zeros(0))


@rewrite(aten._linalg_eigh.default, when=_has_fixed_matrices)
def symmetric_eigenvectors(matrix: Tensor, triangle: str, with_vectors: bool) -> Any:
    """Shift the matrix until it is positive definite, where its eigenvectors are its singular vectors."""
    lower = (matrix if triangle.upper() == "L" else matrix.mT).double()
    symmetric = lower.tril() + lower.tril(-1).mT
    shift = symmetric.abs().sum((-2, -1)).unsqueeze(-1)
    _, values, vectors = _orthogonalize(symmetric + shift.unsqueeze(-1) * identity_like(lower, lower.shape[-1]))
    vectors = vectors.flip(-1) if with_vectors else matrix.new_zeros(0)
    return (values - shift).flip(-1).to(matrix.dtype), vectors.to(matrix.dtype)


@rewrite(aten.linalg_pinv.atol_rtol_tensor, when=_has_fixed_matrices)
def pseudo_inverse(matrix: Tensor, absolute: Tensor | None, relative: Tensor | None, is_symmetric: bool) -> Tensor:
    whole = matrix.tril() + matrix.tril(-1).mT if is_symmetric else matrix
    left, values, right = _find_singular_vectors(whole.double(), is_full=False)
    least = torch.zeros(1, dtype=torch.float64) if absolute is None else absolute.double().unsqueeze(-1)
    usual_share = torch.finfo(matrix.dtype).eps * max(matrix.shape[-2:])
    share = (least == 0).double() * usual_share if relative is None else relative.double().unsqueeze(-1)
    inverses = torch.where(values > torch.maximum(least, share * values[..., :1]), values.reciprocal(), 0)
    return ((right.mT * inverses.unsqueeze(-2)) @ left.mT).to(matrix.dtype)


@rewrite(aten.linalg_matrix_exp.default, when=is_real)
def matrix_exponential(matrix: Tensor) -> Tensor:
    def add_term(index: Tensor, total: Tensor, small: Tensor) -> list[Tensor]:
        return [identity_like(small, small.shape[-1]) + small @ total / (_TAYLOR_DEGREE - index)]

    def square(index: Tensor, power: Tensor, halvings: Tensor) -> list[Tensor]:
        return [torch.where(index < halvings, power @ power, power)]

    wide = matrix.double()
    most_halvings = 32
    halvings = wide.abs().sum((-2, -1), keepdim=True).log2().ceil().clamp(0, most_halvings)
    [total] = repeat(_TAYLOR_DEGREE, add_term, [identity_like(wide, wide.shape[-1])], [wide / 2**halvings])
    return repeat(most_halvings, square, [total], [halvings])[0].to(matrix.dtype)

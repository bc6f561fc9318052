"""Inverses, determinants and solutions of small matrices, by elimination in a loop and in double precision."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.passes.decompositions.registry import aten, repeat, rewrite, uses


def is_real(node: Node) -> bool:
    return not any(ir.value(operand).is_complex() for operand in node.all_input_nodes)


def identity_like(matrix: Tensor, size: Any) -> Tensor:
    """Return identity matrices of this size, with the batch dims and the dtype of `matrix`."""
    place = torch.arange(size)
    return (place.unsqueeze(1) == place).to(matrix.dtype).expand(*matrix.shape[:-2], size, size)


def _eliminate(matrix: Tensor, sides: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Run Gauss-Jordan elimination with partial pivoting.

    Returns:
        The solutions for the right-hand `sides`, and numbers along the last dim whose product is the determinant.
    """

    def clear_column(column: Tensor, table: Tensor, pivots: Tensor) -> list[Tensor]:
        row = torch.arange(table.shape[-2]).unsqueeze(1)
        best = torch.where(row >= column, table.index_select(-1, column).abs(), -1).argmax(-2, keepdim=True)
        pivot_row = table.gather(-2, best.expand(*best.shape[:-1], table.shape[-1]))
        table = torch.where(row == best, table.index_select(-2, column), table)
        pivot = pivot_row.index_select(-1, column)
        scaled = pivot_row / pivot
        # Below a pivot of 0 there is nothing to clear, and the determinant must come out as 0.
        cleared = table - table.index_select(-1, column) * torch.where(pivot == 0, 0, scaled)
        signed_pivot = torch.where(best == column, pivot, -pivot)
        return [torch.where(row == column, scaled, cleared), torch.where(row == column, signed_pivot, pivots)]

    size = matrix.shape[-1]
    table = matrix.double()
    if sides is not None:
        batch = torch.broadcast_shapes(matrix.shape[:-2], sides.shape[:-2])
        table = torch.cat([part.double().expand(*batch, *part.shape[-2:]) for part in (matrix, sides)], -1)
    table, pivots = repeat(size, clear_column, [table, torch.zeros((*table.shape[:-1], 1), dtype=torch.float64)])
    return table[..., size:], pivots.squeeze(-1)


def solve(matrix: Tensor, sides: Tensor, *, from_the_left: bool = True) -> Tensor:
    """Return X for which `matrix @ X`, or else `X @ matrix`, is `sides`."""
    if not from_the_left:
        return solve(matrix.mT, sides.mT).mT
    return _eliminate(matrix, sides)[0].to(sides.dtype)


def _find_first_zero(pivots: Tensor) -> Tensor:
    """Return LAPACK's `info`, which counts from 1 to the first pivot that is 0, and is 0 if none is."""
    return torch.where((pivots == 0).any(-1), (pivots == 0).int().argmax(-1) + 1, 0).int()


def _needs_no_factors(*results: int) -> Any:
    return lambda node: is_real(node) and not any(uses(node, result) for result in results)


@rewrite(aten.linalg_inv_ex.default, when=is_real)
def inverse(matrix: Tensor, is_checked: bool) -> Any:
    solution, pivots = _eliminate(matrix, identity_like(matrix, matrix.shape[-1]))
    if is_checked:
        torch._assert_async((pivots != 0).all(), "linalg.inv has a singular matrix")
    return solution.to(matrix.dtype), _find_first_zero(pivots)


@rewrite(aten._linalg_det.default, when=_needs_no_factors(1, 2))
def determinant(matrix: Tensor) -> Any:
    return _eliminate(matrix)[1].prod(-1).to(matrix.dtype), None, None


@rewrite(aten._linalg_slogdet.default, when=_needs_no_factors(2, 3))
def log_determinant(matrix: Tensor) -> Any:
    pivots = _eliminate(matrix)[1]
    return pivots.sign().prod(-1).to(matrix.dtype), pivots.abs().log().sum(-1).to(matrix.dtype), None, None


@rewrite(aten._linalg_solve_ex.default, when=_needs_no_factors(1, 2))
def solve_system(matrix: Tensor, sides: Tensor, from_the_left: bool, is_checked: bool) -> Any:
    has_vectors = sides.dim() == 1 or (sides.dim() == matrix.dim() - 1 and sides.shape == matrix.shape[:-1])
    sides = sides.unsqueeze(-1) if has_vectors else sides
    solution, pivots = _eliminate(matrix, sides) if from_the_left else _eliminate(matrix.mT, sides.mT)
    if is_checked:
        torch._assert_async((pivots != 0).all(), "linalg.solve has a singular matrix")
    solution = (solution if from_the_left else solution.mT).to(sides.dtype)
    # Those pivots have the batch of the sides too. This second elimination is dropped unless the model reads `info`.
    return solution.squeeze(-1) if has_vectors else solution, None, None, _find_first_zero(_eliminate(matrix)[1])


@rewrite(aten.linalg_solve_triangular.default, when=is_real)
def solve_triangular(matrix: Tensor, sides: Tensor, is_upper: bool, from_the_left: bool, has_ones: bool) -> Tensor:
    gap = int(has_ones)
    triangle = matrix.triu(gap) if is_upper else matrix.tril(-gap)
    if has_ones:
        triangle = triangle + identity_like(matrix, matrix.shape[-1])
    return solve(triangle, sides, from_the_left=from_the_left)


@rewrite(aten.cholesky_solve.default, when=is_real)
def solve_from_cholesky(sides: Tensor, factor: Tensor, is_upper: bool) -> Tensor:
    lower = (factor.mT if is_upper else factor).tril().double()
    return solve(lower @ lower.mT, sides)


@rewrite(aten.cholesky_inverse.default, when=is_real)
def inverse_from_cholesky(factor: Tensor, is_upper: bool) -> Tensor:
    return solve_from_cholesky(identity_like(factor, factor.shape[-1]), factor, is_upper)

"""Ops whose kernel in PyTorch raises on bad data, and whose definition for a trace does not."""

from typing import Any

import torch
from torch import Tensor

from lowerkit.passes.decompositions.registry import aten, rewrite
from lowerkit.upstream.pytorch import reference_decomposition


@rewrite(aten._is_all_true.default)
def is_all_true(x: Tensor) -> Tensor:
    """`torch.distributions` checks its arguments with this."""
    return x.all()


@rewrite(aten.linalg_inv.default)
def inverse(matrix: Tensor) -> Any:
    return torch.linalg.inv_ex(matrix, check_errors=True)[0]


@rewrite(aten.linalg_solve.default)
def solve(matrix: Tensor, sides: Tensor, from_the_left: bool) -> Any:
    return torch.linalg.solve_ex(matrix, sides, left=from_the_left, check_errors=True)[0]


@rewrite(aten.linalg_cholesky.default)
def cholesky(matrix: Tensor, is_upper: bool) -> Any:
    return torch.linalg.cholesky_ex(matrix, upper=is_upper, check_errors=True)[0]


@rewrite(aten.binary_cross_entropy.default)
def binary_cross_entropy(chances: Tensor, targets: Tensor, *rest: Any) -> Any:
    is_within = ((chances >= 0) & (chances <= 1) & (targets >= 0) & (targets <= 1)).all()
    torch._assert_async(is_within, "binary_cross_entropy has a value that is not from 0 to 1")
    definition: Any = reference_decomposition(aten.binary_cross_entropy.default)
    return definition(chances, targets, *rest)


@rewrite(aten.one_hot.default)
def one_hot(ids: Tensor, classes: Any) -> Tensor:
    is_outside = (ids < 0) | (ids >= classes)
    torch._assert_async(is_outside.any().logical_not(), "one_hot has an id that is negative, or not below num_classes")
    return (ids.unsqueeze(-1) == torch.arange(classes)).to(torch.int64)

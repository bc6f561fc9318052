"""Ways around the bugs that kernels have in older releases. Each applies only to a file for such a release."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.passes.decompositions.registry import rewrite
from lowerkit.targets import kernel_bugs
from lowerkit.upstream.pytorch import call, pytree


@rewrite(kernel_bugs.HALF_NORMS, kernel_bugs.HALF_SAMPLING, kernel_bugs.HALF_SUMS)
def in_float32(*arguments: Any, node: Node) -> Any:
    def widen(x: Any) -> Any:
        return x.float() if isinstance(x, Tensor) else torch.float32 if isinstance(x, torch.dtype) else x

    results = call(node.target, *map(widen, arguments))
    return pytree.tree_map(lambda y, like: y.to(like.dtype), results, ir.value(node))


@rewrite(kernel_bugs.BROADCAST_RANK)
def with_equal_ranks(x: Tensor, y: Tensor, *rest: Any, node: Node) -> Tensor:
    rank = ir.value(node).dim()
    return call(node.target, *(one.reshape(*[1] * (rank - one.dim()), *one.shape) for one in (x, y)), *rest)

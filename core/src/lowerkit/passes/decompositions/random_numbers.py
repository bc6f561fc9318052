"""Random numbers. The runtime has kernels for `rand` and `randn`, which seed themselves anew in each call."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.passes.decompositions.registry import aten, rewrite


def _draw(shape: Sequence[Any]) -> Tensor:
    """Draw from [0, 1). The kernel draws doubles, and one that it has rounded to float32 may be 1."""
    return torch.rand(shape, dtype=torch.float64)


def _draw_exponential(shape: Sequence[Any]) -> Tensor:
    return -torch.log1p(-_draw(shape))


def _as_result(values: Tensor, node: Node) -> Tensor:
    return values.to(ir.value(node).dtype)


@rewrite(aten.rand_like.default, aten.uniform.default)
def uniform(x: Tensor, *_arguments: Any, node: Node) -> Tensor:
    named = ir.arguments(node)
    low, high = named.get("from", 0), named.get("to", 1)
    return torch.rand(x.shape, dtype=ir.value(node).dtype) * (high - low) + low


@rewrite(
    aten.normal.Tensor_Tensor,
    aten.normal.Tensor_float,
    aten.normal.float_Tensor,
    aten.normal.float_float,
)
def normal(mean: Any, deviation: Any, *_arguments: Any, node: Node) -> Tensor:
    return _as_result(torch.randn(ir.value(node).shape, dtype=ir.value(node).dtype) * deviation + mean, node)


@rewrite(aten.randn_like.default)
def normal_like(x: Tensor, *_arguments: Any, node: Node) -> Tensor:
    return torch.randn(x.shape, dtype=ir.value(node).dtype)


@rewrite(aten.normal_functional.default)
def fill_with_normal(x: Tensor, mean: float, deviation: float, _generator: None) -> Tensor:
    return torch.randn(x.shape, dtype=x.dtype) * deviation + mean


@rewrite(aten.log_normal.default)
def log_normal(x: Tensor, mean: float, deviation: float, _generator: None) -> Tensor:
    return fill_with_normal(x, mean, deviation, None).exp()


@rewrite(aten.exponential.default)
def exponential(x: Tensor, rate: float, _generator: None) -> Tensor:
    return (_draw_exponential(x.shape) / rate).to(x.dtype)


@rewrite(aten.cauchy.default)
def cauchy(x: Tensor, median: float, width: float, _generator: None) -> Tensor:
    return (torch.tan((_draw(x.shape) - 0.5) * math.pi) * width + median).to(x.dtype)


@rewrite(aten.geometric.default)
def geometric(x: Tensor, chance: float, _generator: None) -> Tensor:
    return ((_draw_exponential(x.shape) / -math.log1p(-chance)).floor() + 1).to(x.dtype)


@rewrite(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(x: Tensor, *arguments: Any, node: Node) -> Tensor:
    chance = x if node.target is aten.bernoulli.default else arguments[0]
    return (_draw(x.shape) < chance).to(x.dtype)


@rewrite(aten.randint.default, aten.randint.low, aten.randint_like.default, aten.randint_like.low_dtype)
def random_integers(*_arguments: Any, node: Node) -> Tensor:
    named = ir.arguments(node)
    low = named.get("low", 0)
    return _as_result((_draw(ir.value(node).shape) * (named["high"] - low)).long() + low, node)


@rewrite(aten.randperm.default)
def random_permutation(count: int, *_arguments: Any, node: Node) -> Tensor:
    return _as_result(_draw([count]).topk(count).indices, node)


@rewrite(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, with_replacement: bool, _generator: None) -> Tensor:
    totals = weights.double().cumsum(-1)
    is_valid = ((weights >= 0) & (weights < math.inf)).all() & (totals[..., -1] > 0).all()
    torch._assert_async(is_valid, "multinomial has a weight that is negative or not finite, or only weights of 0")
    if with_replacement or count == 1:
        points = _draw([*weights.shape[:-1], count]) * totals[..., -1:]
        return torch.searchsorted(totals, points, right=True).clamp(max=weights.shape[-1] - 1)
    # Each category runs a race at the speed of its weight, and the first to finish are drawn.
    return (weights.double() / _draw_exponential(weights.shape)).topk(count).indices

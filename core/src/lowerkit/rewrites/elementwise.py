"""Functions that have no kernel, from those that have."""

import math

import torch
from torch import Tensor

from lowerkit.rewrites.registry import aten, rewrite


def _floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


@rewrite(aten.exp2.default, torch.ops.prims.exp2.default)
def exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, x)


@rewrite(aten.signbit.default, torch.ops.prims.signbit.default)
def signbit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0) if x.is_floating_point() else x < 0


@rewrite(aten.fmax.default)
def fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x >= y) | y.isnan(), x, y)


@rewrite(aten.fmin.default)
def fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x <= y) | y.isnan(), x, y)


@rewrite(aten.hypot.default)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    return torch.where((small == 0) | large.isinf(), large, large * (1 + (small / large).square()).sqrt())


@rewrite(aten.angle.default, when=lambda node: not node.all_input_nodes[0].meta["val"].is_complex())
def angle(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, (x < 0).to(_floating(x).dtype) * math.pi)


@rewrite(aten.erfc.default)
def erfc(x: Tensor) -> Tensor:
    return (1 - x.double().erf()).to(_floating(x).dtype)


@rewrite(aten.erfinv.default)
def erfinv(x: Tensor) -> Tensor:
    """Winitzki's approximation, then Newton's method in double precision."""
    y = x.double()
    log = torch.log1p(-y * y)
    middle = 2 / (math.pi * 0.147) + log / 2
    root = y.sign() * ((middle * middle - log / 0.147).sqrt() - middle).clamp(min=0).sqrt()
    for _ in range(3):
        root = root - (root.erf() - y) * (root * root).exp() * (math.sqrt(math.pi) / 2)
    return torch.where(y.abs() == 1, y * math.inf, root).to(_floating(x).dtype)


@rewrite(aten.round.decimals)
def round_to_decimals(x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale

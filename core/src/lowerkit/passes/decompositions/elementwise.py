"""Functions that have no kernel, from those that have."""

import math
from typing import Any

import torch
from torch import Tensor

from lowerkit import ir
from lowerkit.passes.decompositions.registry import aten, rewrite


def _floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


@rewrite(aten.exp2.default)
def exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, x)


@rewrite(aten.signbit.default)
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


@rewrite(aten.angle.default, when=lambda node: not ir.value(node.all_input_nodes[0]).is_complex())
def angle(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, (x < 0).to(_floating(x).dtype) * math.pi)


@rewrite(aten.nan_to_num.default, when=lambda node: ir.value(node).is_floating_point())
def nan_to_num(x: Tensor, nan: float | None, highest: float | None, lowest: float | None) -> Any:
    """Backends can clamp, whereas PyTorch's own form takes two more comparisons and selections."""
    if highest is not None or lowest is not None:
        return NotImplemented
    return torch.where(x.isnan(), nan or 0, x.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max))


@rewrite(aten.erfc.default)
def erfc(x: Tensor) -> Tensor:
    return (1 - x.double().erf()).to(_floating(x).dtype)


@rewrite(aten.erfinv.default)
def erfinv(x: Tensor) -> Tensor:
    """Start from Winitzki's approximation, and refine it by Newton's method in double precision."""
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


@rewrite(aten.isclose.default)
def isclose(x: Tensor, y: Tensor, rtol: float, atol: float, equal_nan: bool) -> Tensor:
    error = (_floating(x) - _floating(y)).abs()
    close = (x == y) | ((error <= atol + rtol * _floating(y).abs()) & (error < math.inf))
    return close | (x.isnan() & y.isnan()) if equal_nan else close


@rewrite(aten.lgamma.default)
def lgamma(x: Tensor) -> Tensor:
    """Sum Stirling's series at x + 8 in double precision, and use the reflection formula below one half."""
    y = x.double()
    z = torch.where(y < 0.5, 1 - y, y)
    far, steps = z + 8, sum((z + step).log() for step in range(8))
    series = (1 / 12 - (1 / 360 - 1 / (1260 * far * far)) / (far * far)) / far
    right = (far - 0.5) * far.log() - far + math.log(2 * math.pi) / 2 + series - steps
    left = math.log(math.pi) - (math.pi * (y - y.round())).sin().abs().log() - right
    return torch.where(y.isinf(), math.inf, torch.where(y < 0.5, left, right)).to(_floating(x).dtype)


@rewrite(aten._log_softmax.default, when=lambda node: ir.value(node).dtype == torch.float64)
def log_softmax_of_doubles(x: Tensor, dim: int, _half_to_float: bool) -> Tensor:
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()

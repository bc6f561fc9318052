"""Perturbs a run of a graph by about as much as a sound kernel's rounding might.

A sound kernel gives the exact result for slightly different operands. So the operands of every inexact op are moved by
a few units of rounding. A deep or ill-conditioned model then moves a lot, and a wrong op is explained by nothing.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.float16.rounding import estimate_growth_of_error
from lowerkit.ir import op_info
from lowerkit.ir.quantized import QUANTIZE, ROUND_ROWS, row_qparams
from lowerkit.upstream.pytorch import pytree
from lowerkit.verify.error_bound import as_float

# IEEE 754 fixes the results of these ops to the bit, or they involve no rounding.
_EXACT = frozenset(
    "_to_copy abs add amax amin ceil clamp clamp_max clamp_min div eq floor floor_divide fmod ge gt hardtanh isinf "
    "isnan le lt masked_fill maximum minimum mul ne neg relu remainder round rsub sign sub trunc where".split()
)
_ARITHMETIC = frozenset({"add", "div", "mul", "rsub", "sub"})
# Among equal values these may pick any.
_ORDERING = frozenset({"argsort", "kthvalue", "median", "mode", "sort", "topk"})
# Kernels compute these with an error that is a share of 1, however small the result is.
_APPROXIMATED = frozenset(
    "celu cos elu erf expm1 gelu hardsigmoid hardswish log log10 log1p log2 log_sigmoid log_softmax _log_softmax mish "
    "selu sin softplus tanh".split()
)
# Long sums in float32 err by several units. In half precision one unit is already coarse.
_FLOAT32_UNITS = 8
# A kernel gives a row of zeros the scale 1. With int4 weights it then takes the zero point off in float, which leaves
# as much as steps of this size would.
_STEP_OF_ZEROS = 5e-4
# Each term adds this much to the relative error. Kernels keep several partial sums, so it is well under one rounding.
_DRIFT_PER_TERM = torch.finfo(torch.float32).eps / 16
_SUMS = frozenset({"_adaptive_avg_pool2d", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "mean", "sum"})


class Precision(NamedTuple):
    """How coarsely the backends compute for a method."""

    narrowest: torch.dtype = torch.float32
    # On the device, a float16 product rounds its sum after each term, for up to this number of terms.
    longest_float16_sum: int = 1


class Perturber:
    """The `Watcher` and the `Observer` of one noisy run."""

    def __init__(self, seed: int, gain: float, precision: Precision) -> None:
        """`gain` multiplies the noise."""
        self._generator, self._gain = torch.Generator().manual_seed(seed), gain
        self._precision, self._longest_sum = precision
        self._first_operand: Any = None

    def perturb_operands(self, node: Node, arguments: Any) -> Any:
        args, kwargs = arguments
        self._first_operand = args[0] if args else None
        if node.target in (QUANTIZE, ROUND_ROWS):  # Integer kernels may land on either neighbouring step.
            x, *qparams = args
            step = qparams[0] if qparams else row_qparams(x)[0].where(x.any(-1, keepdim=True), _STEP_OF_ZEROS)
            return (x + self._gain * step * (torch.rand(x.shape, generator=self._generator) - 0.5), *qparams), kwargs
        if self._is_exact(node):
            return arguments
        perturb = partial(
            self._perturb,
            estimate_growth_of_error(node, self._longest_sum),
            by_largest=op_info.family(node) in _ORDERING,
        )
        if op_info.family(node).startswith(("conv", "linear")) and ir.constant(node.args[1]) is not None:
            # Each product moves as far as if the weight were perturbed too, which would take far longer.
            x, weight, *rest = args
            return (perturb(x, math.sqrt(2)), weight, *pytree.tree_map_only(torch.Tensor, perturb, rest)), kwargs
        return pytree.tree_map_only(torch.Tensor, perturb, arguments)

    def perturb_result(self, node: Node, result: Any) -> None:
        """Move the result of an approximated function or of a long sum, in place."""
        if not op_info.family(node) or not ir.tensors(result):
            return
        result = ir.tensors(result)[0]
        drift = _draw_drift(node, self._first_operand, result, self._generator)
        if drift is not None and result.is_floating_point():
            result += (self._gain * drift).to(result.dtype)
        # Where the terms of a float16 sum are alike, perturbations of its operands cancel, and its roundings do not.
        if (amplification := estimate_growth_of_error(node, self._longest_sum)) > 1:
            result.copy_(self._perturb(amplification, result, by_largest=False))
        if op_info.family(node) in _APPROXIMATED and result.is_floating_point() and result.numel():
            result += (self._draw(result) * result.nan_to_num(0, 0, 0).abs().max().clamp(max=1)).to(result.dtype)

    def _perturb(self, amplification: float, x: torch.Tensor, times: float = 1, *, by_largest: bool) -> torch.Tensor:
        """Move each element by a few units of its own rounding, or of the largest's, which also parts equal zeros."""
        if not x.is_floating_point() or not x.numel():
            return x
        finite = x.nan_to_num(0, 0, 0)
        return (x + amplification * times * self._draw(x) * (finite.abs().max() if by_largest else finite)).to(x.dtype)

    def _draw(self, x: torch.Tensor) -> torch.Tensor:
        """Return a relative error for each element."""
        size = torch.finfo(x.dtype).eps * (_FLOAT32_UNITS if x.element_size() > 2 else 1)
        size = max(size, torch.finfo(self._precision).eps / 2) if x.dtype == torch.float32 else size
        return torch.empty(x.shape, dtype=as_float(x.new_empty(0)).dtype).normal_(
            0, self._gain * size, generator=self._generator
        )

    def _is_exact(self, node: Node) -> bool:
        """Return whether every sound kernel gives the same bits for the op."""
        family = op_info.family(node)
        dtypes = {self._precision, *(tensor.dtype for tensor in ir.tensors(ir.value(node)))}
        # A backend may keep more precision between half-precision ops than PyTorch does, or less.
        if family in _ARITHMETIC and not dtypes.isdisjoint({torch.float16, torch.bfloat16}):
            return False
        return family in _EXACT or op_info.only_moves_data(node)


def _draw_drift(node: Node, x: Any, result: torch.Tensor, generator: torch.Generator) -> torch.Tensor | None:
    """Return an error that the op's sums could give its result, if it has sums. `x` is its first operand.

    The roundings of a sum of unlike values mostly cancel. Those of like values, as in a blank image or in silence, all
    go one way, so the error grows with the length. A norm then divides that error by a variance near zero.
    """
    if not isinstance(x, torch.Tensor) or not (x.is_floating_point() and x.numel() and result.numel()):
        return None
    if op_info.family(node) in _SUMS:
        terms = x.numel() / result.numel()
        return result.nan_to_num(0, 0, 0) * torch.randn(result.shape, generator=generator) * terms * _DRIFT_PER_TERM
    if terms := _count_terms_of_norm(node, x):
        rows = x.float().reshape(-1, terms)
        variance, mean = torch.var_mean(rows, 1, correction=0, keepdim=True)
        error_of_mean = mean * torch.randn(mean.shape, generator=generator) * terms * _DRIFT_PER_TERM
        drift = error_of_mean * torch.rsqrt(variance + ir.arguments(node)["eps"])
        return drift.nan_to_num(0, 0, 0).expand(rows.shape).reshape(x.shape)
    return None


def _count_terms_of_norm(node: Node, x: torch.Tensor) -> int:
    """Return how many neighbouring elements share a mean, or 0 if the op is no norm that subtracts one."""
    family = op_info.family(node).removeprefix("native_")
    if family == "layer_norm":
        return math.prod(x.shape[-len(ir.arguments(node)["normalized_shape"]) :])
    if family == "group_norm":
        named = ir.arguments(node)
        groups: int = named.get("num_groups") or named["group"]
        return math.prod(x.shape[1:]) // groups
    if family == "instance_norm" and ir.arguments(node)["use_input_stats"]:
        return math.prod(x.shape[2:])
    return 0

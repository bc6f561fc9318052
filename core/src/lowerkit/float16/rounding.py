"""Runs a graph in PyTorch with the errors that its float16 ops will have on an Arm CPU.

x86 converts float16 to float32 to compute, so a program errs far less there than on a phone. Arm's kernels round a sum
after each term, and take numbers under 6e-5 for zero. Rounding each term in turn would be too slow here, so a sum gets
noise of the size that this is expected to give.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.float16.operands import LAYERS, PRODUCTS, count_terms
from lowerkit.ir import op_info
from lowerkit.upstream.pytorch import pytree, schema

_FLOAT16 = torch.finfo(torch.float16)
# Rounding a number to float16 adds this share of its square to the variance, on average over the numbers of a binade.
_VARIANCE_OF_ROUNDING = 0.045 * _FLOAT16.eps**2
# The terms of real sums are not independent, and tuning may choose a form that errs more. This allows for both.
_MARGIN = 1.4
# This share of the variance in its gates is left in a recurrent layer's result. It was fitted on an emulated core.
_DAMPING_OF_A_CELL = 1 / 3
# An attention's weights are tiny, so a backend scales its values up by this, lest their products be taken for zero.
_GAIN_OF_VALUES = 64
# Rounding a sum after each of this number of terms errs as much as rounding its operands does.
_TERMS_LIKE_OPERANDS = 20
_ATTENTION = "scaled_dot_product_attention"


def round_to_float16(x: Tensor) -> Tensor:
    """Return the values that Arm computes with, in float32. A value that is too large becomes infinite."""
    if x.dtype != torch.float32:
        return x
    rounded = x.half().float()
    return rounded.masked_fill_(rounded.abs() < _FLOAT16.smallest_normal, 0)


def estimate_growth_of_error(node: Node, longest_sum: int) -> float:
    """Return the factor by which an op's float16 sums make it err more than the rounding of its operands does."""
    if longest_sum == 1 or op_info.family(node) not in LAYERS:
        return 1
    if not (ir.has_mark(node, ir.Mark.IN_FLOAT16) or ir.tensors(ir.value(node))[0].dtype == torch.float16):
        return 1
    return math.sqrt(1 + min(count_terms(node), longest_sum) / _TERMS_LIKE_OPERANDS)


class Float16Rounding:
    """The `Watcher` and the `Observer` of one run, which act on the ops that are marked `IN_FLOAT16`."""

    def __init__(self, longest_sum: int) -> None:
        """`longest_sum` is the most terms that the backend adds in float16."""
        self._longest_sum = longest_sum
        self._generator = torch.Generator().manual_seed(0)
        # These are the arguments of the op that is running, by name.
        self._named: dict[str, Any] = {}

    def round_operands(self, node: Node, arguments: Any) -> Any:
        if not _computes_in_float16(node):
            return arguments
        names = [parameter.name for parameter in schema(node.target).arguments]
        args, kwargs = arguments
        self._named = {**ir.arguments(node), **dict(zip(names, args, strict=False)), **kwargs}
        # A backend computes a norm's statistics in float32, and looks after the mask of an attention.
        if "norm" in op_info.family(node) or op_info.family(node) == _ATTENTION:
            return arguments
        args, kwargs = pytree.tree_map_only(Tensor, round_to_float16, arguments)
        self._named |= {**dict(zip(names, args, strict=False)), **kwargs}
        return args, kwargs

    def round_result(self, node: Node, result: Any) -> None:
        """Give the op's results their error, in place."""
        if not _computes_in_float16(node):
            return
        family = op_info.family(node)
        for y in ir.tensors(result):
            if y.dtype != torch.float32 or not y.numel():
                continue
            if family == _ATTENTION:
                y.copy_(self._attend(**self._named))
            elif family in PRODUCTS:
                y.add_(self._draw_error_of_layer(node, y))
            elif family in op_info.RECURRENT:
                # A gate is a long sum, and the cell damps its error.
                terms = min(max(weight.shape[-1] for weight in self._named["params"]), self._longest_sum)
                y.add_(self._draw(y.square().mean().expand_as(y) * terms * _DAMPING_OF_A_CELL))
            y.copy_(round_to_float16(y))

    def _draw_error_of_layer(self, node: Node, y: Tensor) -> Tensor:
        op: Any = node.target
        family, named = op_info.family(node), dict(self._named)
        has_bias_first = family in ("addmm", "baddbmm")
        bias = named.get("self" if has_bias_first else "bias")
        left, right = [name for name, x in named.items() if isinstance(x, Tensor)][has_bias_first:][:2]
        squared = named | {left: named[left].square(), right: named[right].square()}
        if bias is None:
            bias = torch.zeros(())
        else:
            squared["self" if has_bias_first else "bias"] = torch.zeros_like(bias)
            bias = bias.view(-1, *[1] * (y.dim() - 2)) if family == "convolution" else bias
        terms = named[right][0].numel() if family == "convolution" else named[left].shape[-1]
        return self._draw_error_of_sums(y - bias, bias, op(**squared).abs(), terms)

    def _draw_error_of_sums(self, sums: Tensor, bias: Tensor, squares: Tensor, terms: int) -> Tensor:
        """Return an error for `sums` of this number of terms, whose squares add up to `squares`.

        Each rounding errs in proportion to the sum so far. In each part of a sum that is taken to go from 0, or for
        the first part from the bias, to the part's result as a random walk does.
        """
        parts = math.ceil(max(terms, 1) / self._longest_sum)
        square_of_a_part = (sums.square() + squares * (parts - 1)) / parts**2
        of_terms = terms * (square_of_a_part / 3 + squares / (6 * parts))
        of_bias = terms / parts * (bias.square() + bias * sums / parts)
        # A sum that comes near zero is flushed to it, and one of nothing but tiny terms never gets away from there.
        of_flushing = torch.minimum(sums.square(), torch.tensor(_FLOAT16.smallest_normal**2)) / _VARIANCE_OF_ROUNDING
        is_lost = (squares < terms * _FLOAT16.smallest_normal**2 / 4) & (bias == 0)
        return self._draw((of_terms + of_bias).clamp(min=0) + of_flushing).where(~is_lost, -sums)

    def _draw(self, squares_rounded: Tensor) -> Tensor:
        """Return the error of rounding numbers whose squares add up to this."""
        noise = torch.randn(squares_rounded.shape, generator=self._generator)
        return (noise * (_VARIANCE_OF_ROUNDING * squares_rounded).sqrt() * _MARGIN).nan_to_num(0, 0, 0)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None,
        is_causal: bool,
        scale: float | None,
        **_: Any,
    ) -> Tensor:
        if query.dim() > 2 and 1 < key.shape[-3] < query.shape[-3]:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        scores = self._multiply(query * (query.shape[-1] ** -0.5 if scale is None else scale), key.mT)
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        if attn_mask is not None:
            scores = scores.where(attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        is_left_out = scores.isneginf().all(-1, keepdim=True)
        weights = scores.softmax(-1).masked_fill(is_left_out, 0)
        return self._multiply(weights, value * _GAIN_OF_VALUES) / _GAIN_OF_VALUES

    def _multiply(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = round_to_float16(a), round_to_float16(b)
        y = a @ b
        return round_to_float16(y + self._draw_error_of_sums(y, torch.zeros(()), a.square() @ b.square(), a.shape[-1]))


def _computes_in_float16(node: Node) -> bool:
    return ir.has_mark(node, ir.Mark.IN_FLOAT16) and bool(op_info.family(node)) and not op_info.only_moves_data(node)

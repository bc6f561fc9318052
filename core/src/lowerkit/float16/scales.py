"""Follows the values that a constant makes very large or very small, until an op brings them back.

Nothing is known of the inputs, so each tensor is taken to be of about unit size until a constant says otherwise. A mask
of -1e9 is followed in this way through every view and sum to its softmax, whose result is ordinary again.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from lowerkit.float16 import operands
from lowerkit.float16.operands import Operands, ValueOperand
from lowerkit.ir import op_info

_LARGEST, _SMALLEST = torch.finfo(torch.float16).max, 2.0**-24
# From here on float16 counts in steps of a half or more, which wipes out a score that is added to a mask.
_LARGE = 1000.0
# A matrix product is costly in float32, and is kept there only if values a few times the estimate would overflow.
_LARGE_FOR_A_PRODUCT = _LARGEST / 8
# Below this, float16 has under two digits. It is just less than the 1 / 65535 that brings 16-bit samples to unit size.
_SMALL = 1e-5
_UNBOUNDED_ACTIVATIONS = frozenset({"elu", "gelu", "hardswish", "leaky_relu", "mish", "prelu", "silu", "softplus"})


def find_extreme_values(by_node: Operands) -> Iterator[tuple[Node, str]]:
    """Yield each op that reads or gives values of a scale that float16 cannot hold, with the reason."""
    scales: dict[Node | None, float] = {}
    for node, given in by_node.items():
        sizes = [scales.get(x.node, 1.0) if x.magnitude is None else x.magnitude for x in given]
        result = _estimate_scale(node, given, sizes) if operands.is_float32(node) else 1.0
        read = [scales[x.node] for x in given if x.node in scales]
        is_product = op_info.family(node) in operands.PRODUCTS
        # Beside an ordinary value, a tiny one is lost in float32 too.
        absorbs = op_info.family(node) in operands.ADDITIONS and result >= _SMALL

        if max([result, *read]) >= (_LARGE_FOR_A_PRODUCT if is_product else _LARGE):
            scales[node] = result
            yield node, "a mask or another constant makes its values too large for float16"
        elif _is_small(result) or (any(map(_is_small, read)) and not absorbs):
            scales[node] = result
            yield node, "a constant makes its values too small for float16"
        elif any(x.magnitude and not _SMALLEST <= x.magnitude <= _LARGEST for x in given):
            yield node, "it has a constant beyond the range of float16"
        if _SMALL <= result < _LARGE or not result:
            scales.pop(node, None)


def _estimate_scale(node: Node, given: Sequence[ValueOperand], sizes: Sequence[float]) -> float:
    """Return about how large the op's result is. It is 1 for an op that bounds or normalizes, or that is not known."""
    family = op_info.family(node)
    if not sizes:
        return 1.0
    if (exponent := operands.get_exponent(node)) is not None:
        return float(torch.tensor(sizes[0] or 1.0, dtype=torch.float64) ** exponent)  # Python's power can overflow.
    if family == "mul":
        return math.prod(sizes)
    if family == "div" and len(sizes) == 2:
        return sizes[0] / (sizes[1] or 1.0)
    if family in operands.PRODUCTS:
        return _estimate_product(node, given, sizes)
    if family in operands.CLAMPS:
        values = max((size for x, size in zip(given, sizes, strict=True) if not x.is_constant), default=1.0)
        bounds = [x.magnitude for x in given if x.magnitude]
        has_both_bounds = len(given) == 3 and all(x.is_constant for x in given[1:])
        return min(values, max(bounds)) if has_both_bounds and bounds else values
    if family in _UNBOUNDED_ACTIVATIONS:
        return sizes[0]
    if operands.selects(node) or family in operands.ADDITIONS or family in operands.SUMS:
        return max(sizes)
    return 1.0


def _estimate_product(node: Node, given: Sequence[ValueOperand], sizes: Sequence[float]) -> float:
    bias_name = "self" if op_info.family(node) in ("addmm", "baddbmm") else "bias"
    bias = max((size for x, size in zip(given, sizes, strict=True) if x.name == bias_name), default=0.0)
    factors = [size for x, size in zip(given, sizes, strict=True) if x.name != bias_name]
    if not any(size >= _LARGE or _is_small(size) for size in factors):
        return max(bias, 1.0)
    # Terms of either sign add up as the root of their count, and a typical weight is well below the largest.
    return max(bias, math.prod(factors) * max(math.sqrt(operands.count_terms(node)) / 2, 1.0))


def _is_small(scale: float) -> bool:
    return 0 < scale < _SMALL

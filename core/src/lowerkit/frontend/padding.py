"""Keeps the formula of a dynamic size short under TensorFlow's SAME padding.

That padding is computed from the size, so the padded size names it three times, and the formula triples with each
layer. But a padded size only rises in steps, like `2 * ((size + 1) // 2) + 1`, which names it once.
"""

import operator
from itertools import pairwise
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.nn import functional as F

from lowerkit import ir
from lowerkit.ir.conditions import list_outcomes
from lowerkit.upstream import symbols
from lowerkit.upstream.pytorch import FloorDiv

# The steps are looked for among this number of sizes in a row.
_SIZES_TO_LOOK_AT = 1024


def pad(input: Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> Any:
    """Write the amount at the end of each dim as what the padded size leaves, so that the rest cancels out."""
    if not all(isinstance(amount, int | torch.SymInt) for amount in pad) or len(pad) % 2:
        return NotImplemented
    amounts = list(pad)
    for size, place in zip(reversed(input.shape), range(0, len(amounts), 2), strict=False):
        before, after = amounts[place : place + 2]
        is_dynamic = isinstance(size, torch.SymInt) and isinstance(after, torch.SymInt)
        if is_dynamic and (padded := _write_as_steps(size + before + after, size)) is not None:
            amounts[place + 1] = padded - size - before
    return NotImplemented if all(map(operator.is_, amounts, pad)) else F.pad(input, amounts, mode, value)


def _write_as_steps(padded: Any, size: Any) -> Any:
    """Return `padded` as `step * ((size + shift) // step) + rest`, or None if it is no such function of the size."""
    offset, core = size.node.expr.as_coeff_Add()
    n = sympy.Symbol("n", integer=True, positive=True)
    formula = ir.expression_of(padded).xreplace({core: n - offset})
    low, high = symbols.find_bounds(size.node.expr, size.node.shape_env)
    if formula.free_symbols != {n} or not formula.count_ops() > 2 or high >= 2**31:
        return None
    low, function = max(low, 1), symbols.as_function(formula, [n])
    values = [(one, function(one)) for one in range(low, low + _SIZES_TO_LOOK_AT)]
    rises = [one for (_, before), (one, after) in pairwise(values) if after != before]
    if len(rises) < 2:
        return None
    step = rises[1] - rises[0]
    shift = -rises[0] % step
    rest = function(low) - step * ((low + shift) // step)
    is_equal = sympy.Eq(formula, step * FloorDiv(n + shift, step) + rest, evaluate=False)
    return step * ((size + shift) // step) + rest if list_outcomes(is_equal, {n: (low, high)}) == {True} else None

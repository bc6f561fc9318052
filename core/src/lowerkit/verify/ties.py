"""Flips the near ties of a run the other way, to learn which elements of the outputs they decide.

Noise alone flips a tie only by luck. So the noisy runs measure how far the operands of each decision can move, and then
those operands are pushed by that much, in the direction that changes the decision.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import op_info
from lowerkit.ir.evaluate import Watcher
from lowerkit.verify.error_bound import ErrorBound

# These order the elements along a dim.
_RANKINGS = frozenset({"argmax", "argmin", "argsort", "kthvalue", "max", "median", "min", "sort", "topk"})
# These give floats that jump as an operand passes some value. Any op from floats to integers or flags does so too.
_JUMPS = frozenset(
    "ceil floor floor_divide fmod frac hardshrink heaviside remainder round sign threshold trunc".split()
)
# This names an operand of a decision: by the op, how often that has run before, and the operand's place.
Operand: TypeAlias = tuple[Node, int, int]


def is_ranking(node: Node) -> bool:
    """Return whether the model uses the places that the op has picked by their scores."""
    return op_info.family(node) in (*_RANKINGS, "nms", "batched_nms") and is_decision(node)


def is_decision(node: Node) -> bool:
    """Return whether the model uses a result of the op that a tiny change in a float can change by much."""
    if not any(x.is_floating_point() for operand in node.all_input_nodes for x in ir.tensors(ir.value(operand))):
        return False
    if op_info.family(node) in _JUMPS or node.kwargs.get("rounding_mode"):
        return True
    is_discrete = any(not x.is_floating_point() for result in ir.results(node) for x in ir.tensors(ir.value(result)))
    return is_discrete and not op_info.family(node).startswith(("quantize_", "choose_qparams"))


def flip_ties(bounds: Mapping[Hashable, ErrorBound], sign: int) -> Watcher:
    """Return a watcher that pushes each `Operand` by its bound. Each near tie flips with one of the two signs."""

    def push(key: Operand, x: torch.Tensor) -> torch.Tensor:
        node, _, place = key
        if (bound := bounds.get(key)) is None or bound.own.shape != x.shape:
            return x
        distance = bound.own + bound.typical
        if op_info.family(node) in _RANKINGS:  # Neighbours in the order go towards each other, half way each.
            distance *= _alternate_by_rank(x, ir.arguments(node).get("dim")) / 2
        return (x + (-sign if place else sign) * distance).to(x.dtype)

    return at_each_decision(push)


def at_each_decision(function: Callable[[Operand, torch.Tensor], torch.Tensor]) -> Watcher:
    """Return a watcher that applies the function to each float operand of each decision."""
    runs: Counter[Node] = Counter()

    def watcher(node: Node, arguments: Any) -> Any:
        if not is_decision(node):
            return arguments
        args, kwargs = list(arguments[0]), arguments[1]
        for place, x in enumerate(args):
            if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel():
                args[place] = function((node, runs[node], place), x)
        runs[node] += 1
        return tuple(args), kwargs

    return watcher


def _alternate_by_rank(x: torch.Tensor, dim: int | None) -> torch.Tensor:
    """Return 1 for the smallest element along the dim, -1 for the next, and so on. Without a dim, x counts as flat."""
    ranks = x.flatten().argsort().argsort().reshape(x.shape) if dim is None else x.argsort(dim).argsort(dim)
    return 1 - 2 * (ranks % 2)

"""Finds the ops that must fall back to float32, for a program that fails verification in float16."""

import bisect
from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, op_info
from lowerkit.ir.evaluate import Observer

_LARGEST_FLOAT16 = torch.finfo(torch.float16).max
# After this number of searches, rounding is taken to add up over the whole model, and not to come from single ops.
_SEARCHES = 4


def find_ops_to_widen(
    in_float16: Sequence[Node],
    methods: Sequence[MethodGraph],
    replay: Callable[[Observer], object],
    passes_with: Callable[[Sequence[Node]], bool],
) -> dict[Node, str]:
    """Return the ops with which in float32 the program passes, each with its reason, or none if float32 is no cure.

    Args:
        in_float16: The ops of `methods` that a backend computes in float16, in order.
        replay: Runs the failing calls on `methods` in PyTorch.
        passes_with: Builds and verifies the program with the given ops in float32.
    """
    if not in_float16:
        return {}
    reasons = _find_overflows(replay, set(in_float16))
    if reasons and passes_with(list(reasons)):
        return reasons
    if not passes_with(in_float16):
        return {}

    def passes_up_to(last: int) -> bool:
        """Return whether the program passes with the ops up to that one left in float16."""
        return passes_with([*reasons, *in_float16[last + 1 :]])

    ranked = _find_ops_before_rankings(methods, in_float16)
    for _ in range(_SEARCHES):
        in_float16 = [node for node in in_float16 if node not in reasons]
        first = bisect.bisect_left(range(len(in_float16)), True, key=lambda last: not passes_up_to(last))
        reasons |= dict.fromkeys(in_float16[first : first + 1], "float16 is too coarse for it")
        if passes_with(list(reasons)):
            return reasons
        # Near ties in a ranking flip with the rounding of any op before it, so no search would find a few to blame.
        if ranked and passes_with(list(ranked | reasons)):
            return ranked | reasons
        ranked = {}
    return dict.fromkeys(in_float16[first:], "the rounding of float16 adds up to too much") | reasons


def _find_ops_before_rankings(methods: Sequence[MethodGraph], in_float16: Sequence[Node]) -> dict[Node, str]:
    """Return the ops that lead to a `topk` or a sort, each with that as its reason."""
    before: set[Node] = set()
    for method in methods:
        for node in reversed(list(method.ops())):
            if node in before or _ranks_floats(node):
                before.update((node, *node.all_input_nodes))
    return {node: "it leads to a ranking whose order float16 changes" for node in in_float16 if node in before}


def _ranks_floats(node: Node) -> bool:
    """Return whether the op orders floats, and the model uses the places that it picks."""
    if op_info.family(node) not in ("sort", "topk") or not ir.value(node.all_input_nodes[0]).is_floating_point():
        return False
    return any(not ir.value(result).is_floating_point() for result in ir.results(node))


def _find_overflows(replay: Callable[[Observer], object], in_float16: set[Node]) -> dict[Node, str]:
    """Run the calls in PyTorch, and return the ops that give or read a value too large for float16."""
    reasons: dict[Node, str] = {}

    def observe(node: Node, result: object) -> None:
        for tensor in ir.tensors(result):
            if not tensor.is_floating_point() or not tensor.numel():
                continue
            if (largest := float(tensor.nan_to_num(0, 0, 0).abs().max())) > _LARGEST_FLOAT16:
                affected = [op for op in (node, *node.users) if op in in_float16]
                reasons.update(dict.fromkeys(affected, f"a value of {largest:.3g} overflows float16"))

    replay(observe)
    return reasons

"""Makes one convolution of parallel branches, as RepVGG and MobileOne do for deployment ("reparameterization").

A branch is a convolution or the identity, with any BatchNorms and scales after it. If the branches of a sum read one
tensor, and one of them has every tap that the others have, then its weight can take in theirs at no cost.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph
from lowerkit.ir.windows import Window
from lowerkit.passes.context import PassContext
from lowerkit.passes.convolutions.linear_maps import (
    SUMS,
    find_convolutions,
    is_in_plain_float32,
    may_absorb,
    read_combination,
    read_parameters,
    read_windows,
    scale_outputs,
    set_parameters,
)

# The search for the branches of one sum ends after this number of ops.
_MOST_OPS = 100
# Rounding to int8 may cost a merged weight this share of its energy, which is 27 dB, or else twice what it cost before.
_TOLERATED_NOISE = 2e-3


@dataclass(frozen=True)
class _Branch:
    """A convolution, whose outputs are then multiplied by `scale`. The identity is one that has no `layer`."""

    source: Node
    layer: Node | None
    weight: Tensor
    windows: Sequence[Window]
    groups: int
    scale: Tensor


@dataclass
class _Sum:
    branches: list[_Branch]
    bias: Tensor
    # These ops compute it.
    ops: list[Node]


def merge_branches(method: MethodGraph, context: PassContext) -> None:
    """Replace each sum of branches by the convolution of its widest branch."""
    layers = set(filter(is_in_plain_float32, find_convolutions(method)))
    for graph in method.graphs() if layers else ():
        merged: set[Node] = set()
        for node in reversed(ir.ops(graph)):  # The last addition of a sum has all its branches.
            total = _read_sum(node, layers) if node.target in SUMS and node not in merged else None
            if total and (layer := _merge(total, context)):
                merged.update(total.ops)
                ir.substitute(node, layer)
        ir.drop_unused(graph)


def _read_sum(last: Node, layers: Collection[Node]) -> _Sum | None:
    """Return the branches that end in this op, if they all start at one tensor."""
    # A model writes a missing branch as 0. That addition would keep an int8 layer from applying its own ReLU.
    if not (whole := read_combination(last)) or (len(whole.terms) < 2 and whole.offset.any()):
        return None
    total, waiting = _Sum([], whole.offset, [last]), list(whole.terms)
    while waiting:
        node, scale = waiting.pop()
        has_one_reader = len(node.users) == 1
        if has_one_reader and (combination := read_combination(node)):
            waiting += [(x, scale * factors) for x, factors in combination.terms]
            total.bias = total.bias + scale * combination.offset
            total.ops.append(node.all_input_nodes[0] if ir.is_getitem(node) else node)
        elif has_one_reader and node in layers:
            weight, bias = read_parameters(node)
            named = ir.arguments(node)
            total.branches.append(_Branch(named["input"], node, weight, read_windows(node), named["groups"], scale))
            total.bias = total.bias + scale * bias
            total.ops.append(node)
        else:
            sides = ir.value(node).dim() - 2
            ones, point = torch.ones(len(scale), 1, *[1] * sides), Window(1, 1, 1, 0, 0)
            total.branches.append(_Branch(node, None, ones, [point] * sides, len(scale), scale))
        if len({branch.source for branch in total.branches}) > 1 or len(total.ops) > _MOST_OPS:
            return None
    return total


def _merge(total: _Sum, context: PassContext) -> Node | None:
    """Have one of the layers compute the whole sum, and return it."""
    covering = (one for one in total.branches if one.layer and all(_covers(one, other) for other in total.branches))
    widest = next(covering, None)
    if not widest or not widest.layer or not may_absorb(widest.layer, total.ops, context):
        return None
    weight = torch.zeros(widest.weight.shape)
    for branch in total.branches:
        places = [_find_taps(own, window) for own, window in zip(branch.windows, widest.windows, strict=True)]
        taps = (slice(None), slice(None), *places)
        weight[taps] += _regroup(scale_outputs(branch.weight, branch.scale), branch.groups, widest.groups)
    if not (weight.isfinite().all() and total.bias.isfinite().all()):
        return None
    # Beside the large entry that an identity adds, the small entries of a long row would be rounded away.
    if context.is_quantizing and _rounding_noise(weight) > max(_TOLERATED_NOISE, 2 * _rounding_noise(widest.weight)):
        return None
    set_parameters(widest.layer, weight, total.bias)
    return widest.layer


def _covers(wide: _Branch, narrow: _Branch) -> bool:
    """Return whether each output of the first branch reads all the places and channels that the second's does."""
    return narrow.groups % wide.groups == 0 and all(
        a.stride == b.stride and set(_list_offsets(a)) >= set(_list_offsets(b))
        for a, b in zip(wide.windows, narrow.windows, strict=True)
    )


def _list_offsets(window: Window) -> range:
    """Return the places in the input that the first output reads."""
    return range(-window.before, window.span - window.before, window.dilation)


def _find_taps(narrow: Window, wide: Window) -> slice:
    """Return the taps of the wide window that read what those of the narrow one read."""
    taps = [_list_offsets(wide).index(offset) for offset in _list_offsets(narrow)]
    return slice(taps[0], taps[-1] + 1, max(narrow.dilation // wide.dilation, 1))


def _regroup(weight: Tensor, groups: int, fewer_groups: int) -> Tensor:
    """Return the weight of the same convolution in larger groups, with zeros for the inputs that those add."""
    joined, outputs = groups // fewer_groups, torch.arange(len(weight))
    blocks = torch.zeros(len(weight), joined, *weight.shape[1:])
    blocks[outputs, outputs // (len(weight) // groups) % joined] = weight
    return blocks.flatten(1, 2)


def _rounding_noise(weight: Tensor) -> float:
    """Return the share of an output's energy that rounding the weight to int8 turns into noise, on average."""
    rows = weight.flatten(1)
    levels = 127 * rows / rows.abs().amax(1, keepdim=True).clamp(min=1e-30)
    return float(((levels - levels.round()).square().sum(1) / levels.square().sum(1).clamp(min=1)).mean())

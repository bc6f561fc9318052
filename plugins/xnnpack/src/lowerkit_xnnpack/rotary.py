"""A graph pass for the rotary position embeddings of a model that decodes token by token.

With one token, a layer's time is largely that of its many small nodes, and the usual `x * cos + rotate_half(x) * sin`
takes eight. Each half of the result is a weighted sum of the two halves of `x`, which takes a product and a mean.
The weights are the same in all layers, so the core computes them once.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit.plugin import arguments, replace_op, tensor_types
from lowerkit_xnnpack.cached_attention import reads_a_cache

aten = torch.ops.aten


def shorten_rotary_embeddings(ops: Sequence[Node]) -> bool:
    """Rewrite them in a method whose attention `narrow_kv_cache` has given the used part of a cache."""
    attentions = set(filter(reads_a_cache, ops))
    rotations = {node: operands for node in ops if attentions and (operands := _match_rotation(node))}
    for node, operands in rotations.items():
        node.args = operands  # These are what `replace_op` gives the function.
        replace_op(node, partial(_rotate, _take_scale(node, attentions)))
    return bool(rotations)


def _match_rotation(total: Node) -> tuple[Node, Node, Node] | None:
    """Return `x`, `cos` and `sin`, if the node rotates an `x` of [1, heads, tokens, width] alike in all heads."""
    straight, crossed = _operands(total, aten.add.Tensor)
    (x, cos), (swapped, sin) = _operands(straight, aten.mul.Tensor), _operands(crossed, aten.mul.Tensor)
    parts, dim = _operands(swapped, aten.cat.default)
    if not all(isinstance(one, Node) for one in (x, cos, sin)) or dim not in (-1, 3) or len(parts) != 2:
        return None
    types = [tensor_types(one)[0] for one in (x, cos, sin)]
    if any(one.rank != 4 or one.dtype != torch.float32 for one in types) or not types[0].is_static(0, 1, 3):
        return None
    batch, _, tokens, width = types[0].shape
    if batch != 1 or any(one.shape != (1, 1, tokens, width) for one in types[1:]):
        return None
    negated, first = parts
    is_swapped = negated.target is aten.neg.default and _is_half(negated.args[0], x, 1) and _is_half(first, x, 0)
    is_private = all(len(one.users) == 1 for one in (straight, crossed, swapped))
    return (x, cos, sin) if is_swapped and is_private else None


def _operands(node: Any, op: Any) -> tuple[Any, ...]:
    """Return the two arguments of such an op, or None twice for anything else."""
    is_such = isinstance(node, Node) and node.target is op and len(node.args) == 2 and not node.kwargs
    return node.args if is_such else (None, None)


def _is_half(part: Node, x: Node, which: int) -> bool:
    if part.target is not aten.slice.Tensor:
        return False
    source, dim, *bounds = arguments(part).values()
    if source is not x or dim not in (-1, 3) or not all(isinstance(bound, int | None) for bound in bounds):
        return False
    width: Any = tensor_types(x)[0].shape[-1]
    return width % 2 == 0 and range(width)[slice(*bounds)] == range(which * width // 2, (which + 1) * width // 2)


def _take_scale(rotation: Node, attentions: set[Node]) -> float:
    """If the rotation gives only an attention's queries, take that attention's scale from it. Else return 1."""
    attention, *others = rotation.users
    if others or attention not in attentions or [x is rotation for x in attention.args[:3]] != [True, False, False]:
        return 1.0
    scale, width = arguments(attention)["scale"], tensor_types(rotation)[0].shape[-1]
    attention.update_kwarg("scale", 1.0)
    assert isinstance(width, int)
    return float(width**-0.5 if scale is None else scale)


def _rotate(scale: float, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    _, heads, tokens, width = x.shape
    half = width // 2
    (cos0, cos1), (sin0, sin1) = (aten.split_with_sizes.default(table, [half, half], 3) for table in (cos, sin))
    weights = aten.mul.Tensor(aten.cat.default([cos0, aten.neg.default(sin0), sin1, cos1], 3), 2 * scale)
    # The tokens come first, as a linear layer leaves them. XNNPACK averages over the two dims before the last.
    halves = aten.view.default(aten.permute.default(x, [0, 2, 1, 3]), [tokens, heads, 1, 1, 2, half])
    terms = aten.mul.Tensor(halves, aten.view.default(weights, [tokens, 1, 2, 1, 2, half]))
    rotated = aten.view.default(aten.mean.dim(terms, [4], True), [1, tokens, heads, width])
    return aten.permute.default(rotated, [0, 2, 1, 3])

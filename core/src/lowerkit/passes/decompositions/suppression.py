"""Non-maximum suppression, under torchvision's name for it.

The boxes are taken in blocks, best first. A block's overlaps with the boxes kept so far are a matrix, as are those
among the rest of the block, and a backend computes both. A table of all overlaps would take 280 MB for 8,400 boxes.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir.conditions import upper_bound
from lowerkit.ir.detection_ops import BATCHED_NMS
from lowerkit.ir.recorder import while_loop
from lowerkit.passes.decompositions.registry import aten, rewrite
from lowerkit.passes.decompositions.selection import find_places
from lowerkit.upstream import symbols
from lowerkit.upstream.pytorch import untraced

# A larger block takes fewer steps of the loop, and more work if only a few boxes are given.
_BLOCK = 256
# Up to this number of boxes, torchvision keeps the classes apart by moving their boxes, which rounds the corners.
_MOST_BOXES_TO_MOVE = 1000


@rewrite(BATCHED_NMS, exact=True)
def suppress_by_class(boxes: Tensor, scores: Tensor, threshold: float, classes: Tensor, *, node: Node) -> Tensor:
    """Take both of torchvision's ways at once. Which of them applies may be known only when the program runs."""
    boxes, scores, classes = _with_one_symbol(boxes, scores, classes)
    largest = torch.cat([boxes.flatten(), boxes.new_full((1,), -math.inf)]).max()
    offsets = classes.to(boxes.dtype) * (largest + 1)
    if upper_bound(boxes.shape[0]) <= _MOST_BOXES_TO_MOVE:
        return _suppress(boxes + offsets.unsqueeze(1), scores, threshold, None, node)
    are_few = torch.full((), boxes.shape[0], dtype=torch.int64) <= _MOST_BOXES_TO_MOVE
    moved = boxes + torch.where(are_few, offsets, 0).unsqueeze(1)
    return _suppress(moved, scores, threshold, torch.where(are_few, 0, classes), node)


@rewrite("torchvision.nms.default", exact=True)
def suppress(boxes: Tensor, scores: Tensor, threshold: float, *, node: Node) -> Tensor:
    boxes, scores = _with_one_symbol(boxes, scores)
    return _suppress(boxes, scores, threshold, None, node)


def _with_one_symbol(*tensors: Tensor) -> Sequence[Tensor]:
    """Find the number of boxes anew if it is a sum with a term for each class, which slows down each op's trace."""
    if len(ir.symbols_in(tensors)) <= 1:
        return tensors
    places = find_places(torch.ones(tensors[0].shape[0], dtype=torch.bool))
    return [x.index_select(0, places) for x in tensors]


def _suppress(boxes: Tensor, scores: Tensor, threshold: float, classes: Tensor | None, node: Node) -> Tensor:
    """Return the places of the boxes that no better box which is kept overlaps, best first."""
    count, wanted = scores.shape[0], _count_wanted(node)
    most = min(upper_bound(count), wanted)
    order = scores.sort(descending=True, stable=True).indices
    table = _tabulate(boxes, classes, order)
    limits = torch.cat([torch.full((1,), limit, dtype=torch.int64) for limit in (count, min(wanted, 2**62))])
    step = partial(_take_block, _round_down(threshold, boxes.dtype), most)
    start = [torch.zeros(2, dtype=torch.int64), torch.zeros(count + _BLOCK, dtype=torch.bool)]
    _, is_kept = while_loop(lambda counts, *rest: (counts < rest[-1]).all(), step, start, [table, limits])
    return order.index_select(0, find_places(is_kept[:count]))


def _tabulate(boxes: Tensor, classes: Tensor | None, order: Tensor) -> Tensor:
    """Return a column for each box in that order, with its corners, its area and its class. A block of zeros follows.

    A box whose area is not a positive number overlaps no other. It becomes zeros, which keeps NaN out of the matrix.
    """
    rows = boxes.index_select(0, order).permute(1, 0)
    area = (rows[2:3] - rows[:1]) * (rows[3:] - rows[1:2])
    table = torch.where((area > 0) & (area < math.inf), torch.cat([rows, area]), 0)
    if classes is not None:
        table = torch.cat([table, classes.index_select(0, order).to(boxes.dtype).unsqueeze(0)])
    return torch.cat([table, table.new_zeros(table.shape[0], _BLOCK)], 1)


def _take_block(
    threshold: float, most: Any, counts: Tensor, is_kept: Tensor, table: Tensor, limits: Tensor
) -> list[Tensor]:
    """Decide on the next block. `counts` has the numbers of the boxes that have been seen and kept."""
    places, earlier = counts[:1] + torch.arange(_BLOCK), find_places(is_kept[: is_kept.shape[0] - _BLOCK])
    if math.isfinite(most):
        torch._check(earlier.shape[0] <= most)
    # The box behind the last is zeros. With that one no matrix is empty, but it has no weight.
    end = limits[:1]
    rivals = table.index_select(1, torch.cat([earlier, end]))
    excess = _measure_excess(rivals, table.index_select(1, places), threshold)
    weights = torch.arange(-earlier.shape[0], 1, dtype=table.dtype).neg().clamp(max=1)
    from_earlier = weights.unsqueeze(0) @ excess
    # Where many boxes overlap, few are left to be held against each other.
    left = torch.cat([places.index_select(0, find_places((from_earlier[0] == 0) & (places < end))), end])
    boxes, ranks = table.index_select(1, left), torch.arange(left.shape[0], dtype=table.dtype).unsqueeze(0)
    within = _measure_excess(boxes, boxes, threshold) * (ranks - ranks.permute(1, 0)).clamp(0, 1)
    # Each round settles at least one more box, and a few rounds usually settle all.
    start = [torch.ones(1, left.shape[0], dtype=torch.bool), torch.ones((), dtype=torch.bool)]
    stays, _ = while_loop(lambda _, has_changed, *_rest: has_changed, _settle, start, [within])
    added = torch.cat([torch.full((1,), _BLOCK), stays.sum(1) - 1])
    return [counts + added, is_kept.scatter(0, left, stays[0])]


def _settle(stays: Tensor, _has_changed: Tensor, within: Tensor) -> list[Tensor]:
    """Keep the boxes of a block that none of those overlaps which were kept in the last round."""
    now = stays.to(within.dtype) @ within == 0
    return [now, (now != stays).any()]


def _measure_excess(rivals: Tensor, block: Tensor, threshold: float) -> Tensor:
    """Return a matrix that is positive where a rival would suppress a box of the block, and else 0."""
    a, b = [row.permute(1, 0) for row in rivals.split(1)], block.split(1)
    width, height = ((torch.minimum(a[i + 2], b[i + 2]) - torch.maximum(a[i], b[i])).clamp(min=0) for i in (0, 1))
    shared, limits = width * height, torch.finfo(block.dtype)
    excess = shared / (a[4] + b[4] - shared).clamp(min=limits.tiny) - threshold
    if len(a) > 5:
        excess = excess - (a[5] - b[5]).abs() / limits.eps
    return excess.clamp(min=0)


def _round_down(threshold: float, dtype: torch.dtype) -> float:
    """torchvision compares in float64. An overlap exceeds the threshold just if it exceeds this number."""
    with untraced():
        nearest = torch.tensor(threshold, dtype=dtype)
        return float(nearest if float(nearest) <= threshold else nearest.nextafter(nearest - 1))


def _count_wanted(nms: Node) -> Any:
    """Return k if the model takes only `[:k]` of the result, so that the loop can end there. Otherwise, infinity."""
    ends = []
    for user in nms.users:
        if user.target is not aten.slice.Tensor:
            return math.inf
        _, _, start, end, _ = ir.arguments(user).values()
        if start not in (None, 0) or not isinstance(end, int) or end < 0:
            return math.inf
        ends.append(end)
    size = ir.expression_of(ir.value(nms).shape[0])
    cuts = {symbols.smaller_of(end, size): sympy.Dummy() for end in ends}
    for other in nms.graph.nodes:
        if size in ir.symbols_in([ir.value(other), ir.leaves(other)]) and other is not nms:
            numbers = [*ir.leaves(other), ir.value(other), *(n for x in ir.tensors(ir.value(other)) for n in x.shape)]
            if any(isinstance(n, ir.SYMBOLIC) and n.node.expr.xreplace(cuts).has(size) for n in numbers):
                return math.inf
    return max(ends, default=math.inf)

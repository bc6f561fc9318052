"""`quantize="fp16"`: gives the nodes of the ops that the core has chosen the type float16.

Rules emit float32 as always, and mark the nodes that float16 may compute. This runs last, so that scales are folded
into weights, and forms are built, before anything is rounded.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch

from lowerkit.plugin import Stored, in_order, rewrite_nodes
from lowerkit_xnnpack.fuse import WEIGHTED
from lowerkit_xnnpack.graph import XnnGraph, may_be_float16
from lowerkit_xnnpack.long_sums import LONGEST_SUM, count_channels_in_a_part, shorten_sums

_PRODUCTS = (*WEIGHTED, "BatchMatrixMultiply")
# A weight that more nodes than this read, as in an unrolled recurrent layer, must be packed only once.
_FEW_READERS = 8


def use_float16(outputs: Sequence[Stored]) -> tuple[list[Stored], list[str]]:
    """Return the outputs of a copy of the graph that computes in float16, and notes on what stays in float32."""
    if not any(may_be_float16(node) or node.dtype == torch.float16 for node in in_order(outputs)):
        return list(outputs), []
    graphs = {torch.float16: XnnGraph(), torch.float32: XnnGraph(in_float16=True)}

    def shorten(node: Stored) -> Stored | None:
        """The products of a model that is in float16 itself get short sums too."""
        is_narrow = node.dtype == torch.float16 or _can_narrow(node)
        return shorten_sums(node, graphs[node.dtype]) if node.kind in _PRODUCTS and is_narrow else None

    outputs = rewrite_nodes(rewrite_nodes(_copy(outputs), shorten), _shield_pad)
    nodes = list(in_order(outputs))
    notes = []
    if any(x.kind in _PRODUCTS and may_be_float16(x) and not count_channels_in_a_part(x) for x in nodes):
        notes.append(
            f"A product that adds over {LONGEST_SUM} terms, or a dynamic number, and cannot be cut into shorter ones "
            "computes in float32, since Arm's float16 kernels would add it up in float16."
        )
    weights = Counter(x.inputs[1] for x in nodes if x.kind in WEIGHTED and _can_narrow(x))
    stores_float32 = max(weights.values(), default=0) > _FEW_READERS
    if stores_float32:
        notes.append(
            "A partition with a recurrent layer stores its weights in float32. Only those can be in XNNPACK's weight "
            "cache, without which each step would have a copy of its own in memory."
        )
    return _convert(outputs, _choose_narrow_nodes(nodes, outputs), stores_float32=stores_float32), notes


def _copy(outputs: Sequence[Stored]) -> list[Stored]:
    copies: dict[Stored, Stored] = {}
    for node in in_order(outputs):
        copies[node] = replace(node, inputs=tuple(map(copies.__getitem__, node.inputs))) if node.inputs else node
    return [copies[node] for node in outputs]


def _shield_pad(pad: Stored) -> Stored | None:
    """Put a float32 pad with a value between two negations.

    On a CPU without float16, XNNPACK loses the value of a pad that reads or writes what was a float16 tensor.
    """
    if pad.dtype != torch.float32 or not (value := pad.params.get("padding_value")):
        return None
    [x] = pad.inputs
    negated = Stored("Negate", x.shape, x.dtype, (x,))
    padded = replace(pad, inputs=(negated,), params={**pad.params, "padding_value": -value})
    return Stored("Negate", pad.shape, pad.dtype, (padded,))


def _can_narrow(node: Stored) -> bool:
    """Return whether the node is arithmetic in plain float32 that may be done in float16."""
    is_plain = all(x.dtype == torch.float32 and x.kind != "RoundRows" for x in (node, *node.inputs))
    return may_be_float16(node) and is_plain and (node.kind not in _PRODUCTS or count_channels_in_a_part(node) > 0)


def _choose_narrow_nodes(nodes: Sequence[Stored], outputs: Sequence[Stored]) -> set[Stored]:
    """Return the nodes to be in float16. One that only moves data is among them where that rounds nothing more."""
    moves = {x for x in nodes if XnnGraph.only_moves(x.kind) and x.dtype == torch.float32}
    moves -= {x for x in moves if x.params.get("padding_value")}  # See `_shield_pad`.
    narrow: set[Stored] = set()
    readers: dict[Stored, list[Stored]] = defaultdict(list)
    for node in nodes:
        if all(x in narrow for x in node.inputs) if node in moves else _can_narrow(node):
            narrow.add(node)
        for operand in node.inputs:
            readers[operand].append(node)
    for node in reversed(nodes):
        is_part = node.kind == "StaticSlice" and len(readers[node.inputs[0]]) == 1  # The rest need not be converted.
        if node in moves and node not in outputs and not is_part and narrow.issuperset(readers[node]):
            narrow.add(node)
    return narrow


def _convert(outputs: Sequence[Stored], narrow: set[Stored], *, stores_float32: bool) -> list[Stored]:
    """Give these nodes the type float16, in place, with a conversion wherever the two types meet."""

    @cache
    def in_dtype(node: Stored, dtype: torch.dtype) -> Stored:
        if node.dtype == dtype:
            return node
        if node.data is not None:
            return replace(node, dtype=dtype)
        return Stored("Convert", node.shape, dtype, (node,))

    for node in list(in_order(outputs)):
        if node not in narrow:
            node.inputs = tuple(in_dtype(x, torch.float32) if x in narrow else x for x in node.inputs)
            continue
        node.dtype = torch.float16
        converted = node.inputs[:1] if stores_float32 and node.kind in WEIGHTED else node.inputs
        node.inputs = (*(in_dtype(x, torch.float16) for x in converted), *node.inputs[len(converted) :])
    return [in_dtype(node, torch.float32) if node in narrow else node for node in outputs]

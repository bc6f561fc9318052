"""Gives concatenations fewer and longer parts, each of which is a copy at run time."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph
from lowerkit.ir.quantized import DEQUANTIZE
from lowerkit.passes.context import PassContext

aten = torch.ops.aten


class _Piece(NamedTuple):
    """A range of a tensor along the dim of a concatenation."""

    whole: Node
    start: int
    stop: int


def shorten_concatenations(method: MethodGraph, _context: PassContext) -> None:
    """Read a tensor in the place of all its pieces, as in YOLO, or of the parts that it has joined, as in DenseNet."""
    for graph in method.graphs():
        earlier: dict[tuple[Any, ...], Node] = {}
        for cat in graph.find_nodes(op="call_function", target=aten.cat.default):
            parts, dim = ir.arguments(cat).values()
            result = ir.value(cat)
            if any((ir.value(part).dim(), ir.value(part).dtype) != (result.dim(), result.dtype) for part in parts):
                continue
            # In a model that comes quantized, each concatenation must stay between its conversions.
            if any(part.target is DEQUANTIZE for part in parts):
                continue
            dim %= result.dim()
            earlier[dim, *parts] = cat
            if all_but_last := earlier.get((dim, *parts[:-1])):
                parts = [all_but_last, parts[-1]]
            cat.update_arg(0, _rejoin_pieces(parts, dim))


def _rejoin_pieces(parts: list[Node], dim: int) -> list[Node]:
    """Return the parts, with each run of them that makes up a whole tensor replaced by that."""
    joined: list[Node] = []
    # The last parts, from the place `first` on, make up this piece.
    run, first = None, 0
    for part in parts:
        piece = _read_piece(part, dim)
        if piece and run and (run.whole, run.stop) == (piece.whole, piece.start):
            run = run._replace(stop=piece.stop)
        else:
            run, first = piece, len(joined)
        joined.append(part)
        if run and (run.start, run.stop) == (0, ir.value(run.whole).shape[dim]):
            joined[first:], run = [run.whole], None
    return joined


def _read_piece(part: Node, dim: int) -> _Piece | None:
    op = part.all_input_nodes[0] if ir.is_getitem(part) else part
    if op.target not in (aten.split_with_sizes.default, aten.slice.Tensor) or ir.symbols_in(ir.leaves(op)):
        return None
    named = ir.arguments(op)
    whole, shape = named["self"], ir.value(named["self"]).shape
    if named["dim"] % len(shape) != dim or not isinstance(shape[dim], int):
        return None
    if op is part:
        kept = range(shape[dim])[named["start"] : named["end"]]
        return _Piece(whole, kept.start, kept.start + len(kept)) if named["step"] == 1 else None
    place: Any = part.args[1]
    return _Piece(whole, sum(named["split_sizes"][:place]), sum(named["split_sizes"][: place + 1]))

"""Decides which dynamic dims of the inputs may be 0.

A `Dim` without a `min` cannot be told from one with `min=0`. To allow 0 for all of them would keep each sum or mean
over such a dim off the backends, for a call that few models can answer. So a dim may be 0 if it is 0 in the example, or
if the model only adds what it holds to other data, as with a cache that starts empty or a graph without edges.
"""

from collections.abc import Collection
from functools import cache
from typing import Any

import sympy
import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.frontend.export import Exported
from lowerkit.ir import MethodGraph, op_info
from lowerkit.ir.conditions import answer_for_sizes_from
from lowerkit.ir.dims import Dims, symbolic_sizes
from lowerkit.upstream.pytorch import pytree
from lowerkit.upstream.symbols import as_sym_bool

# To these ops, an empty operand means that there is nothing to add.
_ADDING = frozenset(
    "_embedding_bag _embedding_bag_forward_only cat concat concatenate embedding_bag hstack index_add index_reduce "
    "scatter_add scatter_reduce vstack".split()
)


def allow_empty_inputs(exported: Exported, method: MethodGraph, dims: Dims) -> None:
    """Lower the bound of each dim that may be 0, and have the later stages provide for it."""
    declared = exported.program.range_constraints
    empty_in_example = _list_dims_that_are_0_in_the_example(exported, method)
    allowed: list[sympy.Symbol] = []
    # Where only one of two dims can be 0, it is the later argument's, since a cache follows the new data.
    for symbol, name in reversed(list(dims.names.items())):
        low, high = dims.bounds[name]
        starts_at_0 = symbol in declared and declared[symbol].lower == 0
        if low == 1 and (symbol in empty_in_example or (starts_at_0 and _is_only_added([*allowed, symbol], method))):
            allowed.append(symbol)
            dims.bounds[name] = (0, high)
    ir.allow_to_be_zero(allowed, method.fake_mode.shape_env)


def _list_dims_that_are_0_in_the_example(exported: Exported, method: MethodGraph) -> set[sympy.Expr]:
    examples = pytree.tree_leaves((exported.request.args, exported.request.kwargs))
    return {
        symbol
        for node, example in zip(method.inputs, examples, strict=False)
        if isinstance(example, torch.Tensor)
        for symbol, size in zip(symbolic_sizes(node), example.shape, strict=False)
        if size == 0
    }


def _is_only_added(symbols: Collection[sympy.Symbol], method: MethodGraph) -> bool:
    """Return whether, with these dims at 0, each empty tensor is added to other data, and no result is empty."""
    zeros = dict.fromkeys(symbols, sympy.S.Zero)
    env: Any = method.fake_mode.shape_env

    @cache
    def may_be_zero(size: sympy.Expr) -> bool:
        is_positive = sympy.Gt(size.xreplace(zeros), 0)
        return not answer_for_sizes_from(1, as_sym_bool(is_positive, env))

    def is_empty(node: Any) -> bool:
        sizes = symbolic_sizes(node) if isinstance(node, Node) else []
        return any(may_be_zero(size) for size in sizes if not size.free_symbols.isdisjoint(zeros))

    given = [node for node in method.inputs if isinstance(ir.value(node), torch.Tensor)]
    if all(map(is_empty, given)) or any(map(is_empty, ir.outputs(method.graph))):
        return False
    is_added = False
    for node in method.ops():
        if not any(map(is_empty, node.all_input_nodes)):
            continue
        if op_info.family(node) in _ADDING and not any(map(is_empty, ir.results(node))):
            is_added = True
        elif ir.bodies(node) or not is_empty(node):
            return False
    return is_added

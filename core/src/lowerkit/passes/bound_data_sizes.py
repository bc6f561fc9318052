"""Gives a largest value to each size that depends on data and has none, since ExecuTorch plans memory ahead."""

import math
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.errors import LowerkitError, summary
from lowerkit.ir import MethodGraph, op_info
from lowerkit.ir.conditions import upper_bound
from lowerkit.ir.evaluate import run
from lowerkit.passes.context import PassContext
from lowerkit.upstream import symbols

# Where nothing limits a size, memory is planned for this multiple of the example's.
_HEADROOM = 4
# Such a guess is never smaller than this.
_FLOOR = 256
# Each dim of the results of these ops is at most that of their operand.
_CUTTING = frozenset({"clone", "narrow", "slice", "split", "split_with_sizes", "tensor_split"})
# No element of the result of these ops is above the largest of their operands'.
_PICKING = frozenset({"_local_scalar_dense", "_to_copy", "amax", "amin", "max", "min", "to"})


def bound_data_sizes(method: MethodGraph, context: PassContext) -> None:
    """Bound each such size by what the graph shows, or else by a guess from the example, with a warning."""
    finders = {symbol: node for graph in method.graphs() for symbol, node in ir.find_size_sources(graph).items()}
    if not finders:
        return
    env: Any = method.fake_mode.shape_env
    for symbol, finder in finders.items():
        if isinstance(ir.value(finder), torch.SymInt) and ir.value(finder).node.expr == symbol:
            symbols.narrow_bounds(symbol, env, -math.inf, _find_largest_element(finder, env))

    examples = None
    for node, symbol in _list_unbounded(method.graph, env):
        if examples is None:
            examples = _measure_sizes(method, context)
        bound = _guess_bound(abs(examples.get(symbol, 0)), context)
        symbols.narrow_bounds(symbol, env, -bound, bound)
        context.warnings.append(
            f"nothing limits the size that {ir.describe(finders.get(symbol, node))} reads from a tensor. It is "
            f"{examples.get(symbol, 'not reached')} in the example, and memory is planned for {bound}: a call with "
            "more fails. To set the bound yourself, add torch._check(size <= ...) to the model."
        )


def _list_unbounded(graph: Graph, env: Any) -> Iterator[tuple[Node, sympy.Symbol]]:
    """Yield the symbols that leave a result without a largest size. The caller bounds each before it takes the next."""
    for node in ir.ops(graph):
        is_a_cond = node.target is torch.ops.higher_order.cond
        for body in ir.bodies(node):
            if is_a_cond:
                _bound_numbers_in_branch(node, body, env)
            yield from _list_unbounded(body, env)
        if is_a_cond:
            _bound_results_of_branches(node, env)
        for result in ir.tensors(ir.value(node)):
            for dim, size in enumerate(map(ir.expression_of, result.shape)):
                if size.is_Symbol and symbols.depends_on_data(size) and op_info.family(node) in _CUTTING:
                    whole = ir.expression_of(ir.value(node.all_input_nodes[0]).shape[dim])
                    symbols.narrow_bounds(size, env, 0, symbols.find_bounds(whole, env)[1])
                for symbol in sorted(filter(symbols.depends_on_data, size.free_symbols), key=str):
                    is_open = symbol.is_integer and not all(map(math.isfinite, symbols.find_bounds(symbol, env)))
                    if is_open and math.isinf(symbols.find_bounds(size, env)[1]):
                        yield node, symbol


def _bound_numbers_in_branch(cond: Node, body: Graph, env: Any) -> None:
    """Bound each size that a branch reads from an operand."""
    operands: Any = cond.args[-1]
    for placeholder, operand in zip(ir.placeholders(body), operands, strict=True):
        for user in placeholder.users:
            if isinstance(size := ir.value(user), torch.SymInt) and size.node.expr in ir.found_sizes(user):
                symbols.narrow_bounds(size.node.expr, env, -math.inf, _find_largest_element(operand, env))


def _bound_results_of_branches(cond: Node, env: Any) -> None:
    """Bound each size on which the branches do not agree by the larger of theirs."""
    sides = [ir.tensors([ir.value(x) for x in ir.outputs(body) if isinstance(x, Node)]) for body in ir.bodies(cond)]
    for result, *of_sides in zip(ir.tensors(ir.value(cond)), *sides, strict=True):
        for size, *theirs in zip(result.shape, *(x.shape for x in of_sides), strict=True):
            if (symbol := ir.expression_of(size)) in ir.found_sizes(cond):
                symbols.narrow_bounds(symbol, env, 0, max(map(upper_bound, theirs)))


def _find_largest_element(node: Any, env: Any) -> float:
    """Return a number that no element of an integer result exceeds. It is infinite if the graph does not show one."""
    if not isinstance(node, Node):
        return upper_bound(node) if isinstance(node, int | torch.SymInt) else math.inf
    if (data := ir.constant(node)) is not None:
        return int(data.max()) if data.numel() and not data.is_floating_point() else math.inf
    result = ir.value(node)
    if isinstance(result, torch.Tensor) and result.dtype == torch.bool:
        return 1
    family, operands = op_info.family(node), node.all_input_nodes

    def largest_size(size: Any) -> float:
        return float(symbols.find_bounds(ir.expression_of(size), env)[1])

    if family in ("argmax", "argmin"):
        x, dim, _ = ir.arguments(node).values()
        return largest_size(ir.value(x).numel() if dim is None else ir.value(x).shape[dim]) - 1
    if family == "sum" and _find_largest_element(operands[0], env) == 1:
        return largest_size(ir.value(operands[0]).numel())
    if family == "add" and not node.kwargs:
        return sum(_find_largest_element(operand, env) for operand in node.args[:2])
    if family == "full":
        return _find_largest_element(node.args[1], env)
    if family == "scalar_tensor":
        return _find_largest_element(node.args[0], env)
    if family == "clamp" and (limit := ir.arguments(node)["max"]) is not None:
        return _find_largest_element(limit, env)
    if operands and (family in _PICKING or (op_info.only_moves_data(node) and "pad" not in family)):
        return max(_find_largest_element(operand, env) for operand in operands)
    return math.inf


def _measure_sizes(method: MethodGraph, context: PassContext) -> dict[sympy.Symbol, int]:
    """Run the method on the example, and return the largest value that each size had."""
    sizes: dict[sympy.Symbol, int] = {}

    def observe(node: Node, result: Any) -> None:
        if ir.found_sizes(node):
            pairs = [(ir.value(node), result)]
            for fake, real in zip(ir.tensors(ir.value(node)), ir.tensors(result), strict=True):
                pairs += zip(fake.shape, real.shape, strict=True)
            for size, number in pairs:
                if isinstance(size, torch.SymInt):
                    sizes[size.node.expr] = max(number, sizes.get(size.node.expr, number))

    try:
        run(method, context.example, {}, observe=observe)
    except (RuntimeError, IndexError) as error:
        raise LowerkitError(f"the model fails in PyTorch on the example inputs: {summary(error)}") from error
    return sizes


def _guess_bound(size: int, context: PassContext) -> int:
    """Return a power of two with room to spare, also for inputs that are longer than the example."""
    bound = max(math.ceil(size * context.dims.largest_growth() * _HEADROOM), _FLOOR)
    return 1 << (bound - 1).bit_length()

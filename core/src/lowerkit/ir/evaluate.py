"""Runs the core's graphs in PyTorch: for constant folding, for calibration, and to judge and locate a mismatch.

It leaves out the checks. Calibration makes calls out of their order, and rounding may carry a value past a limit.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from lowerkit import ir
from lowerkit.ir.types import size_of
from lowerkit.upstream.pytorch import Op, compute, pytree
from lowerkit.upstream.symbols import depends_on_data, find_bounds

aten, higher_order = torch.ops.aten, torch.ops.higher_order
# A watcher is given each op with its arguments, and returns the arguments to use.
Watcher = Callable[[Node, Any], Any]
# An observer is given each node with its result.
Observer = Callable[[Node, Any], None]


class _Size(NamedTuple):
    expr: sympy.Expr
    symbols: set[sympy.Symbol]
    env: Any


def call(node: Node, lookup: Callable[[Node], Any]) -> Any:
    """Run one op. `lookup` gives the tensor for each of its operands."""
    with torch.no_grad():
        return _apply(node, *ir.map_arguments(node, lambda x: lookup(x) if isinstance(x, Node) else x))


def run(
    method: ir.MethodGraph,
    inputs: Sequence[Any],
    state: dict[str, torch.Tensor],
    watcher: Watcher | None = None,
    observe: Observer | None = None,
    *,
    with_gradients: bool = False,
) -> list[Any]:
    """Make one call, and return its results as the runtime does: the inputs that it writes to, and then its outputs.

    `state` is updated, and carries over to the next call. State that it lacks has its starting value.
    `with_gradients` lets autograd follow the tensors for which the observer asks it to.
    """
    given = iter([x.permute(0, 2, 3, 1) if index in method.nhwc_inputs else x for index, x in enumerate(inputs)])
    operands = []
    for node in ir.placeholders(method.graph):
        held = ir.state(node)
        operands.append(state.get(held.name, held.start) if held else next(given))
    with torch.set_grad_enabled(with_gradients):
        outputs = _evaluate(method.graph, operands, watcher, observe)

    written_inputs = []
    for node, new in zip(method.writes, outputs, strict=False):
        if held := ir.state(node):
            state[held.name] = new.detach()
        else:
            written_inputs.append(new)
    results = outputs[len(method.written) :]
    return written_inputs + [x.permute(0, 3, 1, 2) if i in method.nhwc_results else x for i, x in enumerate(results)]


def _evaluate(graph: Graph, inputs: Sequence[Any], watcher: Watcher | None, observe: Observer | None) -> list[Any]:
    values: dict[Node, Any] = {}
    symbols: dict[sympy.Symbol, Any] = {}
    list_sizes = cache(partial(_list_sizes, graph))  # Most graphs never need them, and one with experts often does.
    last_use = {operand: node for node in graph.nodes for operand in node.all_input_nodes}

    def lookup(leaf: Any) -> Any:
        if isinstance(leaf, ir.SYMBOLIC):
            number = compute(leaf.node.expr, symbols)
            return float(number) if isinstance(number, sympy.Float) else number
        return values[leaf] if isinstance(leaf, Node) else leaf

    given = iter(inputs)
    for node in graph.nodes:
        if node.op == "placeholder":
            values[node] = next(given)
        elif (inner := ir.body(node)) is not None:
            values[node] = lambda *operands, inner=inner: _evaluate(inner, operands, watcher, observe)
        elif node.op == "get_attr":
            values[node] = ir.constant(node)
        elif node.op == "call_function":
            arguments = ir.map_arguments(node, lookup)
            watched = watcher(node, arguments) if watcher and isinstance(node.target, Op) else arguments
            values[node] = _apply(node, *watched)
            for operand in node.all_input_nodes:
                if last_use[operand] is node:
                    del values[operand]
        if node.op != "output":
            if learned := _bind(ir.value(node), values[node], symbols):
                _require_planned_for(list_sizes(), learned, symbols)
            if observe:
                observe(node, values[node])
    return list(map_aggregate(ir.outputs(graph), lookup))


def _apply(node: Node, args: Any, kwargs: Any) -> Any:
    op: Any = node.target
    if ir.is_check(node):
        return ()
    # Strides mean nothing in these graphs, so the ops that care are given ones that suit them.
    if op in (aten.view.default, aten._unsafe_view.default):
        op = aten.reshape.default
    elif op in (aten.as_strided.default, aten.as_strided_copy.default, aten.view.dtype, aten.view_as_complex.default):
        args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
    elif op is aten.native_group_norm.default:
        args = (args[0].contiguous(), *args[1:])
    elif op in (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims):
        return _squeeze_as_recorded(node, args[0])
    elif op is higher_order.cond:
        return args[1 if args[0] else 2](*args[3])
    elif op is higher_order.while_loop:
        condition, step, carried, operands = args
        while condition(*carried, *operands)[0]:
            carried = step(*carried, *operands)
        return carried
    elif op is higher_order.map_impl:
        return _stack_columns([args[0](*row, *args[2]) for row in zip(*args[1], strict=True)])
    elif op is higher_order.scan:
        carry, rows = list(args[1]), []
        for row in zip(*args[2], strict=True):
            step = args[0](*carry, *row, *args[3])
            carry = step[: len(carry)]
            rows.append(step[len(carry) :])
        return [*carry, *_stack_columns(rows)]
    return op(*args, **kwargs) if op is not operator.getitem else args[0][args[1]]


def _squeeze_as_recorded(node: Node, x: torch.Tensor) -> torch.Tensor:
    """Remove only dims of the fixed size 1. In a program, a dynamic dim stays even when its size is 1."""
    recorded = ir.value(node.all_input_nodes[0]).shape
    asked = ir.arguments(node).get("dim", range(x.dim()))
    dims = [asked] if isinstance(asked, int) else asked
    return x.squeeze([dim for dim in dims if recorded and size_of(recorded[dim]) == 1])


def _stack_columns(rows: Sequence[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def _bind(fake: Any, real: Any, symbols: dict[sympy.Symbol, Any]) -> set[sympy.Symbol]:
    """Learn the value of each symbol in a fake result from the real result. Return those that depend on data."""
    learned = set()
    for expected, actual in zip(pytree.tree_leaves(fake), pytree.tree_leaves(real), strict=False):
        pairs: Any = [(expected, actual)]
        if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
            pairs = zip(expected.shape, actual.shape, strict=False)
        for size, number in pairs:
            if isinstance(size, ir.SYMBOLIC) and len(unknown := size.node.expr.free_symbols - set(symbols)) == 1:
                symbol, expr = unknown.pop(), size.node.expr
                is_plain = expr == symbol or isinstance(size, torch.SymBool)
                symbols[symbol] = number if is_plain else compute(ir.solve_for(expr, symbol, number), symbols)
                if isinstance(size, torch.SymInt) and depends_on_data(symbol):
                    learned.add(symbol)
    return learned


def _list_sizes(graph: Graph) -> list[_Size]:
    """Return each distinct size of the graph's tensors that is not a plain number."""
    tensors: Any = (tensor for node in graph.nodes for tensor in ir.tensors(ir.value(node)))
    sizes = {size.node.expr: size.node for x in tensors for size in x.shape if isinstance(size, torch.SymInt)}
    return [_Size(expr, expr.free_symbols, node.shape_env) for expr, node in sizes.items()]


def _require_planned_for(sizes: Sequence[_Size], learned: set[sympy.Symbol], symbols: dict[sympy.Symbol, Any]) -> None:
    """Refuse values with which a tensor would be larger than its memory, before it is made.

    A symbol's own bound may be too low: from `start + length <= 8`, torch infers `start <= 6`, as if no length were 1.
    """
    for expr, needed, env in sizes:
        if needed & learned and needed <= symbols.keys():
            size, largest = compute(expr, symbols), find_bounds(expr, env)[1]
            if size > largest:
                raise RuntimeError(
                    f"a size that depends on data is {size}, and memory is planned for at most {largest}"
                )

"""The graph that every pass works on: a plain `torch.fx.Graph` of functional ATen ops.

It differs from torch.export's graph by four rules, which spare the passes special cases. `invariants` checks them.

- Tensors are values. Strides mean nothing, no op writes to an operand, and a view is an op like any other.
- A weight or other constant is a `get_attr` node that holds its tensor, also inside a branch.
- A size that is known only at run time stands in the arguments as a SymInt, and has no node.
- A branch or loop body is a `get_attr` node that holds its own graph.

This module reads a graph, `attributes` has what is known of each node, and `edit` changes a graph. `checks` has the one
op that has no result.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from lowerkit.ir.attributes import body, origin, set_body, state, value
from lowerkit.ir.types import TensorType, example, size_of, type_of
from lowerkit.upstream.pytorch import FakeTensorMode, FloorDiv, Op, largest_size, pytree, schema
from lowerkit.upstream.symbols import depends_on_data

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Every tensor is a dense CPU value, so these arguments say nothing.
PLACEMENT_ARGUMENTS = frozenset({"layout", "device", "pin_memory", "non_blocking", "memory_format", "cudnn_enable"})


@dataclass(eq=False)
class MethodGraph:
    """One method of a program. Its graph returns the new value of each `written` placeholder, and then its results."""

    name: str
    graph: Graph
    written: tuple[str, ...]
    fake_mode: FakeTensorMode
    # These `inputs` and `results` have shape NHWC here, and are channels-last NCHW outside. See `channels_last_io`.
    nhwc_inputs: tuple[int, ...] = ()
    nhwc_results: tuple[int, ...] = ()

    def copy(self) -> "MethodGraph":
        """Return a method with its own nodes, which shares the data of the constants with this one."""
        return replace(self, graph=_copy_graph(self.graph))

    @property
    def inputs(self) -> list[Node]:
        """The placeholders that the caller gives, which leaves out the state."""
        return [node for node in placeholders(self.graph) if state(node) is None]

    @property
    def results(self) -> list[Any]:
        """What the caller gets, which leaves out the new values of the written placeholders."""
        return outputs(self.graph)[len(self.written) :]

    @property
    def writes(self) -> dict[Node, Any]:
        """The new value of each placeholder that the method writes to."""
        by_name = {node.name: node for node in placeholders(self.graph)}
        return {by_name[name]: new for name, new in zip(self.written, outputs(self.graph), strict=False)}

    def graphs(self) -> Iterator[Graph]:
        """Yield the method's own graph, and then those of its branches and loops."""
        return nested(self.graph)

    def ops(self) -> Iterator[Node]:
        """Yield every op of the method, also those in its branches and loops."""
        return (node for graph in self.graphs() for node in ops(graph))


def _copy_graph(graph: Graph) -> Graph:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    for node in copy.find_nodes(op="get_attr"):
        if (inner := body(node)) is not None:
            set_body(node, _copy_graph(inner))
    return copy


def placeholders(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def outputs(graph: Graph) -> list[Any]:
    return list(cast(Any, graph.output_node().args[0]))


def ops(graph: Graph) -> list[Node]:
    """Return the nodes that compute something, which leaves out the getitems."""
    return [node for node in graph.nodes if node.op == "call_function" and node.target is not operator.getitem]


def nested(graph: Graph) -> Iterator[Graph]:
    """Yield the graph, and then the graphs of its branches and loops, at any depth."""
    yield graph
    for node in graph.find_nodes(op="get_attr"):
        if (inner := body(node)) is not None:
            yield from nested(inner)


def bodies(node: Node) -> list[Graph]:
    """Return the graphs that a `cond` or a loop calls. Any other op has none."""
    return [graph for argument in node.args if (graph := body(argument)) is not None]


def is_getitem(node: Node) -> bool:
    """Return whether the node takes one tensor from the result of an op that has several."""
    return node.target is operator.getitem


def getitems(node: Node) -> list[Node]:
    """Return the nodes that take a tensor from the op's result, if it has several."""
    return [user for user in node.users if user.target is operator.getitem]


def results(node: Node) -> list[Node]:
    """Return the nodes that hold the op's tensors: the op itself, or else its getitems."""
    return [node] if isinstance(value(node), torch.Tensor) else getitems(node)


def arguments(node: Node) -> dict[str, Any]:
    """Return every argument of an ATen op by name, in the order of its schema, with the defaults filled in."""
    named = {}
    for position, parameter in enumerate(schema(node.target).arguments):
        if position < len(node.args):
            named[parameter.name] = node.args[position]
        else:
            named[parameter.name] = node.kwargs.get(parameter.name, parameter.default_value)
    return named


def leaves(node: Node) -> list[Any]:
    """Return the node's arguments, with lists flattened."""
    return list(pytree.tree_leaves((node.args, node.kwargs)))


def map_arguments(node: Node, function: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Return the node's args and kwargs, with `function` applied to each of its leaves."""
    return map_aggregate(node.args, function), map_aggregate(node.kwargs, function)


def tensors(result: Any) -> list[torch.Tensor]:
    """Return the tensors in a value, however it is nested."""
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def tensor_types(node: Node) -> list[TensorType]:
    """Return the type of each of the node's results."""
    return [type_of(tensor) for tensor in tensors(value(node))]


def largest_shape(node: Node) -> list[int]:
    """Return the shape of the node's result with each dynamic dim at its upper bound."""
    return [largest_size(size) for size in value(node).shape]


def symbols(node: Node) -> set[sympy.Symbol]:
    """Return the symbols in the node's arguments, and in the shapes of its operands and results."""
    return symbols_in([value(x) if isinstance(x, Node) else x for x in (node, *leaves(node))])


def symbols_in(values: Any) -> set[sympy.Symbol]:
    """Return the symbols in some numbers and in the shapes of some fake tensors, however they are nested."""
    flat = pytree.tree_leaves(values)
    sizes = [size for leaf in flat for size in (leaf.shape if isinstance(leaf, torch.Tensor) else [leaf])]
    return {symbol for size in sizes if isinstance(size, SYMBOLIC) for symbol in size.node.expr.free_symbols}


def data_dependent_sizes(node: Node) -> set[sympy.Symbol]:
    """Return those of the node's `symbols` that only the data decides, as after `nonzero`."""
    return set(filter(depends_on_data, symbols(node)))


def expression_of(number: Any) -> Any:
    """Return a number, which may be symbolic, in sympy's form."""
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def solve_for(expr: sympy.Expr, symbol: sympy.Symbol, size: Any) -> sympy.Expr:
    """Return `symbol` from the size of a dim that torch.export derived from it, which is always a * symbol + b."""
    offset = expr.xreplace({symbol: sympy.S.Zero})
    return FloorDiv(size - offset, expr.xreplace({symbol: sympy.S.One}) - offset)


def is_channels_last(fake: object) -> bool:
    """Return whether a fake tensor is channels-last. This asks the example's sizes, which adds no guard."""
    if not isinstance(fake, torch.Tensor):
        return False
    shape = [example(size_of(size)) for size in fake.shape]
    strides = [example(size_of(stride)) for stride in fake.stride()]
    sample = torch.empty_strided(shape, strides, device="meta")
    return sample.is_contiguous(memory_format=torch.channels_last) and not sample.is_contiguous()


def is_random(node: Node) -> bool:
    """Return whether the op's result depends on random numbers."""
    if not isinstance(node.target, Op) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    # Attention, recurrent layers and dropout carry the tag, and are random only when they drop something.
    named = arguments(node)
    switches = [named[name] for name in ("dropout_p", "dropout", "train", "training") if name in named]
    return all(switch is None or switch for switch in switches)


def op_name(node: Node) -> str:
    """Return the name of the node's op, such as "aten.add.Tensor"."""
    if isinstance(node.target, Op):
        return str(node.target)
    return getattr(node.target, "__name__", str(node.target))


def describe(node: Node) -> str:
    """Describe the op as the model's author knows it, for a message."""
    where = origin(node)
    if where.part_of:
        return f"{op_name(node)} (part of {where.part_of[0]}) {where}"
    return f"{op_name(node)} {where}"

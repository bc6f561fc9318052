"""Replaces one op by the ops that a Python function calls.

Retracing a whole graph is what makes ExecuTorch's recipe slow. This touches only the op at hand.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from lowerkit import ir
from lowerkit.ir import strides
from lowerkit.ir.recorder import Recording, record
from lowerkit.upstream import symbols
from lowerkit.upstream.pytorch import FakeTensorMode, pytree


def replace_op(node: Node, function: Callable[..., Any]) -> bool:
    """Replace an op by the ops that `function` calls, and return whether it did.

    The function gets the op's own arguments, with fake tensors, and returns its result or NotImplemented.
    """
    result: Any = ir.tensors(ir.value(node))[0]
    return inline(node, function, result.fake_mode) is not None


def inline(node: Node, function: Callable[..., Any], fake_mode: FakeTensorMode) -> list[Node] | None:
    """Replace an op as `replace_op` does, and return the new ops, also those in the bodies of new loops.

    Nothing changes, and the result is None, if the function returns NotImplemented or only calls the same op again.
    """
    operands = {operand: _make_stand_in(operand, fake_mode) for operand in node.all_input_nodes}
    args, kwargs = ir.map_arguments(node, lambda x: operands[x] if isinstance(x, Node) else x)
    recording = record(function, [list(x) if isinstance(x, list) else x for x in args], dict(kwargs), fake_mode)
    calls = recording.calls
    is_the_same_op = len(calls) == 1 and calls[0].op is node.target and calls[0].args == tuple(recording.args)
    if recording.result is NotImplemented or is_the_same_op:
        return None
    _keep_names_of_sizes(node, recording, fake_mode)

    added: list[Node] = []
    writer = _Writer(node, node.graph, fake_mode, added)
    writer.nodes.update({id(fake): operand for operand, fake in operands.items()})
    with node.graph.inserting_before(node):
        result = writer.write(recording)
    ir.substitute(node, result if ir.tensors(ir.value(node)) else ())
    kept = []
    for new in reversed(added):
        if new.users or ir.found_sizes(new) or ir.is_check(new):
            kept.append(new)
        else:
            new.graph.erase_node(new)
    return [new for new in reversed(kept) if not ir.is_getitem(new)]


class _Writer:
    """Writes a recording into one graph, as pieces of an op.

    Attributes:
        nodes: The node of each fake tensor, by the tensor's `id`.
    """

    def __init__(self, whole: Node, graph: Graph, fake_mode: FakeTensorMode, added: list[Node]) -> None:
        self._whole, self._graph, self._fake_mode, self._added = whole, graph, fake_mode, added
        self.nodes: dict[int, Node] = {}

    def write(self, recording: Recording) -> Any:
        """Add the ops, and return the nodes of the function's result."""
        for call in recording.calls:
            strides.make_explicit(self._add(call.op, *map_aggregate((call.args, call.kwargs), self._find), call.result))
        return map_aggregate(recording.result, self._find)

    def _find(self, leaf: Any) -> Any:
        if isinstance(leaf, Recording):
            return self._write_body(leaf)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) not in self.nodes:
            self.nodes[id(leaf)] = ir.add_constant(self._graph, leaf, self._fake_mode)
        return self.nodes[id(leaf)]

    def _write_body(self, recording: Recording) -> Node:
        body = Graph()
        writer = _Writer(self._whole, body, self._fake_mode, self._added)
        for index, fake in enumerate(recording.args):
            writer.nodes[id(fake)] = ir.add_placeholder(body, f"operand{index}", fake)
        body.output(tuple(pytree.tree_leaves(writer.write(recording))))
        holder = self._graph.get_attr("body")
        ir.set_body(holder, body)
        return holder

    def _add(self, op: Any, args: Any, kwargs: Any, result: Any) -> Node:
        name = str(len(self._added))
        new = ir.add_op(op, args, self._whole, name, kwargs=kwargs, result=result, is_piece=True, graph=self._graph)
        ir.mark_if_it_finds_a_size(new)
        self._added.append(new)
        if isinstance(result, torch.Tensor):
            self.nodes[id(result)] = new
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if isinstance(item, torch.Tensor):
                    self._add(operator.getitem, (new, index), {}, item)
        return new


def _keep_names_of_sizes(node: Node, recording: Recording, fake_mode: FakeTensorMode) -> None:
    """Where the function has found a size of the op's result anew, give it the symbol that later ops have for it."""
    env: Any = fake_mode.shape_env
    given = ir.symbols(node) if ir.has_mark(node, ir.Mark.FINDS_A_SIZE) or ir.data_dependent_sizes(node) else None
    for new, old in _pair_sizes(recording.result, ir.value(node)) if given is not None else ():
        expr = new.node.expr
        if expr.is_Symbol and symbols.depends_on_data(expr) and expr not in (given or ()):
            symbols.identify(expr, ir.expression_of(old), env)


def _pair_sizes(new_result: Any, old_result: Any) -> Iterator[tuple[Any, Any]]:
    for new, old in zip(pytree.tree_leaves(new_result), pytree.tree_leaves(old_result), strict=False):
        pairs = zip(new.shape, old.shape, strict=False) if isinstance(new, torch.Tensor) else [(new, old)]
        yield from (pair for pair in pairs if isinstance(pair[0], ir.SYMBOLIC))


def _make_stand_in(operand: Node, fake_mode: FakeTensorMode) -> Any:
    value = ir.value(operand)
    return ir.make_fake(value, fake_mode) if isinstance(value, torch.Tensor) else value

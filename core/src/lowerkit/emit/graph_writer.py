"""Writes the nodes of a skeleton: one graph of a placed method, in the form that ExecuTorch's kernels need."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from lowerkit import ir
from lowerkit.backends.hookspecs import Compiled
from lowerkit.emit.size_nodes import SizeNodes
from lowerkit.ir import MethodGraph
from lowerkit.ir.cache_ops import CACHE_VIEW
from lowerkit.ir.types import Order, type_of
from lowerkit.placement.partition import Step
from lowerkit.placement.place import Placement
from lowerkit.targets import portable
from lowerkit.upstream import emitter, exir
from lowerkit.upstream.emitter import Callee, Delegate, DelegateChoice, OpaqueCall, View
from lowerkit.upstream.pytorch import Op, pytree
from lowerkit.upstream.symbols import has_min_or_max

aten = torch.ops.aten


@dataclass(frozen=True, kw_only=True)
class Reordered(Compiled):
    """A payload from a compiler that has its own order for the partition's inputs and outputs."""

    # These are places among the partition's inputs, which are followed by the `constant_inputs`.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Shared:
    """What the writers of a method's graph and of its bodies have in common."""

    def __init__(self, placement: Placement, compiled: Mapping[Step, Compiled], *, is_final: bool) -> None:
        """A skeleton that is not final is only shown to a stock partitioner, which must see plain ops."""
        self.placement, self.compiled, self.is_final = placement, compiled, is_final
        self.calls: list[OpaqueCall] = []
        # Each of `Compiled.constant_inputs` gets a node, in a graph of its own, and is then like any other constant.
        holder, fake_mode = Graph(), placement.method.fake_mode
        self.constant_inputs = {
            step: [ir.add_constant(holder, data, fake_mode) for data in compiled[step].constant_inputs]
            for step in placement.partitions()
        }

    def list_constants(self, graph: Graph) -> list[Node]:
        """List the constants that a portable op or a delegate call takes, or the graph returns, here or in a body."""
        steps = self.placement.steps[graph]
        ops = [node for step in steps if step.backend is None for node in step.nodes]
        operands = [operand for node in (*ops, graph.output_node()) for operand in node.all_input_nodes]
        constants = [operand for operand in operands if ir.constant(operand) is not None]
        constants += [constant for node in ops for body in ir.bodies(node) for constant in self.list_constants(body)]
        constants += [constant for step in steps if step.backend for constant in self.constant_inputs[step]]
        return list(dict.fromkeys(constants))

    def add_call(self, results: Any, callee: Callee) -> int:
        """Return the number of a new opaque call."""
        self.calls.append(OpaqueCall(results, callee))
        return self.calls[-1].number


class GraphWriter:
    """Writes one graph of a placement, which is the method's own or a body.

    Attributes:
        copies: The new node for each node of the source.
        sources: By the handle of a new op, the node that it was written for.
    """

    def __init__(self, shared: Shared, source: Graph) -> None:
        self.root, self.graph = nn.Module(), Graph()
        self.sizes = SizeNodes(self.graph)
        self.copies: dict[Node, Node] = {}
        self.sources: list[Node] = []
        self._shared, self._source, self._method = shared, source, shared.placement.method
        # The new node of each op that writes in place. The ops that follow one read the state itself.
        self._in_place: dict[Node, Node] = {}
        self._delegated = {node for step in shared.placement.steps[source] if step.backend for node in step.nodes}

    def write_placeholder(self, node: Node, name: str | None = None, *, keep_layout: bool = False) -> Node:
        """Every tensor is contiguous, except that with `keep_layout` a channels-last one stays so."""
        value = ir.value(node)
        if not (keep_layout and ir.is_channels_last(value)):
            value = self._make_contiguous(value)
        copy = self.copies[node] = ir.add_placeholder(self.graph, name or node.name, value)
        copy.target = copy.name  # The graph may have changed the name to make it unique.
        self.sizes.learn(copy)
        return copy

    def write_integer_input(self, node: Node) -> Node:
        """Write a 0-d tensor in the place of a dynamic int. The runtime holds an int input to its example's value."""
        fake = ir.make_fake(torch.zeros((), dtype=torch.int64), self._method.fake_mode)
        copy = self.copies[node] = ir.add_placeholder(self.graph, node.name, fake)
        copy.target = copy.name
        return copy

    def read_integer_input(self, node: Node) -> None:
        """Make the value of such an input known as a size."""
        args = (*self._record(aten._local_scalar_dense.default, ir.value(node), frozenset()), self.copies[node])
        self.sizes.learn(self._add(emitter.RECORDED_CALL, args, ir.value(node)))

    def write_steps(self) -> None:
        for step in self._shared.placement.steps[self._source]:
            if step.backend:
                self._write_delegate_call(step)
            else:
                for node in step.nodes:
                    if not ir.is_check(node):
                        self._write_op(node)
                    elif self._shared.is_final:
                        self._add(emitter.CHECK, (self._look_up(node.args[0]), ir.message_of(node)), None)

    def write_results(self, written: int = 0) -> list[Any]:
        """Return the outputs, with clones where the runtime needs each to have memory of its own.

        The first `written` of them are new values for placeholders. The runtime writes those back one after another,
        so no output may then be a view of an old value. A body may not return an operand, or one tensor twice.
        """
        needs_own_memory = written > 0 or self._source is not self._method.graph
        results: list[Any] = []
        for place, old in enumerate(ir.outputs(self._source)):
            new = self._look_up(old)
            if isinstance(old, Node) and isinstance(ir.value(old), torch.Tensor):
                is_borrowed = _base_of(new).op == "placeholder" or new in results
                if place < written and old in self._in_place:
                    new = self._in_place[old]
                elif is_borrowed and (needs_own_memory or ir.constant(old) is not None):
                    new = self._add(aten.clone.default, (new,), ir.value(new))
            results.append(new)
        return results

    def change_layout(self, node: Node, order: Order) -> Node:
        """Return a copy of the tensor whose dims lie in this order in memory."""
        return self._add(exir.RELAYOUT, (node,), ir.value(node), {"dim_order": list(order)})

    def _write_op(self, node: Node) -> None:
        args, kwargs = ir.map_arguments(node, self._look_up)
        kwargs = {name: argument for name, argument in kwargs.items() if name not in ir.PLACEMENT_ARGUMENTS}
        op: Any = portable.kernel_op(node.target)
        is_in_place = _can_write_in_place(node, self._method)
        if ir.bodies(node):
            args = self._write_bodies(node, args)
            if op is torch.ops.higher_order.map_impl:  # ExecuTorch would fix its length. It is a scan without state.
                op, args = torch.ops.higher_order.scan, (args[0], [], *args[1:])
        elif node.target is CACHE_VIEW:
            op, args = self._view_cache(node, *args)
        elif is_in_place:
            op, args = aten.index_put_.default, (args[0], self._count_from_the_front(node, args[1]), args[2])
        elif self._shared.is_final and _must_keep_its_sizes(node):
            op, args = emitter.RECORDED_CALL, (*self._record(op, ir.value(node), ir.empty_when(node)), *args)
        elif op is aten.view_copy.default and _is_result_of_cond(args[0]):
            args = (self._add(aten.clone.default, args[:1], ir.value(args[0])), *args[1:])

        copy = self.copies[node] = self._add(op, args, ir.value(node), kwargs)
        self._set_source(copy, node)
        self.sizes.learn(copy)
        if is_in_place:  # ExecuTorch would give a view of its result memory that nothing writes.
            self.copies[node], self._in_place[node] = args[0], copy

    def _view_cache(self, node: Node, cache: Node, head: int, count: Node) -> tuple[Any, tuple[Any, ...]]:
        """Return the op and the arguments that give the front of one head of a cache.

        It is read in place if it is the state itself, and only delegates read it. The kernels get a copy, since
        ExecuTorch would plan their own views of it elsewhere.
        """
        _, heads, capacity, width = ir.value(cache).shape
        if self._shared.is_final and cache.op == "placeholder" and self._delegated.issuperset(node.users):
            view = View(head * capacity * width * ir.value(cache).element_size())
            recorded = self._record(view, ir.value(node), frozenset())
            return emitter.RECORDED_CALL, (*recorded, cache, [1, 1, count, width])
        shape, start = [1, 1, heads * capacity, width], head * capacity
        with self._method.fake_mode:
            like_rows = ir.value(cache).new_empty(shape)
            like_places = torch.empty(ir.value(count), dtype=torch.int64)
        rows = self._add(aten.view_copy.default, (cache, shape), like_rows)
        places = self._add(aten.arange.start_step, (start, self._look_up(start + ir.value(count))), like_places)
        return aten.index_select.default, (rows, 2, places)

    def _write_bodies(self, node: Node, args: Sequence[Any]) -> tuple[Any, ...]:
        """Return the arguments of a `cond` or a loop. ExecuTorch's bodies take their constants as operands."""
        constants = list(dict.fromkeys(x for body in ir.bodies(node) for x in self._shared.list_constants(body)))
        *front, operands = args
        for index, argument in enumerate(node.args):
            if (body := ir.body(argument)) is not None:
                front[index] = self._write_body(body, constants)
        return (*front, [*operands, *(self.copies[constant] for constant in constants)])

    def _write_body(self, body: Graph, constants: Sequence[Node]) -> Node:
        writer = GraphWriter(self._shared, body)
        for node in ir.placeholders(body):
            writer.write_placeholder(node)
        for index, node in enumerate(constants):
            writer.write_placeholder(node, f"constant{index}")
        writer.write_steps()
        writer.graph.output(tuple(writer.write_results()))
        name = f"body{len(list(self.root.children()))}"
        self.root.add_module(name, GraphModule(writer.root, writer.graph))
        return self.graph.get_attr(name)

    def _write_delegate_call(self, step: Step) -> None:
        compiled, outputs = self._shared.compiled[step], step.outputs
        inputs = (*step.inputs, *self._shared.constant_inputs[step])
        if isinstance(compiled, Reordered):
            inputs = tuple(inputs[index] for index in compiled.inputs)
            outputs = tuple(outputs[index] for index in compiled.outputs)
        results = [ir.value(node) for node in outputs]
        delegate = Delegate(compiled.delegate_id, compiled.payload, compiled.compile_specs)
        operands = [self.copies[node] for node in inputs]
        if self._shared.is_final and compiled.payloads_by_sizes:
            call = self._add(emitter.RECORDED_CALL, (*self._record_choice(compiled, results), *operands), results)
        elif self._shared.is_final and step.empty_when:
            call = self._add(
                emitter.RECORDED_CALL, (*self._record(delegate, results, step.empty_when), *operands), results
            )
        else:
            call = self._add(emitter.OPAQUE_DELEGATE, (operands, self._shared.add_call(results, delegate)), results)
        self._set_source(call, step.nodes[0])
        for index, node in enumerate(outputs):
            self.copies[node] = self._add(operator.getitem, (call, index), ir.value(node))
            self.sizes.learn(self.copies[node])

    def _record(self, callee: Callee, results: Any, empty_when: ir.Emptiness) -> tuple[int, Any]:
        """Return the first arguments of a `RECORDED_CALL`.

        A call whose results are empty is skipped. Delegates refuse empty tensors, and many kernels abort on them or
        leave their result with another shape.
        """
        number = self._shared.add_call(self._make_contiguous(results), callee)
        if not empty_when:
            return number, None
        shapes = self._look_up_shapes(results)
        return number, (self.sizes.are_all_positive(empty_when), shapes)

    def _record_choice(self, compiled: Compiled, results: Any) -> tuple[int, Any]:
        """Do the same for a partition that has a payload for each of its sizes."""
        by_sizes = compiled.payloads_by_sizes
        choice = DelegateChoice([Delegate(compiled.delegate_id, one, compiled.compile_specs) for _, one in by_sizes])
        conditions = [self.sizes.are_equal(sizes) for sizes, _ in by_sizes]
        return self._shared.add_call(self._make_contiguous(results), choice), (
            conditions,
            self._look_up_shapes(results),
        )

    def _look_up_shapes(self, results: Any) -> list[list[Any]]:
        return [[self._look_up(size) for size in result.shape] for result in ir.tensors(results)]

    def _count_from_the_front(self, write: Node, indices: Sequence[Node | None]) -> list[Node | None]:
        """Return the indices of an `index_put` without negative ones, which the kernel that writes in place refuses."""
        if ir.has_mark(write, ir.Mark.NO_NEGATIVE_INDEX):
            return list(indices)
        [(dim, places)] = [(dim, index) for dim, index in enumerate(indices) if index]
        like = ir.value(places)
        is_negative = self._add(aten.lt.Scalar, (places, 0), like.bool())
        shifted = self._add(aten.add.Scalar, (places, ir.value(write).shape[dim]), like)
        return [*indices[:dim], self._add(aten.where.self, (is_negative, shifted, places), like)]

    def _set_source(self, new: Node, source: Node) -> None:
        emitter.set_handle(new, len(self.sources))
        self.sources.append(source)

    def _add(self, op: Any, args: Sequence[Any], result: Any, kwargs: dict[str, Any] | None = None) -> Node:
        node = self.graph.call_function(op, tuple(args), kwargs)
        ir.set_value(node, self._make_contiguous(result))
        return node

    def _look_up(self, leaf: Any) -> Any:
        """Return what stands in the new graph for an argument in the source."""
        if isinstance(leaf, ir.SYMBOLIC):
            return self.sizes.compute(leaf)
        return self.copies.get(leaf) if isinstance(leaf, Node) else leaf

    def _make_contiguous(self, result: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, lambda x: ir.make_fake(x, self._method.fake_mode), result)


def _must_keep_its_sizes(node: Node) -> bool:
    """Return whether ExecuTorch would get the sizes of the op's result wrong, if it worked them out again."""
    if not isinstance(node.target, Op):
        return False
    sizes = [size for result in ir.tensors(ir.value(node)) for size in result.shape]
    has_a_choice = any(has_min_or_max(ir.expression_of(size)) for size in sizes if not isinstance(size, int))
    return (
        has_a_choice
        or ir.has_mark(node, ir.Mark.FINDS_A_SIZE)
        or bool(ir.data_dependent_sizes(node) or ir.empty_when(node))
    )


def _base_of(node: Node) -> Node:
    """Return the tensor whose memory the node has. The runtime copies for every view but this one."""
    while node.target is aten.view_copy.default:
        node = node.all_input_nodes[0]
    return node


def _is_result_of_cond(node: Node) -> bool:
    """The runtime puts the branch's own tensor in the place of such a result. A view would not follow it there."""
    return ir.is_getitem(node) and node.all_input_nodes[0].target is torch.ops.higher_order.cond


def _can_write_in_place(node: Node, method: MethodGraph) -> bool:
    """Return whether the op writes whole rows into state whose old value nothing else reads, and is its new value."""
    if node.target is not aten.index_put.default or node.graph is not method.graph:
        return False
    cache, indices, rows, accumulate = ir.arguments(node).values()
    if not ir.state(cache) or len(cache.users) > 1 or accumulate or ir.value(rows).dtype != ir.value(cache).dtype:
        return False
    (dim, places), *other_indices = [(dim, index) for dim, index in enumerate(indices) if index]
    if other_indices or ir.value(places).dim() != 1 or ir.value(places).dtype not in (torch.int32, torch.int64):
        return False
    shape, count = type_of(ir.value(cache)).shape, type_of(ir.value(places)).shape
    has_whole_rows = type_of(ir.value(rows)).shape == (*shape[:dim], *count, *shape[dim + 1 :])
    return has_whole_rows and [written for written, new in method.writes.items() if new is node] == [cache]

"""Makes a backend of any ExecuTorch `Partitioner`.

The partitioner is shown the graph, to learn which ops it would group. Each group is then lowered by itself with
ExecuTorch's own recipe. So it is placed, reported, verified and repaired like any other backend.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.backends.hookspecs import (
    BackendInfo,
    Claim,
    Compiled,
    Decline,
    FormatPass,
    HostRunner,
    Partition,
    hookimpl,
)
from lowerkit.emit.graph_writer import Reordered
from lowerkit.emit.skeleton import Skeleton, write_skeleton
from lowerkit.errors import summary
from lowerkit.ir.types import Formats
from lowerkit.logs import log
from lowerkit.passes.preserve import refusal
from lowerkit.placement.partition import Step
from lowerkit.placement.place import Placement
from lowerkit.upstream.partitioner import (
    Partitioner,
    find_tags,
    is_delegate_call,
    lower_with,
    read_constant,
    read_delegate,
)


def as_plugin(given: Any) -> Any:
    """Return a plugin for a partitioner, and anything else as it is."""
    return _Plugin(given) if isinstance(given, Partitioner) else given


class _Plugin:
    def __init__(self, partitioner: Any) -> None:
        self._partitioner = partitioner
        # These are the ops of the graph that is being placed, and those among them that run elsewhere.
        self._ops: tuple[Node, ...] = ()
        self._elsewhere: frozenset[Node] = frozenset()
        self._answers: dict[Node, Claim | Decline] | None = None

    @hookimpl
    def lowerkit_backend(self) -> BackendInfo:
        return BackendInfo(type(self._partitioner).__name__, delegate_id="", joins_claims=False)

    @hookimpl
    def lowerkit_ops_to_preserve(self, program: ExportedProgram) -> list[Any]:
        return self._partitioner.ops_to_not_decompose(program)[0]

    @hookimpl
    def lowerkit_format_passes(self) -> list[FormatPass]:
        """A partitioner decides for a whole graph at once, and this hook is where a plugin sees the graph."""
        return [self._remember_graph]

    @hookimpl
    def lowerkit_op_support(self, node: Node) -> Claim | Decline:
        if self._answers is None:
            try:
                self._answers = {op: Claim(group) for group in self._find_groups(self._elsewhere) for op in group}
            except Exception as error:
                log.debug("%s failed on the graph", type(self._partitioner).__name__, exc_info=True)
                decline = Decline(f"it failed on the graph: {summary(error)}", kind="bug")
                self._answers = dict.fromkeys(self._ops, decline)
        return self._answers.get(
            node, Decline("the partitioner does not take it, and gives no reason", kind="missing_op")
        )

    @hookimpl
    def lowerkit_compile(self, partitions: Mapping[str, Sequence[Partition]]) -> dict[str, list[Compiled | Decline]]:
        return {method: list(map(self._compile, listed)) for method, listed in partitions.items()}

    @hookimpl
    def lowerkit_runner(self) -> HostRunner:
        return HostRunner()

    def _remember_graph(self, graph: Graph, _formats: Formats, elsewhere: Collection[Node]) -> None:
        ops, elsewhere = tuple(ir.ops(graph)), frozenset(elsewhere)
        if (ops, elsewhere) != (self._ops, self._elsewhere):
            self._ops, self._elsewhere, self._answers = ops, elsewhere, None

    def _find_groups(self, hidden: Collection[Node]) -> list[tuple[Node, ...]]:
        """Return the groups that the partitioner makes of the ops that are not hidden from it."""
        whole = Step(None, tuple(node for op in self._ops for node in (op, *ir.getitems(op))))
        skeleton, originals = _extract(whole.nodes, whole.inputs, whole.outputs, hidden)
        ops = [originals[node] for node in skeleton.sources]
        tags = find_tags(skeleton.program, self._partitioner, _may_preserve)
        # An op that it takes only in part stays outside, and no group may reach around that.
        if split := {ops[handle] for handle, given in tags.items() if len(given) > 1} - set(hidden):
            return self._find_groups({*hidden, *split})
        groups = defaultdict(list)
        for handle, op in enumerate(ops):
            [tag, *others] = tags.get(handle, [None])
            if tag and not others:
                groups[tag].append(op)
        return [tuple(group) for group in groups.values()]

    def _compile(self, partition: Partition) -> Compiled | Decline:
        skeleton, _ = _extract(partition.nodes, partition.inputs, partition.outputs, hidden=())
        program = lower_with(skeleton.program, self._partitioner, _may_preserve)
        [call, *others] = ir.ops(program.graph)
        results = ir.outputs(program.graph)
        if others or not is_delegate_call(call) or not all(map(ir.is_getitem, results)):
            return Decline(
                "by itself, the group that the partitioner chose does not become one delegate call", kind="missing_op"
            )
        inputs = [node for node in ir.placeholders(program.graph) if node.name in program.graph_signature.user_inputs]
        operands: Any = call.args[1:]
        constants = [node for node in operands if node not in inputs]
        delegate, named_data = read_delegate(program, call)
        return Reordered(
            delegate.payload,
            delegate.compile_specs,
            named_data,
            delegate_id=delegate.id,
            constant_inputs=[read_constant(program, node) for node in constants],
            inputs=tuple([*inputs, *constants].index(node) for node in operands),
            outputs=tuple(sorted(range(len(results)), key=lambda index: results[index].args[1])),
        )


def _may_preserve(op: object) -> bool:
    return not refusal(op)


def _extract(
    nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node], hidden: Collection[Node]
) -> tuple[Skeleton, dict[Node, Node]]:
    """Return a program of just these nodes, with an opaque op for each hidden one, and the original of each node."""
    graph, copies, steps = Graph(), {}, []
    borders: Any = ir.tensors([ir.value(node) for node in (*inputs, *outputs)])
    fake_mode = borders[0].fake_mode
    for node in inputs:
        if ir.body(node) is None:
            value = ir.make_fake(ir.value(node), fake_mode) if ir.tensors(ir.value(node)) else ir.value(node)
            copies[node] = ir.add_placeholder(graph, node.name, value)
    # An opaque op needs a tensor to make its results from, and a hidden op may have no operand.
    any_tensor = [node for node in copies.values() if ir.tensors(ir.value(node))][:1]

    for op in (node for node in nodes if not ir.is_getitem(node)):
        for operand in op.all_input_nodes:
            if operand not in copies and ir.constant(operand) is not None:
                copies[operand] = graph.node_copy(operand)
        copy = copies[op] = graph.node_copy(op, copies.get)
        for getitem in ir.getitems(op):
            copies[getitem] = graph.node_copy(getitem, copies.__getitem__)
        is_opaque = op in hidden and bool(ir.tensors(ir.value(op)))
        if is_opaque:
            copy.args, copy.kwargs = (*any_tensor, *copy.all_input_nodes), {}
        steps.append(Step("hidden" if is_opaque else None, (copy, *ir.getitems(copy))))
    graph.output(tuple(copies[node] for node in outputs))

    placement = Placement(ir.MethodGraph("forward", graph, (), fake_mode), steps={graph: steps})
    skeleton = write_skeleton(placement, dict.fromkeys(steps, Compiled(b"")), may_decompose=True)
    return skeleton, {copy: node for node, copy in copies.items()}

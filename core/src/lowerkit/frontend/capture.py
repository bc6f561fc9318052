"""Reads functional ExportedPrograms into the core's own graphs (see `ir.graph`)."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.frontend.assertions import CheckWriter, is_assertion
from lowerkit.frontend.export import Exported
from lowerkit.frontend.functionalize import Functional, Overwrite, get_tensor
from lowerkit.frontend.loop_counters import carry_integers_as_tensors
from lowerkit.frontend.merge_paths import Path, merge_paths
from lowerkit.ir import MethodGraph, State, strides
from lowerkit.ir.provenance import Origin, read_origin
from lowerkit.ir.quantized import find_integers
from lowerkit.ir.weights import memory, move_to_disk
from lowerkit.targets import portable
from lowerkit.upstream.pytorch import FakeTensorMode, fake_mode_of

aten = torch.ops.aten
_STATE_WRITES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def find_state(programs: Sequence[Functional]) -> dict[str, torch.Tensor]:
    """Return the user's own tensors that any of the programs writes to, each under one name."""
    by_memory: dict[tuple[int, int], tuple[str, torch.Tensor]] = {}
    for functional in programs:
        program, specs = functional.program, _input_specs(functional.program)
        targets = [spec.target for spec in program.graph_signature.output_specs if spec.kind in _STATE_WRITES]
        targets += [specs[node].target for node in _list_overwritten(functional)]
        for target in targets:
            if target:  # An input that is written to has no target, and is no state.
                tensor = get_tensor(program, target)
                by_memory.setdefault(memory(tensor), (f"state{len(by_memory)}_{target.replace('.', '_')}", tensor))
    return dict(by_memory.values())


def capture(exported: Exported, state: Mapping[str, torch.Tensor]) -> MethodGraph:
    """Read one method. A tensor in `state` is state in every method that reads it, and any other is a constant."""
    if not exported.other_paths:
        return _capture_path(exported, state)
    return merge_paths([Path(_capture_path(path, state), path.forks) for path in exported.paths])


def _capture_path(exported: Exported, state: Mapping[str, torch.Tensor]) -> MethodGraph:
    name, functional, program = exported.request.name, exported.functional, exported.program
    fake_mode = fake_mode_of([ir.value(node) for node in program.graph.nodes])
    reader = _GraphReader(exported, fake_mode, (name,), Origin())
    by_target = _read_placeholders(program, state, reader)
    overwritten = {reader.copies[old].name: old for old in _list_overwritten(functional)}
    reader.read_nodes(program.graph_module, functional.overwrites)

    # By now the copy of a placeholder that was overwritten is its last value.
    ir.set_outputs(reader.graph, [*(reader.copies[old] for old in overwritten.values()), *ir.outputs(reader.graph)])
    ir.drop_unused(reader.graph)
    writes = [spec for spec in program.graph_signature.output_specs if spec.kind != OutputKind.USER_OUTPUT]
    written = (*overwritten, *(by_target[spec.target].name for spec in writes))
    return MethodGraph(name, reader.graph, written, fake_mode)


def _read_placeholders(
    program: ExportedProgram, state: Mapping[str, torch.Tensor], reader: "_GraphReader"
) -> dict[str | None, Node]:
    """Read the inputs, the state and the constants. Return the first two by the names that output specs give them."""
    graph, fake_mode, specs = reader.graph, reader.fake_mode, _input_specs(program)
    state_names = {memory(tensor): name for name, tensor in state.items()}
    by_state_name: dict[str, Node] = {}
    by_target: dict[str | None, Node] = {}
    for old, spec in specs.items():
        if spec.kind == InputKind.USER_INPUT:
            reader.copies[old] = by_target[old.name] = ir.add_placeholder(graph, old.name, ir.value(old))
        elif spec.kind in (InputKind.CUSTOM_OBJ, InputKind.TOKEN):
            raise LowerkitError(f"the model uses {spec.target or 'an op with side effects'}, which a .pte cannot hold")
        elif name := state_names.get(memory(get_tensor(program, spec.target))):
            if name not in by_state_name:  # The model may hold one buffer under several names.
                node = by_state_name[name] = ir.add_placeholder(graph, name, ir.make_fake(state[name], fake_mode))
                start = state[name].detach().clone(memory_format=torch.contiguous_format)
                ir.set_state(node, State(name, move_to_disk(start)))
            reader.copies[old] = by_target[spec.target] = by_state_name[name]
    for old, spec in specs.items():
        if old not in reader.copies and old.users:
            data = get_tensor(program, spec.target).detach()
            reader.copies[old] = ir.add_constant(graph, data, fake_mode, find_integers(data))
    return by_target


def _input_specs(program: ExportedProgram) -> dict[Node, InputSpec]:
    return dict(zip(ir.placeholders(program.graph), program.graph_signature.input_specs, strict=True))


def _list_overwritten(functional: Functional) -> list[Node]:
    """List the placeholders that in-place ops write to."""
    aliases = {alias for overwrite in functional.overwrites.values() for alias in overwrite.aliases}
    return [node for node in ir.placeholders(functional.program.graph) if node in aliases]


def _as_plain_number(number: Any) -> Any:
    """Return a symbolic integer as an int if an assertion has fixed it."""
    return int(expr) if (expr := ir.expression_of(number)).is_Integer else number


class _GraphReader:
    """Reads one of torch.export's graphs, which is a method's own or a body, into a new graph.

    Attributes:
        copies: What stands for each old node: a new node, a symbolic size, a number, or a body that is yet to be read.
    """

    def __init__(self, exported: Exported, fake_mode: FakeTensorMode, outer_id: ir.OpId, outer_origin: Origin) -> None:
        """The outer id and origin are those of the method, or of the op that calls the body."""
        self.graph, self.fake_mode = Graph(), fake_mode
        self.copies: dict[Node, Any] = {}
        self._exported, self._outer_id, self._outer_origin = exported, outer_id, outer_origin
        self._checks = CheckWriter(exported, self.graph, fake_mode)

    def read_nodes(self, module: GraphModule, overwrites: Mapping[Node, Overwrite]) -> None:
        """Read all but the placeholders, which have their copies already."""
        for old in module.graph.nodes:
            if old.op == "output":
                # The condition of a `while_loop` returns its one result bare.
                returned: Any = old.args[0] if isinstance(old.args[0], list | tuple) else old.args
                self.graph.output(tuple(map_arg(returned, self.copies.__getitem__)))
            elif old.op == "get_attr":
                held = operator.attrgetter(old.target)(module)
                is_body = isinstance(held, GraphModule)
                self.copies[old] = held if is_body else ir.add_constant(self.graph, held, self.fake_mode)
            elif old.op == "call_function":
                self.copies[old] = self._read_op(old)
            if overwrite := overwrites.get(old):
                self.copies[old].target = overwrite.functional_op
                self.copies.update(dict.fromkeys(overwrite.aliases, self.copies[old]))
            if isinstance(ir.value(old), ir.SYMBOLIC):
                self.copies[old] = _as_plain_number(ir.value(old))
        for loop in self.graph.find_nodes(op="call_function", target=torch.ops.higher_order.while_loop):
            carry_integers_as_tensors(loop, self.fake_mode)

    def _read_op(self, old: Node) -> Any:
        result = ir.value(old)
        op: Any = aten._local_scalar_dense.default if old.target is aten.item.default else old.target
        # Arithmetic on sizes needs no node. Only an op that reads a number from data does, with its getitem.
        is_item = op is aten._local_scalar_dense.default
        if not is_item and isinstance(result, (int, float) if ir.is_getitem(old) else (int, float, *ir.SYMBOLIC)):
            return result

        op_id, origin = (*self._outer_id, old.name), read_origin(old, self._outer_origin)
        args, kwargs = map_arg((old.args, old.kwargs), self.copies.__getitem__)
        if is_assertion(op):
            named: Any = map_arg(ir.arguments(old), self.copies.__getitem__)
            return self._checks.read_assertion(op, named, op_id, origin)
        if op in (aten.max.default, aten.min.default):
            self._checks.require_elements(self.copies[old.all_input_nodes[0]], op_id, origin)
        if is_item:
            self._checks.read_number(self.copies[old.all_input_nodes[0]], result, op_id, origin)
            if isinstance(result, int | float):
                return result
        if any(isinstance(argument, GraphModule) for argument in args):
            if op not in portable.CONTROL_FLOW:
                raise LowerkitError(
                    f"ExecuTorch cannot run {ir.op_name(old)} {origin}. Write that step with torch.cond, while_loop, "
                    "map or scan, or loop in the app over a method that does one step."
                )
            args = self._read_bodies(args, op_id, origin)
        node = self.graph.create_node("call_function", op, args, kwargs, name=old.name)
        ir.set_value(node, result)
        ir.set_source(node, op_id, origin)
        ir.mark_if_it_finds_a_size(node)
        self._checks.note_sizes(node)
        strides.make_explicit(node)
        return node

    def _read_bodies(self, args: Sequence[Any], op_id: ir.OpId, origin: Origin) -> tuple[Any, ...]:
        """Return the new arguments of a `cond` or a loop, whose last holds what the bodies take last.

        Constants move from there into the bodies, where a backend can use them as weights.
        """
        *front, operands = args
        for index, module in enumerate(front):
            if isinstance(module, GraphModule):
                inside = origin.piece_of("a branch or loop")
                reader = _GraphReader(self._exported, self.fake_mode, (*op_id, str(index)), inside)
                reader._read_body(module, operands)
                front[index] = self.graph.get_attr("body")
                ir.set_body(front[index], reader.graph)
        return (*front, [operand for operand in operands if ir.constant(operand) is None])

    def _read_body(self, module: GraphModule, operands: Sequence[Any]) -> None:
        placeholders = ir.placeholders(module.graph)
        given = zip(placeholders[len(placeholders) - len(operands) :], operands, strict=True)
        constants = {old: data for old, operand in given if (data := ir.constant(operand)) is not None}
        for old in placeholders:
            if old not in constants:
                self.copies[old] = ir.add_placeholder(self.graph, old.name, ir.value(old))
                ir.set_identity(self.copies[old], (*self._outer_id, old.name))
        for old, data in constants.items():
            self.copies[old] = ir.add_constant(self.graph, data, self.fake_mode)
        self.read_nodes(module, overwrites={})
        ir.drop_unused(self.graph)

"""Writes what ExecuTorch gets to see of a method: its portable ops, and one opaque op for each partition."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymBoolArgument,
    SymFloatArgument,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import GraphModule, Node

from lowerkit import ir
from lowerkit.backends.hookspecs import Compiled
from lowerkit.emit.graph_writer import GraphWriter, Shared
from lowerkit.ir import MethodGraph
from lowerkit.ir.types import channels_last, contiguous
from lowerkit.ir.weights import row_major
from lowerkit.placement.partition import Step
from lowerkit.placement.place import Placement
from lowerkit.upstream.emitter import DecomposedProgram, OpaqueCall
from lowerkit.upstream.pytorch import TrainingIRVerifier, pytree
from lowerkit.upstream.symbols import forget_new_symbols

_ARGUMENT_KINDS = {
    torch.Tensor: TensorArgument,
    torch.SymInt: SymIntArgument,
    torch.SymFloat: SymFloatArgument,
    torch.SymBool: SymBoolArgument,
}


@dataclass(frozen=True)
class Skeleton:
    program: ExportedProgram
    # The program's opaque ops stand for these, which live only as long as something holds them.
    calls: Sequence[OpaqueCall]
    # By an op's handle, what it was written for: a portable op, or the first op of a partition. Bodies are left out.
    sources: Sequence[Node]
    # These are as in `MethodGraph`, but counted as the runtime does.
    nhwc_inputs: Sequence[int]
    nhwc_outputs: Sequence[int]
    # See `Compiled.reads_payload_after_loading`.
    lasting_payloads: Sequence[bytes]


def write_skeleton(placement: Placement, compiled: Mapping[Step, Compiled], *, may_decompose: bool = False) -> Skeleton:
    """With `may_decompose`, ExecuTorch may take the ops apart again, as a stock partitioner expects."""
    method, shared = placement.method, Shared(placement, compiled, is_final=not may_decompose)
    writer = GraphWriter(shared, method.graph)
    constants = {f"constant{index}": node for index, node in enumerate(shared.list_constants(method.graph))}
    # The runtime has no strings, and the signature holds each to the example's value.
    inputs = [node for node in method.inputs if not isinstance(ir.value(node), str)]
    input_specs = _write_placeholders(writer, method, constants, inputs)
    # The body below reads a channels-last input through a copy, so the specs take the placeholders' names first.
    targets = {node: writer.copies[node].name for node in inputs}
    for node in inputs:
        if ir.is_channels_last(ir.value(node)):
            writer.copies[node] = writer.change_layout(writer.copies[node], contiguous(4))
        elif isinstance(ir.value(node), torch.SymInt) and shared.is_final:
            writer.read_integer_input(node)
    writer.write_steps()
    output_specs = _write_outputs(writer, method, targets)

    states = [state for node in ir.placeholders(method.graph) if (state := ir.state(node))]
    shape_env: Any = method.fake_mode.shape_env
    forget_new_symbols(shape_env)
    ranges = shape_env.var_to_range
    program = (ExportedProgram if may_decompose else DecomposedProgram)(
        root=GraphModule(writer.root, writer.graph),
        graph=writer.graph,
        graph_signature=ExportGraphSignature(input_specs, output_specs),
        state_dict={state.name: state.start for state in states},
        range_constraints={symbol: ranges[symbol] for symbol in writer.sizes.symbols if symbol in ranges},
        module_call_graph=[ModuleCallEntry("", _make_flat_signature(len(inputs), len(method.results)))],
        verifiers=[TrainingIRVerifier],  # It allows an op that writes in place.
        constants={name: row_major(ir.constant_data(node)) for name, node in constants.items()},
    )
    # The runtime returns the new value of each input that is written to before the results.
    written_inputs = sum(ir.state(node) is None for node in method.writes)
    partitions = [compiled[step] for step in placement.partitions()]
    return Skeleton(
        program,
        shared.calls,
        writer.sources,
        nhwc_inputs=[inputs.index(method.inputs[index]) for index in method.nhwc_inputs],
        nhwc_outputs=[written_inputs + index for index in method.nhwc_results],
        lasting_payloads=[partition.payload for partition in partitions if partition.reads_payload_after_loading],
    )


def _write_placeholders(
    writer: GraphWriter, method: MethodGraph, constants: Mapping[str, Node], inputs: Sequence[Node]
) -> list[InputSpec]:
    """Write them in torch.export's order: the state, the constants, and the user's inputs."""
    specs = []
    for node in ir.placeholders(method.graph):
        if state := ir.state(node):
            specs.append(InputSpec(InputKind.BUFFER, _describe(writer.write_placeholder(node)), state.name, True))
    for name, node in constants.items():
        specs.append(InputSpec(InputKind.CONSTANT_TENSOR, _describe(writer.write_placeholder(node, name)), name))
    for node in inputs:
        is_integer = isinstance(ir.value(node), torch.SymInt)
        copy = writer.write_integer_input(node) if is_integer else writer.write_placeholder(node, keep_layout=True)
        specs.append(InputSpec(InputKind.USER_INPUT, _describe(copy), None))
    return specs


def _write_outputs(writer: GraphWriter, method: MethodGraph, input_names: Mapping[Node, str]) -> list[OutputSpec]:
    """Write the new value of each written placeholder, and then the results."""
    outputs = writer.write_results(written=len(method.written))
    specs = []
    for index, node in enumerate(method.writes):
        if state := ir.state(node):
            specs.append(OutputSpec(OutputKind.BUFFER_MUTATION, _describe(outputs[index]), state.name))
            continue
        if ir.is_channels_last(ir.value(node)):
            outputs[index] = writer.change_layout(outputs[index], channels_last(4))
        specs.append(OutputSpec(OutputKind.USER_INPUT_MUTATION, _describe(outputs[index]), input_names[node]))
    specs += [OutputSpec(OutputKind.USER_OUTPUT, _describe(result), None) for result in outputs[len(specs) :]]
    writer.graph.output(tuple(outputs))
    return specs


def _make_flat_signature(inputs: int, results: int) -> ModuleCallSignature:
    """Return the signature of a function that takes `inputs` positional arguments, and returns a tuple."""
    arguments = pytree.tree_structure(((0,) * inputs, {}))
    return ModuleCallSignature([], [], arguments, pytree.tree_structure((0,) * results))


def _describe(leaf: Any) -> Any:
    """Return how a graph signature lists an input or an output."""
    if not isinstance(leaf, Node):
        return ConstantArgument("", leaf)
    for value_type, kind in _ARGUMENT_KINDS.items():
        if isinstance(ir.value(leaf), value_type):
            return kind(leaf.name)
    return ConstantArgument(leaf.name, ir.value(leaf))

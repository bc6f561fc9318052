"""Writes programs of one op or one delegate call, to be timed."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.backends.hookspecs import Compiled
from lowerkit.emit import container
from lowerkit.emit.edge import emit_skeletons
from lowerkit.emit.skeleton import write_skeleton
from lowerkit.ir.dims import Dims
from lowerkit.ir.weights import raw
from lowerkit.passes.decompose import Decomposer
from lowerkit.placement.place import place
from lowerkit.placement.restrictions import Restrictions
from lowerkit.targets.releases import DEFAULT_RUNTIME
from lowerkit.upstream.file_format import CompileSpec, scalar_type_enum, schema
from lowerkit.upstream.file_outline import Pte

# Tensors lie this far apart, with room for kernels that read a little past the end.
_SPACING = 128


def of_delegate(compiled: Compiled, inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> Pte:
    """Return a program of one delegate call. Written directly it takes a millisecond, and through ExecuTorch 100."""
    tensors = [*inputs, *results]
    *offsets, size = accumulate(((x.nbytes // _SPACING + 2) * _SPACING for x in tensors), initial=0)
    planned = [_tensor(x, offset=offset) for x, offset in zip(tensors, offsets, strict=True)]
    constants = [_tensor(x, buffer=index) for index, x in enumerate(compiled.constant_inputs, start=1)]
    values = [*planned[: len(inputs)], *constants, *planned[len(inputs) :]]
    numbers = list(range(len(values)))
    payload = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0)
    specs = [CompileSpec(*spec) for spec in compiled.compile_specs.items()]
    plan = schema.ExecutionPlan(
        name="forward",
        container_meta_type=schema.ContainerMetadata("", ""),
        values=list(map(schema.EValue, values)),
        inputs=numbers[: len(inputs)],
        outputs=numbers[len(inputs) + len(constants) :],
        chains=[schema.Chain([], [], [schema.Instruction(schema.DelegateCall(0, numbers))], None)],
        operators=[],
        delegates=[schema.BackendDelegate(compiled.delegate_id, payload, specs)],
        non_const_buffer_sizes=[0, size],
    )
    buffers = [schema.Buffer(b""), *(schema.Buffer(bytes(raw(x))) for x in compiled.constant_inputs)]
    program = schema.Program(0, [plan], buffers, [schema.BackendDelegateInlineData(compiled.payload)], [], None)
    lasting = [compiled.payload] if compiled.reads_payload_after_loading else []
    return container.write(container.Emitted(program, [], lasting_payloads=lasting), compiled.named_data, {}, {})


def _tensor(like: torch.Tensor, *, offset: int | None = None, buffer: int = 0) -> Any:
    """Describe a tensor that is at an offset in the planned memory, or else is the constant with that number."""
    return schema.Tensor(
        scalar_type=scalar_type_enum(like.dtype),
        storage_offset=0,
        sizes=list(like.shape),
        dim_order=list(range(like.dim())),
        requires_grad=False,
        layout=0,
        data_buffer_idx=buffer,
        allocation_info=None if offset is None else schema.AllocationDetails(1, offset % 2**32, offset // 2**32),
        shape_dynamism=schema.TensorShapeDynamism.STATIC,
    )


def of_kernels(node: Node) -> Pte:
    """Return a program that runs the op on the portable kernels, from its run-time operands to its used results."""
    graph, copies = Graph(), {}
    for operand in node.all_input_nodes:
        if ir.constant(operand) is None:
            fake = ir.make_fake(ir.value(operand), ir.value(operand).fake_mode)
            copies[operand] = ir.add_placeholder(graph, operand.name, fake)
    for operand in node.all_input_nodes:
        if operand not in copies:
            copies[operand] = graph.node_copy(operand)
    for member in (node, *ir.getitems(node)):
        copies[member] = graph.node_copy(member, copies.__getitem__)
    graph.output(tuple(copies[result] for result in ir.results(node)))
    method = ir.MethodGraph("forward", graph, (), ir.value(node.all_input_nodes[0]).fake_mode)
    placement = place(method, [], Decomposer((), Dims(method, [], []), DEFAULT_RUNTIME), Restrictions())
    return container.write(emit_skeletons({"forward": write_skeleton(placement, {})}), {}, {}, {})

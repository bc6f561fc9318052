"""Looks into what the Core ML plugin emits."""

from coremltools import proto
from executorch.exir._serialize._program import deserialize_pte_binary

from lowerkit_coreml import package


def delegates(pte):
    """Return the id, the compile specs and the payload of each method's first delegate."""
    program = deserialize_pte_binary(pte).program
    firsts = [plan.delegates[0] for plan in program.execution_plan]
    return [
        (
            delegate.id,
            {x.key: bytes(x.value) for x in delegate.compile_specs},
            program.backend_delegate_data[delegate.processed.index].data,
        )
        for delegate in firsts
    ]


def model_of(pte):
    return proto.Model_pb2.Model.FromString(package.read(delegates(pte)[0][2])[0])


def operations(program):
    [block] = model_of(program.buffer).mlProgram.functions["main"].block_specializations.values()
    return block.operations


def op_types(program):
    return [op.type for op in operations(program)]


def output_shapes(program):
    """Return the shapes that Core ML infers, with None for a size that it does not know."""
    types = [x.type.tensorType for op in operations(program) for x in op.outputs if x.name.startswith("output")]
    return [[dim.constant.size or None for dim in tensor.dimensions] for tensor in types]

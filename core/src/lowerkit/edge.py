"""Takes skeletons through ExecuTorch: `to_edge_transform_and_lower`, memory planning and emission."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from torch.fx import Graph, GraphModule

from lowerkit import ir
from lowerkit.channels_last import TO_NCHW, TO_NHWC
from lowerkit.errors import LowerkitError, summary
from lowerkit.quiet import quiet
from lowerkit.skeleton import DelegateCall, Skeleton
from lowerkit.upstream import exir
from lowerkit.upstream.pytorch import Op

with quiet():
    from executorch.exir import ExecutorchBackendConfig, schema, to_edge_transform_and_lower
    from executorch.exir.backend.compile_spec_schema import CompileSpec
    from executorch.exir.delegate import executorch_call_delegate
    from executorch.exir.lowered_backend_module import LoweredBackendModule
    from executorch.exir.passes import MemoryPlanningPass, ToOutVarPass


@dataclass(frozen=True)
class Emitted:
    program: Any  # executorch.exir.schema.Program
    state: list[bytes]


class _InstallDelegates(ToOutVarPass):  # type: ignore[misc]
    """Turns each opaque op into a delegate call, after ExecuTorch's last retrace.

    A `Partitioner` would do the same, but copies and sorts the whole graph for each partition.
    """

    def __init__(self, calls: Mapping[int, DelegateCall]) -> None:
        super().__init__()
        self._calls = calls

    def call(self, module: GraphModule) -> Any:
        for node in list(module.graph.nodes):
            if getattr(node.target, "__name__", "") == "lowerkit.delegate.default":
                operands, number = node.args
                name = f"lowered_{node.name}"
                module.add_module(name, _lowered(self._calls[number]))
                with module.graph.inserting_before(node):
                    node.target, node.args = executorch_call_delegate, (module.graph.get_attr(name), *operands)
        return super().call(module)


def emit(skeletons: Mapping[str, Skeleton]) -> Emitted:
    programs = {name: skeleton.program for name, skeleton in skeletons.items()}
    graphs = [m.graph for p in programs.values() for m in p.graph_module.modules() if isinstance(m, GraphModule)]
    ops = {node.target for graph in graphs for node in graph.nodes if isinstance(node.target, Op)}
    stateful = any(program.graph_signature.buffers for program in programs.values())
    config = ExecutorchBackendConfig(
        to_out_var_pass=_InstallDelegates({key: call for s in skeletons.values() for key, call in s.calls.items()}),
        # Otherwise one method's scratch memory lies over another's state.
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=stateful and len(programs) > 1),
    )
    try:
        edge = to_edge_transform_and_lower(programs, compile_config=exir.edge_config(list(ops)))
        for name, program in programs.items():
            lowered = edge.exported_program(name)
            for node in ir.placeholders(lowered.graph):
                # Otherwise state starts undefined.
                buffer = lowered.graph_signature.inputs_to_buffers.get(node.name)
                node.meta["et_init_buffer"] = buffer in program.graph_signature.buffers
        manager = edge.to_executorch(config)
    except Exception as error:
        raise LowerkitError(f"ExecuTorch cannot emit the ops outside the delegates: {summary(error, 3)}") from error
    for plan in manager.executorch_program.execution_plan:
        _make_contiguous(plan)
        _rename_as_channels_last(plan, plan.inputs, skeletons[plan.name].nhwc_inputs)
        _rename_as_channels_last(plan, plan.outputs, skeletons[plan.name].nhwc_outputs)
    return Emitted(manager.executorch_program, exir.mutable_data(manager))


def _make_contiguous(plan: Any) -> None:
    """ExecuTorch takes a result's layout from PyTorch's strides, and its kernels then refuse or misread it."""
    kept = set(plan.inputs)
    for call in (instruction.instr_args for instruction in plan.chains[0].instructions):
        if isinstance(call, schema.KernelCall) and plan.operators[call.op_index].name.startswith("dim_order_ops"):
            kept.update(call.args[-2:])
    for number, value in enumerate(plan.values):
        if isinstance(value.val, schema.Tensor) and number not in kept:
            value.val.dim_order = list(range(len(value.val.sizes)))


def _rename_as_channels_last(plan: Any, values: list[int], places: Sequence[int]) -> None:
    """Put an NCHW tensor, on the same planned memory, in the place of each NHWC one."""
    for place in places:
        stored = plan.values[values[place]].val
        values[place] = len(plan.values)
        plan.values.append(schema.EValue(replace(stored, sizes=[stored.sizes[d] for d in TO_NCHW], dim_order=TO_NHWC)))


def _lowered(call: DelegateCall) -> Any:
    compiled = call.compiled
    specs = [CompileSpec(key, value) for key, value in compiled.compile_specs.items()]
    # The emitter looks into the delegate's source program only for debug handles.
    source = SimpleNamespace(graph=Graph())
    source.graph.output([None] * len(call.results))
    return LoweredBackendModule(source, compiled.delegate_id, compiled.payload, specs)

"""Takes programs through ExecuTorch's compiler: `to_edge_transform_and_lower`, memory planning and emission.

ExecuTorch expects a `Partitioner` to cut out each delegate, and copies and sorts the whole graph for each. lowerkit has
compiled its partitions by then. So each stands in the graph as one opaque op, through all of ExecuTorch's retraces, and
becomes a delegate call in its last pass.
"""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from lowerkit.logs import quiet
from lowerkit.upstream import exir, instructions, symbols
from lowerkit.upstream.file_format import schema
from lowerkit.upstream.file_outline import STATE_MEMORY
from lowerkit.upstream.pytorch import HigherOrderOperator, Op, largest_size, pytree

with quiet():
    from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
    from executorch.exir.backend.compile_spec_schema import CompileSpec
    from executorch.exir.delegate import executorch_call_delegate
    from executorch.exir.lowered_backend_module import LoweredBackendModule
    from executorch.exir.passes import MemoryPlanningPass, ToOutVarPass
    from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
    from executorch.exir.tensor import TensorSpec


class DecomposedProgram(ExportedProgram):
    """A program whose ops are all functional and have kernels, which ExecuTorch would retrace twice to find out."""

    def run_decompositions(self, *_args: Any, **_kwargs: Any) -> ExportedProgram:
        return self


@dataclass(frozen=True)
class Delegate:
    """What the .pte holds of one delegate call."""

    id: str | None
    payload: bytes
    compile_specs: Mapping[str, bytes]


@dataclass(frozen=True)
class DelegateChoice:
    """A call to one of several delegates, which take the same arguments. Each has a condition, and just one holds."""

    delegates: Sequence[Delegate]


@dataclass(frozen=True)
class View:
    """A call that takes a planned tensor and a shape, and gives the tensor of that shape at this offset in bytes."""

    offset: int


Callee: TypeAlias = Delegate | DelegateChoice | View | Op


class OpaqueCall:
    """What one opaque op stands for. Whoever makes it keeps it until the program is emitted.

    An op's arguments cannot hold an object, so the op has the call's `number` among them.
    """

    def __init__(self, results: Any, callee: Callee) -> None:
        self.results, self.callee, self.number = results, callee, next(_NUMBERS)
        _CALLS[self.number] = self


_CALLS: weakref.WeakValueDictionary[int, OpaqueCall] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


@torch.library.custom_op("lowerkit::delegate", mutates_args=())
def _delegate(inputs: Sequence[torch.Tensor], number: int) -> list[torch.Tensor]:
    raise NotImplementedError("a partition runs only in ExecuTorch")


@_delegate.register_fake
def _make_recorded_results(inputs: Sequence[torch.Tensor], number: int) -> list[torch.Tensor]:
    return [inputs[0].new_empty(result.shape, dtype=result.dtype) for result in _CALLS[number].results]


class _RecordedCall(HigherOrderOperator):
    """Takes the call's number, its `instructions.EXTRAS` or None, and then the callee's own arguments."""

    def __call__(self, number: int, _extras: Any, /, *_args: Any, **_kwargs: Any) -> Any:
        return _CALLS[number].results


class _Check(HigherOrderOperator):
    """Takes a bool tensor, and the message for a call in which that is false."""

    def __call__(self, _holds: Any, _message: str, /) -> None:
        return None


OPAQUE_DELEGATE = torch.ops.lowerkit.delegate.default
# This hides a kernel or a delegate call from the retraces, which would work out its sizes again. They would give a
# size that depends on data a new symbol without bounds, and fix a `min` of sizes to the side that the example takes.
RECORDED_CALL = _RecordedCall("lowerkit_recorded_call")
# This hides a check from the passes that remove assertions, and from those that remove ops without readers.
CHECK = torch.fx.node.has_side_effect(_Check("lowerkit_check"))
# Of a node's `meta`, only what is under "custom" survives ExecuTorch's passes.
_HANDLE = "lowerkit"


def set_handle(node: Node, handle: int) -> None:
    """Give an op a number by which its instruction, or whatever else ExecuTorch makes of it, can be traced back."""
    node.meta["custom"] = {_HANDLE: handle}


def get_handle(node: Node) -> int | None:
    handle: int | None = node.meta.get("custom", {}).get(_HANDLE)
    return handle


@dataclass(frozen=True)
class Output:
    # This is an `executorch.exir.schema.Program`.
    program: Any
    # The starting values of the state, in the order in which the program numbers them.
    state: list[bytes]
    # For each method, by the handle of an op, the place of its instruction in the method's chain.
    instructions: Mapping[str, Mapping[int, int]]


def emit(programs: Mapping[str, ExportedProgram], *, will_be_linked: bool = False) -> Output:
    """Emit a method for each program. Those that compute something come first. Others may be linked in later."""
    # ExecuTorch's memory planner fails on a method that has no tensor, so that must be a "constant method".
    constants = {name: _outputs(program.graph) for name, program in programs.items() if len(program.graph.nodes) == 1}
    programs = {name: program for name, program in programs.items() if name not in constants}
    compile_config = exir.edge_config(_list_ops(programs))
    edge = to_edge_transform_and_lower(programs, constant_methods=constants, compile_config=compile_config)
    for name, program in programs.items():
        _initialize_state(edge.exported_program(name), program.graph_signature.buffers)

    # Unless state has memory of its own, one method's scratch memory lies over another's state.
    has_state = any(program.graph_signature.buffers for program in programs.values())
    planner = MemoryPlanningPass(share_mutable_buffers=has_state and (len(programs) > 1 or will_be_linked))
    config = ExecutorchBackendConfig(
        sym_shape_eval_pass=_BoundShapes(), to_out_var_pass=_RevealOpaqueOps(), memory_planning_pass=planner
    )
    with instructions.extending_the_emitter():
        manager = edge.to_executorch(config)
    for plan in manager.executorch_program.execution_plan:
        _drop_unused_state_memory(plan)
        if will_be_linked and plan.name in programs:
            _name_state(plan, manager.exported_program(plan.name))

    state = [buffer.storage for buffer in manager._emitter_output.mutable_data or []]
    places = {
        name: {(handle[0] if isinstance(handle, list) else handle): place for place, handle in handles.items()}
        for name, handles in manager.debug_handle_map.items()
    }
    return Output(manager.executorch_program, state, places)


def _outputs(graph: Graph) -> list[Any]:
    returned: Any = graph.output_node().args[0]
    return list(returned)


def _list_ops(programs: Mapping[str, ExportedProgram]) -> list[Op]:
    modules = [module for program in programs.values() for module in program.graph_module.modules()]
    nodes = [node for module in modules if isinstance(module, GraphModule) for node in module.graph.nodes]
    return list({node.target for node in nodes if isinstance(node.target, Op)})


def _initialize_state(program: ExportedProgram, buffers: Sequence[str]) -> None:
    """Have the starting value of each buffer stored. Otherwise one that is written to starts undefined."""
    for node in program.graph.find_nodes(op="placeholder"):
        node.meta["et_init_buffer"] = program.graph_signature.inputs_to_buffers.get(node.name) in buffers


def _drop_unused_state_memory(plan: Any) -> None:
    """ExecuTorch plans the memory of all state for every method, so an app would allocate a cache for an encoder."""
    places = [value.val.allocation_info for value in plan.values if isinstance(value.val, schema.Tensor)]
    is_used = any(one and one.memory_id == STATE_MEMORY for one in places)
    if len(plan.non_const_buffer_sizes) > STATE_MEMORY and not is_used:
        plan.non_const_buffer_sizes[STATE_MEMORY] = 0


def _name_state(plan: Any, program: ExportedProgram) -> None:
    """Give each buffer's tensor its name, by which a routine finds it.

    ExecuTorch has the option `emit_mutable_buffer_names` for this. But with it, the emitter looks for a starting value
    among the constants. So it stores the zeros of each cache anew, and may give a buffer the number of a constant.
    """
    names = {}
    for node in program.graph.find_nodes(op="placeholder"):
        if name := program.graph_signature.inputs_to_buffers.get(node.name):
            names[node.meta["spec"].mem_id, node.meta["spec"].mem_offset] = name
    for tensor in (value.val for value in plan.values if isinstance(value.val, schema.Tensor)):
        place = tensor.allocation_info
        if place and tensor.data_buffer_idx and (name := names.get((place.memory_id, place.memory_offset))):
            tensor.extra_tensor_info = schema.ExtraTensorInfo(fully_qualified_name=name)


class _BoundShapes(ConstraintBasedSymShapeEvalPass):  # type: ignore[misc]
    """Plans less memory where two sizes cannot both be large. The runtime bounds only a tensor's number of elements.

    A method's results keep the bound of each size, which routines and apps read.
    """

    def call(self, module: GraphModule) -> Any:
        results = {id(spec) for node in module.graph.output_node().all_input_nodes for spec in _list_specs(node)}
        for spec in (spec for node in module.graph.nodes for spec in _list_specs(node)):
            if id(spec) not in results and (shape := symbols.find_fullest_shape(spec.shape)):
                spec.shape = shape
        return super().call(module)


def _list_specs(node: Node) -> list[Any]:
    return [spec for spec in pytree.tree_leaves(node.meta.get("spec")) if isinstance(spec, TensorSpec)]


class _RevealOpaqueOps(ToOutVarPass):  # type: ignore[misc]
    """Turns each opaque op into what it stands for. This pass is the first after ExecuTorch's last retrace."""

    def call(self, module: GraphModule) -> Any:
        extras: dict[Node, Any] = {}
        choices: dict[Node, OpaqueCall] = {}
        for node in list(module.graph.nodes):
            node.meta["debug_handle"] = get_handle(node)
            if node.target is RECORDED_CALL:
                number, extras[node], *args = node.args
                if isinstance(view := _CALLS[number].callee, View):
                    extras[node] = view.offset, [largest_size(size) for size in _CALLS[number].results.shape]
                elif isinstance(_CALLS[number].callee, DelegateChoice):
                    choices[node] = _CALLS[number]
                _reveal(node, _CALLS[number], args, module)
            elif _calls(node, OPAQUE_DELEGATE):
                operands, number = node.args
                _reveal(node, _CALLS[number], operands, module)
            elif node.target is CHECK:
                node.target, extras[node] = instructions.CHECK, ()
            elif node.target in instructions.LOOPS:
                extras[node] = ()
        _write_back_last(module.graph)
        _share_memory_with_state(module.graph)
        result = super().call(module)
        for node, call in choices.items():  # Until now, the pass above would have dropped these nodes as unused.
            assert isinstance(call.callee, DelegateChoice)
            further = [_add_lowered_module(node, one, call, module) for one in call.callee.delegates[1:]]
            node.update_kwarg(instructions.FURTHER_DELEGATES, further)
        for node, its_extras in extras.items():  # The pass above keeps only the keywords of an op's schema.
            if its_extras is not None:
                node.update_kwarg(instructions.EXTRAS, its_extras)
        return result


def _reveal(node: Node, call: OpaqueCall, args: Sequence[Any], module: GraphModule) -> None:
    if isinstance(call.callee, View):  # The planner takes it for its base, which thus gets no second place.
        node.target, node.args, node.meta["spec"] = instructions.VIEW, tuple(args), args[0].meta["spec"]
        return
    if not isinstance(call.callee, Delegate | DelegateChoice):
        is_built_in = exir.kernel_name(call.callee) is None
        node.target, node.args = call.callee if is_built_in else exir.as_edge_op(call.callee), tuple(args)
        return
    first = call.callee if isinstance(call.callee, Delegate) else call.callee.delegates[0]
    node.target, node.args = executorch_call_delegate, (_add_lowered_module(node, first, call, module), *args)


def _add_lowered_module(node: Node, delegate: Delegate, call: OpaqueCall, module: GraphModule) -> Node:
    """Return the node by which a delegate call names its delegate."""
    name = f"lowered_{node.name}"
    while hasattr(module, name):
        name += "_next"
    module.add_module(name, _make_lowered_module(delegate, len(call.results), get_handle(node)))
    with module.graph.inserting_before(node):
        return module.graph.get_attr(name)


def _calls(node: Node, op: Op) -> bool:
    """Return whether the node calls the op, or the edge dialect's wrapper of it."""
    return getattr(node.target, "_op", None) is op or node.target is op


def _make_lowered_module(delegate: Delegate, result_count: int, handle: int | None) -> Any:
    specs = [CompileSpec(key, value) for key, value in delegate.compile_specs.items()]
    # The emitter looks into the delegate's source program only for debug handles.
    source = SimpleNamespace(graph=Graph())
    source.graph.call_function(print).meta["debug_handle"] = handle
    source.graph.output([None] * result_count)
    return LoweredBackendModule(source, delegate.id, delegate.payload, specs)


def _write_back_last(graph: Graph) -> None:
    """Copy the new values of state at the end. From 1.6 on ExecuTorch does it early, even before a check refuses."""
    for node in _outputs(graph):
        if isinstance(node, Node) and _calls(node, torch.ops.aten.copy_.default):
            graph.output_node().prepend(node)


def _share_memory_with_state(graph: Graph) -> None:
    """Plan no memory for the result of a write in place. ExecuTorch would plan a second tensor, and never use it."""
    output = graph.output_node()
    for place, node in enumerate(_outputs(graph)):
        if isinstance(node, Node) and _calls(node, torch.ops.aten.index_put_.default):
            output.meta["spec"] = specs = list(output.meta["spec"])
            specs[place] = node.meta["spec"] = node.all_input_nodes[0].meta["spec"]

"""Runs one of ExecuTorch's own partitioners through ExecuTorch's recipe, and reads back what it did."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from lowerkit.logs import quiet
from lowerkit.upstream import exir
from lowerkit.upstream.emitter import Delegate, get_handle

with quiet():
    from executorch.exir import to_edge_transform_and_lower
    from executorch.exir.backend.partitioner import Partitioner, PartitionResult
    from executorch.exir.delegate import executorch_call_delegate

# Beside what it defines, it passes these names on.
__all__ = ["Partitioner"]


class _Wrapper(Partitioner):  # type: ignore[misc]
    """Acts as the partitioner does, but keeps only the ops whole that the core allows."""

    def __init__(self, partitioner: Any, may_preserve: Callable[[object], bool]) -> None:
        super().__init__()
        self._partitioner, self._may_preserve = partitioner, may_preserve

    def transform_for_pre_decomposition(self, program: ExportedProgram) -> ExportedProgram:
        return self._partitioner.transform_for_pre_decomposition(program)

    def ops_to_not_decompose(self, program: ExportedProgram) -> tuple[list[Any], Any]:
        ops, wants_node = self._partitioner.ops_to_not_decompose(program)
        return [op for op in ops if self._may_preserve(op)], wants_node

    def partition(self, program: ExportedProgram) -> Any:
        # What it leaves untagged must stay an argument: a delegate may free any other constant once it has loaded.
        return self._partitioner.partition(program)


class _DryRun(_Wrapper):
    """Notes the tags that the partitioner gives, and delegates nothing."""

    def __init__(self, partitioner: Any, may_preserve: Callable[[object], bool]) -> None:
        super().__init__(partitioner, may_preserve)
        self.tags: dict[int, set[str | None]] = {}

    def ops_to_not_decompose(self, program: ExportedProgram) -> tuple[list[Any], Any]:
        if self.tags:  # ExecuTorch asks again at the end, to check that all of them were delegated.
            return [], None
        return super().ops_to_not_decompose(program)

    def partition(self, program: ExportedProgram) -> Any:
        tagged = self._partitioner.partition(program).tagged_exported_program
        for node in tagged.graph.nodes:
            tag, handle = node.meta.pop("delegation_tag", None), get_handle(node)
            if node.op == "call_function" and node.target is not operator.getitem and handle is not None:
                self.tags.setdefault(handle, set()).add(tag)
        return PartitionResult(tagged, {})


def find_tags(
    program: ExportedProgram, partitioner: Any, may_preserve: Callable[[object], bool]
) -> dict[int, set[str | None]]:
    """Return, by an op's handle, the tags of the groups that its pieces would go to. None stands for no group."""
    dry_run = _DryRun(partitioner, may_preserve)
    _run_recipe(program, dry_run)
    return dry_run.tags


def lower_with(program: ExportedProgram, partitioner: Any, may_preserve: Callable[[object], bool]) -> ExportedProgram:
    """Return the program with a delegate call for each group of the partitioner."""
    return _run_recipe(program, _Wrapper(partitioner, may_preserve))


def _run_recipe(program: ExportedProgram, partitioner: _Wrapper) -> ExportedProgram:
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=exir.edge_config([]))
    return edge.exported_program()


def is_delegate_call(node: Node) -> bool:
    return node.target is executorch_call_delegate


def read_constant(program: ExportedProgram, node: Node) -> torch.Tensor:
    """Return the data of a placeholder that is not one of the user's inputs."""
    [target] = [str(spec.target) for spec in program.graph_signature.input_specs if spec.arg.name == node.name]
    data: torch.Tensor = program.state_dict[target] if target in program.state_dict else program.constants[target]
    return data.detach()


def read_delegate(program: ExportedProgram, call: Node) -> tuple[Delegate, dict[str, torch.Tensor]]:
    """Return what a delegate call of the program runs, and its named data as tensors of bytes."""
    module = getattr(program.graph_module, str(call.all_input_nodes[0].target))
    specs = {spec.key: spec.value for spec in module.compile_specs}
    named_data = {}
    if store := module.named_data_store_output:
        for entries in (store.pte_data, *store.external_data.values()):
            for key, entry in entries.items():
                named_data[key] = torch.frombuffer(bytearray(store.buffers[entry.buffer_index]), dtype=torch.uint8)
    return Delegate(module.backend_id, bytes(module.processed_bytes), specs), named_data

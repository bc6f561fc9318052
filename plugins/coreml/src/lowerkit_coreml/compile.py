"""From partitions to what ExecuTorch's CoreMLBackend loads."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil.backend.mil.load import load as to_proto
from coremltools.converters.mil.mil import Program
from coremltools.converters.mil.mil.passes.pass_registry import PASS_REGISTRY

from lowerkit.plugin import Compiled, Partition, content_key, share_weights
from lowerkit_coreml import flexibility, package
from lowerkit_coreml.delegate import SHARED_MODELS
from lowerkit_coreml.graph import MilGraph
from lowerkit_coreml.ops import rule
from lowerkit_coreml.options import MACOS, USUAL_TARGET, CoreMLOptions, specification

# The core has simplified the graph already, and the device's compiler fuses it.
_PASSES = ["const_elimination", "add_conv_transpose_output_shape", "dead_code_elimination"]
_MULTIFUNCTION = 18


def compile_partitions(
    partitions: Mapping[str, Sequence[Partition]], options: CoreMLOptions, runtime: tuple[int, int]
) -> dict[str, list[Compiled]]:
    """Compile the partitions of all methods.

    The runtime finds a function by its method's name, so one model can hold the nth partition of each method. A
    method of another name could not load that model, so linked partitions each get their own.
    """
    compiled: dict[str, list[Compiled]] = {method: [] for method in partitions}
    can_share = options.newest_target >= _MULTIFUNCTION and runtime >= SHARED_MODELS
    for row in zip_longest(*partitions.values()):
        nth = {method: partition for method, partition in zip(partitions, row, strict=True) if partition}
        together = can_share and not any(one.linked_from for one in nth.values()) and share_weights(list(nth.values()))
        for group in [nth] if together else [{method: partition} for method, partition in nth.items()]:
            for method, one in _compile(group, options).items():
                compiled[method].append(one)
    return compiled


def _compile(partitions: Mapping[str, Partition], options: CoreMLOptions) -> dict[str, Compiled]:
    is_multifunction = len(partitions) > 1
    names = {method: f"function{index}" if is_multifunction else "main" for index, method in enumerate(partitions)}
    shapes = {method: flexibility.enumerate_shapes(partition, options) for method, partition in partitions.items()}
    needed = max(flexibility.needed_target(enumeration, options) for enumeration in shapes.values())
    target, graphs = _build_functions(list(partitions.values()), options, needed)
    program = Program()
    for (method, partition), graph in zip(partitions.items(), graphs, strict=True):
        program.add_function(names[method], graph.function)
        graph.function.set_input_types(tuple(flexibility.input_types(partition, shapes[method])))
    program.default_function_name, program.export_as_multifunction = next(iter(names.values())), is_multifunction
    for name in _PASSES:
        PASS_REGISTRY[f"common::{name}"](program)
    for graph in graphs:
        for op in graph.function.find_ops(op_type="const"):
            if np.size(op.val.val) > 1 and isinstance(data := op.val.val, np.ndarray):  # Equal weights are stored once.
                op.weight_id = f"{data.dtype} {data.dtype.metadata} {data.shape} {content_key(torch.from_numpy(data))}"
    with tempfile.TemporaryDirectory() as folder:
        model = to_proto(program, folder, specification_version=specification(target), convert_to="mlprogram")
        weights = b"".join(path.read_bytes() for path in Path(folder).iterdir())
    descriptions = {function.name: function for function in model.description.functions}
    for method, name in names.items():
        flexibility.write_shapes(descriptions[name] if is_multifunction else model.description, shapes[method])

    signatures = {
        method: {"inputNames": list(graph.function.inputs), "outputNames": [var.name for var in graph.function.outputs]}
        for method, graph in zip(partitions, graphs, strict=True)
    }
    metadata = {"methods": signatures} if is_multifunction else next(iter(signatures.values()))
    key, blob = package.write(model.SerializeToString(deterministic=True), weights, metadata)
    shared: dict[str, Any] = {
        "compile_specs": {
            "compute_units": options.compute_units.encode(),
            "min_deployment_target": str(specification(target)).encode(),
            "model_compute_precision": options.precision.encode(),
            "model_type": b"model",
        },
        "computes_in": torch.float16 if options.precision == "float16" else None,
        "weight_bytes": len(weights),
        "requirements": [f"Core ML needs iOS {target} or macOS {MACOS[target]}."],
        "notes": [
            *(note for graph in graphs for note in graph.notes),
            *(
                note
                for partition in partitions.values()
                for note in flexibility.neural_engine_notes(partition, options)
            ),
        ],
        "named_data": {key: torch.frombuffer(bytearray(blob), dtype=torch.uint8)} if is_multifunction else {},
    }
    references = {method: {"version": 1, "key": key, "functionName": name} for method, name in names.items()}
    return {
        method: Compiled(package.REFERENCE + json.dumps(reference).encode() if is_multifunction else blob, **shared)
        for method, reference in references.items()
    }


def _build_functions(
    partitions: Sequence[Partition], options: CoreMLOptions, needed: int
) -> tuple[int, list[MilGraph]]:
    """Return the version of iOS to write for, which is at least `needed`, and the partitions' graphs for it."""

    def build_for(target: int) -> list[MilGraph]:
        graphs = [MilGraph(options.precision, target) for _ in partitions]
        for partition, graph in zip(partitions, graphs, strict=True):
            rule.emit(partition, graph)
        return graphs

    graphs = build_for(options.newest_target)
    if options.minimum_deployment_target or len(graphs) > 1 or max(needed, graphs[0].needed) > USUAL_TARGET:
        return options.newest_target, graphs
    return USUAL_TARGET, build_for(USUAL_TARGET)

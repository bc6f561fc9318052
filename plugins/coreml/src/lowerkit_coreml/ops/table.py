"""The table that the rules register in. A rule returns MIL variables, which coremltools has type-checked."""

from collections.abc import Callable
from typing import Any

import torch
from coremltools.converters.mil import Builder as mb
from torch.fx import Node

from lowerkit.plugin import (
    QUANTIZE,
    Partition,
    Rules,
    TensorType,
    arguments,
    constant,
    dynamic_dims,
    example,
    refuse,
    require,
    tensor_types,
)
from lowerkit_coreml.graph import MilGraph, MilValue, Var, fits_float16, type_name
from lowerkit_coreml.movement import reshape

aten = torch.ops.aten
# These arguments need not fit in float16: they are no operands, or their rules look after them.
_SETTINGS = ("eps", "dim", "end", "start", "size", "attn_mask", "running_var", "momentum", "threshold")


class _MilRules(Rules[MilValue]):
    def emit(self, partition: Partition, builder: Any) -> list[MilValue]:
        with builder.building(partition):
            results = super().emit(partition, builder)
            builder.set_outputs(results)
        return results

    def around_rule(self, node: Node, builder: Any, run: Callable[[], Any]) -> Any:
        given = [
            constant(x) if isinstance(x, Node) else x for name, x in arguments(node).items() if name not in _SETTINGS
        ]
        narrow = node not in builder.in_float32 and all(map(fits_float16, given))
        builder.float = builder.usual_float if narrow else "fp32"
        wanted = tensor_types(node)
        builder.check(wanted[0].shape)
        if node.target is not QUANTIZE:
            builder.type_for(wanted[0].dtype)
        try:
            result = run()
            if isinstance(result, list | tuple):
                return [
                    None if var is None else _value(builder, var, like)
                    for var, like in zip(result, wanted, strict=True)
                ]
            return _value(builder, result, wanted[0])
        except (ValueError, TypeError, NotImplementedError) as error:
            refuse(f"Core ML rejects it: {' '.join(str(error).split())[:200]}")


def _value(graph: MilGraph, var: Var, wanted: TensorType) -> MilValue:
    if not wanted.rank and var.shape != (1,):
        var = mb.reshape(x=var, shape=[1])
    pairs = zip(var.shape, wanted.shape or (1,), strict=False)
    fits = var.rank == max(wanted.rank, 1) and all(not isinstance(a, int) or a == example(b) for a, b in pairs)
    require(fits, f"its result would have shape {list(var.shape)}, where PyTorch's has {list(wanted.shape)}")
    # Core ML's inference can lose a size that is fixed. The ops that follow would have data-dependent shapes.
    lost = any(isinstance(b, int) and not isinstance(a, int) for a, b in zip(var.shape, wanted.shape, strict=False))
    if lost and dynamic_dims(wanted.shape) <= 1:
        var = reshape(graph, var, wanted.shape)
    if wanted.dtype != torch.int8 and not (wanted.dtype.is_floating_point and type_name(var).startswith("fp")):
        var = graph.cast(var, graph.type_for(wanted.dtype))
    return graph.value(var, wanted)


rule: Rules[MilValue] = _MilRules(MilGraph)

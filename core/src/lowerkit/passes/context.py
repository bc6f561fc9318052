"""What every pass is given beside the method that it rewrites."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from lowerkit.backends.backend import Backend
from lowerkit.ir import MethodGraph, OpId
from lowerkit.ir.dims import Dims
from lowerkit.ir.patterns import Patterns
from lowerkit.targets.releases import Release
from lowerkit.upstream.pytorch import Op


@dataclass
class PassContext:
    """The facts about one method that are not in its graph, and what the passes have to tell later stages."""

    # The method as it was exported, whose fake tensors still have PyTorch's strides.
    exported: MethodGraph
    dims: Dims
    # These are in the user's order of preference.
    backends: Sequence[Backend]
    # The ops that a backend asked to keep whole, and may.
    preserved: Collection[object]
    is_quantizing: bool
    # The oldest release of ExecuTorch that must run the method.
    runtime: Release
    # Sentences for the report.
    notes: list[str] = field(default_factory=list)
    # These go to the report too, and the user is warned of them.
    warnings: list[str] = field(default_factory=list)
    # These are the example inputs, flat.
    example: Sequence[Any] = ()
    # The user has given these functions for these ops.
    decompositions: Mapping[Op, Callable[..., Any]] = field(default_factory=dict)
    # These ops are to be quantized in a mode that takes only matrix products.
    wanted_as_products: Collection[OpId] = ()
    # The user has singled out the ops that match one of these, for a backend or for a precision.
    patterns: Sequence[Patterns] = ()
    # For each op that a backend's own pass added, that backend. No earlier one is offered the op.
    added_for: dict[OpId, Backend] = field(default_factory=dict)


# A pass rewrites the method in place, and leaves a graph that keeps the rules in `ir.graph`.
Pass: TypeAlias = Callable[[MethodGraph, PassContext], None]

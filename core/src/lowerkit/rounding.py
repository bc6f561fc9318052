"""How far rounding alone can move a model's outputs.

A sound kernel gives the exact result for slightly different operands. So the graph is run in PyTorch
with the operands of every inexact op nudged by a few units of rounding. A deep or ill-conditioned
model moves a lot, a near tie in an argmax flips, and a wrong op is explained by neither.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir, work
from lowerkit.evaluate import Watcher, evaluate
from lowerkit.probes import Probe
from lowerkit.upstream.pytorch import pytree

# Results that IEEE 754 fixes to the bit, or that involve no rounding.
_EXACT = frozenset(
    "_to_copy abs add amax amin ceil clamp clamp_max clamp_min div eq floor floor_divide fmod ge gt hardtanh isinf "
    "isnan le lt masked_fill maximum minimum mul ne neg relu remainder round rsub sign sub trunc where".split()
)
# Among equal values these may pick any.
_ORDERING = frozenset({"argsort", "kthvalue", "median", "mode", "sort", "topk"})
_SEEDS = (0, 1)


def slack(probes: Sequence[Probe]) -> list[list[torch.Tensor | None]]:
    """For each result of each call, how far each element moved."""
    graphs = {probe.method.name: probe.method.captured for probe in probes}
    exact = replay(probes, graphs)
    moved: list[list[torch.Tensor | None]] = [[None] * len(results) for results in exact]
    # Opposite nudges, so that one of the two tips each near tie.
    for seed, sign in ((seed, sign) for seed in _SEEDS for sign in (1, -1)):
        for row, clean, noisy in zip(moved, exact, replay(probes, graphs, _nudging(seed, sign)), strict=True):
            for index, (a, b) in enumerate(zip(clean, noisy, strict=True)):
                if isinstance(a, torch.Tensor) and a.shape == b.shape:
                    distance = (as_float(a) - as_float(b)).abs().nan_to_num(0, 0, 0)
                    row[index] = distance if (before := row[index]) is None else torch.maximum(before, distance)
    return moved


def replay(
    probes: Sequence[Probe], graphs: Mapping[str, ir.MethodGraph], watcher: Watcher = lambda _node, arguments: arguments
) -> list[list[Any]]:
    """The calls on these graphs of their methods, with results as the runtime gives them."""
    state: dict[str, torch.Tensor] = {}
    return [_run(graphs[probe.method.name], probe.inputs, state, watcher) for probe in probes]


def _run(method: ir.MethodGraph, inputs: Sequence[Any], state: dict[str, torch.Tensor], watcher: Watcher) -> list[Any]:
    given = iter(inputs)
    held = {node.name: ir.state(node) for node in ir.placeholders(method.graph)}
    values = [state.get(one.name, one.start) if one else next(given) for one in held.values()]
    results = evaluate(method.graph, values, watcher)
    writes = [(held[name], value) for name, value in zip(method.written, results, strict=False)]
    state.update({one.name: value for one, value in writes if one})
    return [*(value for one, value in writes if not one), *results[len(writes) :]]


def as_float(tensor: torch.Tensor) -> torch.Tensor:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor if tensor.dtype == torch.float32 else tensor.double()


def _nudging(seed: int, sign: int) -> Watcher:
    generator = torch.Generator().manual_seed(seed)

    def watcher(node: Node, arguments: Any) -> Any:
        def nudged(x: torch.Tensor) -> torch.Tensor:
            if not x.is_floating_point() or not x.numel():
                return x
            # Long sums in float32 err by several units. In half precision one unit is already coarse.
            size = torch.finfo(x.dtype).eps * (8 if x.element_size() > 2 else 1)
            noise = sign * size * torch.randn(x.shape, generator=generator, dtype=as_float(x).dtype)
            reach = x.nan_to_num(0, 0, 0).abs().max() if work.family(node) in _ORDERING else x.nan_to_num(0, 0, 0)
            return (x + noise * reach).to(x.dtype)

        halves = any(x.dtype in (torch.float16, torch.bfloat16) for x in ir.tensors(ir.value(node)))
        # A backend may keep more precision between half-precision ops than PyTorch does.
        exact = work.family(node) in _EXACT and not (halves and work.family(node) in ("add", "div", "mul", "sub"))
        return (
            arguments if exact or work.only_moves_data(node) else pytree.tree_map_only(torch.Tensor, nudged, arguments)
        )

    return watcher

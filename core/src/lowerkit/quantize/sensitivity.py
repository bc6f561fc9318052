"""Estimates what each layer would cost the outputs if it alone were quantized, from one backward pass for them all.

A small error `e` in a layer's result moves the outputs by `J e`. Backpropagating a random probe from the outputs gives
a gradient `g` there, for which the mean of `(g * e)²`, summed over the elements, is the harm of that move. This takes
the elements' errors to be independent, as those of rounding nearly are.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, OpId
from lowerkit.logs import show_progress
from lowerkit.quantize.batches import Batches
from lowerkit.quantize.measures import Measure
from lowerkit.quantize.study import Study
from lowerkit.upstream.pytorch import pytree

# This is given an op's positional arguments and its exact result, and returns the result once the op is quantized.
Simulation: TypeAlias = Callable[[Sequence[Any], Tensor], Tensor]


def estimate_harms(
    study: Study,
    method: MethodGraph,
    batches: Batches,
    measure: Measure,
    simulations: Mapping[OpId, Mapping[str, Simulation]],
) -> dict[tuple[OpId, str], float] | None:
    """Return the harm of each op in each precision, or None if the outputs have no gradient that tells of it."""
    harms: dict[tuple[OpId, str], float] = defaultdict(float)
    arguments_of: dict[Node, Sequence[Any]] = {}

    def watch(node: Node, arguments: Any) -> Any:
        if ir.identity(node) in simulations:
            arguments_of[node] = arguments[0]
        # Autograd cannot keep a tensor that was made in inference mode, as the user's weights may have been.
        return pytree.tree_map_only(Tensor, lambda x: x.clone() if x.is_inference() else x, arguments)

    def add_harms(op_id: OpId, errors: Mapping[str, Tensor], gradient: Tensor | None) -> None:
        if gradient is None:
            return
        for precision, error in errors.items():
            harms[op_id, precision] += float((gradient * error).nan_to_num_(0, 0, 0).square_().sum()) / len(batches)

    def observe(node: Node, result: Any) -> None:
        if node in arguments_of and result.numel():
            op_id, args = ir.identity(node), arguments_of.pop(node)
            with torch.no_grad():
                errors = {precision: run(args, result) - result for precision, run in simulations[op_id].items()}
            result.requires_grad_().register_hook(partial(add_harms, op_id, errors))

    generator = torch.Generator().manual_seed(0)
    runs = study.run_all(method, batches, watch, observe, with_gradients=True)
    with show_progress(runs, "Ranking layers", "batch", len(batches)) as shown:
        for results in shown:
            probes = {x: one for x, one in measure.draw_probes(results, generator).items() if results[x].requires_grad}
            outputs = [results[index] for index in probes]
            try:
                torch.autograd.backward(outputs, [x.to(y.dtype) for x, y in zip(probes.values(), outputs, strict=True)])
            except RuntimeError:  # Not every op has a derivative.
                return None
    return harms if any(harms.values()) else None

"""GPTQ: rounds each matrix so that the errors of a row make up for each other on the calibration data.

That takes the Hessian of the layer's error, which is `x.T @ x` of its activation. Together the Hessians can be as large
as the model, so the layers take turns, a few in each pass over the data. torchao has GPTQ too, but only for the weights
of modules, and in its own formats.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import OpId, op_info
from lowerkit.ir.quantized import QuantizedWeight, int8_scales
from lowerkit.logs import show_progress
from lowerkit.quantize.layers.precisions import list_integer_layers, read_weight
from lowerkit.quantize.layers.weights import LIMITS, Int4Format, count_bits, weight_key
from lowerkit.quantize.plan import QuantizationPlan

# The Hessians of one pass take at most this share of the memory of the float weights.
_SHARE_FOR_HESSIANS = 0.5
# However small the model is, they may take this number of bytes.
_LEAST_BYTES_FOR_HESSIANS = 128 << 20
# A layer with more inputs than this is rounded to the nearest, since its Hessian would take over a gigabyte.
_MOST_INPUTS = 16384
# Fewer rows than this tell too little of an activation.
_FEWEST_ROWS = 32
# The inputs are rounded one by one in blocks of this size, and a block's errors then go to all later inputs at once.
_BLOCK = 64
# This share of the mean is added to the diagonal of the Hessian, so that an input which was always 0 counts too.
_DAMPING = 0.01
# From few rows, inputs seem more alike than they are. So the diagonal also grows by this times inputs per row.
_SHRINKAGE = 0.5


class GptqSolver:
    """Rounds the matrices that multiply one activation, with error compensation.

    A layer's inputs are correlated. So what rounding one weight adds to the result can mostly be taken back by moving
    the weights of that row which are yet to be rounded. The largest inputs go first, since most are left to help them.
    """

    def __init__(self, hessian: Tensor, rows: int) -> None:
        """`hessian` is the sum of `x.T @ x` over this number of rows of the activation.

        Raises:
            RuntimeError: If the Hessian is all 0, or not finite.
        """
        hessian = hessian / hessian.diagonal().mean()
        hessian.diagonal().mul_(1 + _SHRINKAGE * len(hessian) / rows).add_(_DAMPING)
        self._importance = hessian.diagonal().clone()
        self._order = self._importance.argsort(descending=True, stable=True)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian[self._order][:, self._order]))
        factor = torch.linalg.cholesky(inverse, upper=True)
        # Row i says how far each later weight must move back, for each unit by which rounding has lowered weight i.
        self._shares = factor.div_(factor.diagonal().clone().unsqueeze(1))

    def round(self, data: Tensor, channel_dim: int, bits: int, int4: Int4Format) -> QuantizedWeight:
        """Return a matrix whose outputs run along `channel_dim`, in the same form as `round_to_nearest` does."""
        rows = data if channel_dim == 0 else data.T
        scales = int4.choose_scales(rows, self._importance) if bits == 4 else int8_scales(rows, 0)
        groups = (self._order // (rows.shape[1] // scales.shape[1])).tolist()
        # From here on the weights of an input, and the scales of a group, lie side by side.
        weights, steps = rows.T[self._order], scales.T.contiguous()
        integers = torch.empty(weights.shape, dtype=torch.int8)
        for start in range(0, len(weights), _BLOCK):
            end = min(start + _BLOCK, len(weights))
            for place in range(start, end):
                step = steps[groups[place]]
                integers[place] = nearest = (weights[place] / step).round_().clamp_(*LIMITS[bits])
                error = weights[place].addcmul_(nearest, step, value=-1)  # It takes the place of the weight.
                weights[place + 1 : end].addr_(self._shares[place, place + 1 : end], error, alpha=-1)
            weights[end:].addmm_(self._shares[start:end, end:].T, weights[start:end], alpha=-1)
        integers = integers[self._order.argsort()]
        if channel_dim == 0:
            return QuantizedWeight(integers.T.contiguous(), bits, scales)
        return QuantizedWeight(integers, bits, scales.T)


@dataclass
class _SharedInput:
    """The matrices that multiply the same activations."""

    # This has one layer for each matrix.
    layers: list[Node]
    # These layers read each of the activations once. There are several if one matrix has several uses.
    readers: list[Node]
    hessian: Tensor | None = None
    rows: int = 0

    @property
    def inputs(self) -> int:
        data, channel_dim = read_weight(self.layers[0])
        return data.shape[1 - channel_dim]

    def add(self, x: Tensor) -> None:
        rows = x.reshape(-1, self.inputs)
        self.hessian = rows.T @ rows if self.hessian is None else self.hessian.addmm_(rows.T, rows)
        self.rows += len(rows)


def apply_gptq(plan: QuantizationPlan) -> set[OpId]:
    """Put the matrices of the quantized layers in `plan.weights`, and return the layers that had enough data."""
    precisions, weights = plan.precisions, plan.weights
    layers = list_integer_layers(filter(plan.job.uses_data_for, plan.method.ops()), precisions)
    layers = [layer for layer in layers if layer.target in op_info.PRODUCTS_WITH_WEIGHTS]
    groups = [group for group in _group_by_activation(layers) if group.inputs <= _MOST_INPUTS]
    weight_bytes = sum(read_weight(layer)[0].nbytes for group in groups for layer in group.layers)
    done: set[Hashable] = set()
    with show_progress(None, "Rounding weights", "layer", sum(len(group.layers) for group in groups)) as bar:
        for turn in _take_turns(groups, max(_SHARE_FOR_HESSIANS * weight_bytes, _LEAST_BYTES_FOR_HESSIANS)):
            _gather_hessians(plan, turn)
            for group in turn:
                if solver := _make_solver(group):
                    for layer in group.layers:
                        bits = count_bits(precisions[ir.identity(layer)])
                        weights.put(layer, solver.round(*read_weight(layer), bits, weights.int4))
                        done.add(weight_key(layer))
                bar.update(len(group.layers))
    return {ir.identity(layer) for layer in layers if weight_key(layer) in done}


def _group_by_activation(layers: Sequence[Node]) -> list[_SharedInput]:
    uses: dict[Hashable, list[Node]] = defaultdict(list)
    for layer in layers:
        uses[weight_key(layer)].append(layer)
    groups: dict[frozenset[Node], _SharedInput] = {}
    for readers in uses.values():
        activations = frozenset(map(op_info.activation_of, readers))
        groups.setdefault(activations, _SharedInput([], readers)).layers.append(readers[0])
    return list(groups.values())


def _take_turns(groups: Sequence[_SharedInput], most_bytes: float) -> Iterator[list[_SharedInput]]:
    turn: list[_SharedInput] = []
    size = 0
    for group in groups:
        own_size = group.inputs**2 * torch.float32.itemsize
        if turn and size + own_size > most_bytes:
            yield turn
            turn, size = [], 0
        turn.append(group)
        size += own_size
    if turn:
        yield turn


def _gather_hessians(plan: QuantizationPlan, groups: list[_SharedInput]) -> None:
    by_reader: Mapping[OpId, _SharedInput] = {
        ir.identity(reader): group for group in groups for reader in group.readers
    }

    def gather(node: Node, arguments: Any) -> Any:
        if group := by_reader.get(ir.identity(node)):
            group.add(arguments[0][op_info.activation_place(node)])
        return arguments

    plan.observe(plan.job.data.for_rounding, "Measuring activations", gather)


def _make_solver(group: _SharedInput) -> GptqSolver | None:
    """Use up the group's Hessian. There is no solver if the layers got too few rows, or none that are usable."""
    hessian, group.hessian = group.hessian, None
    if hessian is not None and group.rows >= _FEWEST_ROWS:
        with suppress(RuntimeError):
            return GptqSolver(hessian, group.rows)
    return None

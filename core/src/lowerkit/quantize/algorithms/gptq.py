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
from lowerkit.ir import OpId, lazy, op_info
from lowerkit.ir.quantized import QuantizedWeight, int8_scales
from lowerkit.ir.weights import content_key
from lowerkit.logs import show_progress
from lowerkit.quantize.layers.precisions import find_kept_integers, list_integer_layers, read_weight
from lowerkit.quantize.layers.weights import LIMITS, Int4Format, count_bits, keep_on_disk, weight_key
from lowerkit.quantize.plan import QuantizationPlan
from lowerkit.settings import INT4

# The Hessians of one pass take at most this number of bytes together.
_MOST_BYTES_FOR_HESSIANS = 1300 << 20
# A layer with more inputs than this is rounded to the nearest, since its Hessian would take over a gigabyte.
_MOST_INPUTS = 16384
# Fewer rows than this tell too little of an activation.
_FEWEST_ROWS = 32
# The inputs are rounded one by one in blocks of this size, and a block's errors then go to all later inputs at once.
_BLOCK = 64
# The rows of a matrix do not depend on each other, and are rounded in parts of this number of elements.
_PART = 1 << 24
# A Hessian is symmetric, so only its upper half is added up, in strips of this number of rows.
_STRIP = 512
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
        self._importance = hessian.diagonal() / (mean := hessian.diagonal().mean())
        self._importance.mul_(1 + _SHRINKAGE * len(hessian) / rows).add_(_DAMPING)
        self._order = self._importance.argsort(descending=True, stable=True)
        # With the inputs in reverse order, one Cholesky factor gives what GPTQ finds from the Hessian's inverse.
        backwards = self._order.flip(0)
        hessian = hessian[backwards[:, None], backwards].div_(mean)
        hessian.diagonal().copy_(self._importance[backwards])
        factor = torch.linalg.cholesky(hessian, upper=True)
        del hessian
        # Row i says how far weight i must move, for each unit by which each earlier weight has been rounded down.
        self._shares = factor.div_(factor.diagonal().clone().unsqueeze(1)).flip(0, 1).contiguous()

    def round(self, data: Tensor, channel_dim: int, bits: int, int4: Int4Format) -> QuantizedWeight:
        """Return a matrix whose outputs run along `channel_dim`, in the same form as `round_to_nearest` does."""
        rows = data if channel_dim == 0 else data.T
        scales = int4.choose_scales(rows, self._importance) if bits == 4 else int8_scales(rows, 0)
        integers = torch.empty(rows.shape, dtype=torch.int8)
        for part in lazy.list_blocks(rows, _PART):
            integers[part] = self._round_rows(lazy.read_rows(rows, part), scales[part], bits)
        if channel_dim == 0:
            return QuantizedWeight(integers, bits, scales)
        return QuantizedWeight(integers.T.contiguous(), bits, scales.T)

    def _round_rows(self, rows: Tensor, scales: Tensor, bits: int) -> Tensor:
        groups = (self._order // (rows.shape[1] // scales.shape[1])).tolist()
        # From here on the weights of an input, and the scales of a group, lie side by side.
        errors, steps = rows.T[self._order].contiguous(), scales.T.contiguous()
        integers = torch.empty(errors.shape, dtype=torch.int8)
        for start in range(0, len(errors), _BLOCK):
            block = slice(start, start + _BLOCK)
            # Up to `start`, each weight has been replaced by what rounding took off it.
            targets = torch.addmm(errors[block], self._shares[block, :start], errors[:start])
            for place, target in enumerate(targets, start):
                step = steps[groups[place]]
                target.addmv_(errors[start:place].T, self._shares[place, start:place])
                integers[place] = nearest = target.div_(step).round_().clamp_(*LIMITS[bits])
                errors[place].addcmul_(nearest, step, value=-1)
        return integers[self._order.argsort()].T


@dataclass
class _SharedInput:
    """The matrices that multiply the same activations."""

    # This has one layer for each matrix.
    layers: list[Node]
    # These layers read each of the activations once. There are several if one matrix has several uses.
    readers: list[Node]
    upper_half: Tensor | None = None
    rows: int = 0

    @property
    def inputs(self) -> int:
        data, channel_dim = read_weight(self.layers[0])
        return data.shape[1 - channel_dim]

    def add(self, x: Tensor) -> None:
        rows = x.reshape(-1, self.inputs)
        if self.upper_half is None:
            self.upper_half = rows.new_zeros(self.inputs, self.inputs)
        for start in range(0, self.inputs, _STRIP):
            strip = slice(start, start + _STRIP)
            self.upper_half[strip, start:].addmm_(rows[:, strip].T, rows[:, start:])
        self.rows += len(rows)

    def take_hessian(self) -> Tensor | None:
        """Return the whole Hessian if any rows were added, and forget it."""
        hessian, self.upper_half = self.upper_half, None
        if hessian is None:
            return None
        for end in range(_STRIP, self.inputs, _STRIP):
            hessian[end:, end - _STRIP : end] = hessian[end - _STRIP : end, end:].T
        return hessian


def apply_gptq(plan: QuantizationPlan) -> set[OpId]:
    """Put the matrices of the quantized layers in `plan.weights`, and return the layers that had enough data."""
    layers = list_integer_layers(filter(plan.job.uses_data_for, plan.method.ops()), plan.precisions)
    layers = [layer for layer in layers if layer.target in op_info.PRODUCTS_WITH_WEIGHTS and not _is_kept(plan, layer)]
    groups = [group for group in _group_by_activation(layers) if group.inputs <= _MOST_INPUTS]
    rounder = _Rounder(plan)
    with show_progress(None, "Rounding weights", "layer", sum(len(group.layers) for group in groups)) as bar:
        for group in groups:
            group.layers = [layer for layer in group.layers if not rounder.read_from_cache(layer)]
        bar.update(len(rounder.done))
        for turn in _take_turns([group for group in groups if group.layers], _MOST_BYTES_FOR_HESSIANS):
            _gather_hessians(plan, turn)
            for group in turn:
                if solver := _make_solver(group):
                    for layer in group.layers:
                        rounder.round(layer, solver)
                del solver  # It is as large as the Hessian, and would live on beside the next one.
                bar.update(len(group.layers))
    return {ir.identity(layer) for layer in layers if weight_key(layer) in rounder.done}


def _is_kept(plan: QuantizationPlan, layer: Node) -> bool:
    return plan.layers[ir.identity(layer)].precision == INT4 and find_kept_integers(layer) is not None


class _Rounder:
    """Puts rounded weights in the plan, and each in the cache as soon as it is finished.

    Attributes:
        done: The `weight_key` of each of them.
    """

    def __init__(self, plan: QuantizationPlan) -> None:
        self._plan, self._cache = plan, plan.job.cache
        self._names: dict[Node, object] = {}
        self.done: set[Hashable] = set()

    def read_from_cache(self, layer: Node) -> bool:
        """Return whether an earlier lowering has rounded the layer's weight."""
        if self._cache:
            data, channel_dim = read_weight(layer)
            int4 = self._plan.weights.int4
            self._names[layer] = ir.identity(layer), content_key(data), channel_dim, self._count_bits(layer), int4
        if fields := self._cache.read("GPTQ", self._names.get(layer)):
            self._put(layer, QuantizedWeight(**fields))
        return bool(fields)

    def round(self, layer: Node, solver: GptqSolver) -> None:
        rounded = solver.round(*read_weight(layer), self._count_bits(layer), self._plan.weights.int4)
        self._cache.write(vars(rounded), "GPTQ", self._names.get(layer))
        self._put(layer, keep_on_disk(rounded))

    def _count_bits(self, layer: Node) -> int:
        return count_bits(self._plan.layers[ir.identity(layer)].precision)

    def _put(self, layer: Node, rounded: QuantizedWeight) -> None:
        self._plan.weights.put(layer, rounded)
        self.done.add(weight_key(layer))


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

    plan.watch(by_reader, plan.job.data.for_rounding, "Measuring activations", gather)


def _make_solver(group: _SharedInput) -> GptqSolver | None:
    """Use up the group's Hessian. There is no solver if the layers got too few rows, or none that are usable."""
    hessian = group.take_hessian()
    if hessian is not None and group.rows >= _FEWEST_ROWS:
        with suppress(RuntimeError):
            return GptqSolver(hessian, group.rows)
    return None

"""Rounds the weights of a method so that they lose least on the calibration data.

A matrix is rounded with error compensation, for which it takes the second moments of its layer's activation. Together
those can be as large as the model, so the layers take turns, a few in each pass over the data. Any other weight is
rounded to the nearest, and the mean of its error goes into the layer's bias.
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
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.logs import show_progress
from lowerkit.quantize.batches import Batches
from lowerkit.quantize.layers import Precisions, list_integer_layers
from lowerkit.quantize.round_weights import Compensator
from lowerkit.quantize.study import Study
from lowerkit.quantize.weights import RoundedWeights, count_bits, read_weight, weight_key
from lowerkit.settings import INT8

aten = torch.ops.aten
# The moments of one pass take at most this share of the memory of the float weights, or else the least number of bytes.
_SHARE_FOR_MOMENTS, _LEAST_BYTES_FOR_MOMENTS = 0.5, 128 << 20
# A layer with more inputs than this is rounded to the nearest, since its moments would take over a gigabyte.
_MOST_INPUTS = 16384
# Fewer rows than this tell too little of an activation.
_FEWEST_ROWS = 32


@dataclass
class _Group:
    """The matrices that multiply the same activations."""

    # This has one layer for each matrix.
    layers: list[Node]
    # These layers read each of the activations once. There are several if one matrix has several uses.
    readers: list[Node]
    moments: Tensor | None = None
    rows: int = 0

    @property
    def inputs(self) -> int:
        data, channel_dim = read_weight(self.layers[0])
        return data.shape[1 - channel_dim]

    def add(self, x: Tensor) -> None:
        rows = x.reshape(-1, self.inputs)
        self.moments = rows.T @ rows if self.moments is None else self.moments.addmm_(rows.T, rows)
        self.rows += len(rows)


def compensate(
    study: Study, method: MethodGraph, batches: Batches, precisions: Precisions, weights: RoundedWeights
) -> set[OpId]:
    """Put the matrices of the quantized layers in `weights`, and return the layers that there was enough data for."""
    layers = [x for x in list_integer_layers(method.ops(), precisions) if x.target in op_info.PRODUCTS_WITH_WEIGHTS]
    groups = [group for group in _group_by_activation(layers) if group.inputs <= _MOST_INPUTS]
    weight_bytes = sum(read_weight(layer)[0].nbytes for group in groups for layer in group.layers)
    done: set[Hashable] = set()
    with show_progress(None, "Rounding weights", "layer", sum(len(group.layers) for group in groups)) as bar:
        for turn in _take_turns(groups, max(_SHARE_FOR_MOMENTS * weight_bytes, _LEAST_BYTES_FOR_MOMENTS)):
            _gather_moments(study, method, batches, turn)
            for group in turn:
                if compensator := _make_compensator(group):
                    for layer in group.layers:
                        bits = count_bits(precisions[ir.identity(layer)])
                        weights.put(layer, compensator.round(*read_weight(layer), bits, weights.group_size))
                        done.add(weight_key(layer))
                bar.update(len(group.layers))
    return {ir.identity(layer) for layer in layers if weight_key(layer) in done}


def correct_biases(
    study: Study, method: MethodGraph, batches: Batches, precisions: Precisions, weights: RoundedWeights
) -> None:
    """Find the `bias_corrections` of the convolutions, whose weights are rounded with no compensation."""
    layers = {
        ir.identity(x) for x in list_integer_layers(method.ops(), precisions) if x.target is aten.convolution.default
    }
    # A convolution is linear, so for each shape it is enough to run it on the sum of its inputs.
    sums: dict[tuple[OpId, torch.Size], tuple[Tensor, int]] = {}
    nodes: dict[OpId, Node] = {}

    def add_to_sums(node: Node, arguments: Any) -> Any:
        if (op_id := ir.identity(node)) in layers and (x := arguments[0][0]).numel():
            total, count = sums.get((op_id, x.shape[1:]), (0, 0))
            sums[op_id, x.shape[1:]], nodes[op_id] = (x.sum(0, keepdim=True) + total, count + len(x)), node
        return arguments

    if layers:
        study.watch(method, batches, "Correcting biases", add_to_sums)
    shortfalls: dict[OpId, list[tuple[Tensor, int]]] = defaultdict(list)
    for (op_id, _), (total, count) in sums.items():
        layer = nodes[op_id]
        error = read_weight(layer)[0] - weights.get(layer, INT8).dequantize()
        y = aten.convolution(total, error, None, *list(ir.arguments(layer).values())[3:])[0].flatten(1)
        shortfalls[op_id].append((y.sum(1), count * y.shape[1]))
    for op_id, by_shape in shortfalls.items():
        rows = sum(count for _, count in by_shape)
        mean = torch.stack([total for total, _ in by_shape]).sum(0) / rows
        if rows >= _FEWEST_ROWS and mean.isfinite().all():
            weights.bias_corrections[op_id] = mean


def _group_by_activation(layers: Sequence[Node]) -> list[_Group]:
    uses: dict[Hashable, list[Node]] = defaultdict(list)
    for layer in layers:
        uses[weight_key(layer)].append(layer)
    groups: dict[frozenset[Node], _Group] = {}
    for readers in uses.values():
        activations = frozenset(map(op_info.activation_of, readers))
        groups.setdefault(activations, _Group([], readers)).layers.append(readers[0])
    return list(groups.values())


def _take_turns(groups: Sequence[_Group], most_bytes: float) -> Iterator[list[_Group]]:
    turn: list[_Group] = []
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


def _gather_moments(study: Study, method: MethodGraph, batches: Batches, groups: list[_Group]) -> None:
    by_reader: Mapping[OpId, _Group] = {ir.identity(reader): group for group in groups for reader in group.readers}

    def gather(node: Node, arguments: Any) -> Any:
        if group := by_reader.get(ir.identity(node)):
            group.add(arguments[0][op_info.activation_place(node)])
        return arguments

    study.watch(method, batches, "Measuring activations", gather)


def _make_compensator(group: _Group) -> Compensator | None:
    """Use up the group's moments. There is no compensator if the layers got too few rows, or none that are usable."""
    moments, group.moments = group.moments, None
    if moments is not None and group.rows >= _FEWEST_ROWS:
        with suppress(RuntimeError):
            return Compensator(moments, group.rows)
    return None

"""Keeps each weight of a method as it was rounded, however many layers or copies of the method use it."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.ir.quantized import QuantizedWeight, int8_scales, round_to_int8
from lowerkit.ir.weights import list_weights, memory
from lowerkit.quantize.layers.precisions import Precisions
from lowerkit.quantize.layers.rounding import Int4Format, round_to_nearest
from lowerkit.settings import INT4, INTEGER_MODES


@dataclass
class RoundedWeights:
    """The integers of each weight. One for which none were put here is rounded to the nearest when it is needed."""

    int4: Int4Format
    # For a layer in 8 bits, this is the mean by which its rounded weight falls short in each channel of its result.
    bias_corrections: dict[OpId, Tensor] = field(default_factory=dict)
    _rounded: dict[Hashable, QuantizedWeight] = field(default_factory=dict)

    def put(self, layer: Node, rounded: QuantizedWeight) -> None:
        self._rounded[weight_key(layer), rounded.bits] = rounded

    def get(self, layer: Node, precision: str, least_scale: float = 0.0) -> QuantizedWeight:
        """Return the layer's weight in this precision, with no scale below `least_scale`."""
        data, channel_dim = read_weight(layer)
        key: Hashable = (weight_key(layer), count_bits(precision))
        if key not in self._rounded:
            self._rounded[key] = round_to_nearest(data, channel_dim, count_bits(precision), self.int4)
        if self._rounded[key].scales.min() < least_scale:
            key = (key, least_scale)
            if key not in self._rounded:
                self._rounded[key] = round_to_int8(data, int8_scales(data, channel_dim, least_scale))
        return self._rounded[key]


def find_spare_weights(smoothed: MethodGraph, original: MethodGraph, precisions: Precisions) -> set[Hashable]:
    """Return the memory of each scaled copy that smoothing has made of a weight, if it is rounded in only one way."""
    bits: dict[Hashable, set[int | None]] = defaultdict(set)
    for op in smoothed.ops():
        is_rounded = precisions.get(ir.identity(op)) in INTEGER_MODES
        for data in list_weights(op):
            bits[memory(data)].add(count_bits(precisions[ir.identity(op)]) if is_rounded else None)
    older = {memory(data) for op in original.ops() for data in list_weights(op)}
    return {key for key, of_readers in bits.items() if key not in older and of_readers in ({4}, {8})}


def count_bits(precision: str) -> int:
    """Return the bits of a weight in one of the integer modes."""
    return 4 if precision == INT4 else 8


def read_weight(layer: Node) -> tuple[Tensor, int]:
    """Return the weight of a layer that has one, and the dim along which its outputs run."""
    weight = op_info.weight_of(layer)
    assert weight
    return ir.constant_data(weight.node), weight.channel_dim


def weight_key(layer: Node) -> Hashable:
    """Return a key that is the same for the layers which use one weight in the same way."""
    data, channel_dim = read_weight(layer)
    return memory(data), data.shape, data.stride(), channel_dim

"""Bias correction: adds to a convolution's bias the mean by which rounding its weight moves each of its outputs."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import OpId
from lowerkit.quantize.layers.precisions import list_integer_layers, read_weight
from lowerkit.quantize.plan import QuantizationPlan
from lowerkit.settings import INT8

aten = torch.ops.aten
# A mean of fewer values than this is mostly chance.
_FEWEST_ROWS = 32


def correct_biases(plan: QuantizationPlan) -> None:
    """Find the `bias_corrections` of the convolutions. A matrix product needs none, since it has GPTQ."""
    quantized, weights = list_integer_layers(plan.method.ops(), plan.precisions), plan.weights
    layers = {ir.identity(layer): layer for layer in quantized if layer.target is aten.convolution.default}
    # A convolution is linear, so for each shape it is enough to run it on the sum of its inputs.
    sums: dict[tuple[OpId, torch.Size], tuple[Tensor, int]] = {}

    def add_to_sums(node: Node, arguments: Any) -> Any:
        if (op_id := ir.identity(node)) in layers and (x := arguments[0][0]).numel():
            total, count = sums.get((op_id, x.shape[1:]), (0, 0))
            sums[op_id, x.shape[1:]] = x.sum(0, keepdim=True) + total, count + len(x)
        return arguments

    if layers:
        plan.observe(plan.job.data.for_rounding, "Correcting biases", add_to_sums)
    shortfalls: dict[OpId, list[tuple[Tensor, int]]] = defaultdict(list)
    for (op_id, _), (total, count) in sums.items():
        layer = layers[op_id]
        error = read_weight(layer)[0] - weights.get(layer, INT8).dequantize()
        y = aten.convolution(total, error, None, *list(ir.arguments(layer).values())[3:])[0].flatten(1)
        shortfalls[op_id].append((y.sum(1), count * y.shape[1]))
    for op_id, by_shape in shortfalls.items():
        rows = sum(count for _, count in by_shape)
        mean = torch.stack([total for total, _ in by_shape]).sum(0) / rows
        if rows >= _FEWEST_ROWS and mean.isfinite().all():
            weights.bias_corrections[op_id] = mean

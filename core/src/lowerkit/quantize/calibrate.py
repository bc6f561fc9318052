"""Runs the float model on the calibration data, and finds the range of each tensor that may be quantized."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.float16.operands import LAYERS
from lowerkit.ir import OpId, op_info
from lowerkit.logs import quiet
from lowerkit.quantize.batches import Batches
from lowerkit.quantize.regions import LEAST_MASK_FILL
from lowerkit.quantize.study import Study

with quiet():
    from torchao.quantization.pt2e.observer import HistogramObserver

# With fewer values than this a histogram cannot tell an outlier from the range.
_ENOUGH_FOR_A_HISTOGRAM = 4096
# For want of values, a range is widened by at most this factor.
_MOST_HEADROOM = 1.5


class Ranges:
    """The values that calibration saw in each tensor. Nodes are known by their ids, which hold in every copy."""

    def __init__(self, headroom: Mapping[OpId, float] | None = None, *, may_clip: bool = True) -> None:
        """A tensor in `headroom` is never clipped, and its range is so many times what was seen.

        Unless that is None, any other tensor of which few values were seen gets some room too.
        """
        self._headroom, self._may_clip = headroom, may_clip
        self._extremes: dict[OpId, tuple[float, float]] = {}
        self._histograms: dict[OpId, Any] = {}
        self._counts: Counter[OpId] = Counter()
        self._not_finite: set[OpId] = set()
        self._chosen: dict[OpId, tuple[float, float]] = {}

    def observe(self, node: Node, x: torch.Tensor) -> None:
        """Take note of the node's result on one batch."""
        key = ir.identity(node)
        if not x.numel():
            return
        if (that_matters := op_info.range_that_matters(node)) != (-math.inf, math.inf):
            x = x.clamp(*that_matters)
        low, high = map(float, x.aminmax())
        if not (math.isfinite(low) and math.isfinite(high)):
            self._not_finite.add(key)
            return
        lowest, highest = self._extremes.get(key, (low, high))
        self._extremes[key] = min(low, lowest), max(high, highest)
        self._counts[key] += x.numel()
        if self._may_clip and key not in (self._headroom or ()):
            if key not in self._histograms:
                self._histograms[key] = HistogramObserver(dtype=torch.int8, quant_min=-128, quant_max=127, eps=2**-40)
            self._histograms[key](x)

    def why_missing(self, node: Node) -> str | None:
        """Return why the node's result has no range that int8 could cover, if it has none."""
        if ir.identity(node) in self._not_finite:
            return "a tensor held NaN or infinity in calibration"
        if ir.identity(node) not in self._extremes:
            return "calibration never reached it"
        low, high = self._extremes[ir.identity(node)]
        if low <= -LEAST_MASK_FILL and abs(high) < low / -100:
            return "a tensor holds the large negative values of a mask"
        return None

    def of(self, node: Node) -> tuple[float, float]:
        """Return the range that loses least, which may clip outliers."""
        key = ir.identity(node)
        if key not in self._chosen:
            low, high = (extreme * self._find_headroom(key) for extreme in self._extremes[key])
            # An integer kernel applies a ReLU6 for free only if the range ends where that does.
            least, most = op_info.bounds_of(node)
            low, high = max(low, min(least, 0)), min(high, max(most, 0))
            if key in self._histograms and self._counts[key] >= _ENOUGH_FOR_A_HISTOGRAM and low < high:
                scale, zero_point = map(float, self._histograms[key].calculate_qparams())
                low, high = (-128 - zero_point) * scale, (127 - zero_point) * scale
            self._chosen[key] = low, high
        return self._chosen[key]

    def _find_headroom(self, key: OpId) -> float:
        """Later inputs will go beyond the few values of a classifier's logits, and clipping them would cost most."""
        if self._headroom is None:
            return 1
        for_few_values = min(1 + 3 / math.sqrt(self._counts[key]), _MOST_HEADROOM)
        return self._headroom.get(key, 1 if self._counts[key] >= _ENOUGH_FOR_A_HISTOGRAM else for_few_values)


def calibrate(
    study: Study,
    method: ir.MethodGraph,
    batches: Batches,
    observed: Collection[OpId],
    headroom: Mapping[OpId, float] | None,
) -> Ranges:
    """Return the ranges of the `observed` tensors over all the batches."""
    ranges = Ranges(headroom)

    def observe(node: Node, result: Any) -> None:
        if ir.identity(node) in observed:
            ranges.observe(node, result)

    for place, inputs in zip(batches.places, batches, strict=True):
        for node, x in zip(method.inputs, inputs, strict=True):
            if ir.identity(node) in observed and x.isneginf().any():
                raise LowerkitError(f"calibration batch {place} is not finite: {node.name!r} holds infinity")
    study.watch(method, batches, "Calibrating", observe=observe)
    return ranges


def require_finite_layers(study: Study, method: ir.MethodGraph, batches: Batches) -> None:
    """Refuse data whose NaN or infinity reaches a layer. A model may replace it first, as it does a missing value."""
    holders = {
        place: slot.name
        for place, inputs in zip(batches.places, batches, strict=True)
        for slot, x in zip(study.signature.inputs, inputs, strict=True)
        # -inf has a use in any model, as a mask.
        if isinstance(x, torch.Tensor) and x.is_floating_point() and not (x < torch.inf).all()
    }
    if not holders:
        return
    reached: list[Node] = []

    def observe(node: Node, result: Any) -> None:
        if op_info.family(node) in LAYERS and not all(x.isfinite().all() for x in ir.tensors(result)):
            reached.append(node)

    for place, _ in zip(batches.places, study.run_all(method, batches, observe=observe), strict=True):
        if reached and place in holders:
            raise LowerkitError(
                f"calibration batch {place} is not finite: {holders[place]!r} holds NaN or infinity, which reaches "
                f"{ir.describe(reached[0])}"
            )
        reached.clear()

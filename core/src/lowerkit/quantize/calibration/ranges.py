"""Observes the range of each tensor that a static mode may quantize."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import OpId, op_info
from lowerkit.logs import quiet

with quiet():
    from torchao.quantization.pt2e.observer import HistogramObserver

# A mask fills the places that it hides with a value at least this large, such as -1e4, -1e9 or the dtype's least.
LEAST_MASK_FILL = 9e3
# With fewer values than this a histogram cannot tell an outlier from the range.
_ENOUGH_FOR_A_HISTOGRAM = 4096
# For want of values, a range is widened by at most this factor.
_MOST_HEADROOM = 1.5
# A range for int16 is widened by this factor. That costs one of its 16 bits, while clipping one later value costs more.
_HEADROOM_OF_INT16 = 2


class Ranges:
    """The values that calibration saw in each tensor. Nodes are known by their ids, which hold in every copy."""

    def __init__(
        self, observed: Collection[OpId] = (), headroom: Mapping[OpId, float] | None = None, *, may_clip: bool = True
    ) -> None:
        """A tensor in `headroom` is never clipped, and its range is what was seen times that factor.

        Unless that is None, any other tensor of which few values were seen gets some room too.
        """
        self._observed, self._headroom, self._may_clip = observed, headroom, may_clip
        self._extremes: dict[OpId, tuple[float, float]] = {}
        self._histograms: dict[OpId, Any] = {}
        self._counts: Counter[OpId] = Counter()
        self._not_finite: set[OpId] = set()
        self._chosen: dict[OpId, tuple[float, float]] = {}

    def observe(self, node: Node, x: Any) -> None:
        """Take note of the node's result on one batch, if it is one of those observed."""
        key = ir.identity(node)
        if key not in self._observed or not x.numel():
            return
        if (that_matters := op_info.range_that_matters(node)) != (-math.inf, math.inf):
            x = x.clamp(*that_matters)
        low, high = map(float, x.aminmax())
        if not (math.isfinite(low) and math.isfinite(high)):
            self._not_finite.add(key)
            return
        if key not in self._extremes and self._may_clip and key not in (self._headroom or ()) and _may_clip(node):
            self._histograms[key] = HistogramObserver(dtype=torch.int8, quant_min=-128, quant_max=127, eps=2**-40)
        lowest, highest = self._extremes.get(key, (low, high))
        self._extremes[key] = min(low, lowest), max(high, highest)
        self._counts[key] += x.numel()
        if key in self._histograms:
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

    def of(self, node: Node, dtype: torch.dtype = torch.int8) -> tuple[float, float]:
        """Return the range that loses least in this dtype. That of int8 may clip outliers."""
        key = ir.identity(node)
        if op_info.widens_bytes(node) and self._extremes[key][1] > 127:  # These are pixels, and not a mask.
            return 0, 255  # With this range, both dtypes hold each of them exactly.
        if dtype == torch.int16:
            return self._widen(node, _HEADROOM_OF_INT16)
        if key not in self._chosen:
            low, high = self._widen(node, self._find_headroom(key))
            if key in self._histograms and self._counts[key] >= _ENOUGH_FOR_A_HISTOGRAM and low < high:
                scale, zero_point = map(float, self._histograms[key].calculate_qparams())
                low, high = (-128 - zero_point) * scale, (127 - zero_point) * scale
            self._chosen[key] = low, high
        return self._chosen[key]

    def _widen(self, node: Node, factor: float) -> tuple[float, float]:
        low, high = (extreme * factor for extreme in self._extremes[ir.identity(node)])
        # An integer kernel applies a ReLU6 for free only if the range ends where that does.
        least, most = op_info.bounds_of(node)
        return max(low, min(least, 0)), min(high, max(most, 0))

    def _find_headroom(self, key: OpId) -> float:
        """Later inputs will go beyond the few values of a classifier's logits, and clipping them would cost most."""
        if self._headroom is None:
            return 1
        for_few_values = min(1 + 3 / math.sqrt(self._counts[key]), _MOST_HEADROOM)
        return self._headroom.get(key, 1 if self._counts[key] >= _ENOUGH_FOR_A_HISTOGRAM else for_few_values)


def _may_clip(tensor: Node) -> bool:
    """Of a detector's candidates so few are objects that a histogram would take their logits and boxes for outliers."""
    return not op_info.holds_logits(tensor) and leads_to_a_layer(tensor)


def leads_to_a_layer(tensor: Node) -> bool:
    """Return whether some layer with learnt weights computes with the tensor's values, directly or not.

    Choosing among boxes does not count, as where a detector's second stage gets the proposals of its first.
    """
    seen, waiting = set(), list(tensor.users)
    while waiting:
        node = waiting.pop()
        if node in seen or node.op == "output" or ir.has_mark(node, ir.Mark.EXACT):
            continue
        seen.add(node)
        if node.target in op_info.WEIGHTED and op_info.weight_of(node) and not op_info.averages_a_softmax(node):
            return True
        if any(result.is_floating_point() for result in ir.tensors(ir.value(node))):
            waiting += node.users
    return False

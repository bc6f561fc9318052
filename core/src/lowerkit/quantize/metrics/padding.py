"""Finds the input that tells which rows of a result are padding.

Token types and other flags have zeros and ones too, and some masks have ones for padding. To take one of those for a
padding mask would leave real rows unjudged. So an input that is not declared must prove itself in the float model.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph
from lowerkit.ir.evaluate import run
from lowerkit.ir.types import type_of
from lowerkit.quantize.calibration.batches import Batches
from lowerkit.quantize.metrics.loss import overall_sqnr

# A result whose SQNR against another is above this differs from it only by the rounding of float32.
_SAME = 100.0


def find_padding_masks(method: MethodGraph, first: int, declared: int | None, batches: Batches) -> dict[int, int]:
    """Return `OutputRoles.masks`. `first` is the place of the method's first output among the runtime's results."""
    masks: dict[int, int] = {}
    for place, node in enumerate(method.inputs):
        padded = [index for index, result in enumerate(method.results, first) if _has_rows_for(result, node)]
        if padded and declared is None and not ir.value(node).is_floating_point():
            with suppress(RuntimeError, IndexError):  # The model may refuse the changed inputs.
                masks = dict.fromkeys(_find_results_masked_by(method, place, padded, batches), place) | masks
        elif place == declared:
            masks = dict.fromkeys(padded, place)
    return masks


def _has_rows_for(result: object, mask_node: Node) -> bool:
    """Return whether a result has a row for each element of an input that has the form of a mask."""
    mask, value = ir.value(mask_node), ir.value(result) if isinstance(result, Node) else None
    if not (isinstance(mask, Tensor) and isinstance(value, Tensor)) or mask.dim() != 2:
        return False
    return value.dim() == 3 and type_of(value).shape[:2] == type_of(mask).shape


def _find_results_masked_by(method: MethodGraph, place: int, results: Sequence[int], batches: Batches) -> list[int]:
    """Change the first token of each text, with a 0 for it in this input and without, and see which rows notice."""
    if not all(((batch[place] == 0) | (batch[place] == 1)).all() for batch in batches):
        return []
    if (batch := next((batch for batch in batches if (batch[place].sum(1) > 1).any()), None)) is None:
        return []
    mask = batch[place]
    is_first = (mask != 0) & (mask.cumsum(1) == 1)
    is_later = (mask != 0) & ~is_first

    def change_first(x: Any) -> Any:
        if not isinstance(x, Tensor) or x.shape[:2] != mask.shape:
            return x
        return torch.where(is_first.view(*mask.shape, *[1] * (x.dim() - 2)), x.roll(-1, 1), x)

    def run_both(with_mask: Tensor) -> list[tuple[Tensor, Tensor]]:
        calls = ([*inputs[:place], with_mask, *inputs[place + 1 :]] for inputs in (batch, [*map(change_first, batch)]))
        return list(zip(*(run(method, call, {}) for call in calls), strict=True))

    def differ(pair: tuple[Tensor, Tensor], rows: Tensor) -> bool:
        return overall_sqnr(pair[0][rows].float(), pair[1][rows].float()) < _SAME

    shown, hidden = run_both(mask), run_both(mask.masked_fill(is_first, 0))
    # If the tokens do not see each other anyway, only the form of the data tells: ones, and then zeros.
    is_padded_on_right = all(x[place][:, :1].all() and (x[place].int().diff() <= 0).all() for x in batches)
    return [
        index
        for index in results
        if not differ(hidden[index], is_later)
        and (differ(shown[index], is_later) or (is_padded_on_right and differ(shown[index], is_first)))
    ]

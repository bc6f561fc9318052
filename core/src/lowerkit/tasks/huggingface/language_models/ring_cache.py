"""The cache of a layer with a sliding window, which keeps only its last positions and overwrites the oldest.

Attention gives the same result for its keys in any order. So they stay where they were written, and the mask is told
the position of each.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticLayer

# Position 0 lies this far before the end of the ring. So even the shortest text wraps around, and a model that relies
# on the order of its keys fails its trial.
_BEFORE_THE_END = 2


class RingLayer(StaticLayer):
    """`max_cache_len` is the size of the ring. It must hold the window of each token of a call."""

    is_sliding = True

    def update(self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        keys: Any = self.keys
        values: Any = self.values
        positions = torch.arange(key_states.shape[-2]) + self.cumulative_length
        places = (positions + self.max_cache_len - _BEFORE_THE_END) % self.max_cache_len
        self.cumulative_length.add_(key_states.shape[-2])
        return keys.index_copy_(2, places, key_states), values.index_copy_(2, places, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        """Return the number of places, and what to add to each to get the position that it holds after this call."""
        size, last = self.max_cache_len, self.cumulative_length + query_length - 1
        places = torch.arange(size)
        first = (places + _BEFORE_THE_END) % size
        # A place that this text has not reached keeps its first position, which no token sees yet.
        laps = (last - first).clamp(min=0) // size
        return size, first - places + laps * size

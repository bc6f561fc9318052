"""Keeps what a transformers cache holds in buffers, which become the state of a program."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

# A call writes its own rows of these, and the mask hides the later ones. So they never need to be cleared.
_WRITTEN_BY_POSITION = ("keys", "values")


def list_windows(config: Any, max_length: int) -> list[int]:
    """List the sliding window of each layer that has one and no other state. None is above `max_length`."""
    from transformers import cache_utils

    layers = cache_utils.StaticCache(config=config, max_cache_len=max_length).layers
    return [layer.max_cache_len for layer in layers if type(layer) is cache_utils.StaticSlidingWindowLayer]


def make_empty_cache(config: Any, max_length: int, ring: int | None) -> Any:
    """Return a static cache in which the masks do the sliding.

    A layer with a sliding window keeps its last `ring` positions, or else all of them.
    """
    from transformers import cache_utils

    from lowerkit.tasks.huggingface.language_models.ring_cache import RingLayer

    cache: Any = cache_utils.StaticCache(config=config, max_cache_len=max_length)
    for index, layer in enumerate(cache.layers):
        if ring and type(layer) is cache_utils.StaticSlidingWindowLayer:
            cache.layers[index] = RingLayer(ring)
        elif isinstance(layer, cache_utils.StaticSlidingWindowLayer):
            if hasattr(layer, "number_of_states"):
                hybrid = cache_utils.LinearAttentionAndStaticFullAttentionLayer
                cache.layers[index] = hybrid(max_length, number_of_states=layer.number_of_states)
            else:
                cache.layers[index] = cache_utils.StaticLayer(max_length)
    return cache


def copy_cache(cache: Any) -> Any:
    """Return a cache with the same tensors, which can be given others."""
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in twin.layers:
        vars(layer).update({name: dict(held) for name, held in vars(layer).items() if isinstance(held, dict)})
    return twin


@contextmanager
def trimmed(cache: Any, positions: Tensor, max_length: int) -> Iterator[None]:
    """For one call, have a static cache look like one that grows: its keys end with the last of these positions."""
    start: Any = positions[0].item()
    end = start + positions.shape[0]
    torch._check(start >= 0)
    torch._check(start < max_length)
    torch._check(end <= max_length)
    written: set[int] = set()

    def update(keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = type(cache).update(cache, keys, values, layer_idx, *args, **kwargs)
        written.add(layer_idx)
        return keys.narrow(2, 0, end), values.narrow(2, 0, end)

    with patch.multiple(
        cache,
        update=update,
        get_seq_length=lambda layer_idx=0: end if layer_idx in written else start,
        get_mask_sizes=lambda *_args, **_kwargs: (end, 0),
    ):
        yield


class CacheSlot:
    """One place in a layer of a cache that holds a tensor: an attribute, or an entry of an attribute that is a dict."""

    def __init__(self, layer: int, attribute: str, key: Any, tensor: Tensor) -> None:
        self.layer, self._attribute, self._key = layer, attribute, key
        self.name = f"{attribute}_{layer}" if key is None else f"{attribute}_{layer}_{key}"
        self.counts_tokens = tensor.dim() == 0 and not tensor.is_floating_point()
        # Such a tensor sums up the text so far, as the state of a convolution or of a recurrence does.
        self.is_running_state = not self.counts_tokens and attribute not in _WRITTEN_BY_POSITION

    def read(self, cache: Any) -> Tensor:
        held = getattr(cache.layers[self.layer], self._attribute)
        tensor: Tensor = held if self._key is None else held[self._key]
        return tensor

    def write(self, cache: Any, tensor: Tensor | None) -> None:
        if self._key is None:
            setattr(cache.layers[self.layer], self._attribute, tensor)
        else:
            getattr(cache.layers[self.layer], self._attribute)[self._key] = tensor


class CacheBuffers(nn.Module):
    """Has a buffer for each tensor of a cache, but for its counts of tokens, which follow from a call's position."""

    def __init__(self, used_cache: Any) -> None:
        """`used_cache` has been through a call, since only then has it made its tensors."""
        super().__init__()
        self.slots = list(_find_slots(used_cache))
        self._shell = copy_cache(used_cache)
        for slot in self.slots:
            if not slot.counts_tokens:
                zeros = torch.zeros_like(slot.read(used_cache), memory_format=torch.contiguous_format)
                self.register_buffer(slot.name, zeros, persistent=False)
            slot.write(self._shell, None)

    def open(self, position: Tensor) -> Any:
        """Return the cache for a call that starts at this position. At position 0 it remembers nothing."""
        cache = copy_cache(self._shell)
        for slot in self.slots:
            if slot.counts_tokens:
                slot.write(cache, position.clone())
            elif slot.is_running_state:
                slot.write(cache, self.get_buffer(slot.name).masked_fill(position == 0, 0))
            else:
                slot.write(cache, self.get_buffer(slot.name))
        return cache

    def close(self, cache: Any) -> None:
        """Keep the running state with which the call has ended."""
        for slot in self.slots:
            if slot.is_running_state:
                self.get_buffer(slot.name).copy_(slot.read(cache))


def _find_slots(cache: Any) -> Iterator[CacheSlot]:
    for index, layer in enumerate(cache.layers):
        for attribute, held in vars(layer).items():
            for key, tensor in held.items() if isinstance(held, dict) else [(None, held)]:
                if isinstance(tensor, Tensor):
                    yield CacheSlot(index, attribute, key, tensor)

"""Keeps a lowering from changing the random numbers that the user's code draws."""

import threading
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch

from lowerkit.upstream.pytorch import Op


def random_state_kept() -> AbstractContextManager[Any]:
    """Put PyTorch's generator back after the block, unless another thread would then draw the same numbers twice.

    Daemon threads, such as those of Jupyter and tqdm, are taken to draw none.
    """
    this_thread, set_state = threading.current_thread(), torch.random.set_rng_state
    if all(thread is this_thread or thread.daemon for thread in threading.enumerate()):
        return torch.random.fork_rng(devices=[])

    def set_state_in_other_threads(state: torch.Tensor) -> None:
        if threading.current_thread() is not this_thread:
            set_state(state)

    # torch.export rewinds the generator after each trace, although a trace draws nothing.
    return patch.object(torch.random, "set_rng_state", set_state_in_other_threads)


def is_random(op: object) -> bool:
    """Return whether the op may draw random numbers."""
    return isinstance(op, Op) and torch.Tag.nondeterministic_seeded in op.tags

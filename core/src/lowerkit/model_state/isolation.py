"""Keeps a lowering apart from the rest of the user's process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lowerkit.logs import quiet
from lowerkit.upstream.random_numbers import random_state_kept

# torch.export and transformers change settings of the whole process while they work, and so does lowerkit.
_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def isolated() -> Iterator[None]:
    """Wait until no other thread lowers or loads a model. Then mute the libraries, and keep the random state."""
    with _ONE_AT_A_TIME, quiet(), random_state_kept(), torch.inference_mode(False):
        yield

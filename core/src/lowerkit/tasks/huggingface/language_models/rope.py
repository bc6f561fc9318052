"""Rotary position embeddings whose frequencies depend on the length of the text.

Up to their original context, longrope and dynamic rope keep the frequencies with which they start. Past it they turn
every key by other angles, also those that a cache holds already. So a cache must end there.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from torch import nn


@dataclass(frozen=True)
class _ScaledRope:
    """One set of such frequencies. A module may have a set for each type of layer."""

    module: Any
    layer_type: str | None
    original_context: int


def find_original_context(model: nn.Module) -> float:
    """Return the most tokens for which the model keeps its rotary frequencies. For most models that is infinite."""
    return min((rope.original_context for rope in _list_scaled_ropes(model)), default=math.inf)


@contextmanager
def original_frequencies(model: nn.Module) -> Iterator[None]:
    """Have the model use its original frequencies without a look at the positions, which export could not follow."""
    with ExitStack() as stack:
        for rope in list(_list_scaled_ropes(model)):
            module, layer_type = rope.module, rope.layer_type
            prefix = f"{layer_type}_" if layer_type else ""
            attributes = {
                "rope_type": {**module.rope_type, layer_type: "default"} if layer_type else "default",
                # If the model has last read a longer text, its buffer holds the other frequencies.
                f"{prefix}inv_freq": getattr(module, f"{prefix}original_inv_freq"),
            }
            stack.enter_context(patch.dict(vars(module), attributes))
        yield


def _list_scaled_ropes(model: nn.Module) -> Iterator[_ScaledRope]:
    """Ask the modules and not the configuration, since some models overrule the type that it names."""
    module: Any
    for module in model.modules():
        types = getattr(module, "rope_type", None) if hasattr(module, "original_max_seq_len") else None
        for layer_type, rope_type in types.items() if isinstance(types, dict) else [(None, types)]:
            if rope_type == "longrope":
                parameters = module.config.rope_parameters
                own = parameters[layer_type] if layer_type else parameters
                yield _ScaledRope(module, layer_type, own["original_max_position_embeddings"])
            elif rope_type and "dynamic" in rope_type:
                yield _ScaledRope(module, layer_type, module.original_max_seq_len)

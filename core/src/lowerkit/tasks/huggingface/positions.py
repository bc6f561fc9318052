"""How many tokens a transformers model can tell apart by their positions."""

import math
from typing import Any


def count_positions(model: Any) -> float:
    """Return how many tokens the model has positions for. RoBERTa's start after that of its padding."""
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", 0)
    if positions <= 0:  # XLNet says -1.
        return math.inf
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return positions - module.padding_idx - 1
    return positions

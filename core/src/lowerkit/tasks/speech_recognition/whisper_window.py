"""Gives Whisper a shorter window, in which one second of silence stands for all the padding that it was trained with.

With the padding simply cut off, the model often misses the end of a short clip, and repeats itself to its last token.
"""

import math
import warnings
from typing import Any

import torch
from torch import nn

from lowerkit.errors import LowerkitWarning


def shorten_encoder(model: Any, kept: int, steps: int) -> None:
    """Leave the encoder this number of steps, of which the first `kept` are those of the clip.

    The others get positions from all over the padding, and each counts in attention for as many as it stands for.
    """
    encoder, share = model.get_encoder(), (model.config.max_source_positions - kept) / (steps - kept)
    places = torch.cat([torch.arange(kept), (kept + (torch.arange(steps - kept) + 0.5) * share).long()])
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[places])
    model.config.max_source_positions = encoder.max_source_positions = steps
    bias = ((torch.arange(steps) >= kept) * math.log(share)).view(1, 1, 1, steps)
    for layer in encoder.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda _, args, named: (args, named | {"attention_mask": bias}), with_kwargs=True
        )
    warnings.warn(
        "with max_seconds, Whisper hears less silence after a clip than it was trained with. That changes many "
        "transcripts, and the program is verified against the model with that shorter window. Compare the word error "
        "rates on your own recordings with lowerkit.evaluate",
        LowerkitWarning,
        stacklevel=1,
    )

"""Gets at the heads of Whisper's cross-attention that follow the sound, by which words are timed.

ExecuTorch's runner allows the decoder no second output, and another method with its layers would keep their weights
from being quantized with data. So the decoder leaves those heads' queries in its state, where a routine reads them.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.tasks.huggingface.language_models.cached_decoder import CachedDecoder
from lowerkit.tasks.speech_recognition.whisper_run import QUERIES


def list_alignment_heads(model: Any) -> list[tuple[Any, slice]]:
    """Return the attention of each such head, and its channels. A distilled model may list its teacher's layers."""
    heads, layers = getattr(model.generation_config, "alignment_heads", None) or (), model.get_decoder().layers
    if any(layer >= len(layers) for layer, _ in heads):
        return []
    width = layers[0].encoder_attn.head_dim
    return [(layers[layer].encoder_attn, slice(head * width, (head + 1) * width)) for layer, head in heads]


class AligningDecoder(CachedDecoder):
    def __init__(self, model: Any, max_length: int, encoded: Tensor) -> None:
        super().__init__(model, max_length, encoded, None)
        width = sum(attention.head_dim for attention, _ in list_alignment_heads(model))
        self.register_buffer(QUERIES, torch.zeros(max_length, width), persistent=False)

    def forward(self, input_ids: Tensor, encoded: Tensor, cache_position: Tensor) -> Tensor:
        heads, results = list_alignment_heads(self._model), dict[nn.Module, Tensor]()
        with ExitStack() as hooks:
            for layer in {attention.q_proj for attention, _ in heads}:
                hooks.enter_context(layer.register_forward_hook(lambda one, _, made: results.update({one: made})))
            logits = super().forward(input_ids, encoded, cache_position)
        queries = torch.cat([results[attention.q_proj][0, :, channels] for attention, channels in heads], dim=1)
        self.get_buffer(QUERIES).index_copy_(0, cache_position, queries)
        return logits


class AlignmentScores(nn.Module):
    """From the queries of some tokens to the heads' scores before the softmax, as [heads, tokens, steps]."""

    def __init__(self, heads: Sequence[tuple[Any, slice]]) -> None:
        super().__init__()
        weights = [attention.k_proj.weight[channels] * attention.scaling for attention, channels in heads]
        self.register_buffer("weights", torch.cat(weights))
        self._count = len(heads)

    def forward(self, queries: Tensor, encoded: Tensor) -> Tensor:
        keys = nn.functional.linear(encoded[0], self.get_buffer("weights")).unflatten(1, (self._count, -1))
        return queries.unflatten(1, (self._count, -1)).transpose(0, 1) @ keys.permute(1, 2, 0)

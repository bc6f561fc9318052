"""The decoder of an encoder-decoder model, with a cache for its own tokens and one for the encoder's result.

Both caches belong to the one method, since Kotlin, Swift and ExecuTorch's runners cannot share state between two.
"""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from lowerkit.errors import LowerkitWarning
from lowerkit.protocols import QuantizationHints, Script, Scripted
from lowerkit.settings import Method
from lowerkit.tasks.checkpoint import import_transformers
from lowerkit.tasks.generation.token_rules import as_list
from lowerkit.tasks.huggingface.language_models.cache_script import ScriptWriter
from lowerkit.tasks.huggingface.language_models.cached_model import CACHE_KEYWORDS, CachedModel, name_model

# Decoding gives one token in a call. A forced start, verification and calibration give more.
_MOST_TOKENS_PER_CALL = 64


@dataclass(frozen=True)
class _Projection:
    """The linear layer that makes the keys or the values of one cross-attention, and the heads that they have.

    GPT-2 has one layer for both, so `start` tells their first column in its result.
    """

    module: str
    start: int
    heads: int
    head_width: int


class _AsLanguageModel(nn.Module):
    """Lets `CachedModel` call the decoder as it would a causal language model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.dtype = model, model.dtype
        self.config = copy.deepcopy(model.config.get_text_config(decoder=True))
        for name in ("decoder_layers", "num_decoder_layers"):  # `num_hidden_layers` counts the encoder's.
            if layers := getattr(model.config, name, None):
                self.config.num_hidden_layers = layers
        self.config.is_encoder_decoder = False

    def forward(
        self, input_ids: Tensor, use_cache: bool, encoded: Tensor, projected: Sequence[Tensor] = (), cache: Any = None
    ) -> Any:
        """`projected` has the keys and the values of each cross-attention, which the model otherwise computes."""
        if cache is not None:
            hf = import_transformers()
            cache = hf.EncoderDecoderCache(cache, hf.DynamicCache())
            for index, (keys, values) in enumerate(zip(projected[::2], projected[1::2], strict=True)):
                layer = hf.DynamicLayer()
                layer.keys, layer.values, layer.is_initialized = keys, values, True  # `update` would copy them.
                cache.cross_attention_cache.layers.append(layer)
                cache.is_updated[index] = True
        return _decode(self.model, input_ids, encoded, cache, use_cache=use_cache)


class CachedDecoder(Scripted):
    """`forward(input_ids, encoded, cache_position)` returns the logits of the next token.

    A call at position 0 starts a text. Only that call reads `encoded`, of which it keeps the keys and the values.
    """

    def __init__(self, model: Any, max_length: int, encoded: Tensor, max_source: int | None) -> None:
        """`encoded` is a typical result of the encoder. `max_source` is its greatest length, if that can vary."""
        super().__init__()
        self._encoded, self._max_source = encoded, max_source
        self._ends = as_list(model.generation_config.eos_token_id)
        self.max_length, self.max_tokens_per_call = max_length, min(_MOST_TOKENS_PER_CALL, max_length)
        self.cached = CachedModel(_AsLanguageModel(model), max_length, self.max_tokens_per_call, encoded=encoded)
        self._projections = _find_projections(model, encoded)
        for number, projection in enumerate(self._projections):
            zeros = torch.zeros(1, projection.heads, max_source or encoded.shape[1], projection.head_width)
            self.register_buffer(f"projected_{number}", zeros, persistent=False)
        if max_source:
            self.register_buffer("source_length", torch.zeros(1, dtype=torch.int64), persistent=False)
        self.eval()

    def make_methods(self, example: tuple[Tensor, ...] | None = None) -> dict[str, Any]:
        """Return the decoder as a method, with the constants that ExecuTorch's runners read."""
        tokens = Dim("tokens", max=self.max_tokens_per_call)
        source = {1: Dim("length", max=self._max_source)} if self._max_source else None
        decoder = Method(self, example, dynamic_shapes=({1: tokens}, source, {0: tokens}))
        methods = {"text_decoder": decoder, "get_max_context_len": self.max_length}
        return {**methods, "get_eos_ids": self._ends} if self._ends else methods

    def forward(self, input_ids: Tensor, encoded: Tensor, cache_position: Tensor) -> Tensor:
        if self._max_source:
            self._check_source(encoded, cache_position)
        projected = list(self._project_once(encoded, cache_position))
        logits: Tensor = self.cached(input_ids, cache_position, encoded=encoded, projected=projected)
        return logits[:, -1]

    def _check_source(self, encoded: Tensor, cache_position: Tensor) -> None:
        """Refuse a source of another length in the middle of a text, with which a call would read an earlier one."""
        kept = self.get_buffer("source_length")
        torch._assert_async(
            # Before the first text there is no length, and the check of the position tells what is wrong.
            (kept == encoded.shape[1]) | (kept == 0) | (cache_position[:1] == 0),
            "The encoder's result has another length than when this text started. Start a new text at position 0.",
        )
        kept.fill_(encoded.shape[1])

    def _project_once(self, encoded: Tensor, cache_position: Tensor) -> Iterator[Tensor]:
        """Yield the keys and the values. Past position 0 they are made of no rows, and a program jumps over that."""
        length = encoded.shape[1]
        rows: Any = ((cache_position[0] == 0) * length).item()
        torch._check(rows >= 0)
        torch._check(rows <= length)
        fresh, places = encoded.narrow(1, 0, rows), torch.arange(rows)
        for number, projection in enumerate(self._projections):
            kept = self.get_buffer(f"projected_{number}")
            made = self._model.get_submodule(projection.module)(fresh)
            made = made.narrow(2, projection.start, projection.heads * projection.head_width)
            kept.index_copy_(2, places, made.view(1, rows, projection.heads, kept.shape[3]).transpose(1, 2))
            yield kept.narrow(2, 0, length)

    @property
    def _model(self) -> Any:
        return self.cached.model.model

    def quantization_hints(self) -> QuantizationHints:
        """It writes no calibration data, since it has nothing to say without a source."""
        return QuantizationHints(positions="cache_position", is_language_model=True)

    def write_script(self, is_taken: Callable[[tuple[Any, ...]], bool]) -> Script:
        length, generator = self._encoded.shape[1], torch.Generator().manual_seed(0)

        def draw_source(rows: int) -> Tensor:
            return self._encoded[:, torch.randint(length, (rows,), generator=generator)]

        writer = ScriptWriter(self.cached, self.max_tokens_per_call, is_taken)
        writer.add_short_text("a short text", encoded=draw_source(length))
        writer.add_long_text("a long text with the longest source", encoded=draw_source(self._max_source or length))
        writer.add_longest_call("the longest prompt", encoded=draw_source(length))
        if self._max_source:
            writer.add_short_text("a text with the shortest source", encoded=draw_source(1))
        return writer.finish(name_model(self._model), is_for_text_runners=False)


def _decode(model: Any, input_ids: Tensor, encoded: Tensor, cache: Any, *, use_cache: bool) -> Any:
    keyword = next(name for name in CACHE_KEYWORDS if name in inspect.signature(model.forward).parameters)
    outputs = import_transformers().modeling_outputs.MoEModelOutput(last_hidden_state=encoded)
    outputs.attention_mask = None  # Moonshine's encoder also returns its mask.
    return model(decoder_input_ids=input_ids, encoder_outputs=outputs, use_cache=use_cache, **{keyword: cache})


def _find_projections(model: Any, encoded: Tensor) -> list[_Projection]:
    """Run the decoder once, to see which linear layer gives each tensor that the cross-attention keeps."""
    hf = import_transformers()
    results: dict[str, Tensor] = {}

    def make_hook(name: str) -> Callable[..., None]:
        return lambda _module, args, result: results.update({name: result} if args[0] is encoded else {})

    cache = hf.EncoderDecoderCache(hf.DynamicCache(), hf.DynamicCache())
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear | hf.pytorch_utils.Conv1D):
                hooks.enter_context(module.register_forward_hook(make_hook(name)))
        _decode(model, torch.zeros(1, 1, dtype=torch.int64), encoded, cache, use_cache=True)

    projections = []
    for kept in (tensor for layer in cache.cross_attention_cache.layers for tensor in (layer.keys, layer.values)):
        if not (projection := _find_projection(kept, results)):
            warnings.warn(
                f"the keys of {name_model(model)}'s cross-attention do not come straight from a linear layer, so "
                "they are computed again for each token",
                LowerkitWarning,
                stacklevel=1,
            )
            return []
        projections.append(projection)
    return projections


def _find_projection(kept: Tensor, results: Mapping[str, Tensor]) -> _Projection | None:
    """Return where keys or values of [1, heads, steps, width] stand in the results of the layers."""
    rows = kept.transpose(1, 2).flatten(2)
    for name, result in results.items():
        for start in range(0, result.shape[2], rows.shape[2]):
            if torch.equal(result[..., start : start + rows.shape[2]], rows):
                return _Projection(name, start, kept.shape[1], kept.shape[3])
    return None

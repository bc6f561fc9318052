"""A language model that is given embeddings and not ids, so that some of them can stand for an image.

The three modules here are those that ExecuTorch's `MultimodalRunner` joins. That hands a decoder nothing but rows and
their positions. So for a model that must know which rows are an image's, each row has one more number: 1 for an image,
and 0 for a token.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from lowerkit.protocols import QuantizationHints, Script, Scripted, ScriptedCall
from lowerkit.settings import Method
from lowerkit.tasks.huggingface.language_models.cache_checks import require_known_ids
from lowerkit.tasks.huggingface.language_models.cache_script import ScriptWriter
from lowerkit.tasks.huggingface.language_models.cached_model import CACHE_KEYWORDS, CachedModel
from lowerkit.tasks.huggingface.language_models.causal_lm_text import write_text


class Flag(nn.Module):
    """Adds the number that tells an image's rows from a token's."""

    def __init__(self, *, is_image: bool) -> None:
        super().__init__()
        self._flag = float(is_image)

    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.pad(rows, (0, 1), value=self._flag)


class TokenEmbedding(nn.Module):
    def __init__(self, model: Any, *, has_flags: bool) -> None:
        super().__init__()
        self.table, self._vocabulary_size = model.get_input_embeddings(), model.config.get_text_config().vocab_size
        self.flag = Flag(is_image=False) if has_flags else nn.Identity()

    def forward(self, input_ids: Tensor) -> Tensor:
        require_known_ids(input_ids, self._vocabulary_size)
        rows: Tensor = self.flag(self.table(input_ids))
        return rows


class _ImageMasks(nn.Module):
    """Makes the masks of Gemma 3, in which each token of an image sees all the others of that image."""

    def __init__(self, config: Any, tokens_per_image: int) -> None:
        super().__init__()
        self._layer_types, self._window = list(config.layer_types), config.sliding_window
        self._tokens_per_image = tokens_per_image

    def forward(self, rows: Tensor, cache: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the rows without their flags, and the mask of each type of layer."""
        is_image, count, size = rows[0, :, -1] > 0.5, rows.shape[1], self._tokens_per_image
        ranks = is_image.long().cumsum(0)
        torch._assert_async(ranks[-1] % size == 0, f"The {size} rows of an image must all be in one call.")
        positions = (torch.arange(count) + cache.get_seq_length())[:, None]
        last_seen = positions + (is_image * ((size - ranks % size) % size))[:, None]
        masks = {}
        for kind in set(self._layer_types):
            places, offsets = cache.get_mask_sizes(count, self._layer_types.index(kind))
            held = torch.arange(places) + offsets
            mask = held <= last_seen
            masks[kind] = (mask & (held > positions - self._window) if kind == "sliding_attention" else mask)[
                None, None
            ]
        return rows[..., :-1], masks


class _TakingEmbeddings(nn.Module):
    """Lets `CachedModel` give a model embeddings in the place of ids. Its trials and a script's answers use ids."""

    def __init__(self, model: Any, masks: _ImageMasks | None) -> None:
        super().__init__()
        self.model, self.masks, self.config, self.dtype = model, masks, model.config, model.dtype
        self._cache_keyword = next(
            name for name in CACHE_KEYWORDS if name in inspect.signature(model.forward).parameters
        )

    def forward(
        self,
        input_ids: Tensor,
        use_cache: bool,
        cache: Any = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        logits_to_keep: Tensor | int = 0,
    ) -> Any:
        has_rows = input_ids.is_floating_point()
        if has_rows and self.masks:
            input_ids, attention_mask = self.masks(input_ids, cache)
        given = {"inputs_embeds" if has_rows else "input_ids": input_ids, self._cache_keyword: cache}
        return self.model(
            **given,
            use_cache=use_cache,
            attention_mask=attention_mask,
            position_ids=position_ids,
            logits_to_keep=logits_to_keep,
        )


class EmbeddingDecoder(Scripted):
    """`forward(embeddings, cache_position)` adds rows to the cache, and returns the logits of the next token.

    Attributes:
        embedding: It makes the rows of tokens.
        calls_with_images: These are verified too. The recipe asks the model for them, since it has the processor.
    """

    def __init__(self, model: Any, max_length: int, max_tokens_per_call: int, image_block: int | None) -> None:
        """`image_block` is the number of an image's tokens, if those see each other."""
        super().__init__()
        self.max_length, self.max_tokens_per_call = max_length, max_tokens_per_call
        masks = _ImageMasks(model.config.get_text_config(), image_block) if image_block else None
        self.cached = CachedModel(_TakingEmbeddings(model, masks), max_length, max_tokens_per_call)
        self.embedding = TokenEmbedding(model, has_flags=bool(masks))
        self.calls_with_images: Sequence[ScriptedCall] = ()
        self.eval()

    @property
    def in_float(self) -> list[nn.Module]:
        """A quantized flag could become 0."""
        return [module for module in self.modules() if isinstance(module, Flag | _ImageMasks)]

    @property
    def tokens_in_script(self) -> int:
        return self.max_length

    def make_methods(self) -> dict[str, Method]:
        tokens = Dim("tokens", max=self.max_tokens_per_call)
        return {
            "token_embedding": Method(self.embedding, dynamic_shapes=({1: tokens},)),
            "text_decoder": Method(self, dynamic_shapes=({1: tokens}, {0: tokens})),
        }

    def forward(self, embeddings: Tensor, cache_position: Tensor) -> Tensor:
        logits: Tensor = self.cached(embeddings, cache_position)
        return logits[:, -1]

    def write_script(self, is_taken: Callable[[tuple[Any, ...]], bool]) -> Script:
        writer = ScriptWriter(self.cached, self.max_tokens_per_call, self._ask_about_ids(is_taken))
        writer.add_short_text("a short text")
        writer.add_long_text("a long text")
        writer.add_longest_call("the longest prompt")
        script = writer.finish(type(self.cached.model.model).__name__, is_for_text_runners=False)
        calls = [replace(call, args=self._embed(call.args)) for call in script.calls]
        return replace(script, calls=[*calls, *self.calls_with_images])

    def quantization_hints(self) -> QuantizationHints:
        def write(is_taken: Callable[[tuple[Any, ...]], bool], tokens: int, seed: int) -> list[tuple[Any, ...]]:
            calls = write_text(self.cached.model.model, self.max_length, self._ask_about_ids(is_taken), tokens, seed)
            return list(map(self._embed, calls))

        return QuantizationHints(positions="cache_position", is_language_model=True, write_calibration=write)

    def _embed(self, call: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.embedding(call[0]), call[1]

    def _ask_about_ids(self, is_taken: Callable[[tuple[Any, ...]], bool]) -> Callable[[tuple[Any, ...]], bool]:
        """Only the shape of a call decides whether it is taken, so one row stands for all."""
        row = self.embedding(torch.zeros(1, 1, dtype=torch.int64))
        return lambda call: is_taken((row.expand(1, len(call[1]), -1), call[1]))

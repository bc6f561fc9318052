"""Gives a language model the rows of its images, among those of its tokens."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowerkit.tasks.generation.decoding import Decoder
from lowerkit.tasks.handler import Methods
from lowerkit.tasks.image_text_to_text.template import ImageTokens
from lowerkit.tasks.media.text import Tokenizer
from lowerkit.tasks.stored import StoredTask


class ChatImage:
    """An image of a conversation. It is encoded when the model first reads it."""

    def __init__(self, pixels: Tensor, methods: Methods) -> None:
        self._pixels, self._methods = pixels, methods

    @cached_property
    def rows(self) -> Tensor:
        tiles, _ = self._methods["tile_image"](self._pixels)
        return torch.cat([self._methods["encode_tile"](tile)[0] for tile in tiles])


class ImageRow(NamedTuple):
    """This takes the place of a token's id. All images have one id, by which a cache could not tell them apart."""

    image: ChatImage
    number: int


class ImageDecoder(Decoder):
    def __init__(self, stored: StoredTask, methods: Methods, method: str, tokenizer: Tokenizer) -> None:
        super().__init__(stored, methods, method, tokenizer)
        self._embed, self._per_tile = methods["token_embedding"], ImageTokens.read(stored.settings).per_tile
        self._per_call = max(self._per_call, self._per_tile)

    def predict(self, tokens: list[int], encoded: Any = None, longest_draft: int = 0) -> Tensor:
        """`encoded` is the prompt, with an `ImageRow` for each token of an image."""
        return super().predict([*encoded, *tokens[len(encoded) :]], None, longest_draft)

    def _find_end_of_call(self, tokens: list[Any], start: int) -> int:
        """No call ends inside a tile, since in some models its rows see each other."""
        end = super()._find_end_of_call(tokens, start)
        following = tokens[end] if end < len(tokens) else None
        return end - following.number % self._per_tile if isinstance(following, ImageRow) else end

    def _make_inputs(self, tokens: Sequence[Any]) -> list[Tensor]:
        rows = self._embed(torch.tensor([[0 if isinstance(one, ImageRow) else one for one in tokens]]))[0]
        merged = [
            one.image.rows[one.number] if isinstance(one, ImageRow) else row
            for one, row in zip(tokens, rows, strict=True)
        ]
        return [torch.stack(merged)[None]]

"""The pipeline of a language model that answers questions about images."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.generator import CallOptions, Prompt
from lowerkit.tasks.generation.messages import Conversation, Message
from lowerkit.tasks.generation.streams import Stream
from lowerkit.tasks.handler import Methods
from lowerkit.tasks.image_text_to_text.decoding import ChatImage, ImageDecoder, ImageRow
from lowerkit.tasks.image_text_to_text.messages import read_chat
from lowerkit.tasks.image_text_to_text.template import (
    ImageChatTemplate,
    ImageTokens,
    count_tiles,
    list_image_parts,
    name_grid,
)
from lowerkit.tasks.media.images import make_pixels, read_image
from lowerkit.tasks.preparation.tiling import Tiling
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.text_generation.pipeline import TextGenerator


@dataclass(frozen=True)
class _PromptWithImages(Prompt):
    """`keys` are its ids, with an `ImageRow` for each token of an image."""

    keys: Sequence[int | ImageRow] = ()


class PhotoChat(TextGenerator):
    takes_several, template_class, decoder_class = True, ImageChatTemplate, ImageDecoder

    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._image_tokens = ImageTokens.read(stored.settings)
        self._tiling = Tiling(**stored.settings["tiling"]) if "tiling" in stored.settings else None
        # By a digest of its pixels, this has each image that the cache or a stream still holds. None is encoded again.
        self._images = WeakValueDictionary[bytes, ChatImage]()

    def split_batch(self, given: Any, /) -> list[Any] | None:
        """A list of conversations is a batch. Any other is one conversation, or the parts of one message."""
        is_list = isinstance(given, list | tuple) and len(given) > 0
        return list(given) if is_list and all(isinstance(one, list | tuple) for one in given) else None

    def _is_conversation(self, _given: Any) -> bool:
        return True

    def _read_messages(self, given: Any) -> list[Message]:
        return read_chat(given)[0]

    def _make_prompt(self, given: Any, request: CallOptions) -> Prompt:
        messages, sources = read_chat(given)

        @cache  # An image is not read if its turn is long past.
        def read_pixels(number: int) -> Tensor:
            return make_pixels(read_image(sources[number]), self.stored.settings["max_side"])

        def encode(kept: list[Message]) -> list[int] | None:
            for part in list_image_parts(kept):
                part["grid"] = self._find_grid(read_pixels(part["number"]))
            return self._template.encode(kept, request.for_template)

        is_continued = self._template.continues(messages, request.for_template)
        prompt = self._fit_conversation(Conversation(messages, encode), is_continued, request)
        # Only the oldest turns are ever left out, so the prompt has the last images.
        rows = self._list_rows_backwards(map(read_pixels, reversed(range(len(sources)))))
        keys = [next(rows) if one == self._image_tokens.token_id else one for one in reversed(prompt.ids)]
        return _PromptWithImages(prompt.ids, prompt.is_whole, is_continued, keys[::-1])

    def _list_rows_backwards(self, images: Iterable[Tensor]) -> Iterator[ImageRow]:
        for pixels in images:
            digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.numpy().tobytes()).digest()
            image = self._images.setdefault(digest, ChatImage(pixels, self.methods))
            count = count_tiles(self._find_grid(pixels)) * self._image_tokens.per_tile
            yield from (ImageRow(image, number) for number in reversed(range(count)))

    def _keep_end(self, ids: list[int], request: CallOptions, opening: int = 0) -> list[int]:
        if count := ids.count(self._image_tokens.token_id):
            raise LowerkitError(
                f"the last turn has {len(ids)} tokens, of which {count} are for its images, and the cache holds "
                f"{self._decoder.capacity}. Give fewer images, or lower the model with a larger max_length"
            )
        return super()._keep_end(ids, request, opening)

    def _generate(self, prompt: Prompt, request: CallOptions) -> Stream[int]:
        assert isinstance(prompt, _PromptWithImages)
        count = self._count_new_tokens(prompt.ids, request.settings)
        return self._decoder.generate(
            prompt.ids, count, request.sampler, prompt.keys, prompt.ids, request.settings, request.constraint
        )

    def _find_grid(self, pixels: Tensor) -> str:
        return name_grid(*self._tiling.find_grid(*pixels.shape[:2])) if self._tiling else name_grid(0, 0)

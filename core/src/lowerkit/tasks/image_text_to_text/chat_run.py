"""The conversation that `run` keeps, for a model that also reads images. Its text has one token for each tile."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.app.images import is_an_image
from lowerkit.tasks.app.writing import TokenWriter
from lowerkit.tasks.image_text_to_text.chat_pieces import ImagePieces
from lowerkit.tasks.image_text_to_text.image_rows import RowDecoder, choose_by_grid
from lowerkit.tasks.text_generation.chat_run import Chat
from lowerkit.tasks.tokenization.text import as_codes
from lowerkit.tasks.tokenization.tokenizer import CompiledTokenizer

NO_IMAGE = torch.zeros(1, 1, 3, dtype=torch.uint8)


class ChatWithImages(Chat):
    def __init__(
        self,
        pieces: ImagePieces,
        tokenizer: CompiledTokenizer,
        control: Mapping[int, Any],
        writer: TokenWriter,
        room: int,
        decoder: RowDecoder,
    ) -> None:
        super().__init__(pieces.chat, tokenizer, control, writer, room)
        self._image_pieces, self._decoder, self._images = pieces, decoder, decoder.images
        # This is the text of the images that wait for the next message.
        self._waiting_text = asm.kept_array(room)
        # This is the number of tiles in a message that this call has brought, until it is known to fit.
        self._new_tiles = asm.variable(0)

    def add_image(self, image: Array) -> None:
        """Give up any answer that is being written, and add the image, if it is one, to the next message."""
        self._writer.stop()
        with asm.when(is_an_image(image)):
            texts = {
                name: text.join(self._image_pieces.around_image) for name, text in self._images.tokens.texts.items()
            }
            text = choose_by_grid(self._images.add(image), {name: list(map(ord, text)) for name, text in texts.items()})
            self._waiting_text.set(asm.cat(self._waiting_text, text, room=self._room))

    def _take_message(self, message: Array, options: Mapping[str, Any]) -> None:
        """The images belong to this message even if it is refused."""
        pieces = self._image_pieces
        self._start_of_message = asm.variable(as_codes(pieces.without_image), self._room)
        with asm.when(self._images.waiting > 0):
            self._start_of_message.set(asm.cat(as_codes(pieces.before_images), self._waiting_text, room=self._room))
        self._new_tiles.set(self._images.waiting)
        self._images.waiting.set(0)
        self._waiting_text.set(asm.empty())
        super()._take_message(message, options)

    def _read_message(self, codes: Array) -> Array:
        return asm.cat(self._start_of_message, super()._read_message(codes))

    def _encode(self, text: Array) -> Array:
        """Of a prompt that is too long, enough is returned to show that."""
        ids, tokens, capacity = super()._encode(text), self._images.tokens, self._writer.capacity
        ids = (self._tokenizer.find_frame().add_special_tokens(ids) if tokens.adds_special_tokens else ids)[:capacity]
        counts = (ids == tokens.token_id).to(torch.int32) * (tokens.per_tile - 1) + 1
        most = capacity + tokens.per_tile
        repeated: Array = ids[asm.repeat_indices(counts[counts.cumsum() <= most], most)]
        return repeated

    def _set_prompt(self, prompt: Array) -> None:
        super()._set_prompt(prompt)
        self._images.accepted.set(self._images.accepted + self._new_tiles)
        self._new_tiles.set(0)
        self._decoder.prompt.set(self._images.make_keys(prompt))

"""The method `run` of a chat about images, and the method `vision_encoder` that ExecuTorch's runner calls."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Parameter, Routine
from lowerkit.tasks.app import writing
from lowerkit.tasks.app.run_method import App, Option
from lowerkit.tasks.app.writing import TokenWriter, WritingRun
from lowerkit.tasks.image_text_to_text.chat_pieces import derive_image_pieces
from lowerkit.tasks.image_text_to_text.chat_run import NO_IMAGE, ChatWithImages
from lowerkit.tasks.image_text_to_text.image_rows import ImageRows, RowDecoder, choose_by_grid, embed
from lowerkit.tasks.image_text_to_text.messages import read_chat
from lowerkit.tasks.image_text_to_text.template import ImageChatTemplate, ImageTokens, list_image_parts
from lowerkit.tasks.media.images import make_pixels, read_image
from lowerkit.tasks.media.text import Tokenizer
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.text_generation.chat_run import list_chat_notes, list_chat_options
from lowerkit.tasks.tokenization import utf8


class PhotoChatRun(WritingRun):
    reads_text = True

    def __init__(self, stored: StoredTask) -> None:
        super().__init__(stored)
        template, self._images = ImageChatTemplate(stored, Tokenizer(stored)), ImageTokens.read(stored.settings)
        self._pieces = derive_image_pieces(template, self._images.placeholder)
        self._control = template.list_control_tokens(template.default_source)
        self.notes = list_chat_notes(template)
        self.options = [
            Option("image", NO_IMAGE, "The message is about it. One black pixel is none.", self.settings["max_side"]),
            Option("continues", 0, "With 1, the call has no text, and only adds its image to the next message."),
            *self.options,
            *list_chat_options(self.most_bytes),
        ]

    @staticmethod
    def list_independent_routines(stored: StoredTask) -> Mapping[str, Routine]:
        most = stored.settings["max_side"]
        image = Parameter("image", torch.uint8, [3, "height", "width"], [3, most, most])
        return {"vision_encoder": Routine(partial(_encode_for_runner, stored), [image])}

    def write(self, given: Array, options: Mapping[str, Any]) -> list[Array]:
        data, rows = utf8.read_bytes(given), ImageRows(self.settings)
        writer = TokenWriter(self, options, self.config, decoder := RowDecoder(self.settings, rows))
        chat = ChatWithImages(self._pieces, self.tokenizer, self._control, writer, self.most_bytes, decoder)
        continues = options["continues"] != 0
        asm.require(~continues | (data.size == 0), "with continues, a call has only an image. Give the text last")
        is_new = continues | writer.is_new_text(data)
        with asm.when(is_new):
            chat.add_image(options["image"])
        return chat.write_piece(is_new & ~continues, utf8.decode(data)[0], options)

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any] | None:
        """A sample is one message, whose images come before its text."""
        if (wanted := writing.ask_pipeline(handler, given)) is None:
            return None
        [message], sources = read_chat(given)
        text = message["content"][-1]["text"] if list_image_parts([message]) else message["content"]
        *earlier, last = [make_pixels(read_image(one), self.settings["max_side"]) for one in sources] or [NO_IMAGE]
        for pixels in earlier:
            app("", image=pixels, continues=1)
        return writing.compare_text(app, text, wanted, image=last, reset=1)


def _encode_for_runner(stored: StoredTask, image: Array) -> Array:
    """Return the rows of the tiles, with those of the tokens that mark them.

    White space around those is left to the app's text, with which the tokenizer may join it.
    """
    images, backend = ImageTokens.read(stored.settings), Tokenizer(stored).backend
    tiles, grid = asm.call("tile_image", image.permute(1, 2, 0))
    by_grid = {name: backend.encode(text.strip(), add_special_tokens=False).ids for name, text in images.texts.items()}
    ids = choose_by_grid(grid, {name: images.repeat(ids) for name, ids in by_grid.items()})
    is_image, count = ids == images.token_id, images.per_tile
    rows, places = embed(ids, is_image), is_image.positions()
    for number in asm.each(tiles.size):
        rows[places.narrow(number * count, (number + 1) * count, count)] = asm.call("encode_tile", tiles[number])[0][0]
    return rows.reshape(1, rows.size, rows.bound[1])

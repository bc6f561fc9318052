"""Keeps the rows of a conversation's images in a routine, and gives them to the model among those of the tokens.

Tiles are counted as they come. In the cache's list of tokens, a tile's row has a key in the place of its id: -1 for the
first row that was ever made, -2 for the second, and so on. So the cache can tell one image from another.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.app.decoding import RoutineDecoder
from lowerkit.tasks.image_text_to_text.template import ImageTokens, read_grid


def choose_by_grid(grid: Array, choices: Mapping[str, Sequence[int]]) -> Array:
    """Return the one of these for the grid that `tile_image` has returned."""
    chosen = asm.variable(asm.empty(), max(map(len, choices.values())))
    for name, choice in choices.items():
        rows, columns = read_grid(name)
        with asm.when((grid[0] == rows) & (grid[1] == columns)):
            chosen.set(asm.array(choice))
    return chosen


def embed(ids: Array, is_image: Array) -> Array:
    """Return a row for each token. Those of images are yet to be filled."""
    rows: Array = asm.call("token_embedding", ids.fill_where(is_image, 0).reshape(1, ids.size))[0][0]
    return rows.narrow(0, None, ids.room)


class ImageRows:
    """A ring with room for the tiles of two prompts: the last one, and a message that may yet be refused.

    Attributes:
        accepted: The number of tiles in all the messages that have been answered.
        waiting: The number of those that belong to the next message.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.tokens, self._capacity = ImageTokens.read(settings), settings["cache_length"]
        self._most_tiles = self._capacity // self.tokens.per_tile
        self._places = 2 * self._most_tiles * self.tokens.per_tile
        self._rows = asm.kept_array(self._places, asm.find_output_bound("encode_tile")[-1], dtype=torch.float32)
        self.accepted, self.waiting = asm.kept(0), asm.kept(0)

    def add(self, image: Array) -> Array:
        """Encode an image for the next message, and return its grid."""
        (tiles, grid), count = asm.call("tile_image", image), self.tokens.per_tile
        message = f"the message has too many images for the cache of {self._capacity} tokens"
        asm.require(self.waiting + tiles.size <= self._most_tiles, message)
        for number in asm.each(tiles.size):
            first = (self.accepted + self.waiting + number) * count % self._places
            self._rows[asm.arange(count) + first] = asm.call("encode_tile", tiles[number])[0][0]
        self.waiting.set(self.waiting + tiles.size)
        return grid

    def make_keys(self, prompt: Array) -> Array:
        """Only the oldest turns are ever left out, so a prompt has the last tiles."""
        is_image = prompt == self.tokens.token_id
        ranks = is_image.cumsum()
        return asm.where(is_image, (ranks[-1] - self.accepted * self.tokens.per_tile) - ranks, prompt)

    def look_up(self, keys: Array) -> Array:
        rows: Array = self._rows[(-1 - keys) % self._places]
        return rows


class RowDecoder(RoutineDecoder):
    """Calls a model that takes embeddings.

    Attributes:
        prompt: The keys of the tokens with which the text starts.
    """

    def __init__(self, settings: Mapping[str, Any], images: ImageRows) -> None:
        super().__init__(settings)
        self.images, self.prompt = images, asm.kept_array(settings["cache_length"])
        self._per_call = max(self._per_call, images.tokens.per_tile)

    def predict(self, tokens: Array, longest_draft: Number | None = None) -> Array:
        return super().predict(asm.cat(self.prompt, tokens[self.prompt.size :], room=tokens.room), longest_draft)

    def _find_end_of_call(self, tokens: Array, start: Number) -> Number:
        """No call ends inside a tile, since in some models its rows see each other."""
        end = asm.variable(start + self._per_call)
        with asm.when(end < tokens.size):
            end.set(end - asm.larger(-1 - tokens[end], 0) % self.images.tokens.per_tile)
        return end

    def _make_inputs(self, tokens: Array) -> list[Array]:
        is_image = tokens < 0
        rows, places = embed(tokens, is_image), is_image.positions()
        with asm.when(places.size > 0):
            rows[places] = self.images.look_up(tokens[places])
        return [rows.reshape(1, rows.size, rows.bound[1])]

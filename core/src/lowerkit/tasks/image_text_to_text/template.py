"""Writes messages with images as a prompt, as the processor of such a model does in transformers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.chat import ChatTemplate
from lowerkit.tasks.generation.control_tokens import ControlTokens
from lowerkit.tasks.generation.messages import Message
from lowerkit.tasks.media.text import Tokenizer
from lowerkit.tasks.stored import StoredTask


@dataclass(frozen=True)
class ImageTokens:
    """How an image stands in a prompt. A task stores this as its setting "image_tokens".

    Attributes:
        placeholder: What the chat template writes for an image.
        texts: By the grid of an image's tiles, as in "3x4", the text that replaces the placeholder.
        token_id: That text has this token once for each tile,
        per_tile: and it stands for this number of the encoder's rows.
        adds_special_tokens: The tokenizer adds its own to the prompt, since the template does not write them.
    """

    placeholder: str
    texts: Mapping[str, str]
    token_id: int
    per_tile: int
    adds_special_tokens: bool

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> "ImageTokens":
        return cls(**settings["image_tokens"])

    def repeat(self, ids: Sequence[int]) -> list[int]:
        """Return the ids with one for each row of the tiles."""
        return [one for one in ids for _ in range(self.per_tile if one == self.token_id else 1)]


def name_grid(rows: int, columns: int) -> str:
    return f"{rows}x{columns}"


def read_grid(name: str) -> tuple[int, int]:
    rows, columns = name.split("x")
    return int(rows), int(columns)


def count_tiles(grid: str) -> int:
    """One more tile than the grid has shows the whole photo."""
    rows, columns = read_grid(grid)
    return rows * columns + 1


def list_image_parts(messages: Sequence[Message]) -> list[Any]:
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part for parts in contents for part in parts if isinstance(part, dict) and part.get("type") == "image"]


def as_parts(message: Message) -> Message:
    """Return the message with a list as its content, which is what such a template expects."""
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


class ImageChatTemplate(ChatTemplate):
    """Each image of a message is a part of its content, such as `{"type": "image", "grid": "3x4"}`."""

    def __init__(self, stored: StoredTask, tokenizer: Tokenizer) -> None:
        super().__init__(stored, tokenizer)
        self._images = ImageTokens.read(stored.settings)

    def _render(self, source: str, variables: Mapping[str, Any]) -> str | None:
        return super()._render(source, {**variables, "messages": list(map(as_parts, variables["messages"]))})

    def _tokenize(self, text: str, control: ControlTokens | None, messages: Sequence[Message]) -> list[int]:
        images, grids = self._images, [part["grid"] for part in list_image_parts(messages)]
        first, *rest = control.split(text, images.placeholder) if control else text.split(images.placeholder)
        if len(rest) < len(grids):
            raise LowerkitError("the chat template leaves out an image. Put each in a message of the user's")
        text = first + "".join(images.texts[grid] + after for grid, after in zip(grids, rest, strict=False))
        ids = super()._tokenize(text, control, messages)
        if len(rest) > len(grids) or ids.count(images.token_id) != sum(map(count_tiles, grids)):
            token = (
                images.placeholder if len(rest) > len(grids) else self._tokenizer.backend.id_to_token(images.token_id)
            )
            raise LowerkitError(
                f"a message's text holds {token}, which stands for an image. Give each image as a part of the content, "
                'such as {"type": "image", "path": "photo.jpg"}'
            )
        return images.repeat(self._add_special_tokens(ids) if images.adds_special_tokens else ids)

    def _add_special_tokens(self, ids: list[int]) -> list[int]:
        """Put around the ids what the tokenizer puts around any text."""
        framed = self._tokenizer.backend.encode("a")
        own = [place for place, text in enumerate(framed.sequence_ids) if text is not None]
        return [*framed.ids[: own[0]], *ids, *framed.ids[own[-1] + 1 :]]

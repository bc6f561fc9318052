"""Finds what a chat template writes for the images at the start of a user's message."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, product

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.chat import ChatTemplate
from lowerkit.tasks.text_generation.chat_pieces import ChatPieces, derive_pieces
from lowerkit.tasks.tokenization.text import NotCompilable

_TEXTS = ("Why?", " Two lines,\n\nwith spaces around them. \n", "")
_SYSTEM = "Be brief."


@dataclass(frozen=True)
class ImagePieces:
    """What a user's message starts with. The pieces of the chat before it end where these start to differ.

    Attributes:
        chat: Those pieces.
        without_image: It stands before a message's text if that has no image.
        before_images: It stands there otherwise,
        around_image: and then the text of each image between these two.
    """

    chat: ChatPieces
    without_image: str
    before_images: str
    around_image: tuple[str, str]

    def open_message(self, images: Sequence[str]) -> str:
        return (
            self.before_images + "".join(image.join(self.around_image) for image in images)
            if images
            else self.without_image
        )


def derive_image_pieces(template: ChatTemplate, placeholder: str) -> ImagePieces:
    """Raises NotCompilable if no pieces give what the template gives."""
    chat = derive_pieces(template)
    one, two = (_render(template, "", [(count, _TEXTS[0])]).removesuffix(_TEXTS[0] + chat.asking) for count in (1, 2))
    opening = os.path.commonprefix([chat.opening, one.partition(placeholder)[0]])  # noqa: RUF071
    without_image = chat.opening.removeprefix(opening)
    # The second image adds what follows the first one's placeholder, and what comes before its own.
    after = one.partition(placeholder)[2]
    before = two.removeprefix(one).partition(placeholder)[0]
    before_images = one.partition(placeholder)[0].removeprefix(opening).removesuffix(before)
    chat = replace(
        chat,
        opening=opening,
        around_system=_shorten(chat.around_system, without_image) if chat.around_system else None,
        around_answer=_shorten(chat.around_answer, without_image),
    )
    pieces = ImagePieces(chat, without_image, before_images, (before, after))
    for system, first, last, text in product(("", _SYSTEM)[: 1 + bool(chat.around_system)], range(3), range(3), _TEXTS):
        messages = [(first, text), (0, "Yes"), (last, text)]
        if _join(pieces, placeholder, system, messages) != _render(template, system, messages):
            raise NotCompilable("the chat template does more than put fixed pieces of text around the images")
    return pieces


def _shorten(around: tuple[str, str], end: str) -> tuple[str, str]:
    return around[0], around[1].removesuffix(end)


def _join(pieces: ImagePieces, placeholder: str, system: str, messages: Sequence[tuple[int, str]]) -> str:
    """Return the prompt as the program makes it. Each message has a number of images, and a text."""
    openings = [pieces.open_message([placeholder] * count) for count, _ in messages[::2]]
    return pieces.chat.join(system, [text for _, text in messages], openings)


def _render(template: ChatTemplate, system: str, messages: Sequence[tuple[int, str]]) -> str:
    """Return the template's text, which is empty if it refuses the conversation."""
    conversation = [
        {"role": role, "content": [*[{"type": "image"}] * count, {"type": "text", "text": text}]}
        for (count, text), role in zip(messages, cycle(["user", "assistant"]))
    ]
    try:
        return template.render([{"role": "system", "content": system}] * bool(system) + conversation) or ""
    except LowerkitError:
        return ""

"""Reads a call's images and texts, in the forms that transformers and the chat services take."""

import base64
import binascii
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.evaluation.data_files import find_medium
from lowerkit.tasks.generation.messages import Message, read_messages
from lowerkit.tasks.image_text_to_text.template import list_image_parts

_SOURCE_KEYS = ("image", "path", "url", "base64", "image_url")


def read_chat(given: Any) -> tuple[list[Message], list[Any]]:
    """Return the messages, and their images in order. A message has only an image's `number` in that list."""
    sources: list[Any] = []

    def take_image(part: Any) -> Any:
        if not (isinstance(part, Mapping) and part.get("type") in ("image", "image_url")):
            return part
        sources.append(_find_source(part))
        return {"type": "image", "number": len(sources) - 1}

    def take_images(message: Any) -> Any:
        message = message.model_dump() if hasattr(message, "model_dump") else message
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            return {**message, "content": list(map(take_image, message["content"]))}
        return message

    messages = read_messages(list(map(take_images, _as_messages(given))), keeps_images=True)
    if list_image_parts([message for message in messages if message["role"] in ("system", "developer")]):
        raise LowerkitError("the system's message can hold no image. Put that in a message of the user's")
    return messages, sources


def _is_message(given: Any) -> bool:
    return isinstance(given, Mapping) or hasattr(given, "model_dump") or hasattr(given, "role")


def _as_messages(given: Any) -> list[Any]:
    """Any other input is one message of the user's: its images, and then its text if the last part is one."""
    parts = list(given) if isinstance(given, list | tuple) else [given]
    if not parts or any(map(_is_message, parts)):
        return parts
    texts = [parts.pop()] if isinstance(parts[-1], str) else []
    # A user's text must never open a file, and a path that is read as a text would get an answer that ignores it.
    if texts and os.path.isfile(texts[0]) and find_medium(Path(texts[0])) == "image":  # noqa: PTH113
        raise LowerkitError(f"{texts[0]} is an image, but a last text is the message. Give a question after it")
    content = [*({"type": "image", "image": part} for part in parts), *({"type": "text", "text": one} for one in texts)]
    return [{"role": "user", "content": content}]


def _find_source(part: Mapping[str, Any]) -> Any:
    """Return what `read_image` takes."""
    if not (key := next((key for key in _SOURCE_KEYS if part.get(key) is not None), None)):
        raise LowerkitError('a part of the type "image" needs a "path", or the "image" itself')
    source = part[key].get("url") if key == "image_url" and isinstance(part[key], Mapping) else part[key]
    if not isinstance(source, str):
        return source
    if source.lower().startswith(("http://", "https://")):
        raise LowerkitError(f"a pipeline downloads nothing, so save {source} and give its path")
    if key != "base64" and not source.startswith("data:"):
        return source
    try:
        return base64.b64decode(source.rpartition(",")[2])
    except (binascii.Error, ValueError) as error:
        raise LowerkitError(f"an image is not in base64: {error}") from error

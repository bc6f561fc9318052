"""Writes chat messages as the text on which the model was trained, by the file's own template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lowerkit.errors import LowerkitError, summary
from lowerkit.pipelines.text import read_text
from lowerkit.pte.stored_task import CHAT_TEMPLATE, TOKENIZER_CONFIG, StoredTask

Message = Mapping[str, Any]
_EXPECTED = 'a text, or a list of messages such as {"role": "user", "content": "Hello"}'


def read_messages(given: Any) -> list[Message]:
    messages = list(given) if isinstance(given, list | tuple) else [given]
    if not messages:
        raise LowerkitError(f"the list of messages is empty. This model takes {_EXPECTED}")
    for message in messages:
        if not isinstance(message, Mapping):
            raise LowerkitError(f"this model takes {_EXPECTED}, not {type(message).__name__}. Give one prompt a call")
        if not isinstance(message.get("role"), str) or "content" not in message:
            raise LowerkitError(f'a message needs a "role" and a "content", and one has {list(message)}')
    return [{**one, "role": one["role"].strip().lower(), "content": _read_content(one["content"])} for one in messages]


def _read_content(content: Any) -> str:
    """Return a message's text, which chat services also take as a list of parts."""
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        return "".join(read_text(part["text"]) for part in content)
    return read_text(content, "text as the content of a message")


class ChatTemplate:
    """The template is code from a file, so it runs in Jinja's sandbox."""

    def __init__(self, stored: StoredTask) -> None:
        self._stored = stored

    def render(self, messages: Sequence[Message]) -> str:
        """Return the prompt that asks for the assistant's next message."""
        if CHAT_TEMPLATE not in self._stored.files:
            raise LowerkitError(f"{self._stored.model} has no chat template, so it takes a text and not messages")
        config = self._stored.read_json(TOKENIZER_CONFIG)
        special_tokens = {name: token for name, token in config.items() if name.endswith("_token")}
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, **special_tokens
            )
        except Exception as error:
            raise LowerkitError(f"the model's chat template fails on these messages: {summary(error)}") from error

    @cached_property
    def _template(self) -> jinja2.Template:
        """The template, with the settings and the functions that its author could count on in transformers."""
        extensions = [jinja2.ext.LoopControlExtension, _GenerationTag]
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_format_today)
        return environment.from_string(self._stored.files[CHAT_TEMPLATE].decode())


class _GenerationTag(jinja2.ext.Extension):
    """A template may mark the assistant's words with this tag for training. It has no effect on the text."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it as a set.)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes for HTML, which a prompt must not have."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _format_today(pattern: str) -> str:
    return datetime.now().strftime(pattern)

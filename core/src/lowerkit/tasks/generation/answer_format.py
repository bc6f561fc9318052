"""Finds out how a model marks its reasoning and its tool calls, by having its chat template write made-up answers."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.call_syntax import (
    TAG,
    JsonObject,
    NameAndJson,
    PythonCall,
    QuotedByToken,
    Syntax,
    TaggedArguments,
    read_json,
)
from lowerkit.tasks.generation.prefixes import count_common_prefix
from lowerkit.tasks.generation.tool_calls import CallFormat, index_tools

_QUESTION, _CONTENT, _THOUGHT, _TOOL = "MadeUpQuestion", "MadeUpContent", "MadeUpThought", "made_up_tool"
_SIMPLE = {"key_a": "MadeUpA", "key_b": "Made'UpB"}
# A format counts as understood only if these arguments are read back as the template was given them.
_AWKWARD = {"key_a": "12", "key_b": "a, (b) {c}", "key_c": 1.5, "key_d": True, "key_e": {"list": [1, "é"]}}
_TYPES = {"key_a": "string", "key_b": "string", "key_c": "number", "key_d": "boolean", "key_e": "object"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": key} for key, kind in _TYPES.items()},
}
_TOOLS = [{"type": "function", "function": {"name": _TOOL, "description": "A tool.", "parameters": _PARAMETERS}}]
# Some templates offer tools but write no calls, and leave them in the content. Their models know one of these tags.
_CUSTOMARY_CALLS = {
    "<tool_call>": CallFormat(JsonObject("name", "arguments"), "<tool_call>", ",", "</tool_call>", False),
    "<|tool_call_start|>": CallFormat(PythonCall(), "<|tool_call_start|>[", ",", "]<|tool_call_end|>", False),
}


@dataclass(frozen=True)
class ReasoningMarkers:
    opening: str
    closing: str

    def split(self, text: str) -> tuple[str | None, str]:
        """Return the reasoning with which the text starts, if it does, and the rest."""
        if not text.lstrip().startswith(self.opening):
            return None, text
        reasoning, _, rest = text.lstrip().removeprefix(self.opening).partition(self.closing)
        return reasoning.strip(), rest.lstrip()


class AnswerFormat:
    """The format of one chat template's answers. Each part is derived when it is first needed."""

    def __init__(
        self, render: Callable[[Mapping[str, Any], bool], str | None], ends: Sequence[str], known: str
    ) -> None:
        """Take what is known of a template.

        Args:
            render: It runs the template on some variables, with or without the prompt that asks for an answer.
            ends: The tokens at which the model stops writing.
            known: All the strings of the template and the added tokens of the tokenizer.
        """
        self._render, self._ends, self._known = render, ends, known

    @cached_property
    def reasoning(self) -> ReasoningMarkers | None:
        with suppress(LowerkitError, ValueError):
            names = ("reasoning_content", "thinking", "reasoning")
            text = self._write({"content": _CONTENT, **dict.fromkeys(names, _THOUGHT)})
            before, closing, _ = _split_at(text, _THOUGHT, _CONTENT)
            # The prompt may have opened the reasoning already.
            opening = _drop_shared_start(before, self._write(None)).strip() or "".join(re.findall(TAG, before)[-1:])
            if opening and closing.strip():
                return ReasoningMarkers(opening, closing.strip())
        # Many templates only take the reasoning out of earlier answers, and never write it.
        return ReasoningMarkers("<think>", "</think>") if "</think>" in self._known else None

    @cached_property
    def calls(self) -> CallFormat | None:
        """The format of tool calls, or None if it is not understood."""
        with suppress(LowerkitError, ValueError):
            if _TOOL not in (text := self._write_calls("", _SIMPLE)):
                return next((one for tag, one in _CUSTOMARY_CALLS.items() if tag in self._known), None)
            syntax, start = _find_syntax(text)
            opening, closing = text[:start], text[syntax.read(text, start, {}).end :]
            separator, arguments = closing + opening, [_AWKWARD]
            with suppress(LowerkitError, ValueError):  # Some templates take only one call in an answer.
                twice = self._write_calls("", _SIMPLE, _SIMPLE)
                rest = twice[syntax.read(twice, start, {}).end :]
                separator, arguments = rest[: _find_syntax(rest)[1]], [_AWKWARD, {}]
            found = CallFormat(syntax, opening, separator, closing)
            trial = self._write_calls(_CONTENT if found.is_marked else "", *arguments)
            content, calls, _ = found.split(trial, index_tools(_TOOLS))
            if content.strip() in ("", _CONTENT) and [call.arguments for call in calls] == arguments:
                return found
        return None

    def _write(self, answer: Mapping[str, Any] | None, **variables: Any) -> str:
        """Return what the template writes after the user's question: this answer, or the prompt for one."""
        answers = [] if answer is None else [{"role": "assistant", **answer}]
        messages = [{"role": "user", "content": _QUESTION}, *answers]
        return (self._render({"messages": messages, **variables}, answer is None) or "").rpartition(_QUESTION)[2]

    def _write_calls(self, content: str, *arguments: Mapping[str, Any]) -> str:
        """Return the part of an answer with these calls that the model itself would write."""
        calls = [
            {"id": f"madeupid{number}", "type": "function", "function": {"name": _TOOL, "arguments": one}}
            for number, one in enumerate(arguments)
        ]
        before, after = _split_at(self._write({"content": _CONTENT}, tools=_TOOLS), _CONTENT)
        text = _drop_shared_start(self._write({"content": content, "tool_calls": calls}, tools=_TOOLS), before)
        text = text.removesuffix(after)
        return text[: min((text.index(end) for end in self._ends if end in text), default=None)]


def _find_syntax(text: str) -> tuple[Syntax, int]:
    """Return the syntax of the first call in the text, which has the simple arguments, and where that call starts."""
    start = text.index(_TOOL)
    for brace in re.finditer("{", text):
        try:
            value, _ = read_json(text, brace.start())
        except ValueError:
            continue
        if value == _SIMPLE and start < brace.start():
            return NameAndJson(text[start + len(_TOOL) : brace.start()]), start
        keys, values = list(value), list(value.values())
        if _TOOL in values and _SIMPLE in values:
            return JsonObject(keys[values.index(_TOOL)], keys[values.index(_SIMPLE)]), brace.start()
    _, after_name, before_value, between, _ = _split_at(text, _TOOL, "key_a", _SIMPLE["key_a"], "key_b")
    if after_name == "(":
        return PythonCall(has_raw_strings=f"'{_SIMPLE['key_b']}'" in text), start
    if after_name == "{" and (quote := before_value.removeprefix(":").strip()):
        return QuotedByToken(quote), start
    if (end := re.match(rf"\s*(?:{TAG})", between)) and (before_key := between[end.end() :].strip()):
        return TaggedArguments(after_name.rstrip().removesuffix(before_key), before_key, before_value, end[0]), start
    raise ValueError("the call has none of the known forms")


def _split_at(text: str, *marks: str) -> list[str]:
    """Return the texts before, between and after the marks. Raise a `ValueError` if they do not come in this order."""
    parts = []
    for mark in marks:
        before, text = text.split(mark, 1)
        parts.append(before)
    return [*parts, text]


def _drop_shared_start(text: str, other: str) -> str:
    """Return the text from where it differs from the other. A tag is never cut in two."""
    ours, theirs = (re.findall(rf"{TAG}|.", one, re.DOTALL) for one in (text, other))
    return "".join(ours[count_common_prefix(ours, theirs) :])

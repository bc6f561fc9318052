"""Finds the tool calls in a model's answer."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.call_syntax import TAG, Call, Syntax, Tools, make_pattern, skip


def index_tools(tools: Sequence[Mapping[str, Any]]) -> Tools:
    """Return the parameters of each tool by its name. A tool may be wrapped, as `{"function": ...}`."""
    index = {}
    for tool in tools:
        function = tool.get("function", tool)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise LowerkitError(f'each of the tools needs a "name", and one has none: {json.dumps(tool)[:80]}')
        parameters = function.get("parameters")
        properties = parameters.get("properties") if isinstance(parameters, dict) else None
        index[function["name"]] = properties if isinstance(properties, dict) else {}
    return index


@dataclass(frozen=True)
class CallFormat:
    """How a model writes a run of calls: the opening, the calls with a separator between them, and the closing.

    Attributes:
        is_written_back: The template writes a message's `tool_calls`. If not, they must stay in its content too.
    """

    syntax: Syntax
    opening: str
    separator: str
    closing: str
    is_written_back: bool = True

    @property
    def is_marked(self) -> bool:
        """Whether a marker opens the calls. If none does, as for bare JSON, only an answer's start can be a call."""
        return any(map(str.isalpha, self.opening))

    def split(self, text: str, tools: Tools) -> tuple[str, list[Call], list[str]]:
        """Return the text without its calls, the calls, and what is wrong with each that had to stay in the text."""
        # The first tag is enough to show that a call was meant.
        tag = re.match(TAG, self.opening.strip())
        opening, kept, place = make_pattern(tag[0] if tag else self.opening), "", 0
        calls: list[Call] = []
        faults: list[str] = []
        while found := opening.search(text, place) if self.is_marked else opening.match(text, place):
            try:
                run, end = self._read_run(text, skip(self.opening, text, found.start()), tools)
            except (ValueError, RecursionError) as error:
                if self.is_marked or (text.lstrip().startswith(("{", "[")) and any(name in text for name in tools)):
                    faults.append(str(error))
                kept, place = kept + text[place : found.end()], found.end()
            else:
                kept, place = kept + text[place : found.start()], end
                calls += run
            if not self.is_marked:
                break
        return kept + text[place:] if self.is_written_back else text, calls, faults

    def _read_run(self, text: str, start: int, tools: Tools) -> tuple[list[Call], int]:
        calls = [self._read_call(text, start, tools)]
        with suppress(ValueError):
            while True:
                calls.append(self._read_call(text, skip(self.separator, text, calls[-1].end), tools))
        return calls, skip(self.closing, text, calls[-1].end)

    def _read_call(self, text: str, start: int, tools: Tools) -> Call:
        call = self.syntax.read(text, start, tools)
        if call.name not in tools:
            raise ValueError(f"{call.name!r} is none of the tools")
        # This refuses NaN and half of a surrogate pair, which the next turn's prompt could not hold.
        json.dumps(call.arguments, allow_nan=False, ensure_ascii=False).encode()
        return call

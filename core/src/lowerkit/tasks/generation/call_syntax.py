"""The ways in which models spell one tool call. Each reader raises a `ValueError` for a call that is malformed."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

# By the name of each tool, these are the JSON schemas of its parameters.
Tools: TypeAlias = Mapping[str, Mapping[str, Any]]
TAG = r"<[^<>]+>|\[/?[A-Z_]+\]"
_NAME = re.compile(r"\s*([\w.-]+)")
# Such a string ends at the apostrophe after which the next argument, the next call or the end of their list comes.
_RAW_STRING = re.compile(r"\s*'(.*?)'(?=,\s*[\w.-]+=|\)(?:,\s*[\w.-]+\(|\]))", re.DOTALL)
_JSON = json.JSONDecoder(strict=False)  # Models write line breaks into strings as they are.


@dataclass(frozen=True)
class Call:
    """A call that has been read from a text.

    Attributes:
        end: The place in the text after it.
    """

    name: str
    arguments: dict[str, Any]
    end: int


class Syntax(Protocol):
    def read(self, text: str, start: int, tools: Tools, /) -> Call: ...


def make_pattern(marker: str) -> re.Pattern[str]:
    """Return a pattern for the marker in which white space is free, since models are not exact about it."""
    return re.compile(r"\s*" + r"\s*".join(map(re.escape, marker.split())))


def skip(marker: str, text: str, start: int) -> int:
    """Return the place after the marker, which must come next."""
    return _expect(make_pattern(marker), text, start).end()


def read_json(text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value that comes next, and the place after it."""
    return _JSON.raw_decode(text, skip("", text, start))


@dataclass(frozen=True)
class JsonObject:
    """A call such as `{"name": "add", "arguments": {"a": 1}}`."""

    name_key: str
    arguments_key: str

    def read(self, text: str, start: int, _tools: Tools, /) -> Call:
        call, end = read_json(text, start)
        if not isinstance(call, dict) or not isinstance(call.get(self.name_key), str):
            raise ValueError("it names no tool")
        # Models mix up these keys, and leave the key out for a tool that takes nothing.
        key = next((key for key in (self.arguments_key, "arguments", "parameters") if key in call), None)
        if key is None and len(call) > 1:
            raise ValueError(f'it has no "{self.arguments_key}"')
        return Call(call[self.name_key], _as_arguments(call.get(key, {})), end)


@dataclass(frozen=True)
class NameAndJson:
    """A call such as `add[ARGS]{"a": 1}`."""

    after_name: str

    def read(self, text: str, start: int, _tools: Tools, /) -> Call:
        name = _expect(_NAME, text, start)
        arguments, end = read_json(text, skip(self.after_name, text, name.end()))
        return Call(name[1], _as_arguments(arguments), end)


@dataclass(frozen=True)
class PythonCall:
    """A call such as `add(a=1, unit='m')`.

    Attributes:
        has_raw_strings: The template escapes nothing in a string, not even an apostrophe or a line break.
    """

    has_raw_strings: bool = False

    def read(self, text: str, start: int, _tools: Tools, /) -> Call:
        name, arguments = _expect(_NAME, text, start), {}
        place = skip("(", text, name.end())
        while not (closing := make_pattern(")").match(text, place)):
            key = _expect(_NAME, text, place)
            arguments[key[1]], place = self._read_value(text, skip("=", text, key.end()))
            place += text[place] == ","
        return Call(name[1], arguments, closing.end())

    def _read_value(self, text: str, start: int) -> tuple[Any, int]:
        """A comma or a bracket may be inside the value, which so ends at the first one that leaves it whole."""
        for end in re.compile("[,)]").finditer(text, start):
            with suppress(ValueError):
                return _read_literal(text[start : end.start()]), end.start()
        if self.has_raw_strings and (raw := _RAW_STRING.match(text, start)):
            return raw[1], raw.end()
        raise ValueError("an argument is not a plain value")


@dataclass(frozen=True)
class QuotedByToken:
    """A call such as `add{a:1,unit:<q>m<q>}`, which is JSON with bare keys and a token for the quotation mark."""

    quote: str

    def read(self, text: str, start: int, _tools: Tools, /) -> Call:
        name, quote = _expect(_NAME, text, start), re.escape(self.quote)
        parts = re.compile(rf"{quote}(.*?){quote}|([\w.$@-]+(?: [\w.$@-]+)*)(?=\s*:)|.", re.DOTALL)
        plain, depth = "", 0
        for part in parts.finditer(text, skip("", text, name.end())):
            plain += json.dumps(part[part.lastindex]) if part.lastindex else part[0]
            depth += (part[0] == "{") - (part[0] == "}")
            if not depth:
                return Call(name[1], _as_arguments(_JSON.decode(plain)), part.end())
        raise ValueError("its arguments do not end")


@dataclass(frozen=True)
class TaggedArguments:
    """A call such as `add<key>a</key><value>1</value>`, in which only the tool's schema tells a text from a number."""

    after_name: str
    before_key: str
    before_value: str
    after_value: str

    def read(self, text: str, start: int, tools: Tools, /) -> Call:
        name, arguments = _expect(_NAME, text, start), {}
        place = skip(self.after_name, text, name.end())
        while opening := make_pattern(self.before_key).match(text, place):
            key, place = _read_up_to(self.before_value.strip(), text, opening.end())
            value, place = _read_up_to(self.after_value.strip(), text, place)
            # Any other white space than the template's own belongs to the value, such as the indentation of code.
            value = value.removeprefix(self.before_value[len(self.before_value.rstrip()) :])
            value = value.removesuffix(self.after_value.removesuffix(self.after_value.lstrip()))
            arguments[key.strip()] = _convert(value, tools.get(name[1], {}).get(key.strip()))
        return Call(name[1], arguments, place)


def _expect(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    if match := pattern.match(text, start):
        return match
    rest = text[start:].strip()
    raise ValueError(f"{rest[:20]!r} is out of place" if rest else "it does not end")


def _read_up_to(marker: str, text: str, start: int) -> tuple[str, int]:
    if (end := text.find(marker, start)) < 0:
        raise ValueError(f"it lacks {marker}")
    return text[start:end], end + len(marker)


def _as_arguments(value: Any) -> dict[str, Any]:
    arguments = _JSON.decode(value) if isinstance(value, str) else value  # Chat services have them in a string.
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    return arguments


def _read_literal(text: str) -> Any:
    """Return a value that is spelled as in JSON or as in Python. Nothing is run."""
    with suppress(ValueError):
        return _JSON.decode(text)
    try:
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    except (SyntaxError, TypeError, MemoryError) as error:  # The last is how Python's parser refuses deep nesting.
        raise ValueError("an argument is not a plain value") from error


def _convert(text: str, schema: Any) -> Any:
    types = _list_types(schema)
    if "string" not in types or ("null" in types and text in ("null", "None")):
        with suppress(ValueError):
            return _read_literal(text)
    return text


def _list_types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    types = _as_list(schema.get("type")) + ["null"] * bool(schema.get("nullable"))
    types += ["string" for value in _as_list(schema.get("enum", schema.get("const"))) if isinstance(value, str)]
    return types + [kind for one in _as_list(schema.get("anyOf", schema.get("oneOf"))) for kind in _list_types(one)]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]

"""The process in which chat templates run. It is started as a script, and imports nothing of lowerkit.

A template is code from a file. Jinja's sandbox keeps it from reaching other objects, but not from looping for hours or
from filling the memory, and a single expression can do either. Only a process can be stopped in the middle of that.

Each line of standard input is a request in JSON, and each line of standard output is its answer.
"""

import faulthandler
import json
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
import jinja2.utils
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationTag(jinja2.ext.Extension):
    """A template may mark the assistant's words with this tag for training. It has no effect on the text."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it as a set.)

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(jinja2.utils.Namespace):
    """Jinja's own lets a template set the special attributes that Python looks up on an object."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name!r} in a namespace starts with an underscore")
        super().__setitem__(name, value)


class _MakeDict:
    """Stands in for the class `dict`, whose methods would change a dict that the sandbox holds immutable."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes for HTML, which a prompt must not have."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _format_today(format: str) -> str:
    return datetime.now().strftime(format)


def _make_environment() -> jinja2.Environment:
    """Return the settings and the functions that a template's author could count on in transformers."""
    extensions = [jinja2.ext.LoopControlExtension, _GenerationTag]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse, strftime_now=_format_today, namespace=_Namespace, dict=_MakeDict()
    )
    return environment


@lru_cache
def _compile(source: str) -> jinja2.Template:
    return _make_environment().from_string(source)


def _render(source: str, variables: dict[str, Any], most_characters: int) -> str | None:
    """Return the text, or None if it is too long."""
    pieces, length = [], 0
    for piece in _compile(source).generate(variables):
        pieces.append(piece)
        if (length := length + len(piece)) > most_characters:
            return None
    return "".join(pieces)


def _describe(source: str) -> dict[str, list[str]]:
    """Return the names that the template reads, and the strings that are written in it."""
    tree = _make_environment().parse(source)
    strings = [node.data for node in tree.find_all(nodes.TemplateData)]
    strings += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return {"variables": sorted(jinja2.meta.find_undeclared_variables(tree)), "strings": strings}


def _limit_memory(most_bytes: int) -> None:
    if sys.platform == "linux":  # No other system holds a process to this limit.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes if soft < 0 else min(most_bytes, soft), hard))


def main(most_bytes: int) -> None:
    _limit_memory(most_bytes)
    for line in sys.stdin:
        action, seconds, arguments = json.loads(line)
        # This timer is a thread in C, so it ends the process even in an operation that holds Python's lock.
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            answer = {"result": _render(**arguments) if action == "render" else _describe(**arguments)}
        except Exception as error:
            answer = {"error": type(error).__name__, "message": str(error)[:800]}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))

"""Chooses a wrapper's template and its identifiers, and fills the one with the other."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import jinja2

from lowerkit.cli.wrappers.escaping import write_comment
from lowerkit.cli.wrappers.languages import Language
from lowerkit.cli.wrappers.methods import WrappedMethod, WrappedValue, read_methods
from lowerkit.cli.wrappers.names import Scope, pascal_case
from lowerkit.cli.wrappers.task import read_run
from lowerkit.errors import LowerkitError, LowerkitWarning
from lowerkit.runtime.reading import Contents
from lowerkit.tasks.stored import read_task

_LOADER = jinja2.PackageLoader("lowerkit.cli.wrappers")
_TEMPLATES = jinja2.Environment(
    loader=_LOADER, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
)
_TEMPLATES.filters["comment"] = write_comment
# No name from the file can be mistaken for a word in a comment, a string or a directive, or for another's member.
_HARMLESS = re.compile(r'/\*(?s:.*?)\*/|//.*|"[^"\n]*"|#.*|(?<!\.)\.\w+|::\w+')


def write_wrapper(contents: Contents, language: Language, name: str, package: str | None = None) -> tuple[str, str]:
    """Return the name of the wrapper's class, which is as near to `name` as the language allows, and its source."""
    if contents.external and not language.reads_ptd:
        raise LowerkitError(
            f"{contents.name} has its weights in a .ptd, which ExecuTorch's Module cannot read in {language.name}. "
            "Save the program as one file"
        )
    stored = read_task(contents.data, contents.name)
    try:
        task = read_run(stored, contents) if stored else None
        template = f"{'task' if task else 'methods'}{language.suffixes[0]}.jinja"
        taken = _list_taken_words(template, language)
        members = Scope(taken)
        facts: dict[str, Any] = {"class_name": members.add(name, pascal_case, "model")}
        if task:
            options = [replace(one, name=members.add(one.name, language.style, "option")) for one in task.options]
            facts["task"] = replace(task, options=options)
        else:
            methods, facts["left_out"] = _choose_methods(contents, language)
            facts["methods"] = [_name_method(method, language, members, taken) for method in methods]
            facts["sharers"] = [method.name for method in methods if method.shares_state]
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise LowerkitError(f"{contents.name} has a damaged description of its methods") from error
    facts |= {"file": PurePath(contents.name).name, "needs_ptd": bool(contents.external), "package": package}
    source = _TEMPLATES.get_template(template).render(facts, language=language, literal=language.write_literal)
    return facts["class_name"], source


def _list_taken_words(template: str, language: Language) -> set[str]:
    """Return the language's keywords and types, and each word of the template's own code."""
    source, _, _ = _LOADER.get_source(_TEMPLATES, template)
    code = " ".join(text for _, kind, text in _TEMPLATES.lex(source) if kind == "data")
    types = [name for name, _ in (*language.tensors.values(), *language.scalars.values())]
    return set(re.findall(r"\w+", " ".join([_HARMLESS.sub(" ", code), language.reserved, *types])))


def _choose_methods(contents: Contents, language: Language) -> tuple[list[WrappedMethod], list[str]]:
    """Return the methods that the language can call, and a sentence on each of the others."""
    methods = read_methods(contents)
    obstacles = {method.name: obstacle for method in methods if (obstacle := method.find_obstacle(language))}
    reasons = [f"{name!r} is left out: {obstacle}" for name, obstacle in obstacles.items()]
    if len(obstacles) == len(methods):
        raise LowerkitError(". ".join([f"{language.name} can call no method of {contents.name}", *reasons]))
    for reason in reasons:
        warnings.warn(f"the method {reason}", LowerkitWarning, stacklevel=2)
    return [method for method in methods if method.name not in obstacles], reasons


def _name_method(
    method: WrappedMethod, language: Language, members: Scope, taken: set[str]
) -> tuple[str, str, WrappedMethod]:
    """Return the names of its function and of its result's class, and the method with identifiers for its values."""

    def rename(values: Sequence[WrappedValue], noun: str) -> list[WrappedValue]:
        scope = Scope(taken)
        return [replace(value, name=scope.add(value.name, language.style, noun)) for value in values]

    function = members.add(method.name, language.style, "method")
    result = members.add(f"{function} result", pascal_case, "method")
    return (
        function,
        result,
        replace(method, inputs=rename(method.inputs, "input"), outputs=rename(method.outputs, "output")),
    )

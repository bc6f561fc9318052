"""The option `tool_choice`, with which the answer must be a call whose arguments fit the schema of its tool."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.call_syntax import JsonObject, NameAndJson
from lowerkit.tasks.generation.json_constraint import FramedJson
from lowerkit.tasks.generation.json_schema import check_keywords
from lowerkit.tasks.generation.tool_calls import CallFormat

# The model decides whether to call a tool, and nothing holds it to a schema.
AUTO = "auto"
_REQUIRED = "required"
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def list_allowed_calls(choice: Any, tools: Sequence[Mapping[str, Any]], form: CallFormat | None) -> list[FramedJson]:
    """Return a call of each tool that the choice allows, in the format of the chat template."""
    if not tools:
        raise LowerkitError("tool_choice needs a list of messages, and tools to choose from")
    functions = {function["name"]: function for function in (tool.get("function", tool) for tool in tools)}
    if choice != _REQUIRED:
        named = choice.get("function", choice) if isinstance(choice, Mapping) else {"name": choice}
        if not isinstance(named, Mapping) or named.get("name") not in list(functions):
            advice = ". For an answer without calls, give no tools" if choice == "none" else ""
            known = ", ".join([AUTO, _REQUIRED, *functions])
            raise LowerkitError(f"tool_choice must be one of {known}, not {choice!r}{advice}")
        functions = {named["name"]: functions[named["name"]]}
    return [_frame_call(name, _read_parameters(function), form) for name, function in functions.items()]


def _read_parameters(function: Mapping[str, Any]) -> dict[str, Any]:
    parameters, what = function.get("parameters") or _NO_PARAMETERS, f"the tool {function['name']!r}"
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise LowerkitError(f"the parameters of {what} must be the JSON schema of an object")
    # transformers writes `nullable` for an optional parameter. A value that fits without it also fits with it.
    check_keywords(parameters, what, ignored=("nullable",))
    return {"type": "object", **parameters}


def _frame_call(name: str, parameters: Mapping[str, Any], form: CallFormat | None) -> FramedJson:
    match form:
        case CallFormat(JsonObject(name_key, arguments_key)):
            before, after = f"{{{json.dumps(name_key)}: {json.dumps(name)}, {json.dumps(arguments_key)}: ", "}"
        case CallFormat(NameAndJson(after_name)):
            before, after = name + after_name, ""
        case _:
            raise LowerkitError("tool_choice needs a chat template that writes the arguments of a call as JSON")
    return FramedJson(parameters, form.opening.lstrip() + before, after + form.closing.rstrip())

"""Reads the option `json_schema`, and refuses what would be passed over in silence."""

from collections.abc import Collection
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.messages import read_json_value

# These keywords hold a schema or a list of schemas.
_NESTING = (
    "additionalItems additionalProperties allOf anyOf contains contentSchema else if items not oneOf prefixItems "
    "propertyNames then unevaluatedItems unevaluatedProperties"
).split()
# These hold schemas by their names.
_NAMING = "$defs definitions dependentSchemas patternProperties properties".split()
# llguidance follows each of the other keywords that limits a value, or else refuses it by name.
_OTHERS = (
    "$anchor $comment $id $ref $schema const contentEncoding contentMediaType default dependentRequired deprecated "
    "description discriminator enum examples exclusiveMaximum exclusiveMinimum format maxContains maxItems maxLength "
    "maxProperties maximum minContains minItems minLength minProperties minimum multipleOf pattern readOnly required "
    "title type uniqueItems writeOnly"
).split()


def read_schema(given: Any) -> dict[str, Any]:
    """Return the schema that a dict or a model class of pydantic stands for."""
    schema = read_json_value("json_schema", given.model_json_schema() if hasattr(given, "model_json_schema") else given)
    if not isinstance(schema, dict):
        raise LowerkitError(f"json_schema must be a dict or a model class of pydantic, not {type(given).__name__}")
    check_keywords(schema, "json_schema")
    return schema


def check_keywords(schema: Any, what: str, place: str = "#", *, ignored: Collection[str] = ()) -> None:
    """A validator ignores a keyword that it does not know, so a misspelled limit would not hold."""
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            check_keywords(item, what, f"{place}/{index}", ignored=ignored)
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        is_note = keyword.startswith("x-") and keyword != "x-guidance"  # That one could loosen llguidance's checks.
        if keyword in _NESTING:
            check_keywords(value, what, f"{place}/{keyword}", ignored=ignored)
        elif keyword in _NAMING:
            for name, item in value.items() if isinstance(value, dict) else ():
                check_keywords(item, what, f"{place}/{keyword}/{name}", ignored=ignored)
        elif keyword == "$ref" and not str(value).startswith("#"):
            raise LowerkitError(f"{what} has a $ref to {value!r}, which is never read. Put that schema in $defs")
        elif keyword not in _OTHERS and keyword not in ignored and not is_note:
            raise LowerkitError(f"{what} has the unknown keyword {keyword!r} at {place}")

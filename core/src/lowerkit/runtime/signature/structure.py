"""The nesting of a model's inputs and outputs, as JSON that a .pte can carry.

A tree is None for a leaf, or {"kind", "children"} with "keys", "class" and "context" as needed.
"""

import json
import sys
from collections import namedtuple
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

from lowerkit.errors import LowerkitError
from lowerkit.runtime.signature.mappings import MappingStandIn
from lowerkit.upstream.trees import pytree

Tree: TypeAlias = dict[str, Any] | None


class Fields(dict[str, Any]):
    """This stands in for a class that the process has not imported. It is read by key, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return tuple(self.values())[key] if isinstance(key, int | slice) else super().__getitem__(key)


def describe(spec: Any) -> Tree:
    """Return the tree for one of pytree's specs."""
    if spec.is_leaf():
        return None
    children = [describe(child) for child in spec.children()]
    if spec.type in (tuple, list):
        return {"kind": spec.type.__name__, "children": children}
    if spec.type in (dict, MappingStandIn):
        keys = spec.context if spec.type is dict else spec.context[1]
        return {"kind": "dict", "keys": [_store_key(key) for key in keys], "children": children}
    is_named_tuple = spec.type is namedtuple
    kind = spec.context if is_named_tuple else spec.type
    tree = {"class": f"{kind.__module__}:{kind.__qualname__}", "children": children}
    if is_named_tuple:
        return {"kind": "namedtuple", "keys": list(kind._fields), **tree}
    sample = pytree.SUPPORTED_NODES[kind].unflatten_fn([object() for _ in children], spec.context)
    keys = [_unwrap_key(key) for key, _ in _list_fields(sample)]
    with suppress(TypeError, ValueError):
        tree["context"] = json.loads(json.dumps(spec.context))
    return {"kind": "object", "keys": keys, **tree}


def build(tree: Tree, leaves: Iterator[Any]) -> Any:
    """Put flat values together in the containers that the tree describes."""
    if tree is None:
        return next(leaves)
    children = [build(child, leaves) for child in tree["children"]]
    if tree["kind"] in ("tuple", "list"):
        return tuple(children) if tree["kind"] == "tuple" else children
    keys = [_restore_key(key) for key in tree["keys"]]
    if tree["kind"] == "dict":
        return dict(zip(keys, children, strict=True))
    kind = _find_class(tree["class"])
    if tree["kind"] == "namedtuple":
        fits = pytree.is_namedtuple_class(kind) and list(kind._fields) == keys
        if not fits:
            kind = _make_named_tuple(tree["class"], tuple(keys))
        return kind(*children)
    if kind in pytree.SUPPORTED_NODES and "context" in tree:
        return pytree.SUPPORTED_NODES[kind].unflatten_fn(children, tree["context"])
    return Fields(zip(keys, children, strict=True))


def leaves_of(tree: Tree, given: Any, name: str) -> list[Any]:
    """Take apart an argument. A list does for a tuple, and a mapping may have its keys in any order."""
    if tree is None:
        return [given]
    children = tree["children"]
    if tree["kind"] in ("tuple", "list", "namedtuple"):
        if not isinstance(given, list | tuple) or len(given) != len(children):
            found = f"{len(given)} items" if isinstance(given, list | tuple) else type(given).__name__
            raise LowerkitError(f"argument {name!r} must be a list or tuple of {len(children)} items, not {found}")
        items = list(given)
    else:
        keys = [_restore_key(key) for key in tree["keys"]]
        fields = given if isinstance(given, Mapping) else {_unwrap_key(key): item for key, item in _list_fields(given)}
        if set(fields) != set(keys):
            raise LowerkitError(f"argument {name!r} must have the keys {keys}, not {list(fields)}")
        items = [fields[key] for key in keys]
    parts = zip(children, items, _name_children(tree, name), strict=True)
    return [leaf for child, item, label in parts for leaf in leaves_of(child, item, label)]


def leaf_names(tree: Tree, name: str) -> list[str]:
    """Return a name for each leaf, such as "output.logits" or "output[1]"."""
    if tree is None:
        return [name]
    parts = zip(tree["children"], _name_children(tree, name), strict=True)
    return [leaf for child, label in parts for leaf in leaf_names(child, label)]


def _name_children(tree: dict[str, Any], name: str) -> list[str]:
    if "keys" in tree:
        return [f"{name}.{key}" for key in tree["keys"]]
    return [f"{name}[{index}]" for index in range(len(tree["children"]))]


def _list_fields(instance: Any) -> list[tuple[Any, Any]]:
    registered = pytree.SUPPORTED_NODES.get(type(instance))
    if registered is None:
        return []
    if registered.flatten_with_keys_fn is None:
        return list(enumerate(registered.flatten_fn(instance)[0]))
    return list(registered.flatten_with_keys_fn(instance)[0])


def _unwrap_key(key: Any) -> Any:
    """Return the mapping key, attribute name or index that one of pytree's key entries holds."""
    return next((getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field)), key)


def _store_key(key: Any) -> Any:
    try:
        return json.loads(json.dumps(key))
    except TypeError as error:
        raise LowerkitError(f"a key of the model's inputs or outputs, {key!r}, is no string or number") from error


def _restore_key(key: Any) -> Any:
    """Return a stored key as it was. JSON turns a tuple into a list."""
    return tuple(map(_restore_key, key)) if isinstance(key, list) else key


def _find_class(path: str) -> Any:
    """Return the class, or None. A file must not choose what gets imported, so only transformers' modules are."""
    module, _, name = path.partition(":")
    if module.startswith("transformers.") and "__" not in module:
        with suppress(ImportError):
            import_module(module)
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


@cache
def _make_named_tuple(path: str, fields: tuple[str, ...]) -> Any:
    name = path.replace(":", ".").rpartition(".")[2]
    return namedtuple(name if name.isidentifier() else "Output", fields, rename=True)

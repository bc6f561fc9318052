"""Records what each object in a model holds, so that whatever `forward` changes can be named and put back.

A deep copy would be simpler, but it doubles the weights, and many real models cannot be copied. A snapshot copies no
tensor: it notes which object sits in each place. `restore.py` looks after the values in the tensors.
"""

import functools
import gc
import random
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from lowerkit.upstream.pytorch import is_fake, registered_in, storage_of
from lowerkit.upstream.torchscript import read_attributes, write_attributes

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "numpy", "sympy", "lowerkit"})
# Loggers, queues, locks and files serve other threads too, so the standard library's objects are left alone but these.
_PLAIN_DATA_MODULES = frozenset({"argparse", "collections", "functools", "types"})
# A graph has an object for every op, and running it changes none of them.
_NEVER_CHANGED = (types.ModuleType, torch.fx.Graph, torch.fx.Node, ExportedProgram)
_CACHED_FUNCTION = type(functools.cache(len))
# No write to a NumPy array can be seen coming, so it is copied. A larger one is taken for a table that is only read.
_LARGEST_COPIED_ARRAY_BYTES = 2**24
# Caches outside the model are looked for this many references away from its code.
_REACH_OUTSIDE = 5
_ABSENT = object()

Contents = dict[Any, Any]


@dataclass(frozen=True)
class _Holder:
    """Something that holds values by key, such as a list or the attributes of an object."""

    read: Callable[[], Contents]
    # This makes it hold exactly the given contents again.
    write: Callable[[Contents], Any]
    # This is how a key is written after the holder's own path.
    key_format: str = ".{}"
    # Whether the values are objects of the model, which may hold more.
    holds_objects: bool = True


@dataclass(frozen=True)
class _Record:
    path: str
    holder: _Holder
    contents: Contents

    def list_changed_keys(self) -> list[Any]:
        now, before = self.holder.read(), self.contents
        return [key for key in before | now if not _is_same(before.get(key, _ABSENT), now.get(key, _ABSENT))]

    def has_changed(self) -> bool:
        return bool(self.list_changed_keys()) or list(self.holder.read()) != list(self.contents)

    def name(self, key: Any) -> str:
        return (self.path + self.holder.key_format.format(key)).removeprefix(".")


class Snapshot:
    """The models' attributes at every depth, as they were when this was made.

    Attributes:
        tensors: Each tensor in them, by its path.
        modules: Each module in them, also those that are not registered, such as in a plain list.
    """

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.modules: list[nn.Module] = []
        self._records: list[_Record] = []
        self._seen: dict[int, object] = {}
        self._functions: list[object] = []
        self._outside: list[_Record] = []
        self._cached_functions: list[Any] = []

        # The nearest path to an object is found first, and names it.
        pending: deque[tuple[str, Any]] = deque(("", model) for model in models)
        while pending:
            path, value = pending.popleft()
            if not self._is_new(value):
                continue
            if isinstance(value, types.FunctionType | _CACHED_FUNCTION):
                self._functions.append(value)
            elif isinstance(value, nn.Module):
                self.modules.append(value)
            elif isinstance(value, torch.Tensor):
                self.tensors[path if path not in self.tensors else f"{path} ({len(self.tensors)})"] = value
            pending += _record(path, value, self._records)

    def watch_caches_outside(self) -> None:
        """Also record the globals, closures and cached functions that the models' code refers to.

        They are not the model's own, so `restore` touches one only if a trace has left a fake tensor in it.
        """
        for function in self._functions:
            del self._seen[id(function)]
        level = self._functions
        for _ in range(_REACH_OUTSIDE):
            further: list[object] = []
            for value in filter(self._is_new, level):
                if isinstance(value, _CACHED_FUNCTION):
                    self._cached_functions.append(value)
                further += [held for _, held in _record("", value, self._outside, with_code=True)]
            level = further

    def list_changes(self) -> list[tuple[str, Any, Any]]:
        """List each place that holds another value by now, as its path, the old value and the new."""
        changes = []
        for record in self._records:
            if keys := record.list_changed_keys():
                now = record.holder.read()
                changes += [(record.name(key), record.contents.get(key), now.get(key)) for key in keys]
        return changes

    def restore(self) -> None:
        """Put every recorded object back in its place, and remove what has been added."""
        for record in self._records:
            if record.has_changed():
                record.holder.write(record.contents)
        for record in self._outside:
            if keys := record.list_changed_keys():
                now = record.holder.read()
                if _holds_a_fake([now.get(key) for key in keys]):
                    record.holder.write(record.contents)
        for function in self._cached_functions:
            # The collector's view is the only one that a cached function gives of its results.
            if function.cache_info().currsize and _holds_a_fake(gc.get_referents(function)):
                function.cache_clear()

    def _is_new(self, value: object) -> bool:
        if type(value) in _ATOMS or id(value) in self._seen:
            return False
        self._seen[id(value)] = value  # It is kept alive, so that no other object gets its id.
        return True


def _record(path: str, value: Any, records: list[_Record], *, with_code: bool = False) -> list[tuple[str, Any]]:
    """Add the records of one object, and return the objects that it holds, with their paths."""
    held = [(path, part) for part in _list_fixed_parts(value, with_code)]
    if isinstance(value, tuple):
        held += [(f"{path}[{index}]", item) for index, item in enumerate(value) if type(item) not in _ATOMS]
    for holder in _list_holders_of_code(value) if with_code and _is_users_function(value) else _list_holders(value):
        record = _Record(path, holder, holder.read())
        records.append(record)
        if holder.holds_objects:
            # A module's own tables are holders already, whose keys are written as its attributes.
            tables = {id(table) for table in registered_in(value)} if isinstance(value, nn.Module) else ()
            items = [(key, x) for key, x in record.contents.items() if type(x) not in _ATOMS and id(x) not in tables]
            held += [(record.name(key), item) for key, item in items]
    return held


def _list_fixed_parts(value: Any, with_code: bool) -> list[Any]:
    """List what an object refers to for good, such as the object of a bound method."""
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, frozenset):
        return list(value)
    if with_code and _is_users_function(value):
        return [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if with_code and isinstance(value, types.FunctionType):  # It may be a library's decorator around the user's code.
        return [getattr(value, "__wrapped__", None)]
    bases = value.__bases__ if isinstance(value, type) else [type(value)]
    return [base for base in bases if not _is_from_a_library(base)]


def _list_holders(value: Any) -> Iterator[_Holder]:
    """Yield a holder for each way in which the object can be changed."""
    if isinstance(value, type):
        if not _is_from_a_library(value):
            yield _hold_class_attributes(value)
        return
    if isinstance(value, dict):
        yield _hold_dict(value, "[{!r}]")
    elif isinstance(value, list | deque | set | bytearray):
        yield _hold_items(value)
    elif isinstance(value, torch.Tensor):
        yield _hold_tensor(value)
        if value.is_leaf and value.requires_grad:  # A `backward` in the model adds to its gradient.
            yield _Holder(lambda: {"grad": value.grad}, lambda old: setattr(value, "grad", old["grad"]))
    elif isinstance(value, torch.jit.ScriptModule):
        yield _Holder(lambda: read_attributes(value), lambda old: write_attributes(value, old))
    elif isinstance(value, np.ndarray):
        if value.flags.writeable and value.nbytes <= _LARGEST_COPIED_ARRAY_BYTES and not value.dtype.hasobject:
            yield _hold_state(value.tobytes, lambda old: np.copyto(value, np.ndarray(value.shape, value.dtype, old)))
    elif isinstance(value, torch.Generator):
        yield _hold_state(lambda: value.get_state().tolist(), lambda old: value.set_state(torch.ByteTensor(old)))
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield _hold_state(value.getstate, value.setstate)

    if isinstance(value, nn.Module):
        yield from (_hold_dict(table, ".{}") for table in registered_in(value))
        # A lazy module takes another class at its first call.
        yield _hold_state(lambda: type(value), lambda old: object.__setattr__(value, "__class__", old))
    if _has_open_attributes(value):
        if type(value).__dictoffset__:
            yield _hold_dict(object.__getattribute__(value, "__dict__"), ".{}")
        if slots := _find_slots(type(value)):
            yield _hold_slots(value, slots)


def _list_holders_of_code(function: types.FunctionType) -> Iterator[_Holder]:
    """Yield the variables outside a function that it can reach by name."""
    names = _list_names(function.__code__)
    modules = [value for name in names if isinstance(value := function.__globals__.get(name), types.ModuleType)]
    for namespace in (function.__globals__, *(vars(module) for module in modules if not _is_from_a_library(module))):
        yield _hold_names(namespace, names)
    for cell in function.__closure__ or ():
        yield _hold_slots(cell, {"cell_contents": vars(types.CellType)["cell_contents"]})
    yield _hold_dict(vars(function), ".{}")


def _hold_dict(held: dict[Any, Any], key_format: str) -> _Holder:
    # A subclass may forbid or redirect a change, so the methods of the class that stores the items are used.
    kind: Any = OrderedDict if isinstance(held, OrderedDict) else dict

    def write(old: Contents) -> None:
        kind.clear(held)
        for key, value in old.items():
            kind.__setitem__(held, key, value)

    return _Holder(lambda: dict(kind.items(held)), write, key_format)


def _hold_by_key(read: Callable[[], Contents], put: Callable[[Any, Any], Any], delete: Callable[[Any], Any]) -> _Holder:
    """Hold places that are set and deleted one at a time. Only those that have changed are touched."""

    def write(old: Contents) -> None:
        now = read()
        for key in now.keys() - old.keys():
            delete(key)
        for key, value in old.items():
            if now.get(key, _ABSENT) is not value:
                put(key, value)

    return _Holder(read, write)


def _hold_names(namespace: dict[str, Any], names: Iterable[str]) -> _Holder:
    def read() -> Contents:
        return {name: namespace[name] for name in names if name in namespace}

    return _hold_by_key(read, namespace.__setitem__, namespace.pop)


def _hold_items(held: Any) -> _Holder:
    kind: Any = next(kind for kind in (list, deque, set, bytearray) if isinstance(held, kind))

    def write(old: Contents) -> None:
        kind.clear(held)
        (kind.update if kind is set else kind.extend)(held, old.values())

    return _Holder(lambda: dict(enumerate(kind.__iter__(held))), write, "" if kind is set else "[{}]")


def _hold_slots(owner: object, slots: dict[str, Any]) -> _Holder:
    def read() -> Contents:
        contents = {}
        for name, slot in slots.items():
            with suppress(AttributeError, ValueError):  # The slot, or the cell of a closure, is empty.
                contents[name] = slot.__get__(owner)
        return contents

    return _hold_by_key(read, lambda name, x: slots[name].__set__(owner, x), lambda name: slots[name].__delete__(owner))


def _hold_class_attributes(owner: type) -> _Holder:
    def read() -> Contents:  # Python itself adds names with underscores, such as `__annotations__`, when asked for one.
        return {name: value for name, value in vars(owner).items() if not name.startswith("__") or name == "__call__"}

    return _hold_by_key(read, functools.partial(setattr, owner), functools.partial(delattr, owner))


def _hold_tensor(tensor: torch.Tensor) -> _Holder:
    """Hold the memory that a tensor stands for, which `tensor.data = ...` and `resize_` change."""
    is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    alias = tensor.data if is_dense else None

    def read() -> Contents:
        place = (storage_of(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
        return {"data": place, "requires_grad": tensor.requires_grad}

    def write(old: Contents) -> None:
        tensor.data = alias  # type: ignore[assignment]
        if tensor.is_leaf:
            tensor.requires_grad = old["requires_grad"]

    return _Holder(read if is_dense else dict, write, holds_objects=False)


def _hold_state(read: Callable[[], Any], write: Callable[[Any], Any]) -> _Holder:
    """Hold an object that is read and written as a whole."""
    return _Holder(lambda: {"": _ByValue(read())}, lambda old: write(old[""].value), "", holds_objects=False)


@dataclass(frozen=True)
class _ByValue:
    value: Any


def _is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_is_same, old, new))
    if type(old) is torch.Size:  # To compare a symbolic size would add a guard to the trace.
        return str(old) == str(new)
    return (type(old) in _ATOMS or type(old) is _ByValue) and bool(old == new)


def _holds_a_fake(values: list[Any]) -> bool:
    """Return whether a fake tensor or a symbolic size is among the values, or a few references into them."""
    seen: set[int] = set()
    for _ in range(_REACH_OUTSIDE):
        if any(isinstance(x, torch.SymInt) or (isinstance(x, torch.Tensor) and is_fake(x)) for x in values):
            return True
        data = [x for x in values if id(x) not in seen and not isinstance(x, type | types.FunctionType)]
        seen.update(map(id, data))
        values = gc.get_referents(*(x for x in data if not isinstance(x, (torch.Tensor, *_NEVER_CHANGED))))
    return False


def _has_open_attributes(value: object) -> bool:
    module = str(type(value).__module__).partition(".")[0]
    is_plain = module not in sys.stdlib_module_names or module in _PLAIN_DATA_MODULES
    return is_plain and not isinstance(value, _NEVER_CHANGED)


def _is_from_a_library(value: Any) -> bool:
    module = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return str(module).partition(".")[0] in _LIBRARIES


def _is_users_function(value: object) -> bool:
    if not isinstance(value, types.FunctionType):
        return False
    return str(value.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES


def _find_slots(kind: type) -> dict[str, Any]:
    with_slots = [vars(base) for base in kind.__mro__ if vars(base).get("__slots__")]
    return {name: x for base in with_slots for name, x in base.items() if isinstance(x, types.MemberDescriptorType)}


def _list_names(code: types.CodeType) -> list[str]:
    """List the globals and attributes that the code, or a function inside it, mentions."""
    inner = [name for x in code.co_consts if isinstance(x, types.CodeType) for name in _list_names(x)]
    return [*code.co_names, *inner]

"""Runs a delegate that this host's runtime lacks, by having the runtime call its plugin's simulator.

`bridge.cpp` is the other side: a backend of the runtime whose functions call back into this module.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int32, c_size_t, c_void_p, string_at
from functools import cache, partial, wraps
from typing import Any

import torch

from lowerkit.errors import LowerkitError, summary
from lowerkit.runtime.bridge_library import load_library
from lowerkit.runtime.simulation import Blob, Simulation, Simulator
from lowerkit.upstream import runtime
from lowerkit.upstream.file_outline import DTYPES

# The runtime has no way to unregister a backend. These are the ids that lead here.
_registered: set[str] = set()
_simulations: "weakref.WeakValueDictionary[int, Simulation]" = weakref.WeakValueDictionary()
_lock = threading.Lock()
# This holds what the runtime is doing for a thread: its `simulators`, the simulations `loaded` so far, and an `error`.
_current = threading.local()


class _Spec(ctypes.Structure):
    _fields_ = (("key", c_char_p), ("data", c_void_p), ("size", c_size_t))


class _View(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("sizes", POINTER(c_int32)),
        ("rank", c_size_t),
        ("bytes", c_size_t),
        ("dtype", c_int),
    )


def native_delegates() -> frozenset[str]:
    """Return the ids of the delegates that the runtime runs by itself."""
    return runtime.delegates() - _registered


def register(delegate_ids: Iterable[str]) -> None:
    """Have the runtime hand these delegates to the bridge from now on."""
    with _lock:
        for name in set(delegate_ids) - _registered:
            if not _call("lowerkit_register", name.encode(), _init, _execute):
                raise LowerkitError(f"the runtime has no room for another delegate, {name}")
            _registered.add(name)


@contextmanager
def loading(simulators: Mapping[str, Simulator]) -> Iterator[list[Simulation]]:
    """Methods loaded in this block call `simulators`, by delegate id, for as long as the list is kept."""
    register(simulators)
    _current.simulators, _current.loaded = simulators, []
    try:
        with passing_errors():
            yield _current.loaded
    finally:
        del _current.simulators, _current.loaded


@contextmanager
def passing_errors() -> Iterator[None]:
    """An exception cannot pass through the runtime, which reports only a code. This raises it on the other side."""
    try:
        yield
    except RuntimeError:
        error = vars(_current).pop("error", None)
        if isinstance(error, Exception):
            raise LowerkitError(f"the simulator of a delegate failed: {summary(error, 3)}") from error
        if error is not None:
            raise error from None
        raise


@cache
def library() -> ctypes.CDLL:
    """Return the C++ side, or raise a LowerkitError if it cannot be built."""
    return load_library()


def _callback(prototype: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function callable from C++. If it raises, it returns 0, and the error is kept for `passing_errors`."""

    def wrap(function: Callable[..., Any]) -> Any:
        @wraps(function)
        def guarded(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except BaseException as error:
                _current.error = error
                return 0

        return prototype(guarded)

    return wrap


@_callback(CFUNCTYPE(c_void_p, c_char_p, c_char_p, c_void_p, c_size_t, POINTER(_Spec), c_size_t, c_void_p))
def _init(name: bytes, method: bytes, payload: int, size: int, specs: Any, count: int, data_map: int | None) -> int:
    """Load one delegate call with its simulator, and return the handle that the runtime will give to `_execute`."""
    settings = {spec.key.decode(): string_at(spec.data, spec.size) for spec in specs[:count]}
    blob = Blob(method.decode(), _copy_bytes(payload, size), settings, partial(_read_named_data, data_map))
    simulation = _current.simulators[name.decode()](blob)
    _current.loaded.append(simulation)
    _simulations[id(simulation)] = simulation
    return id(simulation)


@_callback(CFUNCTYPE(c_bool, c_void_p, POINTER(c_void_p), c_size_t))
def _execute(handle: int, arguments: Any, count: int) -> bool:
    """Run one delegate call. Its arguments are its inputs, and then the tensors that are to take its results."""
    simulation = _simulations[handle]
    values = [c_void_p(address) for address in arguments[:count]]
    results = simulation.run([_read_tensor(value) for value in values[: simulation.inputs]])
    for value, result in zip(values[simulation.inputs :], results, strict=True):
        if simulation.converts_results:
            planned = _view_tensor(value)
            result = result.to(DTYPES[planned.dtype]).reshape(result.shape if planned.rank else ())
        _write_tensor(value, result)
    return True


def _read_named_data(data_map: int | None, key: str) -> bytes:
    copies: list[bytes] = []
    keep_copy = CFUNCTYPE(None, c_void_p, c_size_t)(lambda data, size: copies.append(_copy_bytes(data, size)))
    _call("lowerkit_named_data", c_void_p(data_map), key.encode(), keep_copy)
    if not copies:
        raise KeyError(f"the program has no named data {key!r}")
    return copies[0]


def _read_tensor(value: c_void_p) -> torch.Tensor:
    view = _view_tensor(value)
    tensor = torch.empty(view.sizes[: view.rank], dtype=DTYPES[view.dtype])
    ctypes.memmove(tensor.data_ptr(), view.data, view.bytes)
    return tensor


def _write_tensor(value: c_void_p, result: torch.Tensor) -> None:
    sizes: Sequence[int] = result.shape
    fits = _call("lowerkit_resize", value, (c_int32 * len(sizes))(*sizes), c_size_t(len(sizes)))
    view = _view_tensor(value)
    if not fits or result.dtype != DTYPES[view.dtype]:
        planned = f"{DTYPES[view.dtype]} {view.sizes[: view.rank]}"
        raise ValueError(f"it returned {result.dtype} {list(sizes)}, where the program has room for {planned}")
    contiguous = result.contiguous()
    ctypes.memmove(view.data, contiguous.data_ptr(), view.bytes)


def _view_tensor(value: c_void_p) -> _View:
    view = _View()
    if not _call("lowerkit_view", value, ctypes.byref(view)):
        raise TypeError("an argument of the delegate call is not a tensor")
    return view


def _copy_bytes(address: int, size: int) -> bytes:
    """Copy memory of any size, which `string_at` does only up to 2 GB."""
    return bytes((ctypes.c_char * size).from_address(address)) if size else b""


def _call(name: str, *arguments: Any) -> bool:
    """Call a function of bridge.cpp, and return whether it succeeded."""
    function = library()[name]
    function.restype = c_bool
    return function(*arguments)

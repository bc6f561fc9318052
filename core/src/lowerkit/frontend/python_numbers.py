"""Lets `len`, `int`, `float` and `bool` in a model's code give what is known only when the program runs."""

import builtins
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from lowerkit import ir
from lowerkit.ir import provenance
from lowerkit.upstream.pytorch import is_fake

_len = len
_DTYPES: dict[type, torch.dtype] = {int: torch.int64, float: torch.float64, bool: torch.bool}


@contextmanager
def sizes_kept_symbolic(files: Collection[str]) -> Iterator[None]:
    """Replace `len` everywhere, and `int` and `float` in these of the model's files.

    Python makes an int of whatever `__len__` returns, so no mode of torch can do this. The first `len` fixes the size
    and hides the others, so their files are not known. All threads see the replacements, which give another result only
    for a fake tensor or a symbolic number.
    """
    loaded = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    namespaces = [names for names in loaded if names.get("__file__") in files]
    with patch.object(builtins, "len", _symbolic_len), _defined_in(namespaces, ("int", "float")):
        yield


@contextmanager
def values_kept_symbolic(error: BaseException) -> Iterator[None]:
    """Replace `int`, `float` and `bool` in those of the model's modules that a failed trace was in."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    namespaces = [frame.f_globals for frame in frames if provenance.is_users_file(frame.f_code.co_filename)]
    with _defined_in(namespaces, ("int", "float", "bool")):
        yield


@contextmanager
def _defined_in(namespaces: Sequence[dict[str, Any]], types: Collection[str]) -> Iterator[None]:
    """Within the block, give each namespace the replacement for each of these types whose name it does not have."""
    added = [(names, name) for names in namespaces for name in types if name not in names]
    try:
        for names, name in added:
            names[name] = _REPLACEMENTS[name]
        yield
    finally:
        for names, name in added:
            names.pop(name, None)


def _symbolic_len(sized: Any, /) -> Any:
    is_traced = issubclass(type(sized), torch.Tensor) and is_fake(sized) and sized.dim() > 0
    if is_traced and provenance.is_users_file(sys._getframe(1).f_code.co_filename):
        return sized.shape[0]
    return _len(sized)


class _SymbolicConversion(type):
    """The metaclass of a replacement for the built-in type `real`, which keeps a symbolic number symbolic."""

    real: type

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.Tensor) and is_fake(args[0]):
            args = (args[0].to(_DTYPES[cls.real]).item(),)
        if args and isinstance(args[0], ir.SYMBOLIC):
            if cls.real is bool:
                return args[0] if isinstance(args[0], torch.SymBool) else args[0] != 0
            return torch.sym_int(args[0]) if cls.real is int else torch.sym_float(args[0])
        return cls.real(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.real)


_REPLACEMENTS = {real.__name__: _SymbolicConversion(real.__name__, (), {"real": real}) for real in _DTYPES}

"""How a pipeline tells its caller that an input or a result was cut, and which one."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from lowerkit.errors import LowerkitError, LowerkitWarning

# While an item of a batch is read, a warning starts with these words.
_PLACE = ContextVar("place", default="")


def map_batch(function: Callable[[Any], Any], batch: Iterable[Any]) -> list[Any]:
    """Return the function's result for each item. Its warnings and errors say which item they are about."""
    results = []
    for index, item in enumerate(batch):
        place = f"at index {index} of the batch: "
        before = _PLACE.set(place)
        try:
            results.append(function(item))
        except LowerkitError as error:
            raise LowerkitError(f"{place}{error}") from error
        finally:
            _PLACE.reset(before)
    return results


def warn_each_time(message: str) -> None:
    """Issue a `LowerkitWarning` at the line that called lowerkit, however often that line has had it before.

    Python shows what `warnings.warn` issues only once for each line, so a loop would hear of its first cut and of no
    other. It remembers that in a registry, and this warning has none. The caller's filters still apply.
    """
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).partition(".")[0] == "lowerkit":
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    warnings.warn_explicit(_PLACE.get() + message, LowerkitWarning, frame.f_code.co_filename, frame.f_lineno, module)

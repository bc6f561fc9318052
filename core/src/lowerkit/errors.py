"""The error and the warning that lowerkit raises.

The error's subclasses are not public. They let lowerkit tell causes apart without reading a message.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class LowerkitError(Exception):
    """Something that the caller can put right. The message says what, where and how."""


class ExportError(LowerkitError):
    """torch.export cannot capture the model."""


class DynamicSizeError(LowerkitError):
    """An op can be lowered for only some of the sizes that a dynamic dimension may have."""


class DeviceError(LowerkitError):
    """A device cannot be set up or reached. That is no op's fault, so nothing may fall back because of it."""


class LowerkitWarning(UserWarning):
    """The program is usable, but is slower, less checked or fit for fewer devices than was asked for.

    If it tells of an exception in a backend, that exception is its `__cause__`.
    """


def summary(error: BaseException, lines: int = 1) -> str:
    """Return the start of another library's error, which often runs to pages."""
    text = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(text[:lines])[:800]}"


def one_of(option: str, given: object, allowed: Collection[str]) -> str:
    """Return the allowed word that the user meant, in whatever letter case and with whatever separators."""
    for word in allowed:
        if isinstance(given, str) and _normalize(given) == _normalize(word):
            return word
    raise LowerkitError(f"no {option} {given!r}. The choices: {', '.join(allowed)}")


def _normalize(word: str) -> str:
    return "".join(letter for letter in word if letter.isalnum()).lower()


@contextmanager
def blamed_on(who: str) -> Iterator[None]:
    """Turn an exception in code that is not lowerkit's into a LowerkitError that says whose code it is."""
    try:
        yield
    except LowerkitError:
        raise
    except Exception as error:
        raise LowerkitError(f"{who} raised {summary(error)}") from error


def read_items(items: Iterable[Any], what: str) -> Iterator[Any]:
    """Yield the items of the user's iterable, and blame `what` for an exception in getting one."""
    with blamed_on(what):
        for item in items:  # noqa: UP028  (`yield from` would close the user's generator with this one.)
            yield item

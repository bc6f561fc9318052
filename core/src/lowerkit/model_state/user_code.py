"""Runs the code that the user passes to `lower`, other than the model: iterators of inputs, and a metric."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lowerkit.errors import blamed_on

_END = object()


@contextmanager
def running_users_code(what: str) -> Iterator[None]:
    """Report an exception in the block as one from `what`."""
    with blamed_on(what):
        yield


def read_items(items: Iterable[Any], what: str) -> Iterator[Any]:
    """Yield the items of the user's iterable. Only getting each of them counts as the user's code."""
    with running_users_code(what):
        iterator = iter(items)
    while True:
        with running_users_code(what):
            item = next(iterator, _END)
        if item is _END:
            return
        yield item

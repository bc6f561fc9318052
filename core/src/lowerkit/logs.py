"""lowerkit's loggers, and the muting of the logs and warnings of the libraries that it calls."""

import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from tqdm import tqdm

from lowerkit.errors import LowerkitWarning

log = logging.getLogger("lowerkit")
# This logger gets the name of each stage as it starts.
progress = log.getChild("progress")

_LIBRARIES = "coremltools executorch huggingface_hub sentence_transformers torch torchao transformers".split()
_FILE_OF_A_LIBRARY = re.compile(rf"-packages[/\\]({'|'.join(_LIBRARIES)})[/\\]")
# This is held while the libraries are muted. The settings of logging and warnings are those of the whole process.
_MUTED = threading.Lock()


def show_progress(items: Iterable[Any] | None, what: str, unit: str, total: int | None = None) -> "tqdm[Any]":
    """Return a progress bar. It is on the real stderr, and shows only if that is a terminal."""
    return tqdm(items, what, total, unit=unit, leave=False, disable=None, file=sys.__stderr__)


def announce(message: str) -> None:
    """Log a message for the user, and show it above the progress bars if there is a terminal."""
    log.info(message)
    if sys.__stderr__ and sys.__stderr__.isatty():
        tqdm.write(message, file=sys.__stderr__)


@contextmanager
def quiet() -> Iterator[None]:
    """Mute what the libraries log and warn of, unless the environment variable LOWERKIT_DUMP is set.

    The log records of the user's code, of plugins and of lowerkit get through, as does a LowerkitWarning.
    """
    if not _MUTED.acquire(blocking=False):
        yield
        return
    with ExitStack() as stack:
        stack.callback(_MUTED.release)
        stack.callback(setattr, logging, "basicConfig", logging.basicConfig)
        logging.basicConfig = partial(_configure_unless_default, logging.basicConfig)
        if not os.environ.get("LOWERKIT_DUMP"):
            stack.callback(logging.setLogRecordFactory, logging.getLogRecordFactory())
            logging.setLogRecordFactory(partial(_make_muted_record, logging.getLogRecordFactory()))
            stack.enter_context(_mute_warnings())
        yield


def _make_muted_record(make_record: Callable[..., logging.LogRecord], *args: Any, **kwargs: Any) -> logging.LogRecord:
    """Put a library's record below every level, so that no handler takes it.

    The levels of their loggers would not do: each sets its own as it is imported, and ExecuTorch uses the root logger.
    """
    record = make_record(*args, **kwargs)
    if _FILE_OF_A_LIBRARY.search(record.pathname):
        record.levelno = -1
    return record


def _configure_unless_default(configure: Callable[..., None], **settings: Any) -> None:
    """Ignore a `logging.basicConfig` that asks only for the defaults, since it would disable the user's own later.

    ExecuTorch calls it so, and also calls `logging.info`, which calls it if the root logger has no handler.
    """
    if settings not in ({}, {"level": logging.WARNING}):
        configure(**settings)


@contextmanager
def _mute_warnings() -> Iterator[None]:
    """Drop every warning but a LowerkitWarning, and issue each of those once when the block ends.

    The category decides and not the file, since the C++ of torch and NumPy warns in the name of its Python caller.
    The warnings wait because the user's filters may turn one into an exception, which must not pass for a failure of
    the rule or hook that warned.
    """
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", LowerkitWarning)
            yield
    finally:
        # A library may have switched its own warnings on again, so the category is checked once more.
        distinct = {str(entry.message): entry for entry in caught if issubclass(entry.category, LowerkitWarning)}
        for entry in distinct.values():
            warnings.warn_explicit(entry.message, entry.category, entry.filename, entry.lineno)

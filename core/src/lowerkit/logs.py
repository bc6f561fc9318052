"""lowerkit's loggers, and the muting of the logs and warnings of the libraries that it calls."""

import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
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
        stack.enter_context(_protect_root_logger())
        if not os.environ.get("LOWERKIT_DUMP"):
            stack.enter_context(_mute_log_records())
            stack.enter_context(_mute_warnings())
        yield


@contextmanager
def _mute_log_records() -> Iterator[None]:
    """Put the libraries' records below every level, so that no handler takes them.

    The levels of their loggers would not do: each sets its own as it is imported, and ExecuTorch uses the root logger.
    """
    make_record = logging.getLogRecordFactory()

    def make_muted_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if _FILE_OF_A_LIBRARY.search(record.pathname):
            record.levelno = -1
        return record

    logging.setLogRecordFactory(make_muted_record)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)


@contextmanager
def _protect_root_logger() -> Iterator[None]:
    """Ignore a `logging.basicConfig` that asks only for the defaults, since it would disable the user's own later.

    ExecuTorch calls it so, and also calls `logging.info`, which calls it if the root logger has no handler.
    """
    configure = logging.basicConfig

    def configure_unless_default(**settings: Any) -> None:
        if settings not in ({}, {"level": logging.WARNING}):
            configure(**settings)

    logging.basicConfig = configure_unless_default
    try:
        yield
    finally:
        logging.basicConfig = configure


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

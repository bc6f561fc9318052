"""lowerkit's loggers, and the muting of the libraries that it calls.

The libraries, the plugins and the user's code call each other and share the process's streams. So the call stack
decides what is muted: a write or a log record is noise if the code that it comes from belongs to a library.
"""

import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from types import FrameType
from typing import Any, TextIO

from tqdm import tqdm

from lowerkit.errors import LowerkitWarning

log = logging.getLogger("lowerkit")
# This logger gets the name of each stage as it starts.
progress = log.getChild("progress")

# These packages are muted, and so is whatever they import while it is being imported.
_LIBRARIES = frozenset(
    {"coremltools", "executorch", "functorch", "torch", "torchao", "torchgen"}
    | {"huggingface_hub", "sentence_transformers", "transformers"}
)
# These packages write on behalf of their caller, so the caller decides. A progress bar belongs to whoever loops.
_MESSENGERS = frozenset({"colorama", "logging", "pprint", "traceback", "tqdm", "warnings"})

# The streams, the settings of logging and warnings, and torch.export's own settings are all process-wide.
_ONE_AT_A_TIME = threading.RLock()


def show_progress(items: Iterable[Any] | None, what: str, unit: str, total: int | None = None) -> "tqdm[Any]":
    """Return a progress bar. It is on the real stderr, which is never muted, and shows only if that is a terminal."""
    return tqdm(items, what, total, unit=unit, leave=False, disable=None, file=sys.__stderr__)


@contextmanager
def quiet() -> Iterator[None]:
    """Mute what the libraries print and log on this thread, unless the environment variable LOWERKIT_DUMP is set.

    The prints and log records of the user's code, of plugins and of lowerkit get through, as does a LowerkitWarning.
    """
    with _ONE_AT_A_TIME, ExitStack() as stack:
        is_noise = stack.enter_context(_detect_noise())
        stack.enter_context(_protect_root_logger(is_noise))
        if not os.environ.get("LOWERKIT_DUMP"):
            stack.enter_context(_mute_warnings())
            stack.enter_context(_mute_log_records(is_noise))
            # A stream is None in a process that has no console.
            if sys.stdout is not None:
                stack.enter_context(redirect_stdout(_MutedStream(sys.stdout, is_noise)))
            if sys.stderr is not None:
                stack.enter_context(redirect_stderr(_MutedStream(sys.stderr, is_noise)))
        yield


@contextmanager
def _detect_noise() -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether a library is calling it, on this thread and within this block."""
    thread, active = threading.get_ident(), True

    def is_noise() -> bool:
        return active and threading.get_ident() == thread and _is_called_by_library()

    try:
        yield is_noise
    finally:
        # A library that was imported meanwhile may have given a muted stream to a log handler for good.
        active = False


def _is_called_by_library() -> bool:
    """Return whether the code that is writing belongs to a library, or to a module that a library is importing."""
    packages = _list_calling_packages()
    if next(packages, None) in _LIBRARIES:
        return True
    importing = False
    for package in packages:
        if package == "lowerkit":
            break  # The frames further out only led to this lowering.
        if importing and package in _LIBRARIES:
            return True
        importing = package == "importlib"
    return False


def _list_calling_packages() -> Iterator[str]:
    """Yield the package of each frame on the call stack, innermost first, except those that only pass text on."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        # A function such as torch.fx's `print_tabular` prints because its caller asked for that.
        prints_on_request = package in _LIBRARIES and frame.f_code.co_name.startswith(("print_", "_print_"))
        if module != __name__ and package not in _MESSENGERS and not prints_on_request:
            yield package
        frame = frame.f_back


class _MutedStream:
    """This stands in for a stream, and drops the writes that are noise."""

    def __init__(self, stream: TextIO, is_noise: Callable[[], bool]) -> None:
        self._stream = stream
        self._is_noise = is_noise

    def write(self, text: str) -> int:
        if self._is_noise():
            return len(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _mute_log_records(is_noise: Callable[[], bool]) -> Iterator[None]:
    """Put the records that are noise below every level, so that no handler takes them, whatever its stream."""
    make_record = logging.getLogRecordFactory()

    def make_muted_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if is_noise():
            record.levelno = -1
        return record

    logging.setLogRecordFactory(make_muted_record)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)


@contextmanager
def _protect_root_logger(is_noise: Callable[[], bool]) -> Iterator[None]:
    """Keep the libraries from configuring the root logger, which is for the user to do.

    ExecuTorch calls `logging.basicConfig`, and also `logging.info`, which calls it if the root logger has no handler.
    """
    configure = logging.basicConfig

    def configure_unless_noise(**settings: Any) -> None:
        if not is_noise():
            configure(**settings)

    logging.basicConfig = configure_unless_noise
    try:
        yield
    finally:
        logging.basicConfig = configure


@contextmanager
def _mute_warnings() -> Iterator[None]:
    """Drop every warning but a LowerkitWarning, and issue each of those once when the block ends.

    The category decides and not the stack, since the C++ of torch and NumPy warns in the name of its Python caller.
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

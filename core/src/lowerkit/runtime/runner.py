"""Runs a .pte on ExecuTorch's runtime, with the model's own calling convention."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowerkit import files
from lowerkit.errors import LowerkitError, LowerkitWarning, summary
from lowerkit.runtime import bridge, plugins, reading
from lowerkit.runtime.held_log import log_held_back
from lowerkit.runtime.loaded import Loadable, LoadedProgram
from lowerkit.runtime.signature import structure
from lowerkit.runtime.signature.signature import Signature
from lowerkit.runtime.simulation import Simulator
from lowerkit.upstream import runtime
from lowerkit.upstream.file_outline import Pte

# The runtime has one thread pool, and replacing it breaks every method that is loaded.
_RUNNERS: "weakref.WeakSet[Runner]" = weakref.WeakSet()
_POOL_LOCK = threading.RLock()


class Runner:
    """A loaded program. Calls from several threads take turns. Make one with `lowerkit.load`."""

    def __init__(
        self,
        data: Pte,
        name: str,
        threads: int | None = None,
        simulators: Mapping[str, Simulator] = {},
        weights: Path | None = None,
    ) -> None:
        contents = reading.read_intact(data, name)
        if weights:
            reading.check_weights(weights, contents.external)
        elif contents.external:
            raise LowerkitError(f"{name} has its weights in a .ptd file: give its path as weights")
        simulators = {
            delegate_id: simulators.get(delegate_id) or _find_simulator(contents, delegate_id)
            for delegate_id in sorted(set(contents.delegates) - bridge.native_delegates())
        }
        if missing := sorted(contents.kernels - runtime.kernels()):
            raise LowerkitError(f"{name} needs kernels that this host's runtime lacks: {', '.join(missing)}")
        self._contents = contents
        self._loadable = Loadable(data, weights, simulators, plugins.choose_options(partial(_suits_apps, contents)))
        self._lock = threading.RLock()
        self._loaded: LoadedProgram | None = None
        self._has_state = False
        with thread_pool(threads):
            self.reset()
            _RUNNERS.add(self)

    @property
    def methods(self) -> list[str]:
        """The names of the program's methods."""
        return list(self._contents.signatures)

    @property
    def contents(self) -> reading.Contents:
        """The file's bytes, the signature of each method, and the delegates and kernels that it needs."""
        return self._contents

    @property
    def loadable(self) -> Loadable:
        """The program as this runner loads it, which a device can load too."""
        return self._loadable

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`, or the only method."""
        return self[self._contents.main_method](*args, **kwargs)

    def __getitem__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method, self._contents.signature(method))

    def reset(self) -> None:
        """Put the state back to the values with which it was saved."""
        with self._lock:
            self._loaded, program = None, self._loadable
            try:
                self._loaded = LoadedProgram(
                    program.pte,
                    program.simulators,
                    program.weights,
                    program.options,
                    program.emulated,
                    deferred=self._contents.routines,
                )
            except RuntimeError as error:
                raise LowerkitError(f"the runtime cannot load {self._contents.name}: {summary(error)}") from error
            self._has_state = False

    def call_flat(self, method: str, leaves: Sequence[Any]) -> list[Any]:
        """Call a method with one value for each input of its signature, and return the runtime's flat results."""
        signature = self._contents.signature(method)
        inputs = signature.for_runtime(signature.checked(leaves))
        with self._lock:
            if self._loaded is None:
                self.reset()
            self._has_state |= signature.stateful
            results = self._run(method, inputs)
        _write_back([leaves[index] for index in signature.written], results)
        return results

    def _call(self, method: str, signature: Signature, /, *args: Any, **kwargs: Any) -> Any:
        results = self.call_flat(method, signature.flatten(args, kwargs))
        return structure.build(signature.outputs, iter(results[len(signature.written) :]))

    def _run(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        """Make the call. After a failure or an interrupt the methods stay loaded with their state, as in an app."""
        assert self._loaded
        checks = self._contents.checks.get(method)
        holding: AbstractContextManager[list[str]] = log_held_back() if checks else nullcontext([])
        with holding as log:
            try:
                return self._loaded.call(method, inputs)
            except RuntimeError as error:
                if (reason := self._contents.find_failed_check(method, "".join(log))) is not None:
                    log.clear()
                    raise LowerkitError(f"{method!r} refuses this call: {reason}") from None
                state = " The state is kept, with any rows that the call had written by then."
                raise LowerkitError(
                    f"the runtime failed in {method!r}, and its log says where. The usual cause is an index out of "
                    "range, or a size from the data that is above its bound."
                    f"{state if self._contents.signatures[method].stateful else ''} ({summary(error)})"
                ) from error


def load(source: files.AnyPath | bytes, threads: int | None = None, *, weights: files.AnyPath | None = None) -> Runner:
    """Load any .pte, from a path or from its bytes.

    Args:
        source: The runner keeps its own copy.
        threads: The size of the runtime's thread pool, which the whole process shares.
        weights: The path of its .ptd, if it has one. That file must stay while the runner is in use.

    Warns:
        LowerkitWarning: If an earlier lowerkit wrote the file in a way that may fail on a phone.
    """
    if threads is not None and (type(threads) is not int or not 1 <= threads <= 1024):
        raise LowerkitError(f"threads must be a whole number from 1 to 1024, not {threads!r}")
    if not isinstance(weights, str | os.PathLike | None):
        raise LowerkitError(f"weights must be the path of a .ptd, not {type(weights).__name__}")
    weights_path = None if weights is None else files.make_absolute(weights)
    if isinstance(source, bytes | bytearray | memoryview):
        runner = Runner(bytes(source), "the data", threads, weights=weights_path)
    elif isinstance(source, str | os.PathLike):
        runner = Runner(files.read(source), str(source), threads, weights=weights_path)
    else:
        raise LowerkitError(f"load takes the path or the bytes of a .pte, not {type(source).__name__}")
    for fault in runner.contents.faults:
        warnings.warn(fault, LowerkitWarning, stacklevel=2)
    return runner


def _suits_apps(contents: reading.Contents, delegate_id: str) -> bool:
    """Return whether the file is known to be right with the options that apps' builds give this delegate."""
    return not contents.faults and contents.delegates.get(delegate_id) == plugins.list_delegates()[delegate_id].backend


def _find_simulator(contents: reading.Contents, delegate_id: str) -> Simulator:
    try:
        return plugins.find_simulator(delegate_id, contents.delegates[delegate_id])
    except LowerkitError as error:
        raise LowerkitError(
            f"{contents.name} needs the delegate {delegate_id}, which this host's runtime lacks. {error}"
        ) from error


def _write_back(inputs: Sequence[Any], results: Sequence[Any]) -> None:
    """Give the inputs that the method writes to their new values, which the runtime returns as its first results."""
    for given, result in zip(inputs, results, strict=False):
        if isinstance(given, np.ndarray):
            given[...] = result.numpy()
        else:
            with torch.no_grad():
                given.copy_(result)


@contextmanager
def thread_pool(threads: int | None) -> Iterator[None]:
    """Give the runtime's thread pool this size, unless it is None, and keep others from replacing it in the block."""
    with _POOL_LOCK:
        if threads is not None and threads != runtime.threads():
            _resize_pool(threads)
        yield


def _resize_pool(threads: int) -> None:
    """Replace the runtime's thread pool. The other runners load their methods again at their next call."""
    with ExitStack() as locks:
        runners = list(_RUNNERS)
        for runner in runners:
            locks.enter_context(runner._lock)
        if any(runner._has_state for runner in runners):
            raise LowerkitError(
                f"threads={threads} would replace the runtime's thread pool, and another runner would lose its "
                "state. Reset or delete that runner, or load both with the same number of threads."
            )
        for runner in runners:
            runner._loaded = None
        runtime.set_threads(threads)

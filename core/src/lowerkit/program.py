"""What `lower` returns."""

import os
import threading
import warnings
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from lowerkit import files
from lowerkit.devices.profile import Profile, take_profile
from lowerkit.emit import ptd
from lowerkit.errors import LowerkitError, LowerkitWarning
from lowerkit.report import Report
from lowerkit.runtime.runner import Runner
from lowerkit.runtime.simulation import Simulator
from lowerkit.upstream.file_outline import Pte


class Program:
    """A lowered model. Calling it runs its bytes on ExecuTorch's runtime."""

    def __init__(
        self,
        buffer: Pte,
        report: Report,
        artifacts: Mapping[str, bytes] = {},
        simulators: Mapping[str, Simulator] = {},
    ) -> None:
        self._buffer = buffer
        self._report = report
        self._artifacts = artifacts
        self._simulators = simulators
        self._runner: Runner | None = None
        self._lock = threading.Lock()

    @property
    def buffer(self) -> bytes:
        """The .pte. That of a large program is read from the disk each time, which `save` does without."""
        return self._buffer[:]

    @property
    def report(self) -> Report:
        return self._report

    @property
    def artifacts(self) -> dict[str, bytes]:
        """What the backends made for other tools, by file name, such as "forward_0.tflite"."""
        return dict(self._artifacts)

    def save(self, path: files.AnyPath, *, weights: files.AnyPath | None = None) -> None:
        """Write the .pte, and its weights to a .ptd if asked. If that fails, earlier files stay as they were."""
        for given in (path, weights or ""):
            if not isinstance(given, str | os.PathLike):
                raise LowerkitError(f"save takes a path, not {type(given).__name__}. The bytes are in program.buffer")
        if weights == path:
            raise LowerkitError(f"the program and its weights cannot both go to {path}")
        if weights:
            pte_bytes, ptd_bytes = ptd.split(self._buffer)
            files.write({path: pte_bytes, weights: ptd_bytes})
        else:
            files.write({path: self._buffer})
        self._report = self._report._amend(file=PurePath(path).name)
        for reason in self._report.to_dict()["simulation_only"]:
            warnings.warn(f"{path} is for simulation only: {reason}", LowerkitWarning, stacklevel=2)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._load()(*args, **kwargs)

    def __getitem__(self, method: str) -> Callable[..., Any]:
        return self._load()[method]

    def profile(self, /, *args: Any, method: str | None = None, device: Any = None, **kwargs: Any) -> Profile:
        """Measure calls with these inputs, on this host or on a `device` of `lower`. The state is left as it is."""
        runner = self._load()
        method = method or runner.contents.main_method
        signature = runner.contents.signature(method)
        if "device" in signature.arguments and "device" not in signature.positional[: len(args)]:
            device, kwargs["device"] = None, device  # The model's own argument of that name comes first.
        return take_profile(runner, method, signature.flatten(args, kwargs), self._report.to_dict(), device)

    def reset(self) -> None:
        """Put the state back to the values with which it was saved."""
        self._load().reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._buffer, self._report, self._artifacts)

    def __repr__(self) -> str:
        return f"<lowerkit.Program of {len(self._buffer):,} bytes>"

    def _load(self) -> Runner:
        """Return the runner, which is made at the first call."""
        with self._lock:
            if self._runner is None:
                self._runner = Runner(self._buffer, "the program", simulators=self._simulators)
            return self._runner

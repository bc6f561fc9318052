"""What `lower` returns."""

import os
import shutil
import threading
import uuid
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lowerkit.errors import LowerkitError, LowerkitWarning
from lowerkit.hookspecs import Simulator
from lowerkit.report import Report
from lowerkit.runner import Runner


class Program:
    """A lowered model. Calling it runs its bytes on ExecuTorch's runtime."""

    def __init__(
        self,
        buffer: bytes,
        report: Report,
        artifacts: Mapping[str, bytes] = {},
        simulators: Mapping[str, Simulator] = {},
    ) -> None:
        self._buffer, self._report, self._artifacts, self._simulators = buffer, report, artifacts, simulators
        self._loaded: Runner | None = None
        self._lock = threading.Lock()

    @property
    def buffer(self) -> bytes:
        """The .pte."""
        return self._buffer

    @property
    def report(self) -> Report:
        return self._report

    @property
    def artifacts(self) -> dict[str, bytes]:
        """What the backends made for other tools, by file name, such as "forward_0.tflite"."""
        return dict(self._artifacts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the .pte. If that fails, a file already at `path` stays as it was."""
        if not isinstance(path, str | os.PathLike):
            raise LowerkitError(f"save takes a path, not {type(path).__name__}. The bytes are in program.buffer")
        target = Path(path).expanduser().resolve()
        partial = target.parent / f".lowerkit-{uuid.uuid4().hex}"
        try:
            try:
                with partial.open("xb") as file:
                    file.write(self._buffer)
                    file.flush()
                    os.fsync(file.fileno())
                if target.is_file():
                    shutil.copymode(target, partial)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            raise LowerkitError(f"cannot save {path}: {error.strerror}") from error
        for reason in self._report.to_dict()["simulation_only"]:
            warnings.warn(f"{path} is for simulation only: {reason}", LowerkitWarning, stacklevel=2)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._runner()(*args, **kwargs)

    def __getitem__(self, method: str) -> Callable[..., Any]:
        return self._runner()[method]

    def reset(self) -> None:
        """Put the state back to the values with which it was saved."""
        self._runner().reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._buffer, self._report, self._artifacts)

    def __repr__(self) -> str:
        return f"<lowerkit.Program of {len(self._buffer):,} bytes>"

    def _runner(self) -> Runner:
        with self._lock:
            if self._loaded is None:
                self._loaded = Runner(self._buffer, "the program", simulators=self._simulators)
            return self._loaded

"""This host as a device that has an older release of ExecuTorch, whose wheel pip installs in the user's cache."""

import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from functools import cache
from importlib import util
from pathlib import Path
from typing import Any

from lowerkit.devices.host import sandbox
from lowerkit.devices.host.host import Host
from lowerkit.errors import DeviceError
from lowerkit.files import user_cache
from lowerkit.logs import progress
from lowerkit.runtime.loaded import Loadable
from lowerkit.targets.releases import Release
from lowerkit.upstream import runtime

# Up to this release, a wheel's bindings misread the tensors of torch 2.13 and later, whose C++ layout differs.
_LAST_WITH_OLDER_TORCH = (1, 3)
# All those wheels work with this version.
_OLDER_TORCH = "2.12.1"


def open_host(wheel: str | None) -> Host:
    """Return this host as a device that verifies on that version of ExecuTorch, if the installed one is later."""
    is_older = wheel and Release.from_version(wheel) < Release.from_version(runtime.VERSION)
    return OlderHost(wheel) if wheel and is_older else Host()


class OlderHost(Host):
    """It verifies on an older wheel. It times programs on the installed one, which alone can also simulate."""

    def __init__(self, wheel: str) -> None:
        self._wheel = wheel

    def prepare(self) -> None:
        """Get the small wheel, which shows whether pip works. A program with a simulator needs no more."""
        _install_executorch(self._wheel)

    def run(self, program: Loadable, calls: Sequence[tuple[str, list[Any]]], seconds: float) -> list[list[Any]]:
        return sandbox.run(program, calls, seconds, () if program.simulators else provide_wheel(self._wheel))

    def find_runtime_version(self, program: Loadable) -> str:
        return runtime.VERSION if program.simulators else self._wheel

    def list_caveats(self, program: Loadable) -> list[str]:
        caveats = super().list_caveats(program)
        if program.simulators:
            caveats.append(f"It has not run on ExecuTorch {self._wheel}, whose wheel cannot simulate a delegate.")
        return caveats


def provide_wheel(version: str) -> list[Path]:
    """Return the folders that make a Python process import that ExecuTorch, if they come first on its search path."""
    folders = [_install_executorch(version)]
    if Release.from_version(version) <= _LAST_WITH_OLDER_TORCH:
        folders.append(install("torch", _OLDER_TORCH))
    return folders


def _install_executorch(version: str) -> Path:
    """Only its bindings are imported, and they need no package but torch."""
    return install("executorch", version, "--no-deps")


@cache
def install(package: str, version: str, *flags: str) -> Path:
    """Return a folder in the user's cache into which pip has installed the package, now or earlier."""
    wanted = f"{package}=={version}"

    def fail(cause: str) -> DeviceError:
        return DeviceError(
            f"verifying on the release that runtime= names needs {wanted}, which pip cannot install: {cause}. With "
            "verify=False the file is still made for that release"
        )

    def fill(folder: Path) -> None:
        if not util.find_spec("pip"):
            raise fail(f"this Python lacks it. Install it with: {shlex.quote(sys.executable)} -m ensurepip")
        progress.debug(f"Installing {package} {version}, once")
        command = [sys.executable, "-m", "pip", "install", "--no-input", "--no-compile", "--only-binary=:all:", *flags]
        # On a terminal, pip draws its own progress bars.
        shown = sys.__stderr__ if sys.__stderr__ and sys.__stderr__.isatty() else subprocess.DEVNULL
        done = subprocess.run(
            [*command, f"--target={folder}", wanted], stdout=shown, stderr=subprocess.PIPE, text=True, errors="replace"
        )
        if done.returncode:
            raise fail(done.stderr[-400:].strip())

    python = f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}"
    return user_cache.provide_folder(f"runtimes/{package}-{version}-{python}", fill)

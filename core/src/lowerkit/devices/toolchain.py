"""Gets ExecuTorch's runtime for a kind of CPU, and builds `runner.cpp` against it. Both are cached."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from importlib import util
from pathlib import Path

from lowerkit.errors import DeviceError
from lowerkit.files import user_cache
from lowerkit.logs import progress
from lowerkit.runtime.plugins import list_delegates
from lowerkit.upstream import runtime

# ExecuTorch has wheels for Linux on these machines, as `uname -m` names them. Each has the name of glibc's loader.
LOADERS = {"aarch64": "ld-linux-aarch64.so.1", "x86_64": "ld-linux-x86-64.so.2"}
MACHINES = tuple(LOADERS)
# The runner and the wheel's libraries need these of the system.
_SYSTEM_LIBRARIES = ("libc.so.6", "libdl.so.2", "libgcc_s.so.1", "libm.so.6", "libpthread.so.0", "libstdc++.so.6")
RUNNER_SOURCE = Path(__file__).with_name("runner.cpp")
# Every runner links these libraries of the wheel. The plugins add those of their delegates.
_LIBRARIES = (
    "executorch",
    "executorch_etdump",
    "executorch_kernels_optimized",
    "executorch_kernels_quantized",
    "executorch_threadpool",
)


def list_runner_flags() -> list[str]:
    """Return the flags that build the runner in a folder that holds its source and what `fetch_runtime` gives."""
    return [
        *("-std=c++17", "-O1", "-w", "-pthread", RUNNER_SOURCE.name, "-o", "runner"),
        *("-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"),
        *("-Iinclude", "-Iinclude/executorch/runtime/core/portable_type/c10"),
        # Kernels and delegates register themselves, so nothing refers to their libraries.
        *("-Llib", "-Wl,-rpath,$ORIGIN/lib", "-Wl,--no-as-needed", *(f"-l{name}" for name in _list_libraries())),
    ]


def name_runner() -> str:
    """Return a name that changes whenever a runner must be built again."""
    return f"runner-{runtime.VERSION}-{_digest(RUNNER_SOURCE.read_bytes(), list_runner_flags())}"


def fetch_runtime(machine: str) -> Path:
    """Return a folder with the runtime's `include` and `lib` for Linux on that machine."""

    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            home = runtime.HOME if _is_this_host(machine) else _download_wheel(machine, Path(scratch))
            shutil.copytree(home / "include", folder / "include")
            (folder / "lib").mkdir()
            for name in _list_libraries():
                shutil.copy(home / "lib" / f"lib{name}.so", folder / "lib")

    return user_cache.provide_folder(f"devices/runtime-{runtime.VERSION}-{_digest(_list_libraries())}-{machine}", fill)


def build_runner(machine: str) -> Path:
    """Return a folder with the `runner` for Linux on that machine, and the `lib` that it needs."""

    def fill(folder: Path) -> None:
        compiler = find_compiler(machine)
        shutil.copytree(fetch_runtime(machine), folder, dirs_exist_ok=True)
        shutil.copy(RUNNER_SOURCE, folder)
        progress.debug("Building the runner")
        run_tool([*compiler, *list_runner_flags()], f"building the runner for {machine}", folder)
        shutil.rmtree(folder / "include")

    return user_cache.provide_folder(f"devices/{name_runner()}-{machine}", fill)


def bundle_runner(machine: str) -> Path:
    """Return what `build_runner` does, with glibc and its loader in `lib` too, so that it needs only a Linux kernel."""

    def fill(folder: Path) -> None:
        shutil.copytree(build_runner(machine), folder, dirs_exist_ok=True)
        for name in (LOADERS[machine], *_SYSTEM_LIBRARIES):
            shutil.copy(find_system_library(machine, name), folder / "lib")

    return user_cache.provide_folder(f"devices/bundled-{name_runner()}-{machine}", fill)


def find_system_library(machine: str, name: str) -> Path:
    """Return a library of C or C++, which comes with the compiler for that machine."""
    compiler = find_compiler(machine)
    path = Path(run_tool([*compiler, f"-print-file-name={name}"], "asking the compiler"))
    if not path.is_absolute():  # The compiler then repeats the name.
        raise DeviceError(f"this device needs {name} for {machine}, and {compiler[0]} has none")
    return path


def find_compiler(machine: str) -> list[str]:
    """Return the command of a C++ compiler that builds for Linux on that machine."""
    if _is_this_host(machine):
        commands, package = [shlex.split(os.environ.get("CXX") or "c++")], "g++"
    else:
        commands = [[f"{machine}-linux-gnu-g++"], [f"{machine}-conda-linux-gnu-g++"]]
        package = f"g++-{machine.replace('_', '-')}-linux-gnu"
    for command in commands:
        if shutil.which(command[0]):
            return command
    raise DeviceError(
        f"this device needs a C++ compiler for Linux on {machine}, and {commands[0][0]} is not on the PATH. On Debian "
        f"or Ubuntu, install it with: sudo apt-get install {package}"
    )


def run_tool(command: Sequence[str], purpose: str, folder: Path | None = None) -> str:
    """Run a command, and return what it prints. `purpose` starts the message if it fails."""
    try:
        done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise DeviceError(f"{purpose} failed, since {command[0]} does not start: {error.strerror}") from error
    except subprocess.CalledProcessError as error:
        raise DeviceError(f"{purpose} failed: {error.stderr[-400:].strip()}") from error
    return done.stdout.strip()


def _download_wheel(machine: str, folder: Path) -> Path:
    """Unpack ExecuTorch's wheel for that machine in the folder, and return its package's folder."""
    if not util.find_spec("pip"):
        raise DeviceError(
            f"this device needs ExecuTorch's wheel for {machine}, and this Python has no pip to get it with. Install "
            f"pip with: {shlex.quote(sys.executable)} -m ensurepip"
        )
    progress.debug("Downloading the runtime")
    wanted = f"executorch=={runtime.VERSION}"
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", wanted]
    run_tool([*command, f"--platform=manylinux_2_28_{machine}", f"--dest={folder}"], f"getting {wanted} with pip")
    [wheel] = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        needed = [name for name in archive.namelist() if name.startswith(("executorch/include/", "executorch/lib/"))]
        archive.extractall(folder, needed)
    return folder / "executorch"


def _list_libraries() -> list[str]:
    return sorted({*_LIBRARIES, *(name for info in list_delegates().values() for name in info.libraries)})


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _is_this_host(machine: str) -> bool:
    return (platform.system(), platform.machine()) == ("Linux", machine)

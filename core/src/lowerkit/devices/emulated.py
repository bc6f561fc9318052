"""An Arm core that QEMU emulates, on which ExecuTorch's real aarch64 runtime runs."""

import hashlib
import platform
import re
import shlex
import shutil
import tempfile
from functools import cached_property
from pathlib import Path

from lowerkit.devices import toolchain
from lowerkit.devices.device import CostUnit, Cpu
from lowerkit.devices.link import POISONING_VARIABLE, Ended, Link
from lowerkit.devices.remote import Remote
from lowerkit.devices.rounds import Rounds
from lowerkit.errors import DeviceError, one_of
from lowerkit.files import user_cache

# For each core this has its name in a report, and QEMU's. Pointer authentication is slow to emulate, and is off.
CORES = {
    "cortex-a53": ("Cortex-A53", "cortex-a53"),
    "cortex-a76": ("Cortex-A76", "cortex-a76"),
    "cortex-a710": ("Cortex-A710", "cortex-a710,pauth=off"),
    "sme2": ("core with SME2", "max,pauth=off,sme-default-vector-length=64"),
}
_MACHINE = "aarch64"
_COUNTER_SOURCE = Path(__file__).with_name("counter.c")
_QEMU_COMMANDS = ("qemu-aarch64", "qemu-execve-aarch64")
# From this release on, QEMU has SME2, and lets a plugin write to memory.
_OLDEST_QEMU = (10, 1)
# Later releases take only plugins of API 7, whose callbacks differ from those of API 4 in `counter.c`.
_NEWEST_QEMU = (11, 0)
# A count is the same each time, and knows nothing of caches.
_ONCE = Rounds(min_rounds=1, max_rounds=1, seconds=0)


class Emulated(Remote):
    """Its costs are instruction counts, which `counter.c` puts in the place of the time."""

    unit = CostUnit.INSTRUCTIONS
    # The time limits allow for slow kernels already, and QEMU is about 500 times slower than PyTorch.
    slowdown = 30

    def __init__(self, core: str) -> None:
        super().__init__()
        core = one_of("emulated core", core, CORES)
        self.name = f"emulated:{core}"
        self._title, self._qemu_cpu = CORES[core]

    @cached_property
    def cpu(self) -> Cpu:
        return Cpu(f"an emulated {self._title}", self._qemu_cpu, self._open_link().adds_in_float16)

    def adapt(self, threads: int | None, rounds: Rounds) -> tuple[int, Rounds]:  # noqa: ARG002
        """Only the thread that makes a call is counted, so it must do all the work."""
        return 1, _ONCE

    def connect(self) -> Link:
        try:
            return Link(self._command)
        except Ended as ended:
            raise DeviceError("; ".join([f"{self._command[0]} cannot run {self.name}", *ended.log])) from None

    @cached_property
    def _command(self) -> list[str]:
        if platform.system() != "Linux":
            raise DeviceError(f"{self.name} needs Linux, which may be WSL, since QEMU runs programs only there")
        # The cross compiler comes with the C and C++ libraries for its target, in the folder above the loader's.
        qemu, loader = find_qemu(), toolchain.find_system_library(_MACHINE, toolchain.LOADERS[_MACHINE])
        counter = str(_build_counter()).replace(",", ",,")  # A single comma would start an option of the plugin.
        return [
            *(qemu, "-cpu", self._qemu_cpu, "-L", str(loader.parent.resolve().parent)),
            *("-plugin", f"file={counter}", "-E", POISONING_VARIABLE, "-U", "LD_LIBRARY_PATH", "-U", "LD_PRELOAD"),
            *(str(toolchain.build_runner(_MACHINE) / "runner"), tempfile.gettempdir()),
        ]


def find_qemu() -> str:
    """Return a QEMU that can load `counter.c`: the one that this function's message installs, or one on the PATH."""
    own = user_cache.locate("qemu")
    faults = []
    for search_path in (own / "bin", None):
        for qemu in filter(None, (shutil.which(command, path=search_path) for command in _QEMU_COMMANDS)):
            if not (fault := _find_fault(qemu)):
                return qemu
            faults.append(f"{qemu} {fault}")
    found = "; ".join(dict.fromkeys(faults)) or f"{_QEMU_COMMANDS[0]} is not on the PATH"
    raise DeviceError(
        f"an emulated device needs a QEMU from {_format_version(_OLDEST_QEMU)} to {_format_version(_NEWEST_QEMU)} that "
        f"loads plugins, and {found}. Install it with: micromamba create -y -p {shlex.quote(str(own))} -c conda-forge "
        "qemu-execve-aarch64=10.2 (conda takes the same words)"
    )


def _find_fault(qemu: str) -> str | None:
    """Return why this QEMU will not do, as the rest of a sentence that starts with its path."""
    try:
        about, usage = (toolchain.run_tool([qemu, flag], "asking it") for flag in ("--version", "-h"))
    except DeviceError as error:
        return f"does not run ({error})"
    if not (match := re.search(r"version (\d+)\.(\d+)", about)):
        return "tells no version"
    version = (int(match[1]), int(match[2]))
    if version < _OLDEST_QEMU:
        return "is older"
    if version > _NEWEST_QEMU:
        return f"is {_format_version(version)}, whose plugin API lowerkit lacks"
    if "-plugin" not in usage.split():
        return "was built without them, as is a static one such as the qemu-user of Debian"
    return None


def _format_version(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))


def _build_counter() -> Path:
    def fill(folder: Path) -> None:
        compiler = toolchain.find_compiler(platform.machine())
        flags = ["-x", "c", "-O2", "-shared", "-fPIC", str(_COUNTER_SOURCE), "-o", "counter.so"]
        toolchain.run_tool([*compiler, *flags], "building the plugin with which QEMU counts instructions", folder)

    digest = hashlib.sha256(_COUNTER_SOURCE.read_bytes()).hexdigest()
    return user_cache.provide_folder(f"devices/counter-{digest[:12]}-{platform.machine()}", fill) / "counter.so"

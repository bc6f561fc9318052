"""An Android phone that the user's own `adb` reaches. All that stays on it is the runner, in its cache folder.

Android has a Linux kernel, but not glibc. So the runner brings glibc and its loader along, and needs no NDK.
"""

import os
import shutil
import subprocess
from pathlib import Path

from lowerkit.devices import toolchain
from lowerkit.devices.link import POISONING_VARIABLE, Ended, Link
from lowerkit.devices.remote import Remote, status_from_shell
from lowerkit.errors import DeviceError
from lowerkit.logs import progress

# Without root, this is the only place where a shell may both write and start a program.
_CACHE = "/data/local/tmp/lowerkit"
# adb exits with one of these when it loses a running command. The runner itself gives 0 only once its input has closed.
_CONNECTION_LOST = (0, 255)
_SECONDS_TO_ANSWER, _SECONDS_TO_PUSH = 30, 600
_READY = "device"
# For each other state that `adb devices` may give, this says what to do.
_ADVICE = {
    "unauthorized": "Unlock it, and allow USB debugging in the dialog on its screen",
    "offline": "Plug it in again, or run: adb reconnect offline",
    "no permissions": "Give your user access to it, as with the package android-sdk-platform-tools-common on Debian",
}


class Phone(Remote):
    # A phone's small cores are about ten times slower than a workstation.
    slowdown = 10
    remark = "This is the Linux build of ExecuTorch's runtime on the phone's CPU, and not an app's own build."

    def __init__(self, serial: str) -> None:
        super().__init__()
        self.name = f"adb:{serial}"
        # Only a serial that adb has listed is ever passed to it. Once one is found, no other phone takes its place.
        self._serial = serial or os.environ.get("ANDROID_SERIAL", "")

    def connect(self) -> Link:
        self._serial = self._find_serial()
        machine = self._ask("shell", "-T", "uname -m", purpose="ask for the CPU of")
        if machine not in toolchain.MACHINES:
            raise DeviceError(
                f"{self.name} runs on {machine}, and ExecuTorch has a runtime only for a 64-bit system on "
                f"{' or '.join(toolchain.MACHINES)}"
            )
        folder = f"{_CACHE}/{toolchain.name_runner()}-{machine}"
        # The runner is not the script's last command, so that the shell tells of a signal that ends it.
        loader = f"lib/{toolchain.LOADERS[machine]} --library-path lib"
        script = f"cd {folder} && {POISONING_VARIABLE} {loader} ./runner {_CACHE}; exit $?"
        # Without a terminal and an escape character, adb passes every byte as it is.
        command = self._make_command("shell", "-T", "-e", "none", script)
        try:
            return Link(command)
        except Ended as ended:  # The phone has no runner yet, or a damaged one.
            self._require_connection(ended)
        self._install(toolchain.bundle_runner(machine), folder)
        try:
            return Link(command)
        except Ended as ended:
            self._require_connection(ended)
            raise DeviceError(f"the runner does not start on {self.name}: {'; '.join(ended.log)}") from None

    def read_status(self, ended: Ended) -> int:
        self._require_connection(ended)
        return status_from_shell(ended.status)

    def _find_serial(self) -> str:
        """Return the serial of the phone that is meant, if it is ready."""
        listing = _run([_find_adb(), "devices"], "cannot list the phones", _SECONDS_TO_ANSWER)
        states = dict(line.split("\t", 1) for line in listing.splitlines() if "\t" in line)
        if not states:
            raise DeviceError(
                f"{self.name} needs a phone, and adb finds none. Attach one, and turn on USB debugging in its "
                "developer options"
            )
        matches = [serial for serial in states if self._serial.lower() in ("", serial.lower())]
        if self._serial in states:
            matches = [self._serial]
        if len(matches) != 1:
            fault = "several phones are attached" if matches else f"no phone has the serial {self._serial!r}"
            raise DeviceError(f"{fault}. The choices: {', '.join(f'adb:{serial}' for serial in states)}")
        [serial] = matches
        if (state := states[serial].partition(" (")[0]) != _READY:
            advice = _ADVICE.get(state, "Wait until Android has started")
            raise DeviceError(f'adb lists the phone {serial} as "{state}". {advice}')
        return serial

    def _install(self, bundle: Path, folder: str) -> None:
        """Put the runner on the phone, in the place of any other. It gets its name only once it is whole."""
        progress.debug("Installing the runner")
        purpose, draft = "install the runner on", f"{_CACHE}/draft"
        self._ask("shell", "-T", f"rm -rf {_CACHE} && mkdir {_CACHE}", purpose=purpose)
        self._ask("push", str(bundle), draft, purpose=purpose, seconds=_SECONDS_TO_PUSH)
        self._ask("shell", "-T", f"chmod -R 755 {draft} && mv {draft} {folder}", purpose=purpose)

    def _require_connection(self, ended: Ended) -> None:
        if ended.status in _CONNECTION_LOST or ended.status < 0:
            raise DeviceError("; ".join([f"lost the connection to {self.name}. Check its cable", *ended.log]))

    def _ask(self, *words: str, purpose: str, seconds: float = _SECONDS_TO_ANSWER) -> str:
        return _run(self._make_command(*words), f"cannot {purpose} {self.name}", seconds)

    def _make_command(self, *words: str) -> list[str]:
        return [_find_adb(), "-s", self._serial, *words]


def _find_adb() -> str:
    """Return the adb on the PATH, or else that of Android's SDK."""
    sdk = os.environ.get("ANDROID_HOME")
    if adb := shutil.which("adb") or (sdk and shutil.which("adb", path=Path(sdk, "platform-tools"))):
        return adb
    raise DeviceError(
        "a phone needs adb, which is neither on the PATH nor in ANDROID_HOME. Install Android's platform tools, on "
        "Debian or Ubuntu with: sudo apt-get install adb"
    )


def _run(command: list[str], failure: str, seconds: float) -> str:
    """Return what adb prints. It gets no standard input, or it would pass the user's on to the phone."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=seconds, check=False
        )
    except subprocess.TimeoutExpired:
        raise DeviceError(f"{failure}: adb gave no answer in {seconds:.0f} seconds") from None
    except OSError as error:
        raise DeviceError(f"{failure}, since {command[0]} does not start: {error.strerror}") from error
    if done.returncode:
        message = "; ".join((done.stdout + done.stderr).splitlines()[-4:])
        raise DeviceError(f"{failure}: {message or 'the connection was lost'}")
    return done.stdout.strip()

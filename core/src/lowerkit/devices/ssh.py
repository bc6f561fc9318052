"""A Linux board that the user's own `ssh` reaches. All that stays on it is the runner, in its cache folder."""

import io
import re
import shlex
import shutil
import subprocess
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass

from lowerkit.devices import toolchain
from lowerkit.devices.link import POISONING_VARIABLE, Ended, Link
from lowerkit.devices.remote import Remote, status_from_shell
from lowerkit.errors import DeviceError
from lowerkit.logs import progress

# ssh puts these names into the shell commands of settings such as ProxyCommand, so they may hold no syntax of a shell.
_ADDRESS = re.compile(
    r"(?:(?P<user>\w[\w.@+-]*)@)?(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[0-9a-fA-F:.]+(?:%\w+)?)\])(?::(?P<port>\d{1,5}))?",
    re.ASCII,
)
_OPTIONS = (
    # These settings suit a login, and would get in the way of a command.
    *("RequestTTY=no", "RemoteCommand=none", "ClearAllForwardings=yes", "PermitLocalCommand=no"),
    # With these, ssh gives up on a board that has stopped answering.
    *("ConnectTimeout=20", "ServerAliveInterval=10"),
)
# ssh exits with this status for a failure of its own, and otherwise with the command's.
_SSH_FAILED = 255
_DESCRIPTION = "lowerkit-board"


@dataclass(frozen=True)
class Address:
    host: str
    user: str | None
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _ADDRESS.fullmatch(text)
        if not match or not 1 <= int(match["port"] or 1) < 2**16:
            raise DeviceError(
                f"{text!r} is no address of a board. Write ssh:[USER@]HOST[:PORT], where HOST is a name, an IP "
                "address, or an IPv6 address in brackets. Other settings belong in your ssh config"
            )
        return cls(match["host"] or match["ipv6"], match["user"], int(match["port"]) if match["port"] else None)


class Board(Remote):
    # A small board is about ten times slower than a workstation.
    slowdown = 10

    def __init__(self, address: str) -> None:
        super().__init__()
        address = address.removeprefix("//")
        self._address = Address.parse(address)
        self.name = f"ssh:{address}"

    def connect(self) -> Link:
        # The runner is not the script's last command, or a signal that ends it would look like a failure of ssh.
        command = self._make_command(
            "bits=$(getconf LONG_BIT 2>/dev/null || echo 64)",
            f'echo; echo {_DESCRIPTION} "$(uname -s)" "$(uname -m)" "$bits" "$(command -v c++)"',
            f'{POISONING_VARIABLE} "$folder/runner" "$cache"',
            "exit $?",
        )
        try:
            return Link(command)
        except Ended as ended:  # The board has no runner yet, or a damaged one.
            self._require_connection(ended.status, ended.log, "cannot connect to")
            self._install(ended)
        try:
            return Link(command)
        except Ended as ended:
            self._require_connection(ended.status, ended.log, "cannot connect to")
            raise DeviceError(
                f"the runner does not start on {self.name}: {'; '.join(ended.log)}. The board needs glibc 2.28 or "
                "newer, and g++ if its system is older than this host's"
            ) from None

    def read_status(self, ended: Ended) -> int:
        self._require_connection(ended.status, ended.log, "lost the connection to")
        return status_from_shell(ended.status)

    def _install(self, ended: Ended) -> None:
        """Put the runner on the board. The board builds it if it can, since then it fits the board's libraries."""
        machine, has_compiler = self._read_description(ended)
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.add(toolchain.fetch_runtime(machine) if has_compiler else toolchain.build_runner(machine), "new")
            if has_compiler:
                tar.add(toolchain.RUNNER_SOURCE, f"new/{toolchain.RUNNER_SOURCE.name}")
        build = f'cd new; TMPDIR="$draft" {shlex.join(["c++", *toolchain.list_runner_flags()])}; rm -r include'
        command = self._make_command(
            "set -e",
            'mkdir -p "$cache"',
            'draft=$(mktemp -d "$cache/draft-XXXXXX")',
            """trap 'rm -rf "$draft"' EXIT""",
            'trap "exit 1" HUP INT PIPE TERM',
            'cd "$draft"',
            "tar -x -m -o -f -",
            *([build] if has_compiler else []),
            'rm -rf "$folder"',
            'mv "$draft/new" "$folder"',
        )
        progress.debug("Installing the runner")
        done = subprocess.run(command, input=archive.getvalue(), capture_output=True, check=False)
        log = done.stderr.decode(errors="replace").splitlines()[-4:]
        self._require_connection(done.returncode, log, "lost the connection to")
        if done.returncode:
            raise DeviceError(f"cannot install the runner on {self.name}: {'; '.join(log)}")

    def _read_description(self, ended: Ended) -> tuple[str, bool]:
        """Return the board's kind of CPU, and whether it has a compiler."""
        described = [line.split()[1:] for line in ended.preamble if line.startswith(_DESCRIPTION)]
        if not described or len(described[0]) < 3:
            raise DeviceError("; ".join([f"{self.name} does not run a POSIX shell's commands", *ended.log]))
        system, machine, bits, *compiler = described[0]
        if system != "Linux" or machine not in toolchain.MACHINES:
            raise DeviceError(
                f"{self.name} is {system} on {machine}, and ExecuTorch has a runtime only for Linux on "
                f"{' or '.join(toolchain.MACHINES)}"
            )
        if bits != "64":  # `uname` tells only of the kernel.
            raise DeviceError(
                f"{self.name} runs a {bits}-bit system on a 64-bit kernel, as a Raspberry Pi may, and ExecuTorch has a "
                "runtime only for 64-bit programs. Install the 64-bit edition of its system"
            )
        return machine, bool(compiler)

    def _require_connection(self, status: int, log: Sequence[str], failure: str) -> None:
        if status == _SSH_FAILED or status < 0:
            raise DeviceError(f"{failure} {self.name}: {'; '.join(log) or 'ssh ended without a message'}")

    def _make_command(self, *statements: str) -> list[str]:
        """Return the command that runs these statements on the board, in `sh` whatever the user's own shell is."""
        if not (ssh := shutil.which("ssh")):
            raise DeviceError(
                f"{self.name} needs ssh, which is not on the PATH. On Debian or Ubuntu, install it with: sudo apt-get "
                "install openssh-client"
            )
        variables = (
            'cache="${XDG_CACHE_HOME:-$HOME/.cache}/lowerkit"',
            f'folder="$cache/{toolchain.name_runner()}-$(uname -m)"',
        )
        command = [ssh, *(f"-o{option}" for option in _OPTIONS)]
        if self._address.user:
            command += ["-l", self._address.user]
        if self._address.port:
            command += ["-p", str(self._address.port)]
        return [*command, "--", self._address.host, shlex.join(["sh", "-c", "; ".join([*variables, *statements])])]

"""Debian's real adbd, which stands for a phone, and an `adb` for the PATH that reaches only it.

adbd gives a shell to anyone, on every interface and on vsock. So it runs, with adb's server and every client, in a
network namespace that has only loopback, with vsock denied and adb's discovery off. Its root is a folder of the test's,
in which this host's programs are mounted read-only. `python phone.py FOLDER` is what runs inside the namespace.
"""

import ctypes
import errno
import os
import platform
import shlex
import shutil
import socket
import struct
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from board import find_descendants

# `.ci/install-tools` unpacks the packages here. They are not installed, since adbd comes with a service.
PACKAGES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lowerkit/adb")
TOOLS, LIBRARIES = PACKAGES / "usr/lib/android-sdk/platform-tools", PACKAGES / "usr/lib/x86_64-linux-gnu"
SERVER_PORT, PHONE_PORT = 15037, 15555
SERIAL = f"127.0.0.1:{PHONE_PORT}"
# The processes in these namespaces end with the first of them.
UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child"]
ENVIRONMENT = {
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
    "LD_LIBRARY_PATH": f"{LIBRARIES}/android:{LIBRARIES}",
    "ADBD_PORT": str(PHONE_PORT),
    **dict.fromkeys(["ADB_MDNS", "ADB_EMU", "ADB_USB", "ADB_LOCAL_TRANSPORT_MAX_PORT"], "0"),
}


def can_be_served():
    if platform.machine() != "x86_64" or not (TOOLS / "adbd").exists():
        return False
    has_tools = all(shutil.which(name, path=ENVIRONMENT["PATH"]) for name in ("ip", "nsenter", "unshare"))
    return has_tools and subprocess.run([*UNSHARE, "true"], capture_output=True, check=False).returncode == 0


@dataclass
class Phone:
    folder: Path
    process: subprocess.Popen

    @property
    def files(self):
        """Return what lies in the phone's /data/local/tmp, down to the entries of lowerkit's folder."""
        top = self.folder / "root/data/local/tmp"
        return sorted(str(path.relative_to(top)) for pattern in ("*", "*/*") for path in top.glob(pattern))

    @property
    def search_path(self):
        return f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"

    def adb(self, *words):
        command = [self.folder / "bin/adb", *words]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30).stdout

    def plug_in(self, serial=SERIAL):
        deadline = time.monotonic() + 30
        while f"{serial}\tdevice" not in self.adb("devices"):
            assert time.monotonic() < deadline, (self.folder / "log").read_text()
            self.adb("connect", serial)

    def unplug(self):
        self.adb("disconnect")

    def signal_runners(self, number):
        for pid in find_descendants(self.process.pid, "ld-linux"):
            os.kill(pid, number)


@contextmanager
def serve(folder):
    for made in ("bin", "root/data/local/tmp"):
        (folder / made).mkdir(parents=True)
    environment = {**ENVIRONMENT, "HOME": str(folder), "TMPDIR": str(folder)}
    inside = {**environment, "XDG_CACHE_HOME": str(PACKAGES.parents[1])}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [*UNSHARE, sys.executable, __file__, folder], env=inside, stdout=subprocess.PIPE, stderr=log
        ) as process,
    ):
        try:
            assert process.stdout.readline() == b"isolated\n", (folder / "log").read_text()
            # With a host in the server's address, a client never starts a server by itself.
            client = [
                *("env", "-i", *(f"{name}={value}" for name, value in environment.items())),
                *("nsenter", f"--net=/proc/{process.pid}/ns/net"),
                *(str(TOOLS / "adb"), "-L", f"tcp:127.0.0.1:{SERVER_PORT}"),
            ]
            (folder / "bin/adb").write_text(f'#!/bin/sh\nexec {shlex.join(client)} "$@"\n')
            (folder / "bin/adb").chmod(0o755)
            yield Phone(folder, process)
        finally:
            process.kill()


def deny_vsock():
    """Install a seccomp filter for x86-64, which children inherit, and make sure that it works."""
    load, jump_if_equal, answer = 0x20, 0x15, 0x06
    socket_call, fail_with, allow = 41, 0x50000, 0x7FFF0000
    instructions = [
        (load, 0, 0, 0),  # This is the number of the system call.
        (jump_if_equal, 0, 3, socket_call),
        (load, 0, 0, 16),  # This is its first argument.
        (jump_if_equal, 0, 1, socket.AF_VSOCK),
        (answer, 0, 0, fail_with | errno.EACCES),
        (answer, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in instructions))
    set_seccomp, filter_mode = 22, ctypes.c_long(2)
    if ctypes.CDLL(None).prctl(set_seccomp, filter_mode, struct.pack("HP", len(instructions), ctypes.addressof(code))):
        sys.exit("the seccomp filter was refused")
    try:
        socket.socket(socket.AF_VSOCK).close()
    except PermissionError:
        return
    sys.exit("the seccomp filter does not deny vsock")


def furnish(root):
    """Give the phone a shell and its tools. The mounts exist only in this namespace."""
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for source in map(Path, ("/usr", "/etc", "/dev", "/sys", PACKAGES)):
        (target := root / source.relative_to("/")).mkdir(parents=True)
        subprocess.run(["mount", "--bind", "-o", "ro", source, target], check=True)
    (root / "proc").mkdir()
    subprocess.run(["mount", "-t", "proc", "proc", root / "proc"], check=True)


def main(folder):
    if [name for _, name in socket.if_nameindex()] != ["lo"] or os.getpid() != 1:
        sys.exit("this must run in namespaces of its own")
    deny_vsock()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    furnish(folder / "root")
    print("isolated", flush=True)
    with subprocess.Popen([TOOLS / "adb", "-L", f"tcp:{SERVER_PORT}", "server", "nodaemon"], stdout=sys.stderr):
        subprocess.run(["chroot", folder / "root", TOOLS / "adbd"], stdout=sys.stderr, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

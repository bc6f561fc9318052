"""An sshd on loopback that stands for a board, and an `ssh` on the PATH that knows it as "board"."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


@dataclass
class Board:
    folder: Path
    port: int
    server: subprocess.Popen

    @property
    def files(self):
        """Return what lies in the board's home, temporary and cache folders, down to the entries of lowerkit's."""
        found = [path.relative_to(self.folder / "board") for path in (self.folder / "board").rglob("*")]
        return sorted(str(path) for path in found if 1 < len(path.parts) <= 3)

    @property
    def search_path(self):
        return f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"

    def signal_runners(self, number):
        for pid in find_descendants(self.server.pid, "runner"):
            os.kill(pid, number)

    def signal_sessions(self, number):
        for pid in find_descendants(self.server.pid, "sshd"):
            os.kill(pid, number)


def find_descendants(ancestor, name):
    found, parents = [], [ancestor]
    while parents:
        for listing in Path(f"/proc/{parents.pop()}/task").glob("*/children"):
            children = list(map(int, listing.read_text().split()))
            parents += children
            found += [pid for pid in children if Path(f"/proc/{pid}/comm").read_text().startswith(name)]
    return found


@contextmanager
def serve(folder, *, has_compiler):
    """Its login prints a line, as a board's start-up files often do."""
    home, scratch, cache, tools = (folder / name for name in ("board/home", "board/tmp", "board/cache", "tools"))
    for made in (home, scratch, cache, tools, folder / "bin"):
        made.mkdir(parents=True)
    for name in "mkdir mktemp mv rm sh tar uname".split():
        (tools / name).symlink_to(shutil.which(name))
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    path = f"{tools}:/usr/bin" if has_compiler else tools
    (folder / "login").write_text(
        f"echo Welcome; cd {home}; export HOME={home} TMPDIR={scratch} XDG_CACHE_HOME={cache} PATH={path}\n"
        'eval "$SSH_ORIGINAL_COMMAND"\n'
    )
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\n"
        f"StrictModes no\nPidFile none\nUsePAM no\nPasswordAuthentication no\nForceCommand /bin/sh {folder}/login\n"
    )
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host_key.pub').read_text()}")
    # Whatever name it is given, this ssh goes only to loopback.
    (folder / "ssh_config").write_text(
        f"Host board\nPort {port}\nUser {getpass.getuser()}\nRequestTTY force\nRemoteCommand tmux\n"
        f"Host *\nHostName 127.0.0.1\nIdentityFile {folder}/user_key\nUserKnownHostsFile {folder}/known_hosts\n"
        "BatchMode yes\nIdentityAgent none\n"
    )
    ssh = shlex.join([shutil.which("ssh"), "-F", str(folder / "ssh_config")])
    (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {ssh} "$@"\n')
    (folder / "bin/ssh").chmod(0o755)

    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # As root, sshd does not start without it.
    with subprocess.Popen([SSHD, "-D", "-f", folder / "sshd_config", "-E", folder / "sshd.log"]) as server:
        try:
            while not (folder / "sshd.log").exists() or "listening" not in (folder / "sshd.log").read_text():
                assert server.poll() is None, (folder / "sshd.log").read_text()
                time.sleep(0.02)
            yield Board(folder, port, server)
        finally:
            server.kill()

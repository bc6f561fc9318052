"""A small process that ends the worker, and deletes its file, when the process that started them both has died.

The worker cannot see to this itself, since native code may keep it from running any Python. Linux's parent-death
signal would not do either: it is sent when the thread that started the worker ends, and other systems lack it.

This file runs as a script and uses only the standard library, so that it starts at once and takes little memory.
"""

import json
import os
import signal
import sys
from contextlib import suppress


def main(worker_pid: int) -> None:
    """Read paths from standard input, one line of JSON each, until the system closes it at the parent's death."""
    path = None
    for line in sys.stdin:
        path = json.loads(line)
    kill_group(worker_pid)
    if path is not None:
        with suppress(OSError):
            os.unlink(path)  # noqa: PTH108


def kill_group(pid: int) -> None:
    """Kill a process that leads a session, together with any that it has started."""
    with suppress(OSError):  # It has ended already.
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]))

"""The process in which verification runs a program, so that a crash in the runtime ends only this.

It reads pickled jobs from its parent on standard input, and answers each step with a pickle.
"""

import io
import os
import pickle
import signal
from collections.abc import Iterator
from typing import Any

from lowerkit.errors import LowerkitError


def _run(pte: bytes, simulators: bytes, calls: list[tuple[str, list[Any]]]) -> Iterator[list[Any]]:
    from lowerkit.host import Methods

    methods = Methods(pte, pickle.loads(simulators))
    yield []
    for name, inputs in calls:
        yield methods.call(name, inputs)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print.
    import lowerkit.host  # noqa: F401  (while the parent is still lowering)

    def answer(message: object) -> None:
        pickle.dump(message, answers)
        answers.flush()

    answer([])
    jobs = io.BufferedReader(io.FileIO(0))
    while jobs.peek(1):
        try:
            for results in _run(*pickle.load(jobs)):
                answer(results)
        except (RuntimeError, LowerkitError) as error:
            answer(str(error))
    os._exit(0)  # Tearing torch down takes a second.


if __name__ == "__main__":
    main()

"""Limits how long repair goes on, and shows how far it has come."""

import time
from typing import Any

from lowerkit.logs import progress, show_progress

# Repair builds and runs at most this number of trial programs. One fault among a thousand ops takes about a dozen.
_MOST_TRIALS = 150
# It also stops after this time.
_MOST_MINUTES = 20
# However slow they are, it has the trials that a first fault takes.
_FEWEST_TRIALS = 16


class BudgetSpent(Exception):
    """The message says what was spent."""


class Budget:
    """The trials of one lowering."""

    def __init__(self) -> None:
        self._trials = self._steps = 0
        self._start: float | None = None
        self._bar: Any = None

    def spend(self, activity: str, *, is_whole_program: bool = True) -> None:
        """Count the next trial, or raise BudgetSpent. That of a single op counts only for its time."""
        self._start = time.monotonic() if self._start is None else self._start
        minutes = (time.monotonic() - self._start) / 60
        if self._trials >= _MOST_TRIALS or (minutes > _MOST_MINUTES and self._steps >= _FEWEST_TRIALS):
            raise BudgetSpent(f"{self._trials} trial programs in {minutes:.1f} minutes")
        self._trials += is_whole_program
        self._steps += 1
        progress.debug(f"Repairing, trial {self._trials} of at most {_MOST_TRIALS}: {activity}")
        if self._bar is None:
            self._bar = show_progress(None, "Repairing", "trial", _MOST_TRIALS)
        self._bar.n = self._trials
        self._bar.set_postfix_str(activity)

    def hide_progress(self) -> None:
        """Take the bar off the terminal until the next trial."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None

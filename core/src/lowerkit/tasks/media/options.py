"""Checks the numbers that a call to a pipeline is given."""

import math
from numbers import Integral, Real
from typing import Any

from lowerkit.errors import LowerkitError


def read_count(name: str, given: Any, least: int = 1) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or int(given) < least:
        raise LowerkitError(f"{name} must be a whole number of at least {least}, not {given!r}")
    return int(given)


def read_amount(name: str, given: Any, most: float = math.inf) -> float:
    """Return a finite number from 0 to `most`."""
    if isinstance(given, bool) or not isinstance(given, Real) or not (0 <= float(given) <= most and given < math.inf):
        limits = "of at least 0" if most == math.inf else f"from 0 to {most:g}"
        raise LowerkitError(f"{name} must be a number {limits}, not {given!r}")
    return float(given)

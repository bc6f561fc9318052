"""Phrases that the report, its page, the profile and the command line share."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

_PLACES_SHOWN = 2


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def in_bytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def cost(amount: float, unit: str) -> str:
    """Return a time in "ms", or a count of "instructions"."""
    return f"{amount:,.0f} {unit}" if amount >= 100 or unit == "instructions" else f"{amount:.3g} {unit}"


def why_not(op: Mapping[str, Any]) -> str:
    """Return why each backend declined an op of the report."""
    return "; ".join(f"{name}: {reason}" for name, reason in op["reasons"].items()) or "no backend was given"


def place(module: str, source: str) -> str:
    where = f"in {module or 'the model'}"
    return f"{where} at {source}" if source else where


def list_places(ops: Sequence[Mapping[str, Any]]) -> str:
    """Return where some ops of the report are in the model, starting with those that have the most arithmetic."""
    ranked = sorted(ops, key=lambda op: -op.get("flops", 0))
    places = list(dict.fromkeys(place(op["module"], PurePath(op["source"]).name) for op in ranked))
    shown, more = ", ".join(places[:_PLACES_SHOWN]), len(places) - _PLACES_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown

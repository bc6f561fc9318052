"""Phrases that the report, its page, the profile and the command line share."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

# A list of places names this many source lines, and counts the rest.
_PLACES_SHOWN = 2
# With more modules than this, those that differ only in a number are named together.
_MODULES_SPELLED_OUT = 8
# This finds the first part of a module's name that is a number.
_NUMBERED = re.compile(r"(|.*?\.)(0|[1-9][0-9]*)(\..*|)")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def in_bytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def in_percent(share: float) -> str:
    """Return a share such that 0% means none, and 100% all."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.0%}" if share in (0, 1) or 0.1 <= share <= 0.99 or share > 1 else f"{share:.1%}"


def in_flops(count: int) -> str:
    for prefix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {prefix}FLOP"
    return f"{count} FLOP"


def cost(amount: float, unit: str) -> str:
    """Return a time in "ms", or a count of "instructions"."""
    return f"{amount:,.0f} {unit}" if amount >= 100 or unit == "instructions" else f"{amount:.3g} {unit}"


def why_not(op: Mapping[str, Any]) -> str:
    """Return why each backend declined an op of the report."""
    return "; ".join(f"{name}: {reason}" for name, reason in op["reasons"].items()) or "no backend was given"


def describe_sizes(sizes: Mapping[str, int]) -> str:
    """Write the sizes of dims, as in "batch=1, length=8"."""
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def name_module(module: str) -> str:
    return module or "the model"


def name_modules(modules: Sequence[str]) -> str:
    """Name every module. Of many, those that differ only in one number are named together, as `layers.{0-29}.norm`."""
    distinct = list(dict.fromkeys(modules))
    if len(distinct) <= _MODULES_SPELLED_OUT:
        return ", ".join(map(name_module, distinct))
    numbers: dict[tuple[str, str], list[int]] = {}
    for module in distinct:
        match = _NUMBERED.fullmatch(module)
        around = (match[1], match[3]) if match else (name_module(module), "")
        numbers.setdefault(around, []).extend([int(match[2])] if match else [])
    return ", ".join(f"{before}{_list_numbers(listed)}{after}" for (before, after), listed in numbers.items())


def _list_numbers(numbers: Sequence[int]) -> str:
    if len(numbers) < 2:
        return "".join(map(str, numbers))
    is_a_run = sorted(numbers) == list(range(min(numbers), max(numbers) + 1))
    return f"{{{min(numbers)}-{max(numbers)}}}" if is_a_run else f"{{{', '.join(map(str, numbers))}}}"


def place(module: str, source: str) -> str:
    where = f"in {name_module(module)}"
    return f"{where} at {source}" if source else where


def list_places(ops: Sequence[Mapping[str, Any]]) -> str:
    """Return where some ops of the report are in the model, starting with those that have the most arithmetic."""
    ranked = sorted(ops, key=lambda op: -op.get("flops", 0))
    modules_by_line: dict[str, list[str]] = {}
    for op in ranked:
        modules_by_line.setdefault(PurePath(op["source"]).name, []).append(op["module"])
    places = [place(name_modules(modules), line) for line, modules in modules_by_line.items()]
    shown, more = ", ".join(places[:_PLACES_SHOWN]), len(places) - _PLACES_SHOWN
    return f"{shown} and {counted(more, 'more line')}" if more > 0 else shown

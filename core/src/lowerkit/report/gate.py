"""Bounds on a program, for a user's CI."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.wording import place

_SHOWN = 3


def list_breaches(facts: Mapping[str, Any], allowed: Any, bounds: Mapping[str, Any]) -> Iterator[str]:
    """Yield a sentence for each bound that the program breaks. `Report.check` describes the arguments."""
    for name, bound in bounds.items():
        if bound is not None and not (isinstance(bound, int | float) and bound >= 0):
            raise LowerkitError(f"{name} must be a number of at least 0, not {bound!r}")
    if allowed is not None:
        yield from _check_fallbacks(facts, allowed if isinstance(allowed, list | tuple | set) else [allowed])
    if (bound := bounds["max_bytes"]) is not None and facts["size_bytes"] > bound:
        yield f"the program has {facts['size_bytes']:,} bytes, and the most allowed is {bound:,.0f}"
    if (bounds["max_error"], bounds["min_sqnr"]) != (None, None):
        yield from _check_accuracy(facts, bounds["max_error"], bounds["min_sqnr"])


def _check_fallbacks(facts: Mapping[str, Any], allowed: Iterable[Any]) -> Iterator[str]:
    patterns = [str(pattern).lower() for pattern in allowed]
    fallbacks = [op for op in facts["ops"] if op["backend"] == "portable" and not op["serves_check"]]
    if ops := [op for op in fallbacks if not _matches(op, patterns)]:
        listed = [f"{op['op']} {place(op['module'], op['source'])}" for op in ops[:_SHOWN]]
        if len(ops) > _SHOWN:
            listed.append("...")
        yield f"ops fall back ({len(ops)}): {', '.join(listed)}"


def _check_accuracy(facts: Mapping[str, Any], max_error: float | None, min_sqnr: float | None) -> Iterator[str]:
    verification = facts["verification"]
    if verification["status"] != "passed":
        yield f"its error is unknown, since it was not verified: {verification['reason']}"
    for warning in verification["warnings"]:
        yield f"its error is unknown, since {warning}"
    error = verification["max_error"]
    if max_error is not None and error is not None and error > max_error:
        yield f"its error is {error:.2g}, and the most allowed is {max_error:g}"
    for quantization in facts["quantization"].values():
        for output, ratio in quantization["sqnr_db"].items():
            if min_sqnr is not None and ratio < min_sqnr:
                yield f"the SQNR of {output} is {ratio:.1f} dB, and the least allowed is {min_sqnr:g}"


def _matches(op: Mapping[str, Any], patterns: list[str]) -> bool:
    """Return whether a pattern matches the op, an op that it is part of, or its module or one around that."""
    names = [name.removeprefix("aten.").split(".") for name in (op["op"], *op["part_of"])] + [op["module"].split(".")]
    prefixes = [".".join(name[:end]).lower() for name in names for end in range(1, len(name) + 1)]
    return any(fnmatchcase(prefix, pattern.removeprefix("aten.")) for prefix in prefixes for pattern in patterns)

"""Tells of an evaluation: the task's own measure on the user's data, and its change from the float model."""

from collections.abc import Iterator, Mapping
from typing import Any

from lowerkit.wording import counted

# Without a bound of the user's, a drop of up to this number of points needs no caveat.
_DROP_WITHOUT_CAVEAT = 1.0
# The same for a measure that is not in percent, as a share of the float model's value.
_SHARE_WITHOUT_CAVEAT = 0.05


def lead_with(evaluation: Mapping[str, Any]) -> str:
    """Return the sentence on the first measure."""
    first, data = evaluation["measures"][0], counted(evaluation["samples"], evaluation["noun"])
    value = f"{first['name']} is {format_value(evaluation, first['value'])}"
    if evaluation["is_agreement"]:
        value += f" with the float model's results as the truth{_in_brackets(first['interval'], '')}"
        return f"On {data} without labels, {value}."
    if first["change"] is None:
        return f"On {data}, {value}{_in_brackets(first['interval'], '')}."
    return (
        f"On {data}, {value}, and the float model's is {format_value(evaluation, first['reference'])}: a change of "
        f"{format_amount(evaluation, first['change'], '+')}{_in_brackets(first['change_interval'], '+')}."
    )


def list_details(evaluation: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines on the further measures and on the data."""
    for one in evaluation["measures"][1:]:
        line = f"{one['name']}: {format_value(evaluation, one['value'])}"
        if one["change"] is None or evaluation["is_agreement"]:
            yield line + _in_brackets(one["interval"], "")
        else:
            change = format_amount(evaluation, one["change"], "+")
            yield f"{line}, a change of {change}{_in_brackets(one['change_interval'], '+')}"
    if differences := evaluation["differences"]:
        yield f"The program differs most from the float model on: {', '.join(one['input'] for one in differences)}"
    yield from (f"Note: {note}" for note in evaluation["notes"])


def list_evaluation_lines(evaluation: Mapping[str, Any]) -> list[str]:
    return [lead_with(evaluation), *list_details(evaluation)]


def read_drops(evaluation: Mapping[str, Any]) -> tuple[float, float | None]:
    """Return by how much the first measure is worse than the float model's, and the most that its interval allows."""
    first, sign = evaluation["measures"][0], -1 if evaluation["higher_is_better"] else 1
    return sign * first["change"], max((sign * end for end in first["change_interval"] or ()), default=None)


def find_allowed_drop(evaluation: Mapping[str, Any]) -> float:
    """Return the user's bound, or else the drop that needs no caveat."""
    if evaluation["max_drop"] is not None:
        return evaluation["max_drop"]
    reference = evaluation["measures"][0]["reference"]
    return _DROP_WITHOUT_CAVEAT if evaluation["is_percent"] else _SHARE_WITHOUT_CAVEAT * reference


def describe_missed_bound(evaluation: Mapping[str, Any]) -> str:
    """Return a clause if the program is worse than the user has allowed, and else an empty string."""
    drop, allowed = read_drops(evaluation)[0], evaluation["max_drop"]
    if allowed is None or drop <= allowed:
        return ""
    return (
        f"the finished program's {evaluation['measures'][0]['name']} is {format_amount(evaluation, drop)} worse than "
        f"the float model's, where max_drop allows {allowed:g}"
    )


def format_value(evaluation: Mapping[str, Any], value: float) -> str:
    return f"{value:.2f}%" if evaluation["is_percent"] else f"{value:.2f}"


def format_amount(evaluation: Mapping[str, Any], amount: float, sign: str = "") -> str:
    return f"{amount:{sign}.2f}{' points' if evaluation['is_percent'] else ''}"


def format_interval(ends: list[float] | None, sign: str) -> str:
    return f"{ends[0]:{sign}.2f} to {ends[1]:{sign}.2f}" if ends else "too little data"


def _in_brackets(ends: list[float] | None, sign: str) -> str:
    return f" (95% interval: {format_interval(ends, sign)})"

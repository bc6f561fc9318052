"""Makes the numbers of a profile and of its report fit together."""

import math
from collections.abc import Mapping
from typing import Any

from lowerkit.report.reading import PORTABLE, Facts, read_call_cost, read_profiles, read_unit


def fit_steps_to_call(profile: Mapping[str, Any]) -> dict[str, Any]:
    """Return the profile with steps that cost no more than the call.

    The steps are measured in other calls, which tracing slows down. Their shares hold for a call without it.
    """
    unit, call, kernels = read_unit(profile), read_call_cost(profile), profile["delegate_kernels"]
    traced = max(sum(step[unit] for step in profile["steps"]), sum(kernels.values()))
    if traced <= call or math.isclose(traced, call):
        return dict(profile)

    def fit(amount: float) -> float:
        return call * (amount / traced) if unit == "ms" else int(call * amount // traced)

    rows = {key: [{**row, unit: fit(row[unit])} for row in profile[key]] for key in ("steps", "fallbacks")}
    return {**profile, **rows, "delegate_kernels": {name: fit(amount) for name, amount in kernels.items()}}


def add_profile(facts: Facts, profile: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that the profile changes. Its method's arithmetic becomes that of the call that was timed."""
    fields: dict[str, Any] = {"profiles": {**read_profiles(facts), profile["method"]: profile}}
    if "flops" in profile:
        counts = iter(profile["flops"])
        ops = [{**op, "flops": next(counts)} if op["method"] == profile["method"] else op for op in facts["ops"]]
        delegated = sum(op["flops"] for op in ops if op["backend"] != PORTABLE)
        fields |= {"ops": ops, "delegated_share": delegated / (sum(op["flops"] for op in ops) or 1)}
    return fields

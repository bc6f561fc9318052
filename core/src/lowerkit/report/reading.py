"""What the parts of a report all read from its JSON."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias

from lowerkit.wording import cost, describe_sizes

Facts: TypeAlias = Mapping[str, Any]
# This is the `backend` of an op outside the delegates.
PORTABLE = "portable"
# This is the `device` of what ran on the machine that lowered.
HOST = "host"


def shorten_op(name: str) -> str:
    """Return "sort" for "aten.sort.default". A custom op keeps its library's name."""
    if name.startswith(("aten.", "quantized_decomposed.")):
        return name.split(".")[1].strip("_")
    return name.removesuffix(".default")


def name_users_op(op: Mapping[str, Any]) -> str:
    """Return the op that the user wrote, of which this one may be a piece."""
    return shorten_op(next(iter(op["part_of"]), op["op"]))


def is_conversion(op: Mapping[str, Any]) -> bool:
    """Return whether quantization added the op, to convert between floats and integers."""
    return next(iter(op["part_of"]), op["op"]).startswith(("quantized_decomposed.", "lowerkit.round_rows"))


def count_flops(facts: Facts) -> Counter[str]:
    """Return the arithmetic of each method that has ops."""
    flops: Counter[str] = Counter()
    for op in facts["ops"]:
        flops[op["method"]] += op["flops"]
    return flops


def read_profiles(facts: Facts) -> Mapping[str, Mapping[str, Any]]:
    """Return the profile of each method that has one. The field is there only after `with_profile`."""
    profiles: Mapping[str, Mapping[str, Any]] = facts.get("profiles", {})
    return profiles


def read_unit(profile: Mapping[str, Any]) -> str:
    return "instructions" if "instructions" in profile else "ms"


def read_call_cost(profile: Mapping[str, Any]) -> float:
    amount: float = profile["latency_ms" if read_unit(profile) == "ms" else "instructions"]
    return amount


def describe_call_cost(profile: Mapping[str, Any]) -> str:
    return cost(read_call_cost(profile), read_unit(profile))


def describe_profiled_sizes(profile: Mapping[str, Any]) -> str:
    """Return words such as " at batch=8", or none for a method of fixed sizes."""
    return f" at {describe_sizes(profile['sizes'])}" if profile["sizes"] else ""


def describe_tensor(tensor: Mapping[str, Any]) -> str:
    return f"{tensor['dtype']}[{', '.join('?' if size is None else str(size) for size in tensor['shape'])}]"

"""Tells whether some JSON is a report that this release can read."""

from collections.abc import Mapping
from typing import Any

from lowerkit.errors import LowerkitError

# A release may add fields. Only one that changes or removes a field raises this.
REPORT_VERSION = 1
# Every report of this version has these fields.
_FIELDS = (
    "size_bytes simulation_only delegated_share methods ops partitions preserve verification quantization tuning notes"
).split()


def require_readable(facts: Any) -> None:
    """Refuse anything but a report of the known version, since the fields of another may mean something else."""
    if not isinstance(facts, Mapping):
        raise LowerkitError(f"a report is made from the dict that to_dict() returns, not from {type(facts).__name__}")
    if "version" not in facts:
        raise LowerkitError("this is not a report of lowerkit: it has no version")
    version = facts["version"]
    if type(version) is not int or version != REPORT_VERSION:
        advice = ". Upgrade lowerkit" if type(version) is int and version > REPORT_VERSION else ""
        raise LowerkitError(
            f"the report has version {version!r}, and this lowerkit reads only version {REPORT_VERSION}{advice}"
        )
    if missing := [field for field in _FIELDS if field not in facts]:
        raise LowerkitError(f"this is not a report of lowerkit, or only part of one: it lacks {', '.join(missing)}")

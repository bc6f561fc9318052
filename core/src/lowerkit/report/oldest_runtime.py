"""Words the oldest release of ExecuTorch that a file needs, for a report and for `lowerkit inspect`."""

from collections.abc import Mapping
from typing import Any


def describe_oldest_runtime(oldest: Mapping[str, Any] | None, verified_on: str | None = None) -> str:
    if oldest is None:
        return "this report does not record which ExecuTorch the file needs. `lowerkit inspect` tells"
    need = f"ExecuTorch {oldest['release']} or newer"
    if oldest["reasons"]:
        need += f", since {'; and '.join(oldest['reasons'])}"
    if oldest["unknown"]:
        need = f"the oldest release cannot be known for {'; nor for '.join(oldest['unknown'])}. The rest needs {need}"
    return f"{need}. Verified on {verified_on}" if verified_on else need

"""The record of one program that "auto" has tried."""

from dataclasses import dataclass
from typing import Any

from lowerkit.devices.device import CostUnit

CHOSEN = "chosen"


@dataclass
class Trial:
    mode: str
    # This is CHOSEN, or else says why not.
    outcome: str = ""
    # This is what it reached for the bound, as a score and in words.
    score: float | None = None
    accuracy: str = ""
    # So many layers were given a higher precision for the sake of the bound.
    raised: int = 0
    size_bytes: int | None = None
    # This is what a call costs on the device, if the program could be timed there.
    cost: float | None = None
    unit: CostUnit = CostUnit.MS

    def to_json(self) -> dict[str, Any]:
        described = {name: getattr(self, name) for name in ("mode", "outcome", "accuracy", "raised", "size_bytes")}
        return described if self.cost is None else described | {self.unit.value: self.cost}

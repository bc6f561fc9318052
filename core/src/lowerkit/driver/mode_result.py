"""How each mode that "auto" has tried came out."""

from dataclasses import dataclass
from typing import Any

from lowerkit.devices.device import CostUnit

CHOSEN = "chosen"


@dataclass
class ModeResult:
    mode: str
    # This is CHOSEN, or else says why not.
    outcome: str = ""
    # This is what it reached for the bound, as a score and in words.
    score: float | None = None
    accuracy: str = ""
    # This is the number of layers that were given a higher precision for the sake of the bound.
    promoted: int = 0
    size_bytes: int | None = None
    # This is what a call costs on the device, if the program could be timed there.
    cost: float | None = None
    unit: CostUnit = CostUnit.MS

    def to_json(self) -> dict[str, Any]:
        described = {name: getattr(self, name) for name in ("mode", "outcome", "accuracy")}
        described |= {"raised": self.promoted, "size_bytes": self.size_bytes}
        return described if self.cost is None else described | {self.unit.value: self.cost}

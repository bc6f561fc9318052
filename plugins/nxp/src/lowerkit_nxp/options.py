"""The keywords of `lowerkit.backend("nxp", ...)`."""

from dataclasses import dataclass

from lowerkit import LowerkitError
from lowerkit.plugin import one_of
from lowerkit_nxp import sdk
from lowerkit_nxp.targets import TARGETS


@dataclass(frozen=True)
class NxpOptions:
    target: str = "imxrt700"
    # "auto" uses NXP's converter where it is installed, "require" insists on it, and "off" never does.
    sdk: str = "auto"
    # The converter gets so long for each partition.
    sdk_seconds: float = 600
    # Whether the microcode copies weights from flash to SRAM as it needs them, since Neutron cannot read flash.
    fetch_constants_to_sram: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", one_of("target", self.target, TARGETS))
        object.__setattr__(self, "sdk", one_of("sdk", self.sdk, ["auto", "require", "off"]))
        if not isinstance(self.sdk_seconds, int | float) or not self.sdk_seconds > 0:
            raise LowerkitError(f"sdk_seconds must be a number above 0, not {self.sdk_seconds!r}")
        if not isinstance(self.fetch_constants_to_sram, bool):
            raise LowerkitError(f"fetch_constants_to_sram must be True or False, not {self.fetch_constants_to_sram!r}")
        if self.sdk == "require" and not sdk.is_installed():
            raise LowerkitError(f"sdk='require', but {sdk.MISSING}")

    @property
    def uses_sdk(self) -> bool:
        return self.sdk != "off" and sdk.is_installed()

"""The keywords of `lowerkit.backend("xnnpack", ...)`."""

from dataclasses import dataclass

from lowerkit import LowerkitError
from lowerkit.plugin import one_of

# These are the classes of CPU that the cost model knows.
ARM_CPUS = ("cortex-a53", "cortex-a76", "cortex-a710")
X86_CPUS = ("x86-avx2", "x86-avx512")
SME2_CPU = "sme2"
ANY_CPU = "any"


@dataclass(frozen=True)
class XnnpackOptions:
    # Without tuning, convolutions take the forms that are estimated to be fastest on this class of CPU.
    cpu: str = ANY_CPU
    tune: bool = False
    # The number of threads on which tuning assumes that the program runs.
    threads: int = 1
    # The largest factor by which the forms may make the weights grow. Tuning has no limit of its own.
    max_growth: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "cpu", one_of("class of CPU", self.cpu, [ANY_CPU, *ARM_CPUS, SME2_CPU, *X86_CPUS]))
        if not isinstance(self.tune, bool):
            raise LowerkitError(f"tune must be True or False, not {self.tune!r}")
        if self.tune and self.cpu != ANY_CPU:
            raise LowerkitError("cpu= estimates what tune=True measures on the device, so pass only one of them")
        if type(self.threads) is not int or not 1 <= self.threads <= 1024:
            raise LowerkitError(f"threads must be a whole number from 1 to 1024, not {self.threads!r}")
        if self.max_growth is not None and not (type(self.max_growth) in (int, float) and self.max_growth >= 1):
            raise LowerkitError(f"max_growth must be a factor of at least 1, such as 1.25, not {self.max_growth!r}")

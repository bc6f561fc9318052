"""The keywords of `lowerkit.backend("xnnpack", ...)`."""

from dataclasses import dataclass

from lowerkit import LowerkitError


@dataclass(frozen=True)
class XnnpackOptions:
    tune: bool = False
    # The number of threads on which tuning assumes that the program runs.
    threads: int = 1
    # The largest factor by which tuning may make the weights grow.
    max_growth: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.tune, bool):
            raise LowerkitError(f"tune must be True or False, not {self.tune!r}")
        if type(self.threads) is not int or not 1 <= self.threads <= 1024:
            raise LowerkitError(f"threads must be a whole number from 1 to 1024, not {self.threads!r}")
        if self.max_growth is not None and not (type(self.max_growth) in (int, float) and self.max_growth >= 1):
            raise LowerkitError(f"max_growth must be a factor of at least 1, such as 1.25, not {self.max_growth!r}")
        if self.max_growth is not None and not self.tune:
            raise LowerkitError("max_growth limits what tuning does, so it needs tune=True")

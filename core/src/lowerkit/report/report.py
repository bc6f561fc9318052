"""`Report`: what a lowering did, as text, as a page and as JSON."""

import copy
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING, Any

from lowerkit.errors import LowerkitError
from lowerkit.files import AnyPath
from lowerkit.report.gate import list_breaches
from lowerkit.report.page import make_page, save_page
from lowerkit.report.paths import hide_folders
from lowerkit.report.profiles import add_profile
from lowerkit.report.stored import upgrade
from lowerkit.report.text import make_text
from lowerkit.report.verdict import judge

if TYPE_CHECKING:
    from lowerkit.devices.profile import Profile


class Report:
    """What `lower` did. Print it, or take `to_dict()`, from which `Report(...)` makes it again.

    It holds no folder of the machine on which it was made.
    """

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts: dict[str, Any] = hide_folders(upgrade(facts))

    def to_dict(self) -> dict[str, Any]:
        """Return the whole report as JSON. docs/report.md describes the fields."""
        return copy.deepcopy(self._facts)

    def to_html(self, path: AnyPath | None = None) -> str:
        """Return one page that needs no network. With `path`, it is also saved."""
        return save_page(make_page(self._facts), path)

    def with_profile(self, profile: "Profile") -> "Report":
        """Return a report that also has the times of `Program.profile`. Call it once for each method to be timed."""
        measured = profile.to_dict() if hasattr(profile, "latency_ms") else None
        if measured is None:
            raise LowerkitError(f"with_profile takes what program.profile returns, not {type(profile).__name__}")
        if self._facts["sha256"] not in (None, measured["sha256"]):
            raise LowerkitError("the profile is of another program than the report")
        return self._amend(**add_profile(self._facts, measured))

    def check(
        self,
        *,
        allowed_fallbacks: Iterable[Any] | None = None,
        max_bytes: float | None = None,
        max_error: float | None = None,
        min_sqnr: float | None = None,
    ) -> None:
        """Serve as a gate for CI: raise a LowerkitError that lists each bound that the program breaks.

        Args:
            allowed_fallbacks: Names of ops and modules, or globs. Any other op outside the delegates breaks it.
            max_bytes: The largest size of the .pte.
            max_error: Against PyTorch, as a share of the largest value in a region of an output. A program with an
                output that was not verified breaks this bound and the next.
            min_sqnr: In dB against the float model, for each output of a quantized program.
        """
        bounds = {"max_bytes": max_bytes, "max_error": max_error, "min_sqnr": min_sqnr}
        if breaches := list(list_breaches(self._facts, allowed_fallbacks, bounds)):
            raise LowerkitError("; ".join(breaches))

    def _repr_html_(self) -> str:
        """Return the page in a frame, so that it does not meet a notebook's own styles and scripts."""
        style = "width:100%;height:80vh;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(self.to_html())}"></iframe>'

    def __str__(self) -> str:
        return make_text(self._facts)

    __repr__ = __str__

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Read a pickle as any other stored report, since another release may have written it."""
        Report.__init__(self, state["_facts"])

    def _amend(self, **fields: Any) -> "Report":
        """Return a report with these fields set, and the verdict that follows from them."""
        report = Report({**self._facts, **fields})
        report._facts["verdict"] = judge(report._facts).to_json()
        return report

"""What `evaluate` returns."""

import copy
from typing import Any

from lowerkit.files import AnyPath
from lowerkit.report.evaluation import list_evaluation_lines
from lowerkit.report.page import make_evaluation_page, save_page


class Evaluation:
    """How well a program does its task. Print it, or read its first measure from the properties.

    Each measure is in percent, apart from perplexity. Without labels, the float model's results count as the truth.
    """

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts = facts

    @property
    def measures(self) -> dict[str, float]:
        """The program's value for each measure by its name, such as "top-1" and "top-5"."""
        return {one["name"]: one["value"] for one in self._facts["measures"]}

    @property
    def value(self) -> float:
        """The program's value for the first measure."""
        return self._facts["measures"][0]["value"]

    @property
    def change(self) -> float | None:
        """That value less the float model's, or None if there was no `reference`."""
        return self._facts["measures"][0]["change"]

    @property
    def change_interval(self) -> tuple[float, float] | None:
        """The confidence interval of 95% for `change`. It is also None with fewer than ten samples."""
        ends = self._facts["measures"][0]["change_interval"]
        return ends and (ends[0], ends[1])

    def to_dict(self) -> dict[str, Any]:
        """Return everything as JSON. docs/evaluation.md describes the fields."""
        return copy.deepcopy(self._facts)

    def to_html(self, path: AnyPath | None = None) -> str:
        """Return one page that needs no network, with the pictures if some were asked for. With `path`, it is saved."""
        return save_page(make_evaluation_page(self._facts), path)

    def __str__(self) -> str:
        return "\n".join(list_evaluation_lines(self._facts))

    __repr__ = __str__

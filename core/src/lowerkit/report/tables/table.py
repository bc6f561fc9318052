"""A table with its rows and cells, and the cells that several tables have."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lowerkit.report.reading import Facts, is_conversion, name_users_op
from lowerkit.wording import in_percent, name_module


@dataclass(frozen=True)
class Cell:
    """One entry of a table.

    Attributes:
        order: The number by which its column is sorted, if that is not by the text.
        share: The length of a bar beside the text, from 0 to 1.
        op: The text links to the op at this place in the graph.
        note: This goes below the text, in smaller letters.
        backend: The text has the colour of this backend beside it.
    """

    text: str
    order: float | None = None
    share: float | None = None
    op: int | None = None
    note: str = ""
    backend: str = ""


@dataclass(frozen=True)
class Row:
    # A row with no method is about the whole file.
    method: str | None
    cells: Sequence[Cell]


@dataclass(frozen=True)
class Table:
    caption: str
    columns: Sequence[str]
    rows: Sequence[Row]
    # The rows are ranked by this column, with its largest `order` first.
    ranked_by: str | None = None

    @classmethod
    def ranked(cls, caption: str, columns: Sequence[str], rows: Iterable[Row], by: str) -> "Table":
        place = columns.index(by)
        return cls(caption, columns, sorted(rows, key=lambda row: -(row.cells[place].order or 0)), by)


def make_share(share: float) -> Cell:
    return Cell(in_percent(share), share, share)


def group_ops(facts: Facts, measure: str) -> dict[tuple[str, str], list[int]]:
    """Return the ops that have some of this measure, by their method and their module."""
    groups = defaultdict(list)
    for index, op in enumerate(facts["ops"]):
        if op[measure]:
            groups[op["method"], op["module"]].append(index)
    return groups


def describe_layer(facts: Facts, name: str, indices: Sequence[int], measure: str) -> tuple[Cell, Any]:
    """Return the cell that names a layer, and of the model's own ops in it the one with the most of this measure."""
    ops = facts["ops"]
    main = max(indices, key=lambda index: (not is_conversion(ops[index]), ops[index][measure]))
    return Cell(name_module(name), op=main, note=name_users_op(ops[main])), ops[main]

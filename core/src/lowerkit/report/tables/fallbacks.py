"""What fell back, and what can be done about it?"""

from collections.abc import Sequence

from lowerkit.report.fallbacks import Fallback
from lowerkit.report.tables.table import Cell, Row, Table
from lowerkit.wording import in_percent, name_modules


def tabulate_fallbacks(fallbacks: Sequence[Fallback], *, has_next_steps: bool) -> Table:
    rows = []
    for one in fallbacks:
        name = Cell(one.name if one.count == 1 else f"{one.name} ×{one.count}", op=one.indices[0], note=one.line)
        measure = (f"of the time, or {one.cost}" if one.is_timed else "of the arithmetic") + (
            ", and cuts a partition" if one.cuts else ""
        )
        cells = [
            name,
            Cell(name_modules(one.modules)),
            Cell(one.backend, backend=one.backend),
            Cell(in_percent(one.share), one.share, one.share, note=measure),
            Cell(one.reason),
        ]
        rows.append(Row(one.method, [*cells, Cell(one.next_step)] if has_next_steps else cells))
    columns = ["Op", "Modules", "Runs on", "Cost", "Why"]
    return Table.ranked("", [*columns, "Next step"] if has_next_steps else columns, rows, "Cost")

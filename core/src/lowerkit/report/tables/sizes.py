"""Where do the bytes go?"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from lowerkit.report.reading import Facts, describe_tensor
from lowerkit.report.tables.table import Cell, Row, Table, describe_layer, group_ops, make_share
from lowerkit.wording import in_bytes

_NUMBER_IN_A_NAME = re.compile(r"(?<![^.])\d+(?![^.])")


def list_sizes(facts: Facts) -> list[Table]:
    """The parts of the file, the kinds of layer if blocks are repeated, and each layer."""
    ops, size = facts["ops"], facts["size_bytes"]
    weights: Counter[str] = Counter()
    for op in ops:
        weights[op["method"]] += op["weight_bytes"]
    # A backend may store a weight in fewer bytes than the graph has for it.
    whole = max(size, weights.total())

    def make_row(method: str | None, cells: Sequence[Cell], count: int) -> Row:
        return Row(method, [*cells, Cell(in_bytes(count), count), make_share(count / whole)])

    def list_layers(name: Callable[[str], str]) -> Iterator[Row]:
        for (method, module), indices in group_ops(facts, "weight_bytes", name).items():
            layer, op = describe_layer(facts, module, indices, "weight_bytes")
            constants = [one for one in op.get("operands", ()) if one["name"] == "constant"]
            copies = len({ops[index]["module"] for index in indices})
            note = f"in each of {copies} modules" if copies > 1 else op.get("precision", "")
            shape = Cell(", ".join(map(describe_tensor, constants)) or "not recorded", note=note)
            yield make_row(method, [layer, shape], sum(ops[index]["weight_bytes"] for index in indices))

    files = (facts.get("task") or {}).get("file_bytes", {})
    parts = [make_row(method, [Cell("weights")], count) for method, count in weights.items() if count]
    parts += [make_row(None, [Cell(name)], count) for name, count in files.items()]
    rest = Cell("everything else", note="graphs, starting state, padding, and what a backend adds to its weights")
    parts.append(make_row(None, [rest], max(size - weights.total() - sum(files.values()), 0)))
    layers, kinds = list(list_layers(str)), list(list_layers(lambda module: _NUMBER_IN_A_NAME.sub("*", module)))
    columns = ["Layer", "Weights", "Size", "Share"]
    tables = [
        Table.ranked("Parts of the file", ["Part", "Size", "Share"], parts, "Size"),
        # With a single kind, as in a Sequential, that table would say nothing.
        Table.ranked("Repeated layers together", columns, kinds if 2 < len(kinds) < len(layers) / 2 else [], "Size"),
        Table.ranked("Single layers", columns, layers, "Size"),
    ]
    return [table for table in tables if table.rows]

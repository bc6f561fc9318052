"""Where do the bytes go?"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lowerkit.report.reading import Facts, describe_tensor, is_conversion
from lowerkit.report.tables.table import Cell, Row, Table, describe_layer, group_ops, make_share
from lowerkit.wording import in_bytes, name_modules

_NUMBER_IN_A_NAME = re.compile(r"(?<![^.])\d+(?![^.])")
_WEIGHTS_SHOWN = 4


class _Layers(NamedTuple):
    """One module, or several that are alike. `copies` has, for each, the places of its ops with weights."""

    method: str
    name: str
    copies: Sequence[Sequence[int]]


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

    def describe(layers: _Layers) -> Row:
        first, count = layers.copies[0], len(layers.copies)
        name, op = describe_layer(facts, layers.name, first, "weight_bytes")
        note = f"in each of {count} modules" if count > 1 else op["precision"]
        cells = [name, Cell(_describe_weights([ops[index] for index in first]), note=note)]
        return make_row(layers.method, cells, count * sum(ops[index]["weight_bytes"] for index in first))

    files = facts["task"]["file_bytes"] if facts["task"] else {}
    parts = [make_row(method, [Cell("weights")], count) for method, count in weights.items() if count]
    parts += [make_row(None, [Cell(name)], count) for name, count in files.items()]
    rest = Cell("everything else", note="graphs, starting state, padding, and what a backend adds to its weights")
    parts.append(make_row(None, [rest], max(size - weights.total() - sum(files.values()), 0)))
    layers = [_Layers(*key, [indices]) for key, indices in group_ops(facts, "weight_bytes").items()]
    kinds = list(_join_repeated(ops, layers))
    if not 2 < len(kinds) < len(layers) / 2:  # That table would say little that the next does not.
        kinds = []
    columns = ["Layer", "Weights", "Size", "Share"]
    tables = [
        Table.ranked("Parts of the file", ["Part", "Size", "Share"], parts, "Size"),
        Table.ranked("Repeated layers together", columns, map(describe, kinds), "Size"),
        Table.ranked("Single layers", columns, map(describe, layers), "Size"),
    ]
    return [table for table in tables if table.rows]


def _join_repeated(ops: Sequence[Mapping[str, Any]], layers: Sequence[_Layers]) -> Iterator[_Layers]:
    """Join the layers that have the same ops and weights, and whose names differ only in numbers."""
    groups: dict[tuple[str, str], dict[object, list[_Layers]]] = defaultdict(lambda: defaultdict(list))
    for layer in layers:
        own = [ops[index] for index in layer.copies[0]]
        form = tuple((op["op"], op["weight_bytes"], *_list_constants(op)) for op in own)
        groups[layer.method, _NUMBER_IN_A_NAME.sub("*", layer.name)][form].append(layer)
    for (method, pattern), by_form in groups.items():
        for alike in by_form.values():
            # A star would also stand for the layers of the other forms.
            name = pattern if len(by_form) == 1 and len(alike) > 1 else name_modules([layer.name for layer in alike])
            yield _Layers(method, name, [layer.copies[0] for layer in alike])


def _list_constants(op: Mapping[str, Any]) -> list[str]:
    return [describe_tensor(operand) for operand in op["operands"] if operand["name"] == "constant"]


def _describe_weights(ops: Sequence[Mapping[str, Any]]) -> str:
    own = [op for op in ops if not is_conversion(op)] or ops
    constants = [one for op in sorted(own, key=lambda op: -op["weight_bytes"]) for one in _list_constants(op)]
    shown, more = ", ".join(constants[:_WEIGHTS_SHOWN]), len(constants) - _WEIGHTS_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown or "not recorded"

"""Which layer costs accuracy?"""

from collections import defaultdict

from lowerkit.report.reading import Facts, shorten_op
from lowerkit.report.tables.table import Cell, Row, Table, make_share
from lowerkit.wording import in_percent, name_module, name_modules


def list_sensitivities(facts: Facts) -> list[Table]:
    """Rank the layers by their sensitivity, which is what the outputs lose if that layer alone is quantized."""
    places = {(op["method"], op["module"], op["op"]): index for index, op in reversed(list(enumerate(facts["ops"])))}
    ranked, others = [], []
    for method, quantization in facts["quantization"].items():
        sensitivities = quantization["harms"]
        for one in sensitivities:
            layer = Cell(
                name_modules(one["modules"]),
                op=places.get((method, one["modules"][0], one["op"])),
                note=shorten_op(one["op"]),
            )
            if "kl" in one:
                alone = Cell(f"KL {one['kl']:.2g}", one["kl"])
            else:
                noise = 10 ** (-one["sqnr_db"] / 20)
                alone = Cell(f"SQNR {one['sqnr_db']:.1f} dB", noise, note=f"noise of {in_percent(noise)}")
            ranked.append(Row(method, [layer, Cell(one["precision"]), alone, make_share(one["share"])]))
        known = {module for one in sensitivities for module in one["modules"]}
        for layer in quantization["layers"]:
            if layer["module"] not in known or layer["precision"] == "float32":
                name = Cell(
                    name_module(layer["module"]),
                    op=places.get((method, layer["module"], layer["op"])),
                    note=shorten_op(layer["op"]),
                )
                ratio = (
                    Cell("not measured")
                    if layer["sqnr_db"] is None
                    else Cell(f"{layer['sqnr_db']:.1f} dB", layer["sqnr_db"])
                )
                others.append(Row(method, [name, Cell(layer["precision"], note=layer["reason"]), ratio]))
    tables = [
        Table.ranked(
            "Layers by sensitivity",
            ["Layer", "Precision", "Outputs with it alone", "Share of the loss"],
            ranked,
            "Share of the loss",
        ),
        Table(
            "Other layers, in the model's order",
            ["Layer", "Precision", "SQNR so far, with earlier layers' loss"],
            others,
        ),
    ]
    return [table for table in tables if table.rows]


def list_widened(facts: Facts) -> Table:
    groups = defaultdict(list)
    for op in facts["verification"]["widened"]:
        groups[op["method"], op["reason"]].append(op["module"])
    rows = [
        Row(method, [Cell(name_modules(modules)), Cell(str(len(modules)), len(modules)), Cell(reason)])
        for (method, reason), modules in groups.items()
    ]
    return Table.ranked("Kept in float32", ["Modules", "Ops", "Why"], rows, "Ops")

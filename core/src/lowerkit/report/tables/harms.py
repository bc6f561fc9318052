"""Which layer costs accuracy?"""

from collections import defaultdict

from lowerkit.report.reading import Facts, shorten_op
from lowerkit.report.tables.table import Cell, Row, Table, make_share
from lowerkit.wording import in_percent, name_module, name_modules


def list_harms(facts: Facts) -> list[Table]:
    """The layers by what each alone costs the outputs, and those for which that is not known."""
    places = {(op["method"], op["module"], op["op"]): index for index, op in reversed(list(enumerate(facts["ops"])))}
    ranked, others = [], []
    for method, quantization in facts["quantization"].items():
        harms = quantization.get("harms") or []
        for harm in harms:
            layer = Cell(
                name_modules(harm["modules"]),
                op=places.get((method, harm["modules"][0], harm["op"])),
                note=shorten_op(harm["op"]),
            )
            if "kl" in harm:
                alone = Cell(f"KL {harm['kl']:.2g}", harm["kl"])
            else:
                noise = 10 ** (-harm["sqnr_db"] / 20)
                alone = Cell(f"SQNR {harm['sqnr_db']:.1f} dB", noise, note=f"noise of {in_percent(noise)}")
            ranked.append(Row(method, [layer, Cell(harm["precision"]), alone, make_share(harm["share"])]))
        known = {module for harm in harms for module in harm["modules"]}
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
            "Layers by what each alone costs",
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
        groups[op.get("method"), op["reason"]].append(op["module"])
    rows = [
        Row(method, [Cell(name_modules(modules)), Cell(str(len(modules)), len(modules)), Cell(reason)])
        for (method, reason), modules in groups.items()
    ]
    return Table.ranked("Kept in float32", ["Modules", "Ops", "Why"], rows, "Ops")

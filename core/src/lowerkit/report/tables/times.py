"""Where does the time go?"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from lowerkit.report import reading
from lowerkit.report.reading import PORTABLE, Facts
from lowerkit.report.tables.table import Cell, Row, Table, describe_layer, group_ops, make_share
from lowerkit.wording import cost, counted, in_flops, name_module, name_modules


def list_times(facts: Facts) -> list[Table]:
    """What was measured, if there is a profile, and the layers by their arithmetic."""
    profiles = reading.read_profiles(facts)
    steps = [row for profile in profiles.values() for row in _list_steps(facts, profile)]
    kernels = [row for profile in profiles.values() for row in _list_kernels(profile)]
    flops, rows = reading.count_flops(facts), []
    for (method, module), indices in group_ops(facts, "flops").items():
        layer, op = describe_layer(facts, module, indices, "flops")
        amount = sum(facts["ops"][index]["flops"] for index in indices)
        shape = Cell(", ".join(map(reading.describe_tensor, op["results"])) or "not recorded")
        runs_on = Cell(op["backend"], backend=op["backend"], note=op["precision"])
        rows.append(
            Row(method, [layer, shape, runs_on, Cell(in_flops(amount), amount), make_share(amount / flops[method])])
        )
    tables = [
        Table.ranked("Measured steps", ["Step", "Runs on", "Cost", "Share"], steps, "Cost"),
        Table.ranked("Measured kernels inside the delegates", ["Kernel", "Cost", "Share"], kernels, "Cost"),
        Table.ranked("Layers by arithmetic", ["Layer", "Result", "Runs on", "Arithmetic", "Share"], rows, "Arithmetic"),
    ]
    return [table for table in tables if table.rows]


def _list_steps(facts: Facts, profile: Mapping[str, Any]) -> Iterator[Row]:
    method, unit = profile["method"], reading.read_unit(profile)
    total = sum(step[unit] for step in profile["steps"]) or 1
    by_instruction = defaultdict(list)
    for index, op in enumerate(facts["ops"]):
        if op["method"] == method:
            runs_in = op if op["partition"] is None else facts["partitions"][op["partition"]]
            by_instruction[runs_in["instruction"]].append(index)
    for step in profile["steps"]:
        indices = by_instruction[step["instruction"]]
        ops = [facts["ops"][index] for index in indices]
        if not ops:
            name = Cell(step["name"], note="in a branch or a loop, or part of no op of the model")
            backend = Cell("a delegate") if step["name"] == "delegate" else Cell(PORTABLE, backend=PORTABLE)
        else:
            modules = list(dict.fromkeys(op["module"] for op in ops if op["flops"])) or [ops[0]["module"]]
            where = (
                name_modules(modules)
                if len(modules) < 3
                else f"{name_module(modules[0])} to {name_module(modules[-1])}"
            )
            what = (
                _name_kernel(ops[0]) if ops[0]["backend"] == PORTABLE else f"a partition of {counted(len(ops), 'op')}"
            )
            name, backend = Cell(where, op=indices[0], note=what), Cell(ops[0]["backend"], backend=ops[0]["backend"])
        yield Row(method, [name, backend, Cell(cost(step[unit], unit), step[unit]), make_share(step[unit] / total)])


def _name_kernel(op: Mapping[str, Any]) -> str:
    name, users_op = reading.shorten_op(op["op"]), reading.name_users_op(op)
    return name if name == users_op else f"{name}, part of {users_op}"


def _list_kernels(profile: Mapping[str, Any]) -> Iterator[Row]:
    unit = reading.read_unit(profile)
    total = sum(step[unit] for step in profile["steps"]) or 1
    for name, amount in profile["delegate_kernels"].items():
        yield Row(profile["method"], [Cell(name), Cell(cost(amount, unit), amount), make_share(amount / total)])

"""Does it give the right numbers?"""

from collections.abc import Iterator

from lowerkit.report.agreement import name_reference
from lowerkit.report.reading import Facts, count_flops, name_users_op
from lowerkit.report.tables.table import Cell, Row, Table
from lowerkit.report.verdict import KL_WITHOUT_CAVEAT, SQNR_WITHOUT_CAVEAT, find_certain_logits, is_caveat
from lowerkit.wording import counted, in_percent, name_module


def list_checks(facts: Facts) -> Table:
    """Each error that was measured, beside its bound."""
    rows = [*_check_outputs(facts), *_check_loss(facts), *_check_task(facts)]
    return Table("", ["Output", "Compared with", "Measured", "Bound", "Result"], rows)


def _check_outputs(facts: Facts) -> Iterator[Row]:
    verification = facts["verification"]
    outputs = verification["outputs"]
    if not outputs and verification["max_error"] is not None:  # The largest error then stands for them all.
        overall = {"error": verification["max_error"], "bound": verification["bound"], "excused": 0, "reason": ""}
        outputs = [{"method": None, "name": "all", **overall}]
    methods = count_flops(facts) or facts["methods"]
    for output in outputs:
        if output["method"] is not None and output["method"] not in methods:  # It returns a constant.
            continue
        reference = Cell(name_reference(facts, [output["method"]] if output["method"] else methods))
        if output["reason"]:
            cells = [Cell("not compared", note=output["reason"]), Cell("none"), Cell("unknown")]
        else:
            excused = f"{counted(output['excused'], 'value')} excused as near ties" if output["excused"] else ""
            bound = (
                Cell("not recorded")
                if output["bound"] is None
                else Cell(f"at most {output['bound']:.1e}", output["bound"])
            )
            cells = [Cell(f"error {output['error']:.1e}", output["error"], note=excused), bound, Cell("within")]
        yield Row(output["method"], [Cell(output["name"]), reference, *cells])


def _check_loss(facts: Facts) -> Iterator[Row]:
    for method, quantization in facts["quantization"].items():
        inputs, asked = quantization["measured_on"], quantization["bound"]
        asked = f"you asked for {asked} on {quantization['judged_on']}" if asked else ""
        for output, ratio in quantization["sqnr_db"].items():
            noise, bound = 10 ** (-ratio / 20), f"at least {SQNR_WITHOUT_CAVEAT:g} dB"
            measured, note = f"SQNR {ratio:.1f} dB", f"noise of {in_percent(noise)}"
            if logits := find_certain_logits(quantization, output):
                measured, bound = f"{measured}, KL {logits['kl']:.2g}", f"{bound}, KL at most {KL_WITHOUT_CAVEAT:g}"
                note += f", and the same top choice in {logits['same_top_choice']:.0%}"
            result = "too little data" if quantization["too_little_data"] else "within"
            if is_caveat(quantization, output):
                is_worst = ratio == min(quantization["sqnr_db"].values())
                result = "too much" if quantization["is_noise"] and is_worst else "a caveat"
            cells = [Cell(measured, noise, note=note), Cell(bound, 10 ** (-SQNR_WITHOUT_CAVEAT / 20), note=asked)]
            worst = quantization["worst_on"].get(output, inputs)
            where = f"on {inputs}" if worst == inputs else f"on {worst}, the worst of {inputs}"
            reference = Cell("the float model", note=where if inputs else "")
            yield Row(method, [Cell(output), reference, *cells, Cell(result)])


def _check_task(facts: Facts) -> Iterator[Row]:
    task = facts["task"]
    if not task or not task["checks"]:
        return
    worst = max(task["checks"], key=lambda check: check["difference"] / (check["bound"] or 1))
    difference, bound = worst["difference"], worst["bound"]
    cells = [
        Cell("the task's result"),
        Cell(task["reference"], note=f"on {worst['input']}, the worst of {counted(len(task['checks']), 'input')}"),
        Cell(f"{difference:.2g}", difference, note=task["measure"]),
        Cell("none") if bound is None else Cell(f"at most {bound:.2g}", bound),
        Cell("not judged" if bound is None else "within" if difference <= bound else "too much"),
    ]
    yield Row(None, cells)


def list_demotions(facts: Facts) -> Table:
    rows = []
    for op in facts["verification"]["demoted"]:
        name = Cell(name_users_op(op), note=f"{name_module(op['module'])} at {op['source']}")
        saved = f"reproducer: {op['reproducer']}" if op["reproducer"] else ""
        rows.append(
            Row(op["method"], [name, Cell(op["backend"], backend=op["backend"]), Cell(op["reason"], note=saved)])
        )
    return Table("Demoted ops", ["Op", "Taken off", "What went wrong"], rows)

"""Lowers a tiny random model of each architecture in the catalog, and checks its program on fresh inputs.

`nox -s architectures` runs it. A whole sweep with the default settings writes the table in docs/models.md.
"""

import argparse
import json
import multiprocessing
import re
import sys
import time
import traceback
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from catalog import CATALOG

import lowerkit
from lowerkit.testing import assert_agrees

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
_TABLE = re.compile(r"(?<=<!-- architectures -->\n).*(?=<!-- /architectures -->)", re.DOTALL)
BUILDERS = {name: builder for builders in CATALOG.values() for name, builder in builders.items()}
# The sweep fails if fewer architectures pass, and also if any is wrong or fails without a LowerkitError.
_LEAST_SHARE = 0.9


def try_architecture(name, tolerance, **settings):
    """Return the outcome, which is "passed", "refused", "wrong", "crashed" or "not built", and what goes with it."""
    torch.manual_seed(0)
    outcome, start = "not built", time.monotonic()
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            case = BUILDERS[name]()
            answers = case.list_answers()
            outcome = "crashed"
            program = case.lower(**settings)
            outcome = "wrong"
            for inputs, answer in answers:
                assert_agrees(program(**inputs), answer, tolerance)
    except Exception as error:
        # A program refuses sizes for which the model's Python would take another branch.
        if isinstance(error, lowerkit.LowerkitError) and (outcome == "crashed" or "exported for shapes" in str(error)):
            outcome = "refused"
        return {"outcome": outcome, "error": str(error).strip().partition("\n")[0], "trace": traceback.format_exc()}
    report = program.report.to_dict()
    demoted, seconds = report["verification"]["demoted"], time.monotonic() - start
    return {"outcome": "passed", "seconds": seconds, "delegated": report["delegated_share"], "demoted": demoted}


def try_all(names, tolerance, **settings):
    """Yield each name with its row. The work is done in a child process, so that a crash costs only one row."""
    left = list(names)
    while left:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            try:
                while left:
                    name = left.pop(0)
                    yield name, pool.submit(try_architecture, name, tolerance, **settings).result()
            except BrokenProcessPool:
                yield name, {"outcome": "crashed", "error": "the process died"}


def write_table(rows):
    passed = {name for name, row in rows.items() if row["outcome"] == "passed"}
    lines = [f"With transformers {transformers.__version__}, {len(passed)} of {len(rows)} architectures pass.", ""]
    lines += ["| Task | These pass | These do not |", "|---|---|---|"]
    for task, builders in CATALOG.items():
        good = ", ".join(f"`{name}`" for name in sorted(builders) if name in passed)
        bad = ", ".join(f"`{name}` ({rows[name]['outcome']})" for name in sorted(builders) if name not in passed)
        lines.append(f"| {task} | {good} | {bad} |")
    PAGE.write_text(_TABLE.sub("\n".join([*lines, ""]), PAGE.read_text(encoding="utf-8")), encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; by default all")
    parser.add_argument("--backend", default="xnnpack")
    parser.add_argument("--quantize", help="such as int8-dynamic, which needs a larger tolerance")
    parser.add_argument("--tolerance", type=float, default=1e-3)
    parser.add_argument("--json", type=Path, help="a file for the rows, with their tracebacks")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)

    rows, names = {}, options.names or BUILDERS
    for name, row in try_all(names, options.tolerance, backends=options.backend, quantize=options.quantize):
        rows[name] = row
        details = (
            row.get("error")
            or f"{row['seconds']:.0f} s, {row['delegated']:.1%} delegated, {len(row['demoted'])} demoted"
        )
        print(f"{name:24} {row['outcome']:9} {details[:400]}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1), encoding="utf-8")
    if not options.names and options.backend == "xnnpack" and not options.quantize:
        write_table(rows)
    outcomes = [row["outcome"] for row in rows.values()]
    print(f"{outcomes.count('passed')} of {len(outcomes)} pass")
    is_sound = set(outcomes) <= {"passed", "refused"} and not any(row.get("demoted") for row in rows.values())
    sys.exit(0 if is_sound and outcomes.count("passed") >= _LEAST_SHARE * len(outcomes) else 1)


if __name__ == "__main__":
    main()

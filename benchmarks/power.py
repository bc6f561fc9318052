"""How many planted faults verification catches in random graphs, and how often it blames a sound program.

python power.py [--graphs N] [--seed N] [MODE...]

A fault counts if it moves an output, on the example or on one of three other inputs that verification does not get, by
over ten times the bound that the sound program's report gives for that output.
"""

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path
from random import Random

import hypothesis
import torch

import lowerkit
from lowerkit import ir
from lowerkit.ir import op_info
from lowerkit.testing.random_graphs import examples

sys.path.insert(0, str(Path(__file__).parents[1] / "test_support"))
from planted import FAULTS, Planted

MODES = ("float32", "int8", "int8-dynamic")
# The bound of a quantized program is wide, so the table also has the faults that exceed this share of an output.
LARGE = 0.1


def draw_graphs(count, seed, layered):
    graphs = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(examples(layered=layered))
    def keep(example):
        graphs.append(example)

    keep()
    return graphs


def study(example, mode, random, counts):
    model, inputs = example.model.eval(), example.calls[0]
    calls = [inputs, *([torch.randn(x.shape) for x in inputs] for _ in range(3))]
    options = {} if mode == "float32" else {"quantize": mode, "calibration": calls}

    def lower(*backends, **more):
        return lowerkit.lower(model, inputs, [*backends, "xnnpack"], **options, **more)

    sites = set()

    def note_site(node):
        is_float = isinstance(ir.value(node), torch.Tensor) and ir.value(node).is_floating_point()
        if is_float and ir.op_name(node).startswith("aten.") and not op_info.only_moves_data(node):
            sites.add(ir.identity(node))
        return False

    verification = lower(Planted(note_site, None)).report.to_dict()["verification"]
    counts["graphs"] += 1
    counts["false alarms"] += bool(verification["demoted"] or verification["warnings"] or verification["reason"])
    for fault in FAULTS if sites else ():
        site = random.choice(sorted(sites))

        def plant(function, site=site):
            return Planted(lambda node: ir.identity(node) == site, function)

        # The op runs in float on the planted backend, so the sound program must be placed in the same way.
        sound, faulty = lower(plant(torch.clone)), lower(plant(fault), verify=False)
        bounds = [output["bound"] or torch.inf for output in sound.report.to_dict()["verification"]["outputs"]]
        moves = [max(column) for column in zip(*(measure(faulty(*x), sound(*x)) for x in calls), strict=True)]
        is_counted = any(move > 10 * bound for move, bound in zip(moves, bounds, strict=True))
        if is_counted or max(moves) > LARGE:
            demoted = lower(plant(fault)).report.to_dict()["verification"]["demoted"]
            is_caught = any(op["backend"] == "planted" for op in demoted)
            counts.update({"faults": is_counted, "caught": is_counted and is_caught})
            counts.update({"large": max(moves) > LARGE, "large caught": max(moves) > LARGE and is_caught})
            if not is_caught:
                print(f"Missed {fault.__name__} at {site}, which moves {moves} where {bounds} is allowed:\n{model}\n")


def measure(got, want):
    pairs = zip(got, want, strict=True)
    return [float(((a - b).abs().max() / b.abs().max().clamp(min=1e-30)).nan_to_num(torch.inf)) for a, b in pairs]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=MODES)
    parser.add_argument("--graphs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rows = []
    for mode in flags.modes:
        counts, random = Counter(), Random(flags.seed)
        for example in draw_graphs(flags.graphs, flags.seed, layered=mode != "float32"):
            study(example, mode, random, counts)
        rows.append(
            f"| {mode} | {counts['caught']} of {counts['faults']} | {counts['large caught']} of {counts['large']} "
            f"| {counts['false alarms']} of {counts['graphs']} |"
        )
    print("| Graphs | Caught, of faults over ten times the bound | Caught, of faults over a tenth | False alarms |")
    print("|---|---:|---:|---:|", *rows, sep="\n")

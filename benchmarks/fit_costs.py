"""Fits XNNPACK's cost model for classes of CPU, and rewrites their entries in the plugin's costs.json.

python fit_costs.py CPU... [--device NAME]

An Arm class is by default measured on its emulated core, and an x86 class on this host, which should be idle. On a
host with AVX-512, measure x86-avx2 with the folder without_avx512 on PYTHONPATH.
"""

import argparse
import json
import math
import random
import statistics
from pathlib import Path

import numpy as np
import torch
from compare import print_table
from scipy.optimize import nnls

from lowerkit.devices.device import CostUnit
from lowerkit.devices.registry import open_device
from lowerkit.devices.rounds import Rounds
from lowerkit.plugin import Stored, Window
from lowerkit.tuning import trials
from lowerkit_xnnpack import cost_model
from lowerkit_xnnpack.convolutions import convolve_nhwc
from lowerkit_xnnpack.form_choice import count_products
from lowerkit_xnnpack.graph import XnnGraph
from lowerkit_xnnpack.layer_forms import DIRECT, list_forms
from lowerkit_xnnpack.options import ARM_CPUS, SME2_CPU, X86_CPUS
from lowerkit_xnnpack.tune import make_trial_of_form

# For each unit, this has the number of layers and their most multiply-adds. Emulation is slow, but its counts have no
# noise, and grow in proportion with a layer.
SAMPLES = {CostUnit.MS: (240, 1 << 29), CostUnit.INSTRUCTIONS: (64, 1 << 24)}
# Other layers' weights pass through the caches between two calls of a layer.
ROUNDS = Rounds(min_rounds=9, max_rounds=21, seconds=0.2, other_bytes=4 << 20, in_cpu_time=True)
CHANNELS = [8, 16, 24, 32, 32, 48, 64, 64, 96, 128, 128, 192, 256, 384, 512]
SIDES = [5, 7, 8, 10, 14, 16, 20, 28, 32, 40, 56, 64, 80, 112, 128, 160]
# Each has the kernel's height and width, and the stride. A height of 1 stands for a convolution in one dim.
KERNELS = [*[(3, 3, 1)] * 7, (1, 3, 1), (1, 3, 1), (3, 3, 2), (5, 5, 1), (7, 7, 2)]
FOLDS = 4


def draw_layers(count, most_products):
    """Yield convolutions with a bias and a ReLU, of shapes such as real networks have. They are the same each time."""
    draw = random.Random(0)
    while count:
        (kernel_height, kernel_width, stride), side, inputs = map(draw.choice, (KERNELS, SIDES, CHANNELS))
        outputs = draw.choice([size for size in CHANNELS if inputs / 4 <= size <= inputs * 2])
        shape = (1, 1, side * side // 4, inputs) if kernel_height == 1 else (1, side, side, inputs)
        windows = [Window(size, stride, 1, size // 2, size // 2) for size in (kernel_height, kernel_width)]
        graph = XnnGraph()
        weight, bias = torch.randn(outputs, kernel_height, kernel_width, inputs), torch.randn(outputs)
        x = graph.adopt(Stored("Input", shape, torch.float32))
        layer = convolve_nhwc(x, graph.constant(weight), graph.constant(bias), windows).node
        layer.bounds = (0, math.inf)
        if most_products / 256 <= count_products(layer) <= most_products:
            count -= 1
            yield layer


def measure(layer, device):
    """Return the cost of each of the layer's forms."""
    x, forms = layer.inputs[0], list_forms([layer])
    data = [torch.randn(x.shape)]
    built = [make_trial_of_form(form, x) for form in forms.values()]
    timings = device.benchmark([trials.of_delegate(one.compiled, data, one.results) for one in built], data, 1, ROUNDS)
    return {name: statistics.median(timing.costs) for name, timing in zip(forms, timings, strict=True)}


def fit(measured):
    """Return the weights of each form that have the least relative error. None is negative, so they extrapolate."""
    weights = {}
    for name in dict.fromkeys(name for _, costs in measured for name in costs):
        samples = [(count_work(layer, name), costs[name]) for layer, costs in measured if name in costs]
        matrix = np.array([[amount / cost for amount in work.values()] for work, cost in samples])
        scales = matrix.max(0).clip(min=1e-30)
        solution = nnls(matrix / scales, np.ones(len(samples)), maxiter=1000)[0] / scales
        weights[name] = {kind: float(f"{x:.3g}") for kind, x in zip(samples[0][0], solution, strict=True) if x}
    return weights


def count_work(layer, name):
    return cost_model.count_work(layer, list_forms([layer])[name])


def cross_validate(measured):
    """Return how good the estimates are for layers that the fit has not seen."""
    errors, chosen, best = [], [], []
    for fold in range(FOLDS):
        weights = fit([one for index, one in enumerate(measured) if index % FOLDS != fold])
        for layer, costs in measured[fold::FOLDS]:
            guess = {name: cost_model.estimate(weights[name], count_work(layer, name)) for name in costs}
            ratios = [guess[name] / guess[DIRECT] * costs[DIRECT] / costs[name] for name in costs if name != DIRECT]
            errors += [abs(ratio - 1) for ratio in ratios]
            chosen.append(costs[DIRECT] / costs[min(guess, key=guess.get)])
            best.append(costs[DIRECT] / min(costs.values()))
    return {
        "median error, %": 100 * statistics.median(errors),
        "estimated best vs direct": statistics.geometric_mean(chosen),
        "measured best vs direct": statistics.geometric_mean(best),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cpus", nargs="+", metavar="CPU", choices=[*ARM_CPUS, SME2_CPU, *X86_CPUS])
    parser.add_argument("--device", help="measure there, such as on a board with that class of CPU")
    options = parser.parse_args()
    path, rows = Path(cost_model.__file__).with_name("costs.json"), {}
    for cpu in options.cpus:
        with open_device(options.device or ("host" if cpu in X86_CPUS else f"emulated:{cpu}")) as device:
            measured = [(layer, measure(layer, device)) for layer in draw_layers(*SAMPLES[device.unit])]
        rows[cpu] = cross_validate(measured)
        stored = json.loads(path.read_text(encoding="utf-8")) | {cpu: fit(measured)}
        path.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")
    print_table("class", rows, lambda column: 2 if " vs " in column else 1)


if __name__ == "__main__":
    main()

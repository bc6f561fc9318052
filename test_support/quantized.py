"""Lowers small models with and without calibration, and reads what their reports say of quantization."""

from torch import nn

import lowerkit
from lowerkit import Quantize
from lowerkit.quantize.metrics.loss import overall_sqnr

WIDTH = 64


def facts(program):
    return program.report.to_dict()["quantization"]["forward"]


def precisions(program):
    return [layer["precision"] for layer in facts(program)["layers"]]


def lower_both_ways(model, batches, mode, **options):
    """Return the program, its SQNR on a batch that it has not seen, and that with rounding to the nearest."""
    *seen, unseen = batches
    best = lowerkit.lower(model.eval(), seen[0], quantize=Quantize(mode, **options), calibration=seen)
    assert not best.report.to_dict()["verification"]["demoted"]
    settings = Quantize(mode, rounding="nearest", **options)
    nearest = lowerkit.lower(model, seen[0], quantize=settings, calibration=seen, verify=False)
    return best, overall_sqnr(best(unseen), model(unseen)), overall_sqnr(nearest(unseen), model(unseen))


def linear():
    return nn.Linear(WIDTH, WIDTH)

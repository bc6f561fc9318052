"""Quantizes a prepared method in one mode, between the passes that this needs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from lowerkit.devices.device import RunFailed
from lowerkit.devices.host.host import Host
from lowerkit.driver.building import ProgramBuilder
from lowerkit.driver.debugging import Debugger
from lowerkit.driver.method import Prepared
from lowerkit.driver.passes import Stage, run_passes
from lowerkit.emit.build import Build, RunsOn
from lowerkit.emit.compile import BackendFailed
from lowerkit.ir import MethodGraph
from lowerkit.passes.float16_caches import round_cached_rows
from lowerkit.quantize.flow import quantize
from lowerkit.quantize.job import Job
from lowerkit.quantize.layers.products import find_ops_for_products
from lowerkit.runtime.runner import Runner
from lowerkit.settings import AUTO

SECONDS_FOR_A_CALL = 600


def quantize_in_mode(
    method: Prepared, job: Job, mode: str, debugger: Debugger, most_growth: float = math.inf
) -> Prepared:
    """Return a quantized copy that is ready to be placed. `mode` and `most_growth` are as for `quantize`."""
    graph = method.graph.copy()
    context = replace(method.context, wanted_as_products=find_ops_for_products(graph, method.request, mode))
    run_passes(Stage.BEFORE_QUANTIZATION, graph, context, debugger)
    method = replace(method, context=context)
    quantization = quantize(graph, job, mode, most_growth=most_growth, load=partial(_load_candidate, method))
    quantized = replace(_run_later_passes(method, quantization.method, debugger), quantization=quantization)
    return quantized if job.settings.mode == AUTO else settle(quantized, job)


def settle(method: Prepared, job: Job) -> Prepared:
    """Make this the form of the method with which those that are quantized after it are validated."""
    quantization = method.quantization
    assert quantization
    if job.validation:
        job.validation.keep(method.name, lambda: _load_alone(method) or quantization.make_function())
    return method


def build_alone(method: Prepared) -> Build:
    """Return an unverified program of just this method, under the name that a benchmark calls."""
    return ProgramBuilder([replace(method, graph=replace(method.graph, name="forward"))]).build()


def _run_later_passes(method: Prepared, quantized: MethodGraph, debugger: Debugger) -> Prepared:
    notes = round_cached_rows(quantized, method.shared_state)
    context = replace(method.context, notes=[*method.context.notes, *notes])
    # The program is verified against the quantized graph as it is now, so later passes work on a copy.
    graph = quantized.copy()
    debugger.observe_graph("quantize", graph, context.dims)
    run_passes(Stage.AFTER_QUANTIZATION, graph, context, debugger)
    run_passes(Stage.BEFORE_PLACEMENT, graph, context, debugger)
    return replace(method, graph=graph, context=context)


def _load_candidate(method: Prepared, quantized: MethodGraph) -> Callable[..., Any] | None:
    return _load_alone(_run_later_passes(method, quantized, Debugger()))


def _load_alone(method: Prepared) -> Callable[..., Any] | None:
    """Return the method as its program runs it here. If that fails, it is for verification to find out why."""
    try:
        build, host = build_alone(method), Host()
        if host.why_skip(build.loadable, [name for name, one in build.runners.items() if one is RunsOn.NOTHING]):
            return None
        # A faulty delegate can kill its process, so the worker tries it first.
        host.run(build.loadable, [("forward", method.signature.for_runtime(method.example))], SECONDS_FOR_A_CALL)
    except (BackendFailed, RunFailed):
        return None
    return Runner(build.host_pte, "the program", simulators=build.simulators)

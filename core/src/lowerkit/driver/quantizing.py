"""Quantizes a prepared method in one mode, between the passes that this needs."""

import math
from dataclasses import replace

from lowerkit.driver.debugging import Debugger
from lowerkit.driver.method import Prepared
from lowerkit.driver.passes import Stage, run_passes
from lowerkit.passes.float16_caches import round_cached_rows
from lowerkit.quantize.flow import quantize
from lowerkit.quantize.job import Job
from lowerkit.quantize.layers.products import find_ops_for_products


def quantize_in_mode(
    method: Prepared, job: Job, mode: str, debugger: Debugger, most_growth: float = math.inf
) -> Prepared:
    """Return a quantized copy that is ready to be placed. `mode` and `most_growth` are as for `quantize`."""
    graph = method.graph.copy()
    context = replace(method.context, wanted_as_products=find_ops_for_products(graph, method.request, mode))
    run_passes(Stage.BEFORE_QUANTIZATION, graph, context, debugger)
    quantization = quantize(graph, job, mode, most_growth=most_growth)
    notes = round_cached_rows(quantization.method, method.shared_state)
    context = replace(context, notes=[*context.notes, *notes])
    # The program is verified against the quantized graph as it is now, so later passes work on a copy.
    graph = quantization.method.copy()
    debugger.observe_graph("quantize", graph, context.dims)
    run_passes(Stage.AFTER_QUANTIZATION, graph, context, debugger)
    run_passes(Stage.BEFORE_PLACEMENT, graph, context, debugger)
    return replace(method, graph=graph, context=context, quantization=quantization)

"""The list of the passes, and the loop that runs them."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto

from lowerkit.driver.crashes import crashes_explained
from lowerkit.driver.debugging import Debugger
from lowerkit.ir import MethodGraph
from lowerkit.passes.adopt_fake_quantized import adopt_fake_quantized
from lowerkit.passes.adopt_quantized import adopt_quantized
from lowerkit.passes.as_products import write_as_products
from lowerkit.passes.backend_passes import run_backend_passes
from lowerkit.passes.bound_data_sizes import bound_data_sizes
from lowerkit.passes.byte_inputs import quantize_bytes_as_integers
from lowerkit.passes.channels_last_io import permute_channels_last_io
from lowerkit.passes.concatenations import shorten_concatenations
from lowerkit.passes.context import Pass, PassContext
from lowerkit.passes.convolutions.branches import merge_branches
from lowerkit.passes.convolutions.resolution import convolve_at_low_resolution
from lowerkit.passes.convolutions.shuffles import fold_channel_shuffles
from lowerkit.passes.convolutions.unused_taps import drop_unused_taps
from lowerkit.passes.decompose import decompose, decompose_early
from lowerkit.passes.early_selection import select_early
from lowerkit.passes.float16_caches import store_float16_caches
from lowerkit.passes.float16_tables import store_float16_tables
from lowerkit.passes.fold_batch_norms import fold_batch_norms
from lowerkit.passes.linear_and_attention import simplify_linear_and_attention
from lowerkit.passes.ranked_sigmoids import round_ranked_sigmoids
from lowerkit.passes.simplify import simplify
from lowerkit.passes.tidy import tidy
from lowerkit.passes.unshare_dequantize import unshare_dequantize
from lowerkit.passes.unsigned import widen_unsigned_integers
from lowerkit.passes.unused_rows import drop_unused_rows
from lowerkit.passes.upcast import upcast_half_precision


class Stage(Enum):
    """When in `prepare` a pass runs."""

    # On the graph as it was exported. The result is also what a float program is verified against.
    AFTER_CAPTURE = auto()
    # On a copy of that graph, which goes on to become the program.
    IN_FLOAT = auto()
    # These two run only for a method that is being quantized.
    BEFORE_QUANTIZATION = auto()
    AFTER_QUANTIZATION = auto()
    # These shape the graph for being cut into partitions, and no pass may merge their ops again.
    BEFORE_PLACEMENT = auto()


PASSES: Mapping[Stage, Sequence[Pass]] = {
    Stage.AFTER_CAPTURE: [
        adopt_fake_quantized,
        adopt_quantized,
    ],
    Stage.IN_FLOAT: [
        upcast_half_precision,
        tidy,  # What is constant need not be taken apart.
        widen_unsigned_integers,
        round_ranked_sigmoids,
        decompose_early,
        bound_data_sizes,
        decompose,
        tidy,
        simplify_linear_and_attention,
        simplify,  # The next pass counts the readers of each op, so dead ones must be gone.
        drop_unused_rows,
        select_early,
        merge_branches,
        fold_channel_shuffles,
        drop_unused_taps,
        tidy,
        convolve_at_low_resolution,
        shorten_concatenations,
        tidy,
        run_backend_passes,
    ],
    Stage.BEFORE_QUANTIZATION: [
        fold_batch_norms,
        write_as_products,
    ],
    Stage.AFTER_QUANTIZATION: [
        store_float16_tables,
        store_float16_caches,
        tidy,
    ],
    Stage.BEFORE_PLACEMENT: [
        permute_channels_last_io,
        quantize_bytes_as_integers,
        unshare_dequantize,
    ],
}


def run_passes(stage: Stage, method: MethodGraph, context: PassContext, debugger: Debugger) -> None:
    """Run the passes of one stage on the method, in place."""
    for graph_pass in PASSES[stage]:
        with crashes_explained(f"the pass {graph_pass.__name__} on method {method.name!r}"):
            graph_pass(method, context)
        debugger.observe_graph(graph_pass.__name__, method, context.dims)

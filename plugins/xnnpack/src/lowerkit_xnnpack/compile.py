"""Takes a partition from its ops to its payload."""

from dataclasses import replace
from functools import partial

import torch

from lowerkit.plugin import Compiled, Decline, Device, Partition, Tuner
from lowerkit_xnnpack import tune
from lowerkit_xnnpack.cost_model import use_estimated_forms
from lowerkit_xnnpack.float16 import use_float16
from lowerkit_xnnpack.float16_filters import avoid_float16_filters
from lowerkit_xnnpack.fuse import fuse
from lowerkit_xnnpack.graph import XnnGraph
from lowerkit_xnnpack.integers import protect_added_dims, use_integer_kernels
from lowerkit_xnnpack.less_work import remove_work
from lowerkit_xnnpack.needs import FLOAT16_FILTERS
from lowerkit_xnnpack.ops import rule
from lowerkit_xnnpack.options import XnnpackOptions
from lowerkit_xnnpack.serialize import MAX_ARGUMENTS, serialize
from lowerkit_xnnpack.weights import compress_weights


def compile_partition(
    partition: Partition, options: XnnpackOptions, weight_bytes: int, device: Device, runtime: tuple[int, int]
) -> Compiled | Decline:
    """`weight_bytes` are those of the whole program, which tuning allows for."""
    if len(partition.inputs) + len(partition.outputs) > MAX_ARGUMENTS:
        return Decline(
            f"its partition has over {MAX_ARGUMENTS} inputs and outputs, which the runtime refuses", kind="partition"
        )
    is_tuned = options.tune and not partition.usual_forms_only
    tuner = Tuner(options.threads, weight_bytes, device=device) if is_tuned else None
    graph = XnnGraph(partial(tune.choose, tuner) if tuner else None, partition.in_float16)
    outputs = fuse([value.node for value in rule.emit(partition, graph)])
    outputs = use_integer_kernels(outputs)
    outputs, notes = compress_weights(outputs)
    outputs = remove_work(outputs)
    protect_added_dims(outputs)
    form_notes: list[str] = []
    if tuner:
        outputs = tune.tune_layers(outputs, tuner, options.max_growth)
    elif not partition.usual_forms_only:
        outputs, form_notes = use_estimated_forms(outputs, options.cpu, options.max_growth)
    outputs, float16_notes = use_float16(outputs)
    outputs, filter_notes = avoid_float16_filters(outputs) if runtime < FLOAT16_FILTERS else (outputs, [])
    return replace(
        serialize(graph.inputs, outputs),
        computes_in=torch.float16 if partition.in_float16 else None,
        notes=[*notes, *form_notes, *float16_notes, *filter_notes],
        choices=tuner.choices if tuner else (),
        has_unusual_forms=bool(form_notes or (tuner and tuner.choices)),
    )

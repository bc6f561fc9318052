"""Everything that a backend or a device may import from the core. docs/plugin-api.md describes each name."""

from lowerkit.backends.hookspecs import (
    BackendInfo,
    Claim,
    Compiled,
    Decline,
    Deferred,
    FormatPass,
    GraphPass,
    HostRunner,
    Int8,
    Partition,
    Quantizer,
    hookimpl,
)
from lowerkit.backends.kit.dataflow import Dataflow, Ordered
from lowerkit.backends.kit.enumerated_shapes import find_symbols, list_partition_sizes, read_enumerated_shapes
from lowerkit.backends.kit.int8_rules import Int8Rules
from lowerkit.backends.kit.integers import checked_qparams, int32_bias, per_channel, qparams_of
from lowerkit.backends.kit.layouts import (
    CHANNELS_LAST,
    CONTIGUOUS,
    INHERITED,
    PERMUTED,
    REDUCED,
    RESHAPED,
    ROWS,
    Layout,
    heaviest,
    reshaped_order,
)
from lowerkit.backends.kit.norms import batch_norm_factors
from lowerkit.backends.kit.resampling import resize_matrices, whole_factors
from lowerkit.backends.kit.rules import Builder, Rules, refuse, require, static
from lowerkit.backends.kit.sharing import share_weights
from lowerkit.backends.kit.slicing import SlicingDataflow, add_slicing_rules, concat, narrow, pad
from lowerkit.backends.kit.stored import UNBOUNDED, Stored, count_readers, in_order, own_outputs, rewrite_nodes
from lowerkit.devices.device import CostUnit, Cpu, Device, DeviceSpec, Measurement, RunFailed, Timing
from lowerkit.errors import DeviceError, one_of
from lowerkit.ir import arguments, constant, largest_shape, quantized_weight, tensor_types
from lowerkit.ir.inline import replace_op
from lowerkit.ir.op_info import only_moves_data
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE, ROUND_ROWS, QParams, QuantizedWeight, spread
from lowerkit.ir.types import (
    Formats,
    Order,
    Shape,
    Size,
    Symbolic,
    TensorType,
    broadcast,
    channels_last,
    contiguous,
    dynamic_dims,
    example,
    product,
    regrouping,
)
from lowerkit.ir.weights import content_key
from lowerkit.ir.windows import Convolution, Window, convolution_windows, pad_amounts, pool_windows
from lowerkit.passes.kv_cache import narrow_kv_cache, read_kv_cache_in_place
from lowerkit.passes.reduce_ranks import reduce_ranks
from lowerkit.runtime.loaded import Loadable
from lowerkit.runtime.simulation import Blob, Simulation
from lowerkit.tuning.tuner import Trial, Tuner
from lowerkit.upstream.pytorch import Op

__all__ = [
    "CHANNELS_LAST",
    "CONTIGUOUS",
    "DEQUANTIZE",
    "INHERITED",
    "PERMUTED",
    "QUANTIZE",
    "REDUCED",
    "RESHAPED",
    "ROUND_ROWS",
    "ROWS",
    "UNBOUNDED",
    "BackendInfo",
    "Blob",
    "Builder",
    "Claim",
    "Compiled",
    "Convolution",
    "CostUnit",
    "Cpu",
    "Dataflow",
    "Decline",
    "Deferred",
    "Device",
    "DeviceError",
    "DeviceSpec",
    "FormatPass",
    "Formats",
    "GraphPass",
    "HostRunner",
    "Int8",
    "Int8Rules",
    "Layout",
    "Loadable",
    "Measurement",
    "Op",
    "Order",
    "Ordered",
    "Partition",
    "QParams",
    "QuantizedWeight",
    "Quantizer",
    "Rules",
    "RunFailed",
    "Shape",
    "Simulation",
    "Size",
    "SlicingDataflow",
    "Stored",
    "Symbolic",
    "TensorType",
    "Timing",
    "Trial",
    "Tuner",
    "Window",
    "add_slicing_rules",
    "arguments",
    "batch_norm_factors",
    "broadcast",
    "channels_last",
    "checked_qparams",
    "concat",
    "constant",
    "content_key",
    "contiguous",
    "convolution_windows",
    "count_readers",
    "dynamic_dims",
    "example",
    "find_symbols",
    "heaviest",
    "hookimpl",
    "in_order",
    "int32_bias",
    "largest_shape",
    "list_partition_sizes",
    "narrow",
    "narrow_kv_cache",
    "one_of",
    "only_moves_data",
    "own_outputs",
    "pad",
    "pad_amounts",
    "per_channel",
    "pool_windows",
    "product",
    "qparams_of",
    "quantized_weight",
    "read_enumerated_shapes",
    "read_kv_cache_in_place",
    "reduce_ranks",
    "refuse",
    "regrouping",
    "replace_op",
    "require",
    "reshaped_order",
    "resize_matrices",
    "rewrite_nodes",
    "share_weights",
    "spread",
    "static",
    "tensor_types",
    "whole_factors",
]

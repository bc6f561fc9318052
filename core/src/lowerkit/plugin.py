"""Everything that a backend may import from the core. See docs/backends.md."""

from lowerkit.hookspecs import BackendInfo, Claim, Compiled, Decline, FormatPass, HostRunner, Partition, hookimpl
from lowerkit.ir import arguments, constant
from lowerkit.layout import (
    CHANNELS_LAST,
    CONTIGUOUS,
    INHERITED,
    PERMUTED,
    RESHAPED,
    Formats,
    Layout,
    heaviest,
    reshaped_order,
)
from lowerkit.rules import Builder, Rules, refuse, require
from lowerkit.shapes import (
    Order,
    Shape,
    Size,
    Symbolic,
    TensorType,
    channels_last,
    contiguous,
    example,
    product,
    regrouping,
)
from lowerkit.upstream.pytorch import Op
from lowerkit.weights import content_key

__all__ = [
    "CHANNELS_LAST",
    "CONTIGUOUS",
    "INHERITED",
    "PERMUTED",
    "RESHAPED",
    "BackendInfo",
    "Builder",
    "Claim",
    "Compiled",
    "Decline",
    "FormatPass",
    "Formats",
    "HostRunner",
    "Layout",
    "Op",
    "Order",
    "Partition",
    "Rules",
    "Shape",
    "Size",
    "Symbolic",
    "TensorType",
    "arguments",
    "channels_last",
    "constant",
    "content_key",
    "contiguous",
    "example",
    "heaviest",
    "hookimpl",
    "product",
    "refuse",
    "regrouping",
    "require",
    "reshaped_order",
]

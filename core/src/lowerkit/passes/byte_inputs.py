"""Takes bytes, such as a camera's pixels, to int8 without a detour through float, for a backend that has only int8."""

import torch
from torch import Tensor

from lowerkit import ir
from lowerkit.ir import MethodGraph, op_info
from lowerkit.ir.inline import inline
from lowerkit.ir.quantized import QUANTIZE
from lowerkit.passes.context import PassContext

aten = torch.ops.aten
# These are the scale, the zero point and the limits with which int8 holds each value of uint8.
_EXACT = (1.0, -128, -128, 127, torch.int8)


def quantize_bytes_as_integers(method: MethodGraph, context: PassContext) -> None:
    """Such a backend's chip may have no unit for floats. Any other backend converts the bytes itself, and quickly."""
    if not any(backend.needs_int8 for backend in context.backends):
        return
    for node in [node for node in method.ops() if node.target is QUANTIZE]:
        floats, *settings = ir.arguments(node).values()
        if op_info.widens_bytes(floats) and tuple(settings) == _EXACT:
            node.args, node.kwargs = (floats.args[0],), {}  # This is what `inline` gives the function.
            inline(node, _subtract_128, method.fake_mode)
    for graph in method.graphs():
        ir.drop_unused(graph)


def _subtract_128(pixels: Tensor) -> Tensor:
    return aten._to_copy.default(aten.bitwise_xor.Scalar(pixels, 128), dtype=torch.int8)

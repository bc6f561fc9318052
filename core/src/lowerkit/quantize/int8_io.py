"""Lets a method take and return int8 where it would quantize first or dequantize last."""

from dataclasses import replace

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.ir import MethodGraph
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE, QParams
from lowerkit.runtime.signature.signature import Signature


def take_int8(method: MethodGraph, signature: Signature) -> tuple[Signature, dict[int, QParams]]:
    """Drop the quantize behind each input. Return the new signature, and the qparams by flat input."""
    qparams, slots = {}, list(signature.inputs)
    for index, node in enumerate(method.inputs):
        quantize = next((user for user in node.users if user.target is QUANTIZE and _is_int8(user)), None)
        if not quantize or index in signature.written:
            continue
        qparams[index] = _read_qparams(quantize)
        slots[index] = replace(slots[index], dtype="int8")
        dequantize = next(iter(quantize.users))
        for reader_in_float in [user for user in node.users if user is not quantize]:
            reader_in_float.replace_input_with(node, dequantize)
        ir.set_value(node, ir.value(node).to(torch.int8))
        ir.substitute(quantize, node)
    if not qparams:
        raise LowerkitError("int8_inputs=True, but no float32 input goes straight into a quantized layer")
    return replace(signature, inputs=slots), qparams


def return_int8(method: MethodGraph, signature: Signature) -> dict[int, QParams]:
    """Drop the dequantize before each output, and return the qparams by flat result."""
    qparams, outputs = {}, ir.outputs(method.graph)
    for index, result in enumerate(method.results):
        if isinstance(result, Node) and result.target is DEQUANTIZE and _is_int8(result):
            qparams[len(signature.written) + index] = _read_qparams(result)
            outputs[len(method.written) + index] = result.args[0]
    if not qparams:
        in_float = [node for node in method.results if isinstance(node, Node) and ir.why_in_float(node)]
        causes = "".join(f". {ir.describe(node)} is in float: {ir.why_in_float(node)}" for node in in_float[:1])
        raise LowerkitError(f"int8_outputs=True, but no float32 output comes straight from a quantized layer{causes}")
    ir.set_outputs(method.graph, outputs)
    ir.drop_unused(method.graph)
    return qparams


def _is_int8(conversion: Node) -> bool:
    return bool(ir.arguments(conversion)["dtype"] == torch.int8)


def _read_qparams(node: Node) -> QParams:
    named = ir.arguments(node)
    return QParams(named["scale"], named["zero_point"])

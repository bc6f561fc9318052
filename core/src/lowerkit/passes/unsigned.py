"""Holds uint16 and uint32 values in wider signed integers, since the kernels take no unsigned type but uint8."""

from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.ir import MethodGraph, op_info
from lowerkit.passes.context import PassContext
from lowerkit.passes.upcast import retype
from lowerkit.runtime.signature.signature import dtype_name

aten = torch.ops.aten
_WIDER = {torch.uint16: torch.int32, torch.uint32: torch.int64}
_OF_THE_SAME_WIDTH = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def widen_unsigned_integers(method: MethodGraph, _context: PassContext) -> None:
    """Widen such values inside the method. At its borders they are refused, since no kernel could convert them."""
    nodes = [node for graph in method.graphs() for node in graph.nodes]
    if not any(map(_find_unsigned_dtype, nodes)):
        return
    _check_borders(method)
    for node in nodes:
        if node.target is aten.view.dtype:
            _cast_bits_as_signed(node)
    for node in [node for graph in method.graphs() for node in graph.nodes]:
        if dtype := _find_unsigned_dtype(node):
            _widen(node, dtype, method)


def _find_unsigned_dtype(node: Any) -> torch.dtype | None:
    results = ir.tensors(ir.value(node)) if isinstance(node, Node) and node.op != "output" else []
    return next((x.dtype for x in results if x.dtype in _OF_THE_SAME_WIDTH), None)


def _check_borders(method: MethodGraph) -> None:
    borders = [(f"the input {node.name!r}", node) for node in method.inputs]
    borders += [("a buffer that the model writes to", node) for node in method.writes]
    borders += [("an output", node) for node in method.results]
    for what, node in borders:
        if dtype := _find_unsigned_dtype(node):
            name, signed = dtype_name(dtype), dtype_name(_OF_THE_SAME_WIDTH[dtype])
            advice = f"Make it {dtype_name(_WIDER.get(dtype, torch.int64))}"
            if dtype in _WIDER:
                advice += f", or keep its bytes as {signed} and convert in the model with x.view(torch.{name})"
            raise LowerkitError(f"{what} has dtype {name}, which no kernel of ExecuTorch can read or write. {advice}.")


def _cast_bits_as_signed(node: Node) -> None:
    """Have a bit cast go between signed types. A conversion between two types of one width keeps the bits."""
    source = node.all_input_nodes[0]
    with node.graph.inserting_before(node):
        if dtype := _find_unsigned_dtype(source):
            node.update_arg(0, _convert(source, _OF_THE_SAME_WIDTH[dtype], node, "signed"))
        if dtype := _find_unsigned_dtype(node):
            bits = ir.add_op(aten.view.dtype, (node.args[0], _OF_THE_SAME_WIDTH[dtype]), node, "bits")
            ir.substitute(node, _convert(bits, dtype, node, "unsigned"))


def _convert(x: Node, dtype: torch.dtype, beside: Node, name: str) -> Node:
    return ir.add_op(aten._to_copy.default, (x,), beside, name, kwargs={"dtype": dtype})


def _widen(node: Node, dtype: torch.dtype, method: MethodGraph) -> None:
    if dtype not in _WIDER:
        reader = node if node.op == "call_function" else next(iter(node.users))
        raise LowerkitError(f"{ir.describe(reader)} works on uint64, which ExecuTorch lacks. Use int64.")
    retype(node, _WIDER, method)
    if (data := ir.constant(node)) is not None:
        ir.set_constant(node, data.to(_WIDER[dtype]))
    elif node.op == "call_function" and isinstance(ir.value(node), torch.Tensor):
        if op_info.only_moves_data(node) and "dtype" not in ir.arguments(node):
            return
        # A result that does not fit the unsigned type wraps around.
        readers = list(node.users)
        with node.graph.inserting_after(node):
            wrapped = ir.add_op(aten.bitwise_and.Scalar, (node, torch.iinfo(dtype).max), node, "wrap")
        for reader in readers:
            reader.replace_input_with(node, wrapped)

"""Stores the tables that the mode "fp16" has chosen in that type. No backend takes a lookup, so none does it."""

from collections.abc import Hashable

import torch

from lowerkit import ir
from lowerkit.ir import MethodGraph
from lowerkit.ir.weights import memory
from lowerkit.passes.context import PassContext

aten = torch.ops.aten


def store_float16_tables(method: MethodGraph, _context: PassContext) -> None:
    """Look the rows up in a float16 table, and convert only those."""
    tables: dict[Hashable, torch.Tensor] = {}
    for graph in method.graphs():
        for lookup in graph.find_nodes(op="call_function", target=aten.embedding.default):
            if not ir.has_mark(lookup, ir.Mark.IN_FLOAT16):
                continue
            data = ir.constant_data(ir.arguments(lookup)["weight"])
            key = (memory(data), data.shape, data.stride())
            if key not in tables:
                tables[key] = data.half()
            with graph.inserting_before(lookup):
                table = ir.add_constant(graph, tables[key], method.fake_mode)
                rows = ir.add_op(aten.embedding.default, (table, lookup.args[1]), lookup, "float16")
                widened = ir.add_op(aten._to_copy.default, (rows,), lookup, "float32", kwargs={"dtype": torch.float32})
            ir.substitute(lookup, widened)
        ir.drop_unused(graph)

"""Applies a choice of precisions to a graph, in the three forms that `ir.quantized` describes."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.hookspecs import Int8
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE, ROUND_ROWS, QParams, QuantizedWeight, int8_scales, round_to_int8
from lowerkit.ir.weights import memory
from lowerkit.quantize.calibrate import Ranges
from lowerkit.quantize.half import mark_float16_ops
from lowerkit.quantize.int8_region import KEEPS_QPARAMS, Int8Region, find_int8_region
from lowerkit.quantize.layers import Precisions, is_table
from lowerkit.quantize.roles import Roles, is_join
from lowerkit.quantize.round_weights import round_to_int4
from lowerkit.settings import FLOAT, FP16, INT4, INT8

aten = torch.ops.aten


@dataclass
class Annotator:
    """Makes quantized copies of one method. It holds what is the same for every choice of precisions."""

    method: MethodGraph
    roles: Roles
    ranges: Ranges
    group_size: int
    # See `Float16Choice`.
    float16_followers: Collection[OpId]
    # Each weight is rounded once, however many layers or copies use it. This has its floats and its integers.
    _rounded: dict[Hashable, tuple[Tensor, QuantizedWeight]] = field(default_factory=dict)
    _float16_tables: dict[Hashable, Tensor] = field(default_factory=dict)

    def apply(self, precisions: Precisions) -> MethodGraph:
        """Return a quantized copy of the method. A layer that `precisions` leaves out stays in float.

        Any other op stays in float if `precisions` says so, and else follows its operands.
        """
        method = self.method.copy()
        for graph in list(method.graphs()):
            region = self._find_region(graph, precisions)
            for node in ir.ops(graph):
                if (precision := precisions.get(ir.identity(node), FLOAT)) != FLOAT:
                    with graph.inserting_before(node):
                        self._quantize_layer(node, precision, region)
            mark_float16_ops(graph, precisions, self.float16_followers)
            for tensor, qparams in region.qparams.items():
                self._round_tensor(tensor, qparams, region.nodes)
            ir.drop_unused(graph)
        return method

    def find_joins(self, precisions: Precisions) -> dict[OpId, QParams]:
        """Return the ops that are no layers and put several ranges on one scale, as a `cat` does, with that scale."""
        joins = {}
        for graph in self.method.graphs():
            region = self._find_region(graph, precisions)
            for node in filter(is_join, region.nodes):
                if ir.identity(node) not in precisions and self.roles.of(node) is Int8.SHARES_QPARAMS:
                    joins[ir.identity(node)] = region.qparams[ir.results(node)[0]]
        return joins

    def round_one_result(self, op_id: OpId, qparams: QParams) -> MethodGraph:
        """Return a copy of the method in which nothing is quantized but the result of one op."""
        method = self.method.copy()
        [node] = [node for node in method.ops() if ir.identity(node) == op_id]
        for result in ir.results(node):
            self._round_tensor(result, qparams, [result])
        return method

    def _find_region(self, graph: Graph, precisions: Precisions) -> Int8Region:
        static = {node for node in ir.ops(graph) if precisions.get(ir.identity(node)) == INT8 and not is_table(node)}
        in_float = {op_id for op_id, precision in precisions.items() if precision in (FLOAT, FP16)}
        return find_int8_region(graph, static, self.roles.without(in_float), self.ranges)

    def _quantize_layer(self, node: Node, precision: str, region: Int8Region) -> None:
        """Round the layer's constants, and in a dynamic mode its activation too."""
        role = self.roles.of(node)
        if precision == FP16:
            if is_table(node):  # A backend rounds the other weights, once it has folded scales into them.
                self._round_table_to_float16(node)
        elif is_table(node):
            self._round_weight(node, precision)
        elif role is Int8.WEIGHTED and precision == INT8:
            activation_scale = region.qparams[op_info.activation_of(node)].scale
            self._round_weight(node, precision, _least_weight_scale(node, activation_scale))
        elif role is Int8.WEIGHTED:
            self._round_weight(node, precision)
            x = op_info.activation_of(node)
            node.replace_input_with(x, self._add_op(ROUND_ROWS, x, (), torch.float32, node, "rows"))
        elif role not in KEEPS_QPARAMS:
            self._round_constant_operands(node)

    def _round_weight(self, node: Node, precision: str, least_scale: float = 0.0) -> None:
        weight = op_info.weight_of(node)
        assert weight
        data = ir.constant_data(weight.node)
        scales = None if precision == INT4 else int8_scales(data, weight.channel_dim, least_scale)
        key = (memory(data), data.stride(), weight.channel_dim, None if scales is None else float(scales.sum()))
        if key not in self._rounded:
            if scales is None:
                rounded = round_to_int4(data, weight.channel_dim, self.group_size)
            else:
                rounded = round_to_int8(data, scales)
            self._rounded[key] = rounded.dequantize(), rounded
        floats, rounded = self._rounded[key]
        node.replace_input_with(weight.node, ir.add_constant(node.graph, floats, self.method.fake_mode, rounded))

    def _round_table_to_float16(self, lookup: Node) -> None:
        table = ir.arguments(lookup)["weight"]
        data = ir.constant_data(table)
        if (key := (memory(data), data.shape, data.stride())) not in self._float16_tables:
            self._float16_tables[key] = data.half().float()
        lookup.replace_input_with(
            table, ir.add_constant(lookup.graph, self._float16_tables[key], self.method.fake_mode)
        )

    def _round_constant_operands(self, node: Node) -> None:
        """Round the constant side of a sum or a product, as a backend will."""
        named = ir.arguments(node)
        for operand in (named[name] for name in ("self", "other", "mat2") if name in named):
            if (data := ir.constant(operand)) is not None and data.numel() > 1:
                low, high = data.aminmax()
                rounded = QParams.symmetric(float(low), float(high)).rounded(data.float())
                node.replace_input_with(operand, ir.add_constant(node.graph, rounded, self.method.fake_mode))

    def _round_tensor(self, tensor: Node, qparams: QParams, int8_nodes: Collection[Node]) -> None:
        """Put a quantize and a dequantize behind a tensor."""
        graph = tensor.graph
        if tensor in int8_nodes:
            beside, readers = tensor, list(tensor.users)
        else:  # It is computed in float anyway, so the readers that stay in float take it unrounded.
            readers = [user for user in tensor.users if user in int8_nodes]
            beside = readers[0]
        last_before = ir.placeholders(graph)[-1] if tensor.op == "placeholder" else tensor
        with graph.inserting_before(last_before.next):
            arguments, name = qparams.arguments, tensor.name
            quantized = self._add_op(QUANTIZE, tensor, arguments, torch.int8, beside, f"quantize_{name}")
            restored = self._add_op(DEQUANTIZE, quantized, arguments, torch.float32, beside, f"restore_{name}")
        for reader in readers:
            reader.replace_input_with(tensor, restored)

    def _add_op(
        self, op: Any, x: Node, arguments: tuple[Any, ...], dtype: torch.dtype, beside: Node, name: str
    ) -> Node:
        result = ir.make_fake(ir.value(x), self.method.fake_mode, dtype)
        return ir.add_op(op, (x, *arguments), beside, name, result=result)


def _least_weight_scale(layer: Node, activation_scale: float) -> float:
    """Return the scale at which the layer's bias still fits an int32, in units of both scales together."""
    bias = ir.constant(layer.args[0] if layer.target is aten.addmm.default else ir.arguments(layer).get("bias"))
    return 0.0 if bias is None else float(bias.abs().max()) / activation_scale / 2**30

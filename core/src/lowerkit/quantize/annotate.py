"""Applies a choice of precisions to a graph, in the three forms that `ir.quantized` describes."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.backends.hookspecs import Int8
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE, ROUND_ROWS, QParams, round_rows
from lowerkit.ir.weights import memory
from lowerkit.quantize.calibrate import Ranges
from lowerkit.quantize.half import mark_float16_ops
from lowerkit.quantize.int8_region import KEEPS_QPARAMS, Int8Region, find_int8_region
from lowerkit.quantize.layers import Precisions, is_table
from lowerkit.quantize.roles import Roles, is_join
from lowerkit.quantize.sensitivity import Simulation
from lowerkit.quantize.weights import RoundedWeights
from lowerkit.settings import FLOAT, FP16, INT8


@dataclass
class Annotator:
    """Makes quantized copies of one method. It holds what is the same for every choice of precisions."""

    method: MethodGraph
    roles: Roles
    ranges: Ranges
    weights: RoundedWeights
    # See `Float16Choice`.
    float16_followers: Collection[OpId]
    # These are the floats of each rounded weight, for as long as some copy of the method has them.
    _floats: WeakValueDictionary[Hashable, Tensor] = field(default_factory=WeakValueDictionary)

    def apply(self, precisions: Precisions, spare: Collection[Hashable] = ()) -> MethodGraph:
        """Return a quantized copy of the method. A layer that `precisions` leaves out stays in float.

        Any other op stays in float if `precisions` says so, and else follows its operands.

        Args:
            spare: The memory of weights that may be overwritten by their rounded values, which spoils `self.method`.
        """
        method = self.method.copy()
        for graph in list(method.graphs()):
            region = find_int8_region(graph, precisions, self.roles, self.ranges)
            for node in ir.ops(graph):
                if (precision := precisions.get(ir.identity(node), FLOAT)) != FLOAT:
                    with graph.inserting_before(node):
                        self._quantize_layer(node, precision, region, spare)
            mark_float16_ops(graph, precisions, self.float16_followers)
            for tensor, qparams in region.qparams.items():
                self._round_tensor(tensor, qparams, region.nodes)
            ir.drop_unused(graph)
        return method

    def find_regions(self, precisions: Precisions) -> list[Int8Region]:
        """Return what is in static int8, in each of the method's graphs."""
        return [find_int8_region(graph, precisions, self.roles, self.ranges) for graph in self.method.graphs()]

    def find_joins(self, precisions: Precisions) -> dict[OpId, QParams]:
        """Return the ops that are no layers and put several ranges on one scale, as a `cat` does, with that scale."""
        joins = {}
        for region in self.find_regions(precisions):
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

    def list_simulations(
        self, changes: Sequence[Precisions], precisions: Precisions
    ) -> dict[OpId, dict[str, Simulation]]:
        """Return how to quantize the ops of these changes, one at a time. Each has the qparams of `precisions`."""
        qparams = {x: its for region in self.find_regions(precisions) for x, its in region.qparams.items()}
        nodes = {ir.identity(node): node for node in self.method.ops()}
        simulations: dict[OpId, dict[str, Simulation]] = {}
        for change in changes:
            for op_id, precision in change.items():
                if isinstance(ir.value(nodes[op_id]), Tensor):
                    simulate = partial(self._simulate, nodes[op_id], precision, qparams)
                    simulations.setdefault(op_id, {})[precision] = simulate
        return simulations

    def _simulate(
        self, node: Node, precision: str, qparams: Mapping[Node, QParams], args: Sequence[Any], result: Tensor
    ) -> Tensor:
        """Return what the op gives for these arguments if it is quantized, where `result` is what it gives in float."""
        is_weighted = is_table(node) or self.roles.of(node) is Int8.WEIGHTED
        weight = op_info.weight_of(node) if is_weighted else None
        if weight:
            floats = self.weights.get(node, precision).dequantize()
            args = [floats if given is weight.node else x for given, x in zip(node.args, args, strict=True)]
            if not is_table(node):
                place = op_info.activation_place(node)
                round_activation = qparams[op_info.activation_of(node)].rounded if precision == INT8 else round_rows
                args[place] = round_activation(args[place])
            op: Any = node.target
            result = op(*args, **node.kwargs)
        if precision != INT8 or is_table(node):
            return result
        # A fused activation has the qparams. What it clamps has no gradient, so it does no harm to clip that here.
        rounded = node if node in qparams else next(iter(node.users))
        return qparams[rounded].rounded(result) if rounded in qparams else result

    def _quantize_layer(self, node: Node, precision: str, region: Int8Region, spare: Collection[Hashable]) -> None:
        """Round the layer's constants, and in a dynamic mode its activation too."""
        role = self.roles.of(node)
        if precision == FP16:
            if is_table(node):  # A backend rounds the other weights, once it has folded scales into them.
                self._round_table_to_float16(node)
        elif is_table(node):
            self._round_weight(node, precision, spare)
        elif role is Int8.WEIGHTED and precision == INT8:
            self._correct_bias(node)
            activation_scale = region.qparams[op_info.activation_of(node)].scale
            self._round_weight(node, precision, spare, _least_weight_scale(node, activation_scale))
        elif role is Int8.WEIGHTED:
            self._round_weight(node, precision, spare)
            x = op_info.activation_of(node)
            node.replace_input_with(x, self._add_op(ROUND_ROWS, x, (), torch.float32, node, "rows"))
        elif role not in KEEPS_QPARAMS:
            self._round_constant_operands(node)

    def _round_weight(self, node: Node, precision: str, spare: Collection[Hashable], least_scale: float = 0.0) -> None:
        weight = op_info.weight_of(node)
        assert weight
        rounded = self.weights.get(node, precision, least_scale)
        if (floats := self._floats.get(rounded)) is None:
            data, floats = ir.constant_data(weight.node), rounded.dequantize()
            floats = self._floats[rounded] = data.copy_(floats) if memory(data) in spare else floats
        node.replace_input_with(weight.node, ir.add_constant(node.graph, floats, self.method.fake_mode, rounded))

    def _correct_bias(self, layer: Node) -> None:
        correction, named = self.weights.bias_corrections.get(ir.identity(layer)), ir.arguments(layer)
        if correction is None or (named["bias"] is not None and ir.constant(named["bias"]) is None):
            return
        corrected = correction if named["bias"] is None else ir.constant_data(named["bias"]) + correction
        ir.set_arguments(layer, named | {"bias": ir.add_constant(layer.graph, corrected, self.method.fake_mode)})

    def _round_table_to_float16(self, lookup: Node) -> None:
        table = ir.arguments(lookup)["weight"]
        data = ir.constant_data(table)
        if (floats := self._floats.get(key := (memory(data), data.shape, data.stride()))) is None:
            floats = self._floats[key] = data.half().float()
        lookup.replace_input_with(table, ir.add_constant(lookup.graph, floats, self.method.fake_mode))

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
    name = op_info.bias_name(layer)
    bias = ir.constant(ir.arguments(layer)[name]) if name else None
    return 0.0 if bias is None else float(bias.abs().max()) / activation_scale / 2**30

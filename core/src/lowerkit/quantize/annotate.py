"""Applies a choice of precision for each layer to a graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from lowerkit import ir, work
from lowerkit.hookspecs import Int8
from lowerkit.ir import MethodGraph
from lowerkit.origin import Origin
from lowerkit.quantize import weights
from lowerkit.quantize.calibrate import Ranges
from lowerkit.quantize.forms import DEQUANTIZE, QUANTIZE, ROUND_ROWS, QParams
from lowerkit.quantize.settings import FLOAT, INT4, INT8
from lowerkit.weights import memory

aten = torch.ops.aten


@dataclass
class Annotator:
    """Holds what is the same for every choice of precisions. Nodes are known by `ir.identity`."""

    method: MethodGraph
    # Of the ops that may be quantized.
    roles: Mapping[object, Int8]
    ranges: Ranges
    group_size: int
    _rounded: dict[object, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    def apply(self, precisions: Mapping[object, str]) -> MethodGraph:
        """A quantized copy of the method. A layer that `precisions` leaves out stays in float."""
        method = self.method.copy()
        for graph in list(method.graphs()):
            layers = {node: precisions.get(ir.identity(node), FLOAT) for node in ir.ops(graph)}
            static = {
                node for node, mode in layers.items() if mode == INT8 and node.target is not aten.embedding.default
            }
            integer, qparams = self._integer_region(graph, static)
            for node, precision in layers.items():
                if precision != FLOAT:
                    with graph.inserting_before(node):
                        self._round_layer(node, precision, qparams[activation(node)] if node in static else None)
            for node, chosen in qparams.items():
                self._round_result(node, chosen, integer)
            ir.drop_unused(graph)
        return method

    def _integer_region(self, graph: Graph, layers: set[Node]) -> tuple[set[Node], dict[Node, QParams]]:
        """The nodes that run in int8, spreading out from the static layers, and the qparams of their tensors.

        An op without a weight joins only if all its operands are int8. So masks, constants and
        integer arithmetic never do.
        """
        integer: set[Node] = set()
        sharing: dict[Node, list[Node]] = {}  # The tensors that have the same qparams, as one list.
        observed: set[Node] = set()  # Those among them whose range counts.
        inputs = set(map(activation, layers))
        for node in graph.nodes:
            role, operands = self.roles.get(ir.identity(node)), node.all_input_nodes
            fed = (
                role
                and all(x in sharing for x in operands)
                and not any(map(self.ranges.problem, to_observe(node, role)))
            )
            if node in layers or (fed and role is Int8.RESCALES and not _has_number_operand(node)):
                end = self._activation_after(node) or node
                integer |= {node, end}
                sharing[end] = [end]
                observed.add(end)
            elif fed and role in (Int8.SHARES_QPARAMS, Int8.ACTIVATION):
                integer |= {node, *results(node)}
                joined, *others = {id(sharing[x]): sharing[x] for x in operands}.values()
                for member in [*(x for group in others for x in group), *results(node)]:
                    joined.append(member)
                    sharing[member] = joined
                observed.update(to_observe(node, role))
            if node in inputs and node not in sharing:
                sharing[node] = [node]
                observed.add(node)

        qparams = {}
        for group in {id(group): group for group in sharing.values()}.values():
            lows, highs = zip(*(self.ranges.of(node) for node in group if node in observed), strict=True)
            qparams.update(dict.fromkeys(group, QParams.covering(min(lows), max(highs))))
        return integer, qparams

    def _activation_after(self, node: Node) -> Node | None:
        """Integer kernels clamp for free, so the result is rounded only after a ReLU and over its range."""
        [user, *others] = node.users
        is_activation = self.roles.get(ir.identity(user)) is Int8.ACTIVATION
        return user if is_activation and not others and not self.ranges.problem(user) else None

    def _round_layer(self, node: Node, precision: str, static_input: QParams | None) -> None:
        found = weights.weight_of(node)
        assert found
        weight, channels = found
        data, fake_mode = weight.meta["constant"], self.method.fake_mode
        floor = 0.0
        bias = ir.constant(ir.arguments(node).get("bias", node.args[0] if node.target is aten.addmm.default else None))
        if static_input and bias is not None:
            # The bias becomes an int32 in units of the two scales together, and must fit.
            floor = float(bias.abs().max()) / static_input.scale / 2**30
        scales = None if precision == INT4 else weights.int8_scales(data, channels, floor)
        key = (
            memory(data),
            data.stride(),
            precision == INT4,
            channels,
            None if scales is None else float(scales.sum()),
        )
        if key not in self._rounded:
            scales = weights.int4_scales(data, channels, self.group_size) if scales is None else scales
            self._rounded[key] = weights.rounded(data, scales, 4 if precision == INT4 else 8), scales
        new = ir.add_constant(node.graph, self._rounded[key][0], fake_mode)
        new.meta["scales"] = self._rounded[key][1]
        node.replace_input_with(weight, new)
        if precision != INT8 and node.target is not aten.embedding.default:
            x = activation(node)
            node.replace_input_with(x, self._add(ROUND_ROWS, x, (), torch.float32, ir.origin(node).beside("rows")))

    def _round_result(self, node: Node, qparams: QParams, integer: set[Node]) -> None:
        graph, users = node.graph, list(node.users)
        origin = ir.origin(node if node in integer else next(user for user in users if user in integer))
        place = node if node.op != "placeholder" else ir.placeholders(graph)[-1]
        with graph.inserting_before(place.next):
            quantized = self._add(QUANTIZE, node, qparams.arguments, torch.int8, origin.beside(f"quantize_{node.name}"))
            restored = self._add(
                DEQUANTIZE, quantized, qparams.arguments, torch.float32, origin.beside(f"restore_{node.name}")
            )
        # Where the tensor is computed in float anyway, the users that stay in float take it unrounded.
        for user in users:
            if node in integer or user in integer:
                user.replace_input_with(node, restored)

    def _add(self, op: Any, x: Node, arguments: tuple[Any, ...], dtype: torch.dtype, origin: Origin) -> Node:
        node = x.graph.call_function(op, (x, *arguments))
        node.meta.update(val=ir.blank(ir.value(x), self.method.fake_mode, dtype), origin=origin)
        return node


def activation(layer: Node) -> Node:
    """The operand that a layer's weight multiplies."""
    x: Any = layer.args[1 if layer.target is aten.addmm.default else 0]
    return x


def to_observe(node: Node, role: Int8 | None) -> list[Node]:
    """The tensors around an op whose ranges it needs. A move only passes on values, unless it pads."""
    if role is Int8.WEIGHTED:
        return [activation(node), node]
    return [] if role is Int8.SHARES_QPARAMS and work.family(node) != "constant_pad_nd" else results(node)


def results(node: Node) -> list[Node]:
    return [node] if isinstance(ir.value(node), torch.Tensor) else ir.picks(node)


def _has_number_operand(node: Node) -> bool:
    named = ir.arguments(node)
    return named.get("alpha", 1) != 1 or not all(
        isinstance(named[name], Node) for name in ("self", "other") if name in named
    )

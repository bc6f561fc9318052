"""How one method is to be quantized in one mode, and the fake-quantized copies of it that follow from that."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.backends.hookspecs import Int8
from lowerkit.float16.rounding import Float16Rounding
from lowerkit.float16.selection import mark_float16_ops
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.ir.evaluate import Observer, Watcher, run
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE, ROUND_ROWS, QParams
from lowerkit.ir.weights import memory
from lowerkit.logs import show_progress
from lowerkit.quantize.calibration.batches import Batches
from lowerkit.quantize.calibration.ranges import Ranges
from lowerkit.quantize.job import Job
from lowerkit.quantize.layers.precisions import Layer, Precisions, is_table, list_precisions
from lowerkit.quantize.layers.roles import Roles
from lowerkit.quantize.layers.static_region import KEEPS_QPARAMS, StaticRegion
from lowerkit.quantize.layers.weights import RoundedWeights
from lowerkit.quantize.metrics.loss import Loss
from lowerkit.runtime.signature import structure
from lowerkit.settings import FLOAT, FP16, STATIC_MODES

aten = torch.ops.aten
# A layer's own SQNR is measured on at most about this number of its values.
_SAMPLES = 1 << 16


@dataclass
class QuantizationPlan:
    """A method that is still in float, with what has been chosen for it so far. Each step of `quantize` adds to it."""

    job: Job
    method: MethodGraph
    roles: Roles
    layers: dict[OpId, Layer]
    # These ops are no layers, and are in float16 if one of their operands is.
    float16_followers: Collection[OpId]
    weights: RoundedWeights
    ranges: Ranges = field(default_factory=Ranges)
    # These sentences tell the user what was done.
    notes: list[str] = field(default_factory=list)
    # These are the floats of each rounded weight, for as long as some copy of the method has them.
    _floats: WeakValueDictionary[Hashable, Tensor] = field(default_factory=WeakValueDictionary, init=False)

    @property
    def precisions(self) -> dict[OpId, str]:
        return list_precisions(self.layers)

    @property
    def static_layers(self) -> list[Node]:
        return [one.node for one in self.layers.values() if one.precision in STATIC_MODES and not is_table(one.node)]

    def apply(self, precisions: Precisions) -> MethodGraph:
        """Return a quantized copy of the method, in the three forms that `ir.quantized` describes.

        A layer that `precisions` leaves out stays in float. Any other op stays in float if `precisions` says so, and
        else follows its operands.
        """
        method = self.method.copy()
        in_float16 = {op_id for op_id, precision in precisions.items() if precision == FP16}
        for graph in list(method.graphs()):
            region = StaticRegion(graph, precisions, self.roles, self.ranges)
            for node in ir.ops(graph):
                if (precision := precisions.get(ir.identity(node), FLOAT)) != FLOAT:
                    with graph.inserting_before(node):
                        self._quantize_layer(node, precision, region)
            mark_float16_ops(graph, in_float16, self.float16_followers)
            for tensor in region.qparams:
                self._round_in_region(tensor, region)
            for node in filter(self.roles.looks_up_sigmoid, ir.ops(graph)):
                if node.all_input_nodes[0].target is DEQUANTIZE and ir.identity(node) not in precisions:
                    self._round_sigmoid(node)
            ir.drop_unused(graph)
        return method

    def find_regions(self) -> list[StaticRegion]:
        """Return what is in the static modes, in each of the method's graphs."""
        return [StaticRegion(graph, self.precisions, self.roles, self.ranges) for graph in self.method.graphs()]

    def round_one_result(self, op_id: OpId, qparams: QParams) -> MethodGraph:
        """Return a copy of the method in which nothing is quantized but the result of one op."""
        method = self.method.copy()
        [node] = [node for node in method.ops() if ir.identity(node) == op_id]
        for result in ir.results(node):
            self._round_tensor(result, qparams, list(result.users), beside=result)
        return method

    def observe(
        self, batches: Batches, activity: str, watcher: Watcher | None = None, observer: Observer | None = None
    ) -> None:
        """Run the float method for the sake of what happens on the way, and show the progress as `activity`."""
        _run_with_progress(self.job.run_all(self.method, batches, watcher, observer), activity, len(batches))

    def watch(self, ops: Collection[OpId], batches: Batches, activity: str, watcher: Watcher) -> None:
        """Do the same with only as much of the method as these ops need."""
        _run_with_progress(self.job.run_up_to(ops, self.method, batches, watcher), activity, len(batches))

    def measure_loss(self, quantized: MethodGraph, batches: Batches, exact: Iterable[list[Any]] | None = None) -> Loss:
        """Return what a quantized copy loses in each batch. `exact` has the float results, if they are at hand."""
        if exact is None:
            exact = show_progress(self.job.run_all(self.method, batches), "Measuring the loss", "batch", len(batches))
        loss = Loss()
        for results, exact_results in zip(self.job.run_all(quantized, batches, *self._hooks()), exact, strict=True):
            loss.add_call(results, exact_results, self.job.outputs.logits)
        return loss

    def sample_each_layer(self, method: MethodGraph) -> dict[OpId, Tensor]:
        """Return some of the values that each layer gives on one batch, in the method or in a copy of it."""
        samples: dict[OpId, Tensor] = {}
        round_operands, round_result = self._hooks()

        def observe(node: Node, result: Any) -> None:
            round_result(node, result)
            if (op_id := ir.identity(node)) in self.layers and isinstance(result, Tensor) and op_id not in samples:
                odd_step = result.numel() // _SAMPLES * 2 + 1  # An even one could meet only a few of the channels.
                samples[op_id] = result.flatten()[::odd_step].clone()

        next(self.job.run_all(method, self.job.data.one_batch, round_operands, observe))
        return samples

    def make_function(self, precisions: Precisions) -> Callable[..., Any]:
        """Return the quantized method as a function that is called like the model, for the user's metric."""
        method, signature = self.apply(precisions), self.job.signature
        state: dict[str, Tensor] = {}

        def quantized_model(*args: Any, **kwargs: Any) -> Any:
            results = run(method, signature.checked(signature.flatten(args, kwargs)), state, *self._hooks())
            return structure.build(signature.outputs, iter(results[len(signature.written) :]))

        return quantized_model

    def _hooks(self) -> tuple[Watcher, Observer]:
        """Return the hooks with which the ops that are in float16 err as they will on a device."""
        rounding = Float16Rounding(self.roles.longest_float16_sum)
        return rounding.round_operands, rounding.round_result

    def _quantize_layer(self, node: Node, precision: str, region: StaticRegion) -> None:
        """Round the layer's constants, and in a dynamic mode its activation too."""
        role = self.roles.of(node)
        if precision == FP16:
            if is_table(node):  # A backend rounds the other weights, once it has folded scales into them.
                self._round_table_to_float16(node)
        elif is_table(node):
            self._round_weight(node, precision)
        elif role is Int8.WEIGHTED and precision in STATIC_MODES:
            self._correct_bias(node)
            activation_scale = region.choose_qparams(op_info.activation_of(node), STATIC_MODES[precision]).scale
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
        rounded = self.weights.get(node, precision, least_scale)
        if (floats := self._floats.get(rounded)) is None:
            floats = self._floats[rounded] = rounded.dequantize()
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

    def _round_in_region(self, tensor: Node, region: StaticRegion) -> None:
        """Round a tensor, and round it again for the readers that compute in another dtype."""
        qparams, in_region = region.qparams[tensor], [user for user in tensor.users if user in region.nodes]
        if tensor in region.nodes:
            restored = self._round_tensor(tensor, qparams, list(tensor.users), beside=tensor)
        else:  # It is computed in float anyway, so the readers that stay in float take it unrounded.
            restored = self._round_tensor(tensor, qparams, in_region, beside=in_region[0])
        if others := [user for user in in_region if region.nodes[user] != qparams.dtype]:
            again = region.choose_qparams(tensor, region.nodes[others[0]])
            self._round_tensor(restored, again, others, beside=others[0])

    def _round_tensor(self, tensor: Node, qparams: QParams, readers: Collection[Node], *, beside: Node) -> Node:
        """Put a quantize and a dequantize between a tensor and these readers, and return the second."""
        graph = tensor.graph
        last_before = ir.placeholders(graph)[-1] if tensor.op == "placeholder" else tensor
        with graph.inserting_before(last_before.next):
            arguments, name = qparams.arguments, tensor.name
            quantized = self._add_op(QUANTIZE, tensor, arguments, qparams.dtype, beside, f"quantize_{name}")
            restored = self._add_op(DEQUANTIZE, quantized, arguments, torch.float32, beside, f"restore_{name}")
        for reader in readers:
            reader.replace_input_with(tensor, restored)
        return restored

    def _round_sigmoid(self, silu: Node) -> None:
        """Write the SiLU of integers as a product with a rounded sigmoid, which errs by under half a step."""
        [x] = silu.all_input_nodes
        named = ir.arguments(x)
        _, highest = QParams(named["scale"], named["zero_point"], named["dtype"]).range
        with silu.graph.inserting_before(silu):
            gate = ir.add_op(aten.sigmoid.default, (x,), silu, "sigmoid", is_piece=True)
            product = ir.add_op(aten.mul.Tensor, (x, gate), silu, "mul", is_piece=True)
        silu.replace_all_uses_with(product)
        qparams = QParams.covering(0, 1 / (1 + math.exp(-highest)), named["dtype"])
        self._round_tensor(gate, qparams, [product], beside=gate)

    def _add_op(
        self, op: Any, x: Node, arguments: tuple[Any, ...], dtype: torch.dtype, beside: Node, name: str
    ) -> Node:
        result = ir.make_fake(ir.value(x), self.method.fake_mode, dtype)
        return ir.add_op(op, (x, *arguments), beside, name, result=result)


def _run_with_progress(runs: Iterable[object], activity: str, count: int) -> None:
    with show_progress(runs, activity, "batch", count) as shown:
        for _ in shown:
            pass


def _least_weight_scale(layer: Node, activation_scale: float) -> float:
    """Return the scale at which the layer's bias still fits an int32, in units of both scales together."""
    name = op_info.bias_name(layer)
    bias = ir.constant(ir.arguments(layer)[name]) if name else None
    return 0.0 if bias is None else float(bias.abs().max()) / activation_scale / 2**30

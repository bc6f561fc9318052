"""Rules for a backend that computes in nothing but int8, as most NPUs do.

Quantize and dequantize are folded into tensor types: a rule is written for the float op, and finds
the scale and zero point of its result in `out.qparams`. Its claim holds the conversions around the
op, and an activation behind it, so only int8 crosses a border.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.backends.hookspecs import Claim, Decline, Int8, Partition, Quantizer
from lowerkit.backends.kit.integers import checked_qparams
from lowerkit.backends.kit.layouts import INHERITED
from lowerkit.backends.kit.rules import Builder, Rules, V, require
from lowerkit.ir.op_info import weight_of
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE, QParams, int8_scales, round_to_int8
from lowerkit.ir.types import Formats, Order, TensorType

# These stand in for the qparams of an op that is not quantized yet. They meet every limit on the ratio of scales.
_SOME_INPUT, _SOME_RESULT = QParams(1.0, 0), QParams(1e12, 0)
_CONVERSION = "the backend takes and returns only int8. Quantize(int8_inputs=, int8_outputs=) leaves this to the caller"


class Int8Builder(Builder[V], Protocol[V]):
    def requantize(self, x: V, qparams: QParams) -> V:
        """Return the same values with this scale and zero point, which usually they have already."""


class Int8Rules(Rules[V]):
    """The rules of a backend without float. Those for QUANTIZE and DEQUANTIZE are there from the start."""

    def __init__(self, builder: Callable[[], Int8Builder[V]]) -> None:
        super().__init__(builder)
        self(QUANTIZE, DEQUANTIZE, layout=INHERITED)(_convert)

    def quantizer(self, builder: Callable[[], Int8Builder[V]] | None = None) -> Quantizer:
        """Answer `lowerkit_quantizer`. `builder` stands in for the usual one, as in `support`."""
        return Quantizer(("int8",), self.int8_role, lambda node, formats: self._predict_support(node, formats, builder))

    def support(self, node: Node, formats: Formats, builder: Callable[[], Builder[V]] | None = None) -> Claim | Decline:
        """Answer `lowerkit_op_support`. A claim has the op, its fused activation and the conversions around them."""
        if node.target is QUANTIZE and node.all_input_nodes[0].target is DEQUANTIZE:  # Together they requantize.
            return self._claim([], [node.all_input_nodes[0], node], formats, builder)
        if node.target in (QUANTIZE, DEQUANTIZE) or ir.has_mark(node, ir.Mark.CONVERTS):
            return Decline(_CONVERSION, kind="conversion")

        activation = self._fused_activation(node)
        activations = [activation] if activation else []
        operands = [x for x in node.all_input_nodes if ir.constant(x) is None]
        readers = self._readers_of_result(node)
        if any(x.target is not DEQUANTIZE for x in operands) or any(x.target is not QUANTIZE for x in readers):
            return self._decline_float_op(node, formats, builder)
        nodes = [*operands, node, *ir.getitems(node), *activations, *readers]
        return self._claim([node, *activations], nodes, formats, builder)

    def _claim(
        self, ops: Sequence[Node], nodes: Sequence[Node], formats: Formats, builder: Callable[[], Builder[V]] | None
    ) -> Claim | Decline:
        """Claim `ops` if the rules can run `nodes`, which are those with the conversions around them, in order."""
        conversions = [x for x in nodes if x.target in (QUANTIZE, DEQUANTIZE)]
        dequantizes = [x for x in conversions if x.target is DEQUANTIZE]
        if any(len(x.users) > 1 for x in dequantizes):
            return Decline("an operand is also used in float", kind="neighbour")
        inputs = tuple(dict.fromkeys(x.all_input_nodes[0] for x in dequantizes))
        return self._dry_run(Partition(tuple(nodes), inputs, (), formats), builder) or Claim((*ops, *conversions))

    def _decline_float_op(self, node: Node, formats: Formats, builder: Callable[[], Builder[V]] | None) -> Decline:
        """Give the reason that tells most about why an op is not in int8."""
        answer = self._predict_support(node, formats, builder)
        if isinstance(answer, Claim):  # Otherwise, quantizing the op would not help.
            answer = Decline("it is in float, and only int8 runs here", kind="not_quantized")
        if reason := ir.why_in_float(node):
            return replace(answer, reason=f"it was not quantized ({reason})")
        return answer

    def _predict_support(
        self, node: Node, formats: Formats, builder: Callable[[], Builder[V]] | None
    ) -> Claim | Decline:
        """Tell whether the float op would be claimed once it is quantized."""
        if node.target in self._rules and (dtype := ir.tensors(ir.value(node))[0].dtype) != torch.float32:
            return Decline(f"it computes in {dtype}, and only float32 is quantized", kind="dtype")
        weight_and_dim = weight_of(node) if self.int8_role(node) is Int8.WEIGHTED else None
        if not weight_and_dim or ir.quantized_weight(weight_and_dim[0]):
            return super().support(node, formats, builder)

        # The rule needs integers, so the weight is given some for as long as the dry run lasts.
        weight, channel_dim = weight_and_dim
        data = ir.constant_data(weight)
        ir.set_quantized_weight(weight, round_to_int8(data, int8_scales(data, channel_dim)))
        try:
            return super().support(node, formats, builder)
        finally:
            ir.set_quantized_weight(weight, None)

    def _fused_activation(self, node: Node) -> Node | None:
        """Return the activation that alone reads the op's result. The op then has no qparams but the activation's."""
        if len(node.users) != 1:
            return None
        [user] = node.users
        return user if self.int8_role(user) is Int8.ACTIVATION else None

    def _readers_of_result(self, node: Node) -> list[Node]:
        """Return the nodes that read the op's results, after its fused activation if it has one."""
        return [user for result in ir.results(self._fused_activation(node) or node) for user in result.users]

    def _result_type(self, node: Node, order: Order | None, inside: Collection[Node]) -> TensorType:
        """Return the node's type with the qparams of the conversion that reads it."""
        tensor = super()._result_type(node, order, inside)
        conversion = DEQUANTIZE if tensor.dtype == torch.int8 else QUANTIZE
        readers = [x for x in self._readers_of_result(node) if x.target is conversion and x in inside]
        if qparams := [_read_qparams(*reader.args[1:6]) for reader in readers]:
            return replace(tensor, qparams=qparams[0])
        require(
            tensor.dtype == torch.float32, f"an operand is {tensor.dtype}, and only float32 is quantized", kind="dtype"
        )
        return replace(tensor, qparams=_SOME_RESULT if node in inside else _SOME_INPUT)


def _convert(graph: Int8Builder[V], x: V, scale: float, zero: int, low: int, high: int, dtype: torch.dtype) -> V:
    """Run a QUANTIZE or a DEQUANTIZE. The tensor is int8 on both sides, so only the dtype that rules see changes."""
    qparams = _read_qparams(scale, zero, low, high, dtype)
    if x.dtype != torch.int8:
        return replace(graph.requantize(x, qparams), dtype=torch.int8)
    require(
        graph.requantize(x, qparams) is x, "one int8 tensor is read with two scales or zero points", kind="quantization"
    )
    return replace(x, dtype=torch.float32)


def _read_qparams(*arguments: Any) -> QParams:
    scale, zero_point, low, high, dtype = arguments
    qparams = checked_qparams(scale, zero_point, dtype)
    require(
        low <= -127 and high == 127,
        f"it is quantized to {low}..{high}, and int8 kernels use the whole range",
        kind="quantization",
    )
    return qparams

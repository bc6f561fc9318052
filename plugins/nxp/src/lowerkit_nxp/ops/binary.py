"""Functions of two tensors, element by element."""

import torch

from lowerkit.plugin import INHERITED, Int8, QParams, TensorType, broadcast, contiguous, heaviest, refuse, require
from lowerkit_nxp.graph import TfliteValue, with_rank
from lowerkit_nxp.ops.table import aten, rule

Operand = TfliteValue | float


def binary(kind: str, left: Operand, right: Operand, qparams: QParams | None) -> TfliteValue:
    graph = next(x.graph for x in (left, right) if isinstance(x, TfliteValue))
    a, b = (x if isinstance(x, TfliteValue) else graph.full((), x, torch.float32) for x in (left, right))
    shape = broadcast(a.shape, b.shape)
    a, b = (with_rank(x, len(shape)) for x in (a, b))
    whole = [x for x in (a, b) if x.shape == shape]
    require(whole, f"it broadcasts both {list(a.shape)} and {list(b.shape)}, and Neutron needs one of full size")
    order = heaviest([x for x in (a, b) if x.data is None]).order
    a, b = a.arranged(order), b.arranged(order)
    if a.shape != b.shape and a.rank > 4:  # The kernels broadcast in four dims.
        return graph.reinterpret(binary(kind, *_merge_two_dims(a, b), qparams), shape, order)
    # These two compare integers as they are.
    a, b = (graph.quantized(x, qparams if kind in ("MAXIMUM", "MINIMUM") else None) for x in (a, b))
    assert qparams
    gain = a.grid.scale * b.grid.scale if kind == "MUL" else max(a.grid.scale, b.grid.scale)
    require(
        gain < qparams.scale * (2**14 if kind == "MUL" else 2**18),
        "its scales in and out are too far apart",
        kind="quantization",
    )
    return graph.op(kind, [a, b], shape, order, qparams)


def _merge_two_dims(a: TfliteValue, b: TfliteValue) -> tuple[TfliteValue, TfliteValue]:
    """Return the operands with two neighbouring dims merged that broadcast alike."""
    shapes = a.stored_shape, b.stored_shape
    for axis in range(a.rank - 1):
        pairs = [shape[axis : axis + 2] for shape in shapes]
        if pairs[0] == pairs[1] or (1, 1) in pairs or any(pairs[0][side] == pairs[1][side] == 1 for side in (0, 1)):
            left, right = ((*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]) for shape in shapes)
            return a.graph.reinterpret(a, left, contiguous(4)), b.graph.reinterpret(b, right, contiguous(4))
    refuse("it broadcasts in five dimensions, and Neutron does in four")


def _apply_alpha(y: Operand, alpha: float) -> Operand:
    if isinstance(y, TfliteValue) and y.data is not None:
        return y.graph.constant(y.data * alpha)
    require(alpha == 1 or not isinstance(y, TfliteValue), f"alpha={alpha}: Neutron adds tensors as they are")
    return y if isinstance(y, TfliteValue) else y * alpha


@rule(aten.add.Tensor, aten.add.Scalar, layout=INHERITED, int8=Int8.RESCALES)
def add(x: Operand, y: Operand, alpha: float, *, out: TensorType) -> TfliteValue:
    return binary("ADD", x, _apply_alpha(y, alpha), out.qparams)


@rule(aten.sub.Tensor, aten.sub.Scalar, layout=INHERITED, int8=Int8.RESCALES)
def subtract(x: Operand, y: Operand, alpha: float, *, out: TensorType) -> TfliteValue:
    return binary("SUB", x, _apply_alpha(y, alpha), out.qparams)


@rule(aten.mul.Tensor, aten.mul.Scalar, layout=INHERITED, int8=Int8.RESCALES)
def multiply(x: Operand, y: Operand, *, out: TensorType) -> TfliteValue:
    return binary("MUL", x, y, out.qparams)


@rule(aten.div.Tensor, aten.div.Scalar, layout=INHERITED, int8=Int8.RESCALES)
def divide(x: Operand, y: Operand, *, out: TensorType) -> TfliteValue:
    divisor = y.data if isinstance(y, TfliteValue) else torch.tensor(y)
    if divisor is None or divisor.numel() > 1 or not isinstance(x, TfliteValue):
        refuse("Neutron has no division, so the divisor must be one fixed number", kind="not_constant")
    return multiply(x, x.graph.constant(1 / divisor), out=out)


@rule(aten.maximum.default, layout=INHERITED, int8=Int8.SHARES_QPARAMS)
def larger(x: TfliteValue, y: TfliteValue, *, out: TensorType) -> TfliteValue:
    return binary("MAXIMUM", x, y, out.qparams)


@rule(aten.minimum.default, layout=INHERITED, int8=Int8.SHARES_QPARAMS)
def smaller(x: TfliteValue, y: TfliteValue, *, out: TensorType) -> TfliteValue:
    return binary("MINIMUM", x, y, out.qparams)

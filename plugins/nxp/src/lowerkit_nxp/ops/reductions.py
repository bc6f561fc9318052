"""Sums, means, extremes and softmax. Each names its axes as they lie in memory."""

import math

from lowerkit.plugin import INHERITED, REDUCED, Int8, Op, TensorType, require
from lowerkit_nxp.graph import TfliteValue
from lowerkit_nxp.ops.activations import PROBABILITY
from lowerkit_nxp.ops.table import aten, rule


def _register(op: Op, kind: str) -> None:
    @rule(op, layout=REDUCED, int8=Int8.SHARES_QPARAMS)
    def reduce(
        x: TfliteValue, dims: list[int] | None = None, _keepdim: bool = False, *, out: TensorType
    ) -> TfliteValue:
        require(x.rank <= 4, f"it has {x.rank} dimensions, and Neutron reduces up to 4")
        over = [dim for dim in (dims if dims and x.rank else range(x.rank)) if x.shape[dim] != 1]
        if over:
            shape = tuple(1 if dim in over else size for dim, size in enumerate(x.shape))
            x = x.graph.quantized(x, out.qparams) if kind == "SUM" else x
            x = x.graph.op(kind, [x, x.graph.numbers(sorted(map(x.axis, over)))], shape, x.order, None, keepDims=True)
        return x.reshaped(out.shape)


_register(aten.amax.default, "REDUCE_MAX")
_register(aten.amin.default, "REDUCE_MIN")
_register(aten.mean.dim, "MEAN")
_register(aten.sum.dim_IntList, "SUM")


@rule(aten._softmax.default, layout=INHERITED, int8=PROBABILITY)
def softmax(x: TfliteValue, dim: int, half_to_float: bool) -> TfliteValue:
    require(x.rank and not half_to_float, "Neutron's softmax takes an int8 vector")
    target, channels, values = x.graph.target, x.sizes[dim], math.prod(x.sizes)
    require(
        math.prod(x.sizes[later] for later in x.order[x.axis(dim) + 1 :]) == 1,
        f"dim={dim}: Neutron's softmax runs along the innermost axis, which here is dim {x.order[-1]}",
    )
    for name, count, limit in [
        ("channels", channels, target.softmax_channels),
        ("positions", values // channels, target.softmax_positions),
        ("values", values, target.softmax_values),
    ]:
        require(count <= limit, f"it has {count} {name}, and the softmax of {target.name} takes {limit}")
    # The kernel holds beta * scale in 5.26 fixed point.
    require(x.grid.scale > 2**-25, "its input's scale is too small", kind="quantization")
    x = x.innermost(dim)
    rows = x.graph.reinterpret(x, (values // channels, channels), (0, 1))
    return x.graph.reinterpret(
        x.graph.op("SOFTMAX", [rows], rows.shape, rows.order, PROBABILITY, beta=1.0), x.shape, x.order
    )

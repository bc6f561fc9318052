"""Traces the quantized tensors of a model from `torch.ao.quantization.convert` or `convert_fx`, which export lacks.

Each is traced as the floats that it stands for, behind a quantize and a dequantize. That is PT2E's form, so a backend
runs the ops in between in int8.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.nn import functional as F

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.frontend.known_values import KnownValues, outside_the_trace
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE, QParams
from lowerkit.upstream.pytorch import pytree, schema

# A zero point of each dtype is this much above the one that stands for the same in int8.
_SHIFTS = {torch.quint8: 128, torch.qint8: 0}
# These give a tensor with the scale and the zero point of their first operand.
_KEEPING = frozenset(
    "__getitem__ adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d cat "
    "channel_shuffle chunk clamp clone concat contiguous detach dropout dropout2d expand expand_as flatten gelu "
    "hardtanh hardtanh_ interpolate leaky_relu max max_pool1d max_pool2d max_pool3d mean min narrow pad permute "
    "pixel_shuffle pixel_unshuffle relu relu6 relu_ repeat reshape select split squeeze stack t transpose unbind "
    "unflatten unsqueeze view".split()
)
_FIXED = {"hardsigmoid": QParams(1 / 256, -128), "sigmoid": QParams(1 / 256, -128), "tanh": QParams(1 / 128, 0)}
_DESCRIBING = frozenset("__get__ __len__ dim is_contiguous ndimension numel size".split())


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


# These are the ops of `torch.ops.quantized` whose last two arguments are the result's scale and zero point, as
# functions of the others. Each may also have "_relu" after its name.
_RESCALING: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "batch_norm2d": _batch_norm,
    "batch_norm3d": _batch_norm,
    "cat": torch.cat,
    "group_norm": F.group_norm,
    "hardswish": F.hardswish,
    "instance_norm": lambda x, weight, bias, eps: F.instance_norm(x, weight=weight, bias=bias, eps=eps),
    "layer_norm": F.layer_norm,
    "leaky_relu": lambda x, slope, _in_place: F.leaky_relu(x, slope),
    "matmul": torch.matmul,
    "mul": torch.mul,
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
}


@dataclass(frozen=True)
class _Grid:
    """The values that a quantized tensor can have, and its dtype in the model."""

    qparams: QParams
    dtype: torch.dtype


class ConvertedGraph(nn.Module):
    """Holds a model from `convert_fx`. Export interprets a bare GraphModule without the hooks that start the tracer."""

    def __init__(self, converted: GraphModule) -> None:
        super().__init__()
        self.converted, self.training = converted, False
        forward: Any = partial(lambda holder, /, *args, **kwargs: holder.converted(*args, **kwargs), self)
        forward.__signature__ = inspect.signature(converted.forward)
        self.forward = forward

    @classmethod
    def around(cls, model: nn.Module) -> nn.Module:
        """Return a holder if the model needs one, and else the model."""
        nodes = model.graph.nodes if isinstance(model, GraphModule) else ()
        return cls(cast(GraphModule, model)) if any(x.target is torch.quantize_per_tensor for x in nodes) else model


class QuantizedTracer:
    """Knows which tensors of one trace are quantized in the model."""

    def __init__(self, known: KnownValues) -> None:
        self._known = known
        # These are by the id of a traced tensor, which is held too, so that no other gets its id.
        self._grids: dict[int, tuple[Tensor, _Grid]] = {}

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Trace a torch function, or return NotImplemented if no quantized tensor has a part in it."""
        if function is torch.quantize_per_tensor:
            return self._quantize(*args, **kwargs)
        operands = ir.tensors((args, kwargs)) if self._grids else ()
        if not (grids := [self._grids[id(x)][1] for x in operands if id(x) in self._grids]):
            return NotImplemented
        name, grid = getattr(function, "__name__", ""), grids[0]
        facts = {
            "dtype": grid.dtype,
            "is_quantized": True,
            "q_scale": grid.qparams.scale,
            "q_zero_point": grid.qparams.zero_point + _SHIFTS[grid.dtype],
        }
        if (asked := function.__self__.__name__ if name == "__get__" else name) in facts:
            return facts[asked]
        if name in _DESCRIBING and asked not in ("T", "mT"):
            return NotImplemented
        if name == "dequantize":
            return pytree.tree_map(torch.clone, args[0])
        if str(function).startswith("quantized."):
            return self._call_quantized_op(function, args, kwargs, grid)
        if name not in _KEEPING and name not in _FIXED and name != "__get__":
            _refuse(f"it calls {name} on a quantized tensor")
        grid = replace(grid, qparams=_FIXED.get(name, grid.qparams))
        return pytree.tree_map_only(Tensor, lambda x: self._round(x, grid), function(*args, **kwargs))

    def require_floats(self, outputs: Any) -> None:
        if any(id(x) in self._grids for x in ir.tensors(outputs)):
            raise LowerkitError("it returns a quantized tensor. Call .dequantize() on that, as a DeQuantStub does.")

    def _quantize(self, input: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Tensor:
        if dtype not in _SHIFTS:
            _refuse(f"it quantizes to {dtype}")
        qparams = QParams(float(self._read(scale)), int(self._read(zero_point)) - _SHIFTS[dtype])
        return self._round(input, _Grid(qparams, dtype))

    def _call_quantized_op(self, op: Any, args: Any, kwargs: Any, grid: _Grid) -> Tensor:
        name = op.__name__
        if name == "relu6":
            return self._round(F.relu6(args[0]), grid)
        if name in ("add_scalar", "mul_scalar") or (name in ("add", "mul") and len(args) + len(kwargs) == 2):
            return (self._add_number if name.startswith("add") else self._multiply)(args[0], args[1], grid)
        plain = name if name in _RESCALING else name.removesuffix("_relu")
        if plain not in _RESCALING:
            _refuse(f"it calls {op}")
        by_keyword = [kwargs[parameter.name] for parameter in schema(op.default).arguments[len(args) :]]
        given: list[Any] = [*args, *by_keyword]
        *operands, scale, zero_point = given
        result = _RESCALING[plain](*operands)
        return self._quantize(result if plain == name else result.relu(), scale, zero_point, grid.dtype)

    def _add_number(self, x: Tensor, number: float, grid: _Grid) -> Tensor:
        """PyTorch adds whole steps, by moving the zero point. If that leaves the range, the scale grows."""
        scale = grid.qparams.scale
        steps = round(number / scale)
        moved = grid.qparams.zero_point - steps
        zero_point = min(max(moved, -128), 127)
        qparams = QParams(scale * (255 + abs(moved - zero_point)) / 255, zero_point)
        return self._round(x + steps * scale, replace(grid, qparams=qparams))

    def _multiply(self, x: Tensor, number: float, grid: _Grid) -> Tensor:
        """PyTorch multiplies the scale, and for a negative number mirrors the integers."""
        zero_point = grid.qparams.zero_point if number > 0 else -1 - grid.qparams.zero_point
        qparams = QParams(grid.qparams.scale * abs(number) or 1.0, zero_point)
        return self._round(x * number, replace(grid, qparams=qparams))

    def _round(self, x: Tensor, grid: _Grid) -> Tensor:
        if not x.is_floating_point():  # These are the places that `max` gives.
            return x
        rounded: Tensor = DEQUANTIZE(QUANTIZE(x, *grid.qparams.arguments), *grid.qparams.arguments)
        self._grids[id(rounded)] = rounded, grid
        return rounded

    def _read(self, number: Any) -> Any:
        if not isinstance(number, Tensor):
            return number
        if (known := self._known.read(number)) is None:
            _refuse("it quantizes with a scale that depends on its inputs")
        with outside_the_trace():
            return known.item()


def _refuse(what: str) -> NoReturn:
    raise LowerkitError(
        f'{what}, which lowerkit cannot follow. Lower the float model, with quantize="int8" and calibration=.'
    )

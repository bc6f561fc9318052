"""Traces the modules that `torch.ao.quantization` makes, whose weights export cannot read.

Each gets a `forward` that unpacks to the same integers. A dynamic layer rounds its input as PyTorch's kernel does, and
a static one makes one of the `quantized_tensors` of its result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn import quantized
from torch.ao.nn.intrinsic import quantized as fused
from torch.ao.nn.intrinsic.quantized.dynamic import LinearReLU
from torch.ao.nn.quantized import dynamic
from torch.nn import functional as F

from lowerkit.errors import LowerkitError
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE
from lowerkit.upstream.pytorch import registered_in
from lowerkit.upstream.torchscript import name_of_class

Layer = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]
# PyTorch's kernels use no smaller scale than this.
_SMALLEST_SCALE = 6.1e-5
_AS_INT8 = (1.0, 0, -128, 127, torch.int8)
_SETTINGS = ("stride", "padding", "dilation", "groups")
# This has each static layer's function in float, and whether a ReLU follows.
_STATIC_LAYERS: dict[type, tuple[Callable[..., Tensor], bool]] = {
    quantized.Linear: (F.linear, False),
    fused.LinearReLU: (F.linear, True),
    **{getattr(quantized, f"Conv{n}d"): (getattr(F, f"conv{n}d"), False) for n in (1, 2, 3)},
    **{getattr(fused, f"ConvReLU{n}d"): (getattr(F, f"conv{n}d"), True) for n in (1, 2, 3)},
    **{getattr(quantized, f"ConvTranspose{n}d"): (getattr(F, f"conv_transpose{n}d"), False) for n in (1, 2, 3)},
}


def unpack_weights(model: nn.Module) -> None:
    """Give each such module another `forward`, and take its packed weights away. The caller restores the model."""
    for name, module in model.named_modules():
        if forward := _write_forward(module):
            module.forward = forward
            for table in registered_in(module):
                table.clear()
            for attribute in [key for key, held in vars(module).items() if isinstance(held, torch.ScriptObject)]:
                delattr(module, attribute)
        elif any(map(_is_packed, vars(module).values())) or hasattr(module, "_packed_params"):
            kind = getattr(module, "original_name", type(module).__name__)  # A scripted module has the first.
            raise LowerkitError(
                f"{name or 'it'} is a {kind} that torch.ao.quantization has packed for PyTorch's own "
                'kernels. Lower the float model, with quantize="int8" and calibration=.'
            )


def _is_packed(held: object) -> bool:
    return isinstance(held, torch.ScriptObject) and "PackedParams" in name_of_class(held)


def _write_forward(module: Any) -> Callable[..., Any] | None:
    if isinstance(module, dynamic.Linear):
        layer = _make_linear(module.weight(), module.bias(), has_7_bits=(module.version or 0) >= 4)
        return (lambda x: layer(x).relu()) if isinstance(module, LinearReLU) else layer
    if isinstance(module, dynamic.LSTM | dynamic.GRU):
        step = _step_lstm if isinstance(module, dynamic.LSTM) else _step_gru
        return partial(_run_sequence, module, step, _make_gates(module))
    if isinstance(module, dynamic.LSTMCell | dynamic.GRUCell | dynamic.RNNCell):
        return partial(_run_cell, module, _make_gates(module))
    if isinstance(module, quantized.Embedding) and module.dtype == torch.quint8:
        weight = module.weight()
        table = weight.int_repr(), weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        is_bag = isinstance(module, quantized.EmbeddingBag)
        return partial(_sum_bags, module, table) if is_bag else partial(_look_up, table)
    if type(module) in _STATIC_LAYERS:
        return _make_static_layer(module, *_STATIC_LAYERS[type(module)])
    return None


def _make_static_layer(module: Any, function: Callable[..., Tensor], has_relu: bool) -> Layer:
    bias = None if module.bias() is None else module.bias().detach()
    dequantize = _unpack(module.weight())
    settings = {name: getattr(module, name) for name in _SETTINGS if function is not F.linear}
    if getattr(module, "transposed", False):
        settings["output_padding"] = module.output_padding
    borders = []
    if getattr(module, "padding_mode", "zeros") != "zeros":
        borders, settings["padding"] = [side for side in reversed(module.padding) for _ in range(2)], 0

    def layer(input: Tensor) -> Tensor:
        x = F.pad(input, borders, module.padding_mode) if borders else input
        y = function(x.dequantize(), dequantize(), bias, **settings)
        return torch.quantize_per_tensor(y.relu() if has_relu else y, module.scale, module.zero_point, input.dtype)

    return layer


def _unpack(weight: Tensor) -> Callable[[], Tensor]:
    """Return a function that traces the floats of a quantized weight, so that constant folding finds its integers."""
    integers = weight.int_repr()
    if weight.qscheme() == torch.per_tensor_affine:
        return partial(DEQUANTIZE, integers, weight.q_scale(), weight.q_zero_point(), *_AS_INT8[2:])
    scales, zeros = weight.q_per_channel_scales().float(), weight.q_per_channel_zero_points()
    axis = weight.q_per_channel_axis()
    return partial(torch.ops.quantized_decomposed.dequantize_per_channel, integers, scales, zeros, axis, *_AS_INT8[2:])


def _make_linear(weight: Tensor, bias: Tensor | None, *, has_7_bits: bool = True) -> Layer:
    bias = None if bias is None else bias.detach()
    if not weight.is_quantized:  # It has been rounded to float16.
        return lambda x: F.linear(x, weight, bias)
    dequantize = _unpack(weight)
    # Only the kernels for x86 give up a bit, so that their sums cannot overflow.
    highest = 127 if has_7_bits and torch.backends.quantized.engine != "qnnpack" else 255
    return lambda x: F.linear(_round_tensor(x, highest), dequantize(), bias)


def _round_tensor(x: Tensor, highest: int) -> Tensor:
    """Round to the integers from 0 to `highest`, which are spread over the range of the whole tensor."""
    dims = list(range(x.dim()))
    low, high = x.amin(dims).clamp(max=0), x.amax(dims).clamp(min=0)
    scale = ((high - low) / highest).clamp(min=1e-30)
    zero = (-low / scale).round() - 128
    scale = scale.clamp(min=_SMALLEST_SCALE)
    steps = DEQUANTIZE(QUANTIZE((x / scale + zero).clamp(max=highest - 128), *_AS_INT8), *_AS_INT8)
    rounded: Tensor = (steps - zero) * scale
    return rounded


def _make_gates(module: Any) -> dict[str, Layer]:
    """Return the linear layers of a recurrent module, by names such as "ih_l0"."""
    biases = module.get_bias()
    return {
        name.removeprefix("weight_"): _make_linear(weight, biases[name.replace("weight", "bias")])
        for name, weight in module.get_weight().items()
    }


def _step_lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, forget, new, show = (from_input + from_hidden).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _step_gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (reset, keep, new), (hidden_reset, hidden_keep, hidden_new) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    new = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (new + (keep + hidden_keep).sigmoid() * (state[0] - new),)


def _read_state(module: Any, given: Any, *shape: Any) -> State:
    if given is None:
        return (torch.zeros(*shape, module.hidden_size),) * (
            2 if isinstance(module, dynamic.LSTM | dynamic.LSTMCell) else 1
        )
    return (given,) if isinstance(given, Tensor) else tuple(given)


def _run_cell(module: Any, gates: dict[str, Layer], input: Tensor, hx: Any = None) -> Any:
    state = _read_state(module, hx, input.shape[0])
    from_input, from_hidden = gates["ih"](input), gates["hh"](state[0])
    if isinstance(module, dynamic.RNNCell):
        return getattr(torch, module.nonlinearity)(from_input + from_hidden)
    if isinstance(module, dynamic.GRUCell):
        return _step_gru(from_input, from_hidden, state)[0]
    return _step_lstm(from_input, from_hidden, state)


def _run_sequence(module: Any, step: Callable[..., State], gates: dict[str, Layer], input: Any, hx: Any = None) -> Any:
    if not isinstance(input, Tensor) or not isinstance(input.shape[int(module.batch_first)], int):
        raise LowerkitError(
            "a recurrent layer from quantize_dynamic can be lowered only for a fixed length, and not on a packed "
            'sequence. Lower the float model, with quantize="int8-dynamic".'
        )
    x = input.transpose(0, 1) if module.batch_first else input
    suffixes = ["", "_reverse"] if module.bidirectional else [""]
    starts = _read_state(module, hx, module.num_layers * len(suffixes), x.shape[1])
    ends: list[State] = []
    for layer in range(module.num_layers):
        directions = []
        for suffix in suffixes:
            order = -1 if suffix else 1
            state, outputs = tuple(start[len(ends)] for start in starts), []
            for from_input in gates[f"ih_l{layer}{suffix}"](x).unbind()[::order]:
                state = step(from_input, gates[f"hh_l{layer}{suffix}"](state[0]), state)
                outputs.append(state[0])
            directions.append(torch.stack(outputs[::order]))
            ends.append(state)
        x = torch.cat(directions, -1)
    last = tuple(torch.stack(parts) for parts in zip(*ends, strict=True))
    return x.transpose(0, 1) if module.batch_first else x, last if len(last) > 1 else last[0]


def _look_up(table: tuple[Tensor, Tensor, Tensor], indices: Tensor) -> Tensor:
    integers, scales, zeros = (F.embedding(indices, part.reshape(part.shape[0], -1)) for part in table)
    return (integers.float() - zeros) * scales


def _sum_bags(module: Any, table: Any, indices: Tensor, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
    """PyTorch's kernel adds the rows up, whatever the module's `mode` says."""
    rows = _look_up(table, indices)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(-1)
    if indices.dim() == 2:
        return rows.sum(1)
    places = torch.arange(indices.shape[0])
    return F.embedding_bag(places, rows, offsets, mode="sum", include_last_offset=module.include_last_offset)

"""Reads the weights of a checkpoint that GPTQ, AWQ or compressed-tensors has quantized, without those libraries.

Each layer becomes an ordinary float weight, which also knows its integers. So the model is transformers' own, and the
program can still store the integers that the checkpoint has.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lowerkit.ir import lazy
from lowerkit.ir.quantized import QuantizedWeight
from lowerkit.ir.weights import move_to_disk

_Settings: TypeAlias = Mapping[str, Any]
# This takes the tensors of one layer, by the last part of their names.
_LayerReader: TypeAlias = Callable[[Mapping[str, Tensor]], Tensor]

_BITS = (4, 8)
# An int32 of AWQ holds eight outputs. This is the place of each among its nibbles, from the lowest.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
# These are the tensors that stand for a layer's weight. Every layer has the first.
_GPTQ_TENSORS = ("qweight", "qzeros", "scales", "g_idx")
_COMPRESSED_TENSORS = ("weight_packed", "weight_zero_point", "weight_scale", "weight_g_idx", "weight_shape")
# These settings say how the integers were found, which layers have them, or which kernel a GPU is to use. They change
# nothing of what the stored tensors mean.
_HARMLESS = frozenset(
    """
    act_group_aware backend batch_size block_name_to_quantize cache_block_outputs config_groups damp_auto_increment
    damp_percent dataset desc_act disable_exllama do_fuse exllama_config fuse_max_seq_len global_compression_ratio
    group_size ignore lm_head max_input_length meta model_file_base_name model_name_or_path model_seqlen
    module_name_preceding_first_block modules_in_block_to_quantize modules_to_fuse modules_to_not_convert pad_token_id
    quant_method quantization_status static_groups sym tokenizer true_sequential use_cuda_fp16 use_exllama zero_point
    """.split()
)


class UnreadableWeights(Exception):
    """The checkpoint's weights cannot be read as they are meant. The message says why."""


def is_readable(settings: Any) -> bool:
    """Return whether this is the `quantization_config` of a method that `unpack_weights` knows."""
    return isinstance(settings, Mapping) and _name_method(settings) in ("gptq", "awq", "compressed-tensors")


def unpack_weights(stored: Mapping[str, Tensor], settings: _Settings) -> dict[str, Tensor]:
    """Return the checkpoint's tensors, with a float `weight` in the place of each layer's packed tensors.

    Raises:
        UnreadableWeights: If the checkpoint has a setting or a layer that would give other results than these weights.
    """
    read_layer, parts = _choose_reader(settings)
    layers = [name.removesuffix(parts[0]) for name in stored if name.endswith(f".{parts[0]}")]
    if not layers:
        raise UnreadableWeights(f"it is quantized by {_name_method(settings)}, but its safetensors have no {parts[0]}")
    weights = dict(stored)
    for layer in layers:
        tensors = {part: weights.pop(layer + part) for part in parts if layer + part in weights}
        weights[f"{layer}weight"] = read_layer(tensors)
    return weights


def _name_method(settings: _Settings) -> str:
    return str(settings.get("quant_method")).lower()


def _choose_reader(settings: _Settings) -> tuple[_LayerReader, tuple[str, ...]]:
    """Return how a layer is read, and the names of its tensors."""
    if _name_method(settings) == "compressed-tensors":
        _refuse_unknown(settings, followed={"format", "version"})
        return partial(_read_compressed_layer, _read_bits_of_groups(settings)), _COMPRESSED_TENSORS

    _refuse_unknown(settings, followed={"bits", "checkpoint_format", "format", "pack_dtype", "version"})
    _require("pack_dtype", settings.get("pack_dtype") or "int32", ["int32"])
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "").lower()
    if _name_method(settings) == "awq":
        _require("bits", settings.get("bits"), [4])
        _require("version", str(settings.get("version") or layout or "gemm").lower(), ["gemm"])
        return _read_awq_layer, _GPTQ_TENSORS
    _require("bits", settings.get("bits"), _BITS)
    _require("checkpoint_format", layout or "gptq", ["gptq", "gptq_v2"])
    return partial(_read_gptq_layer, settings["bits"], layout != "gptq_v2"), _GPTQ_TENSORS


def _read_bits_of_groups(settings: _Settings) -> int:
    """compressed-tensors has a group of settings for each kind of layer. Return the bits that they all have."""
    bits = set()
    for group in settings["config_groups"].values():
        _require("format", group.get("format") or settings.get("format"), ["pack-quantized"])
        _require("input_activations", group.get("input_activations"), [None])
        _require("output_activations", group.get("output_activations"), [None])
        _require("type", group["weights"].get("type", "int"), ["int"])
        _require("strategy", group["weights"].get("strategy"), ["group", "channel"])
        _require("num_bits", group["weights"].get("num_bits"), _BITS)
        bits.add(int(group["weights"]["num_bits"]))
    if len(bits) != 1:
        raise UnreadableWeights("its quantization_config must give all quantized layers the same num_bits")
    return bits.pop()


def _refuse_unknown(settings: _Settings, followed: Collection[str]) -> None:
    if unknown := sorted(name for name, value in settings.items() if value and name not in {*_HARMLESS, *followed}):
        raise UnreadableWeights(f"its quantization_config has {', '.join(unknown)}, which lowerkit cannot follow")


def _require(name: str, value: Any, known: Collection[Any]) -> None:
    if value not in known:
        raise UnreadableWeights(
            f"its quantization_config has {name}={value!r}, and lowerkit reads only {' or '.join(map(repr, known))}"
        )


def _read_gptq_layer(bits: int, stores_one_less: bool, tensors: Mapping[str, Tensor]) -> Tensor:
    """Its integers are packed along the inputs. The first format stores each zero point less 1, which can wrap."""
    zero_points = tensors["qzeros"]
    if stores_one_less:  # The 1 is taken off the whole int32, so a field of 0 has borrowed from the next.
        zero_points = zero_points + sum(1 << shift for shift in range(0, 32, bits))
    integers = _unpack(tensors["qweight"].t(), bits)
    weight = QuantizedWeight(integers, bits, tensors["scales"].t(), _unpack(zero_points, bits).t())
    return _make_parameter(weight, tensors.get("g_idx"))


def _read_awq_layer(tensors: Mapping[str, Tensor]) -> Tensor:
    """Its integers are packed along the outputs."""
    integers, zero_points = (
        _unpack(tensors[name], 4).unflatten(1, (-1, len(_AWQ_PLACES)))[..., _AWQ_PLACES].flatten(1).t()
        for name in ("qweight", "qzeros")
    )
    return _make_parameter(QuantizedWeight(integers, 4, tensors["scales"].t(), zero_points), None)


def _read_compressed_layer(bits: int, tensors: Mapping[str, Tensor]) -> Tensor:
    """Its integers are packed along the inputs, and its zero points along the outputs. Both may have been padded."""
    outputs, inputs = tensors["weight_shape"].tolist()
    zero_points = tensors.get("weight_zero_point")
    if zero_points is not None and zero_points.dtype == torch.int32:
        zero_points = _unpack(zero_points.t(), bits).t()[:outputs]
    integers = _unpack(tensors["weight_packed"], bits)[:, :inputs]
    weight = QuantizedWeight(integers, bits, tensors["weight_scale"], zero_points)
    return _make_parameter(weight, tensors.get("weight_g_idx"))


def _unpack(packed: Tensor, bits: int) -> Tensor:
    """Return the fields of each row of int32s, lowest first, and shifted from the unsigned range to the signed one."""
    if packed.dtype != torch.int32 or packed.dim() != 2:
        raise UnreadableWeights(f"a packed weight is a {packed.dim()}-d {packed.dtype}, and no matrix of int32")
    fields = packed.contiguous().flatten().view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], 1)
    # In uint8 the difference wraps around, to just the bits that it has in int8.
    return (fields - 2 ** (bits - 1)).view(torch.int8).view(len(packed), -1)


def _make_parameter(weight: QuantizedWeight, groups: Tensor | None) -> Tensor:
    """Return the float weight. `groups` has the group of each input, if the checkpoint names those."""
    scales, zero_points = weight.scales.float().contiguous(), weight.zero_points
    outputs, inputs = weight.integers.shape
    if len(scales) != outputs or (zero_points is not None and zero_points.shape != scales.shape):
        raise UnreadableWeights(f"it has {list(scales.shape)} scales for a weight of shape {[outputs, inputs]}")
    weight = replace(
        weight,
        integers=move_to_disk(weight.integers.contiguous()),
        scales=scales,
        zero_points=zero_points.contiguous() if zero_points is not None and zero_points.any() else None,
    )
    group_size, rest = divmod(inputs, scales.shape[1])
    in_order = torch.arange(inputs) // max(group_size, 1)
    if groups is None or groups.min() < 0:  # compressed-tensors stores -1 for an order that it has not changed.
        if rest:
            raise UnreadableWeights(f"it has {scales.shape[1]} groups for {inputs} inputs, and does not say which")
        groups = in_order
    if torch.equal(groups.long(), in_order):
        return weight.as_parameter()
    # The inputs of a group are no neighbours, which no kernel allows for. So only the floats are of use.
    return lazy.make_lazy((outputs, inputs), torch.float32, partial(_dequantize_scattered, weight, groups.long()))


def _dequantize_scattered(weight: QuantizedWeight, groups: Tensor, rows: lazy.Rows) -> Tensor:
    steps = weight.integers[rows].float()
    if weight.zero_points is not None:
        steps -= weight.zero_points[rows][:, groups]
    return steps.mul_(weight.scales[rows][:, groups])

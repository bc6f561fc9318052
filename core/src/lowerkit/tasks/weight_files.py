"""Loads a model in float32 whose large weights stay in the checkpoint's files, in the dtype that they have there."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.torch
import torch
from torch import Tensor

from lowerkit.ir import lazy
from lowerkit.tasks import quantized_checkpoints
from lowerkit.tasks.quantized_checkpoints import UnreadableWeights

# Every model is loaded with these arguments of `from_pretrained`.
LOADING = {"dtype": torch.float32, "trust_remote_code": False, "output_loading_info": True}
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# This returns the path of one of the checkpoint's files, if it has that.
_FileFinder: TypeAlias = Callable[[str], Path | None]


def read_in_float32(config: Any, find_file: _FileFinder, read_json: Callable[[str], Any]) -> dict[str, Tensor]:
    """Return the checkpoint's tensors, or none if transformers needs no more memory when it loads them itself."""
    quantization = getattr(config, "quantization_config", None)
    if quantization and not quantized_checkpoints.is_readable(quantization):
        return {}
    stored = _map_files(find_file, read_json)
    if quantization:
        stored = quantized_checkpoints.unpack_weights(stored, quantization)
    weights = {name: lazy.widen(data) if data.is_floating_point() else data for name, data in stored.items()}
    return weights if quantization or any(isinstance(data, lazy.LazyTensor) for data in weights.values()) else {}


def build_model(model_class: Any, config: Any, weights: Mapping[str, Tensor]) -> tuple[Any, dict[str, Any]]:
    """Return the model with these very tensors as its weights, and what transformers tells of the loading."""
    config = copy.deepcopy(config)
    is_quantized = bool(vars(config).pop("quantization_config", None))
    if not issubclass(model_class, torch.nn.Module):  # An Auto class takes no weights, but knows the real class.
        with torch.device("meta"):
            empty = model_class.from_config(config, trust_remote_code=False)
        model_class, config = type(empty), empty.config
    model, loading = model_class.from_pretrained(None, config=config, state_dict=dict(weights), **LOADING)
    if is_quantized:
        if any(type(module).__name__ == "Conv1D" for module in model.modules()):
            raise UnreadableWeights("its layers hold their weights transposed, and only quantized linear ones are read")
        # GPTQ's tools store a bias of zeros also for a layer that has none.
        zero_biases = {name for name, data in weights.items() if name.endswith(".bias") and not data.any()}
        loading["unexpected_keys"] = set(loading["unexpected_keys"]) - zero_biases
    return model, loading


def _map_files(find_file: _FileFinder, read_json: Callable[[str], Any]) -> dict[str, Tensor]:
    """Return the tensors of the safetensors files, mapped into memory. A checkpoint in another format gives none."""
    if whole := find_file(_WHOLE):
        return safetensors.torch.load_file(whole)
    index = read_json(_INDEX)
    tensors: dict[str, Tensor] = {}
    for name in sorted(set(index["weight_map"].values())) if index else ():
        if not (path := find_file(name)):
            raise UnreadableWeights(f"{_INDEX} names the file {name}, which is missing")
        tensors |= safetensors.torch.load_file(path)
    return tensors

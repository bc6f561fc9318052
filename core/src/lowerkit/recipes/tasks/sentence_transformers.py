"""Reads the files in which sentence-transformers says how a model's token states become one embedding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from lowerkit.errors import LowerkitError
from lowerkit.recipes.checkpoint import Checkpoint

# Older files have a flag for each mode. The results of several modes are joined in this order.
_MODES_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.GELU, nn.Identity, nn.ReLU, nn.Sigmoid, nn.SiLU, nn.Tanh)}
# This is far below any state, and within the range of float16.
_HIDDEN = -1e4


class Pooling(nn.Module):
    """Makes one row of each text's states. Padding is on the right."""

    def __init__(self, modes: Sequence[str]) -> None:
        super().__init__()
        if not modes or not set(modes) <= set(_MODES_BY_FLAG.values()):
            raise LowerkitError(f"the model is pooled by {list(modes)}, which lowerkit does not know")
        self.modes = list(modes)

    def forward(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask.to(states.dtype)
        return torch.cat([self._pool(mode, states, mask) for mode in self.modes], dim=1)

    def _pool(self, mode: str, states: Tensor, mask: Tensor) -> Tensor:
        if mode == "cls":
            return states[:, 0]
        if mode == "max":
            return (states + (1 - mask[..., None]) * _HIDDEN).amax(1)
        count = mask.sum(1, keepdim=True).clamp(min=1)
        if mode == "mean":
            weights = mask / count
        elif mode == "mean_sqrt_len_tokens":
            weights = mask / count.sqrt()
        elif mode == "weightedmean":  # Each token counts by its position.
            weights = mask * mask.cumsum(1) / (count * (count + 1) / 2)
        else:
            weights = mask * (mask.cumsum(1) == count)
        return (weights[:, None] @ states)[:, 0]


class Normalize(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return nn.functional.normalize(embeddings, dim=1)


@dataclass(frozen=True)
class Description:
    """What the files say.

    Attributes:
        head: The layers that follow the pooling.
        prompt: This is put before every text.
    """

    pooling: Pooling
    head: nn.Sequential
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""


def has_pooling(checkpoint: Checkpoint) -> bool:
    return any(_name_kind(module) == "Pooling" for module in checkpoint.read_json("modules.json") or ())


def read_description(checkpoint: Checkpoint) -> Description:
    modules = checkpoint.read_json("modules.json")
    if [_name_kind(module) for module in modules[:2]] != ["Transformer", "Pooling"] or modules[0]["path"]:
        raise LowerkitError(f"modules.json of {checkpoint.name} does not start with its own transformer and a pooling")
    pooling = _read_config(checkpoint, modules[1])
    modes = pooling.get("pooling_mode") or [mode for flag, mode in _MODES_BY_FLAG.items() if pooling.get(flag)]
    text = checkpoint.read_json("sentence_bert_config.json") or {}
    general = checkpoint.read_json("config_sentence_transformers.json") or {}
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name"), "")
    if prompt and not pooling.get("include_prompt", True):
        raise LowerkitError(f"{checkpoint.name} leaves its prompt out of the pooling, which lowerkit cannot do")
    return Description(
        Pooling([modes] if isinstance(modes, str) else modes),
        nn.Sequential(*(_load_layer(checkpoint, module) for module in modules[2:])),
        text.get("max_seq_length"),
        bool(text.get("do_lower_case")),
        prompt,
    )


def _name_kind(module: Mapping[str, Any]) -> str:
    return str(module["type"]).rpartition(".")[2]


def _read_config(checkpoint: Checkpoint, module: Mapping[str, Any]) -> Any:
    if (config := checkpoint.read_json(f"{module['path']}/config.json")) is None:
        raise LowerkitError(f"{checkpoint.name} lacks {module['path']}/config.json, which its modules.json names")
    return config


def _load_layer(checkpoint: Checkpoint, module: Mapping[str, Any]) -> nn.Module:
    kind = _name_kind(module)
    if kind == "Normalize":
        return Normalize()
    if kind == "Dropout":
        return nn.Identity()
    if kind not in ("Dense", "LayerNorm"):
        raise LowerkitError(f"modules.json of {checkpoint.name} has a {kind}, which lowerkit does not know")
    config, layer = _read_config(checkpoint, module), nn.Sequential()
    if kind == "LayerNorm":
        layer.add_module("norm", nn.LayerNorm(config["dimension"]))
    else:
        activation = config.get("activation_function", "Tanh").rpartition(".")[2]
        if activation not in _ACTIVATIONS:
            raise LowerkitError(f"{checkpoint.name} has a layer with {activation}, which lowerkit does not know")
        layer.add_module("linear", nn.Linear(config["in_features"], config["out_features"], config.get("bias", True)))
        layer.add_module("activation", _ACTIVATIONS[activation]())
    layer.load_state_dict(_read_weights(checkpoint, module["path"]))
    return layer.requires_grad_(False)


def _read_weights(checkpoint: Checkpoint, folder: str) -> Any:
    if path := checkpoint.find_file(f"{folder}/model.safetensors"):
        return load_file(path)
    if path := checkpoint.find_file(f"{folder}/pytorch_model.bin"):
        return torch.load(path, map_location="cpu", weights_only=True)
    raise LowerkitError(f"{checkpoint.name} has no weights in {folder}, which its modules.json names")

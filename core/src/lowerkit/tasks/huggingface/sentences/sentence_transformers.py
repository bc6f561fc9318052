"""Reads the files that sentence-transformers saves. Each setting in them is followed or refused."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from lowerkit.errors import LowerkitError
from lowerkit.tasks.checkpoint import Checkpoint
from lowerkit.tasks.huggingface.sentences.pooling import MODES_BY_FLAG, Dense, Normalize, Pooling, Truncate
from lowerkit.tasks.media.options import read_count

# These are the kinds of model that have a task. Each has the name of its class in sentence-transformers.
EMBEDDER, CROSS_ENCODER = "SentenceTransformer", "CrossEncoder"

_MODULES, _GENERAL = "modules.json", "config_sentence_transformers.json"
# The first versions named the transformer's file after its architecture.
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_GENERAL_SETTINGS = {
    EMBEDDER: {"model_type", "prompts", "default_prompt_name", "truncate_dim", "similarity_fn_name"},
    CROSS_ENCODER: {"model_type", "prompts", "default_prompt_name", "activation_fn", "keep_in_fp32_modules"},
}
# These say what wrote the files, or how PyTorch is to run the model. None changes a result.
_BOOKKEEPING = {"__version__", "requirements", "unpad_inputs"}
# lowerkit cannot follow these settings of the transformer, so they must be empty.
_UNSUPPORTED = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path"),
    *("model_args", "tokenizer_args", "config_args", "model_kwargs", "processor_kwargs", "config_kwargs"),
)
# Modules hand on their results by name. These are the names of the token states, of a pooled row and of scores.
_STATES, _ROW, _SCORES = "token_embeddings", "sentence_embedding", "scores"
_WIRING = {"module_input_name", "module_output_name"}
_LAYER_SETTINGS = {
    "Dense": {"in_features", "out_features", "bias", "activation_function", "use_residual", *_WIRING},
    "Normalize": _WIRING,
    "LayerNorm": {"dimension"},
    "Dropout": {"dropout"},
}


@dataclass(frozen=True)
class Description:
    """What the files say.

    Attributes:
        pooling: It is None if the transformer is a classifier, and gives scores by itself.
        head: The layers that follow.
        max_length: The length at which a text is cut, unless the tokenizer has that.
        prompt: This is put before every text, unless the caller names one of `prompts`.
        similarity: How two embeddings are meant to be compared.
        activation: This makes a cross-encoder's scores.
        in_float: These layers are to keep their precision. A name starts with the index of a module, as "2.linear".
    """

    pooling: Pooling | None
    head: nn.Sequential = field(default_factory=nn.Sequential)
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""
    prompts: Mapping[str, str] = field(default_factory=dict)
    similarity: str | None = None
    activation: nn.Module | None = None
    in_float: Collection[str] = ()


def has_modules(checkpoint: Checkpoint) -> bool:
    return checkpoint.find_file(_MODULES) is not None


def find_kind(checkpoint: Checkpoint) -> str | None:
    """Return the class with which sentence-transformers saved the checkpoint, or None if it did not."""
    if has_modules(checkpoint):
        return str((checkpoint.read_json(_GENERAL) or {}).get("model_type", EMBEDDER))
    # An older cross-encoder has only a field in its config, which any model that is trained from it inherits.
    is_classifier = any(name.endswith("ForSequenceClassification") for name in checkpoint.config.architectures or ())
    return CROSS_ENCODER if is_classifier and _name_older_activation(checkpoint) else None


def read_description(checkpoint: Checkpoint, kind: str) -> Description:
    """Read the files of a checkpoint that is to be of this kind."""
    if (saved_as := find_kind(checkpoint)) != kind:
        raise LowerkitError(
            f"the model_type of {checkpoint.name} in sentence-transformers is {saved_as}, and this task needs a {kind}"
        )
    if (modules := checkpoint.read_json(_MODULES)) is None:
        return Description(None, activation=_read_activation(checkpoint, {}))
    kinds = [_name_module(checkpoint, module) for module in modules]
    if kinds[:1] != ["Transformer"] or modules[0]["path"]:
        raise LowerkitError(f"{_MODULES} of {checkpoint.name} does not start with its own transformer")
    general = _read_settings(checkpoint, _GENERAL, _GENERAL_SETTINGS[kind])
    is_pooled = kinds[1:2] == ["Pooling"]
    head = _load_head(checkpoint, modules[2 if is_pooled else 1 :], _ROW if is_pooled else _SCORES, kind)
    transformer = _read_transformer(checkpoint, is_pooled=is_pooled)
    if general.get("truncate_dim") is not None:
        head.append(Truncate(read_count("truncate_dim", general["truncate_dim"])))
    # An embedder always has these two names, so that a search need not know whether it has prompts.
    named = ({"query": "", "document": ""} if kind == EMBEDDER else {}) | (general.get("prompts") or {})
    prompts, default = {name: prompt or "" for name, prompt in named.items()}, general.get("default_prompt_name")
    if default is not None and default not in prompts:
        raise LowerkitError(f"the default_prompt_name of {checkpoint.name} is {default!r}, and it has no such prompt")
    return Description(
        _load_pooling(checkpoint, modules[1]["path"], has_prompt=any(prompts.values())) if is_pooled else None,
        head,
        transformer.get("max_seq_length"),
        bool(transformer.get("do_lower_case")),
        "" if default is None else prompts[default],
        prompts,
        general.get("similarity_fn_name"),
        _read_activation(checkpoint, general) if kind == CROSS_ENCODER else None,
        general.get("keep_in_fp32_modules") or (),
    )


def _read_settings(checkpoint: Checkpoint, file: str, known: Collection[str], *, is_needed: bool = False) -> Any:
    if (settings := checkpoint.read_json(file)) is None and is_needed:
        raise LowerkitError(f"{checkpoint.name} lacks {file}, which its {_MODULES} names")
    for name in settings or ():
        if name not in known and name not in _BOOKKEEPING:
            raise LowerkitError(f"{file} of {checkpoint.name} has the setting {name}, which lowerkit does not know")
    return settings or {}


def _refuse(checkpoint: Checkpoint, file: str, name: str, value: Any) -> LowerkitError:
    return LowerkitError(f"{file} of {checkpoint.name} sets {name} to {value!r}, which lowerkit cannot follow")


def _name_module(checkpoint: Checkpoint, module: Mapping[str, Any]) -> str:
    """Return the name of a module's class. A class from elsewhere may have the same name and do something else."""
    # `kwargs` names the options that a caller may hand to the module.
    if unknown := sorted(module.keys() - {"idx", "name", "path", "type", "kwargs"}):
        raise _refuse(checkpoint, _MODULES, unknown[0], module[unknown[0]])
    package, _, name = str(module["type"]).rpartition(".")
    if package.partition(".")[0] != "sentence_transformers":
        raise LowerkitError(f"{checkpoint.name} needs code of its own, {module['type']}, which lowerkit never runs")
    if name not in ("Transformer", "Pooling", *_LAYER_SETTINGS):
        raise LowerkitError(f"{_MODULES} of {checkpoint.name} has a {name}, which lowerkit does not know")
    return name


def _read_transformer(checkpoint: Checkpoint, *, is_pooled: bool) -> Any:
    file = next((file for file in _TRANSFORMER_FILES if checkpoint.read_json(file)), _TRANSFORMER_FILES[0])
    task, output, name = (
        ("feature-extraction", "last_hidden_state", _STATES)
        if is_pooled
        else ("sequence-classification", "logits", _SCORES)
    )
    needed = {"transformer_task": task, "module_output_name": name}
    known = {"max_seq_length", "do_lower_case", "modality_config", *needed, *_UNSUPPORTED}
    settings = {"transformer_task": "feature-extraction"} | _read_settings(checkpoint, file, known)
    for key, value in settings.items():
        if (key in _UNSUPPORTED and value) or (key in needed and value != needed[key]):
            raise _refuse(checkpoint, file, key, value)
    plain = {"method": "forward", "method_output_name": output}
    modalities = settings.get("modality_config", {"text": plain})
    if "message" in modalities:
        raise LowerkitError(
            f"{file} of {checkpoint.name} has the modality 'message', which puts each text into a chat template. "
            "lowerkit cannot follow that"
        )
    if modalities.get("text") != plain:
        raise _refuse(checkpoint, file, "modality_config", modalities)
    return settings


def _load_pooling(checkpoint: Checkpoint, folder: str, *, has_prompt: bool) -> Pooling:
    known = {"embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt", *MODES_BY_FLAG}
    settings = _read_settings(checkpoint, f"{folder}/config.json", known, is_needed=True)
    flagged = [mode for flag, mode in MODES_BY_FLAG.items() if settings.get(flag)]
    modes = settings.get("pooling_mode") or flagged or "mean"
    includes_prompt = settings.get("include_prompt", True) or not has_prompt
    return Pooling([modes] if isinstance(modes, str) else modes, includes_prompt=includes_prompt)


def _load_head(checkpoint: Checkpoint, modules: list[Any], latest: str, kind: str) -> nn.Sequential:
    """Load layers of which each takes the result of the one before. The first takes the result named `latest`."""
    head = nn.Sequential()
    for module in modules:
        name, file = _name_module(checkpoint, module), f"{module['path']}/config.json"
        if name not in _LAYER_SETTINGS:
            raise LowerkitError(f"{_MODULES} of {checkpoint.name} has a {name} in a place where lowerkit takes none")
        settings = _read_settings(checkpoint, file, _LAYER_SETTINGS[name], is_needed=name in ("Dense", "LayerNorm"))
        if (taken := settings.get("module_input_name", _ROW)) != latest:
            raise _refuse(checkpoint, file, "module_input_name", taken)
        latest = settings.get("module_output_name") or latest
        layer = _make_layer(checkpoint, name, settings)
        if layer.state_dict():
            layer.load_state_dict(_read_weights(checkpoint, module["path"]))
        head.append(layer)
    if latest != (wanted := _ROW if kind == EMBEDDER else _SCORES):
        raise LowerkitError(f"the last module of {checkpoint.name} does not have the module_output_name {wanted!r}")
    return head.eval().requires_grad_(False)


def _make_layer(checkpoint: Checkpoint, name: str, settings: Mapping[str, Any]) -> nn.Module:
    if name == "Dense":
        linear = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
        activation = _make_activation(checkpoint, settings.get("activation_function", "torch.nn.Tanh"))
        return Dense(linear, activation, has_residual=settings.get("use_residual", False))
    if name == "LayerNorm":
        layer = nn.Sequential()
        layer.add_module("norm", nn.LayerNorm(settings["dimension"]))
        return layer
    return Normalize() if name == "Normalize" else nn.Identity()


def _name_older_activation(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.config
    named = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    return named or getattr(config, "sbert_ce_default_activation_function", None)


def _read_activation(checkpoint: Checkpoint, general: Mapping[str, Any]) -> nn.Module | None:
    name = general.get("activation_fn") or _name_older_activation(checkpoint)
    return _make_activation(checkpoint, name) if name else None


def _make_activation(checkpoint: Checkpoint, path: str) -> nn.Module:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in ("Identity", *nn.modules.activation.__all__):
        raise LowerkitError(f"{checkpoint.name} has the activation {path}, which lowerkit does not know")
    activation: nn.Module = getattr(nn, name)()
    return activation.eval()


def _read_weights(checkpoint: Checkpoint, folder: str) -> Any:
    if path := checkpoint.find_file(f"{folder}/model.safetensors"):
        return load_file(path)
    if path := checkpoint.find_file(f"{folder}/pytorch_model.bin"):
        return torch.load(path, map_location="cpu", weights_only=True)
    raise LowerkitError(f"{checkpoint.name} has no weights in {folder}, which its {_MODULES} names")

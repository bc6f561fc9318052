"""Loads Hugging Face models, with example inputs and dynamic dims that suit their kind."""

import json
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from lowerkit.errors import LowerkitError, LowerkitWarning, summary
from lowerkit.recipes.causal_lm import causal_lm
from lowerkit.recipes.recipe import Recipe
from lowerkit.settings import Method

_MAX_BATCH = 8
_MAX_TOKENS = 512
_MAX_CACHE = 1024
_IMAGE_SIZE = 224
_SAMPLE_RATE = 16_000
# A checkpoint may lack these weights. Only training uses the first, and a decoder does not use its encoder's pooler.
_UNUSED_WEIGHTS = ("masked_spec_embed", "encoder.pooler.")
_SENTENCE = "The quick brown fox jumps over the lazy dog, who does not seem to mind."


class _NextToken(nn.Module):
    """This is the decoder of an encoder-decoder model, with no cache."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, encoded: torch.Tensor) -> torch.Tensor:
        return self.model(decoder_input_ids=input_ids, encoder_outputs=(encoded,), use_cache=False).logits[:, -1]


def load_from_hub(name: str, max_length: int | None, *, static: bool) -> Recipe:
    """Load a model by its name on the hub, or from a folder. With `static`, a text encoder gets no dynamic dims."""
    model = _load_model(name)
    return replace(_choose_recipe(name, model, max_length, static=static), folder=_find_folder(name))


def _choose_recipe(name: str, model: Any, max_length: int | None, *, static: bool) -> Recipe:
    config = model.config
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", _MAX_TOKENS)
    if model.can_generate() and not config.is_encoder_decoder:
        return Recipe(causal_lm(model, max_length or min(limit, _MAX_CACHE)))
    if max_length and max_length > limit and hasattr(config, "max_position_embeddings"):
        raise LowerkitError(f"--max-length is {max_length}, and {name} takes at most {limit} tokens")
    config.use_cache = False
    length = Dim("length", max=max_length or min(limit, _MAX_TOKENS))
    example = _make_example(name, model, length.max)
    if model.can_generate():
        return Recipe(_split_encoder_and_decoder(model, example[model.main_input_name], length))
    if "input_values" in example and not static:
        warnings.warn(
            f"{name} is lowered for clips of exactly {_SAMPLE_RATE:,} samples. For other lengths, add a flag such as "
            f"--dynamic input_values:1={_SAMPLE_RATE}..{30 * _SAMPLE_RATE}",
            LowerkitWarning,
            stacklevel=1,
        )
    if static or "input_ids" not in example:
        return Recipe(model, example)
    dims = {1: length, 0: Dim("batch", max=_MAX_BATCH)}
    return Recipe(model, example, dict.fromkeys(example, dims))


def _split_encoder_and_decoder(model: Any, main_input: torch.Tensor, length: Dim) -> dict[str, Method]:
    encoder = model.get_encoder()
    encoder.config.use_cache = False
    example = {model.main_input_name: main_input}
    with torch.no_grad():
        encoded = encoder(**example).last_hidden_state
    start = torch.full((1, 2), model.generation_config.decoder_start_token_id or 0)
    # Text has any length, while audio and images come padded or resized.
    source_dims = {1: length} if model.main_input_name == "input_ids" else None
    encoder_shapes = {model.main_input_name: source_dims} if source_dims else None
    decoder_shapes = ({1: Dim("tokens", max=length.max)}, source_dims)
    return {
        "encoder": Method(encoder, example, dynamic_shapes=encoder_shapes),
        "decoder": Method(_NextToken(model).eval(), (start, encoded), dynamic_shapes=decoder_shapes),
    }


def _load_model(name: str) -> Any:
    """Load the model with its head, unless the checkpoint has no weights for that, as with many sentence encoders."""
    try:
        import transformers as hf
    except ImportError as error:
        raise LowerkitError("a Hugging Face model needs the extra lowerkit[transformers]") from error
    try:
        loaders: list[Any] = [hf.AutoModel]
        architectures = hf.AutoConfig.from_pretrained(name, trust_remote_code=False).architectures
        with_head = getattr(hf, architectures[0], None) if architectures else None
        if isinstance(with_head, type) and issubclass(with_head, hf.PreTrainedModel):
            loaders.insert(0, with_head)
        for loader in loaders:
            model, loading = loader.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
            missing = sorted(key for key in loading["missing_keys"] if not any(x in key for x in _UNUSED_WEIGHTS))
            if not missing:
                break
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise LowerkitError(f"{name} needs code of its own, and lowerkit never runs a hub's code") from error
        raise LowerkitError(f"cannot load {name} as a Hugging Face model: {summary(error)}") from error
    if missing:
        raise LowerkitError(f"{name} has no weights for {', '.join(missing[:3])}, which would be random")
    if dropped := sorted(loading["unexpected_keys"]):
        more = f" and {len(dropped) - 3} more" if len(dropped) > 3 else ""
        warnings.warn(
            f"{name} is lowered as a {type(model).__name__}, which leaves out its weights {', '.join(dropped[:3])}"
            f"{more}. If you need those, load it as the class that has them, in FILE.py:FUNCTION",
            LowerkitWarning,
            stacklevel=1,
        )
    return model


def _find_folder(name: str) -> Path | None:
    """Return the folder of a model that has been loaded. For a name on the hub, that is its snapshot in the cache."""
    from transformers.utils.hub import cached_file

    with suppress(OSError):
        if config := cached_file(name, "config.json", local_files_only=True):
            return Path(config).parent
    return None


def _make_example(name: str, model: Any, max_length: int) -> dict[str, torch.Tensor]:
    import transformers as hf

    config, generator = model.config, torch.Generator().manual_seed(0)
    match model.main_input_name:
        case "input_ids":
            ids = torch.randint(config.vocab_size, (1, min(16, max_length)), generator=generator)
            with suppress(Exception):  # A folder may hold no tokenizer.
                tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
                tokens = tokenizer(_SENTENCE, truncation=True, max_length=max_length, return_tensors="pt")
                if tokens.input_ids.shape[1] > 2 and tokens.input_ids.max() < config.vocab_size:
                    return dict(tokens)
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        case "pixel_values":
            shape = [getattr(config, "num_channels", 3), *_find_image_size(name, config)]
        case "input_features" if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
            shape = [config.num_mel_bins, 2 * config.max_source_positions]
        case "input_values":
            shape = [_SAMPLE_RATE]
        case other:
            raise LowerkitError(
                f"{name} takes {other}, which lowerkit cannot make up. Build the model in FILE.py:FUNCTION"
            )
    return {model.main_input_name: 0.5 * torch.randn(1, *shape, generator=generator)}


def _find_image_size(name: str, config: Any) -> list[int]:
    """Return the height and width that the model's preprocessor gives."""
    from transformers.utils.hub import cached_file

    settings = {}
    with suppress(OSError, ValueError):  # The preprocessors themselves need Pillow or torchvision.
        settings = json.loads(Path(str(cached_file(name, "preprocessor_config.json"))).read_bytes())
    crop = settings.get("crop_size") if settings.get("do_center_crop") else None
    size = crop or settings.get("size") or getattr(config, "image_size", _IMAGE_SIZE)
    if isinstance(size, dict):
        size = [size.get(side) or size.get("shortest_edge", _IMAGE_SIZE) for side in ("height", "width")]
    return [size, size] if isinstance(size, int) else list(size)

"""Gives a bare Hugging Face model, with no task, the example inputs and dynamic dims that suit its kind."""

import math
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from lowerkit.cli.loaded_source import Recipe
from lowerkit.errors import LowerkitError, LowerkitWarning
from lowerkit.settings import Method
from lowerkit.tasks.generation.token_rules import as_list
from lowerkit.tasks.huggingface.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface.language_models.cached_decoder import CachedDecoder
from lowerkit.tasks.huggingface.language_models.causal_lm import causal_lm
from lowerkit.tasks.huggingface.language_models.rope import find_original_context
from lowerkit.tasks.huggingface.positions import count_positions

_MAX_BATCH = 8
_MAX_TOKENS = 512
_MAX_CACHE = 1024
_IMAGE_SIZE = 224
_SAMPLE_RATE = 16_000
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
    checkpoint = Checkpoint(name)
    model = checkpoint.load_model(*_list_classes(checkpoint))
    return replace(_choose_recipe(checkpoint, model, max_length, static=static), folder=checkpoint.folder)


def _list_classes(checkpoint: Checkpoint) -> list[Any]:
    """List the class with the head, and the one without, since many a sentence encoder has no weights for that."""
    return list(filter(None, [checkpoint.architecture, import_transformers().AutoModel]))


def _choose_recipe(checkpoint: Checkpoint, model: Any, max_length: int | None, *, static: bool) -> Recipe:
    name = checkpoint.name
    config = model.config
    positions = count_positions(model)
    limit = int(positions) if math.isfinite(positions) else _MAX_TOKENS
    if model.can_generate() and not config.is_encoder_decoder:
        default = min(limit, find_original_context(model), _MAX_CACHE)
        return Recipe(causal_lm(model, max_length or int(default)))
    if max_length and max_length > positions:
        raise LowerkitError(f"--max-length is {max_length}, and {name} takes at most {limit} tokens")
    config.use_cache = False
    length = Dim("length", max=max_length or min(limit, _MAX_TOKENS))
    example = _make_example(checkpoint, model, length.max)
    if not static and (fixed := _describe_fixed_size(checkpoint, model, example)):
        warnings.warn(f"{name} is lowered for {fixed}", LowerkitWarning, stacklevel=1)
    if model.can_generate():
        return Recipe(_split_encoder_and_decoder(model, example[model.main_input_name], length))
    if static or "input_ids" not in example:
        return Recipe(model, example)
    dims = {1: length, 0: Dim("batch", max=_MAX_BATCH)}
    return Recipe(model, example, dict.fromkeys(example, dims))


def _describe_fixed_size(checkpoint: Checkpoint, model: Any, example: dict[str, torch.Tensor]) -> str | None:
    """Return the size that the program is bound to, with what to do about it, if real inputs come in other sizes."""
    if "input_values" in example:
        clips = f"clips of exactly {_SAMPLE_RATE:,} samples"
        if model.can_generate():
            return clips
        flag = f"--dynamic input_values:1={_SAMPLE_RATE}..{30 * _SAMPLE_RATE}"
        return f"{clips}. For other lengths, add --task auto, or a flag such as {flag}"
    settings = _read_processor_settings(checkpoint) if "pixel_values" in example else {}
    size = settings.get("size")
    # Such a processor keeps an image's shape. Older ones call the longest edge `max_size`.
    if "max_size" in settings or (isinstance(size, dict) and size.get("longest_edge")):
        height, width = example["pixel_values"].shape[-2:]
        return (
            f"pixel_values of exactly {height} by {width} and no pixel_mask, which is not what its processor gives. "
            "For images of any size, add --task auto"
        )
    return None


def _split_encoder_and_decoder(model: Any, main_input: torch.Tensor, length: Dim) -> dict[str, Any]:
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
    methods = {
        "encoder": Method(encoder, example, dynamic_shapes=encoder_shapes),
        "decoder": Method(_NextToken(model).eval(), (start, encoded), dynamic_shapes=decoder_shapes),
    }
    if model.main_input_name != "input_features":
        return methods
    # ExecuTorch's speech runner takes such features. It needs a decoder with a cache, and the tokens that end a text.
    cached = CachedDecoder(model, length.max, encoded, max_source=None)
    ends = as_list(model.generation_config.eos_token_id)
    return {
        **methods,
        "text_decoder": replace(cached.as_method(), inputs=(start, encoded, torch.arange(start.shape[1]))),
        "get_max_context_len": cached.max_length,
        **({"get_eos_ids": ends} if ends else {}),
    }


def _make_example(checkpoint: Checkpoint, model: Any, max_length: int) -> dict[str, torch.Tensor]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    match model.main_input_name:
        case "input_ids":
            ids = torch.randint(config.vocab_size, (1, min(16, max_length)), generator=generator)
            with suppress(Exception):  # A folder may hold no tokenizer.
                tokenizer = checkpoint.load_part("AutoTokenizer", "a tokenizer")
                tokens = tokenizer(_SENTENCE, truncation=True, max_length=max_length, return_tensors="pt")
                if tokens.input_ids.shape[1] > 2 and tokens.input_ids.max() < config.vocab_size:
                    return dict(tokens)
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        case "pixel_values":
            shape = [getattr(config, "num_channels", 3), *_find_image_size(checkpoint, config)]
        case "input_features" if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
            shape = [config.num_mel_bins, 2 * config.max_source_positions]
        case "input_values":
            shape = [_SAMPLE_RATE]
        case other:
            raise LowerkitError(
                f"{checkpoint.name} takes {other}, which lowerkit cannot make up. Build the model in FILE.py:FUNCTION"
            )
    return {model.main_input_name: 0.5 * torch.randn(1, *shape, generator=generator)}


def _read_processor_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Read the file, since the processors themselves need Pillow or torchvision."""
    with suppress(LowerkitError):
        return checkpoint.read_json("preprocessor_config.json") or {}
    return {}


def _find_image_size(checkpoint: Checkpoint, config: Any) -> list[int]:
    """Return the height and width that the model's preprocessor gives."""
    settings = _read_processor_settings(checkpoint)
    crop = settings.get("crop_size") if settings.get("do_center_crop") else None
    size = crop or settings.get("size") or getattr(config, "image_size", _IMAGE_SIZE)
    if isinstance(size, dict):
        size = [size.get(side) or size.get("shortest_edge", _IMAGE_SIZE) for side in ("height", "width")]
    return [size, size] if isinstance(size, int) else list(size)

"""Gives a bare Hugging Face model, with no task, the example inputs and dynamic dims that suit its kind."""

import math
import warnings
from contextlib import suppress
from typing import Any

import torch
from torch.export import Dim

from lowerkit.errors import LowerkitError, LowerkitWarning
from lowerkit.settings import Method
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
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


def load_bare_model(checkpoint: Checkpoint, max_length: int | None, *, static: bool) -> tuple[Any, ...]:
    """Return the model, and any inputs and dynamic shapes. With `static`, a text encoder gets no dynamic dims."""
    # Many a sentence encoder has no weights for the head that it was saved with.
    model = checkpoint.load_model(*filter(None, [checkpoint.architecture, import_transformers().AutoModel]))
    name, config = checkpoint.name, model.config
    positions = count_positions(model)
    limit = int(positions) if math.isfinite(positions) else _MAX_TOKENS
    if model.can_generate() and not config.is_encoder_decoder:
        default = min(limit, find_original_context(model), _MAX_CACHE)
        return (causal_lm(model, max_length or int(default)),)
    if max_length and max_length > positions:
        raise LowerkitError(f"--max-length is {max_length}, and {name} takes at most {limit} tokens")
    config.use_cache = False
    length = Dim("length", max=max_length or min(limit, _MAX_TOKENS))
    example = _make_example(checkpoint, model, length.max)
    if not static and (fixed := _describe_fixed_size(checkpoint, model, example)):
        warnings.warn(f"{name} is lowered for {fixed}", LowerkitWarning, stacklevel=1)
    if model.can_generate():
        return (_split_encoder_and_decoder(model, example[model.main_input_name], length),)
    if static or "input_ids" not in example:
        return model, example
    dims = {1: length, 0: Dim("batch", max=_MAX_BATCH)}
    return model, example, dict.fromkeys(example, dims)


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
    reads_text = model.main_input_name == "input_ids"
    decoder = CachedDecoder(model, length.max, encoded, max_source=length.max if reads_text else None)
    return {
        "encoder": Method(encoder, example, dynamic_shapes={"input_ids": {1: length}} if reads_text else None),
        **decoder.make_methods((start, encoded, torch.arange(start.shape[1]))),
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

"""A transformers causal language model in the form that ExecuTorch's LLM runners call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from lowerkit.errors import LowerkitError
from lowerkit.protocols import QuantizationHints, Script, Scripted
from lowerkit.settings import Method
from lowerkit.tasks.huggingface.language_models.cache_script import ScriptWriter
from lowerkit.tasks.huggingface.language_models.cached_model import CachedModel
from lowerkit.tasks.huggingface.language_models.causal_lm_text import write_text
from lowerkit.tasks.huggingface.positions import count_positions

# The mask has a place for each token of a call and each of the cache, so a long cache gets short calls.
_LONGEST_WHOLE_PROMPT, _SHORT_PROMPT = 2048, 256


class NextToken(Scripted):
    """Adds tokens to the cache, and returns the logits of the next one."""

    def __init__(self, cached: CachedModel, max_prompt: int) -> None:
        super().__init__()
        self.cached, self.max_prompt = cached, max_prompt
        self.training = cached.training

    @property
    def tokens_in_script(self) -> int:
        return self.cached.max_length

    def write_script(self, is_taken: Callable[[tuple[Any, ...]], bool]) -> Script:
        writer = ScriptWriter(self.cached, self.max_prompt, is_taken)
        writer.add_short_text("a short text")
        writer.add_long_text("a long text")
        writer.add_longest_call("the longest prompt")
        return writer.finish(type(self.cached.model).__name__)

    def quantization_hints(self) -> QuantizationHints:
        write = partial(write_text, self.cached.model, self.cached.max_length)
        return QuantizationHints(positions="cache_position", is_language_model=True, write_calibration=write)

    def forward(self, input_ids: torch.Tensor, cache_position: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.cached(input_ids=input_ids, cache_position=cache_position)
        return logits[:, -1]


def causal_lm(model: nn.Module, max_length: int = 1024, *, max_prompt: int | None = None) -> dict[str, Any]:
    """The methods for `lower`: `forward(input_ids, cache_position)`, and the constants that runners read.

    `forward` takes a prompt or one token, adds it to the model's cache, and returns the logits of the next token.

    Args:
        model: Such as `AutoModelForCausalLM` gives. It is not changed.
        max_length: How many tokens the cache holds.
        max_prompt: The most tokens in one call, for which memory is planned. A longer prompt takes several
            calls, and if it is below `max_length`, ExecuTorch's runners make a call for each token of a prompt.
            By default it is `max_length` up to 2,048, and 256 for a longer cache.
    """
    if not (hasattr(model, "can_generate") and model.can_generate()) or model.config.is_encoder_decoder:  # type: ignore[operator,union-attr]
        raise LowerkitError(f"causal_lm takes a model of AutoModelForCausalLM, not {type(model).__name__}")
    limit = min(count_positions(model), 2**31)
    if type(max_length) is not int or not 3 <= max_length <= limit:
        raise LowerkitError(f"max_length must be a whole number from 3 to the model's {limit}, not {max_length!r}")
    if max_prompt is None:
        max_prompt = choose_max_prompt(max_length)
    if type(max_prompt) is not int or not 3 <= max_prompt <= max_length:
        raise LowerkitError(f"max_prompt must be a whole number from 3 to max_length, not {max_prompt!r}")

    length = Dim("length", max=max_prompt)
    step = NextToken(CachedModel(model, max_length, max_prompt), max_prompt)
    example = torch.tensor([[2, 3, 5]]) % step.cached.vocabulary_size, torch.arange(3)
    forward = Method(step, example, dynamic_shapes=({1: length}, {0: length}))
    return {"forward": forward, **list_runner_constants(model, max_length, max_prompt)}


def choose_max_prompt(max_length: int) -> int:
    return max_length if max_length <= _LONGEST_WHOLE_PROMPT else _SHORT_PROMPT


def list_runner_constants(model: Any, max_length: int, max_prompt: int) -> dict[str, Any]:
    """Return the methods from which ExecuTorch's runners learn about a language model."""
    ends = model.generation_config.eos_token_id
    # A runner takes a `get_max_seq_len` below the context's length for a sliding window, and then writes past the end
    # of the cache. With the two equal it stops there, but gives a prompt either whole or token by token.
    constants = {
        "get_max_seq_len": max_length,
        "get_max_context_len": max_length,
        "get_vocab_size": model.config.get_text_config().vocab_size,
        "get_bos_id": model.generation_config.bos_token_id,
        "get_eos_ids": [ends] if isinstance(ends, int) else ends,
        "use_kv_cache": True,
        "enable_dynamic_shape": max_prompt == max_length,
    }
    return {name: value for name, value in constants.items() if value is not None}

"""Text that a language model writes itself, on which it is calibrated and judged if the user gives none.

It is sampled from the model's whole distribution, so it is as varied as what the model was trained on. No tokenizer is
needed.
"""

import math
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from lowerkit.errors import LowerkitError, summary
from lowerkit.files import tensor_cache
from lowerkit.ir.weights import content_key
from lowerkit.logs import show_progress
from lowerkit.model_state.restore import restored_after_calls
from lowerkit.tasks.checkpoint import import_transformers

# The texts are written side by side. Longer ones would take more steps, and more of them at once more memory.
_LONGEST_TEXT, _MOST_TEXTS_AT_ONCE = 128, 48
# However few tokens are asked for, they come from at least this number of texts.
_FEWEST_TEXTS = 8
# A method that takes few tokens in a call gets fewer texts, since each call takes a while however short it is.
_MOST_CALLS = 128


def write_text(
    model: Any, max_length: int, is_taken: Callable[[tuple[Any, ...]], bool], tokens: int, seed: int
) -> list[tuple[Any, ...]]:
    """Return the calls for some texts, or none if the method takes no usual call. A seed always gives the same."""
    length = min(_LONGEST_TEXT, tokens // _FEWEST_TEXTS, max_length)
    # A method with enumerated sizes may take only calls that are longer than that.
    by_fit = [*range(length, 0, -1), *range(length + 1, max_length + 1)]
    per_call = next((one for one in by_fit if is_taken((torch.zeros(1, one, dtype=torch.int64), torch.arange(one)))), 0)
    if not per_call:
        return []
    calls_per_text = max(length // per_call, 1)
    length = calls_per_text * per_call
    count = min(math.ceil(tokens / length), _MOST_CALLS // calls_per_text)
    try:
        with restored_after_calls([model]):
            texts = _provide_texts(model, count, length, seed)
    except Exception as error:
        raise LowerkitError(
            f"{type(model).__name__} cannot write text to be calibrated on: {summary(error)}"
        ) from error
    return [(text[None, places], places) for text in texts for places in torch.arange(length).split(per_call)]


def _provide_texts(model: Any, count: int, length: int, seed: int) -> Tensor:
    """Return the texts. Those of a large model are kept in the user's cache."""
    if not tensor_cache.is_used_for(sum(weight.numel() for weight in model.parameters())):
        return _sample_in_rounds(model, count, length, seed)
    weights = [(name, weight.dtype, content_key(weight)) for name, weight in model.named_parameters()]
    special = [getattr(model.generation_config, f"{name}_token_id") for name in ("bos", "eos", "pad")]
    key = tensor_cache.make_key(type(model), model.config.to_json_string(), special, weights, count, length, seed)
    texts: Tensor | None = tensor_cache.read(key)
    if texts is None:
        tensor_cache.write(key, texts := _sample_in_rounds(model, count, length, seed))
    return texts


def _sample_in_rounds(model: Any, count: int, length: int, seed: int) -> Tensor:
    generator, rounds = torch.Generator().manual_seed(seed), math.ceil(count / _MOST_TEXTS_AT_ONCE)
    return torch.cat([_sample(model, len(part), length, generator) for part in torch.arange(count).chunk(rounds)])


def _sample(model: Any, count: int, length: int, generator: torch.Generator) -> Tensor:
    """Return `count` texts, each of which starts at a random token."""
    vocabulary = model.config.get_text_config().vocab_size
    starts = torch.randint(vocabulary, (count, 2), generator=generator)
    # Some tokenizers start each text with a special token, and others do not. A model treats its first token apart.
    if (beginning := model.generation_config.bos_token_id) is not None and beginning < vocabulary:
        starts[::2, 0] = beginning
    if length <= starts.shape[1]:
        return starts[:, :length]

    # A checkpoint's other settings would steer the text or end it early, and some need a tokenizer.
    special = {name: getattr(model.generation_config, name) for name in ("eos_token_id", "pad_token_id")}
    with (
        patch.object(model, "generation_config", import_transformers().GenerationConfig(**special)),
        show_progress(None, "Writing text", "token", length - starts.shape[1]) as bar,
    ):

        def choose(_ids: Tensor, scores: Tensor) -> Tensor:
            """Sample here, and leave one choice to the greedy search, which could not be given a generator."""
            bar.update()
            shares = scores.float().softmax(-1).cumsum(-1)
            chosen = torch.searchsorted(shares, torch.rand(count, 1, generator=generator) * shares[:, -1:])
            return torch.full_like(scores, -math.inf).scatter_(1, chosen.clamp(max=scores.shape[1] - 1), 0)

        texts: Tensor = model.generate(
            starts,
            attention_mask=torch.ones_like(starts),
            logits_processor=[choose],
            max_new_tokens=length - starts.shape[1],
            min_new_tokens=length - starts.shape[1],
            use_cache=True,
        )
    return texts

"""Sorts the fields of a checkpoint's `GenerationConfig` into those that are followed, needless and refused."""

import warnings
from collections.abc import Collection
from typing import Any

from lowerkit.errors import LowerkitError, LowerkitWarning
from lowerkit.tasks.checkpoint import import_transformers
from lowerkit.tasks.generation.settings import SETTINGS

_DEFAULT_NEW_TOKENS = 256
# transformers samples from this number of the likeliest tokens, unless the checkpoint says otherwise.
_DEFAULT_TOP_K = 50
# These say how transformers gets to a text, or what it returns beside it. The text is the same without them.
_NEEDLESS = (
    # Speculative decoding.
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_ensemble_weight", "assistant_lookbehind"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "target_lookbehind"),
    *("max_matching_ngram_size", "prompt_lookup_num_tokens", "speculation_type", "use_mtp"),
    # The cache, memory and compilation.
    *("cache_config", "cache_implementation", "max_cache_len", "use_cache", "low_memory", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config"),
    # Further results.
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores", "return_dict_in_generate"),
)
# Each of these is refused unless it has the value that switches it off. The words say what it asks for.
_REFUSED = {
    "constraints": (None, "constrained beam search"),
    "diversity_penalty": (0, "beam search in groups"),
    "dola_layers": (None, "decoding by contrasting layers"),
    "force_words_ids": (None, "constrained beam search"),
    "guidance_scale": (1, "classifier-free guidance"),
    "num_beam_groups": (1, "beam search in groups"),
    "num_return_sequences": (1, "several texts for one prompt"),
    "penalty_alpha": (0, "contrastive search"),
    "token_healing": (False, "token healing"),
    "watermarking_config": (None, "a watermark"),
}
# A pipeline writes one text at a time, so it pads none.
_PASSED_OVER = ("pad_token_id", "transformers_version")


def take_settings(config: Any, left: Collection[str] = ()) -> dict[str, Any]:
    """Return the settings to store, and clear those of `config` that would disturb a comparison with `generate`.

    `left` are the names of the settings that the task sees to itself.
    """
    given = {name: value for name, value in vars(config).items() if value is not None and not name.startswith("_")}
    for name in sorted(given.keys() - {*SETTINGS, *_NEEDLESS, *_PASSED_OVER, *left}):
        _refuse_if_on(name, given[name])
    settings = {name: given[name] for name in SETTINGS if name in given and name not in left}
    if isinstance(biases := settings.get("sequence_bias"), dict):
        settings["sequence_bias"] = list(biases.items())
    for name in {*_NEEDLESS, "max_time", "stop_strings"} & given.keys():
        setattr(config, name, None)
    length = {} if "max_length" in settings else {"max_new_tokens": _DEFAULT_NEW_TOKENS}
    return {**length, "top_k": _DEFAULT_TOP_K, **settings}


def _refuse_if_on(name: str, value: Any) -> None:
    if name not in vars(import_transformers().GenerationConfig()):
        message = f"the checkpoint has the generation setting {name}, which neither transformers nor lowerkit reads"
        warnings.warn(message, LowerkitWarning, stacklevel=1)
        return
    off, what = _REFUSED.get(name, (None, "something of a newer transformers"))
    if value != off:
        raise LowerkitError(
            f"the checkpoint's generation setting {name} asks for {what}, which lowerkit cannot do. To go without, "
            f"take {name} out of generation_config.json in a copy of the checkpoint, and lower that folder"
        )

"""What the tasks that write token by token have in common."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lowerkit.errors import LowerkitWarning
from lowerkit.pipelines.text import UNFINISHED
from lowerkit.pipelines.token_rules import SETTINGS, as_list
from lowerkit.pte.stored_task import GENERATION_CONFIG
from lowerkit.recipes.cached_decoder import CachedDecoder
from lowerkit.recipes.tasks.transcripts import TEXT_MEASURE, compare_texts, is_near_tie
from lowerkit.task import Call, Difference, Task

# So many tokens are written to verify the result, and to calibrate.
TOKENS_TO_VERIFY, TOKENS_TO_CALIBRATE = 16, 48
_DEFAULT_NEW_TOKENS = 256
# These settings change what a greedy search gives, and no pipeline follows them.
_NOT_FOLLOWED = ("exponential_decay_length_penalty", "guidance_scale", "sequence_bias", "stop_strings")


class Generation(Task):
    # Once one token differs, so does all that follows. So with fewer bits, the logits' KL divergence tells more.
    measure = TEXT_MEASURE

    _model: Any
    _tokenizer: Any

    def _store_generation_config(self, **defaults: Any) -> dict[str, bytes]:
        """Return the file with the settings that a pipeline follows, and take any others away from the model."""
        config = self._model.generation_config
        for name in _NOT_FOLLOWED:
            if getattr(config, name, None):
                warnings.warn(f"the model's generation setting {name} is not followed", LowerkitWarning, stacklevel=1)
                setattr(config, name, None)
        settings = {name: value for name in SETTINGS if (value := getattr(config, name, None)) is not None}
        return {GENERATION_CONFIG: json.dumps({"max_new_tokens": _DEFAULT_NEW_TOKENS, **defaults, **settings}).encode()}

    def _describe_decoder(self, decoder: CachedDecoder) -> dict[str, Any]:
        per_call = decoder.max_tokens_per_call
        return {"decoder": "text_decoder", "cache_length": decoder.max_length, "max_tokens_per_call": per_call}

    def _make_decoder_methods(self, decoder: CachedDecoder) -> dict[str, Any]:
        """Return the decoder of an encoder-decoder, and the constants that its caller needs."""
        methods = {"text_decoder": decoder.as_method(), "get_max_context_len": decoder.max_length}
        ends = as_list(self._model.generation_config.eos_token_id)
        return {**methods, "get_eos_ids": ends} if ends else methods

    def _compare_with_generate(self, got: str, inputs: Mapping[str, Any], count: int) -> Difference:
        """Have transformers write so many tokens greedily, and compare the texts up to the first near tie."""
        steps: list[Tensor] = []

        def watch(_ids: Tensor, scores: Tensor) -> Tensor:
            steps.append(scores[0].clone())
            return scores

        options = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": False}
        self._model.generate(**inputs, **options, max_new_tokens=count, logits_processor=[watch])
        certain = next((place for place, scores in enumerate(steps) if is_near_tie(scores)), len(steps))
        ids = [int(scores.argmax()) for scores in steps[:certain]]
        wanted = self._tokenizer.decode(ids, skip_special_tokens=True).strip()
        if certain < len(steps):  # What follows the tie may also change the last word before it.
            wanted = wanted.rstrip(UNFINISHED).rpartition(" ")[0]
            got = got.strip()[: len(wanted)]
        return compare_texts(got, wanted)

    def join_calls(self, method: str, calls: list[Call]) -> list[Call]:
        """Give the decoder a text's tokens together, which calibrates it as well as one by one and much sooner."""
        if method != self.stored.settings["decoder"]:
            return calls
        ids, positions = torch.cat([call[0] for call in calls], dim=1), torch.cat([call[-1] for call in calls])
        size, context = self.stored.settings["max_tokens_per_call"], calls[0][1:-1]
        pieces = zip(ids.split(size, dim=1), positions.split(size), strict=True)
        return [(some_ids, *context, places) for some_ids, places in pieces]

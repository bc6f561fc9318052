"""What the tasks that write token by token have in common."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from lowerkit.tasks.generation.chat import is_unfinished
from lowerkit.tasks.generation.messages import read_messages
from lowerkit.tasks.huggingface.generation_config import take_settings
from lowerkit.tasks.huggingface.language_models.cached_decoder import CachedDecoder
from lowerkit.tasks.huggingface.transcripts import TEXT_MEASURE, compare_texts, is_near_tie
from lowerkit.tasks.media.text import UNFINISHED
from lowerkit.tasks.plan import Call
from lowerkit.tasks.recipe import Difference, Recipe
from lowerkit.tasks.stored import GENERATION_CONFIG

# So many tokens are written to verify the result, and to calibrate.
TOKENS_TO_VERIFY, TOKENS_TO_CALIBRATE = 16, 48


class Generation(Recipe):
    # Once one token differs, so does all that follows. So with fewer bits, the logits' KL divergence tells more.
    measure = TEXT_MEASURE
    # The task sees to these settings of generation itself.
    own_settings: ClassVar[tuple[str, ...]] = ()

    _model: Any
    _tokenizer: Any

    def _store_generation_config(self) -> dict[str, bytes]:
        """Return the file with the settings that a pipeline follows. One that it cannot follow is refused."""
        settings = take_settings(self._model.generation_config, self.own_settings)
        return {GENERATION_CONFIG: json.dumps(settings).encode()}

    def _describe_decoder(self, decoder: CachedDecoder) -> dict[str, Any]:
        return {
            "decoder": "text_decoder",
            "cache_length": decoder.max_length,
            "max_tokens_per_call": decoder.max_tokens_per_call,
            "cache_can_go_back": decoder.cached.can_go_back,
        }

    def _apply_chat_template(self, given: Any) -> list[int]:
        """Return the prompt that transformers makes of these messages."""
        messages = read_messages(given)
        continues = is_unfinished(messages)
        options = {"add_generation_prompt": not continues, "continue_final_message": continues}
        return self._tokenizer.apply_chat_template(messages, **options, return_dict=False)

    def _compare_with_generate(self, got: str, inputs: Mapping[str, Any], count: int) -> Difference:
        """Have transformers write so many tokens greedily, and compare the texts up to the first near tie."""
        steps: list[Tensor] = []

        def watch(_ids: Tensor, scores: Tensor) -> Tensor:
            steps.append(scores[0].clone())
            return scores

        options: dict[str, Any] = {"do_sample": False, "num_beams": 1, "use_cache": False}
        if stop_strings := self.stored.read_json(GENERATION_CONFIG).get("stop_strings"):
            options |= {"stop_strings": stop_strings, "tokenizer": self._tokenizer}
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
        texts: list[list[Call]] = []
        following = None
        for call in calls:
            positions = call[-1].tolist()
            if positions[0] != following:
                texts.append([])
            texts[-1].append(call)
            following = positions[-1] + 1
        return [call for text in texts for call in _join(text, self.stored.settings["max_tokens_per_call"])]


def _join(calls: list[Call], size: int) -> Iterator[Call]:
    ids, positions = torch.cat([call[0] for call in calls], dim=1), torch.cat([call[-1] for call in calls])
    for some_ids, places in zip(ids.split(size, dim=1), positions.split(size), strict=True):
        yield (some_ids, *calls[0][1:-1], places)

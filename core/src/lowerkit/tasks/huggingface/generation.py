"""What the tasks that write token by token have in common."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from lowerkit.tasks.generation.chat import is_unfinished
from lowerkit.tasks.generation.messages import read_messages
from lowerkit.tasks.huggingface import transcripts
from lowerkit.tasks.huggingface.generation_config import take_settings
from lowerkit.tasks.huggingface.language_models.cached_decoder import CachedDecoder
from lowerkit.tasks.huggingface.language_models.embedding_decoder import EmbeddingDecoder
from lowerkit.tasks.media.text import UNFINISHED
from lowerkit.tasks.plan import Call
from lowerkit.tasks.recipe import Difference, Recipe
from lowerkit.tasks.stored import GENERATION_CONFIG

# The number of tokens that are written to verify the result.
TOKENS_TO_VERIFY = 16
# The number of tokens that an encoder-decoder writes for each calibration input.
TOKENS_TO_CALIBRATE = 48


@dataclass(frozen=True)
class Written:
    """The start of the greedy text that a program writes, with the arguments for which `generate` writes the same."""

    tokens: Sequence[int]
    text: str
    arguments: Mapping[str, Any]


class Generation(Recipe):
    """With fewer bits, a program often picks a token that is nearly as likely, and then all that follows differs.

    So transformers judges each of its tokens after the program's own tokens before it, which is teacher forcing.
    """

    measure, lossy_measure = transcripts.TEXT_MEASURE, "share of the tokens that transformers finds unlikely"
    lossy_bound, is_any_loss_noticed = 0.25, True
    # The task sees to these settings of generation itself.
    own_settings: ClassVar[tuple[str, ...]] = ()

    _model: Any
    _tokenizer: Any

    def _store_generation_config(self) -> dict[str, bytes]:
        """Return the file with the settings that a pipeline follows. One that it cannot follow is refused."""
        settings = take_settings(self._model.generation_config, self.own_settings)
        return {GENERATION_CONFIG: json.dumps(settings).encode()}

    def _describe_decoder(self, decoder: CachedDecoder | EmbeddingDecoder) -> dict[str, Any]:
        return {
            "decoder": "text_decoder",
            "cache_length": decoder.max_length,
            "max_tokens_per_call": decoder.max_tokens_per_call,
            "cache_can_go_back": decoder.cached.can_go_back,
            "longest_step_back": decoder.cached.longest_step_back,
        }

    def _apply_chat_template(self, given: Any) -> list[int]:
        """Return the prompt that transformers makes of these messages."""
        messages = read_messages(given)
        continues = is_unfinished(messages)
        options = {"add_generation_prompt": not continues, "continue_final_message": continues}
        return self._tokenizer.apply_chat_template(messages, **options, return_dict=False)

    @abstractmethod
    def _write(self, handler: Any, given: Any) -> Written:
        """Have the program write up to `TOKENS_TO_VERIFY` tokens."""

    def compare(self, handler: Any, given: Any) -> Difference:
        """Compare the greedy texts up to the first near tie."""
        written = self._write(handler, given)
        got, steps = written.text, self._generate(written.arguments)
        certain = next((place for place, scores in enumerate(steps) if transcripts.is_near_tie(scores)), len(steps))
        wanted = self._decode_best(steps[:certain])
        if certain < len(steps):  # What follows the tie may also change the last word before it.
            wanted = wanted.rstrip(UNFINISHED).rpartition(" ")[0]
            got = got.strip()[: len(wanted)]
        return transcripts.compare_texts(got, wanted)

    def compare_lossy(self, handler: Any, given: Any) -> Difference:
        written = self._write(handler, given)
        steps = self._generate(written.arguments, written.tokens)[: len(written.tokens)]
        if not (unlikely := transcripts.is_unlikely(torch.stack(steps), written.tokens[: len(steps)])).any():
            return Difference(0, 0)
        own = self._generate(written.arguments)
        # A text that ends where that is unlikely lacks the rest of what transformers writes.
        missing = max(len(own) - len(steps), 0) if unlikely[-1] else 0
        share = (int(unlikely.sum()) + missing) / max(len(steps) + missing, transcripts.FEWEST_TOKENS)
        return transcripts.quote_texts(share, written.text, self._decode_best(own))

    def _generate(self, arguments: Mapping[str, Any], forced: Sequence[int] = ()) -> list[Tensor]:
        """Have transformers write greedily, or write the forced tokens, and return its scores at each step."""
        steps: list[Tensor] = []

        def watch(_ids: Tensor, scores: Tensor) -> Tensor:
            steps.append(scores[0].clone())
            if len(steps) <= len(forced):
                scores = torch.full_like(scores, -torch.inf)
                scores[:, forced[len(steps) - 1]] = 0
            return scores

        options: dict[str, Any] = {"do_sample": False, "num_beams": 1, "use_cache": False}
        if stop_strings := self.stored.read_json(GENERATION_CONFIG).get("stop_strings"):
            options |= {"stop_strings": stop_strings, "tokenizer": self._tokenizer}
        self._model.generate(**options | dict(arguments), logits_processor=[watch])
        return steps

    def _decode_best(self, steps: Sequence[Tensor]) -> str:
        return self._tokenizer.decode([int(scores.argmax()) for scores in steps], skip_special_tokens=True).strip()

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
    """No call is split, since the tokens of an image may have to stay together."""
    groups: list[list[Call]] = []
    for call in calls:
        if not groups or sum(len(one[-1]) for one in [*groups[-1], call]) > size:
            groups.append([])
        groups[-1].append(call)
    for group in groups:
        yield torch.cat([call[0] for call in group], dim=1), *group[0][1:-1], torch.cat([call[-1] for call in group])

"""The pipelines that write text: a language model goes on from its prompt, and an encoder-decoder answers a source."""

import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from lowerkit.errors import LowerkitError, LowerkitWarning
from lowerkit.pipelines.chat import ChatTemplate, Message, read_messages
from lowerkit.pipelines.decoding import Decoder, Sampler
from lowerkit.pipelines.handler import Methods, Writer
from lowerkit.pipelines.options import read_count
from lowerkit.pipelines.text import Tokenizer, read_text, warn_of_cut
from lowerkit.pipelines.token_rules import as_list
from lowerkit.pte.stored_task import StoredTask

# A prompt that must be cut leaves up to this share of the cache for the answer.
_ROOM_FOR_AN_ANSWER = 0.25


class _Generator(Writer):
    medium = "text"

    def __init__(self, stored: StoredTask, methods: Methods, decoder: str) -> None:
        super().__init__(stored, methods)
        self._tokenizer, self._template = Tokenizer(stored), ChatTemplate(stored)
        self._decoder = Decoder(stored, methods, decoder)

    def stream(
        self,
        given: Any,
        /,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        if max_new_tokens is None:
            max_new_tokens = self._decoder.config["max_new_tokens"]
        count, sampler = read_count("max_new_tokens", max_new_tokens, least=0), Sampler(temperature, top_p, seed)
        return self._tokenizer.decode_in_pieces(self._generate(given, count, sampler))

    @abstractmethod
    def _generate(self, given: Any, max_new_tokens: int, sampler: Sampler) -> Iterator[int]: ...

    def _encode(self, given: Any) -> Any:
        if isinstance(given, str):
            return self._tokenizer.encode(read_text(given))
        # A template writes the special tokens itself.
        return self._tokenizer.encode(self._template.render(read_messages(given)), adds_special_tokens=False)


class TextToText(_Generator):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods, "text_decoder")

    def _generate(self, given: Any, max_new_tokens: int, sampler: Sampler) -> Iterator[int]:
        source = self._encode(given)
        encoded = self.methods["encoder"](*self._tokenizer.make_inputs([source]))
        start = [self._decoder.config["decoder_start_token_id"]]
        return self._decoder.generate(start, max_new_tokens, sampler, encoded, source.ids)


class TextGenerator(_Generator):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods, "forward")

    def _generate(self, given: Any, max_new_tokens: int, sampler: Sampler) -> Iterator[int]:
        return self._decoder.generate(self.make_prompt(given, max_new_tokens), max_new_tokens, sampler)

    def make_prompt(self, given: Any, max_new_tokens: int) -> list[int]:
        """Return at least one token, and fewer than the cache holds."""
        prompt, capacity = self._encode(given).ids or self._make_empty_prompt(), self._decoder.capacity
        if len(prompt) < capacity:
            return prompt
        room = max(min(max_new_tokens, int(_ROOM_FOR_AN_ANSWER * capacity)), 1)
        return self._shorten(given, prompt, capacity - room)

    def _make_empty_prompt(self) -> list[int]:
        config = self._decoder.config
        if starts := as_list(config.get("bos_token_id")) or as_list(config.get("eos_token_id")):
            return starts[:1]
        raise LowerkitError("the prompt is empty, and the model has no token with which a text starts")

    def _shorten(self, given: Any, prompt: list[int], limit: int) -> list[int]:
        """Leave out a conversation's oldest turns, or else the prompt's start, since the answer follows its end."""
        for messages in () if isinstance(given, str) else _list_shorter_conversations(read_messages(given)):
            prompt = self._encode(messages).ids
            if len(prompt) <= limit:
                full = f"the conversation fills the cache of {self._decoder.capacity} tokens"
                warnings.warn(f"{full}, so its oldest turns were left out", LowerkitWarning, stacklevel=1)
                return prompt
        warn_of_cut("the prompt", self._decoder.capacity - 1, "end")
        # Many a model needs its first token, if that is the one with which all its texts start.
        start = prompt[:1] if prompt[0] == self._decoder.config.get("bos_token_id") else []
        return start + prompt[len(prompt) - limit + len(start) :]


def _list_shorter_conversations(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Yield the system's message with ever fewer turns, each time starting with one of the user's."""
    system = [message for message in messages[:1] if message["role"] == "system"]
    for start in range(len(system) + 1, len(messages)):
        if messages[start]["role"] == "user":
            yield [*system, *messages[start:]]

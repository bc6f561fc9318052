"""What the pipelines share that write text from a prompt: the options of a call, and the stream of its result."""

import math
from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.chat import LISTS, ChatTemplate
from lowerkit.tasks.generation.decoding import Decoder
from lowerkit.tasks.generation.messages import Conversation, read_messages
from lowerkit.tasks.generation.sampling import Sampler
from lowerkit.tasks.generation.settings import OPTIONS, choose_settings
from lowerkit.tasks.generation.streams import FinishReason, GeneratedText, Stream
from lowerkit.tasks.handler import Methods, Writer
from lowerkit.tasks.media.text import Tokenizer
from lowerkit.tasks.media.warning import warn_each_time
from lowerkit.tasks.stored import StoredTask

_LANGUAGE_OPTIONS = ("language", "source_language")


@dataclass(frozen=True)
class CallOptions:
    """The options of one call.

    Attributes:
        settings: The file's settings of generation, with those that the call gives in their place.
        sampler: It is None for beam search.
        has_own_limit: The call gives `max_new_tokens`.
        for_template: The options that go to the chat template.
        languages: The options of a translator.
    """

    settings: Mapping[str, Any]
    sampler: Sampler | None
    has_own_limit: bool
    for_template: Mapping[str, Any]
    languages: Mapping[str, Any]


@dataclass(frozen=True)
class Prompt:
    """The tokens that the model reads.

    Attributes:
        is_whole: They are those of the input, with none left out or added.
        is_continued: The new text joins on to theirs, and is not a message of its own.
    """

    ids: list[int]
    is_whole: bool = True
    is_continued: bool = False


class PromptedWriter(Writer):
    """A language model goes on from its prompt, and an encoder-decoder answers it."""

    def __init__(self, stored: StoredTask, methods: Methods, decoder: str) -> None:
        super().__init__(stored, methods)
        self._tokenizer = Tokenizer(stored)
        self._template = ChatTemplate(stored, self._tokenizer)
        self._decoder = Decoder(stored, methods, decoder, self._tokenizer)

    def run(self, given: Any, /, **options: Any) -> GeneratedText:
        pieces = self.stream(given, **options)
        text = GeneratedText("".join(pieces))
        text.finish_reason = pieces.finish_reason
        return text

    def stream(self, given: Any, /, **options: Any) -> Stream[str]:
        request = self._read_options(options)
        if request.for_template and isinstance(given, str):
            name = next(iter(request.for_template))
            raise LowerkitError(f"{name} is for the chat template, so give a list of messages and not a text")
        prompt = self._make_prompt(given, request)
        return Stream(self._decode(self._generate(prompt, request), prompt, request))

    def write_briefly(self, given: Any, max_new_tokens: int) -> tuple[Prompt, list[int], str]:
        """Return the prompt and the start of the greedy text, also as tokens, for calibration and verification."""
        settings = {**self._decoder.config, "max_new_tokens": max_new_tokens, "max_time": math.inf}
        request = CallOptions(settings, Sampler(), has_own_limit=True, for_template={}, languages={})
        prompt = self._make_prompt(given, request)
        tokens = list(self._generate(prompt, request))
        return prompt, tokens, self._tokenizer.decode(tokens)

    @abstractmethod
    def _make_prompt(self, given: Any, request: CallOptions) -> Prompt: ...

    @abstractmethod
    def _generate(self, prompt: Prompt, request: CallOptions) -> Stream[int]: ...

    def _read_options(self, given: Mapping[str, Any]) -> CallOptions:
        options = {name: value for name, value in given.items() if value is not None}
        options = {name: value for name, value in options.items() if name not in LISTS or value not in ([], ())}
        own = {name: options.pop(name) for name in OPTIONS if name in options}
        translating = _LANGUAGE_OPTIONS if "languages" in self.stored.settings else ()
        languages = {name: options.pop(name) for name in translating if name in options}
        for name in options:
            if name not in (chatting := self._template.list_options()):
                why = ", since the model has no chat template that reads them" if name in LISTS else ""
                known = ", ".join([*OPTIONS, *translating, *chatting])
                raise LowerkitError(f"{self.stored.name} has no option {name}{why}. Its options: {known}")
        settings, sampler = choose_settings(self._decoder.config, own)
        searches = settings.get("num_beams", 1) > 1
        return CallOptions(settings, None if searches else sampler, "max_new_tokens" in own, options, languages)

    def _read_conversation(self, given: Any, request: CallOptions) -> tuple[Conversation, bool]:
        """Return the conversation, and whether its last message is to be continued."""
        messages, options = read_messages(given), request.for_template
        conversation = Conversation(messages, lambda kept: self._template.encode(kept, options))
        return conversation, self._template.continues(messages, options)

    def _count_new_tokens(self, start: Sequence[int], settings: Mapping[str, Any]) -> int:
        if "max_new_tokens" in settings:
            return int(settings["max_new_tokens"])
        if len(start) >= settings["max_length"]:
            raise LowerkitError(
                f"the prompt has {len(start)} tokens, and the checkpoint's max_length allows {settings['max_length']} "
                "with the answer. Give max_new_tokens"
            )
        return int(settings["max_length"]) - len(start)

    def _decode(
        self, tokens: Stream[int], prompt: Prompt, request: CallOptions
    ) -> Generator[str, None, FinishReason | None]:
        before, skips = prompt.ids if prompt.is_continued else [], request.settings.get("skip_special_tokens", True)
        yield from self._tokenizer.decode_in_pieces(tokens, before, skips_special_tokens=skips)
        if cause := self._explain_cut(tokens.finish_reason, request):
            warn_each_time(f"the text was cut short, {cause}")
        return tokens.finish_reason

    def _explain_cut(self, reason: FinishReason | None, request: CallOptions) -> str | None:
        """Return why a text is not whole, unless it is whole or has just the length that was asked for."""
        if reason == "cache_full":
            return (
                f"since the cache of {self._decoder.capacity} tokens is full. For more, lower the model with a larger "
                "max_length"
            )
        if reason == "time":
            return f"after the {request.settings['max_time']:g} seconds of max_time"
        if reason == "length" and not request.has_own_limit:
            name = "max_new_tokens" if "max_new_tokens" in request.settings else "max_length"
            return f"at the default {name} of {request.settings[name]} tokens. For more, give max_new_tokens"
        return None


def keep_turns(conversation: Conversation, turns: int, space: str) -> list[int]:
    """Return the prompt of this number of last turns, or of one at least. Tell of those that are left out."""
    turns = max(turns, 1)
    ids = conversation.encode(turns)
    if left_out := conversation.turns - turns:
        warn_each_time(
            f"the conversation does not fit {space}, so its oldest turns were left out: {left_out} of "
            f"{conversation.turns}"
        )
    return ids

"""The pipelines that write text: a language model goes on from its prompt, and an encoder-decoder answers a source."""

import math
from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerkit.errors import LowerkitError, one_of
from lowerkit.tasks.generation.chat import LISTS, ChatTemplate
from lowerkit.tasks.generation.decoding import Decoder
from lowerkit.tasks.generation.messages import Conversation, read_messages
from lowerkit.tasks.generation.sampling import Sampler
from lowerkit.tasks.generation.settings import OPTIONS, choose_settings
from lowerkit.tasks.generation.streams import FinishReason, GeneratedText, Stream
from lowerkit.tasks.generation.token_rules import as_list
from lowerkit.tasks.handler import Methods, Writer
from lowerkit.tasks.media.text import Tokenizer, read_text, warn_of_cut
from lowerkit.tasks.media.warning import warn_each_time
from lowerkit.tasks.stored import StoredTask

# Old turns are left out until the answer has up to this share of the cache, unless the call asks for more.
_ROOM_FROM_OLD_TURNS = 0.5
# A prompt that must be cut leaves up to this share of the cache for the answer.
_ROOM_FROM_A_CUT = 0.25
_LANGUAGE_OPTIONS = ("language", "source_language")


@dataclass(frozen=True)
class Request:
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


class _Generator(Writer):
    medium = "text"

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

    def write_briefly(self, given: Any, max_new_tokens: int) -> tuple[Prompt, str]:
        """Return the prompt and the start of the greedy text, for calibration and verification."""
        settings = {**self._decoder.config, "max_new_tokens": max_new_tokens, "max_time": math.inf}
        request = Request(settings, Sampler(), has_own_limit=True, for_template={}, languages={})
        prompt = self._make_prompt(given, request)
        return prompt, self._tokenizer.decode(list(self._generate(prompt, request)))

    @abstractmethod
    def _make_prompt(self, given: Any, request: Request) -> Prompt: ...

    @abstractmethod
    def _generate(self, prompt: Prompt, request: Request) -> Stream[int]: ...

    def _read_options(self, given: Mapping[str, Any]) -> Request:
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
        return Request(settings, None if searches else sampler, "max_new_tokens" in own, options, languages)

    def _read_conversation(self, given: Any, request: Request) -> tuple[Conversation, bool]:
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
        self, tokens: Stream[int], prompt: Prompt, request: Request
    ) -> Generator[str, None, FinishReason | None]:
        before, skips = prompt.ids if prompt.is_continued else [], request.settings.get("skip_special_tokens", True)
        yield from self._tokenizer.decode_in_pieces(tokens, before, skips_special_tokens=skips)
        if cause := self._explain_cut(tokens.finish_reason, request):
            warn_each_time(f"the text was cut short, {cause}")
        return tokens.finish_reason

    def _explain_cut(self, reason: FinishReason | None, request: Request) -> str | None:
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


class TextToText(_Generator):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods, "text_decoder")

    def stream(self, given: Any, /, **options: Any) -> Stream[str]:
        pieces = super().stream(given, **options)
        if options.get("language") is None and self._lacks_a_language():
            warn_each_time(f"{self.stored.model} names no language to write, so it may write any. Give language=")
        return pieces

    def _lacks_a_language(self) -> bool:
        settings, config = self.stored.settings, self._decoder.config
        if "languages" not in settings:
            return False
        return config.get(settings["language_setting"]) not in settings["languages"].values()

    def _make_prompt(self, given: Any, request: Request) -> Prompt:
        if not isinstance(given, str):
            return self._fit_conversation(given, request)
        source, settings = self._tokenizer.encode(read_text(given)), self.stored.settings
        ids = source.ids
        if "source_language" in request.languages:
            language = self._find_language(request, "source_language")
            # The tokenizer has added the token of its own language, before the text or after it.
            known, pairs = settings["languages"].values(), zip(ids, source.special_tokens_mask, strict=True)
            ids = [language if is_added and token in known else token for token, is_added in pairs]
        return Prompt(ids or [settings["pad_token_id"]])  # Some tokenizers give no token at all for an empty text.

    def _fit_conversation(self, given: Any, request: Request) -> Prompt:
        conversation, limit = self._read_conversation(given, request)[0], self.stored.settings["max_length"]
        turns = conversation.count_turns_within(limit)
        ids = _keep_turns(conversation, turns, f"the {limit} tokens of a source")
        if len(ids) > limit:
            warn_of_cut("the prompt", limit, "end")
        return Prompt(ids[-limit:] or [self.stored.settings["pad_token_id"]], is_whole=turns == conversation.turns)

    def _generate(self, prompt: Prompt, request: Request) -> Stream[int]:
        settings = dict(request.settings)
        if "language" in request.languages:
            settings[self.stored.settings["language_setting"]] = self._find_language(request, "language")
        start = [settings["decoder_start_token_id"]]
        count, encoded = self._count_new_tokens(start, settings), self.methods["encoder"](torch.tensor([prompt.ids]))
        return self._decoder.generate(start, count, request.sampler, encoded, prompt.ids, settings)

    def _find_language(self, request: Request, option: str) -> int:
        languages: Mapping[str, int] = self.stored.settings["languages"]
        return languages[one_of(option, request.languages[option], languages)]


class TextGenerator(_Generator):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods, "forward")

    def _generate(self, prompt: Prompt, request: Request) -> Stream[int]:
        count = self._count_new_tokens(prompt.ids, request.settings)
        return self._decoder.generate(prompt.ids, count, request.sampler, None, prompt.ids, request.settings)

    def _make_prompt(self, given: Any, request: Request) -> Prompt:
        """Return at least one token, and fewer than the cache holds."""
        prompt = self._fit_text(given, request) if isinstance(given, str) else self._fit_conversation(given, request)
        return prompt if prompt.ids else Prompt(self._make_empty_prompt(), is_whole=False)

    def _fit_text(self, given: str, request: Request) -> Prompt:
        ids = self._tokenizer.encode(self.stored.settings.get("prefix", "") + read_text(given)).ids
        fits = len(ids) < self._decoder.capacity
        return Prompt(ids if fits else self._keep_end(ids, request), is_whole=fits, is_continued=True)

    def _fit_conversation(self, given: Any, request: Request) -> Prompt:
        """Leave out the oldest turns until there is room for the answer."""
        conversation, is_continued = self._read_conversation(given, request)
        size, wanted = self._decoder.capacity, request.settings.get("max_new_tokens")
        if wanted is None:
            wanted = size = min(size, request.settings["max_length"])
        turns = conversation.count_turns_within(size - max(wanted, 1)) if request.has_own_limit else 0
        turns = turns or conversation.count_turns_within(size - _choose_room(wanted, _ROOM_FROM_OLD_TURNS * size))
        ids = _keep_turns(conversation, turns, f"{size} tokens with its answer")
        if len(ids) < self._decoder.capacity:
            return Prompt(ids, is_whole=max(turns, 1) == conversation.turns, is_continued=is_continued)
        ids = self._keep_end(ids, request, conversation.count_opening_tokens())
        return Prompt(ids, is_whole=False, is_continued=is_continued)

    def _keep_end(self, ids: list[int], request: Request, opening: int = 0) -> list[int]:
        """Leave out the start of the prompt's text, since the answer follows its end.

        The first `opening` tokens hold the system's messages and open the turn. They stay, if they leave enough room.
        """
        capacity = self._decoder.capacity
        warn_of_cut("the prompt", capacity - 1, "end")
        kept = capacity - _choose_room(request.settings.get("max_new_tokens", capacity), _ROOM_FROM_A_CUT * capacity)
        if not 0 < opening <= kept // 2:
            # Many a model needs its first token, if that is the one with which all its texts start.
            opening = int(ids[0] == request.settings.get("bos_token_id"))
        return ids[:opening] + ids[len(ids) - kept + opening :]

    def _make_empty_prompt(self) -> list[int]:
        config = self._decoder.config
        if starts := as_list(config.get("bos_token_id")) or as_list(config.get("eos_token_id")):
            return starts[:1]
        raise LowerkitError("the prompt is empty, and the model has no token with which a text starts")


def _choose_room(wanted: int, most: float) -> int:
    return max(min(wanted, int(most)), 1)


def _keep_turns(conversation: Conversation, turns: int, space: str) -> list[int]:
    """Return the prompt of so many of the last turns, and of one at least. Tell of those that are left out."""
    turns = max(turns, 1)
    ids = conversation.encode(turns)
    if left_out := conversation.turns - turns:
        warn_each_time(
            f"the conversation does not fit {space}, so its oldest turns were left out: {left_out} of "
            f"{conversation.turns}"
        )
    return ids

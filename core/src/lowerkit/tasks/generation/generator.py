"""What the pipelines share that write text from a prompt: the options of a call, and the stream of its result."""

import math
from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.answers import AnswerReader, ChatTurn
from lowerkit.tasks.generation.chat import LISTS, ChatTemplate
from lowerkit.tasks.generation.decoding import Decoder
from lowerkit.tasks.generation.json_constraint import FramedJson, JsonConstraint, load_vocabulary
from lowerkit.tasks.generation.messages import Conversation, Message, read_json_value, read_messages
from lowerkit.tasks.generation.sampling import Sampler
from lowerkit.tasks.generation.settings import OPTIONS, choose_settings
from lowerkit.tasks.generation.streams import FinishReason, GeneratedText, Stream
from lowerkit.tasks.generation.token_rules import as_list
from lowerkit.tasks.generation.tool_calls import index_tools
from lowerkit.tasks.generation.tool_choice import AUTO, list_allowed_calls
from lowerkit.tasks.handler import Methods, Writer
from lowerkit.tasks.media.text import Tokenizer
from lowerkit.tasks.media.warning import warn_each_time
from lowerkit.tasks.stored import StoredTask

# A task with one of these settings has these options.
_LANGUAGE_OPTIONS = {"languages": ("language", "source_language"), "language_prefixes": ("language",)}
# No marker of reasoning, with the white space after it, has more tokens than this.
_LONGEST_MARKER = 64


@dataclass(frozen=True)
class CallOptions:
    """The options of one call.

    Attributes:
        settings: The file's settings of generation, with those that the call gives in their place.
        sampler: It is None for beam search.
        has_own_limit: The call gives `max_new_tokens`.
        for_template: The options that go to the chat template.
        languages: The options of a translator.
        constraint: It holds the text to the call's `json_schema` or `tool_choice`.
    """

    settings: Mapping[str, Any]
    sampler: Sampler | None
    has_own_limit: bool
    for_template: Mapping[str, Any]
    languages: Mapping[str, Any]
    constraint: JsonConstraint | None = None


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

    template_class: ClassVar[type[ChatTemplate]] = ChatTemplate
    decoder_class: ClassVar[type[Decoder]] = Decoder

    def __init__(self, stored: StoredTask, methods: Methods, decoder: str) -> None:
        super().__init__(stored, methods)
        self._tokenizer = Tokenizer(stored)
        self._template = self.template_class(stored, self._tokenizer)
        self._decoder = self.decoder_class(stored, methods, decoder, self._tokenizer)
        self._ends = as_list(self._decoder.config.get("eos_token_id"))

    def run(self, given: Any, /, **options: Any) -> GeneratedText:
        pieces = self.stream(given, **options)
        text = GeneratedText("".join(pieces))
        text.finish_reason, text.message = pieces.finish_reason, pieces.message
        return text

    def stream(self, given: Any, /, **options: Any) -> Stream[str]:
        request = self._read_options(options)
        if request.for_template and not self._is_conversation(given):
            name = next(iter(request.for_template))
            raise LowerkitError(f"{name} is for the chat template, so give a list of messages and not a text")
        prompt = self._make_prompt(given, request)
        turn = self._expect_turn(given, prompt, request) if self._is_conversation(given) else None
        request = replace(request, constraint=self._constrain(request, prompt, turn))
        before = prompt.ids if prompt.is_continued else []
        reader = AnswerReader(
            self._tokenizer, request.settings, before, turn, is_json="json_schema" in request.settings
        )
        tokens = self._generate(prompt, request)

        def write() -> Generator[str, None, FinishReason | None]:
            is_stopped = yield from reader.read(tokens)
            reason = "stop_string" if is_stopped else tokens.finish_reason
            self._tell_of_cut(reason, request)
            pieces.message = reader.make_message(prompt.ids)
            return reason

        pieces = Stream(write())
        return pieces

    def write_briefly(self, given: Any, max_new_tokens: int, **more: Any) -> tuple[Prompt, list[int], str]:
        """Return the prompt and the start of the greedy text, also as tokens, for calibration and verification."""
        settings = {**self._decoder.config, "max_new_tokens": max_new_tokens, "max_time": math.inf, **more}
        request = CallOptions(settings, Sampler(), has_own_limit=True, for_template={}, languages={})
        prompt = self._make_prompt(given, request)
        tokens = list(self._generate(prompt, request))
        return prompt, tokens, self._tokenizer.decode(tokens)

    @abstractmethod
    def _make_prompt(self, given: Any, request: CallOptions) -> Prompt: ...

    @abstractmethod
    def _generate(self, prompt: Prompt, request: CallOptions) -> Stream[int]: ...

    def _is_conversation(self, given: Any) -> bool:
        return not isinstance(given, str)

    def _read_options(self, given: Mapping[str, Any]) -> CallOptions:
        options = {name: value for name, value in given.items() if value is not None}
        options = {name: value for name, value in options.items() if name not in LISTS or value not in ([], ())}
        own = {name: options.pop(name) for name in OPTIONS if name in options}
        translating = next((names for key, names in _LANGUAGE_OPTIONS.items() if key in self.stored.settings), ())
        languages = {name: options.pop(name) for name in translating if name in options}
        for name in options:
            if name not in (chatting := self._template.list_options()):
                why = ", since the model has no chat template that reads them" if name in LISTS else ""
                known = ", ".join([*OPTIONS, *translating, *chatting])
                raise LowerkitError(f"{self.stored.name} has no option {name}{why}. Its options: {known}")
        settings, sampler = choose_settings(self._decoder.config, own)
        searches = settings.get("num_beams", 1) > 1
        return CallOptions(settings, None if searches else sampler, "max_new_tokens" in own, options, languages)

    def _read_messages(self, given: Any) -> list[Message]:
        return read_messages(given)

    def _read_conversation(self, given: Any, request: CallOptions) -> tuple[Conversation, bool]:
        """Return the conversation, and whether its last message is to be continued."""
        messages, options = self._read_messages(given), request.for_template
        conversation = Conversation(messages, lambda kept: self._template.encode(kept, options))
        return conversation, self._template.continues(messages, options)

    def _expect_turn(self, given: Any, prompt: Prompt, request: CallOptions) -> ChatTurn:
        form = self._template.find_answer_format(request.for_template, self._ends)
        tools = index_tools(read_json_value("tools", request.for_template.get("tools", [])))
        if tools and "json_schema" in request.settings:
            raise LowerkitError("json_schema leaves the model no way to call tools. Give one or the other in a call")
        if tools and form.calls is None:
            warn_each_time("the chat template shows no known format of tool calls, so they stay in the text, unparsed")
        begun, may_reason = {"role": "assistant", "content": ""}, True
        if prompt.is_continued:
            begun = dict(self._read_messages(given)[-1])
        elif form.reasoning:
            end = self._tokenizer.backend.decode(prompt.ids[-_LONGEST_MARKER:], skip_special_tokens=False).rstrip()
            begun["content"] = form.reasoning.opening if end.endswith(form.reasoning.opening) else ""
            may_reason = not end.endswith(form.reasoning.closing)
        return ChatTurn(begun, form.reasoning, may_reason, tools, form.calls if tools else None)

    def _constrain(self, request: CallOptions, prompt: Prompt, turn: ChatTurn | None) -> JsonConstraint | None:
        if (choice := request.settings.get("tool_choice", AUTO)) != AUTO:
            tools = read_json_value("tools", request.for_template.get("tools", []))
            option, choices = "tool_choice", list_allowed_calls(choice, tools, turn.calls if turn else None)
        elif "json_schema" in request.settings:
            option, choices = "json_schema", [FramedJson(request.settings["json_schema"])]
        else:
            return None
        if turn and prompt.is_continued:
            raise LowerkitError(f"{option} holds for a whole answer, so the last message cannot be continued")
        reasoning = turn.reasoning if turn and turn.may_reason else None
        is_reasoning = bool(turn and turn.begun["content"])
        return JsonConstraint(option, self._vocabulary, choices, reasoning, is_reasoning=is_reasoning)

    @cached_property
    def _vocabulary(self) -> Any:
        return load_vocabulary(self._tokenizer.backend, self._ends)

    def _count_new_tokens(self, start: Sequence[int], settings: Mapping[str, Any]) -> int:
        if "max_new_tokens" in settings:
            return int(settings["max_new_tokens"])
        if len(start) >= settings["max_length"]:
            raise LowerkitError(
                f"the prompt has {len(start)} tokens, and the checkpoint's max_length allows {settings['max_length']} "
                "with the answer. Give max_new_tokens"
            )
        return int(settings["max_length"]) - len(start)

    def _tell_of_cut(self, reason: FinishReason | None, request: CallOptions) -> None:
        cause = self._explain_cut(reason, request)
        # A warning would not do, since the start of a value, such as 12 of 125, may pass for a whole one.
        if request.constraint is not None and reason != "end_token":
            asked = "by a stop string" if reason == "stop_string" else "by max_new_tokens"
            raise LowerkitError(
                f"the text does not fit {request.constraint.option}: it was cut short, {cause or asked}"
            )
        if cause:
            warn_each_time(f"the text was cut short, {cause}")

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

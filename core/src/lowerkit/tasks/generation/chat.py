"""Writes chat messages as the prompt on which the model was trained, as transformers' `apply_chat_template` does."""

from collections.abc import Mapping, Sequence
from typing import Any

from lowerkit.errors import LowerkitError, one_of
from lowerkit.tasks.generation.answer_format import AnswerFormat
from lowerkit.tasks.generation.control_tokens import ControlTokens
from lowerkit.tasks.generation.messages import Message, read_json_value
from lowerkit.tasks.generation.settings import read_switch
from lowerkit.tasks.generation.template_sandbox import describe_template, render_template
from lowerkit.tasks.media.text import Tokenizer, read_text
from lowerkit.tasks.stored import CHAT_TEMPLATE, TOKENIZER_CONFIG, StoredTask

# These say how a template is used. Any other option is a variable of the template.
_OPTIONS = ("chat_template", "add_generation_prompt", "continue_final_message", "sanitize_control_tokens")
# Every template is given these two variables. Each is a list of dicts, or None.
LISTS = ("tools", "documents")
# This is put after a message that is to be continued, to find its end in the prompt. If the space is gone there, the
# template trims its messages.
_END_MARK = "END_OF_THE_UNFINISHED_MESSAGE "


def read_templates(stored: StoredTask) -> dict[str, str]:
    """Return the file's chat templates by their names. A single one is "default"."""
    listed = stored.read_json(TOKENIZER_CONFIG).get("chat_template") if TOKENIZER_CONFIG in stored.files else None
    if isinstance(listed, list):
        return {entry["name"]: entry["template"] for entry in listed}
    return {"default": stored.files[CHAT_TEMPLATE].decode()} if CHAT_TEMPLATE in stored.files else {}


def is_unfinished(messages: Sequence[Message]) -> bool:
    """Return whether the last message is the start of the assistant's answer."""
    last = messages[-1]
    return last["role"] == "assistant" and "content" in last and not last.get("tool_calls")


class ChatTemplate:
    """The file's chat templates, with the tokenizer that reads what they write."""

    def __init__(self, stored: StoredTask, tokenizer: Tokenizer) -> None:
        self._model, self._tokenizer, self._sources = stored.model, tokenizer, read_templates(stored)
        self._config = stored.read_json(TOKENIZER_CONFIG) if self._sources else {}
        texts = {name: value for name, value in self._config.items() if isinstance(value, str)}
        self._special_tokens = {name: token for name, token in texts.items() if name != "chat_template"}
        self._formats: dict[str, AnswerFormat] = {}

    def list_options(self) -> list[str]:
        """Return the options that go with messages, among them each variable that a template leaves to its caller."""
        read = {name for source in self._sources.values() for name in describe_template(source)["variables"]}
        variables = read - {"messages", *self._special_tokens, *_OPTIONS}
        return [*_OPTIONS, *sorted(variables)] if self._sources else []

    def continues(self, messages: Sequence[Message], options: Mapping[str, Any]) -> bool:
        """Return whether the model is to go on with the last message, and not to answer it."""
        by_default = is_unfinished(messages) and not options.get("add_generation_prompt")
        return read_switch("continue_final_message", options.get("continue_final_message", by_default))

    def encode(self, messages: Sequence[Message], options: Mapping[str, Any]) -> list[int] | None:
        """Return the prompt, or None if its text is longer than a pipeline takes."""
        source, continues = self._choose_source(options), self.continues(messages, options)
        asks = read_switch("add_generation_prompt", options.get("add_generation_prompt", not continues))
        if asks and continues:
            raise LowerkitError("add_generation_prompt opens a new message, so continue_final_message cannot be on")
        variables = {"messages": list(messages), **self._read_variables(source, options)}
        control = self._find_control_tokens(source, options)
        if control is not None:
            variables = control.mark(variables)
        variables = self._complete(variables, asks=asks)
        text = self._render_unfinished(source, variables) if continues else self._render(source, variables)
        return None if text is None else self._tokenize(read_text(text), control, messages)

    @property
    def default_source(self) -> str:
        return self._choose_source({})

    def render(self, messages: Sequence[Message]) -> str | None:
        """Return the text that asks for an answer to these messages, with no options."""
        return self._render(self.default_source, self._complete({"messages": list(messages)}, asks=True))

    def find_answer_format(self, options: Mapping[str, Any], ends: Sequence[int]) -> AnswerFormat:
        """Return the format of the template that these options choose. `ends` are the tokens that end an answer."""
        source, backend = self._choose_source(options), self._tokenizer.backend

        def render(variables: Mapping[str, Any], asks: bool) -> str | None:
            return self._render(source, self._complete(variables, asks=asks))

        if source not in self._formats:
            added = [token.content for token in backend.get_added_tokens_decoder().values()]
            known = "\0".join([*describe_template(source)["strings"], *added])
            self._formats[source] = AnswerFormat(render, list(filter(None, map(backend.id_to_token, ends))), known)
        return self._formats[source]

    def list_control_tokens(self, source: str) -> dict[int, Any]:
        """Return by their ids the added tokens that only the template may write."""
        listed, written = self._config.get("chat_control_tokens"), "\0".join(describe_template(source)["strings"])

        def is_control(token: str) -> bool:
            return token in written and not token.isspace() if listed is None else token in listed

        added = self._tokenizer.backend.get_added_tokens_decoder()
        return {number: token for number, token in added.items() if token.special or is_control(token.content)}

    def _render(self, source: str, variables: Mapping[str, Any]) -> str | None:
        return render_template(source, variables)

    def _render_unfinished(self, source: str, variables: Mapping[str, Any]) -> str | None:
        """Return the prompt up to the end of the last message's text, without what closes that message."""
        *earlier, last = variables["messages"]
        if not isinstance(content := last.get("content"), str):
            raise LowerkitError("continue_final_message is on, and the last message has no text to go on with")
        text = self._render(source, {**variables, "messages": [*earlier, {**last, "content": content + _END_MARK}]})
        if text is None:
            return None
        start, mark, rest = text.rpartition(_END_MARK.strip())
        if not mark or content.strip() not in text:
            raise LowerkitError(
                "the chat template leaves out some of the last message, so that cannot be continued. To have it "
                "answered, give continue_final_message=False"
            )
        return start if rest.startswith(" ") else start.rstrip()

    def _tokenize(self, text: str, control: ControlTokens | None, _messages: Sequence[Message]) -> list[int]:
        """Return the ids of what the template has made of the messages. A template writes the special tokens itself."""
        if control is not None:
            return control.encode(text)
        ids: list[int] = self._tokenizer.backend.encode(text, add_special_tokens=False).ids
        return ids

    def _complete(self, variables: Mapping[str, Any], *, asks: bool) -> dict[str, Any]:
        return {**dict.fromkeys(LISTS), **self._special_tokens, **variables, "add_generation_prompt": asks}

    def _choose_source(self, options: Mapping[str, Any]) -> str:
        if not self._sources:
            raise LowerkitError(f"{self._model} has no chat template, so it takes a text and not messages")
        usual = "tool_use" if "tools" in options and "tool_use" in self._sources else "default"
        return self._sources[one_of("chat_template", options.get("chat_template", usual), self._sources)]

    def _read_variables(self, source: str, options: Mapping[str, Any]) -> dict[str, Any]:
        variables = {name: read_json_value(name, value) for name, value in options.items() if name not in _OPTIONS}
        for name, value in variables.items():
            is_list_of_dicts = isinstance(value, list) and all(isinstance(item, dict) for item in value)
            if name in LISTS and not is_list_of_dicts:
                raise LowerkitError(f"{name} must be a list of dicts")
            if name not in describe_template(source)["variables"]:
                raise LowerkitError(
                    f"this chat template does not read {name}. Choose another with chat_template=, of: "
                    f"{', '.join(self._sources)}"
                )
        return variables

    def _find_control_tokens(self, source: str, options: Mapping[str, Any]) -> ControlTokens | None:
        """Return the tokens that no message may hold, or None if a message may hold any."""
        name = "sanitize_control_tokens"
        if not read_switch(name, options.get(name, self._config.get(name, False))):
            return None
        return ControlTokens(
            self._tokenizer.backend, [one.content for one in self.list_control_tokens(source).values()]
        )

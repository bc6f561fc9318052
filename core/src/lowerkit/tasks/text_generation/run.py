"""The method `run` of a language model. It holds a conversation if the model has a chat template."""

from collections.abc import Mapping
from typing import Any

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.app import writing
from lowerkit.tasks.app.decoding import RoutineDecoder
from lowerkit.tasks.app.run_method import App, Option
from lowerkit.tasks.app.writing import TokenWriter, WritingRun
from lowerkit.tasks.generation.chat import ChatTemplate
from lowerkit.tasks.generation.token_rules import as_list
from lowerkit.tasks.media.text import Tokenizer
from lowerkit.tasks.stored import CHAT_TEMPLATE, StoredTask
from lowerkit.tasks.text_generation.chat_pieces import derive_pieces
from lowerkit.tasks.text_generation.chat_run import Chat, list_chat_notes, list_chat_options
from lowerkit.tasks.tokenization import utf8
from lowerkit.tasks.tokenization.text import as_codes


class TextGenerationRun(WritingRun):
    reads_text = True

    def __init__(self, stored: StoredTask) -> None:
        super().__init__(stored)
        self._is_chat = CHAT_TEMPLATE in stored.files
        if self._is_chat:
            template = ChatTemplate(stored, Tokenizer(stored))
            self._pieces, self._control = derive_pieces(template), template.list_control_tokens(template.default_source)
            self.options, self.notes = [*self.options, *list_chat_options(self.most_bytes)], list_chat_notes(template)
        if longest := self.settings.get("max_draft_tokens"):
            meaning = "The most tokens to guess ahead where the text repeats itself, which saves time. With 0, none."
            self.options = [*self.options, Option("max_draft_tokens", longest, meaning)]

    def write(self, given: Array, options: Mapping[str, Any]) -> list[Array]:
        data = utf8.read_bytes(given)
        writer = TokenWriter(self, options, self.config, RoutineDecoder(self.settings))
        if self._is_chat:
            chat = Chat(self._pieces, self.tokenizer, self._control, writer, self.most_bytes)
            return chat.write_piece(writer.is_new_text(data), utf8.decode(data)[0], options)
        with asm.when(writer.is_new_text(data)):
            self._start(writer, asm.cat(as_codes(self.settings["prefix"]), utf8.decode(data)[0]))
        return writer.write_piece()

    def _start(self, writer: TokenWriter, codes: Array) -> None:
        ids = self.tokenizer.find_frame().add_special_tokens(self.tokenizer.encode(codes).ids)
        asm.require(
            ids.size < writer.capacity, f"the text is too long: it must have fewer than {writer.capacity} tokens"
        )
        starts = as_list(self.config.get("bos_token_id")) or as_list(self.config.get("eos_token_id"))
        asm.require(
            (ids.size > 0) | bool(starts), "the text is empty, and the model has no token with which one starts"
        )
        prompt = asm.cat(ids, asm.array(starts[:1])).narrow(0, asm.larger(ids.size, 1), writer.capacity)
        writer.start(prompt, is_continued=self.detokenizer.keep_shown(ids).size > 0)

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any] | None:
        if not self._is_chat:
            return writing.compare_text(app, given, writing.ask_pipeline(handler, given))
        questions = [given] if isinstance(given, str) else [one["content"] for one in given if one["role"] == "user"]
        messages: list[dict[str, str]] = []
        for question in questions:
            asked = [*messages, {"role": "user", "content": question}]
            if (answer := writing.ask_pipeline(handler, asked)) is None:
                break
            messages = [*asked, {"role": "assistant", "content": answer}]
        # The pipeline has had all its turns first, since `run` replaces what it has in the cache.
        pairs = [
            writing.compare_text(app, messages[at]["content"], messages[at + 1]["content"], reset=at == 0)
            for at in range(0, len(messages), 2)
        ]
        return tuple(zip(*pairs, strict=True)) if pairs else None

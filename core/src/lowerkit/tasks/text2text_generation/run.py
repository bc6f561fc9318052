"""The method `run` of an encoder-decoder."""

from collections.abc import Mapping
from typing import Any

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.app import texts, writing
from lowerkit.tasks.app.run_method import App, Option
from lowerkit.tasks.app.writing import TokenWriter, WritingRun
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.tokenization import utf8

# This stands for a language that neither the checkpoint nor the call has named.
_NONE = -1


class TextToTextRun(WritingRun):
    reads_text = True

    def __init__(self, stored: StoredTask) -> None:
        super().__init__(stored)
        if "languages" in self.settings:
            self.options = [
                *self.options,
                Option("language", "", "The code of the language to write. Empty for the checkpoint's."),
                Option("source_language", "", "The code of the text's language. Empty for the checkpoint's."),
            ]
        elif "language_prefixes" in self.settings:
            meaning = "The code of the language to write. Empty if the text starts with one, such as >>fra<<."
            self.options = [*self.options, Option("language", "", meaning)]

    def write(self, given: Array, options: Mapping[str, Any]) -> list[Array]:
        data, config = utf8.read_bytes(given), dict(self.config)
        if "languages" in self.settings:
            config[self.settings["language_setting"]] = self._choose_language(options["language"])
        writer = TokenWriter(self, options, config)
        with asm.when(writer.is_new_text(data)):
            source = self._read_source(data, options)
            writer.stop()
            writer.source.set(source)
            writer.decoder.set_encoded(asm.call("encoder", source.reshape(1, source.size))[0])
            writer.start(asm.array([config["decoder_start_token_id"]]))
        return writer.write_piece()

    def _choose_language(self, name: Array) -> asm.Number:
        languages, own = self.settings["languages"], self.config.get(self.settings["language_setting"], _NONE)
        token = texts.choose("language", name, languages, own if own in languages.values() else _NONE)
        asm.require(token != _NONE, "the checkpoint names no language to write, so give the option language")
        return token

    def _put_language_first(self, ids: Array, name: Array) -> Array:
        prefixes, first = self.settings["language_prefixes"], asm.cat(ids, asm.array([_NONE]))[0]
        has_prefix = (asm.constant(list(prefixes.values())) == first).any()
        language = texts.choose("language", name, prefixes, _NONE)
        asm.require(has_prefix | (language != _NONE), "the model writes several languages, so give the option language")
        return asm.cat(asm.array([asm.where(language == _NONE, first, language)]), ids[asm.where(has_prefix, 1, 0) :])

    def _read_source(self, data: Array, options: Mapping[str, Any]) -> Array:
        frame, limit = self.tokenizer.find_frame(), self.settings["max_length"]
        own = self.tokenizer.encode(utf8.decode(data)[0]).ids
        if "language_prefixes" in self.settings:
            own = self._put_language_first(own, options["language"])
        ids = frame.add_special_tokens(own)
        asm.require(ids.size <= limit, f"the text has more than the {limit} tokens that the program takes")
        if "source_language" in options:
            # The tokenizer has added the token of its own language, before the text or after it.
            languages = self.settings["languages"]
            language = texts.choose("source_language", options["source_language"], languages, _NONE)
            added = frame.add_special_tokens(own * 0 + _NONE)
            for token in {one for _, _, part in frame.parts for one in part} & set(languages.values()):
                ids = ids.fill_where(added == token, asm.where(language == _NONE, token, language))
        # Some tokenizers give no token at all for an empty text.
        return asm.cat(ids, asm.array([self.settings["pad_token_id"]])).narrow(0, asm.larger(ids.size, 1), limit)

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any] | None:
        known = self.settings.get("languages") or self.settings.get("language_prefixes")
        languages = {"language": next(iter(known))} if known else {}
        wanted = writing.ask_pipeline(handler, given, **languages)
        return writing.compare_text(app, given, wanted, **languages)

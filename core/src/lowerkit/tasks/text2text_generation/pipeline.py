"""The pipeline of an encoder-decoder, which answers a source or a conversation."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit.errors import one_of
from lowerkit.tasks.generation.generator import CallOptions, Prompt, PromptedWriter, keep_turns
from lowerkit.tasks.generation.streams import Stream
from lowerkit.tasks.handler import Methods
from lowerkit.tasks.media.text import read_text, warn_of_cut
from lowerkit.tasks.media.warning import warn_each_time
from lowerkit.tasks.stored import StoredTask


class TextToTextGenerator(PromptedWriter):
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

    def _make_prompt(self, given: Any, request: CallOptions) -> Prompt:
        if not isinstance(given, str):
            return self._fit_conversation(given, request)
        source, settings = self._tokenizer.encode(read_text(given)), self.stored.settings
        ids = source.ids
        if "source_language" in request.languages:
            language = self._find_language(request, "source_language")
            # The tokenizer has added the token of its own language, before the text or after it.
            known, pairs = settings["languages"].values(), zip(ids, source.special_tokens_mask, strict=True)
            ids = [language if is_added and token in known else token for token, is_added in pairs]
        if "language_prefixes" in settings:
            ids = self._put_language_first(ids, request)
        return Prompt(ids or [settings["pad_token_id"]])  # Some tokenizers give no token at all for an empty text.

    def _put_language_first(self, ids: list[int], request: CallOptions) -> list[int]:
        """The option takes the place of a code such as >>fra<< with which the text may start."""
        prefixes, limit = self.stored.settings["language_prefixes"], self.stored.settings["max_length"]
        has_prefix = ids[0] in prefixes.values()
        if "language" not in request.languages:
            if not has_prefix:
                warn_each_time(f"{self.stored.model} writes several languages, so it may write any. Give language=")
            return ids
        ids = [prefixes[one_of("language", request.languages["language"], prefixes)], *ids[has_prefix:]]
        if len(ids) > limit:
            warn_of_cut("a text", limit, "start")
            del ids[-2]
        return ids

    def _fit_conversation(self, given: Any, request: CallOptions) -> Prompt:
        conversation, limit = self._read_conversation(given, request)[0], self.stored.settings["max_length"]
        turns = conversation.count_turns_within(limit)
        ids = keep_turns(conversation, turns, f"the {limit} tokens of a source")
        if len(ids) > limit:
            warn_of_cut("the prompt", limit, "end")
        return Prompt(ids[-limit:] or [self.stored.settings["pad_token_id"]], is_whole=turns == conversation.turns)

    def _generate(self, prompt: Prompt, request: CallOptions) -> Stream[int]:
        settings = dict(request.settings)
        if "language" in request.languages and "language_setting" in self.stored.settings:
            settings[self.stored.settings["language_setting"]] = self._find_language(request, "language")
        start = [settings["decoder_start_token_id"]]
        count, encoded = self._count_new_tokens(start, settings), self.methods["encoder"](torch.tensor([prompt.ids]))
        return self._decoder.generate(start, count, request.sampler, encoded, prompt.ids, settings, request.constraint)

    def _find_language(self, request: CallOptions, option: str) -> int:
        languages: Mapping[str, int] = self.stored.settings["languages"]
        return languages[one_of(option, request.languages[option], languages)]

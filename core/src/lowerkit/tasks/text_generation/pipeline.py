"""The pipeline of a language model, which goes on from a text or a conversation."""

from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.generator import CallOptions, Prompt, PromptedWriter, keep_turns
from lowerkit.tasks.generation.messages import Conversation
from lowerkit.tasks.generation.streams import Stream
from lowerkit.tasks.generation.token_rules import as_list
from lowerkit.tasks.handler import Methods
from lowerkit.tasks.media.text import read_text, warn_of_cut
from lowerkit.tasks.stored import CHAT_TEMPLATE, StoredTask

# Old turns are left out until the answer has up to this share of the cache, unless the call asks for more.
_ROOM_FROM_OLD_TURNS = 0.5
# A prompt that must be cut leaves up to this share of the cache for the answer.
_ROOM_FROM_A_CUT = 0.25


class TextGenerator(PromptedWriter):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods, stored.settings.get("decoder", "forward"))
        self.is_chat = CHAT_TEMPLATE in stored.files

    def _generate(self, prompt: Prompt, request: CallOptions) -> Stream[int]:
        count = self._count_new_tokens(prompt.ids, request.settings)
        return self._decoder.generate(
            prompt.ids, count, request.sampler, None, prompt.ids, request.settings, request.constraint
        )

    def _make_prompt(self, given: Any, request: CallOptions) -> Prompt:
        """Return at least one token, and fewer than the cache holds."""
        if isinstance(given, str):
            prompt = self._fit_text(given, request)
        else:
            prompt = self._fit_conversation(*self._read_conversation(given, request), request)
        return prompt if prompt.ids else Prompt(self._make_empty_prompt(), is_whole=False)

    def _fit_text(self, given: str, request: CallOptions) -> Prompt:
        ids = self._tokenizer.encode(self.stored.settings.get("prefix", "") + read_text(given)).ids
        fits = len(ids) < self._decoder.capacity
        return Prompt(ids if fits else self._keep_end(ids, request), is_whole=fits, is_continued=True)

    def _fit_conversation(self, conversation: Conversation, is_continued: bool, request: CallOptions) -> Prompt:
        """Leave out the oldest turns until there is room for the answer."""
        size, wanted = self._decoder.capacity, request.settings.get("max_new_tokens")
        if wanted is None:
            wanted = size = min(size, request.settings["max_length"])
        turns = conversation.count_turns_within(size - max(wanted, 1)) if request.has_own_limit else 0
        turns = turns or conversation.count_turns_within(size - _choose_room(wanted, _ROOM_FROM_OLD_TURNS * size))
        ids = keep_turns(conversation, turns, f"{size} tokens with its answer")
        if len(ids) < self._decoder.capacity:
            return Prompt(ids, is_whole=max(turns, 1) == conversation.turns, is_continued=is_continued)
        ids = self._keep_end(ids, request, conversation.count_opening_tokens())
        return Prompt(ids, is_whole=False, is_continued=is_continued)

    def _keep_end(self, ids: list[int], request: CallOptions, opening: int = 0) -> list[int]:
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

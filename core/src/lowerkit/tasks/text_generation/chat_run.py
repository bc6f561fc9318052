"""The conversation that the method `run` of a chat model keeps from one call to the next.

It is kept as text, and tokenized anew for each message. So the model reads the tokens that transformers would give it,
even where those differ from the ones that it wrote. The cache keeps those that are still the same.
"""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.app import texts, writing
from lowerkit.tasks.app.run_method import Option
from lowerkit.tasks.app.writing import TokenWriter
from lowerkit.tasks.generation.chat import ChatTemplate
from lowerkit.tasks.text_generation.chat_pieces import ChatPieces
from lowerkit.tasks.tokenization.added_tokens import Guard
from lowerkit.tasks.tokenization.tables import CodeTable
from lowerkit.tasks.tokenization.text import as_codes, find_literal
from lowerkit.tasks.tokenization.tokenizer import CompiledTokenizer

# The bits above those of a code point say who wrote it. They are 0 for the template.
_BY_MODEL, _BY_USER = 1 << 24, 2 << 24


def list_chat_options(most_bytes: int) -> list[Option]:
    return [
        Option("system", "", "The system prompt. Empty for the template's own.", most_bytes),
        Option("reset", 0, "With 1, a new message starts a new conversation."),
    ]


def list_chat_notes(template: ChatTemplate) -> list[str]:
    has_date = "strftime_now" in template.default_source
    return ["The runtime has no clock, so run's chat template keeps the date of this lowering"] if has_date else []


class Chat:
    def __init__(
        self,
        pieces: ChatPieces,
        tokenizer: CompiledTokenizer,
        control: Mapping[int, Any],
        writer: TokenWriter,
        room: int,
    ) -> None:
        """`control` has the template's own tokens by their ids. `room` bounds the characters of a prompt."""
        self._pieces, self._tokenizer, self._control, self._writer, self._room = (
            pieces,
            tokenizer,
            control,
            writer,
            room,
        )
        # These are the text before the first turn, the earlier turns, the last message, and what it has as its answer.
        self._opening, self._history, self._message, self._answer = (asm.kept_array(room) for _ in range(4))
        # For each earlier turn, this has its number of characters. A turn has at least one token.
        self._turns, self._has_message = asm.kept_array(writer.capacity + 1), asm.kept(False)

    def write_piece(self, is_new: Number, message: Array, options: Mapping[str, Any]) -> list[Array]:
        writer, piece = self._writer, writing.make_piece()
        with asm.when(is_new):
            self._take_message(message, options)
        is_new = asm.variable(is_new)
        with asm.loop() as tokens:
            tokens.leave_unless((is_new | writer.is_writing) & (piece.size == 0))
            with asm.when(is_new | (writer.prompt.size + writer.written.size >= writer.capacity)):
                self._fit_prompt(is_new, options["max_new_tokens"])
                is_new.set(False)
            piece.set(writer.write_token(can_make_room=self._turns.size > 0))
        self._answer.set(asm.cat(self._answer, piece).narrow(0, self._room, self._room))
        return writing.make_outputs(piece, writer.is_writing, writer.ending)

    def _take_message(self, message: Array, options: Mapping[str, Any]) -> None:
        """End the last turn with as much of its answer as the app has been given, and start the next."""
        pieces, system = self._pieces, options["system"]
        opening = asm.variable(as_codes(pieces.opening), self._room)
        if pieces.around_system:
            with asm.when(system.size > 0):
                opening.set(self._surround(self._read("system", system), pieces.around_system))
        else:
            asm.require(system.size == 0, "this model's chat template has no place for a system prompt")
        message = self._read_message(message)

        self._writer.stop()
        with asm.when(self._has_message):
            answer = self._shorten(self._answer) + _BY_MODEL
            turn = asm.cat(self._message, self._surround(answer, pieces.around_answer))
            history = asm.cat(self._history, turn)
            turns = asm.cat(self._turns, asm.array([turn.size]))
            with asm.loop() as dropping:
                dropping.leave_unless((history.size > self._room) | (turns.size > self._turns.room))
                _drop_oldest(history, turns)
            self._history.set(history)
            self._turns.set(turns)
        with asm.when(options["reset"] != 0):
            self._history.set(asm.empty())
            self._turns.set(asm.empty())
        self._opening.set(opening)
        self._message.set(message)
        self._answer.set(asm.empty())
        self._has_message.set(False)  # A message that is refused does not become a turn.

    def _fit_prompt(self, is_new: Number, most_new: Number) -> None:
        """Leave out the oldest turns until the answer has room: up to half of the cache, or later twice its length."""
        writer, capacity = self._writer, self._writer.capacity
        size = asm.where(most_new < 0, min(capacity, writer.max_length), capacity)
        wanted = asm.larger(asm.smaller(asm.where(most_new < 0, size, most_new), size // 2), 1)
        limit = size - asm.where(is_new, wanted, 2 * writer.written.size)
        history, turns = asm.variable(self._history), asm.variable(self._turns)
        prompt = asm.variable(asm.empty(), capacity)
        with asm.loop() as tries:
            text = asm.cat(self._opening, history, self._message, as_codes(self._pieces.asking))
            fits = asm.variable(text.size <= self._room)
            with asm.when(fits):
                ids = self._encode(text.narrow(0, None, self._room))
                fits.set(ids.size <= asm.where(turns.size > 0, limit, capacity - 1))
                prompt.set(ids.narrow(0, capacity, capacity))
            tries.leave_unless(~fits)
            message = f"the message is too long: with the system prompt it must have fewer than {capacity} tokens"
            asm.require(turns.size > 0, message)
            _drop_oldest(history, turns)
        with asm.when(is_new):
            writer.start(prompt)
        self._set_prompt(prompt)
        self._history.set(history)
        self._turns.set(turns)
        self._has_message.set(True)

    def _read_message(self, codes: Array) -> Array:
        """Return the user's message as it stands in the prompt."""
        return self._read("user", codes)

    def _set_prompt(self, prompt: Array) -> None:
        self._writer.prompt.set(prompt)

    def _encode(self, text: Array) -> Array:
        """A user's text holds no control token. The model's may hold those that are shown, such as `<think>`."""
        special = [number for number, token in self._control.items() if token.special]
        guards = [Guard(text >= _BY_USER, self._control), Guard(text >= _BY_MODEL, special)]
        tokens = self._tokenizer.encode(text & (_BY_MODEL - 1), guards)
        if spelled := sorted(self._control.keys() - {self._tokenizer.unknown_id}):
            table = torch.zeros(spelled[-1] + 2, dtype=torch.bool).index_fill(0, torch.tensor(spelled), True)
            is_control = asm.constant(table, torch.bool)[tokens.ids.clamp(most=spelled[-1] + 1)]
            message = "a message holds a control token, which this tokenizer cannot read as plain text"
            asm.require(~(is_control & ~tokens.is_added).any(), message)
        return tokens.ids

    def _read(self, role: str, codes: Array) -> Array:
        for phrase in self._pieces.refused.get(role, ()):
            message = f"a {role} message may not hold {phrase!r}, to which the chat template gives a meaning"
            asm.require(~find_literal(codes, phrase).any(), message)
        return self._trim(role, codes) + _BY_USER

    def _trim(self, role: str, codes: Array) -> Array:
        left, right = self._pieces.trims[role]
        return texts.strip(codes, left=left, right=right) if left or right else codes

    def _surround(self, codes: Array, pieces: tuple[str, str]) -> Array:
        return asm.cat(as_codes(pieces[0]), codes, as_codes(pieces[1]))

    def _shorten(self, answer: Array) -> Array:
        if self._pieces.trims_first:
            return self._drop_reasoning(self._trim("assistant", answer))
        return self._trim("assistant", self._drop_reasoning(answer))

    def _drop_reasoning(self, answer: Array) -> Array:
        end, stripped = self._pieces.reasoning_end, self._pieces.after_reasoning
        if not end:
            return answer
        answer, places = asm.variable(answer), find_literal(answer, end).positions()
        with asm.when(places.size > 0):
            spaces = None if stripped is None else CodeTable.of_codes(list(map(ord, stripped)))
            answer.set(texts.strip(answer[places[-1] + len(end) :], right=stripped is None, spaces=spaces))
        return answer


def _drop_oldest(history: Array, turns: Array) -> None:
    history.set(history[turns[0] :])
    turns.set(turns[1:])

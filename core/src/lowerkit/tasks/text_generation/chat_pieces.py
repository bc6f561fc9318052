"""Finds the fixed pieces of text that a chat template puts around the messages, by rendering it.

A program cannot run Jinja. It joins these pieces and the messages, which is checked against Jinja on conversations.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, product

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.chat import ChatTemplate
from lowerkit.tasks.generation.template_sandbox import describe_template
from lowerkit.tasks.tokenization.text import NotCompilable

# These stand for the messages. No template has them.
_SYSTEM, _FIRST, _ANSWER, _LAST = (f"Qx{word}Zj" for word in ("system", "first", "answer", "last"))
_CONTENTS = (
    "Why is the sea salty?",
    "  Two lines,\n\nwith spaces around them. \n",
    "\n\tCrème, 東京 & <b>\"100%\"</b> {{ x }} \\n 'a'\r\n",
    "7",
)
# A template may treat a message otherwise if it holds one of the template's own strings of up to this length.
_LONGEST_PHRASE = 40
_MOST_TURNS = 5


@dataclass(frozen=True)
class ChatPieces:
    """A conversation is `opening`, then the earlier turns, then the user's last message and `asking`.

    Attributes:
        around_system: With a system prompt, these two and the prompt between them take the place of `opening`. It is
            None if the template has no such place.
        around_answer: An earlier turn is the user's message, and the answer between these two.
        trims: By role, whether the spaces at the left and at the right of a message are taken off.
        reasoning_end: An earlier answer loses all up to the last place of this text, if it is not empty.
        after_reasoning: It then also loses these characters at its start, or with None the spaces at both ends.
        trims_first: It is trimmed before that, and not after.
        refused: By role, the phrases with which a message would be rendered otherwise.
    """

    opening: str
    around_system: tuple[str, str] | None
    around_answer: tuple[str, str]
    asking: str
    trims: Mapping[str, tuple[bool, bool]]
    reasoning_end: str = ""
    after_reasoning: str | None = ""
    trims_first: bool = False
    refused: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def join(self, system: str, messages: Sequence[str], openings: Iterable[str] = ()) -> str:
        """Return the prompt as the program makes it. The messages are the user's and the answers by turns.

        Each of the user's starts with one of `openings`, as far as there are any.
        """
        text = self._trim("system", system).join(self.around_system) if system and self.around_system else self.opening
        openings = iter(openings)
        for message, role in zip(messages, cycle(["user", "assistant"])):
            if role == "user":
                text += next(openings, "") + self._trim(role, message)
            else:
                text += self._shorten(message).join(self.around_answer)
        return text + self.asking

    def _shorten(self, answer: str) -> str:
        answer = self._trim("assistant", answer) if self.trims_first else answer
        if self.reasoning_end and self.reasoning_end in answer:
            answer = answer.rpartition(self.reasoning_end)[2]
            answer = answer.strip() if self.after_reasoning is None else answer.lstrip(self.after_reasoning)
        return answer if self.trims_first else self._trim("assistant", answer)

    def _trim(self, role: str, text: str) -> str:
        left, right = self.trims[role]
        text = text.lstrip() if left else text
        return text.rstrip() if right else text


def derive_pieces(template: ChatTemplate) -> ChatPieces:
    """Raises NotCompilable if no pieces give what the template gives."""
    renderer = _Renderer(template)
    pieces = renderer.cut_into_pieces()
    strings = describe_template(template.default_source)["strings"]
    phrases = sorted({text.strip() for text in strings if 0 < len(text.strip()) <= _LONGEST_PHRASE})
    for phrase in phrases:
        if not renderer.agrees(pieces, "assistant", phrase):
            ways = [
                replace(pieces, reasoning_end=phrase, after_reasoning=stripped, trims_first=trims_first)
                for trims_first, stripped in product((False, True), ("", "\n", None))
            ]
            pieces = next((way for way in ways if renderer.agrees(way, "assistant", phrase)), pieces)
    if not all(renderer.agrees(pieces, "assistant", phrase) for phrase in phrases):
        raise NotCompilable("the chat template rewrites earlier answers in a way that lowerkit cannot follow")
    if any(pieces.join("", messages) != renderer.render("", messages) for messages in _list_conversations()):
        raise NotCompilable("the chat template does more than put fixed pieces of text around the messages")
    with_system = ((system, messages) for system in _CONTENTS for messages in _list_conversations())
    if any(pieces.join(*conversation) != renderer.render(*conversation) for conversation in with_system):
        pieces = replace(pieces, around_system=None)
    roles = ("user", "system") if pieces.around_system else ("user",)
    refused = {role: [phrase for phrase in phrases if not renderer.agrees(pieces, role, phrase)] for role in roles}
    return replace(pieces, refused=refused)


def _list_conversations() -> Iterator[list[str]]:
    yield ["", "", ""]
    for turns in range(1, _MOST_TURNS + 1):
        for start in range(len(_CONTENTS) if turns <= 2 else 1):
            yield [_CONTENTS[(start + place) % len(_CONTENTS)] for place in range(2 * turns - 1)]


class _Renderer:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def render(self, system: str, messages: Sequence[str]) -> str:
        """Return the template's text, which is empty if it refuses the conversation."""
        pairs = [*([(system, "system")] if system else []), *zip(messages, cycle(["user", "assistant"]))]
        try:
            return self._template.render([{"role": role, "content": content} for content, role in pairs]) or ""
        except LowerkitError:
            return ""

    def cut_into_pieces(self) -> ChatPieces:
        messages = [_FIRST, _ANSWER, _LAST]
        if not (found := re.fullmatch("(?s)(.*)" + "(.*)".join(messages) + "(.*)", self.render("", messages))):
            raise NotCompilable("the chat template does not write each message of a conversation, in order")
        opening, before_answer, after_answer, asking = found.groups()
        system = re.match(f"(?s)(.*){_SYSTEM}(.*){_FIRST}", self.render(_SYSTEM, messages))
        # The spaces are of a kind that no template writes itself.
        padded = self.render(f"\v{_SYSTEM}\v" if system else "", [f"\v{message}\v" for message in messages])
        roles = {"system": _SYSTEM, "user": _LAST, "assistant": _ANSWER}
        trims = {role: (f"\v{text}" not in padded, f"{text}\v" not in padded) for role, text in roles.items()}
        around_system = (system[1], system[2]) if system else None
        return ChatPieces(opening, around_system, (before_answer, after_answer), asking, trims)

    def agrees(self, pieces: ChatPieces, role: str, phrase: str) -> bool:
        """Return whether the pieces give the template's text if the messages of this role hold the phrase."""
        for content in (phrase, f"One {phrase}\n\n two {phrase}\n \nthree \n"):
            system, user, answer = (content if role == one else "Hello" for one in ("system", "user", "assistant"))
            conversation = system if role == "system" else "", [user, answer, user]
            if pieces.join(*conversation) != self.render(*conversation):
                return False
        return True

"""Allows only the tokens with which a text can still become JSON that fits a schema. llguidance finds them."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.answer_format import ReasoningMarkers
from lowerkit.tasks.generation.prefixes import count_common_prefix
from lowerkit.tasks.media.extras import import_extra

# Given free white space, a small model may write nothing else until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "/(?s:.*)/"


def load_vocabulary(backend: Any, ends: Sequence[int]) -> Any:
    """Return llguidance's table of the bytes of each token. `backend` is a `Tokenizer` of tokenizers."""
    llguidance, description = import_extra("llguidance"), json.loads(backend.to_str())
    if not ends:
        raise LowerkitError("like tool_choice, json_schema needs a model that has a token with which a text ends")
    if (decoder := description["decoder"] or {}).get("type") == "Metaspace":
        # llguidance knows SentencePiece only by these steps, which give the same text.
        spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        description["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
    try:
        return llguidance.LLTokenizer(json.dumps(description), eos_token=list(ends))
    except ValueError as error:
        message = f"like tool_choice, json_schema needs a byte-level or SentencePiece tokenizer: {error}"
        raise LowerkitError(message) from error


@dataclass(frozen=True)
class FramedJson:
    """JSON that fits the schema, between two fixed texts."""

    schema: Mapping[str, Any]
    before: str = ""
    after: str = ""


class JsonConstraint:
    """Each method takes all the tokens that have been written, so that beams can share one constraint.

    Attributes:
        option: The option of the call that asks for it, for messages.
    """

    def __init__(
        self,
        option: str,
        vocabulary: Any,
        choices: Sequence[FramedJson],
        reasoning: ReasoningMarkers | None,
        *,
        is_reasoning: bool,
    ) -> None:
        """The text must be one of the `choices`.

        With `reasoning`, the model may think before that. If it `is_reasoning`, the prompt has opened its thought.
        """
        self.option, llguidance = option, import_extra("llguidance")
        rules = ["start: thought SPACE? value", r"SPACE: /[ \n]{1,4}/"]
        rules += _describe_thought(vocabulary, reasoning, is_reasoning=is_reasoning)
        values = []
        for number, choice in enumerate(choices):
            schema = json.dumps({**choice.schema, "x-guidance": _LAYOUT})
            # The schema is checked alone, since an error in the whole grammar quotes lines that are not the user's.
            alone = f'{{"grammars": [{{"json_schema": {schema}}}]}}'
            if faults := llguidance.LLMatcher.validate_grammar_with_warnings(alone, vocabulary)[1]:
                raise LowerkitError(f"{option} cannot be followed: {faults[0]}")
            rules.append(f"json_{number}: %json {schema}")
            values.append(f"{_quote(vocabulary, choice.before)} json_{number} {_quote(vocabulary, choice.after)}")
        grammar, limits = (
            "\n".join([*rules, f"value: {' | '.join(values)}"]),
            llguidance.LLParserLimits(verbose_errors=False),
        )
        self._matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        self._read: list[int] = []
        self._check()

    def restrict(self, logits: torch.Tensor, written: Sequence[int]) -> torch.Tensor:
        """Return the logits, with minus infinity for each token that may not come next."""
        self._follow(written)
        # A head may have spare rows that stand for no token, or lack the rows of the last added tokens.
        allowed = np.flatnonzero(np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)])
        self._check()
        # torch would wake its threads for a vector this long, which on a busy machine costs more than a token.
        scores = np.full(len(logits), -math.inf, np.float32)
        scores[allowed] = logits.float().numpy()[allowed]
        return torch.from_numpy(scores)

    def is_complete(self, written: Sequence[int]) -> bool:
        """Return whether the JSON is whole, and nothing could be added to it."""
        self._follow(written)
        return bool(self._matcher.is_stopped() and self._matcher.is_accepting())

    def _follow(self, written: Sequence[int]) -> None:
        shared = count_common_prefix(written, self._read)
        self._matcher.rollback(len(self._read) - shared)
        for token in written[shared:]:
            self._matcher.consume_token(token)
        self._read = list(written)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            plain = "no token can go on with the text" if cause.startswith("NoExtension") else cause
            raise LowerkitError(f"{self.option} cannot be followed: {plain}")


def _describe_thought(vocabulary: Any, markers: ReasoningMarkers | None, *, is_reasoning: bool) -> list[str]:
    """Return the rules for what may stand before the JSON, in llguidance's variant of Lark."""
    if markers is None:
        return ['thought: ""']
    opening, closing = (vocabulary.tokenize_str(one, parse_special=True) for one in (markers.opening, markers.closing))
    closed = f"{_ANY_TEXT} {json.dumps(markers.closing)}"
    # To llguidance a special token is no text, and can be named only by its id.
    if vocabulary.is_special_token(closing[0]):
        # If the model spelled the marker out, the rest of its thought would be taken for the JSON.
        rest = f"rest: THOUGHT {_name_tokens(closing)}\nTHOUGHT: {_ANY_TEXT} & ~({closed} {_ANY_TEXT})"
    else:
        rest = f"rest[lazy]: {closed}"
    is_special = any(map(vocabulary.is_special_token, opening))
    start = _name_tokens(opening) if is_special else json.dumps(markers.opening)
    return ["thought: rest" if is_reasoning else f"thought: (SPACE? {start} rest)?", rest]


def _quote(vocabulary: Any, text: str) -> str:
    """Return the items of a rule that match this very text, in which there may be special tokens."""
    items = []
    for token in filter(vocabulary.is_special_token, vocabulary.tokenize_str(text, parse_special=True)):
        before, _, text = text.partition(vocabulary.decode_str([token]))
        items += [json.dumps(before), _name_tokens([token])]
    return " ".join(item for item in [*items, json.dumps(text)] if item != '""')


def _name_tokens(tokens: Sequence[int]) -> str:
    return " ".join(f"<[{token}]>" for token in tokens)

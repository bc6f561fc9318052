"""A language model's `forward` that also gives the logits with which a draft is verified.

A second method would have to be exported, quantized, verified and loaded too, and an app's `Module` would give it a
cache of its own. So a call to the one method marks the tokens of its draft, and without any it returns one row.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lowerkit.protocols import Script, ScriptedCall
from lowerkit.tasks.generation.drafts import DRAFT_MARK, LONGEST_DRAFT
from lowerkit.tasks.huggingface.language_models.cached_model import CachedModel
from lowerkit.tasks.huggingface.language_models.causal_lm import NextToken


def can_score_drafts(cached: CachedModel) -> bool:
    """Return whether the cache can forget a draft, and the model can run its head on only some tokens."""
    return cached.can_go_back and "logits_to_keep" in inspect.signature(cached.model.forward).parameters


class DraftScorer(NextToken):
    """Returns the logits after the last token that has no `DRAFT_MARK`, and then those after each that has it."""

    @property
    def longest_draft(self) -> int:
        return min(LONGEST_DRAFT, self.max_prompt - 1)

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> Tensor:
        is_drafted, length = input_ids >= DRAFT_MARK, input_ids.shape[1]
        drafted = is_drafted.sum()
        torch._assert_async(
            (is_drafted == (torch.arange(length) + drafted >= length)).all() & ~is_drafted[0, 0],
            "A draft must end a call, and follow at least one token that is not marked as a draft.",
        )
        torch._assert_async(drafted <= self.longest_draft, f"A draft has at most {self.longest_draft} tokens.")
        rows: Any = (drafted + 1).item()
        torch._check(rows >= 1)
        torch._check(rows <= self.longest_draft + 1)
        ids, last = torch.where(is_drafted, input_ids - DRAFT_MARK, input_ids), torch.arange(rows) + (length - rows)
        logits: Tensor = self.cached(input_ids=ids, cache_position=cache_position, logits_to_keep=last)
        return logits[0]

    def write_script(self, is_taken: Callable[[tuple[Any, ...]], bool]) -> Script:
        script = super().write_script(is_taken)
        return replace(script, calls=[*script.calls, *self._list_drafting_calls()])

    def _list_drafting_calls(self) -> Iterator[ScriptedCall]:
        """Yield a call with the longest draft, and one that goes back into that and has a short one."""
        length, generator = self.longest_draft + 1, torch.Generator().manual_seed(1)
        ids = torch.randint(self.cached.vocabulary_size, (1, length), generator=generator)
        logits = self.cached.model(input_ids=ids, use_cache=False).logits[0]
        for name, start, first_drafted in (("the longest draft", 0, 1), ("a short draft", length - 3, length - 1)):
            positions = torch.arange(start, length)
            marked = ids[:, start:] + DRAFT_MARK * (positions >= first_drafted)
            yield ScriptedCall(name, (marked, positions), logits[first_drafted - 1 :])

"""Drafts by prompt lookup, as `lowerkit.tasks.generation.drafts` finds them."""

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.generation.drafts import KEY_BLOCK, LONGEST_DRAFT, MATCH_MARGIN


def find_draft(text: Array, most: Number) -> Array:
    """Return up to `most` tokens that follow the longest match of the text's end. Among equals, the last one counts."""
    most = asm.smaller(most, KEY_BLOCK - 1 - (text.size - 1) % KEY_BLOCK)
    # Each of these is the place after a match, whose length is `matched`.
    ends, matched = (text[:-1] == text[-1]).positions() + 1, asm.variable(1)
    draft = asm.variable(asm.empty(), LONGEST_DRAFT)
    with asm.when(ends.size > 0):
        with asm.loop() as rounds:
            rounds.leave_unless(matched < asm.smaller(most + MATCH_MARGIN, text.size))
            longer = ends[ends > matched]
            longer = longer[text[longer - (matched + 1)] == text[text.size - matched - 1]]
            rounds.leave_unless(longer.size > 0)
            ends.set(longer)
            matched.set(matched + 1)
        draft.set(text.narrow(ends[-1], ends[-1] + asm.larger(matched - MATCH_MARGIN, 0), LONGEST_DRAFT))
    return draft

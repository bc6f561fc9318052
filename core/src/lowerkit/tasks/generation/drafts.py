"""Drafts by prompt lookup, which is a form of speculative decoding that needs no second model.

Where the end of a text has occurred in it before, what followed there is a guess at what follows now. One call reads
the last token together with that draft, and gives the logits after each. A call's time goes mostly into reading the
weights, so that costs little more than one token. Each token is then picked as it would be without a draft, and the
next logits are at hand for as long as the picks agree with it.
"""

from collections.abc import Sequence

import numpy as np

# In a call to the model, this is added to the id of each token of a draft. No token's own id comes near it.
DRAFT_MARK = 2**32
# With the token before it, such a draft fills the eight rows that a matrix kernel commonly takes at once.
LONGEST_DRAFT = 7
# A longer match makes a draft likelier to be right, so a draft is as long as its match, less this number of tokens.
MATCH_MARGIN = 2
# Attention reads the cache in blocks of this many keys, and the order of its sums follows their number. If a draft
# began a block, the logits before it would change in their last bit, which quantized activations magnify.
KEY_BLOCK = 16


def find_draft(tokens: Sequence[int], most: int) -> list[int]:
    """Return up to `most` tokens that follow the longest match of the text's end. Among equals, the last one counts."""
    text, most = np.asarray(tokens), min(most, -len(tokens) % KEY_BLOCK)
    # Each of these is the place after a match, whose length is `matched`.
    ends, matched = np.arange(1, len(text)), 0
    while matched < most + MATCH_MARGIN:
        longer = ends[ends > matched]
        longer = longer[text[longer - matched - 1] == text[-matched - 1]] if len(longer) else longer
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    return list(tokens[ends[-1] : ends[-1] + matched - MATCH_MARGIN]) if matched > MATCH_MARGIN else []

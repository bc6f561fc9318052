"""What several tasks do with a text before a model reads it, or after it has written one."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.app.run_method import Option
from lowerkit.tasks.media.text import POOLING_MASK, choose_prompt
from lowerkit.tasks.tokenization.tables import CodeTable, Strings, Trie
from lowerkit.tasks.tokenization.tokenizer import CompiledTokenizer

# Python takes no later character for white space.
_LAST_SPACE = 0x3000


@cache
def find_spaces() -> CodeTable:
    """Return what Python's `strip` takes off."""
    return CodeTable([chr(code).isspace() for code in range(_LAST_SPACE + 1)])


def strip(codes: Array, *, left: bool = True, right: bool = True, spaces: CodeTable | None = None) -> Array:
    others = (~(spaces or find_spaces())[codes]).positions()
    start = asm.cat(others, asm.array([codes.size]))[0] if left else 0
    stop = asm.cat(asm.array([-1]), others)[-1] + 1 if right else codes.size
    return codes.narrow(start, asm.larger(start, stop), codes.room)


def choose(option: str, codes: Array, values: Mapping[str, int], default: int) -> Number:
    """Return the value for the name that an option gives, or the default if it is empty. Refuse any other name.

    Letter case does not count, and nor does the region of a locale such as "en-US".
    """
    names = {name.lower().replace("_", "-"): value for name, value in values.items()}
    trie, chosen = Trie(list(names)), asm.variable(default)
    with asm.when(codes.size > 0):
        codes = asm.where((codes >= ord("A")) & (codes <= ord("Z")), codes + (ord("a") - ord("A")), codes)
        codes = asm.cat(codes.fill_where(codes == ord("_"), ord("-")), asm.array([ord("-"), -1]))
        found = trie.find_longest(codes, codes < 0, asm.array([0]))[0]
        listed = (
            ", ".join([name for name in values if len(name) <= 3] or values) if len(values) > 20 else ", ".join(values)
        )
        is_known = (found < len(names)) & (codes[trie.lengths[found]] == ord("-"))
        asm.require(is_known, f"{option} must be empty, or one of: {listed}")
        chosen.set(asm.constant(list(names.values()))[found])
    return chosen


def list_prompt_option(settings: Mapping[str, Any]) -> list[Option]:
    """Return the option that chooses among the prompts of a model of sentence-transformers, if it has any."""
    if not any((prompts := settings.get("prompts", {})).values()):
        return []
    return [
        Option("prompt_name", "", f"The prompt to read before the text: {', '.join(prompts)}. Empty for the default.")
    ]


def read_prompt(settings: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[Array, Number]:
    """Return the code points of the prompt that the options name, and how many tokens the pooling leaves out for it."""
    names = [None, *settings.get("prompts", {})]
    prompts, number = [choose_prompt(settings, name) for name in names], asm.variable(0)
    if "prompt_name" in options:
        number = choose("prompt_name", options["prompt_name"], {one: names.index(one) for one in names if one}, 0)
    strings = Strings.of([list(map(ord, prompt)) for prompt in prompts])
    hidden = asm.constant([settings.get("prompt_lengths", {}).get(prompt, 0) for prompt in prompts])
    return strings.join(asm.array([number]), max(1, *map(len, prompts)))[0], hidden[number]


def make_inputs(
    tokenizer: CompiledTokenizer, settings: Mapping[str, Any], texts: Sequence[Array], hidden: asm.Int = 0
) -> list[Array]:
    """Return the model's inputs for the ids of a text or a pair. The pooling leaves out `hidden` tokens."""
    frame, limit = tokenizer.find_frame(len(texts)), settings["max_length"]
    texts = frame.truncate(texts, limit, settings["truncation_side"])
    ids, types = frame.add_special_tokens(*texts), frame.list_types(*texts)
    # Some tokenizers give no token at all for an empty text, which then is one token of padding.
    length, most_padding = asm.larger(ids.size, 1), 1
    if "lengths" in settings:
        length, most_padding = asm.larger(ids.size, limit), limit
        for listed in reversed(settings["lengths"][:-1]):
            length = asm.where(ids.size <= listed, listed, length)
    places = asm.arange(length, limit)
    inputs = {
        "input_ids": asm.cat(ids, asm.constant([settings["pad_token_id"]] * most_padding)),
        "token_type_ids": asm.cat(types, asm.constant([0] * most_padding)),
        "attention_mask": places < ids.size,
        POOLING_MASK: (places < ids.size) & (places >= hidden),
    }
    return [inputs[name].narrow(0, length, limit).to(torch.int64).reshape(1, length) for name in settings["inputs"]]

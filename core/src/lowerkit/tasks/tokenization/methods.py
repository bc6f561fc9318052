"""The methods `tokenize` and `detokenize` of a task's file."""

from functools import partial

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Parameter, Routine
from lowerkit.tasks.tokenization import utf8
from lowerkit.tasks.tokenization.detokenizer import CompiledDetokenizer
from lowerkit.tasks.tokenization.tokenizer import CompiledTokenizer

# A text may have this many bytes, or for a long context this many for each token. Memory is planned for that.
_LEAST_BYTES, _BYTES_PER_TOKEN = 65_536, 8


def choose_most_bytes(most_tokens: int) -> int:
    return max(_LEAST_BYTES, _BYTES_PER_TOKEN * most_tokens)


def make_text_parameter(name: str, most_bytes: int) -> Parameter:
    return Parameter(name, torch.uint8, [f"{name}_bytes"], [most_bytes])


def make_tokenize(tokenizer: CompiledTokenizer, most_bytes: int) -> Routine:
    return Routine(partial(_tokenize, tokenizer), [make_text_parameter("text", most_bytes)])


def make_detokenize(detokenizer: CompiledDetokenizer, most_bytes: int) -> Routine:
    ids = Parameter("ids", torch.int64, ["tokens"], [most_bytes])
    return Routine(partial(_detokenize, detokenizer, 2 * most_bytes), [ids])


def pair_up(starts: Array, ends: Array) -> Array:
    """Return int64 of [count, 2]."""
    pairs = asm.full(2 * starts.size, 0, torch.int64, 2 * starts.room)
    places = asm.arange(starts.size, starts.room) * 2
    pairs[places], pairs[places + 1] = starts, ends
    return pairs.reshape(starts.size, 2)


def read_with_places(text: Array) -> tuple[Array, Array]:
    """Return a text's code points, and the byte at which each starts, with the number of bytes after those."""
    data = utf8.read_bytes(text)
    codes, places = utf8.decode(data)
    return codes, asm.cat(places, asm.array([data.size]))


def _tokenize(tokenizer: CompiledTokenizer, text: Array) -> list[Array]:
    """Return the ids, and the bytes that each covers. A special token that is added covers none."""
    codes, places = read_with_places(text)
    tokens, frame = tokenizer.encode(codes), tokenizer.find_frame()
    starts, ends = (frame.add_special_tokens(places[one], stand_in=0) for one in (tokens.starts, tokens.ends))
    return [frame.add_special_tokens(tokens.ids).long(), pair_up(starts, ends)]


def _detokenize(detokenizer: CompiledDetokenizer, room: int, ids: Array) -> Array:
    asm.require(~(ids < 0).any(), "an id is negative")
    shown = detokenizer.keep_shown(ids.clamp(most=detokenizer.count).to(torch.int32))
    return utf8.write(detokenizer.tidy(detokenizer.decode(shown, True, room)))

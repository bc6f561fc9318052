"""Compiles a file's tokenizer, and holds the result against the library on the runtime itself."""

import hashlib
import json
import random
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.runtime.loaded import LoadedProgram
from lowerkit.tasks.media.text import load_backend, tidy_spaces
from lowerkit.tasks.tokenization import methods, probing, utf8
from lowerkit.tasks.tokenization.awkward_texts import AWKWARD_TEXTS
from lowerkit.tasks.tokenization.detokenizer import CompiledDetokenizer
from lowerkit.tasks.tokenization.tables import CODE_POINTS
from lowerkit.tasks.tokenization.text import NotCompilable
from lowerkit.tasks.tokenization.tokenizer import CompiledTokenizer

# A call has this many code points, or this many ids.
_PER_CALL = 2048
# This many added tokens are tried between others and beside spaces.
_ADDED_TOKENS_IN_CONTEXT = 64
_QUOTED = 40
# These parts of a tokenizer.json decide the tokens of a code point.
_SPLITTING_PARTS = ("added_tokens", "normalizer", "pre_tokenizer", "model")
# This has the digest of those parts for each tokenizer that this process has found exact on every code point.
_EXACT: set[bytes] = set()


@lru_cache(maxsize=8)
def compile_tokenizer(description: bytes, *, splits_special_tokens: bool) -> CompiledTokenizer:
    """Take a tokenizer.json. Raise NotCompilable unless the result is exact on all code points and awkward texts."""
    backend = load_backend(description)
    backend.encode_special_tokens = splits_special_tokens
    tokenizer = CompiledTokenizer(backend)
    program = _load(methods.make_tokenize(tokenizer, methods.choose_most_bytes(0)))

    def differs(text: str, ids: list[int]) -> bool:
        return bool(program.call("forward", [utf8.as_tensor(text)])[0].tolist() != ids)

    # Many checkpoints have one vocabulary, with other special tokens around a text.
    parts = json.loads(description)
    vocabulary = hashlib.sha256(json.dumps([parts[name] for name in _SPLITTING_PARTS]).encode()).digest()
    for texts in chain(_list_awkward_batches(backend), () if vocabulary in _EXACT else _list_every_code_point()):
        for text, encoding in zip(texts, backend.encode_batch_fast(texts), strict=True):
            if differs(text, encoding.ids):
                text = next((word for word in text.split(" ") if differs(word, backend.encode(word).ids)), text)
                raise NotCompilable(f"the compiled tokenizer would split {text[:_QUOTED]!a} otherwise than the library")
    _EXACT.add(vocabulary)
    return tokenizer


@lru_cache(maxsize=8)
def compile_detokenizer(description: bytes, *, tidies_spaces: bool) -> CompiledDetokenizer:
    """Take a tokenizer.json. Raise NotCompilable unless the result is exact on every id and on awkward texts."""
    backend = load_backend(description)
    detokenizer = CompiledDetokenizer(backend, tidies_spaces=tidies_spaces)
    program = _load(methods.make_detokenize(detokenizer, methods.choose_most_bytes(0)))
    generator, every_id = random.Random(0), list(range(detokenizer.count))
    generator.shuffle(every_id)
    cases = [backend.encode(text).ids for text in AWKWARD_TEXTS]
    cases += [generator.choices(every_id, k=3) for _ in range(_ADDED_TOKENS_IN_CONTEXT)]
    cases += [every_id[start : start + _PER_CALL // 4] for start in range(0, len(every_id), _PER_CALL // 4)]
    for ids, text in zip(cases, backend.decode_batch(cases), strict=True):
        got = utf8.as_text(program.call("forward", [torch.tensor(ids, dtype=torch.int64)])[0])
        if got != (tidy_spaces(text) if tidies_spaces else text).rstrip("\0"):
            raise NotCompilable(f"the compiled decoder would write {got[:_QUOTED]!a} for {text[:_QUOTED]!a}")
    return detokenizer


def _load(routine: asm.Routine) -> LoadedProgram:
    return LoadedProgram(asm.write_program({"forward": routine}), {})


def _list_awkward_batches(backend: Any) -> Iterator[list[str]]:
    added = [token.content for token in backend.get_added_tokens_decoder().values()]
    contexts = ["{0}", "a{0}b {0}{0} c\n{0}\n", " {0}  {1}\t{0}", "{0:.3}{0}{1:.3}"]
    pairs = list(zip(added, reversed(added), strict=True))[:_ADDED_TOKENS_IN_CONTEXT]
    yield [*AWKWARD_TEXTS, *(context.format(*pair) for pair in pairs for context in contexts)]
    yield [" ".join(added[start : start + _PER_CALL // 8]) for start in range(0, len(added), _PER_CALL // 8)]


def _list_every_code_point() -> Iterator[list[str]]:
    for plane in range(0, CODE_POINTS, 0x10000):
        starts = range(plane, plane + 0x10000, _PER_CALL)
        yield [" ".join(probing.list_characters(start, start + _PER_CALL)) for start in starts]

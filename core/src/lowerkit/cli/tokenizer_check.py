"""Holds ExecuTorch's C++ tokenizer against the library tokenizers, on the tokenizer.json that `extract` writes."""

from collections.abc import Collection
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.stored import TOKENIZER
from lowerkit.tasks.tokenization.awkward_texts import AWKWARD_TEXTS
from lowerkit.upstream import cpp_tokenizer

_SUBJECT = "ExecuTorch's C++ tokenizer"
# A message shows this many characters of a text.
_QUOTED = 40


def check_tokenizer(description: bytes, methods: Collection[str]) -> str | None:
    """Return a warning unless the two agree on the awkward texts. `methods` are those of the file."""
    if not cpp_tokenizer.is_installed():
        return f"{TOKENIZER} was not tried in {_SUBJECT}, since {cpp_tokenizer.PACKAGE} is not installed"
    trial = cpp_tokenizer.try_tokenizer(description, AWKWARD_TEXTS)
    if not trial.has_loaded:
        return f"{_SUBJECT} cannot load this {TOKENIZER}: {trial.failure}. {_advise(methods)}"
    if trial.failure is not None:
        text = AWKWARD_TEXTS[len(trial.ids)]
        return f"{_SUBJECT} loads this {TOKENIZER}, but fails on {_quote(text)}: {trial.failure}. {_advise(methods)}"
    try:
        library = _load_library(description)
    except LowerkitError as error:
        return f"{_SUBJECT} loads this {TOKENIZER}, but its ids were not checked: {error}"
    differences = {
        text: _describe_difference(library, text, ids[0])
        for text, ids in zip(AWKWARD_TEXTS, trial.ids, strict=True)
        if ids != [library.encode(text, add_special_tokens=adds).ids for adds in (False, True)]
    }
    if not differences:
        return None
    _, example = min(differences.values(), key=lambda difference: difference[0])
    return (
        f"{_SUBJECT} loads this {TOKENIZER}, but silently gives wrong ids for {len(differences)} of "
        f"{len(AWKWARD_TEXTS)} awkward texts: {example}. {_advise(methods)}"
    )


def _load_library(description: bytes) -> Any:
    tokenizers = import_extra("tokenizers")
    try:
        return tokenizers.Tokenizer.from_buffer(description)
    except ValueError as error:
        raise LowerkitError("the library tokenizers cannot read it") from error


def _describe_difference(library: Any, text: str, ids: list[int]) -> tuple[int, str]:
    """Return a rank, which is lower for an example that a reader will see more easily, and the example."""
    wanted = library.encode(text, add_special_tokens=False).ids
    if ids == wanted:
        return 3, f"it adds other special tokens to {_quote(text)}"
    read = library.decode(ids, skip_special_tokens=False)
    if read == library.decode(wanted, skip_special_tokens=False):
        return 2, f"it splits {_quote(text)} into other tokens"
    return int(len(text) > _QUOTED or not text.isprintable()), f"it reads {_quote(text)} as {_quote(read)}"


def _quote(text: str) -> str:
    return repr(text if len(text) <= _QUOTED else f"{text[:_QUOTED]}...")


def _advise(methods: Collection[str]) -> str:
    if "run" in methods:
        further = ", or its method tokenize for the ids" if "tokenize" in methods else ""
        return f"An app needs no tokenizer: call the file's method run, as the wrappers of --code do{further}"
    if "tokenize" in methods:
        return "In an app, call the file's own method tokenize instead"
    return "In an app, use the library tokenizers instead"

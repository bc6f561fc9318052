"""What a task implements to give its file the method `run`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Protocol

import torch

from lowerkit.assembly import Array, Parameter, Routine
from lowerkit.tasks.stored import LABELS, TOKENIZER, TOKENIZER_CONFIG, StoredTask
from lowerkit.tasks.tokenization import comparison
from lowerkit.tasks.tokenization.detokenizer import CompiledDetokenizer
from lowerkit.tasks.tokenization.methods import choose_most_bytes, make_text_parameter
from lowerkit.tasks.tokenization.tokenizer import CompiledTokenizer

# Two results of one program differ by no more than this share, which is for the order of sums after the model.
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Option:
    """A further input of `run`. The type of its default is its own: float32[1], int64[1], a text or an image.

    Attributes:
        meaning: A sentence for the app's developer.
        most: The bound on the bytes of a text, or on each side of an image.
        is_raw: `write` gets the text's bytes and not its code points, so that it can tell places in it.
    """

    name: str
    default: float | int | str | torch.Tensor
    meaning: str
    most: int = 256
    is_raw: bool = False


class App(Protocol):
    """Calls `run` as an app does, with the default for each option that is not given, and returns its outputs."""

    def __call__(self, given: torch.Tensor | str, /, **options: Any) -> list[torch.Tensor]: ...


class RunMethod(ABC):
    """Writes `run` from what a task stores. Making one raises NotCompilable if no routine can do the task exactly.

    Attributes:
        result: What it returns. docs/tasks-in-an-app.md has the outputs of each kind.
        reads_text: Its input is a text, and the file gets `tokenize`.
        writes_tokens: The file gets `detokenize`.
        options: Its further inputs.
        further_routines: By its name, each method that the file gets beside `run`, and that may call the model too.
        notes: Sentences for the report, on where it differs from the pipeline.
    """

    result: ClassVar[
        Literal["embedding", "scores", "entities", "answer", "objects", "pixels", "depths", "text", "audio"]
    ]
    reads_text: ClassVar[bool] = False
    writes_tokens: ClassVar[bool] = False
    options: Sequence[Option] = ()
    further_routines: Mapping[str, Routine] = {}
    notes: Sequence[str] = ()

    def __init__(self, stored: StoredTask) -> None:
        self.stored, self.settings = stored, stored.settings
        self.most_bytes = find_most_bytes(stored)

    @staticmethod
    def list_independent_routines(_stored: StoredTask) -> Mapping[str, Routine]:
        """Return the routines that the file gets even if it can have no `run`. They may call the model."""
        return {}

    @property
    def parameter(self) -> Parameter:
        """Its first input."""
        return make_text_parameter("text", self.most_bytes)

    @property
    def labels(self) -> Sequence[str]:
        """What the numbers of labels in its result stand for."""
        return self.stored.read_labels() if LABELS in self.stored.files else ()

    @cached_property
    def tokenizer(self) -> CompiledTokenizer:
        return compile_tokenizer(self.stored)

    @cached_property
    def detokenizer(self) -> CompiledDetokenizer:
        return compile_detokenizer(self.stored)

    @abstractmethod
    def write(self, given: Array, options: Mapping[str, Any]) -> Array | Sequence[Array]:
        """Write its instructions. An option is a `Number`, the code points of a text, or an image."""

    @abstractmethod
    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any] | None:
        """Return what `run` gives for a sample, and what the pipeline gives, or None if `run` cannot take it."""


def find_most_bytes(stored: StoredTask) -> int:
    return choose_most_bytes(max(stored.settings.get(name, 0) for name in ("max_length", "cache_length")))


def compile_tokenizer(stored: StoredTask) -> CompiledTokenizer:
    splits = stored.read_json(TOKENIZER_CONFIG).get("split_special_tokens", False)
    return comparison.compile_tokenizer(stored.files[TOKENIZER], splits_special_tokens=splits)


def compile_detokenizer(stored: StoredTask) -> CompiledDetokenizer:
    return comparison.compile_detokenizer(stored.files[TOKENIZER], tidies_spaces=stored.settings["tidy_spaces"])


def are_alike(got: Any, wanted: Any) -> bool:
    """Compare texts, numbers and tensors, or lists of those."""
    if isinstance(wanted, list | tuple):
        return len(got) == len(wanted) and all(map(are_alike, got, wanted))
    if isinstance(wanted, str | int):
        return bool(got == wanted)
    got, wanted = torch.as_tensor(got).double(), torch.as_tensor(wanted).double()
    return got.shape == wanted.shape and torch.allclose(got, wanted, _TOLERANCE, _TOLERANCE, equal_nan=True)

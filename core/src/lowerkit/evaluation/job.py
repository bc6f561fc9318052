"""All that an evaluation needs to know of a kind of program and of the user's data."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from torch import nn

from lowerkit.errors import LowerkitError, blamed_on
from lowerkit.evaluation.measures.measure import TaskMeasure
from lowerkit.model_state.restore import restored_after_calls

# This takes what a case gives, and returns a prediction for each of its samples.
Predict: TypeAlias = Callable[[Any], Sequence[Any]]


class CallableMethods(Protocol):
    """A `Runner`, or by name the functions that stand for its methods."""

    def __getitem__(self, method: str, /) -> Callable[..., Any]: ...


@dataclass(frozen=True)
class Case:
    """What a model is given at once: one input of a task, or a batch of a bare model.

    Attributes:
        name: What a message calls it, which may be a whole path.
        truths: For each sample, the truth as the measure has read it. It is None if the data has no labels.
        count: The number of samples, if the last rows of a batch only fill it up.
        file: The name of the input's file, without any folder.
    """

    given: Any
    name: str
    truths: Sequence[Any] | None = None
    count: int | None = None
    file: str = ""


@dataclass(frozen=True)
class EvaluationJob:
    """A measure, the data, and the way from a model's methods to predictions.

    Attributes:
        cases: They can be read once.
        noun: What a sample is called, such as "image".
        show: Returns a Pillow image of the sample at a place in a case, or else words for it, which may be empty.
        notes: These sentences say how the data was understood. Reading the cases may add some.
    """

    measure: TaskMeasure
    cases: Iterable[Case]
    make_predictor: Callable[[CallableMethods], Predict]
    noun: str
    show: Callable[[Case, int], Any]
    notes: list[str] = field(default_factory=list)


def make_torch_predictor(predict: Predict, modules: Mapping[str, nn.Module]) -> Predict:
    """Return a predictor that calls the user's modules in eval mode, and leaves them as they were."""

    def predict_and_restore(given: Any) -> Sequence[Any]:
        with restored_after_calls(modules.values()), blamed_on("the float model"):
            return predict(given)

    return predict_and_restore


@contextmanager
def errors_about(name: str) -> Iterator[None]:
    """Start the message of a LowerkitError with the input that it is about."""
    try:
        yield
    except LowerkitError as error:
        raise LowerkitError(f"on {name}: {error}") from error

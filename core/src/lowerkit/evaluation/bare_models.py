"""Evaluates a model that takes and returns tensors: a classifier, or a segmenter with a score for each pixel."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from lowerkit.errors import LowerkitError
from lowerkit.evaluation.job import CallableMethods, Case, EvaluationJob, Predict, errors_about
from lowerkit.evaluation.labels import Classes
from lowerkit.evaluation.loaders import FittedCall, fit_calls, is_data
from lowerkit.evaluation.measures.accuracy import TOP, Best, TopAccuracy
from lowerkit.evaluation.measures.measure import TaskMeasure
from lowerkit.evaluation.measures.pixel_overlap import MeanIou
from lowerkit.evaluation.pictures import show_tensor
from lowerkit.runtime.signature import structure
from lowerkit.runtime.signature.signature import Signature

# transformers and torchvision's segmenters return their scores under these keys.
_KEYS_OF_SCORES = ("logits", "out")
_MAKE_A_TASK = "For any other model, lower it as a task, which knows how to prepare an input and read the result"


def make_bare_job(
    data: Any, method: str, signature: Signature, call_once: Callable[[Any], Any], what: str
) -> EvaluationJob:
    """Return the job for one method. The shape of its scores tells which measure it has.

    Args:
        call_once: Takes flat inputs, and returns the method's result.
        what: Names the data in a message, as "validation".
    """
    if not is_data(data):
        raise LowerkitError(
            f"a program without a task takes only tensors, so the {what} data must be a DataLoader, a Dataset or "
            f"another iterable of (tensor, label), not {type(data).__name__}. "
            "To read a folder, lower the model as a task"
        )
    if signature.stateful:
        raise LowerkitError(f"{method!r} has state, so its results depend on the order of the data. {_MAKE_A_TASK}")
    calls = fit_calls(data, signature, what)
    if (first := next(calls, None)) is None:
        raise LowerkitError(f"the {what} data is empty, or a generator that has been read")
    scores = _find_scores(call_once(first.inputs))
    classes = Classes([f"class {number}" for number in range(scores.shape[1])])
    measure = TopAccuracy(classes) if scores.ndim == 2 else MeanIou(classes)
    cases = _list_cases(itertools.chain([first], calls), measure, what)
    return EvaluationJob(measure, cases, partial(_make_predictor, method, signature, measure), "sample", _show)


def call_flat(function: Callable[..., Any], signature: Signature, inputs: Sequence[Any]) -> Any:
    """Call a model or a method with flat inputs. They are copies, since it may write to them."""
    leaves = (x.clone() if isinstance(x, torch.Tensor) else x for x in inputs)
    named = {name: structure.build(tree, leaves) for name, tree in signature.arguments.items()}
    args = [named.pop(name) for name in list(itertools.takewhile(named.__contains__, signature.positional))]
    return function(*args, **named)


def _list_cases(calls: Iterable[FittedCall], measure: TaskMeasure, what: str) -> Iterator[Case]:
    for place, call in enumerate(calls):
        with errors_about(name := f"call {place} of the {what} data"):
            truths = None if call.labels is None else list(map(measure.read_truth, call.labels))
        # These are copies, since a loader may fill one buffer again and again.
        yield Case([x.clone() if isinstance(x, torch.Tensor) else x for x in call.inputs], name, truths, call.count)


def _make_predictor(method: str, signature: Signature, measure: TaskMeasure, methods: CallableMethods) -> Predict:
    def predict(inputs: Sequence[Any]) -> list[Any]:
        scores = _find_scores(call_flat(methods[method], signature, inputs))
        if isinstance(measure, MeanIou):
            return list(map(measure.read_pixels, scores.argmax(1)))
        return list(map(_list_best, scores.float()))

    return predict


def _find_scores(result: Any) -> torch.Tensor:
    """Return scores of [batch, classes] or of [batch, classes, height, width]."""
    if isinstance(result, Mapping) and result:
        result = result[next((key for key in _KEYS_OF_SCORES if key in result), next(iter(result)))]
    elif isinstance(result, list | tuple) and result:
        result = result[0]
    if isinstance(result, torch.Tensor) and (result.is_floating_point() or result.dtype == torch.int8):
        scores = result[None] if result.ndim == 1 else result
        scores = scores[:, :, 0, 0] if scores.shape[2:] == (1, 1) else scores
        if scores.ndim in (2, 4) and scores.shape[1] > 1:
            return scores
    found = f"{result.dtype} of {list(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
    raise LowerkitError(
        "a model without a task is evaluated by its first output, which must have the scores of at least two classes "
        f"as [batch, classes] or [batch, classes, height, width], and not {found}. {_MAKE_A_TASK}"
    )


def _list_best(scores: torch.Tensor) -> Best:
    """Scores that are no probabilities are taken for logits. Those with a NaN choose no class."""
    if scores.isnan().any():
        return {}
    best = scores.argsort(descending=True, stable=True)[:TOP]
    shares = scores if scores.min() >= 0 and scores.max() <= 1 else scores.softmax(0)
    return dict(zip(best.tolist(), shares[best].tolist(), strict=True))


def _show(case: Case, row: int) -> Any:
    images = [x for x in case.given if isinstance(x, torch.Tensor) and x.ndim == 4 and row < len(x)]
    return (show_tensor(images[0][row]) if images else None) or ""

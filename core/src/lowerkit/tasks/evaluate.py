"""`evaluate`: how well a program does its task on the user's data."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from lowerkit.errors import LowerkitError
from lowerkit.evaluation.bare_models import call_flat, make_bare_job
from lowerkit.evaluation.job import EvaluationJob, Predict, make_torch_predictor
from lowerkit.evaluation.result import Evaluation
from lowerkit.evaluation.scorecard import Scorecard, answer
from lowerkit.program import Program
from lowerkit.runtime.runner import Runner, load
from lowerkit.settings import read_picture_count
from lowerkit.tasks.evaluation.evaluators import make_evaluator, read_classes
from lowerkit.tasks.pipeline import Pipeline
from lowerkit.tasks.plan import list_modules
from lowerkit.tasks.recipe import Recipe
from lowerkit.tasks.registry import find_task
from lowerkit.tasks.stored import TOKENIZER, StoredTask, read_task


def evaluate(program: Any, data: Any, *, reference: Any = None, pictures: int = 0, **options: Any) -> Evaluation:
    """Run a program on your data, and return its task's own measure: top-1 and top-5, mAP, mIoU, WER or perplexity.

    Args:
        program: What `lower`, `load` or `pipeline` returns, or the path or the bytes of a .pte. Without a task it
            must be a classifier or a segmenter.
        data: A folder for each class, COCO's or YOLO's annotations, or another path that docs/evaluation.md lists. Or
            a DataLoader, a Dataset or any iterable of `(input, label)`, of any batch size. It is read once.
        reference: The float model, as it was given to `lower`, or a program of it. The result then has the change,
            with its confidence interval. For data without labels it has the agreement of the two.
        pictures: The number of inputs to show in the result, of those on which the two differ most. They are your
            data, so by default they are only named.
        **options: Those of the task's pipeline, such as `language`.

    Raises:
        LowerkitError: If the task has no measure, or the data does not fit the program.
    """
    if read_picture_count(pictures) and reference is None:
        raise LowerkitError("pictures show where the program differs from the float model, so give that as reference")
    runner = _load_runner(program, "program")
    if stored := read_task(runner.contents.data, runner.contents.name):
        job, predict_in_float = _plan_task(stored, data, reference, options)
    elif options:
        raise LowerkitError(f"a program without a task takes no option {next(iter(options))}")
    else:
        job, predict_in_float = _plan_bare_model(runner, data, reference)
    scorecard = Scorecard(job, pictures)
    scorecard.run(job.make_predictor(runner), answer(job.cases, predict_in_float))
    return Evaluation(scorecard.describe())


def _plan_task(
    stored: StoredTask, data: Any, reference: Any, options: Mapping[str, Any]
) -> tuple[EvaluationJob, Predict | None]:
    evaluator, predict = make_evaluator(stored, options), None
    if isinstance(reference, Recipe):
        _require_alike(stored, reference.stored)
        modules = list_modules(reference.methods)
        predict = make_torch_predictor(evaluator.make_predictor(reference.stored, modules), modules)
    elif isinstance(reference, nn.Module):
        raise LowerkitError(
            "a module alone does not say how its input is prepared. For a task, the reference is what was given to "
            "lower, such as the result of pretrained(), or else a program of that"
        )
    elif reference is not None:
        runner = _load_runner(reference, "reference")
        other = _require_alike(stored, read_task(runner.contents.data, runner.contents.name))
        predict = evaluator.make_predictor(other, runner)
    return evaluator.make_job(data, "evaluation"), predict


def _plan_bare_model(runner: Runner, data: Any, reference: Any) -> tuple[EvaluationJob, Predict | None]:
    method = runner.contents.main_method
    signature = runner.contents.signature(method)
    job = make_bare_job(data, method, signature, partial(call_flat, runner[method], signature), "evaluation")
    if isinstance(reference, ExportedProgram):
        reference = reference.module()
    if isinstance(reference, nn.Module):
        return job, make_torch_predictor(job.make_predictor({method: reference}), {method: reference})
    return job, None if reference is None else job.make_predictor({method: _load_runner(reference, "reference")})


def _load_runner(given: Any, what: str) -> Runner:
    """Return a runner whose state is not that of the user's own."""
    if isinstance(given, str | os.PathLike | bytes | bytearray | memoryview):
        return load(given)  # type: ignore[arg-type]
    if isinstance(given, Program):
        given = given._load()
    elif isinstance(given, Pipeline):
        given = given._handler.methods
    if not isinstance(given, Runner):
        forms = "the float module, " if what == "reference" else ""
        raise LowerkitError(
            f"the {what} must be {forms}what lower, load or pipeline returns, or the path of a .pte, not "
            f"{type(given).__name__}"
        )
    contents, loadable = given.contents, given.loadable
    if not any(signature.stateful for signature in contents.signatures.values()):
        return given
    return Runner(contents.data, contents.name, simulators=loadable.simulators, weights=loadable.weights)


def _require_alike(stored: StoredTask, other: StoredTask | None) -> StoredTask:
    """Refuse a reference whose results would not mean what the program's do."""
    if other is None or other.name != stored.name:
        raise LowerkitError(
            f"the program is for {stored.name}, and the reference for {other.name if other else 'no task'}"
        )
    if read_classes(stored).names != read_classes(other).names:
        raise LowerkitError("the program and the reference have different labels, so they are not of the same model")
    if find_task(stored.name).measure == "perplexity":
        if stored.files[TOKENIZER] != other.files[TOKENIZER]:
            raise LowerkitError("the program and the reference have different tokenizers, so their perplexities differ")
        if other.settings["cache_length"] < (length := stored.settings["cache_length"]):
            raise LowerkitError(
                f"the reference must take as many tokens as the program, so give it max_length={length}"
            )
    return other

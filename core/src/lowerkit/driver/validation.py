"""Sets up `Quantize(validation=...)`, and adds to the report what the finished program scores on that data."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn
from torch.export import ExportedProgram

from lowerkit.errors import LowerkitError
from lowerkit.evaluation.validation import Validation
from lowerkit.protocols import Findings, Finished, Plan
from lowerkit.report.evaluation import describe_missed_bound
from lowerkit.settings import Request


def add_validation(requests: Sequence[Request], plan: Plan) -> tuple[list[Request], Validation | None]:
    """Return the requests with the validation that they share, if the user has asked for one."""
    asking = {one.name: one.quantize for one in requests if one.quantize and one.quantize.validation is not None}
    if not asking:
        return list(requests), None
    if len(asking) > 1 and not plan.make_evaluation:
        raise LowerkitError(
            f"validation is for one method of a model without a task, and {' and '.join(asking)} have it. Give it "
            "in the Method(quantize=...) of that one"
        )
    needed = [one for one in requests if plan.make_evaluation or one.name in asking]
    modules = {one.name: _as_module(one.model) for one in needed}
    validation = Validation(next(iter(asking.values())), modules, asking, plan.make_evaluation)
    return [replace(one, validation=validation) if one.name in asking else one for one in requests], validation


def evaluate_finished(validation: Validation | None, program: Finished) -> Findings:
    if not validation:
        return Findings()
    if not program.load:
        return Findings(warnings=["the program was not run on the validation data, since it was not verified here"])
    evaluation = validation.describe(program.load())
    return Findings({"evaluation": evaluation}, list(filter(None, [describe_missed_bound(evaluation)])))


def _as_module(model: nn.Module | ExportedProgram) -> nn.Module:
    return model.module() if isinstance(model, ExportedProgram) else model

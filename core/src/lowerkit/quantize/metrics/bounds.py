"""The accuracy that a quantized method must keep: the user's own bound, or that of its mode."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.quantize.metrics.loss import Loss
from lowerkit.quantize.metrics.measures import Kl, Measure, Sqnr
from lowerkit.quantize.metrics.outputs import OutputRoles
from lowerkit.settings import AUTO, FP16, Request

# Without a bound of the user's, "fp16" keeps the noise under 0.6% of the signal.
_SQNR_OF_FLOAT16 = 45.0
# "auto" keeps it under 6%.
_SQNR_OF_AUTO = 25.0
# Much of the noise in a language model's logits moves them all alike, or moves only those of unlikely tokens.
_KL_OF_AUTO = 0.05


@dataclass(frozen=True)
class Bound:
    # This is the bound as the user would write it, such as "min_sqnr=25".
    label: str
    # A score must be at least this.
    least: float
    # Layers are ranked by this, and it gives the score unless there is a `metric`.
    measure: Measure
    metric: Callable[[Callable[..., Any]], float] | None = None
    # Whether the bound is to hold on other inputs than those of validation.
    has_margin: bool = False
    # This puts a score of the metric into words.
    describe_metric: Callable[[float], str] = "a score of {:.4g}".format

    def read_score(self, loss: Loss) -> float:
        return self.measure.read_score(loss, with_margin=self.has_margin)

    def describe(self, score: float) -> str:
        return self.describe_metric(score) if self.metric else self.measure.describe_score(score)


def read_bound(request: Request, outputs: OutputRoles) -> Bound | None:
    settings, validation = request.quantize, request.validation
    assert settings
    is_auto = settings.mode == AUTO
    if validation and settings.max_drop:
        label, least = f"max_drop={settings.max_drop:g}", -validation.find_allowed_drop(request.name)
        metric = partial(validation.score, request.name)
        return Bound(label, least, outputs.measure, metric, describe_metric=validation.describe_score)
    if settings.metric and settings.min_metric is not None:
        return Bound(f"min_metric={settings.min_metric}", settings.min_metric, outputs.measure, settings.metric)
    max_kl, min_sqnr = settings.max_kl, settings.min_sqnr
    if max_kl is None and min_sqnr is None:
        if is_auto and outputs.is_language_model:
            max_kl = _KL_OF_AUTO
        elif is_auto or settings.modes == {FP16}:
            min_sqnr = _SQNR_OF_AUTO if is_auto else _SQNR_OF_FLOAT16
    if max_kl is not None:
        if not outputs.logits:
            raise LowerkitError(
                "max_kl needs an output of logits, which has the classes along its last dim and has not been through "
                "an activation or a norm. Give min_sqnr instead"
            )
        return Bound(f"max_kl={max_kl:g}", -max_kl, Kl(outputs.logits), has_margin=is_auto)
    return None if min_sqnr is None else Bound(f"min_sqnr={min_sqnr:g}", min_sqnr, Sqnr(), has_margin=is_auto)

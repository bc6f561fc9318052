"""The accuracy that a quantized method must keep: the user's own bound, or that of its mode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.model_state.user_code import running_users_code
from lowerkit.quantize.accuracy import Loss
from lowerkit.quantize.judge import Judge
from lowerkit.quantize.layers import Precisions
from lowerkit.quantize.measures import Kl, Measure, Sqnr
from lowerkit.quantize.study import Study
from lowerkit.settings import AUTO, FP16, Quantize

# Without a bound of the user's, "fp16" keeps the noise under 0.6% of the signal, and "auto" under 6%.
_SQNR_OF_FLOAT16, _SQNR_OF_AUTO = 45.0, 25.0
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
    # Whether the bound is to hold on other inputs than those that are judged.
    has_margin: bool = False

    def score(self, judge: Judge, precisions: Precisions) -> float:
        if not self.metric:
            return self.read_score(judge.measure(precisions))
        quantized_model = judge.make_function(precisions)
        with running_users_code("the metric"):
            return float(self.metric(quantized_model))

    def read_score(self, loss: Loss) -> float:
        return self.measure.read_score(loss, with_margin=self.has_margin)

    def describe(self, score: float) -> str:
        return f"a score of {score:.4g}" if self.metric else self.measure.describe_score(score)


def choose_measure(study: Study) -> Measure:
    """Return the measure that tells most of a method, for where the user has named none."""
    return Kl(study.logits) if study.is_language_model else Sqnr()


def read_bound(settings: Quantize, study: Study) -> Bound | None:
    is_auto = settings.mode == AUTO
    if settings.metric and settings.min_metric is not None:
        return Bound(f"min_metric={settings.min_metric}", settings.min_metric, choose_measure(study), settings.metric)
    max_kl, min_sqnr = settings.max_kl, settings.min_sqnr
    if max_kl is None and min_sqnr is None:
        if is_auto and study.is_language_model:
            max_kl = _KL_OF_AUTO
        elif is_auto or settings.modes == {FP16}:
            min_sqnr = _SQNR_OF_AUTO if is_auto else _SQNR_OF_FLOAT16
    if max_kl is not None:
        if not study.logits:
            raise LowerkitError(
                "max_kl needs an output of logits: one that is named so, or that a last linear layer gives, with the "
                "classes along its last dim. Give min_sqnr instead"
            )
        return Bound(f"max_kl={max_kl:g}", -max_kl, Kl(study.logits), has_margin=is_auto)
    return None if min_sqnr is None else Bound(f"min_sqnr={min_sqnr:g}", min_sqnr, Sqnr(), has_margin=is_auto)

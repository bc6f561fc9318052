"""The part of the report that tells how a method was quantized, and what that has cost."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from torch.fx import Node

from lowerkit import ir
from lowerkit.driver.method import Prepared
from lowerkit.driver.repair import Repairer
from lowerkit.ir.weights import list_weights, memory
from lowerkit.quantize.layers.groups import LayerGroup
from lowerkit.quantize.layers.precisions import Layer
from lowerkit.quantize.metrics.loss import NOISELESS
from lowerkit.quantize.metrics.measures import Kl
from lowerkit.quantize.mixed_precision.sensitivity import Ranking
from lowerkit.quantize.result import Quantization
from lowerkit.report.verdict import USELESS_KL
from lowerkit.settings import FLOAT, FP16, Quantize
from lowerkit.verify.accuracy import Accuracy


def describe_quantization(method: Prepared, accuracy: Accuracy | None, repairer: Repairer | None) -> dict[str, Any]:
    """There is no `accuracy` if the program was not run, and then the layers are not measured either."""
    quantization = method.quantization
    assert quantization and method.request.quantize
    noise = _describe_noise(accuracy) if accuracy else ""
    ranking = quantization.rank_by_sensitivity(is_urgent=bool(noise)) if accuracy and accuracy.sqnr else None
    noise_warning = _warn_of_noise(noise, ranking) if noise and ranking else ""
    return {
        "mode": method.request.quantize.mode,
        "sqnr_db": dict(accuracy.sqnr) if accuracy else {},
        "logits": _describe_logits(accuracy) if accuracy else {},
        "measured_on": accuracy.inputs if accuracy else None,
        "worst_on": dict(accuracy.worst_calls) if accuracy else {},
        "too_little_data": accuracy.too_few if accuracy else "",
        "bound": quantization.bound.label if quantization.bound else None,
        "judged_on": _name_validation_data(quantization, method.request.quantize),
        "trials": list(method.trials),
        "layers": list(_describe_layers(quantization, repairer, is_measured=bool(accuracy and accuracy.sqnr))),
        "harms": list(_describe_sensitivities(ranking)) if ranking else [],
        "harms_are_estimates": bool(ranking and ranking.are_estimates),
        "why_no_harms": ranking.why_not if ranking else "the program's loss was not measured",
        "is_noise": bool(noise),
        "notes": list(quantization.notes),
        "warning": " ".join(filter(None, [*quantization.warnings, noise_warning])),
    }


def _name_validation_data(quantization: Quantization, settings: Quantize) -> str | None:
    if not quantization.bound:
        return None
    if settings.max_drop:
        return "the validation data"
    return "the metric's own data" if quantization.bound.metric else quantization.validation.description


def name_op(node: Node) -> dict[str, str]:
    return {"op": ir.op_name(node), "module": ir.origin(node).module, "source": ir.origin(node).source}


def _describe_layers(
    quantization: Quantization, repairer: Repairer | None, *, is_measured: bool
) -> Iterator[dict[str, Any]]:
    layers = dict(quantization.layers)
    for node, reason in repairer.widened.items() if repairer else ():
        if (layer := layers.get(ir.identity(node))) and layer.precision == FP16:
            layers[ir.identity(node)] = replace(layer, precision=FLOAT, reason=reason)
    sqnrs = quantization.measure_each_layer() if is_measured else {}
    counted: set[Hashable] = set()
    for op_id, layer in layers.items():
        weights = frozenset(map(memory, list_weights(layer.node)))
        is_new = (weights, layer.precision) not in counted
        counted.add((weights, layer.precision))
        if is_new or not ir.has_mark(layer.node, ir.Mark.RECURRENT):  # The first step stands for them all.
            yield {
                **name_op(layer.node),
                "precision": layer.precision,
                "reason": layer.reason,
                "sqnr_db": sqnrs.get(op_id),
                "weight_bytes": _count_weight_bytes(layer, quantization) if is_new else 0,
            }


def _count_weight_bytes(layer: Layer, quantization: Quantization) -> int:
    if size := LayerGroup([layer.node], layer.precision).count_bytes(layer.precision, quantization.int4):
        return size
    size = sum(data.nbytes for data in list_weights(layer.node))
    return size // 2 if layer.precision == FP16 else size


def _describe_logits(accuracy: Accuracy) -> dict[str, Any]:
    return {
        name: {**one._asdict(), "worst_kl": accuracy.worst_kl[name], "is_certain": name in accuracy.certain_logits}
        for name, one in accuracy.logits.items()
    }


def _describe_sensitivities(ranking: Ranking) -> Iterator[dict[str, Any]]:
    total = sum(distortion for _, distortion in ranking.sensitivities)
    for group, distortion in ranking.sensitivities:
        ratio = -10 * math.log10(distortion) if distortion > 0 else NOISELESS
        yield {
            "op": ir.op_name(group.nodes[0]),
            "modules": list(dict.fromkeys(ir.origin(node).module for node in group.nodes)),
            "precision": group.precision,
            **({"kl": distortion} if isinstance(ranking.measure, Kl) else {"sqnr_db": min(ratio, NOISELESS)}),
            "share": distortion / total if total else 0.0,
        }


def _describe_noise(accuracy: Accuracy) -> str:
    """Return the worst output with what it has lost, if that makes it useless."""
    for name, ratio in sorted(accuracy.sqnr.items(), key=lambda one: one[1]):
        logits = accuracy.logits[name] if name in accuracy.certain_logits else None
        if logits and logits.kl > USELESS_KL:
            return (
                f"{name} with a KL divergence of {logits.kl:.2g}, and the same top choice in only "
                f"{logits.same_top_choice:.0%} of the rows"
            )
        if name in accuracy.noisy:
            return (
                f"{name} with an SQNR of {ratio:.1f} dB on {accuracy.worst_calls[name]}, so it is mostly noise, or "
                "else its small values are"
            )
    return ""


def _warn_of_noise(noise: str, ranking: Ranking) -> str:
    worst = ranking.sensitivities[:3]
    culprits = "; ".join(
        f"{ir.describe(group.nodes[-1])} ({ranking.measure.describe_distortion(distortion)})"
        for group, distortion in worst
    )
    return (
        f"quantization leaves {noise}. The ops that lose most by themselves: {culprits}. "
        "Use quantize='auto' or Quantize(min_sqnr=...), or skip them."
    )

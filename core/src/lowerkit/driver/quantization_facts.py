"""The part of the report that tells how a method was quantized, and what that has cost."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from torch.fx import Node

from lowerkit import ir
from lowerkit.driver.method import Prepared
from lowerkit.driver.repair import Repairer
from lowerkit.ir.weights import list_weights, memory
from lowerkit.quantize.job import Job
from lowerkit.quantize.layers import Layer
from lowerkit.quantize.result import Quantization
from lowerkit.quantize.units import Unit
from lowerkit.settings import FLOAT, FP16
from lowerkit.verify.accuracy import Accuracy
from lowerkit.verify.judge import name_results

# Below this many dB the noise is over a third of the signal.
_USELESS_SQNR = 9.0
# Logits that have moved so far give an answer about 0.6 of the probability that it had.
_USELESS_KL = 0.5
# Noise in logits is harmless if it leaves the top choice alone in this share of the rows, and the KL divergence small.
_ENOUGH_SAME_CHOICES = 0.5


def describe_quantization(method: Prepared, accuracy: Accuracy | None, repairer: Repairer | None) -> dict[str, Any]:
    """There is no `accuracy` if the program was not run, and then the layers are not measured either."""
    quantization = method.quantization
    assert quantization
    job = quantization.job
    noise_warning = _warn_of_noise(method, quantization, accuracy) if accuracy else ""
    return {
        "mode": job.settings.mode,
        "sqnr_db": dict(accuracy.sqnr) if accuracy else {},
        "logits": {name: one._asdict() for name, one in accuracy.logits.items()} if accuracy else {},
        "measured_on": accuracy.inputs if accuracy else None,
        "bound": job.bound.label if job.bound else None,
        "judged_on": _name_judged_data(job),
        "trials": [trial.to_json() for trial in method.trials],
        "layers": list(_describe_layers(quantization, repairer, is_measured=bool(accuracy and accuracy.sqnr))),
        "notes": list(quantization.notes),
        "warning": " ".join(filter(None, [*quantization.warnings, noise_warning])),
    }


def _name_judged_data(job: Job) -> str | None:
    if not job.bound:
        return None
    return "the metric's own data" if job.bound.metric else job.data.judged.description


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
    group_size = quantization.job.settings.group_size
    if size := Unit([layer.node], layer.precision).count_bytes(layer.precision, group_size):
        return size
    size = sum(data.nbytes for data in list_weights(layer.node))
    return size // 2 if layer.precision == FP16 else size


def _warn_of_noise(method: Prepared, quantization: Quantization, accuracy: Accuracy) -> str:
    names = name_results(method.reference)
    certain_logits = {names[index] for index in quantization.job.study.certain_logits}
    losses = []
    for name, ratio in sorted(accuracy.sqnr.items(), key=lambda one: one[1]):
        logits = accuracy.logits[name] if name in certain_logits else None
        if logits and logits.kl > _USELESS_KL:
            losses.append(
                f"{name} with a KL divergence of {logits.kl:.2g}, and the same top choice in only "
                f"{logits.same_top_choice:.0%} of the rows"
            )
        elif ratio < _USELESS_SQNR and not (logits and logits.same_top_choice >= _ENOUGH_SAME_CHOICES):
            losses.append(f"{name} with an SQNR of {ratio:.1f} dB, so it is mostly noise, or else its small values are")
    if not losses:
        return ""
    culprits = "; ".join(f"{ir.describe(node)} ({harm})" for node, harm in quantization.rank_by_harm()[:3])
    return (
        f"quantization leaves {losses[0]}. The ops that lose most by themselves: {culprits}. "
        "Use quantize='auto' or Quantize(min_sqnr=...), or skip them."
    )

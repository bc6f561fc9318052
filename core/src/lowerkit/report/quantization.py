"""The lines of the text report that tell of quantization."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from lowerkit.wording import cost, counted, in_bytes, in_percent, list_places, name_modules

_LAYERS_SHOWN = 3


def sum_up(facts: Mapping[str, Any]) -> Iterator[str]:
    for name, one in facts["quantization"].items():
        counts = Counter(layer["precision"] for layer in one["layers"])
        layers = ", ".join(f"{count} {precision}" for precision, count in counts.most_common()) or "no"
        layers += " layer" if counts.total() == 1 else " layers"
        loss = ", ".join(f"{output} {ratio:.1f} dB" for output, ratio in one["sqnr_db"].items()) or "not measured"
        mode = f"auto chose {_read_chosen_mode(one)}" if one["trials"] else one["mode"]
        yield f"Quantized {name} ({mode}): {layers}. SQNR against the float model: {loss}"
        for output, logits in one["logits"].items():
            # Any linear layer's result might be logits. It is told of as such only if the model or the user says so.
            if logits["is_certain"] or (one["bound"] or "").startswith("max_kl"):
                of_method = f" of {name}" if len(facts["quantization"]) > 1 else ""
                yield (
                    f"As logits, {output}{of_method} has a KL divergence of {logits['kl']:.2g} from the float model, "
                    f"and the same top choice in {logits['same_top_choice']:.1%} of {counted(logits['rows'], 'row')}, "
                    f"on {one['measured_on']}"
                )
        if one["warning"] and one["is_noise"]:  # The verdict has only the gist of it.
            yield f"WARNING: {one['warning']}"
        if ranked := one["harms"]:
            worst = (
                f"{name_modules(layer['modules'])} ({in_percent(layer['share'])})" for layer in ranked[:_LAYERS_SHOWN]
            )
            yield f"Most of the loss of {name} comes from: {', '.join(worst)}"


def give_details(facts: Mapping[str, Any]) -> Iterator[str]:
    for name, one in facts["quantization"].items():
        if one["trials"]:
            yield f"Tried for {name}, with {one['bound']} on {one['judged_on']}:"
            yield from (f"  {describe_trial(trial)}" for trial in one["trials"])
    yield from _list_other_precisions(facts)
    for one in facts["quantization"].values():
        yield from one["notes"]


def describe_trial(trial: Mapping[str, Any]) -> str:
    """Return a line on one of the programs that "auto" has tried."""
    figures = [trial["accuracy"]] if trial["accuracy"] else []
    if trial["raised"]:
        figures.append(f"{counted(trial['raised'], 'layer')} in higher precision")
    if trial["size_bytes"] is not None:
        figures.append(in_bytes(trial["size_bytes"]))
    figures += [cost(trial[unit], unit) for unit in ("ms", "instructions") if unit in trial]
    return (
        f"{trial['mode']}: {', '.join(figures)} ({trial['outcome']})"
        if figures
        else f"{trial['mode']}: {trial['outcome']}"
    )


def _read_chosen_mode(one: Mapping[str, Any]) -> str:
    mode: str = next((trial["mode"] for trial in one["trials"] if trial["outcome"] == "chosen"), one["mode"])
    return mode


def _list_other_precisions(facts: Mapping[str, Any]) -> Iterator[str]:
    """Yield the layers that are not in the mode that was asked for."""
    groups = defaultdict(list)
    for one in facts["quantization"].values():
        for layer in one["layers"]:
            if layer["precision"] != _read_chosen_mode(one):
                groups[layer["precision"], layer["reason"]].append(layer)
    for (precision, reason), layers in groups.items():
        size = sum(layer["weight_bytes"] or 0 for layer in layers)
        weights = f" with {in_bytes(size)} of weights" if size else ""
        yield f"In {precision}: {counted(len(layers), 'layer')}{weights} ({reason}) {list_places(layers)}"

"""`tune=True`: gives each costly op the form that is fastest on the device.

A rule offers forms through `XnnGraph.choose`. Convolutions and matrix products get theirs from `layer_forms`.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from lowerkit.plugin import (
    Partition,
    Stored,
    Trial,
    Tuner,
    constant,
    example,
    qparams_of,
    tensor_types,
)
from lowerkit_xnnpack.float16 import use_float16
from lowerkit_xnnpack.form_choice import Group, apply_best_forms, list_large_layers
from lowerkit_xnnpack.fuse import fuse
from lowerkit_xnnpack.graph import DELEGATE_ID, XnnGraph, XnnValue, may_be_float16
from lowerkit_xnnpack.layer_forms import Form
from lowerkit_xnnpack.ops import rule
from lowerkit_xnnpack.serialize import serialize

aten = torch.ops.aten
# XNNPACK builds these from several passes or a matrix product, where a portable kernel needs one pass.
_EMULATED = (aten.cumsum.default, aten._log_softmax.default, aten.native_layer_norm.default, aten.var.correction)
# With fewer elements than this an op takes too little time to tell its forms apart.
_MANY_ELEMENTS = 1 << 14
# A portable op costs another delegate call, and the layouts and fusions around it.
_PORTABLE_MARGIN = 0.7
# Float and integer kernels may round to neighbouring steps.
_TWO_STEPS = 2 / 127
# Two sound float16 kernels differ by this much, which is most of what verification allows either.
_FLOAT16_ERROR = 8e-3


def choose(
    tuner: Tuner, what: str, forms: Mapping[str, Callable[..., XnnValue]], operands: Sequence[XnnValue | None]
) -> str:
    """Return the name of the fastest form of an op, for `XnnGraph.choose`."""
    usual_name, usual_form = next(iter(forms.items()))
    computed = [x for x in operands if x and x.data is None]
    if not computed or max(math.prod(map(example, x.shape)) for x in computed) < _MANY_ELEMENTS:
        return usual_name
    in_float16 = computed[0].graph.is_marking
    # Every form must leave its result in this order, so that the results can be compared.
    order = usual_form(*_copy_operands(operands, XnnGraph())).order

    def make_trial(form: Callable[..., XnnValue]) -> Trial:
        graph = XnnGraph(in_float16=in_float16)
        result = form(*_copy_operands(operands, graph))
        return _make_trial(graph.inputs, fuse([result.arranged(order).node]))

    trials = {name: partial(make_trial, form) for name, form in forms.items()}
    key = [in_float16, *((x.shape, x.order) if x else None for x in operands)]
    blanks, error = [_make_blank(x.node) for x in computed], _allow_for(computed[0].dtype, in_float16=in_float16)
    return tuner.fastest(f"{what} of {_format_shape(computed[0].shape)}", trials, blanks, key=key, **error)


def _copy_operands(operands: Sequence[XnnValue | None], graph: XnnGraph) -> list[XnnValue | None]:
    """Return the operands in another graph, where each that is no constant is an input."""
    copies: list[XnnValue | None] = []
    for operand in operands:
        if operand is None:
            copies.append(None)
            continue
        node = operand.node
        if operand.data is None:
            node = _make_input(node)
            graph.inputs.append(node)
        copies.append(replace(operand, graph=graph, node=node, unexpanded=None))
    return copies


def why_portable(node: Node, tuner: Tuner) -> str:
    """Return a reason to decline the op if its portable kernel is much faster, and otherwise an empty string."""
    inputs = tuple(x for x in node.all_input_nodes if constant(x) is None)
    if node.target not in _EMULATED or len(inputs) != 1 or not (x := tensor_types(inputs[0])[0]).is_static():
        return ""
    if x.dtype != torch.float32 or math.prod(map(example, x.shape)) < _MANY_ELEMENTS:
        return ""

    def delegated() -> Trial:
        graph = XnnGraph()
        getitems = tuple(node.users) if len(tensor_types(node)) > 1 else ()
        results = rule.emit(Partition((node, *getitems), inputs, getitems or (node,), {}), graph)
        return _make_trial(graph.inputs, fuse([result.node for result in results]))

    key = [x for x in (*node.args, *node.kwargs.items()) if not isinstance(x, Node)]
    forms: dict[str, Any] = {"delegated": delegated, "portable": lambda: node}
    if tuner.fastest(str(node.target), forms, [torch.empty(tuple(map(example, x.shape)))], key=key) == "portable":
        choice = tuner.choices[-1]
        usual, portable = (choice.ms or choice.instructions).values()
        if portable < _PORTABLE_MARGIN * usual:
            unit = "ms" if choice.ms else "instructions"
            return f"tuning found the portable kernel faster on {choice.cpu}: {portable:.2g} {unit} to {usual:.2g}"
    return ""


class _MeasuredGroup(Group):
    """Layers that take the form which is fastest on the device."""

    def __init__(self, layers: Sequence[Stored], forms: Mapping[str, Form], tuner: Tuner) -> None:
        super().__init__(layers, forms)
        self._tuner = tuner
        # This is what the report says. There is none if the forms could not be measured.
        self.choice: Any = None

    def find_best_form(self, ruled_out: Collection[str]) -> tuple[str, float]:
        first, x = self.layers[0], self.layers[0].inputs[0]
        weights = ", ".join(_format_shape(layer.inputs[1].shape) for layer in self.layers)
        what = f"{first.kind} of {_format_shape(x.shape)} by {weights}"
        trials = {name: partial(make_trial_of_form, form, x) for name, form in self.forms.items()}
        error = _allow_for(first.dtype, in_float16=may_be_float16(first))
        count = len(self._tuner.choices)
        chosen = self._tuner.fastest(what, trials, [_make_blank(x)], key=first.params, avoid=ruled_out, **error)
        if not self._tuner.choices[count:]:
            return chosen, 0
        self.choice = self._tuner.choices.pop()
        costs = self.choice.ms or self.choice.instructions
        return chosen, costs[self.usual] - costs[chosen]


def tune_layers(outputs: Sequence[Stored], tuner: Tuner, max_growth: float | None) -> list[Stored]:
    """Give each large layer its fastest form, in place, and return the graph's new outputs."""
    groups = [_MeasuredGroup(layers, forms, tuner) for layers, forms in list_large_layers(outputs)]
    outputs = apply_best_forms(outputs, groups, max_growth)
    tuner.choices += [group.choice for group in groups if group.choice]
    return outputs


def _allow_for(dtype: torch.dtype, *, in_float16: bool) -> dict[str, Any]:
    """Return the `error` for `Tuner.fastest`, if an op's precision needs more than the default."""
    if dtype == torch.int8:
        return {"error": _TWO_STEPS}
    return {"error": _FLOAT16_ERROR} if in_float16 else {}


def make_trial_of_form(form: Form, x: Stored) -> Trial:
    """Return a delegate call that computes only the form, from an input like `x`."""
    return _make_trial([given := _make_input(x)], form.build(given))


def _make_trial(inputs: Sequence[Stored], results: Sequence[Stored]) -> Trial:
    results, _ = use_float16(results)
    return Trial(replace(serialize(inputs, results), delegate_id=DELEGATE_ID), list(map(_make_blank, results)))


def _make_input(like: Stored) -> Stored:
    return Stored("Input", like.shape, like.dtype, qparams=qparams_of(like) if like.dtype == torch.int8 else None)


def _make_blank(node: Stored) -> torch.Tensor:
    return torch.empty(tuple(map(example, node.shape)), dtype=node.dtype, device="meta")


def _format_shape(shape: Sequence[Any]) -> str:
    return "x".join(str(example(size)) for size in shape)

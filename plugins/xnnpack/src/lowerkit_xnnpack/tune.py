"""`tune=True`: gives each costly op the form that is fastest on the device.

A rule offers forms through `XnnGraph.choose`. Convolutions and matrix products get theirs from `layer_forms`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
    in_order,
    qparams_of,
    rewrite_nodes,
    tensor_types,
)
from lowerkit_xnnpack.float16 import use_float16
from lowerkit_xnnpack.fuse import fuse
from lowerkit_xnnpack.graph import DELEGATE_ID, XnnGraph, XnnValue, may_be_float16
from lowerkit_xnnpack.layer_forms import Form, group_layers, list_forms
from lowerkit_xnnpack.ops import rule
from lowerkit_xnnpack.serialize import serialize

aten = torch.ops.aten
# XNNPACK builds these from several passes or a matrix product, where a portable kernel needs one pass.
_EMULATED = (aten.cumsum.default, aten._log_softmax.default, aten.native_layer_norm.default, aten.var.correction)
# With fewer elements or multiply-adds than these an op takes too little time to tell its forms apart.
_MANY_ELEMENTS, _MANY_PRODUCTS = 1 << 14, 1 << 19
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


@dataclass
class _Group:
    """Layers that take a form together, and the forms that they may not take."""

    layers: Sequence[Stored]
    forms: Mapping[str, Form]
    ruled_out: set[str] = field(default_factory=set)
    # These are set by `choose`. There is no choice if the forms could not be measured.
    chosen: str = ""
    choice: Any = None
    added_bytes: int = 0

    def choose(self, tuner: Tuner) -> None:
        first, x = self.layers[0], self.layers[0].inputs[0]
        weights = ", ".join(_format_shape(layer.inputs[1].shape) for layer in self.layers)
        what = f"{first.kind} of {_format_shape(x.shape)} by {weights}"
        trials = {name: partial(_make_trial_of_form, form, x) for name, form in self.forms.items()}
        error = _allow_for(first.dtype, in_float16=may_be_float16(first))
        count = len(tuner.choices)
        self.chosen = tuner.fastest(what, trials, [_make_blank(x)], key=first.params, avoid=self.ruled_out, **error)
        self.choice = tuner.choices.pop() if tuner.choices[count:] else None

    def weigh(self) -> None:
        x = _make_input(self.layers[0].inputs[0])
        usual, chosen = next(iter(self.forms.values())), self.forms[self.chosen]
        self.added_bytes = _count_constant_bytes(chosen(x)) - _count_constant_bytes(usual(x))

    @property
    def saving_per_byte(self) -> float:
        costs = self.choice.ms or self.choice.instructions
        return float((next(iter(costs.values())) - costs[self.chosen]) / self.added_bytes)


def tune_layers(outputs: Sequence[Stored], tuner: Tuner, max_growth: float | None) -> list[Stored]:
    """Give each large layer its fastest form, in place, and return the graph's new outputs."""
    groups = []
    for layers in group_layers(outputs):
        products = math.prod(map(example, layers[0].shape[:-1] + layers[0].inputs[1].shape))
        if products >= _MANY_PRODUCTS and len(forms := list_forms(layers)) > 1:
            groups.append(_Group(layers, forms))
            groups[-1].choose(tuner)
    if max_growth is not None:
        _limit_growth(groups, tuner, (max_growth - 1) * _count_constant_bytes(outputs))
    tuner.choices += [group.choice for group in groups if group.choice]

    group_of = {layer: group for group in groups for layer in group.layers}
    replacements: dict[Stored, Stored] = {}

    def apply_form(node: Stored) -> Stored | None:
        if (group := group_of.get(node)) and node not in replacements:  # The first layer of a group replaces them all.
            replacements.update(zip(group.layers, group.forms[group.chosen](node.inputs[0]), strict=True))
        return replacements.get(node)

    return rewrite_nodes(outputs, apply_form)


def _limit_growth(groups: Sequence[_Group], tuner: Tuner, most_bytes: float) -> None:
    """Rule out the forms that save least for their bytes, until the chosen ones add no more than `most_bytes`."""
    for group in groups:
        group.weigh()
    while sum(group.added_bytes for group in groups) > most_bytes:
        worst = min((group for group in groups if group.added_bytes > 0), key=lambda group: group.saving_per_byte)
        worst.ruled_out.add(worst.chosen)
        worst.choose(tuner)
        worst.weigh()


def _count_constant_bytes(outputs: Sequence[Stored]) -> int:
    return sum(node.data.nbytes for node in in_order(outputs) if node.data is not None)


def _allow_for(dtype: torch.dtype, *, in_float16: bool) -> dict[str, Any]:
    """Return the `error` for `Tuner.fastest`, if an op's precision needs more than the default."""
    if dtype == torch.int8:
        return {"error": _TWO_STEPS}
    return {"error": _FLOAT16_ERROR} if in_float16 else {}


def _make_trial_of_form(form: Form, x: Stored) -> Trial:
    return _make_trial([given := _make_input(x)], form(given))


def _make_trial(inputs: Sequence[Stored], results: Sequence[Stored]) -> Trial:
    results, _ = use_float16(results)
    return Trial(replace(serialize(inputs, results), delegate_id=DELEGATE_ID), list(map(_make_blank, results)))


def _make_input(like: Stored) -> Stored:
    return Stored("Input", like.shape, like.dtype, qparams=qparams_of(like) if like.dtype == torch.int8 else None)


def _make_blank(node: Stored) -> torch.Tensor:
    return torch.empty(tuple(map(example, node.shape)), dtype=node.dtype, device="meta")


def _format_shape(shape: Sequence[Any]) -> str:
    return "x".join(str(example(size)) for size in shape)

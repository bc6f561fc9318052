"""Tells what the outputs of a method are: which are logits, and which have rows of padding that are not judged.

A module may declare that in its `QuantizationHints`. What it does not declare is read from the graph and the data.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.protocols import QuantizationHints
from lowerkit.quantize.calibration.splits import Splits, find_declared_input
from lowerkit.quantize.metrics.measures import Kl, Measure, Sqnr
from lowerkit.quantize.metrics.padding import find_padding_masks
from lowerkit.runtime.signature import structure
from lowerkit.runtime.signature.signature import Signature

aten = torch.ops.aten
_RANKINGS = frozenset({"argmax", "argmin", "argsort", "nms", "sort", "topk"})
# What these ops give are logits if their operand is.
_KEEPING_LOGITS = frozenset({"_to_copy", "view", "select", "slice", "squeeze", "unsqueeze", "_log_softmax"})
# A head may scale, shift, cap or mask its logits with these.
_ADJUSTING_LOGITS = _KEEPING_LOGITS | {"add", "div", "masked_fill", "mul", "sub", "tanh"}
# What these ops give are features or probabilities.
_ACTIVATIONS = frozenset(
    "_softmax gelu hardswish hardtanh leaky_relu native_layer_norm relu rms_norm sigmoid silu tanh".split()
)


@dataclass(frozen=True)
class OutputRoles:
    """What is known of a method's results, by their places among the runtime's, whichever layers are quantized."""

    # These are logits, or can be read as such.
    logits: frozenset[int]
    # These are logits beyond doubt: the module declares them, or they have a score for each token of its vocabulary.
    certain_logits: frozenset[int]
    # For each result that has a row for each token, this is the place of the input that is 0 for padding.
    masks: Mapping[int, int]
    # Whether the method ranks or selects values, as a detector does. The least noise can then reorder its results.
    selects: bool
    is_language_model: bool
    # This is the layer that gives a language model's logits, if one does.
    lm_head: OpId | None
    # These ops pick a language model's last token. Calibration bypasses them to get logits for every position.
    picking_last_token: frozenset[OpId]

    @property
    def measure(self) -> Measure:
        """The measure that tells most of the method, for where the user has named none."""
        return Kl(self.logits) if self.is_language_model else Sqnr()

    def drop_padding(self, results: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """Return the results without the rows of padding, which mean nothing, and which the least noise can upset."""
        return [x[inputs[self.masks[place]] != 0] if place in self.masks else x for place, x in enumerate(results)]


def find_output_roles(
    method: MethodGraph, signature: Signature, hints: QuantizationHints, data: Splits, *, needs_logits: bool
) -> OutputRoles:
    """With `needs_logits`, the user's bound says that there are logits, so any result that may be such counts."""
    first = len(signature.written)
    results = {place: result for place, result in enumerate(method.results, first) if _has_classes(result)}
    names = dict(enumerate(structure.leaf_names(signature.outputs, "output"), first))
    for name in set(hints.logits).difference(names.values()):
        raise LowerkitError(
            f"QuantizationHints has {name!r} in logits, but the method's outputs are {', '.join(names.values())}"
        )
    if hints.logits or hints.is_language_model:
        logits = certain = {place for place in results if names[place] in hints.logits or not hints.logits}
    else:
        scores = {place: result for place, result in results.items() if not _ends_in_an_activation(result)}
        certain = {place for place, result in scores.items() if _scores_the_vocabulary(result, method)}
        logits = certain | {place for place, result in scores.items() if _find_last_product(result)}
        logits = logits or (set(scores) if needs_logits else set())

    head = _find_last_product(method.results[0]) if hints.is_language_model else None
    picking = _find_picking_of_last_token(method.results[0]) if hints.is_language_model else []
    declared_mask = find_declared_input(signature, hints.padding_mask, "padding_mask")
    return OutputRoles(
        logits=frozenset(logits),
        certain_logits=frozenset(certain),
        masks=find_padding_masks(method, first, declared_mask, data.given or data.example),
        selects=any(op_info.family(op) in _RANKINGS or ir.has_mark(op, ir.Mark.FINDS_A_SIZE) for op in method.ops()),
        is_language_model=hints.is_language_model,
        lm_head=ir.identity(head) if head else None,
        picking_last_token=frozenset(map(ir.identity, picking)),
    )


def _has_classes(result: object) -> bool:
    value = ir.value(result) if isinstance(result, Node) else None
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim()):
        return False
    return isinstance(value.shape[-1], int) and value.shape[-1] > 1


def _skip(result: Node, families: Collection[str]) -> Node:
    """Return the last op before a result that is of none of these families."""
    while op_info.family(result) in families:
        result = result.all_input_nodes[0]
    return result


def _ends_in_an_activation(result: Node) -> bool:
    last = _skip(result, _KEEPING_LOGITS)
    return op_info.family(last.all_input_nodes[0] if ir.is_getitem(last) else last) in _ACTIVATIONS


def _find_last_product(result: Node, through: Collection[str] = _KEEPING_LOGITS) -> Node | None:
    """Return the linear layer that gives a result, as a classifier's last does, if its classes are still last."""
    node = _skip(result, through)
    is_product = node.target in op_info.PRODUCTS_WITH_WEIGHTS and op_info.weight_of(node) is not None
    return node if is_product and ir.value(node).shape[-1] == ir.value(result).shape[-1] else None


def _scores_the_vocabulary(result: Node, method: MethodGraph) -> bool:
    """Return whether a last linear layer gives a score for each row of the method's longest embedding table."""
    tables = [ir.largest_shape(op.all_input_nodes[0]) for op in method.ops() if op.target is aten.embedding.default]
    rows, width = max(map(tuple, tables), default=(0, 0))
    return width < rows == ir.value(result).shape[-1] and _find_last_product(result, _ADJUSTING_LOGITS) is not None


def _find_picking_of_last_token(result: Node) -> list[Node]:
    """Return the `select` at the end, and the ops that pick the last tokens before the head, if any do.

    Those are the pair with which `drop_unused_rows` has moved the `select` up, or the model's own `index`.
    """
    result = _skip(result, ["_to_copy"])  # A model in half precision is computed in float32.
    if result.target is not aten.select.int:
        return []
    head = result.all_input_nodes[0]
    index = _skip(head, {*_ADJUSTING_LOGITS, "linear"} - {"view"})  # A view would name the number of tokens.
    if index.target is aten.index.Tensor and ir.data_dependent_sizes(head):
        return [result, index]
    if head.target is not aten.linear.default or (rows := head.all_input_nodes[0]).target is not aten.unsqueeze.default:
        return [result]
    row = rows.all_input_nodes[0]
    return [result, rows, row] if row.target is aten.select.int else [result]

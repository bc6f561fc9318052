"""Runs copies of one method in PyTorch, on calibration data, to learn what quantizing them will do."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import LowerkitError, summary
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.ir.evaluate import Observer, Watcher, run
from lowerkit.ir.types import type_of
from lowerkit.logs import show_progress
from lowerkit.quantize.batches import Batches
from lowerkit.runtime.signature import structure
from lowerkit.runtime.signature.signature import Signature

aten = torch.ops.aten
# The logits of a long text are too large to keep, so those of only so many of its tokens are judged.
_MOST_TOKENS = 128
_RANKINGS = frozenset({"argmax", "argmin", "argsort", "nms", "sort", "topk"})


@dataclass(frozen=True)
class Study:
    """What is known of a method's results, whichever of its layers are quantized."""

    signature: Signature
    # By their places among the runtime's results, these are logits, or can be read as such.
    logits: frozenset[int]
    # The model says so of these, by their names or by being a language model.
    certain_logits: frozenset[int]
    is_language_model: bool
    # These ops pick a language model's last token. Without them a text tells of all its tokens, for the same work.
    picking_last_token: frozenset[OpId]
    # For each result that has a row for each token, this is the place of the input that tells which are padding.
    masks: Mapping[int, int]
    # This is the layer that gives a language model's logits, if one does.
    heads: frozenset[OpId]
    # Whether the method ranks or selects values, as a detector does. The least noise can then reorder its results.
    selects: bool

    @classmethod
    def of(cls, method: MethodGraph, signature: Signature, *, is_language_model: bool) -> "Study":
        logits, certain = set(), set()
        names = structure.leaf_names(signature.outputs, "output")
        for place, (name, result) in enumerate(zip(names, method.results, strict=True), len(signature.written)):
            if not _has_classes(result):
                continue
            if is_language_model or name.lower().endswith("logits"):
                certain.add(place)
            elif _find_last_product(result):
                logits.add(place)
        picking = _find_picking_of_last_token(method.results[0]) if is_language_model else []
        picking_ids = frozenset(map(ir.identity, picking))
        masks = _find_masks(method, signature)
        head = _find_last_product(method.results[0]) if is_language_model else None
        heads = frozenset([ir.identity(head)] if head else [])
        selects = any(op_info.family(op) in _RANKINGS or ir.has_mark(op, ir.Mark.FINDS_A_SIZE) for op in method.ops())
        all_logits = frozenset(logits | certain)
        return cls(signature, all_logits, frozenset(certain), is_language_model, picking_ids, masks, heads, selects)

    def drop_padding(self, results: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """Return the results without the rows of padding, which mean nothing, and which the least noise can upset."""
        return [x[inputs[self.masks[place]] != 0] if place in self.masks else x for place, x in enumerate(results)]

    def run_all(
        self,
        method: MethodGraph,
        batches: Batches,
        watcher: Watcher | None = None,
        observe: Observer | None = None,
        *,
        with_gradients: bool = False,
    ) -> Iterator[list[Any]]:
        """Yield the results for each batch of flat inputs. The method keeps its state from one to the next."""
        if self.picking_last_token:
            method = method.copy()
            for node in method.ops():
                if ir.identity(node) in self.picking_last_token:  # It keeps its id, by which observers know it.
                    node.target, node.args = aten.alias.default, node.args[:1]
        state: dict[str, torch.Tensor] = {}
        for place, inputs in zip(batches.places, batches, strict=True):
            try:
                results = run(method, inputs, state, watcher, observe, with_gradients=with_gradients)
            except (RuntimeError, IndexError) as error:
                raise LowerkitError(f"the model fails on calibration batch {place}: {summary(error)}") from error
            if self.picking_last_token:
                results = [results[0][:, :: math.ceil(results[0].shape[1] / _MOST_TOKENS)].contiguous()]
            yield self.drop_padding(results, inputs)

    def watch(
        self,
        method: MethodGraph,
        batches: Batches,
        activity: str,
        watcher: Watcher | None = None,
        observe: Observer | None = None,
    ) -> None:
        """Run all the batches for the sake of what happens on the way, and show the progress as `activity`."""
        with show_progress(self.run_all(method, batches, watcher, observe), activity, "batch", len(batches)) as runs:
            for _ in runs:
                pass


def _find_masks(method: MethodGraph, signature: Signature) -> dict[int, int]:
    """Return `Study.masks`. Only the name that transformers gives a mask says for sure what its zeros mean."""
    names = [slot.name for slot in signature.inputs]
    if "attention_mask" not in names or any(name.startswith("decoder") for name in names):
        return {}
    place = names.index("attention_mask")
    mask = ir.value(method.inputs[place])
    if not isinstance(mask, torch.Tensor) or mask.is_floating_point() or mask.dim() != 2:
        return {}
    masks = {}
    for index, result in enumerate(method.results, len(signature.written)):
        value = ir.value(result) if isinstance(result, Node) else None
        if isinstance(value, torch.Tensor) and value.dim() == 3 and type_of(value).shape[:2] == type_of(mask).shape:
            masks[index] = place
    return masks


def _has_classes(result: object) -> bool:
    value = ir.value(result) if isinstance(result, Node) else None
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim()):
        return False
    return isinstance(value.shape[-1], int) and value.shape[-1] > 1


def _find_last_product(result: Node) -> Node | None:
    """Return the linear layer that gives a result, as a classifier's last does, if its classes are still last."""
    node, classes = result, ir.value(result).shape[-1]
    while op_info.family(node) in ("_to_copy", "view", "select", "slice", "squeeze", "unsqueeze", "_log_softmax"):
        node = node.all_input_nodes[0]
    is_product = node.target in op_info.PRODUCTS_WITH_WEIGHTS and op_info.weight_of(node) is not None
    return node if is_product and ir.value(node).shape[-1] == classes else None


def _find_picking_of_last_token(result: Node) -> list[Node]:
    """Return the `select` at the end, and the pair of ops with which `drop_unused_rows` has moved it up, if it has."""
    while result.target is aten._to_copy.default:  # A model in half precision is computed in float32.
        result = result.all_input_nodes[0]
    if result.target is not aten.select.int:
        return []
    head = result.all_input_nodes[0]
    if head.target is not aten.linear.default or (rows := head.all_input_nodes[0]).target is not aten.unsqueeze.default:
        return [result]
    row = rows.all_input_nodes[0]
    return [result, rows, row] if row.target is aten.select.int else [result]

"""What stays the same while one method is quantized, even in several modes, and how copies of it are run."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import LowerkitError, summary
from lowerkit.float16.operands import LAYERS
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.ir.evaluate import Observer, Watcher, run
from lowerkit.ir.weights import content_key, list_weights, memory
from lowerkit.protocols import QuantizationHints
from lowerkit.quantize.calibration.batches import Batch, Batches
from lowerkit.quantize.calibration.cache import CalibrationCache, open_cache
from lowerkit.quantize.calibration.splits import Splits
from lowerkit.quantize.calibration.variety import find_constant_inputs
from lowerkit.quantize.layers.roles import require_modes
from lowerkit.quantize.metrics.bounds import read_bound
from lowerkit.quantize.metrics.outputs import find_output_roles
from lowerkit.runtime.signature.signature import Signature
from lowerkit.settings import BEST, Request

aten = torch.ops.aten
# The logits of a long text are too large to keep, so those of only this number of its tokens are judged.
_MOST_TOKENS = 128


class Job:
    """The settings and the data with which one method is quantized.

    Attributes:
        model: The user's own model, to which the patterns in `settings` refer.
        validation: It scores programs by the task's own measure, if the user has given data for that.
        warnings: What the user must hear of the data.
    """

    def __init__(
        self,
        method: MethodGraph,
        request: Request,
        hints: QuantizationHints,
        signature: Signature,
        example: Batch,
        sharing: Collection[OpId],
    ) -> None:
        """`sharing` has the ops with a weight that another method has too."""
        assert request.quantize
        self.settings, self.model, self.backends = request.quantize, request.model, request.backends
        self.signature, self._method, self._sharing = signature, method, sharing
        require_modes(self.settings.modes, self.backends)
        self.data = Splits(method, request, hints, signature, example)
        needs_logits = self.settings.max_kl is not None
        self.outputs = find_output_roles(method, signature, hints, self.data, needs_logits=needs_logits)
        self.validation = request.validation
        if self.validation:
            self.validation.start(request.name, signature)
        self.bound = read_bound(request, self.outputs)
        self._require_finite_layers(method)
        self.warnings = [self.data.warning, self._warn_of_constant_inputs(method)]

    @property
    def uses_data(self) -> bool:
        """Whether weights are rounded with the help of calibration data."""
        return self.settings.rounding == BEST and bool(self.data.calibration)

    @cached_property
    def cache(self) -> CalibrationCache:
        """What earlier lowerings have learnt from the same data."""
        data = self.data
        return open_cache(self._method, data.calibration, lambda: next(self.run_all(self._method, data.one_batch)))

    def uses_data_for(self, op: Node) -> bool:
        """Return whether that holds for this op. A weight that each method rounded its own way would not be shared."""
        op_id = ir.identity(op)  # The id of an op's piece starts with the op's.
        return self.uses_data and not any(op_id[:length] in self._sharing for length in range(1, len(op_id) + 1))

    def run_all(
        self,
        method: MethodGraph,
        batches: Batches,
        watcher: Watcher | None = None,
        observe: Observer | None = None,
        *,
        with_gradients: bool = False,
    ) -> Iterator[list[Any]]:
        """Yield the results for each batch, without padding. The method keeps its state from one to the next."""
        for inputs, results in self._run_each(self._for_all_tokens(method), batches, watcher, observe, with_gradients):
            if self.outputs.picking_last_token:
                results = [results[0][:, :: math.ceil(results[0].shape[1] / _MOST_TOKENS)].contiguous()]
            yield self.outputs.drop_padding(results, inputs)

    def run_up_to(
        self, ops: Collection[OpId], method: MethodGraph, batches: Batches, watcher: Watcher
    ) -> Iterator[object]:
        """Run only as much of the method as these ops need, for the watcher's sake. Yield once for each batch."""
        return self._run_each(_cut_after(ops, self._for_all_tokens(method)), batches, watcher, None, False)

    def _for_all_tokens(self, method: MethodGraph) -> MethodGraph:
        """Return a language model that gives the logits of all tokens, and any other method as it is."""
        if picking := self.outputs.picking_last_token:
            method = method.copy()
            for node in method.ops():
                if ir.identity(node) in picking:  # It keeps its id, by which observers know it.
                    node.target, node.args = aten.alias.default, node.args[:1]
        return method

    @staticmethod
    def _run_each(
        method: MethodGraph, batches: Batches, watcher: Watcher | None, observe: Observer | None, with_gradients: bool
    ) -> Iterator[tuple[Batch, list[Any]]]:
        state: dict[str, torch.Tensor] = {}
        for place, inputs in zip(batches.places, batches, strict=True):
            try:
                results = run(method, inputs, state, watcher, observe, with_gradients=with_gradients)
            except (RuntimeError, IndexError) as error:
                raise LowerkitError(f"the model fails on calibration batch {place}: {summary(error)}") from error
            yield inputs, results

    def _require_finite_layers(self, method: MethodGraph) -> None:
        """Refuse data whose NaN or infinity reaches a layer. A model may replace it first, like a missing value."""
        batches = self.data.given
        holders = {
            place: slot.name
            for place, inputs in zip(batches.places, batches, strict=True)
            for slot, x in zip(self.signature.inputs, inputs, strict=True)
            # -inf has a use in any model, as a mask.
            if isinstance(x, torch.Tensor) and x.is_floating_point() and not (x < torch.inf).all()
        }
        if not holders:
            return
        reached: list[Node] = []

        def observe(node: Node, result: Any) -> None:
            if op_info.family(node) in LAYERS and not all(x.isfinite().all() for x in ir.tensors(result)):
                reached.append(node)

        for place, _ in zip(batches.places, self.run_all(method, batches, observe=observe), strict=True):
            if reached and place in holders:
                raise LowerkitError(
                    f"calibration batch {place} is not finite: {holders[place]!r} holds NaN or infinity, which "
                    f"reaches {ir.describe(reached[0])}"
                )
            reached.clear()

    def _warn_of_constant_inputs(self, method: MethodGraph) -> str:
        constant = find_constant_inputs(self.data.given, method.inputs)
        if not (names := [repr(self.signature.inputs[place].name) for place in constant]):
            return ""
        return (
            f"the calibration data of method {method.name!r} is constant: every batch has only one value in "
            f"{' and '.join(names)}. Neither the ranges nor the accuracy found on it hold for other values, so "
            "calibrate on typical inputs."
        )


def _cut_after(ops: Collection[OpId], method: MethodGraph) -> MethodGraph:
    """Return a copy of the method with only what these ops need, in this call and through the state in later ones."""
    cut = method.copy()
    wanted = [node for node in ir.ops(cut.graph) if ir.identity(node) in ops]
    if len(wanted) < len(ops):  # Some are in a branch or a loop.
        return method
    writes, finders = cut.writes, ir.find_size_sources(cut.graph)
    needed: set[Node] = set()
    pending = list(wanted)
    while pending:
        if isinstance(node := pending.pop(), Node) and node not in needed:
            needed.add(node)
            pending += [*node.all_input_nodes, *(finders[size] for size in ir.symbols(node) if size in finders)]
            pending += [writes[node]] if node in writes else []
    kept = {placeholder.name: new for placeholder, new in writes.items() if placeholder in needed}
    ir.set_outputs(cut.graph, list(kept.values()))
    for node in reversed(cut.graph.nodes):
        if node not in needed and node.op in ("call_function", "get_attr"):
            cut.graph.erase_node(node)
    return replace(cut, written=tuple(kept), nhwc_results=())


def find_ops_that_share_weights(methods: Sequence[MethodGraph]) -> set[OpId]:
    """Return the ops that have a weight which another method has too, or one that is equal to it."""
    with_ops = [method for method in methods if any(method.ops())]
    if len(with_ops) < 2:
        return set()
    readers: dict[str, set[OpId]] = defaultdict(set)
    digests: dict[Hashable, str] = {}
    for op in (op for method in with_ops for op in method.ops()):
        for data in list_weights(op):
            if memory(data) not in digests:
                digests[memory(data)] = content_key(data)
            readers[digests[memory(data)]].add(ir.identity(op))
    # An op's id starts with the name of its method.
    return {op_id for ids in readers.values() if len({op_id[0] for op_id in ids}) > 1 for op_id in ids}

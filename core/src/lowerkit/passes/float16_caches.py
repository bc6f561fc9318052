"""Keeps the KV cache of a quantized method in float16, where its values provably fit. Attention stays in float32.

It takes two steps. `round_cached_rows` puts the rounding into the quantized model, so that its loss is measured and the
program is verified against it. `store_float16_caches` then changes the state's dtype, which changes no result.
"""

from collections import Counter
from collections.abc import Collection

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.float16.bounds import Bounds
from lowerkit.ir import MethodGraph, op_info
from lowerkit.ir.cache_ops import CACHE_VIEW, ROUND_TO_FLOAT16
from lowerkit.ir.weights import move_to_disk
from lowerkit.passes.context import PassContext

aten = torch.ops.aten
# The margin below float16's largest number is for the rounding of the kernels, which a bound leaves out.
_LARGEST = 0.9 * torch.finfo(torch.float16).max
# Typical values are hundreds of times below their bound. Under this one they would lose digits as subnormal numbers.
_SMALLEST = 2**-6


def round_cached_rows(method: MethodGraph, shared_state: Collection[str]) -> list[str]:
    """Round what is written to each cache that may be in float16, and return sentences on those that may not.

    `shared_state` has the names of the state that other methods have too.
    """
    bounds, reasons = Bounds(), Counter[str]()
    caches = {cache: write for cache, write in method.writes.items() if _is_kv_cache(cache, write)}
    for cache, write in caches.items():
        if reason := _why_in_float32(cache, write, bounds, shared_state):
            reasons[reason] += 1
            continue
        with method.graph.inserting_before(write):
            write.update_arg(2, ir.add_op(ROUND_TO_FLOAT16, (write.args[2],), write, "rounded"))
    return [
        f"In method {method.name}, the KV cache keeps {count} of its {len(caches)} tensors in float32, since {reason}."
        for reason, count in reasons.items()
    ]


def store_float16_caches(method: MethodGraph, _context: PassContext) -> None:
    """Give the dtype float16 to each cache whose rows are rounded to it, and convert only what is read of it."""

    def convert(x: Node, dtype: torch.dtype, beside: Node) -> Node:
        result = ir.make_fake(ir.value(x), method.fake_mode, dtype)
        return ir.add_op(aten._to_copy.default, (x,), beside, "converted", kwargs={"dtype": dtype}, result=result)

    for rounding in method.graph.find_nodes(op="call_function", target=ROUND_TO_FLOAT16):
        [write] = rounding.users
        cache, reads = write.all_input_nodes[0], _list_reads(write)
        state = ir.state(cache)
        assert state
        ir.set_state(cache, ir.State(state.name, move_to_disk(state.start.half())))
        with method.graph.inserting_before(rounding):
            ir.substitute(rounding, convert(rounding.all_input_nodes[0], torch.float16, write))
        for node in (cache, write, *reads):
            ir.set_value(node, ir.make_fake(ir.value(node), method.fake_mode, torch.float16))
        for read in reads:
            readers = list(read.users)
            with method.graph.inserting_after(read):
                widened = convert(read, torch.float32, read)
            for reader in readers:
                reader.replace_input_with(read, widened)


def _is_kv_cache(cache: Node, write: Node) -> bool:
    """Return whether the method writes some places of float32 state that is [batch, heads, places, width]."""
    if not ir.state(cache) or write.target is not aten.index_put.default or write.args[0] is not cache:
        return False
    _, indices, _, accumulate = ir.arguments(write).values()
    is_by_place = [bool(index) for index in indices] == [False, False, True]
    return is_by_place and not accumulate and (ir.value(cache).dim(), ir.value(cache).dtype) == (4, torch.float32)


def _why_in_float32(cache: Node, write: Node, bounds: Bounds, shared_state: Collection[str]) -> str | None:
    state, rows = ir.state(cache), ir.arguments(write)["values"]
    assert state
    if state.name in shared_state:
        return "another method shares them"
    if len(cache.users) > 1 or not all(map(_is_part_for_attention, _list_reads(write))):
        return "no attention with a bool mask reads just their used part"
    if not _comes_from_a_quantized_layer(rows):
        return "the layers that write them are not quantized"
    largest = max(bounds.of(rows).largest, float(torch.linalg.vector_norm(state.start, torch.inf)))
    if not largest <= _LARGEST:
        return "the norms and the weights before them do not prove that their values stay below float16's 65,504"
    return "their values are so small that float16 would lose digits" if largest < _SMALLEST else None


def _list_reads(write: Node) -> list[Node]:
    return [user for user in write.users if user.op != "output"]


def _is_part_for_attention(read: Node) -> bool:
    is_part = read.target in (CACHE_VIEW, aten.index_select.default)
    return is_part and all(user.target is aten.scaled_dot_product_attention.default for user in read.users)


def _comes_from_a_quantized_layer(rows: Node) -> bool:
    """Return whether any of the nearest layers before the rows is quantized, and so loses far more than float16."""
    waiting, seen = [rows], {rows}
    while waiting:
        node = waiting.pop()
        if node.target in op_info.PRODUCTS_WITH_WEIGHTS and (weight := op_info.weight_of(node)):
            if ir.quantized_weight(weight.node) or ir.has_mark(node, ir.Mark.IN_FLOAT16):
                return True
            continue
        waiting += [operand for operand in node.all_input_nodes if operand not in seen]
        seen.update(node.all_input_nodes)
    return False

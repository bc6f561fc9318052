"""Makes a token's cost follow the part of a KV cache that is in use, and not the cache's capacity."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir.cache_ops import CACHE_VIEW
from lowerkit.ir.types import type_of
from lowerkit.passes.causal_masks import find_last_places, take_columns
from lowerkit.upstream.pytorch import new_size

aten = torch.ops.aten
# Up to this capacity, finding the used places takes longer than attending to all of them.
_SMALL_CACHE = 8
# A delegate plans its memory again whenever a tensor grows. So the used part grows by this number of places at once.
_BLOCK = 16
# A head with fewer elements takes less time to copy, when it is half full, than its own ops would take.
_LARGE_HEAD = 1 << 15


def narrow_kv_cache(ops: Sequence[Node]) -> bool:
    """Give attention only the places of a cache that its bool mask lets some query see, as the others add nothing.

    This is a graph pass for a backend whose attention takes keys of any length at run time.
    """
    # For each mask, this has the places that it leaves in use, and the mask of only those.
    narrowed: dict[Node, tuple[Node, Node]] = {}
    for node in filter(_attends_to_a_masked_cache, ops):
        named = ir.arguments(node)
        mask = named["attn_mask"]
        with node.graph.inserting_before(node):
            if mask not in narrowed:
                narrowed[mask] = _narrow_mask(mask, node)
            used, named["attn_mask"] = narrowed[mask]
            for name in ("key", "value"):
                named[name] = ir.add_op(aten.index_select.default, (named[name], -2, used), node, f"used_{name}")
        ir.set_arguments(node, named)
    return bool(narrowed)


def read_kv_cache_in_place(ops: Sequence[Node]) -> bool:
    """Attend head by head where `narrow_kv_cache` has left the front of a long cache, which then is not copied.

    This is a graph pass for a backend whose delegate reads its inputs where they lie, and does not write to them.
    """
    attentions = list(filter(_attends_to_the_front_of_a_long_cache, ops))
    for node in attentions:
        with node.graph.inserting_before(node):
            ir.substitute(node, _attend_by_head(node))
    return bool(attentions)


def _attends_to_a_masked_cache(node: Node) -> bool:
    if node.target is not aten.scaled_dot_product_attention.default:
        return False
    named = ir.arguments(node)
    mask, capacity = named["attn_mask"], type_of(ir.value(named["key"])).shape[-2]
    if not mask or ir.constant(mask) is not None or not (_is_cache(named["key"]) and _is_cache(named["value"])):
        return False
    masks_each_place = ir.value(mask).dtype == torch.bool and type_of(ir.value(mask)).shape[-1:] == (capacity,)
    return masks_each_place and isinstance(capacity, int) and capacity > _SMALL_CACHE


def _is_cache(node: Node) -> bool:
    """Return whether the node is state, or state with the newest tokens written to it."""
    return bool(ir.state(node.all_input_nodes[0] if node.target is aten.index_put.default else node))


def _narrow_mask(mask: Node, attention: Node) -> tuple[Node, Node]:
    """Add the ops that list the places which the mask may show to any query, and return those with their mask."""
    # As the size is never 0 and has an example, backends can treat it like that of a dynamic input.
    count = new_size(ir.value(mask).fake_mode, int(ir.value(mask).shape[-1]))
    if last_places := find_last_places(mask):
        used = _add_first_places(last_places, count, mask, attention)
        return used, take_columns(mask, used, attention)
    used = _add_shown_places(mask, count, attention)
    return used, ir.add_op(aten.index_select.default, (mask, -1, used), attention, "used_mask")


def _add_first_places(last_places: Node, count: torch.SymInt, mask: Node, attention: Node) -> Node:
    """Add the ops that list the places from 0 to the last, in a time that does not follow the capacity."""
    last = _add(aten.amax.default, (last_places, list(range(ir.value(last_places).dim()))), attention)
    # A mask does not hide a NaN, which a float input of an earlier call may have left behind the last place.
    inputs = [ir.value(node) for node in ir.placeholders(mask.graph) if not ir.state(node)]
    if not any(x.is_floating_point() for x in ir.tensors(inputs)):
        last = _add(aten.bitwise_or.Scalar, (last, _BLOCK - 1), attention)
    last = _add(aten.clamp.default, (last, 0, int(ir.value(mask).shape[-1]) - 1), attention)
    end = _add(aten.add.Scalar, (last, 1), attention)
    found = ir.add_op(aten._local_scalar_dense.default, (end,), attention, "used_count", result=count)
    ir.add_mark(found, ir.Mark.FINDS_A_SIZE)
    with ir.value(mask).fake_mode:
        places = torch.empty(count, dtype=torch.int64)
    return ir.add_op(aten.arange.start_step, (0, count), attention, "used", result=places)


def _add_shown_places(mask: Node, count: torch.SymInt, attention: Node) -> Node:
    fake_mode, capacity = ir.value(mask).fake_mode, int(ir.value(mask).shape[-1])
    seen = _add(aten.any.dim, (_add(aten.view.default, (mask, [-1, capacity]), attention), 0), attention)
    first = ir.add_constant(mask.graph, torch.arange(capacity) == 0, fake_mode)  # A delegate takes no empty tensor.
    with fake_mode:
        places = torch.empty(count, 1, dtype=torch.int64)
    seen_or_first = _add(aten.logical_or.default, (seen, first), attention)
    found = ir.add_op(aten.nonzero.default, (seen_or_first,), attention, "used", result=places)
    ir.add_mark(found, ir.Mark.FINDS_A_SIZE)
    return ir.add_op(aten.view.default, (found, [-1]), attention, "used_vector")


def _attends_to_the_front_of_a_long_cache(node: Node) -> bool:
    if node.target is not aten.scaled_dot_product_attention.default:
        return False
    named = ir.arguments(node)
    query, key, value = (type_of(ir.value(named[name])) for name in ("query", "key", "value"))
    if not (_is_front_of_a_long_cache(named["key"]) and _is_front_of_a_long_cache(named["value"])):
        return False
    return query.rank == 4 and query.is_static(1, 3) and query.shape[0] == 1 and key.shape[1] == value.shape[1]


def _is_front_of_a_long_cache(node: Node) -> bool:
    if node.target is not aten.index_select.default:
        return False
    cache, dim, places = ir.arguments(node).values()
    is_front = places.target is aten.arange.start_step and places.args[0] == 0 and len(places.args) == 2
    if not is_front or dim != -2 or not _is_cache(cache) or isinstance(places.args[1], int):
        return False
    shape = ir.value(cache).shape
    return len(shape) == 4 and shape[0] == 1 and math.prod(shape[2:]) >= _LARGE_HEAD


def _attend_by_head(attention: Node) -> Node:
    named = ir.arguments(attention)
    query, key, value, mask, dropout_p, is_causal, scale, _ = named.values()
    heads, all_queries = int(ir.value(key).shape[1]), int(ir.value(query).shape[1])
    group = all_queries // heads

    def with_heads(like: Node, count: int) -> torch.Tensor:
        fake = ir.value(like)
        with fake.fake_mode:
            result: torch.Tensor = fake.new_empty([*fake.shape[:-3], count, *fake.shape[-2:]])
        return result

    def take_group(x: Node | None, head: int, name: str) -> Node | None:
        if not x or ir.value(x).dim() < 3 or type_of(ir.value(x)).shape[-3] == 1:
            return x
        return _add(aten.slice.Tensor, (x, -3, head * group, (head + 1) * group), attention, f"{name}{head}")

    def view(used: Node, head: int, name: str) -> Node:
        args = used.args[0], head, ir.value(used).shape[2]
        return ir.add_op(CACHE_VIEW, args, attention, f"{name}{head}", result=with_heads(used, 1))

    scaled = _add(aten.mul.Tensor, (query, ir.value(query).shape[3] ** -0.5 if scale is None else scale), attention)
    options, results = {"scale": 1.0, "enable_gqa": group > 1}, []
    for head in range(heads):
        args = (take_group(scaled, head, "query"), view(key, head, "key"), view(value, head, "value"))
        results.append(
            ir.add_op(
                attention.target,
                (*args, take_group(mask, head, "mask"), dropout_p, is_causal),
                attention,
                f"head{head}",
                kwargs=options,
                result=with_heads(attention, group),
            )
        )
    return _add(aten.cat.default, (results, 1), attention)


def _add(op: Any, args: Sequence[Any], attention: Node, name: str = "used") -> Node:
    return ir.add_op(op, args, attention, f"{name}_{op.overloadpacket.__name__}")

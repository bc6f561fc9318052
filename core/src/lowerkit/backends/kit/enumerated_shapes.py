"""Reads the option with which a user lists the sizes of dynamic dims, and finds those that a partition can have."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from torch.export import Dim
from torch.fx import Node

from lowerkit import ir
from lowerkit.backends.hookspecs import Partition
from lowerkit.errors import LowerkitError
from lowerkit.upstream.pytorch import pytree


def read_enumerated_shapes(given: Any) -> dict[tuple[str, ...], list[tuple[int, ...]]]:
    """Return a backend's option `enumerated_shapes` as the hook `lowerkit_enumerated_sizes` returns it."""
    usage = (
        "enumerated_shapes maps the name of a dynamic Dim to a list of its sizes, as in {'length': [32, 64]}, or a "
        "tuple of names to a list of tuples, as in {('height', 'width'): [(224, 224), (240, 320)]}"
    )
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise LowerkitError(f"{usage}. It is a {type(given).__name__}")
    groups = {}
    seen: set[str] = set()
    for key, entries in given.items():
        dims = key if isinstance(key, tuple) else (key,)
        if not dims or not all(isinstance(dim, str | Dim) for dim in dims):
            raise LowerkitError(f"{usage}. It has the key {key!r}")
        names = tuple(dim if isinstance(dim, str) else dim.__name__ for dim in dims)
        for name in names:
            if name in seen:
                raise LowerkitError(f"enumerated_shapes names the dim {name!r} twice")
            seen.add(name)
        rows = []
        for entry in entries if isinstance(entries, Iterable) else ():
            row = entry if isinstance(key, tuple) else (entry,)
            if not isinstance(row, list | tuple) or len(row) != len(names) or not all(map(_is_size, row)):
                raise LowerkitError(f"{usage}. A size is a whole number from 1 up, and {key!r} has {entry!r}")
            rows.append(tuple(map(int, row)))
        if not rows:
            raise LowerkitError(f"{usage}. For {key!r} it has {entries!r}")
        groups[names] = sorted(set(rows))
    return groups


def _is_size(size: object) -> bool:
    return isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= 1


def find_symbols(node: Node) -> set[Any]:
    """Return the symbols on which the sizes of an op's operands, arguments and results depend."""
    tensors = ir.tensors([ir.value(one) for one in (node, *node.all_input_nodes)])
    sizes = [*pytree.tree_leaves((node.args, node.kwargs)), *(size for tensor in tensors for size in tensor.shape)]
    return {symbol for size in sizes if isinstance(size, ir.SYMBOLIC) for symbol in size.node.expr.free_symbols}


def list_partition_sizes(
    partition: Partition, enumerated: Mapping[tuple[str, ...], Sequence[tuple[int, ...]]]
) -> list[dict[Any, int]] | None:
    """Return each combination of sizes that the partition can have, by symbol, or None if a dim is not enumerated.

    A partition with fixed shapes has one combination, which is empty.
    """
    names = {symbol: partition.dim_names.get(symbol, "") for node in partition.nodes for symbol in find_symbols(node)}
    if not set(names.values()) <= {name for key in enumerated for name in key}:
        return None
    groups = []
    for key, rows in enumerated.items():
        used = (tuple(pair for pair in zip(key, row, strict=True) if pair[0] in names.values()) for row in rows)
        groups.append(list(dict.fromkeys(used)))
    symbols = sorted(names, key=names.__getitem__)
    combinations = (dict(itertools.chain(*pairs)) for pairs in itertools.product(*groups))
    return [{symbol: by_name[names[symbol]] for symbol in symbols} for by_name in combinations]

"""Finds whether partitions would store a weight twice, unless they are compiled into one payload."""

from collections.abc import Sequence

from lowerkit import ir
from lowerkit.backends.hookspecs import Partition


def share_weights(partitions: Sequence[Partition]) -> bool:
    """Return whether any two of the partitions read the same constant."""
    weights = [
        {data.data_ptr() for node in one.nodes for x in node.all_input_nodes if (data := ir.constant(x)) is not None}
        for one in partitions
    ]
    return len(set().union(*weights)) < sum(map(len, weights))

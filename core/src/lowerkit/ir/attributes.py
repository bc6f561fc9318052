"""What the core knows of each node, beyond its op and its arguments.

These facts are kept in `node.meta`, and this is the only module that knows under which keys.
"""

from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, Node

from lowerkit.ir.provenance import Origin
from lowerkit.ir.quantized import QuantizedWeight

# This names one op in every copy of a method's graph. It starts with the method's name, and the id of an op that was
# made from another, or added for it, starts with that op's id.
OpId: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class State:
    """A tensor that keeps its value from one call to the next."""

    name: str
    start: torch.Tensor


class Mark(Flag):
    """A fact that one stage records about a node, for a later stage to act on."""

    # Data decides a size of the op's result, as with `nonzero`, or its result is a number, as with `item`.
    FINDS_A_SIZE = auto()
    # The op was copied for one reader, and must not be merged with an equal op again.
    UNSHARED = auto()
    # The op is part of an `index_copy`, so none of its indices is negative.
    NO_NEGATIVE_INDEX = auto()
    # The op is part of a quantize or a dequantize that was taken apart.
    CONVERTS = auto()
    # A rewrite emitted the op as a call to the runtime's own kernel, so it must not be rewritten in that way again.
    KERNEL_CALL = auto()
    # The op helps to make a complex output, so it must stay complex and not be rewritten in real arithmetic.
    COMPLEX_KERNEL = auto()
    # The constant was computed from a quantized weight, but no integers stand behind it, so it is stored in float.
    WAS_QUANTIZED = auto()
    # The op is part of a recurrent layer that was unrolled, so each of the other steps has an op with the same weight.
    RECURRENT = auto()
    # The op helps to compute places or to choose boxes, on the CPU. No narrower dtype could hold their coordinates.
    EXACT = auto()
    # The mode "fp16" has chosen float16 for the op, or has ruled that out even on a backend that would use it anyway.
    IN_FLOAT16 = auto()
    IN_FLOAT32 = auto()


def value(node: Node) -> Any:
    """Return the node's result without its data: a fake tensor, several of them, or a number."""
    return node.meta.get("val")


def set_value(node: Node, result: Any) -> None:
    node.meta["val"] = result


def constant(node: object) -> torch.Tensor | None:
    """Return the node's data, if that is known at lowering time. A quantized weight gives the floats it stands for."""
    return node.meta.get("constant") if isinstance(node, Node) else None


def constant_data(node: Node) -> torch.Tensor:
    """Return the data of a node that is known to be a constant."""
    data: torch.Tensor = node.meta["constant"]
    return data


def set_constant(node: Node, data: torch.Tensor) -> None:
    node.meta["constant"] = data


def release_constant(node: Node) -> None:
    """Free the data of a constant that nothing reads any more, before the node itself is erased."""
    node.meta.pop("constant", None)
    node.meta.pop("quantized", None)


def quantized_weight(node: Node) -> QuantizedWeight | None:
    """Return the integers behind a constant, if it is a quantized weight."""
    return node.meta.get("quantized")


def set_quantized_weight(node: Node, weight: QuantizedWeight | None) -> None:
    node.meta["quantized"] = weight


def state(node: Node) -> State | None:
    """Return the state that a placeholder stands for, unless it is an input of the method."""
    return node.meta.get("state")


def set_state(node: Node, held: State) -> None:
    node.meta["state"] = held


def body(node: object) -> Graph | None:
    """Return the graph of a node that stands for a branch or the body of a loop."""
    return node.meta.get("body") if isinstance(node, Node) else None


def set_body(node: Node, graph: Graph) -> None:
    node.meta["body"] = graph


def identity(node: Node) -> OpId:
    """Return what names the node in every copy of its graph. A constant or an input is known by its name."""
    op_id: OpId = node.meta.get("id", (node.name,))
    return op_id


def set_identity(node: Node, node_id: OpId) -> None:
    """Give an id to a placeholder of a body, whose name another body may have too."""
    node.meta["id"] = node_id


def origin(node: Node) -> Origin:
    """Return where in the user's model an op comes from. It serves messages, and the user's own patterns."""
    found: Origin = node.meta["origin"]
    return found


def has_origin(node: Node) -> bool:
    """Return whether the node has an id and an origin, as every op has and no other node."""
    return "origin" in node.meta and "id" in node.meta


def set_source(node: Node, op_id: OpId, where: Origin) -> None:
    """Give an op its id and its origin."""
    node.meta.update(id=op_id, origin=where)


def marks(node: Node) -> Mark:
    found: Mark = node.meta.get("marks", Mark(0))
    return found


def has_mark(node: Node, mark: Mark) -> bool:
    return mark in marks(node)


def add_mark(node: Node, mark: Mark) -> None:
    node.meta["marks"] = marks(node) | mark


def why_in_float(node: Node) -> str | None:
    """Return why quantization left the op in float, which a backend without float gives as its reason to decline."""
    return node.meta.get("why_in_float")


def set_why_in_float(node: Node, reason: str | None) -> None:
    node.meta["why_in_float"] = reason

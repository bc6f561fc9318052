"""Checks: the ops that fail a call unless a condition holds, such as an `assert` in the model becomes.

A check is the one op without a result, so it stays although nothing reads it. Its arguments are a bool tensor of one
element, and the sentence that tells the user what is wrong.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from lowerkit.ir.attributes import constant

CHECK = torch.ops.aten._assert_async.msg


def is_check(node: Node) -> bool:
    return node.target is CHECK


def may_fail(node: Node) -> bool:
    """Return whether the node is a check whose condition is not known to hold."""
    return is_check(node) and ((known := constant(node.args[0])) is None or not known.all())


def find_checking_ops(graph: Graph) -> set[Node]:
    """Return the checks, and the ops whose results only checks need."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if is_check(node) or (node.op == "call_function" and node.users and found.issuperset(node.users)):
            found.add(node)
    return found


def message_of(check: Node) -> str:
    message: Any = check.args[1]
    return str(message)

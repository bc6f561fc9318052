"""Checks: the ops that fail a call unless a condition holds, such as an `assert` in the model becomes.

A check is the one op without a result, so it stays although nothing reads it. Its arguments are a bool tensor of one
element, and the sentence that tells the user what is wrong.
"""

import re
from pathlib import PurePath
from typing import Any

import torch
from torch.fx import Graph, Node

from lowerkit.ir.attributes import constant
from lowerkit.ir.provenance import is_users_file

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


def write_message(words: str, source: str) -> str:
    """Return a check's sentence, from the model's own words and the file and line, either of which may be empty.

    It goes into the .pte, so it names the file without its folder. A sentence that has its line already keeps it.
    """
    file, _, line = source.rpartition(":")
    place = f" ({PurePath(file).name}:{line})" if file and is_users_file(file) else ""
    words = words if words.endswith("...") else words.rstrip(". ")
    return words if re.search(r":\d+\)$", words) else f"{words or 'a check in the model fails'}{place}"

"""The table that the rules register in."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from lowerkit.plugin import Builder, Rules
from lowerkit_xnnpack.graph import XnnGraph, XnnValue


class _XnnpackRules(Rules[XnnValue]):
    def around_rule(self, node: Node, builder: Builder[XnnValue], run: Callable[[], Any]) -> Any:
        """Tell the graph which op it is emitting, and whether that may compute in float16."""
        assert isinstance(builder, XnnGraph)
        builder.op, builder.op_is_float16 = node, node in builder.float16_ops
        with builder.marking_for_float16(True):
            return run()


aten = torch.ops.aten
rule = _XnnpackRules(XnnGraph)

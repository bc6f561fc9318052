"""The table that the rules register in."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from lowerkit.plugin import Builder, Int8Rules
from lowerkit_nxp.graph import TfliteGraph, TfliteValue


class _NxpRules(Int8Rules[TfliteValue]):
    def around_rule(self, node: Node, builder: Builder[TfliteValue], run: Callable[[], Any]) -> Any:
        """Tell the graph which op it is emitting, so that an operator that the converter refuses leads back to it."""
        assert isinstance(builder, TfliteGraph)
        builder.current_op = node
        try:
            return run()
        finally:
            builder.current_op = None


aten = torch.ops.aten
rule: Int8Rules[TfliteValue] = _NxpRules(TfliteGraph)

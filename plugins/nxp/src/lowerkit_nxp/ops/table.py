"""The table that the rules register in."""

import torch

from lowerkit.plugin import Int8Rules
from lowerkit_nxp.graph import Graph, Value

aten = torch.ops.aten
rule: Int8Rules[Value] = Int8Rules(Graph)

"""The table that the rules register in."""

import torch

from lowerkit.plugin import Rules
from lowerkit_xnnpack.graph import Graph, Value

aten = torch.ops.aten
rule: Rules[Value] = Rules(Graph)

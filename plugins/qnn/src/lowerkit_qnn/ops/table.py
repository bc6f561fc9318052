"""The table that the rules register in."""

import torch

from lowerkit.plugin import Rules
from lowerkit_qnn.graph import QnnGraph, QnnValue

aten = torch.ops.aten
rule: Rules[QnnValue] = Rules(QnnGraph)

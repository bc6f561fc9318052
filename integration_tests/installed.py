"""For the `installs` session: the core with just the plugin named lowers and runs a model."""

import subprocess
import sys
from importlib import metadata, util

import torch
from torch import nn

import lowerkit

backend = sys.argv[1]
assert metadata.entry_points(group="lowerkit").names == {backend}
assert "site-packages" in lowerkit.__file__
# ExecuTorch itself requires coremltools, so only NXP has a dependency that could leak.
assert bool(util.find_spec("ai_edge_litert")) == (backend == "nxp")

model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).eval(), torch.randn(1, 3, 8, 8)
program = lowerkit.lower(model, x, [backend], quantize="int8", calibration=[x])
assert program.report.to_dict()["verification"]["status"] == "passed"
assert program.report.to_html() and [one["backend"] for one in program.report.to_dict()["partitions"]] == [backend]
program.save("model.pte")
torch.testing.assert_close(lowerkit.load("model.pte")(x), model(x), rtol=0, atol=0.1)
subprocess.run(["lowerkit", "run", "model.pte"], check=True)

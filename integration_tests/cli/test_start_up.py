"""What does not lower a model does not import what lowering needs, which takes three times as long as torch."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import lowerkit

OF_THE_COMPILER = {"coremltools", "executorch.exir", "torch._dynamo", "torchao", "transformers"}
COMMAND = "from lowerkit.cli.main import main; main({}.split(), standalone_mode=False)".format


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start_up")
    lowerkit.lower(nn.Linear(2, 2), torch.ones(2), verify=False).save(folder / "m.pte", weights=folder / "m.ptd")
    return folder


@pytest.mark.parametrize(
    ("code", "also_unneeded"),
    [
        ("import lowerkit, torch; lowerkit.load('m.pte', weights='m.ptd')(torch.ones(2))", {"lowerkit.ir", "sympy"}),
        (COMMAND("'run m.pte --weights m.ptd'"), {"lowerkit.ir", "sympy"}),
        (COMMAND("'inspect m.pte'"), {"lowerkit.ir", "sympy"}),
        (COMMAND("'extract m.pte --code cpp'"), {"lowerkit.assembly", "lowerkit.ir", "sympy"}),
        (COMMAND("'backends'"), set()),
    ],
    ids=["load", "run", "inspect", "extract", "backends"],
)
def test_it_imports_only_what_it_needs(folder, code, also_unneeded):
    script = f"{code}; import sys; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, check=True, capture_output=True, text=True)
    assert "BROKEN" not in done.stdout and not (OF_THE_COMPILER | also_unneeded) & set(done.stdout.split())

"""What a payload needs of ExecuTorch. runtime_tests/ loads such files on the older wheels."""

import json
import re
from importlib import resources

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import lowerkit
from harness import check, ops_on
from lowerkit.cli.main import main
from lowerkit_xnnpack import needs
from older_releases import make_cnn

IMAGE = torch.randn(1, 3, 16, 16)


def oldest(program):
    return program.report.to_dict()["oldest_runtime"]


def test_a_float16_cnn_needs_no_new_release_by_default():
    program = check(make_cnn().half(), IMAGE.half(), backends=["xnnpack"])
    assert ops_on(program, "portable") == []
    assert oldest(program) == {"release": "1.1", "reasons": [], "unknown": []}
    assert "store their weights in float32" in str(program.report)


@pytest.mark.parametrize(("kernel", "growth"), [(1, 1), (3, 2)])
def test_only_filters_larger_than_1x1_are_stored_in_float32(kernel, growth):
    layer, image = nn.Conv2d(256, 256, kernel).eval(), torch.randn(1, 256, 4, 4)
    default, latest = (lowerkit.lower(layer, image, quantize="fp16", verify=False, runtime=x) for x in (None, "1.5"))
    assert len(default.buffer) / len(latest.buffer) == pytest.approx(growth, rel=0.02)
    assert (oldest(default)["release"], oldest(latest)["release"]) == ("1.1", "1.5")


def test_the_commands_take_the_release_and_tell_what_a_file_needs(tmp_path):
    source, pte = tmp_path / "m.pt2", str(tmp_path / "m.pte")
    torch.export.save(torch.export.export(nn.Conv2d(3, 4, 3).half(), (IMAGE.half(),)), source)
    line = "Runtime: ExecuTorch 1.5 or newer, since XnnpackBackend has a convolution with float16 weights"
    assert line in CliRunner().invoke(main, ["lower", str(source), "-o", pte, "--no-verify", "--runtime", "1.5"]).output
    assert line in CliRunner().invoke(main, ["inspect", pte]).output
    assert json.loads(CliRunner().invoke(main, ["inspect", pte, "--json"]).output)["oldest_runtime"]["release"] == "1.5"


def test_the_numbers_of_the_nodes_are_the_schemas():
    schema = (resources.files("executorch.backends.xnnpack.serialization") / "schema.fbs").read_text()
    union = re.search(r"union XNodeUnion \{(.*?)\}", schema, re.S)[1]
    names = dict(enumerate(re.findall(r"^\s*XNN(\w+)", union, re.M), start=1))
    assert [names[number] for number in needs._CONVOLUTIONS] == ["Conv2d", "DepthwiseConv2d"]
    assert names[needs._FULLY_CONNECTED] == "FullyConnected"
    assert all(needs._LATER_NODES[number][0] == names[number] for number in names if number >= min(needs._LATER_NODES))

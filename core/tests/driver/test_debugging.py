"""The graph can be seen after each step, and a step that breaks it is named."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import lowerkit
from harness import Fn
from lowerkit import LowerkitError, ir
from lowerkit.driver.passes import PASSES, Stage
from toy import Toy

aten = torch.ops.aten
X = torch.randn(2, 4)


@pytest.fixture
def dumps(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWERKIT_DUMP", str(tmp_path))
    return lambda method="forward": {path.stem: path.read_text() for path in sorted((tmp_path / method).iterdir())}


def test_each_pass_and_the_placement_are_dumped_in_order(dumps):
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh()).eval()
    toy = Toy([aten.linear.default], preserve=[aten.linear.default])
    lowerkit.lower(model, X, [toy], ({0: Dim("batch", max=4)},), verify=False)
    stages = (Stage.AFTER_CAPTURE, Stage.IN_FLOAT, Stage.BEFORE_PLACEMENT)
    steps = ["capture", *(one.__name__ for stage in stages for one in PASSES[stage]), "placement"]
    assert list(dumps()) == [f"{number:02}-{step}" for number, step in enumerate(steps)]
    *_, placement = dumps().values()
    assert [line.split("  # in ")[0] for line in placement.splitlines()[4:]] == [
        "  delegate call to toy:",
        "    linear: float32[batch, 3] = aten.linear.default(input_1, constant, constant_1)",
        "  portable kernels:",
        "    tanh: float32[batch, 3] = aten.tanh.default(linear)",
        "      # declined by toy: toy has no such op",
        "  return tanh",
    ]


def test_state_and_branches_are_shown(dumps):
    def forward(m, x):
        m.total.add_(x)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    lowerkit.lower(Fn(forward, total=nn.Buffer(torch.zeros(2, 4))), X, [], verify=False)
    text = dumps()["00-capture"]
    assert "  state0_total: float32[2, 4] = state\n" in text
    assert "  state0_total <- add" in text
    assert "\n    sin: float32[2, 4] = aten.sin.default(" in text


def test_a_new_dump_replaces_the_old_and_spares_other_files(dumps, tmp_path):
    (tmp_path / "forward").mkdir()
    (tmp_path / "forward/98-notes.txt").write_text("mine")
    (tmp_path / "forward/99-placement.txt").write_text("method forward:\n")
    lowerkit.lower(nn.ReLU(), X, [], verify=False)
    assert dumps()["98-notes"] == "mine"
    assert "99-placement" not in dumps()


def test_the_name_of_a_method_does_not_lead_out_of_the_folder(dumps, tmp_path):
    lowerkit.lower({"../up": lowerkit.Method(nn.ReLU(), X)}, backends=[], verify=False)
    [folder] = tmp_path.iterdir()
    assert "method ../up:" in dumps(folder.name)["00-capture"]


def test_a_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LOWERKIT_DUMP", str(tmp_path / "file"))
    with pytest.raises(LowerkitError, match="LOWERKIT_DUMP: cannot write"):
        lowerkit.lower(nn.ReLU(), X, [], verify=False)


def write_in_place(relu, tanh):
    relu.target = aten.relu_.default


def read_a_later_op(relu, tanh):
    relu.args = (tanh,)


def hold_a_tensor(relu, tanh):
    relu.args = (X,)


def lose_the_value(relu, tanh):
    ir.set_value(relu, None)


def share_an_id(relu, tanh):
    ir.set_source(tanh, ir.identity(relu), ir.origin(relu))


def add_a_bare_node(relu, tanh):
    with relu.graph.inserting_after(relu):
        ir.set_value(relu.graph.call_function(aten.neg.default, (relu,)), ir.value(relu))


@pytest.mark.parametrize(
    ("spoil", "violation"),
    [
        (write_in_place, "relu writes to an operand"),
        (read_a_later_op, "relu reads tanh, which does not come before it"),
        (hold_a_tensor, "relu has a Tensor in its arguments"),
        (lose_the_value, "relu has no value"),
        (share_an_id, "relu and tanh have the same id"),
        (add_a_bare_node, "neg_default has no origin"),
    ],
)
def test_the_checker_names_the_pass_and_the_rule_that_it_broke(spoil, violation, monkeypatch):
    def careless(method, context):
        spoil(*method.ops())

    monkeypatch.setenv("LOWERKIT_CHECK", "1")
    monkeypatch.setitem(PASSES, Stage.AFTER_CAPTURE, [careless])
    with pytest.raises(LowerkitError, match=f"careless broke the graph of method 'forward': {violation}"):
        lowerkit.lower(Fn(lambda x: x.relu().tanh()), X, [], verify=False)

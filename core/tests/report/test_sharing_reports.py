"""A report can be passed on: it holds no folder of the user's, and one that cannot be read is refused."""

import json
import pickle
import runpy
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import lowerkit
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.cli.main import main
from lowerkit.plugin import hookimpl
from planted import Planted, wrong_sign
from toy import Toy

STORED = (Path(__file__).parents[1] / "released/report1.json").read_text(encoding="utf-8")
SOURCE = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        return x.tanh().sin()\n"
X = torch.linspace(-1, 1, 4)


class MissesAFile(Toy):
    def __init__(self, path):
        super().__init__()
        self.path = path

    @hookimpl
    def lowerkit_op_support(self):
        self.path.read_bytes()


@pytest.mark.parametrize("is_absolute", [True, False])
def test_no_form_of_a_report_holds_a_folder(tmp_path, monkeypatch, is_absolute):
    monkeypatch.chdir(tmp_path)
    folder = (tmp_path if is_absolute else Path()) / "secret"
    (folder / "tuned").mkdir(parents=True)
    (folder / "net.py").write_text(SOURCE)
    model = runpy.run_path(str(folder / "net.py"))["Net"]().eval()
    model.name_or_path = str(folder / "tuned")
    backends = [MissesAFile(tmp_path / "secret sdk/tool.cfg"), Planted(torch.ops.aten.tanh.default, wrong_sign)]
    with pytest.warns(LowerkitWarning):
        program = lowerkit.lower(model, X, backends, verify=lowerkit.Verify(reproducers=folder))
    program.save(folder / "net.pte")
    profile = program.profile(X)
    report = program.report.with_profile(profile)

    texts = [str(report), json.dumps(report.to_dict()), report.to_html(), str(profile), json.dumps(profile.to_dict())]
    for form in [*(text.encode() for text in texts), pickle.dumps(report), pickle.dumps(program)]:
        assert b"secret" not in form and tmp_path.name.encode() not in form
        assert b"net.py:4" in form and b"tool.cfg" in form
    [demoted] = report.to_dict()["verification"]["demoted"]
    assert (folder / demoted["reproducer"]).is_file() and report.to_dict()["model"] == "tuned (Net)"


@pytest.mark.parametrize(
    ("note", "wanted"),
    [
        ("It fails at /home/ann/a, b & c/net.py:7 (`x / y`)", "It fails at net.py:7 (`x / y`)"),
        ("It fails at /home/ann/a, b & c/lib/block.py:7", "It fails at block.py:7"),
        ("Saved as '/tmp/out/a.pt2', see https://a.b/c/d", "Saved as 'a.pt2', see https://a.b/c/d"),
        ("No /Users/Ann Lee/Ann's best runs/a.bin here", "No a.bin here"),
        ("From /home/ann/a.py:3 to and/or /opt/b.py, 1/2", "From a.py:3 to and/or b.py, 1/2"),
        ("It cannot write to /home/ann: no room", "It cannot write to ...: no room"),
        ("cache=/home/ann/cache/, PosixPath('/home/ann')", "cache=..., PosixPath('...')"),
        ("See ~/work/a.py, ../work/b.py and file:///home/ann/c.py", "See a.py, b.py and c.py"),
        (r"It fails at C:\Users\ann\net.py:7", "It fails at net.py:7"),
        (r"No 'C:\\Users\\ann\\a.bin' or \\server\ann\b.bin", "No 'a.bin' or b.bin"),
        ("org/model has </s>, a//2 and (a + b)/c/d", "org/model has </s>, a//2 and (a + b)/c/d"),
    ],
)
def test_a_path_in_a_message_is_cut_to_its_files_name(note, wanted):
    facts = json.loads(STORED) | {"notes": [note]}
    facts["ops"][0] |= {"source": "/home/ann/a, b & c/net.py:3", "module": "/a/b"}
    hidden = lowerkit.Report(facts).to_dict()
    assert hidden["notes"] == [wanted]
    assert (hidden["ops"][0]["source"], hidden["ops"][0]["module"]) == ("net.py:3", "/a/b")


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (json.loads(STORED) | {"version": 2}, "version 2, and this lowerkit reads only version 1. Upgrade"),
        *((json.loads(STORED) | {"version": odd}, f"has version {odd!r}") for odd in (0, "1", True, None)),
        ({"method": "forward"}, "not a report of lowerkit: it has no version"),
        ({"version": 1, "ops": []}, "it lacks size_bytes"),
        (STORED, "not from str"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_no_report_of_a_known_version_is_refused(stored, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.Report(stored)


def test_an_unknown_version_is_refused_from_a_pickle_and_on_the_command_line(tmp_path):
    program = lowerkit.lower(nn.ReLU(), X, [], verify=False)
    program.save(tmp_path / "relu.pte")
    program.report._facts["version"] = 2
    with pytest.raises(LowerkitError, match="has version 2"):
        pickle.loads(pickle.dumps(program))
    (tmp_path / "new.json").write_text(json.dumps(program.report.to_dict()))
    result = CliRunner().invoke(main, ["bench", str(tmp_path / "relu.pte"), "--report", str(tmp_path / "new.json")])
    assert result.exit_code == 1 and "has version 2" in result.output

"""What `lower` does to its caller: errors, noise and side effects."""

import copy
import json
import subprocess
import sys
import threading
from importlib import metadata

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn
from lowerkit import LowerkitError, plugin
from lowerkit.testing import assert_agrees
from toy import Toy, aten

X = torch.randn(4, 8)


def test_the_public_names_are_all_there():
    for module in (lowerkit, plugin):
        assert all(hasattr(module, name) for name in module.__all__)


def test_lowering_and_running_print_nothing_and_leave_logging_alone():
    script = """if True:
        import logging, torch, lowerkit
        torch.manual_seed(0)
        x = torch.randn(2, 3)
        lowerkit.lower(torch.nn.Linear(3, 4), x, backends=[])(x)
        class Branching(torch.nn.Module):
            def forward(self, x):
                return x if x.sum() > 0 else -x
        try:
            lowerkit.lower(Branching(), x, backends=[])
        except lowerkit.LowerkitError:
            assert not logging.root.handlers
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.calls, self.last = nn.Buffer(torch.zeros(1)), nn.Buffer(torch.zeros(4, 8))
        self.lock = threading.Lock()  # Cannot be copied.

    def forward(self, x):
        self.last = self.last + self.body(x.relu_())
        return self.last + self.calls.add_(1)


def test_the_model_the_inputs_and_the_random_state_are_unchanged():
    model, x = Restless(), X.clone()
    before, buffers, random = copy.deepcopy(model.state_dict()), list(model.buffers()), torch.get_rng_state()
    program = lowerkit.lower(model, x, [])
    assert_agrees([dict(model.state_dict()), x, torch.get_rng_state()], [dict(before), X, random])
    assert all(a is b for a, b in zip(model.buffers(), buffers, strict=True))
    assert all(part.training for part in model.modules())
    assert "training mode" in str(program.report)
    assert_agrees(program(X.clone()), model.eval()(X.clone()))


def test_lowering_works_in_inference_mode():
    with torch.inference_mode():
        model, x = nn.Linear(8, 2), torch.randn(4, 8)
        assert_agrees(lowerkit.lower(model, x, [])(x), model(x))


def test_the_same_model_gives_the_same_bytes():
    model = Fn(lambda m, x: m.fc(x).erf().relu(), fc=nn.Linear(8, 8))
    first, second = (lowerkit.lower(model, X, [Toy([aten.relu.default])], verify=False).buffer for _ in range(2))
    assert first == second


def test_a_model_that_cannot_be_exported_names_the_line():
    def branching(x):
        if x.sum() > 0:
            return x + 1
        return x

    line = branching.__code__.co_firstlineno + 1
    with pytest.raises(LowerkitError, match=rf"test_lowering.py:{line} \(`if x.sum\(\) > 0:`\).*torch.cond"):
        lowerkit.lower(Fn(branching), X, [])


class Decomposing(nn.Module):
    def forward(self, x):
        return torch.linalg.lu_factor(x)


def test_an_op_that_nothing_can_run_is_named_with_its_module_and_line():
    with pytest.raises(LowerkitError, match=r"lu_factor.* in 1 at .*test_lowering.py:\d+"):
        lowerkit.lower(nn.Sequential(nn.ReLU(), Decomposing()), X, [], verify=False)


@pytest.mark.parametrize(
    ("model", "inputs", "options", "message"),
    [
        (torch.relu, X, {}, "must be a torch.nn.Module"),
        (nn.ReLU(), None, {}, "inputs must be a tuple"),
        (nn.ReLU(), (X, X), {}, r"do not fit ReLU.forward"),
        (nn.Linear(3, 3), X, {}, "cannot be exported"),
        (nn.Linear(8, 3, device="meta"), X, {}, "meta device"),
        ({}, None, {}, "at least one"),
        ({"forward": 1}, None, {}, "every method is given as a number"),
        (nn.ReLU(), X, {"verify": "yes"}, "verify must be"),
        (nn.ReLU(), X, {"backends": ["vulcan"]}, r"no backend named 'vulcan'. Installed backends: .*lowerkit-vulcan"),
        (nn.ReLU(), X, {"backends": [object()]}, "is not a backend"),
        (nn.ReLU(), X, {"backends": [Toy(), Toy()]}, "twice"),
        (nn.ReLU(), X, {"backends": [lowerkit.backend(Toy(), fast=True)]}, "no option 'fast'. Its options: skip"),
        (nn.ReLU(), X, {"backends": [lowerkit.backend(Toy(), skip=[3])]}, "skip takes"),
    ],
)
def test_a_wrong_argument_is_explained(model, inputs, options, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.lower(model, inputs, **{"backends": [], **options})


GOOD = Toy([aten.relu.default], name="good")


def test_plugins_load_only_when_asked_for_and_a_broken_one_harms_no_other(monkeypatch):
    entries = [
        metadata.EntryPoint("good", f"{__name__}:GOOD", "lowerkit"),
        metadata.EntryPoint("bad", "absent_module", "lowerkit"),
    ]
    monkeypatch.setattr(metadata, "entry_points", lambda group: entries if group == "lowerkit" else [])
    assert lowerkit.lower(nn.ReLU(), X, " Good", verify=False).report.to_dict()["ops"][0]["backend"] == "good"
    with pytest.raises(LowerkitError, match=r"'bad' is installed but fails to import.*absent_module"):
        lowerkit.lower(nn.ReLU(), X, ["bad"])
    with pytest.raises(LowerkitError, match=r"Installed backends: bad, good\. Did you mean 'good'"):
        lowerkit.lower(nn.ReLU(), X, ["godo"])


class Head(nn.Module):
    def forward(self, x):
        return x.erf()


def test_the_report_leads_with_what_matters():
    model = nn.Sequential(nn.Linear(8, 8), Head(), Head())
    toy = Toy([aten.linear.default], [aten.linear.default])
    report = lowerkit.lower(model, X, [toy], verify=False).report
    line = Head.forward.__code__.co_firstlineno + 1
    lines = str(report).splitlines()
    assert lines[:2] == ["Not ready:", "  - It was not verified: verify=False. Lower it without verify=False."]
    assert lines[2].startswith("  - 11% of the arithmetic is in fallbacks")
    assert lines[3:5] == [
        "NOT VERIFIED: verify=False",
        "Delegated: 88.8% of the arithmetic, 1 of 3 ops, in 1 partition on toy",
    ]
    assert lines[5].startswith("Size: ")
    assert lines[6].startswith("Runtime: ")
    assert lines[7:9] == ["Fallbacks: 2 ops", f"  erf x2 (toy: toy has no such op) in 1, 2 at test_lowering.py:{line}"]
    stored = json.loads(json.dumps(report.to_dict()))
    assert stored == report.to_dict()
    assert str(lowerkit.Report(stored)) == str(report)
    assert stored["methods"]["forward"]["outputs"] == [
        {"name": "output", "dtype": "float32", "shape": [4, 8], "bounds": [[4, 4], [8, 8]], "channels_last": False}
    ]


def test_a_mode_that_a_backend_lacks_names_those_it_has():
    class OnlyStatic(Toy):
        @plugin.hookimpl
        def lowerkit_quantizer(self):
            return plugin.Quantizer(("int8",), lambda node: None)

    with pytest.raises(LowerkitError, match="no backend can run quantize='int4': toy has int8; other has none"):
        lowerkit.lower(nn.Linear(8, 8), X, [OnlyStatic(), Toy(name="other")], quantize="int4")

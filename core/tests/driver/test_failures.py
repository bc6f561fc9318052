"""Whatever goes wrong inside `lower`, a LowerkitError says whose fault it is."""

import errno

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, raising
from lowerkit import LowerkitError, plugin
from toy import Toy, aten

X = torch.randn(4, 8)
MODEL = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("passes.fold._is_foldable", r"the pass tidy on method 'forward' failed at aten.linear.default in 0"),
        ("targets.portable.require_kernel", r"placement failed at aten\.\w+\.default.* in 0"),
        ("emit.edge.correct_plan", "emission failed"),
        ("lowering.list_warnings", "lowering failed"),
    ],
)
def test_an_internal_error_names_its_stage_and_its_op_and_keeps_its_cause(monkeypatch, function, message):
    cause = KeyError("lost")
    monkeypatch.setattr(f"lowerkit.{function}", raising(cause))
    with pytest.raises(LowerkitError, match=f"{message}.*a bug in lowerkit: KeyError: 'lost'") as caught:
        lowerkit.lower(MODEL, X, [], verify=False)
    assert caught.value.__cause__ is cause


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "ran out of memory in placement at aten"),
        (RecursionError(), "recursion limit was reached in placement"),
        (OSError(errno.ENOSPC, "No space left on device"), "operating system refused .* No space left"),
    ],
)
def test_a_want_of_the_host_is_not_called_a_bug(monkeypatch, error, message):
    monkeypatch.setattr("lowerkit.targets.portable.require_kernel", raising(error))
    with pytest.raises(LowerkitError, match=message):
        lowerkit.lower(MODEL, X, [], verify=False)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_an_interruption_passes(kind):
    with pytest.raises(kind):
        lowerkit.lower(Fn(raising(kind())), X, [], verify=False)


@pytest.mark.parametrize(
    "hook", ["enumerated_sizes", "ops_to_preserve", "graph_passes", "format_passes", "check_placement", "runner"]
)
def test_an_exception_in_a_hook_is_named_as_the_backends(hook):
    def fail(self):
        raise ValueError("broken")

    broken = type("Broken", (Toy,), {f"lowerkit_{hook}": plugin.hookimpl(fail)})([aten.tanh.default])
    with pytest.raises(LowerkitError, match=f"^the hook lowerkit_{hook} of backend 'toy' raised ValueError: broken$"):
        lowerkit.lower(MODEL, X, [broken], verify=False)

"""Verification finds and cures faults planted in a copy of the XNNPACK backend."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.export import Dim

import lowerkit
from harness import ops_on, trained
from lowerkit.plugin import BackendInfo, HostRunner, hookimpl, in_order
from lowerkit.testing import assert_agrees
from lowerkit_xnnpack import contraction
from lowerkit_xnnpack.arithmetic import clamp, tanh
from lowerkit_xnnpack.graph import XnnGraph
from lowerkit_xnnpack.ops import rule
from lowerkit_xnnpack.serialize import serialize

aten = torch.ops.aten
LARGEST_BATCH = 6


class Planted:
    """XNNPACK with some rules replaced, and with `spoil` applied to what it has claimed."""

    def __init__(self, rules=(), spoil=lambda ops, node: None):
        self.rule, self.spoil = copy.copy(rule), spoil
        self.rule._rules = {
            **rule._rules,
            **{op: replace(rule._rules[op], function=new) for op, new in dict(rules).items()},
        }

    @hookimpl
    def lowerkit_backend(self):
        return BackendInfo("planted", "XnnpackBackend")

    @hookimpl
    def lowerkit_ops_to_preserve(self):
        return self.rule.ops_to_preserve

    @hookimpl
    def lowerkit_op_support(self, node, formats):
        return self.rule.support(node, formats)

    @hookimpl
    def lowerkit_compile(self, partitions):
        return {method: [self.compile(one) for one in listed] for method, listed in partitions.items()}

    @hookimpl
    def lowerkit_runner(self):
        return HostRunner()

    def compile(self, partition):
        graph = XnnGraph()
        outputs = [value.node for value in self.rule.emit(partition, graph)]
        for node in in_order(outputs):
            self.spoil({op.target for op in partition.nodes}, node)
        return serialize(graph.inputs, outputs)


def cannot_emit_batch_norm(ops, node):
    assert aten._native_batch_norm_legit_no_training.default not in ops, "no visitor for a BatchNorm by itself"


def ignores_ceil_mode(ops, node):
    if node.kind == "MaxPooling2d":
        node.params.update(padding_bottom=0, padding_right=0)


def reads_far_past_a_weight(ops, node):
    if node.kind == "FullyConnected" and node.inputs[1].shape == (5, 4):
        node.inputs[1].shape = (1 << 20, 1 << 8)


IGNORES_ALPHA = {aten.add.Tensor: lambda x, y, _alpha, *, out: x + y}
WRONG_AT_ONE_SIZE = {
    aten.tanh.default: lambda x: tanh(x) + clamp(contraction.count(x, [0]) - (LARGEST_BATCH - 1), 0, 1)
}
FAULTS = {
    "claimed and not emitted": (
        Planted(spoil=cannot_emit_batch_norm),
        "_native_batch_norm_legit_no_training",
        "norm",
        "failed to compile",
    ),
    "ignored ceil_mode": (Planted(spoil=ignores_ceil_mode), "max_pool2d_with_indices", "pool", "on the example inputs"),
    "ignored alpha": (Planted(IGNORES_ALPHA), "add", "", "is off by"),
    "wrong at one size": (Planted(WRONG_AT_ONE_SIZE), "tanh", "", f"batch={LARGEST_BATCH}"),
    "kills the process": (Planted(spoil=reads_far_past_a_weight), "linear", "head", "the process died"),
}


class FiftyOps(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(15))
        self.norm, self.pool, self.head = nn.BatchNorm2d(4), nn.MaxPool2d(2, ceil_mode=True), nn.Linear(4, 5)

    def forward(self, x):
        extras = {2: self.norm, 5: self.pool, 11: torch.tanh}
        for index, conv in enumerate(self.convs):
            x = torch.add(x, conv(x).relu(), alpha=0.5 if index == 8 else 1)
            x = extras.get(index, nn.Identity())(x)
        return self.head(x.permute(0, 2, 3, 1))


def lower(backends, **options):
    model, x = trained(FiftyOps()), torch.randn(2, 4, 7, 7)
    with pytest.warns(lowerkit.LowerkitWarning, match="was taken off planted") as warned:
        program = lowerkit.lower(model, x, backends, ({0: Dim("batch", max=LARGEST_BATCH)},), **options)
    largest = torch.randn(LARGEST_BATCH, 4, 7, 7)
    assert_agrees(program(largest), model(largest))
    demoted = program.report.to_dict()["verification"]["demoted"]
    assert len(warned.list) >= len(demoted)
    return program, demoted


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_op_at_fault_is_found_and_only_it_is_demoted(fault):
    backend, op, module, symptom = FAULTS[fault]
    program, [demoted] = lower([backend])
    assert (demoted["op"].split(".")[1], demoted["module"], demoted["backend"]) == (op, module, "planted")
    assert symptom in demoted["reason"]
    assert "test_repair.py" in demoted["source"]
    assert len(ops_on(program, "planted")) == 49


@pytest.mark.slow
def test_several_faults_are_cured_and_the_ops_go_to_the_next_backend():
    program, demoted = lower([Planted(IGNORES_ALPHA, ignores_ceil_mode), "xnnpack"])
    assert len(demoted) == 2
    assert ops_on(program, "xnnpack") == ["max_pool2d_with_indices", "add"]
    assert ops_on(program, "portable") == []


def test_a_reproducer_shows_the_fault_in_one_op(tmp_path):
    backend = Planted(IGNORES_ALPHA)
    _, [demoted] = lower([backend], verify=lowerkit.Verify(reproducers=tmp_path / "new"))
    exported = torch.export.load(tmp_path / "new" / demoted["reproducer"])
    program = lowerkit.lower(exported, backends=[backend], verify=False)
    assert ops_on(program, "planted") == ["add"]
    inputs = exported.example_inputs[0]
    assert not torch.allclose(program(*inputs), exported.module()(*inputs))


def test_without_verification_a_compile_error_is_reported():
    with pytest.raises(lowerkit.LowerkitError, match=r"planted failed to compile.*no visitor"):
        lowerkit.lower(FiftyOps(), torch.randn(2, 4, 7, 7), [Planted(spoil=cannot_emit_batch_norm)], verify=False)

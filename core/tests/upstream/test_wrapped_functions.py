"""The functions of torch and ExecuTorch that lowerkit wraps are their own again after a lowering."""

import pytest
import torch
import torch.export._trace as trace
from executorch.exir import memory_planning
from executorch.exir.emit._emitter import _Emitter
from torch.distributions import constraints
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.modules import transformer

import lowerkit
from harness import Fn


def test_no_function_stays_wrapped_after_a_lowering_or_a_failed_one():
    lowerkit.lower(torch.nn.ReLU(), torch.ones(2), [], verify=False)
    with pytest.raises(lowerkit.LowerkitError):
        lowerkit.lower(Fn(lambda x: x if x.sum() > 0 else -x), torch.ones(2), [], verify=False)
    functions = [
        trace.produce_guards_and_solve_constraints,
        transformer._detect_is_causal_mask,
        constraints._Simplex.check,
        constraints._PositiveDefinite.check,
        ShapeEnv.evaluate_sym_node,
        SymNode.expect_true,
        memory_planning.get_while_nodes,
        _Emitter.call_function,
    ]
    assert [function for function in functions if function.__module__.startswith("lowerkit")] == []

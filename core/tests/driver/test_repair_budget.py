"""Repair learns from the faults that it finds, shows how far it has come, and ends."""

import logging

import pytest
import torch
from torch import nn

import lowerkit
from harness import ops_on
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.driver import repair_budget
from lowerkit.testing import assert_agrees
from planted import Planted, five_percent_more


def lower(depth):
    model, x = nn.Sequential(*(nn.Tanh() for _ in range(depth))).eval(), torch.randn(64, 64)
    program = lowerkit.lower(model, x, [Planted(torch.ops.aten.tanh.default, five_percent_more)])
    assert_agrees(program(x), model(x))
    return program


def test_a_rule_that_is_wrong_in_every_layer_is_not_searched_for_in_each(caplog):
    with caplog.at_level(logging.DEBUG, "lowerkit.progress"), pytest.warns(LowerkitWarning) as warned:
        program = lower(8)
    assert ops_on(program, "planted") == [] and len(program.report.to_dict()["verification"]["demoted"]) == 3
    assert any("every other aten.tanh.default (5) was taken off planted" in str(one.message) for one in warned)
    trials = [message for message in caplog.messages if message.startswith("Repairing")]
    assert "Repairing, trial 2 of at most 150: 8 ops under suspicion" in trials and len(trials) <= 15


def test_it_ends_with_what_it_has_learned(monkeypatch):
    monkeypatch.setattr(repair_budget, "_MOST_TRIALS", 7)
    learned = (
        r"stopped after 7 trial programs.*found 1 op at fault: aten.tanh.default in 0 .*narrowed to 3 delegated ops"
    )
    with pytest.raises(LowerkitError, match=learned):
        lower(8)


def test_time_ends_it_only_after_the_trials_for_a_first_fault(monkeypatch):
    monkeypatch.setattr(repair_budget, "_MOST_MINUTES", -1)
    budget = repair_budget.Budget()
    for _ in range(16):
        budget.spend("a search")
    with pytest.raises(repair_budget.BudgetSpent):
        budget.spend("a search")

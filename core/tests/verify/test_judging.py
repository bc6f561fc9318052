"""Nothing hides a fault from the comparison, and rounding is not taken for one."""

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, ops_on
from lowerkit import LowerkitError, LowerkitWarning, Verify
from lowerkit.verify.compare import compare
from planted import Planted, five_percent_more, wrong_sign

aten = torch.ops.aten


def verification(program):
    return program.report.to_dict()["verification"]


def assert_caught(model, inputs, fault, op=aten.tanh.default, **options):
    sound = lowerkit.lower(model, inputs, [Planted(op, torch.clone)], **options)
    assert ops_on(sound, "planted")
    with pytest.warns(LowerkitWarning, match="taken off planted"):
        repaired = lowerkit.lower(model, inputs, [Planted(op, fault)], **options)
    assert not ops_on(repaired, "planted")


CAUSAL = torch.ones(32, 32).triu(1).bool()
BESIDE_LARGE_VALUES = {
    "a fill value in columns": (lambda x: x.tanh().masked_fill(torch.arange(8) >= 6, -1e9), (4, 8)),
    "a fill value in a triangle": (lambda x: x.tanh().masked_fill(CAUSAL, torch.finfo().min), (32, 32)),
    "a fill value almost everywhere": (lambda x: x.tanh().masked_fill(torch.arange(500) > 3, -1e4), (1, 500)),
    "boxes in other channels": (lambda x: torch.cat([x.sigmoid() * 4096, x.tanh() * 0.1], 1), (1, 4, 5, 5)),
    "boxes in the same row": (lambda x: torch.cat([x.sigmoid() * 4096, x[:, :1].tanh()], 1), (1, 4)),
    "ordinary values beside tiny ones": (lambda x: torch.cat([x, x.tanh() * 1e-4]), (4, 8)),
}


@pytest.mark.parametrize("name", BESIDE_LARGE_VALUES)
def test_large_values_do_not_hide_a_fault_in_small_ones(name):
    function, shape = BESIDE_LARGE_VALUES[name]
    assert_caught(Fn(function).eval(), torch.randn(shape), five_percent_more)


def test_nor_do_they_with_a_fixed_tolerance():
    model = Fn(BESIDE_LARGE_VALUES["a fill value in columns"][0]).eval()
    assert_caught(model, torch.randn(4, 8), five_percent_more, verify=Verify(tolerance=1e-3))


def test_the_error_is_a_share_of_the_largest_value_in_its_region():
    want = torch.cat([torch.full((16, 4), 640.0), torch.linspace(0.1, 1, 16).unsqueeze(1)], 1)
    got = want.clone()
    got[0, 4] += 0.04
    assert compare(got, want, 1).error == pytest.approx(0.04 / 4)
    ordinary = torch.randn(16, 64)
    assert compare(ordinary + 1e-3, ordinary, 1).error == pytest.approx(1e-3 / float(ordinary.abs().max()), rel=1e-2)


def with_a_tie():
    x = torch.randn(16, 8)
    x[0, :2] = 5
    return x


def at_a_threshold():
    x = torch.randn(16, 8)
    x[0, 0] = torch.tensor(0.5).atanh()
    return x


DECISIONS = {
    "argmax": (lambda x: x.tanh().argmax(-1), with_a_tie),
    "topk": (lambda x: x.tanh().topk(2).indices, with_a_tie),
    "a row that argmax picks": (lambda x: torch.eye(8)[x.tanh().argmax(-1)], with_a_tie),
    "a threshold": (lambda x: x.tanh() > 0.5, at_a_threshold),
    "floor": (lambda x: (x.tanh() * 2).floor(), at_a_threshold),
}


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("name", DECISIONS)
def test_rounding_may_tip_a_near_tie(name, direction):
    def rounds_otherwise(y):
        return y * (1 + direction * 3e-7 * (1 - 2 * (torch.arange(8) % 2)))

    function, make_input = DECISIONS[name]
    program = lowerkit.lower(Fn(function).eval(), make_input(), [Planted(aten.tanh.default, rounds_otherwise)])
    assert (verification(program)["status"], ops_on(program, "planted")) == ("passed", ["tanh"])


@pytest.mark.parametrize("name", DECISIONS)
def test_a_near_tie_excuses_only_its_own_element(name):
    def spoils_the_last_row(y):
        return torch.cat([y[:-1] * (1 + 3e-7 * torch.arange(8)), -y[-1:]])

    function, make_input = DECISIONS[name]
    assert_caught(Fn(function).eval(), make_input(), spoils_the_last_row)


def chaotic(depth):
    def forward(m, x):
        for _ in range(depth):
            x = (m.fc(x) * 5).sin()
        return x

    return Fn(forward, fc=nn.Linear(64, 64)).eval()


def test_rounding_that_grows_with_depth_passes_and_the_report_gives_the_bound():
    model, x = chaotic(10), torch.randn(4, 64)
    program = lowerkit.lower(model, x, [])
    facts = verification(program)
    assert facts["status"] == "passed"
    assert 1e-4 < facts["max_error"] <= facts["bound"] <= 0.02
    assert f"where {facts['bound']:.1e} is allowed" in str(program.report)
    with pytest.raises(LowerkitError, match="off by"):
        lowerkit.lower(model, x, [], verify=Verify(tolerance=1e-9))


def test_an_output_that_rounding_moves_beyond_the_cap_is_not_verified():
    with pytest.warns(LowerkitWarning, match="not verified.*rounding alone moves it"):
        program = lowerkit.lower(chaotic(40), torch.randn(4, 64), [])
    assert str(program.report).startswith("Not ready") and "\nNOT VERIFIED" in str(program.report)


def test_an_output_that_was_never_compared_is_not_verified_and_fails_a_gate():
    with pytest.warns(LowerkitWarning, match=r"only partly verified.*output\[1\].*random"):
        program = lowerkit.lower(Fn(lambda x: (x.tanh(), x + torch.rand(8))).eval(), torch.randn(4, 8), [])
    assert verification(program)["status"] == "partial"
    assert [bool(output["reason"]) for output in verification(program)["outputs"]] == [False, True]
    assert "only partly verified" in str(program.report) and "\nPARTLY VERIFIED" in str(program.report)
    with pytest.raises(LowerkitError, match=r"error is unknown.*random"):
        program.report.check(max_error=1)
    program.report.check(max_bytes=1e6)


def test_an_output_that_was_always_empty_is_not_verified():
    with pytest.warns(LowerkitWarning, match="not verified.*empty in every call"):
        lowerkit.lower(Fn(lambda x: x[x.sigmoid() > 2]).eval(), torch.randn(8), [])
    assert verification(lowerkit.lower(Fn(lambda x: x[:0] + 1).eval(), torch.randn(8), []))["status"] == "passed"


def test_a_fault_is_still_caught_beside_a_random_output():
    model = Fn(lambda x: (x.tanh(), x + torch.rand(8))).eval()
    with pytest.warns(LowerkitWarning) as warned:
        lowerkit.lower(model, torch.randn(4, 8), [Planted(aten.tanh.default, wrong_sign)])
    assert any("taken off planted" in str(warning.message) for warning in warned)

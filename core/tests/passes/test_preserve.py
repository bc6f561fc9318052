import logging

import torch
from torch import nn
from torch.nn import functional as F

import lowerkit
from harness import Fn, check, ops_on
from toy import Toy, aten

ALIASING = [aten.view.default, aten.transpose.int, aten.permute.default]


def model():
    return Fn(lambda m, x: m.fc(x.transpose(1, 2)).view(2, 4, 2, 8).permute(0, 2, 1, 3).add_(1), fc=nn.Linear(6, 16))


def test_aliasing_and_mutable_ops_are_refused_with_reasons(caplog):
    toy = Toy([aten.linear.default], preserve=[*ALIASING, aten.add_.Tensor, aten.linear.default])
    with caplog.at_level(logging.INFO, "lowerkit"):
        program = lowerkit.lower(model(), torch.randn(2, 6, 4), [toy], verify=False)

    answers = {one["op"]: one for one in program.report.to_dict()["preserve"]}
    assert answers.pop("aten.linear.default") == {
        "backend": "toy",
        "op": "aten.linear.default",
        "granted": True,
        "reason": "",
    }
    assert ops_on(program, "toy") == ["linear"]
    assert len(answers) == 4
    for op, answer in answers.items():
        assert not answer["granted"]
        assert ("mutates" if "add_" in op else "aliases") in answer["reason"]
        assert op in caplog.text
        assert op in str(program.report)


def test_a_backend_is_never_shown_a_mutation_or_a_composite_it_did_not_ask_for():
    toy = Toy()
    lowerkit.lower(model(), torch.randn(2, 6, 4), [toy], verify=False)
    assert aten.addmm.default in toy.asked
    assert not {aten.add_.Tensor, aten.linear.default, aten.transpose.int} & set(toy.asked)


def test_the_requests_of_several_backends_are_all_served():
    first = Toy([aten.linear.default], [aten.linear.default, aten.view.default], "first")
    second = Toy([aten.hardswish.default], [aten.hardswish.default], "second")
    program = lowerkit.lower(
        nn.Sequential(nn.Linear(3, 3), nn.Hardswish()), torch.randn(2, 3), [first, second], verify=False
    )
    assert (ops_on(program, "first"), ops_on(program, "second")) == (["linear"], ["hardswish"])
    assert program.report.to_dict()["ops"][1]["reasons"] == {"first": "first has no such op"}


def test_a_preserved_op_that_is_declined_is_taken_apart_and_offered_again():
    toy = Toy([aten.mul.Tensor], [aten.hardswish.default])
    program = lowerkit.lower(Fn(F.hardswish), torch.randn(2, 3), [toy], verify=False)
    assert toy.asked[0] is aten.hardswish.default
    assert ops_on(program, "toy") == ["mul"]
    assert all("aten.hardswish.default" in op["part_of"] for op in program.report.to_dict()["ops"])


def test_a_preserved_op_without_a_kernel_still_runs_when_declined():
    check(F.hardswish, (2, 3), backends=[Toy(preserve=[aten.hardswish.default])])


def test_a_family_of_overloads_and_a_non_op_are_answered_too():
    program = lowerkit.lower(nn.ReLU(), torch.randn(2), [Toy(preserve=[aten.silu, "linear"])], verify=False)
    granted = {one["op"]: one["granted"] for one in program.report.to_dict()["preserve"]}
    assert granted == {"aten.silu.default": True, "aten.silu.out": False, "linear": False}

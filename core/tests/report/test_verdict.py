"""What the report says first, and how it names fallbacks."""

import json
from importlib import metadata
from pathlib import Path

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn
from lowerkit import LowerkitError
from lowerkit.wording import in_percent, name_modules

STORED = (Path(__file__).parents[1] / "released/report1.json").read_text(encoding="utf-8")


def changed(verification=None, quantization=None, **fields):
    """Return a report that is ready to ship, but for these fields."""
    facts = json.loads(STORED) | fields
    facts["verification"] |= verification or {}
    facts["quantization"]["forward"] |= quantization or {}
    return lowerkit.Report(facts)


DEMOTED = {"op": "aten.topk.default", "part_of": ["aten.sort.default"], "module": "a", "source": "", "backend": "npu"}
TASK = {
    "name": "embedding",
    "model": "m",
    "measure": "distance",
    "file_bytes": {},
    "warning": "on a sentence, the program's result differs",
}
TASK["checks"] = [{"input": "a sentence", "difference": 0.5, "bound": 0.25}]
UNJUDGED = {"warning": "", "checks": [{"input": "a clip", "difference": 0.62, "bound": None}]}
LOOSE = {"method": "other", "name": "y", "error": 0.2, "bound": 0.5, "excused": 0, "reason": ""}
MOVED = {"kl": 0.2, "same_top_choice": 0.5, "rows": 8, "is_certain": True}
CAVEAT, NOT_READY = "Ready, with 1 caveat:", "Not ready:"


@pytest.mark.parametrize(
    ("report", "headline", "reason"),
    [
        (
            changed(quantization={"sqnr_db": {"output": 14.0}}),
            CAVEAT,
            "noise of 20% to output: its SQNR is 14.0 dB, where 30",
        ),
        (changed(quantization={"sqnr_db": {"a": 50, "b": 0.4}}), NOT_READY, "noise of 95% to b"),
        (changed(quantization={"sqnr_db": {"logits": 5}, "is_noise": False}), CAVEAT, "noise of 56%"),
        (
            changed(quantization={"logits": {"output": MOVED}, "measured_on": "text"}),
            CAVEAT,
            "KL divergence of 0.2 from the float model, where",
        ),
        (
            changed(quantization={"logits": {"output": MOVED}, "measured_on": "text", "is_noise": True}),
            NOT_READY,
            "top choice in 50% of 8 rows",
        ),
        (
            changed(quantization={"logits": {"output": MOVED | {"kl": 0.01, "worst_kl": 2}}, "measured_on": "text"}),
            CAVEAT,
            "In the worst call the divergence is 2",
        ),
        (changed(quantization={"sqnr_db": {}}), CAVEAT, "What quantization costs the outputs was not measured"),
        (changed(quantization={"warning": "the input x was constant"}), CAVEAT, "WARNING: the input x was constant."),
        (changed({"status": "skipped", "reason": "verify=False"}), NOT_READY, "It was not verified"),
        (changed({"status": "partial", "reason": "y was empty"}), CAVEAT, "only partly verified: y was empty"),
        (changed({"warnings": ["the program differs on zeros"]}), CAVEAT, "WARNING: the program differs on zeros."),
        (changed({"runners": {"npu": "simulated"}}), CAVEAT, "npu was only simulated"),
        (changed({"demoted": [{**DEMOTED, "reason": "", "reproducer": None}]}), CAVEAT, "npu got sort wrong in a"),
        (changed(simulation_only=["it has no microcode"]), NOT_READY, "FOR SIMULATION ONLY: it has no microcode"),
        (changed(requirements=["It needs iOS 17."]), CAVEAT, "It needs iOS 17."),
        (changed(notes=["Core ML needs iOS 17 or macOS 14.", "A note."]), CAVEAT, "Core ML needs iOS 17"),
        (changed({"outputs": [LOOSE]}), CAVEAT, "y of other differs from PyTorch's by up to 20%, where 50%"),
        (changed(share_state=["a", "b"]), CAVEAT, "the methods a, b share state"),
        (changed(warnings=["memory is planned for 256"]), CAVEAT, "memory is planned for 256."),
        (changed(task=TASK | UNJUDGED), CAVEAT, "On a clip, the task's result differs from that of transformers"),
        (changed(task=TASK), NOT_READY, "on a sentence, the program's result differs"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_the_verdict_comes_first_with_its_reason(report, headline, reason):
    first, second, *_ = str(report).splitlines()
    assert first == headline and reason in second
    assert f"<h1>{headline[:-1]}</h1>" in report.to_html()


@pytest.mark.parametrize(
    "verification", [{"runners": {"npu": "simulated"}}, {"status": "skipped", "reason": "no compiler"}]
)
def test_a_file_that_no_device_can_run_is_not_to_be_tried_on_one(verification):
    task = TASK | {"checks": [], "warning": ""}
    assert "device." in str(changed(verification, task=task))
    assert "device." not in str(changed(verification, task=task, simulation_only=["it has no microcode"]))


def test_no_input_is_asked_for_where_random_numbers_decide():
    output = LOOSE | {"error": None, "bound": None, "reason": "it depends on random numbers"}
    text = str(changed({"status": "partial", "reason": "y was not compared", "outputs": [output]}))
    assert "pass the random numbers in" in text and "Verify(inputs" not in text


def test_what_blocks_comes_before_the_caveats():
    lines = str(changed({"runners": {"npu": "simulated"}}, task=TASK, requirements=["It needs RAM."])).splitlines()
    assert lines[0] == NOT_READY and "result differs" in lines[1] and "simulated" in lines[2] and "RAM" in lines[3]


@pytest.fixture(scope="module")
def program():
    sorters = [Fn(lambda x: x.sort().values) for _ in range(4)]
    return lowerkit.lower(nn.Sequential(*sorters).eval(), torch.randn(64), backends=[])


def test_a_program_that_is_all_fallbacks_has_that_caveat_in_its_json_too(program):
    verdict = program.report.to_dict()["verdict"]
    assert verdict["status"] == "ready with caveats"
    assert verdict["reasons"][0].startswith(
        "100% of the arithmetic is in fallbacks, on kernels that are not tuned: sort."
    )


def test_a_fallback_has_the_users_op_and_every_module(program):
    assert "sort x4 (no backend was given) in 0, 1, 2, 3 at harness.py" in str(program.report)
    [row] = program.profile(torch.randn(64)).to_dict()["fallbacks"]
    assert row["modules"] == ["0", "1", "2", "3"]


def test_a_profile_is_added_to_a_copy_and_only_to_its_own_report(program):
    timed = program.report.with_profile(program.profile(torch.randn(64)))
    assert "of the time is in fallbacks" in str(timed) and "Profile of forward: " in str(timed)
    assert str(lowerkit.Report(json.loads(json.dumps(timed.to_dict())))) == str(timed)
    assert "profiles" not in program.report.to_dict()
    other = lowerkit.lower(nn.ReLU(), torch.ones(2), backends=[], verify=False)
    with pytest.raises(LowerkitError, match="the profile is of another program"):
        program.report.with_profile(other.profile(torch.ones(2)))
    with pytest.raises(LowerkitError, match=r"takes what program\.profile returns, not dict"):
        program.report.with_profile({})


def test_the_report_names_the_file_that_was_saved_last(tmp_path):
    program = lowerkit.lower(nn.ReLU(), torch.ones(2), backends=[], verify=False)
    assert program.report.to_dict()["file"] is None
    program.save(tmp_path / "relu.pte")
    facts = program.report.to_dict()
    assert (facts["model"], facts["file"], facts["versions"]["torch"]) == (
        "ReLU",
        "relu.pte",
        metadata.version("torch"),
    )


@pytest.mark.parametrize(
    ("modules", "wanted"),
    [
        (["a", "", "a"], "a, the model"),
        ([f"h.{n}.mlp.0" for n in range(30)], "h.{0-29}.mlp.0"),
        ([*map(str, range(0, 18, 2)), "head"], "{0, 2, 4, 6, 8, 10, 12, 14, 16}, head"),
    ],
)
def test_many_modules_are_named_together(modules, wanted):
    assert name_modules(modules) == wanted


def test_only_all_is_100_percent_and_only_none_is_0():
    assert list(map(in_percent, (0, 1e-5, 0.034, 0.5, 0.996, 0.9999, 1))) == [
        "0%",
        "<0.1%",
        "3.4%",
        "50%",
        "99.6%",
        ">99.9%",
        "100%",
    ]


def test_the_fallbacks_of_a_method_that_does_next_to_nothing_of_the_work_are_no_caveat():
    minor, major = (
        lowerkit.Method(Fn(torch.sin).eval(), torch.randn(4)),
        lowerkit.Method(nn.Linear(256, 256).eval(), torch.randn(4, 256)),
    )
    report = lowerkit.lower({"minor": minor, "major": major}, backends=[]).report
    assert "of major is in fallbacks" in str(report) and "of minor is in fallbacks" not in str(report)

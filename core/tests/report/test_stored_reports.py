"""A report of an earlier release is upgraded on loading. It loses nothing, and gains no claim."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import lowerkit

RELEASED = Path(__file__).parents[1] / "released"
FIRST, SECOND = "report1.json", "report1_with_profile.json"


def read(name):
    return json.loads((RELEASED / name).read_text(encoding="utf-8"))


def flatten(value, path=()):
    """Return each value that holds no others, by its keys and indices."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {inner: leaf for key, one in items for inner, leaf in flatten(one, (*path, key)).items()}


@pytest.mark.parametrize("name", [FIRST, SECOND])
def test_a_stored_report_keeps_every_value_and_is_upgraded_only_once(name):
    stored = read(name)
    report = lowerkit.Report(stored)
    assert stored == read(name)
    upgraded = json.loads(json.dumps(report.to_dict()))
    assert lowerkit.Report(upgraded).to_dict() == upgraded

    before, after = flatten(stored), flatten(upgraded)
    # A source loses its folder, and the steps of a profile are scaled to its call.
    changed = {path for path in before if path[-1] in ("source", "ms") or "delegate_kernels" in path}
    assert all(after[path] == value for path, value in before.items() if path not in changed)
    assert report.check(max_bytes=stored["size_bytes"], min_sqnr=10) is None


def test_an_upgraded_report_has_the_fields_of_a_new_one():
    new = lowerkit.lower(nn.Linear(4, 4).eval(), torch.ones(4), [], verify=False).report.to_dict()
    old = lowerkit.Report(read(FIRST)).to_dict()
    assert new.keys() - old.keys() == {"verdict"}
    assert new["verification"].keys() == old["verification"].keys()
    assert new["ops"][0].keys() - old["ops"][0].keys() == {"flops_formula"}


def test_a_report_of_the_first_release_says_what_it_did_not_record():
    report = lowerkit.Report(read(FIRST))
    text, page = str(report), report.to_html()
    assert text.startswith("Ready to ship.\nVerified") and "<h1>Ready to ship" in page
    assert "is allowed" not in text and "not saved" not in page
    assert all(f"<dt>{name}</dt><dd>not recorded" in page for name in ("Model", "File", "Made with"))


def test_a_report_of_the_second_release_keeps_its_verdict_and_its_profile():
    stored = read(SECOND)
    report = lowerkit.Report(stored)
    assert stored["verdict"]["status"] == "ready" and str(report).startswith("Ready to ship.")
    assert "Profile of forward: " in str(report) and "Layers by sensitivity" in report.to_html()
    profile = report.to_dict()["profiles"]["forward"]
    assert sum(step["ms"] for step in profile["steps"]) <= profile["latency_ms"] * (1 + 1e-9)


def test_a_damaged_report_is_refused():
    with pytest.raises(lowerkit.LowerkitError, match="or a damaged one"):
        lowerkit.Report(read(FIRST) | {"ops": [{}]})

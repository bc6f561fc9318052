"""The HTML report, in headless Chromium."""

import shutil

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from torch import nn

import lowerkit
from harness import Fn

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "</script><img src=x onerror='document_title=1'>&amp;"
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="it needs chromium or google-chrome on the PATH")


@pytest.fixture(scope="module")
def report():
    model, x = (
        nn.Sequential(nn.Linear(32, 64), nn.Sequential(nn.ReLU(), Fn(torch.erf)), nn.Linear(64, 8)),
        torch.randn(4, 32),
    )
    facts = lowerkit.lower(model.eval(), x, quantize="int8-dynamic").report.to_dict()
    for one in (*facts["ops"], *facts["quantization"]["forward"]["layers"]):
        one["module"] = MARKUP if one["module"] == "2" else one["module"]
    return lowerkit.Report(facts)


@pytest.fixture
def page():
    trouble = []
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM).new_page()
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: trouble.append(request.url))
        yield page
    assert trouble == []


def test_it_leads_with_the_verdict_and_links_a_fallback_to_the_graph(page, report):
    page.set_content(report.to_html())
    assert page.inner_text("body").startswith("Verified")
    assert "no rule for aten.erf" in page.inner_text("#fallbacks")
    assert page.inner_text("#layers table").count(" dB") == 2
    page.click("#close")
    page.click("#fallbacks button")
    assert page.locator(".chosen [data-backend=portable]").count() == 1
    assert "aten.erf.default in 1.1 runs on portable" in page.inner_text("#details")


def test_the_users_names_stay_text(page, report):
    page.set_content(report.to_html())
    for part in ("#graph", "#layers", "#sizes"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0


def test_it_works_in_a_notebook(page, report):
    page.set_content(report._repr_html_())
    expect(page.frame_locator("iframe").locator("#graph")).to_contain_text(MARKUP)


def test_five_thousand_ops_open_as_one_screen_and_can_be_searched(page, report):
    facts = report.to_dict()
    facts["ops"] = [
        {**facts["ops"][0], "module": f"block{n // 500}.layer{n // 10}", "reads": [n - 1] * bool(n)}
        for n in range(5000)
    ]
    page.set_content(lowerkit.Report(facts).to_html())
    assert page.locator(".row").count() < 70
    page.fill("#search", "LAYER499")
    page.press("#search", "Enter")
    assert (page.inner_text("#found"), "block9.layer499" in page.inner_text("#details")) == ("10 found", True)
    page.click("#open")
    assert page.locator(".row.op").count() == 5000

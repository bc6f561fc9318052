"""The page answers each question of an engineer who must decide on a model."""

import json
from pathlib import Path

import pytest
import torch

import lowerkit
import reports

ROOT = Path(__file__).parents[2]
MARKUP = "</script><img src=x onerror='document_title=1'>&amp;"
EXPECTED = {
    "cnn": ("Ready to ship", "agrees with PyTorch", "2 conv2d", "6 linear"),
    "encoder": (
        "Ready, with 2 caveats",
        f"Most of it comes from the layer {reports.PLANTED_LAYER}",
        "blocks.0.down linear",
        "embed embedding",
    ),
    "two_methods": ("Ready, with 2 caveats", "Core ML needs iOS 17", "0 conv2d", "0 embedding"),
    "demoted": ("Ready, with 1 caveat", "planted got tanh wrong in 1", "0 linear", "0 linear"),
    "unverified": ("Not ready", "It was not verified", "blocks.0.down linear", "embed embedding"),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_it_leads_with_the_verdict_and_ranks_the_time_and_the_bytes(page, name):
    (headline, reason, slowest, largest), report = EXPECTED[name], getattr(reports, name)()
    page.open(report)
    assert page.text("body").startswith(headline) and str(report).startswith(headline)
    assert reason in page.text("#verdict")
    assert page.rows("#time", "Layers by arithmetic")[0]["Layer"] == slowest
    assert page.rows("#sizes", "Single layers")[0]["Layer"] == largest
    assert page.text("#layers p") and page.text("#fallbacks").count("\n") and page.shown("#rows .row")
    facts = report.to_dict()
    for fact in (facts["model"], facts["sha256"], f"torch {torch.__version__.partition('+')[0]}", "lowerkit-xnnpack"):
        assert fact in page.text("#about")
    assert str(ROOT) not in report.to_html() and str(Path(torch.__file__).parent) not in report.to_html()


def test_each_error_stands_beside_its_bound(page):
    exact, loss = page.open(reports.encoder()).rows("#checks")
    assert (
        exact["Measured"].startswith("error") and exact["Bound"].startswith("at most") and exact["Result"] == "within"
    )
    ratio = reports.encoder().to_dict()["quantization"]["forward"]["sqnr_db"]["output"]
    assert loss["Measured"].startswith(f"SQNR {ratio:.1f} dB") and (loss["Bound"], loss["Result"]) == (
        "at least 30 dB",
        "a caveat",
    )


def test_a_profile_adds_times_and_names_the_file(page, tmp_path):
    program = reports.cnn_program()
    assert "Nothing was timed" in page.open(program.report).text("#time")
    profile = program.profile(torch.randn(1, 3, 32, 32))
    program.save(tmp_path / "tiny.pte")
    page.open(program.report.with_profile(profile))
    [step, *_] = page.rows("#time", "Measured steps")
    assert (
        step["Step"].startswith("0 to 6 a partition of")
        and step["Runs on"] == "xnnpack"
        and step["Cost"].endswith(" ms")
    )
    assert any("Convolution" in row["Kernel"] for row in page.rows("#time", "Measured kernels inside the delegates"))
    assert "tiny.pte" in page.text("#about") and "Nothing was timed" not in page.text("#time")
    page.click("#time .link")
    assert "ms for its whole partition" in page.text(".facts")


def test_the_planted_layer_costs_most_accuracy(page):
    worst, second, *_ = page.open(reports.encoder()).rows("#layers")
    assert worst["Layer"] == f"{reports.PLANTED_LAYER} linear" and worst["Precision"] == "int8-dynamic"
    shares = [float(row["Share of the loss"].strip("<>%")) for row in (worst, second)]
    assert shares[0] > 80 and shares[1] < 10
    assert f'skip=["{reports.PLANTED_LAYER}"]' in page.text("#layers")
    assert "the program's loss was not measured" in page.open(reports.unverified()).text("#layers")


def test_a_table_is_sorted_by_any_column_and_shows_all_its_rows_when_asked(page):
    table, caption = "#sizes table[aria-label='Single layers']", "Single layers"
    assert len(page.open(reports.encoder()).rows("#sizes", caption)) == 8
    count = len({op["module"] for op in reports.encoder().to_dict()["ops"] if op["weight_bytes"]})
    page.click("#sizes .more", f"Show all {count} rows")
    page.click(f"{table} th button", "Size")
    sizes = [float(row["Size"].removesuffix(" kB")) for row in page.rows("#sizes", caption)]
    assert len(sizes) == count and sizes == sorted(sizes) and sizes[0] < sizes[-1]
    page.click(f"{table} th button", "Layer")
    assert [row["Layer"].split()[0] for row in page.rows("#sizes", caption)[:2]] == ["blocks.0.down", "blocks.0.norm"]
    assert page.text(f"{table} th[aria-sort=ascending]") == "Layer"
    assert page.rows("#sizes", "Repeated layers together")[0]["Weights"].endswith("in each of 10 modules")


def test_layers_of_one_name_in_two_methods_are_apart(page):
    rows = page.open(reports.two_methods()).rows("#sizes", "Single layers")
    named_0 = {row["Method"]: row["Size"] for row in rows if row["Layer"].startswith("0 ")}
    assert named_0 == {"read": "25.6 kB", "see": "0.9 kB"}  # Core ML stores 448 numbers in float16.


def test_a_fallback_that_matters_has_the_users_op_every_module_and_a_next_step(page):
    [row] = page.open(reports.two_methods()).rows("#fallbacks")
    assert row["Op"].startswith("sort ×4 reports.py:") and row["Modules"] == "1.1, 2.1, 3.1, 4.1"
    assert "cuts a partition" in row["Cost"] and row["Next step"].startswith("Write sort with ops")
    assert page.text("#harmless").strip() == "1 harmless fallback: embedding"
    page.click("#harmless summary")
    assert "no rule for aten.embedding" in page.rows("#harmless")[0]["Why"]
    page.click("#fallbacks .link", "sort")
    assert "a part of sort" in page.text(":focus .facts") and "float32[1, 2, 64]" in page.text(":focus")
    assert "Nothing fell back" in page.open(reports.cnn()).text("#fallbacks")
    assert "No fallback matters" in page.open(reports.encoder()).text("#fallbacks")


def test_a_demoted_op_says_what_went_wrong_and_where_it_runs(page):
    [demotion] = page.open(reports.demoted()).rows("#checks", "Demoted ops")
    assert demotion["Op"].startswith("tanh 1 at harness.py") and demotion["Taken off"] == "planted"
    [row] = (row for row in page.rows("#fallbacks") if row["Op"].startswith("tanh"))
    assert row["Runs on"] == "xnnpack" and "authors of planted" in row["Next step"]


def test_the_switch_chooses_the_method_for_the_whole_page(page):
    page.open(reports.two_methods()).click("#switch label", "see")
    assert "read" not in page.text("main").replace("reads", "") and "Nothing fell back" in page.text("#fallbacks")
    assert {row["Method"] for section in ("#checks", "#time") for row in page.rows(section)} == {"see"}
    assert page.text("#rows").startswith("see") and "fp16" in page.text("#rows")
    page.click("#switch label", "read")
    assert "see" not in page.text("main") and "sort" in page.text("#fallbacks")


def test_a_backend_keeps_its_colour_from_report_to_report(page):
    script = """
        const entries = [...document.querySelectorAll(".legend")];
        return Object.fromEntries(entries.map(one => [one.innerText, one.firstChild.style.background]));
    """
    alone, together = (page.open(make()).run(script) for make in (reports.cnn, reports.two_methods))
    assert alone["xnnpack"] == together["xnnpack"] and len(set(together.values())) == 3


def test_a_report_of_the_first_release_shows_what_it_has(page):
    stored = json.loads((ROOT / "core/tests/released/report1.json").read_text(encoding="utf-8"))
    page.open(lowerkit.Report(stored))
    assert page.text("h1") == "Ready to ship" and "not recorded" in page.text("#about")
    assert [row["Measured"].split()[1] for row in page.rows("#checks")] == ["7.8e-08", "44.2"]
    assert "are not ranked" in page.text("#layers") and len(page.rows("#layers")) == 2
    page.click("#sizes .link")
    assert "aten." in page.text(":focus .facts")


def with_odd_names():
    text = json.dumps(reports.two_methods().to_dict())
    for name in ("1.1", "5", "see", "Sequential"):
        text = text.replace(f'"{name}"', json.dumps(MARKUP + name.replace(".", "")))
    return lowerkit.Report(json.loads(text))


def test_the_users_names_stay_text(page):
    page.open(with_odd_names()).click("#open")
    assert all(MARKUP in page.text(part) for part in ("#about", "#switch", "#time", "#sizes", "#fallbacks", "#rows"))
    assert page.run("return document.images.length") == 0


def test_it_works_in_a_notebook(page):
    page.show(with_odd_names()._repr_html_())
    page.click("nav a", "Graph")
    assert MARKUP in page.text("#rows") and page.text(":focus") == "Graph"

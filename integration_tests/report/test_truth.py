"""Each sentence and number on the page holds for the program, and for the method that is chosen."""

import re

import lowerkit
import reports

TABLET = 768


def read_line_of_agreement(page):
    [line] = page.shown("#checks > p")
    return line.text


def test_under_the_switch_a_method_has_its_own_calls_error_and_runner(page):
    verification = reports.two_methods().to_dict()["verification"]
    page.open(reports.two_methods(), TABLET)
    assert f"on {len(verification['inputs'])} calls" in read_line_of_agreement(page)
    for output, runner in zip(verification["outputs"], ["coreml: simulated", "xnnpack: real"], strict=True):
        page.click("#switch label", output["method"])
        calls = sum(call["method"] == output["method"] for call in verification["inputs"])
        assert read_line_of_agreement(page) == (
            f"Verified: agrees with PyTorch on {calls} calls, max error {output['error']:.1e} "
            f"where {output['bound']:.1e} is allowed ({runner})"
        )


def test_a_method_whose_output_was_not_compared_is_not_called_verified(page):
    facts = reports.two_methods().to_dict()
    facts["verification"] |= {"status": "partial", "reason": "the values of output of read were not compared"}
    facts["verification"]["outputs"][1] |= {"error": None, "bound": None, "reason": "it is random"}
    assert read_line_of_agreement(page.open(lowerkit.Report(facts), TABLET)).startswith("PARTLY VERIFIED")
    page.click("#switch label", "see")
    assert read_line_of_agreement(page).startswith("Verified") and "error was measured" in page.text("#layers")
    page.click("#switch label", "read")
    assert read_line_of_agreement(page) == "NOT VERIFIED: the values of output were not compared (it is random)"
    assert "its error was not measured" in page.text("#layers")


def test_an_unverified_page_claims_no_measured_error(page):
    page.open(reports.profiled(), TABLET)
    assert "its error was not measured" in page.text("#layers")
    assert not re.search("error was measured|agrees", page.text("body"))


def test_only_layers_of_one_op_and_shape_are_repeated(page):
    rows = page.open(reports.profiled(), TABLET).rows("#sizes", "Repeated layers together")
    assert [(row["Layer"], row["Weights"], row["Size"]) for row in rows] == [
        ("{2-10} linear", "float32[16, 16], float32[16] in each of 9 modules", "9.8 kB"),
        ("0 linear", "float32[16, 8], float32[16] float32", "0.6 kB"),
        ("11 linear", "float32[4, 16], float32[4] float32", "0.3 kB"),
        ("1 layer_norm", "float32[16], float32[16] float32", "0.1 kB"),
    ]


def test_the_arithmetic_is_that_of_the_call_that_was_timed(page):
    layers = page.open(reports.profiled(), TABLET).rows("#time", "Layers by arithmetic")
    assert layers[0]["Arithmetic"] == f"{2 * 50 * 16 * 16 / 1000} kFLOP"
    assert "The arithmetic is counted at batch=50" in page.text("#time") and "at batch=50" in page.text(".figures")


def test_no_step_costs_more_than_its_call(page):
    facts = reports.profiled().to_dict()
    profile = facts["profiles"]["forward"]
    assert sum(step["ms"] for step in profile["steps"]) <= profile["latency_ms"] * (1 + 1e-12)  # The sum is rounded.
    # An earlier release stored the steps as they were traced, and the arithmetic of the example.
    profile |= {"latency_ms": 25, "steps": [{**profile["steps"][0], "ms": 34}], "delegate_kernels": {"Add": 17}}
    del profile["flops"]
    page.open(lowerkit.Report(facts), TABLET)
    assert [row["Cost"] for row in page.rows("#time", "Measured steps")] == ["25 ms"]
    assert [row["Cost"] for row in page.rows("#time", "Measured kernels inside the delegates")] == ["12.5 ms"]
    assert "counted at the example's sizes" in page.text("#time")


def test_a_page_that_no_device_can_run_sends_nobody_to_a_device(page):
    verdict = page.open(reports.simulated(), TABLET).text("#verdict")
    assert "no device can run" in verdict and not re.search("Try it on (a|the) device", verdict)


def test_a_quantized_layer_has_the_name_of_its_own_op(page):
    rows = page.open(reports.simulated(), TABLET).rows("#time", "Layers by arithmetic")
    layers = {row["Layer"]: row["Runs on"] for row in rows}
    assert layers.items() >= dict.fromkeys(["0 conv2d", "1 relu", "2 max_pool2d", "3 avg_pool2d"], "nxp int8").items()
    page.run("document.querySelector('#harmless')?.setAttribute('open', '')")
    fallbacks = {one.text.split()[0] for one in page.shown("#fallbacks .link")}
    assert fallbacks == {"quantize_per_tensor", "dequantize_per_tensor"}
    assert "int8_inputs=True" in page.rows("#fallbacks")[0]["Next step"]


def test_a_ready_page_says_what_it_was_compared_with_and_where(page):
    facts = reports.cnn().to_dict()
    facts["verification"]["device"] = "emulated:cortex-a76"
    verdict = page.open(lowerkit.Report(facts), TABLET).text("#verdict")
    assert "on the calls that were tried" in verdict and "on emulated:cortex-a76" in verdict


def test_a_small_loss_on_too_little_data_is_not_called_within_its_bound(page):
    facts = reports.encoder().to_dict()
    facts["quantization"]["forward"]["sqnr_db"]["output"] = 50
    assert page.open(lowerkit.Report(facts), TABLET).rows("#checks")[-1]["Result"] == "too little data"

"""The mode "auto" beside stock's float program and ONNX Runtime's int8. docs/benchmarks.md has the method.

python auto.py [MODEL...] [--min-sqnr DB]
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import onnxruntime
import torch
from compare import caller, convert, in_a_new_process, latencies, loaded, print_table, timed, with_means
from executorch.extension.pybindings import portable_lib
from models import MODELS
from onnxruntime import quantization
from typical_inputs import TYPICAL_INPUTS

import lowerkit
from lowerkit.quantize.metrics.loss import overall_sqnr

SEEN, UNSEEN = 32, 32


def lower(name, calls, bound, path):
    """Return the seconds that it took, and the mode that was chosen."""
    model, _ = MODELS[name]()
    programs, settings = [], lowerkit.Quantize("auto", min_sqnr=bound)
    seconds, _ = timed(lambda: programs.append(lowerkit.lower(model, calls[0], quantize=settings, calibration=calls)))
    programs[0].save(path)
    print(programs[0].report, file=sys.stderr)
    trials = programs[0].report.to_dict()["quantization"]["forward"]["trials"]
    return seconds, next(trial["mode"] for trial in trials if trial["outcome"] == "chosen")


def feed(session, call):
    return {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), call, strict=True)}


def prepare_for_ort(source):
    quantization.quant_pre_process(source, prepared := source.with_suffix(".prepared"), skip_symbolic_shape=True)
    return prepared


def quantize_with_ort(name, calls, source, path):
    """Follow ONNX Runtime's own advice: static for a convolutional network, and dynamic for a transformer."""
    if name == "resnet50":
        quantize_statically_with_ort(calls, source, path)
    else:
        kinds = ["MatMul", "Gemm", "Gather"]
        quantization.quantize_dynamic(prepare_for_ort(source), path, op_types_to_quantize=kinds, per_channel=True)


def quantize_statically_with_ort(calls, source, path):
    prepared = prepare_for_ort(source)
    session = onnxruntime.InferenceSession(prepared)
    feeds = (feed(session, call) for call in calls)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quantize_static(
        prepared, path, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


def measure(name, folder, bound):
    model, _ = MODELS[name]()
    calls = TYPICAL_INPUTS[name](SEEN + UNSEEN)
    seen, unseen = calls[:SEEN], calls[SEEN:]
    seconds, mode = in_a_new_process(lower, name, seen, bound, folder / "auto")
    in_a_new_process(convert, "stock", name, folder / "stock")
    in_a_new_process(convert, "ort", name, folder / "float.onnx")
    quantize_with_ort(name, seen, folder / "float.onnx", folder / "ort")

    ours, session = loaded(folder / "auto"), onnxruntime.InferenceSession(folder / "ort")
    sqnrs = {"": [], "ORT ": []}
    for call in unseen:
        want = model(*call)
        sqnrs[""].append(overall_sqnr(ours(*call), want))
        sqnrs["ORT "].append(overall_sqnr(torch.from_numpy(session.run(None, feed(session, call))[0]), want))
    ms = latencies({tool: caller(tool, folder / tool, unseen[0], 1) for tool in ("auto", "stock", "ort")}, 8)
    row = {"speed vs stock float": ms["stock"] / ms["auto"], "speed vs ORT int8": ms["ort"] / ms["auto"]}
    for tool, ratios in sqnrs.items():
        row |= {f"{tool}worst dB": min(ratios), f"{tool}median dB": statistics.median(ratios)}
    sizes = {f"{label}MB": (folder / tool).stat().st_size / 1e6 for label, tool in (("", "auto"), ("ORT ", "ort"))}
    return f"{name}: {mode}", row | sizes | {"lowering, s": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", default=list(TYPICAL_INPUTS), help=", ".join(TYPICAL_INPUTS)
    )
    parser.add_argument("--min-sqnr", type=float, default=20)
    options = parser.parse_args()
    if unknown := set(options.models) - set(TYPICAL_INPUTS):
        parser.error(f"no model named {unknown.pop()}")
    portable_lib._unsafe_reset_threadpool(1)
    with tempfile.TemporaryDirectory() as folder:
        rows = dict(measure(name, Path(folder), options.min_sqnr) for name in options.models)
    print_table("model: mode chosen", with_means(rows), lambda column: 2 if " vs " in column else 1)


if __name__ == "__main__":
    main()

"""lowerkit beside ExecuTorch's own recipe ("stock") and ONNX Runtime. docs/benchmarks.md has the method.

python compare.py [MODEL...] [--threads N] [--seconds S] [--tune]
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime
from models import MODELS

import lowerkit


def stock_recipe(exported, path):
    edge = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    path.write_bytes(edge.to_executorch().buffer)


def timed(function):
    """Its seconds, and this process's peak memory in MB."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def convert(tool, name, path, threads):
    model, inputs = MODELS[name]()
    if tool == "stock":
        return timed(lambda: stock_recipe(torch.export.export(model, inputs), path))
    if tool == "ort":
        return timed(lambda: torch.onnx.export(model, inputs, path, external_data=False, verbose=False))
    options = {"tune": tool == "tuned", "threads": threads}
    return timed(lambda: lowerkit.lower(model, inputs, [lowerkit.backend("xnnpack", **options)]).save(path))


def loaded(path):
    """On the bare runtime, not through lowerkit's runner."""
    program = Runtime.get().load_program(path.read_bytes())
    method = program.load_method("forward")
    return lambda *inputs, _alive=program: method.execute(inputs)[0]


def caller(tool, path, inputs, threads):
    if tool != "ort":
        return partial(loaded(path), *inputs)

    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def latencies(callers, seconds):
    """Median milliseconds. The contenders take turns, so that a busy host slows them alike."""
    samples = {tool: [] for tool in callers}
    end = time.monotonic() + seconds
    while time.monotonic() < end or min(map(len, samples.values())) < 7:
        for tool, call in callers.items():
            call()  # Warms the caches again.
            start = time.perf_counter()
            call()
            samples[tool].append(1000 * (time.perf_counter() - start))
    return {tool: statistics.median(taken) for tool, taken in samples.items()}


def measure(name, folder, options):
    model, inputs = MODELS[name]()
    want = model(*inputs)
    seconds, peak, callers = {}, {}, {}
    for tool in ("lowerkit", "stock", "ort", *["tuned"] * options.tune):
        seconds[tool], peak[tool] = in_a_new_process(convert, tool, name, folder / tool, options.threads)
        callers[tool] = caller(tool, folder / tool, inputs, options.threads)
        torch.testing.assert_close(callers[tool](), want, rtol=0, atol=1e-3 * float(want.abs().max()))
    ms = latencies(callers, options.seconds)
    size = {tool: (folder / tool).stat().st_size / 1e6 for tool in callers}
    return {
        "ms": ms["lowerkit"],
        "speed vs stock": ms["stock"] / ms["lowerkit"],
        "speed vs ORT": ms["ort"] / ms["lowerkit"],
        **(
            {"tuned vs stock": ms["stock"] / ms["tuned"], "tuned vs ORT": ms["ort"] / ms["tuned"]}
            if options.tune
            else {}
        ),
        "lowering, s": seconds["lowerkit"],
        "lowering vs stock": seconds["stock"] / seconds["lowerkit"],
        "memory vs stock": peak["stock"] / peak["lowerkit"],
        "MB": size["lowerkit"],
        "size vs stock": size["stock"] / size["lowerkit"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=8, help="of timing for each model")
    parser.add_argument("--tune", action="store_true", help="also time a program that is tuned for this CPU")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no model named {unknown.pop()}")
    portable_lib._unsafe_reset_threadpool(options.threads)
    with tempfile.TemporaryDirectory() as folder:
        rows = {name: measure(name, Path(folder), options) for name in options.models}

    columns = list(rows[options.models[0]])
    means = {key: statistics.geometric_mean(row[key] for row in rows.values()) for key in columns if " vs " in key}
    print("| model |", " | ".join(columns), "|\n|---|" + "---:|" * len(columns))
    for name, row in {**rows, "geometric mean": means}.items():
        cells = ("" if key not in row else f"{row[key]:.{2 if key in means else 1}f}" for key in columns)
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()

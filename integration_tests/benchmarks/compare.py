"""lowerkit beside ExecuTorch's own recipe ("stock") and ONNX Runtime. docs/benchmarks.md has the method.

python compare.py [MODEL...] [--threads N] [--seconds S]
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime
from models import MODELS

import lowerkit


def by_lowerkit(model, inputs, path):
    lowerkit.lower(model, inputs).save(path)


def by_stock(model, inputs, path):
    edge = to_edge_transform_and_lower(torch.export.export(model, inputs), partitioner=[XnnpackPartitioner()])
    path.write_bytes(edge.to_executorch().buffer)


def by_onnx(model, inputs, path):
    torch.onnx.export(model, inputs, path, external_data=False, verbose=False)


TOOLS = {"lowerkit": by_lowerkit, "stock": by_stock, "ort": by_onnx}


def convert(tool, name, path):
    """Seconds, in a new process that has imported ExecuTorch and built the model."""
    model, inputs = MODELS[name]()
    start = time.perf_counter()
    TOOLS[tool](model, inputs, path)
    return time.perf_counter() - start


def caller(tool, path, inputs, threads):
    """Both .pte files run on the bare runtime, not through lowerkit's runner."""
    if tool != "ort":
        program = Runtime.get().load_program(path.read_bytes())
        method = program.load_method("forward")
        return lambda _alive=program: method.execute(inputs)[0]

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
    while time.monotonic() < end or len(samples["lowerkit"]) < 7:
        for tool, call in callers.items():
            call()  # Warms the caches again.
            start = time.perf_counter()
            call()
            samples[tool].append(1000 * (time.perf_counter() - start))
    return {tool: statistics.median(taken) for tool, taken in samples.items()}


def measure(name, folder, options):
    model, inputs = MODELS[name]()
    want = model(*inputs)
    seconds, callers = {}, {}
    for tool in TOOLS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds[tool] = pool.submit(convert, tool, name, folder / tool).result()
        callers[tool] = caller(tool, folder / tool, inputs, options.threads)
        torch.testing.assert_close(callers[tool](), want, rtol=0, atol=1e-3 * float(want.abs().max()))
    ms = latencies(callers, options.seconds)
    size = {tool: (folder / tool).stat().st_size / 1e6 for tool in TOOLS}
    return {
        "ms": ms["lowerkit"],
        "speed vs stock": ms["stock"] / ms["lowerkit"],
        "speed vs ORT": ms["ort"] / ms["lowerkit"],
        "lowering, s": seconds["lowerkit"],
        "lowering vs stock": seconds["stock"] / seconds["lowerkit"],
        "MB": size["lowerkit"],
        "size vs stock": size["stock"] / size["lowerkit"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=8, help="of timing for each model")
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

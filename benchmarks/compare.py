"""lowerkit beside ExecuTorch's own recipe ("stock") and ONNX Runtime. docs/benchmarks.md has the method.

python compare.py [MODEL...] [--seconds S] [--tune]
"""

import argparse
import multiprocessing
import platform
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings import portable_lib
from models import MODELS

import lowerkit
from lowerkit.devices import toolchain
from lowerkit.devices.link import Link
from lowerkit.runtime.loaded import LoadedProgram
from lowerkit.runtime.plugins import choose_options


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


def convert(tool, name, path):
    model, inputs = MODELS[name]()
    if tool == "stock":
        return timed(lambda: stock_recipe(torch.export.export(model, inputs), path))
    if tool == "ort":
        return timed(lambda: torch.onnx.export(model, inputs, path, external_data=False, verbose=False))
    return timed(lambda: lowerkit.lower(model, inputs, [lowerkit.backend("xnnpack", tune=tool == "tuned")]).save(path))


def loaded(path):
    """Load a file on the bare runtime as a phone does, with XNNPACK's weight cache on."""
    methods = LoadedProgram(path, {}, options=choose_options())
    return lambda *inputs: methods.call("forward", inputs)[0]


def start_app(path, inputs):
    """Return the nanoseconds in which a new C++ process loads the file, and the bytes that this and a call take."""
    runner = toolchain.build_runner(platform.machine()) / "runner"
    with closing(Link([str(runner), str(path.parent)])) as app:
        app.begin(600, 1, choose_options())
        nanoseconds = app.load(path.read_bytes())
        app.call("forward", inputs)
        return nanoseconds, app.end()


def compare_starts(ours, theirs, inputs):
    """Return their load time over ours, and their peak memory over ours, each the median of seven turns."""
    turns = [(start_app(theirs, inputs), start_app(ours, inputs)) for _ in range(7)]
    return [statistics.median(their[figure] / our[figure] for their, our in turns) for figure in (0, 1)]


def caller(tool, path, inputs, threads):
    if not tool.startswith("ort"):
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


def latencies_by_threads(paths, inputs, seconds):
    """Yield the latencies of the files on one thread, and then on two."""
    for threads in (1, 2):
        portable_lib._unsafe_reset_threadpool(threads)  # A program keeps the threads that it was loaded with.
        yield latencies({tool: caller(tool, path, inputs, threads) for tool, path in paths.items()}, seconds)


def measure(name, folder, options):
    model, inputs = MODELS[name]()
    want = model(*inputs)
    paths = {tool: folder / tool for tool in ("lowerkit", "stock", "ort", *["tuned"] * options.tune)}
    seconds, peak = {}, {}
    for tool, path in paths.items():
        seconds[tool], peak[tool] = in_a_new_process(convert, tool, name, path)
        torch.testing.assert_close(caller(tool, path, inputs, 1)(), want, rtol=0, atol=1e-3 * float(want.abs().max()))
    ms, on_two = latencies_by_threads(paths, inputs, options.seconds)
    size = {tool: path.stat().st_size / 1e6 for tool, path in paths.items()}
    load_time, runtime_memory = compare_starts(paths["lowerkit"], paths["stock"], inputs)
    return {
        "ms": ms["lowerkit"],
        "speed vs stock": ms["stock"] / ms["lowerkit"],
        "speed vs ORT": ms["ort"] / ms["lowerkit"],
        **(
            {"tuned vs stock": ms["stock"] / ms["tuned"], "tuned vs ORT": ms["ort"] / ms["tuned"]}
            if options.tune
            else {}
        ),
        "two threads vs stock": on_two["stock"] / on_two["lowerkit"],
        "two threads vs ORT": on_two["ort"] / on_two["lowerkit"],
        "load vs stock": load_time,
        "run memory vs stock": runtime_memory,
        "lowering, s": seconds["lowerkit"],
        "lowering vs stock": seconds["stock"] / seconds["lowerkit"],
        "lowering memory vs stock": peak["stock"] / peak["lowerkit"],
        "MB": size["lowerkit"],
        "size vs stock": size["stock"] / size["lowerkit"],
        **({"tuned MB": size["tuned"]} if options.tune else {}),
    }


def with_means(rows):
    """Return the rows, and below them the geometric mean of each column of ratios."""
    ratios = [column for column in next(iter(rows.values())) if " vs " in column]
    return {
        **rows,
        "geometric mean": {key: statistics.geometric_mean(row[key] for row in rows.values()) for key in ratios},
    }


def print_table(heading, rows, decimals):
    """Print Markdown. `decimals` gives their number for a column."""
    columns = list(next(iter(rows.values())))
    print(f"| {heading} |", " | ".join(columns), "|\n|---|" + "---:|" * len(columns))
    for name, row in rows.items():
        print(f"| {name} |", " | ".join(f"{row[key]:.{decimals(key)}f}" if key in row else "" for key in columns), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--seconds", type=float, default=8, help="of timing for each model and number of threads")
    parser.add_argument("--tune", action="store_true", help="also time a program that is tuned for this CPU")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no model named {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        rows = {name: measure(name, Path(folder), options) for name in options.models}

    print_table("model", with_means(rows), lambda column: 2 if " vs " in column else 1)


if __name__ == "__main__":
    main()

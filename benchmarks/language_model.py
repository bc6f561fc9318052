"""A Llama, such as SmolLM2, beside ExecuTorch's own LLM export and llama.cpp.

python language_model.py [--model NAME] [--threads 1 2] [--tools "lowerkit int4" ...] [--peers FOLDER]

llama.cpp takes part if llama-bench is on the PATH. docs/benchmarks.md has the method.
"""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import executorch_llm
import torch
import transformers as hf
from compare import in_a_new_process, latencies, loaded, print_table, timed
from executorch.extension.pybindings import portable_lib

import lowerkit

# This is Python's language reference, which every installation has.
TEXT = "\n".join(topics.values())[:30_000]
CAPACITY, MAX_PROMPT, WINDOW, WINDOWS = 4096, 256, 256, 12
# Each has the position and the number of the tokens that are timed.
CALLS = {
    "prompt of 128": (0, 128),
    "prompt of 1,000": (0, 1000),
    "token 64": (64, 1),
    "token 1,000": (1000, 1),
    "token 4,000": (4000, 1),
}
PEERS = {"ExecuTorch float": False, "ExecuTorch 8da4w": True}
MODES = {
    "lowerkit float": None,
    "lowerkit int8-dynamic": "int8-dynamic",
    "lowerkit int4, nearest": lowerkit.Quantize("int4", rounding="nearest"),
    "lowerkit int4": "int4",
}
GGUF_KINDS = {f"llama.cpp {kind}": kind for kind in ("F32", "Q8_0", "Q4_K_M", "Q4_0")}


def load_model(name):
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)


def convert(name, tool, path):
    """Return the seconds that it takes, and the peak memory of this process in MB."""
    model = load_model(name)
    if tool in PEERS:
        return timed(lambda: executorch_llm.export(model, path, CAPACITY, in_4_bits=PEERS[tool]))
    methods = partial(lowerkit.causal_lm, model, CAPACITY, max_prompt=MAX_PROMPT)
    return timed(lambda: lowerkit.lower(methods(), quantize=MODES[tool]).save(path))


def step(tool, program, ids, start):
    """Return the logits that follow these tokens. ExecuTorch's program takes them all, with the first's position."""
    if tool in PEERS:
        return program(ids[None].contiguous(), torch.tensor([start])).flatten()
    for positions in torch.arange(len(ids)).split(MAX_PROMPT):
        logits = program(ids[None, positions], start + positions)
    return logits.flatten()


def measure_perplexity(next_logits, ids):
    """Score the second half of each window, as llama.cpp does."""
    losses, half = [], WINDOW // 2
    for window in ids.split(WINDOW)[:WINDOWS]:
        next_logits(window[:half], 0)
        for at in range(half, WINDOW - 1):
            losses.append(-next_logits(window[at : at + 1], at).log_softmax(0)[window[at + 1]])
    return torch.stack(losses).mean().exp().item()


def measure_programs(paths, ids, threads, seconds):
    """Return a row for each .pte. They take turns."""
    portable_lib._unsafe_reset_threadpool(threads)
    steps = {tool: partial(step, tool, loaded(path)) for tool, path in paths.items()}
    rows = {tool: {"MB": path.stat().st_size / 1e6} for tool, path in paths.items()}
    for tool, call in steps.items():
        rows[tool]["perplexity"] = measure_perplexity(call, ids)
    for column, (start, length) in CALLS.items() if steps else ():
        for call in steps.values() if start else ():  # A call may not skip the tokens before its own.
            call(ids[:start], 0)
        calls = {tool: partial(call, ids[start : start + length], start) for tool, call in steps.items()}
        for tool, ms in latencies(calls, seconds).items():
            rows[tool][column] = 1000 * length / ms
    return rows


def measure_llama_cpp(name, tokenizer, kind, folder, threads):
    import llama_cpp

    exact, path, text = folder / "F32.gguf", folder / f"{kind}.gguf", folder / "text"
    if not exact.exists():
        llama_cpp.write(load_model(name), tokenizer, exact)
    if not path.exists():
        llama_cpp.quantize(exact, path, kind)
    text.write_text(TEXT, encoding="utf-8")
    row = {"MB": path.stat().st_size / 1e6, "perplexity": llama_cpp.measure_perplexity(path, text, WINDOW, WINDOWS)}
    return row | {column: llama_cpp.measure_speed(path, *at, threads) for column, at in CALLS.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    available = [*PEERS, *MODES, *(GGUF_KINDS if shutil.which("llama-bench") else ())]
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, nargs="+", default=[1], help="each number gets a table")
    parser.add_argument("--tools", nargs="+", choices=available, default=available, help="the rows of a table")
    parser.add_argument("--seconds", type=float, default=20, help="how long the programs take turns for a column")
    parser.add_argument("--peers", type=Path, help="keep the peers' files here, since they take long to make")
    options = parser.parse_args()
    torch.set_num_threads(1)
    executorch_llm.register_kernels()
    tokenizer = hf.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids[0]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        peers = options.peers / Path(options.model).name if options.peers else folder
        peers.mkdir(parents=True, exist_ok=True)
        programs = [tool for tool in options.tools if tool not in GGUF_KINDS]
        paths = {tool: (peers if tool in PEERS else folder) / f"{tool}.pte" for tool in programs}
        for tool, path in paths.items():
            if not path.exists():
                seconds, peak = in_a_new_process(convert, options.model, tool, path)
                print(f"{tool} is made in {seconds:.0f} s, with at most {peak:.0f} MB.", flush=True)
        for threads in options.threads:
            rows = measure_programs(paths, ids, threads, options.seconds)
            for tool in filter(GGUF_KINDS.__contains__, options.tools):
                rows[tool] = measure_llama_cpp(options.model, tokenizer, GGUF_KINDS[tool], peers, threads)
            print_table(f"Threads: {threads}", rows, count_decimals)


def count_decimals(column):
    return 2 if column == "perplexity" else 0 if "prompt" in column else 1


if __name__ == "__main__":
    main()

"""SmolLM2-135M beside ExecuTorch's own LLM export and llama.cpp, on one thread.

python language_model.py [--peers FOLDER]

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

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# This is Python's language reference, which every installation has.
TEXT = "\n".join(topics.values())[:30_000]
CAPACITY, WINDOW, WINDOWS = 1024, 256, 12
# Each has the position and the number of the tokens of a call.
CALLS = {"prompt of 128": (0, 128), "prompt of 1,000": (0, 1000), "token 64": (64, 1), "token 1,000": (1000, 1)}
PEERS = {"ExecuTorch float": False, "ExecuTorch 8da4w": True}
MODES = {
    "lowerkit float": None,
    "lowerkit int8-dynamic": "int8-dynamic",
    "lowerkit int4, nearest": lowerkit.Quantize("int4", rounding="nearest"),
    "lowerkit int4": "int4",
}


def load_model():
    return hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)


def convert(tool, path):
    """Return the seconds that it takes, and the peak memory of this process in MB."""
    model = load_model()
    if tool in PEERS:
        return timed(lambda: executorch_llm.export(model, path, CAPACITY, in_4_bits=PEERS[tool]))
    return timed(lambda: lowerkit.lower(lowerkit.causal_lm(model, CAPACITY), quantize=MODES[tool]).save(path))


def step(tool, program, ids, start):
    """Return the logits that follow these tokens. ExecuTorch's program takes only the position of the first."""
    positions = torch.tensor([start]) if tool in PEERS else torch.arange(start, start + len(ids))
    return program(ids[None].contiguous(), positions).flatten()


def measure_perplexity(next_logits, ids):
    """Score the second half of each window, as llama.cpp does."""
    losses, half = [], WINDOW // 2
    for window in ids.split(WINDOW)[:WINDOWS]:
        next_logits(window[:half], 0)
        for at in range(half, WINDOW - 1):
            losses.append(-next_logits(window[at : at + 1], at).log_softmax(0)[window[at + 1]])
    return torch.stack(losses).mean().exp().item()


def measure_llama_cpp(tokenizer, folder):
    import llama_cpp

    (folder / "text").write_text(TEXT, encoding="utf-8")
    llama_cpp.write(load_model(), tokenizer, folder / "F32")
    for kind in ("F32", "Q8_0", "Q4_K_M", "Q4_0"):
        if kind != "F32":
            llama_cpp.quantize(folder / "F32", folder / kind, kind)
        row = {"MB": (folder / kind).stat().st_size / 1e6}
        row["perplexity"] = llama_cpp.measure_perplexity(folder / kind, folder / "text", WINDOW, WINDOWS)
        yield (
            f"llama.cpp {kind}",
            row | {name: llama_cpp.measure_speed(folder / kind, *at) for name, at in CALLS.items()},
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", type=Path, help="keep ExecuTorch's programs here, since they take long to make")
    peers = parser.parse_args().peers
    torch.set_num_threads(1)
    portable_lib._unsafe_reset_threadpool(1)
    executorch_llm.register_kernels()
    tokenizer = hf.AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids[0]
    rows, steps = {}, {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for tool in (*PEERS, *MODES):
            path = (peers if peers and tool in PEERS else folder) / f"{tool}.pte"
            if not path.exists():
                seconds, peak = in_a_new_process(convert, tool, path)
                print(f"{tool} is made in {seconds:.0f} s, with at most {peak:.0f} MB.", flush=True)
            steps[tool] = partial(step, tool, loaded(path))
            rows[tool] = {"MB": path.stat().st_size / 1e6, "perplexity": measure_perplexity(steps[tool], ids)}
        for column, (start, length) in CALLS.items():
            for call in steps.values() if start else ():  # A call may not skip the tokens before its own.
                call(ids[:start], 0)
            calls = {tool: partial(call, ids[start : start + length], start) for tool, call in steps.items()}
            for tool, ms in latencies(calls, 20).items():
                rows[tool][column] = 1000 * length / ms
        if shutil.which("llama-bench"):
            rows.update(measure_llama_cpp(tokenizer, folder))
    print_table("", rows, lambda column: 2 if column == "perplexity" else 1 if "prompt" not in column else 0)


if __name__ == "__main__":
    main()

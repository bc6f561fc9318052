"""The memory and the time in which checkpoints with Llama 3.2's shapes are lowered to int4. It needs Linux.

python large.py
"""

import contextlib
import json
import multiprocessing
import re
import sys
import tempfile
import time
from pathlib import Path

import psutil
import safetensors.torch
import torch
import transformers as hf
from compare import print_table

import lowerkit

RUNS = (("1b", "best"), ("3b", "nearest"))
CACHE_LENGTH, TOKENIZER = 4096, "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "1b": {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32, "head_dim": 64},
    "3b": {"hidden_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 24, "head_dim": 128},
}
COMMON = {"vocab_size": 128256, "intermediate_size": 8192, "num_key_value_heads": 8, "tie_word_embeddings": True}


def write_checkpoint(folder, size):
    """Each weight gets a file of its own, so that only one is in memory."""
    settings = COMMON | SIZES[size]
    config = hf.LlamaConfig(
        **settings, max_position_embeddings=8192, dtype="bfloat16", architectures=["LlamaForCausalLM"]
    )
    config.save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(config)
    torch.manual_seed(0)
    files = {}
    for number, (name, weight) in enumerate(model.named_parameters()):
        values = torch.ones(weight.shape) if weight.dim() == 1 else torch.empty(weight.shape).normal_(std=0.02)
        files[name] = f"model-{number:05}.safetensors"
        safetensors.torch.save_file({name: values.bfloat16()}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def lower(folder, rounding):
    task = lowerkit.pretrained(folder, max_length=CACHE_LENGTH)
    lowerkit.lower(task, quantize=lowerkit.Quantize("int4", rounding=rounding)).save(folder / "model.pte")


def held_bytes(pid):
    """Anonymous and shared memory, in proportion, so that a page of two processes counts once."""
    with contextlib.suppress(OSError):
        fields = re.findall(r"^Pss_(?:Anon|Shmem): +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.MULTILINE)
        return 1024 * sum(map(int, fields))
    return 0


def peak_of(function, *arguments):
    """Run a function in a new process, and return the most memory that it and its children held."""
    process, peak = multiprocessing.get_context("spawn").Process(target=function, args=arguments), 0
    process.start()
    while process.is_alive():
        with contextlib.suppress(psutil.Error):
            family = [process.pid, *(child.pid for child in psutil.Process(process.pid).children(recursive=True))]
            peak = max(peak, sum(map(held_bytes, family)))
        if psutil.virtual_memory().available < 1e9:
            for pid in reversed(family):
                psutil.Process(pid).kill()
            sys.exit(f"stopped at {peak / 1e9:.1f} GB, as the machine has no more memory")
        process.join(1)
    if process.exitcode:
        sys.exit(f"it failed with status {process.exitcode}, after holding {peak / 1e9:.1f} GB")
    return peak


def measure(size, rounding):
    with tempfile.TemporaryDirectory() as name:
        peak_of(write_checkpoint, folder := Path(name), size)
        checkpoint, start = sum(path.stat().st_size for path in folder.glob("*.safetensors")), time.monotonic()
        peak = peak_of(lower, folder, rounding)
        minutes, file = (time.monotonic() - start) / 60, (folder / "model.pte").stat().st_size
    sizes = {"checkpoint, GB": checkpoint / 1e9, "peak, GB": peak / 1e9, "peak over checkpoint": peak / checkpoint}
    return sizes | {"minutes": minutes, "file, GB": file / 1e9}


if __name__ == "__main__":
    print_table("model", {f"{size}, {rounding}": measure(size, rounding) for size, rounding in RUNS}, lambda _: 2)

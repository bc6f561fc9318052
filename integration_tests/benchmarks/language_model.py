"""SmolLM2-135M beside ExecuTorch's own recipe ("stock"), eager PyTorch and llama.cpp, on one thread.

python language_model.py [--capacity N]

llama.cpp takes part if llama-bench is on the PATH. docs/benchmarks.md has the method.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers as hf
from compare import in_a_new_process, latencies, loaded, stock_recipe, timed
from executorch.extension.pybindings import portable_lib
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import lowerkit

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, WINDOW, WINDOWS = 64, 256, 12
MODES = {"lowerkit float": None, "lowerkit int8-dynamic": "int8-dynamic", "lowerkit int4": "int4"}


def cached_model(capacity):
    model = hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)
    model.generation_config.update(use_cache=True, cache_implementation="static")
    return TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=capacity).eval()


def convert(tool, capacity, path):
    model, length = cached_model(capacity), Dim("length", max=WINDOW)
    example = {"input_ids": torch.tensor([[1, 2, 3, 4]]), "cache_position": torch.arange(4)}
    shapes = {"input_ids": {1: length}, "cache_position": {0: length}}
    if tool in MODES:
        return timed(lambda: lowerkit.lower(model, example, dynamic_shapes=shapes, quantize=MODES[tool]).save(path))
    return timed(
        lambda: stock_recipe(torch.export.export(model, (), example, dynamic_shapes=shapes, strict=True), path)
    )


def perplexity(step):
    """On Python's language reference, which every installation has."""
    ids = hf.AutoTokenizer.from_pretrained(NAME)("\n".join(topics.values())[:30_000], return_tensors="pt").input_ids
    losses = [
        torch.nn.functional.cross_entropy(step(window, torch.arange(WINDOW))[0, :-1], window[0, 1:]).item()
        for window in ids.split(WINDOW, 1)[:WINDOWS]
    ]
    return torch.tensor(statistics.mean(losses)).exp().item()


def llama_cpp(model, folder):
    """It only times, so the file has no tokenizer, and the weights need not be in the order that its RoPE wants."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(folder / "F32", "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for kind in ("F32", "Q8_0", "Q4_0"):
        if kind != "F32":
            subprocess.run(["llama-quantize", folder / "F32", folder / kind, kind], check=True, capture_output=True)
        command = ["llama-bench", "-m", folder / kind, *f"-t 1 -p 0 -n 32 -d {PROMPT} -o json".split()]
        [result] = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        yield f"llama.cpp {kind}", {"MB": (folder / kind).stat().st_size / 1e6, "tokens/s": result["avg_ts"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--capacity", type=int, default=1024, help="of the cache, in tokens")
    capacity = parser.parse_args().capacity
    torch.set_num_threads(1)
    portable_lib._unsafe_reset_threadpool(1)
    eager = cached_model(capacity)
    rows, steps = {"eager PyTorch": {}}, {"eager PyTorch": lambda ids, at: eager(input_ids=ids, cache_position=at)}
    with tempfile.TemporaryDirectory() as folder:
        for tool in ("stock float", *MODES):
            path = Path(folder, tool)
            seconds, _ = in_a_new_process(convert, tool, capacity, path)
            rows[tool], steps[tool] = {"lowering, s": seconds, "MB": path.stat().st_size / 1e6}, loaded(path)
        for tool, step in steps.items():
            rows[tool]["perplexity"] = perplexity(step)
        token = torch.tensor([[100]]), torch.tensor([PROMPT])
        for tool, ms in latencies({tool: lambda step=step: step(*token) for tool, step in steps.items()}, 20).items():
            rows[tool]["tokens/s"] = 1000 / ms
        if shutil.which("llama-bench"):
            rows.update(llama_cpp(eager.model, Path(folder)))

    columns = ["lowering, s", "MB", "perplexity", "tokens/s"]
    print("| |", " | ".join(columns), "| speed vs stock |\n|---|" + "---:|" * (len(columns) + 1))
    for tool, row in rows.items():
        cells = " | ".join(f"{row[key]:.1f}" if key in row else "" for key in columns)
        print(f"| {tool} | {cells} | {row['tokens/s'] / rows['stock float']['tokens/s']:.2f} |")


if __name__ == "__main__":
    main()

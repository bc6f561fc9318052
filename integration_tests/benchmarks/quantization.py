"""Size, speed and accuracy of each quantization mode on pretrained models, on one thread.

python quantization.py

Calibration and evaluation use different sentences of Python's language reference, which every installation has.
"""

import re
from functools import partial
from pydoc_data.topics import topics

import torch
import transformers as hf
from compare import latencies
from models import MODELS

import lowerkit

BOUND = 20
SETTINGS = {
    "float": None,
    "int8": "int8",
    f"int8, min_sqnr={BOUND}": lowerkit.Quantize("int8", min_sqnr=BOUND),
    "int8-dynamic": "int8-dynamic",
    "int4": "int4",
}


def main():
    torch.set_num_threads(1)
    model, _ = MODELS["minilm"]()
    tokenizer = hf.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    sentences = list(dict.fromkeys(re.findall(r"[A-Z][a-z ,]{60,}\.", " ".join(" ".join(topics.values()).split()))))
    tokens = [
        tokenizer(text, padding="max_length", truncation=True, max_length=64, return_tensors="pt") for text in sentences
    ]
    calls = [(one.input_ids, one.attention_mask) for one in tokens]
    seen, unseen = calls[:128:8], calls[1:129:2]
    programs = {name: lowerkit.lower(model, seen[0], quantize=how, calibration=seen) for name, how in SETTINGS.items()}
    runners = {name: lowerkit.load(program.buffer, threads=1) for name, program in programs.items()}
    ms = latencies({name: partial(runner, *unseen[0]) for name, runner in runners.items()}, 8)

    want = torch.cat([model(*call) for call in unseen])
    print("| mode | MB | speed vs float | SQNR, dB | worst cosine | layers in float |\n|---|" + "---:|" * 5)
    for name, runner in runners.items():
        got = torch.cat([runner(*call) for call in unseen])
        layers = programs[name].report.to_dict()["quantization"].get("forward", {}).get("layers", [])
        kept = f"{sum(one['precision'] == 'float32' for one in layers)} of {len(layers)}" if layers else "all"
        print(
            f"| {name} | {len(programs[name].buffer) / 1e6:.1f} | {ms['float'] / ms[name]:.2f} "
            f"| {20 * (want.norm() / (got - want).norm()).log10():.1f} "
            f"| {torch.cosine_similarity(got, want).min():.4f} | {kept} |"
        )


if __name__ == "__main__":
    main()

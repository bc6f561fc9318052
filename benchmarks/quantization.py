"""Size, speed and accuracy of each quantization mode on MiniLM, on one thread. docs/benchmarks.md has the method.

python quantization.py
"""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from compare import latencies, loaded, print_table
from executorch.extension.pybindings import portable_lib
from typical_inputs import make_texts

import lowerkit
from lowerkit import Quantize
from lowerkit.quantize.metrics.loss import overall_sqnr

SEEN, UNSEEN, LENGTH = 32, 64, 64
SETTINGS = {
    "float": None,
    "int8, nearest": Quantize("int8", rounding="nearest"),
    "int8, every layer static": Quantize("int8", overrides={torch.nn.Linear: "int8"}),
    "int8": "int8",
    "int8-dynamic, nearest": Quantize("int8-dynamic", rounding="nearest"),
    "int8-dynamic": "int8-dynamic",
    "int4, nearest": Quantize("int4", rounding="nearest"),
    "int4": "int4",
}
DECIMALS = {"speed vs float": 2, "worst cosine": 4, "dynamic int8 layers": 0}


def main():
    warnings.simplefilter("ignore", lowerkit.LowerkitWarning)  # It rightly warns of the modes that lose the model.
    portable_lib._unsafe_reset_threadpool(1)
    model = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").requires_grad_(False)
    calls = make_texts(SEEN + UNSEEN, LENGTH)
    seen, unseen = calls[:SEEN], calls[SEEN:]
    want = [model(ids, mask).last_hidden_state[mask.bool()] for ids, mask in unseen]
    rows, runners = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, settings in SETTINGS.items():
            program = lowerkit.lower(model, seen[0], quantize=settings, calibration=seen)
            program.save(Path(folder) / name)
            runners[name] = loaded(Path(folder) / name)
            got = [runners[name](ids, mask)[mask.bool()] for ids, mask in unseen]
            layers = program.report.to_dict()["quantization"].get("forward", {}).get("layers", [])
            cosines = [torch.cosine_similarity(a.mean(0), b.mean(0), 0) for a, b in zip(got, want, strict=True)]
            rows[name] = {
                "MB": len(program.buffer) / 1e6,
                "SQNR, dB": overall_sqnr(torch.cat(got), torch.cat(want)),
                "worst cosine": float(min(cosines)),
                "dynamic int8 layers": sum(layer["precision"] == "int8-dynamic" for layer in layers),
            }
        ms = latencies({name: partial(runner, *unseen[0]) for name, runner in runners.items()}, 10)
    rows = {name: row | {"speed vs float": ms["float"] / ms[name]} for name, row in rows.items()}
    print_table("mode", rows, lambda column: DECIMALS.get(column, 1))


if __name__ == "__main__":
    main()

"""Instructions on an emulated Arm core, beside ExecuTorch's own recipe ("stock"). docs/benchmarks.md has the method.

python arm.py [--device NAME]
"""

import argparse
import tempfile
from pathlib import Path

import torch
from blocks import BLOCKS, Fn
from compare import print_table, stock_recipe, with_means
from torch import nn

import lowerkit
from lowerkit.devices.profile import take_profile

# Each of these runs alone, on 128 rows of 384 numbers.
OPS = {
    "sqrt": Fn(lambda _, x: x.sqrt()),
    "rsqrt": Fn(lambda _, x: x.rsqrt()),
    "log": Fn(lambda _, x: x.log()),
    "exp": Fn(lambda _, x: x.exp()),
    "LayerNorm": nn.LayerNorm(384),
}


def with_trained_norms(model):
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if "Norm" in type(model.get_submodule(name.rpartition(".")[0])).__name__ and tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5)
    return model.eval()


def measure_cost(pte, x, device):
    """Return the instructions of a call, or on a board its milliseconds."""
    facts = take_profile(lowerkit.load(pte), "forward", [x], None, device, threads=1).to_dict()
    return facts.get("instructions") or facts["latency_ms"]


def measure_stock(model, x, device):
    with tempfile.TemporaryDirectory() as folder:
        stock_recipe(torch.export.export(model, (x,)), path := Path(folder, "stock.pte"))
        return measure_cost(path, x, device)


def measure_block(build, device):
    torch.manual_seed(0)
    model, x = build()
    stock, tuned = measure_stock(with_trained_norms(model), x, device), [lowerkit.backend("xnnpack", tune=True)]
    programs = {
        "default": lowerkit.lower(model, x, device=device),
        "tuned": lowerkit.lower(model, x, tuned, device=device),
        "tuned fp16": lowerkit.lower(model, x, tuned, quantize="fp16", device=device),
    }
    row = {f"{way} vs stock": stock / measure_cost(program.buffer, x, device) for way, program in programs.items()}
    estimated = lowerkit.lower(model, x, quantize="fp16")
    for column, program in {"fp16, dB": programs["tuned fp16"], "host's estimate, dB": estimated}.items():
        row[column] = program.report.to_dict()["quantization"]["forward"]["sqnr_db"]["output"]
    return row


def measure_op(model, device):
    x = torch.rand(1, 128, 384) + 0.1
    stock = measure_stock(with_trained_norms(model), x, device)
    return {"default vs stock": stock / measure_cost(lowerkit.lower(model, x).buffer, x, device)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="emulated:cortex-a76")
    device = parser.parse_args().device
    rows = {build.__name__: measure_block(build, device) for build in BLOCKS}
    print_table("block", with_means(rows), lambda column: 2 if " vs " in column else 1)
    print_table("op", {name: measure_op(model, device) for name, model in OPS.items()}, lambda _: 2)


if __name__ == "__main__":
    main()

"""The vision models that are shipped most, in float and in int8. docs/benchmarks.md has the method.

python vision.py [MODEL...] [--seconds S]
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import timm
import torch
import torchvision
from auto import quantize_statically_with_ort
from blocks import Fn
from compare import latencies_by_threads, print_table, stock_recipe, with_means
from models import fit_batch_norms
from ultralytics import YOLO

import lowerkit


def yolo():
    network = fit_batch_norms(YOLO("yolo11n.yaml").model, torch.rand(2, 3, 320, 320)).eval().fuse(verbose=False)
    network(torch.rand(1, 3, 320, 320))  # The first call makes its anchors.
    return Fn(lambda m, x: m.network(x)[0], network=network)


def deeplab():
    network = torchvision.models.get_model("deeplabv3_mobilenet_v3_large", weights_backbone=None)
    return Fn(lambda m, x: m.network(x)["out"], network=fit_batch_norms(network, torch.rand(4, 3, 256, 256)))


def classifier(build, *arguments):
    return lambda: fit_batch_norms(build(*arguments), torch.rand(4, 3, 224, 224))


# Each has what builds it, and the side of its image.
MODELS = {
    "yolo11n": (yolo, 320),
    "deeplabv3": (deeplab, 256),
    "mobilenet_v3": (classifier(torchvision.models.mobilenet_v3_large), 224),
    "efficientnet_lite": (classifier(timm.create_model, "tf_efficientnet_lite0"), 224),
    "mobileone": (classifier(timm.create_model, "mobileone_s1"), 224),
}


def measure(name, folder, seconds):
    """Return the model's rows in the table for float and in that for int8."""
    build, side = MODELS[name]
    torch.manual_seed(0)
    model, inputs = build().eval().requires_grad_(False), (torch.rand(1, 3, side, side),)
    paths = {tool: folder / f"{name}_{tool}" for tool in ("default", "tuned", "int8", "stock", "ort", "ort_int8")}
    lowerkit.lower(model, inputs).save(paths["default"])
    lowerkit.lower(model, inputs, [lowerkit.backend("xnnpack", tune=True)]).save(paths["tuned"])
    lowerkit.lower(model, inputs, quantize="int8", calibration=[inputs]).save(paths["int8"])
    stock_recipe(torch.export.export(model, inputs), paths["stock"])
    torch.onnx.export(model, inputs, paths["ort"], external_data=False, verbose=False)
    quantize_statically_with_ort([inputs], paths["ort"], paths["ort_int8"])
    one, two = latencies_by_threads(paths, inputs, seconds)
    in_float = {
        "ms": one["default"],
        "speed vs stock": one["stock"] / one["default"],
        "speed vs ORT": one["ort"] / one["default"],
        "tuned vs stock": one["stock"] / one["tuned"],
        "tuned vs ORT": one["ort"] / one["tuned"],
        "two threads vs stock": two["stock"] / two["default"],
        "two threads vs ORT": two["ort"] / two["default"],
        "size vs stock": paths["stock"].stat().st_size / paths["default"].stat().st_size,
    }
    in_int8 = {
        "ms": one["int8"],
        "speed vs own float": one["default"] / one["int8"],
        "speed vs ORT int8": one["ort_int8"] / one["int8"],
        "two threads vs own float": two["default"] / two["int8"],
        "two threads vs ORT int8": two["ort_int8"] / two["int8"],
    }
    return in_float, in_int8


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--seconds", type=float, default=8, help="of timing for each model and number of threads")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no model named {unknown.pop()}")
    warnings.simplefilter("ignore", lowerkit.LowerkitWarning)  # Random weights lose much in int8.
    with tempfile.TemporaryDirectory() as folder:
        rows = {name: measure(name, Path(folder), options.seconds) for name in options.models}
    for index, heading in enumerate(("float", "int8")):
        table = with_means({name: both[index] for name, both in rows.items()})
        print_table(heading, table, lambda column: 2 if " vs " in column else 1)


if __name__ == "__main__":
    main()

"""What a large frame adds to the time of MobileNetV2 as a task, for photos and for the formats of cameras.

python camera.py [--inputs photo nv21 ...] [--seconds N]

Each program's method `run` is called as an app calls it, on one thread. The calls of both sizes take turns.
"""

import argparse
import tempfile
from functools import partial

import torch
import transformers as hf
from compare import latencies, print_table
from executorch.extension.pybindings import portable_lib

import lowerkit
from bare_app import BareApp
from lowerkit import Camera

SIZES = {"256 by 256, ms": (256, 256), "1080p, ms": (1080, 1920)}
CAMERAS = {
    "photo": None,
    "rgba": Camera("rgba"),
    "nv21": Camera("nv21"),
    "nv21, any rotation": Camera("nv21", rotation="any"),
    "i420": Camera("i420"),
}


def make_frame(camera, height, width):
    channels = len(camera.format) if camera else 3
    shape = (height * 3 // 2, width) if camera and camera.is_yuv else (height, width, channels)
    return torch.randint(256, shape, dtype=torch.uint8)


def write_checkpoint(folder):
    """The weights are random. They are large enough that no activation is subnormal, which would be slow."""
    model = hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1001))
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    model.save_pretrained(folder)
    hf.MobileNetV2ImageProcessor().save_pretrained(folder)


def measure(folder, camera, seconds):
    app = BareApp(lowerkit.lower(lowerkit.pretrained(folder, camera=camera), verify=False).buffer)
    portable_lib._unsafe_reset_threadpool(1)
    options = list(app.defaults.values())
    calls = {column: partial(app.call, "run", make_frame(camera, *size), *options) for column, size in SIZES.items()}
    small, large = (times := latencies(calls, seconds)).values()
    return times | {"ratio": large / small}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--inputs", nargs="+", choices=CAMERAS, default=list(CAMERAS), help="the rows of the table")
    parser.add_argument("--seconds", type=float, default=5, help="how long the calls of a row take turns")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder)
        rows = {name: measure(folder, CAMERAS[name], options.seconds) for name in options.inputs}
    print_table("MobileNetV2", rows, lambda _column: 2)


if __name__ == "__main__":
    main()

"""lowerkit beside ExecuTorch's own recipe for Qualcomm's NPU. docs/benchmarks.md has the method.

python qualcomm.py [MODEL:MODE...]
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from compare import in_a_new_process, print_table, timed
from models import MODELS
from torch.utils.flop_counter import FlopCounterMode

import lowerkit
from lowerkit_qnn.sdk import find_libraries, load_libraries

CASES = [f"{name}:fp16" for name in ("minilm", "dinov2", "mobilenet_v2", "convnext", "unet")]
CASES += ["mobilenet_v2:int8", "unet:int8", "minilm:w8a16"]
# These are the recipe's names for the quantized modes.
STOCK_MODES = {"int8": "use_8a8w", "w8a16": "use_16a8w"}


def count_flops(function, *inputs):
    with torch.no_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        with FlopCounterMode(display=False) as counter:
            function(*inputs)
        return counter.get_total_flops()


def count_flops_outside(graph):
    """Return the arithmetic of the ops that the recipe has left outside its delegates."""
    flops = 0
    for node in graph.nodes:
        if any(kind in str(node.target) for kind in ("convolution", "linear", "mm.", "matmul")):
            args = torch.fx.node.map_arg(node.args, lambda x: torch.zeros(x.meta["val"].shape))
            flops += count_flops(node.target, *args)
    return flops


def lower_with_stock(name, mode, path):
    """Return the seconds and the share delegated. The recipe wants the libraries in the folders of an SDK."""
    (sdk := path.parent / "sdk/lib").mkdir(parents=True)
    (sdk / "x86_64-linux-clang").symlink_to(find_libraries()[0].parent)
    os.environ["QNN_SDK_ROOT"] = str(sdk.parent)
    load_libraries()
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    model, inputs = MODELS[name]()
    outside = []

    def lower():
        module = model
        if mode in STOCK_MODES:
            quantizer = QnnQuantizer(soc_model=QcomChipset.SM8650)
            dtype = getattr(QuantDtype, STOCK_MODES[mode])
            quantizer.set_default_quant_config(dtype, is_conv_per_channel=True, is_linear_per_channel=True)
            module = prepare_pt2e(torch.export.export(model, inputs).module(), quantizer)
            module(*inputs)
            module = convert_pt2e(module)
        options = utils.generate_htp_compiler_spec(use_fp16=mode == "fp16")
        specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, options)
        edge = utils.to_edge_transform_and_lower_to_qnn(module, inputs, specs)
        outside.append(count_flops_outside(edge.exported_program().graph))
        path.write_bytes(edge.to_executorch().buffer)

    seconds, _ = timed(lower)
    return seconds, 1 - outside[0] / count_flops(model, *inputs)


def lower_with_lowerkit(name, mode, path, verify):
    model, inputs = MODELS[name]()
    settings = {} if mode == "fp16" else {"quantize": mode, "calibration": [inputs]}
    programs = []
    seconds, _ = timed(lambda: programs.append(lowerkit.lower(model, inputs, ["qnn"], verify=verify, **settings)))
    programs[0].save(path)
    return seconds, programs[0].report.to_dict()["delegated_share"]


def measure_sqnr(name, path):
    model, inputs = MODELS[name]()
    with torch.no_grad():
        wanted = model(*inputs)
    got = lowerkit.load(path)(*inputs)
    return float(20 * (wanted.norm() / (got - wanted).norm()).log10())


def measure(name, mode, folder):
    path = folder / "program.pte"
    unverified, _ = in_a_new_process(lower_with_lowerkit, name, mode, path, False)
    verified, share = in_a_new_process(lower_with_lowerkit, name, mode, path, True)
    row = {"delegated, %": 100 * share, "dB": in_a_new_process(measure_sqnr, name, path)}
    row |= {"lowering, s": unverified, "with verification, s": verified}
    try:
        seconds, share = in_a_new_process(lower_with_stock, name, mode, path)
        row |= {"stock delegated, %": 100 * share, "stock lowering, s": seconds}
        row["stock dB"] = in_a_new_process(measure_sqnr, name, path)
    except Exception as error:  # The table shows a gap there.
        print(f"Stock fails on {name} in {mode}: {error!r:.300}")
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="MODEL:MODE", default=CASES, help=", ".join(CASES))
    rows = {}
    for case in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as folder:
            rows[case] = measure(*case.split(":"), Path(folder))
        print_table("model", rows, lambda _column: 1)


if __name__ == "__main__":
    main()

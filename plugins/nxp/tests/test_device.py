"""The way to a board: the model for NXP's tools, the converter, the payload, and what is said without them."""

import re
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from executorch.exir._serialize._program import deserialize_pte_binary
from tflite_micro.python.tflite_micro import runtime as micro
from torch import nn

import lowerkit
from harness import Fn, ops_on, partitions, reasons
from lowerkit_nxp import sdk
from neutron import lowered


@pytest.fixture
def stand_in(monkeypatch):
    def install(mode, release="new"):
        sdk.convert.cache_clear()
        folder = Path(__file__).with_name("stand_in")
        monkeypatch.syspath_prepend(folder)
        monkeypatch.syspath_prepend(folder / release)
        monkeypatch.setenv("NEUTRON_STAND_IN", mode)

    return install


def nxp(**options):
    return [lowerkit.backend("nxp", **options)]


def delegate(program):
    read = deserialize_pte_binary(program.buffer).program
    [call] = read.execution_plan[0].delegates
    return call.id, read.backend_delegate_data[call.processed.index].data


def as_the_runtime_reads(payload):
    """By the layout that `init` in ExecuTorch's NeutronBackend.cpp defines."""

    def aligned(size):
        return -(-size // 16) * 16

    inputs, outputs, arguments = payload[:3]
    maps = 3 + inputs + outputs
    version = payload[maps + inputs + outputs]
    microcode = aligned(maps + inputs + outputs + 1)
    words = struct.unpack_from("<15I", payload, microcode)
    assert words[0] == 0x64434D6E
    assert words[11 + 2 * version :][:2] == (inputs, outputs)
    weights = microcode + aligned(words[6])
    return {
        "arguments": arguments,
        "formats": list(payload[3:maps]),
        "maps": list(payload[maps : maps + inputs + outputs]),
        "version": version,
        "weights": payload[weights : weights + words[7]],
        "kernels": payload[weights + aligned(words[7]) :],
    }


@pytest.mark.parametrize("release", ["old", "new"])
@pytest.mark.parametrize("version", [0, 1])
def test_with_the_sdk_the_payload_is_what_the_runtime_reads(stand_in, version, release, tmp_path):
    stand_in(f"version {version}", release)
    model = Fn(lambda a, b, c: (a * b, b + c))
    program = lowered(model, *[(2, 4)] * 3, backends=nxp(sdk="require"), verify=True)
    assert program.report.to_dict()["oldest_runtime"]["release"] == "1.2"
    name, payload = delegate(program)
    assert name == "NeutronBackend"
    assert as_the_runtime_reads(payload) == {
        "arguments": 3,
        "formats": [0] * 5,
        "maps": [2, 1, 0, 1, 0],
        "version": version,
        "weights": b"weights" * 5,
        "kernels": b"kernels".ljust(16, b"\0"),
    }
    assert partitions(program)[0]["arena_bytes"] == 4096
    assert "machine code in this file has not been run" in str(program.report)
    program.save(tmp_path / "for the board.pte")  # With no warning.
    with pytest.raises(lowerkit.LowerkitError, match=r"NeutronBackend.*only on the device"):
        lowerkit.load(program.buffer)


@pytest.mark.parametrize(
    ("mode", "reason"),
    [
        ("exits", "status 3: Converter error: out of tiles"),
        ("hangs", "ran for over 1 s"),
        ("converts nothing", "left CONV_2D, RESHAPE for the CPU"),
        ("garbage", "not a model"),
    ],
)
def test_a_converter_that_takes_nothing_is_a_fallback_or_with_require_an_error(stand_in, mode, reason):
    stand_in(mode)
    seconds = 1 if mode == "hangs" else 99
    program = lowered(nn.Linear(4, 4), (2, 4), backends=nxp(sdk_seconds=seconds))
    assert not partitions(program)
    assert any(reason in given for given in reasons(program, "nxp"))
    with pytest.raises(lowerkit.LowerkitError, match=f"no op runs on Neutron:\n.*NXP's converter.*{reason}"):
        lowered(nn.Linear(4, 4), (2, 4), backends=nxp(sdk="require", sdk_seconds=seconds), verify=True)


def computed_on(program, backend):
    """The ops there, without the conversions to and from int8."""
    ops = program.report.to_dict()["ops"]
    own = [op for op in ops if "quantize_per_tensor" not in str([op["op"], op["part_of"]])]
    return [op["op"].split(".")[1] for op in own if op["backend"] == backend]


@pytest.mark.parametrize(
    ("mode", "reason"),
    [
        ("leaves TANH", "left TANH for the CPU"),
        ("renames and leaves TANH", "left TANH for the CPU"),
        ("exits on TANH", "ended with status 3"),
    ],
)
def test_only_the_op_that_the_converter_refuses_falls_back(stand_in, mode, reason):
    stand_in(mode)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Tanh(), nn.Conv2d(4, 4, 1), nn.Sigmoid())
    program = lowered(model, (1, 3, 8, 8), backends=nxp(sdk="require"), verify=True)
    assert computed_on(program, "nxp") == ["convolution", "relu", "max_pool2d_with_indices", "convolution", "sigmoid"]
    assert computed_on(program, "portable") == ["tanh"]
    [tanh] = [op for op in program.report.to_dict()["ops"] if op["op"] == "aten.tanh.default"]
    assert reason in tanh["reasons"]["nxp"]
    assert len(partitions(program)) == 2
    assert not program.report.to_dict()["simulation_only"]


@pytest.mark.parametrize("mode", ["leaves PAD", "exits on PAD"])
def test_of_two_ops_of_a_kind_only_the_refused_one_falls_back(stand_in, mode):
    stand_in(mode)
    model = Fn(
        lambda m, x: m.padded(y := m.plain(x)).relu() + y, plain=nn.Conv2d(3, 4, 1), padded=nn.Conv2d(4, 4, 3, 1, 1)
    )
    program = lowered(model, (1, 3, 6, 6), backends=nxp(sdk="require"), verify=True)
    assert computed_on(program, "nxp") == ["convolution", "add"]
    assert computed_on(program, "portable") == ["convolution", "relu"]
    [relu] = [op for op in program.report.to_dict()["ops"] if op["op"] == "aten.relu.default"]
    assert "NXP's converter" in relu["reasons"]["nxp"]
    assert not program.report.to_dict()["verification"]["demoted"]


def test_ops_that_fail_only_together_are_parted(stand_in):
    stand_in("exits on ABS with TANH")
    program = lowered(lambda x: x.abs().sigmoid().tanh(), (2, 4), backends=nxp(sdk="require"), verify=True)
    assert computed_on(program, "nxp") == ["abs", "tanh"]
    assert computed_on(program, "portable") == ["sigmoid"]


@pytest.mark.parametrize(
    ("release", "cause"),
    [("unknown", "'neutron_compiler'.*'neutron_converter'"), ("broken", "libNeutron.so: cannot open")],
)
def test_an_unusable_sdk_is_like_none_or_with_require_an_error(stand_in, release, cause):
    stand_in("version 1", release)
    with pytest.raises(lowerkit.LowerkitError, match=f"sdk='require', but .* cannot be used.*{cause}"):
        lowered(nn.Linear(4, 4), (2, 4), backends=nxp(sdk="require"), verify=True)
    program = lowered(nn.Linear(4, 4), (2, 4))
    assert "linear" in ops_on(program, "nxp")
    assert delegate(program)[0] == "LowerkitNxpSimulation"
    assert re.search(f"FOR SIMULATION ONLY.*cannot be used.*{cause}", str(program.report))


@pytest.mark.parametrize("verify", [False, True])
def test_require_is_an_error_if_the_rules_claim_nothing(stand_in, verify):
    stand_in("version 1")
    with pytest.raises(lowerkit.LowerkitError, match=r"(?s)no op runs on Neutron.*pools have no dilation"):
        lowered(nn.MaxPool2d(2, dilation=2), (1, 2, 6, 6), backends=nxp(sdk="require"), verify=verify)


@pytest.mark.parametrize(("release", "version"), [("old", 0), ("new", 1)])
def test_the_converter_is_asked_to_fetch_constants_and_their_buffer_counts(stand_in, release, version):
    stand_in(f"version {version}", release)
    for fetch, arena in [(False, 4096), (True, 4096 + 512)]:
        program = lowered(nn.Linear(4, 4), (2, 4), backends=nxp(fetch_constants_to_sram=fetch), verify=True)
        assert delegate(program)[0] == "NeutronBackend"
        assert [(one["weight_bytes"], one["arena_bytes"]) for one in partitions(program)] == [(35, arena)]
        assert ("EXTERNAL_MEM" in str(program.report)) == fetch
        assert "estimates" not in str(program.report)


@pytest.mark.parametrize(
    ("width", "fetch", "note"),
    [
        (8, False, "must be loaded into SRAM.* fit in the 7.5 MB of SRAM on imxrt700, leaving 7.5 MB"),
        (2000, False, "8.0 MB of weights .* DO NOT FIT .* fetch_constants_to_sram=True"),
        (2000, True, "8.0 MB of weights may stay in flash.* arena of 4.0 MB.* fits .* leaving 3.5 MB"),
        (2800, True, "arena of 7.9 MB.* DOES NOT FIT .* smaller layers"),
    ],
)
def test_the_report_says_whether_the_weights_of_all_partitions_fit(width, fetch, note):
    model = Fn(lambda m, x: m.second(m.first(x).sin()), first=nn.Linear(width, width), second=nn.Linear(width, width))
    program = lowered(model, (1, width), backends=nxp(fetch_constants_to_sram=fetch))
    assert len(partitions(program)) == 2
    [found] = [one for one in program.report.to_dict()["notes"] if "SRAM" in one]
    assert re.search(f"{note}.*estimates", found)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_program_needs_only_what_a_microcontrollers_runtime_has(memory_format):
    """NeutronBackend rejects any other dim order, and the Zephyr preset has only the portable kernels."""
    x = torch.randn(1, 3, 7, 6).contiguous(memory_format=memory_format)
    program = lowered(nn.Conv2d(3, 5, 3), x)
    [plan] = deserialize_pte_binary(program.buffer).program.execution_plan
    assert {op.name for op in plan.operators} == {
        f"aten::{name}" for name in ("mul", "round", "add", "clamp", "_to_copy", "sub")
    }
    [call] = [one.instr_args for one in plan.chains[0].instructions if hasattr(one.instr_args, "delegate_index")]
    for tensor in (plan.values[index].val for index in call.args):
        assert tensor.dim_order == [0, 1, 2, 3]
        assert tensor.allocation_info.memory_offset_low % 16 == 0
    assert program.buffer.index(delegate(program)[1]) % 16 == 0


def test_without_the_sdk_the_report_and_save_say_that_it_is_for_simulation(tmp_path):
    program, x = lowered(nn.Linear(4, 4), (2, 4), verify=True), torch.randn(2, 4)
    assert delegate(program) == ("LowerkitNxpSimulation", program.artifacts["forward_0.tflite"])
    assert str(program.report).startswith("Not ready:\n  - FOR SIMULATION ONLY")
    with pytest.warns(lowerkit.LowerkitWarning, match="for simulation only.*SDK is not installed"):
        program.save(tmp_path / "model.pte")
    assert torch.equal(lowerkit.load(tmp_path / "model.pte")(x), program(x))


def test_the_model_is_aligned_and_repeatable_and_its_arena_is_micros(capfd):
    model, x = nn.Sequential(nn.Conv2d(3, 7, 3), nn.ReLU(), nn.Conv2d(7, 5, 3, 2)), torch.randn(1, 3, 20, 20)
    program = lowered(model, x)
    assert lowered(model, x).buffer == program.buffer
    [data] = program.artifacts.values()
    read, start = schema.Model.GetRootAs(data), np.frombuffer(data, np.uint8).ctypes.data
    assert data[4:8] == b"TFL3"
    assert {(read.Buffers(n).DataAsNumpy().ctypes.data - start) % 16 for n in range(1, read.BuffersLength())} == {0}
    micro.Interpreter.from_bytes(data).print_allocations()
    head = int(re.search(r"head (\d+) bytes", capfd.readouterr().err)[1])
    assert partitions(program)[0]["arena_bytes"] == head
    assert re.search(r"^Flash: .* RAM: ", str(program.report), re.MULTILINE)


@pytest.mark.parametrize(
    ("options", "quantize", "message"),
    [
        ({}, None, "quantize='int8' and calibration="),
        ({}, "int8-dynamic", "only the mode int8"),
        ({"target": "imx95"}, "int8", "no target 'imx95'. The choices: imxrt700"),
        ({"target": "i.MX RT700", "sdk": "Require"}, "int8", "SDK is not installed"),
        ({"fetch_constants_to_sram": "no"}, "int8", "fetch_constants_to_sram must be True or False"),
        ({"sdk_seconds": "long"}, "int8", "sdk_seconds must be a number"),
    ],
)
def test_bad_requests(options, quantize, message):
    with pytest.raises(lowerkit.LowerkitError, match=message):
        lowerkit.lower(nn.Linear(2, 2), torch.ones(1, 2), [lowerkit.backend("nxp", **options)], quantize=quantize)

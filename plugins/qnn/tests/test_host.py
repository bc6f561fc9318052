"""Qualcomm's libraries on this host: finding them, their failures, and what the report says of them."""

import pytest
import torch
from torch import nn

import lowerkit
from harness import ops_on, reasons
from lowerkit import LowerkitError
from lowerkit_qnn import compiler

MODEL, X = nn.Sequential(nn.Linear(8, 4), nn.Tanh()).eval(), torch.randn(2, 8)


def lower(**options):
    return lowerkit.lower(MODEL, X, [lowerkit.backend("qnn", **options)])


def test_the_report_names_the_chip_and_the_emulator_and_nothing_is_printed(capfd):
    program = lower(soc="sm8750")
    assert capfd.readouterr() == ("", "")
    assert program.report.to_dict()["verification"]["runners"] == {"qnn": "emulated"}
    assert "qnn was only emulated, and its real chip has not run this file" in str(program.report)
    assert "the SM8750, whose NPU is the Hexagon V79, and the app needs QNN 2." in str(program.report)
    assert program.profile(X).to_dict()["simulated"]


def test_unloading_one_copy_of_a_file_leaves_the_others_working():
    data = bytes(lower().buffer)
    first, second = lowerkit.load(data), lowerkit.load(data)
    wanted = first(X)
    del first
    assert torch.equal(second(X), wanted)


def test_an_unknown_chip_gets_the_list():
    with pytest.raises(LowerkitError, match=r"no soc 'A17'\. The choices: .*SM8650"):
        lower(soc="A17")


def test_a_chip_without_float16_leaves_float_ops_to_the_next_backend():
    program = lower(soc="QCM6490")
    assert ops_on(program, "qnn") == []
    assert any("Qualcomm's validator refuses" in reason for reason in reasons(program, "qnn"))


def test_the_users_own_sdk_comes_first(tmp_path, monkeypatch):
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    with pytest.raises(LowerkitError, match=r"libQnnHtp\.so, which does not exist\. Correct QNN_SDK_ROOT"):
        lower()
    (folder := tmp_path / "lib/x86_64-linux-clang").mkdir(parents=True)
    for name in ("libQnnHtp.so", "libQnnSystem.so"):
        (folder / name).write_bytes(b"no library")
    with pytest.raises(LowerkitError, match=r"cannot start the QNN in .* Only some pairs of versions work"):
        lower()


def test_without_the_libraries_the_message_says_how_to_get_them(monkeypatch):
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)
    monkeypatch.setattr("lowerkit_qnn.sdk.find_spec", lambda name: None)
    with pytest.raises(LowerkitError, match=r"proprietary licence.*lowerkit-qnn\[sdk\]"):
        lower()


def test_a_crash_of_the_compiler_stays_in_its_process(tmp_path, monkeypatch):
    """This worker crashes whenever it is to compile a tanh, so repair takes that op off the backend."""
    crashing = compiler._WORKER.read_text().replace(
        "    manager.InitContext", "    'Tanh' in repr(graphs) and os.abort()\n    manager.InitContext"
    )
    (tmp_path / "worker.py").write_text(crashing)
    monkeypatch.setattr(compiler, "_WORKER", tmp_path / "worker.py")
    with pytest.warns(lowerkit.LowerkitWarning, match="aten.tanh.default .* was taken off qnn"):
        program = lower()
    assert (ops_on(program, "qnn"), ops_on(program, "portable")) == (["linear"], ["tanh"])


def test_derived_calls_are_left_out_where_the_emulator_would_take_long(monkeypatch):
    monkeypatch.setattr("lowerkit.verify.emulation._MOST_FLOPS", 3.5 * 2 * 2 * 8 * 4)
    program = lowerkit.lower(MODEL, X, ["qnn"], verify=lowerkit.Verify(inputs=[X * 2]))
    assert "on 3 calls" in str(program.report)
    assert "since the emulator is slow: zeros; larger magnitudes; " in str(program.report)

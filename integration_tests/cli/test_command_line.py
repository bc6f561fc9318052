import json
import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from click.testing import CliRunner
from executorch.exir import to_edge

import lowerkit
from harness import Fn
from lowerkit.cli.main import main

SOURCE = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.fc = torch.nn.Embedding(9, 32), torch.nn.Linear(32, 32)

    def forward(self, ids, x):
        return {"y": self.fc(self.table(ids) + x)}

def bare():
    torch.manual_seed(0)
    return Model().eval()

def build():
    return bare(), (torch.ones(2, 3, dtype=torch.long), torch.randn(2, 3, 32))

def broken():
    return 1 / 0
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my model.py").write_text(SOURCE)


def command(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def facts(*arguments):
    return json.loads(command(*arguments, "--json").stdout)


def refusal(*arguments):
    [line] = command(*arguments, status=1).output.splitlines()
    assert line.startswith("lowerkit: error: ")
    return line


def test_lower_inspect_run_and_bench():
    flags = "-o m.pte --dynamic *:0=4 --dynamic IDS,x:1=2..7 --report r.json --report r.HTML --weights m.ptd".split()
    assert facts("lower", "my model.py:build", *flags) == json.loads(Path("r.json").read_text())
    assert "<h1>Ready to ship" in Path("r.HTML").read_text()
    seen = facts("inspect", "m.pte")
    assert (seen["kernels"], seen["needs_ptd"]) == (["aten::embedding.out"], True)
    assert seen["methods"]["forward"]["bounds"] == {"ids_dim0": [1, 4], "ids_dim1": [2, 7]}
    assert '-DEXECUTORCH_SELECT_OPS_LIST="aten::embedding.out"' in command("inspect", "m.pte").stdout

    ids, x = np.ones((4, 5), np.int32), np.asfortranarray(np.random.default_rng(0).normal(size=(4, 5, 32)))
    np.savez("in.npz", X=x, ids=ids)
    program = ["m.pte", "--weights", "m.ptd"]
    command("run", *program, "--inputs", "in.npz", "-o", "out.safetensors")
    exec(SOURCE, scope := {})
    want = scope["bare"]()(torch.tensor(ids), torch.tensor(x).float())["y"]
    torch.testing.assert_close(safetensors.torch.load_file("out.safetensors")["output.y"], want)
    assert facts("run", *program, "--size", "ids_dim1=7")["outputs"][0]["shape"] == [2, 7, 32]
    assert facts("bench", *program, "--report", "r.json")["fallbacks"][0]["module"] == "table"


def test_a_program_that_is_noise_replaces_no_file_unless_it_is_asked_for_unverified():
    np.savez("faint.npz", ids=np.ones((8, 3), np.int64), x=torch.randn(8, 3, 32).numpy() / 1000)
    Path("noisy.py").write_text(SOURCE.replace("torch.randn(2, 3, 32)", "100 * torch.randn(2, 3, 32)"))
    for name in ("m.pte", "m.ptd"):
        Path(name).write_text("good")
    flags = "lower noisy.py:build -o m.pte --weights m.ptd -q int8 --calibration faint.npz --report m.json".split()
    assert "m.pte was not written" in command(*flags, status=3).stderr
    assert Path("m.pte").read_text() == Path("m.ptd").read_text() == "good"
    report = json.loads(Path("m.json").read_text())
    assert (report["verdict"]["status"], report["file"]) == ("not ready", None)
    assert command(*flags, "--no-verify").stdout.startswith("Not ready")
    assert Path("m.pte").read_bytes() != b"good"


def test_inputs_and_calibration_come_from_files():
    np.savez("in.npz", np.ones((2, 3), np.int64), np.ones((2, 3, 32)))
    safetensors.torch.save_file({"ids": torch.randint(9, (7, 3)), "x": torch.randn(7, 3, 32)}, "many.safetensors")
    flags = "-o m.pte --inputs in.npz -q INT8 --calibration many.safetensors -b xnnpack:skip=table,threads=2".split()
    report = facts("lower", "my model.py:bare", *flags)
    assert [layer["precision"] for layer in report["quantization"]["forward"]["layers"]] == ["int8", "int8"]


def test_a_pt2_is_lowered_and_anyones_pte_is_inspected_and_run():
    exported = torch.export.export(Fn(lambda x, n: x.relu() * n), (torch.ones(3), 2))
    torch.export.save(exported, "m.pt2")
    Path("stock.pte").write_bytes(to_edge(exported).to_executorch().buffer)
    assert facts("lower", "m.pt2", "-o", "m.pte")["delegated_share"] == 1
    assert "aten::relu.out" in facts("inspect", "stock.pte")["kernels"]
    assert facts("run", "m.pte")["outputs"] == facts("run", "stock.pte")["outputs"]
    assert facts("bench", "stock.pte")["steps"][0]["name"] == "relu.out"


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("--no-fallbacks", 3),
        ("--allow-fallback embedding --max-size 1MiB", 0),
        ("--max-size 2kB", 3),
        ("--max-size x", 2),
    ],
)
def test_a_program_that_fails_the_gate_is_not_written(flags, status):
    command("lower", "my model.py:build", "-o", "m.pte", *flags.split(), status=status)
    assert Path("m.pte").exists() == (status == 0)


@pytest.mark.parametrize("fault", ["missing", "empty", "truncated", "wrong kind", "folder"])
def test_a_bad_file_gets_one_line_that_names_it(fault):
    lowerkit.lower(torch.nn.Linear(3, 3), torch.ones(3), verify=False).save("good.pte")
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(3),)), "good.pt2")
    np.savez("good.npz", np.ones(3))
    safetensors.torch.save_file({"x": torch.ones(3)}, "good.safetensors")
    for good in list(Path().glob("good.*")):
        bad, data = good.with_stem("bad"), good.read_bytes()
        other = Path("good.npz" if good.suffix != ".npz" else "good.pte").read_bytes()
        if fault == "folder":
            bad.mkdir()
        elif fault != "missing":
            bad.write_bytes({"empty": b"", "truncated": data[: len(data) // 2], "wrong kind": other}[fault])
    for line in [
        *(f"{name} bad.pte" for name in ("inspect", "run", "bench")),
        *(f"run good.pte --inputs bad.{suffix}" for suffix in ("npz", "safetensors")),
        "run good.pte --weights bad.pte",
        "bench good.pte --report bad.npz",
        "lower bad.pt2 -o m.pte",
        "lower bad.pte -o m.pte",
        "lower good.pt2 -o m.pte --inputs bad.npz",
        "lower good.pt2 -o m.pte -q int8 --calibration bad.safetensors",
    ]:
        assert "bad." in refusal(*line.split())
    assert not Path("m.pte").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["my model.py"], "name the function"),
        (["my model.py:other"], "no function 'other'"),
        (["my model.py:broken"], "my model.py:20 (`return 1 / 0`) raised ZeroDivisionError"),
        (["my model.py:bare"], "no example inputs"),
        (["my model.py:build", "--dynamic", "z:0=4"], "which are ids, x"),
        (["my model.py:build", "-b", "xnpack"], "Did you mean 'xnnpack'"),
        (["my model.py:build", "--weights", "my model.py"], "the command may read it"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    assert message in refusal("lower", *arguments, "-o", "m.pte")


def test_an_input_file_is_never_unpickled():
    np.savez("in.npz", x=np.array([{}], dtype=object))
    assert "allow_pickle=False" in refusal("lower", "my model.py:bare", "-o", "m.pte", "--inputs", "in.npz")


def test_a_models_own_code_is_never_run():
    Path("custom").mkdir()
    Path("custom/code.py").write_text("open('ran', 'w')")
    Path("custom/config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}))
    assert "never runs a hub's code" in refusal("lower", "custom", "-o", "m.pte")
    assert not Path("ran").exists()


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
WHISPER = {
    "d_model": 12,
    "max_source_positions": 8,
    "max_target_positions": 8,
    "encoder_layers": 1,
    "decoder_layers": 1,
}
T5 = {"vocab_size": 99, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
KINDS = {
    "classifier": (lambda: hf.BertForSequenceClassification(hf.BertConfig(**SMALL, vocab_size=99)), {"forward"}),
    "vision": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**SMALL, image_size=32)), {"forward"}),
    "causal": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=1, n_head=2)), {"forward", "get_eos_ids"}),
    "whisper": (
        lambda: hf.WhisperForConditionalGeneration(hf.WhisperConfig(**WHISPER)),
        {"encoder", "text_decoder"},
    ),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5, decoder_start_token_id=0)),
        {"encoder", "text_decoder", "get_eos_ids"},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_hugging_face_folder_needs_no_further_flag(kind):
    build, methods = KINDS[kind]
    build().save_pretrained("model")
    result = command("lower", "model", "-o", "m.pte", "--json")
    report = json.loads(result.stdout)
    assert "warning" not in result.stderr
    assert (report["verification"]["status"], report["verification"]["demoted"]) == ("passed", [])
    assert methods <= set(report["methods"])
    assert all(facts("run", "m.pte", "-m", method)["outputs"] for method in methods)


def test_weights_that_the_loaded_class_has_no_place_for_are_warned_of():
    KINDS["classifier"][0]().save_pretrained("model")
    config = json.loads(Path("model/config.json").read_text())
    del config["architectures"]
    Path("model/config.json").write_text(json.dumps(config))
    result = command("lower", "model", "-o", "m.pte", "--no-verify")
    assert "as a BertModel, which leaves out its weights classifier.bias, classifier.weight." in result.stderr


def test_a_fixed_length_of_audio_is_warned_of_with_the_flag_that_frees_it():
    layers = {"conv_dim": (8, 8), "conv_stride": (20, 20), "conv_kernel": (20, 20), "num_conv_pos_embedding_groups": 2}
    hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SMALL, **layers, num_conv_pos_embeddings=4)).save_pretrained("model")
    flags = ("lower", "model", "-o", "m.pte", "--no-verify")
    warning = command(*flags).stderr
    assert "clips of exactly 16,000 samples" in warning
    assert "warning" not in command(*flags, *warning.split()[-2:]).stderr
    assert lowerkit.load("m.pte")(input_values=torch.randn(1, 20_000)).logits.shape[1] == 50


def test_backends_tells_how_each_runs_and_why_one_is_broken(monkeypatch):
    Path("bad-1.dist-info").mkdir()
    Path("bad-1.dist-info/METADATA").write_text("Name: bad\nVersion: 1\n")
    Path("bad-1.dist-info/entry_points.txt").write_text("[lowerkit]\nbad = its_sdk_is_missing\n")
    monkeypatch.syspath_prepend(Path.cwd())
    rows = {row["name"]: row for row in facts("backends")}
    assert [rows[name]["runs"] for name in ("xnnpack", "nxp")] == ["real", "simulated"]
    assert "its_sdk_is_missing" in rows["bad"]["error"]


def test_help_imports_nothing_slow_and_warns_of_code_in_files():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lowerkit", "lower", "-h"], capture_output=True, text=True
    )
    assert "Use only files that you trust" in " ".join(done.stdout.split())
    assert "torch" not in done.stderr and "numpy" not in done.stderr


@pytest.mark.slow
def test_progress_shows_on_a_terminal_and_nowhere_else():
    arguments = [sys.executable, "-m", "lowerkit", "lower", "my model.py:build", "-o", "m.pte"]
    assert subprocess.run(arguments, capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run(arguments, stderr=terminal, stdout=subprocess.DEVNULL, check=True, env={"PATH": os.environ["PATH"]})
    assert b"Verifying" in os.read(screen, 9999)


LOUD_MODEL = """
import torch
print("the file")

class Model(torch.nn.Module):
    def forward(self, x):
        print("the forward")
        return x * 2

def build():
    return Model().eval(), torch.ones(3)
"""
LOUD_PLUGIN = """
import warnings, lowerkit, toy
from lowerkit.plugin import hookimpl
print("the import")

def simulate(blob):
    print("the simulator")
    return toy.simulate(blob)

class Loud(toy.Scaler):
    @hookimpl
    def lowerkit_ops_to_preserve(self):
        warnings.warn("the hook", lowerkit.LowerkitWarning)
        return ()

backend = Loud(simulate)
"""


def test_prints_go_to_stderr_and_leave_the_json_whole(monkeypatch):
    Path("loud model.py").write_text(LOUD_MODEL)
    Path("loud.py").write_text(LOUD_PLUGIN)
    Path("loud-1.dist-info").mkdir()
    Path("loud-1.dist-info/METADATA").write_text("Name: loud\nVersion: 1\n")
    Path("loud-1.dist-info/entry_points.txt").write_text("[lowerkit]\nscaler = loud:backend\n")
    monkeypatch.syspath_prepend(Path.cwd())

    def heard(*arguments):
        result = command(*arguments, "--json")
        return json.loads(result.stdout), set(result.stderr.splitlines())

    rows, lines = heard("backends")
    assert "scaler" in [row["name"] for row in rows]
    assert lines == {"the import"}
    report, lines = heard("lower", "loud model.py:build", "-o", "m.pte", "-b", "scaler")
    assert [op["backend"] for op in report["ops"]] == ["scaler"]
    assert lines == {"the file", "the forward", "the simulator", "lowerkit: warning: the hook"}
    for name in ("run", "bench"):
        result, lines = heard(name, "m.pte")
        assert (result["simulated"], lines) == (True, {"the simulator"})


@pytest.mark.slow
def test_the_libraries_behind_the_backends_print_nothing():
    """It takes a new process, since most of their noise comes as they are imported."""
    np.savez("many.npz", ids=np.ones((4, 3), np.int64), x=np.random.default_rng(0).normal(size=(4, 3, 32)))
    script = """if True:
        from lowerkit.cli.main import main
        for flags in ("-b xnnpack -q int4", "-b coreml", "-b nxp -q int8 --calibration many.npz"):
            arguments = ["lower", "my model.py:build", "-o", "m.pte", "--json", "--no-verify", *flags.split()]
            main(arguments, standalone_mode=False)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    reports = json.loads("[" + done.stdout.replace("}\n{", "},{") + "]")
    assert [report["partitions"][0]["backend"] for report in reports] == ["xnnpack", "coreml", "nxp"]
    assert [line for line in done.stderr.splitlines() if not line.startswith("lowerkit: warning: ")] == []


@pytest.mark.usefixtures("emulator")
def test_lower_and_bench_on_a_device():
    device = ["--device", "emulated:cortex-a76"]
    report = facts("lower", "my model.py:build", "-o", "m.pte", "--weights", "m.ptd", "-q", "fp16", *device)
    assert (report["verification"]["device"], report["quantization"]["forward"]["mode"]) == (device[1], "fp16")
    headline, loading, *_ = command("bench", "m.pte", "--weights", "m.ptd", *device).output.splitlines()
    assert "instructions" in headline and loading.startswith("Load: ") and "instructions. Peak memory: " in loading
    assert "no device 'phone'" in refusal("bench", "m.pte", "--weights", "m.ptd", "--device", "phone")


def test_auto_needs_no_python():
    np.savez("data.npz", ids=np.random.default_rng(0).integers(9, size=(24, 3)), x=torch.randn(24, 3, 32).numpy())
    flags = ("lower", "my model.py:build", "-o", "m.pte", "-q", "AUTO", "--calibration", "data.npz")
    quantization = facts(*flags, "--min-sqnr", "30", "--max-size", "1MB")["quantization"]["forward"]
    assert (quantization["mode"], quantization["bound"], len(quantization["trials"])) == ("auto", "min_sqnr=30", 5)
    assert quantization["sqnr_db"]["output.y"] >= 30
    Path("m.pte").unlink()
    assert "cannot meet max_kl=0.01 in max_bytes=1000" in refusal(*flags, "--max-kl", "0.01", "--max-size", "1kB")
    assert not Path("m.pte").exists()


def test_a_profile_is_added_to_the_report_when_lowering_or_later():
    flags = ("my model.py:build", "-o", "m.pte", "--weights", "m.ptd")
    timed = facts("lower", *flags, "--profile", "--report", "timed.html")
    assert timed["file"] == "m.pte" and timed["profiles"]["forward"]["latency_ms"] > 0
    command("lower", *flags, "--report", "plain.json", "--report", "plain.html")
    command("bench", "m.pte", "--weights", "m.ptd", "--report", "plain.json", "--html", "later.html")
    pages = [Path(f"{name}.html").read_text(encoding="utf-8") for name in ("plain", "timed", "later")]
    assert ["Measured steps" in page for page in pages] == [False, True, True]
    assert not any(str(Path.cwd()) in page for page in pages)
    assert "--html needs the program's report" in refusal("bench", "m.pte", "--html", "later.html")
    assert "reads that file" in refusal("bench", "m.pte", "--report", "plain.json", "--html", "plain.json")

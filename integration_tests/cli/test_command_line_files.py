"""A command damages none of the user's files, and does not depend on their order or on a change of folder."""

import json
import os
import py_compile
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from click.testing import CliRunner
from torch import nn

import lowerkit
from lowerkit.cli.main import main
from lowerkit.runtime import reading

SOURCE = """
import json, os, safetensors.torch, torch, lowerkit

class Named(torch.nn.Module):
    def forward(self, c, a, b):
        return a + 2 * b + 3 * c

class Starred(torch.nn.Module):
    def forward(self, *xs):
        return torch.cat(xs)

class Keywords(torch.nn.Module):
    def forward(self, c, **others):
        return others["a"] + 2 * others["b"] + 3 * c

named, starred, keywords = Named, Starred, Keywords

def build():
    return torch.nn.ReLU(), torch.ones(3)

def with_dict():
    return Named(), torch.load("in.pt")

def with_methods():
    return {"forward": lowerkit.Method(Named(), torch.load("in.pt"))}

def with_helper():
    import my_helper
    return build()

def with_settings():
    json.load(open("settings.json"))
    return build()

def with_checkpoint():
    safetensors.torch.load_file("checkpoint")
    return build()

def with_branch():
    class Branch(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    return Branch(), torch.ones(3)

def elsewhere():
    os.chdir("elsewhere")
    return build()
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("net.py").write_text(SOURCE)


def command(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def lower(flags):
    return json.loads(command(f"lower {flags} --no-verify --json").stdout)


def assert_refused(line, message):
    """Assert that the command fails with that message, and changes no file."""
    snapshot = lambda: {x: x.read_bytes() for x in Path().rglob("*") if x.is_file() and x.suffix != ".pyc"}
    before = snapshot()
    assert message in command(line, status=1).output
    assert snapshot() == before


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_no_output_goes_to_a_file_that_a_flag_names(link):
    np.savez("in.npz", np.ones(3))
    torch.export.save(torch.export.export(nn.ReLU(), (torch.ones(3),)), "m.pt2")
    lowerkit.lower(nn.Linear(3, 3), torch.ones(3), verify=False).save("m.pte", weights="m.ptd")
    readers = {
        "net.py": "net.py:build",
        "m.pt2": "m.pt2",
        "in.npz": "m.pt2 --inputs in.npz",
        "./in.npz": "m.pt2 -q int8 --calibration in.npz",
    }
    for read, source in readers.items():
        link(Path("alias.json"), read)
        for outputs in ("-o alias.json", "-o new --weights alias.json", "-o new --report alias.json"):
            assert_refused(f"lower {source} {outputs}", "the command may read it")
        Path("alias.json").unlink()
    for read in ("m.pte", "m.ptd", "in.npz"):
        link(Path("alias.npz"), read)
        assert_refused("run m.pte --weights m.ptd --inputs in.npz -o alias.npz", "the command reads that file")
        Path("alias.npz").unlink()


def test_no_output_goes_to_a_file_that_the_source_reads():
    Path("my_helper.py").write_text("SIZE = 3")
    py_compile.compile("my_helper.py")
    Path("settings.json").write_text("{}")
    safetensors.torch.save_file({"weight": torch.ones(3)}, "checkpoint")
    assert_refused("lower net.py:with_helper -o my_helper.py", "the command may read it")
    assert_refused("lower net.py:with_settings -o m.pte --report settings.json", "the command may read it")
    assert_refused("lower net.py:with_checkpoint -o m.pte --weights checkpoint", "the command may read it")


def test_no_output_goes_to_a_file_of_a_hugging_face_model_but_earlier_outputs_are_replaced(monkeypatch):
    sizes = {"hidden_size": 8, "num_hidden_layers": 0, "num_attention_heads": 1, "vocab_size": 9}
    repository = Path("hub/models--me--tiny").absolute()
    hf.BertModel(hf.BertConfig(**sizes)).save_pretrained(repository / "blobs")
    (repository / "blobs/tokenizer.json").write_text("{}")
    (snapshot := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    for blob in (repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(blob)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Path("model").symlink_to(repository / "blobs")
    for source in ("model", "me/tiny"):
        for output in ("--weights model/model.safetensors", "--report model/config.json", "-o model/tokenizer.json"):
            assert_refused(f"lower {source} -o m.pte {output}", "the command may read it")
    for _ in range(2):
        lower("model --static -o model/m.pte --weights model/weights.bin --report model/report.json --report r.html")


@pytest.mark.parametrize("outputs", ["-o r.json --report r.json", "-o m.pte --weights ./r.json --report link.json"])
def test_two_outputs_never_go_to_one_file(outputs):
    Path("link.json").symlink_to("r.json")
    assert_refused(f"lower net.py:build {outputs}", "must be different files")


def test_a_link_does_not_make_a_file_pass_for_a_program():
    Path("m.pte").symlink_to("net.py")
    assert_refused("lower net.py:build -o m.pte", "the command may read it")


def test_a_damaged_program_and_an_empty_file_are_replaced():
    Path("m.pte").write_text("old")
    Path("r.json").touch()
    report = lower("net.py:with_branch -o m.pte --report r.json")
    assert json.loads(Path("r.json").read_text()) == report
    assert report["sha256"] == reading.digest(Path("m.pte").read_bytes())


def test_a_program_on_standard_output_has_it_to_itself(capfdbinary):
    result = command("lower net.py:build -o /dev/fd/1 --no-verify")
    assert (result.stdout, result.stderr[:9]) == ("", "Not ready")
    assert lowerkit.load(capfdbinary.readouterr().out)(-torch.ones(3)).tolist() == [0, 0, 0]


def test_paths_mean_what_they_meant_when_the_command_began(tmp_path, monkeypatch):
    Path("elsewhere").mkdir()
    monkeypatch.setenv("LOWERKIT_DUMP", "graphs")
    lower("net.py:elsewhere -o m.pte --weights m.ptd --report r.html")
    assert {"m.pte", "m.ptd", "r.html", "graphs"} < {path.name for path in tmp_path.iterdir()}
    assert not list((tmp_path / "elsewhere").iterdir())
    assert os.environ["LOWERKIT_DUMP"] == "graphs"


@pytest.mark.parametrize(
    "flags",
    [
        "net.py:named --inputs in.npz",
        "net.py:named --inputs in.safetensors -q int8 --calibration in.npz",
        "net.py:keywords --inputs in.npz",
        "net.py:with_dict",
        "net.py:with_methods",
        "bare.pt2 --inputs in.npz",
    ],
)
def test_inputs_come_in_the_order_of_the_signature(flags):
    tensors = {"b": torch.randn(2), "c": torch.randn(2), "a": torch.randn(2)}
    np.savez("in.npz", **{name: x.numpy() for name, x in tensors.items()})
    safetensors.torch.save_file(tensors, "in.safetensors")
    torch.save(tensors, "in.pt")
    exec(SOURCE, scope := {})
    exported = torch.export.export(scope["Named"](), tuple(tensors.values()))
    exported.example_inputs = None
    torch.export.save(exported, "bare.pt2")
    assert [value["name"] for value in lower(f"{flags} -o m.pte")["methods"]["forward"]["inputs"]] == ["c", "a", "b"]


def test_inputs_without_names_in_the_signature_come_in_the_order_of_their_own():
    np.savez("in.npz", x10=np.ones(3), x2=np.ones(2), x1=np.ones(1))
    report = lower("net.py:starred --inputs in.npz -o m.pte")
    assert [value["shape"] for value in report["methods"]["forward"]["inputs"]] == [[1], [2], [3]]


def test_in_python_keywords_keep_the_order_of_the_example():
    exec(SOURCE, scope := {})
    report = lowerkit.lower(scope["Named"](), {name: torch.ones(2) for name in "bca"}, verify=False).report.to_dict()
    assert [value["name"] for value in report["methods"]["forward"]["inputs"]] == ["b", "c", "a"]


@pytest.mark.parametrize("program", ["m.pte", "apart.pte --weights apart.ptd"])
def test_bench_takes_only_the_programs_own_report(program):
    own, twin, wider = (lowerkit.lower(nn.Linear(size, 4), torch.ones(size), verify=False) for size in (4, 4, 5))
    own.save("m.pte")
    own.save("apart.pte", weights="apart.ptd")

    def bench(other, status, *, has_digest=True):
        facts = other.report.to_dict()
        if not has_digest:  # The first release wrote none.
            del facts["sha256"]
        Path("r.json").write_text(json.dumps(facts))
        return command(f"bench {program} --report r.json", status).output

    assert "1 op on xnnpack" in bench(own, 0)
    assert "1 op on xnnpack" in bench(own, 0, has_digest=False)
    assert "another program" in bench(twin, 1)
    assert "another program" in bench(wider, 1, has_digest=False)

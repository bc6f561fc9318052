"""What `lowerkit extract` writes and warns of. test_apps.py compiles and runs the wrappers."""

import json
import lzma
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import checkpoints
import lowerkit
from lowerkit.cli import extraction
from lowerkit.cli.main import main
from lowerkit.cli.tokenizer_check import check_tokenizer
from lowerkit.cli.wrappers import rendering
from lowerkit.tasks.stored import require_task
from lowerkit.upstream import cpp_tokenizer

OLDER = Path(__file__).parents[2] / "core/tests/released/format1.pte"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def older_chat():
    path = Path("older.pte")
    path.write_bytes(lzma.decompress((Path(__file__).with_name("released") / "chat_model.pte.xz").read_bytes()))
    return path


@pytest.fixture
def byte_tokenizer(older_chat):
    return require_task(older_chat.read_bytes(), "").files["tokenizer.json"]


def extract(*arguments, status=0):
    result = CliRunner().invoke(main, ["extract", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_a_file_of_version_1_gets_what_react_native_reads(older_chat):
    assert "chat_template" not in require_task(older_chat.read_bytes(), "").read_json("tokenizer_config.json")
    assert extract(older_chat, "-o", "files").stderr == ""
    config = json.loads(Path("files/tokenizer_config.json").read_bytes())
    assert config["chat_template"] == checkpoints.TEMPLATE and config["eos_token"] == "</s>"


def test_a_tokenizer_without_an_end_token_gets_that_of_generation(older_chat, monkeypatch):
    stored = require_task(older_chat.read_bytes(), "")
    changed = {"tokenizer_config.json": b"{}", "generation_config.json": b'{"eos_token_id": [3, 258]}'}
    monkeypatch.setattr(extraction, "require_task", lambda *_: replace(stored, files={**stored.files, **changed}))
    extract(older_chat, "-o", "files")
    assert json.loads(Path("files/tokenizer_config.json").read_bytes())["eos_token"] == "<pad>"


def test_a_tokenizer_that_cpp_cannot_load_is_written_with_a_warning(lowered):
    warning = extract(lowered("tagger").path, "-o", "files").stderr
    assert "C++ tokenizer cannot load this tokenizer.json" in warning and "BertNormalizer" in warning
    assert "method run" in warning and "method tokenize" in warning and Path("files/tokenizer.json").exists()


def test_a_tokenizer_that_cpp_reads_wrongly_is_shown_by_an_example(byte_tokenizer):
    composing = json.dumps({**json.loads(byte_tokenizer), "normalizer": {"type": "NFC"}}).encode()
    warning = check_tokenizer(composing, ["forward", "tokenize"])
    assert "silently gives wrong ids" in warning and "reads 'Crème brûlée à Zürich' as 'Creme" in warning
    assert warning.endswith("own method tokenize instead")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("os.kill(os.getpid(), 9)", "fails on 'a': it crashed"), ("time.sleep(60)", "did not finish in 2 seconds")],
)
def test_a_cpp_tokenizer_that_crashes_or_hangs_is_survived(byte_tokenizer, tmp_path, monkeypatch, fault, message):
    source = f"""import os, time
class CppHFTokenizer:
    def load(self, path): pass
    def encode(self, text, bos, eos): return {fault} if text == "a" else []
"""
    Path("pytorch_tokenizers.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    if "sleep" in fault:
        monkeypatch.setattr(cpp_tokenizer, "_SECONDS", 2)
    assert message in check_tokenizer(byte_tokenizer, [])


@pytest.mark.parametrize(("package", "message"), [("tokenizers", "not checked"), ("pytorch_tokenizers", "not tried")])
def test_a_check_that_lacks_a_package_says_so(byte_tokenizer, monkeypatch, package, message):
    monkeypatch.setitem(sys.modules, package, None)
    assert message in check_tokenizer(byte_tokenizer, [])


@pytest.mark.parametrize(
    ("arguments", "path", "start"),
    [
        (["kotlin"], "Format1.kt", "class Format1(path"),
        (["swift", "-o", "new/code"], "new/code/Format1.swift", "class Format1 {"),
        (["cpp", "-o", "new/2nd try.hpp"], "new/2nd try.hpp", "class Model2ndTry {"),
    ],
)
def test_a_wrapper_is_named_after_the_program_or_its_own_file(arguments, path, start):
    assert Path(extract(OLDER, "--code", *arguments).stdout.strip()) == Path(path).absolute()
    assert start in Path(path).read_text(encoding="utf-8")
    extract(OLDER, "--code", *arguments)
    Path(path).write_text("mine")
    assert "give --force" in extract(OLDER, "--code", *arguments, status=1).stderr and Path(path).read_text() == "mine"
    extract(OLDER, "--code", *arguments, "--force")
    assert start in Path(path).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([OLDER], 2, "Give -o FOLDER, or --code"),
        ([OLDER, "-o", "files", "--package", "a"], 2, "only for --code kotlin"),
        ([OLDER, "--code", "cpp", "--package", "a"], 1, "only for --code kotlin"),
        ([OLDER, "--code", "kotlin", "--package", "a;b"], 1, "no name of a package"),
        ([OLDER, "--code", "cpp", "-o", "Model.kt"], 1, "saved as .h, not as Model.kt"),
        ([__file__, "--code", "cpp"], 1, "not an ExecuTorch program"),
    ],
)
def test_a_wrong_command_writes_nothing(arguments, status, message):
    assert message in extract(*arguments, status=status).stderr and not list(Path().iterdir())


class Count(nn.Module):
    def __init__(self, total):
        super().__init__()
        self.total, self.weight = total, nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.total.add_(x) * self.weight


def test_what_kotlin_and_swift_cannot_run_is_left_out_or_refused():
    shared, own = nn.Buffer(torch.zeros(2)), nn.Buffer(torch.zeros(2))
    methods = {
        name: lowerkit.Method(Count(total).eval(), torch.ones(2)) for name, total in (("a", shared), ("b", shared))
    }
    lowerkit.lower(methods, backends=[], verify=False).save("shared.pte")
    assert "Swift can call no method" in extract("shared.pte", "--code", "swift", status=1).stderr

    methods["alone"] = lowerkit.Method(Count(own).eval(), torch.ones(2))
    program = lowerkit.lower(methods, backends=[], verify=False)
    program.save("mixed.pte")
    assert extract("mixed.pte", "--code", "kotlin").stderr.count("is left out: it shares state") == 2
    source = Path("Mixed.kt").read_text(encoding="utf-8")
    assert "fun alone(" in source and "fun a(" not in source and "'a' is left out" in source
    program.save("split.pte", weights="split.ptd")
    assert "weights in a .ptd" in extract("split.pte", "--code", "kotlin", status=1).stderr


def test_a_task_without_a_known_run_has_its_methods_wrapped(lowered, older_chat, monkeypatch):
    extract(older_chat, "--code", "kotlin")
    assert "fun forward(inputIds: Shaped<LongArray>, cachePosition" in Path("Older.kt").read_text(encoding="utf-8")

    path = lowered("tagger").path
    stored = require_task(path.read_bytes(), "")

    def describe_run(**changes):
        settings = {"run": {**stored.settings["run"], **changes}}
        monkeypatch.setattr(rendering, "read_task", lambda *_: replace(stored, settings=settings))

    describe_run(result="of another package")
    extract(path, "--code", "kotlin")
    assert "fun run(text: Shaped<ByteArray>)" in Path("Tagger.kt").read_text(encoding="utf-8")
    describe_run(options=[{"name": "extra"}])
    assert "damaged description" in extract(path, "--code", "cpp", status=1).stderr

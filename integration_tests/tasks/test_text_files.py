"""The text that `lowerkit run` is given as a file or on standard input, and the options that have no flag."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from lowerkit import LowerkitError
from lowerkit.cli.main import main
from lowerkit.cli.text_files import read_argument

TEXT = "Un café\n\n上 ਊ."


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_text_file_is_read_however_it_was_saved(encoding, newline):
    Path("my review.TXT").write_text(TEXT + "\n", encoding, newline=newline)
    assert read_argument("my review.TXT", "a task") == TEXT


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("old.txt", b"fine\ncaf\xe9", "line 2 of old.txt is not text in UTF-8"),
        ("wide.txt", "fine".encode("utf-16-le"), "line 1 of wide.txt is not text in UTF-8"),
        ("long.md", b"abc\n" * 250_001, "long.md is too long"),
        ("paper.pdf", b"%PDF", "paper.pdf is a file, and only a .txt or .md file is read"),
        ("./notes", b"fine", "./notes is a file"),
        ("memo.m4a", b"", "memo.m4a is an audio file"),
        ("typo.txt", None, "cannot read typo.txt: No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_name_of_a_file_is_never_taken_for_the_text(name, content, message):
    if content is not None:
        Path(name).write_bytes(content)
    with pytest.raises(LowerkitError, match=message):
        read_argument(name, "a task")


@pytest.mark.parametrize("text", ["", ".", "fine", "Please open notes.txt", "a" * 5000])
def test_a_text_stays_a_text(text):
    Path("fine").write_text("This file has a plain word as its name.")
    assert read_argument(text, "a task") == text


def test_a_chat_reads_standard_input_and_options_and_says_why_each_answer_ended(lowered):
    model = lowered("chat_model")

    def run(*arguments, stdin):
        flags = ["run", str(model.path), "--json", "--option", "max-new-tokens=4", "--option", "num_beams=2"]
        return CliRunner().invoke(main, [*flags, *arguments], input=stdin, catch_exceptions=False)

    answer = model.run([{"role": "user", "content": "café"}], max_new_tokens=4, num_beams=2)
    wanted = {"task": "text-generation", "result": answer, "finish_reason": "length"}
    wanted["message"] = {"role": "assistant", "content": answer}
    assert json.loads(run("-", stdin="café\n".encode()).stdout) == wanted
    facts = json.loads(run(stdin="café\r\nWhy?\r\n".encode("utf-16")).stdout)
    assert facts["result"][1]["content"] == answer and facts["finish_reasons"] == ["length", "length"]
    assert "line 1 of standard input is not text in UTF-8" in run(stdin="café\n".encode("cp1252")).stderr
    assert "--option takes NAME=VALUE" in run("a", "--option", "seed", stdin=None).stderr

"""`lowerkit lower --task`, `run` with an input, and `extract`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from tokenizers import Tokenizer

import checkpoints
import lowerkit
from lowerkit.cli.main import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoints.photo().save("photo.jpg")
    soundfile.write("clip.wav", checkpoints.sound(1), 16_000)


def command(*arguments, status=0, stdin=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_from_a_folder_to_labels_with_no_noise(checkpoint, lowered):
    def run(*arguments):
        done = subprocess.run([sys.executable, "-m", "lowerkit", *arguments], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    report = run("lower", checkpoint("image_classifier"), "--task", "auto", "--max-side", "400", "-o", "m.pte")
    assert "Task: image-classification" in report and "height: 1..400" in report
    wanted = lowered("image_classifier", max_side=400).run("photo.jpg", top_k=2)
    assert run("run", "m.pte", "photo.jpg", "--top-k", "2") == "".join(
        f"{x['score']:.4f}  {x['label']}\n" for x in wanted
    )


def test_a_result_is_shown_as_text_or_as_json(lowered):
    tagger, embedder, speech = lowered("tagger"), lowered("embedder"), lowered("ctc", max_seconds=2)
    found = tagger.run("Bo sat in York")
    assert json.loads(command("run", tagger.path, "Bo sat in York", "--json").stdout) == {
        "task": "token-classification",
        "result": found,
    }
    assert (
        f"{found[0]['label']}  {found[0]['word']}  (characters" in command("run", tagger.path, "Bo sat in York").stdout
    )
    assert command("run", tagger.path, "").stdout == "Nothing was found.\n"
    assert (
        "(32 values), cosine with the first: 1.000"
        in command("run", embedder.path, "a cat", "A CAT", "-o", "e.npz").stdout
    )
    np.testing.assert_allclose(np.load("e.npz")["embeddings"], embedder.run(["a cat"] * 2), atol=1e-6)
    assert command("run", speech.path, "clip.wav").stdout == speech.run("clip.wav") + "\n"
    assert command("run", embedder.path, "-m", "forward").stdout.startswith("Ran forward on made-up inputs")


def test_a_chat_model_answers_a_question_or_holds_a_conversation(lowered):
    model, messages = lowered("chat_model"), []
    for line in ("Hi", "Why?"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": model.run(messages, max_new_tokens=5)})
    answers = [message["content"] + "\n" for message in messages[1::2]]
    flags = ("run", model.path, "--max-new-tokens", "5")
    assert command(*flags, "Hi").stdout_bytes.decode() == answers[0]
    assert command(*flags, stdin="Hi\n\nWhy?").stdout_bytes.decode() == "".join(answers)
    assert json.loads(command(*flags, "--json", stdin="Hi\nWhy?\n").stdout)["result"] == messages
    assert "oldest turns were left out" in command(*flags, stdin="a long line of text\n" * 5).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], 'needs an input, as in: lowerkit run tagger.pte "Some text"'),
        (["photo.jpg"], "photo.jpg is an image file, and token-classification takes the text itself"),
        (["a", "b"], "takes one text input in a call, not 2"),
        (["a", "--top-k", "1"], "has no option top_k"),
        (["a", "-m", "forward"], "call a method on tensors"),
        (["a", "-o", "out.npz"], "-o saves tensors"),
    ],
)
def test_a_wrong_run_is_told_what_to_do(lowered, arguments, message):
    assert message in command("run", lowered("tagger").path, *arguments, status=1).stderr


def test_extract_writes_the_files_and_replaces_no_others_unasked(lowered):
    model = lowered("chat_model")
    for _ in range(2):
        names = [Path(line).name for line in command("extract", model.path, "-o", "new/files").stdout.splitlines()]
    assert sorted(names) == [
        "chat_template.jinja",
        "generation_config.json",
        "task.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    assert Path("new/files/chat_template.jinja").read_text() == checkpoints.TEMPLATE
    assert Tokenizer.from_file("new/files/tokenizer.json").encode("</s>").ids == [256, 257]
    Path("new/files/tokenizer.json").write_text("mine")
    assert "give --force" in command("extract", model.path, "-o", "new/files", status=1).stderr
    assert Path("new/files/tokenizer.json").read_text() == "mine"
    command("extract", model.path, "-o", "new/files", "--force")
    assert "Task: text-generation by chat_model, with tokenizer.json" in command("inspect", model.path).stdout


def test_a_file_without_a_task_takes_no_input_and_has_no_files(checkpoint):
    warning = command("lower", checkpoint("yolos"), "-o", "m.pte", "--no-verify").stderr
    assert "is lowered for pixel_values of exactly 96 by 96" in warning and "add --task auto" in warning
    for arguments in (["run", "m.pte", "photo.jpg"], ["extract", "m.pte", "-o", "files"]):
        assert "has no task" in command(*arguments, status=1).stderr
    assert not Path("files").exists()


@pytest.mark.slow
def test_calibration_is_a_file_of_texts_or_a_folder(checkpoint):
    Path("texts.txt").write_text("\ufeffthe cat\ta cat sat\r\n\r\nwhy not?\tbecause\r\n")
    Path("photos/more").mkdir(parents=True)
    Path("photos/notes.txt").write_text("These are not photos.")
    for seed in range(3):
        checkpoints.photo(seed=seed).save(f"photos/more/{seed}.PNG")
    for name, data, flags, label in (
        ("reranker", "texts.txt", [], "calibration input 1"),
        ("image_classifier", "photos", ["--max-side", "200"], "calibration input 2 (2.PNG)"),
    ):
        arguments = ["lower", checkpoint(name), "--task", "auto", "-o", "m.pte", "-q", "int8", *flags, "--calibration"]
        facts = json.loads(command(*arguments, data, "--json").stdout)
        assert (
            facts["task"]["checks"][-1]["input"] == label and lowerkit.pipeline("m.pte").task == facts["task"]["name"]
        )
        assert "--calibration takes a" in command(*arguments, "clip.wav", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.pt2", "--task", "auto"], "--task takes a Hugging Face name or folder"),
        (["name", "--task", "auto", "--static"], "a task has its own inputs and shapes"),
        (["name", "--max-side", "99"], "need --task"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(arguments, message):
    assert message in command("lower", *arguments, "-o", "m.pte", status=1).stderr


def test_the_report_of_a_bare_model_names_its_checkpoint_and_not_the_folder_around_it(checkpoint):
    printed = command("lower", checkpoint("plain_language_model"), "-o", "m.pte", "--no-verify", "--json").stdout
    assert json.loads(printed)["model"] == "plain_language_model (GPT2LMHeadModel)"

"""The manual's C++ for each task runs on ExecuTorch's own libraries, as on a phone, and gives the same results."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import transformers as hf
from tokenizers import Tokenizer

from checkpoints import photo, sound
from lowerkit.cli.extraction import extract_files
from lowerkit.tasks.stored import require_task

DOCS = Path(__file__).parents[2] / "docs"
# With these, memory that the runtime has freed is overwritten at once.
POISONED = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165"}


class App:
    """Has only the program and the files that `lowerkit extract` writes."""

    def __init__(self, binary, model, folder):
        self._binary, self._path, self.folder = binary, model.path, folder
        self.settings = require_task(model.path.read_bytes(), "").settings
        extract_files(model.path, folder, overwrites=False)

    @property
    def tokenizer(self):
        return Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    def call(self, function, numbers, more=()):
        command, text = [self._binary, function, self._path, *map(str, more)], " ".join(map(str, numbers))
        done = subprocess.run(command, input=text, env=POISONED, capture_output=True, text=True, check=True)
        return [float(line) for line in done.stdout.split()]

    def name(self, indices):
        labels = (self.folder / "labels.txt").read_text(encoding="utf-8").split("\n")
        return [labels[int(index)] for index in indices]


@pytest.fixture
def app(cpp_examples, lowered, tmp_path):
    def make(name, **limits):
        return App(cpp_examples / "tasks", lowered(name, **limits), tmp_path / name), lowered(name, **limits)

    return make


def as_numbers(image):
    return [image.height, image.width, *np.array(image).flatten()]


def test_the_manual_shows_the_code_that_is_tested():
    source = (DOCS / "examples/cpp/tasks.cpp").read_text(encoding="utf-8")
    page = (DOCS / "tasks-in-an-app.md").read_text(encoding="utf-8")
    assert re.findall(r"```cpp\n(.*?)```", page, re.DOTALL) == ['--8<-- "docs/examples/cpp/tasks.cpp"\n']
    functions = re.findall(r"`(\w+)\(\)`", page)
    assert len(functions) >= 9 and [name for name in functions if f" {name}(Module& module" not in source] == []


@pytest.mark.slow
def test_the_tasks_that_read_text(app):
    cpp, model = app("embedder")
    assert cpp.call("embed", cpp.tokenizer.encode("A cat").ids) == pytest.approx(
        model.run("A cat")[0].tolist(), abs=1e-5
    )
    cpp, model = app("text_classifier")
    pair = cpp.tokenizer.encode("The cat?", "It sat.")
    assert cpp.name(cpp.call("classify_text", pair.ids, pair.type_ids)) == [
        model.run("The cat?", "It sat.")[0]["label"]
    ]
    cpp, model = app("tagger")
    wanted = hf.pipeline("token-classification", str(model.folder), ignore_labels=[])("Bo sat in York")
    labels = cpp.name(cpp.call("label_tokens", cpp.tokenizer.encode("Bo sat in York").ids))
    assert labels[1:-1] == [token["entity"] for token in wanted]


@pytest.mark.slow
def test_the_tasks_that_take_an_image(app):
    cpp, model = app("image_classifier", max_side=400)
    assert cpp.name(cpp.call("classify_image", as_numbers(photo()))) == [model.run(photo())[0]["label"]]
    cpp, model = app("yolos", max_side=400)
    rows = sorted(np.reshape(cpp.call("detect", as_numbers(photo())), (-1, 6)).tolist(), key=lambda row: -row[1])
    wanted = model.run(photo(), threshold=0.2)
    assert cpp.name(row[0] for row in rows) == [one["label"] for one in wanted] != []
    np.testing.assert_allclose(
        [row[1:] for row in rows], [[one["score"], *one["box"].values()] for one in wanted], atol=0.01
    )


@pytest.mark.slow
def test_the_tasks_that_take_audio(app):
    cpp, model = app("spectrogram_classifier")
    assert cpp.name(cpp.call("classify_audio", sound(1))) == [model.run(sound(1))[0]["label"]]
    cpp, model = app("ctc", max_seconds=2)
    assert "".join(cpp.name(cpp.call("spell", sound(1)))).strip() == model.run(sound(1))


@pytest.mark.slow
def test_the_tasks_with_an_encoder_and_a_decoder(app):
    """The C++ takes the likeliest token with no rule, so transformers is asked to do the same."""
    plain = {"no_repeat_ngram_size": 0, "suppress_tokens": [], "begin_suppress_tokens": [], "use_cache": False}
    cpp, model = app("t5")
    tokens = hf.AutoTokenizer.from_pretrained(model.folder)("A cat.", return_tensors="pt")
    wanted = (
        hf.AutoModelForSeq2SeqLM.from_pretrained(model.folder).generate(**tokens, **plain, max_length=80)[0].tolist()
    )
    assert cpp.call("translate", cpp.tokenizer.encode("A cat.").ids, wanted[:1]) == wanted

    cpp, model = app("whisper")
    features = hf.AutoFeatureExtractor.from_pretrained(model.folder)(
        sound(1), sampling_rate=16_000, return_tensors="pt"
    )
    reference = hf.AutoModelForSpeechSeq2Seq.from_pretrained(model.folder)
    wanted = reference.generate(**features, **plain, language="de", force_unique_generate_call=True)[0].tolist()
    prompt = [
        cpp.settings["languages"]["de"] if token is None else token for token in cpp.settings["prompt_for_a_language"]
    ]
    assert cpp.call("transcribe", sound(1), prompt) == wanted and len(set(wanted)) > 8

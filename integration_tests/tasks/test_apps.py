"""The wrappers of `lowerkit extract --code` compile, and give an app what the pipeline or PyTorch gives.

The apps are in apps/. The C++ one runs on ExecuTorch's own libraries, as on a phone. The Kotlin one is compiled against
ExecuTorch's Android classes, and runs with a stand-in for their `Module`, which hands each call to the wheel's runtime.
"""

import base64
import json
import keyword
import os
import re
import shutil
import subprocess
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import lowerkit
from checkpoints import photo, sound
from lowerkit.cli.extraction import extract_code
from lowerkit.cli.wrappers import rendering
from lowerkit.cli.wrappers.languages import LANGUAGES
from lowerkit.files import user_cache
from lowerkit.runtime import reading
from lowerkit.runtime.loaded import LoadedProgram
from lowerkit.tasks.media.camera import film
from lowerkit.tasks.stored import require_task
from lowerkit.upstream import runtime

ROOT, APPS = Path(__file__).parents[2], Path(__file__).with_name("apps")
SNIPPETS = ROOT / "docs/examples/kotlin/Tasks.kt"
# With these, memory that the runtime has freed is overwritten at once.
POISONED = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165"}
# By the name of its wrapper, this has each tiny checkpoint and its limits.
TASKS = {
    "Embedder": ("embedder", {}),
    "Sentiment": ("text_classifier", {}),
    "Tagger": ("tagger", {}),
    "ImageClassifier": ("image_classifier", {"max_side": 400}),
    "FrameClassifier": ("image_classifier", {"max_side": 400, "camera": lowerkit.Camera("nv21", rotation="any")}),
    "Detector": ("yolos", {"max_side": 400}),
    "Segmenter": ("segformer", {"max_side": 400}),
    "AudioClassifier": ("spectrogram_classifier", {}),
    "Ctc": ("ctc", {"max_seconds": 2}),
    "Whisper": ("timed_whisper", {}),
    "Translator": ("t5", {}),
    "Chat": ("chat_model", {}),
    "Answerer": ("answerer", {}),
    "ZeroShot": ("inference_model", {"task": "zero-shot-classification"}),
    "Depth": ("depth_anything", {"max_side": 256}),
    "Reader": ("trocr", {}),
    "PhotoChat": ("smolvlm", {"max_side": 256}),
    "Voice": ("vits", {"max_length": 64}),
}
HOSTILE = '1 */ /* "$a" \\(b) ${exit()}\n\u2028é😀 ??/'
# One call takes 300 seconds.
RECORDING = np.tile(sound(7), 44)


class Scale(nn.Module):
    def forward(self, x, row_counts, times, offset):
        row_counts.add_(1)
        return {"scaled": x * times + offset, "positive": x[x > 0]}


class Halve(nn.Module):
    def forward(self, image):
        return (image // 2).flatten()


class Negate(nn.Module):
    def forward(self, mask):
        return ~mask


class Echo(nn.Module):
    def forward(self, **named):
        return named


class Total(nn.Module):
    def __init__(self, total):
        super().__init__()
        self.total, self.weight = total, nn.Parameter(torch.tensor([10.0, 100.0]))

    def forward(self, x=None):
        return self.total * self.weight if x is None else self.total.add_(x) + 1


class Foreign(nn.Module):
    def forward(self, x, times, is_negated):
        return x * times, -x if is_negated else x


def lower(methods):
    return lowerkit.lower(methods, backends=[], verify=False)


def save_plain_programs(folder):
    from executorch.exir import to_edge

    rows, inputs = {0: Dim("rows", max=4)}, (torch.ones(3, 2), torch.ones(3, dtype=torch.int64), 4, 0.5)
    image = torch.ones(1, 2, 1, 2, dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
    methods = {
        "forward": lowerkit.Method(Scale().eval(), inputs, dynamic_shapes=(rows, rows, Dim.DYNAMIC(max=8), None)),
        "halve": lowerkit.Method(Halve().eval(), image),
        "negate": lowerkit.Method(Negate().eval(), torch.ones(2, dtype=torch.bool)),
    }
    lower({**methods, "get_sizes": [3, 4], "get_rate": 0.25}).save(folder / "Plain.pte")
    total = nn.Buffer(torch.zeros(2))
    methods = {
        "add": lowerkit.Method(Total(total).eval(), torch.ones(2)),
        "read": lowerkit.Method(Total(total).eval(), ()),
    }
    lower(methods).save(folder / "Shared.pte", weights=folder / "Shared.ptd")
    shutil.copy(ROOT / "core/tests/released/format1.pte", folder / "Older.pte")
    exported = torch.export.export(Foreign(), (torch.ones(4), 3, True), dynamic_shapes=(rows, None, None))
    (folder / "Foreign.pte").write_bytes(to_edge(exported).to_executorch().buffer)


def save_hostile_program(folder):
    """Its methods, arguments and results have the names of the languages' keywords and of all that a wrapper uses."""
    contents, words = reading.read((folder / "Plain.pte").read_bytes(), ""), set()
    for language in LANGUAGES.values():
        with warnings.catch_warnings(action="ignore", category=lowerkit.LowerkitWarning):
            _, source = rendering.write_wrapper(contents, language, "plain")
        words.update(re.findall(r"\b[a-z]\w*", re.sub(r"//.*|/?\*.*", "", source)))
    named = {word: torch.ones(1) for word in sorted(words) if not keyword.iskeyword(word) and word != "self"}
    words.update(*(language.reserved.split() for language in LANGUAGES.values()))
    methods = {"class": 1, "Class": 2, "!": 3, HOSTILE: 4} | dict.fromkeys(sorted(words - {"class"}), 0)
    lower({**methods, "echo": lowerkit.Method(Echo().eval(), named)}).save(folder / "Module.pte")


def wrap_hostile_chat(folder, code, words):
    """Wrap the chat as if its file had hostile words for the model and the options, and as its system prompt."""
    stored = require_task((folder / "Chat.pte").read_bytes(), "")
    options = [
        {**option, "name": name, "meaning": HOSTILE + "\\"} | ({"default": HOSTILE} if option["type"] == "text" else {})
        for option, name in zip(stored.settings["run"]["options"], words, strict=True)
    ]
    settings = {**stored.settings, "run": {**stored.settings["run"], "options": options}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rendering, "read_task", lambda *_: replace(stored, model=HOSTILE, settings=settings))
        extract_code(folder / "Chat.pte", code, folder / f"HostileChat{LANGUAGES[code].suffixes[0]}", overwrites=False)


@pytest.fixture(scope="module")
def models(lowered):
    return {name: lowered(checkpoint, **limits) for name, (checkpoint, limits) in TASKS.items()}


@pytest.fixture(scope="module")
def programs(models, tmp_path_factory):
    """Return a folder with the programs and the inputs that the apps read."""
    folder = tmp_path_factory.mktemp("apps")
    for name, model in models.items():
        shutil.copy(model.path, folder / f"{name}.pte")
    save_plain_programs(folder)
    save_hostile_program(folder)
    np.array(photo()).tofile(folder / "photo.rgb")
    film(lowerkit.Camera("nv21"), torch.from_numpy(np.array(photo(120, 160))), 90).numpy().tofile(folder / "frame.nv21")
    sound(1).tofile(folder / "clip.f32")
    RECORDING.tofile(folder / "recording.f32")
    return folder


@pytest.fixture
def wrap(programs, tmp_path):
    """Return a function that fills the test's folder with the programs and their wrappers in one language."""

    def fill(code, *further):
        shutil.copytree(programs, tmp_path, dirs_exist_ok=True)
        wrap_hostile_chat(
            tmp_path, code, ["text", "class", HOSTILE, "", "", "options", "encode", "given", "module", "7"]
        )
        for name in [*TASKS, "Plain", "Foreign", "Module", *further]:
            extract_code(tmp_path / f"{name}.pte", code, tmp_path, overwrites=False)

    return fill


@pytest.fixture(scope="module")
def wanted(models, programs):
    """Return the rows that both apps must print, by their names."""
    run = {name: model.run for name, model in models.items()}

    def rank(found):
        return [[one["label"], one["score"]] for one in found]

    def answer(system, *turns):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": role, "content": text} for role, text in zip(roles, [system, *turns], strict=False)]
        return run["Chat"](messages, max_new_tokens=6)

    text, first = "😀 Zoë sat in York", answer("Sé", "Hi")
    spelled, segments = run["Ctc"](sound(1)), run["Segmenter"](photo())
    with pytest.warns(lowerkit.LowerkitWarning, match="cut off"):  # A random model never writes its end token.
        transcript = run["Whisper"](sound(1), language="de")
        phrases = run["Whisper"](sound(1.9), return_timestamps=True)["chunks"]
    context, asked = "😀 The cat sat in York.", run["Answerer"]("Who sat?", context="😀 The cat sat in York.")
    scored = run["ZeroShot"]("The cat sat.", candidate_labels=["sea", "cat"], multi_label=True)
    speech = run["Voice"]("A cat sat on the mat, and then it went away.", seed=3)["audio"]
    rows = {
        "embedding": [run["Embedder"](one)[0].tolist() for one in ("", "A café")],
        "pair": rank(run["Sentiment"]("The cat?", "It sat.", top_k=None)),
        "entities": [
            [one["label"], one["score"], one["word"], text[: one["start"]], text[: one["end"]]]
            for one in run["Tagger"](text)
        ],
        "image": rank(run["ImageClassifier"](photo(), top_k=None)),
        "frame": rank(run["FrameClassifier"](photo(120, 160), top_k=None)),
        "objects": [
            [one["label"], one["score"], *one["box"].values()] for one in run["Detector"](photo(), threshold=0.2)
        ],
        "pixels": [
            [one["label"] for one in segments if np.array(one["mask"]).flat[place]]
            for place in range(0, 160 * 120, 997)
        ],
        "audio": rank(run["AudioClassifier"](sound(1), top_k=None)),
        "chat": [[one, 1] for one in (first, answer("Sé", "Hi", first, "Why?"), answer("Sé", "Anew"))],
        "hostile_default": [[answer(HOSTILE, "Hi")]],
        "stopped": [[1], [1]],
        "translation": [[run["Translator"](one, max_new_tokens=12)] for one in ("A cat.", "")],
        "speech": [[transcript]],
        "phrases": [[one["text"], *one["timestamp"]] for one in phrases],
        "answer": [[asked["answer"], asked["score"], context[: asked["start"]], context[: asked["end"]]]],
        "candidates": [[scored["scores"][scored["labels"].index(label)] for label in ("sea", "cat")]],
        "depths": [run["Depth"](photo())["predicted_depth"].flatten()[::997].tolist()],
        "reading": [[run["Reader"](photo(), max_new_tokens=6)]],
        "photo_chat": [[run["PhotoChat"](photo(), photo(), "Why?", max_new_tokens=6)]],
        "voice": [[len(speech), *speech[::997].tolist()]],
        "ctc": [[run["Ctc"](RECORDING)], [spelled], [""], [spelled]],
        "plain": [[2, 1, 3.5, 6.5, 9.5, 12.5, 2, 2, 1, 2, 3, 4, 4], [6, -1.5, -3.5, 1, 2, 0]],
        "bytes": [[100, 3, 2, 4]],
        "constants": [[3, 4, 0.25]],
        "older": [
            one.tolist() for one in lowerkit.load(programs / "Older.pte")(torch.tensor([[1.0, 2.0]]), 2.0).values()
        ],
        "foreign": [[3, 6, 9, -1, -2, -3]],
        "hostile_names": [[1, 2, 3, 4]],
    }
    assert all(len(found) and found[0] != [""] for found in rows.values())
    return rows


# For each call that both apps make wrongly, this is part of the message.
REFUSALS = {
    "long_text": "text .* 65536",
    "few_pixels": "pixel",
    "wide_image": "from 1 to 400",
    "odd_frame": "even and from 2 to 400",
    "few_bytes": "29280 bytes",
    "long_audio": "from 1 to 4800000",
    "no_words": "the text is empty",
    "rank": "x .*must have",
    "bound": r"x .*1( to |\.\.)4",
    "unequal": "dim 0 of row_?[cC]ounts must equal dim 0 of x",
    "count": r"\b4\b",
}


def check_rows(lines, wanted, refusals):
    rows = defaultdict(list)
    for _, name, *fields in (line.split() for line in lines if line.startswith("row ")):
        rows[name].append([bytes.fromhex(one[1:]).decode() if one[0] == "x" else float(one) for one in fields])
    assert rows.keys() == wanted.keys() | refusals.keys()
    for name, found in wanted.items():
        near = [[one if isinstance(one, str) else pytest.approx(one, 1e-4, 1e-4) for one in row] for row in found]
        assert rows[name] == near, name
    for name, message in refusals.items():
        assert re.search(message, rows[name][0][0]), name


def execute(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_cpp_app_does_each_task_and_calls_any_method(wrap, wanted, tmp_path):
    wrap("cpp", "Older", "Shared")
    build = tmp_path / "build"
    execute("cmake", "-S", APPS, "-B", build, f"-DCMAKE_PREFIX_PATH={runtime.HOME}", f"-DWRAPPERS={tmp_path}")
    execute("cmake", "--build", build)
    lines = execute(build / "app", cwd=tmp_path, env=POISONED).splitlines()
    refusals = {**REFUSALS, "threshold": "the method run failed with ExecuTorch's error 18"}
    check_rows(lines, {**wanted, "bools": [[0, 1]], "shared": [[20, 400]]}, refusals)


@pytest.fixture
def kotlin():
    """Return the folder of Kotlin and its JDK, and ExecuTorch's Android classes, as .ci/install-tools leaves them."""
    found = user_cache.locate("kotlin"), user_cache.locate("executorch-android.jar")
    if missing := [path for path in found if not path.exists()]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{missing[0]} is missing: run .ci/install-tools")
    return found


def read_java_value(text):
    """A tensor is its dtype's number, its rank, its sizes and its values, all with the high byte first."""
    kind, _, content = text.partition(":")
    if kind == "json":
        return json.loads(content)
    data = base64.b64decode(content)
    values = np.frombuffer(data, {0: "u1", 4: ">i8", 6: ">f4"}[data[0]], offset=2 + 4 * data[1])
    shape = np.frombuffer(data, ">i4", data[1], offset=2).tolist()
    return torch.from_numpy(values.astype(values.dtype.newbyteorder("="))).reshape(shape)


def write_java_value(value):
    if not isinstance(value, torch.Tensor):
        return f"{type(value).__name__}:{value}:"
    return ":".join([str(value.dtype), *(",".join(map(str, one)) for one in (value.flatten().tolist(), value.shape))])


def serve(app, folder):
    """Yield the lines that the app prints, and answer those that are calls of apps/Module.java."""
    modules = {}
    for line in app.stdout:
        if not line.startswith("call "):
            yield line
            continue
        _, number, path, method, *inputs = line.split()
        if number not in modules:
            modules[number] = LoadedProgram(folder / path, {})
        outputs = modules[number].call(base64.b64decode(method).decode(), list(map(read_java_value, inputs)))
        print(*map(write_java_value, outputs), file=app.stdin, flush=True)


@pytest.mark.slow
def test_a_kotlin_app_does_each_task_and_calls_any_method(kotlin, wrap, wanted, tmp_path):
    with pytest.warns(lowerkit.LowerkitWarning, match="'negate' is left out: 'mask' is a tensor of bool"):
        wrap("kotlin")
    extract_code(tmp_path / "Older.pte", "kotlin", tmp_path, package="in.example", overwrites=False)
    (home, android), classes = kotlin, tmp_path / "classes"
    compiler = home / "libexec/kotlin"  # The script in bin/ works only in an activated environment.
    environment = {**os.environ, "JAVA_HOME": str(home / "lib/jvm"), "JAVA_OPTS": "-Xmx1g -XX:TieredStopAtLevel=1"}
    sources = [*tmp_path.glob("*.kt"), APPS / "App.kt", SNIPPETS]
    execute(compiler / "bin/kotlinc", "-Werror", "-cp", android, "-d", classes, *sources, env=environment)
    execute(home / "bin/javac", "-cp", android, "-d", classes, APPS / "Module.java")
    class_path = os.pathsep.join(map(str, [classes, android, compiler / "lib/kotlin-stdlib.jar"]))
    command = [home / "bin/java", "-cp", class_path, "AppKt"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as app:
        lines = list(serve(app, tmp_path))
    assert app.returncode == 0
    check_rows(lines, wanted, {**REFUSALS, "replaced": "a newer text"})


@pytest.mark.slow
def test_a_swift_wrapper_says_that_it_is_untested_and_keeps_hostile_words_out_of_its_code(wrap, tmp_path):
    wrap("swift", "Older")
    sources = {path.stem: path.read_text(encoding="utf-8") for path in tmp_path.glob("*.swift")}
    assert len(sources) == len(TASKS) + 5
    for name, source in sources.items():
        code = re.sub(r'"(\\.|[^"\\\n])*"|//.*', "", source)
        assert "UNTESTED" in source and f"final class {name} {{" in code and "exit(" not in code and code.isascii()
        assert all(code.count(opening) == code.count(closing) for opening, closing in ("()", "[]", "{}"))
    assert r'''= "1 */ /* \"$a\" \\(b) ${exit()}\u{a}\u{2028}\u{e9}\u{1f600} ??/"''' in sources["HostileChat"]


def test_each_task_takes_at_most_ten_lines_of_kotlin():
    sections = re.findall(r"\[start:(\w+)\]\n(.*?)// --8<-- \[end:\1\]", SNIPPETS.read_text("utf-8"), re.DOTALL)
    assert len(sections) == 11 and all(0 < code.count("\n") <= 10 for _, code in sections)

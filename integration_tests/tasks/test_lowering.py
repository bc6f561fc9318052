"""What `pretrained` takes, what `lower` does with it, and what the file then holds."""

import itertools
import json
import shutil
import subprocess
import sys
import zlib
from dataclasses import replace
from unittest.mock import ANY

import pytest
import torch
from torch import nn

import lowerkit
from checkpoints import photo, sound
from lowerkit import LowerkitError, LowerkitWarning, Quantize, Verify
from lowerkit.tasks import stored
from lowerkit.tasks.handler import make_handler

TEXTS = ["the cat sat", "a dog ran!", "why not?", "so, on a mat"]
TYPICAL = {
    "embedder": TEXTS,
    "reranker": [(text, "the cat") for text in TEXTS],
    "chat_model": [TEXTS[0], *([{"role": "user", "content": text}] for text in TEXTS)],
    "bart": TEXTS,
    "image_classifier": [photo(seed=seed) for seed in range(4)],
    "ctc": [sound(1, seed=seed) for seed in range(4)],
    "whisper": [sound(1, seed=seed) for seed in range(4)],
}
LIMITS = {"image_classifier": {"max_side": 200}, "ctc": {"max_seconds": 2}}
ALONE = """
import sys
sys.modules["transformers"] = sys.modules["huggingface_hub"] = None
import lowerkit
print(lowerkit.pipeline("model.pte", weights="model.ptd")("the cat", top_k=1)[0]["label"], *sys.modules)
"""


def test_a_pipeline_needs_neither_transformers_nor_the_compiler_and_the_task_stays_when_weights_leave(
    lowered, tmp_path
):
    model = lowered("text_classifier")
    program = lowerkit.Program(model.path.read_bytes(), lowerkit.Report(model.facts))
    program.save(tmp_path / "model.pte", weights=tmp_path / "model.ptd")
    done = subprocess.run([sys.executable, "-c", ALONE], cwd=tmp_path, check=True, capture_output=True, text=True)
    label, *modules = done.stdout.split()
    assert label == model.run("the cat")[0]["label"] and done.stderr == ""
    assert not {"executorch.exir", "lowerkit.ir", "lowerkit.tasks.huggingface", "torchao"} & set(modules)


def test_neither_the_file_nor_the_task_in_its_report_names_the_users_folder(lowered):
    model = lowered("embedder")
    assert str(model.folder.parent).encode() not in model.path.read_bytes()
    assert model.facts["task"]["model"] == "embedder"
    assert "Task: embedding with embedder. Against sentence-transformers on " in str(lowerkit.Report(model.facts))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'{"version": 2, "task"', b'{"version": 3, "task"', r"newer lowerkit \(task format 3\)"),
        (b'"task": "embedding"', b'"task": "shrinking"', "the task 'shrinking' is of a newer lowerkit"),
        (b'["tokenizer.json"', b'["../enizer.json"', "damaged description of its task"),
        (b'"added_tokens":[', b'"added_tokens":{', "damaged description of its task"),
        (b'"truncation_side"', b'"truncation_size"', "damaged description of its task"),
    ],
)
def test_a_newer_or_damaged_task_is_refused_and_the_methods_still_run(lowered, old, new, message):
    data = lowered("embedder").path.read_bytes()
    assert data.count(old) == 1
    with pytest.raises(LowerkitError, match="its checksum does not match"):
        lowerkit.pipeline(changed := data.replace(old, new))
    rewritten = changed[:-4] + zlib.crc32(changed[:-4]).to_bytes(4, "little")
    with pytest.raises(LowerkitError, match=message):
        lowerkit.pipeline(rewritten)
    assert lowerkit.load(rewritten)(*torch.ones(2, 1, 3, dtype=torch.long)).shape == (1, 32)


def test_the_stored_description_is_that_of_version_2(lowered):
    """Files with this description have been handed out, so a pipeline must go on reading it."""
    assert stored.require_task(lowered("reranker").path.read_bytes(), "").describe() == {
        "version": 2,
        "task": "text-classification",
        "model": "reranker",
        "settings": {
            "inputs": ["input_ids", "attention_mask", "token_type_ids"],
            "max_length": 48,
            "max_batch": 1,
            "truncation_side": "right",
            "pad_token_id": 0,
            "scores": "sigmoid",
            "run": {
                "input": "text",
                "result": "scores",
                "options": [{"name": "text_pair", "type": "text", "default": "", "meaning": ANY}],
            },
        },
        "files": ["tokenizer.json", "tokenizer_config.json", "labels.txt"],
    }


def test_a_file_without_a_task_says_how_to_get_one():
    with pytest.raises(LowerkitError, match=r"has no task.*lowerkit.load.*--task auto"):
        lowerkit.pipeline(lowerkit.lower(nn.ReLU(), torch.ones(2), verify=False).buffer)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("embedder", {"task": "summary"}, "no task 'summary'. The choices: auto, audio-classification, depth"),
        ("embedder", {"task": "object-detection"}, "is a bert model, which cannot do object-detection"),
        ("embedder", {"task": "text_classification"}, "has no weights for classifier.bias"),
        ("image_classifier", {"task": "embedding"}, "embedding takes texts"),
        ("embedder", {"max_length": 49}, "the model takes at most 48 tokens"),
        ("embedder", {"max_length": "9"}, "max_length must be a whole number"),
        ("embedder", {"max_side": 99}, "max_side does not apply to this model for embedding, which has max_length"),
        ("image_classifier", {"max_side": 10**6}, "max_side must be at most 8192"),
        ("spectrogram_classifier", {"max_seconds": 9}, "whose window is 1.29 s"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*leaves out its weights")
def test_a_checkpoint_that_does_not_fit_is_refused(checkpoint, name, arguments, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.pretrained(checkpoint(name), **arguments)


@pytest.mark.parametrize(
    ("name", "pattern", "message"),
    [
        ("text_classifier", "tokenizer*", "has no tokenizer"),
        ("image_classifier", "preprocessor*", "as an image processor"),
        ("embedder", "1_Pooling", "lacks 1_Pooling/config.json"),
    ],
)
def test_a_folder_that_lacks_a_part_is_refused(checkpoint, tmp_path, name, pattern, message):
    shutil.copytree(checkpoint(name), tmp_path / "copy", ignore=shutil.ignore_patterns(pattern))
    with pytest.raises(LowerkitError, match=message):
        lowerkit.pretrained(tmp_path / "copy")
    with pytest.raises(LowerkitError, match="No such file or directory"):
        lowerkit.pretrained(tmp_path / "missing")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": (torch.ones(1, 2),)}, "a task has its own inputs"),
        ({"quantize": "int8"}, "int8 needs calibration: give some typical texts"),
        ({"quantize": "int8", "calibration": "one text"}, "calibration must be a list of texts, not str"),
        ({"quantize": "int8", "calibration": iter(())}, "calibration is empty"),
        ({"quantize": "int8", "calibration": ["a", 7]}, "on calibration input 1: this model takes a text"),
        ({"quantize": Quantize("int8", int8_outputs=True), "calibration": TEXTS}, "never int8"),
    ],
)
def test_arguments_that_do_not_fit_a_task_are_refused(checkpoint, arguments, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.lower(lowerkit.pretrained(checkpoint("embedder")), **arguments)


def test_a_program_whose_methods_are_right_and_whose_result_is_wrong_is_not_returned(checkpoint):
    task = lowerkit.pretrained(checkpoint("text_classifier"))
    tokenizer = json.loads(task.stored.files["tokenizer.json"]) | {"normalizer": None}  # It no longer lowers the case.
    task.stored = replace(task.stored, files={**task.stored.files, "tokenizer.json": json.dumps(tokenizer).encode()})
    with pytest.raises(
        LowerkitError, match=r"on a sentence, the program's result differs from that of transformers.* It gives"
    ):
        lowerkit.lower(task)
    assert "Its result was NOT compared with transformers" in str(lowerkit.lower(task, verify=False).report)


def test_the_users_own_inputs_are_verified_and_the_report_does_not_quote_them(checkpoint):
    program = lowerkit.lower(lowerkit.pretrained(checkpoint("embedder")), verify=Verify(inputs=["my secret"]))
    facts = program.report.to_dict()
    assert facts["task"]["checks"][-1]["input"] == "Verify.inputs[0]" and "secret" not in json.dumps(facts)


def test_a_result_that_fewer_bits_have_spoiled_is_warned_of(checkpoint):
    task = lowerkit.pretrained(checkpoint("embedder"))
    task.lossy_bound = 0.01
    with pytest.warns(LowerkitWarning, match="the relative distance of an embedding is .* where 0.01 is allowed"):
        report = lowerkit.lower(task, quantize="int4").report
    assert str(report).startswith("Not ready:\n  - WARNING: on a sentence")


def test_a_layer_of_one_method_can_be_skipped_and_a_pattern_must_match_in_some(checkpoint):
    task, layer = lowerkit.pretrained(checkpoint("whisper")), "model.layers.0.fc1"
    facts = lowerkit.lower(task, quantize=Quantize("int8-dynamic", skip=layer), verify=False).report.to_dict()
    layers = facts["quantization"]["encoder"]["layers"]
    assert [one["precision"] for one in layers if one["module"].endswith((".fc1", ".fc2"))] == [
        "float32",
        "int8-dynamic",
    ]
    with pytest.raises(LowerkitError, match="matches no module and no op"):
        lowerkit.lower(task, quantize=Quantize("int8-dynamic", skip="model.layers.7"))


def test_a_task_can_be_lowered_twice_to_the_same_file(checkpoint):
    task = lowerkit.pretrained(checkpoint("plain_language_model"))
    assert lowerkit.lower(task).buffer == lowerkit.lower(task).buffer


def list_modes():
    in_ci = [("embedder", "int8"), ("image_classifier", "int8"), ("image_classifier", "fp16"), ("whisper", "int8")]
    cases = [(name, "int8") for name in TYPICAL]
    cases += itertools.product(("image_classifier", "whisper"), ("int8-dynamic", "int4", "fp16", "auto"))
    return [pytest.param(*case, marks=pytest.mark.slow if case in in_ci else pytest.mark.long) for case in cases]


@pytest.mark.filterwarnings("ignore:the transcript .* was cut off", "ignore:the text was cut short")
@pytest.mark.parametrize(("name", "mode"), list_modes())
def test_a_mode_is_calibrated_on_the_tasks_own_inputs_and_spares_the_preprocessing(checkpoint, lowered, name, mode):
    task = lowerkit.pretrained(checkpoint(name), **LIMITS.get(name, {}))
    program = lowerkit.lower(task, quantize=mode, calibration=iter(TYPICAL[name]))
    facts = program.report.to_dict()
    assert [check["input"] for check in facts["task"]["checks"]] == [
        f"calibration input {n}" for n in range(len(TYPICAL[name]))
    ]
    assert facts["verification"]["status"] == "passed" and facts["delegated_share"] > 0.9
    layers = [layer for method in facts["quantization"].values() for layer in method["layers"]]
    preparing = {layer["precision"] for layer in layers if layer["module"].startswith("preprocess")}
    assert preparing == ({"float32"} if name == "image_classifier" else set())
    assert mode == "auto" or mode in {layer["precision"] for layer in layers}
    ratios = [ratio for method in facts["quantization"].values() for ratio in method["sqnr_db"].values()]
    if name == "reranker":  # Its result is one number, which in the worst call is near 0.
        assert max(check["difference"] for check in facts["task"]["checks"]) < 0.02
    else:
        assert min(ratios) > (10 if mode == "int4" else 18)
    assert facts["task"]["warning"] == ""
    given = TYPICAL[name][-1]
    got, wanted = lowerkit.pipeline(program.buffer)(given), lowered(name, **LIMITS.get(name, {})).run(given)
    if isinstance(wanted, str):
        assert all(check["difference"] < 0.1 * task.lossy_bound for check in facts["task"]["checks"])
        # In int8, a random model's top choice is another for one token in twelve. So transformers has judged the rest.
        assert wanted and got[0] == wanted[0]
    elif isinstance(wanted, list):
        assert got[0] == {"label": wanted[0]["label"], "score": pytest.approx(wanted[0]["score"], abs=0.1)}
    else:
        assert torch.cosine_similarity(got, wanted) > 0.99


@pytest.mark.parametrize("name", ["chat_model", "bart", "whisper", "ctc"])
def test_with_fewer_bits_a_text_that_transformers_finds_unlikely_is_beyond_the_bound(checkpoint, name):
    task = lowerkit.pretrained(checkpoint(name), **LIMITS.get(name, {}))
    modules = {name: method.module for name, method in task.methods.items() if isinstance(method, lowerkit.Method)}
    head = "text_decoder" if "text_decoder" in modules else "forward"

    def judge(spoil):
        methods = modules | {head: lambda *inputs: spoil(modules[head](*inputs))}
        with torch.no_grad():
            return task.compare_lossy(make_handler(task.stored, methods), TYPICAL[name][0])

    assert judge(lambda logits: logits).size == 0
    assert judge(lambda logits: logits + 0.1 * torch.randn_like(logits)).size < 0.1 * task.lossy_bound
    wrong = judge(lambda logits: -logits)
    assert wrong.size > task.lossy_bound and wrong.got != wrong.wanted


@pytest.mark.long
@pytest.mark.parametrize(("backend", "quantize"), [("coreml", None), ("nxp", "int8")])
def test_an_image_task_runs_on_a_simulated_backend(checkpoint, lowered, backend, quantize):
    task = lowerkit.pretrained(checkpoint("image_classifier"), max_side=200)
    program = lowerkit.lower(task, backends=[backend], quantize=quantize, calibration=TYPICAL["image_classifier"])
    convolutions = [
        op for op in program.report.to_dict()["ops"] if "conv" in op["op"] and op["module"].startswith("model")
    ]
    assert {op["backend"] for op in convolutions} == {backend}
    [wanted] = lowered("image_classifier", max_side=400).run(photo(seed=9), top_k=1)
    got = lowerkit.pipeline(program.buffer)(photo(seed=9), top_k=1)
    assert got == [{"label": wanted["label"], "score": pytest.approx(wanted["score"], abs=0.02)}]

"""The method `run` of the tasks that write no text, called as an app calls it and held against the model's library."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer, models, pre_tokenizers

import checkpoints
import lowerkit
from bare_app import BareApp, as_tensor, lower_variants
from lowerkit import LowerkitError
from lowerkit.runtime import reading
from lowerkit.tasks.handler import make_handler

TEXTS = ["The cat sat.", "", "Crème brûlée, 東京!", "the [SEP] cat", "a cat sat on the mat, " * 30]


def assert_close(got, wanted):
    torch.testing.assert_close(torch.as_tensor(got), torch.as_tensor(wanted), atol=1e-4, rtol=1e-3, check_dtype=False)


def by_label(app, findings):
    scores = {found["label"]: found["score"] for found in findings}
    return [scores[label] for label in app.labels]


@pytest.mark.parametrize("name", ["embedder", "embedder_with_a_head"])
def test_an_embedding_is_that_of_sentence_transformers(lowered, name):
    task = lowered(name)
    app, model = BareApp(task.path), SentenceTransformer(str(task.folder), device="cpu")
    model.max_seq_length = task.run._handler.stored.settings["max_length"]
    for text in TEXTS:
        assert_close(app.run(text)[0], model.encode(text))
    assert_close(app.run(b"The cat sat.\0\0")[0], model.encode(TEXTS[0]))
    assert_close(app.run(b"cat \xff\xc3")[0], model.encode("cat \ufffd\ufffd"))


def test_a_prompt_is_chosen_by_its_name(lowered):
    task = lowered("embedder_with_a_head")
    app, model = BareApp(task.path), SentenceTransformer(str(task.folder), device="cpu")
    assert_close(app.run("cat", prompt_name="Document")[0], model.encode("cat", prompt_name="document"))
    with pytest.raises(LowerkitError, match=r"prompt_name must be empty, or one of: .*query"):
        lowerkit.load(task.path)["run"](as_tensor("cat"), as_tensor("quer"))


def test_the_scores_of_a_text_and_of_a_pair(lowered):
    task = lowered("text_classifier")
    app, classify = (
        BareApp(task.path),
        hf.pipeline("text-classification", str(task.folder), top_k=None, truncation=True),
    )
    assert app.labels[2] == "émeu"
    for text in TEXTS:
        assert_close(app.run(text)[0], by_label(app, classify(text)[0]))
    for pair in [("the cat", "sat"), (TEXTS[4], "sat"), ("sat", TEXTS[4]), (TEXTS[4], "b " + TEXTS[4]), ("", "a")]:
        wanted = classify([{"text": pair[0], "text_pair": pair[1]}])[0]
        assert_close(app.run(pair[0], text_pair=pair[1])[0], by_label(app, wanted))


def test_the_entities_of_a_text_of_any_length(lowered):
    task = lowered("tagger")
    app, tag = BareApp(task.path), hf.pipeline("ner", str(task.folder), aggregation_strategy="first")

    def find(text):
        labels, scores, spans = (output.tolist() for output in app.run(text))
        places = [[len(text.encode()[:byte].decode()) for byte in span] for span in spans]
        return [[app.labels[label], *span] for label, span in zip(labels, places, strict=True)], scores

    text = "Éva and the cat sat in 東京, too."
    wanted = tag(text)
    assert find(text)[0] == [[one["entity_group"], one["start"], one["end"]] for one in wanted] != []
    assert_close(find(text)[1], [float(one["score"]) for one in wanted])
    assert find("") == ([], [])
    assert find(TEXTS[4])[0] == [[one["label"], one["start"], one["end"]] for one in task.run(TEXTS[4])]


@pytest.mark.parametrize("splits", [True, False], ids=["words", "one word"])
def test_the_entities_with_a_tokenizer_that_does_not_mark_later_pieces(checkpoint, splits):
    task, pieces = lowerkit.pretrained(checkpoint("tagger")), ["?", "▁", "a", "b", "ab", "▁a", "▁bb", "東", "é", ","]
    plain = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    plain.pre_tokenizer = pre_tokenizers.Metaspace(split=splits)
    stored = replace(task.stored, files={**task.stored.files, "tokenizer.json": plain.to_str().encode()})
    app = lower_variants(task, [stored])(0)
    reference = make_handler(stored, {"forward": task.methods["forward"].module})
    for length in [*range(40), 300]:
        text = "".join(random.choices("aabb  \n東京é,", k=length))
        labels, scores, spans = (output.tolist() for output in app.run(text))
        got = [(app.labels[label], text.encode()[a:b].decode()) for label, (a, b) in zip(labels, spans, strict=True)]
        wanted = reference.run(text)
        assert got == [(found["label"], found["word"]) for found in wanted]
        assert_close(scores, [found["score"] for found in wanted])


def test_the_scores_of_an_image(lowered):
    task, photo = lowered("image_classifier"), checkpoints.photo()
    app = BareApp(task.path)
    wanted = by_label(app, hf.pipeline("image-classification", str(task.folder), top_k=99)(photo))
    torch.testing.assert_close(app.run(torch.tensor(np.asarray(photo)))[0], torch.tensor(wanted), atol=0.01, rtol=0)
    with pytest.raises(RuntimeError):
        app.run(torch.zeros(1, 2049, 3, dtype=torch.uint8))


@pytest.mark.parametrize("name", ["detr", pytest.param("conditional_detr", marks=pytest.mark.long)])
def test_the_objects_above_a_threshold(lowered, name):
    task, photo = lowered(name, max_side=400), checkpoints.photo()
    app, pixels = BareApp(task.path), torch.tensor(np.asarray(photo))
    everything = task.run(photo, threshold=0)
    threshold = (everything[2]["score"] + everything[3]["score"]) / 2
    labels, scores, boxes = app.run(pixels, threshold=threshold)
    assert [app.labels[label] for label in labels] == [found["label"] for found in everything[:3]]
    assert_close(scores, [found["score"] for found in everything[:3]])
    assert_close(boxes, [list(found["box"].values()) for found in everything[:3]])
    assert [list(output.shape) for output in app.run(pixels, threshold=1.0)] == [[0], [0], [0, 4]]


def test_the_scores_of_a_recording(lowered):
    task = lowered("waveform_classifier")
    app, short, long = BareApp(task.path), checkpoints.sound(1), checkpoints.sound(70)
    wanted = hf.pipeline("audio-classification", str(task.folder), top_k=None)(short)
    assert_close(app.run(torch.tensor(short))[0], by_label(app, wanted))
    assert_close(app.run(torch.tensor(long))[0], by_label(app, task.run(long, top_k=None)))
    for samples, message in ((torch.zeros(0), "no samples"), (torch.full((9,), torch.nan), "numbers from -1 to 1")):
        with pytest.raises(LowerkitError, match=message):
            lowerkit.load(task.path)["run"](samples)


def test_an_app_that_loads_only_run_plans_for_one_cache(lowered):
    plans = {plan.name: plan for plan in reading.parse(lowered("chat_model").path.read_bytes())[0].execution_plan}
    cache, shared, own = plans["forward"].non_const_buffer_sizes[2], *plans["run"].non_const_buffer_sizes[2:]
    assert shared == cache > 0 and own > 0
    assert [len(plans[name].delegates) for name in ("run", "tokenize")] == [len(plans["forward"].delegates), 0]


def test_a_tokenizer_that_cannot_be_compiled_is_named_and_gets_no_run(checkpoint, tmp_path):
    shutil.copytree(checkpoint("plain_language_model"), tmp_path, dirs_exist_ok=True)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text(encoding="utf-8"))
    looking_back = {"type": "Split", "pattern": {"Regex": "(?<=a)b"}, "behavior": "Isolated", "invert": False}
    tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [looking_back, tokenizer["pre_tokenizer"]]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    program = lowerkit.lower(lowerkit.pretrained(tmp_path))
    verdict = program.report.to_dict()["verdict"]
    assert verdict["status"] == "ready with caveats"
    assert any("no method run, since lowerkit cannot follow the pattern '(?<=a)b'" in why for why in verdict["reasons"])
    assert not {"run", "tokenize"} & set(lowerkit.load(program.buffer).methods)
    assert lowerkit.pipeline(program.buffer)("ab", max_new_tokens=3).finish_reason == "length"


def test_the_report_names_the_methods_for_an_app(lowered):
    text = str(lowerkit.Report(lowered("text_classifier").facts))
    assert "For an app: defaults, labels, run, tokenize. On 6 inputs, run gives what the pipeline gives" in text


def test_run_and_the_tokenizer_work_on_an_emulated_arm_core(emulator, checkpoint):
    program = lowerkit.lower(lowerkit.pretrained(checkpoint("embedder")), device="emulated:cortex-a76")
    facts = program.report.to_dict()
    assert facts["verification"]["device"] == "emulated:cortex-a76" and facts["task"]["app"]["compared"]

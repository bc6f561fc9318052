"""The tasks that read a text and give a vector or labels."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder

import checkpoints
import lowerkit
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.tasks.huggingface.sentences.pooling import Pooling

TEXTS = ["The cat sat.", "", "A dog, a fox!", "é 東京", *(f"cat {'a ' * n}" for n in range(15))]


def states_of(folder, text, max_length):
    tokens = hf.AutoTokenizer.from_pretrained(folder)(text, truncation=True, max_length=max_length, return_tensors="pt")
    return hf.AutoModel.from_pretrained(folder)(**tokens).last_hidden_state[0].detach()


def assert_same_findings(got, wanted, tolerance=1e-4):
    assert [{**one, "score": 0} for one in got] == [{**one, "score": 0} for one in wanted]
    assert [one["score"] for one in got] == pytest.approx([one["score"] for one in wanted], abs=tolerance)


def find_entities(folder, text):
    found = hf.pipeline("token-classification", str(folder), aggregation_strategy="first")(text)
    places = [{"start": one["start"], "end": one["end"], "word": text[one["start"] : one["end"]]} for one in found]
    return [{"label": one["entity_group"], "score": one["score"], **at} for one, at in zip(found, places, strict=True)]


def test_more_texts_than_a_batch_keep_their_order(lowered):
    model = lowered("embedder")
    wanted = torch.nn.functional.normalize(torch.stack([states_of(model.folder, t, 24).mean(0) for t in TEXTS]))
    for given in (TEXTS, tuple(TEXTS), iter(TEXTS), np.array(TEXTS)):
        torch.testing.assert_close(model.run(given), wanted)
    torch.testing.assert_close(model.run(TEXTS[0]), wanted[:1])
    assert model.run([]).shape == (0, 32)


def test_a_long_text_is_cut_where_the_sentence_transformers_files_say(lowered):
    model, text = lowered("embedder"), "the cat sat on a mat. " * 30
    with pytest.warns(LowerkitWarning, match="more than the 24 tokens .* only its start"):
        got = model.run(text)
    torch.testing.assert_close(got[0], torch.nn.functional.normalize(states_of(model.folder, text, 24).mean(0), dim=0))


def test_a_prompt_two_poolings_and_a_dense_layer_are_followed(lowered):
    model, long = lowered("embedder_with_a_head"), "a cat " * 30 + "sat"
    dense = load_file(model.folder / "2_Dense/model.safetensors")
    with pytest.warns(LowerkitWarning, match="more than the 32 tokens .* only its end"):
        got = model.run(["The cat sat.", long])
    for row, text in zip(got, ["The cat sat.", long], strict=True):
        states = states_of(model.folder, f"q: {text}", 32)
        pooled = torch.cat([states[0], states.amax(0)])
        torch.testing.assert_close(row, (dense["linear.weight"] @ pooled + dense["linear.bias"]).tanh())


@pytest.mark.parametrize(
    ("mode", "wanted"),
    [
        ("cls", -1),
        ("max", -1),
        ("mean", -7 / 3),
        ("mean_sqrt_len_tokens", -7 / 3**0.5),
        ("weightedmean", -(1 + 4 + 12) / 6),
        ("lasttoken", -4),
    ],
)
def test_no_pooling_sees_the_padding(mode, wanted):
    states, mask = torch.tensor([[[-1.0], [-2], [-4], [50]]]), torch.tensor([[1, 1, 1, 0]])
    assert Pooling([mode])(states, mask).item() == pytest.approx(wanted)


def test_a_model_without_pooling_files_needs_its_task_named_and_says_what_it_does(checkpoint):
    with pytest.raises(LowerkitError, match=r"is a BertForMaskedLM, for which lowerkit has no task.*embedding"):
        lowerkit.pretrained(checkpoint("masked_model"))
    with pytest.warns(LowerkitWarning) as caught:
        lowerkit.pretrained(checkpoint("masked_model"), "Embedding")
    dropped, pooled = (str(warning.message) for warning in caught)
    assert "leaves out its weights cls.predictions" in dropped and "is the mean over the tokens" in pooled


@pytest.mark.parametrize("text", ["The cat sat.", ""])
def test_labels_come_best_first_as_in_transformers(lowered, text):
    model = lowered("text_classifier")
    wanted = hf.pipeline("text-classification", str(model.folder))(text, top_k=None)
    assert_same_findings(model.run(text, top_k=None), wanted)
    assert_same_findings(model.run(text, top_k=np.int64(2)), wanted[:2])
    assert (len(model.run(text)), len(model.run(text, top_k=99))) == (5, 6)


def test_a_pair_may_come_in_any_form(lowered):
    model, pair = lowered("reranker"), ("the cat?", "a cat sat")
    named = {"text": pair[0], "text_pair": pair[1]}
    wanted = hf.pipeline("text-classification", str(model.folder))(named, top_k=None)
    for arguments in ([pair], pair, [named]):
        assert_same_findings(model.run(*arguments), wanted)
    assert model.run([pair, list(pair), named]) == model.run(np.array([pair] * 3)) == [model.run(pair)] * 3
    assert abs(model.run(" ".join(pair))[0]["score"] - wanted[0]["score"]) > 1e-3


@pytest.mark.parametrize("name", ["text_classifier", "tagger"])
@pytest.mark.parametrize("count", [0, 1, 2, 3])
def test_a_list_of_texts_is_a_batch(lowered, name, count):
    run = lowered(name).run
    assert run(TEXTS[:count]) == run(iter(TEXTS[:count])) == [run(text) for text in TEXTS[:count]]


@pytest.mark.parametrize("name", ["text_classifier", "embedder"])
def test_a_warning_says_which_text_of_a_batch_was_cut(lowered, name):
    run, long = lowered(name).run, "the cat " * 40
    with pytest.warns(LowerkitWarning) as caught:
        run([long, "a", long])
    assert [str(one.message).split(":")[0] for one in caught] == [f"at index {n} of the batch" for n in (0, 2)]


def test_entities_are_whole_words_grouped_as_in_transformers(lowered):
    model, text = lowered("tagger"), "The cat, Émile and Bo sat in  Old York!"
    wanted = find_entities(model.folder, text)
    assert len(wanted) > 1
    assert_same_findings(model.run(text), wanted)
    assert model.run("") == []


@pytest.mark.parametrize(
    ("name", "given", "options", "message"),
    [
        ("embedder", checkpoints.photo(), {}, "takes a text or a list of them, not Image"),
        ("embedder", ["a", None], {}, "not NoneType"),
        ("embedder", Path("photo.jpg"), {}, "not PosixPath. Give each text as a str"),
        ("embedder", "\ud800", {}, "not valid Unicode"),
        ("embedder", "a", {"top_k": 1}, "embedding has no option top_k. Its options: prompt_name"),
        ("text_classifier", ("a", "b", "c"), {}, "a pair has two texts, not 3. Give a batch as one list"),
        ("text_classifier", b"a", {}, "not bytes"),
        ("text_classifier", "a", {"top_k": 0}, "top_k must be a whole number of at least 1"),
        ("tagger", ["a", 7], {}, "at index 1 of the batch: .* not int"),
    ],
)
def test_a_wrong_call_is_told_what_to_do(lowered, name, given, options, message):
    with pytest.raises(LowerkitError, match=message):
        lowered(name).run(given, **options)


def test_a_tagger_reads_a_long_text_to_its_end(lowered):
    model, text = lowered("tagger"), "The cat, Emile and Bo sat in Old York! " * 9
    found, first_window = model.run(text), find_entities(model.folder, text)
    assert_same_findings(found[:3], first_window[:3])
    assert first_window[-1]["end"] < 100 and found[-1]["end"] > len(text) - 20
    assert all(one["word"] == text[one["start"] : one["end"]] for one in found)


def test_only_text_streams(lowered):
    with pytest.raises(LowerkitError, match="nothing to stream"):
        lowered("embedder").run.stream("a")


@pytest.mark.long
def test_a_pretrained_tagger_finds_the_names_that_transformers_finds():
    name, text = "dslim/bert-base-NER", "Wolfgang Schäuble flew from New York to meet Siemens in Ljubljana."
    with pytest.warns(LowerkitWarning, match="leaves out its weights bert.pooler"):
        task = lowerkit.pretrained(name, max_length=64)
    found = lowerkit.pipeline(lowerkit.lower(task).buffer)(text)
    assert_same_findings(found, find_entities(name, text))
    assert [(one["word"], one["label"]) for one in found] == [
        ("Wolfgang Schäuble", "PER"),
        ("New York", "LOC"),
        ("Siemens", "ORG"),
        ("Ljubljana", "LOC"),
    ]


@pytest.mark.long
def test_a_pretrained_reranker_scores_as_sentence_transformers_does():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    passages = ("Berlin has about 3.7 million inhabitants.", "Berlin is known for its museums.", "Cats purr.")
    pairs, program = [(query, passage) for passage in passages], lowerkit.lower(lowerkit.pretrained(name))
    assert program.report.to_dict()["task"]["reference"] == "sentence-transformers"
    scores = [found[0]["score"] for found in lowerkit.pipeline(program.buffer)(pairs)]
    assert scores == pytest.approx(CrossEncoder(name).predict(pairs).tolist(), abs=1e-3)
    assert scores[0] > 1 > scores[1] > scores[2]

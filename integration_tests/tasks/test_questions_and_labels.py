"""Question answering and zero-shot labels for texts, in Python and as an app calls them, against transformers."""

import pytest
import torch
import transformers as hf

import lowerkit
from bare_app import BareApp, as_tensor, as_text
from lowerkit import LowerkitError, LowerkitWarning

FERRY = "The ferry leaves Kiel at two in the afternoon, and reaches Oslo at ten on the next morning."
LABELS = ["cat", "a, b", "{sea}"]


def search_every_span(folder, question, context):
    """Return the best score and its characters, by trying each span in each window of transformers' tokenizer."""
    tokenizer, model = (kind.from_pretrained(folder) for kind in (hf.AutoTokenizer, hf.AutoModelForQuestionAnswering))
    stride = (48 - 3 - len(tokenizer.tokenize(question))) // 2
    windows = tokenizer(question, context, truncation="only_second", stride=stride, return_overflowing_tokens=True)
    spans = []
    for window in windows.encodings:
        own = [place for place, sequence in enumerate(window.sequence_ids) if sequence == 1]
        with torch.no_grad():
            outputs = model(torch.tensor([window.ids]), token_type_ids=torch.tensor([window.type_ids]))
        starts, ends = (logits[0, [0, *own]].softmax(0)[1:] for logits in (outputs.start_logits, outputs.end_logits))
        for first in range(len(own)):
            for last in range(first, min(first + 15, len(own))):
                places = window.offsets[own[first]][0], window.offsets[own[last]][1]
                spans.append((float(starts[first] * ends[last]), *places))
    return max(spans), len(windows.encodings)


@pytest.mark.parametrize(("context", "windows"), [("Café: the cat sat.", 1), (f"東京 é. {FERRY}", 3)])
def test_an_answer_is_the_best_span_of_any_window_in_whole_words(lowered, context, windows):
    task = lowered("answerer")
    (score, start, end), count = search_every_span(task.folder, "who?", context)
    found = task.run("who?", context=context)
    assert (task.run.task, count, found["score"]) == ("question-answering", windows, pytest.approx(score, rel=1e-3))
    assert found["answer"] == context[found["start"] : found["end"]]
    assert found["start"] <= start and end <= found["end"]
    assert " " not in context[found["start"] : start] + context[end : found["end"]]
    assert task.run([("who?", context), {"question": "who?", "context": context}]) == [found, found]
    answer, in_app, (first, after) = BareApp(task.path).run("who?", context=context)
    assert as_text(answer) == context.encode()[first:after].decode() == found["answer"]
    assert float(in_app) == pytest.approx(score, rel=1e-3)


def test_an_empty_context_has_no_answer_and_a_long_question_is_refused(lowered):
    task = lowered("answerer")
    assert task.run("who?", "") == {"answer": "", "score": 0, "start": 0, "end": 0}
    assert as_text(BareApp(task.path).run("who?")[0]) == ""
    with pytest.raises(LowerkitError, match="a question and one context"):
        task.run("who?")
    with pytest.raises(LowerkitError, match=r"the question has \d+ tokens, and may have 24"):
        task.run(FERRY, context="who?")
    with pytest.raises(LowerkitError, match="more than the 24 tokens"):
        lowerkit.load(task.path)["run"](as_tensor(FERRY), as_tensor("who?"), torch.tensor([15]))


@pytest.mark.parametrize("multi_label", [False, True])
def test_zero_shot_scores_are_those_of_transformers(lowered, multi_label):
    task = lowered("inference_model", task="zero-shot-classification")
    options = {"candidate_labels": LABELS, "hypothesis_template": "It is {}.", "multi_label": multi_label}
    wanted = hf.pipeline("zero-shot-classification", str(task.folder))(FERRY, **options)
    with pytest.warns(LowerkitWarning, match="only its start was read"):
        assert task.run(FERRY, **options) == {**wanted, "scores": pytest.approx(wanted["scores"], abs=1e-4)}
    [scores] = BareApp(task.path).run(FERRY, **options | {"candidate_labels": "\r\n".join(LABELS) + "\n"})
    assert [scores[LABELS.index(label)] for label in wanted["labels"]] == pytest.approx(wanted["scores"], abs=1e-4)


def test_zero_shot_needs_labels_a_place_for_them_and_a_model_of_entailment(lowered, checkpoint):
    task = lowered("inference_model", task="zero-shot-classification")
    assert sorted(task.run("a", candidate_labels="cat, sea")["labels"]) == ["cat", "sea"]
    for labels, template, cause in [
        ("", "{}", "give candidate_labels"),
        ("a", "{0}", "one {}"),
        ("a" * 50, "{}", "room"),
    ]:
        with pytest.raises(LowerkitError, match=cause):
            task.run("a", candidate_labels=labels, hypothesis_template=template)
        with pytest.raises(LowerkitError, match=cause):
            lowerkit.load(task.path)["run"](*map(as_tensor, ("a", labels, template)), torch.tensor([0]))
    with pytest.raises(LowerkitError, match="cannot do zero-shot-classification"):
        lowerkit.pretrained(checkpoint("text_classifier"), "zero-shot-classification")


@pytest.mark.long
def test_distilbert_finds_an_answer_far_into_a_long_context():
    run = lowerkit.pipeline(
        lowerkit.lower(lowerkit.pretrained("distilbert/distilbert-base-cased-distilled-squad")).buffer
    )
    assert run("Where does the ferry go?", context="The sky was grey. " * 200 + FERRY)["answer"] == "Oslo"


@pytest.mark.long
def test_bart_on_mnli_agrees_with_transformers():
    name, options = "facebook/bart-large-mnli", {"candidate_labels": ["travel", "cooking", "music"]}
    program = lowerkit.lower(lowerkit.pretrained(name, "zero-shot-classification", max_length=64))
    wanted = hf.pipeline("zero-shot-classification", name)(FERRY, **options)
    got = lowerkit.pipeline(program.buffer)(FERRY, **options)
    assert got == {**wanted, "scores": pytest.approx(wanted["scores"], abs=1e-4)} and got["labels"][0] == "travel"


def test_an_answerer_in_float16_gets_no_caveat_for_a_difference_that_float32_may_have(checkpoint):
    facts = lowerkit.lower(lowerkit.pretrained(checkpoint("answerer")), quantize="fp16").report.to_dict()
    assert 0 < max(check["difference"] for check in facts["task"]["checks"]) < 1e-3
    assert not any("result differs" in reason for reason in facts["verdict"]["reasons"])

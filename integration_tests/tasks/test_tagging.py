"""How a tagger finds words, and covers a long text. A function stands in for the model."""

import string

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from lowerkit.tasks.huggingface.inputs.text_input import store_tokenizer
from lowerkit.tasks.labels import store_labels
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.token_classification.pipeline import Tagger, plan_windows

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
LETTERS = ["<unk>", "<s>", "</s>", SPACE, *string.ascii_letters, *"\n,東京"]


def number(tokens):
    return {token: index for index, token in enumerate(tokens)}


def llama():
    return hf.LlamaTokenizer(vocab=number([*LETTERS, "<0xC3>", "<0xA9>"]), merges=[])


def sentencepiece():
    plain = Tokenizer(models.Unigram([(letter, -1.0) for letter in LETTERS], 0))
    plain.pre_tokenizer = pre_tokenizers.Metaspace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=plain)


def roberta():
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    return hf.RobertaTokenizer(vocab=number(tokens), merges=[])


def make_tagger(tokenizer, labels, forward, max_length=64):
    settings = {"inputs": ["input_ids"], "max_length": max_length, "truncation_side": "left", "pad_token_id": 0}
    stored = StoredTask("token-classification", "tiny", settings, store_tokenizer(tokenizer) | store_labels(labels))
    return Tagger(stored, {"forward": forward})


@pytest.mark.parametrize("max_length", [5, 64])
@pytest.mark.parametrize("make_tokenizer", [llama, sentencepiece, roberta])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("We went  to\nRome ", ["We", "went", "to", "Rome"]),
        ("a café été", ["a", "café", "été"]),
        ("in 東京", ["in", "東", "京"]),
        (" ", []),
        ("", []),
    ],
)
def test_each_word_gets_a_label_of_its_own(make_tokenizer, max_length, text, words):
    tagger = make_tagger(make_tokenizer(), ["B-X"], lambda ids: torch.zeros(*ids.shape, 1), max_length)
    found = tagger.run(text)
    assert [one["word"] for one in found] == [text[one["start"] : one["end"]] for one in found] == words


def test_an_entity_goes_on_across_windows_that_each_look_like_a_whole_text():
    calls = []

    def forward(ids):
        calls.append(ids[0].tolist())
        return torch.zeros(*ids.shape, 1)

    tokenizer, text = roberta(), "New York " * 200 + "City"
    [found] = make_tagger(tokenizer, ["I-LOC"], forward, 18).run(text)
    assert found["word"] == text and len(calls) <= len(text) / 8
    assert {(ids[0], ids[-1], len(ids)) for ids in calls} == {(tokenizer.cls_token_id, tokenizer.sep_token_id, 18)}


def test_each_token_gets_the_scores_of_its_own_place():
    tokenizer, text = roberta(), string.ascii_letters
    labels = [str(index) for index in range(len(tokenizer))]
    tagger = make_tagger(tokenizer, labels, lambda ids: torch.eye(len(labels))[ids], 9)
    encoding, scores = tagger.score_tokens(text)
    assert scores.argmax(-1).tolist()[1:-1] == encoding.ids[1:-1] == tokenizer.encode(text)[1:-1]


@pytest.mark.parametrize("room", [1, 2, 7, 510])
@pytest.mark.parametrize("count", [1, 7, 8, 510, 511, 2000])
def test_windows_label_each_token_once_and_away_from_their_edges(room, count):
    windows = plan_windows(count, room)
    assert [index for _, kept in windows for index in range(kept.start, kept.stop)] == list(range(count))
    margin = min(room // 4, 64)
    for window, kept in windows:
        assert kept.start == 0 or kept.start - window.start >= margin
        assert kept.stop == count or window.stop - kept.stop >= margin

"""How texts become tokens, which needs no lowering."""

import itertools
import warnings
from string import ascii_lowercase

import numpy as np
import pytest
import transformers as hf

from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.tasks.huggingface.inputs.text_input import store_tokenizer
from lowerkit.tasks.huggingface.positions import count_positions
from lowerkit.tasks.media.text import MOST_CHARACTERS, Tokenizer, read_text, split_texts
from lowerkit.tasks.stored import StoredTask


def wrap(tokenizer, max_length):
    settings = {"max_length": max_length, "truncation_side": tokenizer.truncation_side}
    return Tokenizer(StoredTask("text-classification", "tiny", settings, store_tokenizer(tokenizer)))


@pytest.mark.filterwarnings("ignore::lowerkit.LowerkitWarning")
@pytest.mark.parametrize("name", ["text_classifier", "embedder_with_a_head", "bart", "plain_language_model"])
@pytest.mark.parametrize("max_length", [10, 11])
def test_texts_and_pairs_are_cut_as_in_transformers(checkpoint, name, max_length):
    reference = hf.AutoTokenizer.from_pretrained(checkpoint(name))
    tokenizer, options = wrap(reference, max_length), {"truncation": True, "return_token_type_ids": True}
    for one, other in itertools.product([0, 2, 5, 9, 20], [None, 0, 3, 5, 9, 20, 25]):
        first, second = ascii_lowercase[:one], None if other is None else ascii_lowercase[::-1][:other]
        wanted = reference([first], None if second is None else [second], max_length=max_length, **options)
        got = tokenizer.encode(first, second)
        assert ([got.ids], [got.type_ids]) == (wanted["input_ids"], wanted["token_type_ids"]), (one, other)


def test_what_is_cut_off_a_pair_is_not_kept(checkpoint):
    tokenizer = wrap(hf.AutoTokenizer.from_pretrained(checkpoint("reranker")), 16)
    with pytest.warns(LowerkitWarning, match="a pair of texts has more than the 16 tokens"):
        encoding = tokenizer.encode("the cat " * 500, "a cat " * 500)
    assert len(encoding) == 16 and len(encoding.overflowing) < 8


def test_each_cut_is_told_of_at_the_callers_line(checkpoint):
    tokenizer = wrap(hf.AutoTokenizer.from_pretrained(checkpoint("reranker")), 8)
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(3):
            tokenizer.encode("the cat " * 9)
    assert [warning.filename for warning in caught] == [__file__] * 3


@pytest.mark.parametrize("splits", [False, True])
def test_a_special_token_in_a_text_is_read_as_the_tokenizer_says(checkpoint, splits):
    reference = hf.AutoTokenizer.from_pretrained(checkpoint("reranker"), split_special_tokens=splits)
    ids = wrap(reference, 32).encode("the [SEP] cat").ids
    assert ids == reference.encode("the [SEP] cat") and ids.count(reference.sep_token_id) == (1 if splits else 2)


def test_a_text_above_the_limit_is_refused():
    assert len(read_text("a" * MOST_CHARACTERS)) == MOST_CHARACTERS
    with pytest.raises(LowerkitError, match="too long: it has 1,000,001 characters"):
        read_text("a" * (MOST_CHARACTERS + 1))


def test_a_batch_may_come_in_any_collection():
    texts = ["a", "b"]
    for given in (texts, tuple(texts), iter(texts), np.array(texts), np.array(texts, object)):
        assert split_texts(given) == texts
    for given in ("ab", b"ab", {"text": "a"}, np.array("a"), np.zeros(2), None):
        assert split_texts(given) is None


def test_a_model_without_a_table_of_positions_has_no_limit():
    model = hf.XLNetModel(hf.XLNetConfig(vocab_size=8, d_model=8, n_layer=1, n_head=2, d_inner=8))
    assert count_positions(model) == float("inf")


def test_the_source_language_is_in_the_stored_tokenizer():
    vocabulary = {token: index for index, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", *ascii_lowercase])}
    languages = {"src_lang": "deu_Latn", "tgt_lang": "fra_Latn", "extra_special_tokens": ["deu_Latn", "fra_Latn"]}
    reference = hf.NllbTokenizer(vocab=vocabulary, merges=[], **languages)
    assert wrap(reference, 32).encode("abc").tokens[0] == "deu_Latn"


def test_a_tokenizer_that_its_file_does_not_describe_is_refused(checkpoint):
    class Reversing(hf.BertTokenizer):
        def __call__(self, text):
            return super().__call__(text[::-1])

    with pytest.raises(LowerkitError, match=r"Reversing splits .* otherwise than its tokenizer.json"):
        store_tokenizer(Reversing.from_pretrained(checkpoint("reranker")))
    random = hf.AutoTokenizer.from_pretrained(checkpoint("bart"))
    random.backend_tokenizer.model.dropout = 0.1
    with pytest.raises(LowerkitError, match="has a dropout"):
        store_tokenizer(random)

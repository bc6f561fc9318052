"""Marian's tokenizer, which transformers has only with SentencePiece, and its languages."""

import random

import pytest
import transformers as hf

import lowerkit
from bare_app import BareApp, as_tensor
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.tasks.huggingface.inputs.text_input import store_tokenizer
from lowerkit.tasks.media.text import Tokenizer, load_backend

TEXT = "The cat took the train."
# The tiny model seldom ends a text.
pytestmark = pytest.mark.filterwarnings("ignore:the text was cut short")


def translate(folder, text):
    tokenizer, model = hf.AutoTokenizer.from_pretrained(folder), hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    return tokenizer.decode(model.generate(**tokenizer(text, return_tensors="pt"))[0], skip_special_tokens=True)


def test_the_file_splits_and_joins_texts_as_marian_does(checkpoint):
    """Among the words are letters that only the target has, some that neither has, and a piece without an id."""
    library = hf.AutoTokenizer.from_pretrained(checkpoint("marian"))
    own, generator = Tokenizer(lowerkit.pretrained(checkpoint("marian")).stored), random.Random(0)
    words = [
        "the",
        " the",
        "train",
        "Anna",
        "dich",
        "ü",
        "ßß",
        "Zug",
        "東",
        " ",
        "  ",
        "\t",
        "ﬁ",
        "[",
        "-",
        ".",
        "</s>",
    ]
    texts = ["", ">>fra<< the sea", *("".join(generator.choices(words, k=6)) for _ in range(300))]
    for text in texts:
        ids = [one if one < len(library) else library.unk_token_id for one in own.encode(text).ids]
        assert ids == library(text)["input_ids"], text
    for ids in (generator.choices(range(len(library)), k=5) for _ in range(100)):
        assert own.decode(ids).strip() == library.decode(ids, skip_special_tokens=True)


def test_another_tokenizer_keeps_the_ids_behind_a_gap_in_its_vocabulary():
    tokenizer = hf.BertTokenizer(vocab={"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "[SEP]": 3, "[MASK]": 4, "hello": 90})
    assert load_backend(store_tokenizer(tokenizer)["tokenizer.json"]).encode("Hello").ids == [2, 90, 3]


def test_the_language_is_chosen_at_the_call_or_in_the_text(in_pytorch, checkpoint):
    run, wanted = (
        in_pytorch("marian"),
        [translate(checkpoint("marian"), f">>{code}<< {TEXT}") for code in ("deu", "fra")],
    )
    assert [run(TEXT, language="DEU"), run(f">>fra<< {TEXT}"), run(f">>fra<< {TEXT}", language="deu")] == [
        *wanted,
        wanted[0],
    ]
    with pytest.warns(LowerkitWarning, match="Give language="):
        assert run(TEXT) == translate(checkpoint("marian"), TEXT)
    with pytest.raises(LowerkitError, match="deu, fra"):
        run(TEXT, language="es")


@pytest.mark.long
def test_an_app_translates_with_marian(lowered):
    task = lowered("marian")
    app, wanted = BareApp(task.path), translate(task.folder, f">>fra<< {TEXT}")
    assert task.run(TEXT, language="fra") == app.write(TEXT, language="fra") == app.write(f">>fra<<{TEXT}") == wanted
    with pytest.raises(LowerkitError, match="give the option language"):
        lowerkit.load(task.path)["run"](as_tensor(TEXT), *app.defaults.values())

"""Compiled tokenizers on ExecuTorch's runtime, held against the library tokenizers."""

import json
import re
from functools import cache
from pydoc_data.topics import topics

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import lowerkit
from bare_app import as_tensor, as_text
from lowerkit import LowerkitError
from lowerkit import assembly as asm
from lowerkit.tasks.huggingface.inputs.text_input import describe_decoding, store_tokenizer
from lowerkit.tasks.media.text import load_backend, tidy_spaces
from lowerkit.tasks.stored import TOKENIZER
from lowerkit.tasks.tokenization import comparison, methods, utf8
from lowerkit.tasks.tokenization import pre_tokenizers as compiled_pre_tokenizers
from lowerkit.tasks.tokenization.detokenizer import CompiledDetokenizer
from lowerkit.tasks.tokenization.text import NotCompilable
from lowerkit.tasks.tokenization.tokenizer import CompiledTokenizer

CORPUS = [*topics["execmodel"].split("\n"), *comparison.AWKWARD_TEXTS[:-6] * 20]
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# These characters change, join or part others in some normalizer or pattern.
TRICKY = (
    "  \t\r\n''sStTlLdre019.,!?#<>|_▁Ġ\0\x04\xa0\u3000\u200bſİẞﬁ™©①é각東😀"
    "\u0301\u0323\u0328\u0345\u0307\u034f\u302e\U0001d165\u200d\ufe0f\u094d\u0915\u0958\u093f\u0600\u1100\u1161\u11a8"
    "\u0bc6\u0bbe\uff8a\uff9f"
)
BUILDERS = {}


def builder(function):
    return BUILDERS.setdefault(function.__name__, function)


def train_merges(pre_tokenizer, alphabet=(), first=()):
    """Return the vocabulary and the merges of a small BPE model."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=list(alphabet), show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = dict.fromkeys([*first, *model["vocab"]])
    return {
        "vocab": {token: number for number, token in enumerate(tokens)},
        "merges": list(map(tuple, model["merges"])),
    }


def train_on_bytes():
    splitting = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return train_merges(splitting, pre_tokenizers.ByteLevel.alphabet())


def train_with_byte_fallback():
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    return train_merges(pre_tokenizers.Metaspace(split=False), first=first)


def download(name):
    return hf.AutoTokenizer.from_pretrained(name).backend_tokenizer


@builder
def clip():
    untrained = hf.CLIPTokenizer().backend_tokenizer
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|startoftext|>", "<|endoftext|>"]
    settings = {"initial_alphabet": alphabet, "end_of_word_suffix": "</w>", "special_tokens": special}
    untrained.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=1200, show_progress=False, **settings))
    model = json.loads(untrained.to_str())["model"]
    trained = hf.CLIPTokenizer(model["vocab"], list(map(tuple, model["merges"]))).backend_tokenizer
    return Tokenizer.from_str(trained.to_str())  # transformers gives its own a `decode` in Python.


@builder
def bert():
    return download("distilbert/distilbert-base-uncased-finetuned-sst-2-english")


@builder
def t5():
    return download("google-t5/t5-small")


@builder
def roberta():
    return hf.RobertaTokenizer(**train_on_bytes(), add_prefix_space=True).backend_tokenizer


@builder
def qwen():
    tokenizer = hf.Qwen2Tokenizer(**train_on_bytes()).backend_tokenizer
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    assert type(tokenizer.normalizer) is normalizers.NFC
    return tokenizer


@builder
def llama_3():
    model = train_on_bytes()
    model["vocab"] |= {word: len(model["vocab"]) + number for number, word in enumerate(["sSt", "ĠdreL", "019"])}
    tokenizer = Tokenizer(models.BPE(**model, ignore_merges=True))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(LLAMA_3), "isolated"), to_bytes])
    tokenizer.add_special_tokens(["<|begin|>", "<|eot|>"])
    opening = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", len(model["vocab"]))])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), opening])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@builder
def gemma():
    tokenizer = hf.GemmaTokenizer(**train_with_byte_fallback()).backend_tokenizer
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n\n", "\n\n\n", "▁▁", "\t\t")])
    return tokenizer


@builder
def mistral():
    return hf.LlamaTokenizer(**train_with_byte_fallback()).backend_tokenizer


@builder
def older_llama():
    tokenizer = mistral()
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_tokens([AddedToken("<end>", rstrip=True, normalized=False), AddedToken("re", single_word=True)])
    return tokenizer


@builder
def albert():
    tokenizer = t5()
    steps = [normalizers.Replace("''", '"'), normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase()]
    rest = [tokenizer.normalizer, normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence([*steps, *rest]), pre_tokenizers.Metaspace()
    tokenizer.add_tokens([AddedToken("[M]", lstrip=True, normalized=False), AddedToken("Tl", lstrip=True, rstrip=True)])
    return tokenizer


@builder
def with_unknown_characters():
    tokenizer = Tokenizer(
        models.BPE(**train_merges(pre_tokenizers.Whitespace(), first=["?"]), unk_token="?", fuse_unk=True)
    )
    splitters = [pre_tokenizers.Whitespace(), pre_tokenizers.Digits(), pre_tokenizers.Punctuation("merged_with_next")]
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Sequence(splitters)
    return tokenizer


def load(tokenizer, tidies_spaces=False):
    tokenizer.no_truncation()
    routines = {
        "tokenize": methods.make_tokenize(CompiledTokenizer(tokenizer), 8192),
        "detokenize": methods.make_detokenize(CompiledDetokenizer(tokenizer, tidies_spaces=tidies_spaces), 8192),
    }
    return lowerkit.load(asm.write_program(routines))


@cache
def compiled(name):
    tokenizer = BUILDERS[name]()
    return tokenizer, load(tokenizer)


def texts_for(tokenizer, *others):
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    words = st.sampled_from([" the", "scope", "'ll", "sSt", " dreL", "019", *added[:4], *added[-4:]])
    return st.lists(st.one_of(words, *others), max_size=40).map(lambda parts: "".join(parts).rstrip("\0"))


ANY_CHARACTER = st.characters(codec="utf-8")


@pytest.mark.parametrize("name", BUILDERS)
@settings(max_examples=300)
@given(data=st.data())
def test_random_unicode_gives_the_librarys_ids(name, data):
    tokenizer, program = compiled(name)
    long_runs = st.builds(str.__mul__, st.text(TRICKY, min_size=1, max_size=2), st.integers(2, 25))
    text = data.draw(texts_for(tokenizer, st.text(TRICKY, max_size=6), st.text(ANY_CHARACTER, max_size=3), long_runs))
    assert program["tokenize"](as_tensor(text))[0].tolist() == tokenizer.encode(text).ids


@pytest.mark.parametrize("name", BUILDERS)
@settings(max_examples=100)
@given(data=st.data())
def test_the_offsets_are_the_librarys_in_bytes(name, data):
    tokenizer, program = compiled(name)
    text = data.draw(texts_for(tokenizer, st.text("  \n'sSt01.,#İé東😀각", max_size=6)))
    wanted = [[len(text[:place].encode()) for place in span] for span in tokenizer.encode(text).offsets]
    assert program["tokenize"](as_tensor(text))[1].tolist() == wanted


@pytest.mark.parametrize("name", BUILDERS)
@settings(max_examples=100)
@given(data=st.data())
def test_random_ids_give_the_librarys_text(name, data):
    tokenizer, program = compiled(name)
    any_id = st.one_of(st.integers(0, 300), st.integers(0, tokenizer.get_vocab_size() + 3)).map(lambda one: [one])
    spelled = st.text(TRICKY, max_size=4).map(lambda text: tokenizer.encode(text).ids)
    ids = [one for part in data.draw(st.lists(st.one_of(any_id, spelled), max_size=8)) for one in part]
    assert as_text(program["detokenize"](torch.tensor(ids, dtype=torch.int64))) == tokenizer.decode(ids).rstrip("\0")


@pytest.mark.parametrize("name", BUILDERS)
def test_long_words_are_split_as_the_library_splits_them(name):
    tokenizer, program = compiled(name)
    joined = re.sub(r"\W", "", topics["execmodel"])
    for text in (
        joined[:3000],
        " ".join(joined[:size] for size in range(60, 70)),
        "e" * 1001,
        "a" + "\u0301\u0323" * 500,
    ):
        assert program["tokenize"](as_tensor(text))[0].tolist() == tokenizer.encode(text).ids


@pytest.mark.parametrize(
    "name", [name if name in ("qwen", "t5") else pytest.param(name, marks=pytest.mark.long) for name in BUILDERS]
)
def test_the_comparison_of_a_lowering_passes(name):
    description = compiled(name)[0].to_str().encode()
    assert comparison.compile_tokenizer(description, splits_special_tokens=False).backend.get_vocab_size() > 1000
    assert comparison.compile_detokenizer(description, tidies_spaces=True).count > 1000


def test_ties_fall_as_in_transformers_after_the_tokenizer_has_been_stored():
    original = hf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    stored = load_backend(store_tokenizer(original)[TOKENIZER])
    tokenize = load(stored)["tokenize"]
    for text in (sign * count for sign in "-=.*" for count in range(1, 120)):
        assert tokenize(as_tensor(text))[0].tolist() == stored.encode(text).ids == original(text).input_ids


def test_the_comparison_finds_one_wrong_code_point(monkeypatch):
    spaces = compiled_pre_tokenizers.probing.find_spaces().copy()
    spaces[0x1ABC] = True
    monkeypatch.setattr(compiled_pre_tokenizers.probing, "find_spaces", lambda: spaces)
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    with pytest.raises(NotCompilable, match=r"would split '\\u1abc' otherwise"):
        comparison.compile_tokenizer(tokenizer.to_str().encode(), splits_special_tokens=False)


@cache
def split_by(pattern, behavior, inverts):
    """Return a tokenizer whose ids show where each word starts."""
    letters = "abAB 1\n'é"
    vocabulary = ["[UNK]", *letters, *(f"##{letter}" for letter in letters)]
    tokenizer = Tokenizer(models.WordPiece({token: number for number, token in enumerate(vocabulary)}))
    splitting = pre_tokenizers.Split(Regex(pattern), behavior, inverts)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("é", "isolated"), splitting])
    return tokenizer, load(tokenizer)


@pytest.mark.parametrize(
    ("pattern", "behavior", "inverts"),
    [
        *(("ab?| +", behavior, inverts) for behavior in ("removed", "contiguous") for inverts in (False, True)),
        *(("a|b1", f"merged_with_{side}", inverts) for side in ("next", "previous") for inverts in (False, True)),
        (r"a|ab|abA", "isolated", False),
        (r"(?:ab)+a|b{2,3}|1{2}|A{,2}B", "isolated", False),
        (r"a+?b|a.*?1|B??b", "isolated", False),
        (r"'(?i:[a]|bb)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+|\s++$|\s*[\r\n]|\s+(?!\S)|\s", "isolated", False),
        (r"a*+ab|[[:upper:]1]+(?=a)|[^a[b]]\x41", "isolated", False),
    ],
)
@settings(max_examples=60)
@given(text=st.text("aaabbAB  11\n'é", max_size=30))
def test_a_pattern_matches_as_in_the_library(pattern, behavior, inverts, text):
    tokenizer, program = split_by(pattern, behavior, inverts)
    assert program["tokenize"](as_tensor(text))[0].tolist() == tokenizer.encode(text).ids


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("pre_tokenizer", pre_tokenizers.UnicodeScripts(), "pre-tokenizer UnicodeScripts"),
        *(
            ("pre_tokenizer", pre_tokenizers.Split(Regex(pattern), "isolated"), "pattern")
            for pattern in (r"(a)\1", "(?<=a)b", r"\bx", "^a", "a*", "(?!ab)a", "(?i:ss)", "(?>a|ab)c")
        ),
        ("model", models.WordLevel({"a": 0}, "a"), "model WordLevel"),
        ("model", models.BPE({"a": 0}, [], continuing_subword_prefix="##"), "continuing_subword_prefix"),
        ("model", models.BPE({"a": 0}, [], byte_fallback=True), "no token for some bytes"),
        ("decoder", decoders.CTC(), "decoder CTC"),
    ],
)
def test_what_cannot_be_exact_is_refused(part, value, message):
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    setattr(tokenizer, part, value)
    with pytest.raises(NotCompilable, match=message):
        load(tokenizer)


@cache
def echo():
    text = methods.make_text_parameter("text", 64)
    return lowerkit.load(asm.write_program({"forward": asm.Routine(lambda x: utf8.write(utf8.read(x)), [text])}))


@settings(max_examples=500)
@given(
    st.lists(
        st.sampled_from(b"a\0\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xdf\xe0\xe1\xed\xef\xf0\xf1\xf4\xf5\xff"), max_size=9
    )
)
def test_malformed_bytes_become_replacement_characters(data):
    assert as_text(echo()(as_tensor(bytes(data)))) == bytes(data).rstrip(b"\0").decode(errors="replace")


def test_spaces_are_tidied_as_in_transformers():
    tokenizer = BUILDERS["qwen"]()
    text = "I ' m sure , they do n't . ' ' ' It 's  ! 've"
    got = as_text(load(tokenizer, tidies_spaces=True)["detokenize"](torch.tensor(tokenizer.encode(text).ids)))
    assert got == hf.PreTrainedTokenizerBase.clean_up_tokenization(None, text) == tidy_spaces(text) != text


@pytest.mark.parametrize("cleans_up", [False, True])
def test_word_pieces_are_tidied_only_if_transformers_does_it(cleans_up):
    vocabulary = {token: number for number, token in enumerate(["[UNK]", "yes", "it", "s", "so", *"',."])}
    original = hf.BertTokenizer(vocab=vocabulary, clean_up_tokenization_spaces=cleans_up)
    detokenize = load(original.backend_tokenizer, describe_decoding(original)["tidy_spaces"])["detokenize"]
    ids = original("it's so, yes.").input_ids
    assert as_text(detokenize(torch.tensor(ids))) == original.decode(ids, skip_special_tokens=True)


def test_what_is_past_a_limit_is_refused():
    program = compiled("t5")[1]
    assert len(program["tokenize"](torch.zeros(0, dtype=torch.uint8))[0]) == 1
    with pytest.raises(LowerkitError, match="text_bytes <= 8192"):
        program["tokenize"](as_tensor("a" * 8193))
    with pytest.raises(LowerkitError, match="grows too long while it is normalized"):
        program["tokenize"](as_tensor("\ufdfa" * 2000))
    with pytest.raises(LowerkitError, match="an id is negative"):
        program["detokenize"](torch.tensor([5, -1]))

"""A checkpoint's settings of generation, held against transformers. The methods run in PyTorch, without lowering."""

import json
import string
from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models

import checkpoints
import lowerkit
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.tasks.generation.decoding import Decoder
from lowerkit.tasks.generation.sampling import Sampler
from lowerkit.tasks.generation.settings import SETTINGS, choose_settings
from lowerkit.tasks.generation.token_rules import TokenRules
from lowerkit.tasks.handler import make_handler
from lowerkit.tasks.huggingface import generation_config
from lowerkit.tasks.huggingface.generation_config import take_settings
from lowerkit.tasks.media import text
from lowerkit.tasks.pipeline import Pipeline
from lowerkit.tasks.stored import GENERATION_CONFIG, StoredTask


def in_pytorch(task, stored=None):
    methods = {name: torch.no_grad()(one.module) for name, one in task.methods.items() if hasattr(one, "module")}
    return Pipeline(make_handler(stored or task.stored, methods))


@pytest.fixture(scope="module")
def configured(checkpoint):
    """Return a function that gives a pipeline and transformers' `generate`, both with these settings."""
    tasks = {name: lowerkit.pretrained(checkpoint(name)) for name in ("chat_model", "bart")}

    def configure(name, **settings):
        task, config = tasks[name], hf.GenerationConfig.from_pretrained(checkpoint(name)).to_dict() | settings
        config.pop("_from_model_config")
        stored = json.dumps(take_settings(hf.GenerationConfig(**config))).encode()

        def generate(prompt, **options):
            inputs = task._tokenizer(prompt, return_tensors="pt")
            chosen = hf.GenerationConfig(**config | options)
            [ids] = task._model.generate(**inputs, generation_config=chosen, tokenizer=task._tokenizer)
            start = 0 if name == "bart" else inputs.input_ids.shape[1]
            return task._tokenizer.decode(ids[start:], skip_special_tokens=True)

        files = {**task.stored.files, GENERATION_CONFIG: stored}
        return in_pytorch(task, replace(task.stored, files=files)), generate

    return configure


def test_each_field_of_transformers_is_followed_needless_or_refused():
    kinds = [SETTINGS, generation_config._NEEDLESS, generation_config._REFUSED, generation_config._PASSED_OVER]
    fields = [name for name in vars(hf.GenerationConfig()) if not name.startswith("_")]
    assert sorted(name for kind in kinds for name in kind) == sorted(fields)


@pytest.mark.parametrize(
    "settings",
    [
        {"guidance_scale": 2.0},
        {"penalty_alpha": 0.6},
        {"num_beam_groups": 2},
        {"num_return_sequences": 2, "do_sample": True},
        {"token_healing": True},
        {"watermarking_config": {"bias": 2.0}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(settings):
    with pytest.raises(LowerkitError, match=f"take {next(iter(settings))} out of generation_config.json"):
        take_settings(hf.GenerationConfig(**settings))


def test_a_setting_that_is_off_passes_and_one_that_nothing_reads_is_told_of():
    config = hf.GenerationConfig(guidance_scale=1.0, num_return_sequences=1, use_cache=True, presence_penalty=1.5)
    with pytest.warns(LowerkitWarning, match="presence_penalty, which neither transformers nor lowerkit reads"):
        assert take_settings(config) == {"max_new_tokens": 256, "top_k": 50}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("chat_model", {"sequence_bias": [[[40], 3.0], [[40, 41], 9.0]]}),
        ("chat_model", {"encoder_repetition_penalty": 4.0}),
        ("chat_model", {"exponential_decay_length_penalty": [3, 1.9]}),
        ("chat_model", {"sequence_bias": [[[257], 99.0]], "min_length": 12, "min_new_tokens": 3}),
        ("chat_model", {"sequence_bias": [[[40], 99.0]], "stop_strings": ["eII"]}),
        ("bart", {"num_beams": 1, "sequence_bias": [[[40], 99.0]], "begin_suppress_tokens": [40]}),
    ],
    ids=lambda value: list(value)[-1] if isinstance(value, dict) else "",
)
def test_a_checkpoints_setting_gives_the_text_of_transformers(configured, name, settings):
    (run, generate), (plain, _) = configured(name, **settings), configured(name)
    assert run("Once", max_new_tokens=12) == generate("Once", max_new_tokens=12) != plain("Once", max_new_tokens=12)


@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize("length_penalty", [0.0, 2.0])
def test_beams_end_as_those_of_transformers_do(configured, early_stopping, length_penalty):
    settings = {"early_stopping": early_stopping, "length_penalty": length_penalty, "min_length": 4, "num_beams": 3}
    run, generate = configured("bart", **settings, sequence_bias=[[[257], 2.5]])
    assert run("A cat.", max_new_tokens=14) == generate("A cat.", max_new_tokens=14)


def test_the_reason_is_the_end_token_or_the_stop_string(configured):
    ending, _ = configured("chat_model", sequence_bias=[[[257], 99.0]])
    assert ending("Once").finish_reason == "end_token"
    assert ending("Once", skip_special_tokens=False) == "</s>"
    repeating, _ = configured("chat_model", sequence_bias=[[[40], 99.0]])
    answer = repeating("Stop at I", stop_strings=["Stop", "III"])
    assert (answer, answer.finish_reason) == ("II", "stop_string")


def test_the_checkpoints_length_counts_the_prompt_and_its_cut_is_told_of(configured):
    run, generate = configured("chat_model", max_length=12)
    with pytest.warns(LowerkitWarning, match="cut short, at the default max_length of 12 tokens"):
        assert run("Once") == generate("Once")
    with pytest.raises(LowerkitError, match=r"max_length allows 12 with the answer. Give max_new_tokens"):
        run("Once upon a time")
    assert run("Once upon a time", max_new_tokens=9) == generate("Once upon a time", max_new_tokens=9)


def test_a_checkpoint_that_asks_for_sampling_gets_it_unless_the_call_says_otherwise(configured):
    run, generate = configured("chat_model", do_sample=True, temperature=2.0, max_new_tokens=None)
    greedy, short = generate("Once", do_sample=False, temperature=None, max_new_tokens=8), {"max_new_tokens": 8}
    assert len({greedy, run("Once", seed=1, **short), run("Once", seed=2, **short)}) == 3
    assert {run("Once", **short, **one) for one in ({"do_sample": False}, {"temperature": 0}, {"top_k": 1})} == {greedy}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5, "top_k": 0},
        {"top_k": 5},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"top_h": 0.5},
        {"typical_p": 0.3},
        {"epsilon_cutoff": 0.02},
        {"epsilon_cutoff": 0.9},
        {"eta_cutoff": 0.1},
        {"temperature": 1.7, "top_h": 0.9, "top_k": 40, "top_p": 0.9, "min_p": 0.05, "typical_p": 0.8},
    ],
    ids=str,
)
def test_a_token_is_as_likely_as_in_transformers(checkpoint, settings):
    model = hf.AutoModelForCausalLM.from_pretrained(checkpoint("plain_language_model"))
    returned = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    wanted = model.generate(torch.tensor([[3, 4]]), do_sample=True, max_new_tokens=1, **settings, **returned)
    _, sampler = choose_settings(take_settings(hf.GenerationConfig(do_sample=True, **settings)), {})
    torch.testing.assert_close(sampler.weigh(wanted.logits[0][0]).float(), wanted.scores[0][0].softmax(-1))


def test_a_file_of_an_earlier_release_is_greedy_and_samples_from_all_tokens():
    stored, scores = {"max_new_tokens": 256}, torch.linspace(0, 1, 100)
    assert choose_settings(stored, {"seed": 0})[1].pick(scores) == 99
    assert choose_settings(stored, {"temperature": 1})[1].weigh(scores).all()


def test_tokens_are_drawn_by_their_shares():
    sampler = Sampler(0.5, seed=0)
    counts = Counter(sampler.pick(torch.tensor([0.1, 0.6, 0.3]).log()) for _ in range(3000))
    assert [counts[token] / 3000 for token in range(3)] == pytest.approx([1 / 46, 36 / 46, 9 / 46], abs=0.03)


@pytest.mark.parametrize("scores", [[1, torch.nan], [-torch.inf, -torch.inf]])
def test_scores_that_name_no_token_are_refused(scores):
    with pytest.raises(LowerkitError, match="no token can be picked"):
        Sampler().pick(torch.tensor(scores))


@pytest.mark.parametrize(
    ("config", "processor"),
    [
        ({"repetition_penalty": 1.5}, hf.RepetitionPenaltyLogitsProcessor(1.5)),
        ({"no_repeat_ngram_size": 1}, hf.NoRepeatNGramLogitsProcessor(1)),
        ({"no_repeat_ngram_size": 3}, hf.NoRepeatNGramLogitsProcessor(3)),
        ({"encoder_no_repeat_ngram_size": 2}, hf.EncoderNoRepeatNGramLogitsProcessor(2, torch.tensor([[2, 5, 1, 6]]))),
        ({"bad_words_ids": [[0], [4], [1, 2, 6]]}, hf.NoBadWordsLogitsProcessor([[0], [4], [1, 2, 6]], 0)),
        ({"min_length": 4}, hf.MinLengthLogitsProcessor(4, 0)),
        ({"min_new_tokens": 2}, hf.MinNewTokensLengthLogitsProcessor(1, 2, 0)),
        ({"forced_bos_token_id": 3}, hf.ForcedBOSTokenLogitsProcessor(3)),
        ({"forced_eos_token_id": 0}, hf.ForcedEOSTokenLogitsProcessor(7, 0)),
        ({"suppress_tokens": [2, 99]}, hf.SuppressTokensLogitsProcessor([2, 99])),
        ({"begin_suppress_tokens": [2]}, hf.SuppressTokensAtBeginLogitsProcessor([2], 1)),
        ({"renormalize_logits": True}, hf.LogitNormalization()),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_rule_gives_the_scores_of_transformers(config, processor):
    rules, tokens = TokenRules({"eos_token_id": 0, **config}, 1, 7, source=[2, 5, 1, 6]), [3, 1, 2, 3, 1, 2]
    for length in range(1, 7):
        logits = torch.randn(8, generator=torch.Generator().manual_seed(length))
        wanted = processor(torch.tensor([tokens[:length]]), logits[None].clone())[0]
        assert torch.equal(rules.apply(logits, tokens[:length]), wanted)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"cache_can_go_back": True}, [0, 3, 2, 2, 1, 0]),
        ({"cache_can_go_back": True, "longest_step_back": 2}, [0, 3, 2, 2, 0, 0]),
        ({}, [0, 3, 0, 0, 0, 0]),
    ],
    ids=str,
)
def test_a_call_goes_back_only_in_a_cache_that_can(settings, wanted):
    stored = StoredTask("", "", {"cache_length": 9, "max_tokens_per_call": 9, **settings}, {GENERATION_CONFIG: b"{}"})
    decoder = Decoder(stored, {"forward": lambda _ids, positions: positions[None, :1]}, "forward", None)
    texts = [[1, 2, 3], [1, 2, 3, 4], [1, 2, 5, 6], [1, 2, 5], [1, 8], [7, 2]]
    assert [int(decoder.predict(tokens)) for tokens in texts] == wanted


@pytest.mark.parametrize(("capacity", "per_call", "chunk"), [(1024, 1024, 256), (4096, 256, 256), (1024, 64, 64)])
def test_a_prompt_is_read_in_chunks(capacity, per_call, chunk):
    settings, calls = {"cache_length": capacity, "max_tokens_per_call": per_call}, []
    methods = {"forward": lambda ids, positions: calls.append(positions.tolist()) or ids}
    Decoder(StoredTask("", "", settings, {GENERATION_CONFIG: b"{}"}), methods, "forward", None).predict([7] * 600)
    assert calls == [part.tolist() for part in torch.arange(600).split(chunk)]


def test_a_prefix_in_the_models_configuration_goes_before_each_text(tmp_path):
    folder = checkpoints.save("plain_language_model", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"prefix": "Story: "}))
    options = {"max_new_tokens": 6, "do_sample": False}
    [wanted] = hf.pipeline("text-generation", folder)("Once", **options, return_full_text=False)
    assert in_pytorch(lowerkit.pretrained(folder))("Once", **options) == wanted["generated_text"]


def save_translator(folder, kind, **languages):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    if kind == "nllb":
        vocabulary, codes = {token: number for number, token in enumerate(tokens)}, ["en_XX", "fr_XX", "de_DE"]
        tokenizer = hf.NllbTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=codes, **languages)
    else:
        make = hf.MBartTokenizer if kind == "mbart" else hf.MBart50Tokenizer
        tokenizer = make(vocab=[(token, -1.0) for token in tokens], **languages)
    torch.manual_seed(0)
    config = hf.MBartConfig(vocab_size=len(tokenizer), max_position_embeddings=32, init_std=0.4, **checkpoints.LAYERS)
    model = hf.MBartForConditionalGeneration(config).eval()
    model.generation_config.update(no_repeat_ngram_size=1, decoder_start_token_id=None if kind == "mbart" else 2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize(
    ("kind", "setting"),
    [("nllb", "forced_bos_token_id"), ("mbart50", "forced_bos_token_id"), ("mbart", "decoder_start_token_id")],
)
def test_a_translator_takes_its_languages_from_the_tokenizer_or_the_call(tmp_path, kind, setting):
    model, tokenizer = save_translator(tmp_path, kind, src_lang="en_XX", tgt_lang="fr_XX")
    run, options = in_pytorch(lowerkit.pretrained(tmp_path)), {"max_new_tokens": 8}

    def translate(source, target):
        tokenizer.src_lang, first = source, {setting: tokenizer.convert_tokens_to_ids(target)}
        return tokenizer.decode(model.generate(**tokenizer("a cat", return_tensors="pt"), **options, **first)[0][1:])

    options_and_languages = [
        ({}, ("en_XX", "fr_XX")),
        ({"language": "DE-de"}, ("en_XX", "de_DE")),
        ({"source_language": "de_DE"}, ("de_DE", "fr_XX")),
    ]
    texts = [run("a cat", **options, **more, skip_special_tokens=False) for more, _ in options_and_languages]
    assert texts == [translate(*languages) for _, languages in options_and_languages] and len(set(texts)) == 3
    with pytest.raises(LowerkitError, match=r"no language 'Klingon'. The choices: .*fr_XX"):
        run("a cat", language="Klingon")


def test_a_translator_that_is_told_no_language_says_so(tmp_path):
    save_translator(tmp_path, "nllb", src_lang="en_XX")
    with pytest.warns(LowerkitWarning, match=r"names no language to write.* Give language="):
        in_pytorch(lowerkit.pretrained(tmp_path))("a cat", max_new_tokens=2)


def make_tokenizer(tokens, *, tidies=False):
    """Return a tokenizer that decodes as Llama's does, and the ids of these tokens."""
    vocabulary = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    plain, steps = Tokenizer(models.BPE(vocabulary, [])), [decoders.ByteFallback(), decoders.Fuse()]
    plain.decoder = decoders.Sequence([decoders.Replace("▁", " "), *steps, decoders.Strip(left=1)])
    plain.add_special_tokens(["<s>"])
    stored = StoredTask("", "", {"tidy_spaces": tidies}, {"tokenizer.json": plain.to_str().encode()})
    return text.Tokenizer(stored), [vocabulary[token] for token in tokens]


@pytest.mark.parametrize(
    ("tokens", "tidies", "wanted"),
    [
        (["▁a", "<0xE6>", "<0x9D>", "<0xB1>", "<s>", "▁b", "<0xE6>"], False, ["a", "東", " b", "\ufffd"]),
        (["We", "▁do", "▁n", "'t", "▁", ".", "▁Can", "▁you", "▁", "?"], True, ["We don't", ". Can", " you", "?"]),
    ],
)
def test_a_piece_is_held_back_until_no_token_can_change_it(tokens, tidies, wanted):
    tokenizer, ids = make_tokenizer(tokens, tidies=tidies)
    assert list(tokenizer.decode_in_pieces(ids)) == wanted


def test_the_pieces_of_any_tokens_make_the_whole_text():
    tokenizer, ids = make_tokenizer(["▁", "▁n", "'", "t", "▁'", "re", ".", "▁a", "<s>"], tidies=True)
    for row in torch.randint(len(ids), (500, 12), generator=torch.Generator().manual_seed(0)).tolist():
        assert "".join(tokenizer.decode_in_pieces(row)) == tokenizer.decode(row)


def test_a_continuation_keeps_the_space_before_its_first_word():
    tokenizer, (word, special, other) = make_tokenizer(["▁the", "<s>", "▁cat"])
    starts = [[], [special], [word], [word, special]]
    assert ["".join(tokenizer.decode_in_pieces([other], start)) for start in starts] == ["cat", "cat", " cat", " cat"]


def test_a_late_token_is_decoded_with_no_more_others_than_an_early_one():
    tokenizer, ids = make_tokenizer(["▁the", "▁cat", "."] * 300, tidies=True)
    backend, lengths = tokenizer.backend, []

    class Counting:
        def decode(self, some, skips):
            lengths.append(len(some))
            return backend.decode(some, skips)

    tokenizer.backend = Counting()
    assert "".join(tokenizer.decode_in_pieces(ids)) == backend.decode(ids) and max(lengths) == 2

"""The tasks that write text."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models

import lowerkit
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.cli.extraction import extract_files
from lowerkit.pipelines import text
from lowerkit.pipelines.chat import ChatTemplate
from lowerkit.pipelines.decoding import Sampler
from lowerkit.pipelines.token_rules import TokenRules
from lowerkit.pte.stored_task import StoredTask

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


def generate(folder, given, **options):
    tokenizer, config = hf.AutoTokenizer.from_pretrained(folder), hf.AutoConfig.from_pretrained(folder)
    model = (hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM).from_pretrained(folder)
    if isinstance(given, str):
        ids = tokenizer(given, return_tensors="pt").input_ids
    else:
        ids = tokenizer.apply_chat_template(given, add_generation_prompt=True, return_tensors="pt").input_ids
    written = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, num_beams=1, use_cache=False, **options
    )[0]
    return tokenizer.decode(written[0 if config.is_encoder_decoder else ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("chat_model", CHAT),
        ("chat_model", "Once"),
        ("plain_language_model", "Once"),
        ("t5", "A cat."),
        ("t5", ""),
        ("bart", "A cat."),
    ],
)
def test_the_text_is_that_of_transformers_whole_or_in_pieces(lowered, name, given):
    model = lowered(name)
    wanted = generate(model.folder, given, max_new_tokens=20)
    assert model.run(given, max_new_tokens=20) == wanted != ""
    assert "".join(model.run.stream(given, max_new_tokens=20)) == wanted


@pytest.mark.parametrize(("name", "capacity"), [("plain_language_model", 32), ("t5", 80)])
def test_a_full_cache_ends_the_text(lowered, name, capacity):
    model = lowered(name)
    assert model.run("Once", max_new_tokens=1000) == generate(model.folder, "Once", max_length=capacity)


@pytest.mark.parametrize("name", ["chat_model", "bart"])
def test_two_texts_may_be_written_by_turns(lowered, name):
    run = lowered(name).run
    wanted, got = [run(given, max_new_tokens=20) for given in ("One", "Two")], ["", ""]
    streams = dict(enumerate(run.stream(given, max_new_tokens=20) for given in ("One", "Two")))
    while streams:
        for number, stream in list(streams.items()):
            if (piece := next(stream, None)) is None:
                del streams[number]
            got[number] += piece or ""
    assert got == wanted


def test_only_the_first_call_of_a_text_computes_the_keys_of_the_cross_attention(lowered):
    runner, ids = lowerkit.load(lowered("bart").path), torch.tensor([[5]])
    encoded = runner["encoder"](torch.tensor([[1, 2, 3]]))
    decode = lambda source, position: runner["text_decoder"](ids, source, torch.tensor([position]))
    first, second = decode(encoded, 0), decode(encoded, 1)
    assert torch.equal(decode(torch.zeros_like(encoded), 1), second)
    assert not torch.allclose(decode(torch.zeros_like(encoded), 0), first)
    assert {op["backend"] for op in lowered("bart").facts["ops"] if op["module"].endswith("encoder_attn.k_proj")} == {
        "xnnpack"
    }


def test_a_long_prompt_keeps_its_end_and_an_empty_one_starts_a_text(lowered):
    model, long = lowered("plain_language_model"), "abcdefghij" * 9
    with pytest.warns(LowerkitWarning, match="the prompt has more than the 31 tokens .* only its end"):
        assert model.run(long, max_new_tokens=4) == generate(model.folder, long[-28:], max_new_tokens=4)
    assert model.run("", max_new_tokens=4) == generate(model.folder, "<s>", max_new_tokens=4)
    assert model.run("a", max_new_tokens=0) == ""


def test_a_long_conversation_loses_its_oldest_turns(lowered):
    model = lowered("chat_model")
    old = [{"role": "user", "content": "x" * 40}, {"role": "assistant", "content": "y" * 40}]
    with pytest.warns(LowerkitWarning, match="oldest turns were left out"):
        assert model.run([CHAT[0], *old, CHAT[1]], max_new_tokens=8) == generate(model.folder, CHAT, max_new_tokens=8)


def test_messages_may_come_as_chat_services_take_them(lowered):
    run, plain = lowered("chat_model").run, {"role": "user", "content": "Why?"}
    parts = {"role": "User", "content": [{"type": "text", "text": "Wh"}, {"type": "text", "text": "y?"}]}
    assert run((parts,), max_new_tokens=8) == run(plain, max_new_tokens=8) == run([plain], max_new_tokens=8)


def test_a_seed_fixes_a_sampled_text_and_leaves_torchs_own_numbers_alone(lowered):
    run, state = lowered("chat_model").run, torch.get_rng_state()
    first, again, other = (run("Once", temperature=0.9, seed=seed, max_new_tokens=20) for seed in (1, 1, 2))
    assert first == again != other and torch.equal(state, torch.get_rng_state())
    assert (
        run("Once", top_p=0, max_new_tokens=20)
        == run("Once", temperature=0, max_new_tokens=20)
        == run("Once", max_new_tokens=20)
    )


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"temperature": 1}, [0.1, 0.6, 0.3]),
        ({"temperature": 0.5}, [1 / 46, 36 / 46, 9 / 46]),
        ({"top_p": 0.7}, [0, 2 / 3, 1 / 3]),
    ],
)
def test_tokens_are_drawn_by_their_shares(options, wanted):
    sampler = Sampler(**options, seed=0)
    counts = Counter(sampler.pick(torch.tensor([0.1, 0.6, 0.3]).log()) for _ in range(3000))
    assert [counts[token] / 3000 for token in range(3)] == pytest.approx(wanted, abs=0.03)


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
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_setting_of_generation_means_what_it_does_in_transformers(config, processor):
    rules, tokens = TokenRules({"eos_token_id": 0, **config}, 1, 7, source=[2, 5, 1, 6]), [3, 1, 2, 3, 1, 2]
    for length in range(1, 7):
        logits = torch.randn(8)
        wanted = processor(torch.tensor([tokens[:length]]), logits[None].clone())[0]
        assert torch.equal(rules.apply(logits, tokens[:length]), wanted)


@pytest.mark.parametrize(
    ("tokens", "tidies", "wanted"),
    [
        (["a", "<0xE6>", "<0x9D>", "<0xB1>", "▁b"], False, ["a", "東", " b"]),
        (["I", "▁do", "▁n", "'t", "▁", ".", "▁Do", "▁you", "▁", "?"], True, ["I", " do", "n't.", " Do", " you?"]),
    ],
)
def test_a_piece_is_held_back_until_no_token_can_change_it(tokens, tidies, wanted):
    vocabulary = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    plain = Tokenizer(models.BPE(vocabulary, []))
    plain.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    stored = StoredTask("", "", {"tidy_spaces": tidies}, {"tokenizer.json": plain.to_str().encode()})
    assert list(text.Tokenizer(stored).decode_in_pieces(map(vocabulary.get, tokens))) == wanted


def render(template, content="Hi"):
    stored = StoredTask("", "", {}, {"tokenizer_config.json": b'{"eos_token": "</s>"}'})
    stored = replace(stored, files={**stored.files, "chat_template.jinja": template.encode()})
    return ChatTemplate(stored).render([{"role": "user", "content": content}])


def test_a_template_has_what_transformers_gives_it_and_a_message_stays_text():
    template = (
        "{% for m in messages %}\n  {% generation %}{{ m.content | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    )
    assert render(template + "{{ eos_token }}", "<é> {{ 1 + 1 }}") == '"<é> {{ 1 + 1 }}"</s>'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ raise_exception.__globals__.keys() }}", "SecurityError"),
        ("{{ messages.clear() }}", "SecurityError"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "TemplateSyntaxError"),
    ],
)
def test_a_template_runs_in_the_sandbox(template, message):
    with pytest.raises(LowerkitError, match=f"chat template fails.*{message}"):
        render(template)


@pytest.mark.parametrize(
    ("name", "given", "options", "message"),
    [
        ("plain_language_model", CHAT, {}, "has no chat template, so it takes a text"),
        ("chat_model", ["a", "b"], {}, "a stream is of one input"),
        ("chat_model", [], {}, "list of messages is empty"),
        ("chat_model", [{"text": "a"}], {}, 'needs a "role" and a "content"'),
        ("chat_model", "a", {"temperature": -1}, "temperature must be a number of at least 0"),
        ("chat_model", "a", {"top_p": float("nan")}, "top_p must be a number from 0 to 1"),
        ("chat_model", "a", {"max_new_tokens": 1.5}, "max_new_tokens must be a whole number"),
        ("chat_model", "a", {"top_k": 3}, "Its options: max_new_tokens, temperature, top_p, seed"),
    ],
)
def test_a_wrong_call_is_refused_before_any_piece_is_asked_for(lowered, name, given, options, message):
    with pytest.raises(LowerkitError, match=message):
        lowered(name).run.stream(given, **options)


RUNNER = """
import sys
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
pieces = []
config = GenerationConfig(echo=False, max_new_tokens=12, temperature=0.0)
TextLLMRunner(sys.argv[1], sys.argv[2]).generate("The capital of France is", config, pieces.append)
open(sys.argv[3], "w").write("".join(pieces))
"""


@pytest.mark.long
def test_executorchs_runner_writes_the_same_text_with_the_extracted_tokenizer(tmp_path):
    task = lowerkit.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", max_length=64)
    lowerkit.lower(task, verify=False).save(path := tmp_path / "model.pte")
    extract_files(path, tmp_path / "files", overwrites=False)
    command = [sys.executable, "-c", RUNNER, path, tmp_path / "files/tokenizer.json", tmp_path / "text"]
    subprocess.run(command, check=True, capture_output=True)
    wanted = lowerkit.pipeline(path)("The capital of France is", max_new_tokens=12)
    assert "Paris" in wanted and (tmp_path / "text").read_text() == wanted

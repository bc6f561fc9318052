"""The tasks that write text."""

import copy
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import transformers as hf

import lowerkit
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.cli.extraction import extract_files

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


def generate(folder, given, **options):
    tokenizer, config = hf.AutoTokenizer.from_pretrained(folder), hf.AutoConfig.from_pretrained(folder)
    model = (hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM).from_pretrained(folder)
    if isinstance(given, str):
        ids = tokenizer(given, return_tensors="pt").input_ids
    else:
        ids = tokenizer.apply_chat_template(given, add_generation_prompt=True, return_tensors="pt").input_ids
    written = model.generate(ids, attention_mask=torch.ones_like(ids), use_cache=False, **options)[0]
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
def test_a_full_cache_ends_the_text_and_each_call_is_told(lowered, name, capacity):
    model = lowered(name)
    with warnings.catch_warnings(record=True, action="default") as caught:
        texts = [model.run("Once", max_new_tokens=1000) for _ in range(2)]
    assert texts == [generate(model.folder, "Once", max_length=capacity)] * 2
    assert [f"cache of {capacity} tokens is full" in str(one.message) for one in caught] == [True, True]
    assert texts[0].finish_reason == "cache_full"


def test_a_text_and_a_stream_say_why_they_ended(lowered):
    run = lowered("chat_model").run
    text, pieces = run(CHAT, max_new_tokens=3), run.stream(CHAT, max_new_tokens=3)
    assert pieces.finish_reason is None and "".join(pieces) == text and not list(pieces)
    copies = [copy.deepcopy(text), pickle.loads(pickle.dumps(text))]
    assert {one.finish_reason for one in (text, pieces, *copies)} == {"length"}
    with pytest.warns(LowerkitWarning, match="cut short, after the 0 seconds of max_time"):
        assert run(CHAT, max_time=0).finish_reason == "time"
    # BART's last token is an end token by force.
    assert lowered("bart").run("A cat.", max_new_tokens=5).finish_reason == "length"


def test_beams_give_the_text_of_transformers_on_a_language_models_cache(lowered):
    model, options = lowered("chat_model"), {"max_new_tokens": 12, "num_beams": 3}
    greedy = model.run(CHAT, max_new_tokens=12)
    assert model.run(CHAT, **options) == generate(model.folder, CHAT, **options) != greedy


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


@pytest.mark.parametrize(("max_new_tokens", "turns"), [(8, 4), (30, 3), (60, 1), (1000, 2)])
def test_old_turns_make_room_for_the_answer_unless_it_cannot_fit_anyway(lowered, max_new_tokens, turns):
    model, turn = (
        lowered("chat_model"),
        [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi you"}],
    )
    chat = [CHAT[0], *turn * 3, CHAT[1]]  # This has 82 tokens, and each old turn has 19.
    kept = [CHAT[0], *turn * (turns - 1), CHAT[1]]
    with warnings.catch_warnings(record=True, action="always") as caught:
        text = model.run(chat, max_new_tokens=max_new_tokens)
    assert text == generate(model.folder, kept, max_new_tokens=min(max_new_tokens, 96 - 25 - 19 * (turns - 1)))
    assert any(f"left out: {4 - turns} of 4" in str(one.message) for one in caught) == (turns < 4)


def test_a_message_that_fills_the_cache_loses_its_start_and_the_systems_message_stays(lowered):
    model, long = lowered("chat_model"), "abcdefghij" * 20
    with pytest.warns(LowerkitWarning, match="only its end was read"):
        text = model.run([CHAT[0], {"role": "user", "content": long}], max_new_tokens=8)
    assert text == generate(model.folder, [CHAT[0], {"role": "user", "content": long[-67:]}], max_new_tokens=8)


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
    ("name", "given", "options", "message"),
    [
        ("plain_language_model", CHAT, {}, "has no chat template, so it takes a text"),
        ("chat_model", ["a", "b"], {}, "a stream is of one input"),
        ("chat_model", [], {}, "list of messages is empty"),
        ("chat_model", [{"text": "a"}], {}, 'needs a "role" and a "content"'),
        ("chat_model", "a", {"temperature": -1}, "temperature must be a number of at least 0"),
        ("chat_model", "a", {"top_p": float("nan")}, "top_p must be a number from 0 to 1"),
        ("chat_model", "a", {"max_new_tokens": 1.5}, "max_new_tokens must be a whole number"),
        ("chat_model", "a", {"topk": 3}, "has no option topk. Its options: max_new_tokens, .*top_k"),
        ("chat_model", CHAT, {"tools": [{"name": "f"}]}, "no option tools, since the model has no chat template that"),
        ("chat_model", "a", {"continue_final_message": True}, "give a list of messages"),
        ("chat_model", "a", {"stop_strings": [""]}, "stop_strings must be a text that is not empty"),
        ("chat_model", "a", {"repetition_penalty": 0}, "repetition_penalty must be a number above 0"),
        ("chat_model", "a", {"temperature": 1, "num_beams": 2}, "Give num_beams=1 to sample"),
        ("t5", "a", {"language": "de"}, "has no option language"),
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

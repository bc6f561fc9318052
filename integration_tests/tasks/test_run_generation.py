"""The method `run` of the tasks that write text, called as an app calls it and held against transformers."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers as hf
from executorch.exir._serialize._program import deserialize_pte_binary

import checkpoints
import lowerkit
from bare_app import BareApp, as_tensor, as_text, lower_variants
from harness import Fn, Linked
from lowerkit import LowerkitError, Method
from lowerkit import assembly as asm
from lowerkit.tasks.app import sampling
from lowerkit.tasks.app.decoding import RoutineDecoder
from lowerkit.tasks.app.methods import AppMethods
from lowerkit.tasks.app.sampling import RoutineSampler
from lowerkit.tasks.app.token_rules import Ending
from lowerkit.tasks.huggingface.generation_config import take_settings
from lowerkit.tasks.stored import GENERATION_CONFIG
from lowerkit.upstream.file_outline import STATE_MEMORY

# With these suppressed, the tiny models write only letters and signs. The test of pieces has the others.
PRINTABLE = {"suppress_tokens": list(range(94, 256))}
SETTINGS = {
    "plain_language_model": [
        {},
        {"repetition_penalty": 1.5, "encoder_repetition_penalty": 1.3},
        {"no_repeat_ngram_size": 1, "begin_suppress_tokens": list(range(40))},
        {"no_repeat_ngram_size": 3, "renormalize_logits": True, "remove_invalid_values": True},
        {"sequence_bias": [[[7], 3.0], [[7, 7], -9.0], [[7, 8], 5.0]], "bad_words_ids": [[8, 7], [8, 8, 8], [9]]},
        {"exponential_decay_length_penalty": [3, 1.6], "min_new_tokens": 6},
        {"sequence_bias": [[[64], 50.0], [[64, 65], 99.0]], "stop_strings": ["bab", "zz"]},
        {"max_new_tokens": None, "max_length": 20, "forced_eos_token_id": 257},
        {"num_beams": 3, "length_penalty": 0.5, "exponential_decay_length_penalty": [2, 1.3]},
    ],
    "bart": [
        {"num_beams": 1, "encoder_no_repeat_ngram_size": 1},
        {},
        {"early_stopping": True, "sequence_bias": [[[257], 3.0]]},
        {"early_stopping": "never", "length_penalty": 2.0, "sequence_bias": [[[257], 3.0]]},
    ],
}


def configure(task, **settings):
    config = task._model.generation_config.to_dict() | {"max_new_tokens": 12, **PRINTABLE, **settings}
    config.pop("_from_model_config")
    files = {**task.stored.files, GENERATION_CONFIG: json.dumps(take_settings(hf.GenerationConfig(**config))).encode()}
    return replace(task.stored, files=files), hf.GenerationConfig(**config)


@pytest.fixture(scope="module", params=SETTINGS)
def variants(request, checkpoint):
    task = lowerkit.pretrained(checkpoint(request.param))
    stored, configs = zip(*(configure(task, **settings) for settings in SETTINGS[request.param]), strict=True)
    return task, configs, lower_variants(task, stored)


def test_the_checkpoints_settings_give_the_text_of_transformers(variants):
    task, configs, make_app = variants
    texts = set()
    for number, config in enumerate(configs):
        app = make_app(number)
        for prompt in ("Hello", "Hello, it is", "x"):
            inputs = task._tokenizer(prompt, return_tensors="pt")
            [ids] = task._model.generate(**inputs, generation_config=config, tokenizer=task._tokenizer)
            new = ids if task._model.config.is_encoder_decoder else ids[inputs.input_ids.shape[1] :]
            assert app.write(prompt) == task._tokenizer.decode(new, skip_special_tokens=True), (number, prompt)
        texts.add(app.write("Hello"))
        assert (app.ending == Ending.STOP_STRING) == bool(config.stop_strings)
    assert len(texts) >= len(configs) - 1  # The settings matter.


@pytest.mark.parametrize("settings", [{"max_time": 3.0}, {"typical_p": 0.5}, {"num_beams": 2, "do_sample": True}])
def test_a_setting_that_run_cannot_follow_is_named(checkpoint, settings):
    task = lowerkit.pretrained(checkpoint("plain_language_model"))
    app = AppMethods(task.run_method, configure(task, **settings)[0])
    assert next(iter(settings)) in app.check(None, {}, None)["why_no_run"]
    assert sorted(app.routines) == ["detokenize", "tokenize"]


def test_the_pieces_are_whole_characters_and_the_ending_is_told(lowered):
    task = lowered("plain_language_model")
    app, generate = BareApp(task.path), hf.pipeline("text-generation", str(task.folder), do_sample=False)
    for seed in range(5):  # `as_text` refuses a piece that is not UTF-8.
        assert not app.write("é", temperature=2.0, top_k=0, seed=seed).isascii()
    [wanted] = generate("Hi", max_new_tokens=9, return_full_text=False)
    assert (app.write("Hi", max_new_tokens=9), app.ending) == (wanted["generated_text"], Ending.LENGTH)
    assert (app.write("Hi", max_new_tokens=0), app.ending) == ("", Ending.LENGTH)
    assert app.write("Hi") and app.ending == Ending.CACHE_FULL
    assert app.write("", max_new_tokens=5) == task.run("", max_new_tokens=5)


def test_a_new_text_replaces_one_that_is_being_written(lowered):
    app = BareApp(lowered("t5").path)
    whole = app.write("Good morning", max_new_tokens=20)
    assert app.run("Something else")[1]
    assert app.write("Good morning", max_new_tokens=20) == whole


def test_run_and_forward_have_one_cache_and_neither_reads_the_others_text(lowered):
    path = lowered("plain_language_model").path
    parsed = deserialize_pte_binary(path.read_bytes())
    plans = {plan.name: plan for plan in parsed.program.execution_plan}
    assert plans["run"].non_const_buffer_sizes[STATE_MEMORY] == plans["forward"].non_const_buffer_sizes[STATE_MEMORY]
    # The starting values are a placeholder, the length, and the zeros of all caches.
    assert len(parsed.mutable_data) <= 3
    assert lowered("plain_language_model").facts["oldest_runtime"]["release"] != "1.2"

    runner, ids, positions = lowerkit.load(path), torch.tensor([[9, 8, 7, 6]]), torch.arange(4)
    options = BareApp(path).defaults | {"max_new_tokens": torch.tensor([12]), "temperature": torch.zeros(1)}
    logits = runner["forward"](ids, positions)

    def write(between_pieces):
        pieces, given, more = [], "Good morning", True
        while more:
            piece, more, _ = runner["run"](as_tensor(given), *options.values())
            pieces, given = [*pieces, as_text(piece)], ""
            between_pieces()
        return pieces

    def call_forward():
        with pytest.raises(LowerkitError, match="another method has replaced"):
            runner["forward"](ids[:, :1], positions[1:2])
        assert torch.equal(runner["forward"](ids, positions), logits)

    undisturbed = write(lambda: None)
    assert len(undisturbed) > 3 and write(call_forward) == undisturbed


def test_run_starts_anew_where_it_would_go_back_too_far():
    settings = {"decoder": "forward", "cache_length": 9, "max_tokens_per_call": 9}

    def predict(tokens):
        return RoutineDecoder({**settings, "cache_can_go_back": True, "longest_step_back": 2}).predict(tokens)

    some = {0: torch.export.Dim("count", max=9)}
    method = Method(Fn(lambda ids, places: places[:1] + 0.0 * ids[:, :1]), (torch.zeros(1, 3).long(), torch.arange(3)))
    method = replace(method, dynamic_shapes=(({1: some[0]}, some),))
    routine = asm.Routine(predict, [asm.Parameter("tokens", torch.int32, ["n"], [9])])
    find_start = lowerkit.load(lowerkit.lower(Linked({"forward": method}, {"predict": routine})).buffer)["predict"]
    texts = [[1, 2, 3], [1, 2, 3, 4], [1, 2, 5, 6], [1, 2, 5], [1, 8], [1, 9]]
    assert [int(find_start(torch.tensor(tokens, dtype=torch.int32))) for tokens in texts] == [0, 3, 2, 2, 0, 1]


def test_a_seed_repeats_a_text_and_without_one_each_is_new(lowered):
    app, drawn = BareApp(lowered("plain_language_model").path), {"temperature": 1.0, "max_new_tokens": 20}
    texts = [app.write("Hi", seed=seed, **drawn) for seed in (0, 1, 2**31 - 1, 2**63 - 1, -1, -1)]
    assert len(set(texts)) == len(texts) and app.write("Hi", seed=1, **drawn) == texts[1]


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("x" * 32, {}, "fewer than 32 tokens"),
        ("x", {"temperature": float("nan")}, "temperature must be"),
        ("x", {"top_p": 1.5}, "top_p must be from 0 to 1"),
        ("x", {"top_k": -1}, "top_k must be"),
        ("x", {"repetition_penalty": 0.0}, "repetition_penalty must be"),
        ("x", {"max_new_tokens": -2}, "max_new_tokens must be"),
    ],
)
def test_the_file_refuses_a_bad_call(lowered, given, options, message):
    path = lowered("plain_language_model").path
    inputs = {name: x.new_tensor([options.get(name, x.item())]) for name, x in BareApp(path).defaults.items()}
    with pytest.raises(LowerkitError, match=message):
        lowerkit.load(path)["run"](as_tensor(given), **inputs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_k": 11},
        {"top_k": 3, "ties": [1, 2, 3, 4, 5]},
        {"top_p": 0.7},
        {"top_p": 0.0},
        {"min_p": 0.3},
        {"top_k": 6, "top_p": 0.8},
    ],
    ids=str,
)
@pytest.mark.parametrize("reseeds", [False, True], ids=["one seed", "neighbouring seeds"])
def test_tokens_are_drawn_as_often_as_in_transformers(monkeypatch, options, reseeds):
    monkeypatch.setattr(sampling, "_FIRST_SORTED", 1)  # Then top_p takes several tries.
    scores, count = torch.randn(12).index_fill(0, torch.tensor([0, 11]), -torch.inf), 20_000
    options = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0} | options
    scores[options.pop("ties", [])] = scores.max()

    def draw():
        seed, tokens = asm.variable(0), asm.full(count, 0)
        sampler = RoutineSampler({"seed": seed, **{name: asm.variable(value) for name, value in options.items()}})
        sampler.start()
        for number in asm.each(count):
            if reseeds:
                seed.set(number)
                sampler.start()
            tokens[number] = sampler.pick(asm.constant(scores, torch.float32))
        return tokens

    counts = torch.bincount(lowerkit.load(asm.write_program({"forward": asm.Routine(draw)}))(), minlength=12)
    warpers = [hf.TemperatureLogitsWarper(options["temperature"]), hf.TopKLogitsWarper(options["top_k"] or 12)]
    warpers += [hf.TopPLogitsWarper(options["top_p"]), hf.MinPLogitsWarper(options["min_p"])]
    [wanted] = hf.LogitsProcessorList(warpers)(None, scores[None]).softmax(-1)
    assert torch.equal(counts > 0, wanted > 0)
    assert ((counts - count * wanted).abs() <= 4 * (count * wanted).sqrt()).all()


def test_a_translator_takes_its_languages_by_name(checkpoint):
    task = lowerkit.pretrained(checkpoint("bart"))
    stored, config = configure(task, num_beams=1)
    languages = {"languages": {"deu_Latn": 256, "fra_Latn": 258}, "language_setting": "forced_bos_token_id"}
    config.suppress_tokens = None
    files = {**stored.files, GENERATION_CONFIG: json.dumps(take_settings(config)).encode()}
    app = lower_variants(task, [replace(stored, settings={**stored.settings, **languages}, files=files)])(0)
    texts = Counter()
    for source, target in ((256, 256), (256, 258), (258, 256)):
        ids = torch.tensor([[source, *task._tokenizer("Hello").input_ids[1:]]])
        [wanted] = task._model.generate(ids, generation_config=config, forced_bos_token_id=target)
        names = {256: "", 258: "FRA-latn"}
        texts[text := app.write("Hello", source_language=names[source], language=names[target])] += 1
        assert text == task._tokenizer.decode(wanted, skip_special_tokens=True)
    assert len(texts) > 1


def test_whisper_detects_the_language_or_takes_it(lowered):
    task, clip = lowered("whisper"), checkpoints.sound(1.5)
    app, model = BareApp(task.path), hf.AutoModelForSpeechSeq2Seq.from_pretrained(task.folder)
    features = hf.AutoFeatureExtractor.from_pretrained(task.folder)(clip, sampling_rate=16_000, return_tensors="pt")
    decode = hf.AutoTokenizer.from_pretrained(task.folder).decode
    for ours, theirs in [
        ({}, {}),
        ({"language": "German"}, {"language": "de"}),
        ({"language": "en-US", "task": "translate"}, {"language": "en", "task": "translate"}),
    ]:
        [ids] = model.generate(**features, **theirs, max_new_tokens=10)
        assert app.write(torch.tensor(clip), **ours, max_new_tokens=10) == decode(ids, skip_special_tokens=True)
    with pytest.raises(RuntimeError):
        app.write(torch.tensor(clip), language="fr")


@pytest.mark.filterwarnings("ignore::lowerkit.LowerkitWarning")
@pytest.mark.parametrize(("name", "seconds"), [("whisper", 7), ("ctc", 70)])
def test_a_recording_gives_one_text_however_it_comes_in_pieces(lowered, name, seconds):
    task, sound = lowered(name), torch.tensor(checkpoints.sound(seconds))
    app, wanted = BareApp(task.path), task.run(sound)
    assert app.write(sound) == wanted != ""
    parts = sound.tensor_split([5, len(sound) // 7, len(sound) * 6 // 7])
    assert "".join(app.write(part, continues=1) for part in parts) + app.write(torch.zeros(1)) == wanted
    app.run(sound.flip(0))  # The app gives this one up.
    assert app.write(sound) == wanted
    assert (app.write(torch.zeros(1)), app.ending) == ("", Ending.END_TOKEN)


@pytest.mark.long
def test_a_pretrained_whisper_writes_nothing_for_silence():
    app = BareApp(lowerkit.lower(lowerkit.pretrained("openai/whisper-tiny")).buffer)
    assert (app.write(torch.zeros(40 * 16_000)), app.ending) == ("", Ending.END_TOKEN)
    assert as_text(app.call("detokenize", torch.tensor([50258, 2425]))[0]) == " Hello"

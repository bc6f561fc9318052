"""The settings of speech checkpoints, held against transformers. The pipelines call the PyTorch modules here."""

import json
import shutil
import subprocess
import warnings

import numpy as np
import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from safetensors.torch import save_file
from transformers.models.whisper.tokenization_whisper import _combine_tokens_into_words

import checkpoints
import lowerkit
from bare_app import BareApp, as_tensor
from checkpoints import sound
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.cli.main import main
from lowerkit.tasks.handler import make_handler
from lowerkit.tasks.media.audio import read_audio, read_windows
from lowerkit.tasks.media.subtitles import write_subtitles
from lowerkit.tasks.media.text import Tokenizer
from lowerkit.tasks.pipeline import Pipeline
from lowerkit.tasks.speech_recognition.whisper_decoding import Attempt
from lowerkit.tasks.speech_recognition.words import split_into_words

RATE, CLIP = 16_000, sound(1.5)
END, GERMAN, TRANSLATE, NO_SPEECH, NO_TIMESTAMPS, FIRST_TIMESTAMP = 256, 259, 260, 262, 263, 264
RETRY = [0.0, 1e-6]
# The tiny Whisper seldom ends a text.
pytestmark = pytest.mark.filterwarnings("ignore:the transcript .* was cut off")


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def changed(checkpoint, tmp_path):
    """Return a function that copies a tiny checkpoint, with other settings in one of its files."""

    def change(name, file="generation_config.json", **settings):
        folder = shutil.copytree(checkpoint(name), tmp_path / name)
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
        return folder

    return change


def prepare(folder, replace=None, **limits):
    """Return the pipeline, once the check that `lower` makes has passed. `replace` wraps the decoder."""
    task = lowerkit.pretrained(folder, **limits)
    methods = {name: getattr(method, "module", None) for name, method in task.methods.items()}
    difference = task.compare(make_handler(task.stored, methods), CLIP)
    assert difference.size <= difference.bound, difference
    if replace:
        methods["text_decoder"] = replace(methods["text_decoder"])
    return Pipeline(make_handler(task.stored, methods))


def process(folder, samples=CLIP):
    return hf.AutoFeatureExtractor.from_pretrained(folder)(samples, sampling_rate=RATE, return_tensors="pt")


def generate(folder, samples=CLIP, **options):
    model = hf.WhisperForConditionalGeneration.from_pretrained(folder)
    return model.generate(**process(folder, samples), **options)


def transcribe(folder, samples=CLIP, **options):
    ids = [token for token in generate(folder, samples, **options)[0].tolist() if token < END]
    return hf.AutoTokenizer.from_pretrained(folder).decode(ids)


def scripted(*texts, no_speech=False):
    """Return a stand-in for the decoder, which writes these tokens in one attempt after another."""
    attempts, tokens = iter(texts), iter(())

    def decode(ids, _encoded, _positions):
        nonlocal tokens
        logits = torch.zeros(1, 400)
        if ids[0, -1] == NO_TIMESTAMPS:
            tokens = iter(next(attempts))
        logits[0, next(tokens, NO_SPEECH if no_speech else END)] = 30
        return logits

    return lambda _decoder: decode


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"task": "translate"}, marks=pytest.mark.long),
        pytest.param({"language": "<|de|>"}, marks=pytest.mark.long),
        {"language": "German", "task": "translate"},
        pytest.param({"forced_decoder_ids": [[1, None], [2, TRANSLATE]]}, marks=pytest.mark.long),
        {"forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE], [3, NO_TIMESTAMPS]], "lang_to_id": {}},
        pytest.param({"max_length": 9}, marks=pytest.mark.long),
        {"max_new_tokens": 7, "num_beams": 3},
        {"do_sample": True, "temperature": 0.9},
    ],
    ids=str,
)
def test_whispers_generation_config_is_followed(changed, settings):
    folder = changed("whisper", **settings)
    assert prepare(folder)(CLIP) == transcribe(folder) != ""


def test_a_call_may_ask_for_a_translation_or_a_beam_search(checkpoint):
    folder = checkpoint("whisper")
    run, cases = (
        prepare(folder),
        [{"task": "translate"}, {"task": "transcribe"}, {"task": "translate", "language": "de"}],
    )
    wanted = [transcribe(folder, **options) for options in cases]
    assert [run(CLIP, **options) for options in cases] == wanted and wanted[0] != wanted[1]
    assert run(CLIP, num_beams=3) == transcribe(folder, num_beams=3) != run(CLIP)
    for options, message in [
        ({"task": "summarize"}, "no task 'summarize'. The choices: "),
        ({"num_beams": 2, "logprob_threshold": -1}, "num_beams is 2, .* Give num_beams=1"),
        ({"temperature": []}, "temperature must be"),
        ({"logprob_threshold": 1}, "logprob_threshold must be"),
        ({"no_speech_threshold": 60}, "no_speech_threshold must be"),
    ]:
        with pytest.raises(LowerkitError, match=message):
            run.stream(CLIP, **options)


def test_a_model_of_one_language_refuses_the_others(changed):
    run = prepare(changed("whisper", is_multilingual=False, forced_decoder_ids=[[1, NO_TIMESTAMPS]]))
    assert run(CLIP, language="en", task="transcribe") == run(CLIP)
    for options in ({"language": "de"}, {"task": "translate"}):
        with pytest.raises(LowerkitError, match=r"no language 'de'|no task 'translate'"):
            run(CLIP, **options)


def test_each_window_whose_tokens_run_out_is_told_of(checkpoint):
    run = prepare(checkpoint("whisper"), scripted([33] * 40, [34, END], [35] * 40))
    with pytest.warns(LowerkitWarning, match="was cut off after 36 tokens") as caught:
        assert run(sound(4.2), language="en") == "B" * 36 + "C" + "D" * 36
    assert len(caught) == 2 and "from 0.0 s" in str(caught[0].message) and "to 4.2 s" in str(caught[1].message)


def test_the_thresholds_lie_where_those_of_transformers_do(checkpoint):
    folder = checkpoint("whisper")
    run, model = prepare(folder), hf.WhisperForConditionalGeneration.from_pretrained(folder)
    output = generate(folder, return_dict_in_generate=True, output_scores=True)
    tokens = output.sequences[0, -len(output.scores) :]
    logprob = float(model._retrieve_avg_logprobs([scores[0] for scores in output.scores], tokens, 0))
    ratio = model._retrieve_compression_ratio(tokens, model.config.vocab_size)
    assert run(CLIP, logprob_threshold=logprob - 1e-3, compression_ratio_threshold=ratio + 1e-3) == run(CLIP)
    for options in ({"logprob_threshold": logprob + 1e-3}, {"compression_ratio_threshold": ratio - 1e-3}):
        with pytest.warns(LowerkitWarning, match="may be wrong"):
            run(CLIP, **options)
    logits = model(**process(folder), decoder_input_ids=output.sequences[:, :1]).logits
    no_speech = float(logits[0, 0].softmax(0)[NO_SPEECH])
    for factor, is_skipped in [(0.99, True), (1.01, False)]:
        options = {"no_speech_threshold": factor * no_speech, "logprob_threshold": logprob + 1e-3, "temperature": 0.0}
        with warnings.catch_warnings(action="ignore"):
            got = run(CLIP, **options)
        assert got == transcribe(folder, **options) and (got == "") is is_skipped
    assert run(CLIP, no_speech_threshold=0, logprob_threshold=logprob - 1e-3) == run(CLIP)


def test_a_text_that_repeats_itself_is_written_again(changed):
    folder = changed("whisper", compression_ratio_threshold=1.35, temperature=RETRY)
    assert list(prepare(folder, scripted([33] * 30 + [END], [34, 35, END])).stream(CLIP, language="en")) == ["C", "D"]


def test_silence_has_no_words(checkpoint):
    run, silence = prepare(checkpoint("whisper"), scripted(*[[33, END]] * 2, no_speech=True)), np.zeros(RATE)
    assert run(silence, language="en") == ""
    assert run(CLIP, language="en") == run(silence, language="en", no_speech_threshold=1) == "B"


def test_a_window_gets_the_text_before_it_if_the_checkpoint_asks(changed):
    folder = changed("whisper", condition_on_prev_tokens=True, prev_sot_token_id=NO_SPEECH, max_new_tokens=8)
    first, second = (window.numpy() for window in read_windows(sound(3), lowerkit.pretrained(folder).stored.settings))
    before = torch.cat([torch.tensor([NO_SPEECH]), generate(folder, first, language="en")[0]])
    wanted = transcribe(folder, first, language="en") + transcribe(folder, second, language="en", prompt_ids=before)
    assert prepare(folder)(sound(3), language="en") == wanted


def test_timestamps_are_ordered_as_in_transformers():
    config = hf.GenerationConfig(eos_token_id=END, no_timestamps_token_id=NO_TIMESTAMPS, max_initial_timestamp_index=5)
    rule, generator = hf.WhisperTimeStampLogitsProcessor(config, begin_index=0), torch.Generator().manual_seed(0)
    for _ in range(10):
        attempt = Attempt({"first_timestamp_id": FIRST_TIMESTAMP, "timestamps": {"latest_start": 5}}, END)
        for scores in 4 * torch.randn(20, 365, generator=generator):
            wanted = rule(torch.tensor([attempt.tokens], dtype=torch.long), scores[None]).argmax()
            assert attempt.pick(scores) == wanted


def test_with_timestamps_an_unfinished_phrase_is_heard_again(changed):
    folder = changed("whisper", return_timestamps=True, language="en")
    torch.manual_seed(0)
    model = hf.WhisperForConditionalGeneration.from_pretrained(folder)
    model.resize_token_embeddings(FIRST_TIMESTAMP + 101, mean_resizing=False)
    model.save_pretrained(folder)
    start, later, lengths = FIRST_TIMESTAMP, FIRST_TIMESTAMP + 50, []
    tokens = iter([start, 33, later, later, 34, END, start, 35, start + 20, END])
    task = lowerkit.pretrained(folder)
    methods = {name: getattr(method, "module", None) for name, method in task.methods.items()}
    assert task.compare(make_handler(task.stored, methods), CLIP).size == 0
    methods = {
        "forward": lambda window: lengths.append(len(window)),
        "encoder": lambda _features: torch.zeros(1),
        "text_decoder": lambda *_: 30 * torch.eye(365)[[next(tokens)]],
    }
    chunks = [{"timestamp": (0, 1), "text": "B"}, {"timestamp": (1, 1.4), "text": "D"}]
    assert Pipeline(make_handler(task.stored, methods))(CLIP, return_timestamps=True) == {
        "text": "BD",
        "chunks": chunks,
    }
    assert lengths == [24_000, 8_000]


def test_a_prompt_is_read_as_the_text_before(checkpoint):
    run, tokenizer = prepare(folder := checkpoint("whisper")), hf.AutoTokenizer.from_pretrained(folder)
    wanted = transcribe(folder, language="en", prompt_ids=tokenizer.get_prompt_ids("Kiel", return_tensors="pt"))
    assert run(CLIP, language="en", prompt="Kiel") == wanted.lstrip() != run(CLIP, language="en")
    for options, cause in [
        ({"prompt": "<|en|>"}, "control tokens"),
        ({"prompt": "a" * 30}, "may have 19"),
        ({"return_timestamps": True}, "has no timestamps"),
        ({"return_timestamps": "char"}, 'True, False or "word"'),
    ]:
        with pytest.raises(LowerkitError, match=cause):
            run(CLIP, **options)


def test_words_are_timed_as_in_transformers(lowered):
    task, clip = lowered("timed_whisper"), sound(1.9)
    library = hf.pipeline("automatic-speech-recognition", str(task.folder))
    wanted = library(clip, return_timestamps="word", generate_kwargs={"num_beams": 1})
    got = task.run(clip, return_timestamps="Word")["chunks"]
    # transformers may go on to hear the silence with which it has padded the clip.
    assert got == wanted["chunks"][: len(got)] and len({one["timestamp"] for one in got}) > 2


@pytest.mark.long
@pytest.mark.parametrize("mode", ["fp16", "int8", "int4"])
def test_words_are_timed_with_fewer_bits_too(checkpoint, mode):
    task, clips = lowerkit.pretrained(checkpoint("timed_whisper")), [sound(1.9, seed=seed) for seed in range(4)]
    runner = lowerkit.load(lowerkit.lower(task, quantize=mode, calibration=clips, verify=False).buffer)
    ids, encoded = torch.tensor([[257, 258, 261, 264, 33, 34]]), runner["encoder"](runner["forward"](clips[0]))
    model = hf.WhisperForConditionalGeneration.from_pretrained(checkpoint("timed_whisper"), attn_implementation="eager")
    layers = model(decoder_input_ids=ids, encoder_outputs=(encoded,), output_attentions=True).cross_attentions
    got, wanted = runner["alignment"](ids, encoded).softmax(-1), torch.stack([layers[0][0, 1], layers[1][0, 0]])
    assert (got - wanted).norm() < 0.3 * wanted.norm()


@pytest.mark.parametrize("has_spaces", [True, False])
def test_words_are_split_as_in_transformers(checkpoint, has_spaces):
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint("whisper"))
    own = Tokenizer(lowerkit.pretrained(checkpoint("whisper")).stored)
    tokens = tokenizer.encode(" Well, it's a go-cart (Zoë's). 東京。", add_special_tokens=False)
    wanted, _, places = _combine_tokens_into_words(tokenizer, tokens, "english" if has_spaces else "japanese")
    got = split_into_words(own, tokens, has_spaces=has_spaces)
    assert [(one.text, list(range(one.first, one.stop))) for one in got] == list(zip(wanted, places, strict=True))


def test_an_app_gets_phrases_with_their_times_and_can_give_a_prompt(lowered):
    task = lowered("timed_whisper")
    app, unfinished = BareApp(task.path), 0
    for seed, seconds, prompt in [(0, 1.9, ""), (1, 5, ""), (2, 1.9, ""), (3, 3, " Kiel ")]:
        clip = torch.from_numpy(sound(seconds, seed=seed))
        wanted = task.run(clip, return_timestamps=True, prompt=prompt)
        got = [(piece, *app.times[0].tolist()) for piece in app.stream(clip, return_timestamps=1, prompt=prompt)]
        assert "".join(piece for piece, *_ in got) == wanted["text"]
        spoken = [one["timestamp"] for one in wanted["chunks"] if one["text"].strip()]
        for (start, end), (_, *times) in zip(spoken, [one for one in got if one[0].strip()], strict=True):
            assert times == pytest.approx([start, times[1] if end is None else end], abs=0.01)
        unfinished += sum(one["timestamp"][1] is None for one in wanted["chunks"])
        assert app.write(clip, prompt=prompt) == task.run(clip, prompt=prompt)
    assert unfinished
    for prompt, cause in (("<|en|>", "control tokens"), ("a" * 30, "19 tokens")):
        with pytest.raises(LowerkitError, match=cause):
            lowerkit.load(task.path)["run"](clip, *(app.defaults | {"prompt": as_tensor(prompt)}).values())


def test_text_comes_while_the_audio_still_arrives(in_pytorch):
    run, recording, heard = in_pytorch("whisper"), sound(7, rate=22_050), []

    def listen():
        for part in np.array_split(recording, 70):
            heard.append(part)
            yield part, 22_050

    pieces = run.stream(listen())
    first = next(pieces)
    assert len(heard) < 25 and first + "".join(pieces) == run((recording, 22_050)) and len(heard) == 70


def test_a_shorter_window_weighs_its_second_of_silence_as_all_the_padding(tmp_path):
    """Where all positions of the padding are alike, that is exact."""
    model, tokenizer, _ = checkpoints.BUILDERS["whisper"](tmp_path)
    encoder, model.config.max_source_positions = model.get_encoder(), 400
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(
        encoder.embed_positions.weight[torch.arange(400).clamp(max=50)]
    )
    encoder.conv1.weight[..., 2] = encoder.conv2.weight[..., 2] = 0  # The last step would see the window's end.
    for part in (model, tokenizer, extractor := hf.WhisperFeatureExtractor(chunk_length=8)):
        part.save_pretrained(tmp_path)
    with pytest.warns(LowerkitWarning, match="changes many transcripts"):
        task, clip = lowerkit.pretrained(tmp_path, max_seconds=0.8), sound(0.7)
    methods = {name: getattr(method, "module", None) for name, method in task.methods.items()}
    got = methods["encoder"](methods["forward"](torch.from_numpy(clip)))
    wanted = encoder(extractor(clip, sampling_rate=RATE, return_tensors="pt").input_features)[0]
    assert got.shape[1] == 100 and task.stored.settings["max_samples"] == RATE
    torch.testing.assert_close(got[:, :50], wanted[:, :50], atol=1e-3, rtol=0)
    assert task.compare(make_handler(task.stored, methods), CLIP).size == 0
    with pytest.raises(LowerkitError, match="within the model's window of 8 s"):
        lowerkit.pretrained(tmp_path, max_seconds=9)


def test_moonshine_transcribes_as_transformers(checkpoint):
    run = prepare(folder := checkpoint("moonshine"))
    library = hf.pipeline("automatic-speech-recognition", str(folder))
    for clip in (CLIP, sound(0.3, seed=1)):
        assert run(clip) == library(clip, generate_kwargs={"num_beams": 1, "max_new_tokens": 23})["text"] != ""
    with pytest.warns(LowerkitWarning, match="writes only its own language"):
        run(CLIP, language="de")
    with pytest.raises(LowerkitError, match="only transcribes"):
        run(CLIP, task="translate")


@pytest.mark.long
def test_an_app_transcribes_with_moonshine(lowered):
    task, recording = lowered("moonshine", max_seconds=2), torch.from_numpy(sound(5))
    assert BareApp(task.path).write(recording) == task.run(recording) == prepare(task.folder, max_seconds=2)(recording)


def test_subtitles_have_each_format_and_keep_text_as_text():
    chunks = [{"timestamp": (0, None), "text": " a <b>\n\n--> c"}, {"timestamp": (3661.5, 3662), "text": " d"}]
    srt = "1\n00:00:00,000 --> 00:00:05,000\na <b> --> c\n\n2\n01:01:01,500 --> 01:01:02,000\nd\n"
    assert write_subtitles(chunks, ".srt") == srt
    assert write_subtitles(chunks, ".vtt").startswith(
        "WEBVTT\n\n1\n00:00:00.000 --> 00:00:05.000\na &lt;b&gt; --&gt; c\n"
    )


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="it needs espeak-ng")
def test_the_timestamps_of_a_pretrained_whisper_are_those_of_transformers(tmp_path):
    name, sentences = "openai/whisper-tiny", "The weather is nice today. We will walk to the station. Then we go home. "
    subprocess.run(["espeak-ng", "-s", "110", "-w", clip := tmp_path / "clip.wav", sentences * 2], check=True)
    lowerkit.lower(lowerkit.pretrained(name)).save(path := tmp_path / "whisper.pte")
    samples = torch.cat(list(read_audio(clip, RATE))).numpy()
    library = hf.pipeline("automatic-speech-recognition", name)
    wanted = library(samples, return_timestamps=True, generate_kwargs={"num_beams": 1})
    got = lowerkit.pipeline(path)(clip, return_timestamps=True)
    assert got == {"text": wanted["text"].lstrip(), "chunks": wanted["chunks"]} and len(got["chunks"]) > 1
    app = BareApp(path)
    phrases = [(piece, *app.times[0].tolist()) for piece in app.stream(torch.from_numpy(samples), return_timestamps=1)]
    assert [(piece.strip(), round(start, 2), round(end, 2)) for piece, start, end in phrases if piece] == [
        (one["text"].strip(), *one["timestamp"]) for one in wanted["chunks"]
    ]
    words = library(samples, return_timestamps="word", generate_kwargs={"num_beams": 1})["chunks"]
    assert lowerkit.pipeline(path)(clip, return_timestamps="word")["chunks"] == words and len(words) > 20
    assert CliRunner().invoke(main, ["run", str(path), str(clip), "-o", str(tmp_path / "clip.VTT")]).exit_code == 0
    assert (tmp_path / "clip.VTT").read_text() == write_subtitles(wanted["chunks"], ".vtt")


@pytest.mark.parametrize(
    ("name", "file", "settings", "message"),
    [
        ("whisper", "generation_config.json", {"language": "xx"}, "no language 'xx'"),
        ("whisper", "preprocessor_config.json", {"dither": 1e-5}, "dither=1e-05"),
        ("whisper", "preprocessor_config.json", {"padding_side": "left"}, "padding_side='left'"),
        ("whisper", "preprocessor_config.json", {"do_normalize": True}, "does not know: do_normalize=True"),
        ("ctc", "preprocessor_config.json", {"preemphasis": 0.97}, "does not know: preemphasis=0.97"),
        ("ctc", "preprocessor_config.json", {"processor_class": "Wav2Vec2ProcessorWithLM"}, "n-gram language model"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_its_name(changed, name, file, settings, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.pretrained(changed(name, file, **settings))


def test_a_ctc_model_says_that_it_takes_no_language(checkpoint):
    with pytest.warns(LowerkitWarning, match="language='de' has no effect"):
        prepare(checkpoint("ctc"))(CLIP, language="de")


def test_the_tokenizers_language_chooses_the_adapter(tmp_path):
    torch.manual_seed(0)
    marks, alphabets = ["<pad>", "<s>", "</s>", "<unk>", "|"], {"eng": "abcdef", "ell": "αβγδεζηθ"}
    vocabularies = {name: {one: n for n, one in enumerate([*marks, *some])} for name, some in alphabets.items()}
    (tmp_path / "vocab.json").write_text(json.dumps(vocabularies))
    sizes = {**checkpoints.SIZES, **checkpoints.CONVOLUTIONS, "adapter_attn_dim": 4, "do_stable_layer_norm": True}
    english, greek = (
        hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(vocab_size=len(one), **sizes)) for one in vocabularies.values()
    )
    tokenizer = hf.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json", target_lang="ell")
    for part in (english, tokenizer, hf.Wav2Vec2FeatureExtractor()):
        part.save_pretrained(tmp_path)
    save_file({name: one.data for name, one in greek._get_adapters().items()}, tmp_path / "adapter.ell.safetensors")
    reference = hf.Wav2Vec2ForCTC.from_pretrained(tmp_path, target_lang="ell", ignore_mismatched_sizes=True)
    run, wanted = prepare(tmp_path), tokenizer.decode(reference(**process(tmp_path)).logits[0].argmax(-1))
    assert run(CLIP) == run(CLIP, language="ELL") == wanted != ""
    with pytest.raises(LowerkitError, match=r"no language 'eng'. It has: ell"):
        run(CLIP, language="eng")

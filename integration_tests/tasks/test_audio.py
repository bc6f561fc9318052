"""The tasks that take a recording."""

import numpy as np
import pytest
import torch
import transformers as hf

import lowerkit
from checkpoints import sound
from lowerkit import LowerkitError
from lowerkit.tasks.huggingface.inputs.audio_features import KaldiFeatures, WhisperFeatures
from lowerkit.tasks.media.audio import read_windows

RATE = 16_000
TWO_SECONDS = {"sampling_rate": RATE, "min_samples": 1600, "max_samples": 2 * RATE}
# The tiny Whisper seldom ends a text.
pytestmark = pytest.mark.filterwarnings("ignore:the transcript .* was cut off")


def process(folder, samples):
    return hf.AutoFeatureExtractor.from_pretrained(folder)(samples, sampling_rate=RATE, return_tensors="pt")


def transcribe(folder, samples, **options):
    ids = hf.WhisperForConditionalGeneration.from_pretrained(folder).generate(**process(folder, samples), **options)
    return hf.AutoTokenizer.from_pretrained(folder).decode(ids[0], skip_special_tokens=True).strip()


@pytest.mark.parametrize(
    ("features", "extractor"),
    [
        (WhisperFeatures, hf.WhisperFeatureExtractor(feature_size=128, chunk_length=2)),
        (KaldiFeatures, hf.ASTFeatureExtractor(max_length=198, num_mel_bins=64)),
    ],
    ids=["whisper", "kaldi"],
)
@pytest.mark.parametrize("seconds", [0.1, 1.234, 2])
def test_features_are_those_of_the_extractor(features, extractor, seconds):
    samples = sound(seconds) + 0.1 + 0.001 * np.random.default_rng(0).standard_normal(int(seconds * RATE), np.float32)
    [wanted] = extractor(samples, sampling_rate=RATE, return_tensors="pt").values()
    torch.testing.assert_close(features(extractor)(torch.tensor(samples)), wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "limits"), [("waveform_classifier", {"max_seconds": 2}), ("spectrogram_classifier", {})]
)
def test_a_clip_is_classified_as_in_transformers(lowered, name, limits):
    model = lowered(name, **limits)
    reference = hf.AutoModelForAudioClassification.from_pretrained(model.folder)
    for samples in (sound(0.3), sound(1.2, seed=1)):
        scores, indices = reference(**process(model.folder, samples)).logits[0].softmax(-1).topk(3)
        got = model.run(samples, top_k=3)
        assert [one["label"] for one in got] == [reference.config.id2label[index] for index in indices.tolist()]
        assert [one["score"] for one in got] == pytest.approx(scores.tolist(), abs=1e-3)
    for samples in (sound(7), sound(0.001)):
        assert sum(one["score"] for one in model.run(samples, top_k=None)) == pytest.approx(1)
    with pytest.raises(LowerkitError, match="no samples"):
        model.run(np.zeros(0))


def test_a_ctc_head_takes_clips_of_any_length(lowered):
    model = lowered("ctc", max_seconds=2)
    reference, tokenizer = (
        hf.AutoModelForCTC.from_pretrained(model.folder),
        hf.AutoTokenizer.from_pretrained(model.folder),
    )
    spell = lambda samples: tokenizer.decode(reference(**process(model.folder, samples)).logits[0].argmax(-1))
    for samples in (sound(0.1), sound(0.77), sound(2)):
        assert model.run(samples) == spell(samples) != ""
    windows = read_windows(sound(5), TWO_SECONDS)
    assert model.run(sound(5)) == " ".join(spell(window.numpy()) for window in windows)
    assert model.run(np.zeros(0)) == ""


def test_whisper_hears_the_language_or_is_told_it(lowered):
    model, samples = lowered("whisper"), sound(1.5)
    assert model.run(samples) == transcribe(model.folder, samples) != ""
    german, english = (transcribe(model.folder, samples, language=code) for code in ("de", "en"))
    assert german != english
    assert [model.run(samples, language=name) for name in ("de", "German", "DE_at", "en-US")] == [
        *[german] * 3,
        english,
    ]
    with pytest.raises(LowerkitError, match=r"has no language 'Klingon'. It has: de, en"):
        model.run(samples, language="Klingon")


def test_whisper_streams_a_recording_that_is_longer_than_its_window(lowered):
    model, samples = lowered("whisper"), sound(4.5)
    windows = read_windows(samples, TWO_SECONDS)
    wanted = [transcribe(model.folder, window.numpy(), language="en") for window in windows]
    pieces = list(model.run.stream(samples, language="en"))
    assert len(pieces) > len(wanted) > 2 and "".join(pieces) == "".join(wanted)


def test_whisper_has_the_methods_that_the_speech_runner_calls(lowered):
    """The calls are those of ExecuTorch's seq2seq_runner.cpp, and each method is loaded by itself."""
    model, samples = lowered("whisper"), sound(1)
    reference, features = (
        hf.AutoModelForSpeechSeq2Seq.from_pretrained(model.folder),
        process(model.folder, samples).input_features,
    )
    torch.testing.assert_close(lowerkit.load(model.path)(samples), features, atol=1e-3, rtol=0)
    encoded, decoder = lowerkit.load(model.path)["encoder"](features), lowerkit.load(model.path)
    tokens = [reference.config.decoder_start_token_id]
    for position in range(6):
        logits = decoder["text_decoder"](torch.tensor([tokens[-1:]]), encoded, torch.tensor([position]))
        wanted = reference(features, decoder_input_ids=torch.tensor([tokens])).logits[:, -1]
        torch.testing.assert_close(logits, wanted, atol=1e-4, rtol=0)
        tokens.append(int(logits.argmax()))
    assert decoder["get_eos_ids"]() == [reference.config.eos_token_id]

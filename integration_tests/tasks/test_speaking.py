"""Speech synthesis, held against transformers, in Python and as an app gets it."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf
from click.testing import CliRunner

import lowerkit
from bare_app import BareApp, as_tensor
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.cli.main import main
from lowerkit.tasks.text_to_speech.networks import Noise
from lowerkit.tasks.text_to_speech.spelling import Spelling

STILL = {"noise_scale": 0, "noise_scale_duration": 0}
# With 64 tokens, one call reads 31 characters.
PARTS = ["Kick back, it's a good day.", " " + "!" * 30, " The café kept its word and ", "its kitchen open, OK"]


def speak_with_transformers(folder, text, **options):
    library = hf.pipeline("text-to-speech", str(folder))
    library.model.noise_scale = library.model.noise_scale_duration = 0
    return library(text, forward_params=options)


def assert_same_sound(got, wanted):
    np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert np.std(wanted) > 0.01


def hear(app, text, **options):
    pieces = [app.run(text, **options)]
    while pieces[-1][1]:
        pieces.append(app.run("", **options))
    return [samples for samples, _ in pieces]


@pytest.fixture
def voice(lowered):
    return lowered("vits", max_length=64)


@pytest.mark.parametrize(("text", "rate"), [("a", 1), (PARTS[0], 1.3), (PARTS[0], 0.1)])
def test_a_voice_speaks_as_transformers(voice, text, rate):
    """The slowest speech comes in several pieces, which must join without a seam."""
    wanted, got = (
        speak_with_transformers(voice.folder, text, speaking_rate=rate),
        voice.run(text, speaking_rate=rate, **STILL),
    )
    assert got["sampling_rate"] == wanted["sampling_rate"] == BareApp(voice.path).call("get_sampling_rate")[0]
    assert_same_sound(got["audio"], wanted["audio"])
    pieces = hear(BareApp(voice.path), text, speaking_rate=rate, **STILL)
    assert_same_sound(torch.cat(pieces), wanted["audio"])
    assert (len(pieces) > 1) == (rate == 0.1)


def test_a_long_text_is_spoken_in_parts_that_end_at_a_sentence_or_a_word(voice):
    wanted = np.concatenate([speak_with_transformers(voice.folder, one)["audio"] for one in PARTS if one.strip(" !")])
    assert_same_sound(voice.run("".join(PARTS), **STILL)["audio"], wanted)
    assert_same_sound(torch.cat(hear(BareApp(voice.path), "".join(PARTS) + "!" * 40, **STILL)), wanted)


def test_a_seed_decides_the_noise_in_python_and_in_an_app(voice):
    app, text = BareApp(voice.path), "".join(PARTS)
    app.run(text, speaking_rate=0.2)  # A new text gives up this one.
    assert_same_sound(
        torch.cat(hear(app, text, seed=5, speaking_rate=0.2)), voice.run(text, seed=5, speaking_rate=0.2)["audio"]
    )
    sounds = [voice.run("cat", seed=seed)["audio"] for seed in (1, 2, None, None)] + [
        hear(app, "cat")[0] for _ in range(2)
    ]
    assert len({np.asarray(one).tobytes() for one in sounds}) == len(sounds)


def test_the_noise_is_normal_and_independent():
    first, second = (Noise()(torch.tensor([seed]), torch.arange(200_000)) for seed in (0, 1))
    shares = torch.tensor([0.001, 0.02, 0.3, 0.5, 0.7, 0.98, 0.999])
    torch.testing.assert_close(first.quantile(shares), torch.special.ndtri(shares), atol=0.06, rtol=0)
    correlations = torch.stack([first[1:], first[:-1], second[1:], second[:-1]]).corrcoef()
    assert (correlations - torch.eye(4)).abs().max() < 0.01


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (" ?! ", {}, "no character that this voice can speak"),
        ("a", {"speaking_rate": 0.0}, "speaking_rate must be from 0.1 to 10"),
        ("a", {"noise_scale": float("nan")}, "noise_scale must be"),
    ],
)
def test_a_bad_call_is_refused_by_the_pipeline_and_by_the_file(voice, text, options, cause):
    with pytest.raises(LowerkitError, match=cause):
        voice.run(text, **options)
    inputs = BareApp(voice.path).defaults | {name: torch.tensor([value]) for name, value in options.items()}
    with pytest.raises(LowerkitError, match=cause):
        lowerkit.load(voice.path)["run"](as_tensor(text), *inputs.values())


def test_what_a_voice_cannot_speak_is_told(voice):
    with pytest.warns(LowerkitWarning, match="cannot speak '19'"):
        voice.run("Call 911!")


def test_the_command_saves_a_wav(voice, tmp_path):
    done = CliRunner().invoke(main, ["run", str(voice.path), "a cat", "--seed", "1", "-o", str(tmp_path / "a.WAV")])
    samples, rate = soundfile.read(tmp_path / "a.WAV")
    assert "seconds of speech" in done.output and rate == 16_000
    assert_same_sound(samples, voice.run("a cat", seed=1)["audio"])


def test_each_speaker_has_a_voice_and_a_romanized_model_refuses_other_letters(in_pytorch, checkpoint):
    run, folder = in_pytorch("vits_with_speakers"), checkpoint("vits_with_speakers")
    for speaker in (0, 2):
        wanted = speak_with_transformers(folder, "Hi, Al.", speaker_id=speaker)["audio"]
        assert_same_sound(run("Hi, Al.", speaker_id=speaker or None, **STILL)["audio"], wanted)
    for text, options, cause in (("a", {"speaker_id": 3}, "from 0 to 2"), ("Zoë", {}, "Romanize")):
        with pytest.raises(LowerkitError, match=cause):
            run(text, **options)


@pytest.mark.parametrize(
    "settings", [{}, {"add_blank": False}, {"normalize": False}, {"pad_token": "<pad>"}, {"phonemize": True}]
)
def test_a_tokenizers_settings_are_followed_or_refused(checkpoint, tmp_path, settings):
    path = shutil.copytree(checkpoint("vits"), tmp_path / "vits") / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    if "phonemize" in settings:
        with pytest.raises(LowerkitError, match="reads phonemes"):
            lowerkit.pretrained(path.parent)
        return
    spelling, tokenizer = (
        Spelling.read(lowerkit.pretrained(path.parent).stored.settings),
        hf.AutoTokenizer.from_pretrained(path.parent),
    )
    for text in ("k", " kick ", "ak ka", "bookkeeper", "a  b" if "normalize" in settings else "CAFÉ \N{KELVIN SIGN}?"):
        assert spelling.encode(text) == tokenizer(text)["input_ids"]


@pytest.mark.long
@pytest.mark.parametrize("mode", [None, "int8", "int8-dynamic", "fp16"])
def test_an_app_chooses_a_speaker_in_any_mode(checkpoint, mode):
    texts = ["Hi, Al.", "The cat sat on the mat.", "Quick brown foxes jump over lazy dogs."]
    task = lowerkit.pretrained(checkpoint("vits_with_speakers"), max_length=128)
    program = lowerkit.lower(task, quantize=mode, calibration=texts if mode else None)
    facts, app = program.report.to_dict(), BareApp(program.buffer)
    assert not facts["verification"]["demoted"] and not facts["task"]["warning"]
    wanted = lowerkit.pipeline(program.buffer)(texts[0], speaker_id=1, seed=2)["audio"]
    assert_same_sound(torch.cat(hear(app, texts[0], speaker_id=1, seed=2)), wanted)
    with pytest.raises(LowerkitError, match="Romanize"):
        lowerkit.load(program.buffer)["run"](as_tensor("Zoë"), *app.defaults.values())

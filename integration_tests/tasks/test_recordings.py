"""Reading a recording from a file or an array, and cutting it into windows."""

import io
import itertools
import os
import socket
import threading
import tracemalloc

import av
import numpy as np
import pytest
import soundfile
import torch

from checkpoints import sound
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.tasks.media import audio_files
from lowerkit.tasks.media.audio import read_audio, read_windows

RATE = 16_000
SETTINGS = {"sampling_rate": RATE, "min_samples": 1600, "max_samples": 10 * RATE}
SOUND = sound(6)


def read(given):
    return torch.cat(list(read_audio(given, RATE)))


def write(kind, samples=SOUND, rate=RATE, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind, **options)
    return file.getvalue()


def record(kind, codec, samples=SOUND, rate=RATE, tracks=1, **options):
    """Write what libsndfile cannot."""
    with av.open(file := io.BytesIO(), "w", format=kind, **options) as container:
        container.metadata["title"] = "Café"
        for stream in [container.add_stream(codec, rate=rate, layout="mono") for _ in range(tracks)]:
            frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = rate, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def with_sizes(wav, whole, samples):
    return wav[:4] + whole.to_bytes(4, "little") + wav[8:40] + samples.to_bytes(4, "little") + wav[44:]


def cut(data):
    return data[: len(data) * 2 // 3]


def with_a_hole(data):
    start, count = len(data) // 2, len(data) // 5
    return data[:start] + bytes(count) + data[start + count :]


def without_its_first_frame(mp3):
    return mp3[mp3.index(mp3[:2], 4) :]


@pytest.mark.parametrize(
    ("name", "rate", "gains", "options", "least_db"),
    [
        ("a.wav", 16_000, [1], {}, 60),
        ("b.WAV", 44_100, [1.5, 0.5], {"subtype": "PCM_24"}, 40),
        ("c.flac", 48_000, [1.5, 0.5], {}, 40),
        ("d.mp3", 44_100, [1.5, 0.5], {}, 15),
        ("e.ogg", 22_050, [1], {}, 10),
        ("f.wav", 44_101, [0, 0, 3, 0, 1, 2, 1, 1, 1], {"subtype": "FLOAT"}, 40),
        ("g.aiff", 16_000, [1], {}, 60),
    ],
)
def test_a_file_of_any_format_and_rate_gives_the_same_samples(tmp_path, name, rate, gains, options, least_db):
    soundfile.write(tmp_path / name, sound(1, rate)[:, None] * gains, rate, **options)
    got, wanted = read(str(tmp_path / name)), torch.tensor(sound(1))
    assert got.dtype == torch.float32 and 20 * (wanted.norm() / (got - wanted).norm()).log10() > least_db


def test_what_a_phone_records_is_read():
    got, wanted = read(record("ipod", "aac"))[: len(SOUND)], torch.tensor(SOUND)
    assert torch.cosine_similarity(got, wanted, dim=0) > 0.95


WHOLE = {
    "opus in webm": lambda: record("webm", "libopus"),
    "bare aac": lambda: record("adts", "aac"),
    "a tag in latin-1": lambda: record("wav", "pcm_s16le").replace("Café".encode(), "Cafés".encode("latin-1")),
    "mp3 with no length": lambda: without_its_first_frame(write("MP3", bitrate_mode="VARIABLE", compression_level=0.3)),
    "padded mp3": lambda: write("MP3") + bytes(1000),
    "joined mp3": lambda: record("mp3", "libmp3lame", sound(3)) * 2,
    "wav with no length": lambda: with_sizes(write("WAV"), 36, 0),
    "wav from a pipe": lambda: with_sizes(write("WAV"), 0x7FFFF024, 0x7FFFF000),
    "wav with a chunk at its end": lambda: write("WAV") + b"id3 " + (5000).to_bytes(4, "little") + bytes(5000),
    "flac with no length": lambda: write("FLAC")[:22] + bytes(20) + write("FLAC")[42:],
    "open file": lambda: io.BytesIO(write("WAV")),
}


@pytest.mark.parametrize("name", WHOLE)
def test_all_of_a_recording_is_read(name):
    assert len(read(WHOLE[name]())) / RATE == pytest.approx(6, abs=0.3)


def test_a_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[write("WAV")], daemon=True).start()
    assert len(read(pipe)) == len(SOUND)


FRAGMENTS = {"movflags": "empty_moov", "frag_duration": "1000000"}
DAMAGED = {
    **{f"cut {kind}": lambda kind=kind: cut(write(kind)) for kind in ("WAV", "FLAC", "MP3", "AIFF")},
    **{f"hole in {kind}": lambda kind=kind: with_a_hole(write(kind)) for kind in ("FLAC", "MP3", "OGG")},
    "cut m4a": lambda: cut(record("ipod", "aac")),
    "cut webm": lambda: cut(record("webm", "libopus")),
    "hole in m4a": lambda: with_a_hole(record("ipod", "aac")),
    "hole in a fragmented mp4": lambda: with_a_hole(record("mp4", "aac", options=FRAGMENTS)),
    "hole in bare aac": lambda: with_a_hole(record("adts", "aac")),
    "wav with an early length": lambda: with_sizes(write("WAV"), 32_036, 32_000),
    "joined wav": lambda: write("WAV") * 2,
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_recording_that_would_lose_a_part_is_refused_before_any_of_it_is_used(name):
    with pytest.raises(LowerkitError, match="is damaged"):
        read_windows(DAMAGED[name](), SETTINGS | {"max_samples": RATE // 2})


def test_channels_of_opposite_polarity_do_not_cancel():
    stereo = np.stack([SOUND, -SOUND], 1)
    for given in (stereo, write("FLAC", stereo)):
        torch.testing.assert_close(read(given), torch.tensor(SOUND), atol=1e-4, rtol=0)


def test_a_track_that_is_left_out_is_told_of():
    with pytest.warns(LowerkitWarning, match="2 audio tracks, and only the first"):
        assert len(read(record("matroska", "flac", tracks=2))) == len(SOUND)


@pytest.mark.parametrize("formats", [audio_files._FORMATS, "concat,hls,wav"], ids=["formats", "protocols"])
def test_only_the_file_that_was_given_is_opened(tmp_path, monkeypatch, formats):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(audio_files._OPTIONS, "format_whitelist", formats)
    (tmp_path / "other.wav").write_bytes(write("WAV"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.wav"
        for number, entry in enumerate((url, "other.wav")):
            lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:6", "#EXTINF:6,", entry, "#EXT-X-ENDLIST"]
            (tmp_path / f"{number}.m3u8").write_text("\n".join(lines))
        for given in (url, "file:other.wav", "0.m3u8", "1.m3u8", b"ffconcat version 1.0\nfile other.wav\n"):
            with pytest.raises(LowerkitError, match="takes audio"):
                read(given)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_recording_above_the_limit_is_refused(monkeypatch):
    with pytest.raises(LowerkitError, match="may last 12 hours"):
        read(np.broadcast_to(np.float32(0), 13 * 3600 * RATE))
    monkeypatch.setattr(audio_files, "_MOST_HOURS", 5 / 3600)
    for name in ("opus in webm", "flac with no length"):
        with pytest.raises(LowerkitError, match="too long"):
            read_windows(WHOLE[name](), SETTINGS | {"max_samples": RATE})


def test_a_long_recording_is_never_held_whole():
    samples = np.zeros((120 * 48_000, 2), np.int16)
    for given in (write("FLAC", samples, 48_000), (samples, 48_000)):
        tracemalloc.start()
        count = sum(map(len, read_windows(given, SETTINGS)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert count == 120 * RATE and peak < 4 * count / 3


def test_a_tone_that_the_models_rate_cannot_hold_is_filtered_out():
    tone = np.sin(2 * np.pi * 11_000 * np.arange(44_100) / 44_100)
    for given in ({"array": tone, "sampling_rate": 44_100}, (tone, 44_100), (44_100, tone), [tone.tolist(), 44_100]):
        assert len(got := read(given)) == RATE and got[100:-100].abs().max() < 0.01


def test_an_array_may_come_in_any_form():
    samples = sound(0.1)
    stereo, whole = np.stack([samples, samples]), (samples * 32768).round().astype(np.int16)
    floats = (samples.astype(np.float64), samples.tolist(), stereo, stereo.T, stereo[None], torch.tensor(stereo[:1]))
    integers = (whole, whole.astype(">i2"), np.stack([whole] * 6, 1), whole.astype(np.int32) << 16, torch.tensor(whole))
    for given in (*floats, *integers):
        torch.testing.assert_close(read(given), torch.tensor(samples), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("Good morning.", "No such file or directory. This model takes audio"),
        (b"\x89PNG\r\n\x1a\n", "takes audio, and the data cannot be read as such"),
        (b"", "takes audio, and the data cannot be read as such"),
        (np.zeros((40, 40, 3), np.uint8), r"not \[40, 40, 3\]"),
        (np.zeros((40, 40)), "up to 8 channels"),
        (np.zeros(40, np.int64), "int64 is ambiguous. Give floats from -1 to 1"),
        (np.zeros(40, np.uint8), "uint8 is ambiguous"),
        (np.arange(3000, dtype=np.int32), "samples of 16 or 24 bits"),
        (np.arange(3000.0), "as large as 2999, and floats or a list must run from -1 to 1"),
        ([0, -300, 12], "as large as 300"),
        (write("WAV", np.arange(3000.0), subtype="FLOAT"), "must run from -1 to 1"),
        (np.full(40, np.nan), "NaN"),
        ((np.zeros(40), 16), "sampling rate of 16 Hz"),
        (write("WAV", np.zeros(40), 1), "sampling rate of 1 Hz"),
        (["a.wav", "b.wav"], "takes one recording, not list"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_no_recording_is_refused(given, message):
    with pytest.raises(LowerkitError, match=message):
        read_windows(given, SETTINGS)


def test_a_long_recording_is_cut_in_its_pauses_and_nothing_is_lost():
    samples, pauses = torch.randn(25 * RATE, generator=torch.Generator().manual_seed(0)), [(7, 7.5), (15.5, 16)]
    for start, end in pauses:
        samples[int(start * RATE) : int(end * RATE)] *= 0.01
    windows = list(read_windows(samples, SETTINGS))
    assert torch.equal(torch.cat(windows), samples)
    cuts = list(itertools.accumulate(len(window) / RATE for window in windows[:-1]))
    assert all(start < cut < end for cut, (start, end) in zip(cuts, pauses, strict=True))

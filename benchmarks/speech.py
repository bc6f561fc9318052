"""Whisper's real-time factor beside transformers' and faster-whisper's, and the cost of a late token in T5 and Whisper.

The program espeak-ng must be installed. Everything runs on one thread.
"""

import argparse
import difflib
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import ctranslate2
import faster_whisper
import torch
import transformers as hf

import lowerkit
from lowerkit.tasks.media.audio import read_audio

RATE, ROUNDS, LATE = 16_000, 7, 128
TEXT = """
Good morning. The train to the coast leaves at seven, and it stops at every little town along the river. If the
weather is fine we shall walk from the station to the old harbor, and eat our bread and cheese on the wall. My
brother says that the boats come in at noon, but he has not been there for many years.
"""


def speak(text):
    recording = subprocess.check_output(["espeak-ng", "--stdout", "-s", "150"], input=text.encode())
    return torch.cat(list(read_audio(recording, RATE))).numpy()


def make_ours(program):
    run = lowerkit.pipeline(program.buffer, threads=1)
    return lambda samples: run(samples, language="en")


def make_transformers(name):
    processor, model = hf.AutoProcessor.from_pretrained(name), hf.AutoModelForSpeechSeq2Seq.from_pretrained(name)

    def transcribe(samples):
        ids = model.generate(**processor(samples, sampling_rate=RATE, return_tensors="pt"), language="en")
        return processor.decode(ids[0], skip_special_tokens=True)

    return transcribe


def make_faster_whisper(folder, compute_type):
    model = faster_whisper.WhisperModel(str(folder), "cpu", compute_type=compute_type, cpu_threads=1)
    greedy = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}
    return lambda samples: "".join(segment.text for segment in model.transcribe(samples, **greedy)[0])


def count_wrong_words(text):
    got, wanted = (re.findall(r"\w+", one.lower()) for one in (text, TEXT))
    changes = difflib.SequenceMatcher(None, got, wanted).get_opcodes()
    return sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal")


def print_real_time_factors(contenders):
    """The contenders take turns, so that a busy host slows them all alike."""
    samples = speak(TEXT)
    texts, seconds = {name: run(samples) for name, run in contenders.items()}, {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            start = time.perf_counter()
            run(samples)
            seconds[name].append(time.perf_counter() - start)
    print(f"The clip lasts {len(samples) / RATE:.1f} s, and has {len(TEXT.split())} words.\n")
    print("| Runs on | Real-time factor | Speed vs transformers | Wrong words |\n|---|---|---|---|")
    for name, times in seconds.items():
        factor = statistics.median(times) * RATE / len(samples)
        ratio = statistics.median(peer / own for peer, own in zip(seconds["transformers"], times, strict=True))
        print(f"| {name} | {factor:.3f} | {ratio:.2f} | {count_wrong_words(texts[name])} |")


def print_token_costs(name, program, encode):
    runner = lowerkit.load(program.buffer, threads=1)
    encoded, by_position = encode(runner), [[] for _ in range(LATE + 1)]
    for _ in range(ROUNDS):
        for position, times in enumerate(by_position):
            start = time.perf_counter()
            runner["text_decoder"](torch.tensor([[5]]), encoded, torch.tensor([position]))
            times.append(1000 * (time.perf_counter() - start))
    first, second, late = (statistics.median(by_position[position]) for position in (0, 1, LATE))
    print(f"| {name} | {first:.1f} | {second:.1f} | {late:.1f} | {late / first:.2f} | {late / second:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    name = parser.parse_args().model
    torch.set_num_threads(1)
    task = lowerkit.pretrained(name)
    programs = {mode: lowerkit.lower(task, quantize=mode) for mode in (None, "int8-dynamic")}
    with tempfile.TemporaryDirectory() as folder:
        converter = ctranslate2.converters.TransformersConverter(
            name, copy_files=["tokenizer.json", "preprocessor_config.json"]
        )
        converted = Path(converter.convert(f"{folder}/converted"))
        contenders = {
            "transformers": make_transformers(name),
            "lowerkit, float32": make_ours(programs[None]),
            "faster-whisper, float32": make_faster_whisper(converted, "float32"),
            "lowerkit, int8-dynamic": make_ours(programs["int8-dynamic"]),
            "faster-whisper, int8": make_faster_whisper(converted, "int8"),
        }
        print_real_time_factors(contenders)

    print(
        f"\n| Model | ms at position 0 | At 1 | At {LATE} | {LATE} over 0 | {LATE} over 1 |\n|---|---|---|---|---|---|"
    )
    print_token_costs(name, programs[None], lambda runner: runner["encoder"](runner["forward"](speak(TEXT))))
    t5 = lowerkit.lower(lowerkit.pretrained("google-t5/t5-small"))
    print_token_costs("google-t5/t5-small", t5, lambda runner: runner["encoder"](torch.arange(3, 35)[None]))


if __name__ == "__main__":
    main()

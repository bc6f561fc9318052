"""What a shorter window and an int8 decoder save Whisper on short commands, and how many transcripts they change.

The program espeak-ng must be installed. Everything runs on one thread.
"""

import itertools
import re
import statistics
import subprocess
import time

import jiwer
import torch

import lowerkit
from lowerkit.tasks.media.audio import read_audio

NAME, RATE, SECONDS = "openai/whisper-tiny", 16_000, 5
VOICES = ("en-us", "en-gb", "en-us+f3", "en-gb+f3")
COMMANDS = (
    "Turn on the kitchen light.",
    "What is the weather like tomorrow?",
    "Set a timer for the pasta.",
    "Call my mother.",
    "Play some music.",
    "How far is the nearest station?",
    "Remind me to buy milk on the way home.",
    "Read me the news.",
    "Tell Peter that we are late.",
    "Open the garage door please.",
)


def speak(text, voice):
    recording = subprocess.check_output(["espeak-ng", "--stdout", "-s", "150", "-v", voice], input=text.encode())
    return torch.cat(list(read_audio(recording, RATE)))


def keep_words(text):
    return " ".join(re.findall(r"[\w']+", text.lower()))


def main():
    torch.set_num_threads(1)
    whole, short = lowerkit.pretrained(NAME), lowerkit.pretrained(NAME, max_seconds=SECONDS)
    tasks = {
        "float32": whole,
        "int8 decoder": whole.with_method("text_decoder", quantize="int8-dynamic"),
        f"{SECONDS} s": short,
        f"{SECONDS} s, int8 decoder": short.with_method("text_decoder", quantize="int8-dynamic"),
    }
    runs = {
        name: lowerkit.pipeline(lowerkit.lower(task, verify=False).buffer, threads=1) for name, task in tasks.items()
    }
    spoken = list(itertools.product(COMMANDS, VOICES))
    texts, seconds, later = ({name: [] for name in runs} for _ in range(3))
    for clip in itertools.starmap(speak, spoken):
        for name, run in runs.items():  # They take turns, so that a busy host slows them all alike.
            start, pieces, times = time.perf_counter(), [], []
            for piece in run.stream(clip, language="en"):
                pieces.append(piece)
                times.append(time.perf_counter())
            texts[name].append("".join(pieces))
            seconds[name].append(time.perf_counter() - start)
            later[name] += [after - before for before, after in itertools.pairwise(times)]

    print("| Whisper tiny | ms | Speed | ms for a token | Same transcript | Same words | Word error rate, % |")
    print("|---|" + "---:|" * 6)
    for name, own in texts.items():
        speed = statistics.median(first / one for first, one in zip(seconds["float32"], seconds[name], strict=True))
        pairs = list(zip(own, texts["float32"], strict=True))
        same = [sum(read(one) == read(first) for one, first in pairs) for read in (str, keep_words)]
        errors = jiwer.wer([keep_words(text) for text, _ in spoken], list(map(keep_words, own)))
        call, token = (1000 * statistics.median(one[name]) for one in (seconds, later))
        print(f"| {name} | {call:.0f} | {speed:.2f} | {token:.1f} | {same[0]} | {same[1]} | {100 * errors:.0f} |")


if __name__ == "__main__":
    main()

"""Lowers wav2vec2 once for clips of 1 to 30 seconds, and compares its text with PyTorch's, on espeak-ng's speech."""

import io
import subprocess
import wave

import torch
import transformers
from torch.export import Dim
from torch.nn import functional as F

import lowerkit

MODEL, RATE = "facebook/wav2vec2-base-960h", 16000
SECONDS = (1, 2.5, 7.3, 15, 30)
TEXT = """
Good morning. The train to the coast leaves at seven, and it stops at every little town along the river. If the
weather is fine we shall walk from the station to the old harbour, and eat our bread and cheese on the wall. My
brother says that the boats come in at noon, but he has not been there for many years. In the evening we can take the
last train home, or else find a room for the night and see the sun rise over the water. Bring a warm coat, since the
wind is often cold.
"""


def speak(text):
    done = subprocess.run(["espeak-ng", "--stdout", "-s", "140"], input=text.encode(), capture_output=True, check=True)
    with wave.open(io.BytesIO(done.stdout)) as sound:
        samples = torch.frombuffer(bytearray(sound.readframes(sound.getnframes())), dtype=torch.int16).float()
        return F.interpolate(samples[None, None], scale_factor=RATE / sound.getframerate(), mode="linear").flatten()


def main():
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    model, speech = transformers.AutoModelForCTC.from_pretrained(MODEL), speak(TEXT)
    assert len(speech) >= SECONDS[-1] * RATE
    clips = [processor(speech[: int(s * RATE)], sampling_rate=RATE, return_tensors="pt").input_values for s in SECONDS]
    program = lowerkit.lower(model, clips[1], dynamic_shapes=({1: Dim("samples", min=RATE, max=30 * RATE)},))
    print(program.report)
    for seconds, clip in zip(SECONDS, clips, strict=True):
        with torch.no_grad():
            got, want = (processor.batch_decode(run(clip).logits.argmax(-1))[0] for run in (program, model))
        print(f"{seconds} s: {got}")
        assert got and got == want, want


if __name__ == "__main__":
    main()

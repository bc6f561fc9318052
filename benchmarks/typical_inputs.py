"""Inputs like those that the pretrained models get in use. Each function returns so many different calls."""

import io
import re
import subprocess
import wave
from pydoc_data.topics import topics

import torch
import transformers as hf
from torch.nn import functional as F

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "hubble_deep_field", "retina")
RATE = 16000


def list_sentences(count):
    """These are from Python's language reference, which every installation has."""
    sentences = list(dict.fromkeys(re.findall(r"[A-Z][a-z ,]{60,}\.", " ".join(" ".join(topics.values()).split()))))
    return [sentences[place] for place in torch.randperm(len(sentences), generator=seeded())[:count]]


def seeded():
    return torch.Generator().manual_seed(0)


def make_texts(count, length=128):
    tokenizer = hf.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokens = tokenizer(
        list_sentences(count), padding="max_length", max_length=length, truncation=True, return_tensors="pt"
    )
    return list(zip(tokens.input_ids.split(1), tokens.attention_mask.split(1), strict=True))


def make_images(count):
    """These are random crops of the photographs that scikit-image comes with, normalized as for ImageNet."""
    import skimage.data

    photographs = [torch.tensor(getattr(skimage.data, name)()).permute(2, 0, 1) / 255 for name in PHOTOGRAPHS]
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    calls = []
    for number, (share, down, across) in enumerate(torch.rand(count, 3, generator=seeded()).tolist()):
        photograph = photographs[number % len(photographs)]
        height, width = photograph.shape[1:]
        side = int(min(height, width) * (0.4 + 0.6 * share))
        crop = (
            photograph[None].narrow(2, int(down * (height - side)), side).narrow(3, int(across * (width - side)), side)
        )
        calls.append((((F.interpolate(crop, 224, mode="bilinear", antialias=True) - mean) / deviation).contiguous(),))
    return calls


def make_speech(count):
    """The program espeak-ng reads two sentences for each, at changing speeds and pitches."""
    extractor, sentences, calls = (
        hf.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny"),
        list_sentences(2 * count),
        [],
    )
    for number in range(count):
        command = ["espeak-ng", "--stdout", "-s", str(130 + number % 5 * 12), "-p", str(30 + number % 7 * 7)]
        text = " ".join(sentences[2 * number : 2 * number + 2])
        with wave.open(io.BytesIO(subprocess.check_output(command, input=text.encode()))) as sound:
            samples = torch.frombuffer(bytearray(sound.readframes(sound.getnframes())), dtype=torch.int16) / 2**15
            samples = F.interpolate(samples[None, None], scale_factor=RATE / sound.getframerate(), mode="linear")
        calls.append((extractor(samples.flatten().numpy(), sampling_rate=RATE, return_tensors="pt").input_features,))
    return calls


TYPICAL_INPUTS = {"minilm": make_texts, "whisper_encoder": make_speech, "dinov2": make_images, "resnet50": make_images}
